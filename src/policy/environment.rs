//! Which of the user's variables the agent gets, and which it gets from the profile.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use super::Flags;
use super::credentials::Credential;
use super::known::KNOWN;
use super::patterns::wildcard_matches;
use super::{plain, startup};
use crate::event::{Cause, Withheld, redact};

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Env {
    /// Passed on as they are.
    pub pass: Vec<String>,
    /// Whether any other variable passes if its name and value are plainly harmless. The default is true.
    pub pass_plain: Option<bool>,
    /// Passed on with no user or password in their URLs.
    pub without_tokens: Vec<String>,
    pub set: BTreeMap<String, String>,
    /// Added to the variable's value, after a space.
    pub append: BTreeMap<String, String>,
}

impl Env {
    pub fn merge(&mut self, upper: Self) {
        self.pass.extend(upper.pass);
        self.pass_plain = upper.pass_plain.or(self.pass_plain);
        self.without_tokens.extend(upper.without_tokens);
        self.set.extend(upper.set);
        self.append.extend(upper.append);
    }

    pub fn widens(&self) -> bool {
        let has_names = !self.pass.is_empty() || !self.without_tokens.is_empty();
        has_names
            || !self.set.is_empty()
            || !self.append.is_empty()
            || self.pass_plain == Some(true)
    }

    pub fn narrowing(self) -> Self {
        Self {
            pass_plain: self.pass_plain.filter(|passes| !passes),
            ..Self::default()
        }
    }
}

/// What becomes of one of the user's variables.
enum Fate {
    Passed,
    Changed(String),
    Withheld(Cause),
    /// It has a value of its own in each session, so nothing is missing.
    Own,
}

/// The agent's environment, but for what the network adds.
#[derive(Debug)]
pub struct Variables {
    passed: BTreeMap<OsString, OsString>,
    set: BTreeMap<String, String>,
    append: BTreeMap<String, String>,
    pass: Vec<String>,
    cache: PathBuf,
    /// Sorted.
    pub withheld: Vec<Withheld>,
}

fn is_among(patterns: &[String], name: &str) -> bool {
    patterns
        .iter()
        .any(|pattern| wildcard_matches(pattern, name))
}

impl Variables {
    /// `secrets` are names that the agent's own settings withhold. `cache` is what `{cache}` stands for.
    pub fn new(
        mut text: Env,
        flags: &Flags,
        credentials: &[Credential],
        secrets: &[String],
        cache: &Path,
    ) -> Self {
        text.pass.extend(flags.env.iter().cloned());
        text.pass
            .extend(flags.model_keys.iter().map(|(name, _)| name.clone()));
        let mut users: BTreeMap<_, _> = std::env::vars_os().collect();
        for (name, value) in &flags.env_values {
            users.insert(name.into(), value.into());
        }
        for name in flags
            .env
            .iter()
            .filter(|name| users.contains_key(OsStr::new(name)))
        {
            text.set.remove(name);
        }
        let mut passed = BTreeMap::new();
        let mut withheld = Vec::new();
        for (name, value) in users {
            let shown = name.to_string_lossy().into_owned();
            let cause = match fate_of(&shown, &value, &text, secrets) {
                Fate::Passed => {
                    passed.insert(name, value);
                    continue;
                }
                Fate::Changed(value) => {
                    passed.insert(name, value.into());
                    Cause::Password
                }
                Fate::Withheld(cause) => cause,
                Fate::Own => continue,
            };
            if !credentials
                .iter()
                .any(|credential| credential.name == shown)
            {
                withheld.push(Withheld { cause, name: shown });
            }
        }
        withheld.sort();
        Self {
            passed,
            set: text.set,
            append: text.append,
            pass: text.pass,
            cache: cache.into(),
            withheld,
        }
    }

    /// Whether the agent has all that there is to have of this variable.
    pub fn passes(&self, name: &str) -> bool {
        let is_changed = self.withheld.iter().any(|variable| variable.name == name);
        self.set.contains_key(name)
            || is_among(&self.pass, name)
            || self.passed.contains_key(OsStr::new(name)) && !is_changed
    }

    pub(super) fn in_fork(mut self, places: &super::Places) -> Self {
        if places.origin.is_some() {
            super::fork_variables::move_all(&mut self.passed, places);
        }
        self
    }

    /// The passed variables, then those that the profile sets.
    pub fn in_session(&self, temp: &Path) -> BTreeMap<OsString, OsString> {
        let mut env = self.passed.clone();
        for (name, value) in &self.set {
            env.insert(name.into(), self.expand(value, temp));
        }
        for (name, more) in &self.append {
            let value = env.entry(name.into()).or_default();
            if !value.is_empty() {
                value.push(" ");
            }
            value.push(self.expand(more, temp));
        }
        env
    }

    fn expand(&self, value: &str, temp: &Path) -> OsString {
        if value == "{port}" {
            return free_port().to_string().into();
        }
        for (mark, folder) in [("{cache}", &*self.cache), ("{temp}", temp)] {
            if let Some((before, after)) = value.split_once(mark) {
                let folder = folder.as_os_str().as_encoded_bytes();
                return OsString::from_vec([before.as_bytes(), folder, after.as_bytes()].concat());
            }
        }
        value.into()
    }
}

/// 0 if there is none, at which no daemon is found.
fn free_port() -> u16 {
    let listener = std::net::TcpListener::bind((std::net::Ipv4Addr::LOCALHOST, 0));
    listener
        .and_then(|listener| listener.local_addr())
        .map_or(0, |address| address.port())
}

fn fate_of(name: &str, value: &OsStr, text: &Env, secrets: &[String]) -> Fate {
    let known = &KNOWN.variables;
    if let Some(own) = text.set.get(name) {
        return if known.own.contains(name) || value == own.as_str() {
            Fate::Own
        } else {
            Fate::Withheld(Cause::Replaced)
        };
    }
    if is_among(&text.pass, name) {
        return Fate::Passed;
    }
    if known.own.contains(name) || known.proxies.contains(name) {
        return Fate::Own;
    }
    if is_among(secrets, name) {
        return Fate::Withheld(Cause::Secret);
    }
    let Some(value) = value.to_str() else {
        return Fate::Withheld(Cause::NotPlain);
    };
    if is_among(&text.without_tokens, name) {
        let redacted = redact(value);
        return if redacted == value {
            Fate::Passed
        } else {
            Fate::Changed(redacted)
        };
    }
    let loads_code = known.options.contains(name)
        && value
            .split(' ')
            .any(|flag| known.loading_flags.contains(flag));
    if known.desktop.contains(name) {
        Fate::Withheld(Cause::Desktop)
    } else if known.loading.contains(name) || loads_code {
        Fate::Withheld(Cause::Loading)
    } else if text.pass_plain == Some(false) {
        Fate::Withheld(Cause::Unlisted)
    } else {
        by_value(name, value)
    }
}

fn by_value(name: &str, value: &str) -> Fate {
    // An exported function passes on the terms on which one in a start-up file does.
    if name.starts_with("BASH_FUNC_") && !startup::holds_secret(value) {
        return Fate::Passed;
    }
    let is_secret = plain::has_secret_word(name);
    match plain::with_stand_ins(value) {
        // All of a password may look like `a:b@c`.
        Some(shown) if !is_secret || value.contains("://") => Fate::Changed(shown),
        _ if is_secret => Fate::Withheld(Cause::Secret),
        _ if plain::is_plain(value) => Fate::Passed,
        _ => Fate::Withheld(Cause::NotPlain),
    }
}

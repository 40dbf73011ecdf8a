//! Rules: those that profiles hold, and the grants that the user adds while a session runs.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::hosts::HostPattern;
use super::paths::PathPattern;
use super::paths::{PathSet, Places, canonical};
use super::patterns::{CommandPattern, wildcard_matches};
use super::requests::RequestPattern;
use crate::error::{Error, Result};
use crate::event::{Access, FilePath, Grant, Host, KeyUse, Reason, ToolName};
use crate::sync::lock;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum RuleAction {
    #[default]
    Allow,
    Ask,
    Deny,
}

impl fmt::Display for RuleAction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Use {
    Read,
    Write,
}

/// A rule. It has one of `command`, `tool`, `mcp`, `path`, `host`, `socket`, `ssh_key` and `gpg_key`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RuleText {
    /// Words to match. `*` stands for any text, and a last `*` for any further words or none.
    pub command: Option<String>,
    /// The agent's name for a tool.
    pub tool: Option<String>,
    /// `SERVER` or `SERVER/TOOL`.
    pub mcp: Option<String>,
    pub path: Option<String>,
    /// `NAME`, `NAME:PORT` or `*.DOMAIN`.
    pub host: Option<String>,
    /// The path of a unix socket.
    pub socket: Option<String>,
    /// A key's fingerprint, as `ssh-add -l` shows it, or `*`.
    pub ssh_key: Option<String>,
    /// A signing key's fingerprint, as `gpg -K` shows it, or `*`.
    pub gpg_key: Option<String>,
    /// Narrows an `mcp` or `tool` rule to calls whose arguments match these patterns, by name.
    pub arguments: Option<std::collections::BTreeMap<String, String>>,
    /// Narrows an `ssh_key` rule.
    pub purpose: Option<KeyUse>,
    /// Narrows a `host` rule to some requests. The host's TLS is then opened.
    pub methods: Option<Vec<String>>,
    /// As `methods` does, by the URL's path. `*` stands for any text.
    pub paths: Option<Vec<String>>,
    /// Narrows a `path` rule. Allowing a write allows a read, and refusing a read refuses a write.
    pub access: Option<Use>,
    /// Takes `command` or `path` as it is written, and not as a pattern.
    pub exact: Option<bool>,
    pub action: RuleAction,
    /// For an `ask` rule: a yes must be signed by one of these ssh keys, and holds once.
    pub signed_by: Option<super::answers::Signers>,
    /// What the user and the model are told.
    pub reason: Option<String>,
    /// The date, or date and time, from which the rule no longer applies.
    #[serde(default, deserialize_with = "date_or_string")]
    #[schemars(with = "Option<String>")]
    pub expires: Option<String>,
}

fn date_or_string<'de, D: serde::Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<String>, D::Error> {
    let value = Option::<toml::Value>::deserialize(deserializer)?;
    Ok(value.map(|value| value.as_str().map_or_else(|| value.to_string(), Into::into)))
}

impl RuleText {
    fn subjects(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let all = [
            &self.command,
            &self.tool,
            &self.mcp,
            &self.path,
            &self.host,
            &self.socket,
            &self.ssh_key,
            &self.gpg_key,
        ];
        let keys = [
            "command", "tool", "mcp", "path", "host", "socket", "ssh_key", "gpg_key",
        ];
        keys.into_iter()
            .zip(all)
            .filter_map(|(key, text)| Some((key, text.as_deref()?)))
    }
}

impl fmt::Display for RuleText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let exactly = if self.exact == Some(true) {
            "exact "
        } else {
            ""
        };
        for (key, text) in self.subjects() {
            let key = self.access.map_or(key, |access| {
                if access == Use::Read {
                    "read of"
                } else {
                    "write to"
                }
            });
            write!(f, "{exactly}{key} `{text}`")?;
        }
        for list in [&self.methods, &self.paths].into_iter().flatten() {
            write!(f, " {}", list.join(","))?;
        }
        for (name, pattern) in self.arguments.iter().flatten() {
            write!(f, " with {name} `{pattern}`")?;
        }
        match self.purpose {
            Some(KeyUse::Sign) => f.write_str(" to sign"),
            Some(_) => f.write_str(" to log in"),
            None => Ok(()),
        }
    }
}

#[derive(Debug)]
pub enum Subject {
    Command(CommandPattern),
    /// In lower case. An MCP tool is `mcp__SERVER__TOOL`.
    Tool(String),
    Path(PathSet),
    Host(HostPattern),
    Requests(HostPattern, RequestPattern),
    SshKey(String),
    GpgKey(String),
    Exactly(Access),
}

#[derive(Debug)]
pub struct Rule {
    pub text: RuleText,
    pub subject: Subject,
    /// A file, or a phrase such as "this session".
    pub source: String,
    pub expires: Option<Timestamp>,
    /// Whether the user gave it while this session ran.
    pub is_grant: bool,
    /// For a rule of chiton's own, whose reason is more than a message.
    pub built_in_reason: Option<Reason>,
}

impl Rule {
    pub fn new(text: RuleText, source: &str, places: &Places) -> Result<Self> {
        let [(key, written)] = text.subjects().collect::<Vec<_>>()[..] else {
            return Err(Error::new(
                "a rule needs exactly one of `command`, `tool`, `mcp`, `path`, `host`, `socket`, `ssh_key` and `gpg_key`",
            ));
        };
        let is_for_requests = text.methods.is_some() || text.paths.is_some();
        if is_for_requests && key != "host" {
            return Err(Error::new("`methods` and `paths` go only with `host`"));
        }
        if text.signed_by.is_some() && text.action != RuleAction::Ask {
            return Err(Error::new("`signed_by` goes only with `action = \"ask\"`"));
        }
        if text.purpose.is_some() && key != "ssh_key" {
            return Err(Error::new("`purpose` goes only with `ssh_key`"));
        }
        if text.arguments.is_some() && !["mcp", "tool"].contains(&key) {
            return Err(Error::new("`arguments` goes only with `mcp` or `tool`"));
        }
        let literal = || {
            let path = places
                .expand(&FilePath::decode(written))
                .ok_or_else(|| Error::new("its variable is not set"))?;
            Ok::<_, Error>(FilePath(canonical(&path)))
        };
        let subject = match (key, text.exact == Some(true), text.access) {
            ("path", true, Some(Use::Read)) => Subject::Exactly(Access::Read { path: literal()? }),
            ("path", true, _) => Subject::Exactly(Access::Write { path: literal()? }),
            ("path", false, _) => Subject::Path(PathSet::new(
                [PathPattern::try_from(written.to_owned()).map_err(Error::new)?],
                places,
            )?),
            (_, _, Some(_)) => return Err(Error::new("`access` goes only with `path`")),
            ("command", true, _) => Subject::Exactly(Access::Command {
                command: written.trim().into(),
            }),
            ("command", ..) => Subject::Command(written.to_owned().try_into().map_err(Error::new)?),
            (_, true, _) => return Err(Error::new("`exact` goes only with `command` or `path`")),
            ("tool", ..) => Subject::Tool(written.to_lowercase()),
            ("mcp", ..) => {
                let (server, tool) = written.split_once('/').unwrap_or((written, "*"));
                Subject::Tool(ToolName::mcp(server, tool).as_str().to_lowercase())
            }
            ("ssh_key", ..) if written == "*" || written.starts_with("SHA256:") => {
                Subject::SshKey(written.into())
            }
            ("ssh_key", ..) => {
                return Err(Error::new(
                    "write the key's fingerprint, SHA256:…, as `ssh-add -l` shows it",
                ));
            }
            ("gpg_key", ..) => Subject::GpgKey(written.replace(' ', "").to_uppercase()),
            ("host", ..) if is_for_requests => Subject::Requests(
                written.parse().map_err(Error::new)?,
                RequestPattern::new(text.methods.as_deref(), text.paths.as_deref())
                    .map_err(Error::new)?,
            ),
            ("host", ..) => Subject::Host(written.parse().map_err(Error::new)?),
            _ if written.starts_with('@') => Subject::Exactly(Access::Socket {
                path: written.into(),
            }),
            _ => Subject::Exactly(Access::Socket { path: literal()? }),
        };
        let expires = text.expires.as_deref().map(parse_expiry).transpose()?;
        Ok(Self {
            text,
            subject,
            source: source.into(),
            expires,
            is_grant: false,
            built_in_reason: None,
        })
    }

    pub fn action(&self) -> RuleAction {
        self.text.action
    }

    /// The same in every session.
    pub fn id(&self) -> String {
        format!(
            "{:.6}",
            blake3::hash(format!("{} {} {:?}", self.source, self.text, self.expires).as_bytes())
                .to_hex()
        )
    }

    pub fn as_grant(&self) -> Grant {
        Grant {
            id: self.id(),
            rule: self.text.to_string(),
            source: self.source.clone(),
            expires: self.expires,
        }
    }

    /// Whether it allows something, and stands in one of the files where grants are saved.
    pub fn is_users_own(&self, places: &Places) -> bool {
        let files = places
            .user_configs()
            .chain([places.project_grants()])
            .collect::<Vec<_>>();
        self.action() == RuleAction::Allow
            && files
                .iter()
                .any(|file| file.display().to_string() == self.source)
    }

    /// The paths that it is about.
    pub fn shapes(&self) -> Vec<super::Shape> {
        match &self.subject {
            Subject::Path(paths) => paths.shapes(),
            Subject::Exactly(access) => {
                Vec::from_iter(access.path().map(|path| path.to_owned().into()))
            }
            _ => Vec::new(),
        }
    }

    pub fn is_current(&self) -> bool {
        self.expires
            .is_none_or(|expires| Timestamp::now() < expires)
    }

    pub fn reason(&self) -> Reason {
        if let Some(reason) = &self.built_in_reason {
            return reason.clone();
        }
        if let Some(message) = &self.text.reason {
            return Reason::RuleMessage(message.clone());
        }
        let rule = self.text.to_string();
        match self.action() {
            RuleAction::Allow if self.is_grant => Reason::Granted(rule),
            RuleAction::Allow => Reason::RuleAllows(rule),
            RuleAction::Ask => Reason::RuleAsks(rule),
            RuleAction::Deny => Reason::RuleDenies(rule),
        }
    }

    /// Whether it is about this very thing. A guarded or secret file is allowed only by its own name.
    pub fn names(&self, access: &Access) -> bool {
        match (&self.subject, access) {
            (Subject::Exactly(own), _) => own == access,
            (Subject::Path(paths), Access::Read { path } | Access::Write { path }) => {
                self.covers(access) && paths.literals().contains(&path.0)
            }
            _ => false,
        }
    }

    /// For anything but a command, which has parts.
    pub fn covers(&self, access: &Access) -> bool {
        let allows = self.action() == RuleAction::Allow;
        let covers_use = |wanted| {
            self.text
                .access
                .is_none_or(|own| own == wanted || allows == (own == Use::Write))
        };
        match (&self.subject, access) {
            (Subject::Path(paths), Access::Read { path }) => {
                covers_use(Use::Read) && paths.contains(path)
            }
            (Subject::Path(paths), Access::Write { path }) => {
                covers_use(Use::Write) && paths.contains(path)
            }
            (
                Subject::Exactly(Access::Read { path: own } | Access::Write { path: own }),
                Access::Read { path } | Access::Write { path },
            ) if !allows => {
                path.starts_with(&own.0)
                    && (matches!(access, Access::Write { .. }) || covers_use(Use::Read))
            }
            (Subject::Exactly(own), _) => own.covers(access),
            (Subject::Host(pattern), Access::Connect(host)) if allows => pattern.matches(host),
            (Subject::Host(pattern), Access::Connect(host)) => pattern.matches_loosely(host),
            (Subject::Requests(_, pattern), Access::Request(request)) => {
                self.is_for_requests_to(&request.host)
                    && if allows {
                        pattern.matches(request)
                    } else {
                        pattern.matches_loosely(request)
                    }
            }
            (
                Subject::SshKey(pattern),
                Access::SshKey {
                    fingerprint,
                    purpose,
                },
            ) => {
                wildcard_matches(pattern, fingerprint)
                    && self.text.purpose.is_none_or(|own| own == *purpose)
            }
            (Subject::GpgKey(pattern), Access::GpgKey { fingerprint }) => {
                wildcard_matches(pattern, fingerprint)
            }
            (Subject::Tool(_), Access::Tool { name }) => {
                self.covers_call(name, &serde_json::Value::Null, Path::new("/"))
            }
            _ => false,
        }
    }

    pub fn covers_call(&self, tool: &str, arguments: &serde_json::Value, workspace: &Path) -> bool {
        // Codex writes `_` for each `-`.
        let plain = |name: &str| name.to_lowercase().replace('-', "_");
        let fits = |patterns| {
            super::arguments::matches(
                patterns,
                arguments,
                self.action() == RuleAction::Allow,
                workspace,
            )
        };
        let tool = plain(tool);
        let is_named = matches!(&self.subject, Subject::Tool(pattern) if wildcard_matches(&plain(pattern), &tool))
            || self
                .text
                .mcp
                .as_ref()
                .is_some_and(|written| spells_out_server(&plain(written), &tool));
        is_named && self.text.arguments.as_ref().is_none_or(fits)
    }

    pub fn allows_requests_to(&self, host: &Host) -> bool {
        self.action() == RuleAction::Allow && self.is_for_requests_to(host)
    }

    pub fn is_for_requests_to(&self, host: &Host) -> bool {
        match &self.subject {
            Subject::Requests(hosts, _) if self.action() == RuleAction::Allow => {
                hosts.matches(host)
            }
            Subject::Requests(hosts, _) => hosts.matches_loosely(host),
            _ => false,
        }
    }

    /// Whether the folders on the way to what it allows may be made.
    pub fn leads_through(&self, folder: &Path) -> bool {
        self.action() == RuleAction::Allow
            && match &self.subject {
                Subject::Exactly(Access::Write { path }) => path.starts_with(folder),
                Subject::Path(paths) => {
                    self.text.access != Some(Use::Read) && paths.leads_to_literal(folder)
                }
                _ => false,
            }
    }

    /// Whether all that it is about is a part of what `wider` is about.
    fn is_exception_to(&self, wider: &Self) -> bool {
        match (&self.subject, &wider.subject) {
            (Subject::Exactly(Access::Command { .. }), _) => true,
            (Subject::Exactly(access), _) => wider.covers(access),
            (Subject::Command(own), Subject::Command(wider)) => {
                wider.matches_loosely(&own.words().iter().map(String::as_str).collect::<Vec<_>>())
            }
            (Subject::Tool(own), Subject::Tool(pattern)) => {
                let keeps = |(name, wide): (&String, &String)| {
                    let narrow = self.text.arguments.as_ref().and_then(|own| own.get(name));
                    narrow.is_some_and(|narrow| wildcard_matches(wide, narrow))
                };
                wildcard_matches(pattern, own) && wider.text.arguments.iter().flatten().all(keeps)
            }
            (Subject::Path(own), _) => own.starts().any(|path| wider.covers(&Access::write(path))),
            (Subject::SshKey(own), Subject::SshKey(wider)) => wildcard_matches(wider, own),
            (Subject::Requests(_, own), Subject::Requests(_, wider)) => own.is_within(wider),
            (Subject::Host(own), Subject::Host(wider)) => {
                wildcard_matches(&format!("{wider}*"), &own.to_string())
            }
            _ => false,
        }
    }
}

/// Whether an `mcp` rule starts with the whole name of this tool's server, which may itself have a `/` in it.
fn spells_out_server(written: &str, tool: &str) -> bool {
    ToolName::from(tool)
        .mcp_parts()
        .is_some_and(|(server, tool)| match written.strip_prefix(server) {
            Some("") => true,
            Some(rest) => rest
                .strip_prefix('/')
                .is_some_and(|pattern| wildcard_matches(pattern, tool)),
            None => false,
        })
}

fn parse_expiry(text: &str) -> Result<Timestamp> {
    let local = || {
        text.parse::<jiff::civil::DateTime>()?
            .to_zoned_datetime(jiff::tz::TimeZone::system())
            .map(|time| time.timestamp())
    };
    text.parse().or_else(|_| local()).map_err(|_: jiff::Error| {
        Error::new(format!("`{text}` is no date; write one such as 2027-01-31"))
    })
}

/// In the order of their layers, with grants last.
#[derive(Debug, Default)]
pub struct Rules {
    all: Mutex<Vec<Arc<Rule>>>,
    /// Those of them that can be about a file, which every open consults.
    for_files: Mutex<Vec<Arc<Rule>>>,
}

impl Rules {
    pub fn of(rules: Vec<Arc<Rule>>) -> Self {
        Self {
            for_files: rules.clone().into(),
            all: rules.into(),
        }
    }

    pub fn add(&self, rules: impl IntoIterator<Item = Rule>) {
        let mut all = lock(&self.all);
        all.extend(rules.into_iter().map(Arc::new));
        self.pick_for_files(&all);
    }

    fn pick_for_files(&self, all: &[Arc<Rule>]) {
        let is_for_files =
            |rule: &&Arc<Rule>| matches!(rule.subject, Subject::Path(_) | Subject::Exactly(_));
        *lock(&self.for_files) = all.iter().filter(is_for_files).cloned().collect();
    }

    /// Takes out the allow rule with this id.
    pub fn revoke(&self, id: &str) -> Option<Arc<Rule>> {
        self.remove(|rule| rule.action() == RuleAction::Allow && rule.id() == id)
    }

    pub fn remove(&self, goes: impl Fn(&Rule) -> bool) -> Option<Arc<Rule>> {
        let mut all = lock(&self.all);
        let removed = all.extract_if(.., |rule| goes(rule)).last();
        self.pick_for_files(&all);
        removed
    }

    pub fn matching(&self, applies: impl Fn(&Rule) -> bool) -> Vec<Arc<Rule>> {
        Self::among(&self.all, applies)
    }

    fn among(rules: &Mutex<Vec<Arc<Rule>>>, applies: impl Fn(&Rule) -> bool) -> Vec<Arc<Rule>> {
        lock(rules)
            .iter()
            .filter(|rule| applies(rule) && rule.is_current())
            .cloned()
            .collect()
    }

    pub fn deciding(&self, applies: impl Fn(&Rule) -> bool) -> Option<Arc<Rule>> {
        Self::strongest(&self.matching(applies))
    }

    /// A deny wins. An ask beats an allow, unless the allow is a later exception to it. One that needs a signature has none.
    fn strongest(rules: &[Arc<Rule>]) -> Option<Arc<Rule>> {
        let with = |action| {
            rules
                .iter()
                .enumerate()
                .rev()
                .filter(move |(_, rule)| rule.action() == action)
        };
        let stands = |(at, ask): &(usize, &Arc<Rule>)| {
            !with(RuleAction::Allow).any(|(later, allow)| later > *at && allow.is_exception_to(ask))
        };
        let found = with(RuleAction::Deny)
            .chain(with(RuleAction::Ask).filter(|(_, ask)| ask.text.signed_by.is_some()))
            .chain(with(RuleAction::Ask).filter(stands))
            .chain(with(RuleAction::Allow))
            .next();
        found.map(|(_, rule)| rule.clone())
    }

    pub fn about(&self, access: &Access) -> Option<Arc<Rule>> {
        let rules = match access {
            Access::Read { .. } | Access::Write { .. } => &self.for_files,
            _ => &self.all,
        };
        Self::strongest(&Self::among(rules, |rule| rule.covers(access)))
    }

    pub fn allow(&self, access: &Access) -> bool {
        self.about(access)
            .is_some_and(|rule| rule.action() == RuleAction::Allow)
    }

    pub fn allow_by_name(&self, access: &Access) -> bool {
        self.allow(access)
            && !self
                .matching(|rule| rule.action() == RuleAction::Allow && rule.names(access))
                .is_empty()
    }
}

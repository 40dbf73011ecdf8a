//! Credentials as a profile names them: where the value comes from, and where it may go.

use std::path::{Path, PathBuf};
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::Flags;
use super::aws::{self, AwsScope};
use super::document::read_small;
use super::google;
use super::hosts::HostPattern;
use super::logins::{Login, LoginText};
use super::paths::PathPattern;
use super::paths::{Places, canonical};
use super::providers::{Choices, ProviderText};
use super::requests::RequestPattern;
use crate::error::{Context, Error, Result};
use crate::event::text::{short_path, some_of};
use crate::event::{Host, HttpRequest, secrets};

pub const MAX_VALUE_BYTES: u64 = 16 << 10;
/// Claude Code remembers that a key was approved by its last 20 characters, so these never change.
pub const STAND_IN_END: &str = "_stand_in_for_chiton";
/// Clients tell the kind of a token by its prefix, so a stand-in keeps it. Longer ones come first.
const TOKEN_PREFIXES: [&str; 14] = [
    "sk-ant-api03-",
    "sk-ant-oat01-",
    "sk-ant-ort01-",
    "sk-ant-",
    "sk-proj-",
    "sk-or-",
    "sk-",
    "github_pat_",
    "ghp_",
    "gho_",
    "ghs_",
    "glpat-",
    "xoxb-",
    "AIza",
];

/// The end of a new stand-in, by which it is known.
pub fn new_mark() -> Result<String> {
    let random = crate::sync::random::<16>().context("cannot make a stand-in")?;
    Ok(format!("{}{STAND_IN_END}", hex::encode(random)))
}

pub fn prefix_of(value: &str) -> &'static str {
    let mut prefixes = TOKEN_PREFIXES.into_iter();
    prefixes
        .find(|prefix| value.starts_with(prefix))
        .unwrap_or_default()
}

/// A secret for which the agent gets a stand-in. The proxy swaps the real value in.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CredentialText {
    /// The variable that holds the stand-in. With no `file` or `command`, the value comes from yours.
    pub env: String,
    /// A file that holds the value. It is hidden from the agent.
    pub file: Option<PathPattern>,
    /// A shell command that prints the value. It runs outside the sandbox, at the first use.
    pub command: Option<String>,
    /// Has the proxy sign requests with your AWS keys. `env` is then `AWS_ACCESS_KEY_ID`.
    pub aws: Option<AwsScope>,
    /// Lends an access token from your application default credentials. `env` is then `GOOGLE_APPLICATION_CREDENTIALS`.
    #[serde(default)]
    pub google: bool,
    /// Where the value may go. They must be allowed as any other host is.
    pub hosts: Vec<HostPattern>,
    pub methods: Option<Vec<String>>,
    /// `*` stands for any text.
    pub paths: Option<Vec<String>>,
    /// As in "15m" or "1h". After it a file or a command is asked again, and a variable's lease ends.
    pub ttl: Option<String>,
    /// The user name that git sends with it.
    pub username: Option<String>,
    /// Marks a model's key, which also goes to the URLs in these variables and to the providers that
    /// the agent's own settings name.
    pub provider_env: Option<Vec<String>>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Source {
    Variable,
    File(PathBuf),
    Command(String),
    /// The user's AWS credential chain.
    Aws(AwsScope),
    /// An access token, got with the application default credentials in this file.
    Google(PathBuf),
    Login(Box<Login>),
}

#[derive(Debug, Clone)]
pub struct Credential {
    pub name: String,
    pub source: Source,
    pub hosts: Vec<HostPattern>,
    pub requests: RequestPattern,
    pub ttl: Option<Duration>,
    pub username: String,
    pub is_model_key: bool,
}

impl Credential {
    pub fn new(text: CredentialText, places: &Places) -> Result<Self> {
        let is_name = |name: &str| {
            name.starts_with(|c: char| !c.is_ascii_digit())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        if !is_name(&text.env) {
            return Err(Error::new(format!(
                "`{}` is not the name of a variable",
                text.env
            )));
        }
        if text.hosts.is_empty() {
            return Err(Error::new("a credential needs at least one of `hosts`"));
        }
        let source = source_of(&text, places)?;
        let token_host = google::token_host().filter(|_| text.google);
        let username = text.username.unwrap_or("x-access-token".into());
        if username.is_empty() || username.contains(|c: char| c == ':' || c.is_control()) {
            return Err(Error::new(
                "`username` cannot be empty, or hold a colon or a control character",
            ));
        }
        let urls = text
            .provider_env
            .iter()
            .flatten()
            .filter_map(|name| std::env::var(name).ok());
        Ok(Self {
            hosts: text
                .hosts
                .into_iter()
                .chain(
                    urls.filter_map(|url| Host::of_url(&url))
                        .chain(token_host)
                        .map(Into::into),
                )
                .collect(),
            requests: RequestPattern::new(text.methods.as_deref(), text.paths.as_deref())
                .map_err(Error::new)?,
            ttl: text.ttl.as_deref().map(parse_ttl).transpose()?,
            is_model_key: text.provider_env.is_some(),
            name: text.env,
            source,
            username,
        })
    }

    /// The key that an agent's settings name for one provider.
    fn model_key(name: String, provider: Host, places: &Places) -> Result<Self> {
        let hosts = vec![provider.into()];
        let provider_env = Some(Vec::new());
        Self::new(
            CredentialText {
                env: name,
                hosts,
                provider_env,
                ..CredentialText::default()
            },
            places,
        )
    }

    /// The secrets of a provider, if the user has chosen it.
    fn for_provider(
        provider: &ProviderText,
        choices: &Choices,
        places: &Places,
    ) -> Result<Vec<Self>> {
        let hosts: Vec<HostPattern> = choices
            .hosts_of(provider)
            .into_iter()
            .map(Into::into)
            .collect();
        if hosts.is_empty() {
            return Ok(Vec::new());
        }
        let text = |name: &str| CredentialText {
            env: name.into(),
            hosts: hosts.clone(),
            provider_env: Some(Vec::new()),
            ..CredentialText::default()
        };
        let mut all = Vec::new();
        for name in &provider.keys {
            all.push(Self::new(text(name), places)?);
        }
        if let Some(scope) = choices.aws_scope_of(provider) {
            let aws = Some(scope);
            all.push(Self::new(
                CredentialText {
                    aws,
                    ..text(aws::KEY_VARIABLE)
                },
                places,
            )?);
        }
        if provider.google {
            let file = google::credentials_file(|name| choices.variable(name), places);
            all.push(Self {
                source: Source::Google(file),
                ..Self::new(
                    CredentialText {
                        google: true,
                        ..text(google::FILE_VARIABLE)
                    },
                    places,
                )?
            });
        }
        Ok(all)
    }

    pub(super) fn for_login(
        text: &LoginText,
        login: Login,
        choices: &Choices,
        places: &Places,
    ) -> Self {
        let urls = text
            .provider_env
            .iter()
            .filter_map(|name| choices.variable(name));
        let others = urls
            .filter_map(|url| Host::of_url(&url))
            .chain(login.endpoints.iter().map(|(host, _)| host.clone()));
        Self {
            name: short_path(&login.file.name, &places.workspace),
            hosts: text
                .hosts
                .iter()
                .cloned()
                .chain(others.map(Into::into))
                .collect(),
            source: Source::Login(login.into()),
            requests: RequestPattern::default(),
            ttl: None,
            username: String::new(),
            is_model_key: true,
        }
    }

    pub fn file(&self) -> Option<&PathBuf> {
        match &self.source {
            Source::File(file) => Some(file),
            _ => None,
        }
    }

    pub fn login(&self) -> Option<&Login> {
        match &self.source {
            Source::Login(login) => Some(login),
            _ => None,
        }
    }

    pub fn has_value(&self) -> bool {
        match &self.source {
            Source::Variable => std::env::var_os(&self.name).is_some_and(|value| !value.is_empty()),
            Source::Google(file) => file.is_file(),
            _ => true,
        }
    }

    /// Has its value redacted from now on, if that can be had without running a command.
    pub fn keep_secret(&self) {
        let value = match &self.source {
            Source::Variable => std::env::var(&self.name).ok(),
            Source::File(file) => read_small(file, MAX_VALUE_BYTES)
                .ok()
                .and_then(|bytes| String::from_utf8(bytes).ok()),
            _ => None,
        };
        if let Some(value) = &value {
            self.redact(value.trim());
        }
    }

    /// A local model's key is often a plain word, which must stay in other text.
    pub fn is_secret(&self, value: &str) -> bool {
        !self.is_model_key || secrets::is_unguessable(value)
    }

    pub fn redact(&self, value: &str) {
        if self.is_secret(value) {
            secrets::learn(value);
        }
    }

    pub fn goes_to(&self, host: &Host) -> bool {
        self.hosts.iter().any(|pattern| pattern.matches(host))
    }

    pub fn serves(&self, request: &HttpRequest) -> bool {
        self.goes_to(&request.host) && self.requests.matches(request)
    }

    pub fn describe(&self) -> String {
        let mut hosts: Vec<String> = Vec::new();
        for host in self.hosts.iter().map(ToString::to_string) {
            if !hosts.contains(&host) {
                hosts.push(host);
            }
        }
        format!("credential `{}` toward {}", self.name, some_of(&hosts))
    }
}

fn source_of(text: &CredentialText, places: &Places) -> Result<Source> {
    match (&text.file, &text.command, &text.aws, text.google) {
        (None, None, None, false) => Ok(Source::Variable),
        (Some(file), None, None, false) => {
            let file = places.expand(Path::new(file.as_ref()));
            Ok(Source::File(canonical(
                &file.ok_or(Error::new("the file's variable is not set"))?,
            )))
        }
        (None, Some(command), None, false) if command.trim().is_empty() => {
            Err(Error::new("the credential's `command` is empty"))
        }
        (None, Some(command), None, false) => Ok(Source::Command(command.clone())),
        (None, None, Some(scope), false)
            if text.env == aws::KEY_VARIABLE
                && !scope.services.is_empty()
                && !scope.regions.is_empty() =>
        {
            Ok(Source::Aws(scope.clone()))
        }
        (_, _, Some(_), _) => Err(Error::new(
            "`aws` needs a service, a region and `env = \"AWS_ACCESS_KEY_ID\"`, and takes no `file` or `command`",
        )),
        (None, None, None, true) if text.env == google::FILE_VARIABLE => {
            let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
            Ok(Source::Google(google::credentials_file(variable, places)))
        }
        (_, _, _, true) => Err(Error::new(
            "`google` needs `env = \"GOOGLE_APPLICATION_CREDENTIALS\"`, and takes no `file` or `command`",
        )),
        _ => Err(Error::new(
            "a credential takes a `file` or a `command`, not both",
        )),
    }
}

/// Of two with one name the later counts. `--env NAME` hands the agent the real value of a model's key.
pub(super) fn in_force(
    written: Vec<Credential>,
    providers: &[ProviderText],
    flags: &Flags,
    places: &Places,
) -> Result<Vec<Credential>> {
    let mut all: Vec<Credential> = Vec::new();
    for credential in written {
        all.retain(|earlier| earlier.name != credential.name);
        all.push(credential);
    }
    for credential in all.iter_mut().filter(|credential| credential.is_model_key) {
        let has_own_key = |host: &&Host| {
            flags
                .model_keys
                .iter()
                .any(|(name, own)| own.as_ref() == Some(*host) && *name != credential.name)
        };
        credential.hosts.extend(
            flags
                .providers
                .iter()
                .filter(|host| !has_own_key(host))
                .cloned()
                .map(Into::into),
        );
    }
    for (name, provider) in flags
        .model_keys
        .iter()
        .filter_map(|(name, host)| Some((name, host.clone()?)))
    {
        match all.iter_mut().find(|credential| credential.name == *name) {
            Some(known) if known.is_model_key && !known.goes_to(&provider) => {
                known.hosts.push(provider.into());
            }
            Some(_) => {}
            None => all.push(Credential::model_key(name.clone(), provider, places)?),
        }
    }
    for provider in providers {
        for credential in Credential::for_provider(provider, &flags.choices, places)? {
            match all.iter_mut().find(|known| known.name == credential.name) {
                Some(known) if known.is_model_key => known.hosts.extend(credential.hosts),
                Some(_) => {}
                None => all.push(credential),
            }
        }
    }
    all.retain(|credential| {
        credential.has_value() && !(credential.is_model_key && flags.env.contains(&credential.name))
    });
    Ok(all)
}

fn parse_ttl(text: &str) -> Result<Duration> {
    const LONGEST: Duration = Duration::from_secs(366 * 24 * 3600);
    let days_are_24_hours = jiff::SpanRelativeTo::days_are_24_hours();
    let time = text
        .parse::<jiff::Span>()
        .and_then(|span| span.to_duration(days_are_24_hours));
    time.ok()
        .and_then(|time| Duration::try_from(time).ok())
        .filter(|time| (Duration::from_secs(1)..=LONGEST).contains(time))
        .ok_or_else(|| {
            Error::new(format!(
                "`{text}` is no lifetime; write one from \"1s\" to \"366d\", such as \"1h\""
            ))
        })
}

//! An agent's browser log-in: the file that holds its tokens, and where those may go.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::document::read_small;
use super::hosts::HostPattern;
use super::paths::{PathPattern, Places, canonical};
use super::providers::Choices;
use super::settings;
use crate::event::{Host, HttpRequest};

pub const MAX_FILE_BYTES: u64 = 1 << 20;

/// By the names that OAuth gives them.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum Token {
    #[serde(rename = "access_token")]
    Access,
    #[serde(rename = "refresh_token")]
    Refresh,
    #[serde(rename = "id_token")]
    Id,
    #[serde(rename = "api_key")]
    ApiKey,
}

impl Token {
    /// Each with its field in the reply of a token endpoint.
    pub const ISSUED: [(Self, &str); 3] = [
        (Self::Access, "access_token"),
        (Self::Refresh, "refresh_token"),
        (Self::Id, "id_token"),
    ];

    /// The others go to the token endpoint alone.
    pub fn authorizes_requests(self) -> bool {
        matches!(self, Self::Access | Self::ApiKey)
    }
}

/// A log-in by OAuth, whose tokens the agent keeps in a JSON file. It gets stand-ins for them.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LoginText {
    /// The first one counts whose variables are set.
    file: Vec<PathPattern>,
    /// Where each token is in the file, as a JSON pointer.
    keys: BTreeMap<Token, String>,
    /// Top-level keys that the file may have while the agent is logged out.
    #[serde(default)]
    other_keys: Vec<String>,
    /// The agent's OAuth client. Only its log-ins are answered with stand-ins.
    client_id: String,
    /// The starts of the URLs that issue, refresh and revoke tokens. They may have `{VARIABLE}`.
    token_urls: Vec<String>,
    /// Where the access token may go, besides the providers that the agent's own settings name.
    pub hosts: Vec<HostPattern>,
    /// Variables that hold the URL of another such host.
    #[serde(default)]
    pub provider_env: Vec<String>,
    /// When the agent keeps its tokens elsewhere. Written as a provider's `chosen_by`.
    #[serde(default)]
    unless: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LoginFile {
    /// In a canonical folder.
    pub name: PathBuf,
    /// Where the name led when the session began, if it is a symlink.
    pub target: PathBuf,
    /// Sessions take turns at changing the file by this one, which no agent can reach.
    pub lock: PathBuf,
    pub keys: BTreeMap<Token, String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Login {
    pub file: LoginFile,
    pub client_id: String,
    /// Each host, with the start of a path.
    pub endpoints: Vec<(Host, String)>,
    other_keys: Vec<String>,
}

impl LoginText {
    /// None if the agent does not use this log-in here.
    pub fn resolve(&self, choices: &Choices, places: &Places) -> Option<Login> {
        if self.unless.iter().any(|condition| choices.holds(condition)) {
            return None;
        }
        let mut written = self.file.iter().map(|file| Path::new(file.as_ref()));
        let path = written.find_map(|file| places.expand(file))?;
        let target = canonical(&path);
        let id = blake3::hash(target.as_os_str().as_encoded_bytes()).to_hex();
        let file = LoginFile {
            name: canonical(path.parent()?).join(path.file_name()?),
            lock: places.store.join(format!("log-in-{id:.16}.lock")),
            keys: self.keys.clone(),
            target,
        };
        let endpoint = |template: &String| {
            let url = choices.fill(template)?;
            let path = url.splitn(4, '/').nth(3).unwrap_or_default();
            Some((Host::of_url(&url)?, format!("/{path}")))
        };
        Some(Login {
            file,
            client_id: self.client_id.clone(),
            endpoints: self.token_urls.iter().filter_map(endpoint).collect(),
            other_keys: self.other_keys.clone(),
        })
    }
}

impl LoginFile {
    pub fn is_at(&self, path: &Path) -> bool {
        path == self.name || path == self.target
    }

    /// Where new content waits to take the place of the file at `path`. It is hidden from the agent.
    pub fn spare_for(path: &Path) -> PathBuf {
        let mut spare = path.as_os_str().to_owned();
        spare.push(".chiton");
        spare.into()
    }

    pub fn token_in<'a>(&self, content: &'a Value, token: Token) -> Option<&'a str> {
        let value = content.pointer(self.keys.get(&token)?)?.as_str();
        value.filter(|value| !value.is_empty())
    }

    /// Does nothing if the file keeps no such token.
    pub fn set_token(&self, content: &mut Value, token: Token, value: &str) {
        if let Some((table, name)) = self.keys.get(&token).and_then(|key| key.rsplit_once('/'))
            && let Some(Value::Object(fields)) = content.pointer_mut(table)
        {
            fields.insert(name.into(), value.into());
        }
    }
}

/// Null if it is no JSON object.
pub fn parse(content: &[u8]) -> Value {
    settings::parse(Path::new(""), content).map_or(Value::Null, Value::Object)
}

impl Login {
    pub fn is_endpoint(&self, request: &HttpRequest) -> bool {
        self.endpoints
            .iter()
            .any(|(host, path)| *host == request.host && request.target.starts_with(path))
    }

    /// Also true while the agent is logged out.
    pub fn has_known_format(&self) -> bool {
        let Ok(bytes) = read_small(&self.file.target, MAX_FILE_BYTES) else {
            return !self.file.target.exists();
        };
        let content = parse(&bytes);
        let Some(fields) = content.as_object() else {
            return bytes.trim_ascii().is_empty();
        };
        let mut tokens = self.file.keys.keys();
        tokens.any(|token| self.file.token_in(&content, *token).is_some())
            || fields
                .iter()
                .all(|(key, value)| value.is_null() || self.other_keys.contains(key))
    }
}

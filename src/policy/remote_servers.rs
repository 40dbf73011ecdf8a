//! MCP servers that are reached over HTTP. The proxy is their gateway.

use serde::Deserialize;

use crate::event::Host;

#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct ServerUrl {
    pub host: Host,
    /// With no query, and no slash at its end.
    pub path: String,
}

impl TryFrom<String> for ServerUrl {
    type Error = String;

    fn try_from(url: String) -> Result<Self, String> {
        let host = Host::of_url(&url).ok_or_else(|| format!("`{url}` is no http or https URL"))?;
        let without_query = url.split(['?', '#']).next().unwrap_or_default();
        let path = without_query.splitn(4, '/').nth(3).unwrap_or_default();
        Ok(Self {
            host,
            path: format!("/{path}").trim_end_matches('/').into(),
        })
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct RemoteServer {
    pub name: String,
    pub url: ServerUrl,
}

impl RemoteServer {
    pub fn is_at(&self, path: &str) -> bool {
        path.trim_end_matches('/') == self.url.path
    }
}

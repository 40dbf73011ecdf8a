//! The hosts at which the agent reaches its model.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::aws::AwsScope;
use super::hosts::HostPattern;
use super::known::KNOWN;
use super::patterns::wildcard_matches;
use crate::event::Host;

/// A provider that is reached once the user's own settings choose it.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProviderText {
    /// Any of: `$VARIABLE`, if it is set and not 0 or false; a `--flag`; `KEY=VALUE` in the agent's settings, where
    /// the value may end in `*`.
    chosen_by: Vec<String>,
    /// URLs, in which `{A|B|c}` stands for the first that is set of the variables `A` and `B`, or else for `c`.
    urls: Vec<String>,
    /// What the proxy signs toward these URLs. Its regions may have `{…}` too.
    aws: Option<AwsScope>,
    /// Whether it takes an access token from Google's application default credentials.
    #[serde(default)]
    pub google: bool,
    /// Variables that may hold its key. The agent gets stand-ins.
    #[serde(default)]
    pub keys: Vec<String>,
}

/// What the user has told the agent by flags, variables and their own settings.
#[derive(Debug, Default, Clone)]
pub struct Choices {
    pub arguments: Vec<String>,
    /// Those that the settings set for the agent itself.
    variables: BTreeMap<String, String>,
    /// Each key with a text for its value, at any depth of the settings.
    values: Vec<(String, String)>,
}

impl Choices {
    pub fn add(&mut self, settings: &Value) {
        for (name, value) in settings["env"].as_object().into_iter().flatten() {
            let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
            self.variables.insert(name.clone(), text);
        }
        self.add_values(settings);
    }

    fn add_values(&mut self, settings: &Value) {
        for (key, value) in settings.as_object().into_iter().flatten() {
            match value {
                Value::String(text) => self.values.push((key.clone(), text.clone())),
                // Claude Code's file of state has every project's section.
                _ if key == "projects" => {}
                _ => self.add_values(value),
            }
        }
    }

    pub fn variable(&self, name: &str) -> Option<String> {
        let value = self
            .variables
            .get(name)
            .cloned()
            .or_else(|| std::env::var(name).ok());
        value.filter(|value| !value.is_empty())
    }

    pub(super) fn holds(&self, condition: &str) -> bool {
        if let Some(name) = condition.strip_prefix('$') {
            return self
                .variable(name)
                .is_some_and(|value| !["0", "false"].contains(&&*value.to_lowercase()));
        }
        match condition.split_once('=') {
            Some((key, wanted)) => self
                .values
                .iter()
                .any(|(own, value)| own == key && wildcard_matches(wanted, value)),
            None => self.arguments.iter().any(|word| word == condition),
        }
    }

    /// None if a variable that it needs is not set, or holds more than a name, which could lead to another host.
    pub fn fill(&self, template: &str) -> Option<String> {
        let Some((before, rest)) = template.split_once('{') else {
            return Some(template.into());
        };
        let (names, after) = rest.split_once('}')?;
        let value = names.split('|').find_map(|name| {
            if name.starts_with(|c: char| c.is_ascii_uppercase()) {
                self.variable(name)
            } else {
                Some(name.into())
            }
        })?;
        let is_name = value.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
        (is_name || before.is_empty() && after.is_empty())
            .then_some(format!("{before}{value}{}", self.fill(after)?))
    }

    pub fn aws_scope_of(&self, provider: &ProviderText) -> Option<AwsScope> {
        let scope = provider.aws.as_ref()?;
        Some(AwsScope {
            services: scope.services.clone(),
            regions: scope
                .regions
                .iter()
                .filter_map(|region| self.fill(region))
                .collect(),
            profile: scope
                .profile
                .clone()
                .or_else(|| self.variable("AWS_PROFILE")),
        })
    }

    pub fn hosts_of(&self, provider: &ProviderText) -> Vec<Host> {
        if !provider
            .chosen_by
            .iter()
            .any(|condition| self.holds(condition))
        {
            return Vec::new();
        }
        provider
            .urls
            .iter()
            .filter_map(|url| Host::of_url(&self.fill(url)?))
            .collect()
    }
}

#[derive(Debug)]
pub struct Providers {
    /// Those that the user named or chose, which may be on their own network.
    pub named: Vec<Host>,
    /// Those that the agent's own profile allows.
    pub usual: Vec<HostPattern>,
    /// Those that only the project's settings name.
    pub projects: Vec<Host>,
}

impl Providers {
    pub fn serves(&self, host: &Host) -> bool {
        self.named.contains(host) || self.usual.iter().any(|pattern| pattern.matches(host))
    }

    /// Also for a host that only looks like a provider's, which is not allowed without an ask.
    pub fn may_serve(&self, host: &Host) -> bool {
        self.serves(host)
            || self.projects.contains(host)
            || KNOWN.likely_providers.contains(&host.to_string())
    }

    pub fn is_empty(&self) -> bool {
        self.named.is_empty() && self.usual.is_empty() && self.projects.is_empty()
    }
}

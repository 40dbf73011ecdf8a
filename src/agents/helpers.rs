//! The files and variables that the user's own settings name for key helpers, status lines, hooks and
//! MCP servers. The agent holds stand-ins for the variables, and only the helper gets their values.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use super::mcp::words;
use crate::calls::Needs;
use crate::error::{Context, Result};
use crate::event::{Host, secrets};
use crate::policy::document::read_small;
use crate::policy::{Places, canonical, is_beneath};

const MAX_SCRIPT_BYTES: u64 = 256 << 10;
const STAND_IN: &str = "withheld-by-chiton-";
/// Keys whose value is a command.
pub const COMMAND_KEYS: [&str; 8] = [
    "command",
    "apiKeyHelper",
    "notify",
    "headersHelper",
    "otelHeadersHelper",
    "awsAuthRefresh",
    "awsCredentialExport",
    "gcpAuthRefresh",
];

#[derive(Default)]
pub struct Helper {
    pub command: Vec<String>,
    variables: BTreeSet<String>,
    files: Vec<PathBuf>,
    pub needs: Arc<Needs>,
}

#[derive(Default)]
pub struct Helpers {
    pub all: Vec<Helper>,
    /// What the agent reads into its settings by itself.
    pub agents_files: Vec<PathBuf>,
    /// Variables that go into requests to one host.
    pub keys: Vec<(String, Option<Host>)>,
    /// Variables that the agent would need for itself.
    pub others: BTreeSet<String>,
}

fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// `$NAME`, `${NAME}` and `{env:NAME}`, if the user has set them.
fn variables_in(text: &str) -> impl Iterator<Item = String> {
    let rests = text
        .split('$')
        .skip(1)
        .map(|rest| rest.trim_start_matches('{'))
        .chain(text.split("{env:").skip(1));
    let names = rests.filter_map(|rest| rest.split(|c| !is_in_name(c)).next());
    names
        .filter(|name| !name.is_empty() && std::env::var_os(name).is_some())
        .map(Into::into)
}

fn paths_in(text: &str, places: &Places) -> Vec<PathBuf> {
    let text = text.replace("${HOME}", "~");
    let pieces = text.split(|c: char| c.is_whitespace() || "\"'=<>();|&`".contains(c));
    let quoted = text.split(['"', '\'']);
    let paths = pieces
        .chain(quoted)
        .filter(|word| word.starts_with(['/', '~', '$']));
    let paths = paths
        .filter_map(|word| places.expand(Path::new(word)))
        .map(|path| canonical(&path));
    paths
        .filter(|path| path.exists() && !is_beneath(&places.home, path))
        .collect()
}

/// Every string in a value.
fn texts(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => vec![text],
        Value::Array(items) => items.iter().flat_map(texts).collect(),
        Value::Object(fields) => fields.values().flat_map(texts).collect(),
        _ => Vec::new(),
    }
}

impl Helpers {
    /// Recursion is bounded by the parsers' limits on nesting.
    pub fn add(&mut self, settings: &Value, places: &Places) {
        if let Some(text) = settings.as_str() {
            let files = text
                .split("{file:")
                .skip(1)
                .filter_map(|rest| rest.split_once('}'));
            self.agents_files
                .extend(files.flat_map(|(path, _)| paths_in(path, places)));
            self.others.extend(
                variables_in(text).filter(|name| text.contains(&format!("{{env:{name}}}"))),
            );
        }
        for key in COMMAND_KEYS {
            let command = words(&settings[key]);
            if !command.is_empty() {
                self.add_helper(
                    [command, words(&settings["args"])].concat(),
                    settings,
                    places,
                );
            }
        }
        let urls = ["url", "httpUrl", "baseURL", "base_url"]
            .iter()
            .filter_map(|key| settings[key].as_str());
        if let Some(host) = urls.filter_map(Host::of_url).next() {
            let in_headers = texts(&settings["headers"])
                .into_iter()
                .flat_map(variables_in);
            let by_name = ["bearer_token_env_var", "env_http_headers"]
                .iter()
                .flat_map(|key| texts(&settings[key]));
            self.keys.extend(
                in_headers
                    .chain(by_name.map(Into::into))
                    .map(|name| (name, Some(host.clone()))),
            );
        }
        let values = settings
            .as_object()
            .into_iter()
            .flat_map(|fields| fields.values());
        for value in values.chain(settings.as_array().into_iter().flatten()) {
            self.add(value, places);
        }
    }

    fn add_helper(&mut self, command: Vec<String>, settings: &Value, places: &Places) {
        let given = ["env", "environment"]
            .iter()
            .flat_map(|key| texts(&settings[key]));
        let mut text = command
            .iter()
            .map(String::as_str)
            .chain(given)
            .collect::<Vec<_>>()
            .join("\"\n\"");
        // A shell script of the user's speaks for them too, unless the agent could have written it.
        for file in paths_in(&text, places)
            .iter()
            .filter(|file| !is_beneath(file, &places.workspace))
        {
            let script = String::from_utf8(read_small(file, MAX_SCRIPT_BYTES).unwrap_or_default())
                .unwrap_or_default();
            let is_shell = script
                .lines()
                .next()
                .is_some_and(|line| line.starts_with("#!") && line.ends_with("sh"));
            if is_shell || file.extension().is_some_and(|kind| kind == "sh") {
                text = format!("{text}\n{script}");
            }
        }
        let by_name = words(&settings["env_vars"])
            .into_iter()
            .filter(|name| std::env::var_os(name).is_some());
        let variables = variables_in(&text).chain(by_name).collect();
        self.all.push(Helper {
            command,
            variables,
            files: paths_in(&text, places),
            ..Helper::default()
        });
    }

    /// The scripts that are given something, which must then stay as the user wrote them.
    pub fn scripts(&self) -> impl Iterator<Item = &PathBuf> {
        let files = self.all.iter().flat_map(|helper| &helper.files);
        files.filter(|file| {
            file.is_file()
                && read_small(file, MAX_SCRIPT_BYTES).is_ok_and(|text| text.starts_with(b"#!"))
                || file.extension().is_some_and(|kind| kind == "sh")
        })
    }

    /// The variables that the settings name and that will reach nobody.
    pub fn unserved(
        &self,
        is_passed: impl Fn(&str) -> bool,
        is_supervised: bool,
    ) -> BTreeSet<&String> {
        let of_helpers = self
            .all
            .iter()
            .flat_map(|helper| &helper.variables)
            .collect::<BTreeSet<_>>();
        let own = self.others.iter().filter(|name| !of_helpers.contains(name));
        let all = own.chain(of_helpers.iter().copied().filter(|_| !is_supervised));
        all.filter(|name| !is_passed(name)).collect()
    }

    /// Puts a stand-in into `env` for each variable that it lacks. It is as long as the value, so that
    /// one can be written over the other in a program that has just been loaded.
    pub fn stand_in(&mut self, env: &mut BTreeMap<OsString, OsString>) -> Result<()> {
        let mut made = BTreeMap::new();
        for name in self.all.iter().flat_map(|helper| &helper.variables) {
            let Some(value) = std::env::var(name)
                .ok()
                .filter(|_| !env.contains_key(&OsString::from(name)))
            else {
                continue;
            };
            let mut random = vec![0; value.len()];
            ring::rand::SecureRandom::fill(&ring::rand::SystemRandom::new(), &mut random)
                .context("cannot get random bytes")?;
            let start = if value.len() >= 2 * STAND_IN.len() {
                STAND_IN
            } else {
                ""
            };
            let stand_in = format!("{start}{}", hex::encode(random))[..value.len()].to_owned();
            if secrets::is_unguessable(&value) {
                secrets::learn(&value);
            }
            env.insert(name.into(), stand_in.clone().into());
            made.insert(name.clone(), (stand_in, value));
        }
        for helper in &mut self.all {
            let values = helper
                .variables
                .iter()
                .filter_map(|name| made.get(name))
                .cloned()
                .collect();
            helper.needs = Arc::new(Needs {
                files: helper.files.clone(),
                values,
            });
        }
        Ok(())
    }
}

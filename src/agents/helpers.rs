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
const STAND_IN_PREFIX: &str = "withheld-by-chiton-";
/// Keys whose value is a command.
const COMMAND_KEYS: [&str; 8] = [
    "command",
    "apiKeyHelper",
    "notify",
    "headersHelper",
    "otelHeadersHelper",
    "awsAuthRefresh",
    "awsCredentialExport",
    "gcpAuthRefresh",
];

/// A program that the agent runs because the user's settings say so.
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
    pub agents_variables: BTreeSet<String>,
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

/// The existing paths that `text` names from the root or the home folder, except those that hold the whole
/// home folder.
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
        _ => children(value).into_iter().flat_map(texts).collect(),
    }
}

/// The values directly inside an object or a list.
pub fn children(value: &Value) -> Vec<&Value> {
    match value {
        Value::Array(items) => items.iter().collect(),
        Value::Object(fields) => fields.values().collect(),
        _ => Vec::new(),
    }
}

/// The commands that this table itself gives, each with the table's `args`.
pub fn commands_in(table: &Value) -> Vec<Vec<String>> {
    let mut commands = Vec::new();
    for key in COMMAND_KEYS {
        let mut command = words(&table[key]);
        if !command.is_empty() {
            command.extend(words(&table["args"]));
            commands.push(command);
        }
    }
    commands
}

fn has_shell_extension(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "sh")
}

/// The text of `file`, if it is a shell script.
fn read_shell_script(file: &Path) -> Option<String> {
    let text = String::from_utf8(read_small(file, MAX_SCRIPT_BYTES).ok()?).ok()?;
    let first_line = text.lines().next()?;
    let has_shebang = first_line.starts_with("#!") && first_line.ends_with("sh");
    (has_shebang || has_shell_extension(file)).then_some(text)
}

/// Random text of this length, which says what it is if there is room.
fn new_stand_in(length: usize) -> Result<String> {
    let mut random = vec![0; length];
    ring::rand::SecureRandom::fill(&ring::rand::SystemRandom::new(), &mut random)
        .context("cannot get random bytes")?;
    let mut stand_in = hex::encode(random);
    if length >= 2 * STAND_IN_PREFIX.len() {
        stand_in.insert_str(0, STAND_IN_PREFIX);
    }
    stand_in.truncate(length);
    Ok(stand_in)
}

impl Helpers {
    /// Searches `settings` to any depth. Recursion is bounded by the parsers' limits on nesting.
    pub fn add(&mut self, settings: &Value, places: &Places) {
        if let Some(text) = settings.as_str() {
            self.add_placeholders(text, places);
        }
        for command in commands_in(settings) {
            self.add_helper(command, settings, places);
        }
        self.add_keys(settings);
        for child in children(settings) {
            self.add(child, places);
        }
    }

    /// opencode fills in `{file:PATH}` and `{env:NAME}` by itself.
    fn add_placeholders(&mut self, text: &str, places: &Places) {
        for rest in text.split("{file:").skip(1) {
            if let Some((path, _)) = rest.split_once('}') {
                self.agents_files.extend(paths_in(path, places));
            }
        }
        for name in variables_in(text) {
            if text.contains(&format!("{{env:{name}}}")) {
                self.agents_variables.insert(name);
            }
        }
    }

    /// A table with a URL may name variables for the headers of requests to it.
    fn add_keys(&mut self, table: &Value) {
        let host = ["url", "httpUrl", "baseURL", "base_url"]
            .iter()
            .find_map(|key| Host::of_url(table[key].as_str()?));
        let Some(host) = host else { return };
        for name in texts(&table["headers"]).into_iter().flat_map(variables_in) {
            self.keys.push((name, Some(host.clone())));
        }
        for key in ["bearer_token_env_var", "env_http_headers"] {
            for name in texts(&table[key]) {
                self.keys.push((name.into(), Some(host.clone())));
            }
        }
    }

    fn add_helper(&mut self, command: Vec<String>, table: &Value, places: &Places) {
        let mut pieces: Vec<&str> = command.iter().map(String::as_str).collect();
        pieces.extend(texts(&table["env"]));
        pieces.extend(texts(&table["environment"]));
        // The quotes let `paths_in` find a piece that is a path with a space in it.
        let mut text = pieces.join("\"\n\"");
        // A shell script of the user's speaks for them too, unless the agent could have written it.
        for file in paths_in(&text, places) {
            if !is_beneath(&file, &places.workspace)
                && let Some(script) = read_shell_script(&file)
            {
                text = format!("{text}\n{script}");
            }
        }
        let by_name = words(&table["env_vars"])
            .into_iter()
            .filter(|name| std::env::var_os(name).is_some());
        self.all.push(Helper {
            command,
            variables: variables_in(&text).chain(by_name).collect(),
            files: paths_in(&text, places),
            needs: Arc::default(),
        });
    }

    /// The scripts that are given something, which must then stay as the user wrote them.
    pub fn scripts(&self) -> impl Iterator<Item = &PathBuf> {
        let has_shebang = |file: &Path| {
            file.is_file()
                && read_small(file, MAX_SCRIPT_BYTES).is_ok_and(|text| text.starts_with(b"#!"))
        };
        let files = self.all.iter().flat_map(|helper| &helper.files);
        files.filter(move |file| has_shebang(file) || has_shell_extension(file))
    }

    /// The variables that the settings name and that will reach nobody.
    pub fn unserved(
        &self,
        is_passed: impl Fn(&str) -> bool,
        is_supervised: bool,
    ) -> BTreeSet<&String> {
        let mut names: BTreeSet<&String> = self.agents_variables.iter().collect();
        // Only a supervisor can hand a helper its values.
        for name in self.all.iter().flat_map(|helper| &helper.variables) {
            if is_supervised {
                names.remove(name);
            } else {
                names.insert(name);
            }
        }
        names.retain(|name| !is_passed(name));
        names
    }

    /// Puts a stand-in into `env` for each variable that it lacks. It is as long as the value, so that
    /// one can be written over the other in a program that has just been loaded.
    pub fn add_stand_ins(&mut self, env: &mut BTreeMap<OsString, OsString>) -> Result<()> {
        let mut made = BTreeMap::new();
        for name in self.all.iter().flat_map(|helper| &helper.variables) {
            if env.contains_key(&OsString::from(name)) {
                continue;
            }
            let Ok(value) = std::env::var(name) else {
                continue;
            };
            if secrets::is_unguessable(&value) {
                secrets::learn(&value);
            }
            let stand_in = new_stand_in(value.len())?;
            env.insert(name.into(), stand_in.clone().into());
            made.insert(name.clone(), (stand_in, value));
        }
        for helper in &mut self.all {
            let values = helper.variables.iter().filter_map(|name| made.get(name));
            helper.needs = Arc::new(Needs {
                files: helper.files.clone(),
                values: values.cloned().collect(),
            });
        }
        Ok(())
    }
}

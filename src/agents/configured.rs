//! The hooks, MCP servers and model providers that an agent's settings named when the session began.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::helpers::{Helpers, children, commands_in};
use super::mcp::{self, Server, words};
use crate::event::Host;
use crate::event::text::command_line;
use crate::policy::document::read_small;
use crate::policy::inherited::{KILO, OPENCODE};
use crate::policy::{Flags, Places, base_name, canonical, is_beneath, settings, shell};

pub const MAX_SETTINGS_BYTES: u64 = 64 << 20;
const PROVIDER_KEYS: [&str; 6] = [
    "base_url",
    "chatgpt_base_url",
    "baseUrl",
    "openai_base_url",
    "baseURL",
    "ANTHROPIC_BASE_URL",
];
const SERVER_TABLES: [&str; 3] = ["mcpServers", "mcp_servers", "mcp"];
const SCRIPT_EXTENSIONS: [&str; 8] = ["js", "mjs", "cjs", "ts", "py", "sh", "rb", "jar"];

#[derive(Default)]
pub struct Configured {
    /// Each is a shell command, or a program and its arguments.
    commands: Vec<Vec<String>>,
    /// Of MCP servers. The agent's connections to these ask.
    pub hosts: Vec<Host>,
    /// The MCP servers that apply here, from the most general file to the most particular.
    pub servers: Vec<Server>,
    /// Servers that the settings switch off by name.
    pub disabled: Vec<String>,
    /// Whether Codex takes this project's own settings.
    pub is_project_trusted: bool,
    pub helpers: Helpers,
    providers: Vec<Host>,
    model_keys: Vec<(String, Option<Host>)>,
}

/// One file of settings, or what a flag or a variable gives in place of one.
struct Layer {
    file: Option<PathBuf>,
    values: Value,
}

impl Configured {
    /// Opens in `flags` what the user's own settings need. A project's settings open nothing.
    pub fn read(
        files: &[impl AsRef<str>],
        argv: &[OsString],
        places: &Places,
        flags: &mut Flags,
    ) -> Self {
        let argv: Vec<String> = argv
            .iter()
            .map(|word| word.to_string_lossy().into())
            .collect();
        let (project_files, user_files): (Vec<_>, Vec<_>) = files
            .iter()
            .filter_map(|file| places.expand(Path::new(file.as_ref())))
            .partition(|file| is_beneath(file, &places.workspace));
        let user = load_layers(user_files);
        let project = load_layers(project_files);
        let given = given_layers(&argv, places);
        let users_for_project = sections_for_project(&user, places);

        let mut configured = Self::default();
        for layer in user.iter().chain(&given) {
            configured.add(&layer.values);
            configured.add_helpers(&layer.values, places);
            flags.choices.add(&layer.values);
        }
        flags.choices.arguments.clone_from(&argv);
        configured.is_project_trusted = users_for_project
            .iter()
            .any(|layer| layer.values["trust_level"] == "trusted");
        for layer in [&user, &project, &users_for_project, &given]
            .into_iter()
            .flatten()
        {
            configured.add_servers(&layer.values, layer.file.as_deref());
        }
        flags
            .remote_servers
            .extend(configured.servers.iter().filter_map(Server::remote));
        if let Some(server) = mcp::unwrapped(&argv) {
            configured.commands.push(server.into());
        }
        configured.open_what_is_needed(places, flags);

        for layer in &project {
            configured.add(&layer.values);
        }
        flags.project_providers.append(&mut configured.providers);
        configured
    }

    /// Claude Code's file of state has every project's servers, of which only this one's will run.
    fn add_helpers(&mut self, settings: &Value, places: &Places) {
        for (folder, section) in settings["projects"].as_object().into_iter().flatten() {
            if is_beneath(&places.workspace, Path::new(folder)) {
                self.helpers.add(section, places);
            }
        }
        let fields = settings.as_object().into_iter().flatten();
        let general: Map<String, Value> = fields
            .filter(|(key, _)| *key != "projects")
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect();
        self.helpers.add(&general.into(), places);
    }

    /// Opens the scripts, providers and keys that have been found so far.
    fn open_what_is_needed(&mut self, places: &Places, flags: &mut Flags) {
        flags.helper_scripts.extend(self.helpers.scripts().cloned());
        for command in &self.commands {
            flags.scripts.extend(programs_named(command, places));
        }
        flags.providers.append(&mut self.providers);
        flags.model_keys.append(&mut self.helpers.keys);
        flags.model_keys.append(&mut self.model_keys);
    }

    pub fn add_servers(&mut self, settings: &Value, file: Option<&Path>) {
        for key in ["disabledMcpjsonServers", "disabledMcpServers"] {
            self.disabled.extend(words(&settings[key]));
        }
        for table in SERVER_TABLES {
            for (name, fields) in settings[table].as_object().into_iter().flatten() {
                // Codex and opencode lay one definition over another, key by key.
                let mut definition = if table == "mcpServers" {
                    Map::new()
                } else {
                    self.latest_definition(name)
                };
                if let Some(fields) = fields.as_object() {
                    definition.extend(fields.clone());
                }
                self.add_server(Server {
                    name: name.clone(),
                    definition: definition.into(),
                    file: file.map(Into::into),
                });
            }
        }
    }

    fn latest_definition(&self, name: &str) -> Map<String, Value> {
        let server = self.servers.iter().rfind(|server| server.name == name);
        let definition = server.and_then(|server| server.definition.as_object());
        definition.cloned().unwrap_or_default()
    }

    fn add_server(&mut self, server: Server) {
        let host = server.remote().map(|remote| remote.url.host);
        let command = server.command();
        if host.is_none() && command.is_empty() {
            return;
        }
        if let Some(host) = host {
            self.hosts.push(host);
        }
        if !command.is_empty() {
            self.commands.push(command);
        }
        self.servers.push(server);
    }

    /// Finds the commands, providers and model keys at any depth of `settings`.
    pub fn add(&mut self, settings: &Value) {
        for command in commands_in(settings) {
            if let Some(server) = mcp::unwrapped(&command) {
                self.commands.push(server.into());
            }
            self.commands.push(command);
        }
        let provider = PROVIDER_KEYS
            .iter()
            .find_map(|key| Host::of_url(settings[key].as_str()?));
        if let Some(host) = &provider {
            self.providers.push(host.clone());
        }
        if let Some(name) = model_key_variable(settings) {
            self.model_keys.push((name.into(), provider));
        }
        for child in children(settings) {
            self.add(child);
        }
    }

    /// `script` is what `argv` gives to a shell, if it is one.
    pub fn runs(&self, argv: &[String], script: Option<&str>) -> bool {
        self.commands
            .iter()
            .any(|command| is_run_by(command, argv, script))
    }
}

fn load(file: &Path) -> Option<Value> {
    let content = read_small(file, MAX_SETTINGS_BYTES).ok()?;
    settings::parse(file, &content).map(Value::from)
}

fn load_layers(files: Vec<PathBuf>) -> Vec<Layer> {
    let mut layers = Vec::new();
    for file in files {
        if let Some(values) = load(&file) {
            layers.push(Layer {
                file: Some(file),
                values,
            });
        }
    }
    layers
}

/// The settings on the command line and in the environment.
fn given_layers(argv: &[String], places: &Places) -> Vec<Layer> {
    let mut given: Vec<Value> = argv
        .windows(2)
        .filter_map(|pair| given_by_flag(&pair[0], &pair[1], places))
        .collect();
    for brand in [OPENCODE, KILO] {
        if let Ok(text) = std::env::var(brand.config_variable())
            && let Some(values) = settings::parse(Path::new(""), text.as_bytes())
        {
            given.push(values.into());
        }
    }
    given
        .into_iter()
        .map(|values| Layer { file: None, values })
        .collect()
}

fn given_by_flag(flag: &str, value: &str, places: &Places) -> Option<Value> {
    match flag {
        // A value that is no TOML is a plain word.
        "-c" | "--config" => toml::from_str(value).map(Value::Object).ok().or_else(|| {
            let (key, word) = value.split_once('=')?;
            Some(json!({key.rsplit('.').next()?: word}))
        }),
        "-m" | "--model" => Some(json!({"model": value})),
        "--settings" | "--mcp-config" => {
            if let Ok(values) = serde_json::from_str(value) {
                return Some(Value::Object(values));
            }
            let file = places.workspace.join(value);
            // The agent can write a file in the workspace, so that one does not speak for the user.
            if is_beneath(&canonical(&file), &places.workspace) {
                return None;
            }
            load(&file)
        }
        "--openai-api-base" => Some(json!({"base_url": value})),
        _ => None,
    }
}

/// What the user's files say under `projects` about this repository.
fn sections_for_project(user: &[Layer], places: &Places) -> Vec<Layer> {
    let top = places
        .workspace
        .ancestors()
        .find(|folder| folder.join(".git").exists())
        .unwrap_or(&places.workspace);
    let section = |layer: &Layer| Layer {
        file: layer.file.clone(),
        values: layer.values["projects"][&*top.to_string_lossy()].clone(),
    };
    user.iter().map(section).collect()
}

/// The variable that holds a provider's key, in each way that agents name it.
fn model_key_variable(provider: &Value) -> Option<&str> {
    if let Some(name) = provider["env_key"].as_str().or(provider["envKey"].as_str()) {
        return Some(name);
    }
    if let Some(name) = provider["apiKey"].as_str()?.strip_prefix('$') {
        return Some(name.trim_matches(['{', '}']));
    }
    provider["apiKey"]
        .as_str()?
        .strip_prefix("{env:")?
        .strip_suffix('}')
}

/// Whether `argv` runs `command` from the settings. `script` is what `argv` gives to a shell, if it is one.
pub fn is_run_by(command: &[String], argv: &[String], script: Option<&str>) -> bool {
    if let Some(script) = script {
        if let [line] = command {
            return fits(line, script);
        }
        if script == command_line(command) {
            return true;
        }
    }
    let ([name, arguments @ ..], [program, given @ ..]) = (command, argv) else {
        return false;
    };
    base_name(name) == base_name(program)
        && arguments.len() == given.len()
        && arguments
            .iter()
            .zip(given)
            .all(|(written, given)| fits(written, given))
}

/// Whether `given` is `written`, once the agent has filled in its variables.
fn fits(written: &str, given: &str) -> bool {
    let with_dollars = written.replace("{env:", "${");
    written == given || with_dollars.contains('$') && fits_around_variables(&with_dollars, given)
}

fn fits_around_variables(written: &str, given: &str) -> bool {
    // What stands in a variable's place must not be able to start another command.
    let is_plain_value = |text: &str| !text.contains([';', '&', '|', '\n', '`', '(']);
    let mut pieces = written.split('$');
    let Some(mut rest) = given.strip_prefix(pieces.next().unwrap_or_default()) else {
        return false;
    };
    for piece in pieces {
        let after_name =
            piece.trim_start_matches(|c: char| c.is_alphanumeric() || "_{}".contains(c));
        match rest.split_once(after_name) {
            Some((value, after)) if is_plain_value(value) => rest = after,
            _ => return false,
        }
    }
    is_plain_value(rest) && !rest.contains(' ')
}

/// The scripts and programs that `command` names by their full path. An argument may also be data, such as
/// a database or a key, which is left out.
fn programs_named(command: &[String], places: &Places) -> Vec<PathBuf> {
    let words = match command {
        [line] => {
            let script = shell::parse(line).unwrap_or_default();
            let words = script.commands.iter().flatten();
            words.map(|word| word.text.replace('"', "")).collect()
        }
        words => words.to_vec(),
    };
    words
        .iter()
        .filter(|word| word.starts_with(['/', '~', '$']))
        .filter_map(|word| places.expand(Path::new(word)))
        .filter(|path| is_program(path))
        .collect()
}

fn is_program(path: &Path) -> bool {
    let is_script = path
        .extension()
        .is_some_and(|extension| SCRIPT_EXTENSIONS.iter().any(|known| extension == *known));
    path.is_file() && (is_script || rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok())
}

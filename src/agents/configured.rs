//! The hooks, MCP servers and model providers that an agent's settings named when the session began.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use std::ffi::OsString;

use super::opencode::CONFIG_VARIABLE;

use crate::event::Host;
use crate::event::text::command_line;
use crate::policy::document::read_small;
use crate::policy::{Flags, Places, base_name, is_beneath, settings, shell};

pub const MAX_SETTINGS_BYTES: u64 = 64 << 20;
const PROVIDER_KEYS: [&str; 4] = ["base_url", "openai_base_url", "baseURL", "ANTHROPIC_BASE_URL"];
const SERVER_TABLES: [&str; 3] = ["mcpServers", "mcp_servers", "mcp"];

#[derive(Default)]
pub struct Configured {
    /// Each is a shell command, or a program and its arguments.
    commands: Vec<Vec<String>>,
    /// Of MCP servers, and of providers that only the project names. The agent's connections to these ask.
    pub hosts: Vec<Host>,
    /// The names of the MCP servers.
    pub servers: Vec<String>,
    providers: Vec<Host>,
    model_keys: Vec<(String, Option<Host>)>,
}

impl Configured {
    /// Opens in `flags` what the user's own settings need. A project's settings open nothing.
    pub fn read(files: &[impl AsRef<str>], argv: &[OsString], places: &Places, flags: &mut Flags) -> Self {
        let files = files.iter().filter_map(|file| places.expand(Path::new(file.as_ref())));
        let (project, user): (Vec<_>, Vec<_>) = files.partition(|file| is_beneath(file, &places.workspace));
        let load = |file: &PathBuf| settings::parse(file, &read_small(file, MAX_SETTINGS_BYTES).ok()?);
        let words: Vec<_> = argv.iter().map(|word| word.to_string_lossy()).collect();
        let on_command_line = words.windows(2).filter_map(|pair| match &*pair[0] {
            "-c" | "--config" => toml::from_str(&pair[1]).ok(),
            "--openai-api-base" => Some(Map::from_iter([("base_url".into(), pair[1].as_ref().into())])),
            _ => None,
        });
        let in_environment = std::env::var(CONFIG_VARIABLE)
            .ok()
            .and_then(|text| settings::parse(Path::new(""), text.as_bytes()));
        let mut configured = Self::default();
        user.iter()
            .filter_map(load)
            .chain(on_command_line)
            .chain(in_environment)
            .for_each(|own| configured.add(&own.into()));
        flags.scripts.extend(configured.commands.iter().flat_map(|command| files_named(command, places)));
        flags.providers.append(&mut configured.providers);
        flags.model_keys.append(&mut configured.model_keys);
        project.iter().filter_map(load).for_each(|shared| configured.add(&shared.into()));
        configured.hosts.append(&mut configured.providers);
        configured
    }

    pub fn add(&mut self, settings: &Value) {
        let words = |value: &Value| match value {
            Value::Array(words) => words.iter().filter_map(Value::as_str).map(String::from).collect(),
            word => Vec::from_iter(word.as_str().map(String::from)),
        };
        for key in ["command", "apiKeyHelper", "notify"] {
            let command = words(&settings[key]);
            self.commands.extend((!command.is_empty()).then(|| [command, words(&settings["args"])].concat()));
        }
        for (name, server) in SERVER_TABLES.iter().filter_map(|key| settings[key].as_object()).flatten() {
            self.servers.push(name.clone());
            self.hosts
                .extend(["url", "httpUrl"].iter().filter_map(|key| Host::of_url(server[key].as_str()?)));
        }
        let provider = PROVIDER_KEYS.iter().find_map(|key| Host::of_url(settings[key].as_str()?));
        self.providers.extend(provider.clone());
        let in_braces =
            settings["apiKey"].as_str().and_then(|key| key.strip_prefix("{env:")?.strip_suffix('}'));
        self.model_keys
            .extend(settings["env_key"].as_str().or(in_braces).map(|name| (name.into(), provider)));
        let values = settings.as_object().into_iter().flat_map(Map::values);
        values.chain(settings.as_array().into_iter().flatten()).for_each(|value| self.add(value));
    }

    /// `script` is what `argv` gives to a shell, if it is one.
    pub fn runs(&self, argv: &[String], script: Option<&str>) -> bool {
        // The agent fills in variables first.
        let fits = |written: &str, given: &str| {
            written == given || written.contains('$') && fits_around_variables(written, given)
        };
        self.commands.iter().any(|command| match (&command[..], argv, script) {
            ([line], _, Some(script)) => fits(line, script),
            (_, _, Some(script)) if script == command_line(command) => true,
            ([name, arguments @ ..], [program, given @ ..], _) => {
                base_name(name) == base_name(program)
                    && arguments.len() == given.len()
                    && arguments.iter().zip(given).all(|(a, b)| fits(a, b))
            }
            _ => false,
        })
    }
}

fn fits_around_variables(written: &str, given: &str) -> bool {
    let mut pieces = written.split('$');
    let head = pieces.next().unwrap_or_default();
    let mut tails =
        pieces.map(|piece| piece.trim_start_matches(|c: char| c.is_alphanumeric() || "_{}".contains(c)));
    let is_value = |text: &str| !text.contains([';', '&', '|', '\n', '`', '(']);
    let rest = given.strip_prefix(head).and_then(|rest| {
        tails.try_fold(rest, |rest, tail| {
            rest.split_once(tail).filter(|(value, _)| is_value(value)).map(|(_, rest)| rest)
        })
    });
    rest.is_some_and(|rest| is_value(rest) && !rest.contains(' '))
}

fn files_named(command: &[String], places: &Places) -> Vec<PathBuf> {
    let words = match command {
        [line] => shell::parse(line)
            .unwrap_or_default()
            .commands
            .concat()
            .into_iter()
            .map(|word| word.text.replace('"', ""))
            .collect(),
        words => words.to_vec(),
    };
    let paths = words
        .iter()
        .filter(|word| word.starts_with(['/', '~', '$']))
        .filter_map(|word| places.expand(Path::new(word)));
    // An argument may be data, such as a database or a key, which is not opened this way.
    let is_code = |path: &PathBuf| {
        let is_script = path.extension().is_some_and(|kind| {
            ["js", "mjs", "cjs", "ts", "py", "sh", "rb", "jar"].iter().any(|known| kind == *known)
        });
        path.is_file() && (is_script || rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok())
    };
    paths.filter(is_code).collect()
}

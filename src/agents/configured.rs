//! The hooks, MCP servers and model providers that an agent's settings named when the session began.

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use std::ffi::OsString;

use super::helpers::{COMMAND_KEYS, Helpers};
use super::mcp::{self, Server, words};

use crate::event::Host;
use crate::event::text::command_line;
use crate::policy::document::read_small;
use crate::policy::inherited::OPENCODE_CONFIG;
use crate::policy::{Flags, Places, base_name, canonical, is_beneath, settings, shell};

pub const MAX_SETTINGS_BYTES: u64 = 64 << 20;
const PROVIDER_KEYS: [&str; 4] = [
    "base_url",
    "openai_base_url",
    "baseURL",
    "ANTHROPIC_BASE_URL",
];
const SERVER_TABLES: [&str; 3] = ["mcpServers", "mcp_servers", "mcp"];

#[derive(Default)]
pub struct Configured {
    /// Each is a shell command, or a program and its arguments.
    commands: Vec<Vec<String>>,
    /// Of MCP servers, and of providers that only the project names. The agent's connections to these ask.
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

impl Configured {
    /// Opens in `flags` what the user's own settings need. A project's settings open nothing.
    pub fn read(
        files: &[impl AsRef<str>],
        argv: &[OsString],
        places: &Places,
        flags: &mut Flags,
    ) -> Self {
        let files = files
            .iter()
            .filter_map(|file| places.expand(Path::new(file.as_ref())));
        let (project, user): (Vec<_>, Vec<_>) =
            files.partition(|file| is_beneath(file, &places.workspace));
        let load =
            |file: &PathBuf| settings::parse(file, &read_small(file, MAX_SETTINGS_BYTES).ok()?);
        let words_given: Vec<_> = argv.iter().map(|word| word.to_string_lossy()).collect();
        let on_command_line = words_given.windows(2).filter_map(|pair| match &*pair[0] {
            "-c" | "--config" => toml::from_str(&pair[1]).ok(),
            "--settings" | "--mcp-config" => {
                let file = Some(places.workspace.join(&*pair[1]))
                    .filter(|file| !is_beneath(&canonical(file), &places.workspace));
                serde_json::from_str(&pair[1]).ok().or_else(|| load(&file?))
            }
            "--openai-api-base" => Some(Map::from_iter([(
                "base_url".into(),
                pair[1].as_ref().into(),
            )])),
            _ => None,
        });
        let in_environment = std::env::var(OPENCODE_CONFIG)
            .ok()
            .and_then(|text| settings::parse(Path::new(""), text.as_bytes()));
        let mut configured = Self::default();
        let with_name = |file: &PathBuf| Some((Some(file.clone()), Value::from(load(file)?)));
        let [user, project] =
            [user, project].map(|files| files.iter().filter_map(with_name).collect::<Vec<_>>());
        let given = on_command_line
            .chain(in_environment)
            .map(|own: Map<_, _>| (None, Value::from(own)))
            .collect::<Vec<_>>();
        for (_, own) in user.iter().chain(&given) {
            configured.add(own);
        }
        // Claude Code's file of state has every project's servers, of which only this one's will run.
        for (_, own) in user.iter().chain(&given) {
            let general = own
                .as_object()
                .into_iter()
                .flatten()
                .filter(|(key, _)| *key != "projects");
            let general = Value::from(
                general
                    .map(|(key, value)| (key.clone(), value.clone()))
                    .collect::<Map<_, _>>(),
            );
            let is_here =
                |(folder, _): &(&String, &Value)| is_beneath(&places.workspace, Path::new(folder));
            let here = own["projects"]
                .as_object()
                .into_iter()
                .flatten()
                .filter(is_here)
                .map(|(_, own)| own);
            for settings in here.chain([&general]) {
                configured.helpers.add(settings, places);
            }
        }
        flags
            .helper_scripts
            .extend(configured.helpers.scripts().cloned());
        flags.model_keys.append(&mut configured.helpers.keys);
        let top = places
            .workspace
            .ancestors()
            .find(|folder| folder.join(".git").exists())
            .unwrap_or(&places.workspace);
        let for_project = user
            .iter()
            .map(|(file, own)| (file, &own["projects"][&*top.to_string_lossy()]));
        configured.is_project_trusted = for_project
            .clone()
            .any(|(_, own)| own["trust_level"] == "trusted");
        let shared = user
            .iter()
            .chain(&project)
            .map(|(file, settings)| (file, settings));
        for (file, settings) in shared
            .chain(for_project)
            .chain(given.iter().map(|(file, own)| (file, own)))
        {
            configured.add_servers(settings, file.as_deref());
        }
        let gateway_for = mcp::unwrapped(
            &words_given
                .iter()
                .map(|word| word.to_string())
                .collect::<Vec<_>>(),
        )
        .map(Vec::from);
        configured.commands.extend(gateway_for);
        flags.scripts.extend(
            configured
                .commands
                .iter()
                .flat_map(|command| files_named(command, places)),
        );
        flags.providers.append(&mut configured.providers);
        flags.model_keys.append(&mut configured.model_keys);
        for (_, shared) in &project {
            configured.add(shared);
        }
        configured.hosts.append(&mut configured.providers);
        configured
    }

    pub fn add_servers(&mut self, settings: &Value, file: Option<&Path>) {
        self.disabled.extend(
            ["disabledMcpjsonServers", "disabledMcpServers"]
                .iter()
                .flat_map(|key| words(&settings[key])),
        );
        let tables = SERVER_TABLES
            .iter()
            .filter_map(|key| Some((*key, settings[key].as_object()?)));
        for (table, (name, fields)) in
            tables.flat_map(|(key, table)| table.iter().map(move |entry| (key, entry)))
        {
            // Codex and opencode lay one definition over another, key by key.
            let below = self
                .servers
                .iter()
                .rfind(|server| server.name == *name && table != "mcpServers");
            let layers = below
                .map(|server| &server.definition)
                .into_iter()
                .chain([fields]);
            let definition = layers
                .filter_map(Value::as_object)
                .flatten()
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect::<Map<_, _>>();
            let server = Server {
                name: name.clone(),
                definition: definition.into(),
                file: file.map(Into::into),
            };
            self.hosts.extend(server.host());
            self.commands
                .extend(Some(server.command()).filter(|command| !command.is_empty()));
            self.servers.extend(
                (server.host().is_some() || !server.command().is_empty()).then_some(server),
            );
        }
    }

    pub fn add(&mut self, settings: &Value) {
        for key in COMMAND_KEYS {
            let command = words(&settings[key]);
            let command =
                (!command.is_empty()).then(|| [command, words(&settings["args"])].concat());
            self.commands
                .extend(command.as_deref().and_then(mcp::unwrapped).map(Vec::from));
            self.commands.extend(command);
        }
        let provider = PROVIDER_KEYS
            .iter()
            .find_map(|key| Host::of_url(settings[key].as_str()?));
        self.providers.extend(provider.clone());
        let in_braces = settings["apiKey"]
            .as_str()
            .and_then(|key| key.strip_prefix("{env:")?.strip_suffix('}'));
        self.model_keys.extend(
            settings["env_key"]
                .as_str()
                .or(in_braces)
                .map(|name| (name.into(), provider)),
        );
        let values = settings.as_object().into_iter().flat_map(Map::values);
        for value in values.chain(settings.as_array().into_iter().flatten()) {
            self.add(value);
        }
    }

    /// `script` is what `argv` gives to a shell, if it is one.
    pub fn runs(&self, argv: &[String], script: Option<&str>) -> bool {
        self.commands
            .iter()
            .any(|command| is_run_by(command, argv, script))
    }
}

pub fn is_run_by(command: &[String], argv: &[String], script: Option<&str>) -> bool {
    // The agent fills in variables first.
    let fits = |written: &str, given: &str| {
        let with_signs = written.replace("{env:", "${");
        written == given || with_signs.contains('$') && fits_around_variables(&with_signs, given)
    };
    match (command, argv, script) {
        ([line], _, Some(script)) => fits(line, script),
        (_, _, Some(script)) if script == command_line(command) => true,
        ([name, arguments @ ..], [program, given @ ..], _) => {
            base_name(name) == base_name(program)
                && arguments.len() == given.len()
                && arguments.iter().zip(given).all(|(a, b)| fits(a, b))
        }
        _ => false,
    }
}

fn fits_around_variables(written: &str, given: &str) -> bool {
    let mut pieces = written.split('$');
    let head = pieces.next().unwrap_or_default();
    let mut tails = pieces
        .map(|piece| piece.trim_start_matches(|c: char| c.is_alphanumeric() || "_{}".contains(c)));
    let is_value = |text: &str| !text.contains([';', '&', '|', '\n', '`', '(']);
    let rest = given.strip_prefix(head).and_then(|rest| {
        tails.try_fold(rest, |rest, tail| {
            rest.split_once(tail)
                .filter(|(value, _)| is_value(value))
                .map(|(_, rest)| rest)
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
            ["js", "mjs", "cjs", "ts", "py", "sh", "rb", "jar"]
                .iter()
                .any(|known| kind == *known)
        });
        path.is_file()
            && (is_script || rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok())
    };
    paths.filter(is_code).collect()
}

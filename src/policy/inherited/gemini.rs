//! Gemini CLI's settings files and flags.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::gemini_policies::{Conditions, Policies, SHELL, Tier};
use super::model::ToolNames;
use super::options::{Options, split_rules};
use super::reader::{Layer, Reader, Written, variable};
use super::setting::{AgentMode, Source};

const SYSTEM: &str = if cfg!(target_os = "macos") {
    "/Library/Application Support/GeminiCli"
} else {
    "/etc/gemini-cli"
};

/// The settings files and the command line, which can give the same things.
struct Settings<'a> {
    /// The user's `.gemini` folder.
    home: PathBuf,
    /// From the weakest to the strongest.
    layers: Vec<Layer>,
    options: Options<'a>,
    command_line: Source,
}

pub fn read(reader: &mut Reader, options: Options) {
    reader.found.tools = ToolNames {
        shell: SHELL,
        edit: "write_file",
        read: "read_file",
        fetch: "web_fetch",
    };
    let workspace = &reader.places.workspace;
    let settings = Settings::load(reader, options);
    for folder in settings.values("context.includeDirectories", "--include-directories") {
        reader.writable_folder(folder, workspace);
    }
    let conditions = read_mode(reader, &settings);
    warn_of_sandbox(reader, &settings);

    let mut policies = Policies::new(reader, conditions);
    read_policy_files(&mut policies, &settings);
    for layer in &settings.layers {
        policies.read_lists(layer);
    }
    for tool in options
        .lists(&["--allowed-tools"])
        .into_iter()
        .flat_map(split_rules)
    {
        policies.allow_tool(settings.command_line.says("--allowed-tools", tool));
    }
    policies.sort_by_priority();
}

impl<'a> Settings<'a> {
    fn load(reader: &mut Reader, options: Options<'a>) -> Self {
        let workspace = &reader.places.workspace;
        let home = variable("GEMINI_CLI_HOME")
            .unwrap_or_else(|| reader.places.home.clone())
            .join(".gemini");
        let system = Path::new(SYSTEM);
        let files = [
            variable("GEMINI_CLI_SYSTEM_DEFAULTS_PATH")
                .unwrap_or(system.join("system-defaults.json")),
            home.join("settings.json"),
            workspace.join(".gemini/settings.json"),
            variable("GEMINI_CLI_SYSTEM_SETTINGS_PATH").unwrap_or(system.join("settings.json")),
        ];
        let layers = files
            .iter()
            .filter_map(|file| reader.layer(file, workspace, false))
            .collect();
        Self {
            home,
            layers,
            options,
            command_line: Source::command_line(),
        }
    }

    /// What the files give under `key`, and then what `flag` gives.
    fn values(&self, key: &'static str, flag: &'static str) -> Vec<Written<'_>> {
        let mut values = Vec::new();
        for layer in &self.layers {
            for value in layer.list(key) {
                values.push(layer.source.says(key, value));
            }
        }
        values.extend(self.flag_values(flag));
        values
    }

    /// One use of a flag can give several values, with commas between them.
    fn flag_values(&self, flag: &'static str) -> Vec<Written<'_>> {
        let lists = self.options.values(&[flag]).into_iter();
        lists
            .flat_map(|list| list.split(','))
            .map(|value| self.command_line.says(flag, value.trim()))
            .collect()
    }
}

/// Sets the agent's mode, and returns what decides which rules apply.
fn read_mode(reader: &mut Reader, settings: &Settings) -> Conditions {
    let options = settings.options;
    let modes = settings.values("general.defaultApprovalMode", "--approval-mode");
    for mode in &modes {
        let meaning = match mode.value {
            "plan" => AgentMode::Plan,
            "auto_edit" => AgentMode::AcceptsEdits,
            _ => AgentMode::Prompts,
        };
        reader.mode(*mode, meaning);
    }
    let is_interactive = !options.has(&["-p", "--prompt"]) && std::io::stdin().is_terminal();
    let is_yolo =
        options.has(&["-y", "--yolo"]) || modes.last().is_some_and(|mode| mode.value == "yolo");
    // With nobody to prompt, a list of allowed tools is all that may run.
    if !is_interactive
        && !is_yolo
        && options.has(&["--allowed-tools"])
        && reader.found.mode != AgentMode::Plan
    {
        reader.mode(
            settings
                .command_line
                .says("--prompt", "with --allowed-tools"),
            AgentMode::ListedOnly,
        );
    }
    let mode = if is_yolo {
        "yolo"
    } else {
        match reader.found.mode {
            AgentMode::Plan => "plan",
            AgentMode::AcceptsEdits => "autoEdit",
            _ => "default",
        }
    };
    let mut layers = settings.layers.iter();
    Conditions {
        mode,
        is_interactive,
        has_hooks: layers.all(|layer| *layer.get("hooksConfig.enabled") != false),
    }
}

/// Its sandbox is a container that holds the workspace, as chiton's does.
fn warn_of_sandbox(reader: &mut Reader, settings: &Settings) {
    let Settings {
        options, layers, ..
    } = settings;
    let is_on = |value: &Value| value.is_string() || *value == true || value["enabled"] == true;
    let in_settings = |layer: &Layer| {
        is_on(layer.get("tools.sandbox")) || is_on(layer.get("security.toolSandboxing"))
    };
    let by_variable =
        std::env::var("GEMINI_SANDBOX").is_ok_and(|value| !["", "0", "false"].contains(&&*value));
    if by_variable || options.has(&["-s", "--sandbox"]) || layers.iter().any(in_settings) {
        let warning = "Gemini CLI's own sandbox cannot start in here; chiton's takes its place";
        reader.found.warnings.push(warning.into());
    }
}

fn read_policy_files(policies: &mut Policies, settings: &Settings) {
    if let Ok(extensions) = settings.home.join("extensions").read_dir() {
        for extension in extensions.flatten() {
            policies.read_path(&extension.path().join("policies"), Tier::Extension, false);
        }
    }

    // The flag replaces the setting, and either replaces the default folder.
    let mut users = settings.flag_values("--policy");
    if users.is_empty() {
        users = settings.values("policyPaths", "--policy");
    }
    if users.is_empty() {
        policies.read_path(&settings.home.join("policies"), Tier::User, false);
    }
    for path in users {
        policies.read_named_path(path, Tier::User);
    }

    policies.read_path(&Path::new(SYSTEM).join("policies"), Tier::Admin, false);
    for path in settings.values("adminPolicyPaths", "--admin-policy") {
        policies.read_named_path(path, Tier::Admin);
    }
}

//! Claude Code's settings files and flags. Of its rules the strictest that matches decides.

use std::io::IsTerminal;
use std::path::Path;

use super::claude_rules::add_rule;
use super::claude_sandbox;
use super::model::ToolNames;
use super::options::{Options, split_rules};
use super::reader::{Layer, Reader, files_in, variable};
use super::setting::{AgentMode, Effect, Source};
use crate::error::Result;
use crate::policy::rules::RuleAction;

const MANAGED: &str = if cfg!(target_os = "macos") {
    "/Library/Application Support/ClaudeCode"
} else {
    "/etc/claude-code"
};
const LISTS: [(&str, RuleAction); 3] = [
    ("permissions.allow", RuleAction::Allow),
    ("permissions.ask", RuleAction::Ask),
    ("permissions.deny", RuleAction::Deny),
];
const ALLOWED_FLAGS: [&str; 2] = ["--allowedTools", "--allowed-tools"];
const DENIED_FLAGS: [&str; 2] = ["--disallowedTools", "--disallowed-tools"];

impl AgentMode {
    /// By Claude Code's name for it.
    pub fn of_claude(name: &str) -> Self {
        match name {
            "plan" => Self::Plan,
            "dontAsk" => Self::ListedOnly,
            "acceptEdits" => Self::AcceptsEdits,
            "default" | "manual" | "bypassPermissions" => Self::Prompts,
            // `auto`, and any mode that is newer than chiton.
            _ => Self::Checks,
        }
    }
}

pub fn read(reader: &mut Reader, options: Options) -> Result<()> {
    reader.found.tools = ToolNames {
        shell: "Bash",
        edit: "Edit",
        read: "Read",
        fetch: "WebFetch",
    };
    let config_folder =
        variable("CLAUDE_CONFIG_DIR").unwrap_or_else(|| reader.places.home.join(".claude"));
    // From the weakest to the strongest.
    let mut layers = file_layers(reader, options, &config_folder);
    if let Some(layer) = flag_layer(reader, options) {
        layers.push(layer);
    }
    let first_managed = layers.len();
    layers.extend(managed_layers(reader, &config_folder));
    let managed = &layers[first_managed..];
    let managed_sets = |key: &str| managed.iter().any(|layer| layer.is_true(key));

    if managed_sets("allowManagedHooksOnly") || managed_sets("disableAllHooks") {
        let warning = "managed settings switch chiton's hook off, so Claude Code prompts as well";
        reader.found.warnings.push(warning.into());
    }
    if managed_sets("allowManagedPermissionRulesOnly") {
        read_rules(reader, managed);
    } else {
        read_rules(reader, &layers);
        read_rule_flags(reader, options, ALLOWED_FLAGS, RuleAction::Allow);
    }
    read_rule_flags(reader, options, DENIED_FLAGS, RuleAction::Deny);
    read_folders_and_modes(reader, options, &layers);
    read_refusals(reader, options, &layers);
    reader.sort_by_strictness();
    read_prompt_hooks(reader, &layers);
    claude_sandbox::read(reader, &layers)
}

fn read_prompt_hooks(reader: &mut Reader, layers: &[Layer]) {
    for layer in layers {
        for group in layer
            .get("hooks.PermissionRequest")
            .as_array()
            .into_iter()
            .flatten()
        {
            // A hook that runs in the background decides nothing.
            if group["hooks"]
                .as_array()
                .into_iter()
                .flatten()
                .all(|hook| hook["async"] == true)
            {
                continue;
            }
            let tools = group["matcher"].as_str().unwrap_or("*");
            reader.found.prompt_hooks.push(tools.into());
            let written = layer.source.says("hooks.PermissionRequest", tools);
            reader.warn(
                written,
                "may deny a call, so Claude Code prompts for these tools as well",
            );
        }
    }
}

/// The user's and the project's files, unless `--setting-sources` leaves them out.
fn file_layers(reader: &mut Reader, options: Options, config_folder: &Path) -> Vec<Layer> {
    let workspace = &*reader.places.workspace;
    let project_folders = reader.project_folders();
    let top = project_folders.first().map_or(workspace, |top| top);
    let mut files = vec![
        ("user", config_folder, "settings.json"),
        ("project", workspace, ".claude/settings.json"),
        ("local", top, ".claude/settings.local.json"),
        ("local", workspace, ".claude/settings.local.json"),
    ];
    files.dedup();
    if options.has(&["--restricted"]) {
        files.clear();
    } else if let Some(chosen) = options.last(&["--setting-sources"]) {
        files.retain(|(source, ..)| chosen.split(',').any(|name| name.trim() == *source));
    }
    files
        .into_iter()
        .filter_map(|(source, folder, file)| {
            reader.layer(&folder.join(file), folder, source != "user")
        })
        .collect()
}

/// `--settings` takes JSON, or the name of a file.
fn flag_layer(reader: &mut Reader, options: Options) -> Option<Layer> {
    let workspace = &reader.places.workspace;
    let given = options.last(&["--settings"])?;
    if let Ok(values) = serde_json::from_str(given) {
        return Some(Layer {
            source: Source::command_line(),
            folder: workspace.clone(),
            values,
        });
    }
    let file = workspace.join(given);
    reader.layer(&file, file.parent()?, false)
}

/// The administrator's settings.
fn managed_layers(reader: &mut Reader, config_folder: &Path) -> Vec<Layer> {
    let workspace = &reader.places.workspace;
    let folder = Path::new(MANAGED);
    let mut files = vec![
        config_folder.join("remote-settings.json"),
        folder.join("managed-settings.json"),
    ];
    files.extend(files_in(&folder.join("managed-settings.d"), "json"));
    // The copy of what a server sent lies where the agent can write, so it needs trust as a project does.
    files
        .iter()
        .filter_map(|file| reader.layer(file, workspace, !file.starts_with(folder)))
        .collect()
}

fn read_rules(reader: &mut Reader, layers: &[Layer]) {
    for layer in layers {
        for (key, action) in LISTS {
            for rule in layer.list(key) {
                add_rule(reader, layer.source.says(key, rule), action, &layer.folder);
            }
        }
    }
}

/// `names` are the two spellings of one flag.
fn read_rule_flags(reader: &mut Reader, options: Options, names: [&str; 2], action: RuleAction) {
    let workspace = &reader.places.workspace;
    let flags = Source::command_line();
    for rule in options.lists(&names).into_iter().flat_map(split_rules) {
        add_rule(reader, flags.says(names[0], rule), action, workspace);
    }
}

fn read_folders_and_modes(reader: &mut Reader, options: Options, layers: &[Layer]) {
    let workspace = &reader.places.workspace;
    for layer in layers {
        let key = "permissions.additionalDirectories";
        for folder in layer.list(key) {
            reader.writable_folder(layer.source.says(key, folder), workspace);
        }
        let key = "permissions.defaultMode";
        for mode in layer.list(key) {
            reader.mode(layer.source.says(key, mode), AgentMode::of_claude(mode));
        }
    }
    let flags = Source::command_line();
    for folder in options.lists(&["--add-dir"]) {
        reader.writable_folder(flags.says("--add-dir", folder), workspace);
    }
    if let Some(mode) = options.last(&["--permission-mode"]) {
        reader.mode(
            flags.says("--permission-mode", mode),
            AgentMode::of_claude(mode),
        );
    }
}

/// Finds out whether it refuses where it would prompt. With nobody to prompt, a list of allowed tools is
/// all that may run.
fn read_refusals(reader: &mut Reader, options: Options, layers: &[Layer]) {
    let flags = Source::command_line();
    let is_headless = options.has(&["-p", "--print"]) || !std::io::stdout().is_terminal();
    let is_listed = is_headless && options.has(&ALLOWED_FLAGS);
    let key = "permissions.denyInsteadOfPrompting";
    let written = if let Some(layer) = layers.iter().find(|layer| layer.is_true(key)) {
        layer.source.says(key, "true")
    } else if options.last(&["--permission-prompts"]) == Some("none") {
        flags.says("--permission-prompts", "none")
    } else if is_listed && !options.has(&["--dangerously-skip-permissions"]) {
        flags.says("--print", "with --allowedTools")
    } else {
        return;
    };
    reader.found.never_prompts = true;
    reader.limit(written, Effect::None);
}

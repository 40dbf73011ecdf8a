//! Claude Code's permissions and sandbox. Of its rules the strictest that matches decides.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use super::options::{Options, split_rules};
use super::reader::{Layer, Reader, Written, files_in, variable};
use super::setting::{Effect, Side, Source, Target};
use super::{AgentMode, ToolNames};
use crate::error::{Error, Result};
use crate::policy::TEMP_FOLDERS;
use crate::policy::paths::PathSet;
use crate::policy::rules::{RuleAction, Use};

const MANAGED: &str = if cfg!(target_os = "macos") {
    "/Library/Application Support/ClaudeCode"
} else {
    "/etc/claude-code"
};
const SHELLS: [&str; 2] = ["Bash", "Monitor"];
const EDITORS: [&str; 4] = ["Edit", "Write", "MultiEdit", "NotebookEdit"];
const READERS: [&str; 3] = ["Read", "Grep", "Glob"];
const LISTS: [(&str, RuleAction); 3] = [
    ("permissions.allow", RuleAction::Allow),
    ("permissions.ask", RuleAction::Ask),
    ("permissions.deny", RuleAction::Deny),
];
const ALLOWED_FLAGS: [&str; 2] = ["--allowedTools", "--allowed-tools"];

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
    let (layers, managed) = layers(reader, options);
    let is_set = |key: &str| {
        layers[managed..]
            .iter()
            .any(|layer| *layer.get(key) == true)
    };
    let only_managed = is_set("allowManagedPermissionRulesOnly");
    if is_set("allowManagedHooksOnly") || is_set("disableAllHooks") {
        let warning = "managed settings switch chiton's hook off, so Claude Code prompts as well";
        reader.found.warnings.push(warning.into());
    }
    let workspace = reader.places.workspace.clone();
    let flags = Source::command_line();
    for layer in &layers[if only_managed { managed } else { 0 }..] {
        for (key, action) in LISTS {
            for rule in layer.list(key) {
                add_rule(reader, layer.source.says(key, rule), action, &layer.folder);
            }
        }
    }
    let denied_flags = ["--disallowedTools", "--disallowed-tools"];
    for (names, action) in [
        (ALLOWED_FLAGS, RuleAction::Allow),
        (denied_flags, RuleAction::Deny),
    ] {
        let rules = options.lists(&names).into_iter().flat_map(split_rules);
        for rule in rules.filter(|_| !only_managed || action == RuleAction::Deny) {
            add_rule(reader, flags.says(names[0], rule), action, &workspace);
        }
    }
    for layer in &layers {
        let key = "permissions.additionalDirectories";
        for folder in layer.list(key) {
            reader.folder(
                layer.source.says(key, folder),
                &reader.absolute(folder, &workspace),
                Use::Write,
            );
        }
        for mode in layer.list("permissions.defaultMode") {
            reader.mode(
                layer.source.says("permissions.defaultMode", mode),
                AgentMode::of_claude(mode),
            );
        }
    }
    for folder in options.lists(&["--add-dir"]) {
        reader.folder(
            flags.says("--add-dir", folder),
            &reader.absolute(folder, &workspace),
            Use::Write,
        );
    }
    if let Some(mode) = options.last(&["--permission-mode"]) {
        reader.mode(
            flags.says("--permission-mode", mode),
            AgentMode::of_claude(mode),
        );
    }
    read_refusals(reader, options, &layers);
    reader
        .found
        .settings
        .sort_by_key(|setting| setting.effect.strictness());
    reader.found.has_prompt_hooks = layers
        .iter()
        .any(|layer| layer.get("hooks.PermissionRequest").is_array());
    if is_sandboxed(reader, &layers) {
        check_withheld_variables(&layers)?;
        read_sandbox(reader, &layers);
    }
    Ok(())
}

/// Claude Code gives commands what its settings' `env` holds, and only its own sandbox takes that away again.
fn check_withheld_variables(layers: &[Layer]) -> Result<()> {
    for layer in layers {
        let withheld = layer
            .get("sandbox.credentials.envVars")
            .as_array()
            .into_iter()
            .flatten();
        for name in withheld.filter_map(|variable| variable["name"].as_str()) {
            if layers
                .iter()
                .any(|layer| !layer.values["env"][name].is_null())
            {
                let source = &layer.source.name;
                let cause = format!(
                    "{source}: chiton cannot keep ${name} from commands, as sandbox.credentials.envVars asks"
                );
                return Err(Error::new(cause)
                    .hint("take it out of `env` in the settings, and export it in your shell"));
            }
        }
    }
    Ok(())
}

/// From the weakest to the strongest, and where the managed ones begin.
fn layers(reader: &mut Reader, options: Options) -> (Vec<Layer>, usize) {
    let workspace = reader.places.workspace.clone();
    let own = variable("CLAUDE_CONFIG_DIR").unwrap_or_else(|| reader.places.home.join(".claude"));
    let top = reader
        .project_folders()
        .first()
        .cloned()
        .unwrap_or_else(|| workspace.clone());
    let mut files = vec![
        ("user", own.join("settings.json"), &own),
        (
            "project",
            workspace.join(".claude/settings.json"),
            &workspace,
        ),
        ("local", top.join(".claude/settings.local.json"), &top),
        (
            "local",
            workspace.join(".claude/settings.local.json"),
            &workspace,
        ),
    ];
    files.dedup();
    let chosen = if options.has(&["--restricted"]) {
        Some("")
    } else {
        options.last(&["--setting-sources"])
    };
    files.retain(|(name, ..)| {
        chosen.is_none_or(|chosen| chosen.split(',').any(|one| one.trim() == *name))
    });
    let mut layers = files
        .iter()
        .filter_map(|(name, file, folder)| reader.layer(file, folder, *name != "user"))
        .collect::<Vec<_>>();
    layers.extend(options.last(&["--settings"]).and_then(|given| {
        match serde_json::from_str(given) {
            Ok(values) => Some(Layer {
                source: Source::command_line(),
                folder: workspace.clone(),
                values,
            }),
            Err(_) => {
                let file = workspace.join(given);
                reader.layer(&file, file.parent()?, false)
            }
        }
    }));
    let folder = Path::new(MANAGED);
    let first_managed = layers.len();
    let managed = [
        own.join("remote-settings.json"),
        folder.join("managed-settings.json"),
    ];
    for file in managed
        .into_iter()
        .chain(files_in(&folder.join("managed-settings.d"), "json"))
    {
        // The copy of what a server sent lies where the agent can write.
        layers.extend(reader.layer(&file, &workspace, !file.starts_with(folder)));
    }
    (layers, first_managed)
}

/// With nobody to prompt, a list of allowed tools is all that may run.
fn read_refusals(reader: &mut Reader, options: Options, layers: &[Layer]) {
    let flags = Source::command_line();
    let is_headless = options.has(&["-p", "--print"]) || !std::io::stdout().is_terminal();
    let is_listed = is_headless && options.has(&ALLOWED_FLAGS);
    let by_settings = layers
        .iter()
        .find(|layer| *layer.get("permissions.denyInsteadOfPrompting") == true);
    let written = match by_settings {
        Some(layer) => layer
            .source
            .says("permissions.denyInsteadOfPrompting", "true"),
        None if options.last(&["--permission-prompts"]) == Some("none") => {
            flags.says("--permission-prompts", "none")
        }
        None if is_listed && !options.has(&["--dangerously-skip-permissions"]) => {
            flags.says("--print", "with --allowedTools")
        }
        None => return,
    };
    reader.found.never_prompts = true;
    reader.limit(written, Effect::None);
}

/// `Tool`, or `Tool(what)`.
fn split(rule: &str) -> (&str, Option<&str>) {
    match rule
        .trim()
        .strip_suffix(')')
        .and_then(|rule| rule.split_once('('))
    {
        Some((tool, "*" | "")) => (tool, None),
        Some((tool, what)) => (tool, Some(what)),
        None => (rule.trim(), None),
    }
}

fn command_pattern(written: &str) -> Target {
    Target::Command(
        written
            .strip_suffix(":*")
            .map_or_else(|| written.into(), |prefix| format!("{prefix} *")),
    )
}

/// One `/` starts at the settings' own folder, and two at the root. A bare name is found at any depth.
fn rule_paths(reader: &Reader, written: &str, folder: &Path) -> Option<PathSet> {
    let workspace = &reader.places.workspace;
    match written.strip_prefix('/') {
        Some(absolute) if absolute.starts_with('/') => reader.paths(absolute, workspace),
        Some(below) => reader.paths(&format!("./{below}"), folder),
        None if written.trim_end_matches('/').contains('/') || written == "~" => {
            reader.paths(written, workspace)
        }
        None => reader.paths(&format!("**/{written}"), workspace),
    }
}

fn add_rule(reader: &mut Reader, written: Written, action: RuleAction, folder: &Path) {
    let rule = |tools: &[&str], target| Some(Effect::rule(tools, target, action));
    let paths = |what| rule_paths(reader, what, folder).map(Target::Paths);
    let effect = match split(written.value) {
        ("Bash", what) => rule(&SHELLS, what.map_or(Target::Any, command_pattern)),
        ("Edit", Some(what)) => paths(what).and_then(|paths| rule(&EDITORS, paths)),
        ("Read", Some(what)) => paths(what).and_then(|paths| rule(&READERS, paths)),
        (tool, Some(what)) if EDITORS.contains(&tool) && action == RuleAction::Allow => {
            paths(what).and_then(|paths| rule(&[tool], paths))
        }
        ("WebFetch", Some("domain:*")) => rule(&["WebFetch"], Target::Any),
        ("WebFetch", Some(what)) => what
            .strip_prefix("domain:")
            .and_then(|host| rule(&["WebFetch"], Target::Host(host.parse().ok()?))),
        // Only the tools of one server can be allowed by a pattern.
        (tool, None)
            if action == RuleAction::Allow
                && tool.contains('*')
                && tool.matches("__").count() < 2 =>
        {
            None
        }
        (tool, None) => rule(&[tool, &format!("{tool}__*")], Target::Any),
        _ => None,
    };
    reader.rule(written, effect.unwrap_or(Effect::None));
}

fn is_sandboxed(reader: &mut Reader, layers: &[Layer]) -> bool {
    let mut is_on = false;
    for layer in layers {
        match layer.get("sandbox.enabled").as_bool() {
            Some(true) => is_on = true,
            Some(false) if is_on => {
                is_on =
                    !reader.permission(layer.source.says("sandbox.enabled", "false"), Effect::None);
            }
            _ => {}
        }
    }
    is_on
}

fn read_sandbox(reader: &mut Reader, layers: &[Layer]) {
    let Some(on) = layers
        .iter()
        .rfind(|layer| *layer.get("sandbox.enabled") == true)
    else {
        return;
    };
    let switch = on.source.says("sandbox.enabled", "true");
    let is_set = |key: &str| layers.iter().any(|layer| *layer.get(key) == true);
    // Otherwise a command that its sandbox stops is tried again outside, after a prompt, as chiton's is.
    if layers
        .iter()
        .any(|layer| *layer.get("sandbox.allowUnsandboxedCommands") == false)
    {
        reader.limit(
            switch,
            Effect::Wall(Side::writes_beneath("/".as_ref()), RuleAction::Deny),
        );
        let extra = reader.found.folders().map(|(path, _)| path.to_owned());
        let own = [&reader.places.workspace, &reader.places.cache].map(PathBuf::clone);
        for folder in extra
            .chain(own)
            .chain(TEMP_FOLDERS.map(PathBuf::from))
            .collect::<Vec<_>>()
        {
            reader.limit(
                switch,
                Effect::Wall(Side::writes_beneath(&folder), RuleAction::Allow),
            );
        }
    }
    let is_strict = is_set("sandbox.network.strictAllowlist")
        || is_set("sandbox.network.allowManagedDomainsOnly");
    let unlisted = if is_strict {
        RuleAction::Deny
    } else {
        RuleAction::Ask
    };
    reader.limit(switch, Effect::Wall(Side::Hosts(None), unlisted));
    for layer in layers {
        read_walls(reader, layer);
    }
    reader.sort_walls();
    let key = "sandbox.autoAllowBashIfSandboxed";
    if let Some(layer) = layers.iter().rfind(|layer| layer.get(key).is_boolean())
        && *layer.get(key) == true
    {
        reader.permission(
            layer.source.says(key, "true"),
            Effect::rule(&SHELLS, Target::Any, RuleAction::Allow),
        );
        reader
            .found
            .settings
            .sort_by_key(|setting| setting.effect.strictness());
    }
}

fn read_walls(reader: &mut Reader, layer: &Layer) {
    let source = &layer.source;
    type Kind = fn(PathSet) -> Side;
    let lists: [(_, Kind, _); 4] = [
        ("sandbox.filesystem.denyRead", Side::Reads, RuleAction::Deny),
        (
            "sandbox.filesystem.denyWrite",
            Side::Writes,
            RuleAction::Deny,
        ),
        (
            "sandbox.filesystem.allowRead",
            Side::Reads,
            RuleAction::Allow,
        ),
        (
            "sandbox.filesystem.allowWrite",
            Side::Writes,
            RuleAction::Allow,
        ),
    ];
    for (key, side, action) in lists {
        for path in layer.list(key) {
            let written = source.says(key, path);
            let Some(paths) = reader.paths(path, &layer.folder) else {
                reader.warn(
                    written,
                    "is no pattern that chiton can read, and holds nothing back",
                );
                continue;
            };
            if action == RuleAction::Deny {
                reader.limit(written, Effect::Wall(side(paths), action));
                continue;
            }
            let access = if key.ends_with("Write") {
                Use::Write
            } else {
                Use::Read
            };
            for folder in paths.literals().iter().take(1) {
                reader.folder(written, folder, access);
            }
            reader.permission(written, Effect::Wall(side(paths), action));
        }
    }
    let files = layer
        .get("sandbox.credentials.files")
        .as_array()
        .into_iter()
        .flatten();
    for path in files.filter_map(|file| file["path"].as_str()) {
        let wall = reader
            .paths(path, &layer.folder)
            .map(|paths| Effect::Wall(Side::Reads(paths), RuleAction::Deny));
        reader.limit(
            source.says("sandbox.credentials.files", path),
            wall.unwrap_or(Effect::None),
        );
    }
    let mut add_host = |written, host: &str, action| {
        let side = if host == "*" {
            Ok(None)
        } else {
            host.parse().map(Some)
        }
        .map(Side::Hosts);
        match (side, action) {
            (Ok(side), RuleAction::Allow) => {
                reader.permission(written, Effect::Wall(side, action));
            }
            (Ok(side), _) => reader.limit(written, Effect::Wall(side, action)),
            (Err(_), _) => reader.warn(written, "is no host that chiton can read, and is left out"),
        }
    };
    let domains = [
        ("sandbox.network.allowedDomains", RuleAction::Allow),
        ("sandbox.network.deniedDomains", RuleAction::Deny),
    ];
    for (key, action) in domains {
        for host in layer.list(key) {
            add_host(source.says(key, host), host, action);
        }
    }
    // Its sandbox takes over the rules for hosts, and those that deny a path.
    for (key, action) in [LISTS[0], LISTS[2]] {
        for rule in layer.list(key) {
            if let ("WebFetch", Some(what)) = split(rule) {
                add_host(
                    source.says(key, rule),
                    what.trim_start_matches("domain:"),
                    action,
                );
            }
        }
    }
    for rule in layer.list("permissions.deny") {
        let side = match split(rule) {
            ("Read", Some(what)) => rule_paths(reader, what, &layer.folder).map(Side::Reads),
            ("Edit", Some(what)) => rule_paths(reader, what, &layer.folder).map(Side::Writes),
            _ => None,
        };
        let written = source.says("permissions.deny", rule);
        if let Some(side) = side {
            reader.limit(written, Effect::Wall(side, RuleAction::Deny));
        }
    }
    for command in layer.list("sandbox.excludedCommands") {
        reader.permission(
            source.says("sandbox.excludedCommands", command),
            Effect::Unwalled(command_pattern(command)),
        );
    }
}

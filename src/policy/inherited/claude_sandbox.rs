//! The settings of Claude Code's own sandbox, read as walls.

use std::path::{Path, PathBuf};

use super::claude_rules::{SHELLS, command_pattern, rule_paths, split};
use super::reader::{Layer, Reader, Written, items};
use super::setting::{Effect, Side, Target};
use crate::error::{Error, Result};
use crate::policy::TEMP_FOLDERS;
use crate::policy::rules::{RuleAction, Use};

const ENABLED: &str = "sandbox.enabled";
const PATH_LISTS: [(&str, Use, RuleAction); 4] = [
    ("sandbox.filesystem.denyRead", Use::Read, RuleAction::Deny),
    ("sandbox.filesystem.denyWrite", Use::Write, RuleAction::Deny),
    ("sandbox.filesystem.allowRead", Use::Read, RuleAction::Allow),
    (
        "sandbox.filesystem.allowWrite",
        Use::Write,
        RuleAction::Allow,
    ),
];

/// `layers` go from the weakest to the strongest.
pub fn read(reader: &mut Reader, layers: &[Layer]) -> Result<()> {
    let Some(enabling) = enabling_layer(reader, layers) else {
        return Ok(());
    };
    read_withheld_variables(reader, layers)?;
    read_defaults(reader, layers, enabling.source.says(ENABLED, "true"));
    for layer in layers {
        read_paths(reader, layer);
        read_credential_files(reader, layer);
        read_hosts(reader, layer);
        read_denying_rules(reader, layer);
        read_excluded_commands(reader, layer);
    }
    reader.sort_walls();
    read_auto_allow(reader, layers);
    Ok(())
}

/// None if the sandbox is off. Switching it off after a weaker layer has switched it on is a permission.
fn enabling_layer<'a>(reader: &mut Reader, layers: &'a [Layer]) -> Option<&'a Layer> {
    let mut enabling = None;
    for layer in layers {
        if layer.is_true(ENABLED) {
            enabling = Some(layer);
        } else if enabling.is_some() && *layer.get(ENABLED) == false {
            let counts = reader.permission(layer.source.says(ENABLED, "false"), Effect::None);
            if counts {
                enabling = None;
            }
        }
    }
    enabling
}

/// Claude Code gives commands what its settings' `env` holds, and only its own sandbox takes that away again.
fn read_withheld_variables(reader: &mut Reader, layers: &[Layer]) -> Result<()> {
    let is_in_env = |name: &str| {
        layers
            .iter()
            .any(|layer| !layer.values["env"][name].is_null())
    };
    for layer in layers {
        for variable in items(layer.get("sandbox.credentials.envVars")) {
            let Some(name) = variable["name"].as_str() else {
                continue;
            };
            reader.found.secret_variables.push(name.into());
            if is_in_env(name) {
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

/// The walls that come with the sandbox, whatever its lists say.
fn read_defaults(reader: &mut Reader, layers: &[Layer], enabled: Written) {
    // By default, a command that its sandbox stops is tried again outside after a prompt. chiton's own
    // ask does the same, so a wall is needed only where that is forbidden.
    let key = "sandbox.allowUnsandboxedCommands";
    if layers.iter().any(|layer| *layer.get(key) == false) {
        reader.wall(
            enabled,
            Side::writes_beneath(Path::new("/")),
            RuleAction::Deny,
        );
        let mut writable: Vec<PathBuf> = reader
            .found
            .folders()
            .map(|(path, _)| path.into())
            .collect();
        writable.push(reader.places.workspace.clone());
        writable.push(reader.places.cache.clone());
        writable.extend(TEMP_FOLDERS.map(PathBuf::from));
        for folder in writable {
            reader.exempt_from_walls(enabled, Side::writes_beneath(&folder));
        }
    }
    let is_strict = layers.iter().any(|layer| {
        layer.is_true("sandbox.network.strictAllowlist")
            || layer.is_true("sandbox.network.allowManagedDomainsOnly")
    });
    let unlisted = if is_strict {
        RuleAction::Deny
    } else {
        RuleAction::Ask
    };
    reader.wall(enabled, Side::Hosts(None), unlisted);
}

fn read_paths(reader: &mut Reader, layer: &Layer) {
    for (key, access, action) in PATH_LISTS {
        for path in layer.list(key) {
            let written = layer.source.says(key, path);
            let Some(paths) = reader.paths(path, &layer.folder) else {
                reader.warn(
                    written,
                    "is no pattern that chiton can read, and holds nothing back",
                );
                continue;
            };
            if action == RuleAction::Allow
                && let Some(folder) = paths.literals().first()
            {
                reader.folder(written, folder, access);
            }
            let side = if access == Use::Write {
                Side::Writes(paths)
            } else {
                Side::Reads(paths)
            };
            reader.wall(written, side, action);
        }
    }
}

fn read_credential_files(reader: &mut Reader, layer: &Layer) {
    let key = "sandbox.credentials.files";
    for path in items(layer.get(key))
        .iter()
        .filter_map(|file| file["path"].as_str())
    {
        let written = layer.source.says(key, path);
        match reader.paths(path, &layer.folder) {
            Some(paths) => reader.wall(written, Side::Reads(paths), RuleAction::Deny),
            None => reader.limit(written, Effect::None),
        }
    }
}

fn read_hosts(reader: &mut Reader, layer: &Layer) {
    for (key, action) in [
        ("sandbox.network.allowedDomains", RuleAction::Allow),
        ("sandbox.network.deniedDomains", RuleAction::Deny),
    ] {
        for host in layer.list(key) {
            reader.host_wall(layer.source.says(key, host), host, action);
        }
    }
    // Its sandbox takes over the rules for the fetch tool.
    for (key, action) in [
        ("permissions.allow", RuleAction::Allow),
        ("permissions.deny", RuleAction::Deny),
    ] {
        for rule in layer.list(key) {
            if let ("WebFetch", Some(what)) = split(rule) {
                let host = what.trim_start_matches("domain:");
                reader.host_wall(layer.source.says(key, rule), host, action);
            }
        }
    }
}

/// Its sandbox takes over the rules that deny a path to the file tools.
fn read_denying_rules(reader: &mut Reader, layer: &Layer) {
    let key = "permissions.deny";
    for rule in layer.list(key) {
        let side = match split(rule) {
            ("Read", Some(what)) => rule_paths(reader, what, &layer.folder).map(Side::Reads),
            ("Edit", Some(what)) => rule_paths(reader, what, &layer.folder).map(Side::Writes),
            _ => None,
        };
        if let Some(side) = side {
            reader.wall(layer.source.says(key, rule), side, RuleAction::Deny);
        }
    }
}

fn read_excluded_commands(reader: &mut Reader, layer: &Layer) {
    let key = "sandbox.excludedCommands";
    for command in layer.list(key) {
        let effect = Effect::Unwalled(command_pattern(command));
        reader.permission(layer.source.says(key, command), effect);
    }
}

fn read_auto_allow(reader: &mut Reader, layers: &[Layer]) {
    let key = "sandbox.autoAllowBashIfSandboxed";
    if let Some(layer) = layers.iter().rfind(|layer| layer.get(key).is_boolean())
        && layer.is_true(key)
    {
        let effect = Effect::rule(&SHELLS, Target::Any, RuleAction::Allow);
        reader.permission(layer.source.says(key, "true"), effect);
        reader.sort_by_strictness();
    }
}

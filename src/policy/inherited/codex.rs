//! Codex's config files and flags.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::codex_rules;
use super::codex_sandbox::{FULL_ACCESS, Sandbox, has_trust_level};
use super::model::ToolNames;
use super::options::Options;
use super::reader::{Layer, Reader, files_in, variable};
use super::setting::Source;
use crate::error::Result;
use crate::policy::canonical;

const SYSTEM: &str = "/etc/codex";

pub fn read(reader: &mut Reader, options: Options) -> Result<()> {
    reader.found.tools = ToolNames {
        shell: "Bash",
        edit: "apply_patch",
        ..ToolNames::default()
    };
    reader.found.walls_hold_edits = true;
    let home = variable("CODEX_HOME").unwrap_or_else(|| reader.places.home.join(".codex"));
    if let Some(folder) = options.last(&["--cd", "-C"]) {
        reader.cwd = canonical(&reader.absolute(folder, &reader.places.workspace));
    }
    let (layers, project_folders) = layers(reader, options, &home);
    if !options.has(&["--ignore-rules"]) {
        read_rules(reader, Path::new(SYSTEM), false);
        read_rules(reader, &home, false);
        for folder in &project_folders {
            read_rules(reader, folder, true);
        }
        reader.sort_by_strictness();
    }
    read_folder_flags(reader, options);

    let approval_policy = layers
        .iter()
        .rev()
        .find_map(|layer| layer.get("approval_policy").as_str());
    let may_escalate = !options.is_codex_headless() && approval_policy != Some("never");
    reader.found.never_prompts = !may_escalate;
    let sandbox = Sandbox {
        layers: &layers,
        may_escalate,
    };
    sandbox.read(reader)
}

/// From the weakest to the strongest, and the project's `.codex` folders if Codex trusts them.
fn layers(reader: &mut Reader, options: Options, home: &Path) -> (Vec<Layer>, Vec<PathBuf>) {
    let system = Path::new(SYSTEM);
    let mut files = vec![system.join("config.toml")];
    if !options.has(&["--ignore-user-config"]) {
        files.push(home.join("config.toml"));
    }
    if let Some(profile) = options.last(&["--profile", "-p"]) {
        files.push(home.join(format!("{profile}.config.toml")));
    }
    let mut layers: Vec<Layer> = files
        .iter()
        .filter_map(|file| reader.layer(file, home, false))
        .collect();
    let from_flags = flag_layers(options, &reader.places.workspace);

    let folders = reader.project_folders();
    let trusts = |layer: &Layer| has_trust_level(layer, &folders, "trusted");
    let is_trusted = options.has(&["--trust"]) || layers.iter().chain(&from_flags).any(trusts);
    let project_folders: Vec<PathBuf> = if is_trusted {
        folders.iter().map(|folder| folder.join(".codex")).collect()
    } else {
        Vec::new()
    };
    for folder in &project_folders {
        if let Some(layer) = reader.layer(&folder.join("config.toml"), folder, true) {
            layers.push(layer);
        }
    }
    layers.extend(from_flags);
    if let Some(layer) = reader.layer(&system.join("managed_config.toml"), home, false) {
        layers.push(layer);
    }
    (layers, project_folders)
}

/// One layer for each `--config`, and a last one for the flags that stand for a setting.
fn flag_layers(options: Options, workspace: &Path) -> Vec<Layer> {
    let mut given: Vec<Value> = options
        .values(&["--config", "-c"])
        .into_iter()
        .filter_map(parse_setting)
        .collect();
    given.push(json!({
        "sandbox_mode": sandbox_mode_by_flag(options),
        "approval_policy": options.last(&["--ask-for-approval", "-a"]),
    }));
    let layer = |values| Layer {
        source: Source::command_line(),
        folder: workspace.into(),
        values,
    };
    given.into_iter().map(layer).collect()
}

fn sandbox_mode_by_flag(options: Options<'_>) -> Option<&str> {
    if let Some(mode) = options.last(&["--sandbox", "-s"]) {
        Some(mode)
    } else if options.has(&["--approve-for-me", "--full-auto"]) {
        Some("workspace-write")
    } else if options.has(&["--dangerously-bypass-approvals-and-sandbox", "--yolo"]) {
        Some(FULL_ACCESS)
    } else {
        None
    }
}

/// `KEY=VALUE`, where a value that is not TOML is a string.
fn parse_setting(text: &str) -> Option<Value> {
    let (key, value) = text.split_once('=')?;
    toml::from_str(text)
        .or_else(|_| toml::from_str(&format!("{key}={}", toml::Value::from(value.trim()))))
        .ok()
}

fn read_rules(reader: &mut Reader, config_folder: &Path, is_project: bool) {
    for file in files_in(&config_folder.join("rules"), "rules") {
        codex_rules::read(reader, &file, is_project);
    }
}

fn read_folder_flags(reader: &mut Reader, options: Options) {
    let workspace = &reader.places.workspace;
    let flags = Source::command_line();
    for folder in options.values(&["--add-dir"]) {
        reader.writable_folder(flags.says("--add-dir", folder), workspace);
    }
    for folder in options.values(&["--cd", "-C"]) {
        reader.writable_folder(flags.says("--cd", folder), workspace);
    }
}

//! Codex's sandbox modes and permission profiles.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::options::Options;
use super::reader::{Layer, Reader, Written, files_in, variable};
use super::setting::{Effect, Side, Source, Target};
use super::{AgentMode, ToolNames, codex_rules};
use crate::error::{Error, Result};
use crate::policy::rules::{RuleAction, Use};
use crate::policy::{TEMP_FOLDERS, canonical, git};

const MAX_EXTENDS: usize = 16;
const FULL_ACCESS: &str = "danger-full-access";

pub fn read(reader: &mut Reader, options: Options) -> Result<()> {
    reader.found.tools = ToolNames {
        shell: "Bash",
        edit: "apply_patch",
        ..ToolNames::default()
    };
    reader.found.walls_hold_edits = true;
    let own = variable("CODEX_HOME").unwrap_or_else(|| reader.places.home.join(".codex"));
    if let Some(folder) = options.last(&["--cd", "-C"]) {
        reader.cwd = canonical(&reader.absolute(folder, &reader.places.workspace));
    }
    let (layers, project_folders) = layers(reader, options, &own);
    if !options.has(&["--ignore-rules"]) {
        let folders = [("/etc/codex".into(), false), (own, false)].into_iter();
        for (folder, is_project) in
            folders.chain(project_folders.into_iter().map(|folder| (folder, true)))
        {
            for file in files_in(&folder.join("rules"), "rules") {
                codex_rules::read(reader, &file, is_project);
            }
        }
        reader
            .found
            .settings
            .sort_by_key(|setting| setting.effect.strictness());
    }
    let workspace = reader.places.workspace.clone();
    let flags = Source::command_line();
    for flag in [["--add-dir"; 2], ["--cd", "-C"]] {
        for folder in options.values(&flag) {
            reader.folder(
                flags.says(flag[0], folder),
                &reader.absolute(folder, &workspace),
                Use::Write,
            );
        }
    }
    let may_escalate = !options.is_codex_headless()
        && layers
            .iter()
            .rev()
            .find_map(|layer| layer.get("approval_policy").as_str())
            != Some("never");
    reader.found.never_prompts = !may_escalate;
    let sandbox = Sandbox {
        layers: &layers,
        may_escalate,
    };
    match (
        chosen(reader, &layers, "sandbox_mode"),
        chosen(reader, &layers, "default_permissions"),
    ) {
        (Some(mode), _) => sandbox.read_mode(reader, mode)?,
        (None, Some(profile)) => sandbox.read_profile(reader, profile)?,
        (None, None) => {
            sandbox.read_roots(reader);
            sandbox.read_distrust(reader)?;
        }
    }
    reader.sort_walls();
    Ok(())
}

/// From the weakest to the strongest, and the project's `.codex` folders if Codex trusts them.
fn layers(reader: &mut Reader, options: Options, own: &Path) -> (Vec<Layer>, Vec<PathBuf>) {
    let profile = options
        .last(&["--profile", "-p"])
        .map(|name| own.join(format!("{name}.config.toml")));
    let users = (!options.has(&["--ignore-user-config"])).then(|| own.join("config.toml"));
    let files = [PathBuf::from("/etc/codex/config.toml")]
        .into_iter()
        .chain(users)
        .chain(profile);
    let mut layers = files
        .filter_map(|file| reader.layer(&file, own, false))
        .collect::<Vec<_>>();
    let flag = |values| Layer {
        source: Source::command_line(),
        folder: reader.places.workspace.clone(),
        values,
    };
    let mut given = options
        .values(&["--config", "-c"])
        .into_iter()
        .filter_map(setting)
        .map(flag)
        .collect::<Vec<_>>();
    let bypasses = options.has(&["--dangerously-bypass-approvals-and-sandbox", "--yolo"]);
    let mode = options
        .last(&["--sandbox", "-s"])
        .or(options
            .has(&["--approve-for-me", "--full-auto"])
            .then_some("workspace-write"))
        .or(bypasses.then_some(FULL_ACCESS));
    given.push(flag(
        json!({"sandbox_mode": mode, "approval_policy": options.last(&["--ask-for-approval", "-a"])}),
    ));

    let mut folders = reader.project_folders();
    let trusts = |layer: &Layer| {
        let projects = &layer.values["projects"];
        folders
            .iter()
            .any(|folder| projects[&*folder.to_string_lossy()]["trust_level"] == "trusted")
    };
    if !options.has(&["--trust"]) && !layers.iter().chain(&given).any(trusts) {
        folders.clear();
    }
    let folders = folders
        .iter()
        .map(|folder| folder.join(".codex"))
        .collect::<Vec<_>>();
    layers.extend(
        folders
            .iter()
            .filter_map(|folder| reader.layer(&folder.join("config.toml"), folder, true)),
    );
    layers.append(&mut given);
    layers.extend(reader.layer("/etc/codex/managed_config.toml".as_ref(), own, false));
    (layers, folders)
}

/// `KEY=VALUE`, where a value that is not TOML is a string.
fn setting(text: &str) -> Option<Value> {
    let (key, value) = text.split_once('=')?;
    toml::from_str(text)
        .or_else(|_| toml::from_str(&format!("{key}={}", toml::Value::from(value.trim()))))
        .ok()
}

/// The strongest layer's choice. One that loosens an earlier choice is a permission.
fn chosen<'a>(reader: &mut Reader, layers: &'a [Layer], key: &'a str) -> Option<Written<'a>> {
    let mut choice: Option<Written> = None;
    for written in layers
        .iter()
        .filter_map(|layer| Some(layer.source.says(key, layer.get(key).as_str()?)))
    {
        let narrows = choice.is_none_or(|earlier| {
            earlier.value == written.value || earlier.value.ends_with(FULL_ACCESS)
        }) || written.value.ends_with("read-only");
        if narrows || reader.permission(written, Effect::None) {
            choice = Some(written);
        }
    }
    choice
}

struct Sandbox<'a> {
    layers: &'a [Layer],
    /// Whether Codex would ask for leave to go beyond its sandbox, which chiton's own asks stand in for.
    may_escalate: bool,
}

fn unknown(written: Written) -> Error {
    let Written { source, key, value } = written;
    Error::new(format!(
        "{}: chiton does not know what {key} = {value:?} forbids",
        source.name
    ))
    .hint("choose read-only, workspace-write, or a profile that [permissions] defines")
}

impl Sandbox<'_> {
    fn read_mode(&self, reader: &mut Reader, mode: Written) -> Result<()> {
        match mode.value {
            "read-only" => {
                reader.mode(mode, AgentMode::ReadOnly);
                reader.limit(
                    mode,
                    Effect::Wall(Side::writes_beneath("/".as_ref()), RuleAction::Deny),
                );
                reader.limit(mode, Effect::Wall(Side::Hosts(None), RuleAction::Deny));
            }
            "workspace-write" => {
                self.read_roots(reader);
                self.wall_workspace(reader, mode);
                let key = "sandbox_workspace_write.network_access";
                let network = self
                    .layers
                    .iter()
                    .rfind(|layer| layer.get(key).is_boolean());
                let opened = network.filter(|layer| *layer.get(key) == true);
                if !opened.is_some_and(|layer| {
                    reader.permission(layer.source.says(key, "true"), Effect::None)
                }) {
                    reader.limit(mode, Effect::Wall(Side::Hosts(None), self.beyond()));
                }
            }
            FULL_ACCESS => {}
            _ => return Err(unknown(mode)),
        }
        Ok(())
    }

    /// In a project that the user has marked as untrusted, Codex asks about everything.
    fn read_distrust(&self, reader: &mut Reader) -> Result<()> {
        let folders = reader.project_folders();
        let distrusts = |layer: &&Layer| {
            let projects = &layer.values["projects"];
            folders
                .iter()
                .any(|folder| projects[&*folder.to_string_lossy()]["trust_level"] == "untrusted")
        };
        let Some(layer) = self.layers.iter().find(distrusts) else {
            return Ok(());
        };
        if !self.may_escalate {
            return self.read_mode(
                reader,
                layer.source.says("trust_level untrusted", "read-only"),
            );
        }
        let asks = Effect::rule(&["Bash", "apply_patch"], Target::Any, RuleAction::Ask);
        reader.limit(layer.source.says("trust_level", "untrusted"), asks);
        // The user's own rules still decide first.
        reader.found.settings.rotate_right(1);
        Ok(())
    }

    fn beyond(&self) -> RuleAction {
        if self.may_escalate {
            RuleAction::Ask
        } else {
            RuleAction::Deny
        }
    }

    fn read_roots(&self, reader: &mut Reader) {
        let key = "sandbox_workspace_write.writable_roots";
        if let Some(layer) = self.layers.iter().rfind(|layer| layer.get(key).is_array()) {
            for root in layer.list(key) {
                reader.folder(
                    layer.source.says(key, root),
                    &reader.absolute(root, &layer.folder),
                    Use::Write,
                );
            }
        }
    }

    fn roots(reader: &Reader) -> Vec<PathBuf> {
        let extra = reader
            .found
            .folders()
            .filter(|(_, access)| *access == Use::Write);
        extra
            .map(|(path, _)| path.into())
            .chain([reader.cwd.clone()])
            .collect()
    }

    /// Commands write in the workspace and the temp folders, but not in the history or Codex's own folders.
    fn wall_workspace(&self, reader: &mut Reader, written: Written) {
        if self.may_escalate {
            return reader.limit(written, Effect::None);
        }
        let is_set = |key| {
            self.layers
                .iter()
                .any(|layer| layer.values["sandbox_workspace_write"][key] == true)
        };
        // The agent's `TMPDIR` is a folder of chiton's in `/tmp`.
        if is_set("exclude_slash_tmp")
            && !is_set("exclude_tmpdir_env_var")
            && let Some(own) = reader.paths("chiton-*", TEMP_FOLDERS[0].as_ref())
        {
            reader.limit(written, Effect::Wall(Side::Writes(own), RuleAction::Allow));
        }
        let roots = Self::roots(reader);
        let temp = (!is_set("exclude_slash_tmp")).then(|| PathBuf::from(TEMP_FOLDERS[0]));
        let open = roots.iter().cloned().chain(temp).collect::<Vec<_>>();
        let kept = roots
            .iter()
            .flat_map(|root| [".git", ".codex", ".agents"].map(|name| root.join(name)));
        let history =
            git::Repository::around(&reader.places.workspace, &reader.places.home).folders;
        let shut = kept
            .chain(history)
            .chain(["/".into(), reader.places.home.clone()])
            .collect::<Vec<_>>();
        for (folders, action) in [(open, RuleAction::Allow), (shut, RuleAction::Deny)] {
            for folder in folders {
                reader.limit(written, Effect::Wall(Side::writes_beneath(&folder), action));
            }
        }
    }

    fn read_profile(&self, reader: &mut Reader, chosen: Written) -> Result<()> {
        // From the profile that was chosen up to the one that it stands on.
        let mut chain = Vec::new();
        let mut base = Some(chosen.value);
        while let Some(name) = base.filter(|name| !name.starts_with(':')) {
            let parts = self
                .layers
                .iter()
                .rev()
                .map(|layer| (layer, &layer.values["permissions"][name]));
            let parts = parts
                .filter(|(_, part)| part.is_object())
                .collect::<Vec<_>>();
            if parts.is_empty() || chain.len() > MAX_EXTENDS {
                return Err(unknown(chosen));
            }
            base = parts.iter().find_map(|(_, part)| part["extends"].as_str());
            chain.extend(parts);
        }
        for (layer, part) in &chain {
            for (root, _) in entries(&part["workspace_roots"]).filter(|(_, is_on)| **is_on == true)
            {
                let written = layer.source.says("workspace_roots", root);
                reader.folder(written, &reader.absolute(root, &layer.folder), Use::Write);
            }
        }
        match base {
            Some(":danger-full-access") => return Ok(()),
            Some(":workspace") => self.wall_workspace(reader, chosen),
            Some(":read-only") | None => reader.limit(
                chosen,
                Effect::Wall(Side::writes_beneath("/".as_ref()), RuleAction::Deny),
            ),
            Some(_) => return Err(unknown(chosen)),
        }
        if chosen.value == ":read-only" {
            reader.mode(chosen, AgentMode::ReadOnly);
        }
        if base.is_none()
            && chain
                .iter()
                .all(|(_, part)| part["filesystem"][":root"].is_null())
        {
            let home = Side::reads_beneath(&reader.places.home);
            reader.limit(chosen, Effect::Wall(home, RuleAction::Deny));
        }
        let network = chain
            .iter()
            .find(|(_, part)| part["network"]["enabled"].is_boolean());
        let is_online = network.is_some_and(|(layer, part)| {
            part["network"]["enabled"] == true
                && reader.permission(layer.source.says("network.enabled", "true"), Effect::None)
        });
        let has_list = chain
            .iter()
            .any(|(_, part)| part["network"]["domains"].is_object());
        if !is_online || has_list {
            reader.limit(chosen, Effect::Wall(Side::Hosts(None), self.beyond()));
        }
        for (layer, part) in chain.iter().rev() {
            read_files(reader, layer, &part["filesystem"]);
            if is_online {
                read_domains(reader, layer, &part["network"]["domains"]);
            }
        }
        Ok(())
    }
}

fn entries(table: &Value) -> impl Iterator<Item = (&String, &Value)> {
    table.as_object().into_iter().flatten()
}

fn read_files(reader: &mut Reader, layer: &Layer, table: &Value) {
    for (name, entry) in entries(table) {
        let folders = match name.as_str() {
            ":workspace_roots" | ":project_roots" => Sandbox::roots(reader),
            ":root" => vec!["/".into()],
            ":tmpdir" | ":slash_tmp" => vec![TEMP_FOLDERS[0].into()],
            _ if name.starts_with(':') => continue,
            _ => vec![layer.folder.clone()],
        };
        let start = if name.starts_with(':') { "." } else { name };
        let below = entries(entry).map(|(path, access)| (format!("{start}/{path}"), access));
        for (path, access) in below.chain([(start.into(), entry)]) {
            let (key, Some(access)) = (format!("filesystem {name} {path}"), access.as_str()) else {
                continue;
            };
            let written = layer.source.says(key.trim_end_matches(" ."), access);
            for folder in &folders {
                let Some(paths) = reader.paths(&path, folder) else {
                    continue;
                };
                let reads = Side::Reads(paths.clone());
                let writes = Side::Writes(paths.clone());
                let opened = paths.literals().first().filter(|_| !name.starts_with(':'));
                match access {
                    "write" => {
                        if let Some(path) = &opened {
                            reader.folder(written, path, Use::Write);
                        }
                        reader.permission(written, Effect::Wall(reads, RuleAction::Allow));
                        reader.permission(written, Effect::Wall(writes, RuleAction::Allow));
                    }
                    "read" => {
                        if let Some(path) = &opened {
                            reader.folder(written, path, Use::Read);
                        }
                        reader.permission(written, Effect::Wall(reads, RuleAction::Allow));
                        reader.limit(written, Effect::Wall(writes, RuleAction::Deny));
                    }
                    _ => {
                        reader.limit(written, Effect::Wall(reads, RuleAction::Deny));
                        reader.limit(written, Effect::Wall(writes, RuleAction::Deny));
                    }
                }
            }
        }
    }
}

fn read_domains(reader: &mut Reader, layer: &Layer, table: &Value) {
    for (name, action) in entries(table) {
        let key = format!("network.domains {name}");
        let written = layer.source.says(&key, action.as_str().unwrap_or_default());
        // `**.` is a domain with all that is below it.
        let names = name.strip_prefix("**.").map_or(vec![name.clone()], |apex| {
            vec![apex.into(), format!("*.{apex}")]
        });
        for name in names {
            match (
                if name == "*" {
                    Ok(None)
                } else {
                    name.parse().map(Some)
                }
                .map(Side::Hosts),
                written.value,
            ) {
                (Ok(side), "allow") => {
                    reader.permission(written, Effect::Wall(side, RuleAction::Allow));
                }
                (Ok(side), _) => reader.limit(written, Effect::Wall(side, RuleAction::Deny)),
                (Err(_), _) => {
                    reader.warn(written, "is no host that chiton can read, and is left out");
                }
            }
        }
    }
}

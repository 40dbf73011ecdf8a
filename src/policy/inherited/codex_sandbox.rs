//! Codex's sandbox modes and permission profiles, read as walls.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::reader::{Layer, Reader, Written, fields};
use super::setting::{AgentMode, Effect, Side, Target};
use crate::error::{Error, Result};
use crate::policy::paths::PathSet;
use crate::policy::rules::{RuleAction, Use};
use crate::policy::{TEMP_FOLDERS, git};

const MAX_EXTENDS: usize = 16;
pub const FULL_ACCESS: &str = "danger-full-access";

pub struct Sandbox<'a> {
    /// From the weakest to the strongest.
    pub layers: &'a [Layer],
    /// Whether Codex would ask the user before it goes beyond its sandbox. chiton then asks in its place.
    pub may_escalate: bool,
}

/// A profile from `[permissions]`, with all that it extends.
struct Profile<'a> {
    /// What each layer says of each profile in the chain, from the strongest to the weakest.
    tables: Vec<(&'a Layer, &'a Value)>,
    /// The built-in profile at the end of the chain, such as `:workspace`.
    base: Option<&'a str>,
}

impl<'a> Sandbox<'a> {
    pub fn read(&self, reader: &mut Reader) -> Result<()> {
        let mode = self.choice(reader, "sandbox_mode");
        let profile = self.choice(reader, "default_permissions");
        if let Some(mode) = mode {
            self.read_mode(reader, mode)?;
        } else if let Some(profile) = profile {
            self.read_profile(reader, profile)?;
        } else {
            self.read_writable_roots(reader);
            self.read_distrust(reader)?;
        }
        reader.sort_walls();
        Ok(())
    }

    /// The strongest layer's choice. One that loosens an earlier choice is a permission.
    fn choice(&self, reader: &mut Reader, key: &'a str) -> Option<Written<'a>> {
        let mut choice: Option<Written> = None;
        for layer in self.layers {
            let Some(value) = layer.get(key).as_str() else {
                continue;
            };
            let narrows = value.ends_with("read-only")
                || choice.is_none_or(|earlier| {
                    earlier.value == value || earlier.value.ends_with(FULL_ACCESS)
                });
            let written = layer.source.says(key, value);
            if narrows || reader.permission(written, Effect::None) {
                choice = Some(written);
            }
        }
        choice
    }

    /// What becomes of an attempt to go beyond the sandbox.
    fn escalation(&self) -> RuleAction {
        if self.may_escalate {
            RuleAction::Ask
        } else {
            RuleAction::Deny
        }
    }

    fn read_mode(&self, reader: &mut Reader, mode: Written) -> Result<()> {
        match mode.value {
            "read-only" => {
                reader.mode(mode, AgentMode::ReadOnly);
                deny_all_writes(reader, mode);
                reader.wall(mode, Side::Hosts(None), RuleAction::Deny);
            }
            "workspace-write" => {
                self.read_writable_roots(reader);
                self.confine_to_workspace(reader, mode);
                if !self.read_network_access(reader) {
                    reader.wall(mode, Side::Hosts(None), self.escalation());
                }
            }
            FULL_ACCESS => {}
            _ => return Err(unknown(mode)),
        }
        Ok(())
    }

    /// Returns whether a trusted setting opens the network.
    fn read_network_access(&self, reader: &mut Reader) -> bool {
        let key = "sandbox_workspace_write.network_access";
        match self
            .layers
            .iter()
            .rfind(|layer| layer.get(key).is_boolean())
        {
            Some(layer) if layer.is_true(key) => {
                reader.permission(layer.source.says(key, "true"), Effect::None)
            }
            _ => false,
        }
    }

    /// In a project that the user has marked as untrusted, Codex asks about everything.
    fn read_distrust(&self, reader: &mut Reader) -> Result<()> {
        let folders = reader.project_folders();
        let distrusts = |layer: &&Layer| has_trust_level(layer, &folders, "untrusted");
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
        // The last match decides, so this goes first, where the user's own rules override it.
        reader.found.settings.rotate_right(1);
        Ok(())
    }

    fn read_writable_roots(&self, reader: &mut Reader) {
        let key = "sandbox_workspace_write.writable_roots";
        if let Some(layer) = self.layers.iter().rfind(|layer| layer.get(key).is_array()) {
            for root in layer.list(key) {
                reader.writable_folder(layer.source.says(key, root), &layer.folder);
            }
        }
    }

    /// Commands write in the workspace and the temp folders, but not in the history or Codex's own folders.
    fn confine_to_workspace(&self, reader: &mut Reader, written: Written) {
        if self.may_escalate {
            // chiton asks about such writes anyway, so the setting is only listed.
            reader.limit(written, Effect::None);
            return;
        }
        let is_set = |key| {
            self.layers
                .iter()
                .any(|layer| layer.values["sandbox_workspace_write"][key] == true)
        };
        let tmp = Path::new(TEMP_FOLDERS[0]);
        let excludes_tmp = is_set("exclude_slash_tmp");
        // The agent's `TMPDIR` is a folder of chiton's in `/tmp`.
        if excludes_tmp
            && !is_set("exclude_tmpdir_env_var")
            && let Some(tmpdir) = reader.paths("chiton-*", tmp)
        {
            reader.exempt_from_walls(written, Side::Writes(tmpdir));
        }
        let roots = workspace_roots(reader);
        for root in &roots {
            reader.exempt_from_walls(written, Side::writes_beneath(root));
        }
        if !excludes_tmp {
            reader.exempt_from_walls(written, Side::writes_beneath(tmp));
        }

        let places = reader.places;
        let mut read_only = Vec::new();
        for root in &roots {
            read_only.extend([".git", ".codex", ".agents"].map(|name| root.join(name)));
        }
        read_only.extend(git::Repository::around(&places.workspace, &places.home).folders);
        read_only.extend(["/".into(), places.home.clone()]);
        for folder in read_only {
            reader.wall(written, Side::writes_beneath(&folder), RuleAction::Deny);
        }
    }

    fn read_profile(&self, reader: &mut Reader, chosen: Written<'a>) -> Result<()> {
        let profile = self.resolve_profile(chosen)?;
        profile.read_workspace_roots(reader);
        match profile.base {
            Some(":danger-full-access") => return Ok(()),
            Some(":workspace") => self.confine_to_workspace(reader, chosen),
            Some(":read-only") | None => deny_all_writes(reader, chosen),
            Some(_) => return Err(unknown(chosen)),
        }
        if chosen.value == ":read-only" {
            reader.mode(chosen, AgentMode::ReadOnly);
        }
        if profile.reads_only_what_it_lists() {
            let home = Side::reads_beneath(&reader.places.home);
            reader.wall(chosen, home, RuleAction::Deny);
        }
        let is_online = profile.read_network_enabled(reader);
        if !is_online || profile.lists_domains() {
            reader.wall(chosen, Side::Hosts(None), self.escalation());
        }
        for (layer, table) in profile.tables.iter().rev() {
            read_files(reader, layer, &table["filesystem"]);
            if is_online {
                read_domains(reader, layer, &table["network"]["domains"]);
            }
        }
        Ok(())
    }

    /// Follows `extends` until it ends, or names a built-in profile. Those start with a colon.
    fn resolve_profile(&self, chosen: Written<'a>) -> Result<Profile<'a>> {
        let mut tables = Vec::new();
        let mut next = Some(chosen.value);
        while let Some(name) = next
            && !name.starts_with(':')
        {
            let found: Vec<(&Layer, &Value)> = self
                .layers
                .iter()
                .rev()
                .map(|layer| (layer, &layer.values["permissions"][name]))
                .filter(|(_, table)| table.is_object())
                .collect();
            if found.is_empty() || tables.len() > MAX_EXTENDS {
                return Err(unknown(chosen));
            }
            next = found
                .iter()
                .find_map(|(_, table)| table["extends"].as_str());
            tables.extend(found);
        }
        Ok(Profile { tables, base: next })
    }
}

impl Profile<'_> {
    fn read_workspace_roots(&self, reader: &mut Reader) {
        for (layer, table) in &self.tables {
            for (root, is_on) in fields(&table["workspace_roots"]) {
                if *is_on == true {
                    reader
                        .writable_folder(layer.source.says("workspace_roots", root), &layer.folder);
                }
            }
        }
    }

    fn reads_only_what_it_lists(&self) -> bool {
        let mut tables = self.tables.iter();
        self.base.is_none() && tables.all(|(_, table)| table["filesystem"][":root"].is_null())
    }

    /// Returns whether a trusted setting opens the network.
    fn read_network_enabled(&self, reader: &mut Reader) -> bool {
        for (layer, table) in &self.tables {
            if let Some(is_enabled) = table["network"]["enabled"].as_bool() {
                let written = layer.source.says("network.enabled", "true");
                return is_enabled && reader.permission(written, Effect::None);
            }
        }
        false
    }

    fn lists_domains(&self) -> bool {
        let mut tables = self.tables.iter();
        tables.any(|(_, table)| table["network"]["domains"].is_object())
    }
}

/// Whether `layer` gives one of `folders` this `trust_level`.
pub fn has_trust_level(layer: &Layer, folders: &[PathBuf], level: &str) -> bool {
    let projects = &layer.values["projects"];
    folders
        .iter()
        .any(|folder| projects[&*folder.to_string_lossy()]["trust_level"] == level)
}

fn unknown(written: Written) -> Error {
    let Written { source, key, value } = written;
    Error::new(format!(
        "{}: chiton does not know what {key} = {value:?} forbids",
        source.name
    ))
    .hint("choose read-only, workspace-write, or a profile that [permissions] defines")
}

fn deny_all_writes(reader: &mut Reader, written: Written) {
    reader.wall(
        written,
        Side::writes_beneath(Path::new("/")),
        RuleAction::Deny,
    );
}

/// The folders that have been opened for writing, and the one where Codex works.
fn workspace_roots(reader: &Reader) -> Vec<PathBuf> {
    let folders = reader.found.folders();
    folders
        .filter(|(_, access)| *access == Use::Write)
        .map(|(path, _)| path.into())
        .chain([reader.cwd.clone()])
        .collect()
}

/// Each key of a profile's `filesystem` is a path, or a name such as `:root`. Its value is an access, or a
/// table with one for each path below it.
fn read_files(reader: &mut Reader, layer: &Layer, table: &Value) {
    for (name, entry) in fields(table) {
        let is_special = name.starts_with(':');
        let folders = match name.as_str() {
            ":workspace_roots" | ":project_roots" => workspace_roots(reader),
            ":root" => vec!["/".into()],
            ":tmpdir" | ":slash_tmp" => vec![TEMP_FOLDERS[0].into()],
            other if other.starts_with(':') => continue,
            _ => vec![layer.folder.clone()],
        };
        let start = if is_special { "." } else { name };
        let below = fields(entry).map(|(path, access)| (format!("{start}/{path}"), access));
        for (path, access) in below.chain([(start.into(), entry)]) {
            let Some(access) = access.as_str() else {
                continue;
            };
            let key = format!("filesystem {name} {path}");
            let written = layer.source.says(key.trim_end_matches(" ."), access);
            for folder in &folders {
                if let Some(paths) = reader.paths(&path, folder) {
                    add_file_access(reader, written, paths, !is_special);
                }
            }
        }
    }
}

/// With `opens_folder`, chiton's own rules let that access pass too.
fn add_file_access(reader: &mut Reader, written: Written, paths: PathSet, opens_folder: bool) {
    let (access, reads, writes) = match written.value {
        "write" => (Some(Use::Write), RuleAction::Allow, RuleAction::Allow),
        "read" => (Some(Use::Read), RuleAction::Allow, RuleAction::Deny),
        _ => (None, RuleAction::Deny, RuleAction::Deny),
    };
    if opens_folder
        && let Some(access) = access
        && let Some(folder) = paths.literals().first()
    {
        reader.folder(written, folder, access);
    }
    reader.wall(written, Side::Reads(paths.clone()), reads);
    reader.wall(written, Side::Writes(paths), writes);
}

fn read_domains(reader: &mut Reader, layer: &Layer, table: &Value) {
    for (name, value) in fields(table) {
        let key = format!("network.domains {name}");
        let written = layer.source.says(&key, value.as_str().unwrap_or_default());
        let action = if written.value == "allow" {
            RuleAction::Allow
        } else {
            RuleAction::Deny
        };
        // `**.` is a domain with all that is below it.
        if let Some(apex) = name.strip_prefix("**.") {
            reader.host_wall(written, apex, action);
            reader.host_wall(written, &format!("*.{apex}"), action);
        } else {
            reader.host_wall(written, name, action);
        }
    }
}

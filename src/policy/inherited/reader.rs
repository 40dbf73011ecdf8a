//! What the readers of the agents' settings share.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::model::{Amendment, Inherited};
use super::setting::{AgentMode, Effect, Setting, Side, Source};
use crate::event::text::short_path;
use crate::policy::document::Document;
use crate::policy::paths::PathSet;
use crate::policy::rules::{RuleAction, Use};
use crate::policy::{Places, canonical, is_beneath, is_temp_folder, settings};

/// The most files that are read from one folder of rules.
const MAX_FILES: usize = 256;

/// Whose permissions count. Limits always do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trusted {
    Nobody,
    User,
    UserAndProject,
}

/// Collects the settings of one agent.
pub struct Reader<'a> {
    pub places: &'a Places,
    /// Where the agent works: the workspace, unless a flag says otherwise.
    pub cwd: PathBuf,
    trusted: Trusted,
    pub found: Inherited,
}

/// One file of settings, or what a flag gives in place of one.
pub struct Layer {
    pub source: Source,
    /// What its relative paths start from.
    pub folder: PathBuf,
    pub values: Value,
}

/// Where a setting stands, and how it is written there.
#[derive(Clone, Copy)]
pub struct Written<'a> {
    pub source: &'a Source,
    pub key: &'a str,
    pub value: &'a str,
}

impl Source {
    pub fn command_line() -> Self {
        Self {
            name: "the command line".into(),
            is_project: false,
        }
    }

    pub fn says<'a>(&'a self, key: &'a str, value: &'a str) -> Written<'a> {
        Written {
            source: self,
            key,
            value,
        }
    }
}

impl Layer {
    /// `key` is a path such as `sandbox.enabled`.
    pub fn get(&self, key: &str) -> &Value {
        key.split('.')
            .fold(&self.values, |value, part| &value[part])
    }

    pub fn list(&self, key: &str) -> Vec<&str> {
        texts(self.get(key))
    }

    pub fn is_true(&self, key: &str) -> bool {
        *self.get(key) == true
    }
}

/// A string, or the strings of a list.
pub fn texts(value: &Value) -> Vec<&str> {
    let items = value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice);
    items.iter().filter_map(Value::as_str).collect()
}

/// The fields of an object. Any other value has none.
pub fn fields(table: &Value) -> impl Iterator<Item = (&String, &Value)> {
    table.as_object().into_iter().flatten()
}

/// The items of a list. Any other value has none.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The path in an environment variable, unless that is empty.
pub fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(Into::into)
}

/// Sorted by name.
pub fn files_in(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let all = folder
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let mut files = all
        .filter(|file| file.extension().is_some_and(|own| own == extension))
        .collect::<Vec<_>>();
    files.sort();
    files.truncate(MAX_FILES);
    files
}

impl<'a> Reader<'a> {
    pub(super) fn new(places: &'a Places, trusted: Trusted) -> Self {
        let found = Inherited {
            takes_permissions: trusted != Trusted::Nobody,
            ..Inherited::default()
        };
        Self {
            places,
            cwd: places.workspace.clone(),
            trusted,
            found,
        }
    }

    pub fn finish(self) -> Inherited {
        self.found
    }

    /// The top of the repository and each folder down to where the agent works.
    pub fn project_folders(&self) -> Vec<PathBuf> {
        let above = || {
            self.cwd
                .ancestors()
                .take_while(|folder| *folder != self.places.home)
        };
        let depth = above()
            .position(|folder| folder.join(".git").exists())
            .unwrap_or(0);
        let mut folders = above()
            .take(depth + 1)
            .map(PathBuf::from)
            .collect::<Vec<_>>();
        folders.reverse();
        folders
    }

    pub fn source(&self, file: &Path, is_project: bool) -> Source {
        let is_inside = is_beneath(file, &self.places.workspace);
        let name = if is_inside {
            short_path(file, &self.places.workspace)
        } else {
            file.display().to_string()
        };
        // The agent can write what is in the workspace, whichever flag or variable names it.
        Source {
            name,
            is_project: is_project || is_inside,
        }
    }

    pub fn text(&mut self, file: &Path) -> Option<String> {
        match Document::read(file) {
            Ok(document) => Some(document?.text),
            Err(error) => {
                self.warn_unread(&error.cause);
                None
            }
        }
    }

    pub fn layer(&mut self, file: &Path, folder: &Path, is_project: bool) -> Option<Layer> {
        let source = self.source(file, is_project);
        let text = self.text(file)?;
        let Some(values) = settings::parse(file, text.as_bytes()) else {
            if !text.trim().is_empty() {
                let is_toml = file.extension().is_some_and(|kind| kind == "toml");
                let format = if is_toml { "TOML" } else { "JSON" };
                self.warn_unread(&format!("{} is not valid {format}", source.name));
            }
            return None;
        };
        Some(Layer {
            source,
            folder: folder.into(),
            values: values.into(),
        })
    }

    /// `fault` says what is wrong with a file, and names it.
    pub fn warn_unread(&mut self, fault: &str) {
        let warning = format!("{fault}, so chiton takes no rule from it");
        self.found.warnings.push(warning);
    }

    pub fn trusts(&self, source: &Source) -> bool {
        self.trusted == Trusted::UserAndProject
            || self.trusted == Trusted::User && !source.is_project
    }

    /// Returns whether the setting counts.
    fn add(
        &mut self,
        Written { source, key, value }: Written,
        effect: Effect,
        widens: bool,
    ) -> bool {
        let is_ignored = widens && !self.trusts(source);
        let list = if matches!(effect, Effect::Wall(..)) {
            &mut self.found.walls
        } else {
            &mut self.found.settings
        };
        list.push(Setting {
            key: key.into(),
            value: value.into(),
            source: source.clone(),
            is_ignored,
            widens,
            effect,
        });
        !is_ignored
    }

    pub fn limit(&mut self, written: Written, effect: Effect) {
        self.add(written, effect, false);
    }

    /// Returns whether it counts.
    pub fn permission(&mut self, written: Written, effect: Effect) -> bool {
        self.add(written, effect, true)
    }

    /// A permission if it allows, and otherwise a limit.
    pub fn rule(&mut self, written: Written, effect: Effect) {
        let widens = matches!(&effect, Effect::Rule(rule) if rule.action == RuleAction::Allow);
        self.add(written, effect, widens);
    }

    /// A permission if it allows, and otherwise a limit.
    pub fn wall(&mut self, written: Written, side: Side, action: RuleAction) {
        self.add(
            written,
            Effect::Wall(side, action),
            action == RuleAction::Allow,
        );
    }

    pub fn host_wall(&mut self, written: Written, host: &str, action: RuleAction) {
        match Side::hosts(host) {
            Some(side) => self.wall(written, side, action),
            None => self.warn(written, "is no host that chiton can read, and is left out"),
        }
    }

    /// A folder that the agent's sandbox leaves writable by itself. This is part of a limit, and needs no
    /// trust.
    pub fn exempt_from_walls(&mut self, written: Written, side: Side) {
        self.limit(written, Effect::Wall(side, RuleAction::Allow));
    }

    pub fn mode(&mut self, written: Written, mode: AgentMode) {
        let lifts_a_limit = self.found.mode.refuses() && !mode.refuses();
        let widens = lifts_a_limit || mode == AgentMode::AcceptsEdits;
        if self.add(written, Effect::Mode(mode), widens) {
            self.found.mode = mode;
        }
    }

    pub fn warn(&mut self, written: Written, outcome: &str) {
        let Written { source, key, value } = written;
        self.found
            .warnings
            .push(format!("{}: {key} = {value:?} {outcome}", source.name));
    }

    /// `path` is absolute, starts with `~`, or else is relative to `folder`.
    pub fn absolute(&self, path: &str, folder: &Path) -> PathBuf {
        let from_home = ["~", "$HOME", "${HOME}"]
            .iter()
            .find_map(|mark| Path::new(path).strip_prefix(mark).ok());
        from_home.map_or_else(|| folder.join(path), |rest| self.places.home.join(rest))
    }

    /// The paths that a glob names below `folder`, whose own name is no pattern.
    pub fn paths(&self, pattern: &str, folder: &Path) -> Option<PathSet> {
        let places = Places {
            workspace: canonical(folder),
            ..self.places.clone()
        };
        PathSet::new([pattern], &places).ok()
    }

    /// Opens the folder that `written` gives, which may be relative to `base`, for writing.
    pub fn writable_folder(&mut self, written: Written, base: &Path) {
        let path = self.absolute(written.value, base);
        self.folder(written, &path, Use::Write);
    }

    pub fn folder(&mut self, written: Written, path: &Path, access: Use) {
        let path = canonical(path);
        if is_beneath(&self.places.home, &path) {
            self.warn(
                written,
                "is not opened, as it holds your whole home folder; files there ask",
            );
        } else if !is_temp_folder(&path) {
            self.permission(written, Effect::Folder(path, access));
        }
    }

    /// For an agent whose strictest matching rule decides.
    pub fn sort_by_strictness(&mut self) {
        let settings = &mut self.found.settings;
        settings.sort_by_key(|setting| setting.effect.strictness());
    }

    /// The most particular path decides, and of two alike the stricter.
    pub fn sort_walls(&mut self) {
        self.found.walls.sort_by_key(|wall| match &wall.effect {
            // A pattern that denies is not undone by a folder that allows.
            Effect::Wall(Side::Reads(paths) | Side::Writes(paths), RuleAction::Deny)
                if paths.literals().is_empty() =>
            {
                (Some(usize::MAX), 0)
            }
            Effect::Wall(Side::Reads(paths) | Side::Writes(paths), action) => {
                (specificity(paths), *action as u8)
            }
            Effect::Wall(Side::Hosts(Some(_)), action) => (Some(0), *action as u8),
            _ => (None, 0),
        });
    }

    /// Has the agent find `copy` in `file`.
    pub fn amend(&mut self, file: &Path, original: String, copy: String) {
        if copy != original {
            self.found.amendments.push(Amendment {
                file: canonical(file),
                original,
                copy,
            });
        }
    }
}

/// A deeper path is more specific, and a pattern within a folder more than that folder.
fn specificity(paths: &PathSet) -> Option<usize> {
    let shapes = paths.shapes().into_iter();
    shapes
        .map(|shape| 2 * shape.start.components().count() + usize::from(shape.glob.is_some()))
        .max()
}

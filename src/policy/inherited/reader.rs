//! What the readers of the agents' settings share.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::setting::{Effect, Setting, Side, Source};
use super::{AgentMode, Amendment, Inherited, Trusted};
use crate::event::text::short_path;
use crate::policy::document::Document;
use crate::policy::paths::PathSet;
use crate::policy::rules::{RuleAction, Use};
use crate::policy::{Places, canonical, is_beneath, is_temp_folder, settings};

/// Of one folder of rules.
const MAX_FILES: usize = 256;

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
    /// `key` has dots.
    pub fn get(&self, key: &str) -> &Value {
        key.split('.')
            .fold(&self.values, |value, part| &value[part])
    }

    pub fn list(&self, key: &str) -> Vec<&str> {
        texts(self.get(key))
    }
}

/// A string, or the strings of a list.
pub fn texts(value: &Value) -> Vec<&str> {
    let items = value
        .as_array()
        .map_or(std::slice::from_ref(value), Vec::as_slice);
    items.iter().filter_map(Value::as_str).collect()
}

pub fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(Into::into)
}

/// By name.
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
        let read = Document::read(file).inspect_err(|error| {
            self.found
                .warnings
                .push(format!("{}, so chiton takes no rule from it", error.cause));
        });
        Some(read.ok()??.text)
    }

    pub fn layer(&mut self, file: &Path, folder: &Path, is_project: bool) -> Option<Layer> {
        let source = self.source(file, is_project);
        let text = self.text(file)?;
        let Some(values) = settings::parse(file, text.as_bytes()) else {
            let format = if file.extension().is_some_and(|kind| kind == "toml") {
                "TOML"
            } else {
                "JSON"
            };
            let warning = format!(
                "{} is not valid {format}, so chiton takes no rule from it",
                source.name
            );
            self.found
                .warnings
                .extend((!text.trim().is_empty()).then_some(warning));
            return None;
        };
        Some(Layer {
            source,
            folder: folder.into(),
            values: values.into(),
        })
    }

    pub fn trusts(&self, source: &Source) -> bool {
        self.trusted == Trusted::UserAndProject
            || self.trusted == Trusted::User && !source.is_project
    }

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
        let key = key.into();
        let value = value.into();
        let source = source.clone();
        list.push(Setting {
            key,
            value,
            source,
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

    pub fn rule(&mut self, written: Written, effect: Effect) {
        let widens = matches!(&effect, Effect::Rule(rule) if rule.action == RuleAction::Allow);
        self.add(written, effect, widens);
    }

    pub fn mode(&mut self, written: Written, mode: AgentMode) {
        let lifts_a_limit = self.found.mode.refuses() && !mode.refuses();
        if self.add(
            written,
            Effect::Mode(mode),
            lifts_a_limit || mode == AgentMode::AcceptsEdits,
        ) {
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

    /// The workspace may not hold these either.
    fn is_too_wide(&self, folder: &Path) -> bool {
        is_beneath(&self.places.home, folder)
    }

    pub fn folder(&mut self, written: Written, path: &Path, access: Use) {
        let path = canonical(path);
        if self.is_too_wide(&path) {
            self.warn(
                written,
                "is not opened, as it holds your whole home folder; files there ask",
            );
        } else if !is_temp_folder(&path) {
            self.permission(written, Effect::Folder(path, access));
        }
    }

    /// The most particular path decides, and of two alike the stricter.
    pub fn sort_walls(&mut self) {
        let depth = |paths: &PathSet| {
            let depths = paths.shapes().into_iter();
            depths
                .map(|shape| {
                    2 * shape.start.components().count() + usize::from(shape.glob.is_some())
                })
                .max()
        };
        self.found.walls.sort_by_key(|wall| match &wall.effect {
            // A pattern that denies is not undone by a folder that allows.
            Effect::Wall(Side::Reads(paths) | Side::Writes(paths), RuleAction::Deny)
                if paths.literals().is_empty() =>
            {
                (Some(usize::MAX), 0)
            }
            Effect::Wall(Side::Reads(paths) | Side::Writes(paths), action) => {
                (depth(paths), *action as u8)
            }
            Effect::Wall(Side::Hosts(Some(_)), action) => (Some(0), *action as u8),
            _ => (None, 0),
        });
    }

    pub fn amend(&mut self, file: &Path, original: String, copy: String) {
        self.found
            .amendments
            .extend((copy != original).then(|| Amendment {
                file: canonical(file),
                original,
                copy,
            }));
    }
}

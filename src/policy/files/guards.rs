//! The writes that need the user's word wherever they are: protected files, settings, and what git runs.

use std::path::{Path, PathBuf};

use super::{Edit, FileRules, Zone};
use crate::event::Reason;
use crate::policy::document::read_small;
use crate::policy::git::{self, GitFile};
use crate::policy::paths::{Shape, canonical, is_beneath};
use crate::policy::settings;

impl FileRules {
    /// Why this write needs the user's word although its zone is writable.
    pub fn guard(&self, path: &Path, edit: Edit) -> Option<Reason> {
        if self.named.iter().any(|named| named == path) {
            return None;
        }

        if let Some((_, file)) = self.settings.iter().find(|(paths, _)| paths.contains(path)) {
            return match edit {
                Edit::Replace { old, new } => {
                    settings::risky_key(file, path, old, new).map(Reason::RiskySetting)
                }
                Edit::Metadata => None,
                _ => Some(Reason::RunsOnHost),
            };
        }
        let guarded = match (self.git_file(path), edit) {
            (Some(GitFile::Config), Edit::Replace { old, new }) => {
                let is_inside = |tree: &str| {
                    self.leads_plainly(path, tree).is_some_and(|tree| {
                        self.git_folder(&tree).is_none()
                            && !self.protect.leads_to_literal(&tree)
                            && !self.tool_settings.leads_to_literal(&tree)
                            && !self.is_protected(&tree)
                    })
                };
                return git::risky_setting(old, new, is_inside).map(Reason::RiskySetting);
            }
            (Some(GitFile::Waypoint | GitFile::Redirect), Edit::Replace { new, .. }) => {
                !self.is_sound_pointer(path, new)
            }
            (Some(GitFile::Config | GitFile::Redirect), Edit::Metadata | Edit::Remove) => false,
            (Some(GitFile::Waypoint), Edit::Metadata | Edit::Remove | Edit::Folder) => false,
            (Some(_), _) => true,
            // Git makes a local link in each new git folder, to see if it can.
            (None, Edit::Symlink { is_local }) => {
                self.redirects_a_rule(path)
                    || self.is_in_nested_git_folder(path) && (!is_local || path.ends_with("hooks"))
            }
            (None, _) => false,
        };
        if guarded {
            Some(Reason::RunsOnHost)
        } else {
            self.is_protected(path).then_some(Reason::Protected)
        }
    }

    /// Whether it is guarded by which of its keys change.
    pub fn is_settings(&self, path: &Path) -> bool {
        self.settings.iter().any(|(paths, _)| paths.contains(path))
    }

    fn is_protected(&self, path: &Path) -> bool {
        // A `vendor` folder among the hooks is no installed package.
        let mut above = path
            .ancestors()
            .skip_while(|folder| self.tool_settings.contains(folder));
        self.protect.contains(path)
            || self.is_hook_of_a_worktree(path)
            || self.tool_settings.contains(path)
                && !above
                    .next()
                    .is_some_and(|folder| self.packages.contains(folder))
    }

    fn is_hook_of_a_worktree(&self, path: &Path) -> bool {
        let Some(hooks) = &self.relative_hooks else {
            return false;
        };
        let mut folders = path.ancestors().filter(|folder| folder.ends_with(hooks));
        let is_worktree = |top: &Path| top.join(".git").is_file();
        folders.any(|folder| {
            folder
                .ancestors()
                .nth(hooks.iter().count())
                .is_some_and(is_worktree)
        })
    }

    pub fn protected_names(&self) -> Vec<Shape> {
        [self.protect.shapes(), self.tool_settings.shapes()].concat()
    }

    /// For a file that is guarded by what it says, the end of its path that makes it so, such as
    /// `.vscode/tasks.json`. What the user had in one place passes in another of the same role.
    ///
    /// None where the name alone counts: undo could not bring the file back, or its content may not be shown.
    pub fn role(&self, path: &Path) -> Option<PathBuf> {
        let has_role = |path: &Path| match self.git_file(path) {
            Some(kind) => kind == GitFile::Hook,
            None => self.is_protected(path),
        };
        let goes_by_name = || {
            let is_in_repository = self
                .repository_top()
                .is_some_and(|top| is_beneath(path, top));
            let is_saved =
                self.is_versioned(path) || is_in_repository && !self.is_unversioned(path);
            self.named.iter().any(|named| named == path)
                || !is_saved
                || self.has_secret_name(path)
                || self.is_settings(path)
        };
        if !has_role(path) || goes_by_name() {
            return None;
        }
        let ends = path
            .ancestors()
            .filter_map(|folder| path.strip_prefix(folder).ok());
        let role = ends.skip(1).find(|end| has_role(&self.workspace.join(end)));
        Some(role.unwrap_or(path).into())
    }

    /// The user's own files from which git would fill this role.
    pub fn templates_for(&self, role: &Path) -> Vec<PathBuf> {
        let name = role.strip_prefix(".git").into_iter();
        name.flat_map(|name| self.templates.iter().map(move |folder| folder.join(name)))
            .collect()
    }

    pub fn is_in_package(&self, path: &Path) -> bool {
        self.packages.contains(path)
    }

    /// The guard on what a rename brings from `from`.
    pub fn guard_arrival(&self, from: &Path, path: &Path, edit: Edit) -> Option<Reason> {
        let tail = |path| Path::iter(path).skip_while(|part| *part != ".git");
        let keeps_role = |class: &GitFile| {
            self.git_file(from) == Some(*class)
                && (*class == GitFile::Redirect || tail(from).eq(tail(path)))
        };
        match self.git_file(path).filter(keeps_role) {
            // Where a pointer leads depends on where it is.
            Some(GitFile::Waypoint | GitFile::Redirect) if edit == Edit::Content => {
                let new = read_small(from, 8192).unwrap_or_default();
                self.guard(
                    path,
                    Edit::Replace {
                        old: &[],
                        new: &new,
                    },
                )
            }
            // A repository that moves brings no config or hook that it did not have.
            Some(GitFile::Config | GitFile::Hook) => None,
            _ => self.guard(path, edit),
        }
    }

    /// Where a path that is written in `file` leads, if that is in the writable zone and by no symlink.
    fn leads_plainly(&self, file: &Path, written: &str) -> Option<PathBuf> {
        let (climb, rest) =
            written.split_at(written.len() - written.trim_start_matches("../").len());
        let (climb, rest) = if rest == ".." {
            (written, "")
        } else {
            (climb, rest)
        };
        let target: PathBuf = canonical(&file.parent()?.join(climb))
            .join(rest)
            .components()
            .collect();
        (canonical(&target) == target && self.zone(&target) == Zone::Work).then_some(target)
    }

    /// Whether a `.git` or `commondir` file sends git to a folder whose config and hooks are guarded, and
    /// which cannot be swapped for another.
    fn is_sound_pointer(&self, file: &Path, content: &[u8]) -> bool {
        let check = || {
            let written = std::str::from_utf8(content)
                .ok()?
                .strip_suffix('\n')
                .filter(|line| !line.contains(char::is_control))?;
            if file.ends_with("commondir") {
                // Config and hooks are guarded at any depth in there, as in an entry that was moved aside.
                let is_guarded = file.ancestors().nth(2)?.ends_with("worktrees")
                    || self.is_in_nested_git_folder(file.ancestors().nth(3)?);
                return Some(written == "../.." && is_guarded);
            }
            let written = written.strip_prefix("gitdir: ")?;
            let target = self.leads_plainly(file, written)?;
            let folder = self.git_folder(&target)?;
            let is_fixed = self.repository.folders.iter().any(|known| known == folder)
                || folder.parent() == Some(&self.workspace)
                || file.starts_with(folder.parent()?);
            Some(
                is_fixed
                    && target
                        .parent()
                        .is_some_and(|parent| self.is_in_nested_git_folder(parent)),
            )
        };
        check().unwrap_or(false)
    }

    fn is_in_nested_git_folder(&self, path: &Path) -> bool {
        self.git_folder(path).is_some_and(|folder| {
            ["modules", "worktrees"]
                .iter()
                .any(|nested| path.starts_with(folder.join(nested)))
        })
    }

    /// Whether a symlink here would change what some rule means, now or in the next session.
    fn redirects_a_rule(&self, path: &Path) -> bool {
        let name = path.file_name().unwrap_or_default();
        let sets = [
            &self.protect,
            &self.tool_settings,
            &self.read,
            &self.inherited_read,
            &self.write,
            &self.state,
            &self.hide,
        ];
        self.protected_parents
            .iter()
            .any(|parent| name == parent.as_str())
            || sets
                .into_iter()
                .chain(self.settings.iter().map(|(set, _)| set))
                .any(|set| set.leads_to_literal(path))
    }

    fn git_folder<'a>(&'a self, path: &'a Path) -> Option<&'a Path> {
        let is_dot_git = |folder: &&Path| {
            folder
                .file_name()
                .is_some_and(|name| name.eq_ignore_ascii_case(".git"))
        };
        let known = || {
            self.repository
                .folders
                .iter()
                .find(|folder| is_beneath(path, folder))
                .map(PathBuf::as_path)
        };
        let is_bare = |folder: &&Path| {
            folder
                .extension()
                .is_some_and(|extension| extension == "git")
        };
        // This runs several times for each write, and most paths end here.
        let bytes = path.as_os_str().as_encoded_bytes();
        let is_git_at = |dot: usize| {
            let word = bytes.get(dot + 1..dot + 4);
            word.is_some_and(|word| word.eq_ignore_ascii_case(b"git"))
        };
        if !memchr::memchr_iter(b'.', bytes).any(is_git_at) {
            return known();
        }
        path.ancestors()
            .find(is_dot_git)
            .or_else(known)
            .or_else(|| {
                path.ancestors()
                    .skip(1)
                    .take_while(|folder| *folder != self.workspace)
                    .find(is_bare)
            })
    }

    /// Repositories in package caches are never used on the host.
    pub fn git_file(&self, path: &Path) -> Option<GitFile> {
        let class = git::classify(path.strip_prefix(self.git_folder(path)?).ok()?)?;
        (self.zone(path) != Zone::State).then_some(class)
    }

    /// Whether chiton should look at the content that a rename puts here.
    pub fn is_vetted(&self, path: &Path) -> bool {
        self.guard(path, Edit::Content).is_some()
    }

    /// Read-only git commands refresh the index in passing.
    pub fn is_git_index(&self, path: &Path) -> bool {
        (path.ends_with("index") || path.ends_with("index.lock")) && self.git_folder(path).is_some()
    }

    pub fn is_git_object(&self, path: &Path) -> bool {
        let Some(folder) = self.git_folder(path) else {
            return false;
        };
        // A submodule's git folder lies in this one, under a name of any number of parts.
        let is_of_submodule =
            |store: &Path| store.ends_with("objects") && store.with_file_name("HEAD").is_file();
        path.starts_with(folder.join("objects"))
            || path.starts_with(folder.join("modules"))
                && path
                    .ancestors()
                    .take_while(|above| *above != folder)
                    .any(is_of_submodule)
    }
}

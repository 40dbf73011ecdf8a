//! Judges reads and writes by path. Every path here is canonical.

mod build;
mod guards;

use std::path::{Path, PathBuf};

use super::Ruling;
use super::document::read_small;
use super::git::Repository;
use super::known::KNOWN;
use super::paths::{PathSet, Places, Shape, is_beneath};
use super::settings::SettingsFile;
use crate::error::Result;
use crate::event::Reason;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Zone {
    /// The workspace, its git folder, and paths that the profile makes writable.
    Work,
    /// The agent's state and package caches: writable, and never versioned.
    State,
    Outside,
}

/// What a write does to its path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Edit<'a> {
    /// Content that cannot be seen beforehand.
    Content,
    /// Known content takes the place of the old.
    Replace {
        old: &'a [u8],
        new: &'a [u8],
    },
    Metadata,
    Remove,
    Folder,
    Symlink {
        /// Whether it is known to lead to another name in its own folder.
        is_local: bool,
    },
}

#[derive(Debug, Clone)]
pub struct FileRules {
    workspace: PathBuf,
    home: PathBuf,
    /// chiton's own store and config.
    private: PathSet,
    hide: PathSet,
    read: PathSet,
    write: PathSet,
    state: PathSet,
    /// These hold work, even where they lie in the agent's state.
    worktrees: PathSet,
    /// What the agent's own settings open, but for `host_only`.
    inherited_read: PathSet,
    inherited_write: PathSet,
    host_only: PathSet,
    login: PathSet,
    protect: PathSet,
    /// Protected too, except in `packages`.
    tool_settings: PathSet,
    packages: PathSet,
    /// The folders from which git copies hooks into a new repository.
    templates: Vec<PathBuf>,
    /// Where the hooks are in each work tree, if git's config says so.
    relative_hooks: Option<PathBuf>,
    /// Names such as `.vscode`, where a symlink would put an unguarded file at a protected path.
    protected_parents: Vec<String>,
    settings: Vec<(PathSet, SettingsFile)>,
    unversioned: PathSet,
    secret: PathSet,
    not_secret: PathSet,
    quiet: PathSet,
    tokenless: PathSet,
    /// The part of `~/.ssh` that holds no secret, which ssh needs beside an agent.
    public_ssh: PathSet,
    housekeeping: PathSet,
    repository: Repository,
    pub watch_reads: bool,
    /// Where the agent is installed.
    installation: PathSet,
    /// What `--write` named. A guarded file is opened only by its own name.
    named: Vec<PathBuf>,
}

impl FileRules {
    pub fn zone(&self, path: &Path) -> Zone {
        if is_beneath(path, &self.workspace) {
            Zone::Work
        } else if self.state.contains(path) && !self.worktrees.contains(path) {
            Zone::State
        } else if self.write.contains(path)
            || self.inherited_write.contains(path) && !self.is_host_only(path)
        {
            Zone::Work
        } else {
            Zone::Outside
        }
    }

    /// Why `path` can never be touched, if that is so.
    pub fn forbidden(&self, path: &Path, in_call: bool) -> Option<Reason> {
        if self.private.contains(path) {
            Some(Reason::ChitonsOwn)
        } else if self.hide.contains(path) {
            Some(Reason::Hidden)
        } else {
            (in_call && self.login.contains(path)).then_some(Reason::Login)
        }
    }

    /// Why `path` can never be changed, if that is so.
    pub fn unwritable(&self, path: &Path, in_call: bool) -> Option<Reason> {
        let is_update = || self.installation.contains(path) && self.zone(path) == Zone::Outside;

        self.forbidden(path, in_call)
            .or_else(|| is_update().then_some(Reason::SelfUpdate))
    }

    pub fn login_files(&self) -> &[PathBuf] {
        self.login.literals()
    }

    /// It may be where a symlink in the agent's state leads.
    pub(super) fn add_login(&mut self, path: &Path) {
        for set in [&mut self.login, &mut self.state] {
            if !set.contains(path) {
                set.add(path);
            }
        }
    }

    /// Has the kernel hide what a rule denies, or what holds a credential.
    pub fn hide(&mut self, path: &Path) {
        self.hide.add(path);
    }

    pub(super) fn open_to_read(&mut self, path: &Path) {
        self.read.add(path);
    }

    pub(super) fn open_to_write(&mut self, paths: PathSet) {
        self.write.extend(paths);
    }

    pub(super) fn leave_out_tokens(&mut self, path: &Path) {
        self.tokenless.add(path);
    }

    pub fn open_public_ssh_files(&mut self, places: &Places) -> Result<()> {
        let ssh = &KNOWN.ssh;
        let patterns = ssh
            .public_files
            .iter()
            .map(|name| format!("~/{}/{name}", ssh.folder));
        self.public_ssh = PathSet::new(patterns, places)?;
        Ok(())
    }

    /// Whether the agent gets this file with its tokens left out.
    pub fn is_tokenless(&self, path: &Path) -> bool {
        self.tokenless.contains(path)
            && !is_beneath(path, &self.workspace)
            && !self.read.literals().iter().any(|named| named == path)
    }

    /// A readable folder above the home folder, such as `/tmp` or `/var`, does not open the home folder.
    fn is_listed_readable(&self, path: &Path) -> bool {
        if self.inherited_read.contains(path) && !self.is_host_only(path) {
            return true;
        }
        if is_beneath(path, &self.home)
            && self.read.contains(self.home.parent().unwrap_or(&self.home))
        {
            self.read.contains_below(path, &self.home)
        } else {
            self.read.contains(path)
        }
    }

    pub fn read(&self, path: &Path, in_call: bool) -> Ruling {
        let is_public = || {
            self.public_ssh.contains(path)
                && !self.hide.literals().iter().any(|named| named == path)
        };
        if let Some(reason) = self.forbidden(path, in_call) {
            if is_public() {
                return Ruling::Allow;
            }
            return Ruling::Deny(reason);
        }
        // Runtimes list each folder above the workspace in search of their config.
        let is_above = is_beneath(&self.workspace, path);
        let is_open = is_above
            || self.zone(path) != Zone::Outside
            || self.is_listed_readable(path)
            || self.tokenless.contains(path)
            || is_public();
        if is_open {
            Ruling::Allow
        } else {
            Ruling::Ask(Reason::Outside)
        }
    }

    /// Whether a change to `path` is saved, so that it can be undone.
    pub fn is_versioned(&self, path: &Path) -> bool {
        self.zone(path) == Zone::Work && !self.is_unversioned(path)
    }

    pub fn is_unversioned(&self, path: &Path) -> bool {
        self.unversioned.contains(path)
    }

    pub fn has_secret_name(&self, path: &Path) -> bool {
        self.secret.contains(path) && !self.is_never_secret(path)
    }

    /// Whether a file outside the workspace is one that holds keys or tokens, going by its name.
    pub fn is_secret_elsewhere(&self, path: &Path) -> bool {
        let is_certificate = || {
            let holds_key = |text: Vec<u8>| String::from_utf8_lossy(&text).contains("PRIVATE KEY");
            path.extension().is_some_and(|kind| kind == "pem")
                && !read_small(path, 1 << 20).is_ok_and(holds_key)
        };
        let as_in_workspace = self.workspace.join(path.file_name().unwrap_or_default());
        !is_beneath(path, &self.workspace)
            && (self.tokenless.contains(path)
                || self.has_secret_name(&as_in_workspace) && !is_certificate())
    }

    pub fn is_never_secret(&self, path: &Path) -> bool {
        self.not_secret.contains(path)
    }

    pub fn is_host_only(&self, path: &Path) -> bool {
        self.host_only.contains(path)
    }

    pub fn is_quiet(&self, path: &Path) -> bool {
        self.quiet.contains(path)
    }

    pub fn leads_to_state(&self, folder: &Path) -> bool {
        self.state.leads_to_literal(folder)
    }

    /// Whether this is in one of the agent's own worktrees, or a folder on the way to them.
    pub fn is_for_worktrees(&self, path: &Path) -> bool {
        self.worktrees.contains(path) || self.worktrees.leads_to_literal(path)
    }

    pub fn is_housekeeping(&self, path: &Path) -> bool {
        self.housekeeping.contains(path)
    }

    pub fn git_index(&self) -> Option<PathBuf> {
        Some(self.repository.folders.last()?.join("index"))
    }

    pub fn repository(&self) -> &Repository {
        &self.repository
    }

    pub fn repository_top(&self) -> Option<&Path> {
        self.repository.top.as_deref()
    }

    /// The paths that the kernel lets the agent read and run, before `holes` are cut out of them.
    pub fn roots(&self) -> impl Iterator<Item = &Path> {
        let listed = [&self.read, &self.inherited_read, &self.write, &self.state]
            .into_iter()
            .flat_map(PathSet::literals);
        listed
            .map(PathBuf::as_path)
            .filter(|root| self.forbidden(root, false).is_none())
    }

    pub fn state_paths(&self) -> &[PathBuf] {
        self.state.literals()
    }

    pub fn hidden(&self) -> &PathSet {
        &self.hide
    }

    /// What the user's settings open.
    pub fn write_shapes(&self) -> Vec<Shape> {
        [self.write.shapes(), self.inherited_write.shapes()].concat()
    }

    /// What may be read, and what may be written too.
    pub fn reach(&self) -> (Vec<Shape>, Vec<Shape>) {
        (
            [self.read.shapes(), self.inherited_read.shapes()].concat(),
            [self.write_shapes(), self.state.shapes()].concat(),
        )
    }

    pub fn hidden_shapes(&self) -> Vec<Shape> {
        let tokenless = self
            .tokenless
            .shapes()
            .into_iter()
            .filter(|shape| self.is_tokenless(&shape.start));
        [
            self.hide.shapes(),
            self.private.shapes(),
            tokenless.collect(),
        ]
        .concat()
    }

    /// Of the settings files, those that an agent can do without writing. Of the repositories, those that are there
    /// now, since git cannot make one without writing its config.
    pub fn protected_shapes(&self) -> Result<Vec<Shape>> {
        let in_git = |start: &PathBuf| {
            let names = ["hooks", "config", "config.worktree", "commondir"].into_iter();
            let globs = names.flat_map(|name| {
                ["", "modules/**/", "worktrees/*/"].map(|nested| format!("{nested}{name}"))
            });
            globs
                .map(|glob| Shape {
                    start: start.clone(),
                    glob: Some(glob),
                })
                .collect::<Vec<_>>()
        };
        let nested = Shape {
            start: self.workspace.clone(),
            glob: Some("**/.git".into()),
        }
        .existing()?;
        let git = self
            .repository
            .folders
            .iter()
            .chain(&nested)
            .flat_map(in_git);
        let settings = self
            .settings
            .iter()
            .filter(|(_, file)| file.free_keys.is_some() && !file.is_needed)
            .flat_map(|(paths, _)| paths.shapes());
        let is_opened = |shape: &Shape| self.named.contains(&shape.start) && shape.glob.is_none();
        Ok(self
            .protected_names()
            .into_iter()
            .chain(git)
            .chain(settings)
            .filter(|shape| !is_opened(shape))
            .collect())
    }

    /// The paths that no root may expose. Those in the workspace are left to the supervisor,
    /// because cutting up the workspace would stop new programs in it from running.
    pub fn holes(&self) -> impl Iterator<Item = &Path> {
        let hidden = self
            .hide
            .literals()
            .iter()
            .filter(|path| !is_beneath(path, &self.workspace));
        hidden
            .chain(self.login.literals())
            .chain(
                self.tokenless
                    .literals()
                    .iter()
                    .filter(|path| self.is_tokenless(path)),
            )
            .chain(self.private.literals())
            .chain([&self.home])
            .map(PathBuf::as_path)
    }
}

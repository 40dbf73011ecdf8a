//! Judges reads and writes by path. Every path here is canonical.

use crate::event::Reason;
use std::path::{Path, PathBuf};

use super::document::read_small;
use super::git::{self, GitFile, Repository};
use super::inherited::Inherited;
use super::paths::{PathSet, Places, Shape, canonical, is_beneath};
use super::profile::{Profile, SettingsFile};
use super::rules::Use;
use super::{Flags, Ruling, settings, toolchains};
use crate::error::Result;

/// Shared folders in which the agent may make, and then change, entries of its own.
pub const TEMP_FOLDERS: [&str; 5] = [
    "/tmp",
    "/var/tmp",
    "/dev/shm",
    "/private/tmp",
    "/private/var/tmp",
];

pub fn is_temp_folder(path: &Path) -> bool {
    TEMP_FOLDERS.iter().any(|folder| path == Path::new(folder))
}

/// The entry of a temp folder that holds `path`.
pub fn temp_entry(path: &Path) -> Option<&Path> {
    path.ancestors()
        .find(|entry| entry.parent().is_some_and(is_temp_folder))
}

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
    pub fn new(
        profile: &mut Profile,
        sources: &[PathBuf],
        flags: &Flags,
        inherited: &Inherited,
        places: &Places,
    ) -> Result<Self> {
        let files = &profile.files;
        let agent = &profile.agent;
        let set = |patterns| PathSet::new::<&super::profile::PathPattern>(patterns, places);
        let parents = files
            .protect
            .iter()
            .flat_map(|pattern| pattern.as_ref().rsplit('/').skip(1));
        let mut rules = Self {
            workspace: places.workspace.clone(),
            home: places.home.clone(),
            private: PathSet::default(),
            hide: set(&files.hide)?,
            read: set(&files.read)?,
            write: set(&files.write)?,
            state: set(&agent.state)?,
            worktrees: set(&agent.worktrees)?,
            inherited_read: PathSet::default(),
            inherited_write: PathSet::default(),
            host_only: set(&files.host_only)?,
            login: set(&agent.login)?,
            protect: set(&files.protect)?,
            protected_parents: parents.map(Into::into).collect(),
            settings: Vec::new(),
            unversioned: set(&files.unversioned)?,
            secret: set(&files.secret)?,
            not_secret: set(&files.not_secret)?,
            quiet: set(&files.quiet)?,
            tokenless: set(&files.without_tokens)?,
            public_ssh: PathSet::default(),
            housekeeping: set(&agent.housekeeping_paths)?,
            repository: Repository::around(&places.workspace, &places.home),
            watch_reads: files.watch_reads.unwrap_or(true),
            installation: set(&agent.installation)?,
            named: flags.write.iter().map(|path| canonical(path)).collect(),
        };
        for file in std::mem::take(&mut profile.settings) {
            rules
                .settings
                .push((PathSet::new(&file.path, places)?, file));
        }
        for path in [&places.store, &places.config] {
            rules.private.add(path);
        }
        rules.state.add(&places.cache);
        let writable = [&places.workspace]
            .into_iter()
            .chain(&rules.repository.folders)
            .chain(&flags.write);
        for path in writable {
            rules.write.add(path);
        }
        for path in rules.repository.top.iter().chain(&flags.read) {
            rules.read.add(path);
        }
        for (folder, access) in inherited.folders() {
            rules.inherited_read.add(folder);
            if access == Use::Write {
                rules.inherited_write.add(folder);
            }
        }
        let worktrees = rules.worktrees.literals().to_vec();
        for folder in &worktrees {
            rules.write.add(folder);
        }
        let reached = inherited
            .reached_folders()
            .into_iter()
            .chain(worktrees.iter().map(PathBuf::as_path));
        for folder in reached.filter(|folder| !is_beneath(folder, &places.workspace)) {
            let there = Places {
                workspace: folder.into(),
                ..places.clone()
            };
            rules.protect.extend(PathSet::new(&files.protect, &there)?);
            rules.secret.extend(PathSet::new(&files.secret, &there)?);
            rules
                .not_secret
                .extend(PathSet::new(&files.not_secret, &there)?);
        }

        if agent.adapter.is_some() && flags.program.is_absolute() {
            for path in &toolchains::own_files(&flags.program) {
                rules.installation.add(path);
            }
        }

        // A protected name that is a symlink protects what it leads to.
        let top_level = files
            .protect
            .iter()
            .filter_map(|pattern| pattern.as_ref().strip_prefix("**/"));
        let links = top_level
            .map(|name| places.workspace.join(name))
            .filter(|path| path.exists());
        let delegated = rules.repository.delegated_paths();
        let named = sources.iter().chain(&flags.helper_scripts).cloned();
        for path in links.chain(delegated).chain(named) {
            rules.protect.add(&path);
        }

        let is_settled =
            |folder: &Path| rules.zone(folder) != Zone::Outside || rules.is_listed_readable(folder);
        let mut found = toolchains::discover(places, &flags.program, is_settled);
        let scripts = flags
            .scripts
            .iter()
            .filter(|file| !is_settled(file) && rules.forbidden(&canonical(file), true).is_none());
        found.extend(scripts.flat_map(|file| toolchains::around_script(file, places)));
        for path in found.iter().chain(&inherited.gemini.paths) {
            rules.read.add(path);
        }
        Ok(rules)
    }

    pub fn zone(&self, path: &Path) -> Zone {
        match path {
            _ if is_beneath(path, &self.workspace) => Zone::Work,
            _ if self.state.contains(path) && !self.worktrees.contains(path) => Zone::State,
            _ if self.write.contains(path) => Zone::Work,
            _ if self.inherited_write.contains(path) && !self.is_host_only(path) => Zone::Work,
            _ => Zone::Outside,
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

    /// Has the kernel hide what a rule denies, or what holds a credential.
    pub fn hide(&mut self, path: &Path) {
        self.hide.add(path);
    }

    pub fn open_public_ssh_files(&mut self, places: &Places) -> Result<()> {
        let names = [
            "*.pub",
            "known_hosts",
            "known_hosts2",
            "config",
            "config.d/*",
            "allowed_signers",
        ];
        PathSet::new(names.map(|name| format!("~/.ssh/{name}")), places)
            .map(|set| self.public_ssh = set)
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
        match is_above || self.zone(path) != Zone::Outside || self.is_listed_readable(path) {
            true => Ruling::Allow,
            false if self.tokenless.contains(path) || is_public() => Ruling::Allow,
            false => Ruling::Ask(Reason::Outside),
        }
    }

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
                            && !self.protect.contains(&tree)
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
            self.protect.contains(path).then_some(Reason::Protected)
        }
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

    /// Of the settings files, those that an agent can do without writing.
    pub fn protected_shapes(&self) -> Vec<Shape> {
        let in_git = |start: &PathBuf, way: &str| {
            let names = ["hooks", "config", "config.worktree", "commondir"].into_iter();
            let globs = names.flat_map(|name| {
                ["", "modules/**/", "worktrees/*/"].map(|nested| format!("{way}{nested}{name}"))
            });
            globs
                .map(|glob| Shape {
                    start: start.clone(),
                    glob: Some(glob),
                })
                .collect::<Vec<_>>()
        };
        let git = self
            .repository
            .folders
            .iter()
            .flat_map(|folder| in_git(folder, ""))
            .chain(in_git(&self.workspace, "**/.git/"));
        let settings = self
            .settings
            .iter()
            .filter(|(_, file)| file.free_keys.is_some())
            .flat_map(|(paths, _)| paths.shapes());
        let is_opened = |shape: &Shape| self.named.contains(&shape.start) && shape.glob.is_none();
        self.protect
            .shapes()
            .into_iter()
            .chain(git)
            .chain(settings)
            .filter(|shape| !is_opened(shape))
            .collect()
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

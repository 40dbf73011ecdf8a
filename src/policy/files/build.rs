//! Resolves a profile's patterns, the flags and the agent's settings into `FileRules`.

use std::path::{Path, PathBuf};

use super::{FileRules, Zone};
use crate::error::Result;
use crate::policy::git::Repository;
use crate::policy::inherited::Inherited;
use crate::policy::paths::{PathPattern, PathSet, Places, canonical, is_beneath};
use crate::policy::profile::{Files, Profile};
use crate::policy::rules::Use;
use crate::policy::{Flags, git_config, installations};

impl FileRules {
    /// `sources` are the files that the profile was read from.
    pub fn new(
        profile: &mut Profile,
        sources: &[PathBuf],
        flags: &Flags,
        inherited: &Inherited,
        places: &Places,
    ) -> Result<Self> {
        let mut rules = Self::of_patterns(profile, flags, places)?;
        for file in std::mem::take(&mut profile.settings) {
            rules
                .settings
                .push((PathSet::new(&file.path, places)?, file));
        }
        rules.add_own_folders(flags, places);
        rules.add_agents_folders(inherited, &profile.files, places)?;
        if profile.agent.adapter.is_some() && flags.program.is_absolute() {
            for path in &installations::own_files(&flags.program) {
                rules.installation.add(path);
            }
        }
        if let Some(top) = rules
            .repository
            .top
            .clone()
            .filter(|top| *top != places.workspace)
        {
            let there = places.with_workspace(&top);
            rules.guard_names_in(&profile.files, &there)?;
            let build_folders = PathSet::new(&profile.files.unversioned, &there)?;
            rules.unversioned.extend(build_folders);
        }
        rules.protect_targets(&profile.files, places);
        rules.follow_git_config(places);
        for path in sources.iter().chain(&flags.helper_scripts) {
            rules.protect.add(path);
        }
        for path in rules
            .installed_programs(flags, places)
            .iter()
            .chain(&inherited.gemini.paths)
        {
            rules.read.add(path);
        }
        Ok(rules)
    }

    fn of_patterns(profile: &Profile, flags: &Flags, places: &Places) -> Result<Self> {
        let Profile { files, agent, .. } = profile;
        let set = |patterns| PathSet::new::<&PathPattern>(patterns, places);
        let parents = files
            .protect
            .iter()
            .chain(&files.tool_settings)
            .flat_map(|pattern| pattern.as_ref().rsplit('/').skip(1));
        Ok(Self {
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
            tool_settings: set(&files.tool_settings)?,
            packages: set(&files.packages)?,
            templates: Vec::new(),
            relative_hooks: None,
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
        })
    }

    fn add_own_folders(&mut self, flags: &Flags, places: &Places) {
        self.private.add(&places.store);
        for folder in places.config_folders() {
            self.private.add(folder);
        }
        self.state.add(&places.cache);
        self.write.add(&places.workspace);
        for path in self.repository.folders.iter().chain(&flags.write) {
            self.write.add(path);
        }
        for path in self.repository.top.iter().chain(&flags.read) {
            self.read.add(path);
        }
    }

    /// The folders that the agent's settings open, and its worktrees. Protected and secret names count there too.
    fn add_agents_folders(
        &mut self,
        inherited: &Inherited,
        files: &Files,
        places: &Places,
    ) -> Result<()> {
        for (folder, access) in inherited.folders() {
            self.inherited_read.add(folder);
            if access == Use::Write {
                self.inherited_write.add(folder);
            }
        }
        let worktrees = self.worktrees.literals().to_vec();
        for folder in &worktrees {
            self.write.add(folder);
        }
        let reached = inherited
            .reached_folders()
            .into_iter()
            .chain(worktrees.iter().map(PathBuf::as_path));
        for folder in reached.filter(|folder| !is_beneath(folder, &places.workspace)) {
            self.guard_names_in(files, &places.with_workspace(folder))?;
        }
        Ok(())
    }

    /// Has the patterns for the workspace count in another folder too.
    fn guard_names_in(&mut self, files: &Files, there: &Places) -> Result<()> {
        for (set, patterns) in [
            (&mut self.protect, &files.protect),
            (&mut self.tool_settings, &files.tool_settings),
            (&mut self.packages, &files.packages),
            (&mut self.secret, &files.secret),
            (&mut self.not_secret, &files.not_secret),
        ] {
            set.extend(PathSet::new(patterns, there)?);
        }
        Ok(())
    }

    /// Opens the files, hooks and programs that the user's git config names.
    fn follow_git_config(&mut self, places: &Places) {
        let is_writable = |path: &Path| self.zone(path) != Zone::Outside;
        let named = git_config::follow(&self.repository, places, &is_writable);
        for path in &named.readable {
            self.read.add(path);
        }
        for path in &named.with_tokens {
            self.tokenless.add(path);
        }
        for path in &named.run_on_host {
            self.protect.add(path);
        }
        self.templates = named.templates;
    }

    /// A protected name that is a symlink protects what it leads to, and so does a setting of git's.
    fn protect_targets(&mut self, files: &Files, places: &Places) {
        let names = files
            .protect
            .iter()
            .chain(&files.tool_settings)
            .filter_map(|pattern| pattern.as_ref().strip_prefix("**/"));
        let is_linked = |path: &PathBuf| places.canonical(path) != *path;
        let linked = names
            .map(|name| places.workspace.join(name))
            .filter(is_linked);
        for path in linked.chain(self.repository.delegated_paths()) {
            self.protect.add(&path);
        }
        let hooks = self.repository.setting("core.hookspath").map(PathBuf::from);
        let is_relative = |hooks: &PathBuf| hooks.is_relative() && !hooks.starts_with("~");
        // As husky's is, it may be in a folder of scripts that is protected as a whole.
        let protected = |folder: &&Path| {
            folder.file_name().is_some() && self.protect.contains(&places.workspace.join(folder))
        };
        self.relative_hooks = hooks
            .filter(is_relative)
            .and_then(|hooks| Some(hooks.ancestors().filter(protected).last()?.into()));
    }

    /// What the programs on PATH, and the user's own scripts, need to run.
    fn installed_programs(&self, flags: &Flags, places: &Places) -> Vec<PathBuf> {
        let is_settled =
            |path: &Path| self.zone(path) != Zone::Outside || self.is_listed_readable(path);
        let mut found = installations::discover(places, &flags.program, is_settled);
        for script in &flags.scripts {
            if !is_settled(script) && self.forbidden(&canonical(script), true).is_none() {
                found.extend(installations::around_script(script, places));
            }
        }
        found
    }
}

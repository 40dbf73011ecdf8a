//! Which files in the workspace are secret: those with a secret's name that git ignores.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::changes::git::index as git_index;
use crate::event::text::short_path;
use crate::policy::document::read_small;
use crate::policy::rules::{Rule, RuleAction, Use};
use crate::policy::{FileRules, Policy, Shape, is_beneath};

const MAX_SEARCHED: usize = 2_000_000;

/// Tells secret files from public ones.
#[derive(Default)]
pub struct Classifier {
    /// Each ignore file as it was first seen, so that editing it makes nothing public.
    ignores: HashMap<PathBuf, Gitignore>,
    /// The files with a secret's name that git tracked before the agent first changed the index.
    tracked: Option<HashSet<PathBuf>>,
    /// Files that the agent made itself.
    own: HashSet<PathBuf>,
}

impl Classifier {
    /// Outside a repository nothing says what is public, so the name alone counts.
    pub fn is_secret(&mut self, path: &Path, files: &FileRules) -> bool {
        let top = files.repository_top().filter(|top| is_beneath(path, top));
        files.has_secret_name(path)
            && crate::os::metadata(path).is_ok_and(|found| found.is_file())
            && !self.own.contains(path)
            && top
                .is_none_or(|top| self.is_ignored(path, top) && !self.tracked(files).contains(path))
    }

    /// Keeps the verdicts right across a write to `path`. False if the write bears on none.
    pub fn before_writing(&mut self, path: &Path, is_new: bool, files: &FileRules) -> bool {
        if let Some(folder) = path.parent().filter(|_| path.ends_with(".gitignore")) {
            self.rules(folder, ".gitignore");
        } else if files.is_git_index(path) {
            self.tracked(files);
        } else if is_new && files.has_secret_name(path) {
            self.own.insert(path.into());
        } else {
            return false;
        }
        true
    }

    fn rules(&mut self, folder: &Path, file: &str) -> &Gitignore {
        self.ignores
            .entry(folder.join(file))
            .or_insert_with_key(|path| {
                let mut builder = GitignoreBuilder::new(folder);
                for line in
                    String::from_utf8_lossy(&read_small(path, 1 << 20).unwrap_or_default()).lines()
                {
                    // Git skips a bad pattern too.
                    let _ = builder.add_line(None, line);
                }
                builder.build().unwrap_or_else(|_| Gitignore::empty())
            })
    }

    fn tracked(&mut self, files: &FileRules) -> &HashSet<PathBuf> {
        let read = || {
            let index = read_small(&files.git_index()?, git_index::MAX_INDEX_BYTES).ok()?;
            let top = files.repository_top()?;
            let paths = git_index::parse(&index)?
                .into_iter()
                .map(|entry| top.join(OsStr::from_bytes(&entry.name)));
            Some(paths.filter(|path| files.has_secret_name(path)).collect())
        };
        self.tracked
            .get_or_insert_with(|| read().unwrap_or_default())
    }

    fn is_ignored(&mut self, path: &Path, top: &Path) -> bool {
        let folders = path
            .ancestors()
            .skip(1)
            .take_while(|folder| is_beneath(folder, top));
        for (folder, file) in folders
            .map(|folder| (folder, ".gitignore"))
            .chain([(top, ".git/info/exclude")])
        {
            match self
                .rules(folder, file)
                .matched_path_or_any_parents(path, false)
            {
                Match::None => {}
                found => return found.is_ignore(),
            }
        }
        let global = self
            .ignores
            .entry(PathBuf::new())
            .or_insert_with(|| GitignoreBuilder::new(top).build_global().0);
        global.matched_path_or_any_parents(path, false).is_ignore()
    }
}

/// Something readable that only the supervisor keeps from the agent, if there is any.
pub fn first_guarded_read(policy: &Policy) -> Option<String> {
    let files = &policy.files;
    let workspace = &policy.places.workspace;
    let mut classifier = Classifier::default();
    let limits_reads = |rule: &Rule| {
        rule.action() != RuleAction::Allow
            && rule.text.path.is_some()
            && rule.text.access != Some(Use::Write)
    };
    if let Some(rule) = policy.rules.matching(limits_reads).first() {
        return Some(format!("the rule for {}", rule.text));
    }
    if let Some(setting) = policy.inherited.first_wall(true) {
        return Some(setting);
    }
    // Landlock hides the rest.
    let is_exposed = |shape: &Shape| is_beneath(&shape.start, workspace) || shape.glob.is_some();
    let is_readable =
        |path: &PathBuf| rustix::fs::access(path, rustix::fs::Access::READ_OK).is_ok();
    let hidden = files.hidden().shapes().into_iter().filter(is_exposed);
    if let Some(path) = hidden
        .flat_map(|shape| shape.existing().unwrap_or(vec![shape.start]))
        .find(is_readable)
    {
        return Some(short_path(&path, workspace));
    }
    let mut folders = vec![workspace.clone()];
    let mut scanned = 0;
    while let Some(folder) = folders.pop() {
        for entry in folder
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .inspect(|_| scanned += 1)
        {
            match (
                entry.path(),
                entry.file_type().is_ok_and(|kind| kind.is_dir()),
            ) {
                (path, true) => {
                    folders.extend(Some(path).filter(|path| !files.is_never_secret(path)));
                }
                (path, false) if classifier.is_secret(&path, files) => {
                    return Some(short_path(&path, workspace));
                }
                _ => {}
            }
        }
        if scanned > MAX_SEARCHED {
            return Some("a workspace that is too large to search for secrets".into());
        }
    }
    None
}

//! Which files in the workspace are secret: those with a secret's name that git ignores.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use crate::changes::git::{Ignores, index};
use crate::event::text::short_path;
use crate::policy::rules::{Rule, RuleAction, Use};
use crate::policy::{FileRules, Policy, Shape, is_beneath};

const MAX_SEARCHED: usize = 2_000_000;

/// Tells secret files from public ones.
#[derive(Default)]
pub struct Classifier {
    /// Each ignore file as it was first seen, so that editing it makes nothing public.
    ignores: Ignores,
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
            && top.is_none_or(|top| {
                self.ignores.is_ignored(path, top) && !self.tracked(files).contains(path)
            })
    }

    /// Keeps the verdicts right across a write to `path`. False if the write bears on none.
    pub fn before_writing(&mut self, path: &Path, is_new: bool, files: &FileRules) -> bool {
        if let Some(folder) = path.parent().filter(|_| path.ends_with(".gitignore")) {
            self.ignores.fix(folder);
        } else if files.is_git_index(path) {
            self.tracked(files);
        } else if is_new && files.has_secret_name(path) {
            self.own.insert(path.into());
        } else {
            return false;
        }
        true
    }

    fn tracked(&mut self, files: &FileRules) -> &HashSet<PathBuf> {
        self.tracked.get_or_insert_with(|| {
            let if_secret = |path: PathBuf| files.has_secret_name(&path).then_some(path);
            index::read(files.repository(), |path, _| if_secret(path))
                .into_iter()
                .collect()
        })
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

//! The guarded files that have been deleted, and have yet to be put back or asked about.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Instant;

use super::content::{MAX_VETTED_BYTES, Version};
use crate::calls::Origin;
use crate::event::CallId;
use crate::policy::git::pointer;
use crate::policy::{FileRules, is_beneath};
use crate::sync::lock;

/// Beyond this many, or `MAX_VETTED_BYTES` in all, a deletion asks at once.
const MAX_WAITING: usize = 4096;

pub struct Removal {
    pub path: PathBuf,
    pub version: Version,
    pub origin: Origin,
    pub call: Option<CallId>,
    /// When its call was last seen open.
    pub since: Instant,
    /// Once this folder is gone, the file has nothing left to guard.
    pub goes_with: Option<PathBuf>,
}

impl Removal {
    pub fn is_settled(&self) -> bool {
        let is_gone = |folder: &PathBuf| folder.symlink_metadata().is_err();
        self.path.is_file() || self.goes_with.as_ref().is_some_and(is_gone)
    }
}

/// The linked work tree or git folder that a file is part of. With `is_moved`, the folder that it is for.
pub fn goes_with(path: &Path, role: &Path, is_moved: bool, files: &FileRules) -> Option<PathBuf> {
    if is_moved {
        return path.ancestors().nth(role.iter().count()).map(Into::into);
    }
    if files.git_file(path).is_some() {
        return path
            .ancestors()
            .find(|folder| folder.ends_with("hooks"))?
            .parent()
            .map(Into::into);
    }
    let entries = files
        .repository()
        .folders
        .first()?
        .join("worktrees")
        .read_dir()
        .ok()?;
    let links = entries
        .flatten()
        .filter_map(|entry| pointer(&entry.path().join("gitdir"), ""));
    links
        .filter_map(|link| link.parent().map(Path::to_owned))
        .find(|tree| is_beneath(path, tree))
}

#[derive(Default)]
struct State {
    waiting: BTreeMap<PathBuf, Removal>,
    /// Guarded files that this session made. They were never the user's.
    made: HashSet<PathBuf>,
}

#[derive(Default)]
pub struct Removals(Mutex<State>);

impl Removals {
    pub fn is_empty(&self) -> bool {
        lock(&self.0).waiting.is_empty()
    }

    pub fn contains(&self, path: &Path) -> bool {
        lock(&self.0).waiting.contains_key(path)
    }

    /// What was in a file that has been deleted.
    pub fn content_of(&self, path: &Path) -> Option<Vec<u8>> {
        Some(lock(&self.0).waiting.get(path)?.version.bytes.clone())
    }

    pub fn has_room(&self) -> bool {
        let waiting = &lock(&self.0).waiting;
        let bytes: usize = waiting
            .values()
            .map(|removal| removal.version.bytes.len())
            .sum();
        waiting.len() < MAX_WAITING && (bytes as u64) < MAX_VETTED_BYTES
    }

    pub fn add(&self, removal: Removal) {
        let mut state = lock(&self.0);
        if !state.made.contains(&removal.path) {
            state.waiting.insert(removal.path.clone(), removal);
        }
    }

    /// A file is about to appear under a free name, perhaps from another guarded one.
    pub fn will_make(&self, path: &Path, from: Option<&Path>) {
        let mut state = lock(&self.0);
        let is_users =
            state.waiting.contains_key(path) || from.is_some_and(|from| !state.made.contains(from));
        if is_users {
            state.made.remove(path);
        } else if state.made.len() < MAX_WAITING {
            state.made.insert(path.into());
        }
    }

    /// Takes out those that are `is_due`, and returns the ones among them that still matter.
    pub fn take(&self, mut is_due: impl FnMut(&mut Removal) -> bool) -> Vec<Removal> {
        let waiting = &mut lock(&self.0).waiting;
        let mut due = Vec::new();
        for (path, mut removal) in std::mem::take(waiting) {
            if !is_due(&mut removal) {
                waiting.insert(path, removal);
            } else if !removal.is_settled() {
                due.push(removal);
            }
        }
        due
    }
}

//! A large folder that was renamed, and whose files are recorded afterwards.
//!
//! A rename destroys nothing, so its files need no saving before it. Each is recorded in the background, or
//! at once if the agent is about to change it.

use std::collections::BTreeSet;
use std::ops::Bound;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::capture::Snapshotter;
use crate::event::{CallId, Change, FilePath, FileState};
use crate::os::FileId;
use crate::timeline::LogRecord;

const NAMES_IN_A_NOTE: usize = 4096;

#[derive(Clone, Serialize, Deserialize)]
pub struct FolderMove {
    pub call: CallId,
    pub from: FilePath,
    pub to: FilePath,
    pub folder: FileId,
    /// What is in it and has no record yet, by relative path.
    pub names: BTreeSet<FilePath>,
}

impl FolderMove {
    /// The same move, with only these names.
    pub fn of_only(&self, names: impl IntoIterator<Item = FilePath>) -> Self {
        Self {
            call: self.call,
            from: self.from.clone(),
            to: self.to.clone(),
            folder: self.folder,
            names: names.into_iter().collect(),
        }
    }

    /// The names that a change to `path` bears on, at either end of the move.
    pub fn names_under(&self, path: &Path) -> impl Iterator<Item = &FilePath> {
        let top =
            [&self.from, &self.to]
                .into_iter()
                .find_map(|end| match path.strip_prefix(&**end) {
                    Ok(name) => Some(FilePath::from(name)),
                    Err(_) => end.starts_with(path).then(|| PathBuf::new().into()),
                });
        top.into_iter().flat_map(|top| {
            let from_top = self
                .names
                .range((Bound::Included(top.clone()), Bound::Unbounded));
            from_top.take_while(move |name| name.starts_with(&top.0))
        })
    }

    /// How one name left its old place, and how it came to its new one. None if it is no longer there.
    pub fn changes(&self, name: &Path, snapshotter: Snapshotter) -> Option<[Change; 2]> {
        let path = self.to.join(name);
        let after = snapshotter.state_or_not_kept(&path);
        if after == FileState::Absent {
            return None;
        }
        let arrival = Change {
            path: path.into(),
            before: FileState::Absent,
            after,
        };
        let mut departure = arrival.reversed();
        departure.relocate(&self.to, &self.from);
        Some([departure, arrival])
    }

    /// From these, recovery finishes the record.
    pub fn notes(&self) -> Vec<LogRecord> {
        let names: Vec<_> = self.names.iter().collect();
        let note = |names: &[&FilePath]| {
            let part = self.of_only(names.iter().copied().cloned());
            // Only writing can fail, and this is memory.
            LogRecord::Note(serde_json::to_vec(&part).unwrap_or_default())
        };
        names.chunks(NAMES_IN_A_NOTE).map(note).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_bears_on_what_lies_at_and_below_its_path() {
        let moved = FolderMove {
            call: CallId(1),
            from: "/w/old".into(),
            to: "/w/deep/new".into(),
            folder: FileId {
                device: 0,
                inode: 0,
            },
            names: ["a", "a/x", "a.txt", "ab", "b"].map(FilePath::from).into(),
        };
        for (path, expected) in [
            ("/w/old/a", "a a/x"),
            ("/w/deep/new/a/x", "a/x"),
            ("/w/deep/new/a.txt", "a.txt"),
            ("/w/deep", "a a/x a.txt ab b"),
            ("/w/old", "a a/x a.txt ab b"),
            ("/w/deep/new/c", ""),
            ("/w/older", ""),
        ] {
            let names: Vec<_> = moved
                .names_under(path.as_ref())
                .map(FilePath::encode)
                .collect();
            assert_eq!(names.join(" "), expected, "{path}");
        }
    }
}

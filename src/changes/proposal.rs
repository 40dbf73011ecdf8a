//! What an undo, a redo or a merge would write, while that is being worked out.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::locked;
use super::sqlite::Database;
use crate::event::text::short_path;
use crate::event::{Change, FilePath, FileState};
use crate::timeline::Blobs;

pub const MAX_NOTES: usize = 10;

/// Why a path cannot be planned.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Conflict {
    pub path: FilePath,
    pub why: String,
    /// The hunks by which the file has changed since.
    pub since: String,
}

impl Conflict {
    /// Its path, and if that is a database, the files that belong to it.
    pub(super) fn files(&self) -> impl Iterator<Item = FilePath> {
        Database(self.path.0.clone())
            .files()
            .into_iter()
            .map(Into::into)
    }
}

pub struct Proposal<'a> {
    pub blobs: &'a Blobs,
    pub workspace: &'a Path,
    /// From what is there to what will be.
    pub files: BTreeMap<PathBuf, Change>,
    pub conflicts: BTreeMap<PathBuf, Conflict>,
    /// For the user: what stays as it is, and why.
    pub notes: Vec<String>,
}

impl<'a> Proposal<'a> {
    pub fn new(blobs: &'a Blobs, workspace: &'a Path) -> Self {
        Self {
            blobs,
            workspace,
            files: BTreeMap::new(),
            conflicts: BTreeMap::new(),
            notes: Vec::new(),
        }
    }

    pub fn conflict(&mut self, path: &Path, why: &str, since: String) {
        self.conflicts.insert(
            path.into(),
            Conflict {
                path: path.into(),
                why: why.into(),
                since,
            },
        );
    }

    /// Whether anything in `folder` is going to stay.
    pub fn holds_more(&self, folder: &Path) -> bool {
        let stays = |child: &PathBuf| {
            self.files
                .get(child)
                .is_none_or(|child| child.after != FileState::Absent)
        };
        locked::children(folder).map_or(true, |children| children.iter().any(stays))
    }

    /// A folder goes only if it ends up empty, and a file comes back only into a folder. Returns those that stay.
    pub fn check_folders(&mut self) -> BTreeSet<PathBuf> {
        let mut staying = BTreeSet::new();
        for path in self.files.keys().rev().cloned().collect::<Vec<_>>() {
            let file = &self.files[&path];
            if !file.before.is_folder() || file.after.is_folder() || !self.holds_more(&path) {
                continue;
            }
            if file.after == FileState::Absent {
                self.files.remove(&path);
                staying.insert(path);
            } else {
                self.conflict(
                    &path,
                    "it is now a folder that holds other files",
                    String::new(),
                );
            }
        }
        if let Some(path) = staying.first() {
            self.notes.push(format!(
                "{} stays: it holds other files",
                short_path(path, self.workspace)
            ));
        }
        let orphans: Vec<_> = self
            .files
            .values()
            .filter(|file| self.lacks_its_folder(file))
            .map(|file| file.path.clone())
            .collect();
        for path in orphans {
            self.conflict(&path, "its folder is gone", String::new());
        }
        staying
    }

    /// Whether a change puts something in a folder that will not be there.
    fn lacks_its_folder(&self, file: &Change) -> bool {
        if file.is_noop() || file.after == FileState::Absent {
            return false;
        }
        let Some(parent) = file.path.parent() else {
            return false;
        };
        match self.files.get(parent) {
            Some(planned) => !planned.after.is_folder(),
            None => !locked::metadata(parent).is_some_and(|metadata| metadata.is_dir()),
        }
    }
}

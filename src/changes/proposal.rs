//! What an undo, a redo or a merge would write, while that is being worked out.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::locked;
use super::planned::Planned;
use super::sqlite::Database;
use crate::event::text::short_path;
use crate::event::{FilePath, FileState};
use crate::timeline::Blobs;

pub const MAX_NOTES: usize = 10;
/// Far more than any preview shows.
pub const MAX_CONFLICTS_TOLD: usize = 1000;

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
    pub fn files(&self) -> impl Iterator<Item = FilePath> {
        Database(self.path.0.clone())
            .files()
            .into_iter()
            .map(Into::into)
    }
}

/// Paths that stay as they are for one reason. They get one note between them.
pub(super) struct Staying {
    first: Vec<PathBuf>,
    /// The innermost folder that holds them all.
    within: PathBuf,
    count: usize,
}

impl Staying {
    const NAMED: usize = 3;

    pub fn new(path: &Path) -> Self {
        Self {
            first: vec![path.into()],
            within: path.into(),
            count: 1,
        }
    }

    pub fn add(&mut self, path: &Path) {
        self.count += 1;
        if self.first.len() < Self::NAMED {
            self.first.push(path.into());
        }
        while !path.starts_with(&self.within) && self.within.pop() {}
    }

    pub fn note(&self, why: &str, workspace: &Path) -> String {
        let names: Vec<_> = self
            .first
            .iter()
            .map(|path| short_path(path, workspace))
            .collect();
        let subject = match self.count {
            1 => return format!("{} stays as it is: {why}", names[0]),
            ..=Self::NAMED => names.join(", "),
            all if self.within == workspace => format!("{} and {} more", names[0], all - 1),
            all => format!("{all} paths in {}", short_path(&self.within, workspace)),
        };
        format!("{subject} stay as they are: {why}")
    }
}

pub struct Proposal<'a> {
    pub blobs: &'a Blobs,
    pub workspace: &'a Path,
    /// From what is there to what will be.
    pub files: Planned,
    pub conflicts: BTreeMap<PathBuf, Conflict>,
    /// For the user: what stays as it is, and why.
    pub notes: Vec<String>,
}

impl<'a> Proposal<'a> {
    pub fn new(blobs: &'a Blobs, workspace: &'a Path) -> Self {
        Self {
            blobs,
            workspace,
            files: Planned::default(),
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
        let going = self
            .files
            .iter()
            .filter(|file| file.before.is_folder() && !file.after.is_folder());
        let going: Vec<_> = going.map(|file| file.path.0.clone()).collect();
        for path in going.into_iter().rev() {
            if !self.holds_more(&path) {
                continue;
            }
            if let Some(file) = self.files.get_mut(&path)
                && file.after == FileState::Absent
            {
                // So that the folder above it stays too.
                file.after = file.before.clone();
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
            self.files.retain(|file| !staying.contains(&file.path.0));
            self.notes.push(format!(
                "{} stays: it holds other files",
                short_path(path, self.workspace)
            ));
        }
        for path in self.orphans() {
            self.conflict(&path, "its folder is gone", String::new());
        }
        staying
    }

    /// What would be put in a folder that will not be there.
    fn orphans(&self) -> Vec<FilePath> {
        let mut orphans = Vec::new();
        let mut last_sound = None;
        for file in self.files.iter() {
            let parent = file.path.parent();
            if file.is_noop() || file.after == FileState::Absent || parent == last_sound {
                continue;
            }
            if parent.is_none_or(|parent| self.will_be_folder(parent)) {
                last_sound = parent;
            } else {
                orphans.push(file.path.clone());
            }
        }
        orphans
    }

    fn will_be_folder(&self, path: &Path) -> bool {
        match self.files.get(path) {
            Some(planned) => planned.after.is_folder(),
            None => locked::metadata(path).is_some_and(|metadata| metadata.is_dir()),
        }
    }
}

//! The journal's side of renames of large folders.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::Journal;
use super::entry::{Record, SaveError};
use crate::changes::capture::Snapshotter;
use crate::changes::links::LinkFinder;
use crate::changes::moves::FolderMove;
use crate::event::{Change, FilePath};
use crate::policy::{StoreLimits, is_beneath};
use crate::timeline::Store;

/// So many names are recorded at a time. An operation that bears on more waits with the journal unlocked.
const BATCH: usize = 128;

/// Tells whether the agent has changed anything in a folder since the watch began.
pub struct FolderWatch(Arc<AtomicBool>);

impl FolderWatch {
    pub fn has_changed(&self) -> bool {
        self.0.load(Relaxed)
    }
}

#[derive(Default)]
pub(super) struct Folders {
    /// No two of them share a name.
    pub moves: Vec<(u64, FolderMove)>,
    moves_so_far: u64,
    watches: Vec<(PathBuf, Weak<AtomicBool>)>,
}

impl Folders {
    pub fn note_change(&mut self, path: &Path) {
        self.watches.retain(|(folder, watch)| {
            let Some(has_changed) = watch.upgrade() else {
                return false;
            };
            if is_beneath(path, folder) || is_beneath(folder, path) {
                has_changed.store(true, Relaxed);
            }
            true
        });
    }
}

/// Some names of a move, to be read with the journal unlocked.
pub struct Moving {
    store: Arc<Store>,
    links: Arc<LinkFinder>,
    limits: StoreLimits,
    number: u64,
    part: FolderMove,
    found: Vec<(FilePath, Option<[Change; 2]>)>,
}

impl Moving {
    pub fn read(&mut self) {
        let snapshotter = Snapshotter {
            blobs: &self.store.blobs,
            links: &self.links,
            limits: Some(self.limits),
        };
        for name in &self.part.names {
            let changes = self.part.changes(name, snapshotter);
            self.found.push((name.clone(), changes));
        }
    }
}

impl Journal {
    pub fn watch_folder(&mut self, folder: &Path) -> FolderWatch {
        let has_changed = Arc::default();
        let watch = (folder.into(), Arc::downgrade(&has_changed));
        self.folders.watches.push(watch);
        FolderWatch(has_changed)
    }

    /// The paths below `folder` that have a write with no event yet.
    pub fn unrecorded_in(&self, folder: &Path) -> impl Iterator<Item = &Path> {
        let start = folder.join("").into_os_string();
        let paths = self.entries.range(start..).map(|(path, _)| Path::new(path));
        paths.take_while(move |path| is_beneath(path, folder))
    }

    /// Call it before the rename, and `moved` after it.
    pub fn save_move(&mut self, folder: &FolderMove) -> Result<(), SaveError> {
        for note in folder.notes() {
            self.log.add(&note);
        }
        self.log.flush().map_err(SaveError::Timeline)
    }

    pub fn moved(&mut self, folder: FolderMove) {
        self.folders.moves_so_far += 1;
        self.folders.moves.push((self.folders.moves_so_far, folder));
    }

    pub fn has_moves(&self) -> bool {
        !self.folders.moves.is_empty()
    }

    /// Whether so much of a move lies under `path` that it should be recorded with the journal unlocked.
    pub fn awaits_a_move(&self, path: &Path) -> bool {
        let moves = self.folders.moves.iter();
        let mut names = moves.flat_map(|(_, folder)| folder.names_under(path));
        names.nth(BATCH).is_some()
    }

    fn moving(&self, number: u64, part: FolderMove) -> Moving {
        Moving {
            store: self.store.clone(),
            links: self.links.clone(),
            limits: self.limits,
            number,
            part,
            found: Vec::new(),
        }
    }

    /// None if every move is recorded.
    pub fn take_moving(&self) -> Option<Moving> {
        let (number, folder) = self.folders.moves.first()?;
        let part = folder.of_only(folder.names.iter().take(BATCH).cloned());
        Some(self.moving(*number, part))
    }

    /// A name that was recorded meanwhile may have changed since, and its reading is dropped.
    pub fn finish_moving(&mut self, moving: Moving) -> Vec<Record> {
        let moves = &mut self.folders.moves;
        let Some((_, folder)) = moves
            .iter_mut()
            .find(|(number, _)| *number == moving.number)
        else {
            return Vec::new();
        };
        let mut records = Vec::new();
        for (name, changes) in moving.found {
            if folder.names.remove(&name) {
                let changes = changes.into_iter().flatten();
                records.extend(changes.map(|change| Record::Write(Some(folder.call), change)));
            }
        }
        moves.retain(|(_, folder)| !folder.names.is_empty());
        records
    }

    /// Records what has been moved from or to `path`, or below it.
    pub(super) fn take_moved(&mut self, path: &Path) -> Vec<Record> {
        let parts = self.folders.moves.iter().filter_map(|(number, folder)| {
            let mut names = folder.names_under(path).cloned().peekable();
            names.peek()?;
            Some(self.moving(*number, folder.of_only(names)))
        });
        let mut records = Vec::new();
        for mut moving in parts.collect::<Vec<_>>() {
            moving.read();
            records.extend(self.finish_moving(moving));
        }
        records
    }
}

//! A formatter overwrites file after file, and each overwrite would wait for a sync. So the neighbours of such a
//! file are stored with it, and one sync covers them all.
//!
//! This only puts content in the store. Each neighbour is still read again before it is overwritten.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::Journal;
use crate::changes::capture::ContentMode;
use crate::event::CallId;
use crate::timeline::Blobs;

/// A call must have overwritten this many files first.
const MIN_OVERWRITES: usize = 4;
/// For each file that it has overwritten, this many are stored ahead at most.
const AHEAD_FOR_EACH: usize = 3;
const MAX_FILES_AT_ONCE: usize = 256;
const MAX_LISTED: usize = 4096;
const MAX_REMEMBERED: usize = 16_384;

/// The overwrites of the latest call that made one.
#[derive(Default)]
pub(super) struct Overwrites {
    call: Option<CallId>,
    count: usize,
    stored_ahead: usize,
    /// Overwritten, or stored ahead.
    seen: HashSet<PathBuf>,
}

impl Journal {
    /// Call it before an overwrite of `path` is saved. Only files that `is_ordinary` are opened.
    pub fn store_neighbours(
        &mut self,
        path: &Path,
        call: Option<CallId>,
        is_ordinary: impl Fn(&Path) -> bool,
    ) {
        let overwrites = &mut self.overwrites;
        if overwrites.call != call || overwrites.seen.len() > MAX_REMEMBERED {
            *overwrites = Overwrites {
                call,
                ..Overwrites::default()
            };
        }
        let is_seen = !overwrites.seen.insert(path.into());
        // A log that is opened again and again says nothing about its neighbours.
        if self.entries.contains_key(path.as_os_str()) {
            return;
        }
        overwrites.count += 1;
        if is_seen || overwrites.count < MIN_OVERWRITES {
            return;
        }
        let allowance = (AHEAD_FOR_EACH * overwrites.count).saturating_sub(overwrites.stored_ahead);
        let neighbours: Vec<_> = named_like(path)
            .filter(|other| !self.overwrites.seen.contains(other))
            .filter(|other| !self.entries.contains_key(other.as_os_str()))
            .filter(|other| is_small_file(other) && is_ordinary(other))
            .take(allowance.min(MAX_FILES_AT_ONCE))
            .collect();
        for neighbour in neighbours {
            // If this fails, its own overwrite will say so.
            let _ = self.snapshotter().snapshot(&neighbour, ContentMode::Store);
            self.overwrites.stored_ahead += 1;
            self.overwrites.seen.insert(neighbour);
        }
    }
}

/// What is in the same folder, and has the same extension.
fn named_like(path: &Path) -> impl Iterator<Item = PathBuf> {
    let folder = path.parent().filter(|_| path.extension().is_some());
    let entries = folder.and_then(|folder| folder.read_dir().ok());
    let entries = entries.into_iter().flatten().flatten().take(MAX_LISTED);
    entries
        .map(|entry| entry.path())
        .filter(move |other| other.extension() == path.extension())
}

fn is_small_file(path: &Path) -> bool {
    path.symlink_metadata()
        .is_ok_and(|file| file.is_file() && file.nlink() == 1 && file.len() <= Blobs::MAX_UNCUT)
}

//! File content, named by its hash.
//!
//! Small content is one record in a pack. Large content is a record for each of its chunks, and one that lists them.
//! A file that was moved or cloned into the store stays loose until `gc` packs it.

mod add;
mod chunks;
mod compaction;
mod index;
mod loose;
mod pack;
mod packs;
mod read;
mod record;
mod sparse;
mod sweep;
mod usage;

use std::collections::HashSet;
use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use rusqlite::Connection;

pub(super) use self::record::Key;
pub(super) use self::sweep::{Sizes, Sweeper};
pub use self::usage::Budget;

use self::loose::Loose;
use self::packs::{Extents, Packs};
use self::record::Kind;
use self::usage::Usage;
use super::in_progress::GcGuard;
use crate::event::{BlobId, ContentId};

/// For more loose files, one sync of the whole file system is quicker.
const MAX_SYNCED_SINGLY: usize = 64;

pub struct Blobs {
    packs: Packs,
    loose: Loose,
    usage: Usage,
    /// The device whose files last failed to be cloned.
    cannot_clone: Mutex<Option<u64>>,
}

impl Blobs {
    /// What it stores or reuses is safe from `gc` until it is dropped.
    pub fn of_store(store: &Path) -> Self {
        Self {
            packs: Packs::new(store),
            loose: Loose {
                folder: store.join("blobs"),
                gc_guard: GcGuard::new(store.join(super::PINS)),
            },
            usage: Usage::new(store),
            cannot_clone: Mutex::default(),
        }
    }

    pub fn hash(content: impl Read) -> io::Result<ContentId> {
        loose::copy_hashed(content, io::sink())
    }

    /// The bytes that the whole store takes on the disk. What other processes add shows a moment later.
    pub fn used(&self) -> u64 {
        self.usage.used(&self.packs.index)
    }

    /// Makes the next `used` exact.
    pub(super) fn measure_again(&self) {
        self.usage.expire();
    }

    /// Call it once for each write. Fails if the store is over `max_size`, unless this process has added little.
    pub fn check_room_for_records(&self, max_size: u64) -> io::Result<()> {
        self.usage
            .check_room_for_records(&self.packs.index, max_size)
    }

    pub fn is_empty(&self) -> bool {
        let entries = self.loose.folder.read_dir();
        entries.is_ok_and(|mut entries| entries.next().is_none())
    }

    fn rely_on(&self, key: &Key, checked: Option<SystemTime>) -> bool {
        // In the order in which they are read.
        self.packs.rely_on(key, Kind::Bytes, checked)
            || self.loose.rely_on(key, checked)
            || self.packs.rely_on_list(key, checked)
    }

    /// Whether there is a sound copy of the blob. If so, `gc` now leaves it alone.
    pub fn reuse(&self, id: &BlobId) -> bool {
        let Ok(key) = key_of(id) else { return false };
        let search = || {
            let is_kept = self.rely_on(&key, None) || self.copy_to_own_pack(&key)?;
            Ok(is_kept.then_some(()))
        };
        matches!(self.packs.with_tails(search), Ok(Some(())))
    }

    /// The same for a caller that still has the original, so it looks no further than the index.
    pub fn has_sound_copy(&self, id: &BlobId) -> bool {
        key_of(id).is_ok_and(|key| self.rely_on(&key, None))
    }

    /// For content in a pack that cannot be held, as when `gc` has it. False if there is no sound copy.
    fn copy_to_own_pack(&self, key: &Key) -> io::Result<bool> {
        let chunks = self.packs.chunks_of(key)?.unwrap_or_default();
        for part in chunks.iter().chain([key]) {
            let Some(record) = self.packs.read(part)? else {
                return Ok(false);
            };
            if !self.packs.rely_on(part, record.kind, None) {
                self.packs.append(&record)?;
                self.usage.add(record.frame_bytes().into());
            }
        }
        Ok(true)
    }

    /// Like `reuse`, but what has not changed since `checked` is not read again, and what `gc` has counts as absent.
    pub fn reuse_if_checked(&self, id: &BlobId, checked: SystemTime) -> bool {
        key_of(id).is_ok_and(|key| self.rely_on(&key, Some(checked)))
    }

    /// Makes a blob outlast a power cut. That takes one sync for each pack with a part that may not be on the disk.
    pub fn sync(&self, id: &BlobId) -> io::Result<()> {
        self.sync_all(&HashSet::from([id]))
    }

    pub fn sync_all(&self, ids: &HashSet<&BlobId>) -> io::Result<()> {
        let mut extents = Extents::new();
        let mut loose = Vec::new();
        for id in ids {
            let key = key_of(id)?;
            let search = || {
                if self.packs.locate_content(&key, &mut extents)? {
                    return Ok(Some(()));
                }
                if self.loose.has(&key) {
                    loose.push(key);
                    return Ok(Some(()));
                }
                Ok(None)
            };
            self.packs.with_tails(search)?.ok_or_else(missing)?;
        }
        if loose.len() > MAX_SYNCED_SINGLY
            && let Some(synced) = crate::os::sync_file_system(&File::open(&self.loose.folder)?)
        {
            return synced;
        }
        for key in &loose {
            self.loose.sync(key)?;
        }
        self.packs.sync(&extents)
    }

    /// Writes what this process has added to the index and the total, in the caller's transaction.
    pub(super) fn save(&self, db: &Connection) -> rusqlite::Result<()> {
        self.packs.index.save(db)?;
        self.usage.save(db)
    }

    /// Reads what other processes have stored and not indexed. True if there is anything to `save`.
    pub(super) fn find_strays(&self) -> io::Result<bool> {
        self.packs.index.scan_tails(&self.packs.folder)?;
        Ok(self.packs.index.has_unsaved())
    }
}

fn key_of(id: &BlobId) -> io::Result<Key> {
    let hash = blake3::Hash::from_hex(id.as_hex());
    hash.map(Key::from).map_err(|_| missing())
}

fn missing() -> io::Error {
    io::Error::new(io::ErrorKind::NotFound, "it is missing or damaged")
}

fn is_out_of_room(error: &io::Error) -> bool {
    use io::ErrorKind::{QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded)
}

fn changed(metadata: &Metadata) -> SystemTime {
    let since = Duration::new(
        metadata.ctime().cast_unsigned(),
        metadata.ctime_nsec() as u32,
    );
    SystemTime::UNIX_EPOCH + since
}

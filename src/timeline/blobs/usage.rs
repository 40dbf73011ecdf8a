//! How much of the disk the store takes, and whether more may be added.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rusqlite::Connection;

use super::index::Index;
use crate::event::text::bytes;
use crate::sync::lock;
use crate::timeline::disk::{Disk, blocks_under};

/// A measurement is used for this long, or for `REST` times as long as it took.
const FRESH: Duration = Duration::from_millis(250);
const REST: u32 = 100;
/// Left free, so that a full disk can still be recorded and asked about.
const MAX_RESERVE: u64 = 64 << 20;
/// Roughly what one write costs in the log, the timeline and lineage.
const RECORD_BYTES: u64 = 1 << 10;
/// A session may add this much to a store that is over its budget before its records alone make it ask.
const GRACE_BYTES: u64 = 256 << 10;
/// Beyond this many, the cheaper half of the paths is forgotten.
const MAX_PATHS: usize = 1024;

/// What an addition has to fit in.
#[derive(Clone, Copy)]
pub struct Budget<'a> {
    /// For the whole store. `u64::MAX` is for work that the user asked for, which may fill the disk.
    pub max_size: u64,
    /// The file that the content is a version of.
    pub path: Option<&'a Path>,
}

impl From<u64> for Budget<'_> {
    fn from(max_size: u64) -> Self {
        Self {
            max_size,
            path: None,
        }
    }
}

#[derive(Clone, Copy)]
struct Measurement {
    used: u64,
    disk: Option<Disk>,
    /// The value of `Usage::added` at the time.
    added: u64,
    expires: Instant,
}

pub struct Usage {
    store: PathBuf,
    latest: Mutex<Option<Measurement>>,
    /// All that this process has added.
    added: AtomicU64,
    /// Loose files can be too many to measure, so the `usage` table has their total. It lacks this much.
    unsaved_loose: AtomicU64,
    /// What the versions of each large file have cost in this process.
    costs: Mutex<HashMap<PathBuf, u64>>,
}

impl Usage {
    pub fn new(store: &Path) -> Self {
        Self {
            store: store.into(),
            latest: Mutex::default(),
            added: 0.into(),
            unsaved_loose: 0.into(),
            costs: Mutex::default(),
        }
    }

    pub fn add(&self, bytes: u64) {
        self.added.fetch_add(bytes, Relaxed);
    }

    pub fn add_loose(&self, bytes: u64) {
        self.add(bytes);
        self.unsaved_loose.fetch_add(bytes, Relaxed);
    }

    pub fn charge(&self, budget: Budget, bytes: u64) {
        let Some(path) = budget.path else { return };
        let mut costs = lock(&self.costs);
        *costs.entry(path.into()).or_default() += bytes;
        if costs.len() > MAX_PATHS {
            let mut sorted: Vec<_> = costs.drain().collect();
            sorted.sort_by_key(|(_, cost)| *cost);
            costs.extend(sorted.drain(MAX_PATHS / 2..));
        }
    }

    pub fn save(&self, db: &Connection) -> rusqlite::Result<()> {
        let added = self.unsaved_loose.swap(0, Relaxed);
        if added > 0 {
            db.prepare_cached("UPDATE usage SET bytes = bytes + ?")?
                .execute([added.cast_signed()])?;
        }
        Ok(())
    }

    /// After `gc` has counted the loose files.
    pub fn reset(&self) {
        self.unsaved_loose.store(0, Relaxed);
        self.expire();
    }

    pub fn expire(&self) {
        *lock(&self.latest) = None;
    }

    fn measure(&self, index: &Index) -> Measurement {
        let began = Instant::now();
        let added = self.added.load(Relaxed);
        let loose = index.read(|db| {
            db.prepare_cached("SELECT bytes FROM usage")?
                .query_row([], |row| row.get(0).map(i64::cast_unsigned))
        });
        let entries = self.store.read_dir().into_iter().flatten().flatten();
        let others = entries
            .filter(|entry| entry.file_name() != "blobs")
            .map(|entry| entry.path())
            .chain([self.store.join("blobs/packs")]);
        let used: u64 = others.map(|path| blocks_under(&path)).sum();
        Measurement {
            used: (used + self.unsaved_loose.load(Relaxed)).saturating_add(loose.unwrap_or(0)),
            disk: Disk::of(&self.store),
            added,
            expires: Instant::now() + FRESH.max(began.elapsed() * REST),
        }
    }

    /// The latest measurement, with what this process has added since.
    fn now(&self, index: &Index) -> Measurement {
        let mut latest = lock(&self.latest);
        let mut now = match &mut *latest {
            Some(fresh) if Instant::now() < fresh.expires => *fresh,
            stale => {
                // Other threads go on with the old one meanwhile.
                if let Some(stale) = stale {
                    stale.expires = Instant::now() + FRESH;
                }
                drop(latest);
                let measured = self.measure(index);
                *lock(&self.latest) = Some(measured);
                measured
            }
        };
        let since = self.added.load(Relaxed).saturating_sub(now.added);
        now.used = now.used.saturating_add(since);
        if let Some(disk) = &mut now.disk {
            disk.free = disk.free.saturating_sub(since);
        }
        now
    }

    pub fn used(&self, index: &Index) -> u64 {
        self.now(index).used
    }

    /// For content that takes no new blocks, as it is moved or cloned.
    pub fn check_budget(&self, index: &Index, size: u64, budget: Budget) -> io::Result<()> {
        if budget.max_size == u64::MAX {
            return Ok(());
        }
        let total = self.used(index).saturating_add(size);
        if total > budget.max_size {
            return Err(over_budget());
        }
        let Some(path) = budget.path else {
            return Ok(());
        };
        let cost = lock(&self.costs).get(path).copied().unwrap_or(0) + size;
        // `gc` deletes sessions above three quarters. The margin is for the rest of this session's records.
        let is_crowded = total > budget.max_size / 10 * 7;
        if is_crowded && cost > budget.max_size / 10 && has_other_sessions(index) {
            return Err(io::Error::new(
                io::ErrorKind::QuotaExceeded,
                format!(
                    "its versions would take over a tenth of store.max_size ({}), and cost older sessions their undo",
                    bytes(budget.max_size)
                ),
            ));
        }
        Ok(())
    }

    pub fn check_room(&self, index: &Index, size: u64, budget: Budget) -> io::Result<()> {
        if budget.max_size == u64::MAX {
            return Ok(());
        }
        self.check_budget(index, size, budget)?;
        let is_full = |disk: Disk| disk.free < size + MAX_RESERVE.min(disk.size / 8);
        // The user may have just made room.
        if self.now(index).disk.is_some_and(is_full) && Disk::of(&self.store).is_some_and(is_full) {
            return Err(io::Error::new(
                io::ErrorKind::StorageFull,
                "the disk that holds the store is full",
            ));
        }
        Ok(())
    }

    /// Counts the records of one more write.
    pub fn check_room_for_records(&self, index: &Index, max_size: u64) -> io::Result<()> {
        if self.added.load(Relaxed) > GRACE_BYTES && self.used(index) > max_size {
            return Err(over_budget());
        }
        self.add(RECORD_BYTES);
        Ok(())
    }
}

fn has_other_sessions(index: &Index) -> bool {
    let query = "SELECT 1 FROM sessions LIMIT 1 OFFSET 1";
    let found = index.read(|db| db.prepare_cached(query)?.exists([]));
    found.unwrap_or(true)
}

fn over_budget() -> io::Error {
    io::Error::new(
        io::ErrorKind::StorageFull,
        "the store is over its budget (run `chiton gc`, or raise store.max_size)",
    )
}

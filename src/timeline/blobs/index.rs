//! Which packs hold each hash: the `contents` table, and in memory what that table does not have yet.
//!
//! The `packs` table says how far each pack is indexed. What lies beyond is the pack's tail.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use rusqlite::{Connection, OptionalExtension, Row, TransactionBehavior, params};

use super::pack::{Location, Pack, PackId};
use super::record::{Key, Kind};
use crate::sync::lock;
use crate::timeline::database;

/// A process that adds this many records with no transaction to carry their rows starts one, if nobody is writing.
const MAX_UNSAVED: usize = 32_768;
/// Beyond this many, all of `recent` is forgotten.
const MAX_RECENT: usize = 28_000;

#[derive(Default)]
struct Unsaved {
    locations: BTreeMap<(Key, PackId), Location>,
    /// Each record of a pack's tail up to here is in `locations`.
    ends: HashMap<PackId, u64>,
}

pub struct Index {
    store: PathBuf,
    /// It only reads, so it waits for no writer. The keeper has no other connection.
    reader: Mutex<Option<Connection>>,
    unsaved: Mutex<Unsaved>,
    /// What this process has added lately, which it often needs again. It spares the query, and may be out of date.
    recent: Mutex<HashMap<Key, Location>>,
}

impl Index {
    pub fn new(store: &Path) -> Self {
        Self {
            store: store.into(),
            reader: Mutex::default(),
            unsaved: Mutex::default(),
            recent: Mutex::default(),
        }
    }

    /// Sees only what is committed.
    pub fn read<T>(&self, query: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> io::Result<T> {
        let mut reader = lock(&self.reader);
        let db = match &mut *reader {
            Some(db) => db,
            None => reader.insert(database::open(&self.store).map_err(io::Error::other)?),
        };
        query(db).map_err(io::Error::other)
    }

    pub fn remember(&self, location: Location) {
        let mut recent = lock(&self.recent);
        if recent.len() == MAX_RECENT {
            recent.clear();
        }
        recent.insert(location.key, location);
    }

    pub fn recent_copy(&self, key: &Key) -> Option<Location> {
        lock(&self.recent).get(key).copied()
    }

    /// The copies that this process has written or found in a tail.
    pub fn unsaved_copies(&self, key: &Key) -> Vec<Location> {
        let of_any_pack = (*key, PackId(i64::MIN))..=(*key, PackId(i64::MAX));
        let unsaved = lock(&self.unsaved);
        let copies = unsaved.locations.range(of_any_pack);
        copies.map(|(_, location)| *location).collect()
    }

    /// Ask for `unsaved_copies` first, or a copy that is just being saved is missed.
    pub fn saved_copies(&self, key: &Key) -> io::Result<Vec<Location>> {
        const QUERY: &str =
            "SELECT hash, is_list, pack, offset, length FROM contents WHERE hash = ?";
        self.read(|db| {
            db.prepare_cached(QUERY)?
                .query_map([key], location_in)?
                .collect()
        })
    }

    /// In the order of their hashes. `take` must not use the index.
    pub fn each_saved(&self, mut take: impl FnMut(Location)) -> io::Result<()> {
        self.read(|db| {
            let mut query = db.prepare(
                "SELECT hash, is_list, pack, offset, length FROM contents ORDER BY hash",
            )?;
            for location in query.query_map([], location_in)? {
                take(location?);
            }
            Ok(())
        })
    }

    /// A pack's records must be added in their order, with none left out. True if it is time to `try_save`.
    pub fn add(&self, location: Location) -> bool {
        let mut unsaved = lock(&self.unsaved);
        let end = unsaved.ends.entry(location.pack).or_default();
        if location.end() <= *end {
            return false;
        }
        *end = location.end();
        let key = (location.key, location.pack);
        unsaved.locations.insert(key, location);
        unsaved.locations.len().is_multiple_of(MAX_UNSAVED)
    }

    /// How far each pack is indexed.
    pub fn saved_ends(&self) -> io::Result<HashMap<PackId, u64>> {
        let read = |row: &Row| Ok((PackId(row.get(0)?), row.get::<_, i64>(1)?.cast_unsigned()));
        self.read(|db| {
            db.prepare_cached("SELECT id, indexed FROM packs")?
                .query_map([], read)?
                .collect()
        })
    }

    /// Reads the tail of each pack in `folder`.
    pub fn scan_tails(&self, folder: &Path) -> io::Result<()> {
        self.forget_saved();
        let saved = self.saved_ends()?;
        for id in PackId::all_in(folder)? {
            let scanned = lock(&self.unsaved).ends.get(&id).copied();
            let start = scanned.max(saved.get(&id).copied()).unwrap_or(0);
            let has_tail = id
                .path(folder)
                .metadata()
                .is_ok_and(|pack| pack.len() > start);
            if has_tail && let Some(pack) = Pack::open(folder, id)? {
                for location in pack.scan(start)? {
                    self.add(location);
                }
            }
        }
        Ok(())
    }

    pub fn has_unsaved(&self) -> bool {
        self.forget_saved();
        !lock(&self.unsaved).ends.is_empty()
    }

    /// Inserts the unsaved rows, in the caller's transaction. They stay in memory until they are seen committed.
    pub fn save(&self, db: &Connection) -> rusqlite::Result<()> {
        self.forget_saved();
        let unsaved = lock(&self.unsaved);
        let locations: Vec<Location> = unsaved.locations.values().copied().collect();
        let ends = unsaved.ends.clone();
        drop(unsaved);
        insert(db, &locations)?;
        for (pack, end) in ends {
            mark_indexed(db, pack, end)?;
        }
        Ok(())
    }

    /// Fails at once if another connection is writing.
    pub fn try_save(&self) -> rusqlite::Result<()> {
        let mut db = database::open(&self.store)?;
        db.busy_timeout(Duration::ZERO)?;
        let tx = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        self.save(&tx)?;
        tx.commit()?;
        self.forget_saved();
        Ok(())
    }

    fn forget_saved(&self) {
        let packs: Vec<PackId> = lock(&self.unsaved).ends.keys().copied().collect();
        for pack in packs {
            let saved = self.read(|db| {
                db.prepare_cached("SELECT indexed FROM packs WHERE id = ?")?
                    .query_row([pack.0], |row| row.get(0).map(i64::cast_unsigned))
                    .optional()
            });
            // Otherwise the rows are inserted once more, which does no harm.
            if let Ok(Some(saved)) = saved {
                let mut unsaved = lock(&self.unsaved);
                unsaved.ends.retain(|id, end| *id != pack || *end > saved);
                unsaved
                    .locations
                    .retain(|_, location| location.pack != pack || location.end() > saved);
            }
        }
    }

    /// Each pack's in their order. What the caller does not save can be found again with `scan_tails`.
    pub fn take_unsaved(&self) -> Vec<Location> {
        let unsaved = std::mem::take(&mut *lock(&self.unsaved));
        let mut locations: Vec<_> = unsaved.locations.into_values().collect();
        locations.sort_by_key(|location| (location.pack, location.offset));
        locations
    }
}

fn location_in(row: &Row) -> rusqlite::Result<Location> {
    Ok(Location {
        key: row.get(0)?,
        kind: if row.get(1)? { Kind::List } else { Kind::Bytes },
        pack: PackId(row.get(2)?),
        offset: row.get::<_, i64>(3)?.cast_unsigned(),
        length: row.get(4)?,
    })
}

fn insert(db: &Connection, locations: &[Location]) -> rusqlite::Result<()> {
    // A second copy in one pack replaces a damaged one.
    const INSERT: &str = "
        INSERT INTO contents (hash, is_list, pack, offset, length) VALUES (?1, ?2, ?3, ?4, ?5)
        ON CONFLICT DO UPDATE SET is_list = ?2, offset = ?4, length = ?5 WHERE ?4 > offset";
    for location in locations {
        db.prepare_cached(INSERT)?.execute(params![
            location.key,
            location.kind == Kind::List,
            location.pack.0,
            location.offset.cast_signed(),
            location.length
        ])?;
    }
    Ok(())
}

fn mark_indexed(db: &Connection, pack: PackId, end: u64) -> rusqlite::Result<()> {
    const INSERT: &str =
        "INSERT INTO packs VALUES (?1, ?2) ON CONFLICT DO UPDATE SET indexed = max(indexed, ?2)";
    db.prepare_cached(INSERT)?
        .execute([pack.0, end.cast_signed()])?;
    Ok(())
}

/// Indexes the next records of one pack.
pub fn extend(db: &Connection, locations: &[Location]) -> rusqlite::Result<()> {
    insert(db, locations)?;
    match locations.last() {
        Some(last) => mark_indexed(db, last.pack, last.end()),
        None => Ok(()),
    }
}

pub fn remove(db: &Connection, locations: &[Location]) -> rusqlite::Result<()> {
    for location in locations {
        db.prepare_cached("DELETE FROM contents WHERE hash = ? AND pack = ?")?
            .execute(params![location.key, location.pack.0])?;
    }
    Ok(())
}

/// For packs that are deleted, once their other rows are gone.
pub fn remove_packs(db: &Connection, packs: &[PackId]) -> rusqlite::Result<()> {
    for pack in packs {
        db.prepare_cached("DELETE FROM packs WHERE id = ?")?
            .execute([pack.0])?;
    }
    Ok(())
}

//! Large changes to the database, made in small transactions.
//!
//! No session waits long for the write lock, and the write-ahead log fits in the little room that a full disk has.

use std::path::Path;

use rusqlite::Connection;

use super::database::Db;
use super::disk::Disk;
use crate::error::Result;

const MAX_ROWS: u64 = 2000;
const MIN_ROWS: u64 = 8;
/// At worst, a row changes a few pages of its own.
const LOG_BYTES_A_ROW: u64 = 16 << 10;

pub struct Batches<'a> {
    db: &'a Db,
    store: &'a Path,
}

impl<'a> Batches<'a> {
    pub fn new(db: &'a Db, store: &'a Path) -> Self {
        Self { db, store }
    }

    fn free(&self) -> u64 {
        Disk::of(self.store).map_or(u64::MAX, |disk| disk.free)
    }

    /// Whether that much can be written, with room left for the transactions.
    pub fn has_room_for(&self, bytes: u64) -> bool {
        self.free() > bytes + (1 << 20)
    }

    /// How many rows or pages one transaction should change.
    pub fn rows(&self) -> usize {
        (self.free() / LOG_BYTES_A_ROW).clamp(MIN_ROWS, MAX_ROWS) as usize
    }

    pub fn run<T>(&self, change: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        // After this, the transaction starts the log from the top. Other writers get their turn meanwhile.
        let _ = self
            .db
            .write(|db| db.pragma_update(None, "wal_checkpoint", "PASSIVE"));
        self.db.transact(change)
    }

    pub fn each<T>(
        &self,
        rows: &[T],
        change: impl Fn(&Connection, &[T]) -> rusqlite::Result<()>,
    ) -> Result<()> {
        for batch in rows.chunks(self.rows()) {
            self.run(|db| change(db, batch))?;
        }
        Ok(())
    }

    /// Gives the database's free pages and its log back to the disk.
    pub fn shrink(&self) -> Result<()> {
        loop {
            let vacuum = format!("PRAGMA incremental_vacuum({})", self.rows());
            // Each row of its result stands for one page.
            let freed = self.run(|db| {
                let mut vacuum = db.prepare(&vacuum)?;
                let mut pages = vacuum.query([])?;
                let mut freed = 0;
                while pages.next()?.is_some() {
                    freed += 1;
                }
                Ok(freed)
            })?;
            if freed == 0 {
                break;
            }
        }
        self.db
            .write(|db| db.pragma_update(None, "wal_checkpoint", "TRUNCATE"))
    }
}

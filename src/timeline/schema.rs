//! The store's tables, and the steps from each format to the next.

use std::path::Path;

use rusqlite::{Connection, TransactionBehavior};

use super::chain::{self, Key};
use super::{database, parts};

pub const FORMAT: u32 = STEPS.len() as u32;

/// A new store takes every step. A released step never changes.
const STEPS: [&str; 3] = [
    "
    CREATE TABLE sessions (
        id TEXT NOT NULL UNIQUE, started TEXT NOT NULL, workspace TEXT NOT NULL, command TEXT NOT NULL);
    CREATE TABLE events (
        session TEXT NOT NULL, seq INTEGER NOT NULL, time TEXT NOT NULL, kind TEXT NOT NULL, call INTEGER,
        body TEXT NOT NULL, PRIMARY KEY (session, seq));
    CREATE INDEX events_by_kind ON events (session, kind) WHERE kind IN ('call', 'end');
    CREATE INDEX news ON events (session) WHERE kind IN ('undo', 'redo', 'told');
    -- What each restore that has begun is going to write and record.
    CREATE TABLE restores (session TEXT PRIMARY KEY, body TEXT NOT NULL);
    CREATE TABLE forks (root TEXT PRIMARY KEY, origin TEXT NOT NULL, is_merged INTEGER NOT NULL, base TEXT NOT NULL);
    -- The size of the blobs, and when they were last swept.
    CREATE TABLE usage (bytes INTEGER NOT NULL, swept TEXT NOT NULL);
    INSERT INTO usage VALUES (0, strftime('%Y-%m-%dT%H:%M:%SZ'));
    -- The old state of each path whose write has begun and has no event yet.
    CREATE TABLE open_writes (
        session TEXT NOT NULL, path TEXT NOT NULL, call INTEGER, before TEXT NOT NULL,
        PRIMARY KEY (session, path)) WITHOUT ROWID;
    -- Entries of the shared temp folders that an agent made and left behind.
    CREATE TABLE temp_files (path TEXT PRIMARY KEY, identity TEXT NOT NULL) WITHOUT ROWID;
    ",
    "
    -- Lineage. It refers to no event and no blob, so it outlives both.
    CREATE TABLE authors (id INTEGER PRIMARY KEY, body TEXT NOT NULL UNIQUE);
    CREATE TABLE writings (
        id INTEGER PRIMARY KEY AUTOINCREMENT, path TEXT NOT NULL, hash TEXT NOT NULL, size INTEGER NOT NULL,
        time TEXT NOT NULL, author INTEGER NOT NULL, parent INTEGER, planted_in TEXT, sketch BLOB NOT NULL);
    CREATE INDEX writings_by_path ON writings (path);
    CREATE INDEX writings_by_content ON writings (size, hash);
    CREATE INDEX planted ON writings (size) WHERE planted_in IS NOT NULL;
    CREATE TABLE uses (
        path TEXT NOT NULL, author INTEGER NOT NULL, is_run INTEGER NOT NULL, time TEXT NOT NULL,
        PRIMARY KEY (path, author, is_run)) WITHOUT ROWID;
    CREATE TABLE cleared (hash TEXT PRIMARY KEY) WITHOUT ROWID;
    -- Changed instruction files that the user has yet to keep or revert.
    CREATE TABLE notices (
        session TEXT NOT NULL, path TEXT NOT NULL, is_told INTEGER NOT NULL, PRIMARY KEY (session, path));
    CREATE TABLE pins (
        server TEXT NOT NULL, program TEXT NOT NULL, tool TEXT NOT NULL, definition TEXT NOT NULL,
        workspace TEXT NOT NULL, PRIMARY KEY (server, program, tool));
    -- The audit trail: a chain for each session, and the ledger, a chain that lists the sessions.
    ALTER TABLE events ADD COLUMN hash TEXT;
    CREATE TABLE heads (chain TEXT PRIMARY KEY, seq INTEGER NOT NULL, hash TEXT NOT NULL, signature TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE ledger (seq INTEGER PRIMARY KEY, body TEXT NOT NULL, hash TEXT NOT NULL);
    -- How far each collector has taken each session.
    CREATE TABLE shipments (endpoint TEXT NOT NULL, session TEXT NOT NULL, seq INTEGER NOT NULL, PRIMARY KEY (endpoint, session));
    -- For the back ends that scan: what each workspace last held, and the sessions that may have changed it since.
    CREATE TABLE baselines (
        workspace TEXT NOT NULL, path TEXT NOT NULL, stamp TEXT, state TEXT NOT NULL, PRIMARY KEY (workspace, path)) WITHOUT ROWID;
    CREATE TABLE scanning (session TEXT PRIMARY KEY, unversioned TEXT NOT NULL);
    -- With `IN` and three values, SQLite would build a table at each insert.
    DROP INDEX news;
    CREATE INDEX news ON events (session) WHERE (kind = 'undo' OR kind = 'redo' OR kind = 'told');
    -- What an undo takes back, or says that it cannot.
    CREATE INDEX deeds ON events (session, call)
        WHERE (kind = 'write' OR kind = 'uncertain' OR kind = 'connect' OR kind = 'exec' AND instr(body, '\"irreversible\":true'));
    ",
    "
    -- How far the log of each session is indexed, and whether recovery has sealed it.
    CREATE TABLE logs (
        session TEXT PRIMARY KEY, segment INTEGER NOT NULL, offset INTEGER NOT NULL, is_sealed INTEGER NOT NULL) WITHOUT ROWID;
    -- Each copy of each record in the packs, and how many bytes of each pack that covers.
    CREATE TABLE contents (
        hash BLOB NOT NULL, pack INTEGER NOT NULL, offset INTEGER NOT NULL, length INTEGER NOT NULL,
        is_list INTEGER NOT NULL, PRIMARY KEY (hash, pack)) WITHOUT ROWID;
    CREATE TABLE packs (id INTEGER PRIMARY KEY, indexed INTEGER NOT NULL);
    -- Deleted sessions whose rows are not all gone yet.
    CREATE TABLE deletions (session TEXT PRIMARY KEY) WITHOUT ROWID;
    -- The changes of each long undo or redo, and of each restore under way, as JSON arrays.
    CREATE TABLE parts (
        session TEXT NOT NULL, seq INTEGER NOT NULL, number INTEGER NOT NULL, changes TEXT NOT NULL,
        PRIMARY KEY (session, seq, number));
    ",
];

/// Opens the database and brings it up to date, all at once or not at all. A newer one is left alone.
pub fn connect(folder: &Path, key: &Key) -> rusqlite::Result<(Connection, u32)> {
    let mut db = database::open(folder)?;
    let found: u32 = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if found == 0 {
        db.pragma_update(None, "auto_vacuum", "INCREMENTAL")?;
        db.pragma_update(None, "journal_mode", "WAL")?;
    }
    if found < FORMAT {
        let tx = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for step in &STEPS[found as usize..] {
            tx.execute_batch(step)?;
        }
        if found == 1 {
            chain::seal_all(&tx, key)?;
        }
        if found < 3 {
            parts::split_old_events(&tx)?;
        }
        tx.pragma_update(None, "user_version", FORMAT)?;
        tx.commit()?;
    }
    db.pragma_update(None, "synchronous", "NORMAL")?;
    // Rows that move between pages leave no copy behind, which `chiton delete` could not find.
    db.pragma_update(None, "secure_delete", "FAST")?;
    // In pages. A checkpoint waits for the disk.
    db.pragma_update(None, "wal_autocheckpoint", 4096)?;
    Ok((db, found.max(FORMAT)))
}

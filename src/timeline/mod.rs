//! The store: sessions and their events in SQLite, with file content beside it.

mod baselines;
mod blobs;
mod chain;
mod checker;
mod forks;
mod gc;
mod in_progress;
mod pins;
mod queries;
mod records;
mod schema;
mod sessions;
mod verify;
mod wal;
mod writings;

use std::collections::HashSet;
use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, TransactionBehavior, params};
use std::sync::atomic::Ordering;

pub use baselines::{BaselineLock, Known};
pub use blobs::Blobs;
pub use forks::Fork;
pub use in_progress::RecoveryFiles;
pub use pins::Pin;
pub use records::PAGE;
use schema::{FORMAT, connect};
pub use sessions::{Claim, SessionInfo};
pub use verify::{Report, Standing, verify_export};
pub use writings::{Author, Input, InputKind, Notice, Use, Writing};

use crate::error::{Context, Error, Result};
use crate::event::{Body, CallId, FilePath, FileState, SessionId};
use crate::sync::lock;

const IF_UNUSABLE: &str =
    "check its owner and free space, or set XDG_DATA_HOME to keep a new store elsewhere";
const IF_DAMAGED: &str = "chiton leaves it as it is, and `chiton verify` may say where; restore that folder from a backup, or move it aside to start afresh";
const PINS: &str = "run/pins";
const RECOVERY: &str = "run/recovery";

pub struct Store {
    folder: PathBuf,
    db: Mutex<Connection>,
    key: chain::Key,
    wal: Arc<wal::Wal>,
    pub blobs: Blobs,
    /// What the user should hear of its opening.
    pub warning: Option<String>,
}

pub struct OpenWrite {
    pub path: FilePath,
    pub call: Option<CallId>,
    pub before: FileState,
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        let fail = |error: Error| error.hint(IF_UNUSABLE);
        let step = format!("cannot open the store in {}", folder.display());
        let make_folders = || {
            for name in ["blobs", "recordings", PINS, RECOVERY] {
                DirBuilder::new()
                    .recursive(true)
                    .mode(0o700)
                    .create(folder.join(name))?;
            }
            std::fs::set_permissions(folder, PermissionsExt::from_mode(0o700))?;
            // Two first starts at once would both switch to WAL, and SQLite does not wait for that lock.
            let guard = std::fs::File::open(folder)?;
            guard.lock().map(|()| guard)
        };
        let _guard = make_folders().context(&step).map_err(fail)?;
        let blobs = Blobs::of_store(folder);
        let file = folder.join("timeline.db");
        // A new timeline would hide the loss, and `gc` would then delete the content too.
        if !blobs.is_empty() && !file.metadata().is_ok_and(|file| file.len() > 0) {
            return Err(Error::new(format!(
                "{step}: it is damaged: timeline.db is empty or missing"
            ))
            .hint(IF_DAMAGED));
        }
        let key_file = folder.join("signing.key");
        let had_key = key_file.exists();
        let key = chain::Key::load_or_make(&key_file)
            .context(&step)
            .map_err(fail)?;
        let (db, format) = connect(&file, &key).map_err(|error| explain(&error, &step))?;
        if format != FORMAT {
            return Err(Error::new(format!(
                "{step}: it has format {format}, and this chiton reads format {FORMAT}"
            ))
            .hint("upgrade chiton"));
        }
        let is_anothers = |head: chain::Head| !head.is_signed_by(&key.public(), chain::LEDGER);
        let has_lost_key = !had_key
            && chain::Head::read(&db, chain::LEDGER)
                .ok()
                .flatten()
                .is_some_and(is_anothers);
        let warning = has_lost_key.then(|| {
            format!(
                "{} was missing, so there is a new key, and `chiton verify` cannot vouch for earlier sessions",
                key_file.display()
            )
        });
        let store = Self {
            folder: folder.into(),
            db: Mutex::new(db),
            key,
            wal: wal::Wal::new(folder.join("timeline.db-wal")),
            blobs,
            warning,
        };
        store.with(|db| store.count_blobs(db)).map(|()| store)
    }

    /// Adds what this process has stored to the total, and learns what the others have.
    fn count_blobs(&self, db: &Connection) -> rusqlite::Result<()> {
        let added = self.blobs.uncounted.swap(0, Ordering::Relaxed);
        if added > 0 {
            db.prepare_cached("UPDATE usage SET bytes = bytes + ?")?
                .execute([added.cast_signed()])?;
        }
        let total: i64 = db
            .prepare_cached("SELECT bytes FROM usage")?
            .query_row([], |row| row.get(0))?;
        self.blobs
            .counted
            .store(total.cast_unsigned(), Ordering::Relaxed);
        Ok(())
    }

    fn with<T>(&self, query: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Result<T> {
        query(&mut lock(&self.db)).map_err(|error| {
            explain(
                &error,
                &format!("cannot use the store in {}", self.folder.display()),
            )
        })
    }

    fn transact<T>(&self, change: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        self.with(|db| {
            let tx = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            change(&tx).and_then(|result| tx.commit().map(|()| result))
        })
    }

    /// Appends events as one transaction. A write event also closes its open write.
    pub fn append(&self, session: &SessionId, events: &[(Option<CallId>, Body)]) -> Result<()> {
        self.append_and(session, events, |_| Ok(()))
    }

    /// Notes what a restore is about to do, in a way that outlasts a power cut.
    pub fn begin_restore(
        &self,
        session: &SessionId,
        restore: &impl serde::Serialize,
    ) -> Result<()> {
        self.with(|db| {
            db.execute(
                "INSERT INTO restores VALUES (?, ?)",
                [&session.0, &to_json(restore)?],
            )
        })?;
        self.sync()
    }

    pub fn end_restore(
        &self,
        session: &SessionId,
        events: &[(Option<CallId>, Body)],
    ) -> Result<()> {
        self.append_and(session, events, |db| {
            db.execute("DELETE FROM restores WHERE session = ?", [&session.0])
                .map(drop)
        })
    }

    pub fn unfinished_restore<T: serde::de::DeserializeOwned>(
        &self,
        session: &SessionId,
    ) -> Result<Option<T>> {
        let read = |row: &rusqlite::Row| from_json(row, 0);
        self.with(|db| {
            db.query_row(
                "SELECT body FROM restores WHERE session = ?",
                [&session.0],
                read,
            )
            .optional()
        })
    }

    /// The sessions in which a write or a restore is under way, or was when they died.
    pub fn unfinished_sessions(&self) -> Result<HashSet<SessionId>> {
        let query = "SELECT session FROM restores UNION SELECT DISTINCT session FROM open_writes UNION SELECT session FROM scanning";
        let mut sessions: HashSet<SessionId> = self.with(|db| {
            db.prepare(query)?
                .query_map([], |row| row.get(0).map(SessionId))?
                .collect()
        })?;
        sessions.extend(RecoveryFiles::sessions(&self.folder));
        Ok(sessions)
    }

    /// Has what was committed so far outlast a power cut.
    pub fn sync(&self) -> Result<()> {
        self.wal.sync().context("cannot sync the store")
    }

    /// Empties a long log, which the next start would have to read. It gives way to anyone who uses the store.
    pub fn trim_log(&self) {
        const LONG: u64 = 1 << 20;
        if self.wal.bytes() > LONG {
            let _ = self.with(|db| {
                db.busy_timeout(std::time::Duration::ZERO)?;
                let _ = db.pragma_update(None, "wal_checkpoint", "TRUNCATE");
                db.busy_timeout(schema::PATIENCE)
            });
        }
    }

    fn append_and(
        &self,
        session: &SessionId,
        events: &[(Option<CallId>, Body)],
        also: impl FnOnce(&Connection) -> rusqlite::Result<()>,
    ) -> Result<()> {
        const EVENTS_A_PAGE: usize = 12;
        self.wal.grew(3 + events.len() / EVENTS_A_PAGE);
        self.transact(|db| {
            also(db)
                .and_then(|()| self.count_blobs(db))
                .and_then(|()| self.extend(db, session, events))
        })
    }

    fn extend(
        &self,
        db: &Connection,
        session: &SessionId,
        events: &[(Option<CallId>, Body)],
    ) -> rusqlite::Result<()> {
        let mut head = chain::Head::to_extend(
            db,
            &self.key,
            &session.0,
            last_seq(db, session)?.cast_unsigned(),
        )?;
        let mut insert = db.prepare_cached("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?)")?;
        for (call, body) in events {
            if let Body::Write(change) = body {
                db.prepare_cached(CLOSE_WRITE)?
                    .execute([&session.0, &change.path.encode()])?;
            }
            let mut record = body.to_redacted_json().map_err(damaged)?;
            let body = to_json(&record)?;
            let time = Timestamp::now().to_string();
            let call = call.map(|call| call.0);
            record["session"] = session.0.as_str().into();
            record["time"] = time.as_str().into();
            if let Some(call) = call {
                record["call"] = call.into();
            }
            head.advance(&mut record);
            insert.execute(params![
                session.0,
                head.seq.cast_signed(),
                time,
                record["kind"].as_str(),
                call,
                body,
                head.hash
            ])?;
        }
        head.save(db, &self.key, &session.0)
    }

    pub fn open_write(&self, session: &SessionId, write: &OpenWrite) -> Result<()> {
        self.wal.grew(1);
        self.with(|db| {
            let row = params![
                session.0,
                write.path.encode(),
                write.call.map(|call| call.0),
                to_json(&write.before)?
            ];
            db.prepare_cached("INSERT OR REPLACE INTO open_writes VALUES (?, ?, ?, ?)")?
                .execute(row)
                .map(drop)
        })
    }

    /// Closes an open write that changed nothing.
    pub fn drop_write(&self, session: &SessionId, path: &FilePath) -> Result<()> {
        self.with(|db| {
            db.prepare_cached(CLOSE_WRITE)?
                .execute([&session.0, &path.encode()])
                .map(drop)
        })
    }

    pub fn open_writes(&self, session: &SessionId) -> Result<Vec<OpenWrite>> {
        self.with(|db| {
            db.prepare(
                "SELECT path, call, before FROM open_writes WHERE session = ? ORDER BY call, path",
            )?
            .query_map([&session.0], |row| {
                Ok(OpenWrite {
                    path: FilePath::decode(row.get_ref(0)?.as_str()?),
                    call: row.get::<_, Option<u32>>(1)?.map(CallId),
                    before: from_json(row, 2)?,
                })
            })?
            .collect()
        })
    }

    pub fn remember_temp_file(&self, path: &FilePath, identity: &str) -> Result<()> {
        self.with(|db| {
            db.execute(
                "INSERT OR REPLACE INTO temp_files VALUES (?, ?)",
                [&path.encode(), identity],
            )
            .map(drop)
        })
    }

    pub fn is_remembered_temp_file(&self, path: &FilePath, identity: &str) -> bool {
        let query = "SELECT 1 FROM temp_files WHERE path = ? AND identity = ?";
        self.with(|db| db.prepare_cached(query)?.exists([&path.encode(), identity]))
            .unwrap_or(false)
    }

    pub fn recording(&self, session: &SessionId) -> PathBuf {
        self.folder
            .join("recordings")
            .join(format!("{session}.reels"))
    }

    pub fn recovery_files(&self, session: &SessionId) -> RecoveryFiles {
        RecoveryFiles::of(&self.folder, session)
    }

    /// Where running sessions keep their locks, tokens and control sockets.
    pub fn run_folder(&self) -> PathBuf {
        self.folder.join("run")
    }
}

const CLOSE_WRITE: &str = "DELETE FROM open_writes WHERE session = ? AND path = ?";

fn last_seq(db: &Connection, session: &SessionId) -> rusqlite::Result<i64> {
    db.prepare_cached("SELECT coalesce(max(seq), 0) FROM events WHERE session = ?")?
        .query_row([&session.0], |row| row.get(0))
}

fn explain(error: &rusqlite::Error, step: &str) -> Error {
    use rusqlite::ErrorCode::{DatabaseCorrupt, NotADatabase};
    let is_unreadable = matches!(error, rusqlite::Error::FromSqlConversionFailure(..));
    if is_unreadable
        || matches!(
            error.sqlite_error_code(),
            Some(DatabaseCorrupt | NotADatabase)
        )
    {
        Error::new(format!("{step}: it is damaged: {error}")).hint(IF_DAMAGED)
    } else {
        Error::new(format!("{step}: {error}")).hint(IF_UNUSABLE)
    }
}

fn to_json(value: &impl serde::Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(value)
        .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
}

fn from_json<T: serde::de::DeserializeOwned>(
    row: &rusqlite::Row,
    column: usize,
) -> rusqlite::Result<T> {
    serde_json::from_str(row.get_ref(column)?.as_str()?).map_err(damaged)
}

fn damaged(error: impl std::error::Error + Send + Sync + 'static) -> rusqlite::Error {
    rusqlite::Error::FromSqlConversionFailure(0, rusqlite::types::Type::Text, error.into())
}

//! The store: sessions and their events in SQLite, with file content beside it.

mod blobs;
mod sessions;

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use jiff::Timestamp;
use rusqlite::{Connection, TransactionBehavior, params};

pub use blobs::Blobs;
pub use sessions::{Claim, SessionInfo};

use crate::error::{Context, Error, Result};
use crate::event::{Body, CallId, Event, FilePath, FileState, SessionId};
use crate::sync::lock;

const FORMAT: u32 = 1;
const SCHEMA: &str = "
    CREATE TABLE sessions (
        id TEXT NOT NULL UNIQUE, started TEXT NOT NULL, workspace TEXT NOT NULL, command TEXT NOT NULL);
    CREATE TABLE events (
        session TEXT NOT NULL, seq INTEGER NOT NULL, time TEXT NOT NULL, kind TEXT NOT NULL, call INTEGER,
        body TEXT NOT NULL, PRIMARY KEY (session, seq));
    CREATE INDEX events_by_kind ON events (session, kind) WHERE kind IN ('call', 'end');
    -- The old state of each path whose write has begun and has no event yet.
    CREATE TABLE open_writes (
        session TEXT NOT NULL, path TEXT NOT NULL, call INTEGER, before TEXT NOT NULL,
        PRIMARY KEY (session, path)) WITHOUT ROWID;
    -- Entries of the shared temp folders that an agent made and left behind.
    CREATE TABLE temp_files (path TEXT PRIMARY KEY, identity TEXT NOT NULL) WITHOUT ROWID;
";

pub struct Store {
    folder: PathBuf,
    db: Mutex<Connection>,
    pub blobs: Blobs,
}

pub struct OpenWrite {
    pub path: FilePath,
    pub call: Option<CallId>,
    pub before: FileState,
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        let hint = "check its owner and free space, or set XDG_DATA_HOME to keep a new store elsewhere";
        let fail = |error: Error| error.hint(hint);
        let step = format!("cannot open the store in {}", folder.display());
        let make_folders = || {
            for name in ["blobs", "recordings", "run"] {
                DirBuilder::new().recursive(true).mode(0o700).create(folder.join(name))?;
            }
            std::fs::set_permissions(folder, PermissionsExt::from_mode(0o700))?;
            // Two first starts at once would both switch to WAL, and SQLite does not wait for that lock.
            let guard = std::fs::File::open(folder)?;
            guard.lock().map(|()| guard)
        };
        let _guard = make_folders().context(&step).map_err(fail)?;
        let (db, format) = connect(&folder.join("timeline.db")).context(&step).map_err(fail)?;
        if format != FORMAT {
            return Err(Error::new(format!(
                "{step}: it has format {format}, and this chiton reads format {FORMAT}"
            ))
            .hint("upgrade chiton"));
        }
        Ok(Self { folder: folder.into(), db: Mutex::new(db), blobs: Blobs::new(folder.join("blobs")) })
    }

    fn with<T>(&self, query: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Result<T> {
        query(&mut lock(&self.db)).context(format_args!("the store in {} failed", self.folder.display()))
    }

    /// Appends events as one transaction. A write event also closes its open write.
    pub fn append(&self, session: &SessionId, events: &[(Option<CallId>, Body)]) -> Result<()> {
        self.with(|db| {
            let tx = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            for (call, body) in events {
                if let Body::Write(change) = body {
                    tx.prepare_cached(CLOSE_WRITE)?.execute([&session.0, &change.path.encode()])?;
                }
                tx.prepare_cached(
                    "INSERT INTO events SELECT ?1, coalesce(max(seq), 0) + 1, ?2, ?4 ->> 'kind', ?3, ?4
                     FROM events WHERE session = ?1",
                )?
                .execute(params![
                    session.0,
                    Timestamp::now().to_string(),
                    call.map(|call| call.0),
                    to_json(&body.redacted())?
                ])?;
            }
            tx.commit()
        })
    }

    pub fn events_after(&self, session: &SessionId, seq: u64) -> Result<Vec<Event>> {
        self.with(|db| {
            db.prepare_cached(
                "SELECT seq, time, call, body FROM events WHERE session = ? AND seq > ? ORDER BY seq",
            )?
            .query_map(params![session.0, seq.cast_signed()], |row| {
                Ok(Event {
                    seq: row.get::<_, i64>(0)?.cast_unsigned(),
                    time: row.get::<_, String>(1)?.parse().map_err(damaged)?,
                    call: row.get::<_, Option<u32>>(2)?.map(CallId),
                    body: serde_json::from_str(row.get_ref(3)?.as_str()?).map_err(damaged)?,
                })
            })?
            .collect()
        })
    }

    pub fn events(&self, session: &SessionId) -> Result<Vec<Event>> {
        self.events_after(session, 0)
    }

    pub fn open_write(&self, session: &SessionId, write: &OpenWrite) -> Result<()> {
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
        self.with(|db| db.prepare_cached(CLOSE_WRITE)?.execute([&session.0, &path.encode()]).map(drop))
    }

    pub fn open_writes(&self, session: &SessionId) -> Result<Vec<OpenWrite>> {
        self.with(|db| {
            db.prepare("SELECT path, call, before FROM open_writes WHERE session = ? ORDER BY call, path")?
                .query_map([&session.0], |row| {
                    Ok(OpenWrite {
                        path: FilePath::decode(row.get_ref(0)?.as_str()?),
                        call: row.get::<_, Option<u32>>(1)?.map(CallId),
                        before: serde_json::from_str(row.get_ref(2)?.as_str()?).map_err(damaged)?,
                    })
                })?
                .collect()
        })
    }

    pub fn remember_temp_file(&self, path: &FilePath, identity: &str) -> Result<()> {
        self.with(|db| {
            db.execute("INSERT OR REPLACE INTO temp_files VALUES (?, ?)", [&path.encode(), identity])
                .map(drop)
        })
    }

    pub fn is_remembered_temp_file(&self, path: &FilePath, identity: &str) -> bool {
        let query = "SELECT 1 FROM temp_files WHERE path = ? AND identity = ?";
        self.with(|db| db.prepare_cached(query)?.exists([&path.encode(), identity])).unwrap_or(false)
    }

    pub fn recording(&self, session: &SessionId) -> PathBuf {
        self.folder.join("recordings").join(format!("{session}.zst"))
    }

    /// Where running sessions keep their locks, tokens and control sockets.
    pub fn run_folder(&self) -> PathBuf {
        self.folder.join("run")
    }
}

const CLOSE_WRITE: &str = "DELETE FROM open_writes WHERE session = ? AND path = ?";

fn connect(path: &Path) -> rusqlite::Result<(Connection, u32)> {
    let mut db = Connection::open(path)?;
    db.busy_timeout(Duration::from_secs(30))?;
    let format = match db.pragma_query_value(None, "user_version", |row| row.get(0))? {
        0 => {
            db.pragma_update(None, "journal_mode", "WAL")?;
            let tx = db.transaction()?;
            tx.execute_batch(SCHEMA)?;
            tx.pragma_update(None, "user_version", FORMAT)?;
            tx.commit().map(|()| FORMAT)?
        }
        format => format,
    };
    db.pragma_update(None, "synchronous", "NORMAL")?;
    Ok((db, format))
}

fn to_json(value: &impl serde::Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(value).map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
}

fn damaged(error: impl std::error::Error + Send + Sync + 'static) -> rusqlite::Error {
    rusqlite::Error::FromSqlConversionFailure(0, rusqlite::types::Type::Text, error.into())
}

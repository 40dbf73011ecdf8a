//! The old state of each path whose write has begun and has no event yet. Recovery starts from these.

use rusqlite::{Connection, params};

use super::Store;
use super::database::{from_json, path_at, to_json};
use crate::error::Result;
use crate::event::{CallId, FilePath, FileState, SessionId};

pub struct OpenWrite {
    pub path: FilePath,
    pub call: Option<CallId>,
    pub before: FileState,
}

pub struct OpenWriteTable<'a> {
    pub(super) store: &'a Store,
}

impl OpenWriteTable<'_> {
    pub fn add(&self, session: &SessionId, write: &OpenWrite) -> Result<()> {
        self.store.wal.grew(1);
        self.store.db.write(|db| {
            let row = params![
                session.0,
                write.path.encode(),
                write.call.map(|call| call.0),
                to_json(&write.before)?
            ];
            db.prepare_cached("INSERT OR REPLACE INTO open_writes VALUES (?, ?, ?, ?)")?
                .execute(row)?;
            Ok(())
        })
    }

    /// For a write that changed nothing. Any other is removed when its event is appended.
    pub fn remove(&self, session: &SessionId, path: &FilePath) -> Result<()> {
        self.store.db.write(|db| delete(db, session, path))
    }

    pub fn list(&self, session: &SessionId) -> Result<Vec<OpenWrite>> {
        self.store.db.read(|db| {
            db.prepare(
                "SELECT path, call, before FROM open_writes WHERE session = ? ORDER BY call, path",
            )?
            .query_map([&session.0], |row| {
                Ok(OpenWrite {
                    path: path_at(row, 0)?,
                    call: row.get::<_, Option<u32>>(1)?.map(CallId),
                    before: from_json(row, 2)?,
                })
            })?
            .collect()
        })
    }
}

pub(super) fn delete(
    db: &Connection,
    session: &SessionId,
    path: &FilePath,
) -> rusqlite::Result<()> {
    db.prepare_cached("DELETE FROM open_writes WHERE session = ? AND path = ?")?
        .execute([&session.0, &path.encode()])?;
    Ok(())
}

//! Each undo, redo or merge that has begun to write, so that a crash cannot leave it half done.

use rusqlite::OptionalExtension;

use super::Store;
use super::database::{from_json, to_json};
use crate::error::Result;
use crate::event::{Body, CallId, SessionId};

pub struct RestoreTable<'a> {
    pub(super) store: &'a Store,
}

impl RestoreTable<'_> {
    /// Notes what a restore is about to do, in a way that outlasts a power cut.
    pub fn begin(&self, session: &SessionId, restore: &impl serde::Serialize) -> Result<()> {
        self.store.db.write(|db| {
            db.execute(
                "INSERT INTO restores VALUES (?, ?)",
                [&session.0, &to_json(restore)?],
            )
        })?;
        self.store.sync()
    }

    /// Appends its events and forgets it, in one transaction.
    pub fn end(&self, session: &SessionId, events: &[(Option<CallId>, Body)]) -> Result<()> {
        self.store.append_and(session, events, |db| {
            db.execute("DELETE FROM restores WHERE session = ?", [&session.0])
                .map(drop)
        })
    }

    pub fn unfinished<T: serde::de::DeserializeOwned>(
        &self,
        session: &SessionId,
    ) -> Result<Option<T>> {
        let read = |row: &rusqlite::Row| from_json(row, 0);
        self.store.db.read(|db| {
            db.query_row(
                "SELECT body FROM restores WHERE session = ?",
                [&session.0],
                read,
            )
            .optional()
        })
    }
}

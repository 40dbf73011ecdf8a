//! Each undo, redo or merge that has begun to write, so that a crash cannot leave it half done.

use std::borrow::Borrow;

use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, params};

use super::chain::{Envelope, Head};
use super::database::{damaged, from_json, to_json};
use super::events::last_seq;
use super::parts::{CHANGES_IN_A_PART, Parts, UNFINISHED};
use super::{Store, canonical};
use crate::error::Result;
use crate::event::{Body, CallId, Change, SessionId};

pub struct RestoreTable<'a> {
    pub(super) store: &'a Store,
}

impl RestoreTable<'_> {
    /// Notes what a restore is about to do, in a way that outlasts a power cut.
    pub fn begin<'c>(
        &self,
        session: &SessionId,
        restore: &impl serde::Serialize,
        changes: impl Iterator<Item = &'c Change>,
    ) -> Result<()> {
        self.store.db.transact(|db| {
            let row = [&session.0, &to_json(restore)?];
            db.execute("INSERT INTO restores VALUES (?, ?)", row)?;
            Parts::of(db, session, UNFINISHED).insert(changes)
        })?;
        self.store.sync()
    }

    /// Appends its events and forgets it, in one transaction.
    pub fn end(&self, session: &SessionId, events: &[(Option<CallId>, Body)]) -> Result<()> {
        self.store
            .append_and(session, events, |db| forget(db, session))
    }

    /// The same, for one undo or redo. `event` comes with no changes, and gets these.
    pub fn end_with(
        &self,
        session: &SessionId,
        event: &Body,
        changes: impl Iterator<Item = impl Borrow<Change>>,
    ) -> Result<()> {
        if changes
            .size_hint()
            .1
            .is_none_or(|most| most > CHANGES_IN_A_PART)
        {
            return self.store.append_and(session, &[], |db| {
                forget(db, session)?;
                self.insert_in_parts(db, session, event, changes)
            });
        }
        let mut event = event.clone();
        if let Body::Undo(restore) | Body::Redo(restore) = &mut event {
            restore.changes = changes.map(|change| change.borrow().clone()).collect();
        }
        self.end(session, &[(None, event)])
    }

    fn insert_in_parts(
        &self,
        db: &Connection,
        session: &SessionId,
        event: &Body,
        changes: impl Iterator<Item = impl Borrow<Change>>,
    ) -> rusqlite::Result<()> {
        let key = &self.store.key;
        let last = last_seq(db, session)?.cast_unsigned();
        let mut head = Head::to_extend(db, key, &session.0, last)?;
        head.seq += 1;
        let parts = Parts::of(db, session, head.seq);
        parts.insert(changes)?;

        let time = Timestamp::now().to_string();
        let body = to_json(event)?;
        let envelope = Envelope::new(session, head.seq, &time, None)?;
        let fields = envelope.around(canonical::fields(&body).map_err(damaged)?);
        let mut record = Vec::new();
        canonical::write_object(fields, &mut record).map_err(damaged)?;
        head.hash = parts.link(&head.hash, str::from_utf8(&record).map_err(damaged)?)?;
        drop(record);

        let kind = if matches!(event, Body::Redo(_)) {
            "redo"
        } else {
            "undo"
        };
        db.execute(
            "INSERT INTO events VALUES (?, ?, ?, ?, NULL, ?, ?)",
            params![
                session.0,
                head.seq.cast_signed(),
                time,
                kind,
                body,
                head.hash
            ],
        )?;
        head.save(db, key, &session.0)
    }

    /// What `begin` was given.
    pub fn unfinished<T: serde::de::DeserializeOwned>(
        &self,
        session: &SessionId,
    ) -> Result<Option<(T, Vec<Change>)>> {
        self.store.db.read(|db| {
            let query = "SELECT body FROM restores WHERE session = ?";
            let row = db.query_row(query, [&session.0], |row| from_json(row, 0));
            let Some(restore) = row.optional()? else {
                return Ok(None);
            };
            let mut changes = Vec::new();
            Parts::of(db, session, UNFINISHED).each_change(|change| changes.push(change))?;
            Ok(Some((restore, changes)))
        })
    }

    pub fn is_unfinished(&self, session: &SessionId) -> Result<bool> {
        let query = "SELECT 1 FROM restores WHERE session = ?";
        self.store
            .db
            .read(|db| db.prepare(query)?.exists([&session.0]))
    }
}

fn forget(db: &Connection, session: &SessionId) -> rusqlite::Result<()> {
    db.execute("DELETE FROM restores WHERE session = ?", [&session.0])?;
    Parts::of(db, session, UNFINISHED).delete()
}

//! Reads of any length, which hold one event at a time.
//!
//! The query stays open while `take` runs, so `take` must not wait for the user.

use std::ops::RangeInclusive;

use rusqlite::params;

use super::database::Db;
use super::parts::Parts;
use super::rows::{EVENT_COLUMNS, IS_DEED, IS_NEWS, event_at};
use crate::error::Result;
use crate::event::{Body, CallId, Change, Event, SessionId};

/// The events of one session. A long undo or redo comes without its changes, which `each_change` has.
#[derive(Clone, Copy)]
pub struct Streams<'a> {
    pub(super) db: &'a Db,
    pub(super) session: &'a SessionId,
}

impl Streams<'_> {
    /// Every event up to the `seq` `last` that is no write.
    pub fn each_but_writes(self, last: u64, take: impl FnMut(Event)) -> Result<()> {
        let clause = "WHERE session = ? AND seq <= ? AND kind != 'write' ORDER BY seq";
        self.each(clause, params![self.session.0, last.cast_signed()], take)
    }

    /// The writes of a call, in order.
    pub fn each_write(self, call: CallId, take: impl FnMut(Event)) -> Result<()> {
        let clause = format!(
            "INDEXED BY deeds WHERE session = ? AND call = ? AND {IS_DEED} AND kind = 'write' ORDER BY rowid"
        );
        self.each(&clause, params![self.session.0, call.0], take)
    }

    /// What an undo of these calls needs, in order: their writes, connections and irreversible commands, every undo
    /// and redo, and the latest calls.
    pub fn each_to_undo(
        self,
        calls: RangeInclusive<CallId>,
        take: impl FnMut(Event),
    ) -> Result<()> {
        // Calls that run at once are recorded in any order, so the last is among the latest few. Within a session
        // the order of `rowid` is that of `seq`, and needs no sort.
        let clause = format!("WHERE rowid IN (
            SELECT rowid FROM events INDEXED BY deeds WHERE session = ?1 AND call BETWEEN ?2 AND ?3 AND {IS_DEED}
            UNION SELECT rowid FROM events INDEXED BY news WHERE session = ?1 AND {IS_NEWS}
            UNION SELECT * FROM (SELECT rowid FROM events INDEXED BY events_by_kind
                WHERE session = ?1 AND kind IN ('call', 'end') AND kind = 'call' ORDER BY rowid DESC LIMIT 256)) ORDER BY rowid");
        let values = params![self.session.0, calls.start().0, calls.end().0];
        self.each(&clause, values, take)
    }

    /// The changes of an undo or a redo, however many. Any other event has none.
    pub fn each_change(self, event: &Event, mut take: impl FnMut(Change)) -> Result<()> {
        let (Body::Undo(restore) | Body::Redo(restore)) = &event.body else {
            return Ok(());
        };
        for change in &restore.changes {
            take(change.clone());
        }
        self.db
            .read(|db| Parts::of(db, self.session, event.seq).each_change(take))
    }

    /// Gives a long undo or redo its changes.
    pub(super) fn fill(self, event: &mut Event) -> Result<()> {
        let (Body::Undo(restore) | Body::Redo(restore)) = &mut event.body else {
            return Ok(());
        };
        self.db.read(|db| {
            Parts::of(db, self.session, event.seq)
                .each_change(|change| restore.changes.push(change))
        })
    }

    fn each(
        self,
        clause: &str,
        values: impl rusqlite::Params,
        mut take: impl FnMut(Event),
    ) -> Result<()> {
        self.db.read(|db| {
            let mut query =
                db.prepare_cached(&format!("SELECT {EVENT_COLUMNS} FROM events {clause}"))?;
            for event in query.query_map(values, event_at)? {
                take(event?);
            }
            Ok(())
        })
    }
}

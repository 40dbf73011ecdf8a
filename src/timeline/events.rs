//! Appends events, and reads them back.

use std::path::Path;

use jiff::Timestamp;
use rusqlite::{Connection, params};

use super::log::EventText;
use super::rows::{EVENT_COLUMNS, IS_DEED, IS_NEWS, event_at};
use super::{PAGE, Store, chain};
use crate::error::Result;
use crate::event::{Body, CallId, Event, FilePath, Folding, SessionId};

const OF_WORKSPACE: &str = "WHERE session IN (SELECT id FROM sessions WHERE workspace = ?)";

impl Store {
    /// Appends events as one transaction, with no log in between. The caller holds the session.
    pub fn append(&self, session: &SessionId, events: &[(Option<CallId>, Body)]) -> Result<()> {
        self.append_and(session, events, |_| Ok(()))
    }

    /// `also` runs in the same transaction.
    pub(super) fn append_and(
        &self,
        session: &SessionId,
        events: &[(Option<CallId>, Body)],
        also: impl FnOnce(&Connection) -> rusqlite::Result<()>,
    ) -> Result<()> {
        let events = EventText::all_now(events)?;
        self.db.transact(|db| {
            also(db)?;
            self.update_usage(db)?;
            self.insert_events(db, session, &events)
        })
    }

    /// Adds events to the end of a session's chain, and signs the new head.
    pub(super) fn insert_events<'a>(
        &self,
        db: &Connection,
        session: &SessionId,
        events: impl IntoIterator<Item = &'a EventText>,
    ) -> rusqlite::Result<()> {
        let mut events = events.into_iter().peekable();
        if events.peek().is_none() {
            return Ok(());
        }
        let mut head = chain::Head::to_extend(
            db,
            &self.key,
            &session.0,
            last_seq(db, session)?.cast_unsigned(),
        )?;
        let mut insert = db.prepare_cached("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?)")?;
        for EventText { time, call, json } in events {
            let time = time.to_string();
            let kind = head.advance_json(session, &time, *call, json)?;
            insert.execute(params![
                session.0,
                head.seq.cast_signed(),
                time,
                kind,
                call.map(|call| call.0),
                json,
                head.hash
            ])?;
        }
        head.save(db, &self.key, &session.0)
    }

    /// Hands over the events that follow `seq`, with only a page of them in memory. A long undo or redo comes
    /// without its changes.
    pub fn each_event(
        &self,
        session: &SessionId,
        mut seq: u64,
        mut take: impl FnMut(Event),
    ) -> Result<()> {
        loop {
            let clause = format!("WHERE session = ? AND seq > ? ORDER BY seq LIMIT {PAGE}");
            let page = self.select(&clause, params![session.0, seq.cast_signed()])?;
            let is_last = page.len() < PAGE;
            seq = page.last().map_or(seq, |event| event.seq);
            for event in page {
                take(event);
            }
            if is_last {
                return Ok(());
            }
        }
    }

    /// The events of a workspace's sessions that are about files, in the order in which they happened.
    pub fn changes_in(&self, workspace: &Path) -> Result<Vec<Event>> {
        let clause = format!("{OF_WORKSPACE} AND kind IN ('write', 'undo', 'redo') ORDER BY rowid");
        self.select_whole(&clause, [FilePath::from(workspace).encode()])
    }

    pub fn has_call(&self, session: &SessionId, call: CallId) -> Result<bool> {
        let query = "SELECT 1 FROM events WHERE session = ? AND kind IN ('call', 'end') AND kind = 'call' AND call = ?";
        self.db
            .read(|db| db.prepare_cached(query)?.exists(params![session.0, call.0]))
    }

    /// Whether any of its calls has written a file.
    pub fn has_writes(&self, session: &SessionId) -> Result<bool> {
        let query = format!(
            "SELECT 1 FROM events INDEXED BY deeds WHERE session = ? AND call > 0 AND {IS_DEED} AND kind = 'write'"
        );
        self.db
            .read(|db| db.prepare_cached(&query)?.exists([&session.0]))
    }

    pub fn calls_with_losses(&self, session: &SessionId) -> Result<Vec<CallId>> {
        let losses = self.select("WHERE session = ? AND kind = 'loss'", [&session.0])?;
        Ok(losses.iter().filter_map(|event| event.call).collect())
    }

    /// What a call did besides reading and writing files.
    pub fn deeds_of(&self, session: &SessionId, call: CallId) -> Result<Vec<Event>> {
        let clause = format!(
            "WHERE session = ? AND call = ? AND kind IN ('connect', 'decision', 'loss') ORDER BY seq LIMIT {PAGE}"
        );
        self.select(&clause, params![session.0, call.0])
    }

    pub fn folding(&self, session: &SessionId) -> Result<Folding> {
        let first = self
            .select("WHERE session = ? AND seq = 1", [&session.0])?
            .pop();
        Ok(match first.map(|event| event.body) {
            Some(Body::Start(start)) => start.folding,
            _ => Folding::default(),
        })
    }

    /// The latest undos and redos of all sessions, the latest first. A long one comes without its changes.
    pub fn latest_restores(&self) -> Result<Vec<(SessionId, Event)>> {
        let clause = format!(
            "INDEXED BY news WHERE {IS_NEWS} AND kind != 'told' ORDER BY rowid DESC LIMIT {PAGE}"
        );
        self.select_with_sessions(&clause, [])
    }

    /// How many events of the session are indexed.
    pub fn length(&self, session: &SessionId) -> Result<u64> {
        Ok(self.db.read(|db| last_seq(db, session))?.cast_unsigned())
    }

    pub fn last_event_time(&self, session: &SessionId) -> Result<Option<Timestamp>> {
        let last = self.select("WHERE session = ? ORDER BY seq DESC LIMIT 1", [&session.0])?;
        Ok(last.first().map(|event| event.time))
    }

    /// Of the latest write, undo or redo.
    pub fn last_change_time(&self, session: &SessionId) -> Result<Option<Timestamp>> {
        let clause =
            "WHERE session = ? AND kind IN ('write', 'undo', 'redo') ORDER BY seq DESC LIMIT 1";
        Ok(self
            .select(clause, [&session.0])?
            .first()
            .map(|event| event.time))
    }

    /// The undos and redos in a workspace that no agent has been told of. A long one comes without its changes.
    pub fn untold(&self, workspace: &Path) -> Result<Vec<(SessionId, Event)>> {
        let clause = format!("INDEXED BY news {OF_WORKSPACE} AND {IS_NEWS} ORDER BY rowid");
        let mut events =
            self.select_with_sessions(&clause, [FilePath::from(workspace).encode()])?;
        let last_told = events
            .iter()
            .rposition(|(_, event)| matches!(event.body, Body::Told { .. }));
        Ok(events.split_off(last_told.map_or(0, |told| told + 1)))
    }

    fn select(&self, clause: &str, values: impl rusqlite::Params) -> Result<Vec<Event>> {
        self.db.read(|db| {
            db.prepare_cached(&format!("SELECT {EVENT_COLUMNS} FROM events {clause}"))?
                .query_map(values, event_at)?
                .collect()
        })
    }

    fn select_with_sessions(
        &self,
        clause: &str,
        values: impl rusqlite::Params,
    ) -> Result<Vec<(SessionId, Event)>> {
        self.db.read(|db| {
            db.prepare_cached(&format!(
                "SELECT {EVENT_COLUMNS}, session FROM events {clause}"
            ))?
            .query_map(values, |row| Ok((SessionId(row.get(5)?), event_at(row)?)))?
            .collect()
        })
    }

    /// With all the changes of each undo and redo.
    fn select_whole(&self, clause: &str, values: impl rusqlite::Params) -> Result<Vec<Event>> {
        let whole = |(session, mut event)| self.streams(&session).fill(&mut event).map(|()| event);
        let events = self.select_with_sessions(clause, values)?;
        events.into_iter().map(whole).collect()
    }

    pub fn events(&self, session: &SessionId) -> Result<Vec<Event>> {
        self.select_whole("WHERE session = ? ORDER BY seq", [&session.0])
    }
}

pub(super) fn last_seq(db: &Connection, session: &SessionId) -> rusqlite::Result<i64> {
    db.prepare_cached("SELECT coalesce(max(seq), 0) FROM events WHERE session = ?")?
        .query_row([&session.0], |row| row.get(0))
}

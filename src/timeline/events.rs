//! Appends events, and reads them back.

use std::path::Path;

use jiff::Timestamp;
use rusqlite::{Connection, params};

use super::database::{damaged, from_json};
use super::log::EventText;
use super::{PAGE, Store, chain};
use crate::error::Result;
use crate::event::{Body, CallId, Event, FilePath, SessionId};

const OF_WORKSPACE: &str = "WHERE session IN (SELECT id FROM sessions WHERE workspace = ?)";
/// SQLite uses a partial index only if the query repeats its condition exactly. These are the conditions
/// of the indexes `news` and `deeds`.
const IS_NEWS: &str = "(kind = 'undo' OR kind = 'redo' OR kind = 'told')";
const IS_DEED: &str = r#"(kind = 'write' OR kind = 'uncertain' OR kind = 'connect' OR kind = 'exec' AND instr(body, '"irreversible":true'))"#;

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

    /// Hands over the events that follow `seq`, with only a page of them in memory.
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

    /// What an undo of these calls needs: their writes, connections and irreversible commands, every undo
    /// and redo, and the latest calls.
    pub fn events_to_undo(
        &self,
        session: &SessionId,
        calls: std::ops::RangeInclusive<CallId>,
    ) -> Result<Vec<Event>> {
        // Calls that run at once are recorded in any order, so the last is among the latest few.
        let clause = format!("WHERE rowid IN (
            SELECT rowid FROM events INDEXED BY deeds WHERE session = ?1 AND call BETWEEN ?2 AND ?3 AND {IS_DEED}
            UNION SELECT rowid FROM events INDEXED BY news WHERE session = ?1 AND {IS_NEWS}
            UNION SELECT * FROM (SELECT rowid FROM events INDEXED BY events_by_kind
                WHERE session = ?1 AND kind IN ('call', 'end') AND kind = 'call' ORDER BY rowid DESC LIMIT 256)) ORDER BY seq");
        self.select(&clause, params![session.0, calls.start().0, calls.end().0])
    }

    /// The events of a workspace's sessions that are about files, in the order in which they happened.
    pub fn changes_in(&self, workspace: &Path) -> Result<Vec<Event>> {
        self.select(
            &format!("{OF_WORKSPACE} AND kind IN ('write', 'undo', 'redo') ORDER BY rowid"),
            [FilePath::from(workspace).encode()],
        )
    }

    pub fn has_call(&self, session: &SessionId, call: CallId) -> Result<bool> {
        let query = "SELECT 1 FROM events WHERE session = ? AND kind IN ('call', 'end') AND kind = 'call' AND call = ?";
        self.db
            .read(|db| db.prepare_cached(query)?.exists(params![session.0, call.0]))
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

    /// The undos and redos in a workspace that no agent has been told of.
    pub fn untold(&self, workspace: &Path) -> Result<Vec<Event>> {
        let clause = format!("INDEXED BY news {OF_WORKSPACE} AND {IS_NEWS} ORDER BY rowid");
        let mut events = self.select(&clause, [FilePath::from(workspace).encode()])?;
        let last_told = events
            .iter()
            .rposition(|event| matches!(event.body, Body::Told { .. }));
        Ok(events.split_off(last_told.map_or(0, |told| told + 1)))
    }

    fn select(&self, clause: &str, values: impl rusqlite::Params) -> Result<Vec<Event>> {
        self.db.read(|db| {
            db.prepare_cached(&format!(
                "SELECT seq, time, call, body FROM events {clause}"
            ))?
            .query_map(values, |row| {
                Ok(Event {
                    seq: row.get::<_, i64>(0)?.cast_unsigned(),
                    time: row.get::<_, String>(1)?.parse().map_err(damaged)?,
                    call: row.get::<_, Option<u32>>(2)?.map(CallId),
                    body: from_json(row, 3)?,
                })
            })?
            .collect()
        })
    }

    pub fn events(&self, session: &SessionId) -> Result<Vec<Event>> {
        self.select("WHERE session = ? ORDER BY seq", [&session.0])
    }
}

fn last_seq(db: &Connection, session: &SessionId) -> rusqlite::Result<i64> {
    db.prepare_cached("SELECT coalesce(max(seq), 0) FROM events WHERE session = ?")?
        .query_row([&session.0], |row| row.get(0))
}

//! Reads events back.

use std::path::Path;

use jiff::Timestamp;
use rusqlite::params;

use super::{PAGE, Store, damaged, from_json, last_seq};
use crate::error::Result;
use crate::event::{Body, CallId, Event, FilePath, SessionId};

const OF_WORKSPACE: &str = "WHERE session IN (SELECT id FROM sessions WHERE workspace = ?)";
/// These two are the conditions of indexes, word for word.
const IS_NEWS: &str = "(kind = 'undo' OR kind = 'redo' OR kind = 'told')";
const IS_DEED: &str = r#"(kind = 'write' OR kind = 'uncertain' OR kind = 'connect' OR kind = 'exec' AND instr(body, '"irreversible":true'))"#;

impl Store {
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
            page.into_iter().for_each(&mut take);
            if is_last {
                return Ok(());
            }
        }
    }

    /// The events that follow `seq` and are about no single file or program, and the `seq` to go on from.
    pub fn news_after(&self, session: &SessionId, seq: u64) -> Result<(Vec<Event>, u64)> {
        let last = self.with(|db| last_seq(db, session))?;
        let clause = "WHERE session = ? AND seq > ? AND seq <= ? AND kind NOT IN ('read', 'write', 'exec') ORDER BY seq";
        Ok((
            self.select(clause, params![session.0, seq.cast_signed(), last])?,
            last.cast_unsigned(),
        ))
    }

    /// What an undo of these calls goes by: their deeds, each undo and redo, and the event of the last call.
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
        self.with(|db| db.prepare_cached(query)?.exists(params![session.0, call.0]))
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
        Ok(events.split_off(
            events
                .iter()
                .rposition(|event| matches!(event.body, Body::Told { .. }))
                .map_or(0, |told| told + 1),
        ))
    }

    fn select(&self, clause: &str, values: impl rusqlite::Params) -> Result<Vec<Event>> {
        self.with(|db| {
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

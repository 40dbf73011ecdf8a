//! Events as they leave the store, with their hashes, and how far each collector has taken them.

use rusqlite::{OptionalExtension, params};
use serde_json::Value;

use super::Store;
use super::chain::{self, COLUMNS, Head, Seal};
use crate::error::Result;
use crate::event::SessionId;

pub const PAGE: usize = 500;

impl Store {
    /// Up to `PAGE` events. The last of the session so far carries the seal.
    pub fn records_after(&self, session: &SessionId, seq: u64) -> Result<Vec<Value>> {
        let query = format!(
            "SELECT {COLUMNS} FROM events WHERE session = ? AND seq > ? ORDER BY seq LIMIT {PAGE}"
        );
        self.with(|db| {
            let tx = db.transaction()?;
            let mut page: Vec<_> = tx
                .prepare_cached(&query)?
                .query_map(params![session.0, seq.cast_signed()], chain::record)?
                .collect::<Result<_, _>>()?;
            if let Some((last, head)) = page
                .last_mut()
                .zip(Head::read(&tx, &session.0)?)
                .filter(|(last, head)| last["seq"] == head.seq)
            {
                last["seal"] = serde_json::json!(Seal {
                    key: self.public_key(),
                    signature: head.signature
                });
            }
            Ok(page)
        })
    }

    /// The session's first event. For the merge of a fork, that is no `start`.
    pub fn start_record(&self, session: &SessionId) -> Result<Value> {
        let query = format!("SELECT {COLUMNS} FROM events WHERE session = ? AND seq = 1");
        self.with(|db| {
            db.prepare_cached(&query)?
                .query_row([&session.0], chain::record)
                .optional()
        })
        .map(Option::unwrap_or_default)
    }

    /// Hands over all that follow `seq`, page by page. Returns the last `seq`.
    pub fn each_page(
        &self,
        session: &SessionId,
        mut seq: u64,
        mut take: impl FnMut(Vec<Value>) -> Result<()>,
    ) -> Result<u64> {
        loop {
            let page = self.records_after(session, seq)?;
            let Some(last) = page.last().and_then(|last| last["seq"].as_u64()) else {
                return Ok(seq);
            };
            take(page)?;
            seq = last;
        }
    }

    /// The events of these kinds, of every session, in order, whose JSON holds `text` in any case.
    pub fn each_holding(
        &self,
        kinds: &[&str],
        text: &str,
        mut take: impl FnMut(Value),
    ) -> Result<()> {
        let query = format!(
            "SELECT {COLUMNS} FROM events WHERE kind IN (SELECT value FROM json_each(?)) AND instr(lower(body), lower(?)) ORDER BY rowid"
        );
        self.with(|db| {
            db.prepare(&query)?
                .query_map([&serde_json::json!(kinds).to_string(), text], chain::record)?
                .try_for_each(|record| record.map(&mut take))
        })
    }

    /// Notes how far a collector has taken a session. 0 enrols it.
    pub fn set_shipped(&self, endpoint: &str, session: &SessionId, seq: u64) -> Result<()> {
        let upsert = "INSERT INTO shipments VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET seq = max(seq, excluded.seq)";
        self.with(|db| {
            db.prepare_cached(upsert)?
                .execute(params![endpoint, session.0, seq.cast_signed()])
                .map(drop)
        })
    }

    /// The sessions with events that the collector lacks, or with None any collector, and how far it has come.
    pub fn unshipped(&self, endpoint: Option<&str>) -> Result<Vec<(SessionId, u64)>> {
        let query = "SELECT session, shipments.seq FROM shipments JOIN heads ON chain = session
            WHERE coalesce(endpoint = ?, TRUE) AND shipments.seq < heads.seq ORDER BY shipments.rowid";
        let read = |row: &rusqlite::Row| {
            Ok((
                SessionId(row.get(0)?),
                row.get::<_, i64>(1)?.cast_unsigned(),
            ))
        };
        self.with(|db| {
            db.prepare_cached(query)?
                .query_map([endpoint], read)?
                .collect()
        })
    }
}

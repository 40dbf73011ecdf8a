//! Events as they leave the store: JSON, with their hashes.

use rusqlite::{OptionalExtension, params};
use serde_json::Value;

use super::chain::{self, COLUMNS, Head, Seal};
use super::{PAGE, Store};
use crate::error::Result;
use crate::event::SessionId;

pub struct Records<'a> {
    pub(super) store: &'a Store,
}

impl Records<'_> {
    /// Up to `PAGE` events. The last of the session so far carries the seal.
    pub fn page_after(&self, session: &SessionId, seq: u64) -> Result<Vec<Value>> {
        let query = format!(
            "SELECT {COLUMNS} FROM events WHERE session = ? AND seq > ? ORDER BY seq LIMIT {PAGE}"
        );
        self.store.db.read(|db| {
            let tx = db.transaction()?;
            let mut page: Vec<_> = tx
                .prepare_cached(&query)?
                .query_map(params![session.0, seq.cast_signed()], chain::record)?
                .collect::<Result<_, _>>()?;
            let head = Head::read(&tx, &session.0)?;
            if let (Some(last), Some(head)) = (page.last_mut(), head)
                && last["seq"] == head.seq
            {
                last["seal"] = serde_json::json!(Seal {
                    key: self.store.public_key(),
                    signature: head.signature
                });
            }
            Ok(page)
        })
    }

    /// The session's first event. For the merge of a fork, that is no `start`.
    pub fn first(&self, session: &SessionId) -> Result<Value> {
        let query = format!("SELECT {COLUMNS} FROM events WHERE session = ? AND seq = 1");
        self.store
            .db
            .read(|db| {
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
            let page = self.page_after(session, seq)?;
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
        self.store.db.read(|db| {
            let kinds = serde_json::json!(kinds).to_string();
            for record in db
                .prepare(&query)?
                .query_map([&kinds, text], chain::record)?
            {
                take(record?);
            }
            Ok(())
        })
    }
}

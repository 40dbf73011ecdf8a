//! Events as they leave the store: JSON, with their hashes.

use rusqlite::{OptionalExtension, params};
use serde_json::Value;

use super::chain::{self, COLUMNS, Head, Seal};
use super::database::damaged;
use super::parts::Parts;
use super::{PAGE, Store};
use crate::error::Result;
use crate::event::SessionId;

/// A page ends early once its events are this long.
const PAGE_BYTES: usize = 1 << 20;

pub struct Records<'a> {
    pub(super) store: &'a Store,
}

impl Records<'_> {
    /// Up to `PAGE` events. The last of the session so far carries the seal. A long undo or redo comes without
    /// its changes, which `write_whole` and `fill_start` add.
    pub fn page_after(&self, session: &SessionId, seq: u64) -> Result<Vec<Value>> {
        let query = format!(
            "SELECT {COLUMNS} FROM events WHERE session = ? AND seq > ? ORDER BY seq LIMIT {PAGE}"
        );
        self.store.db.read(|db| {
            let tx = db.transaction()?;
            let mut query = tx.prepare_cached(&query)?;
            let mut rows = query.query(params![session.0, seq.cast_signed()])?;
            let mut page = Vec::new();
            let mut bytes = 0;
            while bytes < PAGE_BYTES
                && let Some(row) = rows.next()?
            {
                page.push(chain::record(row)?);
                bytes += row.get_ref(4)?.as_bytes()?.len();
            }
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

    /// Hands `json` over in pieces, with all the changes of the undo or redo `seq`. It is that event as
    /// `page_after` gave it, or something that holds it.
    pub fn write_whole(
        &self,
        session: &SessionId,
        seq: u64,
        json: &str,
        mut write: impl FnMut(&str) -> Result<()>,
    ) -> Result<()> {
        let mut written = Ok(());
        self.store.db.read(|db| {
            Parts::of(db, session, seq).fill(json, |piece| {
                written = write(piece);
                written.is_ok()
            })
        })?;
        written
    }

    /// Gives a long undo or redo enough of its changes that the first `chars` characters of its JSON are right.
    pub fn fill_start(&self, session: &SessionId, record: &mut Value, chars: usize) -> Result<()> {
        let Some((seq, changes)) =
            restore_seq(record).zip(record.get_mut("changes").and_then(Value::as_array_mut))
        else {
            return Ok(());
        };
        self.store.db.read(|db| {
            let mut length = 0;
            for text in Parts::of(db, session, seq).texts() {
                let text = text?;
                changes.extend(serde_json::from_str::<Vec<Value>>(&text).map_err(damaged)?);
                length += text.chars().count() - 1;
                if length > chars {
                    break;
                }
            }
            Ok(())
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

/// The `seq` of an undo or a redo, which may have its changes in parts. None for any other event.
pub fn restore_seq(record: &Value) -> Option<u64> {
    let is_restore = matches!(record["kind"].as_str(), Some("undo" | "redo"));
    record["seq"].as_u64().filter(|_| is_restore)
}

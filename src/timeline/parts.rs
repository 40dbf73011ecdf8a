//! The changes of a long undo or redo, which are kept in parts so that nobody has to hold them all as text.
//!
//! Its row in `events` has an empty list of `changes`. The event that is hashed and exported is that row with
//! the parts put in their place.

use std::borrow::Borrow;

use rusqlite::{Connection, OptionalExtension, params};

use super::canonical;
use super::database::{damaged, to_json};
use crate::event::{Change, SessionId};

/// An event with no more changes than this keeps them in its own row.
pub const CHANGES_IN_A_PART: usize = 1000;
/// The `seq` under which a restore that is under way keeps its changes. No event has it.
pub const UNFINISHED: u64 = 0;
/// Where the parts go, in compact JSON. In a string, the quotes would be escaped.
const GAP: &str = r#""changes":[]"#;

/// The parts of one event.
#[derive(Clone, Copy)]
pub struct Parts<'a> {
    pub db: &'a Connection,
    pub session: &'a SessionId,
    pub seq: u64,
}

impl<'a> Parts<'a> {
    pub fn of(db: &'a Connection, session: &'a SessionId, seq: u64) -> Self {
        Self { db, session, seq }
    }

    pub fn insert(
        self,
        changes: impl IntoIterator<Item = impl Borrow<Change>>,
    ) -> rusqlite::Result<()> {
        let mut changes = changes.into_iter().peekable();
        let mut number = 0;
        while changes.peek().is_some() {
            let part: Vec<_> = changes.by_ref().take(CHANGES_IN_A_PART).collect();
            let part: Vec<&Change> = part.iter().map(Borrow::borrow).collect();
            self.insert_part(number, &to_json(&part)?)?;
            number += 1;
        }
        Ok(())
    }

    fn insert_part(self, number: i64, json: &str) -> rusqlite::Result<()> {
        self.db
            .prepare_cached("INSERT INTO parts VALUES (?, ?, ?, ?)")?
            .execute(params![
                self.session.0,
                self.seq.cast_signed(),
                number,
                json
            ])
            .map(drop)
    }

    pub fn delete(self) -> rusqlite::Result<()> {
        let statement = "DELETE FROM parts WHERE session = ? AND seq = ?";
        let values = params![self.session.0, self.seq.cast_signed()];
        self.db.execute(statement, values).map(drop)
    }

    /// Each is a JSON array. No query stays open in between, so a slow reader holds up no checkpoint.
    pub fn texts(self) -> impl Iterator<Item = rusqlite::Result<String>> + use<'a> {
        (0_i64..).map_while(move |number| {
            let query = "SELECT changes FROM parts WHERE session = ? AND seq = ? AND number = ?";
            let values = params![self.session.0, self.seq.cast_signed(), number];
            let statement = self.db.prepare_cached(query);
            let text = statement.and_then(|mut query| query.query_row(values, |row| row.get(0)));
            text.optional().transpose()
        })
    }

    pub fn each_change(self, mut take: impl FnMut(Change)) -> rusqlite::Result<()> {
        for text in self.texts() {
            for change in serde_json::from_str::<Vec<Change>>(&text?).map_err(damaged)? {
                take(change);
            }
        }
        Ok(())
    }

    /// Hands over `json` in pieces, with the parts in their place. It is the event, or something that holds it,
    /// in canonical form. Stops when `take` returns false.
    pub fn fill(self, json: &str, mut take: impl FnMut(&str) -> bool) -> rusqlite::Result<()> {
        let mut texts = self.texts().peekable();
        if texts.peek().is_none() {
            take(json);
            return Ok(());
        }
        let no_gap = || damaged(std::io::Error::other("an event has two lists of changes"));
        let (before, after) = json.split_at(json.find(GAP).ok_or_else(no_gap)? + GAP.len() - 1);
        let mut separator = before;
        for text in texts {
            let items = canonical::items_of_array(&text?).map_err(damaged)?;
            if !(take(separator) && take(&items)) {
                return Ok(());
            }
            separator = ",";
        }
        take(after);
        Ok(())
    }

    /// The same as `chain::link` of the whole event.
    pub fn link(self, previous: &str, json: &str) -> rusqlite::Result<String> {
        let mut hasher = blake3::Hasher::new();
        hasher.update(previous.as_bytes());
        self.fill(json, |piece| {
            hasher.update(piece.as_bytes());
            true
        })?;
        Ok(hasher.finalize().to_hex().to_string())
    }
}

/// Splits the long events of an older store. What is hashed stays the same.
pub fn split_old_events(db: &Connection) -> rusqlite::Result<()> {
    let long = "SELECT session, seq FROM events INDEXED BY news
        WHERE (kind = 'undo' OR kind = 'redo' OR kind = 'told') AND kind != 'told' AND octet_length(body) > 1000000";
    let long: Vec<(String, i64)> = db
        .prepare(long)?
        .query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?
        .collect::<Result<_, _>>()?;
    for (session, seq) in long {
        let session = SessionId(session);
        let parts = Parts::of(db, &session, seq.cast_unsigned());
        let query = "SELECT body FROM events WHERE session = ? AND seq = ?";
        let rest = db.query_row(query, params![session.0, seq], |row| {
            match row.get_ref(0)?.as_str() {
                Ok(body) => split(body, parts),
                Err(_) => Ok(None),
            }
        })?;
        if let Some(rest) = rest {
            let update = "UPDATE events SET body = ? WHERE session = ? AND seq = ?";
            db.execute(update, params![rest, session.0, seq])?;
        }
    }
    Ok(())
}

/// Returns what is left of `body`. None for a damaged one, which stays as it is for `verify` to report.
fn split(body: &str, parts: Parts) -> rusqlite::Result<Option<String>> {
    let Ok(mut fields) = canonical::fields(body) else {
        return Ok(None);
    };
    let is_list = |key: &str, json: &str| key == "changes" && json.starts_with('[');
    let Some((_, list)) = fields.iter_mut().find(|(key, json)| is_list(key, json)) else {
        return Ok(None);
    };
    let mut items = canonical::items(std::mem::replace(list, "[]")).peekable();
    let mut rest = Vec::new();
    if canonical::write_object(fields, &mut rest).is_err() {
        return Ok(None);
    }
    let mut number = 0;
    while items.peek().is_some() {
        let part: Vec<_> = items.by_ref().take(CHANGES_IN_A_PART).collect();
        parts.insert_part(number, &format!("[{}]", part.join(",")))?;
        number += 1;
    }
    String::from_utf8(rest).map(Some).map_err(damaged)
}

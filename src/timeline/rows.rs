//! What the queries of the `events` table share.

use rusqlite::Row;

use super::database::{damaged, from_json};
use crate::event::{Body, CallId, Event};

pub const EVENT_COLUMNS: &str = "seq, time, call, body, kind";
/// SQLite uses a partial index only if the query repeats its condition exactly. These are the conditions
/// of the indexes `news` and `deeds`.
pub const IS_NEWS: &str = "(kind = 'undo' OR kind = 'redo' OR kind = 'told')";
pub const IS_DEED: &str = r#"(kind = 'write' OR kind = 'uncertain' OR kind = 'connect' OR kind = 'exec' AND instr(body, '"irreversible":true'))"#;

/// From a row that starts with `EVENT_COLUMNS`. A long undo or redo comes without its changes.
pub fn event_at(row: &Row) -> rusqlite::Result<Event> {
    // To find the kind in the JSON, serde would first copy all of it into a tree.
    let body = match row.get_ref(4)?.as_str()? {
        "write" => Body::Write(from_json(row, 3)?),
        "undo" => Body::Undo(from_json(row, 3)?),
        "redo" => Body::Redo(from_json(row, 3)?),
        _ => from_json(row, 3)?,
    };
    Ok(Event {
        seq: row.get::<_, i64>(0)?.cast_unsigned(),
        time: row.get_ref(1)?.as_str()?.parse().map_err(damaged)?,
        call: row.get::<_, Option<u32>>(2)?.map(CallId),
        body,
    })
}

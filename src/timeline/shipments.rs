//! How far each collector has received each session.

use rusqlite::params;

use super::database::Db;
use crate::error::Result;
use crate::event::SessionId;

pub struct ShipmentTable<'a> {
    pub(super) db: &'a Db,
}

impl ShipmentTable<'_> {
    /// Notes how far a collector has taken a session. 0 enrols it.
    pub fn set_shipped(&self, endpoint: &str, session: &SessionId, seq: u64) -> Result<()> {
        let upsert = "INSERT INTO shipments VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET seq = max(seq, excluded.seq)";
        self.db.write(|db| {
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
        self.db.read(|db| {
            db.prepare_cached(query)?
                .query_map([endpoint], read)?
                .collect()
        })
    }
}

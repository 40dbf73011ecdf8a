//! Moves events from a log to the database, where they are chained and signed.
//!
//! Any process may do so for any session. How far a log is indexed is saved in the same transaction as its
//! events, so each is stored exactly once, whoever is killed and when.

use std::io;

use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, params};
use serde::{Deserialize, Serialize};

use super::record::{EventText, Record};
use super::segments::{Position, Segments};
use crate::error::{Context, Error, Result};
use crate::event::{Body, CallId, Finding, SessionId, Severity};
use crate::timeline::chain::{self, LedgerAction};
use crate::timeline::{Store, frames};

/// One transaction takes about this much of a log, so that other processes get their turn.
const BATCH_BYTES: u64 = 1 << 20;

/// What recovery did for a session that died.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Recovered {
    /// How many events it added to the chain.
    pub events: u64,
    /// The size of what it could not read at the log's end.
    pub torn_bytes: u64,
}

struct Batch {
    records: Vec<Record>,
    from: Position,
    to: Position,
}

/// None once recovery has sealed the log.
fn position(db: &Connection, session: &SessionId) -> rusqlite::Result<Option<Position>> {
    let query = "SELECT segment, offset, is_sealed FROM logs WHERE session = ?";
    let row: Option<(u32, i64, bool)> = db
        .prepare_cached(query)?
        .query_row([&session.0], |row| row.try_into())
        .optional()?;
    let (segment, offset, is_sealed) = row.unwrap_or_default();
    let offset = offset.cast_unsigned();
    Ok((!is_sealed).then_some(Position { segment, offset }))
}

fn read_batch(segments: &Segments, from: Position) -> io::Result<Batch> {
    // Listed first: a segment is complete once there is a later one.
    let later = segments.numbers().split_off(&(from.segment + 1));
    let mut batch = Batch {
        records: Vec::new(),
        from,
        to: from,
    };
    match segments.open_at(from) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {}
        file => {
            let mut file = file?;
            while let Some(payload) = frames::read(&mut file)? {
                batch.to.offset += (frames::HEADER_BYTES + payload.len()) as u64;
                if Record::is_indexed(&payload) {
                    batch.records.extend(Record::parse(&payload));
                }
                if batch.to.offset - from.offset >= BATCH_BYTES {
                    return Ok(batch);
                }
            }
            let length = file.get_ref().metadata()?.len();
            if !later.is_empty() && batch.to.offset < length {
                batch.records.push(gap(length - batch.to.offset)?);
            }
        }
    }
    if let Some(&segment) = later.first() {
        batch.to = Position { segment, offset: 0 };
    }
    Ok(batch)
}

/// Stands for the part of a complete segment that cannot be read.
fn gap(bytes: u64) -> io::Result<Record> {
    let detail =
        "part of the session's log was damaged before it was indexed, so events are missing";
    let evidence = vec![format!("{bytes} bytes could not be read")];
    let finding = Finding::new("damaged-log", Severity::High, detail, evidence);
    let event = EventText::new(Timestamp::now(), None, &Body::Finding(finding))?;
    Ok(Record::Event(event))
}

impl Store {
    pub fn log_of(&self, session: &SessionId) -> Segments {
        Segments::of(&self.folder, session)
    }

    /// Indexes all that the session has logged so far.
    pub fn index(&self, session: &SessionId) -> Result<()> {
        self.index_with(session, |change| self.db.transact(change).map(Some))
            .map(drop)
    }

    /// The same, but false if another process keeps the database locked.
    pub fn index_unless_busy(&self, session: &SessionId) -> Result<bool> {
        self.index_with(session, |change| self.db.transact_unless_busy(change))
    }

    /// Indexes the log of every session, for a command that reads them all.
    pub fn index_all(&self) -> Result<()> {
        for session in Segments::sessions(&self.folder) {
            self.index(&session)?;
        }
        Ok(())
    }

    /// The same, as far as that takes no waiting. What fails is met again by whoever needs those events.
    pub fn index_all_unless_busy(&self) {
        for session in Segments::sessions(&self.folder) {
            if matches!(self.index_unless_busy(&session), Ok(false)) {
                return;
            }
        }
    }

    fn index_with(
        &self,
        session: &SessionId,
        transact: impl Fn(&dyn Fn(&Connection) -> rusqlite::Result<()>) -> Result<Option<()>>,
    ) -> Result<bool> {
        let segments = self.log_of(session);
        let Some(end) = segments.end() else {
            return Ok(true);
        };
        loop {
            let from = self.db.read(|db| position(db, session))?;
            let Some(from) = from.filter(|from| *from < end) else {
                return Ok(true);
            };
            let step = format_args!("cannot read the log of session {session}");
            let batch = read_batch(&segments, from).context(step)?;
            if batch.to == from {
                return Ok(true);
            }
            if transact(&|db| self.insert_batch(db, session, &batch))?.is_none() {
                return Ok(false);
            }
            if batch.to.segment > from.segment {
                segments.remove_before(batch.to.segment);
            }
        }
    }

    fn insert_batch(
        &self,
        db: &Connection,
        session: &SessionId,
        batch: &Batch,
    ) -> rusqlite::Result<()> {
        // Another process has been quicker.
        if position(db, session)? != Some(batch.from) {
            return Ok(());
        }
        let mut events = Vec::new();
        for record in &batch.records {
            match record {
                Record::Beginning(beginning) => self.insert_session(db, session, beginning)?,
                Record::Event(event) => events.push(event),
                _ => {}
            }
        }
        self.update_usage(db)?;
        self.insert_events(db, session, events)?;
        let Position { segment, offset } = batch.to;
        db.prepare_cached("INSERT OR REPLACE INTO logs VALUES (?, ?, ?, FALSE)")?
            .execute(params![session.0, segment, offset.cast_signed()])?;
        Ok(())
    }

    /// The bytes at the log's end that are no record.
    fn unindexed_bytes(&self, session: &SessionId) -> Result<u64> {
        let indexed = self.db.read(|db| position(db, session))?;
        let both = self.log_of(session).end().zip(indexed);
        Ok(both.map_or(0, |(end, indexed)| {
            end.offset.saturating_sub(indexed.offset)
        }))
    }

    /// Indexes the rest of a log that takes no more records, and deletes it.
    pub(in crate::timeline) fn finish_log(&self, session: &SessionId) -> Result<()> {
        self.index(session)?;
        if self.unindexed_bytes(session)? > 0 {
            return Err(
                Error::new(format!("the log of session {session} is damaged"))
                    .hint("`chiton log` recovers what comes before the damage; check the disk"),
            );
        }
        self.recovery_files(session).remove();
        Ok(())
    }

    /// Whether recovery has finished with the session's log, though its files may still be there.
    pub fn is_sealed(&self, session: &SessionId) -> Result<bool> {
        self.db.read(|db| Ok(position(db, session)?.is_none()))
    }

    /// Ends the record of a session that died: its log is indexed, and `found` is what recovery adds to it. The
    /// ledger then says so. `signed` is how many events it had before recovery began.
    pub fn seal(
        &self,
        session: &SessionId,
        signed: u64,
        found: &[(Option<CallId>, Body)],
    ) -> Result<()> {
        let torn_bytes = self.unindexed_bytes(session)?;
        let has_crashed = self.exit_status(session)?.is_none();
        let found = EventText::all_now(found)?;
        self.db.transact(|db| {
            self.update_usage(db)?;
            self.insert_events(db, session, &found)?;
            db.execute("DELETE FROM open_writes WHERE session = ?", [&session.0])?;
            let sealed = "INSERT OR REPLACE INTO logs VALUES (?, 0, 0, TRUE)";
            db.execute(sealed, [&session.0])?;
            if has_crashed && chain::digest(db, session)?.is_some() {
                let length = chain::Head::read(db, &session.0)?.unwrap_or_default().seq;
                let events = length.saturating_sub(signed);
                let details = serde_json::json!({"recovered": Recovered { events, torn_bytes }});
                chain::add_to_ledger_with(
                    db,
                    &self.key,
                    session,
                    LedgerAction::Recovered,
                    details,
                )?;
            }
            Ok(())
        })
    }
}

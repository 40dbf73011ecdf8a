//! Checks the store, or an export, against its chains and signatures.

use std::collections::{BTreeMap, HashSet};
use std::io::{BufRead, Read};

use jiff::Timestamp;
use rusqlite::Connection;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::chain::{self, COLUMNS, Entry, Head, LEDGER, Seal};
use super::checker::{Checker, Damage, Fault, repeats_a_key};
use super::{Store, from_json};
use crate::error::{Context, Error, Result};
use crate::event::{BlobId, SessionId};

const MAX_LINE_BYTES: u64 = 256 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    Ended,
    Running,
    /// It has no end, and all that was signed is there.
    Crashed,
    /// By `gc` or `delete`.
    Deleted,
    Damaged,
}

#[derive(Debug, Serialize)]
pub struct Report {
    /// None for the list of sessions itself.
    pub session: Option<SessionId>,
    pub standing: Standing,
    pub events: u64,
    /// When it was deleted, or when it was given its chain if that was not as it ran.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub since: Option<Timestamp>,
    pub key: String,
    pub faults: Vec<Fault>,
}

#[derive(Deserialize)]
struct Listed {
    kind: Entry,
    session: SessionId,
    time: Timestamp,
    digest: Option<String>,
}

fn report(
    session: Option<SessionId>,
    mut checker: Checker,
    head: Option<Head>,
    key: String,
    is_running: bool,
) -> Report {
    let chain = session.as_ref().map_or(LEDGER, |session| &session.0);
    let signed = head.as_ref().filter(|head| head.is_signed_by(&key, chain));
    match (&head, signed) {
        (None, _) if checker.count == 0 => {}
        (None, _) => checker.fault(
            Damage::CutOff,
            None,
            "its signed end is gone, so events may have been cut off",
        ),
        (Some(_), None) => checker.fault(
            Damage::Signature,
            None,
            "its end is not signed by this key: the key is another, or the record is forged",
        ),
        _ => {}
    }
    let events = checker.count;
    let has_ended = checker.has_ended || session.is_none();
    let faults = checker.finish(signed);
    let standing = match () {
        () if !faults.is_empty() => Standing::Damaged,
        () if has_ended => Standing::Ended,
        () if is_running => Standing::Running,
        () => Standing::Crashed,
    };
    Report {
        session,
        standing,
        events,
        since: None,
        key,
        faults,
    }
}

fn blobs_in(value: &Value, found: &mut Vec<BlobId>) {
    found.extend(value["blob"].as_str().map(|id| BlobId(id.into())));
    let fields = value
        .as_object()
        .into_iter()
        .flat_map(|fields| fields.values());
    for value in fields.chain(value.as_array().into_iter().flatten()) {
        blobs_in(value, found);
    }
}

impl Store {
    pub fn public_key(&self) -> String {
        self.key.public()
    }

    /// A report on each session whose id starts so, and on the list of sessions if that is damaged.
    pub fn verify(&self, start: &str) -> Result<Vec<Report>> {
        let mut reports = self.verify_snapshot(start)?;
        for Report {
            session, standing, ..
        } in &mut reports
        {
            if let (Some(id), Standing::Crashed) = (session, *standing)
                && self.exit_status(id)?.is_some()
            {
                *standing = Standing::Running;
            }
        }
        Ok(reports)
    }

    /// One snapshot, as sessions may be running.
    fn verify_snapshot(&self, start: &str) -> Result<Vec<Report>> {
        self.with(|db| {
            let tx = db.transaction()?;
            let (ledger, mut listed) = self.verify_ledger(&tx)?;
            let mut present =
                tx.prepare("SELECT id FROM sessions UNION SELECT DISTINCT session FROM events")?;
            for session in present.query_map([], |row| row.get::<_, String>(0))? {
                listed.entry(session?).or_default();
            }
            let mut listed = listed
                .into_iter()
                .filter(|(id, _)| id.starts_with(start))
                .collect::<Vec<_>>();
            listed.sort_by_key(|(_, entries)| entries.first().map(|entry| entry.time));
            let mut sound_blobs = HashSet::new();
            let sessions = listed.into_iter().map(|(id, entries)| {
                self.verify_session(&tx, SessionId(id), &entries, &mut sound_blobs)
            });
            Some(ledger)
                .filter(|ledger| !ledger.faults.is_empty())
                .map(Ok)
                .into_iter()
                .chain(sessions)
                .collect()
        })
    }

    fn verify_ledger(
        &self,
        db: &Connection,
    ) -> rusqlite::Result<(Report, BTreeMap<String, Vec<Listed>>)> {
        let mut checker = Checker::default();
        let mut listed = BTreeMap::<_, Vec<_>>::new();
        let mut entries = db.prepare("SELECT seq, body, hash FROM ledger ORDER BY seq")?;
        let mut rows = entries.query([])?;
        while let Some(row) = rows.next()? {
            let mut record: serde_json::Map<_, _> = from_json(row, 1).unwrap_or_default();
            record.insert(
                "hash".into(),
                row.get::<_, String>(2).unwrap_or_default().into(),
            );
            let record = Value::from(record);
            if let Ok(entry) = Listed::deserialize(&record) {
                listed
                    .entry(entry.session.0.clone())
                    .or_default()
                    .push(entry);
            }
            checker.add(row.get::<_, i64>(0)?.cast_unsigned(), record);
        }
        Ok((
            report(
                None,
                checker,
                Head::read(db, LEDGER)?,
                self.public_key(),
                false,
            ),
            listed,
        ))
    }

    fn verify_session(
        &self,
        db: &Connection,
        id: SessionId,
        entries: &[Listed],
        sound_blobs: &mut HashSet<BlobId>,
    ) -> rusqlite::Result<Report> {
        let mut checker = Checker::default();
        let mut events = db.prepare(&format!(
            "SELECT {COLUMNS}, kind FROM events WHERE session = ? ORDER BY seq"
        ))?;
        let mut rows = events.query([&id.0])?;
        while let Some(row) = rows.next()? {
            let seq = row.get::<_, i64>(1).unwrap_or_default().cast_unsigned();
            let body: String = row.get(4).unwrap_or_default();
            // Only an export has seals, and they are not hashed.
            let is_plain = |body_value: Value| {
                !repeats_a_key(body.as_bytes(), &body_value) && body_value.get("seal").is_none()
            };
            let is_sound = |record: &Value| {
                row.get::<_, String>(6)
                    .is_ok_and(|kind| record["kind"] == kind)
                    && body.parse().is_ok_and(is_plain)
            };
            let unreadable = || serde_json::json!({"hash": row.get::<_, String>(5).ok()});
            let record = chain::record(row)
                .ok()
                .filter(is_sound)
                .unwrap_or_else(unreadable);
            let mut blobs = Vec::new();
            if ["write", "undo", "redo"]
                .iter()
                .any(|kind| record["kind"] == *kind)
            {
                blobs_in(&record, &mut blobs);
            }
            for blob in blobs {
                let is_known = sound_blobs.contains(&blob);
                match if is_known {
                    Ok(())
                } else {
                    self.blobs.copy(&blob, std::io::sink())
                } {
                    Ok(()) => drop(sound_blobs.insert(blob)),
                    Err(error) => checker.fault(
                        Damage::Blob,
                        Some(seq),
                        format!("event {seq}: {}", error.cause),
                    ),
                }
            }
            checker.add(seq, record);
        }
        let digest = chain::digest(db, &id)?;
        let last = entries.last();
        let is_deleted = last.is_some_and(|entry| entry.kind == Entry::Deleted);
        let head = Head::read(db, &id.0).unwrap_or(Some(Head::default()));
        match (last, &digest) {
            (Some(_), None) if is_deleted && checker.count == 0 => {}
            (Some(_), None) if !is_deleted => checker.fault(
                Damage::Missing,
                None,
                "it is missing, and chiton did not delete it",
            ),
            (Some(entry), Some(_)) if !is_deleted && entry.digest != digest => checker.fault(
                Damage::Edited,
                None,
                "its start, workspace or command is not as it was recorded",
            ),
            (Some(_), Some(_)) if !is_deleted && head.is_none() && checker.count == 0 => {
                checker.fault(Damage::CutOff, None, "all of its events are gone");
            }
            (Some(_), _) if !is_deleted => {}
            _ => checker.fault(
                Damage::Added,
                None,
                "the signed list of sessions does not have it",
            ),
        }
        let is_running = self.is_held(&id);
        let mut report = report(Some(id), checker, head, self.public_key(), is_running);
        report.since = last
            .filter(|entry| entry.kind != Entry::Created)
            .map(|entry| entry.time);
        report.standing = if is_deleted && report.faults.is_empty() {
            Standing::Deleted
        } else {
            report.standing
        };
        Ok(report)
    }
}

/// Checks lines of `export --format jsonl` or `log --json`, of any number of sessions. With no key, each
/// session's own is taken at its word.
pub fn verify_export(mut lines: impl BufRead, key: Option<&str>) -> Result<Vec<Report>> {
    let mut sessions = BTreeMap::<String, Vec<(u64, Value)>>::new();
    for number in 1.. {
        let mut line = Vec::new();
        if lines
            .by_ref()
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut line)
            .context("cannot read the export")?
            == 0
        {
            break;
        }
        if line.trim_ascii().is_empty() {
            continue;
        }
        let record: Value = serde_json::from_slice(&line).unwrap_or_default();
        let (session, seq) = record["session"]
            .as_str()
            .zip(record["seq"].as_u64())
            .ok_or_else(|| {
                Error::new(format!(
                    "line {number} is no event: the file is damaged, or is no export"
                ))
                .hint("check a file that `chiton export --format jsonl` wrote")
            })?;
        let unreadable = || serde_json::json!({"hash": record["hash"], "seal": record["seal"]});
        let stand_in = repeats_a_key(&line, &record).then(unreadable);
        sessions
            .entry(session.into())
            .or_default()
            .push((seq, stand_in.unwrap_or(record)));
    }
    let check = |(id, mut records): (String, Vec<(u64, Value)>)| {
        let mut checker = Checker::default();
        if let Some(pair) = records.windows(2).find(|pair| pair[0].0 > pair[1].0) {
            checker.fault(
                Damage::Reordered,
                Some(pair[0].0),
                format!("event {} comes before event {}", pair[0].0, pair[1].0),
            );
        }
        records.sort_by_key(|(seq, _)| *seq);
        let mut heads = Vec::new();
        for (seq, record) in records
            .iter()
            .filter(|(_, record)| !record["seal"].is_null())
        {
            let hash = record["hash"].as_str().unwrap_or_default().into();
            match Seal::deserialize(&record["seal"]) {
                Ok(Seal { key, signature }) => heads.push((
                    key,
                    Head {
                        seq: *seq,
                        hash,
                        signature,
                    },
                )),
                Err(_) => checker.fault(
                    Damage::Edited,
                    Some(*seq),
                    format!("event {seq} has a false seal"),
                ),
            }
        }
        let (named, head) = heads.pop().unzip();
        let signer = key.map(String::from).or(named).unwrap_or_default();
        // `log --follow` seals each page.
        for (_, Head { seq, .. }) in heads
            .iter()
            .filter(|(key, head)| *key != signer || !head.is_signed_by(key, &id))
        {
            checker.fault(
                Damage::Signature,
                Some(*seq),
                format!("event {seq} has a seal that is not this key's"),
            );
        }
        for (seq, record) in records {
            checker.add(seq, record);
        }
        report(Some(SessionId(id)), checker, head, signer, false)
    };
    Ok(sessions.into_iter().map(check).collect())
}

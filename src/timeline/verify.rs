//! Checks the store, or an export, against its chains and signatures.

use std::collections::{BTreeMap, HashSet};
use std::io::BufRead;

use jiff::Timestamp;
use rusqlite::Connection;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Store;
use super::blobs::Blobs;
use super::chain::{self, COLUMNS, Head, LEDGER, LedgerAction, Seal};
use super::checker::{Checker, Damage, Fault, repeats_a_key};
use super::database::from_json;
use super::export::{Line, read_export};
use super::log::Recovered;
use super::parts::Parts;
use super::records::restore_seq;
use crate::error::Result;
use crate::event::{BlobId, SessionId};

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
    /// Set once recovery has sealed a session that crashed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recovered: Option<Recovered>,
    pub key: String,
    pub faults: Vec<Fault>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub signed_answers: Vec<super::signed_answers::SignedAnswer>,
}

#[derive(Deserialize)]
struct LedgerEntry {
    kind: LedgerAction,
    session: SessionId,
    time: Timestamp,
    digest: Option<String>,
    recovered: Option<Recovered>,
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
    let signed_answers = std::mem::take(&mut checker.answers.sound);
    let faults = checker.finish(signed);
    let standing = if !faults.is_empty() {
        Standing::Damaged
    } else if has_ended {
        Standing::Ended
    } else if is_running {
        Standing::Running
    } else {
        Standing::Crashed
    };
    Report {
        signed_answers,
        session,
        standing,
        events,
        since: None,
        recovered: None,
        key,
        faults,
    }
}

fn blobs_in(value: &Value, found: &mut Vec<BlobId>) {
    if let Some(id) = value["blob"].as_str() {
        found.push(BlobId::from_hex(id));
    }
    let fields = value
        .as_object()
        .into_iter()
        .flat_map(|fields| fields.values());
    for value in fields.chain(value.as_array().into_iter().flatten()) {
        blobs_in(value, found);
    }
}

/// A report on each session whose id starts so, and on the list of sessions if that is damaged.
pub fn verify_store(store: &Store, start: &str) -> Result<Vec<Report>> {
    let mut reports = verify_snapshot(store, start)?;
    for Report {
        session, standing, ..
    } in &mut reports
    {
        if let (Some(id), Standing::Crashed) = (session, *standing)
            && store.exit_status(id)?.is_some()
        {
            *standing = Standing::Running;
        }
    }
    Ok(reports)
}

/// One snapshot, as sessions may be running.
fn verify_snapshot(store: &Store, start: &str) -> Result<Vec<Report>> {
    store.db.read(|db| {
        let tx = db.transaction()?;
        let (ledger, mut listed) = verify_ledger(store, &tx)?;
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
        let mut reports = Vec::new();
        if !ledger.faults.is_empty() {
            reports.push(ledger);
        }
        for (id, entries) in listed {
            reports.push(verify_session(
                store,
                &tx,
                SessionId(id),
                &entries,
                &mut sound_blobs,
            )?);
        }
        Ok(reports)
    })
}

fn verify_ledger(
    store: &Store,
    db: &Connection,
) -> rusqlite::Result<(Report, BTreeMap<String, Vec<LedgerEntry>>)> {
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
        if let Ok(entry) = LedgerEntry::deserialize(&record) {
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
            store.public_key(),
            false,
        ),
        listed,
    ))
}

fn verify_session(
    store: &Store,
    db: &Connection,
    id: SessionId,
    entries: &[LedgerEntry],
    sound_blobs: &mut HashSet<BlobId>,
) -> rusqlite::Result<Report> {
    let mut checker = Checker::default();
    // The events of a deletion that was cut short count as gone. If the ledger lacks that deletion, that is a fault.
    let mut events = db.prepare(&format!(
        "SELECT {COLUMNS}, kind FROM events
         WHERE session = ?1 AND ?1 NOT IN (SELECT session FROM deletions) ORDER BY seq"
    ))?;
    let mut rows = events.query([&id.0])?;
    while let Some(row) = rows.next()? {
        let seq = row.get::<_, i64>(1).unwrap_or_default().cast_unsigned();
        let record = read_record(row);
        check_blobs(&store.blobs, seq, &record, sound_blobs, &mut checker);
        if restore_seq(&record).is_none() {
            checker.add(seq, record);
            continue;
        }
        let parts = Parts::of(db, &id, seq);
        for text in parts.texts().map_while(Result::ok) {
            let changes = text.parse::<Value>().unwrap_or_default();
            let part = serde_json::json!({"kind": "undo", "changes": changes});
            check_blobs(&store.blobs, seq, &part, sound_blobs, &mut checker);
        }
        // Parts that cannot be read give no hash, so the chain breaks there.
        checker.add_hashed_by(seq, record, |previous, record| {
            parts
                .link(previous, &record.to_string())
                .unwrap_or("unreadable".into())
        });
    }
    let digest = chain::digest(db, &id)?;
    let last = entries.last();
    let is_deleted = last.is_some_and(|entry| entry.kind == LedgerAction::Deleted);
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
    let is_running = store.is_held(&id);
    let mut report = report(Some(id), checker, head, store.public_key(), is_running);
    report.since = entries
        .iter()
        .rfind(|entry| matches!(entry.kind, LedgerAction::Sealed | LedgerAction::Deleted))
        .map(|entry| entry.time);
    report.recovered = last.and_then(|entry| entry.recovered);
    if is_deleted && report.faults.is_empty() {
        report.standing = Standing::Deleted;
    }
    Ok(report)
}

/// The event in a row of `COLUMNS` and `kind`. If the row is malformed, only its hash is kept, so that the chain
/// breaks there and nowhere else.
fn read_record(row: &rusqlite::Row) -> Value {
    let body: String = row.get(4).unwrap_or_default();
    // Only an export has seals, and they are not hashed.
    let is_plain =
        |parsed: Value| !repeats_a_key(body.as_bytes(), &parsed) && parsed.get("seal").is_none();
    if let Ok(record) = chain::record(row)
        && row
            .get::<_, String>(6)
            .is_ok_and(|kind| record["kind"] == kind)
        && body.parse().is_ok_and(is_plain)
    {
        return record;
    }
    serde_json::json!({"hash": row.get::<_, String>(5).ok()})
}

/// Reads each blob that an event refers to, unless it is already known to be `sound`.
fn check_blobs(
    blobs: &Blobs,
    seq: u64,
    record: &Value,
    sound: &mut HashSet<BlobId>,
    checker: &mut Checker,
) {
    if !matches!(record["kind"].as_str(), Some("write" | "undo" | "redo")) {
        return;
    }
    let mut ids = Vec::new();
    blobs_in(record, &mut ids);
    for id in ids {
        if sound.contains(&id) {
            continue;
        }
        match blobs.copy(&id, std::io::sink()) {
            Ok(()) => {
                sound.insert(id);
            }
            Err(error) => checker.fault(
                Damage::Blob,
                Some(seq),
                format!("event {seq}: {}", error.cause),
            ),
        }
    }
}

/// Checks lines of `export --format jsonl` or `log --json`, of any number of sessions. With no key, each
/// session's own is taken at its word.
pub fn verify_export(lines: impl BufRead, key: Option<&str>) -> Result<Vec<Report>> {
    let sessions = read_export(lines)?.into_iter();
    Ok(sessions
        .map(|(id, records)| verify_exported_session(id, records, key))
        .collect())
}

fn verify_exported_session(id: String, mut lines: Vec<Line>, key: Option<&str>) -> Report {
    let mut checker = Checker::default();
    if let Some([first, second]) = lines.windows(2).find(|pair| pair[0].seq > pair[1].seq) {
        checker.fault(
            Damage::Reordered,
            Some(first.seq),
            format!("event {} comes before event {}", first.seq, second.seq),
        );
        lines.sort_by_key(|line| line.seq);
    }
    let mut heads = Vec::new();
    for line in &lines {
        let Some(seal) = line.seal.as_deref() else {
            continue;
        };
        let seq = line.seq;
        match Seal::deserialize(seal) {
            Ok(Seal { key, signature }) => heads.push((
                key,
                Head {
                    seq,
                    hash: line.hash(),
                    signature,
                },
            )),
            Err(_) => checker.fault(
                Damage::Edited,
                Some(seq),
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
    for line in lines {
        line.add_to(&mut checker);
    }
    report(Some(SessionId(id)), checker, head, signer, false)
}

//! Deletes sessions, and the content that nothing refers to.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, SystemTime};

use jiff::{SignedDuration, Timestamp};
use rusqlite::OptionalExtension;

use super::chain::{self, LedgerAction};
use super::database::damaged;
use super::{SessionInfo, Store};
use crate::error::{Context, Error, Result};
use crate::event::{BlobId, FilePath, SessionId};

/// File times lag the clock by up to a tick.
const CLOCK_SLACK: Duration = Duration::from_millis(25);

/// Its content stays until `sweep`.
pub fn delete_session(store: &Store, session: &SessionId) -> Result<()> {
    let _claim = store
        .claim(session)?
        .ok_or_else(|| Error::new(format!("session {session} is running")).hint("end it first"))?;
    let query = "SELECT workspace FROM sessions WHERE id = ?";
    let workspace: Option<String> = store.db.read(|db| {
        db.query_row(query, [&session.0], |row| row.get(0))
            .optional()
    })?;
    // A session that is starting has no row yet, and may be using the baseline.
    let baseline = workspace.and_then(|workspace| {
        store
            .baselines()
            .lock_file(&FilePath::decode(&workspace))
            .ok()
    });
    let is_baseline_idle = baseline
        .as_ref()
        .is_some_and(|file| file.try_lock().is_ok());
    store
        .db
        .write(|db| delete_rows(db, &store.key, session, is_baseline_idle))?;
    store.recovery_files(session).remove();
    let run_files =
        ["lock", "token", "sock"].map(|kind| store.run_folder().join(format!("{session}.{kind}")));
    // Not every session has each of these.
    for file in run_files.into_iter().chain([store.recording(session)]) {
        let _ = std::fs::remove_file(file);
    }
    Ok(())
}

fn delete_rows(
    db: &mut rusqlite::Connection,
    key: &chain::Key,
    session: &SessionId,
    is_baseline_idle: bool,
) -> rusqlite::Result<()> {
    const LAST_OF_ITS_WORKSPACE: &str =
        "SELECT workspace FROM sessions GROUP BY workspace HAVING count(*) = 1 AND min(id) = ?";
    db.pragma_update(None, "secure_delete", true)?;
    let tx = db.transaction_with_behavior(rusqlite::TransactionBehavior::Immediate)?;
    chain::add_to_ledger(&tx, key, session, LedgerAction::Deleted)?;
    if is_baseline_idle {
        tx.execute(
            &format!("DELETE FROM baselines WHERE workspace IN ({LAST_OF_ITS_WORKSPACE})"),
            [&session.0],
        )?;
    }
    for rows in [
        "scanning WHERE session",
        "heads WHERE chain",
        "shipments WHERE session",
        "events WHERE session",
        "open_writes WHERE session",
        "restores WHERE session",
        "notices WHERE session",
        "sessions WHERE id",
    ] {
        tx.execute(&format!("DELETE FROM {rows} = ?"), [&session.0])?;
    }
    tx.commit()
}

/// The blobs that each session refers to. Those of forks and baselines are under an empty id.
fn references(store: &Store) -> Result<HashMap<String, HashSet<BlobId>>> {
    const QUERY: &str = "
        SELECT owner, value FROM (
            SELECT session AS owner, body FROM events WHERE kind IN ('write', 'undo', 'redo')
            UNION ALL SELECT session, before FROM open_writes
            UNION ALL SELECT session, body FROM restores
            UNION ALL SELECT '', base FROM forks
            UNION ALL SELECT '', state FROM baselines
        ), json_tree(body) WHERE key = 'blob' AND type = 'text'";
    store.db.read(|db| {
        let mut found = HashMap::<_, HashSet<_>>::new();
        for row in db
            .prepare(QUERY)?
            .query_map([], |row| Ok((row.get(0)?, row.get::<_, BlobId>(1)?)))?
        {
            let (owner, blob) = row?;
            found.entry(owner).or_default().insert(blob);
        }
        Ok(found)
    })
}

/// The sessions to delete: the oldest, until the rest are young enough and fit in `max_bytes`.
///
/// These always stay: the newest, those that run or await recovery, and those of a fork that still exists.
/// One that a collector has yet to receive stays until it is too old.
pub fn expendable(
    store: &Store,
    max_age: SignedDuration,
    max_bytes: u64,
) -> Result<Vec<SessionInfo>> {
    let mut sizes: HashMap<_, _> = store
        .blobs
        .list()
        .into_iter()
        .filter_map(|blob| Some((blob.id?, blob.bytes)))
        .collect();
    let references = references(store)?;
    let mut sessions = store.sessions()?;
    let mut total = 0;
    let newest = sessions.first().map(|session| session.id.clone());
    let unshipped = store.shipments().unshipped(None)?;
    let unfinished = store.unfinished_sessions()?;
    sessions.retain(|session| {
        let blobs = references
            .get(&session.id.0)
            .into_iter()
            .flatten()
            .filter_map(|blob| sizes.remove(blob));
        total += blobs.sum::<u64>()
            + store
                .recording(&session.id)
                .metadata()
                .map_or(0, |file| file.len());
        let is_over = total > max_bytes && !unshipped.iter().any(|(id, _)| *id == session.id)
            || Timestamp::now().duration_since(session.started) > max_age;
        is_over
            && !session.running
            && !unfinished.contains(&session.id)
            && session.fork_of.is_none()
            && Some(&session.id) != newest.as_ref()
    });
    Ok(sessions)
}

/// Deletes the blobs that nothing refers to, compresses the rest, and returns the bytes that are left.
pub fn sweep(store: &Store) -> Result<u64> {
    store.blobs.gc_guard.release();
    std::thread::sleep(CLOCK_SLACK * 2);
    let now = SystemTime::now();
    // Work in progress may be about to refer to anything that it has touched.
    let guarded_since = store.blobs.gc_guard.oldest();
    let unfinished = store.unfinished_sessions()?;
    let is_at_work = |session: &SessionInfo| session.running || unfinished.contains(&session.id);
    let running = store
        .sessions()?
        .into_iter()
        .filter(is_at_work)
        .map(|session| {
            SystemTime::UNIX_EPOCH
                + Duration::from_millis(session.started.as_millisecond().cast_unsigned())
        });
    let idle_since = running.chain(guarded_since).fold(now, SystemTime::min) - CLOCK_SLACK;
    let used: HashSet<BlobId> = references(store)?.into_values().flatten().collect();
    for blob in store.blobs.list() {
        if blob.id.as_ref().is_some_and(|id| used.contains(id)) {
            store
                .blobs
                .compress_if_raw(&blob)
                .context("cannot compress the store")?;
        } else {
            store.blobs.remove_if_idle(&blob, idle_since);
        }
    }
    let left: u64 = store.blobs.list().iter().map(|blob| blob.bytes).sum();
    store
        .blobs
        .uncounted
        .store(0, std::sync::atomic::Ordering::Relaxed);
    store.db.write(|db| {
        db.execute(
            "UPDATE usage SET bytes = ?, swept = ?",
            (left.cast_signed(), Timestamp::now().to_string()),
        )?;
        db.execute_batch("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)")
    })?;
    Ok(left)
}

pub fn last_swept(store: &Store) -> Result<Timestamp> {
    store.db.read(|db| {
        db.query_row("SELECT swept FROM usage", [], |row| {
            row.get::<_, String>(0)?.parse().map_err(damaged)
        })
    })
}

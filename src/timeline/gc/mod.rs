//! Deletes sessions, and the content that nothing refers to.

mod delete;
mod references;

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use jiff::{SignedDuration, Timestamp};

pub use self::delete::delete_session;

use super::blobs::{Sizes, Sweeper};
use super::database::damaged;
use super::disk::blocks_under;
use super::{SessionInfo, Store, ballast};
use crate::error::Result;

/// File times lag the clock by up to a tick.
const CLOCK_SLACK: Duration = Duration::from_millis(25);
/// Lineage is pruned in one transaction. With less room than this, the database is shrunk first.
const ROOM_TO_PRUNE: u64 = 64 << 20;

/// Shares out the database's pages among the sessions, by the size of their events.
fn database_shares(store: &Store) -> Result<HashMap<String, u64>> {
    const PAGES: &str = "SELECT (page_count - freelist_count) * page_size
        FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
    // The constant stands for the other columns and the indexes.
    const EVENTS: &str =
        "SELECT session, sum(octet_length(body) + 200) FROM events GROUP BY session";
    store.db.read(|db| {
        let bytes: f64 = db.query_row(PAGES, [], |row| row.get(0))?;
        let weights: Vec<(String, f64)> = db
            .prepare(EVENTS)?
            .query_map([], |row| row.try_into())?
            .collect::<Result<_, _>>()?;
        let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
        let share = |(session, weight)| (session, (bytes * weight / total) as u64);
        Ok(weights.into_iter().map(share).collect())
    })
}

/// The sessions to delete: the oldest, until the rest are young enough and the store fills at most three
/// quarters of `max_size`. That leaves room for the next session.
///
/// These always stay: the newest, those that run or await recovery, and those of a fork that still exists.
/// One that a collector has yet to receive stays until it is too old.
pub fn expendable(
    store: &Store,
    max_age: SignedDuration,
    max_size: u64,
) -> Result<Vec<SessionInfo>> {
    // On a full disk this can fail. Then the content of a crashed session is not counted.
    let _ = store.index_strays();
    let mut sizes = Sizes::of(&store.blobs)?;
    let shares = database_shares(store)?;
    let unshipped = store.shipments().unshipped(None)?;
    let unfinished = store.unfinished_sessions()?;

    let max_bytes = max_size / 4 * 3;
    let mut total = ballast::full_size(max_size) + blocks_under(&store.run_folder());
    total += sizes.claim_all(&references::of_forks(store)?);
    let mut expendable = Vec::new();
    for (newer, session) in store.sessions()?.into_iter().enumerate() {
        total += sizes.claim_all(&references::of_session(store, &session.id)?);
        total += shares.get(&session.id.0).unwrap_or(&0);
        total += blocks_under(&store.recording(&session.id));
        let is_over = total > max_bytes && !unshipped.iter().any(|(id, _)| *id == session.id)
            || Timestamp::now().duration_since(session.started) > max_age;
        let is_needed = newer == 0
            || session.running
            || unfinished.contains(&session.id)
            || session.fork_of.is_some();
        if is_over && !is_needed {
            expendable.push(session);
        }
    }
    Ok(expendable)
}

/// Work in progress may be about to refer to any loose file that it has touched since this time.
fn idle_since(sweeper: &Sweeper) -> SystemTime {
    std::thread::sleep(CLOCK_SLACK * 2);
    let now = SystemTime::now();
    sweeper.guarded_since().map_or(now, |since| since.min(now)) - CLOCK_SLACK
}

/// Deletes what is left of deleted sessions and the content that nothing refers to, and packs the rest.
/// `prune` deletes further rows, once there is room for that.
///
/// False if some such content may be left, as a running process holds its pack or the disk is full.
pub fn sweep(store: &Store, prune: impl FnOnce() -> Result<()>) -> Result<bool> {
    let batches = store.batches();
    let sweeper = Sweeper::new(&store.blobs, &batches)?;
    let idle_since = idle_since(&sweeper);
    // The steps that need the least room on the disk come first, and make room for the others.
    sweeper.sweep_loose(idle_since, || references::all(store))?;
    let finish_rows = || {
        delete::finish_deletions(store, &batches)?;
        sweeper.forget_deleted_packs()
    };
    let is_clean = match sweeper.sweep_packs(|| references::all(store)) {
        Ok(is_clean) => is_clean,
        // If that was for want of room, the rows may make enough.
        Err(_) => {
            finish_rows()?;
            batches.shrink()?;
            sweeper.sweep_packs(|| references::all(store))?
        }
    };
    finish_rows()?;
    if !batches.has_room_for(ROOM_TO_PRUNE) {
        batches.shrink()?;
    }
    prune()?;
    sweeper.pack_loose(idle_since)?;
    let usage = (
        sweeper.count_loose().cast_signed(),
        Timestamp::now().to_string(),
    );
    batches.run(|db| db.execute("UPDATE usage SET bytes = ?, swept = ?", usage))?;
    batches.shrink()?;
    Ok(is_clean)
}

pub fn last_swept(store: &Store) -> Result<Timestamp> {
    store.db.read(|db| {
        db.query_row("SELECT swept FROM usage", [], |row| {
            row.get::<_, String>(0)?.parse().map_err(damaged)
        })
    })
}

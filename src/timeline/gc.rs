//! Deletes sessions, and the content that nothing refers to.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, SystemTime};

use jiff::{SignedDuration, Timestamp};
use rusqlite::OptionalExtension;

use super::{SessionInfo, Store};
use crate::error::{Context, Error, Result};
use crate::event::{BlobId, FilePath, SessionId};

/// File times lag the clock by up to a tick.
const CLOCK_SLACK: Duration = Duration::from_millis(25);

impl Store {
    /// Its content stays until `sweep`.
    pub fn delete_session(&self, session: &SessionId) -> Result<()> {
        let _claim = self.claim(session)?.ok_or_else(|| {
            Error::new(format!("session {session} is running")).hint("end it first")
        })?;
        let query = "SELECT workspace FROM sessions WHERE id = ?";
        let workspace: Option<String> = self.with(|db| {
            db.query_row(query, [&session.0], |row| row.get(0))
                .optional()
        })?;
        // A session that is starting has no row yet, and may be using the baseline.
        let baseline =
            workspace.and_then(|workspace| self.baseline_lock(&FilePath::decode(&workspace)).ok());
        let is_baseline_idle = baseline
            .as_ref()
            .is_some_and(|file| file.try_lock().is_ok());
        self.with(|db| {
            db.pragma_update(None, "secure_delete", true)?;
            let tx = db.transaction_with_behavior(rusqlite::TransactionBehavior::Immediate)?;
            super::chain::enter(&tx, &self.key, session, super::chain::Entry::Deleted)?;
            let last_of_its_workspace =
                "SELECT workspace FROM sessions GROUP BY workspace HAVING count(*) = 1 AND min(id) = ?";
            if is_baseline_idle {
                tx.execute(
                    &format!("DELETE FROM baselines WHERE workspace IN ({last_of_its_workspace})"),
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
        })?;
        self.recovery_files(session).remove();
        let run_files = ["lock", "token", "sock"]
            .map(|kind| self.run_folder().join(format!("{session}.{kind}")));
        // Not every session has each of these.
        for file in run_files.into_iter().chain([self.recording(session)]) {
            drop(std::fs::remove_file(file));
        }
        Ok(())
    }

    /// The blobs that each session refers to. Those of forks and baselines are under an empty id.
    fn references(&self) -> Result<HashMap<String, HashSet<BlobId>>> {
        const QUERY: &str = "
            SELECT owner, value FROM (
                SELECT session AS owner, body FROM events WHERE kind IN ('write', 'undo', 'redo')
                UNION ALL SELECT session, before FROM open_writes
                UNION ALL SELECT session, body FROM restores
                UNION ALL SELECT '', base FROM forks
                UNION ALL SELECT '', state FROM baselines
            ), json_tree(body) WHERE key = 'blob' AND type = 'text'";
        self.with(|db| {
            let mut found = HashMap::<_, HashSet<_>>::new();
            for row in db
                .prepare(QUERY)?
                .query_map([], |row| Ok((row.get(0)?, BlobId(row.get(1)?))))?
            {
                let (owner, blob) = row?;
                found.entry(owner).or_default().insert(blob);
            }
            Ok(found)
        })
    }

    /// The sessions to delete: the oldest, until the rest are young enough and fit in `max_bytes`. The
    /// newest stays, as do those that run or have yet to be recovered, those of a fork that is still there, and until they are too old
    /// those that a collector has yet to take.
    pub fn expendable(&self, max_age: SignedDuration, max_bytes: u64) -> Result<Vec<SessionInfo>> {
        let mut sizes: HashMap<_, _> = self
            .blobs
            .list()
            .into_iter()
            .filter_map(|blob| Some((blob.id?, blob.bytes)))
            .collect();
        let references = self.references()?;
        let mut sessions = self.sessions()?;
        let mut total = 0;
        let newest = sessions.first().map(|session| session.id.clone());
        let unshipped = self.unshipped(None)?;
        let unfinished = self.unfinished_sessions()?;
        sessions.retain(|session| {
            let blobs = references
                .get(&session.id.0)
                .into_iter()
                .flatten()
                .filter_map(|blob| sizes.remove(blob));
            total += blobs.sum::<u64>()
                + self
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
    pub fn sweep(&self) -> Result<u64> {
        self.blobs.pin.release();
        std::thread::sleep(CLOCK_SLACK * 2);
        let now = SystemTime::now();
        // Work in progress may be about to refer to anything that it has touched.
        let pinned = self.blobs.pin.oldest();
        let unfinished = self.unfinished_sessions()?;
        let is_at_work =
            |session: &SessionInfo| session.running || unfinished.contains(&session.id);
        let running = self
            .sessions()?
            .into_iter()
            .filter(is_at_work)
            .map(|session| {
                SystemTime::UNIX_EPOCH
                    + Duration::from_millis(session.started.as_millisecond().cast_unsigned())
            });
        let idle_since = running.chain(pinned).fold(now, SystemTime::min) - CLOCK_SLACK;
        let used: HashSet<BlobId> = self.references()?.into_values().flatten().collect();
        for blob in self.blobs.list() {
            if blob.id.as_ref().is_some_and(|id| used.contains(id)) {
                self.blobs
                    .compress_if_raw(&blob)
                    .context("cannot compress the store")?;
            } else {
                self.blobs.remove_if_idle(&blob, idle_since);
            }
        }
        let left: u64 = self.blobs.list().iter().map(|blob| blob.bytes).sum();
        self.blobs
            .uncounted
            .store(0, std::sync::atomic::Ordering::Relaxed);
        self.with(|db| {
            db.execute(
                "UPDATE usage SET bytes = ?, swept = ?",
                (left.cast_signed(), Timestamp::now().to_string()),
            )?;
            db.execute_batch("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)")
        })?;
        Ok(left)
    }

    pub fn last_swept(&self) -> Result<Timestamp> {
        self.with(|db| {
            db.query_row("SELECT swept FROM usage", [], |row| {
                row.get::<_, String>(0)?.parse().map_err(super::damaged)
            })
        })
    }
}

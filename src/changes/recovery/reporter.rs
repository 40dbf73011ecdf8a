//! The keeper's part in recovery.
//!
//! The keeper outlives chiton, so it knows the moment at which the sandbox ended, and reads the files that the
//! agent was writing. Whatever changes after that moment is the user's.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::os::fd::{AsFd, RawFd};
use std::path::Path;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::outcome::{Outcome, outcome_of, read_notes};
use crate::changes::capture::Snapshotter;
use crate::changes::links::LinkFinder;
use crate::changes::write_log::{Note, WriteState};
use crate::error::{Context, Error, Result};
use crate::event::{FilePath, SessionId};
use crate::os::{self, FileEvent, Probe, WatchEvent, Watches, Writers};
use crate::policy::{Bytes, StoreLimits};
use crate::timeline::{Blobs, RecoveryFiles};

/// How long to wait for a keeper that is still at work.
const KEEPER_PATIENCE: Duration = Duration::from_secs(60);

/// What the keeper needs to know.
#[derive(Serialize, Deserialize)]
pub struct RecoverySpec {
    pub store: FilePath,
    pub session: SessionId,
    pub workspace: FilePath,
    pub max_file_size: u64,
    /// The journal's inotify descriptor, which the keeper inherits.
    pub watches: RawFd,
}

/// What the keeper leaves behind.
#[derive(Serialize, Deserialize)]
pub struct KeeperReport {
    /// By then no process was left in the sandbox.
    pub ended: Timestamp,
    pub outcomes: BTreeMap<FilePath, Outcome>,
}

/// Writes the keeper's report. Recovery waits for as long as this holds the report's lock.
pub struct CrashReporter {
    recovery: RecoverySpec,
    report: File,
    watches: Watches,
}

impl CrashReporter {
    pub fn begin(recovery: RecoverySpec, watches: Watches) -> io::Result<Self> {
        let report = File::create(RecoveryFiles::of(&recovery.store, &recovery.session).report)?;
        report.lock()?;
        Ok(Self {
            recovery,
            report,
            watches,
        })
    }

    /// Call it once no process is left. While chiton lives, it reads the files itself.
    pub fn report(mut self, chiton_is_gone: bool, probe: Probe) -> io::Result<()> {
        let ended = Timestamp::now();
        // It keeps `gc` off the content until the report refers to that.
        let blobs = Blobs::of_store(&self.recovery.store);
        let outcomes = if chiton_is_gone {
            self.read_files(&blobs, ended, probe)
        } else {
            BTreeMap::new()
        };
        self.report
            .write_all(&serde_json::to_vec(&KeeperReport { ended, outcomes })?)
    }

    fn read_files(
        &self,
        blobs: &Blobs,
        ended: Timestamp,
        probe: Probe,
    ) -> BTreeMap<FilePath, Outcome> {
        let RecoverySpec {
            store,
            session,
            workspace,
            max_file_size,
            ..
        } = &self.recovery;
        let links = LinkFinder::new(workspace);
        let limits = StoreLimits {
            max_file_size: Bytes(*max_file_size),
            ..StoreLimits::default()
        };
        let snapshotter = Snapshotter {
            blobs,
            links: &links,
            limits: Some(limits),
        };
        // Recovery meets the same error, and reports it.
        let under_way = RecoveryFiles::of(store, session).log.under_way();
        let notes = read_notes(&under_way.unwrap_or_default());
        let (open, closed): (Vec<_>, Vec<_>) = notes
            .values()
            .partition(|note| matches!(note.progress, WriteState::Open { .. }));

        let mut outcomes = BTreeMap::new();
        let mut may_have_readers = HashSet::new();
        for note in &open {
            let mut outcome = outcome_of(note, &notes, ended, snapshotter);
            let reader = os::open_beneath(&note.path, OFlags::NOFOLLOW | OFlags::NONBLOCK).ok();
            let reader = reader.as_ref().map(AsFd::as_fd);
            // Only somebody outside can still be writing it.
            outcome.is_shared |= reader.map(probe.writers) == Some(Writers::Some);
            if reader.map(probe.is_alone) != Some(true) {
                may_have_readers.insert(&note.path);
            }
            outcomes.insert(note.path.clone(), outcome);
        }
        self.mark_second_writers(&open, &may_have_readers, &mut outcomes);
        outcomes.extend(closed.into_iter().map(|note| {
            (
                note.path.clone(),
                outcome_of(note, &notes, ended, snapshotter),
            )
        }));
        outcomes
    }

    /// Goes through the file events that chiton did not live to read, for signs of a writer outside the sandbox.
    fn mark_second_writers(
        &self,
        open: &[&Note],
        may_have_readers: &HashSet<&FilePath>,
        outcomes: &mut BTreeMap<FilePath, Outcome>,
    ) {
        let mut unread = HashMap::<i32, Vec<FileEvent>>::new();
        let mut has_overflowed = false;
        for WatchEvent { watch, kind } in self.watches.take() {
            has_overflowed |= kind == FileEvent::Overflow;
            unread.entry(watch).or_default().push(kind);
        }
        for note in open {
            let (WriteState::Open { watch, tally, .. }, Some(outcome)) =
                (&note.progress, outcomes.get_mut(&note.path))
            else {
                continue;
            };
            let mut tally = tally.clone();
            if let Some(events) = watch.and_then(|watch| unread.get(&watch)) {
                for event in events {
                    tally.add_event(*event);
                }
            }
            outcome.is_shared |=
                has_overflowed || tally.had_second_writer(may_have_readers.contains(&note.path));
        }
    }
}

/// None if the keeper was killed too.
pub fn await_report(path: &Path, session: &SessionId) -> Result<Option<KeeperReport>> {
    let Ok(file) = File::open(path) else {
        return Ok(None);
    };
    let began = Instant::now();
    loop {
        match file.try_lock_shared() {
            Err(TryLockError::WouldBlock) if began.elapsed() < KEEPER_PATIENCE => {
                std::thread::sleep(Duration::from_millis(2));
            }
            Err(TryLockError::WouldBlock) => {
                return Err(Error::new(format!(
                    "the sandbox of session {session} has not ended yet"
                ))
                .hint(
                    "try again; if its `sandbox-keeper` process is stopped, continue or end it",
                ));
            }
            result => {
                result.context(format_args!("cannot lock {}", path.display()))?;
                return Ok(serde_json::from_reader(io::BufReader::new(&file)).ok());
            }
        }
    }
}

//! In a burst of writes, closed files are read by another thread, with the journal unlocked.
//!
//! A file stays watched until its reading is taken in, so a write of the user's in between is still noticed.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::Journal;
use super::entry::Keep;
use crate::changes::capture::{ContentMode, Snapshot, Snapshotter};
use crate::changes::held::HeldQueue;
use crate::changes::links::LinkFinder;
use crate::os::{self, FileId, Probe, Writers};
use crate::policy::StoreLimits;
use crate::timeline::Store;

/// With more writes than this that have no event, there is a burst.
const BURST: usize = 32;
/// With this many files followed, the agent's own operations read them again, so that few descriptors pile up.
const MAX_FOLLOWED: usize = 512;
const BATCH_FILES: usize = 64;
/// Of a batch, the files that come after this many bytes are left for the next.
const BATCH_BYTES: u64 = 1 << 20;

struct Job {
    id: FileId,
    /// Tells whether the agent has done anything to the file since.
    ticket: u64,
    path: PathBuf,
    reader: Arc<File>,
    is_kept: bool,
    outcome: Outcome,
}

enum Outcome {
    NotRead,
    /// It has a writer or a second name, which takes the journal.
    Unusual,
    Read(Reading),
}

/// A file as it was when no writer was left.
pub(super) struct Reading {
    pub snapshot: Snapshot,
    /// By the clock that stamps files.
    pub began: jiff::Timestamp,
}

/// Files whose last writer may have gone.
pub struct Closing {
    store: Arc<Store>,
    links: Arc<LinkFinder>,
    limits: StoreLimits,
    probe: Probe,
    jobs: Vec<Job>,
}

impl Closing {
    /// Call it with the journal unlocked. The content in the result is yet to be stored.
    pub fn read(&mut self) -> HeldQueue {
        let snapshotter = Snapshotter {
            blobs: &self.store.blobs,
            links: &self.links,
            limits: Some(self.limits),
        };
        let mut unstored = HeldQueue::default();
        let mut bytes = 0;
        for job in &mut self.jobs {
            if bytes > BATCH_BYTES {
                break;
            }
            job.outcome = Outcome::Unusual;
            let has_writer = || (self.probe.writers)(job.reader.as_fd()) != Writers::None;
            if has_writer() {
                continue;
            }
            let began = os::file_clock();
            let Some(metadata) = job.reader.metadata().ok().filter(|file| file.nlink() == 1) else {
                continue;
            };
            let content = if job.is_kept {
                bytes += metadata.len();
                ContentMode::Hold(&mut unstored)
            } else {
                ContentMode::Skip(super::entry::UNVERSIONED)
            };
            let snapshot = snapshotter.snapshot_of(&job.path, &job.reader, &metadata, content);
            // Whoever wrote during the read either still has the file open, or inotify has reported its close.
            if !has_writer() {
                job.outcome = Outcome::Read(Reading { snapshot, began });
            }
        }
        unstored
    }
}

impl Journal {
    pub fn is_burst(&self) -> bool {
        self.entries.len() > BURST
    }

    /// Whether closed files are left to `take_closing`.
    pub(super) fn defers_closes(&self) -> bool {
        self.is_burst() && self.open.len() < MAX_FOLLOWED
    }

    pub fn has_a_batch_to_read(&self) -> bool {
        self.left_unread || self.open.plain_due(BATCH_FILES).len() == BATCH_FILES
    }

    /// None if there is no file to read. Each batch must be given to `finish_closing`.
    pub fn take_closing(&mut self) -> Option<Closing> {
        let mut jobs = Vec::new();
        for id in self.open.plain_due(BATCH_FILES) {
            let ticket = self.open.issue_ticket(id);
            let file = self.open.get(id)?;
            let path = file.paths.first()?.clone();
            let entry = self.entries.get(path.as_os_str());
            jobs.push(Job {
                id,
                ticket,
                is_kept: entry.is_some_and(|entry| entry.keep != Keep::Never),
                path,
                reader: file.reader.clone(),
                outcome: Outcome::NotRead,
            });
        }
        (!jobs.is_empty()).then(|| Closing {
            store: self.store.clone(),
            links: self.links.clone(),
            limits: self.limits,
            probe: self.open.probe,
            jobs,
        })
    }

    pub fn finish_closing(&mut self, closing: Closing) {
        self.read_events();
        for id in self.open.take_renamed() {
            self.drop_lost_names(id);
        }
        let mut outcomes = closing.jobs.iter().map(|job| &job.outcome);
        self.left_unread = outcomes.any(|outcome| matches!(outcome, Outcome::NotRead));
        for job in closing.jobs {
            let is_current = self.open.redeem_ticket(job.id, job.ticket, &job.path);
            match job.outcome {
                Outcome::Read(reading) if is_current => self.close_as_read(job.id, reading),
                Outcome::Unusual => self.open.mark_due(job.id, false),
                _ => self.open.mark_due(job.id, true),
            }
        }
        self.flush_notes();
    }
}

//! The gate's background threads. Each ends when the gate is dropped.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use super::call_ends::CallEnds;
use super::changes::Changes;
use super::conversation::Conversation;
use super::drafts::settle::GuardedFiles;
use super::network::flows::Flows;
use super::trials::Trials;

const TICK: Duration = Duration::from_millis(100);
/// How often files that stay open are read again, besides at the end of each call.
const OPEN_FILES_EVERY: Duration = Duration::from_secs(30);
/// In a burst of writes, closes gather for this long.
const BURST_PAUSE: Duration = Duration::from_millis(5);
/// With this many queued events, the next commit comes sooner.
const BUSY: usize = 100;

pub struct Upkeep {
    pub changes: Arc<Changes>,
    pub call_ends: Arc<CallEnds>,
    pub flows: Arc<Flows>,
    pub guarded: Arc<GuardedFiles>,
    pub trials: Arc<Trials>,
    pub conversation: Arc<Conversation>,
}

impl Upkeep {
    pub fn start(self) -> Arc<Self> {
        let upkeep = Arc::new(self);
        for work in [keep_recording, keep_tracing] {
            let weak = Arc::downgrade(&upkeep);
            std::thread::spawn(move || work(&weak));
        }
        upkeep
    }

    /// Sleeps until a file is closed, a secret is opened, or `pause` is over.
    fn wait(&self, pause: Duration) {
        let closes = self.changes.journal().watches();
        let mut sources = [
            PollFd::new(&closes, PollFlags::IN),
            PollFd::new(&self.changes.secrets.opens, PollFlags::IN),
        ];
        let _ = rustix::event::poll(&mut sources, Timespec::try_from(pause).ok().as_ref());
    }

    /// A failure refuses the next effect, and is reported when the session ends.
    fn tick(&self, reads_open_files: bool) {
        let _ = self
            .changes
            .flush(&mut self.changes.journal(), reads_open_files);
        if let Some(scans) = &self.changes.scans {
            let _ = scans.scan_if_due();
        }
        self.guarded.sweep();
        self.call_ends.sweep();
        self.trials.sweep();
        self.flows.review(false);
    }
}

/// Captures closed files at once, and records in batches.
fn keep_recording(upkeep: &Weak<Upkeep>) {
    let mut ticked = Instant::now();
    let mut read_open_files = Instant::now();
    let mut pause = TICK;
    while let Some(upkeep) = upkeep.upgrade() {
        upkeep.wait(pause);
        let changes = &upkeep.changes;
        let Changes {
            context, secrets, ..
        } = &**changes;
        let is_burst = changes.journal().is_burst();
        // Closes that were seen in the last round go first. Their files have come to rest, so they will be known again.
        let has_read = is_burst && changes.read_closed_files();
        // What fails is met again by the next effect.
        let has_moved =
            !context.lineage.is_behind() && changes.record_moved_files().unwrap_or(false);
        let mut journal = changes.journal();
        secrets.report_raced_reads();
        secrets.unwatched(|| journal.catch_up());
        let awaits_a_close = journal.awaits_a_close();
        let is_behind = has_moved || has_read && journal.has_a_batch_to_read();
        let unstored = journal.take_unstored();
        drop(journal);
        unstored.store_all(&context.store.blobs);
        if ticked.elapsed() >= TICK {
            let reads_open_files = read_open_files.elapsed() >= OPEN_FILES_EVERY;
            upkeep.tick(reads_open_files);
            ticked = Instant::now();
            if reads_open_files {
                read_open_files = ticked;
            }
        }
        // Small batches leave little to wait for at the end.
        pause = if is_behind {
            Duration::ZERO
        } else if awaits_a_close || context.recorder.queued() > BUSY {
            TICK / 10
        } else {
            TICK
        };
        let _ = context.recorder.commit();
        if is_burst && !is_behind {
            std::thread::sleep(BURST_PAUSE);
        }
    }
}

/// A thread of its own, as it hashes build outputs while the agent goes on.
fn keep_tracing(upkeep: &Weak<Upkeep>) {
    while let Some(upkeep) = upkeep.upgrade() {
        let began = Instant::now();
        // What fails stays queued, and is reported when the session ends.
        let _ = upkeep.changes.tracer.catch_up();
        upkeep.changes.tracer.losses.report();
        upkeep.trials.catch_up();
        upkeep.conversation.save();
        drop(upkeep);
        // While there is much to do, little is left to wait for at the end.
        std::thread::sleep(if began.elapsed() > TICK / 100 {
            TICK / 5
        } else {
            2 * TICK
        });
    }
}

//! The background work of a gate: it captures closed files at once, and records in batches.

use std::sync::Weak;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};

use super::{Gate, TICK};
use crate::sync::lock;

/// How often files that stay open are read again, besides at the end of each call.
const OPEN_FILES_EVERY: Duration = Duration::from_secs(30);

pub(super) fn tend(gate: &Weak<Gate>) {
    const BUSY: usize = 100;
    let mut flushed = Instant::now();
    let mut read_open_files = Instant::now();
    let mut pause = TICK;
    while let Some(gate) = gate.upgrade() {
        let closes = lock(&gate.journal).watches();
        let mut sources = [
            PollFd::new(&closes, PollFlags::IN),
            PollFd::new(&gate.secrets.opens, PollFlags::IN),
        ];
        let _ = rustix::event::poll(&mut sources, Timespec::try_from(pause).ok().as_ref());
        let mut journal = lock(&gate.journal);
        gate.report_raced_reads();
        gate.unwatched(|| journal.catch_up());
        let awaits_a_close = journal.awaits_a_close();
        let is_burst = journal.unrecorded() > BUSY / 10;
        let unstored = journal.take_unstored();
        drop(journal);
        unstored.store_all(&gate.store.blobs);
        if flushed.elapsed() >= TICK {
            let open_too = read_open_files.elapsed() >= OPEN_FILES_EVERY;
            // A failure refuses the next effect, and is reported when the session ends.
            let _ = gate.flush_journal(&mut lock(&gate.journal), open_too);
            let _ = gate.scan_if_due();
            gate.sweep();
            flushed = Instant::now();
            read_open_files = if open_too { flushed } else { read_open_files };
        }
        // Small batches leave little to wait for at the end.
        pause = if awaits_a_close || gate.state().backlog.len() > BUSY {
            TICK / 10
        } else {
            TICK
        };
        let _ = gate.commit_aside();
        // In a burst of writes, each one notices the close before it, and this thread would only be in the way.
        std::thread::sleep(if is_burst { TICK / 5 } else { Duration::ZERO });
    }
}

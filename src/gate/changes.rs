//! Turns finished changes to files into events: from the journal, or on some back ends from scans.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use super::context::Context;
use super::files::secrets::Secrets;
use super::scans::Scans;
use super::tracer::Tracer;
use crate::changes::Journal;
use crate::error::Result;
use crate::sync::lock;

const MAX_BATCHES_AT_A_CALLS_END: usize = 512;

pub struct Changes {
    pub(super) context: Arc<Context>,
    pub(super) secrets: Arc<Secrets>,
    pub(super) tracer: Arc<Tracer>,
    pub(super) journal: Mutex<Journal>,
    /// For a back end that sees no write.
    pub(super) scans: Option<Scans>,
}

impl Changes {
    /// While this is held, no file is changed from inside the sandbox.
    pub fn journal(&self) -> MutexGuard<'_, Journal> {
        lock(&self.journal)
    }

    /// Records the finished writes, and with `open_too` those that are still going on.
    pub(super) fn flush(&self, journal: &mut Journal, open_too: bool) -> Result<()> {
        let recorder = &self.context.recorder;
        self.secrets.unwatched(|| {
            journal.flush(open_too, |records| {
                // An earlier event that is stored only now would close the open write that follows it.
                if records.is_empty() && recorder.trouble().is_none() {
                    return Ok(());
                }
                self.tracer.note_records(records);
                recorder.commit()
            })
        })
    }

    /// Reads one batch of closed files with the journal unlocked. False if there was none.
    pub(super) fn read_closed_files(&self) -> bool {
        let Some(mut closing) = self.journal().take_closing() else {
            return false;
        };
        let unstored = closing.read();
        let mut journal = self.journal();
        self.secrets.unwatched(|| journal.finish_closing(closing));
        drop(journal);
        unstored.store_all(&self.context.store.blobs);
        true
    }

    /// Records one batch of the files in a folder that was renamed. False if there was none.
    pub(super) fn record_moved_files(&self) -> Result<bool> {
        let Some(mut moving) = self.journal().take_moving() else {
            return Ok(false);
        };
        moving.read();
        // The lock keeps later writes to these paths behind them in the log.
        let mut journal = self.journal();
        self.tracer.note_records(journal.finish_moving(moving));
        self.context.recorder.commit()?;
        Ok(true)
    }

    pub(super) fn record_moves(&self) -> Result<()> {
        while self.record_moved_files()? {
            if self.context.lineage.is_behind() {
                self.tracer.catch_up()?;
            }
        }
        Ok(())
    }

    /// Locks the journal at a moment when every change up to then is recorded.
    pub(super) fn settled_journal(&self) -> Result<MutexGuard<'_, Journal>> {
        loop {
            self.record_moves()?;
            let mut journal = self.journal();
            if !journal.has_moves() {
                self.flush(&mut journal, true)?;
                return Ok(journal);
            }
        }
    }

    pub(super) fn scan(&self) -> Result<()> {
        self.scans.as_ref().map_or(Ok(()), Scans::scan)
    }

    /// Records every change up to now, except for the files in a large folder that was renamed.
    pub(super) fn record_writes(&self) -> Result<()> {
        self.context.lineage.end_writes();
        self.scan()?;
        // Another call may go on closing files.
        for _ in 0..MAX_BATCHES_AT_A_CALLS_END {
            if !self.journal().is_burst() || !self.read_closed_files() {
                break;
            }
        }
        self.flush(&mut self.journal(), true)
    }

    /// Brings the timeline up to date with the disk.
    pub fn settle(&self) -> Result<()> {
        self.record_moves()?;
        self.record_writes()?;
        self.context.recorder.commit()
    }

    /// Settles, and notes the losses of the calls that are over, or with `open_too` of all.
    pub fn settle_losses(&self, open_too: bool) -> Result<()> {
        self.settle()?;
        self.tracer.losses.close_quiet(Duration::ZERO, open_too);
        self.tracer.losses.report();
        self.context.recorder.commit()
    }

    /// Brings losses and lineage up to date too.
    pub fn settle_lineage(&self) -> Result<()> {
        self.settle_losses(false)?;
        self.tracer.catch_up()
    }
}

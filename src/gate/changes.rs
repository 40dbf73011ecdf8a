//! Turns finished changes to files into events: from the journal, or on some back ends from scans.

use std::sync::{Arc, Mutex, MutexGuard};

use super::context::Context;
use super::files::secrets::Secrets;
use super::scans::Scans;
use super::tracer::Tracer;
use crate::changes::Journal;
use crate::error::Result;
use crate::sync::lock;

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

    pub(super) fn scan(&self) -> Result<()> {
        self.scans.as_ref().map_or(Ok(()), Scans::scan)
    }

    /// Records every change up to now.
    pub(super) fn record_writes(&self) -> Result<()> {
        self.context.lineage.end_writes();
        self.scan()?;
        self.flush(&mut self.journal(), true)
    }

    /// Brings the timeline up to date with the disk.
    pub fn settle(&self) -> Result<()> {
        self.record_writes()?;
        self.context.recorder.commit()
    }

    /// Brings lineage up to date too.
    pub fn settle_lineage(&self) -> Result<()> {
        self.settle()?;
        self.tracer.catch_up()
    }
}

//! How much the files that the agent opened have grown. Writes are never trapped, so the files are measured
//! until the kernel says that no writer is left.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::{Errno, Result};

use crate::changes::reader_of;
use crate::os::{self, FileId, Probe, Writers};
use crate::process::{self, ProcessTree};

/// What a new name costs at the least.
pub const ENTRY_BYTES: u64 = 4096;
/// For the files that the kernel says nothing of, and those that somebody outside keeps open.
const SEARCH_EVERY: Duration = Duration::from_secs(1);
/// The files are also measured each time that this many have been opened, so that few descriptors pile up.
const MEASURE_AFTER: usize = 256;

struct Open {
    reader: File,
    bytes: u64,
    handed_out: Instant,
}

pub(super) struct Growth {
    probe: Probe,
    tree: Arc<ProcessTree>,
    open: HashMap<FileId, Open>,
    unmeasured: usize,
    searched: Instant,
    pub total: u64,
}

impl Growth {
    pub fn new(probe: Probe, tree: Arc<ProcessTree>) -> Self {
        Self {
            probe,
            tree,
            open: HashMap::new(),
            unmeasured: 0,
            searched: Instant::now(),
            total: 0,
        }
    }

    /// The agent is about to get `file`.
    pub fn watch(&mut self, file: BorrowedFd) -> Result<()> {
        self.unmeasured += 1;
        if self.unmeasured > MEASURE_AFTER {
            self.measure();
        }
        let about = std::fs::metadata(os::link_to(file)).or(Err(Errno::IO))?;
        let id = FileId::of(&about);
        let bytes = about.blocks() * 512;
        match self.open.get_mut(&id) {
            Some(open) => {
                self.total += open.growth();
                open.handed_out = Instant::now();
            }
            None => {
                let reader = reader_of(file, about.mode())?;
                self.open.insert(
                    id,
                    Open {
                        reader,
                        bytes,
                        handed_out: Instant::now(),
                    },
                );
            }
        }
        Ok(())
    }

    /// True while some file is open.
    pub fn measure(&mut self) -> bool {
        self.unmeasured = 0;
        let let_go = self.let_go_by_the_sandbox();
        self.open.retain(|id, open| {
            // Asked first, so that the last measurement comes after the last write.
            let is_closed =
                let_go.contains(id) || (self.probe.writers)(open.reader.as_fd()) == Writers::None;
            self.total += open.growth();
            !is_closed
        });
        !self.open.is_empty()
    }

    fn let_go_by_the_sandbox(&mut self) -> HashSet<FileId> {
        let Some(keeper) = self
            .tree
            .keeper()
            .filter(|_| self.searched.elapsed() >= SEARCH_EVERY)
        else {
            return HashSet::new();
        };
        self.searched = Instant::now();
        let old = self
            .open
            .iter()
            .filter(|(_, open)| open.handed_out.elapsed() >= SEARCH_EVERY);
        let mut files: HashSet<FileId> = old.map(|(id, _)| *id).collect();
        if files.is_empty() {
            return files;
        }
        let (inside, outside): (Vec<_>, Vec<_>) = process::writers(&files)
            .into_iter()
            .partition(|writer| process::descends_from(writer.process.pid, keeper));
        files.retain(|id| {
            let is_held_by =
                |writers: &[process::Writer]| writers.iter().any(|writer| writer.file == *id);
            // A descriptor that is on its way through a socket has no process.
            let is_unaccounted = || {
                self.open
                    .get(id)
                    .is_some_and(|open| (self.probe.writers)(open.reader.as_fd()) == Writers::Some)
            };
            !is_held_by(&inside) && (is_held_by(&outside) || !is_unaccounted())
        });
        files
    }
}

impl Open {
    /// By blocks, so that a hole counts for nothing and a reservation in full.
    fn growth(&mut self) -> u64 {
        let now = self
            .reader
            .metadata()
            .map_or(0, |about| about.blocks() * 512);
        now.saturating_sub(std::mem::replace(&mut self.bytes, now))
    }
}

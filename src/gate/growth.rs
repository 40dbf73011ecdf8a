//! How much the files that the agent opened have grown. Writes are never trapped, so the files are measured.

use std::collections::HashMap;

use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags};
use rustix::io::Result;

use crate::os::{self, Sighting, Watched, Watches, link_to};

/// What a new name costs at the least.
pub const ENTRY_BYTES: u64 = 4096;

struct Open {
    handle: OwnedFd,
    bytes: u64,
    writers: u32,
}

pub(super) struct Growth {
    closes: Watches,
    open: HashMap<i32, Open>,
    pub total: u64,
}

/// By blocks, so that a hole counts for nothing and a reservation in full.
fn bytes(handle: &OwnedFd) -> u64 {
    rustix::fs::fstat(handle).map_or(0, |stat| stat.st_blocks as u64 * 512)
}

impl Growth {
    pub fn new() -> crate::error::Result<Self> {
        Ok(Self { closes: Watches::new()?, open: HashMap::new(), total: 0 })
    }

    pub fn watch(&mut self, file: BorrowedFd) -> Result<()> {
        self.measure_closed();
        let handle = rustix::fs::open(link_to(file), os::HANDLE | OFlags::CLOEXEC, Mode::empty())?;
        let watch = self.closes.add(link_to(file), Watched::ClosesAfterWriting)?;
        let now = bytes(&handle);
        let open = self.open.entry(watch).or_insert(Open { handle, bytes: now, writers: 0 });
        open.writers += 1;
        Ok(())
    }

    fn measure_closed(&mut self) {
        for Sighting { watch, .. } in self.closes.take() {
            let Some(open) = self.open.get_mut(&watch) else { continue };
            self.total += open.growth();
            open.writers -= 1;
            if open.writers == 0 {
                self.closes.remove(watch);
                self.open.remove(&watch);
            }
        }
    }

    /// True while some file is open.
    pub fn measure(&mut self) -> bool {
        self.measure_closed();
        self.total += self.open.values_mut().map(Open::growth).sum::<u64>();
        !self.open.is_empty()
    }
}

impl Open {
    fn growth(&mut self) -> u64 {
        let now = bytes(&self.handle);
        now.saturating_sub(std::mem::replace(&mut self.bytes, now))
    }
}

//! How much the files that the agent opened have grown. Writes are never trapped, so the files are measured.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::fs::{Mode, OFlags, inotify};
use rustix::io::Result;

use crate::changes::link_to;

/// What a new name costs at the least.
pub const ENTRY_BYTES: u64 = 4096;

struct Open {
    handle: OwnedFd,
    bytes: u64,
    writers: u32,
}

pub(super) struct Growth {
    closes: OwnedFd,
    open: HashMap<i32, Open>,
    pub total: u64,
}

/// By blocks, so that a hole counts for nothing and a reservation in full.
fn bytes(handle: &OwnedFd) -> u64 {
    rustix::fs::fstat(handle).map_or(0, |stat| stat.st_blocks as u64 * 512)
}

impl Growth {
    pub fn new() -> Result<Self> {
        let closes = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
        Ok(Self { closes, open: HashMap::new(), total: 0 })
    }

    pub fn watch(&mut self, file: BorrowedFd) -> Result<()> {
        self.measure_closed();
        let handle = rustix::fs::open(link_to(file), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let watch = inotify::add_watch(&self.closes, link_to(file), inotify::WatchFlags::CLOSE_WRITE)?;
        let now = bytes(&handle);
        let open = self.open.entry(watch).or_insert(Open { handle, bytes: now, writers: 0 });
        open.writers += 1;
        Ok(())
    }

    fn measure_closed(&mut self) {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.closes, &mut buffer);
        while let Ok(event) = reader.next() {
            let Some(open) = self.open.get_mut(&event.wd()) else { continue };
            self.total += open.growth();
            open.writers -= 1;
            if open.writers == 0 {
                let _ = inotify::remove_watch(&self.closes, event.wd());
                self.open.remove(&event.wd());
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

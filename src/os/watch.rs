//! Notifications that a file was opened, closed or renamed.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::error::{Context, Result};

#[derive(Clone, Copy)]
pub enum Watched {
    Opens,
    /// Opens, closes, and changes to its names.
    Uses,
    /// Of a folder: each open and close of a file in it.
    UsesInside,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FileEvent {
    Open,
    CloseAfterReading,
    CloseAfterWriting,
    /// It may have gained or lost a name.
    Renamed,
    /// As when the file goes.
    WatchEnded,
    /// Events of any watch have been dropped.
    Overflow,
}

pub struct WatchEvent {
    pub watch: i32,
    pub kind: FileEvent,
}

/// Watches on single files. Only the supervised back end adds any, so macOS has none.
pub struct Watches {
    pub(super) queue: OwnedFd,
    #[cfg(not(target_os = "linux"))]
    pub(super) _never_written: Option<OwnedFd>,
}

/// For a process that has inherited the queue.
impl From<OwnedFd> for Watches {
    fn from(queue: OwnedFd) -> Self {
        Self {
            queue,
            #[cfg(not(target_os = "linux"))]
            _never_written: None,
        }
    }
}

impl AsFd for Watches {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

impl Watches {
    pub fn new() -> Result<Self> {
        Self::open().context("cannot watch files").map_err(|error| {
            error.hint("close other file watchers, or raise fs.inotify.max_user_instances")
        })
    }

    /// Whether no event is waiting.
    pub fn is_quiet(&self) -> bool {
        rustix::io::ioctl_fionread(&self.queue) == Ok(0)
    }
}

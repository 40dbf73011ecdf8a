//! The machine's processes: their tree, and the files that they hold open.

pub mod guest;
#[cfg(any(test, not(target_os = "linux")))]
mod lsof;
#[cfg(target_os = "linux")]
mod procfs;
#[cfg(any(test, not(target_os = "linux")))]
mod ps;
mod tree;

use serde::{Deserialize, Serialize};

#[cfg(not(target_os = "linux"))]
pub use lsof::writers;
#[cfg(target_os = "linux")]
pub use procfs::{children, parse_stat, stat, writers};
#[cfg(not(target_os = "linux"))]
pub use ps::{children, stat};

pub use tree::{FrozenBy, ProcessTree, TreeControl};

use crate::os::FileId;

/// A process id with its start time, which together are never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Process {
    pub pid: i32,
    started: u64,
}

#[derive(Clone, Copy)]
pub struct Stat {
    pub process: Process,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    pub is_zombie: bool,
}

/// Tells cheaply whether the machine has more tasks than it had. Without `/proc` it never does.
pub struct TaskCounter {
    loadavg: Option<std::fs::File>,
    last_count: Option<u64>,
}

impl TaskCounter {
    pub fn new() -> Self {
        Self {
            loadavg: std::fs::File::open("/proc/loadavg").ok(),
            last_count: None,
        }
    }

    /// How many more tasks there are than at the last call.
    pub fn gained(&mut self) -> u64 {
        let count = self.count();
        let gained = match (self.last_count, count) {
            (Some(before), Some(now)) => now.saturating_sub(before),
            _ => 0,
        };
        self.last_count = count;
        gained
    }

    /// The 345 in a line such as `0.10 0.20 0.30 1/345 6789`.
    fn count(&self) -> Option<u64> {
        let mut line = [0; 128];
        let length =
            std::os::unix::fs::FileExt::read_at(self.loadavg.as_ref()?, &mut line, 0).ok()?;
        let line = std::str::from_utf8(&line[..length]).ok()?;
        line.split(['/', ' ']).nth(4)?.parse().ok()
    }
}

/// Reads a file of `/proc`. Such a file reports no size, and a short read means that it has ended.
pub fn read_all(file: std::os::fd::OwnedFd) -> rustix::io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(2048);
    loop {
        rustix::io::retry_on_intr(|| {
            rustix::io::read(&file, rustix::buffer::spare_capacity(&mut bytes))
        })?;
        if bytes.len() < bytes.capacity() {
            return Ok(bytes);
        }
        bytes.reserve(bytes.len());
    }
}

pub fn numbered_entries(folder: &str) -> impl Iterator<Item = i32> + use<> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub fn descendants(pid: i32) -> Vec<i32> {
    let mut found = children(pid);
    let mut next = 0;
    while let Some(&parent) = found.get(next) {
        found.extend(children(parent));
        next += 1;
    }
    found
}

/// `pid` and its ancestors, nearest first.
pub fn ancestry(pid: i32) -> impl Iterator<Item = Stat> {
    const MAX_DEPTH: usize = 4096;
    // `successors` would read one ancestor ahead, and most callers stop at the first.
    let mut next = pid;
    std::iter::from_fn(move || stat(next).inspect(|found| next = found.parent)).take(MAX_DEPTH)
}

impl Process {
    pub fn is_alive(self) -> bool {
        stat(self.pid).is_some_and(|stat| stat.process == self && !stat.is_zombie)
    }
}

/// A process that has a file open or mapped for writing.
#[derive(Debug, Clone, PartialEq)]
pub struct Writer {
    pub process: Process,
    pub program: String,
    pub file: FileId,
}

/// What the keeper of each sandbox calls itself.
pub const KEEPER_TITLE: &std::ffi::CStr = c"sandbox-keeper";

/// None where there is no `/proc`.
pub fn name_of(pid: i32) -> Option<String> {
    let name = std::fs::read(format!("/proc/{pid}/comm")).ok()?;
    Some(String::from_utf8_lossy(&name).trim().into())
}

/// Whether it runs in any session of chiton.
pub fn is_in_a_sandbox(pid: i32) -> bool {
    ancestry(pid).any(|stat| {
        name_of(stat.process.pid).is_some_and(|name| name.as_bytes() == KEEPER_TITLE.to_bytes())
    })
}

pub fn descends_from(pid: i32, ancestor: i32) -> bool {
    ancestry(pid).any(|stat| stat.parent == ancestor)
}

/// Sets whether this process becomes the parent of its orphaned descendants.
#[cfg(target_os = "linux")]
pub fn adopt_orphans(adopts: bool) -> crate::error::Result<()> {
    use crate::error::Context;
    rustix::process::set_child_subreaper(adopts.then(rustix::process::getpid))
        .context("cannot watch the sandbox")
}

/// On macOS orphans always go to launchd, which is a gap that the back end declares.
#[cfg(not(target_os = "linux"))]
pub fn adopt_orphans(_adopts: bool) -> crate::error::Result<()> {
    Ok(())
}

/// Runs `start`, whose orphans must not fall to this process: it ends all of its children with the session.
pub fn leaving_orphans<T>(start: impl FnOnce() -> T) -> crate::error::Result<T> {
    let _ = adopt_orphans(false);
    let started = start();
    adopt_orphans(true)?;
    Ok(started)
}

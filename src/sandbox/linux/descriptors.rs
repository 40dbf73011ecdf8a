//! Gets hold of the target's sockets, so that the supervisor can connect and bind them itself.

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustix::io::{Errno, Result};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};

use super::object::kind;
use super::task::Task;
use crate::process::{descendants, numbered_entries};
use crate::sync::lock;

/// How long a new socket may take to reach the target's table. Until then it is not taken for closed.
const IN_TRANSIT: Duration = Duration::from_secs(1);
const SWEEP_ABOVE: usize = 64;

/// The supervisor's copy of a socket that it made.
pub struct Kept {
    socket: OwnedFd,
    made: Instant,
    /// When it was first known to be in the target's table.
    arrived: Option<Instant>,
}

/// How the supervisor gets at a socket of the target's.
pub enum Sockets {
    /// Copied out of the target with `pidfd_getfd`.
    Taken,
    /// Where that is refused, as in Docker, the supervisor makes each socket and keeps a copy, by
    /// inode, until it is connected or listening.
    Kept(Mutex<HashMap<u64, Kept>>),
}

impl Sockets {
    pub fn new(pidfd_getfd: bool) -> Self {
        if pidfd_getfd {
            Self::Taken
        } else {
            Self::Kept(Mutex::default())
        }
    }

    pub fn copy_of(&self, task: &Task, fd: i32) -> Result<OwnedFd> {
        if fd < 0 {
            return Err(Errno::BADF);
        }
        let process = rustix::process::pidfd_open(
            Pid::from_raw(task.process.pid).ok_or(Errno::SRCH)?,
            PidfdFlags::empty(),
        )?;
        rustix::process::pidfd_getfd(process, fd, PidfdGetfdFlags::empty())
    }

    /// None for a socket that is connected or listening, and of which no copy is kept.
    pub fn get(&self, task: &Task, fd: i32) -> Result<Option<OwnedFd>> {
        let Self::Kept(kept) = self else {
            return self.copy_of(task, fd).map(Some);
        };
        let stat = task.file_at(fd).or(Err(Errno::BADF))?;
        if !kind(&stat).is_socket() {
            return Err(Errno::NOTSOCK);
        }
        lock(kept)
            .get(&stat.st_ino)
            .map(|kept| rustix::io::fcntl_dupfd_cloexec(&kept.socket, 0))
            .transpose()
    }

    pub fn keep(&self, socket: &OwnedFd, keeper: i32) -> Result<()> {
        let Self::Kept(kept) = self else {
            return Ok(());
        };
        if lock(kept).len() > SWEEP_ABOVE {
            self.sweep(keeper);
        }
        let copy = Kept {
            socket: rustix::io::fcntl_dupfd_cloexec(socket, 0)?,
            made: Instant::now(),
            arrived: None,
        };
        lock(kept).insert(inode(socket)?, copy);
        Ok(())
    }

    /// The target has this socket, so from now on a sweep that does not find it takes it for closed.
    pub fn note_arrived(&self, inode: u64) {
        if let Self::Kept(kept) = self
            && let Some(kept) = lock(kept).get_mut(&inode)
        {
            kept.arrived.get_or_insert_with(Instant::now);
        }
    }

    /// A copy would keep the connection open after the target closes it.
    pub fn release(&self, socket: &OwnedFd) {
        if let (Self::Kept(kept), Ok(inode)) = (self, inode(socket)) {
            lock(kept).remove(&inode);
        }
    }

    /// Drops the copies of sockets that the sandbox has closed, which frees their ports.
    pub fn sweep(&self, keeper: i32) {
        let Self::Kept(kept) = self else { return };
        let began = Instant::now();
        let inodes_of = |pid: i32| {
            let descriptors = numbered_entries(&format!("/proc/{pid}/fd"));
            descriptors.filter_map(move |fd| {
                Some(
                    rustix::fs::stat(format!("/proc/{pid}/fd/{fd}"))
                        .ok()?
                        .st_ino,
                )
            })
        };
        let open: HashSet<u64> = descendants(keeper)
            .into_iter()
            .flat_map(inodes_of)
            .collect();
        let is_new = |kept: &Kept| kept.arrived.unwrap_or(kept.made + IN_TRANSIT) >= began;
        lock(kept).retain(|inode, kept| open.contains(inode) || is_new(kept));
    }
}

pub fn inode(socket: &OwnedFd) -> Result<u64> {
    Ok(rustix::fs::fstat(socket)?.st_ino)
}

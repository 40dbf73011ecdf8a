//! A thread of a sandboxed process, as seen through `/proc`.

use std::ffi::OsString;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::OnceLock;

use rustix::fs::{Access, AtFlags, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::path::DecInt;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};

use super::sys;
use crate::process::{self, Process};

const PAGE: u64 = 4096;

/// A thread of a sandboxed process.
pub struct Task {
    pub tid: i32,
    pub process: Process,
    /// `/proc/TID`. It goes stale when the thread ends, even if the id is reused.
    pub folder: OwnedFd,
    /// `/proc/TID/fd`, opened on first use.
    descriptors: OnceLock<OwnedFd>,
    /// `/proc/TID/status`, likewise.
    status: OnceLock<OwnedFd>,
    pidfd: OnceLock<Option<OwnedFd>>,
}

impl Task {
    pub fn open(tid: i32) -> Result<(Self, process::Stat)> {
        let folder = rustix::fs::open(
            format!("/proc/{tid}"),
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        let stat = match process::parse_stat(tid, &read(&folder, "stat")?) {
            Some((own, true)) => Some(own),
            _ => field(&read(&folder, "status")?, "Tgid", 10)
                .and_then(|group| process::stat(group as i32)),
        };
        let stat = stat.ok_or(Errno::SRCH)?;
        Ok((
            Self {
                tid,
                process: stat.process,
                folder,
                descriptors: OnceLock::new(),
                status: OnceLock::new(),
                pidfd: OnceLock::new(),
            },
            stat,
        ))
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        read(&self.folder, name)
    }

    pub fn umask(&self) -> Result<u32> {
        // It is on the second line.
        let mut start = [0; 256];
        let status = self.kept(&self.status, "status", OFlags::RDONLY)?;
        let length = rustix::io::pread(status, &mut start, 0)?;
        field(&start[..length], "Umask", 8)
            .map(|mask| mask as u32)
            .ok_or(Errno::SRCH)
    }

    /// False once it has died, or has been sent a signal that asks it to stop, as Ctrl+C is.
    pub fn is_patient(&self) -> bool {
        self.read("status")
            .is_ok_and(|status| !is_asked_to_end(&status))
            && self.process.is_alive()
    }

    /// Whether this very thread has a signal to take. One for its process is the first thread's.
    pub fn has_signal(&self) -> bool {
        let sets: &[&str] = if self.tid == self.process.pid {
            &["SigPnd", "ShdPnd"]
        } else {
            &["SigPnd"]
        };
        !self
            .read("status")
            .is_ok_and(|status| pending_signals(&status, sets) == 0)
    }

    /// Whether the thread still exists.
    pub fn is_live(&self) -> bool {
        rustix::fs::accessat(&self.folder, "stat", Access::EXISTS, AtFlags::empty()).is_ok()
    }

    fn kept<'a>(
        &self,
        slot: &'a OnceLock<OwnedFd>,
        name: &str,
        flags: OFlags,
    ) -> Result<&'a OwnedFd> {
        if let Some(kept) = slot.get() {
            return Ok(kept);
        }
        let opened =
            rustix::fs::openat(&self.folder, name, flags | OFlags::CLOEXEC, Mode::empty())?;
        Ok(slot.get_or_init(|| opened))
    }

    pub fn descriptors(&self) -> Result<&OwnedFd> {
        self.kept(&self.descriptors, "fd", OFlags::PATH)
    }

    /// The file that one of its descriptors is open on.
    pub fn file_at(&self, fd: i32) -> Result<rustix::fs::Stat> {
        rustix::fs::statat(&self.folder, format!("fd/{fd}"), AtFlags::empty())
    }

    /// A copy of one of its descriptors, if that is open for writing and the kernel gives copies.
    pub fn writer(&self, fd: i32) -> Option<OwnedFd> {
        if fd < 0 {
            return None;
        }
        let open = || {
            let flags = if self.tid == self.process.pid {
                PidfdFlags::empty()
            } else {
                PidfdFlags::from_bits_retain(libc::PIDFD_THREAD)
            };
            let pidfd = rustix::process::pidfd_open(Pid::from_raw(self.tid)?, flags).ok()?;
            self.is_live().then_some(pidfd)
        };
        let pidfd = self.pidfd.get_or_init(open).as_ref()?;
        let copy = rustix::process::pidfd_getfd(pidfd, fd, PidfdGetfdFlags::empty()).ok()?;
        let access = rustix::fs::fcntl_getfl(&copy).ok()? & OFlags::ACCMODE;
        (access == OFlags::WRONLY || access == OFlags::RDWR).then_some(copy)
    }

    /// What one of its descriptors refers to.
    pub fn handle_of(&self, fd: i32, flags: OFlags) -> Result<OwnedFd> {
        let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
        if fd == libc::AT_FDCWD {
            rustix::fs::openat(&self.folder, "cwd", flags, Mode::empty())
        } else {
            rustix::fs::openat(self.descriptors()?, DecInt::new(fd), flags, Mode::empty())
        }
    }

    pub fn link(&self, name: &str) -> Result<PathBuf> {
        read_link(&self.folder, name)
    }

    /// Where one of its descriptors leads. This is a hot path: a search calls it for every file.
    pub fn path_of(&self, fd: i32) -> Result<PathBuf> {
        if fd == libc::AT_FDCWD {
            return self.link("cwd");
        }
        read_link(self.descriptors()?, DecInt::new(fd))
    }
}

/// `status` is a task's file of that name.
pub fn is_asked_to_end(status: &[u8]) -> bool {
    let ending: u64 = [libc::SIGHUP, libc::SIGINT, libc::SIGKILL, libc::SIGTERM]
        .iter()
        .map(|n| 1 << (n - 1))
        .sum();
    pending_signals(status, &["SigPnd", "ShdPnd"]) & ending != 0
}

fn pending_signals(status: &[u8], sets: &[&str]) -> u64 {
    let mask = |name| field(status, name, 16).unwrap_or(0);
    sets.iter().fold(0, |all, name| all | mask(name)) & !mask("SigBlk") & !mask("SigIgn")
}

pub fn read_link(folder: impl AsFd, name: impl rustix::path::Arg) -> Result<PathBuf> {
    Ok(OsString::from_vec(rustix::fs::readlinkat(folder, name, Vec::new())?.into_bytes()).into())
}

/// Reads a task's memory up to a NUL. Fails with ENAMETOOLONG at `limit` bytes or more.
pub fn read_string(tid: i32, mut address: u64, limit: usize) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    let mut chunk = [0; 512];
    while text.len() < limit {
        // The next page may not be mapped.
        let room = chunk.len().min((PAGE - address % PAGE) as usize);
        let length = sys::read_memory(tid, address, &mut chunk[..room])?;
        let end = memchr::memchr(0, &chunk[..length]);
        text.extend(&chunk[..end.unwrap_or(length)]);
        if end.is_some() && text.len() < limit {
            return Ok(text);
        }
        if length == 0 {
            return Err(Errno::FAULT);
        }
        address = address.checked_add(length as u64).ok_or(Errno::FAULT)?;
    }
    Err(Errno::NAMETOOLONG)
}

fn read(folder: &OwnedFd, name: &str) -> Result<Vec<u8>> {
    let file = rustix::fs::openat(
        folder,
        name,
        OFlags::RDONLY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    process::read_all(file)
}

/// A number from a `/proc` file of `Name: value` lines.
pub fn field(text: &[u8], name: &str, radix: u32) -> Option<u64> {
    let value = text
        .split(|byte| *byte == b'\n')
        .find_map(|line| line.strip_prefix(name.as_bytes())?.strip_prefix(b":"))?;
    u64::from_str_radix(std::str::from_utf8(value).ok()?.trim(), radix).ok()
}

//! Plumbing that several layers need, with one face for Linux and macOS.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, OFlags, RawMode};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};

pub use native::{
    HANDLE, clone_file, file_clock, link_to, make_node, open_beneath, read_link, sync_file_system,
};

pub fn mode(bits: u32) -> Mode {
    Mode::from_raw_mode(bits as RawMode)
}

/// An inode. Once it is deleted and closed, another file may get the same id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

impl FileId {
    pub fn of(file: &std::fs::Metadata) -> Self {
        Self {
            device: file.dev(),
            inode: file.ino(),
        }
    }
}

/// Tells a file from any other that had, or will have, its name or its inode number.
pub fn identity_of(found: &std::fs::Metadata) -> String {
    let born = found
        .created()
        .ok()
        .and_then(|time| time.duration_since(std::time::UNIX_EPOCH).ok());
    format!(
        "{}:{}:{}",
        found.dev(),
        found.ino(),
        born.unwrap_or_default().as_nanos()
    )
}

pub fn identity(path: &Path) -> Option<String> {
    path.symlink_metadata().ok().as_ref().map(identity_of)
}

/// Whether any process has a file open or mapped for writing, by the kernel's own count.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Writers {
    None,
    Some,
    /// The kernel tells only a file's owner, and not on every file system.
    Unknown,
}

/// Asks the kernel about a file that is open read-only. That takes `unsafe`, so `sandbox` supplies it.
#[derive(Clone, Copy)]
pub struct Probe {
    pub writers: fn(BorrowedFd) -> Writers,
    /// Whether it is certain that nothing else has the file open at all.
    pub is_alone: fn(BorrowedFd) -> bool,
}

impl Probe {
    /// Leaves it to a search of the processes.
    pub const SILENT: Self = Self {
        writers: |_| Writers::Unknown,
        is_alone: |_| false,
    };
}

/// Sends a GET through the proxy in `HTTP_PROXY`, if that is set, as a program in the sandbox would.
pub fn ask_proxy(url: &str) -> io::Result<Option<std::net::TcpStream>> {
    let Ok(proxy) = std::env::var("HTTP_PROXY") else {
        return Ok(None);
    };
    let proxy = proxy.trim_start_matches("http://");
    let (log_in, address) = proxy.split_once('@').unwrap_or(("", proxy));
    let log_in = base64::Engine::encode(&base64::engine::general_purpose::STANDARD, log_in);
    let request = format!(
        "GET {url} HTTP/1.1\r\nProxy-Authorization: Basic {log_in}\r\nConnection: close\r\n\r\n"
    );
    let mut stream = std::net::TcpStream::connect(address)?;
    io::Write::write_all(&mut stream, request.as_bytes()).map(|()| Some(stream))
}

#[derive(Clone, Copy)]
pub enum Watched {
    Opens,
    /// Opens, closes, and changes to its names.
    Uses,
    /// Of a folder: each open and close of a file in it.
    UsesInside,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Heard {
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

pub struct Sighting {
    pub watch: i32,
    pub heard: Heard,
}

/// Watches on single files. Only the supervised back end adds any, so macOS has none.
pub struct Watches {
    queue: OwnedFd,
    #[cfg(not(target_os = "linux"))]
    _never_written: Option<OwnedFd>,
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

#[cfg(target_os = "linux")]
mod native {
    use std::mem::MaybeUninit;
    use std::os::fd::AsRawFd;

    use rustix::fs::ResolveFlags;
    use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

    use super::*;

    /// Opens a file only to refer to it.
    pub const HANDLE: OFlags = OFlags::PATH;

    /// Opens a canonical path. A symlink on the way means that it no longer is one, and fails with ELOOP.
    pub fn open_beneath(path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
        rustix::fs::openat2(
            CWD,
            path,
            flags | OFlags::CLOEXEC,
            Mode::empty(),
            ResolveFlags::NO_SYMLINKS,
        )
    }

    /// A path by which this process reaches exactly what `handle` refers to.
    pub fn link_to(handle: impl AsFd) -> String {
        format!("/proc/self/fd/{}", handle.as_fd().as_raw_fd())
    }

    pub fn read_link(handle: &OwnedFd) -> Result<Vec<u8>, Errno> {
        rustix::fs::readlinkat(handle, "", Vec::new()).map(std::ffi::CString::into_bytes)
    }

    pub fn make_node(folder: &OwnedFd, name: &str, mode: u32) -> Result<(), Errno> {
        rustix::fs::mknodat(folder, name, FileType::from_raw_mode(mode), Mode::RUSR, 0)
    }

    /// Makes a new file that shares the blocks of another, where the file system can.
    pub fn clone_file(original: &File, copy: &Path) -> io::Result<()> {
        let file = std::os::unix::fs::OpenOptionsExt::mode(
            File::options().write(true).create_new(true),
            0o600,
        )
        .open(copy)?;
        rustix::fs::ioctl_ficlone(&file, original)
            .or_else(|errno| std::fs::remove_file(copy).and(Err(errno.into())))
    }

    /// Has all that was written to the file system of `folder` reach the disk. None where there is no such call.
    pub fn sync_file_system(folder: &File) -> Option<io::Result<()>> {
        Some(rustix::fs::syncfs(folder).map_err(Into::into))
    }

    /// The time by the clock that stamps files, which lags the precise one.
    pub fn file_clock() -> jiff::Timestamp {
        let now = rustix::time::clock_gettime(rustix::time::ClockId::RealtimeCoarse);
        jiff::Timestamp::new(now.tv_sec, now.tv_nsec as i32).unwrap_or_default()
    }

    impl Watches {
        pub(super) fn open() -> Result<Self, Errno> {
            inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map(|queue| Self { queue })
        }

        pub fn add(&self, path: impl AsRef<Path>, what: Watched) -> Result<i32, Errno> {
            let events = match what {
                Watched::Opens => WatchFlags::OPEN | WatchFlags::DONT_FOLLOW,
                Watched::Uses => {
                    WatchFlags::OPEN
                        | WatchFlags::CLOSE
                        | WatchFlags::ATTRIB
                        | WatchFlags::MOVE_SELF
                }
                Watched::UsesInside => WatchFlags::OPEN | WatchFlags::CLOSE | WatchFlags::ONLYDIR,
            };
            inotify::add_watch(&self.queue, path.as_ref(), events)
        }

        pub fn remove(&self, watch: i32) {
            // It is gone already if the file is.
            let _ = inotify::remove_watch(&self.queue, watch);
        }

        pub fn take(&self) -> Vec<Sighting> {
            let mut buffer = [MaybeUninit::uninit(); 4096];
            let mut reader = inotify::Reader::new(&self.queue, &mut buffer);
            let next = || {
                let event = reader.next().ok()?;
                let heard = match event.events() {
                    flags if flags.contains(ReadFlags::QUEUE_OVERFLOW) => Heard::Overflow,
                    flags if flags.contains(ReadFlags::OPEN) => Heard::Open,
                    flags if flags.contains(ReadFlags::CLOSE_NOWRITE) => Heard::CloseAfterReading,
                    flags if flags.contains(ReadFlags::CLOSE_WRITE) => Heard::CloseAfterWriting,
                    flags if flags.intersects(ReadFlags::ATTRIB | ReadFlags::MOVE_SELF) => {
                        Heard::Renamed
                    }
                    _ => Heard::WatchEnded,
                };
                Some(Sighting {
                    watch: event.wd(),
                    heard,
                })
            };
            std::iter::from_fn(next).collect()
        }
    }
}

#[cfg(target_os = "macos")]
mod native {
    use std::os::unix::ffi::OsStringExt;

    use super::*;

    const fn flag(bits: i32) -> OFlags {
        OFlags::from_bits_retain(bits.cast_unsigned())
    }

    pub const HANDLE: OFlags = flag(libc::O_EVTONLY | libc::O_NONBLOCK);

    pub fn open_beneath(path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
        let flags = flags | OFlags::CLOEXEC;
        let plainly = flag(libc::O_NOFOLLOW_ANY);
        match path
            .parent()
            .zip(path.file_name())
            .filter(|_| flags.contains(OFlags::NOFOLLOW))
        {
            // O_SYMLINK opens a link itself, as O_PATH does.
            Some((folder, name)) => {
                let folder = open_beneath(folder, HANDLE | OFlags::DIRECTORY)?;
                rustix::fs::openat(
                    folder,
                    name,
                    flags.difference(OFlags::NOFOLLOW) | flag(libc::O_SYMLINK),
                    Mode::empty(),
                )
            }
            None => rustix::fs::open(path, flags | plainly, Mode::empty()),
        }
    }

    /// Where it is just now, which is the nearest that macOS has.
    pub fn link_to(handle: impl AsFd) -> String {
        rustix::fs::getpath(handle)
            .map(|path| path.to_string_lossy().into())
            .unwrap_or_default()
    }

    pub fn read_link(handle: &OwnedFd) -> io::Result<Vec<u8>> {
        std::fs::read_link(link_to(handle)).map(|target| target.into_os_string().into_vec())
    }

    pub fn make_node(_folder: &OwnedFd, _name: &str, mode: u32) -> io::Result<()> {
        Err(io::Error::other(format!(
            "macOS cannot make a {:?} in a folder's handle",
            FileType::from_raw_mode(mode as RawMode)
        )))
    }

    pub fn clone_file(original: &File, copy: &Path) -> io::Result<()> {
        Ok(rustix::fs::fclonefileat(
            original,
            CWD,
            copy,
            rustix::fs::CloneFlags::empty(),
        )?)
    }

    pub fn sync_file_system(_folder: &File) -> Option<io::Result<()>> {
        None
    }

    pub fn file_clock() -> jiff::Timestamp {
        jiff::Timestamp::now()
    }

    impl Watches {
        pub(super) fn open() -> io::Result<Self> {
            io::pipe().map(|(queue, other_end)| Self {
                queue: queue.into(),
                _never_written: Some(other_end.into()),
            })
        }

        pub fn add(&self, _path: impl AsRef<Path>, _what: Watched) -> Result<i32, Errno> {
            Err(Errno::NOSYS)
        }

        pub fn remove(&self, _watch: i32) {}

        pub fn take(&self) -> Vec<Sighting> {
            Vec::new()
        }
    }
}

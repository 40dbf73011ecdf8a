//! Plumbing that several layers need, with one face for Linux and macOS.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, OFlags, RawMode, Stat};
use rustix::io::Errno;

use crate::error::{Context, Result};

pub use native::{HANDLE, clone_file, file_clock, link_to, make_node, open_beneath, read_link};

pub fn mode(bits: u32) -> Mode {
    Mode::from_raw_mode(bits as RawMode)
}

/// With the bits for its type.
#[allow(clippy::useless_conversion, reason = "it is narrower on macOS")]
pub fn mode_of(stat: &Stat) -> u32 {
    stat.st_mode.into()
}

/// Sends a GET through the proxy in `HTTP_PROXY`, if that is set, as a program in the sandbox would.
pub fn ask_proxy(url: &str) -> io::Result<Option<std::net::TcpStream>> {
    let Ok(proxy) = std::env::var("HTTP_PROXY") else { return Ok(None) };
    let proxy = proxy.trim_start_matches("http://");
    let (log_in, address) = proxy.split_once('@').unwrap_or(("", proxy));
    let log_in = base64::Engine::encode(&base64::engine::general_purpose::STANDARD, log_in);
    let request =
        format!("GET {url} HTTP/1.1\r\nProxy-Authorization: Basic {log_in}\r\nConnection: close\r\n\r\n");
    let mut stream = std::net::TcpStream::connect(address)?;
    io::Write::write_all(&mut stream, request.as_bytes()).map(|()| Some(stream))
}

#[derive(Clone, Copy)]
pub enum Watched {
    Opens,
    ClosesAfterWriting,
}

pub struct Sighting {
    pub watch: i32,
    /// Whether it only says that the watch has ended, as it does when the file goes.
    pub is_end: bool,
}

/// Watches on single files. Only the supervised back end adds any, so macOS has none.
pub struct Watches {
    queue: OwnedFd,
    #[cfg(not(target_os = "linux"))]
    _never_written: OwnedFd,
}

impl AsFd for Watches {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

impl Watches {
    pub fn new() -> Result<Self> {
        Self::open()
            .context("cannot watch files")
            .map_err(|error| error.hint("close other file watchers, or raise fs.inotify.max_user_instances"))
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
        rustix::fs::openat2(CWD, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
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
        let file =
            std::os::unix::fs::OpenOptionsExt::mode(File::options().write(true).create_new(true), 0o600)
                .open(copy)?;
        rustix::fs::ioctl_ficlone(&file, original)
            .or_else(|errno| std::fs::remove_file(copy).and(Err(errno.into())))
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
                Watched::ClosesAfterWriting => WatchFlags::CLOSE_WRITE,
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
                reader.next().ok().map(|event| Sighting {
                    watch: event.wd(),
                    is_end: event.events().contains(ReadFlags::IGNORED),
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
        let (flags, plainly) = (flags | OFlags::CLOEXEC, flag(libc::O_NOFOLLOW_ANY));
        match path.parent().zip(path.file_name()).filter(|_| flags.contains(OFlags::NOFOLLOW)) {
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
        rustix::fs::getpath(handle).map(|path| path.to_string_lossy().into()).unwrap_or_default()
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
        Ok(rustix::fs::fclonefileat(original, CWD, copy, rustix::fs::CloneFlags::empty())?)
    }

    pub fn file_clock() -> jiff::Timestamp {
        jiff::Timestamp::now()
    }

    impl Watches {
        pub(super) fn open() -> io::Result<Self> {
            io::pipe()
                .map(|(queue, other_end)| Self { queue: queue.into(), _never_written: other_end.into() })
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

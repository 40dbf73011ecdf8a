//! The Linux side of `os`.

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::LazyLock;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::fs::{CWD, FallocateFlags, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;
use rustix::path::DecInt;

use super::watch::{FileEvent, WatchEvent, Watched, Watches};

/// Opens a file only to refer to it.
pub const HANDLE: OFlags = OFlags::PATH;

/// Reading through such a descriptor leaves the time of last access alone. Only the file's owner may ask for it.
pub const NO_ACCESS_TIME: OFlags = OFlags::NOATIME;

/// Opens a canonical path of any length. A symlink on the way means that it no longer is one, and fails with ELOOP.
pub fn open_beneath(path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
    let mut folder: Option<OwnedFd> = None;
    let mut rest = path.as_os_str().as_encoded_bytes();
    loop {
        let open = |part: &[u8], flags: OFlags| {
            let start = folder.as_ref().map_or(CWD, AsFd::as_fd);
            let flags = flags | OFlags::CLOEXEC;
            rustix::fs::openat2(start, part, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
        };
        let Some(longest) = rest.get(..libc::PATH_MAX as usize) else {
            return open(rest, flags);
        };
        let slash = memchr::memrchr(b'/', longest).ok_or(Errno::NAMETOOLONG)?;
        folder = Some(open(&rest[..slash], HANDLE | OFlags::DIRECTORY)?);
        rest = &rest[slash + 1..];
    }
}

/// The kind of network file system that holds `path`, if it is on one.
pub fn network_file_system(path: &Path) -> Option<&'static str> {
    network_kind(rustix::fs::statfs(path).ok()?.f_type as u32)
}

/// By the numbers in statfs(2).
fn network_kind(magic: u32) -> Option<&'static str> {
    match magic {
        0x6969 => Some("NFS"),
        0x517b | 0xff53_4d42 | 0xfe53_4d42 => Some("SMB"),
        0x5346_414f | 0x6b41_4653 => Some("AFS"),
        0x0102_1997 => Some("9P"),
        0x00c3_6400 => Some("CephFS"),
        0x0bd0_0bd0 => Some("Lustre"),
        0x4750_4653 => Some("GPFS"),
        _ => None,
    }
}

/// A path by which this process reaches exactly what `handle` refers to.
pub fn link_to(handle: impl AsFd) -> String {
    format!("/proc/self/fd/{}", handle.as_fd().as_raw_fd())
}

/// `/proc/self/fd`, which is kept open since it takes long to look up.
pub fn own_descriptors() -> Option<&'static OwnedFd> {
    static FOLDER: LazyLock<Option<OwnedFd>> = LazyLock::new(|| {
        rustix::fs::open("/proc/self/fd", HANDLE | OFlags::CLOEXEC, Mode::empty()).ok()
    });
    FOLDER.as_ref()
}

/// Opens exactly what `handle` refers to.
pub fn reopen(handle: impl AsFd, flags: OFlags) -> Result<OwnedFd, Errno> {
    match own_descriptors() {
        Some(folder) => rustix::fs::openat(folder, DecInt::from_fd(&handle), flags, Mode::empty()),
        None => rustix::fs::open(link_to(&handle), flags, Mode::empty()),
    }
}

pub fn read_link(handle: &OwnedFd) -> Result<Vec<u8>, Errno> {
    rustix::fs::readlinkat(handle, "", Vec::new()).map(std::ffi::CString::into_bytes)
}

pub fn make_node(folder: &OwnedFd, name: &str, mode: u32) -> Result<(), Errno> {
    rustix::fs::mknodat(folder, name, FileType::from_raw_mode(mode), Mode::RUSR, 0)
}

/// Makes a new file that shares the blocks of another, where the file system can.
pub fn clone_file(original: &File, copy: &Path) -> io::Result<()> {
    let file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(copy)?;
    if let Err(errno) = rustix::fs::ioctl_ficlone(&file, original) {
        std::fs::remove_file(copy)?;
        return Err(errno.into());
    }
    Ok(())
}

/// Makes a part of a file read as zeros, and frees its whole blocks.
pub fn punch_hole(file: &File, offset: u64, length: u64) -> io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(rustix::fs::fallocate(file, flags, offset, length)?)
}

/// Flushes the whole file system that holds `folder`. None where there is no such call.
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
                WatchFlags::OPEN | WatchFlags::CLOSE | WatchFlags::ATTRIB | WatchFlags::MOVE_SELF
            }
            Watched::UsesInside => WatchFlags::OPEN | WatchFlags::CLOSE | WatchFlags::ONLYDIR,
        };
        inotify::add_watch(&self.queue, path.as_ref(), events)
    }

    pub fn remove(&self, watch: i32) {
        // It is gone already if the file is.
        let _ = inotify::remove_watch(&self.queue, watch);
    }

    pub fn take(&self) -> Vec<WatchEvent> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.queue, &mut buffer);
        let mut events = Vec::new();
        while let Ok(event) = reader.next() {
            events.push(WatchEvent {
                watch: event.wd(),
                kind: classify(event.events()),
            });
        }
        events
    }
}

fn classify(flags: ReadFlags) -> FileEvent {
    if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
        FileEvent::Overflow
    } else if flags.contains(ReadFlags::OPEN) {
        FileEvent::Open
    } else if flags.contains(ReadFlags::CLOSE_NOWRITE) {
        FileEvent::CloseAfterReading
    } else if flags.contains(ReadFlags::CLOSE_WRITE) {
        FileEvent::CloseAfterWriting
    } else if flags.intersects(ReadFlags::ATTRIB | ReadFlags::MOVE_SELF) {
        FileEvent::Renamed
    } else {
        FileEvent::WatchEnded
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn network_file_systems_are_told_from_local_ones() {
        for (magic, kind) in [
            (libc::NFS_SUPER_MAGIC, Some("NFS")),
            (libc::SMB_SUPER_MAGIC, Some("SMB")),
            (libc::AFS_SUPER_MAGIC, Some("AFS")),
            (libc::EXT4_SUPER_MAGIC, None),
            (libc::BTRFS_SUPER_MAGIC, None),
            (libc::OVERLAYFS_SUPER_MAGIC, None),
        ] {
            assert_eq!(network_kind(magic as u32), kind);
        }
        assert_eq!(network_file_system("/proc".as_ref()), None);
    }
}

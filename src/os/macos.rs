//! The macOS side of `os`.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, OFlags, RawMode};
use rustix::io::Errno;

use super::watch::{WatchEvent, Watched, Watches};

const fn flag(bits: i32) -> OFlags {
    OFlags::from_bits_retain(bits.cast_unsigned())
}

pub const HANDLE: OFlags = flag(libc::O_EVTONLY | libc::O_NONBLOCK);

pub const NO_ACCESS_TIME: OFlags = OFlags::empty();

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

pub fn reopen(handle: impl AsFd, flags: OFlags) -> Result<OwnedFd, Errno> {
    rustix::fs::open(link_to(&handle), flags, Mode::empty())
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

pub fn punch_hole(_file: &File, _offset: u64, _length: u64) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn network_file_system(path: &Path) -> Option<&'static str> {
    let name = rustix::fs::statfs(path).ok()?.f_fstypename;
    let name = name.map(|letter| letter as u8);
    [("nfs\0", "NFS"), ("smbfs\0", "SMB"), ("afpfs\0", "AFP")]
        .into_iter()
        .find_map(|(own, kind)| name.starts_with(own.as_bytes()).then_some(kind))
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

    pub fn take(&self) -> Vec<WatchEvent> {
        Vec::new()
    }
}

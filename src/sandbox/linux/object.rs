//! What a path resolves to: an object that exists, or a name in a folder. Both are held by descriptor.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat};
use rustix::io::{Errno, Result};
use rustix::path::DecInt;

use super::task::read_link;
use crate::os::{self, link_to};

/// Opens something only to refer to it, with no right to read or write.
pub const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// A path may be this much longer than PATH_MAX.
const MAX_BYTES_BEYOND: usize = 28 << 10;

/// Something that exists.
pub struct Object {
    pub handle: OwnedFd,
    pub stat: Stat,
    /// Canonical. For an unlinked file, where it was; for a pipe or a socket, the kernel's label.
    pub path: PathBuf,
    pub is_unlinked: bool,
}

/// A name in a folder, whether or not anything has it.
pub struct Entry {
    pub folder: OwnedFd,
    pub name: OsString,
    pub has_trailing_slash: bool,
}

/// What a path leads to: something that exists, or a name that is free.
pub enum Found {
    Object(Object),
    Free(Entry),
}

pub fn path_of(handle: impl AsFd) -> Result<PathBuf> {
    match kernels_path(&handle) {
        Err(Errno::NAMETOOLONG) => path_from_above(handle.as_fd()),
        found => found,
    }
}

fn kernels_path(handle: impl AsFd) -> Result<PathBuf> {
    match os::own_descriptors() {
        Some(folder) => read_link(folder, DecInt::from_fd(&handle)),
        None => read_link(CWD, link_to(&handle)),
    }
}

/// The kernel gives no path beyond PATH_MAX. A folder's is found by looking for it in its parent.
fn path_from_above(folder: BorrowedFd) -> Result<PathBuf> {
    let mut below = PathBuf::new();
    let mut child = rustix::io::fcntl_dupfd_cloexec(folder, 0)?;
    while below.as_os_str().len() < MAX_BYTES_BEYOND {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let parent =
            rustix::fs::openat(&child, "..", flags, Mode::empty()).or(Err(Errno::NAMETOOLONG))?;
        let name = name_in(&parent, &rustix::fs::fstat(&child)?).ok_or(Errno::NAMETOOLONG)?;
        below = Path::new(&name).iter().chain(&below).collect();
        match kernels_path(&parent) {
            Err(Errno::NAMETOOLONG) => child = parent,
            above => return Ok(above?.join(below)),
        }
    }
    Err(Errno::NAMETOOLONG)
}

fn name_in(folder: &OwnedFd, wanted: &Stat) -> Option<OsString> {
    let entry = Dir::read_from(folder)
        .ok()?
        .map_while(Result::ok)
        .find(|entry| {
            rustix::fs::statat(folder, entry.file_name(), AtFlags::SYMLINK_NOFOLLOW)
                .is_ok_and(|found| is_same_file(&found, wanted))
        })?;
    Some(OsStr::from_bytes(entry.file_name().to_bytes()).into())
}

pub fn kind(stat: &Stat) -> FileType {
    FileType::from_raw_mode(stat.st_mode)
}

pub fn is_same_file(a: &Stat, b: &Stat) -> bool {
    (a.st_dev, a.st_ino) == (b.st_dev, b.st_ino)
}

/// The process that a path in `/proc` is about.
pub fn proc_owner(path: &Path) -> Option<i32> {
    path.strip_prefix("/proc")
        .ok()?
        .iter()
        .next()?
        .to_str()?
        .parse()
        .ok()
}

impl Object {
    pub fn new(handle: OwnedFd) -> Result<Self> {
        let stat = rustix::fs::fstat(&handle)?;
        let path = path_of(&handle)?;
        // The kernel marks an unlinked file with this suffix, but a real name can end in it too.
        if let Some(former) = path.as_os_str().as_bytes().strip_suffix(b" (deleted)")
            && !rustix::fs::lstat(&path).is_ok_and(|named| is_same_file(&named, &stat))
        {
            let path = OsStr::from_bytes(former).into();
            return Ok(Self {
                handle,
                stat,
                path,
                is_unlinked: true,
            });
        }
        Ok(Self {
            handle,
            stat,
            path,
            is_unlinked: false,
        })
    }

    /// What has this name, however long its path. A symlink is not followed.
    pub fn at(entry: &Entry) -> Result<Self> {
        match Self::new(entry.handle()?) {
            Err(Errno::NAMETOOLONG) => {
                let handle = entry.handle()?;
                Ok(Self {
                    stat: rustix::fs::fstat(&handle)?,
                    handle,
                    path: entry.path()?,
                    is_unlinked: false,
                })
            }
            found => found,
        }
    }

    pub fn kind(&self) -> FileType {
        kind(&self.stat)
    }

    /// A pipe, a socket or a memfd: only a descriptor inside the sandbox leads to it.
    pub fn is_anonymous(&self) -> bool {
        !self.path.is_absolute()
            || self.is_unlinked && self.path.as_os_str().as_bytes().starts_with(b"/memfd:")
    }

    /// Opens the same file for real, through its handle, so no path is looked up again.
    pub fn reopen(&self, flags: OFlags) -> Result<OwnedFd> {
        let flags = flags.difference(OFlags::CREATE | OFlags::EXCL | OFlags::NOFOLLOW)
            | OFlags::NOCTTY
            | OFlags::CLOEXEC;
        match os::reopen(&self.handle, flags) {
            // Another thread holds a lease for an instant, to learn whether the file has a writer.
            Err(Errno::AGAIN) if self.kind().is_file() => {
                std::thread::sleep(std::time::Duration::from_millis(5));
                os::reopen(&self.handle, flags)
            }
            opened => opened,
        }
    }
}

impl Entry {
    pub fn path(&self) -> Result<PathBuf> {
        let path = path_of(&self.folder)?.join(&self.name);
        // No name can be made in a folder that was removed, nor in /proc.
        let is_closed = rustix::fs::fstat(&self.folder)?.st_nlink == 0
            || path.starts_with("/proc") && self.stat()?.is_none();
        if is_closed {
            Err(Errno::NOENT)
        } else {
            Ok(path)
        }
    }

    /// The last part as the target wrote it. Calls that make or remove a name never follow it.
    pub fn as_written(&self) -> OsString {
        let mut name = self.name.clone();
        if self.has_trailing_slash {
            name.push("/");
        }
        name
    }

    /// `.` and `..`, which no call can make, remove or rename.
    pub fn is_dots(&self) -> bool {
        self.name == "." || self.name == ".."
    }

    pub fn stat(&self) -> Result<Option<Stat>> {
        match rustix::fs::statat(&self.folder, &self.name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            result => result.map(Some),
        }
    }

    pub fn handle(&self) -> Result<OwnedFd> {
        rustix::fs::openat(
            &self.folder,
            &self.name,
            HANDLE | OFlags::NOFOLLOW,
            Mode::empty(),
        )
    }
}

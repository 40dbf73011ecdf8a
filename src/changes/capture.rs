//! Reads the state of a path into the store.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::event::FileState;
use crate::timeline::Blobs;

pub const MAX_FILE_BYTES: u64 = 512 << 20;

/// Opens a canonical path. A symlink on the way means that it no longer is one, and fails with ELOOP.
pub fn open_beneath(path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
    rustix::fs::openat2(CWD, path, flags | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS)
}

/// Fails if there is content that could not be saved.
pub fn capture(blobs: &Blobs, path: &Path) -> io::Result<FileState> {
    inspect(path, |handle, size, mode| {
        if size > MAX_FILE_BYTES {
            return Err(io::Error::other(format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20)));
        }
        let (blob, size) = blobs.put(open_to_read(handle, mode)?, MAX_FILE_BYTES)?;
        Ok(FileState::File { blob, size, mode })
    })
}

pub fn capture_or_note(blobs: &Blobs, path: &Path) -> FileState {
    capture(blobs, path).unwrap_or_else(not_kept)
}

/// The state of a path whose content is not wanted.
pub fn glance(path: &Path, why: &str) -> FileState {
    inspect(path, |_, _, _| Ok(not_kept(why))).unwrap_or_else(not_kept)
}

fn not_kept(why: impl ToString) -> FileState {
    FileState::NotKept { why: why.to_string() }
}

fn inspect(
    path: &Path,
    file: impl FnOnce(&OwnedFd, u64, u32) -> io::Result<FileState>,
) -> io::Result<FileState> {
    let handle = match open_beneath(path, OFlags::PATH | OFlags::NOFOLLOW) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG) if is_unreachable(path) => {
            return Ok(FileState::Absent);
        }
        result => result?,
    };
    let stat = rustix::fs::fstat(&handle)?;
    let mode = stat.st_mode & 0o7777;
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => file(&handle, stat.st_size.cast_unsigned(), mode),
        FileType::Directory => Ok(FileState::Folder { mode }),
        FileType::Symlink => {
            let target = rustix::fs::readlinkat(&handle, "", Vec::new())?;
            Ok(FileState::Symlink { target: OsString::from_vec(target.into_bytes()).into() })
        }
        FileType::Fifo | FileType::Socket => Ok(FileState::Node { mode: stat.st_mode }),
        _ => Ok(not_kept("it is a device")),
    }
}

/// A file can exist at a path too long to open, and must not pass for absent.
fn is_unreachable(path: &Path) -> bool {
    path.as_os_str().len() < libc::PATH_MAX as usize
}

/// Lends the owner the right to read, if the file's mode withholds it.
fn open_to_read(handle: &OwnedFd, mode: u32) -> io::Result<File> {
    let link = format!("/proc/self/fd/{}", handle.as_raw_fd());
    File::open(&link).or_else(|error| {
        if mode & 0o400 != 0 || rustix::fs::chmod(&link, Mode::from_raw_mode(mode | 0o400)).is_err() {
            return Err(error);
        }
        let file = File::open(&link);
        rustix::fs::chmod(&link, Mode::from_raw_mode(mode))?;
        file
    })
}

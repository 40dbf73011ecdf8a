//! Gives vetted content its name.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::os::fd::BorrowedFd;

use rustix::fs::{AtFlags, CWD, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use crate::os::{self, link_to};

/// The tree's lock is held, so one name is enough.
fn temp_name() -> String {
    format!(".chiton-vetted-{}", std::process::id())
}

/// Puts a fresh file in place, so that no descriptor or link that the agent kept can change it later.
pub fn install_copy(
    folder: BorrowedFd,
    name: &OsStr,
    content: &[u8],
    mode: u32,
    flags: RenameFlags,
) -> Result<()> {
    let create = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut copy = File::from(rustix::fs::openat(
        folder,
        temp_name(),
        create,
        os::mode(mode & 0o777),
    )?);
    let written = copy
        .write_all(content)
        .map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO));
    drop(copy);
    rename_or_remove(folder, name, written, flags)
}

/// Names the very file that was written. Git has noted its inode, and would take any other for changed.
pub fn install_itself(folder: BorrowedFd, name: &OsStr, file: &File) -> Result<()> {
    rustix::fs::linkat(
        CWD,
        link_to(file),
        folder,
        temp_name(),
        AtFlags::SYMLINK_FOLLOW,
    )?;
    rename_or_remove(folder, name, Ok(()), RenameFlags::empty())
}

fn rename_or_remove(
    folder: BorrowedFd,
    name: &OsStr,
    written: Result<()>,
    flags: RenameFlags,
) -> Result<()> {
    let installed =
        written.and_then(|()| rustix::fs::renameat_with(folder, temp_name(), folder, name, flags));
    if installed.is_err() {
        let _ = rustix::fs::unlinkat(folder, temp_name(), AtFlags::empty());
    }
    installed
}

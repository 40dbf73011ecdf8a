//! Looks into folders whose mode shuts out their own owner, as `chmod 644 folder` does.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use rustix::io::Errno;

use crate::os::{self, link_to};

/// Runs `step`. If it is refused, runs it again while `folder` and those above it are open to their owner.
fn unlocking<T, E>(
    folder: &Path,
    is_refusal: fn(&E) -> bool,
    step: impl Fn() -> Result<T, E>,
) -> Result<T, E> {
    match step() {
        Err(error) if is_refusal(&error) => {}
        result => return result,
    }
    let mut unlocked = Vec::new();
    for folder in folder.ancestors().collect::<Vec<_>>().into_iter().rev() {
        let Ok(handle) = os::open_beneath(folder, os::HANDLE | OFlags::DIRECTORY).map(File::from)
        else {
            break;
        };
        let Ok(mode) = handle.metadata().map(|metadata| metadata.mode() & 0o7777) else {
            break;
        };
        if mode & 0o500 != 0o500
            && rustix::fs::chmod(link_to(&handle), os::mode(mode | 0o500)).is_ok()
        {
            unlocked.push((handle, mode));
        }
    }
    let result = step();
    for (handle, mode) in unlocked.iter().rev() {
        // The same call has just worked.
        let _ = rustix::fs::chmod(link_to(handle), os::mode(*mode));
    }
    result
}

pub fn open_beneath(path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
    unlocking(
        path.parent().unwrap_or(path),
        |errno| *errno == Errno::ACCESS,
        || os::open_beneath(path, flags),
    )
}

/// Of `path` itself, which is reached by no symlink.
pub fn metadata(path: &Path) -> Option<std::fs::Metadata> {
    File::from(open_beneath(path, os::HANDLE | OFlags::NOFOLLOW).ok()?)
        .metadata()
        .ok()
}

pub fn children(folder: &Path) -> io::Result<Vec<PathBuf>> {
    unlocking(
        folder,
        |error: &io::Error| error.kind() == io::ErrorKind::PermissionDenied,
        || os::children(folder),
    )
}

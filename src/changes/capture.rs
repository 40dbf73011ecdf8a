//! Reads the state of a path into the store.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{FileType, OFlags, Stat};
use rustix::io::Errno;

use super::held::{Held, Queue};
use super::links::LinkFinder;
use crate::event::{BlobId, FileState, Links};
use crate::os::{self, link_to, open_beneath};
use crate::policy::StoreLimits;
use crate::timeline::Blobs;

#[derive(Clone, Copy)]
pub struct Camera<'a> {
    pub blobs: &'a Blobs,
    pub links: &'a LinkFinder,
    /// None for what the user asked for, which is kept whatever it takes.
    pub limits: Option<StoreLimits>,
}

impl Camera<'_> {
    /// Fails if there is content that could not be saved.
    pub fn capture(self, path: &Path) -> io::Result<FileState> {
        self.read_file(path, |file, stat| self.store(file, size_of(stat)))
    }

    fn store(self, file: File, size: u64) -> io::Result<(BlobId, u64)> {
        let (largest, budget) =
            self.limits.map_or((u64::MAX, u64::MAX), |limits| (limits.max_file_size.0, limits.max_size.0));
        match size > largest {
            true => Err(io::Error::other(format!(
                "it is larger than store.max_file_size ({})",
                crate::event::text::bytes(largest)
            ))),
            false => self
                .blobs
                .put_clone(&file, size, budget)
                .map_or_else(|| self.blobs.put(file, largest, budget), Ok),
        }
    }

    pub fn capture_or_note(self, path: &Path) -> FileState {
        self.capture(path).unwrap_or_else(|error| note_failure(path, &error))
    }

    /// The same, but small content is only held. It must be stored before the state is recorded.
    pub fn capture_or_hold(self, path: &Path, queue: &mut Queue) -> (FileState, Option<Arc<Held>>) {
        let mut held = None;
        let state = self.read_file(path, |mut file, stat| {
            let size = size_of(stat);
            if let Some(limits) =
                self.limits.filter(|limits| size <= limits.max_file_size.0 && queue.has_room_for(size))
            {
                let mut content = Vec::with_capacity(size as usize + 1);
                if (&file).take(size + 1).read_to_end(&mut content)? as u64 == size {
                    let id = Blobs::name(&content);
                    held = Some(queue.hold(content, stamp_of(stat), limits));
                    return Ok((id, size));
                }
                file.rewind()?;
            }
            self.store(file, size)
        });
        (state.unwrap_or_else(|error| note_failure(path, &error)), held)
    }

    /// Names the content, and stores nothing.
    pub fn identify(self, path: &Path) -> io::Result<FileState> {
        self.read_file(path, |file, _| Blobs::hash(file))
    }

    fn read_file(
        self,
        path: &Path,
        read: impl FnOnce(File, &Stat) -> io::Result<(BlobId, u64)>,
    ) -> io::Result<FileState> {
        inspect(path, |handle, stat| {
            let mode = os::mode_of(stat) & 0o7777;
            let (blob, size) = read(open_to_read(handle, mode)?, stat)?;
            // Git links and unlinks every object that it writes.
            let is_linked = stat.st_nlink > 1 && !path.iter().any(|part| part == ".git");
            let names = if is_linked { self.links.other_names(path).0 } else { Vec::new() };
            Ok(FileState::File {
                blob,
                size,
                mode,
                links: Links(names.into_iter().map(Into::into).collect()),
            })
        })
    }
}

/// Changes whenever a file does.
pub fn stamp(path: &Path) -> Option<String> {
    rustix::fs::lstat(path).ok().as_ref().map(stamp_of)
}

fn stamp_of(stat: &Stat) -> String {
    format!("{} {} {}.{}", stat.st_ino, stat.st_size, stat.st_ctime, stat.st_ctime_nsec)
}

fn size_of(stat: &Stat) -> u64 {
    stat.st_size.cast_unsigned()
}

fn note_failure(path: &Path, error: &io::Error) -> FileState {
    FileState::NotKept { why: error.to_string(), stamp: stamp(path) }
}

/// The state of a path whose content is not wanted.
pub fn glance(path: &Path, why: &str) -> FileState {
    inspect(path, |_, _| Ok(not_kept(why))).unwrap_or_else(not_kept)
}

fn not_kept(why: impl ToString) -> FileState {
    FileState::NotKept { why: why.to_string(), stamp: None }
}

fn inspect(
    path: &Path,
    file: impl FnOnce(&OwnedFd, &Stat) -> io::Result<FileState>,
) -> io::Result<FileState> {
    let handle = match open_beneath(path, os::HANDLE | OFlags::NOFOLLOW) {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG) if is_unreachable(path) => {
            return Ok(FileState::Absent);
        }
        result => result?,
    };
    let stat = rustix::fs::fstat(&handle)?;
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => file(&handle, &stat),
        FileType::Directory => Ok(FileState::Folder { mode: os::mode_of(&stat) & 0o7777 }),
        FileType::Symlink => {
            Ok(FileState::Symlink { target: OsString::from_vec(os::read_link(&handle)?).into() })
        }
        FileType::Fifo | FileType::Socket => Ok(FileState::Node { mode: os::mode_of(&stat) }),
        _ => Ok(not_kept("it is a device")),
    }
}

/// A file can exist at a path too long to open, and must not pass for absent.
fn is_unreachable(path: &Path) -> bool {
    path.as_os_str().len() < libc::PATH_MAX as usize
}

/// Lends the owner the right to read, if the file's mode withholds it.
fn open_to_read(handle: &OwnedFd, mode: u32) -> io::Result<File> {
    let link = link_to(handle);
    File::open(&link).or_else(|error| {
        if mode & 0o400 != 0 || rustix::fs::chmod(&link, os::mode(mode | 0o400)).is_err() {
            return Err(error);
        }
        let file = File::open(&link);
        rustix::fs::chmod(&link, os::mode(mode))?;
        file
    })
}

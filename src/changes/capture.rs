//! Reads the state of a path into the store.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use jiff::Timestamp;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::held::{Held, Queue};
use super::links::LinkFinder;
use super::locked;
use crate::event::{BlobId, FileState, Links};
use crate::os::{self, FileId, link_to, open_beneath};
use crate::policy::StoreLimits;
use crate::timeline::Blobs;

#[derive(Clone, Copy)]
pub struct Camera<'a> {
    pub blobs: &'a Blobs,
    pub links: &'a LinkFinder,
    /// None for what the user asked for, which is kept whatever it takes, also from a locked folder.
    pub limits: Option<StoreLimits>,
}

/// What becomes of a file's content.
pub enum Content<'a> {
    Store,
    /// Small content waits in this queue. It must be stored before its state is recorded.
    Hold(&'a mut Queue),
    /// It is only hashed.
    Name,
    /// It is not wanted, for this reason.
    Skip(&'a str),
}

#[derive(Clone)]
pub struct Snapshot {
    pub state: FileState,
    /// From just before the content was read. Only for a regular file.
    pub version: Option<Version>,
    pub held: Option<Arc<Held>>,
}

impl Snapshot {
    /// Its state, once any content that was held is in the store.
    pub fn stored(self, blobs: &Blobs) -> FileState {
        self.held
            .and_then(|held| held.store(blobs).err())
            .unwrap_or(self.state)
    }
}

impl From<FileState> for Snapshot {
    fn from(state: FileState) -> Self {
        Self {
            state,
            version: None,
            held: None,
        }
    }
}

/// Tells cheaply whether a file has changed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Version {
    pub file: FileId,
    pub size: u64,
    pub modified: Timestamp,
    /// Also moves with the mode and the names, and cannot be set back.
    pub changed: Timestamp,
}

impl Version {
    pub fn of(about: &Metadata) -> Self {
        let time = |seconds, nanoseconds: i64| {
            Timestamp::new(seconds, nanoseconds as i32).unwrap_or_default()
        };
        Self {
            file: FileId::of(about),
            size: about.len(),
            modified: time(about.mtime(), about.mtime_nsec()),
            changed: time(about.ctime(), about.ctime_nsec()),
        }
    }

    pub fn at(path: &Path) -> Option<Self> {
        path.symlink_metadata().ok().as_ref().map(Self::of)
    }

    pub fn of_open(file: &File) -> Option<Self> {
        file.metadata().ok().as_ref().map(Self::of)
    }

    pub fn has_same_content(self, other: Self) -> bool {
        (self.file, self.size, self.modified) == (other.file, other.size, other.modified)
    }
}

impl Camera<'_> {
    pub fn capture_or_note(self, path: &Path) -> FileState {
        self.snapshot_or_note(path, Content::Store).state
    }

    /// Names the content, and stores nothing.
    pub fn identify(self, path: &Path) -> io::Result<FileState> {
        self.snapshot(path, Content::Name)
            .map(|snapshot| snapshot.state)
    }

    pub fn snapshot_or_note(self, path: &Path, content: Content) -> Snapshot {
        self.snapshot(path, content)
            .unwrap_or_else(|error| note_failure(&error, path.symlink_metadata().ok()))
    }

    /// Fails if there is content that could not be saved.
    pub fn snapshot(self, path: &Path, content: Content) -> io::Result<Snapshot> {
        let open = if self.limits.is_none() {
            locked::open_beneath
        } else {
            open_beneath
        };
        let handle = match open(path, os::HANDLE | OFlags::NOFOLLOW) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NAMETOOLONG)
                if is_unreachable(path) =>
            {
                return Ok(FileState::Absent.into());
            }
            result => File::from(result?),
        };
        let about = handle.metadata()?;
        let kind = about.file_type();
        let state = if kind.is_file() {
            return match content {
                Content::Skip(_) => self.read(path, &handle, &about, content),
                _ => self.read(path, &open_to_read(&handle, about.mode())?, &about, content),
            };
        } else if kind.is_dir() {
            FileState::Folder {
                mode: about.mode() & 0o7777,
            }
        } else if kind.is_symlink() {
            FileState::Symlink {
                target: OsString::from_vec(os::read_link(&handle.into())?).into(),
            }
        } else if kind.is_fifo() || kind.is_socket() {
            FileState::Node { mode: about.mode() }
        } else {
            FileState::NotKept {
                why: "it is a device".into(),
                stamp: None,
                inode: None,
            }
        };
        Ok(state.into())
    }

    /// Reads the file behind `reader`, whatever `path` leads to by now.
    pub fn snapshot_of_open(self, path: &Path, mut reader: &File, content: Content) -> Snapshot {
        let read = || {
            if !matches!(content, Content::Skip(_)) {
                reader.rewind()?;
            }
            self.read(path, reader, &reader.metadata()?, content)
        };
        read().unwrap_or_else(|error| note_failure(&error, reader.metadata().ok()))
    }

    fn read(
        self,
        path: &Path,
        file: &File,
        about: &Metadata,
        content: Content,
    ) -> io::Result<Snapshot> {
        let version = Some(Version::of(about));
        let mut held = None;
        let (blob, size) = match content {
            Content::Store => self.store(file, about.len())?,
            Content::Name => Blobs::hash(file)?,
            Content::Hold(queue) => match self.hold(file, about, queue)? {
                Some((id, waiting)) => {
                    held = Some(waiting);
                    (id, about.len())
                }
                None => self.store(file, about.len())?,
            },
            Content::Skip(why) => {
                let state = FileState::NotKept {
                    why: why.into(),
                    stamp: None,
                    inode: Some(os::identity_of(about)),
                };
                return Ok(Snapshot {
                    state,
                    version,
                    held,
                });
            }
        };
        // Git links and unlinks every object that it writes.
        let is_linked = about.nlink() > 1 && !path.iter().any(|part| part == ".git");
        let names = if is_linked {
            self.links.other_names(path).0
        } else {
            Vec::new()
        };
        let links = Links(names.into_iter().map(Into::into).collect());
        Ok(Snapshot {
            state: FileState::File {
                blob,
                size,
                mode: about.mode() & 0o7777,
                links,
            },
            version,
            held,
        })
    }

    fn store(self, file: &File, size: u64) -> io::Result<(BlobId, u64)> {
        let (largest, budget) = self.limits.map_or((u64::MAX, u64::MAX), |limits| {
            (limits.max_file_size.0, limits.max_size.0)
        });
        if size > largest {
            let largest = crate::event::text::bytes(largest);
            return Err(io::Error::other(format!(
                "it is larger than store.max_file_size ({largest})"
            )));
        }
        self.blobs
            .put_clone(file, size, budget)
            .map_or_else(|| self.blobs.put(file, largest, budget), Ok)
    }

    /// None if the content is to be stored at once instead.
    fn hold(
        self,
        mut file: &File,
        about: &Metadata,
        queue: &mut Queue,
    ) -> io::Result<Option<(BlobId, Arc<Held>)>> {
        let size = about.len();
        let Some(limits) = self
            .limits
            .filter(|limits| size <= limits.max_file_size.0 && queue.has_room_for(size))
        else {
            return Ok(None);
        };
        let mut content = Vec::with_capacity(size as usize + 1);
        if file.take(size + 1).read_to_end(&mut content)? as u64 != size {
            return file.rewind().map(|()| None);
        }
        Ok(Some((
            Blobs::name(&content),
            queue.hold(content, stamp_of(about), limits),
        )))
    }
}

/// Changes whenever a file does.
pub fn stamp(path: &Path) -> Option<String> {
    path.symlink_metadata().ok().as_ref().map(stamp_of)
}

fn stamp_of(about: &Metadata) -> String {
    format!(
        "{} {} {}.{}",
        about.ino(),
        about.len(),
        about.ctime(),
        about.ctime_nsec()
    )
}

fn note_failure(error: &io::Error, about: Option<Metadata>) -> Snapshot {
    let about = about.as_ref();
    let state = FileState::NotKept {
        why: error.to_string(),
        stamp: about.map(stamp_of),
        inode: about.map(os::identity_of),
    };
    Snapshot {
        state,
        version: about.map(Version::of),
        held: None,
    }
}

/// A file can exist at a path too long to open, and must not pass for absent.
fn is_unreachable(path: &Path) -> bool {
    path.as_os_str().len() < libc::PATH_MAX as usize
}

/// Opens the regular file behind `handle` again, read-only.
pub fn open_to_read(handle: impl AsFd, mode: u32) -> io::Result<File> {
    let link = link_to(handle);
    lending_read(&link, mode, || File::open(&link))
}

/// Another user's file may be writable and not readable. Then this only keeps hold of it.
pub fn reader_of(handle: BorrowedFd, mode: u32) -> rustix::io::Result<File> {
    open_to_read(handle, mode).or_else(|_| {
        rustix::fs::open(link_to(handle), os::HANDLE | OFlags::CLOEXEC, Mode::empty())
            .map(File::from)
    })
}

/// Lends the owner the right to read for one step, if the file's mode withholds it.
pub fn lending_read<T>(link: &str, mode: u32, step: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let mode = mode & 0o7777;
    step().or_else(|error| {
        if mode & 0o400 != 0 || rustix::fs::chmod(link, os::mode(mode | 0o400)).is_err() {
            return Err(error);
        }
        let result = step();
        rustix::fs::chmod(link, os::mode(mode))?;
        result
    })
}

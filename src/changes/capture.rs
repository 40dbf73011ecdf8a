//! Reads the state of a path into the store.

use std::ffi::OsString;
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::held::{Held, HeldQueue};
use super::links::LinkFinder;
use super::version::Version;
use super::{git, locked};
use crate::event::{BlobId, ContentId, FileState, Links, Stamp};
use crate::os::{self, ReadAt, link_to, open_beneath};
use crate::policy::StoreLimits;
use crate::timeline::{Blobs, Budget};

/// Reads paths into `Snapshot`s.
#[derive(Clone, Copy)]
pub struct Snapshotter<'a> {
    pub blobs: &'a Blobs,
    pub links: &'a LinkFinder,
    /// None for work that the user asked for, such as an undo. Content is then stored whatever its size,
    /// and folders that shut out their owner are opened.
    pub limits: Option<StoreLimits>,
}

/// What becomes of a file's content.
pub enum ContentMode<'a> {
    /// It is stored at once, as a reflink if it is large and the file system has them.
    Store,
    /// For what the agent left. Small content waits in this queue, and must be stored before its state is recorded.
    /// Large content is cut into chunks, so that each version costs what changed.
    Hold(&'a mut HeldQueue),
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
        if let Some(held) = self.held
            && let Err(not_kept) = held.store(blobs)
        {
            return not_kept;
        }
        self.state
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

impl Snapshotter<'_> {
    /// Stores the content. A failure becomes `FileState::NotKept`.
    pub fn state_or_not_kept(self, path: &Path) -> FileState {
        self.snapshot_or_not_kept(path, ContentMode::Store).state
    }

    /// Names the content, and stores nothing.
    pub fn identify(self, path: &Path) -> io::Result<FileState> {
        self.snapshot(path, ContentMode::Name)
            .map(|snapshot| snapshot.state)
    }

    pub fn snapshot_or_not_kept(self, path: &Path, content: ContentMode) -> Snapshot {
        self.snapshot(path, content)
            .unwrap_or_else(|error| not_kept(&error, os::metadata(path).ok()))
    }

    /// Fails if there is content that could not be saved.
    pub fn snapshot(self, path: &Path, content: ContentMode) -> io::Result<Snapshot> {
        let open = if self.limits.is_none() {
            locked::open_beneath
        } else {
            open_beneath
        };
        let handle = match open(path, os::HANDLE | OFlags::NOFOLLOW) {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => return Ok(FileState::Absent.into()),
            Err(Errno::NAMETOOLONG) if has_impossible_name(path) => {
                return Ok(FileState::Absent.into());
            }
            result => File::from(result?),
        };
        let metadata = handle.metadata()?;
        let kind = metadata.file_type();
        let state = if kind.is_file() {
            return match content {
                ContentMode::Skip(_) => self.read(path, &handle, &metadata, content),
                _ => self.read(
                    path,
                    &open_to_read(&handle, metadata.mode())?,
                    &metadata,
                    content,
                ),
            };
        } else if kind.is_dir() {
            FileState::Folder {
                mode: metadata.mode() & 0o7777,
            }
        } else if kind.is_symlink() {
            FileState::Symlink {
                target: OsString::from_vec(os::read_link(&handle.into())?).into(),
            }
        } else if kind.is_fifo() || kind.is_socket() {
            FileState::Node {
                mode: metadata.mode(),
            }
        } else {
            FileState::NotKept {
                why: "it is a device".into(),
                stamp: None,
                identity: None,
            }
        };
        Ok(state.into())
    }

    /// Reads the file behind `reader`, whatever `path` leads to by now.
    pub fn snapshot_of_open(self, path: &Path, reader: &File, content: ContentMode) -> Snapshot {
        match reader.metadata() {
            Ok(metadata) => self.snapshot_of(path, reader, &metadata, content),
            Err(error) => not_kept(&error, None),
        }
    }

    /// The same, for a caller that has just got its `metadata`.
    pub fn snapshot_of(
        self,
        path: &Path,
        reader: &File,
        metadata: &Metadata,
        content: ContentMode,
    ) -> Snapshot {
        self.read(path, reader, metadata, content)
            .unwrap_or_else(|error| not_kept(&error, reader.metadata().ok()))
    }

    fn read(
        self,
        path: &Path,
        file: &File,
        metadata: &Metadata,
        content: ContentMode,
    ) -> io::Result<Snapshot> {
        let version = Some(Version::of(metadata));
        let mut held = None;
        let ContentId { blob, size } = match content {
            ContentMode::Store => self.clone_or_store(path, file, metadata)?,
            ContentMode::Name => Blobs::hash(ReadAt::start_of(file))?,
            ContentMode::Hold(queue) => match self.hold(file, metadata, queue)? {
                Some((blob, waiting)) => {
                    held = Some(waiting);
                    ContentId {
                        blob,
                        size: metadata.len(),
                    }
                }
                None => self.store(path, file, metadata)?,
            },
            ContentMode::Skip(why) => {
                let state = FileState::NotKept {
                    why: why.into(),
                    stamp: None,
                    identity: Some(os::identity_of(metadata)),
                };
                return Ok(Snapshot {
                    state,
                    version,
                    held,
                });
            }
        };
        // Git links and unlinks every object that it writes.
        let is_linked = metadata.nlink() > 1 && !git::is_in_dot_git(path);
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
                mode: metadata.mode() & 0o7777,
                links,
            },
            version,
            held,
        })
    }

    fn budget(self, path: &Path) -> Budget<'_> {
        Budget {
            max_size: self.limits.map_or(u64::MAX, |limits| limits.max_size.0),
            path: Some(path),
        }
    }

    /// The size up to which a file is stored. Fails if this one is larger.
    fn check_size(self, metadata: &Metadata) -> io::Result<u64> {
        let largest = self
            .limits
            .map_or(u64::MAX, |limits| limits.max_file_size.0);
        if metadata.len() > largest {
            let largest = crate::event::text::bytes(largest);
            return Err(io::Error::other(format!(
                "it is larger than store.max_file_size ({largest})"
            )));
        }
        Ok(largest)
    }

    fn store(self, path: &Path, file: &File, metadata: &Metadata) -> io::Result<ContentId> {
        let largest = self.check_size(metadata)?;
        let budget = self.budget(path);
        if metadata.len() <= Blobs::MAX_UNCUT
            && let Some(content) = read_whole(file, metadata.len())?
        {
            let blob = BlobId::of(&content);
            self.blobs.put_hashed(&blob, &content, budget.max_size)?;
            let size = metadata.len();
            return Ok(ContentId { blob, size });
        }
        self.blobs.put(ReadAt::start_of(file), largest, budget)
    }

    fn clone_or_store(
        self,
        path: &Path,
        file: &File,
        metadata: &Metadata,
    ) -> io::Result<ContentId> {
        self.check_size(metadata)?;
        match self.blobs.put_clone(file, metadata, self.budget(path)) {
            Some(id) => Ok(id),
            None => self.store(path, file, metadata),
        }
    }

    /// None if the content is to be stored at once instead.
    fn hold(
        self,
        file: &File,
        metadata: &Metadata,
        queue: &mut HeldQueue,
    ) -> io::Result<Option<(BlobId, Arc<Held>)>> {
        let size = metadata.len();
        let Some(limits) = self
            .limits
            .filter(|limits| size <= limits.max_file_size.0 && queue.has_room_for(size))
        else {
            return Ok(None);
        };
        let Some(content) = read_whole(file, size)? else {
            return Ok(None);
        };
        let id = BlobId::of(&content);
        let held = queue.hold(id.clone(), content, Stamp::of(metadata), limits);
        Ok(Some((id, held)))
    }
}

/// With one system call. None if the file no longer has that size.
fn read_whole(file: &File, size: u64) -> io::Result<Option<Vec<u8>>> {
    let mut content = Vec::with_capacity(size as usize + 1);
    let length = rustix::io::pread(file, rustix::buffer::spare_capacity(&mut content), 0)?;
    Ok((length as u64 == size).then_some(content))
}

fn not_kept(error: &io::Error, metadata: Option<Metadata>) -> Snapshot {
    let metadata = metadata.as_ref();
    let state = FileState::NotKept {
        why: error.to_string(),
        stamp: metadata.map(Stamp::of),
        identity: metadata.map(os::identity_of),
    };
    Snapshot {
        state,
        version: metadata.map(Version::of),
        held: None,
    }
}

/// A file can exist at a path that is too long as a whole, and must not pass for absent.
fn has_impossible_name(path: &Path) -> bool {
    const NAME_MAX: usize = 255;
    path.as_os_str().len() < libc::PATH_MAX as usize
        || path.iter().any(|name| name.len() > NAME_MAX)
}

/// Opens the regular file behind `handle` again, read-only.
pub fn open_to_read(handle: impl AsFd, mode: u32) -> io::Result<File> {
    let open = || os::read_unnoticed(|flags| os::reopen(&handle, flags));
    open().or_else(|_| lending_read(&link_to(&handle), mode, open))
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

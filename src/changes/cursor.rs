//! Goes through many paths in order, with few system calls for each: neighbours share their folder's descriptor.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::capture::{ContentMode, Snapshotter};
use crate::event::FileState;
use crate::os::{self, open_beneath};

/// After this long a folder is looked up again, as the user may have moved it.
const TRUSTED_FOR: Duration = Duration::from_millis(2);

#[derive(Default)]
pub struct Cursor(RefCell<Option<OpenFolder>>);

struct OpenFolder {
    path: PathBuf,
    handle: Rc<OwnedFd>,
    opened: Instant,
}

/// What a quick look at a path finds.
pub enum Glance {
    Absent,
    /// A regular file, open to read.
    File(File),
    /// Anything else, or something that takes more care, such as a file in a locked folder.
    Other,
}

impl Cursor {
    /// The folder of a path, which is reached by no symlink, and its name there.
    pub fn place_of<'p>(&self, path: &'p Path) -> Result<(Rc<OwnedFd>, &'p OsStr), Errno> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        let mut last = self.0.borrow_mut();
        if let Some(folder) = &*last
            && folder.path == parent
            && folder.opened.elapsed() < TRUSTED_FOR
        {
            return Ok((folder.handle.clone(), name));
        }
        *last = None;
        let handle = Rc::new(open_beneath(parent, os::HANDLE | OFlags::DIRECTORY)?);
        *last = Some(OpenFolder {
            path: parent.into(),
            handle: handle.clone(),
            opened: Instant::now(),
        });
        Ok((handle, name))
    }

    pub fn glance(&self, path: &Path) -> Glance {
        let open = || {
            let (folder, name) = self.place_of(path)?;
            // To open a FIFO or a device can have effects.
            let found = rustix::fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW)?;
            if FileType::from_raw_mode(found.st_mode) != FileType::RegularFile {
                return Ok(Glance::Other);
            }
            let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
            let file = rustix::fs::openat(&folder, name, flags, Mode::empty())?;
            Ok(Glance::File(file.into()))
        };
        match open() {
            Ok(glance) => glance,
            Err(Errno::NOENT) => Glance::Absent,
            Err(_) => Glance::Other,
        }
    }
}

impl Glance {
    /// None if it takes a `Snapshotter` that starts from the path.
    pub fn state(
        &self,
        path: &Path,
        snapshotter: Snapshotter,
        content: ContentMode,
    ) -> Option<FileState> {
        match self {
            Self::Absent => Some(FileState::Absent),
            Self::File(file) => {
                let state = snapshotter.snapshot_of_open(path, file, content).state;
                state.blob().is_some().then_some(state)
            }
            Self::Other => None,
        }
    }
}

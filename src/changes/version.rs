//! A file's inode, size and times, which tell without a read whether it has changed.

use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use jiff::Timestamp;

use crate::os::{self, FileId};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Version {
    pub file: FileId,
    pub size: u64,
    pub modified: Timestamp,
    /// Also moves with the mode and the names, and cannot be set back.
    pub changed: Timestamp,
}

impl Version {
    pub fn of(metadata: &Metadata) -> Self {
        let time = |seconds, nanoseconds: i64| {
            Timestamp::new(seconds, nanoseconds as i32).unwrap_or_default()
        };
        Self {
            file: FileId::of(metadata),
            size: metadata.len(),
            modified: time(metadata.mtime(), metadata.mtime_nsec()),
            changed: time(metadata.ctime(), metadata.ctime_nsec()),
        }
    }

    pub fn at(path: &Path) -> Option<Self> {
        os::metadata(path).ok().as_ref().map(Self::of)
    }

    pub fn of_open(file: &File) -> Option<Self> {
        file.metadata().ok().as_ref().map(Self::of)
    }

    pub fn has_same_content(self, other: Self) -> bool {
        (self.file, self.size, self.modified) == (other.file, other.size, other.modified)
    }
}

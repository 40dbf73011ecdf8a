//! Sizes as the disk counts them.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

#[derive(Clone, Copy)]
pub struct Disk {
    pub size: u64,
    pub free: u64,
}

impl Disk {
    /// None if the file system does not say.
    pub fn of(path: &Path) -> Option<Self> {
        let found = rustix::fs::statvfs(path).ok()?;
        let disk = Self {
            size: found.f_blocks.saturating_mul(found.f_frsize),
            free: found.f_bavail.saturating_mul(found.f_frsize),
        };
        (disk.size > 0).then_some(disk)
    }
}

/// The bytes in a file's blocks. Its holes take none.
pub fn blocks(metadata: &Metadata) -> u64 {
    metadata.blocks() * 512
}

/// What `du` gives for a file or a folder. Zero if it is not there.
pub fn blocks_under(path: &Path) -> u64 {
    let Ok(metadata) = path.symlink_metadata() else {
        return 0;
    };
    let mut total = blocks(&metadata);
    if metadata.is_dir() {
        for entry in path.read_dir().into_iter().flatten().flatten() {
            total += match entry.metadata() {
                Ok(inner) if inner.is_dir() => blocks_under(&entry.path()),
                inner => inner.as_ref().map_or(0, blocks),
            };
        }
    }
    total
}

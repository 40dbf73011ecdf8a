//! What a file holds just now, and which record is about that.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use jiff::Timestamp;

use crate::error::Result;
use crate::event::BlobId;
use crate::timeline::{Blobs, Store, Writing};

/// A larger file is not tracked.
const MAX_HASHED_BYTES: u64 = 4 << 30;
const MAX_SKETCHED_BYTES: u64 = 1 << 20;
/// Shorter content, or a shorter line, is the same in many files by chance.
const TELLING_BYTES: usize = 16;
const SKETCHED_LINES: usize = 8;
const LINE_HASH_BYTES: usize = 8;

/// The size of a regular file, and when it last changed.
pub type Glance = (u64, Timestamp);

pub fn glance(path: &Path) -> Option<Glance> {
    let about = path
        .symlink_metadata()
        .ok()
        .filter(|about| about.is_file() && about.len() <= MAX_HASHED_BYTES)?;
    Some((
        about.len(),
        Timestamp::new(about.ctime(), about.ctime_nsec() as i32).ok()?,
    ))
}

fn open(path: &Path) -> Option<File> {
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(path)
        .ok()?;
    file.metadata().ok()?.is_file().then_some(file)
}

pub fn identify(path: &Path) -> Option<(BlobId, u64)> {
    Blobs::hash(open(path)?.take(MAX_HASHED_BYTES)).ok()
}

/// The hashes of a text's lines, longest first.
pub struct Lines(Vec<[u8; LINE_HASH_BYTES]>);

impl Lines {
    pub fn of(path: &Path, size: u64) -> Self {
        let mut text = Vec::new();
        let _ = open(path)
            .filter(|_| size <= MAX_SKETCHED_BYTES)
            .map(|mut file| file.read_to_end(&mut text));
        let text = if text.contains(&0) { &[][..] } else { &text };
        let lines = text.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii);
        let mut lines: Vec<_> = lines
            .filter(|line| line.len() >= TELLING_BYTES && !line.starts_with(b"#!"))
            .collect();
        lines.sort_by_key(|line| std::cmp::Reverse(line.len()));
        Self(
            lines
                .iter()
                .filter_map(|line| blake3::hash(line).as_bytes().first_chunk().copied())
                .collect(),
        )
    }

    pub fn sketch(&self) -> Vec<u8> {
        self.0[..self.0.len().min(SKETCHED_LINES)].concat()
    }

    pub fn share_any_with(&self, sketch: &[u8]) -> bool {
        sketch
            .as_chunks()
            .0
            .iter()
            .any(|line| self.0.contains(line))
    }
}

/// The record of this content: at `path`, or else of the file that it is a copy of. `was_read` says
/// whether a file is known to have been read for that.
pub fn record_of(
    store: &Store,
    path: &Path,
    (hash, size): &(BlobId, u64),
    was_read: impl Fn(&Path) -> bool,
) -> Result<Option<Writing>> {
    if let Some(here) = store.writing_at(path, Some(hash))? {
        return Ok(Some(here));
    }
    let is_source = |twin: &Writing| {
        *size >= TELLING_BYTES as u64 || *size > 0 && (was_read(&twin.path) || !twin.path.exists())
    };
    Ok(store.writing_of(hash, *size)?.filter(is_source))
}

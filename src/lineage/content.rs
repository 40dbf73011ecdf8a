//! What a file holds just now, and which record is about that.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use jiff::Timestamp;
use rustix::fs::{Mode, OFlags};

use crate::error::Result;
use crate::event::ContentId;
use crate::os;
use crate::timeline::{Blobs, Provenance, Store};

/// A larger file is not tracked.
const MAX_HASHED_BYTES: u64 = 4 << 30;
const MAX_SKETCHED_BYTES: u64 = 1 << 20;
/// Shorter content, or a shorter line, is the same in many files by chance.
const TELLING_BYTES: usize = 16;
const SKETCHED_LINES: usize = 8;
const LINE_HASH_BYTES: usize = 8;

/// The size of a regular file, and when it last changed.
#[derive(Clone, Copy, PartialEq)]
pub struct FileStat {
    pub size: u64,
    pub changed: Timestamp,
}

impl FileStat {
    /// None for anything but a regular file that is small enough to track.
    pub fn at(path: &Path) -> Option<Self> {
        let metadata = path.symlink_metadata().ok()?;
        if !metadata.is_file() || metadata.len() > MAX_HASHED_BYTES {
            return None;
        }
        Some(Self {
            size: metadata.len(),
            changed: Timestamp::new(metadata.ctime(), metadata.ctime_nsec() as i32).ok()?,
        })
    }
}

fn open(path: &Path) -> Option<File> {
    let careful = OFlags::NOFOLLOW | OFlags::NONBLOCK;
    let file =
        os::read_unnoticed(|flags| rustix::fs::open(path, flags | careful, Mode::empty())).ok()?;
    file.metadata().ok()?.is_file().then_some(file)
}

pub fn identify(path: &Path) -> Option<ContentId> {
    Blobs::hash(open(path)?.take(MAX_HASHED_BYTES)).ok()
}

/// The hashes of a text's lines, longest first.
pub struct Lines(Vec<[u8; LINE_HASH_BYTES]>);

impl Lines {
    pub fn of(path: &Path, size: u64) -> Self {
        let mut text = Vec::new();
        if size <= MAX_SKETCHED_BYTES
            && let Some(mut file) = open(path)
        {
            // What was read before a failure is used.
            let _ = file.read_to_end(&mut text);
        }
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
    content: &ContentId,
    was_read: impl Fn(&Path) -> bool,
) -> Result<Option<Provenance>> {
    if let Some(here) = store.provenance().latest_at(path, Some(&content.blob))? {
        return Ok(Some(here));
    }
    let is_source = |twin: &Provenance| {
        content.size >= TELLING_BYTES as u64
            || content.size > 0 && (was_read(&twin.path) || !twin.path.exists())
    };
    Ok(store.provenance().latest_with(content)?.filter(is_source))
}

//! Appends to a session's log.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use super::record::Record;
use super::segments::Segments;
use crate::error::{Context, Result};
use crate::event::SessionId;
use crate::sync::lock;

/// A new segment begins once this much has been added to the present one, and it has doubled.
const SEGMENT_BYTES: u64 = 2 << 20;
const KEPT_BUFFER_BYTES: usize = 64 << 10;

pub struct Log {
    pub session: SessionId,
    segments: Segments,
    tail: Mutex<Tail>,
    wants_sync: AtomicBool,
}

struct Tail {
    file: File,
    segment: u32,
    /// Whole frames, or the rest of one that a full disk cut short.
    unwritten: Vec<u8>,
    bytes: u64,
    bytes_when_fresh: u64,
}

impl Tail {
    fn flush(&mut self) -> io::Result<()> {
        while !self.unwritten.is_empty() {
            match self.file.write(&self.unwritten) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written) => {
                    self.unwritten.drain(..written);
                    self.bytes += written as u64;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        self.unwritten.shrink_to(KEPT_BUFFER_BYTES);
        Ok(())
    }

    /// A segment has its name only once it holds all of its first records.
    fn begin(
        segments: &Segments,
        segment: u32,
        first: impl IntoIterator<Item = Record>,
    ) -> io::Result<Self> {
        let mut bytes = Vec::new();
        for record in first {
            record.push_to(&mut bytes);
        }
        let draft = segments.draft();
        let mut options = File::options();
        options.write(true).create(true).truncate(true).mode(0o600);
        let mut file = options.open(&draft)?;
        let named = file
            .write_all(&bytes)
            .and_then(|()| std::fs::rename(&draft, segments.path(segment)));
        if let Err(error) = named {
            let _ = std::fs::remove_file(&draft);
            return Err(error);
        }
        Ok(Self {
            file,
            segment,
            unwritten: Vec::new(),
            bytes: bytes.len() as u64,
            bytes_when_fresh: bytes.len() as u64,
        })
    }
}

impl Log {
    pub(in crate::timeline) fn create(
        store: &Path,
        session: &SessionId,
        first: impl IntoIterator<Item = Record>,
    ) -> Result<Self> {
        let segments = Segments::of(store, session);
        let tail = Tail::begin(&segments, 0, first).context(failure(&segments))?;
        Ok(Self {
            session: session.clone(),
            segments,
            tail: Mutex::new(tail),
            wants_sync: AtomicBool::new(false),
        })
    }

    /// The record goes out with the next `flush`, in the order of the calls to this.
    pub fn add(&self, record: &Record) {
        record.push_to(&mut lock(&self.tail).unwritten);
    }

    /// Hands what was added to the kernel, so that it outlives this process. What fails stays for the next flush.
    pub fn flush(&self) -> Result<()> {
        let flushed = lock(&self.tail).flush();
        flushed.or_else(|error| Err(error).context(failure(&self.segments)))
    }

    /// The log's modification time is the last moment at which the session is known to have been watching.
    pub fn touch(&self) {
        let _ = lock(&self.tail).file.set_modified(SystemTime::now());
    }

    pub fn is_long(&self) -> bool {
        let tail = lock(&self.tail);
        tail.bytes > 2 * tail.bytes_when_fresh + SEGMENT_BYTES
    }

    /// Lets the present segment go once it is indexed. `under_way` must say all that recovery needs of it.
    pub fn begin_segment(&self, under_way: impl IntoIterator<Item = Record>) -> io::Result<()> {
        let mut tail = lock(&self.tail);
        tail.flush()?;
        *tail = Tail::begin(&self.segments, tail.segment + 1, under_way)?;
        Ok(())
    }

    /// Has the indexer put the log on the disk within a second.
    pub fn sync_soon(&self) {
        self.wants_sync.store(true, Relaxed);
    }

    pub(in crate::timeline) fn wants_sync(&self) -> bool {
        self.wants_sync.load(Relaxed)
    }

    /// Holds no lock while it waits for the disk.
    pub(in crate::timeline) fn sync(&self) -> io::Result<()> {
        self.wants_sync.store(false, Relaxed);
        let file = lock(&self.tail).file.try_clone()?;
        file.sync_data()
    }
}

fn failure(segments: &Segments) -> String {
    format!("cannot write the log in {}", segments.folder().display())
}

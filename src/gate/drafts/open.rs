//! The files with no name that programs are writing in place of guarded ones.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use crate::calls::Origin;
use crate::gate::files::guarded::content::{MAX_VETTED_BYTES, Version};
use crate::os::{FileId, Probe, ReadAt, Writers};
use crate::process::{Process, ancestry};
use crate::sync::lock;

/// Beyond this many, a write asks by its name.
const MAX_DRAFTS: usize = 256;

pub struct Draft {
    pub path: PathBuf,
    pub origin: Origin,
    /// The processes from this one down wait for the draft before they go on, as they may use the file next.
    pub family: Process,
    /// Open only for reading.
    pub file: File,
    pub id: FileId,
    /// Of what it started with, if it is a copy of the file.
    pub copied: Option<blake3::Hash>,
    /// Locked while it is being decided.
    pub is_settled: Mutex<bool>,
}

impl Draft {
    /// None if it is too large.
    pub fn read(&self) -> Option<Version> {
        let mut bytes = Vec::new();
        let mut reader = ReadAt::start_of(&self.file).take(MAX_VETTED_BYTES + 1);
        reader.read_to_end(&mut bytes).ok()?;
        let mode = self.file.metadata().ok()?.mode();
        (bytes.len() as u64 <= MAX_VETTED_BYTES).then_some(Version { bytes, mode })
    }

    pub fn writers(&self, probe: Probe) -> Writers {
        (probe.writers)(self.file.as_fd())
    }

    pub fn is_awaited_by(&self, process: Process) -> bool {
        ancestry(process.pid).any(|ancestor| ancestor.process == self.family)
    }
}

#[derive(Default)]
pub struct Drafts {
    open: Mutex<Vec<Arc<Draft>>>,
    /// Each trapped call looks at this.
    has_any: AtomicBool,
}

impl Drafts {
    pub fn is_empty(&self) -> bool {
        !self.has_any.load(SeqCst)
    }

    pub fn has_room(&self) -> bool {
        lock(&self.open).len() < MAX_DRAFTS
    }

    pub fn add(&self, draft: Draft) {
        let mut open = lock(&self.open);
        open.push(Arc::new(draft));
        self.has_any.store(true, SeqCst);
    }

    /// Oldest first.
    pub fn all(&self) -> Vec<Arc<Draft>> {
        lock(&self.open).clone()
    }

    pub fn remove(&self, draft: &Draft) {
        let mut open = lock(&self.open);
        open.retain(|other| other.id != draft.id);
        self.has_any.store(!open.is_empty(), SeqCst);
    }
}

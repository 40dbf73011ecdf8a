//! The files in `run/` by which work in progress is known to other processes.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use tempfile::NamedTempFile;

use super::log::Segments;
use crate::event::SessionId;
use crate::sync::lock;

/// A guard's file is made a moment before it is locked.
const LOCKED_WITHIN: Duration = Duration::from_secs(60);

/// Keeps `gc` off the loose files that this process touches, as no event may refer to them yet. It is an empty file
/// that was made before the first touch, and that the process keeps locked.
pub(super) struct GcGuard {
    folder: PathBuf,
    file: Mutex<Option<NamedTempFile>>,
}

impl GcGuard {
    pub fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            file: Mutex::default(),
        }
    }

    pub fn hold(&self) -> io::Result<()> {
        let mut held = lock(&self.file);
        if held.is_none() {
            let file = NamedTempFile::new_in(&self.folder)?;
            file.as_file().lock()?;
            *held = Some(file);
        }
        Ok(())
    }

    pub fn release(&self) {
        lock(&self.file).take();
    }

    /// When the oldest guard of any process was taken. Removes those whose process is gone.
    pub fn oldest(&self) -> Option<SystemTime> {
        let taken = |path: PathBuf| {
            let file = File::open(&path).ok()?;
            let time = file.metadata().ok()?.modified().ok()?;
            if file.try_lock_shared().is_err() {
                return Some(time);
            }
            if time.elapsed().is_ok_and(|age| age > LOCKED_WITHIN) {
                let _ = std::fs::remove_file(path);
            }
            None
        };
        self.folder
            .read_dir()
            .ok()?
            .flatten()
            .filter_map(|entry| taken(entry.path()))
            .min()
    }
}

/// What a running session keeps in case it dies.
pub struct RecoveryFiles {
    pub log: Segments,
    /// The keeper's.
    pub report: PathBuf,
}

impl RecoveryFiles {
    pub fn of(store: &Path, session: &SessionId) -> Self {
        Self {
            log: Segments::of(store, session),
            report: store
                .join(super::RECOVERY)
                .join(format!("{session}.report")),
        }
    }

    /// The sessions that have any.
    pub(super) fn sessions(store: &Path) -> impl Iterator<Item = SessionId> {
        let entries = store
            .join(super::RECOVERY)
            .read_dir()
            .into_iter()
            .flatten()
            .flatten();
        entries.filter_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            Some(SessionId(name.split_once('.')?.0.into()))
        })
    }

    pub fn remove(&self) {
        self.log.remove();
        // Not every session has one.
        let _ = std::fs::remove_file(&self.report);
    }
}

//! Sends SQLite's write-ahead log to the disk.

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::sync::lock;

/// A checkpoint holds the agent until the log is on the disk, so this many pages are sent there ahead of it.
const AHEAD_PAGES: usize = 512;

pub struct Wal {
    path: PathBuf,
    unsynced_pages: AtomicUsize,
    /// Held during a sync. The kernel reports a failure only once, so one in the background is kept for `sync`.
    failure: Mutex<Option<io::Error>>,
}

impl Wal {
    pub fn new(path: PathBuf) -> Arc<Self> {
        Arc::new(Self {
            path,
            unsynced_pages: 0.into(),
            failure: Mutex::default(),
        })
    }

    pub fn bytes(&self) -> u64 {
        self.path.metadata().map_or(0, |log| log.len())
    }

    /// SQLite locks only its other files, so closing this one releases no lock of its.
    fn write_out(&self) -> io::Result<()> {
        self.unsynced_pages.store(0, Relaxed);
        std::fs::File::open(&self.path)?.sync_data()
    }

    pub fn sync(&self) -> io::Result<()> {
        let mut failure = lock(&self.failure);
        match failure.take() {
            Some(error) => Err(error),
            None => self.write_out(),
        }
    }

    /// Notes roughly how many pages are being added. Once there are enough, syncs in the background.
    pub fn grew(self: &Arc<Self>, pages: usize) {
        let is_idle = Arc::strong_count(self) == 1;
        if self.unsynced_pages.fetch_add(pages, Relaxed) + pages >= AHEAD_PAGES && is_idle {
            let wal = self.clone();
            let _ = std::thread::Builder::new().spawn(move || {
                let mut failure = lock(&wal.failure);
                *failure = failure.take().or(wal.write_out().err());
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_in_the_background_fails_the_next_sync() {
        let folder = tempfile::tempdir().unwrap();
        let wal = Wal::new(folder.path().join("log"));
        wal.grew(AHEAD_PAGES);
        while Arc::strong_count(&wal) > 1 {
            std::thread::yield_now();
        }
        std::fs::write(&wal.path, "").unwrap();
        assert_eq!((wal.sync().is_ok(), wal.sync().is_ok()), (false, true));
    }
}

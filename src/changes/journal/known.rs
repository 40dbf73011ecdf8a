//! The content that the agent left in each file, so that its next write need not read and hash it again.

use std::collections::HashMap;
use std::path::Path;

use jiff::Timestamp;

use crate::changes::capture::Snapshot;
use crate::changes::version::Version;
use crate::event::FileState;
use crate::os::FileId;

/// Beyond this many, all are forgotten.
const MAX_FILES: usize = 28_000;

#[derive(Default)]
pub struct KnownFiles(HashMap<FileId, (Version, FileState)>);

impl KnownFiles {
    /// For a file that had no writer while it was read, as a write through an old mapping changes no time.
    /// `began` is when the read began, by the clock that stamps files.
    pub fn remember(&mut self, snapshot: &Snapshot, began: Timestamp) {
        let Some(version) = snapshot.version else {
            return;
        };
        // A write within the same tick of that clock could leave the same change time.
        let is_settled = version.changed < began && !is_rounded(version.changed);
        if is_settled && snapshot.state.blob().is_some() && snapshot.state.links().is_empty() {
            if self.0.len() == MAX_FILES {
                self.0.clear();
            }
            self.0
                .insert(version.file, (version, snapshot.state.clone()));
        }
    }

    /// What `path` holds, if it is a known file that has not changed. Its content may not be in the store.
    pub fn take(&mut self, path: &Path) -> Option<Snapshot> {
        if self.0.is_empty() {
            return None;
        }
        let now = Version::at(path)?;
        let (version, state) = self.0.remove(&now.file)?;
        (version == now).then_some(Snapshot {
            state,
            version: Some(version),
            held: None,
        })
    }
}

/// Some file systems keep times to 10 ms, or to 2 s.
fn is_rounded(time: Timestamp) -> bool {
    time.subsec_nanosecond() % 1_000_000 == 0
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::*;
    use crate::event::{BlobId, Links};

    #[test]
    fn a_file_is_known_only_while_no_write_could_have_gone_unseen() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        let write = |text: &str| loop {
            std::fs::write(&path, text).unwrap();
            let version = Version::at(&path).unwrap();
            if !is_rounded(version.changed) {
                return version;
            }
        };
        let version = write("one");
        let snapshot = Snapshot {
            state: FileState::File {
                blob: BlobId::of(b"one"),
                size: 3,
                mode: 0o644,
                links: Links::default(),
            },
            version: Some(version),
            held: None,
        };
        let later = version.changed + SignedDuration::from_millis(4);
        let mut known = KnownFiles::default();

        known.remember(&snapshot, version.changed);
        assert!(known.take(&path).is_none(), "it was read within its tick");
        known.remember(&snapshot, later);
        assert_eq!(known.take(&path).unwrap().state, snapshot.state);

        known.remember(&snapshot, later);
        while write("two").changed == version.changed {}
        assert!(known.take(&path).is_none(), "it has changed");
    }
}

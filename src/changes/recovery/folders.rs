//! Finishes the record of a large folder's rename.

use std::collections::HashSet;

use crate::changes::capture::Snapshotter;
use crate::changes::moves::FolderMove;
use crate::changes::version::Version;
use crate::event::{Body, CallId, FilePath};
use crate::timeline::UnderWay;

/// The events of the names that were moved, and have none yet.
pub fn moved_files(under_way: &UnderWay, snapshotter: Snapshotter) -> Vec<(Option<CallId>, Body)> {
    let mut events = Vec::new();
    // A rename that failed and was tried again has its notes twice.
    let mut recorded = HashSet::new();
    for (index, note) in under_way.notes.iter().enumerate().rev() {
        let Ok(folder) = serde_json::from_slice::<FolderMove>(note) else {
            continue;
        };
        if Version::at(&folder.to).is_none_or(|found| found.file != folder.folder) {
            continue;
        }
        let lacks_event = |path: &FilePath| {
            let notes_before = under_way.written.get(path);
            notes_before.is_none_or(|notes_before| *notes_before <= index)
        };
        for name in &folder.names {
            // The arrival is recorded last.
            if !lacks_event(&folder.to.join(&**name).into()) {
                continue;
            }
            for change in folder.changes(name, snapshotter).into_iter().flatten() {
                if lacks_event(&change.path) && recorded.insert(change.path.clone()) {
                    events.push((Some(folder.call), Body::Write(change)));
                }
            }
        }
    }
    events
}

//! What happened to files: saved before each write, shown as diffs, and taken back.

mod capture;
pub mod diff;
pub mod fork;
pub mod git;
mod held;
mod in_use;
mod journal;
mod links;
mod locked;
mod moves;
mod planner;
mod proposal;
mod recovery;
mod restore;
mod restorer;
pub mod scan;
mod sqlite;
mod tally;
mod text_merge;
mod tree;
pub mod undo;
mod version;
mod write_log;

use std::collections::BTreeMap;

pub use capture::reader_of;
pub use in_use::{Holder, InUse};
pub use journal::{FolderWatch, Journal, Keep, Record, SaveError};
pub use moves::FolderMove;
pub use proposal::Conflict;
pub use recovery::{CrashReporter, RecoverySpec, recover, recover_all};
pub use write_log::Effect;

use crate::event::Change;

/// As `net`, but without the user's edits in between.
pub fn own_net<'a>(
    changes: impl IntoIterator<Item = &'a Change>,
    blobs: &crate::timeline::Blobs,
) -> Vec<Change> {
    planner::Planner::new(blobs, std::path::Path::new("")).own_net(changes)
}

/// One change for each path, from its first state to its last, in path order.
pub fn net<'a>(changes: impl IntoIterator<Item = &'a Change>) -> Vec<Change> {
    let mut by_path = BTreeMap::new();
    for change in changes {
        by_path
            .entry(&change.path)
            .and_modify(|net: &mut Change| net.after = change.after.clone())
            .or_insert_with(|| change.clone());
    }
    by_path
        .into_values()
        .filter(|change| !change.is_noop())
        .collect()
}

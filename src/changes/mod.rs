//! What happened to files: saved before each write, shown as diffs, and taken back.

mod capture;
pub mod diff;
pub mod fork;
pub mod git_index;
mod held;
mod journal;
mod links;
mod planner;
mod restore;
pub mod scan;
pub mod undo;

use std::collections::BTreeMap;

pub use journal::{Journal, Keep, recover, recover_all};
pub use planner::Conflict;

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
    by_path.into_values().filter(|change| !change.is_noop()).collect()
}

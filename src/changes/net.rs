//! Sums up a series of changes as one for each path.

use std::collections::BTreeMap;
use std::path::Path;

use super::planner::Planner;
use crate::event::Change;
use crate::timeline::Blobs;

/// As `net`, but without the user's edits in between.
pub fn own_net<'a>(changes: impl IntoIterator<Item = &'a Change>, blobs: &Blobs) -> Vec<Change> {
    Planner::new(blobs, Path::new("")).own_net(changes)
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

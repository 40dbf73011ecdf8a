//! Any number of changes as people want them: the first few, and a count of the rest.

use std::borrow::Borrow;

use serde::{Deserialize, Serialize};

use super::git::Layout;
use crate::event::text::count;
use crate::event::{Change, FileState};

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    /// Of those that are worth listing.
    pub first: Vec<Change>,
    /// How many are worth listing, and how many of those are no folder on either side.
    pub paths: usize,
    pub files: usize,
    in_git: usize,
    not_kept: usize,
}

impl Listing {
    pub const MAX_LISTED: usize = 20;

    /// Each call of `changes` gives the same ones.
    pub fn of<I: Iterator<Item: Borrow<Change>>>(changes: impl Fn() -> I) -> Self {
        let layout = Layout::of(changes());
        let mut listing = Self::default();
        for change in changes() {
            listing.add(change.borrow(), &layout);
        }
        listing
    }

    /// Of what a restore writes, without the folders that it only opens and the files that it only moves.
    pub fn of_restore(changes: &[Change]) -> Self {
        Self::of(|| {
            changes
                .iter()
                .filter(|change| change.is_kept() && !change.is_noop())
        })
    }

    /// What is in `.git` or is unversioned, people want counted and not listed.
    pub fn is_listed(change: &Change, layout: &Layout) -> bool {
        !layout.is_internal(change) && !is_unversioned(change)
    }

    /// Returns whether it is worth listing.
    pub fn add(&mut self, change: &Change, layout: &Layout) -> bool {
        if layout.is_internal(change) {
            self.in_git += 1;
            return false;
        }
        if is_unversioned(change) {
            self.not_kept += 1;
            return false;
        }
        self.paths += 1;
        if !change.before.is_folder() && !change.after.is_folder() {
            self.files += 1;
        }
        if self.first.len() < Self::MAX_LISTED {
            self.first.push(change.clone());
        }
        true
    }

    /// A word on those that are only counted.
    pub fn counted(&self) -> Option<String> {
        let counted: Vec<_> = [(self.in_git, "in .git"), (self.not_kept, "not kept")]
            .iter()
            .filter(|(n, _)| *n > 0)
            .map(|(n, place)| format!("{} {place}", count(*n, "path")))
            .collect();
        (!counted.is_empty()).then(|| counted.join(", "))
    }

    pub fn lines(&self, describe: impl Fn(&Change) -> String) -> Vec<String> {
        let mut lines: Vec<_> = self.first.iter().map(describe).collect();
        if let more @ 1.. = self.paths.saturating_sub(self.first.len()) {
            lines.push(format!("and {}", count(more, "more path")));
        }
        lines.extend(self.counted());
        lines
    }
}

fn is_unversioned(change: &Change) -> bool {
    [&change.before, &change.after]
        .iter()
        .any(|state| matches!(state, FileState::NotKept { stamp: None, .. }))
}

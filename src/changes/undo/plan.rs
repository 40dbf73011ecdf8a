//! What the user asks to be undone, and what is shown before it is.

use std::collections::BTreeSet;
use std::hash::{Hash, Hasher};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::changes::Listing;
use crate::changes::in_use::{self, InUse};
use crate::changes::proposal::Conflict;
use crate::error::{Error, Result};
use crate::event::text::short_path;
use crate::event::{CallId, Change, FilePath, Restore, SessionId};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Calls {
    /// The latest call that changed a file.
    Latest,
    /// The latest that changed source or lost work, or with none the latest that changed a file.
    LatestToSource,
    One(CallId),
    After(CallId),
    /// From the first to the last.
    Between(CallId, CallId),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// With no paths, every file. Hunks count from 1 within the one path.
    Undo {
        calls: Calls,
        paths: Vec<FilePath>,
        hunks: Vec<usize>,
    },
    Redo,
}

/// What a preview needs. It stays small however many files change, as it is sent to clients and back.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub session: SessionId,
    pub step: Step,
    pub calls: Vec<CallId>,
    /// These changes go from what is on disk now to what will be.
    pub listing: Listing,
    pub changes_files: bool,
    /// All the changes, if it is about hunks.
    pub of_hunks: Option<Vec<Change>>,
    /// Of all that it would write and record.
    pub(super) digest: [u8; 32],
    /// The first ones, in path order.
    pub conflicts: Vec<Conflict>,
    /// The processes that are still writing its files.
    pub writers: Vec<InUse>,
    /// The files that it leaves, as they may hold the user's bytes.
    pub shared: BTreeSet<FilePath>,
    /// What stays as it is, and why.
    pub notes: Vec<String>,
}

/// A plan with all that it takes to carry it out.
pub struct FullPlan {
    pub plan: Plan,
    pub(super) restore: Restore,
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
            || self.step != Step::Redo
                && self.of_hunks.is_some()
                && !self.changes_files
                && self.conflicts.is_empty()
    }

    /// Without the files that are still being written.
    pub fn settled_conflicts(&self) -> impl Iterator<Item = &Conflict> {
        let is_in_use = |path: &FilePath| self.writers.iter().any(|writer| writer.path == *path);
        self.conflicts
            .iter()
            .filter(move |conflict| !is_in_use(&conflict.path))
    }

    pub fn check(&self, workspace: &Path) -> Result<()> {
        in_use::check(&self.writers, workspace)?;
        self.check_conflicts(workspace)
    }

    /// A file that is still being written has no state to be in conflict with, and does not count.
    pub fn check_conflicts(&self, workspace: &Path) -> Result<()> {
        let Some(Conflict { path, why, .. }) = self.settled_conflicts().next() else {
            return Ok(());
        };
        let name = short_path(path, workspace);
        let ways_on = match self.step {
            Step::Redo => "put that file back as the undo left it",
            Step::Undo {
                calls: Calls::After(_),
                ..
            } => "pick other parts with --path and --hunk",
            Step::Undo { .. } => {
                "add the later calls with --to, or pick other parts with --path and --hunk"
            }
        };
        Err(Error::new(format!(
            "nothing was changed, because of a conflict in {name}: {why}"
        ))
        .hint(format!("{ways_on}; `chiton diff` has the old text")))
    }
}

/// Equal restores have the same one. Their JSON may differ, in the other names of linked files.
pub(super) fn digest(restore: &Restore) -> [u8; 32] {
    struct Blake3(blake3::Hasher);

    impl Hasher for Blake3 {
        fn write(&mut self, bytes: &[u8]) {
            self.0.update(bytes);
        }

        fn finish(&self) -> u64 {
            unreachable!("all 32 bytes are taken")
        }
    }

    let mut hasher = Blake3(blake3::Hasher::new());
    restore.hash(&mut hasher);
    hasher.0.finalize().into()
}

//! What an undo, a redo or a merge would do, as lines of plain text.

use std::path::Path;

use super::text::MAX_LISTED;
use crate::changes::file_diff::{FileDiff, name};
use crate::changes::undo::{Plan, Step};
use crate::changes::{Conflict, Folded, InUse, Listing};
use crate::event::text::{count, short_path, some_of};
use crate::event::{Change, FileState};

impl Plan {
    pub fn title(&self) -> String {
        let calls = match &self.calls[..] {
            [call] => format!("call {call}"),
            calls if calls.len() <= 8 => {
                format!(
                    "calls {}",
                    calls
                        .iter()
                        .map(ToString::to_string)
                        .collect::<Vec<_>>()
                        .join(", ")
                )
            }
            calls => count(calls.len(), "call"),
        };
        let part = match &self.step {
            Step::Undo { hunks, .. } if !hunks.is_empty() => {
                format!("{} of ", count(hunks.len(), "hunk"))
            }
            Step::Undo { paths, .. } if !paths.is_empty() => "part of ".into(),
            _ => String::new(),
        };
        format!(
            "{} {part}{calls}",
            if self.step == Step::Redo {
                "Redo"
            } else {
                "Undo"
            }
        )
    }

    /// The files that it leaves because they may hold the user's bytes.
    pub fn left(&self, workspace: &Path) -> Option<String> {
        let names: Vec<_> = self
            .shared
            .iter()
            .map(|path| short_path(path, workspace))
            .collect();
        (!names.is_empty()).then(|| some_of(&names))
    }

    pub fn preview(&self, workspace: &Path, blobs: &crate::timeline::Blobs) -> Vec<String> {
        let verbs = [
            "delete ",
            "restore",
            if self.step == Step::Redo {
                "change "
            } else {
                "revert "
            },
        ];
        let conflicts: Vec<_> = self.settled_conflicts().cloned().collect();
        let mut lines = in_use(&self.writers, workspace);
        lines.extend(preview(
            &self.listing,
            &conflicts,
            &self.notes,
            verbs,
            workspace,
        ));
        for change in self.of_hunks.iter().flatten() {
            let hunks = FileDiff::new(change, workspace, blobs).hunks;
            lines.extend(quoted(&hunks, 2 * MAX_LISTED));
        }
        lines
    }
}

pub fn in_use(writers: &[InUse], workspace: &Path) -> Vec<String> {
    writers
        .iter()
        .take(MAX_LISTED)
        .map(|writer| format!("in use: {}", writer.describe(workspace)))
        .collect()
}

/// `verbs` are for a path that goes, one that comes, and one that changes.
pub fn preview(
    listing: &Listing,
    conflicts: &[Conflict],
    notes: &[String],
    verbs: [&str; 3],
    workspace: &Path,
) -> Vec<String> {
    let mut lines = Vec::new();
    for Conflict { path, why, since } in conflicts.iter().take(MAX_LISTED) {
        lines.push(format!("conflict: {}: {why}", short_path(path, workspace)));
        lines.extend(quoted(since, MAX_LISTED));
    }
    let [goes, comes, differs] = verbs;
    let describe = |change: &Change| {
        let verb = match (&change.before, &change.after) {
            (_, FileState::Absent) => goes,
            (FileState::Absent, _) => comes,
            _ => differs,
        };
        format!("{verb}  {}", name(change, workspace))
    };
    let describe_folded =
        |folded: &Folded| format!("{}  {}", folded.verb(verbs), folded.name(workspace));
    lines.extend(listing.lines(describe, describe_folded));
    lines.extend(notes.iter().map(|note| format!("note: {note}")));
    lines
}

fn quoted(hunks: &str, limit: usize) -> impl Iterator<Item = String> {
    hunks.lines().take(limit).map(|line| format!("  | {line}"))
}

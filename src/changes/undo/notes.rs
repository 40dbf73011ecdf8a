//! What the user and the agent are told about an undo, besides its files.

use std::collections::BTreeSet;
use std::path::Path;

use super::plan::Calls;
use super::selection::{Criteria, Selection};
use crate::changes::git::{self, Layout};
use crate::changes::proposal::MAX_NOTES;
use crate::changes::{ByPath, Folds, Listing, Place};
use crate::event::text::{command_line, count, quote, short_path, some_of, visible};
use crate::event::{Action, Body, CallId, Change, Event, FilePath, FileState};
use crate::progress::Progress;
use crate::timeline::Store;

/// Why a file's change may not be the agent's alone.
pub const CANNOT_TELL: &str =
    "it was also written from outside, and chiton cannot tell whose bytes are whose";

/// The notes of a plan that undoes the `selected` calls.
pub fn on_undo(
    events: &[Event],
    criteria: &Criteria,
    selection: &Selection,
    selected: &[CallId],
    workspace: &Path,
) -> Vec<String> {
    let mut notes = Vec::new();
    if criteria.paths.is_empty() {
        notes.extend(beyond_undo(events, selection));
    }
    notes.extend(on_scans(events, criteria.calls, selected, workspace));
    notes.extend(on_shared(selection, workspace));
    notes.extend(on_overlaps(selection, workspace));
    notes
}

fn on_shared(selection: &Selection, workspace: &Path) -> Vec<String> {
    let left = selection.left_files();
    let is_changing = |path: &FilePath| {
        selection
            .taken
            .iter()
            .any(|write| write.change.path == *path)
    };
    let stays = left.iter().take(MAX_NOTES).map(|path| {
        let name = short_path(path, workspace);
        let fate = if is_changing(path) {
            "goes back only in part"
        } else {
            "stays as it is"
        };
        match selection
            .moved
            .get(path)
            .map(|source| short_path(source, workspace))
        {
            Some(source) => {
                format!(
                    "{name} {fate}: it holds what was moved from {source}, which does not come back"
                )
            }
            None => format!(
                "{name} {fate}: {CANNOT_TELL}; `--path {}` takes it all back",
                quote(&name)
            ),
        }
    });
    let mut notes: Vec<_> = stays.collect();
    if left.len() > MAX_NOTES {
        notes.push(format!(
            "and {} like that",
            count(left.len() - MAX_NOTES, "more file")
        ));
    }
    let goes = selection.named.iter().map(|path| {
        format!(
            "{}: {CANNOT_TELL}; any edit of yours from that time goes too",
            short_path(path, workspace)
        )
    });
    notes.extend(goes);
    notes
}

fn on_overlaps(selection: &Selection, workspace: &Path) -> BTreeSet<String> {
    let earlier = selection
        .taken
        .iter()
        .filter(|write| !selection.range.contains(&write.call));
    earlier
        .map(|write| {
            let name = short_path(&write.change.path, workspace);
            format!(
                "call {} was still writing {name}, and what it added meanwhile goes too",
                write.call
            )
        })
        .collect()
}

fn on_scans(events: &[Event], calls: Calls, selected: &[CallId], workspace: &Path) -> Vec<String> {
    let mut taken = BTreeSet::new();
    let mut left = BTreeSet::new();
    for event in events {
        let (
            Body::Uncertain {
                paths,
                between_calls,
                shared: false,
            },
            Some(call),
        ) = (&event.body, event.call)
        else {
            continue;
        };
        if selected.contains(&call) {
            let files = paths.iter().filter(|path| !git::is_in_dot_git(path));
            taken.extend(files.map(|path| short_path(path, workspace)));
        } else if *between_calls && matches!(calls, Calls::After(first) if first < call) {
            left.insert(call);
        }
    }
    let mut notes = Vec::new();
    if !taken.is_empty() {
        let names = some_of(&Vec::from_iter(taken));
        notes.push(format!(
            "a scan found the changes to {names}; any edit that you made meanwhile goes too"
        ));
    }
    notes.extend(left.into_iter().map(|call| {
        format!(
            "call {call} stays, as it was found between calls and may be yours; `--call {call}` undoes it"
        )
    }));
    notes
}

/// What the selected calls did that left the machine or the workspace.
fn beyond_undo(events: &[Event], selection: &Selection) -> BTreeSet<String> {
    let mut notes = BTreeSet::new();
    for event in events {
        let Some(call) = event.call.filter(|call| selection.range.contains(call)) else {
            continue;
        };
        let what = match &event.body {
            Body::Connect {
                host,
                port,
                action: Action::Allow,
                ..
            } => format!("sent to {host}:{port}"),
            Body::Exec {
                argv,
                irreversible: true,
                ..
            } => format!("did with `{}`", command_line(argv)),
            _ => continue,
        };
        notes.insert(format!("what call {call} {what} cannot be taken back"));
    }
    notes
}

/// What to tell the agent of the undos and redos that it has not heard of. None if they left everything as it was.
pub fn news(store: &Store, folds: &Folds) -> Option<String> {
    let workspace = &folds.workspace;
    let changes = ByPath::collect(store, |push| {
        for ((session, event), place) in store.untold(workspace)?.iter().zip(0..) {
            store
                .streams(session)
                .each_change(event, |change| push(place, change))?;
        }
        Ok(())
    });
    let changes = changes.ok()?;
    let layout = Layout::of(changes.net(Progress::NONE));
    let describe = |change: &Change| {
        let verb = match (&change.before, &change.after) {
            (_, FileState::Absent) => "deleted",
            (FileState::Absent, _) => "restored",
            _ => "reverted",
        };
        format!("{} ({verb})", visible(&short_path(&change.path, workspace)))
    };
    let mut listing = Listing::default();
    let mut affects_git = false;
    for change in changes.net(Progress::NONE) {
        affects_git |= layout.is_internal(&change);
        listing.add(&change, &Place::of(&change, &layout, folds));
    }
    changes.finish().ok()?;
    let mut parts: Vec<_> = listing.first.iter().map(describe).collect();
    let more = listing.paths - parts.len();
    parts.extend(
        listing
            .folded
            .iter()
            .map(|folded| visible(&folded.name(workspace)).into()),
    );
    if more > 0 {
        parts.push(format!("{more} more"));
    }
    if affects_git {
        parts.push("git's index or history".into());
    }
    if parts.is_empty() {
        return None;
    }
    Some(format!(
        "The user undid or redid earlier changes with chiton, on purpose. This affects: {}. Read these again before you rely on them.",
        parts.join(", ")
    ))
}

//! Works out, from the write log and the disk, what the agent had made of a path when its session died.

use std::collections::BTreeMap;
use std::path::Path;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::changes::capture::{ContentMode, Snapshotter};
use crate::changes::version::Version;
use crate::changes::write_log::{self, Effect, Note, WriteState};
use crate::event::{FilePath, FileState};
use crate::timeline::UnderWay;

pub type Notes = BTreeMap<FilePath, Note>;

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub after: FileState,
    /// Whether it may hold the user's bytes too.
    pub is_shared: bool,
}

/// If chiton died just after it renamed an open file, what is known of that file goes with it.
pub fn read_notes(under_way: &UnderWay) -> Notes {
    let mut notes = write_log::latest(under_way);
    let arrival = |note: &Note| {
        let Some(Effect::MovedFrom(source)) = &note.pending else {
            return None;
        };
        let source = notes.get(source)?;
        let found = Version::at(&note.path)?.file;
        let has_arrived = matches!(source.progress, WriteState::Open { file, .. } if file == found);
        has_arrived.then(|| Note {
            path: note.path.clone(),
            pending: None,
            ..source.clone()
        })
    };
    for note in notes.values().filter_map(arrival).collect::<Vec<_>>() {
        notes.insert(note.path.clone(), note);
    }
    notes
}

/// What the agent made of a path, if the sandbox was alive until `ended`.
pub fn outcome_of(
    note: &Note,
    notes: &Notes,
    ended: Timestamp,
    snapshotter: Snapshotter,
) -> Outcome {
    let outcome = |after, is_agents: bool| Outcome {
        after,
        is_shared: note.is_shared || !is_agents,
    };
    let is_stored = |state: &FileState| {
        state
            .blob()
            .is_none_or(|blob| snapshotter.blobs.reuse(blob))
    };
    let old = note.state();
    let is_closed = matches!(note.progress, WriteState::Left(_));
    if note.pending.is_none() && is_closed && is_stored(old) {
        return outcome(old.clone(), true);
    }
    let (mut now, version) = read(&note.path, old, snapshotter);
    let is_late = version.is_some_and(|version| version.changed > ended);
    let is_pending_result = !is_late
        && note
            .pending
            .as_ref()
            .is_some_and(|effect| could_leave(effect, old, &now, notes));
    if let WriteState::Open {
        file,
        mode: agents_mode,
        tally,
        ..
    } = &note.progress
        && version.is_some_and(|now| now.file == *file)
    {
        if let FileState::File { mode, .. } = &mut now
            && note.pending != Some(Effect::Metadata)
        {
            *mode = *mode & 0o7000 | agents_mode & 0o777;
        }
        outcome(now, !is_late && !tally.has_extra_close(false))
    } else if is_pending_result {
        outcome(now, true)
    } else if is_closed && (now == *old || is_stored(old)) {
        outcome(old.clone(), true)
    } else {
        outcome(now, false)
    }
}

/// For a path with no note. `before` is its saved state.
pub fn outcome_without_note(
    path: &Path,
    before: &FileState,
    ended: Timestamp,
    snapshotter: Snapshotter,
) -> Outcome {
    let (after, version) = read(path, before, snapshotter);
    Outcome {
        after,
        is_shared: version.is_some_and(|version| version.changed > ended),
    }
}

/// Whether an operation on a path in the state `old` could leave it as it is `now`.
fn could_leave(effect: &Effect, old: &FileState, now: &FileState, notes: &Notes) -> bool {
    match effect {
        Effect::Rewritten => matches!(
            now,
            FileState::File { size: 0, .. } | FileState::NotKept { .. }
        ),
        Effect::Metadata => *now != FileState::Absent && now.blob() == old.blob(),
        Effect::Replaced => true,
        Effect::MovedFrom(source) => {
            let moved = notes
                .get(source)
                .map(Note::state)
                .filter(|state| state.why_not_kept().is_none());
            *now != FileState::Absent
                && moved
                    .is_none_or(|moved| moved.blob() == now.blob() || now.why_not_kept().is_some())
        }
        Effect::Removed => *now == FileState::Absent,
    }
}

/// The state of a path, and its version once that has been read.
fn read(
    path: &Path,
    old_state: &FileState,
    snapshotter: Snapshotter,
) -> (FileState, Option<Version>) {
    let content = match old_state {
        FileState::NotKept {
            why, stamp: None, ..
        } => ContentMode::Skip(why),
        _ => ContentMode::Store,
    };
    let state = snapshotter.snapshot_or_not_kept(path, content).state;
    // A folder's times move with what is in it.
    let version = Version::at(path).filter(|_| !state.is_folder());
    (state, version)
}

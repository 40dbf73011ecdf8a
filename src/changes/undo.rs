//! Picks what an undo or a redo is about, and plans it.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::planner::{Conflict, Planner};
use super::restore::Restoration;
use crate::error::{Error, Result};
use crate::event::text::{command_line, count, short_path};
use crate::event::{Action, Body, CallId, Change, Event, FilePath, FileState, Hunks, Restore, SessionId};
use crate::timeline::{Blobs, Store};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Calls {
    /// The latest call that changed a file.
    Latest,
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

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub step: Step,
    /// Its changes go from what is on disk now to what will be.
    pub restore: Restore,
    pub conflicts: Vec<Conflict>,
    /// What stays as it is, and why.
    pub notes: Vec<String>,
}

impl Plan {
    /// Reads no more of the session than the step needs.
    pub fn of(step: Step, store: &Store, session: &SessionId, workspace: &Path) -> Result<Self> {
        let events = |first: u32, last: u32| store.events_to_undo(session, CallId(first)..=CallId(last));
        let plan = |first, last| Self::new(step.clone(), &events(first, last)?, workspace, &store.blobs);
        match step {
            Step::Redo => plan(0, 0),
            Step::Undo { calls: Calls::One(call), .. } => plan(call.0, call.0),
            Step::Undo { calls: Calls::After(call), .. } => plan(call.0, u32::MAX),
            Step::Undo { calls: Calls::Between(first, last), .. } => plan(first.0, last.0),
            Step::Undo { calls: Calls::Latest, .. } => {
                let (last, mut reach) = (check_call(CallId(0), &events(0, 0)?)?.0, 0_u32);
                loop {
                    let found = plan(last.saturating_sub(reach), u32::MAX)?;
                    if !found.restore.calls.is_empty() || reach >= last {
                        return Ok(found);
                    }
                    reach = reach.saturating_mul(8).max(4);
                }
            }
        }
    }
    pub fn new(step: Step, events: &[Event], workspace: &Path, blobs: &Blobs) -> Result<Self> {
        let mut planner = Planner::new(blobs, workspace);
        let (mut restore, forward) = match &step {
            Step::Undo { calls, paths, hunks } => {
                let (mut restore, mut forward, range) = select(events, *calls, paths)?;
                planner.notes.extend(beyond_undo(events, range).into_iter().filter(|_| paths.is_empty()));
                planner.notes.extend(uncertainties(events, *calls, &restore, workspace));
                if !hunks.is_empty() && !forward.is_empty() {
                    let [change] = &planner.own_net(&forward)[..] else {
                        return Err(
                            Error::new("a hunk is part of one file").hint("name that file with --path")
                        );
                    };
                    forward =
                        vec![Change { before: planner.with_hunks(change, hunks, false)?, ..change.clone() }];
                    restore.writes.clear();
                    restore.hunks = Some(Box::new(Hunks { of: change.clone(), numbers: hunks.clone() }));
                }
                (restore, forward)
            }
            Step::Redo => {
                let undo = undo_stack(events).pop();
                let undo = undo.ok_or_else(|| {
                    Error::new("there is nothing to redo").hint("redo follows `chiton undo`")
                })?;
                (Restore { changes: Vec::new(), ..undo.clone() }, undo.changes.clone())
            }
        };
        planner.take_back(&forward)?;
        planner.spare_git_history(matches!(step, Step::Undo { .. }));
        planner.check_folders();
        restore.changes = planner.changes();
        Ok(Self { step, restore, conflicts: planner.conflicts.into_values().collect(), notes: planner.notes })
    }

    pub fn is_empty(&self) -> bool {
        let Restore { calls, changes, hunks, .. } = &self.restore;
        calls.is_empty()
            || self.step != Step::Redo && hunks.is_some() && changes.is_empty() && self.conflicts.is_empty()
    }

    pub fn check(&self, workspace: &Path) -> Result<()> {
        self.conflicts.first().map_or(Ok(()), |Conflict { path, why, .. }| {
            Err(Error::new(format!(
                "nothing was changed, because of a conflict in {}: {why}",
                short_path(path, workspace)
            ))
            .hint("add the later calls with --to, or pick other parts with --path and --hunk; `chiton diff` has the old text"))
        })
    }

    /// Applies this fresh plan if it is the one that the user saw, and records it.
    pub fn apply(
        &self,
        previewed: &Self,
        store: &Store,
        session: &SessionId,
        workspace: &Path,
    ) -> Result<()> {
        if self.restore != previewed.restore {
            return Err(
                Error::new("the files changed after the preview, so nothing was changed").hint("try again")
            );
        }
        self.check(workspace)?;
        let event = if self.step == Step::Redo { Body::Redo } else { Body::Undo }(self.restore.clone());
        Restoration { changes: self.restore.changes.clone(), events: vec![(None, event)] }
            .carry_out(store, session)
    }
}

/// The undos that no redo has taken back, oldest first.
fn undo_stack(events: &[Event]) -> Vec<&Restore> {
    let mut stack = Vec::new();
    for event in events {
        match &event.body {
            Body::Undo(restore) => stack.push(restore),
            Body::Redo(_) => drop(stack.pop()),
            _ => {}
        }
    }
    stack
}

type CallRange = std::ops::RangeInclusive<CallId>;

pub fn check_call(call: CallId, events: &[Event]) -> Result<CallId> {
    let last = events.iter().filter_map(|event| event.call).max().unwrap_or(CallId(0));
    let has = count(last.0 as usize, "call");
    (call <= last).then_some(last).ok_or_else(|| {
        Error::new(format!("there is no call {call}: the session has {has}")).hint("`chiton log` lists them")
    })
}

/// The writes of calls that have not been undone, each with its `seq`.
pub fn standing_writes(events: &[Event]) -> Vec<(u64, CallId, &Change)> {
    let undone: HashSet<u64> =
        undo_stack(events).iter().flat_map(|restore| restore.writes.iter().copied()).collect();
    let standing = events.iter().filter(|event| !undone.contains(&event.seq));
    standing
        .filter_map(|event| {
            if let Body::Write(change) = &event.body { Some((event.seq, event.call?, change)) } else { None }
        })
        .collect()
}

fn select(events: &[Event], calls: Calls, paths: &[FilePath]) -> Result<(Restore, Vec<Change>, CallRange)> {
    // A file comes back with the folders that went with it.
    let is_wanted = |change: &Change| {
        let is_way_to = |path: &FilePath| {
            path.starts_with(&change.path.0) && change.before.is_folder() && change.after == FileState::Absent
        };
        paths.is_empty() || paths.iter().any(|path| change.path.starts_with(&path.0) || is_way_to(path))
    };
    let mut writes = standing_writes(events);
    // What changed between calls is more likely the user's, and goes only if it is named.
    let is_between = |event: &&Event| matches!(event.body, Body::Uncertain { between_calls: true, .. });
    let spared: HashSet<_> = events.iter().filter(is_between).filter_map(|event| event.call).collect();
    writes.retain(|(_, call, change)| {
        is_wanted(change) && (!spared.contains(call) || calls == Calls::One(*call) || !paths.is_empty())
    });
    let changed_a_file = |call: &CallId| {
        let changes = super::net(writes.iter().filter(|write| write.1 == *call).map(|write| write.2));
        let can_go_back = |change: &Change| {
            change.is_kept() || matches!(change.after, FileState::NotKept { stamp: Some(_), .. })
        };
        changes.iter().any(|change| {
            can_go_back(change)
                && !(change.before.is_folder()
                    && paths.iter().any(|path| path.starts_with(&change.path.0) && *path != change.path))
        })
    };
    let range = match calls {
        Calls::One(call) => check_call(call, events).map(|_| call..=call)?,
        Calls::After(call) => CallId(call.0.saturating_add(1))..=check_call(call, events)?,
        Calls::Between(first, last) => first..=last,
        Calls::Latest => {
            let candidates: BTreeSet<_> = writes.iter().map(|write| write.1).collect();
            let call = candidates.into_iter().rev().find(changed_a_file).unwrap_or(CallId(0));
            call..=call
        }
    };
    writes.retain(|(_, call, _)| range.contains(call));
    let calls: BTreeSet<_> = writes.iter().map(|write| write.1).collect();
    let restore = Restore {
        calls: calls.into_iter().collect(),
        writes: writes.iter().map(|write| write.0).collect(),
        changes: Vec::new(),
        hunks: None,
    };
    Ok((restore, writes.into_iter().map(|write| write.2.clone()).collect(), range))
}

fn uncertainties(events: &[Event], calls: Calls, restore: &Restore, workspace: &Path) -> Vec<String> {
    let (mut taken, mut left) = (BTreeSet::new(), BTreeSet::new());
    for event in events {
        let (Body::Uncertain { paths, between_calls }, Some(call)) = (&event.body, event.call) else {
            continue;
        };
        if restore.calls.contains(&call) {
            taken.extend(
                paths
                    .iter()
                    .filter(|path| !path.iter().any(|part| part == ".git"))
                    .map(|path| short_path(path, workspace)),
            );
        } else if *between_calls && matches!(calls, Calls::After(first) if first < call) {
            left.insert(call);
        }
    }
    let taken = (!taken.is_empty()).then(|| {
        format!(
            "a scan found the changes to {}; any edit that you made meanwhile goes too",
            crate::event::text::some_of(&Vec::from_iter(taken))
        )
    });
    let left = left.into_iter().map(|call| {
        format!(
            "call {call} stays, as it was found between calls and may be yours; `--call {call}` undoes it"
        )
    });
    taken.into_iter().chain(left).collect()
}

/// What these calls did that left the machine or the workspace.
fn beyond_undo(events: &[Event], calls: CallRange) -> BTreeSet<String> {
    let note = |event: &Event| match (&event.body, event.call.filter(|call| calls.contains(call))?) {
        (Body::Connect { host, port, action: Action::Allow, .. }, call) => {
            Some(format!("what call {call} sent to {host}:{port} cannot be taken back"))
        }
        (Body::Exec { argv, irreversible: true, .. }, call) => {
            Some(format!("what call {call} did with `{}` cannot be taken back", command_line(argv)))
        }
        _ => None,
    };
    events.iter().filter_map(note).collect()
}

/// What to tell the agent of these undos and redos. None if they left everything as it was.
pub fn news(events: &[Event], workspace: &Path) -> Option<String> {
    const MAX_NAMED: usize = 30;
    let restores = events.iter().filter_map(|event| {
        if let Body::Undo(restore) | Body::Redo(restore) = &event.body { Some(restore) } else { None }
    });
    let (git, files): (Vec<_>, Vec<_>) = super::net(restores.flat_map(|restore| &restore.changes))
        .into_iter()
        .partition(|change| change.git_folder().is_some());
    let describe = |change: &Change| {
        let verb = match (&change.before, &change.after) {
            (_, FileState::Absent) => "deleted",
            (FileState::Absent, _) => "restored",
            _ => "reverted",
        };
        format!("{} ({verb})", short_path(&change.path, workspace))
    };
    let more = (files.len() > MAX_NAMED).then(|| format!("{} more", files.len() - MAX_NAMED));
    let parts: Vec<_> = files
        .iter()
        .take(MAX_NAMED)
        .map(describe)
        .chain(more)
        .chain((!git.is_empty()).then(|| "git's index or history".into()))
        .collect();
    (!parts.is_empty()).then(|| {
        format!("The user undid or redid earlier changes with chiton, on purpose. This affects: {}. Read these again before you rely on them.", parts.join(", "))
    })
}

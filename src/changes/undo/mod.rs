//! Plans an undo or a redo, and carries it out.

mod notes;
mod selection;

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use notes::{CANNOT_TELL, news};
pub(super) use selection::{check_call, standing_writes};

use self::selection::{Criteria, Selection, select, undo_stack};
use super::in_use::{self, InUse};
use super::locked;
use super::planner::Planner;
use super::proposal::Conflict;
use super::restore::Restoration;
use super::sqlite::Database;
use super::text_merge::{self, Pick};
use super::version::Version;
use crate::error::{Error, Result};
use crate::event::text::short_path;
use crate::event::{Body, CallId, Change, Event, FilePath, Hunks, Restore, SessionId};
use crate::os::Probe;
use crate::timeline::Store;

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
    /// The processes that are still writing its files.
    #[serde(default)]
    pub writers: Vec<InUse>,
    /// The files that it leaves, as they may hold the user's bytes.
    #[serde(default)]
    pub shared: BTreeSet<FilePath>,
    /// What stays as it is, and why.
    pub notes: Vec<String>,
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        let Restore {
            calls,
            changes,
            hunks,
            ..
        } = &self.restore;
        calls.is_empty()
            || self.step != Step::Redo
                && hunks.is_some()
                && changes.is_empty()
                && self.conflicts.is_empty()
    }

    pub fn check(&self, workspace: &Path) -> Result<()> {
        in_use::check(&self.writers, workspace)?;
        let Some(Conflict { path, why, .. }) = self.conflicts.first() else {
            return Ok(());
        };
        let name = short_path(path, workspace);
        Err(Error::new(format!("nothing was changed, because of a conflict in {name}: {why}")).hint(
            "add the later calls with --to, or pick other parts with --path and --hunk; `chiton diff` has the old text",
        ))
    }
}

/// A session whose timeline is up to date with the disk.
pub struct History<'a> {
    pub store: &'a Store,
    pub session: &'a SessionId,
    /// The path that its events use.
    pub workspace: &'a Path,
    /// Where that folder is now.
    pub location: &'a Path,
    pub probe: Probe,
}

impl History<'_> {
    /// Reads no more of the session than the step needs.
    pub fn plan(&self, mut step: Step) -> Result<Plan> {
        if locked::metadata(self.location).is_none() {
            return Err(Error::new(format!("the session's workspace, {}, is gone", self.location.display()))
                .hint("if you moved it, run this there, or move it back; if you deleted it, make that folder again"));
        }
        if let Step::Undo { paths, .. } = &mut step {
            for path in paths
                .iter_mut()
                .filter(|path| !path.starts_with(self.location))
            {
                path.relocate(self.workspace, self.location);
            }
        }
        let Step::Undo { calls, .. } = step else {
            return self.plan_between(&step, 0, 0);
        };
        match calls {
            Calls::One(call) => self.plan_between(&step, call.0, call.0),
            Calls::Between(first, last) => self.plan_between(&step, first.0, last.0),
            Calls::After(call) => self.plan_after(&step, call),
            Calls::Latest => self.plan_latest(&step),
        }
    }

    /// Plans from the events of the calls `first` to `last`.
    fn plan_between(&self, step: &Step, first: u32, last: u32) -> Result<Plan> {
        self.plan_from(step, &self.events(first, last)?, &BTreeSet::new())
    }

    fn plan_after(&self, step: &Step, call: CallId) -> Result<Plan> {
        let plan = self.plan_between(step, call.0, u32::MAX)?;
        if plan.conflicts.is_empty() || call.0 == 0 {
            return Ok(plan);
        }
        // An earlier call may have gone on writing these files, in between the writes that are to go.
        let overlapping = plan.conflicts.iter().flat_map(Conflict::files).collect();
        let wider = self.plan_from(step, &self.events(0, u32::MAX)?, &overlapping)?;
        if wider.conflicts.len() < plan.conflicts.len() {
            Ok(wider)
        } else {
            Ok(plan)
        }
    }

    /// Reads further and further back, until it finds a call that changed a file.
    fn plan_latest(&self, step: &Step) -> Result<Plan> {
        let last = check_call(CallId(0), &self.events(0, 0)?)?.0;
        let mut reach = 0_u32;
        loop {
            let plan = self.plan_between(step, last.saturating_sub(reach), u32::MAX)?;
            if !plan.restore.calls.is_empty() || reach >= last {
                return Ok(plan);
            }
            reach = reach.saturating_mul(8).max(4);
        }
    }

    fn events(&self, first: u32, last: u32) -> Result<Vec<Event>> {
        let mut events = self
            .store
            .events_to_undo(self.session, CallId(first)..=CallId(last))?;
        if self.location != self.workspace {
            for event in &mut events {
                event.body.relocate(self.workspace, self.location);
            }
        }
        Ok(events)
    }

    fn plan_from(
        &self,
        step: &Step,
        events: &[Event],
        overlapping: &BTreeSet<FilePath>,
    ) -> Result<Plan> {
        let mut planner = Planner::new(&self.store.blobs, self.location);
        let (mut restore, shared) = match step {
            Step::Undo {
                calls,
                paths,
                hunks,
            } => {
                let criteria = Criteria {
                    calls: *calls,
                    paths,
                    overlapping,
                };
                let selection = select(events, &criteria, &self.store.blobs)?;
                let restore = self.plan_undo(&mut planner, events, &criteria, &selection, hunks)?;
                (restore, selection.left_files())
            }
            Step::Redo => (plan_redo(&mut planner, events)?, BTreeSet::new()),
        };
        // A folder whose mode has not changed since the session's last write is as the agent left it.
        let is_agents_mode = |changed| {
            self.store
                .last_change_time(self.session)
                .is_ok_and(|last| Some(changed) <= last)
        };
        restore.changes = planner.changes(&is_agents_mode);
        let mut targets = planner.targets();
        targets.extend(
            shared
                .iter()
                .flat_map(|path| Database(path.0.clone()).files())
                .map(FilePath),
        );
        let writers = in_use::find(targets.iter().map(|path| &**path), self.probe);
        let conflicts = planner.proposal.conflicts.into_values().collect();
        Ok(Plan {
            step: step.clone(),
            restore,
            conflicts,
            writers,
            shared,
            notes: planner.proposal.notes,
        })
    }

    fn plan_undo(
        &self,
        planner: &mut Planner,
        events: &[Event],
        criteria: &Criteria,
        selection: &Selection,
        hunks: &[usize],
    ) -> Result<Restore> {
        let all = || selection.taken.iter().chain(&selection.left);
        let calls = Vec::from_iter(all().map(|write| write.call).collect::<BTreeSet<_>>());
        planner.proposal.notes.extend(notes::on_undo(
            events,
            criteria,
            selection,
            &calls,
            self.location,
        ));

        let mut restore = Restore {
            calls,
            writes: Vec::new(),
            left: Vec::new(),
            changes: Vec::new(),
            hunks: None,
        };
        let mut forward = selection.forward(events, criteria.calls);
        if !hunks.is_empty() && !forward.is_empty() {
            let [change] = &planner.own_net(selection.taken.iter().map(|write| write.change))[..]
            else {
                return Err(
                    Error::new("a hunk is part of one file").hint("name that file with --path")
                );
            };
            forward = vec![Change {
                before: text_merge::with_hunks(
                    &self.store.blobs,
                    change,
                    Pick::AllBut(hunks),
                    self.location,
                )?,
                ..change.clone()
            }];
            restore.hunks = Some(Box::new(Hunks {
                of: change.clone(),
                numbers: hunks.to_vec(),
            }));
        }
        let last = selection
            .taken
            .last()
            .and_then(|write| events.iter().find(|event| event.seq == write.seq));
        planner.take_back(
            &forward,
            &unchanged_since(last.map_or(Timestamp::MIN, |event| event.time), events),
        )?;
        planner.keep_git_whole();
        let staying = planner.proposal.check_folders();

        if restore.hunks.is_none() {
            restore.left = selection.left.iter().map(|write| write.seq).collect();
            for write in &selection.taken {
                if staying.contains(&write.change.path.0) && !planner.git.is_internal(write.change)
                {
                    restore.left.push(write.seq);
                } else {
                    restore.writes.push(write.seq);
                }
            }
        }
        Ok(restore)
    }

    /// Applies a fresh plan if it is the one that the user saw, and records it.
    pub fn apply(&self, plan: &Plan, previewed: &Plan) -> Result<()> {
        in_use::check(&plan.writers, self.location)?;
        if plan.restore != previewed.restore {
            return Err(
                Error::new("the files changed after the preview, so nothing was changed")
                    .hint("try again"),
            );
        }
        plan.check(self.location)?;
        let restore = plan.restore.clone();
        let mut event = if plan.step == Step::Redo {
            Body::Redo(restore)
        } else {
            Body::Undo(restore)
        };
        event.relocate(self.location, self.workspace);
        let restoration = Restoration::new(plan.restore.changes.clone(), vec![(None, event)]);
        restoration.carry_out(self.store, self.session, self.probe)
    }
}

fn plan_redo(planner: &mut Planner, events: &[Event]) -> Result<Restore> {
    let Some((event, undo)) = undo_stack(events).pop() else {
        return Err(Error::new("there is nothing to redo").hint("redo follows `chiton undo`"));
    };
    planner.take_back(&undo.changes, &unchanged_since(event.time, events))?;
    planner.keep_git_whole();
    planner.proposal.check_folders();
    Ok(Restore {
        changes: Vec::new(),
        ..undo.clone()
    })
}

/// Whether nothing but an undo or a redo has written a file since `time`.
fn unchanged_since(time: Timestamp, events: &[Event]) -> impl Fn(&Path) -> bool {
    let mut restored = HashMap::new();
    for event in events.iter().filter(|event| event.time > time) {
        if let Body::Undo(restore) | Body::Redo(restore) = &event.body {
            restored.extend(
                restore
                    .changes
                    .iter()
                    .map(|change| (&*change.path, event.time)),
            );
        }
    }
    move |path| {
        let limit = restored.get(path).copied().unwrap_or(time);
        locked::metadata(path).is_some_and(|metadata| Version::of(&metadata).modified <= limit)
    }
}

//! Plans an undo or a redo, and carries it out.

mod deeds;
mod histories;
mod notes;
mod plan;
mod selection;

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

pub use notes::{CANNOT_TELL, news};
pub use plan::{Calls, FullPlan, Plan, Step};
pub(super) use selection::{check_call, standing_writes};

use self::deeds::{Deeds, Source};
use self::histories::Histories;
use self::selection::{Criteria, Selection, select, undo_stack};
use super::planner::Planner;
use super::proposal::{Conflict, MAX_CONFLICTS_TOLD};
use super::restore::{Restoration, UndoEvent};
use super::sqlite::Database;
use super::text_merge::{self, Pick};
use super::version::Version;
use super::{Folds, Listing, in_use, locked};
use crate::error::{Error, Result};
use crate::event::{Body, CallId, Change, Event, FilePath, Hunks, Restore, SessionId};
use crate::os::Probe;
use crate::progress::Progress;
use crate::timeline::Store;

/// A session whose timeline is up to date with the disk.
pub struct History<'a> {
    pub store: &'a Store,
    pub session: &'a SessionId,
    /// The path that its events use.
    pub workspace: &'a Path,
    /// Where that folder is now.
    pub location: &'a Path,
    pub probe: Probe,
    pub progress: Progress<'a>,
}

impl History<'_> {
    /// Reads no more of the session than the step needs.
    pub fn plan(&self, mut step: Step) -> Result<FullPlan> {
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
        let mut full = match step {
            Step::Redo => self.plan_between(&step, 0, 0),
            Step::Undo { calls, .. } => match calls {
                Calls::One(call) => self.plan_between(&step, call.0, call.0),
                Calls::Between(first, last) => self.plan_between(&step, first.0, last.0),
                Calls::After(call) => self.plan_after(&step, call),
                Calls::Latest => self.plan_latest(&step),
                Calls::LatestToSource => self.plan_latest_to_source(step),
            },
        }?;
        full.plan.conflicts.truncate(MAX_CONFLICTS_TOLD);
        Ok(full)
    }

    /// Plans from the events of the calls `first` to `last`.
    fn plan_between(&self, step: &Step, first: u32, last: u32) -> Result<FullPlan> {
        self.plan_from(step, CallId(first)..=CallId(last), &BTreeSet::new())
    }

    fn plan_after(&self, step: &Step, call: CallId) -> Result<FullPlan> {
        let mut narrow = self.plan_between(step, call.0, u32::MAX)?;
        if narrow.plan.conflicts.is_empty() || call.0 == 0 {
            return Ok(narrow);
        }
        // With its conflicts, it is never carried out.
        narrow.restore.changes = Vec::new();
        // An earlier call may have gone on writing these files, in between the writes that are to go.
        let overlapping = narrow
            .plan
            .conflicts
            .iter()
            .flat_map(Conflict::files)
            .collect();
        let wider = self.plan_from(step, CallId(0)..=CallId(u32::MAX), &overlapping)?;
        if wider.plan.conflicts.len() < narrow.plan.conflicts.len() {
            Ok(wider)
        } else {
            Ok(narrow)
        }
    }

    /// Reads further and further back, until it finds a call that changed a file.
    fn plan_latest(&self, step: &Step) -> Result<FullPlan> {
        let last = check_call(CallId(0), &self.deeds(CallId(0)..=CallId(0))?.events)?.0;
        let mut reach = 0_u32;
        loop {
            let full = self.plan_between(step, last.saturating_sub(reach), u32::MAX)?;
            if !full.plan.calls.is_empty() || reach >= last {
                return Ok(full);
            }
            reach = reach.saturating_mul(8).max(4);
        }
    }

    fn plan_latest_to_source(&self, mut step: Step) -> Result<FullPlan> {
        let full = self.plan_latest(&step)?;
        if !full.plan.calls.is_empty() {
            return Ok(full);
        }
        if let Step::Undo { calls, .. } = &mut step {
            *calls = Calls::Latest;
        }
        self.plan_latest(&step)
    }

    /// With those open that the step names.
    fn folds(&self, step: &Step) -> Result<Folds> {
        let folds = Folds::new(self.location, &self.store.folding(self.session)?);
        Ok(match step {
            Step::Undo { paths, .. } => {
                folds.opening(paths.iter().map(|path| path.0.clone()).collect())
            }
            Step::Redo => folds,
        })
    }

    fn source(&self) -> Source<'_> {
        Source {
            streams: self.store.streams(self.session),
            workspace: self.workspace,
            location: self.location,
        }
    }

    fn deeds(&self, calls: RangeInclusive<CallId>) -> Result<Deeds> {
        Deeds::load(
            self.source(),
            calls,
            self.store.length(self.session)?,
            self.progress,
        )
    }

    fn plan_from(
        &self,
        step: &Step,
        read: RangeInclusive<CallId>,
        overlapping: &BTreeSet<FilePath>,
    ) -> Result<FullPlan> {
        let mut planner = Planner::new(&self.store.blobs, self.location);
        planner.progress = self.progress;
        let folds = self.folds(step)?;
        let (mut restore, shared) = match step {
            Step::Undo {
                calls,
                paths,
                hunks,
            } => {
                let losses = match calls {
                    Calls::LatestToSource => self.store.calls_with_losses(self.session)?,
                    _ => Vec::new(),
                };
                let criteria = Criteria {
                    folds: &folds,
                    losses: &losses,
                    calls: *calls,
                    paths,
                    overlapping,
                };
                self.plan_undo(&mut planner, read, &criteria, hunks)?
            }
            Step::Redo => (
                self.plan_redo(&mut planner, &self.deeds(read)?.events)?,
                BTreeSet::new(),
            ),
        };
        let staying = shared
            .iter()
            .flat_map(|path| Database(path.0.clone()).files());
        let writers = planner.writers(staying, self.probe);
        // A folder whose mode has not changed since the session's last write is as the agent left it.
        let is_agents_mode = |changed| {
            self.store
                .last_change_time(self.session)
                .is_ok_and(|last| Some(changed) <= last)
        };
        restore.changes = planner.take_changes(&is_agents_mode);
        let plan = Plan {
            session: self.session.clone(),
            step: step.clone(),
            calls: restore.calls.clone(),
            listing: Listing::of_restore(&restore.changes, &folds),
            changes_files: !restore.changes.is_empty(),
            of_hunks: restore.hunks.as_ref().map(|_| restore.changes.clone()),
            digest: plan::digest(&restore),
            conflicts: planner.proposal.conflicts.into_values().collect(),
            writers,
            shared,
            notes: planner.proposal.notes,
        };
        Ok(FullPlan { plan, restore })
    }

    /// Also returns the files that it leaves, as they may hold the user's bytes.
    fn plan_undo(
        &self,
        planner: &mut Planner,
        read: RangeInclusive<CallId>,
        criteria: &Criteria,
        hunks: &[usize],
    ) -> Result<(Restore, BTreeSet<FilePath>)> {
        let mut deeds = self.deeds(read.clone())?;
        let selection = select(&deeds, criteria, &self.store.blobs)?;
        let shared = selection.left_files();
        let mut restore = restore_of(&selection);
        let notes = notes::on_undo(
            &deeds.events,
            criteria,
            &selection,
            &restore.calls,
            self.location,
        );
        planner.proposal.notes.extend(notes);
        let last_write = restore
            .writes
            .last()
            .and_then(|seq| deeds.time_of_write(*seq));

        let forward = if hunks.is_empty() || selection.taken.is_empty() {
            let mut histories = match criteria.calls {
                Calls::After(_) => Histories::find(&deeds, &selection, self.source())?,
                _ => Histories::default(),
            };
            drop(selection);
            deeds.take_changes(|seq, change| {
                histories.pick(seq, change, restore.writes.binary_search(&seq).is_ok())
            })
        } else {
            vec![self.keep_only_hunks(planner, &selection, hunks, &mut restore)?]
        };
        let since = last_write.unwrap_or(Timestamp::MIN);
        planner.take_back(forward, &|path| {
            self.is_unchanged(path, since, &deeds.events)
        })?;
        planner.keep_git_whole();
        let staying = planner.proposal.check_folders();
        if !staying.is_empty() && restore.hunks.is_none() {
            self.leave_folders(&staying, planner, read, &mut restore)?;
        }
        Ok((restore, shared))
    }

    /// Makes `restore` one of these hunks. Returns the change to take back.
    fn keep_only_hunks(
        &self,
        planner: &Planner,
        selection: &Selection,
        hunks: &[usize],
        restore: &mut Restore,
    ) -> Result<Change> {
        let [change] = &planner.own_net(selection.taken.iter().map(|write| write.change))[..]
        else {
            return Err(Error::new("a hunk is part of one file").hint("name that file with --path"));
        };
        restore.writes.clear();
        restore.left.clear();
        restore.hunks = Some(Box::new(Hunks {
            of: change.clone(),
            numbers: hunks.to_vec(),
        }));
        Ok(Change {
            before: text_merge::with_hunks(
                &self.store.blobs,
                change,
                Pick::AllBut(hunks),
                self.location,
            )?,
            ..change.clone()
        })
    }

    /// The writes to folders that stay are not taken back. The planner has used them up, so they are read again.
    fn leave_folders(
        &self,
        staying: &BTreeSet<PathBuf>,
        planner: &Planner,
        read: RangeInclusive<CallId>,
        restore: &mut Restore,
    ) -> Result<()> {
        let mut left = BTreeSet::new();
        self.source().each_event(read, |event| {
            if let Body::Write(change) = &event.body
                && staying.contains(&change.path.0)
                && !planner.git.is_internal(change)
            {
                left.insert(event.seq);
            }
        })?;
        restore
            .left
            .extend(restore.writes.extract_if(.., |seq| left.contains(seq)));
        Ok(())
    }

    fn plan_redo(&self, planner: &mut Planner, events: &[Event]) -> Result<Restore> {
        let Some((event, undo)) = undo_stack(events).pop() else {
            return Err(Error::new("there is nothing to redo").hint("redo follows `chiton undo`"));
        };
        let mut undone = Vec::new();
        self.source()
            .each_change(event, |change| undone.push(change))?;
        planner.take_back(undone, &|path| self.is_unchanged(path, event.time, events))?;
        planner.keep_git_whole();
        planner.proposal.check_folders();
        Ok(Restore {
            changes: Vec::new(),
            ..undo.clone()
        })
    }

    /// Whether nothing but an undo or a redo has written a file since `time`. It is asked only of a database's files.
    fn is_unchanged(&self, path: &Path, time: Timestamp, events: &[Event]) -> bool {
        let Some(metadata) = locked::metadata(path) else {
            return false;
        };
        let modified = Version::of(&metadata).modified;
        let has_restored_it = |event: &Event| {
            let mut found = false;
            let read = self
                .source()
                .each_change(event, |change| found |= *change.path == *path);
            read.is_ok() && found
        };
        modified <= time
            || events
                .iter()
                .rev()
                .any(|event| modified <= event.time && has_restored_it(event))
    }

    /// Applies a fresh plan if it is the one that the user saw, and records it. Returns its changes.
    pub fn apply(&self, fresh: FullPlan, previewed: &Plan) -> Result<Vec<Change>> {
        let FullPlan { plan, mut restore } = fresh;
        in_use::check(&plan.writers, self.location)?;
        if plan.digest != previewed.digest {
            return Err(
                Error::new("the files changed after the preview, so nothing was changed")
                    .hint("try again"),
            );
        }
        plan.check(self.location)?;
        let mut restoration = Restoration::new(std::mem::take(&mut restore.changes), Vec::new());
        let mut body = if plan.step == Step::Redo {
            Body::Redo(restore)
        } else {
            Body::Undo(restore)
        };
        body.relocate(self.location, self.workspace);
        restoration.undo = Some(UndoEvent {
            body,
            workspace: self.workspace.into(),
            location: self.location.into(),
        });
        restoration.carry_out(self.store, self.session, self.probe, self.progress)
    }
}

/// The undo of all that is selected, as yet with no changes.
fn restore_of(selection: &Selection) -> Restore {
    let mut calls = BTreeSet::new();
    for write in selection.taken.iter().chain(&selection.left) {
        calls.insert(write.call);
    }
    Restore {
        calls: calls.into_iter().collect(),
        writes: selection.taken.iter().map(|write| write.seq).collect(),
        left: selection.left.iter().map(|write| write.seq).collect(),
        changes: Vec::new(),
        hunks: None,
    }
}

//! Brings what changed in a fork into the original.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::compare::{Candidates, changes_in_fork};
use super::{Base, StartState};
use crate::changes::git::Branch;
use crate::changes::in_use::{self, InUse};
use crate::changes::planner::Planner;
use crate::changes::proposal::Conflict;
use crate::changes::restore::Restoration;
use crate::changes::text_merge::{self, Pick};
use crate::changes::tree;
use crate::changes::version::Version;
use crate::error::{Error, Result};
use crate::event::text::short_path;
use crate::event::{Body, CallId, Change, Ending, FilePath, FileState};
use crate::os::Probe;
use crate::progress::Progress;
use crate::timeline::{Blobs, Fork, SessionInfo, Store};

pub struct Merge {
    /// From what the original holds to what it will.
    pub changes: Vec<Change>,
    pub conflicts: Vec<Conflict>,
    /// The processes that are still writing its files.
    pub writers: Vec<InUse>,
    /// What the fork did to the paths that conflict.
    pub unmerged: Vec<Change>,
    pub notes: Vec<String>,
    pub branches: Vec<Branch>,
    /// The fork's side of each path, as far as this merge takes it.
    taken: BTreeMap<FilePath, FileState>,
    is_whole: bool,
    base: Base,
    probe: Probe,
}

/// The part of a fork to merge. Paths are relative to its root, and hunks count from 1 within the one path.
#[derive(Default)]
pub struct Part {
    pub paths: Vec<PathBuf>,
    pub hunks: Vec<usize>,
}

impl Merge {
    /// `sessions` are those that ran in the fork, oldest first.
    pub fn plan(
        store: &Store,
        fork: &Fork,
        sessions: &[SessionInfo],
        part: &Part,
        is_unversioned: &dyn Fn(&Path) -> bool,
        probe: Probe,
    ) -> Result<Self> {
        let mut base: Base = store.forks().base(fork)?;
        let candidates = Candidates::find(fork, &base, &part.paths, is_unversioned)?;
        let mut planner = Planner::new(&store.blobs, &fork.origin);
        let mut done_in_fork = changes_in_fork(
            store,
            fork,
            sessions,
            candidates.names,
            &mut base,
            &mut planner,
        )?;
        let mergeable = done_in_fork
            .iter()
            .filter(|change| !planner.proposal.conflicts.contains_key(&*change.path));
        let is_unchanged = |path: &Path| {
            let start = path
                .strip_prefix(&*fork.origin)
                .ok()
                .and_then(|name| base.paths.get(&name.into()));
            matches!(start, Some(StartState::Copied(original, _)) if original.matches(path))
        };
        planner.take_back(mergeable.map(Change::reversed).collect(), &is_unchanged)?;
        planner.proposal.check_folders();
        let writers = planner.writers(std::iter::empty(), probe);
        let mut changes = planner.take_changes(&|_| false);
        let taken = if part.hunks.is_empty() {
            done_in_fork
                .iter()
                .map(|change| (change.path.clone(), change.after.clone()))
                .collect()
        } else {
            keep_only_hunks(&store.blobs, fork, &part.hunks, &mut changes, &done_in_fork)?
        };
        done_in_fork.retain(|change| planner.proposal.conflicts.contains_key(&*change.path));
        let is_whole = part.paths.is_empty() && part.hunks.is_empty();
        let mut branches = Vec::new();
        if is_whole && let Some(first) = sessions.first() {
            for repository in &candidates.repositories {
                branches.extend(Branch::all(fork, repository, &base.heads, &first.id)?);
            }
        }
        Ok(Self {
            changes,
            writers,
            conflicts: planner.proposal.conflicts.into_values().collect(),
            unmerged: done_in_fork,
            notes: planner.proposal.notes,
            branches,
            taken,
            is_whole,
            base,
            probe,
        })
    }

    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.conflicts.is_empty() && self.branches.is_empty()
    }

    /// Whether the fork can go: nothing is left to merge, and nobody has worked in it since its merge.
    /// That includes work that no merge brings, such as a hook or a staged file.
    pub fn leaves_nothing(&self, fork: &Fork) -> bool {
        let Ok(present) = tree::list(&fork.root, &|_| false) else {
            return false;
        };
        let is_new = |metadata| {
            self.base
                .merged
                .is_some_and(|merged| Version::of(metadata).changed > merged)
        };
        let paths: Vec<_> = present
            .iter()
            .map(|(name, _)| fork.root.join(name))
            .collect();
        self.is_empty()
            && !present.iter().any(|(_, metadata)| is_new(metadata))
            && in_use::find(paths.iter().map(PathBuf::as_path), self.probe).is_empty()
    }

    pub fn check(&self, fork: &Fork) -> Result<()> {
        in_use::check(&self.writers, &fork.origin)?;
        let Some(Conflict { path, why, .. }) = self.conflicts.first() else {
            return Ok(());
        };
        let hint = format!(
            "name the other paths to merge those, or make the file the same here and in {}",
            fork.root.display()
        );
        Err(Error::new(format!(
            "nothing was changed, because of a conflict in {}: {why}",
            short_path(path, &fork.origin)
        ))
        .hint(hint))
    }

    /// Records the merge as the one call of a session of its own, which can be undone like any other.
    pub fn apply(mut self, store: &Store, fork: &Fork, of: &SessionInfo) -> Result<()> {
        self.check(fork)?;
        // Saved first: once the original changes, it no longer tells what the fork started from.
        store.forks().save(fork, &self.base)?;
        for branch in self.branches {
            self.base.heads.push(branch.fetch(fork)?);
        }
        if !self.changes.is_empty() {
            let summary = format!("fork {}", of.id);
            let workspace = of.fork_of.as_deref().unwrap_or(&fork.origin);
            let (session, _claim) =
                store.create_session(workspace, &format!("merge of {summary}"))?;
            let call = Body::Call {
                tool: "merge".into(),
                summary,
                unannounced: false,
                access: None,
            };
            let bodies = [call]
                .into_iter()
                .chain(self.changes.iter().cloned().map(Body::Write))
                .chain([Body::CallEnd(Ending::DONE)]);
            let events = bodies
                .map(|body| (Some(CallId(1)), body))
                .chain([(None, Body::End { status: 0 })])
                .collect();
            Restoration::new(self.changes, events).carry_out(
                store,
                &session,
                self.probe,
                Progress::NONE,
            )?;
            self.base.merges.push((session, self.taken));
        }
        self.base.merged = Some(jiff::Timestamp::now());
        store.forks().save(
            &Fork {
                is_merged: self.is_whole,
                ..fork.clone()
            },
            &self.base,
        )
    }
}

/// Cuts the one change of a merge down to these hunks. Returns the fork's side of that path, as far as they take it.
fn keep_only_hunks(
    blobs: &Blobs,
    fork: &Fork,
    hunks: &[usize],
    changes: &mut [Change],
    done_in_fork: &[Change],
) -> Result<BTreeMap<FilePath, FileState>> {
    let [change] = changes else {
        return Err(Error::new("a hunk is part of one changed file").hint("name that file"));
    };
    change.after = text_merge::with_hunks(blobs, change, Pick::Only(hunks), &fork.origin)?;
    let mut taken = BTreeMap::new();
    if let Some(done) = done_in_fork.iter().find(|done| done.path == change.path)
        && let Some(state) = text_merge::merge(blobs, &change.before, &done.before, &change.after)?
    {
        taken.insert(change.path.clone(), state);
    }
    Ok(taken)
}

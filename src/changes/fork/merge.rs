//! Brings what changed in a fork into the original.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::compare::{Candidates, changes_in_fork};
use super::settle::{Choice, Sides};
use super::{Base, StartState};
use crate::changes::Folds;
use crate::changes::git::Branch;
use crate::changes::in_use::{self, InUse};
use crate::changes::planner::Planner;
use crate::changes::proposal::Conflict;
use crate::changes::restore::Restoration;
use crate::changes::text_merge::{self, Pick};
use crate::changes::tree;
use crate::changes::version::Version;
use crate::error::{Error, Result};
use crate::event::text::{short_path, some_of};
use crate::event::{Body, CallId, Change, Ending, FilePath, FileState, Folding};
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
    pub sides: Vec<Sides>,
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
    /// For paths of the original that conflict.
    pub choices: BTreeMap<FilePath, Choice>,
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
        let mut undecided = std::mem::take(&mut planner.proposal.conflicts);
        undecided.retain(|path, _| !part.choices.contains_key(&path.into()));
        let wanted = settle(&done_in_fork, &part.choices, &mut base, &planner, fork)?;
        let (mut planner, writers) = propose(store, fork, &base, (&wanted, &undecided), probe)?;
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
        let side =
            |done: &Change| Sides::new(done, planner.snapshotter().state_or_not_kept(&done.path));
        let sides = done_in_fork.iter().map(side).collect();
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
            sides,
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
        let hint = "choose with `--conflicts workspace`, `fork`, `markers` or `tool`, or name the other paths to merge those";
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

/// The fork's changes, with those that the user has settled leading from what the workspace holds to what they chose.
fn settle(
    done: &[Change],
    choices: &BTreeMap<FilePath, Choice>,
    base: &mut Base,
    planner: &Planner,
    fork: &Fork,
) -> Result<Vec<Change>> {
    let now = |path: &Path| planner.snapshotter().state_or_not_kept(path);
    let mut wanted = BTreeMap::new();
    for change in done {
        let Some(choice) = choices.get(&change.path) else {
            wanted.insert(change.path.clone(), change.clone());
            continue;
        };
        let sides = Sides::new(change, now(&change.path));
        let after = sides.settled(choice, planner.proposal.blobs, &fork.origin)?;
        let Ok(name) = change.path.strip_prefix(&*fork.origin) else {
            continue;
        };
        // No write of the merge will tell the next one that this is settled.
        if after == sides.workspace {
            base.paths
                .insert(name.into(), StartState::Known(sides.fork));
            for (_, taken) in &mut base.merges {
                taken.remove(&change.path);
            }
            continue;
        }
        for folder in name
            .ancestors()
            .skip(1)
            .filter(|folder| now(&fork.origin.join(folder)) == FileState::Absent)
        {
            let path = FilePath::from(fork.origin.join(folder));
            let (before, after) = (FileState::Absent, now(&fork.root.join(folder)));
            wanted.insert(
                path.clone(),
                Change {
                    path,
                    before,
                    after,
                },
            );
        }
        let (path, before) = (sides.path, sides.workspace);
        wanted.insert(
            path.clone(),
            Change {
                path,
                before,
                after,
            },
        );
    }
    Ok(wanted.into_values().collect())
}

/// Lays the wanted changes over the workspace. What a tool makes never stands in the way: where such a file conflicts or
/// is being written, its whole cache or installation stays as the workspace has it.
fn propose<'a>(
    store: &'a Store,
    fork: &'a Fork,
    base: &Base,
    (wanted, undecided): (&[Change], &BTreeMap<PathBuf, Conflict>),
    probe: Probe,
) -> Result<(Planner<'a>, Vec<InUse>)> {
    let folds = Folds::new(&fork.origin, &Folding::default());
    let is_unchanged = |path: &Path| {
        let start = path
            .strip_prefix(&*fork.origin)
            .ok()
            .and_then(|name| base.paths.get(&name.into()));
        matches!(start, Some(StartState::Copied(original, _)) if original.matches(path))
    };
    let mut staying = BTreeSet::<PathBuf>::new();
    loop {
        let stays = |path: &Path| path.ancestors().any(|whole| staying.contains(whole));
        let mut planner = Planner::new(&store.blobs, &fork.origin);
        planner.proposal.conflicts = undecided.clone();
        planner.proposal.conflicts.retain(|path, _| !stays(path));
        let mergeable = wanted
            .iter()
            .filter(|change| !stays(&change.path) && !undecided.contains_key(&*change.path));
        planner.take_back(mergeable.map(Change::reversed).collect(), &is_unchanged)?;
        planner.proposal.check_folders();
        let writers = planner.writers(std::iter::empty(), probe);
        let in_the_way = planner
            .proposal
            .conflicts
            .keys()
            .chain(writers.iter().map(|writer| &writer.path.0));
        let known = staying.len();
        staying.extend(in_the_way.filter_map(|path| folds.generated_whole(path)));
        if staying.len() > known {
            continue;
        }
        if !staying.is_empty() {
            let names: Vec<_> = staying
                .iter()
                .map(|whole| short_path(whole, &fork.origin))
                .collect();
            planner.proposal.notes.push(format!(
                "{}: generated on both sides, so the workspace's own stays; install or build again if need be",
                some_of(&names)
            ));
        }
        return Ok((planner, writers));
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

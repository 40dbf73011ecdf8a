//! Brings what changed in a fork into the original.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::git::Branch;
use super::{Base, Start, changes_of, copy, moved};
use crate::changes::capture::{Version, stamp};
use crate::changes::git::Layout;
use crate::changes::in_use::{self, InUse};
use crate::changes::planner::{Conflict, Planner};
use crate::changes::restore::Restoration;
use crate::changes::sqlite::Database;
use crate::changes::undo::standing_writes;
use crate::error::{Error, Result};
use crate::event::text::short_path;
use crate::event::{Body, CallId, Change, FilePath, FileState};
use crate::os::Probe;
use crate::policy::git::pointer;
use crate::timeline::{Fork, SessionInfo, Store};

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
        let mut base: Base = store.fork_base(fork)?;
        // A repository that the original lacks arrives as files.
        let is_shared_git = |name: &Path| {
            name.ends_with(".git") && fork.origin.join(name).symlink_metadata().is_ok()
        };
        let is_skipped = |name: &Path| {
            name.ancestors().any(is_shared_git) || is_unversioned(&fork.origin.join(name))
        };
        let present = copy::list(&fork.root, &|path| {
            path.strip_prefix(&*fork.root).is_ok_and(is_skipped)
        })?;
        // A `.git` file can lead to a git folder of any name.
        let folders = present.iter().filter(|(_, about)| about.is_dir());
        let pointed_to: Vec<PathBuf> = folders
            .filter_map(|(name, _)| pointer(&fork.origin.join(name).join(".git"), "gitdir:"))
            .flat_map(|own| pointer(&own.join("commondir"), "").into_iter().chain([own]))
            .filter(|folder| Layout::default().is_git_folder(folder))
            .filter_map(|folder| Some(folder.strip_prefix(&*fork.origin).ok()?.to_owned()))
            .filter(|name| name != Path::new(""))
            .collect();
        let is_left_out = |name: &Path| {
            is_skipped(name) || pointed_to.iter().any(|folder| name.starts_with(folder))
        };
        // To name one file of a database is to name them all.
        let databases = part.paths.iter().map(|name| Database::named_by(name));
        let databases =
            databases.filter(|database| Database(fork.root.join(&database.0)).is_on_disk());
        let wanted: Vec<PathBuf> = databases
            .flat_map(|database| database.files())
            .chain(part.paths.iter().cloned())
            .collect();
        let has_git = |name: &Path| {
            fork.root.join(name).join(".git").exists() && is_shared_git(&name.join(".git"))
        };
        let repositories: Vec<_> = present
            .iter()
            .filter(|(name, about)| about.is_dir() && has_git(name))
            .map(|(name, _)| name.clone())
            .collect();
        let taken_before = taken(store, &base)?;
        let mut names: BTreeSet<PathBuf> = present
            .into_iter()
            .map(|(name, _)| name)
            .chain(base.paths.keys().map(|name| name.0.clone()))
            .collect();
        names.retain(|name| {
            let is_wanted = wanted.is_empty()
                || wanted.iter().any(|path| {
                    name.starts_with(path)
                        || path.starts_with(name) && fork.root.join(name).is_dir()
                });
            let is_untouched = match base.paths.get(&name.into()) {
                Some(Start::Copied(_, copy)) => stamp(&fork.root.join(name)).as_ref() == Some(copy),
                _ => false,
            };
            is_wanted && !is_untouched && !is_left_out(name) && name != Path::new("")
        });

        let mut first_seen = BTreeMap::new();
        for session in sessions.iter().rev() {
            first_seen.extend(
                store
                    .events(&session.id)?
                    .iter()
                    .flat_map(changes_of)
                    .rev()
                    .map(|change| (change.path.clone(), change.before.clone())),
            );
        }
        let mut planner = Planner::new(&store.blobs, &fork.origin);
        let in_fork = Planner::new(&store.blobs, &fork.root);
        let mut done_in_fork = Vec::new();
        for name in names {
            let path = fork.origin.join(&name);
            let copy = fork.root.join(&name);
            let mut after = moved(
                &in_fork.camera().capture_or_note(&copy),
                &fork.root,
                &fork.origin,
            );
            if let FileState::Symlink { target } = &mut after
                && let Ok(inside) = target.strip_prefix(&*fork.root)
            {
                *target = fork.origin.join(inside).into();
            }
            let before = match base.paths.get(&(&name).into()) {
                None => FileState::Absent,
                Some(Start::Known(state)) => state.clone(),
                Some(Start::Copied(original, _)) if stamp(&path).as_ref() == Some(original) => {
                    planner.camera().capture_or_note(&path)
                }
                // The original has changed too. What the agent first found tells what they both were.
                Some(Start::Copied(original, _)) => match first_seen
                    .get(&FilePath::from(&copy))
                    .filter(|seen| fits(seen, original))
                {
                    Some(seen) => seen.clone(),
                    None if after.is_folder()
                        || planner.camera().capture_or_note(&path) == after =>
                    {
                        continue;
                    }
                    None => {
                        planner.conflict(
                            &path,
                            "it has changed in both, and not by the agent",
                            String::new(),
                        );
                        done_in_fork.push(Change {
                            before: planner.camera().capture_or_note(&path),
                            after,
                            path: path.into(),
                        });
                        continue;
                    }
                },
            };
            base.paths.insert(name.into(), Start::Known(before.clone()));
            let before = taken_before
                .get(&FilePath::from(&path))
                .cloned()
                .unwrap_or(before);
            done_in_fork.extend(
                Some(Change {
                    path: path.into(),
                    before,
                    after,
                })
                .filter(|change| change.before != change.after),
            );
        }
        let mergeable = done_in_fork
            .iter()
            .filter(|change| !planner.conflicts.contains_key(&*change.path));
        let is_unchanged = |path: &Path| {
            let start = path
                .strip_prefix(&*fork.origin)
                .ok()
                .and_then(|name| base.paths.get(&name.into()));
            matches!(start, Some(Start::Copied(original, _)) if stamp(path).as_ref() == Some(original))
        };
        planner.take_back(
            &mergeable.map(Change::reversed).collect::<Vec<_>>(),
            &is_unchanged,
        )?;
        planner.check_folders();
        let mut changes = planner.changes(&|_| false);
        let mut taken: BTreeMap<_, _> = done_in_fork
            .iter()
            .map(|change| (change.path.clone(), change.after.clone()))
            .collect();
        if !part.hunks.is_empty() {
            let [change] = &mut changes[..] else {
                return Err(Error::new("a hunk is part of one changed file").hint("name that file"));
            };
            change.after = planner.with_hunks(change, &part.hunks, true)?;
            let start = done_in_fork
                .iter()
                .find(|done| done.path == change.path)
                .map(|done| &done.before);
            let with_them = start
                .map(|start| planner.merge(&change.before, start, &change.after))
                .transpose()?;
            taken = with_them
                .flatten()
                .map(|state| (change.path.clone(), state))
                .into_iter()
                .collect();
        }
        done_in_fork.retain(|change| planner.conflicts.contains_key(&*change.path));
        let is_whole = part.paths.is_empty() && part.hunks.is_empty();
        let mut branches = Vec::new();
        for repository in repositories.iter().filter(|_| is_whole) {
            let new = sessions
                .first()
                .map(|first| Branch::all(fork, repository, &base.heads, &first.id));
            branches.extend(new.transpose()?.unwrap_or_default());
        }
        Ok(Self {
            changes,
            writers: in_use::find(planner.targets().iter().map(|path| &**path), probe),
            conflicts: planner.conflicts.into_values().collect(),
            unmerged: done_in_fork,
            notes: planner.notes,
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
        let Ok(present) = copy::list(&fork.root, &|_| false) else {
            return false;
        };
        let is_new = |about| {
            self.base
                .merged
                .is_some_and(|merged| Version::of(about).changed > merged)
        };
        let paths: Vec<_> = present
            .iter()
            .map(|(name, _)| fork.root.join(name))
            .collect();
        self.is_empty()
            && !present.iter().any(|(_, about)| is_new(about))
            && in_use::find(paths.iter().map(PathBuf::as_path), self.probe).is_empty()
    }

    pub fn check(&self, fork: &Fork) -> Result<()> {
        in_use::check(&self.writers, &fork.origin)?;
        self.conflicts
            .first()
            .map_or(Ok(()), |Conflict { path, why, .. }| {
                let hint = format!(
                    "name the other paths to merge those, or make the file the same here and in {}",
                    fork.root.display()
                );
                Err(Error::new(format!(
                    "nothing was changed, because of a conflict in {}: {why}",
                    short_path(path, &fork.origin)
                ))
                .hint(hint))
            })
    }

    /// Records the merge as the one call of a session of its own, which can be undone like any other.
    pub fn apply(mut self, store: &Store, fork: &Fork, of: &SessionInfo) -> Result<()> {
        self.check(fork)?;
        // Saved first: once the original changes, it no longer tells what the fork started from.
        store.save_fork(fork, &self.base)?;
        for branch in self.branches {
            self.base.heads.push(branch.fetch(fork)?);
        }
        if !self.changes.is_empty() {
            let summary = format!("fork {}", of.id);
            let workspace = of.fork_of.as_deref().unwrap_or(&fork.origin);
            let (session, _claim) =
                store.create_session(workspace, &format!("merge of {summary}"), None)?;
            let call = Body::Call {
                tool: "merge".into(),
                summary,
                unannounced: false,
                access: None,
            };
            let bodies = [call]
                .into_iter()
                .chain(self.changes.iter().cloned().map(Body::Write))
                .chain([Body::CallEnd { failed: false }]);
            let events = bodies
                .map(|body| (Some(CallId(1)), body))
                .chain([(None, Body::End { status: 0 })])
                .collect();
            Restoration::new(self.changes, events).carry_out(store, &session, self.probe)?;
            self.base.merges.push((session, self.taken));
        }
        self.base.merged = Some(jiff::Timestamp::now());
        store.save_fork(
            &Fork {
                is_merged: self.is_whole,
                ..fork.clone()
            },
            &self.base,
        )
    }
}

/// Whether a state can be that of the file with this stamp. If not, someone edited the copy before the agent did.
fn fits(state: &FileState, stamp: &str) -> bool {
    !matches!(state, FileState::File { size, .. } if stamp.split(' ').nth(1) != Some(&size.to_string()))
}

/// What the original has taken of each path, by merges that are known not to have been undone.
fn taken(store: &Store, base: &Base) -> Result<BTreeMap<FilePath, FileState>> {
    let mut states = BTreeMap::new();
    for (session, taken) in &base.merges {
        let events = store.events(session)?;
        let standing = standing_writes(&events)
            .into_iter()
            .map(|write| &write.change.path);
        states.extend(standing.filter_map(|path| Some((path.clone(), taken.get(path)?.clone()))));
    }
    Ok(states)
}

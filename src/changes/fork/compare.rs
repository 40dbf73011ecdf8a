//! Finds what has changed in a fork since it was made.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::{Base, StartState, changes_of, relocate, with_links_moved};
use crate::changes::git::SharedRepositories;
use crate::changes::planner::Planner;
use crate::changes::sqlite::Database;
use crate::changes::tree;
use crate::changes::undo::standing_writes;
use crate::error::Result;
use crate::event::{Change, FilePath, FileState, Stamp};
use crate::timeline::{Fork, SessionInfo, Store};

/// What a merge has to look at, by relative path.
pub struct Candidates {
    /// The paths that may have changed.
    pub names: BTreeSet<PathBuf>,
    /// The work trees that may have new commits.
    pub repositories: Vec<PathBuf>,
}

impl Candidates {
    /// With no `wanted` paths, the whole fork counts.
    pub fn find(
        fork: &Fork,
        base: &Base,
        wanted: &[PathBuf],
        is_unversioned: &dyn Fn(&Path) -> bool,
    ) -> Result<Self> {
        let is_skipped = |name: &Path| {
            SharedRepositories::is_in_dot_git(fork, name) || is_unversioned(&fork.origin.join(name))
        };
        let present = tree::list(&fork.root, &|path| {
            path.strip_prefix(&*fork.root).is_ok_and(is_skipped)
        })?;
        let folders = present.iter().filter(|(_, metadata)| metadata.is_dir());
        let shared = SharedRepositories::find(fork, folders.map(|(name, _)| name.as_path()));

        let wanted = with_whole_databases(fork, wanted);
        let is_wanted = |name: &Path| {
            wanted.is_empty()
                || wanted.iter().any(|path| {
                    name.starts_with(path)
                        || path.starts_with(name) && fork.root.join(name).is_dir()
                })
        };
        let is_untouched = |name: &Path| match base.paths.get(&name.into()) {
            Some(StartState::Copied(_, copy)) => copy.matches(&fork.root.join(name)),
            _ => false,
        };
        let mut names: BTreeSet<PathBuf> = present.into_iter().map(|(name, _)| name).collect();
        names.extend(base.paths.keys().map(|name| name.0.clone()));
        names.remove(Path::new(""));
        names.retain(|name| {
            is_wanted(name)
                && !is_untouched(name)
                && !is_skipped(name)
                && !shared.is_in_linked_folder(name)
        });
        Ok(Self {
            names,
            repositories: shared.work_trees,
        })
    }
}

/// To name one file of a database is to name them all.
fn with_whole_databases(fork: &Fork, names: &[PathBuf]) -> Vec<PathBuf> {
    let mut all = names.to_vec();
    for name in names {
        let database = Database::named_by(name);
        if Database(fork.root.join(&database.0)).is_on_disk() {
            all.extend(database.files());
        }
    }
    all
}

/// What the fork did to each of `names` that the original has yet to take, under the original's paths.
///
/// `base` learns the states that the fork started from. Where one cannot be known, `planner` gets a conflict.
pub fn changes_in_fork(
    store: &Store,
    fork: &Fork,
    sessions: &[SessionInfo],
    names: BTreeSet<PathBuf>,
    base: &mut Base,
    planner: &mut Planner,
) -> Result<Vec<Change>> {
    let already_taken = already_taken(store, base)?;
    let first_seen = first_seen(store, sessions)?;
    let in_fork = Planner::new(&store.blobs, &fork.root);
    let mut changes = Vec::new();
    for name in names {
        let path = FilePath::from(fork.origin.join(&name));
        let copy = FilePath::from(fork.root.join(&name));
        let mut after = with_links_moved(
            &in_fork.snapshotter().state_or_not_kept(&copy),
            &fork.root,
            &fork.origin,
        );
        relocate::point_at_original(&mut after, &copy, (&fork.origin, &fork.root), &store.blobs)?;
        let start = match base.paths.get(&(&name).into()) {
            None => Some(FileState::Absent),
            Some(StartState::Known(state)) => Some(state.clone()),
            Some(StartState::Copied(original, _)) if original.matches(&path) => {
                Some(planner.snapshotter().state_or_not_kept(&path))
            }
            // The original has changed too. What the agent first found tells what they both were.
            Some(StartState::Copied(original, _)) => first_seen
                .get(&copy)
                .filter(|seen| fits(seen, original))
                .cloned(),
        };
        if let Some(start) = start {
            base.paths
                .insert(name.into(), StartState::Known(start.clone()));
            let before = already_taken.get(&path).cloned().unwrap_or(start);
            if before != after {
                changes.push(Change {
                    path,
                    before,
                    after,
                });
            }
        } else if !after.is_folder() {
            let before = planner.snapshotter().state_or_not_kept(&path);
            if before != after {
                let why = "it has changed in both, and not by the agent";
                planner.proposal.conflict(&path, why, String::new());
                changes.push(Change {
                    path,
                    before,
                    after,
                });
            }
        }
    }
    Ok(changes)
}

/// The state of each path before any of these sessions changed it. They come oldest first.
fn first_seen(store: &Store, sessions: &[SessionInfo]) -> Result<BTreeMap<FilePath, FileState>> {
    let mut states = BTreeMap::new();
    for session in sessions {
        for change in store.events(&session.id)?.iter().flat_map(changes_of) {
            states
                .entry(change.path.clone())
                .or_insert_with(|| change.before.clone());
        }
    }
    Ok(states)
}

/// Whether a state can be that of the file with this stamp. If not, someone edited the copy before the agent did.
fn fits(state: &FileState, stamp: &Stamp) -> bool {
    match state {
        FileState::File { size, .. } => stamp.size() == Some(*size),
        _ => true,
    }
}

/// What the original has taken of each path, by merges that are known not to have been undone.
fn already_taken(store: &Store, base: &Base) -> Result<BTreeMap<FilePath, FileState>> {
    let mut states = BTreeMap::new();
    for (session, taken) in &base.merges {
        let events = store.events(session)?;
        let standing = standing_writes(&events).map(|change| &change.path);
        states.extend(standing.filter_map(|path| Some((path.clone(), taken.get(path)?.clone()))));
    }
    Ok(states)
}

//! Finds changes by comparing the disk with a baseline, for the back ends that see no write.

mod hints;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use hints::Hints;

use super::capture::Snapshotter;
use super::git;
use super::links::LinkFinder;
use crate::error::{Error, Result};
use crate::event::text::{count, short_path, some_of};
use crate::event::{Change, FileState};
use crate::policy::{StoreLimits, is_beneath};
use crate::timeline::{BaselineFile, BaselineLock, ScanStamp, Store};

const MAX_PATHS: usize = 2_000_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Interest {
    Kept,
    /// Only what is below it may be of interest.
    Passage,
    None,
}

pub struct Scanner {
    workspace: PathBuf,
    pub roots: Vec<PathBuf>,
    pub interest: Arc<dyn Fn(&Path) -> Interest + Send + Sync>,
    limits: StoreLimits,
    links: LinkFinder,
    known: BTreeMap<PathBuf, BaselineFile>,
    /// What the stored baseline lacks.
    unsaved: BTreeSet<PathBuf>,
    _lock: BaselineLock,
}

impl Scanner {
    /// Starts from the baseline that the workspace's last session left.
    pub fn load(
        store: &Store,
        workspace: &Path,
        mut roots: Vec<PathBuf>,
        limits: StoreLimits,
        interest: Arc<dyn Fn(&Path) -> Interest + Send + Sync>,
    ) -> Result<Self> {
        roots.sort();
        roots.dedup_by(|inner, outer| is_beneath(inner, outer));
        let (mut known, lock) = store.baselines().load(workspace)?;
        known.retain(|path, _| {
            roots.iter().any(|root| is_beneath(path, root)) && interest(path) == Interest::Kept
        });
        Ok(Self {
            workspace: workspace.into(),
            roots,
            interest,
            limits,
            links: LinkFinder::new(workspace),
            known,
            unsaved: BTreeSet::new(),
            _lock: lock,
        })
    }

    pub fn files(&self) -> impl Iterator<Item = (&Path, &FileState)> {
        self.known
            .iter()
            .map(|(path, known)| (path.as_path(), &known.state))
    }

    fn list(&self, top: &Path) -> Result<BTreeMap<PathBuf, std::fs::Metadata>> {
        // A hint can come by way of a symlink, which leads out of the tree.
        let is_plain = top
            .parent()
            .is_none_or(|folder| crate::os::open_beneath(folder, crate::os::HANDLE).is_ok());
        let mut found = BTreeMap::new();
        if !is_plain {
            return Ok(found);
        }
        let mut pending = vec![top.to_owned()];
        while let Some(path) = pending.pop() {
            let interest = (self.interest)(&path);
            if interest == Interest::None {
                continue;
            }
            let Ok(metadata) = path.symlink_metadata() else {
                continue;
            };
            if metadata.is_dir() {
                match path.read_dir() {
                    Ok(entries) => pending.extend(entries.flatten().map(|entry| entry.path())),
                    Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
                    // What cannot be listed has not been deleted.
                    Err(_) => {
                        for below in self.below(&path).filter(|below| **below != path) {
                            found.insert(below.clone(), metadata.clone());
                        }
                    }
                }
            }
            if interest == Interest::Kept {
                found.insert(path, metadata);
            }
            if found.len() > MAX_PATHS {
                let cause = format!(
                    "{} holds over {MAX_PATHS} paths, which is more than can be scanned",
                    top.display()
                );
                return Err(Error::new(cause).hint("list its large folders in files.unversioned"));
            }
        }
        Ok(found)
    }

    fn below<'a>(&'a self, top: &'a Path) -> impl Iterator<Item = &'a PathBuf> {
        self.known
            .range(top.to_owned()..)
            .map(|(path, _)| path)
            .take_while(move |path| path.starts_with(top))
    }

    /// Brings the baseline up to date at and below `tops`, or everywhere, and returns what differed, in path order.
    /// `progress` hears how many paths of how many have been read.
    pub fn scan(
        &mut self,
        store: &Store,
        tops: Option<BTreeSet<PathBuf>>,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Vec<Change>> {
        let mut tops = tops.map_or(self.roots.clone(), Vec::from_iter);
        tops.retain(|top| self.roots.iter().any(|root| is_beneath(top, root)));
        tops.dedup_by(|inner, outer| is_beneath(inner, outer));
        let stale = self.stale_paths(&tops)?;
        let total = stale.len();
        let mut changes = Vec::new();
        for (done, (path, stamp)) in stale.into_iter().enumerate() {
            progress(done, total);
            if let Some(change) = self.read_again(store, path, stamp)
                && change.before != change.after
                && !git::is_refresh(&change, &store.blobs)
            {
                changes.push(change);
            }
        }
        Ok(changes)
    }

    /// The paths at and below `tops` that may differ from the baseline, each with its present stamp.
    fn stale_paths(&self, tops: &[PathBuf]) -> Result<BTreeMap<PathBuf, Option<ScanStamp>>> {
        let now = jiff::Timestamp::now();
        let mut stale = BTreeMap::new();
        for top in tops {
            let found = self.list(top)?;
            for gone in self.below(top).filter(|path| !found.contains_key(*path)) {
                stale.insert(gone.clone(), None);
            }
            for (path, metadata) in found {
                let stamp = ScanStamp::of(&metadata, now);
                let is_same = stamp.is_some()
                    && self
                        .known
                        .get(&path)
                        .is_some_and(|known| known.stamp == stamp);
                if !is_same {
                    stale.insert(path, stamp);
                }
            }
        }
        Ok(stale)
    }

    /// Updates the baseline at one path. None for a known file that cannot be read now, which keeps its old state.
    fn read_again(
        &mut self,
        store: &Store,
        path: PathBuf,
        stamp: Option<ScanStamp>,
    ) -> Option<Change> {
        let snapshotter = Snapshotter {
            blobs: &store.blobs,
            links: &self.links,
            limits: Some(self.limits),
        };
        let after = snapshotter.state_or_not_kept(&path);
        let is_unreadable = matches!(after, FileState::NotKept { stamp: None, .. });
        if is_unreadable && self.known.contains_key(&path) {
            return None;
        }
        let before = if after == FileState::Absent {
            self.known.remove(&path)
        } else {
            self.known.insert(
                path.clone(),
                BaselineFile {
                    stamp,
                    state: after.clone(),
                },
            )
        };
        self.unsaved.insert(path.clone());
        Some(Change {
            path: path.into(),
            before: before.map_or(FileState::Absent, |known| known.state),
            after,
        })
    }

    /// Call it once the changes are on the timeline.
    pub fn save(&mut self, store: &Store) -> Result<()> {
        if !self.unsaved.is_empty() {
            store.baselines().save(
                &self.workspace,
                self.unsaved
                    .iter()
                    .map(|path| (path.as_path(), self.known.get(path))),
            )?;
        }
        self.unsaved.clear();
        Ok(())
    }
}

/// The summary of a call that stands for what a scan found.
pub fn summary(changes: &[Change], workspace: &Path) -> String {
    let names = changes
        .iter()
        .filter(|change| change.git_folder().is_none())
        .map(|change| short_path(&change.path, workspace));
    let names = some_of(&names.collect::<Vec<_>>());
    if names.is_empty() {
        count(changes.len(), "path") + " in .git"
    } else {
        names
    }
}

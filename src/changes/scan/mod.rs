//! Finds changes by comparing the disk with a baseline, for the back ends that see no write.

mod hints;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;

pub use hints::Hints;

use super::capture::{Camera, Version};
use super::git;
use super::links::LinkFinder;
use crate::error::{Error, Result};
use crate::event::text::{count, short_path, some_of};
use crate::event::{Body, CallId, Change, FileState, SessionId};
use crate::policy::{StoreLimits, is_beneath};
use crate::timeline::{BaselineLock, Known, Store};

const MAX_PATHS: usize = 2_000_000;
/// A file could change again within one tick of its clock, and some file systems tick this slowly.
const FRESH_SECONDS: i64 = 2;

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
    known: BTreeMap<PathBuf, Known>,
    /// What the stored baseline lacks.
    unsaved: BTreeSet<PathBuf>,
    _lock: BaselineLock,
}

/// None for a file that changed so lately that it could change again and look the same.
fn stamp(about: &std::fs::Metadata, now: i64) -> Option<String> {
    let times = [
        about.mtime(),
        about.mtime_nsec(),
        about.ctime(),
        about.ctime_nsec(),
    ];
    let modes = (about.mode(), about.ino(), about.len());
    (now - about.ctime() > FRESH_SECONDS && (now - about.mtime()).abs() > FRESH_SECONDS)
        .then(|| format!("{modes:?}{times:?}"))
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
        let (mut known, lock) = store.baseline(workspace)?;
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
        let mut pending = Vec::from_iter(is_plain.then(|| top.to_owned()));
        while let Some(path) = pending.pop() {
            let interest = (self.interest)(&path);
            let Some(about) = (interest != Interest::None)
                .then(|| path.symlink_metadata().ok())
                .flatten()
            else {
                continue;
            };
            match about.is_dir().then(|| path.read_dir()) {
                Some(Ok(entries)) => pending.extend(entries.flatten().map(|entry| entry.path())),
                // What cannot be listed has not been deleted.
                Some(Err(error)) if error.kind() != std::io::ErrorKind::NotFound => found.extend(
                    self.below(&path)
                        .map(|below| (below.clone(), about.clone()))
                        .filter(|(below, _)| *below != path),
                ),
                _ => {}
            }
            found.extend((interest == Interest::Kept).then_some((path, about)));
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
        let now = jiff::Timestamp::now().as_second();
        let mut looks = BTreeMap::new();
        for top in &tops {
            let found = self.list(top)?;
            looks.extend(
                self.below(top)
                    .filter(|path| !found.contains_key(*path))
                    .map(|path| (path.clone(), None)),
            );
            for (path, about) in found {
                let stamp = stamp(&about, now);
                let is_same = stamp.is_some()
                    && self
                        .known
                        .get(&path)
                        .is_some_and(|known| known.stamp == stamp);
                looks.extend((!is_same).then_some((path, stamp)));
            }
        }
        let total = looks.len();
        let mut changes = Vec::new();
        for (done, (path, stamp)) in looks.into_iter().enumerate() {
            progress(done, total);
            let after = Camera {
                blobs: &store.blobs,
                links: &self.links,
                limits: Some(self.limits),
            }
            .capture_or_note(&path);
            let is_unreadable = matches!(after, FileState::NotKept { stamp: None, .. });
            if is_unreadable && self.known.contains_key(&path) {
                continue;
            }
            let before = match after {
                FileState::Absent => self.known.remove(&path),
                _ => self.known.insert(
                    path.clone(),
                    Known {
                        stamp,
                        state: after.clone(),
                    },
                ),
            };
            let change = Change {
                path: (&path).into(),
                before: before.map_or(FileState::Absent, |known| known.state),
                after,
            };
            changes.extend(
                (change.before != change.after && !git::is_refresh(&change, &store.blobs))
                    .then_some(change),
            );
            self.unsaved.insert(path);
        }
        Ok(changes)
    }

    /// Call it once the changes are on the timeline.
    pub fn save(&mut self, store: &Store) -> Result<()> {
        if !self.unsaved.is_empty() {
            store.save_baseline(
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
    Some(some_of(&names.collect::<Vec<_>>()))
        .filter(|names| !names.is_empty())
        .unwrap_or(count(changes.len(), "path") + " in .git")
}

/// Records what changed after the last scan of a session that died. The caller holds the session.
/// What changed after its sandbox `ended` is a call of its own, which undo leaves unless it is named.
pub(super) fn recover(store: &Store, session: &SessionId, ended: Option<Timestamp>) -> Result<()> {
    let Some((workspace, unversioned)) = store.scanned_by(session)? else {
        return Ok(());
    };
    let interest = move |path: &Path| {
        if unversioned.iter().any(|top| **top == *path) {
            Interest::None
        } else {
            Interest::Kept
        }
    };
    let mut scanner = Scanner::load(
        store,
        &workspace,
        vec![workspace.0.clone()],
        StoreLimits::default(),
        Arc::new(interest),
    )?;
    let changes = scanner.scan(store, None, &mut |_, _| {})?;
    // A folder that was moved in brings files with their old times.
    let is_late = |change: &&Change| {
        let version = Version::at(&change.path)
            .filter(|_| !(change.before.is_folder() && change.after.is_folder()));
        version
            .zip(ended)
            .is_some_and(|(version, ended)| version.changed > ended)
    };
    let late: BTreeSet<PathBuf> = changes
        .iter()
        .filter(is_late)
        .map(|change| change.path.0.clone())
        .collect();
    let is_below_late = |change: &Change| change.path.ancestors().any(|path| late.contains(path));
    let arrived: HashSet<_> = changes
        .iter()
        .filter(|change| is_below_late(change))
        .filter_map(|change| change.after.blob().cloned())
        .collect();
    let was_moved = |change: &Change| {
        change.after == FileState::Absent
            && change
                .before
                .blob()
                .is_some_and(|blob| arrived.contains(blob))
    };
    let (late, early): (Vec<_>, Vec<_>) = changes
        .into_iter()
        .partition(|change| is_below_late(change) || was_moved(change));
    for (changes, between_calls) in [(early, false), (late, true)] {
        if changes.is_empty() {
            continue;
        }
        let call = CallId(
            store
                .events(session)?
                .iter()
                .filter_map(|event| event.call)
                .max()
                .map_or(1, |last| last.0 + 1),
        );
        let paths = changes.iter().map(|change| change.path.clone()).collect();
        let head = [
            Body::Call {
                tool: "scan".into(),
                summary: summary(&changes, &workspace),
                unannounced: true,
                access: None,
            },
            Body::Uncertain {
                paths,
                between_calls,
                shared: false,
            },
        ];
        let bodies = head
            .into_iter()
            .chain(changes.into_iter().map(Body::Write))
            .chain([Body::CallEnd { failed: false }]);
        store.append(
            session,
            &bodies.map(|body| (Some(call), body)).collect::<Vec<_>>(),
        )?;
    }
    scanner
        .save(store)
        .and_then(|()| store.end_scanning(session))
}

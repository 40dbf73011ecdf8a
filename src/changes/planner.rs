//! Takes changes out of what is on disk now, by three-way merge. Nothing here touches the workspace.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::capture::Snapshotter;
use super::git::{self, Layout, has_same_entries, is_index};
use super::links::LinkFinder;
use super::proposal::{MAX_NOTES, Proposal};
use super::sqlite::{self, Database};
use super::version::Version;
use super::{locked, restorer, text_merge};
use crate::error::Result;
use crate::event::text::{count, short_path};
use crate::event::{Change, FilePath, FileState};
use crate::os::{self, identity_of};
use crate::timeline::Blobs;

/// For each path, its runs in order. A run is a series of changes, each starting where the last one ended.
type Runs = BTreeMap<PathBuf, Vec<Change>>;

pub struct Planner<'a> {
    pub proposal: Proposal<'a>,
    pub git: Layout,
    links: LinkFinder,
    databases: Vec<Database>,
    /// Both ends of each file that is moved, and not written.
    moved: HashSet<PathBuf>,
}

impl<'a> Planner<'a> {
    pub fn new(blobs: &'a Blobs, workspace: &'a Path) -> Self {
        Self {
            proposal: Proposal::new(blobs, workspace),
            git: Layout::default(),
            links: LinkFinder::new(workspace),
            databases: Vec::new(),
            moved: HashSet::new(),
        }
    }

    pub fn snapshotter(&self) -> Snapshotter<'_> {
        Snapshotter {
            blobs: self.proposal.blobs,
            links: &self.links,
            limits: None,
        }
    }

    /// Proposes the files as they would be without the changes in `forward`. `is_unchanged` says whether a file
    /// that has no change there is as it was when they ended.
    pub fn take_back(
        &mut self,
        forward: &[Change],
        is_unchanged: &dyn Fn(&Path) -> bool,
    ) -> Result<()> {
        self.git = Layout::of(forward);
        let mut runs = runs(forward);
        self.move_back(&mut runs);
        self.save_large_results(&mut runs);
        for database in sqlite::databases(forward, self.proposal.blobs) {
            let own = database
                .files()
                .iter()
                .filter_map(|path| runs.remove_entry(path))
                .collect();
            self.take_back_database(&database, &own, is_unchanged);
            self.databases.push(database);
        }
        let mut not_kept = Vec::new();
        for (path, runs) in &runs {
            let mut states = runs.iter().flat_map(|run| [&run.before, &run.after]);
            match states.find_map(FileState::why_not_kept) {
                Some(why) => not_kept.push(format!(
                    "{} stays as it is: {why}",
                    short_path(path, self.proposal.workspace)
                )),
                None => self.take_back_file(path, runs)?,
            }
        }
        self.keep_parent_folders(forward);
        let unlisted = not_kept.len().saturating_sub(MAX_NOTES);
        self.proposal
            .notes
            .extend(not_kept.into_iter().take(MAX_NOTES));
        if unlisted > 0 {
            self.proposal
                .notes
                .push(format!("and {} not kept", count(unlisted, "more path")));
        }
        Ok(())
    }

    /// Call it after `take_back`. Refs, HEAD and index then go back together or not at all.
    pub fn keep_git_whole(&mut self) {
        git::keep_whole(&mut self.proposal, &self.git);
    }

    /// What the agent left may have been too large to keep. If it is still there, it is saved now.
    fn save_large_results(&self, runs: &mut Runs) {
        for (path, runs) in runs {
            if let Some(run) = runs.last_mut()
                && let FileState::NotKept {
                    stamp: Some(stamp), ..
                } = &run.after
                && stamp.matches(path)
            {
                run.after = self.snapshotter().state_or_not_kept(path);
            }
        }
    }

    fn take_back_file(&mut self, path: &Path, runs: &[Change]) -> Result<()> {
        let now = self.snapshotter().state_or_not_kept(path);
        let mut target = now.clone();
        for run in runs.iter().rev().filter(|run| !run.is_noop()) {
            match self.revert(run, &target)? {
                Ok(state) => target = state,
                Err(why) => {
                    let since = text_merge::hunks(self.proposal.blobs, &run.after, &target);
                    self.proposal.conflict(path, why, since);
                }
            }
        }
        self.proposal.files.insert(
            path.into(),
            Change {
                path: path.into(),
                before: now,
                after: target,
            },
        );
        Ok(())
    }

    /// Plans all of a database's files, or none. `runs` are the changes to take back, and `is_unchanged` says whether
    /// a file that has none is as it was when they ended.
    fn take_back_database(
        &mut self,
        database: &Database,
        runs: &Runs,
        is_unchanged: &dyn Fn(&Path) -> bool,
    ) {
        // An empty log or journal is the same as none.
        let content = |path: &Path, state: &FileState| match state {
            FileState::File { size: 0, .. } if path != database.0 => None,
            state => state.blob().cloned(),
        };
        let mut planned = Vec::new();
        let mut is_as_left = true;
        let mut is_back_already = true;
        for path in database.files() {
            let own = runs.get(&path).map_or(&[][..], Vec::as_slice);
            let Some((first, last)) = own.first().zip(own.last()) else {
                let metadata = locked::metadata(&path);
                let is_idle = path != database.0
                    && metadata.as_ref().is_none_or(|metadata| metadata.len() == 0);
                if !(database.is_index(&path) || is_idle || is_unchanged(&path)) {
                    is_as_left = false;
                    is_back_already = false;
                }
                continue;
            };
            let now = self.snapshotter().state_or_not_kept(&path);
            if let Some(why) = own
                .iter()
                .flat_map(|run| [&run.before, &run.after])
                .chain([&now])
                .find_map(FileState::why_not_kept)
            {
                let name = short_path(&database.0, self.proposal.workspace);
                self.proposal
                    .notes
                    .push(format!("the database {name} stays as it is: {why}"));
                return;
            }
            if !database.is_index(&path) {
                let follows = |pair: &[Change]| {
                    content(&path, &pair[0].after) == content(&path, &pair[1].before)
                };
                is_as_left &= content(&path, &now) == content(&path, &last.after)
                    && own.windows(2).all(follows);
                is_back_already &= content(&path, &now) == content(&path, &first.before);
            }
            planned.push(Change {
                path: path.into(),
                before: now,
                after: first.before.clone(),
            });
        }
        if is_as_left {
            self.proposal.files.extend(
                planned
                    .into_iter()
                    .map(|change| (change.path.0.clone(), change)),
            );
        } else if !is_back_already {
            self.proposal
                .conflict(&database.0, "the database has changed since", String::new());
        }
    }

    /// The user may have put a file in a folder of the agent's. If that file comes back, so does the folder.
    fn keep_parent_folders(&mut self, forward: &[Change]) {
        let made = forward.iter().filter(|change| change.after.is_folder());
        let made: BTreeMap<&Path, &FileState> =
            made.map(|change| (&*change.path, &change.after)).collect();
        let returning = self
            .proposal
            .files
            .values()
            .filter(|file| file.before == FileState::Absent && !file.is_noop());
        let parents: BTreeSet<PathBuf> = returning
            .flat_map(|file| file.path.ancestors().skip(1))
            .map(Into::into)
            .collect();
        for parent in parents {
            if let Some((folder, state)) =
                self.proposal.files.get_mut(&parent).zip(made.get(&*parent))
                && folder.after == FileState::Absent
            {
                let kept = if folder.before.is_folder() {
                    &folder.before
                } else {
                    *state
                };
                folder.after = kept.clone();
            }
        }
    }

    /// Content that was not kept can still go back, if it was only moved. Takes those paths out of `runs`.
    fn move_back(&mut self, runs: &mut Runs) {
        let can_go_back = |run: &Change| match (&run.before, &run.after) {
            (FileState::Absent, after) => {
                after.identity().is_some()
                    && locked::metadata(&run.path)
                        .map(|now| identity_of(&now))
                        .as_ref()
                        == after.identity()
            }
            (before, FileState::Absent) => {
                let is_free = || {
                    locked::open_beneath(&run.path, os::HANDLE | OFlags::NOFOLLOW).err()
                        == Some(Errno::NOENT)
                };
                before.identity().is_some() && is_free()
            }
            _ => false,
        };
        let single = runs.values().filter_map(|runs| {
            if let [run] = &runs[..] {
                Some(run)
            } else {
                None
            }
        });
        let back: Vec<_> = single
            .filter(|run| can_go_back(run))
            .map(Change::reversed)
            .collect();
        for change in restorer::moves(&back).into_iter().flatten() {
            runs.remove(&change.path.0);
            self.moved.insert(change.path.0.clone());
            self.proposal
                .files
                .insert(change.path.0.clone(), change.clone());
        }
        if !self.moved.is_empty() {
            self.proposal.notes.push(format!(
                "this also moves {} of which there is no copy",
                count(self.moved.len() / 2, "file")
            ));
        }
    }

    /// The files that no process may have open for writing while the proposal is carried out.
    pub fn targets(&self) -> BTreeSet<FilePath> {
        let changing = self
            .proposal
            .files
            .iter()
            .filter(|(_, file)| !file.is_noop())
            .map(|(path, _)| path);
        let databases = self
            .databases
            .iter()
            .flat_map(Database::files)
            .map(Into::into);
        changing
            .chain(self.proposal.conflicts.keys())
            .map(Into::into)
            .chain(databases)
            .collect()
    }

    /// As `net`, but without what someone else changed between the steps, where that merges.
    pub fn own_net<'c>(&self, steps: impl IntoIterator<Item = &'c Change>) -> Vec<Change> {
        let net = |runs: Vec<Change>| {
            let (last, earlier) = runs.split_last()?;
            let back = |state: FileState, run| self.revert(run, &state).ok()?.ok();
            let before = earlier.iter().rev().try_fold(last.before.clone(), back);
            Some(Change {
                before: before.unwrap_or_else(|| runs[0].before.clone()),
                ..last.clone()
            })
        };
        runs(steps)
            .into_values()
            .filter_map(net)
            .filter(|change| !change.is_noop())
            .collect()
    }

    /// `now` without `change`, or why there is no such thing.
    fn revert(&self, change: &Change, now: &FileState) -> Result<Result<FileState, &'static str>> {
        use FileState::{Absent, File, Folder, NotKept};
        Ok(match (&change.before, &change.after, now) {
            (before, after, now) if now == after || now == before => Ok(before.clone()),
            (before, after, now)
                if is_index(change) && has_same_entries(after, now, self.proposal.blobs) =>
            {
                Ok(before.clone())
            }
            (Absent, Folder { .. }, Folder { .. }) => Ok(Absent),
            (Folder { .. }, Absent, Folder { .. }) => Ok(now.clone()),
            (File { .. }, File { .. }, File { .. }) if !self.git.contains(&change.path) => {
                text_merge::merge(self.proposal.blobs, &change.after, now, &change.before)?
                    .ok_or("the same lines have changed since")
            }
            (_, _, Absent) => Err("it has been deleted since"),
            (_, _, NotKept { .. }) => Err("what is there now cannot be saved first"),
            _ => Err("it has changed since"),
        })
    }

    /// What is to be written, in path order, with the locked folders that must open for it and then close again.
    ///
    /// A folder that the user has made read-only gains and loses no name. `is_agents_mode` says whether one that
    /// last changed at that time is as the agent left it.
    pub fn changes(&self, is_agents_mode: &dyn Fn(Timestamp) -> bool) -> Vec<Change> {
        let is_written = |file: &&Change| {
            !file.is_noop() && (file.is_kept() || self.moved.contains(&file.path.0))
        };
        let mut changes: BTreeMap<&Path, Change> = self
            .proposal
            .files
            .values()
            .filter(is_written)
            .map(|file| (&*file.path, file.clone()))
            .collect();

        let folders = folder_needs(self.proposal.files.values().filter(is_written));
        for (
            folder,
            FolderNeeds {
                rights,
                changes_names,
            },
        ) in folders
        {
            let is_own = |metadata: &std::fs::Metadata| {
                metadata.is_dir() && metadata.uid() == rustix::process::geteuid().as_raw()
            };
            let Some(metadata) = locked::metadata(folder).filter(is_own) else {
                continue;
            };
            let may_open = || {
                !changes_names
                    || self.proposal.files.contains_key(folder)
                    || is_agents_mode(Version::of(&metadata).changed)
            };
            if metadata.mode() & rights != rights && may_open() {
                let state = FileState::Folder {
                    mode: metadata.mode() & 0o7777,
                };
                changes.entry(folder).or_insert(Change {
                    path: folder.into(),
                    before: state.clone(),
                    after: state,
                });
            }
        }
        changes.into_values().collect()
    }
}

struct FolderNeeds {
    /// The owner's mode bits.
    rights: u32,
    /// Whether a name in it comes or goes.
    changes_names: bool,
}

/// What each folder above these files must allow for them to be written.
fn folder_needs<'a>(files: impl Iterator<Item = &'a Change>) -> BTreeMap<&'a Path, FolderNeeds> {
    const SEARCH: u32 = 0o100;
    const WRITE: u32 = 0o200;
    let mut folders = BTreeMap::new();
    for file in files {
        for (height, folder) in file.path.ancestors().skip(1).enumerate() {
            let needs = folders.entry(folder).or_insert(FolderNeeds {
                rights: SEARCH,
                changes_names: false,
            });
            if height == 0 && !(file.before.is_folder() && file.after.is_folder()) {
                needs.rights |= WRITE;
                needs.changes_names |=
                    file.before == FileState::Absent || file.after == FileState::Absent;
            }
        }
    }
    folders
}

/// Steps that follow on from each other count as one, so that no half-written state has to merge.
fn runs<'a>(steps: impl IntoIterator<Item = &'a Change>) -> Runs {
    let mut runs = Runs::new();
    for change in steps {
        let runs = runs.entry(change.path.0.clone()).or_default();
        match runs.last_mut() {
            Some(run) if follows(&run.after, &change.before) => run.after = change.after.clone(),
            _ => runs.push(change.clone()),
        }
    }
    runs
}

/// Whether `next` is `state` as it was left. Two that were not kept are taken to be.
fn follows(state: &FileState, next: &FileState) -> bool {
    state == next
        || matches!(
            (state, next),
            (FileState::NotKept { .. }, FileState::NotKept { .. })
        )
}

//! Takes changes out of what is on disk now, by three-way merge. Nothing here touches the workspace.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::capture::{ContentMode, Snapshotter};
use super::cursor::Cursor;
use super::git::{self, Layout, has_same_entries, is_index};
use super::in_use::{self, InUse};
use super::links::LinkFinder;
use super::planned::Planned;
use super::proposal::{MAX_CONFLICTS_TOLD, MAX_NOTES, Proposal, Staying};
use super::sqlite::{self, Database};
use super::version::Version;
use super::{locked, restorer, text_merge};
use crate::error::Result;
use crate::event::text::{count, short_path};
use crate::event::{Change, FileState};
use crate::os::{self, Probe, identity_of};
use crate::progress::Progress;
use crate::timeline::Blobs;

/// Runs by path, and those of one path in order. A run is a series of changes, each starting where the last one ended.
type Runs = Vec<Change>;

pub struct Planner<'a> {
    pub proposal: Proposal<'a>,
    pub git: Layout,
    pub progress: Progress<'a>,
    links: LinkFinder,
    cursor: Cursor,
    databases: Vec<Database>,
    /// Both ends of each file that is moved, and not written.
    moved: HashSet<PathBuf>,
}

impl<'a> Planner<'a> {
    pub fn new(blobs: &'a Blobs, workspace: &'a Path) -> Self {
        Self {
            proposal: Proposal::new(blobs, workspace),
            git: Layout::default(),
            progress: Progress::NONE,
            links: LinkFinder::new(workspace),
            cursor: Cursor::default(),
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

    /// Proposes the files as they would be without the changes in `forward`, in the memory that those had.
    /// `is_unchanged` says whether a file that has no change there is as it was when they ended.
    pub fn take_back(
        &mut self,
        forward: Vec<Change>,
        is_unchanged: &dyn Fn(&Path) -> bool,
    ) -> Result<()> {
        self.git = Layout::of(&forward);
        let databases = sqlite::databases(&forward, self.proposal.blobs);
        let made_folders = forward
            .iter()
            .filter(|change| change.after.is_folder())
            .map(|change| (change.path.0.clone(), change.after.clone()))
            .collect();
        let mut runs = runs(forward);
        let mut planned = self.move_back(&mut runs);
        self.save_large_results(&mut runs);
        let mut of_databases = HashSet::new();
        for database in databases {
            planned.extend(self.take_back_database(&database, &runs, is_unchanged));
            of_databases.extend(database.files());
            self.databases.push(database);
        }
        if !of_databases.is_empty() {
            runs.retain(|run| !of_databases.contains(&run.path.0));
        }
        let mut files = self.take_back_files(runs)?;
        files.append(&mut planned);
        self.proposal.files = Planned::of(files);
        self.keep_parent_folders(&made_folders);
        Ok(())
    }

    /// Each path's plan takes the place of a run that has been dealt with.
    fn take_back_files(&mut self, mut runs: Runs) -> Result<Vec<Change>> {
        let mut planned = 0;
        let mut not_kept: Vec<(String, Staying)> = Vec::new();
        let mut next = 0;
        while let Some(own) = runs[next..].chunk_by(is_same_path).next() {
            self.progress
                .report("comparing the files", next as u64, runs.len() as u64);
            next += own.len();
            let Some(why) = why_not_kept(own) else {
                runs[planned] = self.take_back_file(&own[0].path, own)?;
                planned += 1;
                continue;
            };
            if let Some((_, paths)) = not_kept.iter_mut().find(|(known, _)| known == why) {
                paths.add(&own[0].path);
            } else if not_kept.len() < MAX_NOTES {
                not_kept.push((why.to_owned(), Staying::new(&own[0].path)));
            }
        }
        for (why, paths) in not_kept {
            let note = paths.note(&why, self.proposal.workspace);
            self.proposal.notes.push(note);
        }
        runs.truncate(planned);
        Ok(runs)
    }

    /// Call it after `take_back`. Refs, HEAD and index then go back together or not at all.
    pub fn keep_git_whole(&mut self) {
        git::keep_whole(&mut self.proposal, &self.git);
    }

    /// What the agent left may have been too large to keep. If it is still there, it is saved now.
    fn save_large_results(&self, runs: &mut Runs) {
        for own in runs.chunk_by_mut(is_same_path) {
            if let Some(run) = own.last_mut()
                && let FileState::NotKept {
                    stamp: Some(stamp), ..
                } = &run.after
                && stamp.matches(&run.path)
            {
                run.after = self.snapshotter().state_or_not_kept(&run.path);
            }
        }
    }

    fn take_back_file(&mut self, path: &Path, runs: &[Change]) -> Result<Change> {
        let snapshotter = self.snapshotter();
        let now = self
            .cursor
            .glance(path)
            .state(path, snapshotter, ContentMode::Store);
        let now = now.unwrap_or_else(|| snapshotter.state_or_not_kept(path));
        let mut target = now.clone();
        for run in runs.iter().rev().filter(|run| !run.is_noop()) {
            match self.revert(run, &target)? {
                Ok(state) => target = state,
                Err(why) => {
                    let since = if self.proposal.conflicts.len() < MAX_CONFLICTS_TOLD {
                        text_merge::hunks(self.proposal.blobs, &run.after, &target)
                    } else {
                        String::new()
                    };
                    self.proposal.conflict(path, why, since);
                }
            }
        }
        Ok(Change {
            path: path.into(),
            before: now,
            after: target,
        })
    }

    /// Plans all of a database's files, or none. `runs` are the changes to take back, and `is_unchanged` says whether
    /// a file that has none is as it was when they ended.
    fn take_back_database(
        &mut self,
        database: &Database,
        runs: &Runs,
        is_unchanged: &dyn Fn(&Path) -> bool,
    ) -> Vec<Change> {
        // An empty log or journal is the same as none.
        let content = |path: &Path, state: &FileState| match state {
            FileState::File { size: 0, .. } if path != database.0 => None,
            state => state.blob().cloned(),
        };
        let mut planned = Vec::new();
        let mut is_as_left = true;
        let mut is_back_already = true;
        for path in database.files() {
            let own = runs_of(runs, &path);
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
                return Vec::new();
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
            return planned;
        }
        if !is_back_already {
            self.proposal
                .conflict(&database.0, "the database has changed since", String::new());
        }
        Vec::new()
    }

    /// The user may have put a file in a folder of the agent's. If that file comes back, so does the folder.
    fn keep_parent_folders(&mut self, made: &BTreeMap<PathBuf, FileState>) {
        let returning = self
            .proposal
            .files
            .iter()
            .filter(|file| file.before == FileState::Absent && !file.is_noop());
        let mut parents = BTreeSet::<PathBuf>::new();
        for file in returning {
            for parent in file.path.ancestors().skip(1) {
                if !parents.insert(parent.into()) {
                    break;
                }
            }
        }
        for parent in parents {
            if let Some((folder, state)) =
                self.proposal.files.get_mut(&parent).zip(made.get(&parent))
                && folder.after == FileState::Absent
            {
                let kept = if folder.before.is_folder() {
                    &folder.before
                } else {
                    state
                };
                folder.after = kept.clone();
            }
        }
    }

    /// Content that was not kept can still go back, if it was only moved. Takes those paths out of `runs`, and
    /// returns their plans.
    fn move_back(&mut self, runs: &mut Runs) -> Vec<Change> {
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
        let single = runs
            .chunk_by(is_same_path)
            .filter_map(|runs| if let [run] = runs { Some(run) } else { None });
        let back: Vec<_> = single
            .filter(|run| can_go_back(run))
            .map(Change::reversed)
            .collect();
        let planned: Vec<_> = restorer::moves(&back)
            .into_iter()
            .flatten()
            .cloned()
            .collect();
        self.moved
            .extend(planned.iter().map(|change| change.path.0.clone()));
        if !self.moved.is_empty() {
            runs.retain(|run| !self.moved.contains(&run.path.0));
            self.proposal.notes.push(format!(
                "this also moves {} of which there is no copy",
                count(self.moved.len() / 2, "file")
            ));
        }
        planned
    }

    /// The processes that are writing a file of the proposal, or one of `others`.
    pub fn writers(&self, others: impl Iterator<Item = PathBuf>, probe: Probe) -> Vec<InUse> {
        let databases = self.databases.iter().flat_map(Database::files);
        let others: Vec<_> = others.chain(databases).collect();
        let changing = self.proposal.files.iter().filter(|file| !file.is_noop());
        let paths = changing
            .map(|file| &file.path.0)
            .chain(self.proposal.conflicts.keys())
            .chain(&others)
            .map(PathBuf::as_path);
        in_use::find(self.progress.over("looking for writers", paths), probe)
    }

    /// As `net`, but without what someone else changed between the steps, where that merges.
    pub fn own_net<'c>(&self, steps: impl IntoIterator<Item = &'c Change>) -> Vec<Change> {
        let net = |runs: &[Change]| {
            let (last, earlier) = runs.split_last()?;
            let back = |state: FileState, run| self.revert(run, &state).ok()?.ok();
            let before = earlier.iter().rev().try_fold(last.before.clone(), back);
            Some(Change {
                before: before.unwrap_or_else(|| runs[0].before.clone()),
                ..last.clone()
            })
        };
        runs(steps.into_iter().cloned().collect())
            .chunk_by(is_same_path)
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
            (_, File { blob, .. }, File { blob: same, .. }) if blob == same => {
                Err("its permissions have changed since")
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
    ///
    /// The proposal is left with no files.
    pub fn take_changes(&mut self, is_agents_mode: &dyn Fn(Timestamp) -> bool) -> Vec<Change> {
        let mut files = std::mem::take(&mut self.proposal.files);
        let is_written = |file: &Change| {
            !file.is_noop() && (file.is_kept() || self.moved.contains(&file.path.0))
        };
        let mut opened = Vec::new();
        let folders = folder_needs(files.iter().filter(|file| is_written(file)));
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
                    || files.contains(folder)
                    || is_agents_mode(Version::of(&metadata).changed)
            };
            if metadata.mode() & rights != rights
                && may_open()
                && !files.get(folder).is_some_and(is_written)
            {
                let state = FileState::Folder {
                    mode: metadata.mode() & 0o7777,
                };
                opened.push(Change {
                    path: folder.into(),
                    before: state.clone(),
                    after: state,
                });
            }
        }
        files.retain(is_written);
        let mut changes = files.into_vec();
        changes.append(&mut opened);
        Planned::of(changes).into_vec()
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
            // Those above a known folder are known too.
            if height > 0 && folders.contains_key(folder) {
                break;
            }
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
fn runs(mut steps: Vec<Change>) -> Runs {
    sort_by_path(&mut steps);
    steps.dedup_by(|step, run| {
        let is_joined = run.path == step.path && follows(&run.after, &step.before);
        if is_joined {
            std::mem::swap(&mut run.after, &mut step.after);
        }
        is_joined
    });
    steps
}

/// Keeps the order of each path's steps. The standard stable sort would copy half of them.
fn sort_by_path(steps: &mut [Change]) {
    let mut sources: Vec<usize> = (0..steps.len()).collect();
    sources.sort_by_key(|index| &steps[*index].path);
    for start in 0..steps.len() {
        // Follows one cycle of the permutation, and marks each place as done.
        let mut place = start;
        while sources[place] != start {
            let source = std::mem::replace(&mut sources[place], place);
            steps.swap(place, source);
            place = source;
        }
        sources[place] = place;
    }
}

fn why_not_kept(runs: &[Change]) -> Option<&str> {
    let mut states = runs.iter().flat_map(|run| [&run.before, &run.after]);
    states.find_map(FileState::why_not_kept)
}

fn is_same_path(a: &Change, b: &Change) -> bool {
    a.path == b.path
}

fn runs_of<'a>(runs: &'a [Change], path: &Path) -> &'a [Change] {
    let rest = &runs[runs.partition_point(|run| *run.path < *path)..];
    &rest[..rest.partition_point(|run| *run.path == *path)]
}

/// Whether `next` is `state` as it was left. Two that were not kept are taken to be.
fn follows(state: &FileState, next: &FileState) -> bool {
    state == next
        || matches!(
            (state, next),
            (FileState::NotKept { .. }, FileState::NotKept { .. })
        )
}

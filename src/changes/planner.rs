//! Takes changes out of what is on disk now, by three-way merge. Nothing here touches the workspace.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::Cursor;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use rustix::fs::OFlags;
use rustix::io::Errno;

use super::capture::{Camera, Version, stamp};
use super::diff::{self, is_binary};
use super::git::{Layout, has_same_entries, is_index};
use super::links::LinkFinder;
use super::sqlite::{self, Database};
use super::{locked, restore};
use crate::error::{Context, Error, Result};
use crate::event::text::{count, short_path};
use crate::event::{Change, FilePath, FileState};
use crate::os::{self, identity_of};
use crate::timeline::Blobs;

const MAX_MERGE_BYTES: u64 = 8 << 20;
pub const MAX_NOTES: usize = 10;

/// Why a path cannot be planned.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Conflict {
    pub path: FilePath,
    pub why: String,
    /// The hunks by which the file has changed since.
    pub since: String,
}

impl Conflict {
    /// Its path, and if that is a database, the files that belong to it.
    pub(super) fn files(&self) -> impl Iterator<Item = FilePath> {
        Database(self.path.0.clone())
            .files()
            .into_iter()
            .map(Into::into)
    }
}

pub struct Planner<'a> {
    pub blobs: &'a Blobs,
    links: LinkFinder,
    pub workspace: &'a Path,
    pub git: Layout,
    databases: Vec<Database>,
    /// Both ends of each file that is moved, and not written.
    moved: HashSet<PathBuf>,
    /// From what is there to what will be.
    pub files: BTreeMap<PathBuf, Change>,
    pub conflicts: BTreeMap<PathBuf, Conflict>,
    pub notes: Vec<String>,
}

impl<'a> Planner<'a> {
    pub fn new(blobs: &'a Blobs, workspace: &'a Path) -> Self {
        Self {
            blobs,
            links: LinkFinder::new(workspace),
            workspace,
            git: Layout::default(),
            databases: Vec::new(),
            moved: HashSet::new(),
            files: BTreeMap::new(),
            conflicts: BTreeMap::new(),
            notes: Vec::new(),
        }
    }

    pub fn camera(&self) -> Camera<'_> {
        Camera {
            blobs: self.blobs,
            links: &self.links,
            limits: None,
        }
    }

    pub fn conflict(&mut self, path: &Path, why: &str, since: String) {
        self.conflicts.insert(
            path.into(),
            Conflict {
                path: path.into(),
                why: why.into(),
                since,
            },
        );
    }

    /// `is_unchanged` says whether a file that has no change in `forward` is as it was when they ended.
    pub fn take_back(
        &mut self,
        forward: &[Change],
        is_unchanged: &dyn Fn(&Path) -> bool,
    ) -> Result<()> {
        self.git = Layout::of(forward);
        let mut runs = runs(forward);
        self.move_back(&mut runs);
        for (path, run) in runs
            .iter_mut()
            .filter_map(|(path, runs)| Some((path, runs.last_mut()?)))
        {
            // What the agent left was too large to keep. If it is still there, it is saved now.
            if matches!(&run.after, FileState::NotKept { stamp: then @ Some(_), .. } if *then == stamp(path))
            {
                run.after = self.camera().capture_or_note(path);
            }
        }
        for database in sqlite::databases(forward, self.blobs) {
            let own = database
                .files()
                .iter()
                .filter_map(|path| runs.remove_entry(path))
                .collect();
            sqlite::take_back(self, &database, &own, is_unchanged);
            self.databases.push(database);
        }
        let mut not_kept = Vec::new();
        for (path, runs) in &runs {
            let lost = runs
                .iter()
                .flat_map(|run| [&run.before, &run.after])
                .find_map(FileState::why_not_kept);
            if let Some(why) = lost {
                not_kept.push(format!(
                    "{} stays as it is: {why}",
                    short_path(path, self.workspace)
                ));
                continue;
            }
            let now = self.camera().capture_or_note(path);
            let mut target = now.clone();
            for run in runs.iter().rev().filter(|run| !run.is_noop()) {
                match self.revert(run, &target)? {
                    Ok(state) => target = state,
                    Err(why) => self.conflict(path, why, self.hunks(&run.after, &target)),
                }
            }
            self.files.insert(
                path.into(),
                Change {
                    path: path.into(),
                    before: now,
                    after: target,
                },
            );
        }
        self.keep_homes(forward);
        let more = not_kept
            .len()
            .checked_sub(MAX_NOTES + 1)
            .map(|more| format!("and {} not kept", count(more + 1, "more path")));
        self.notes
            .extend(not_kept.into_iter().take(MAX_NOTES).chain(more));
        Ok(())
    }

    /// The user may have put a file in a folder of the agent's. If that file comes back, so does the folder.
    fn keep_homes(&mut self, forward: &[Change]) {
        let made = forward.iter().filter(|change| change.after.is_folder());
        let made: BTreeMap<&Path, &FileState> =
            made.map(|change| (&*change.path, &change.after)).collect();
        let returning = self
            .files
            .values()
            .filter(|file| file.before == FileState::Absent && !file.is_noop());
        let homes: BTreeSet<PathBuf> = returning
            .flat_map(|file| file.path.ancestors().skip(1))
            .map(Into::into)
            .collect();
        for home in homes {
            if let Some((folder, state)) = self.files.get_mut(&home).zip(made.get(&*home))
                && folder.after == FileState::Absent
            {
                folder.after = if folder.before.is_folder() {
                    &folder.before
                } else {
                    *state
                }
                .clone();
            }
        }
    }

    /// Content that was not kept can still go back, if it was only moved. Takes those paths out of `runs`.
    fn move_back(&mut self, runs: &mut BTreeMap<PathBuf, Vec<Change>>) {
        let can_go_back = |run: &Change| match (&run.before, &run.after) {
            (FileState::Absent, after) => {
                after.inode().is_some()
                    && locked::metadata(&run.path)
                        .map(|now| identity_of(&now))
                        .as_deref()
                        == after.inode()
            }
            (before, FileState::Absent) => {
                let is_free = || {
                    locked::open_beneath(&run.path, os::HANDLE | OFlags::NOFOLLOW).err()
                        == Some(Errno::NOENT)
                };
                before.inode().is_some() && is_free()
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
        for change in restore::moves(&back).into_iter().flatten() {
            runs.remove(&change.path.0);
            self.moved.insert(change.path.0.clone());
            self.files.insert(change.path.0.clone(), change.clone());
        }
        if !self.moved.is_empty() {
            self.notes.push(format!(
                "this also moves {} of which there is no copy",
                count(self.moved.len() / 2, "file")
            ));
        }
    }

    /// The files that nobody may be writing.
    pub fn targets(&self) -> BTreeSet<FilePath> {
        let changing = self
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
            .chain(self.conflicts.keys())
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

    fn text(&self, state: &FileState) -> Option<Result<Vec<u8>>> {
        match state {
            FileState::File { blob, size, .. } if *size <= MAX_MERGE_BYTES => {
                Some(self.blobs.get(blob))
                    .filter(|content| !content.as_ref().is_ok_and(|content| is_binary(content)))
            }
            _ => None,
        }
    }

    fn hunks(&self, old: &FileState, new: &FileState) -> String {
        let [Some(Ok(old)), Some(Ok(new))] = [old, new].map(|state| self.text(state)) else {
            return String::new();
        };
        String::from_utf8_lossy(&diff::hunks(&old, &new)).into()
    }

    /// `like`, with other content.
    fn store(&self, content: Vec<u8>, like: &FileState) -> Result<FileState> {
        let mut state = like.clone();
        if let FileState::File { blob, size, .. } = &mut state {
            (*blob, *size) = self
                .blobs
                .put(Cursor::new(content), u64::MAX, u64::MAX)
                .context("cannot store the merged file")?;
        }
        Ok(state)
    }

    /// A change's result with only these of its hunks, or with all but these. They count from 1.
    pub fn with_hunks(
        &self,
        change: &Change,
        numbers: &[usize],
        take_those: bool,
    ) -> Result<FileState> {
        let name = short_path(&change.path, self.workspace);
        let [Some(old), Some(new)] = [&change.before, &change.after].map(|state| self.text(state))
        else {
            return Err(Error::new(format!(
                "{name} has no hunks: it is new, deleted, binary or huge"
            ))
            .hint("leave out --hunk"));
        };
        let (content, total) = diff::with_hunks(&old?, &new?, |number| {
            numbers.contains(&number) == take_those
        });
        if let Some(number) = numbers.iter().find(|number| !(1..=total).contains(*number)) {
            return Err(Error::new(format!(
                "there is no hunk {number}: the change to {name} has {}",
                count(total, "hunk")
            ))
            .hint("count them from 1 in its diff"));
        }
        self.store(
            content,
            if take_those {
                &change.before
            } else {
                &change.after
            },
        )
    }

    /// `now` without `change`, or why there is no such thing.
    fn revert(&self, change: &Change, now: &FileState) -> Result<Result<FileState, &'static str>> {
        use FileState::{Absent, File, Folder, NotKept};
        Ok(match (&change.before, &change.after, now) {
            (before, after, now) if now == after || now == before => Ok(before.clone()),
            (before, after, now)
                if is_index(change) && has_same_entries(after, now, self.blobs) =>
            {
                Ok(before.clone())
            }
            (Absent, Folder { .. }, Folder { .. }) => Ok(Absent),
            (Folder { .. }, Absent, Folder { .. }) => Ok(now.clone()),
            (File { .. }, File { .. }, File { .. }) if !self.git.contains(&change.path) => self
                .merge(&change.after, now, &change.before)?
                .ok_or("the same lines have changed since"),
            (_, _, Absent) => Err("it has been deleted since"),
            (_, _, NotKept { .. }) => Err("what is there now cannot be saved first"),
            _ => Err("it has changed since"),
        })
    }

    /// None on a conflict.
    pub fn merge(
        &self,
        base: &FileState,
        ours: &FileState,
        theirs: &FileState,
    ) -> Result<Option<FileState>> {
        let mut merged = if base.blob() == ours.blob() {
            theirs.clone()
        } else if base.blob() == theirs.blob() || ours.blob() == theirs.blob() {
            ours.clone()
        } else {
            let [Some(base_text), Some(our_text), Some(their_text)] =
                [base, ours, theirs].map(|state| self.text(state))
            else {
                return Ok(None);
            };
            let base_text = base_text?;
            let our_text = our_text?;
            let their_text = their_text?;
            let merge =
                similar::TextMerge::from_lines(&base_text[..], &our_text[..], &their_text[..]);
            if merge.is_conflicted() {
                return Ok(None);
            }
            let mut content = Vec::new();
            merge.to_writer(&mut content).context("cannot merge")?;
            self.store(content, ours)?
        };
        let modes = [base, ours, theirs].map(|state| {
            if let FileState::File { mode, .. } = state {
                *mode
            } else {
                0
            }
        });
        if let FileState::File { mode, .. } = &mut merged {
            *mode = if modes[1] == modes[0] {
                modes[2]
            } else {
                modes[1]
            };
        }
        Ok(Some(merged))
    }

    pub fn holds_more(&self, folder: &Path) -> bool {
        let stays = |child: &PathBuf| {
            self.files
                .get(child)
                .is_none_or(|child| child.after != FileState::Absent)
        };
        locked::children(folder).map_or(true, |children| children.iter().any(stays))
    }

    /// A folder goes only if it ends up empty, and a file comes back only into a folder. Returns those that stay.
    pub fn check_folders(&mut self) -> BTreeSet<PathBuf> {
        let mut staying = BTreeSet::new();
        for path in self.files.keys().rev().cloned().collect::<Vec<_>>() {
            let file = &self.files[&path];
            if !file.before.is_folder() || file.after.is_folder() || !self.holds_more(&path) {
                continue;
            }
            if file.after == FileState::Absent {
                self.files.remove(&path);
                staying.insert(path);
            } else {
                self.conflict(
                    &path,
                    "it is now a folder that holds other files",
                    String::new(),
                );
            }
        }
        if let Some(path) = staying.first() {
            self.notes.push(format!(
                "{} stays: it holds other files",
                short_path(path, self.workspace)
            ));
        }
        let is_homeless = |file: &&Change| {
            let parent = file
                .path
                .parent()
                .filter(|_| !file.is_noop() && file.after != FileState::Absent);
            let on_disk = |parent| locked::metadata(parent).is_some_and(|about| about.is_dir());
            parent.is_some_and(|parent| {
                !self
                    .files
                    .get(parent)
                    .map_or_else(|| on_disk(parent), |parent| parent.after.is_folder())
            })
        };
        for path in self
            .files
            .values()
            .filter(is_homeless)
            .map(|file| file.path.clone())
            .collect::<Vec<_>>()
        {
            self.conflict(&path, "its folder is gone", String::new());
        }
        staying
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
            .files
            .values()
            .filter(is_written)
            .map(|file| (&*file.path, file.clone()))
            .collect();
        // With the rights that each needs, and whether a name in it comes or goes.
        let mut folders = BTreeMap::<&Path, (u32, bool)>::new();
        for file in self.files.values().filter(is_written) {
            for (height, folder) in file.path.ancestors().skip(1).enumerate() {
                let (rights, has_other_names) = folders.entry(folder).or_insert((0o100, false));
                if height == 0 && !(file.before.is_folder() && file.after.is_folder()) {
                    *rights |= 0o200;
                    *has_other_names |= [&file.before, &file.after].contains(&&FileState::Absent);
                }
            }
        }
        for (folder, (rights, has_other_names)) in folders {
            let is_own = |about: &std::fs::Metadata| {
                about.is_dir() && about.uid() == rustix::process::geteuid().as_raw()
            };
            let Some(about) = locked::metadata(folder).filter(is_own) else {
                continue;
            };
            let may_open = || {
                !has_other_names
                    || self.files.contains_key(folder)
                    || is_agents_mode(Version::of(&about).changed)
            };
            if about.mode() & rights != rights && may_open() {
                let state = FileState::Folder {
                    mode: about.mode() & 0o7777,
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

/// Steps that follow on from each other count as one, so that no half-written state has to merge.
fn runs<'a>(steps: impl IntoIterator<Item = &'a Change>) -> BTreeMap<PathBuf, Vec<Change>> {
    let mut runs = BTreeMap::<PathBuf, Vec<Change>>::new();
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

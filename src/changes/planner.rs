//! Takes changes out of what is on disk now, by three-way merge. Nothing here touches the workspace.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Cursor;
use std::path::{Path, PathBuf};

use super::capture::{Camera, stamp};
use super::diff::{self, is_binary};
use super::git_index::{has_same_entries, is_index};
use super::links::LinkFinder;
use crate::error::{Context, Error, Result};
use crate::event::text::{count, short_path};
use crate::event::{Change, FileState};
use crate::timeline::Blobs;

const MAX_MERGE_BYTES: u64 = 8 << 20;
const MAX_NOTES: usize = 10;

/// Why a path cannot be planned.
#[derive(Debug, Clone, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Conflict {
    pub path: crate::event::FilePath,
    pub why: String,
    /// The hunks by which the file has changed since.
    pub since: String,
}

pub(super) struct Planner<'a> {
    blobs: &'a Blobs,
    links: LinkFinder,
    workspace: &'a Path,
    /// From what is there to what will be.
    pub files: BTreeMap<PathBuf, Change>,
    pub conflicts: BTreeMap<PathBuf, Conflict>,
    pub notes: Vec<String>,
}

impl<'a> Planner<'a> {
    pub fn new(blobs: &'a Blobs, workspace: &'a Path) -> Self {
        let (files, conflicts, notes) = Default::default();
        Self { blobs, links: LinkFinder::new(workspace), workspace, files, conflicts, notes }
    }

    pub fn camera(&self) -> Camera<'_> {
        Camera { blobs: self.blobs, links: &self.links, limits: None }
    }

    pub fn conflict(&mut self, path: &Path, why: &str, since: String) {
        self.conflicts.insert(path.into(), Conflict { path: path.into(), why: why.into(), since });
    }

    pub fn take_back(&mut self, forward: &[Change]) -> Result<()> {
        let mut not_kept = Vec::new();
        for (path, mut runs) in runs(forward) {
            // What the agent left was too large to keep. If it is still there, it is saved now.
            if let Some(run) = runs.last_mut().filter(|run| matches!(&run.after, FileState::NotKept { stamp: then @ Some(_), .. } if *then == stamp(path))) {
                run.after = self.camera().capture_or_note(path);
            }
            let lost = runs.iter().flat_map(|run| [&run.before, &run.after]).find_map(|state| match state {
                FileState::NotKept { why, .. } => Some(why),
                _ => None,
            });
            if let Some(why) = lost {
                not_kept.push(format!("{} stays as it is: {why}", short_path(path, self.workspace)));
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
            self.files.insert(path.into(), Change { path: path.into(), before: now, after: target });
        }
        let more = not_kept
            .len()
            .checked_sub(MAX_NOTES + 1)
            .map(|more| format!("and {} not kept", count(more + 1, "more path")));
        self.notes.extend(not_kept.into_iter().take(MAX_NOTES).chain(more));
        Ok(())
    }

    /// As `net`, but without what someone else changed between the steps, where that merges.
    pub fn own_net<'c>(&self, steps: impl IntoIterator<Item = &'c Change>) -> Vec<Change> {
        let net = |runs: Vec<Change>| {
            let (last, earlier) = runs.split_last()?;
            let back = |state: FileState, run| self.revert(run, &state).ok()?.ok();
            let before = earlier.iter().rev().try_fold(last.before.clone(), back);
            Some(Change { before: before.unwrap_or_else(|| runs[0].before.clone()), ..last.clone() })
        };
        runs(steps).into_values().filter_map(net).filter(|change| !change.is_noop()).collect()
    }

    fn text(&self, state: &FileState) -> Option<Result<Vec<u8>>> {
        match state {
            FileState::File { blob, size, .. } if *size <= MAX_MERGE_BYTES => Some(self.blobs.get(blob))
                .filter(|content| !content.as_ref().is_ok_and(|content| is_binary(content))),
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
    pub fn with_hunks(&self, change: &Change, numbers: &[usize], take_those: bool) -> Result<FileState> {
        let name = short_path(&change.path, self.workspace);
        let [Some(old), Some(new)] = [&change.before, &change.after].map(|state| self.text(state)) else {
            return Err(Error::new(format!("{name} has no hunks: it is new, deleted, binary or huge"))
                .hint("leave out --hunk"));
        };
        let (content, total) =
            diff::with_hunks(&old?, &new?, |number| numbers.contains(&number) == take_those);
        if let Some(number) = numbers.iter().find(|number| !(1..=total).contains(*number)) {
            return Err(Error::new(format!(
                "there is no hunk {number}: the change to {name} has {}",
                count(total, "hunk")
            ))
            .hint("count them from 1 in its diff"));
        }
        self.store(content, if take_those { &change.before } else { &change.after })
    }

    /// `now` without `change`, or why there is no such thing.
    fn revert(&self, change: &Change, now: &FileState) -> Result<Result<FileState, &'static str>> {
        use FileState::{Absent, File, Folder, NotKept};
        Ok(match (&change.before, &change.after, now) {
            (before, after, now) if now == after || now == before => Ok(before.clone()),
            (before, after, now) if is_index(change) && has_same_entries(after, now, self.blobs) => {
                Ok(before.clone())
            }
            (Absent, Folder { .. }, Folder { .. }) => Ok(Absent),
            (Folder { .. }, Absent, Folder { .. }) => Ok(now.clone()),
            (File { .. }, File { .. }, File { .. }) if change.git_folder().is_none() => {
                self.merge(&change.after, now, &change.before)?.ok_or("the same lines have changed since")
            }
            (_, _, Absent) => Err("it has been deleted since"),
            (_, _, NotKept { .. }) => Err("what is there now cannot be saved first"),
            _ => Err("it has changed since"),
        })
    }

    /// None on a conflict.
    pub fn merge(&self, base: &FileState, ours: &FileState, theirs: &FileState) -> Result<Option<FileState>> {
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
            let (base_text, our_text, their_text) = (base_text?, our_text?, their_text?);
            let merge = similar::TextMerge::from_lines(&base_text[..], &our_text[..], &their_text[..]);
            if merge.is_conflicted() {
                return Ok(None);
            }
            let mut content = Vec::new();
            merge.to_writer(&mut content).context("cannot merge")?;
            self.store(content, ours)?
        };
        let modes = [base, ours, theirs]
            .map(|state| if let FileState::File { mode, .. } = state { *mode } else { 0 });
        if let FileState::File { mode, .. } = &mut merged {
            *mode = if modes[1] == modes[0] { modes[2] } else { modes[1] };
        }
        Ok(Some(merged))
    }

    /// Refs, HEAD and index go back together or not at all, and undo removes no object from a repository that stays.
    pub fn spare_git_history(&mut self, spare_objects: bool) {
        let git_folders: BTreeSet<PathBuf> =
            self.files.values().filter_map(|file| file.git_folder().map(Into::into)).collect();
        for git in git_folders {
            let is_history = |path: &Path| {
                path.starts_with(&git)
                    && (!path.starts_with(git.join("hooks")) || path.extension() == Some("sample".as_ref()))
            };
            let is_removed = self
                .files
                .get(&git)
                .is_some_and(|folder| folder.after == FileState::Absent && folder.before.is_folder());
            // A repository that has gained anything since is no longer the agent's alone.
            let has_grown = || {
                self.files.values().any(|file| {
                    file.path.starts_with(&git) && file.before.is_folder() && self.holds_more(&file.path)
                })
            };
            let moved_on = self.conflicts.keys().any(|path| is_history(path)) || is_removed && has_grown();
            // Of a linked worktree's or a submodule's parts, too.
            let is_object = |path: &Path| {
                path.strip_prefix(&git).is_ok_and(|inside| {
                    inside.iter().any(|part| part == "objects") && !inside.iter().any(|part| part == "refs")
                })
            };
            self.conflicts.retain(|path, _| !is_history(path));
            let removed_folders: Vec<_> = self
                .files
                .values()
                .filter(|file| file.path.ends_with("HEAD") && file.after == FileState::Absent)
                .filter_map(|file| file.path.parent().map(Path::to_owned))
                .collect();
            let goes_whole = |path: &Path| removed_folders.iter().any(|folder| path.starts_with(folder));
            self.files.retain(|path, file| match is_object(path) {
                true => file.before == FileState::Absent || !moved_on && (goes_whole(path) || !spare_objects),
                false => !moved_on || !is_history(path),
            });
            if moved_on {
                self.notes.push(format!(
                    "git history was kept, because {} has changed since",
                    short_path(&git, self.workspace)
                ));
            }
            let changing = self
                .files
                .values()
                .filter(|file| !file.is_noop() && !file.before.is_folder() && !file.after.is_folder());
            let named = |file: &Change| {
                let name = file.path.strip_prefix(&git).ok()?.to_str()?;
                let is_named = name.starts_with("refs/") || ["HEAD", "index", "packed-refs"].contains(&name);
                is_named.then(|| name.trim_start_matches("refs/").trim_start_matches("heads/").to_owned())
            };
            let named: Vec<_> = changing.filter_map(named).take(MAX_NOTES).collect();
            self.notes
                .extend((!named.is_empty()).then(|| format!("in git, this resets {}", named.join(", "))));
        }
    }

    fn holds_more(&self, folder: &Path) -> bool {
        let stays =
            |child: PathBuf| self.files.get(&child).is_none_or(|child| child.after != FileState::Absent);
        folder
            .read_dir()
            .map_or(true, |mut entries| entries.any(|entry| entry.map_or(true, |entry| stays(entry.path()))))
    }

    /// A folder goes only if it ends up empty, and a file comes back only into a folder.
    pub fn check_folders(&mut self) {
        let mut kept: Option<PathBuf> = None;
        for path in self.files.keys().rev().cloned().collect::<Vec<_>>() {
            let file = &self.files[&path];
            if !file.before.is_folder() || file.after.is_folder() || !self.holds_more(&path) {
                continue;
            }
            if file.after == FileState::Absent {
                self.files.remove(&path);
                kept = Some(path);
            } else {
                self.conflict(&path, "it is now a folder that holds other files", String::new());
            }
        }
        self.notes.extend(
            kept.map(|path| format!("{} stays: it holds other files", short_path(&path, self.workspace))),
        );
        let is_homeless = |file: &&Change| {
            let parent = file.path.parent().filter(|_| !file.is_noop() && file.after != FileState::Absent);
            let on_disk = |parent| {
                crate::os::open_beneath(parent, crate::os::HANDLE | rustix::fs::OFlags::DIRECTORY).is_ok()
            };
            parent.is_some_and(|parent| {
                !self.files.get(parent).map_or_else(|| on_disk(parent), |parent| parent.after.is_folder())
            })
        };
        for path in self.files.values().filter(is_homeless).map(|file| file.path.clone()).collect::<Vec<_>>()
        {
            self.conflict(&path, "its folder is gone", String::new());
        }
    }

    /// What is to be written, with the read-only folders that must open for it.
    pub fn changes(&self) -> Vec<Change> {
        let changing = || self.files.values().filter(|file| !file.is_noop() && file.is_kept());
        let parents: BTreeSet<&Path> = changing().filter_map(|file| file.path.parent()).collect();
        let must_open = |file: &Change| {
            matches!(file.before, FileState::Folder { mode } if mode & 0o200 == 0)
                && parents.contains(&*file.path)
        };
        self.files
            .values()
            .filter(|file| !file.is_noop() && file.is_kept() || must_open(file))
            .cloned()
            .collect()
    }
}

/// Steps that follow on from each other count as one, so that no half-written state has to merge.
fn runs<'a>(steps: impl IntoIterator<Item = &'a Change>) -> BTreeMap<&'a Path, Vec<Change>> {
    let mut runs = BTreeMap::<&Path, Vec<Change>>::new();
    for change in steps {
        let runs = runs.entry(&change.path).or_default();
        match runs.last_mut() {
            Some(run) if follows(&run.after, &change.before) => run.after = change.after.clone(),
            _ => runs.push(change.clone()),
        }
    }
    runs
}

/// Whether `next` is `state` as it was left. Two that were not kept are taken to be.
fn follows(state: &FileState, next: &FileState) -> bool {
    state == next || matches!((state, next), (FileState::NotKept { .. }, FileState::NotKept { .. }))
}

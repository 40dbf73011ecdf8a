//! Works out what an undo or a redo would do. Nothing here touches the workspace.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::Cursor;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::capture::{MAX_FILE_BYTES, capture_or_note};
use super::diff::is_binary;
use super::git_index::{has_same_entries, is_index};
use crate::error::{Context, Error, Result};
use crate::event::text::{count, short_path};
use crate::event::{Action, Body, CallId, Change, Event, FilePath, FileState, Restore};
use crate::timeline::Blobs;

const MAX_MERGE_BYTES: u64 = 8 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Calls {
    /// The latest call that changed a file.
    Latest,
    One(CallId),
    After(CallId),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// With no paths, every file.
    Undo {
        calls: Calls,
        paths: Vec<FilePath>,
    },
    Redo,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub step: Step,
    /// Its changes go from what is on disk now to what will be.
    pub restore: Restore,
    pub conflicts: Vec<String>,
    /// What stays as it is, and why.
    pub notes: Vec<String>,
}

impl Plan {
    pub fn new(step: Step, events: &[Event], workspace: &Path, blobs: &Blobs) -> Result<Self> {
        let (mut restore, forward) = match &step {
            Step::Undo { calls, paths } => select(events, *calls, paths)?,
            Step::Redo => {
                let undo = undo_stack(events).pop();
                let undo = undo.ok_or_else(|| {
                    Error::new("there is nothing to redo").hint("redo follows `chiton undo`")
                })?;
                (Restore { changes: Vec::new(), ..undo.clone() }, undo.changes.clone())
            }
        };
        let mut planner = Planner {
            blobs,
            workspace,
            files: BTreeMap::new(),
            conflicts: BTreeMap::new(),
            notes: Vec::new(),
        };
        planner.take_back(&forward)?;
        planner.spare_git_history(matches!(step, Step::Undo { .. }));
        planner.check_folders();
        if step != Step::Redo {
            planner.notes.extend(sent_requests(events, &restore.calls));
        }
        restore.changes =
            planner.files.into_values().filter(|change| change.before != change.after).collect();
        let conflicts =
            planner.conflicts.iter().map(|(path, why)| format!("{}: {why}", short_path(path, workspace)));
        Ok(Self { step, restore, conflicts: conflicts.collect(), notes: planner.notes })
    }

    pub fn event(&self) -> Body {
        match self.step {
            Step::Undo { .. } => Body::Undo(self.restore.clone()),
            Step::Redo => Body::Redo(self.restore.clone()),
        }
    }
}

/// The undos that no redo has taken back, oldest first.
fn undo_stack(events: &[Event]) -> Vec<&Restore> {
    let mut stack = Vec::new();
    for event in events {
        match &event.body {
            Body::Undo(restore) => stack.push(restore),
            Body::Redo(_) => drop(stack.pop()),
            _ => {}
        }
    }
    stack
}

fn select(events: &[Event], calls: Calls, paths: &[FilePath]) -> Result<(Restore, Vec<Change>)> {
    let undone: HashSet<u64> =
        undo_stack(events).iter().flat_map(|restore| restore.writes.iter().copied()).collect();
    let mut writes: Vec<(u64, CallId, &Change)> = events
        .iter()
        .filter_map(|event| match &event.body {
            Body::Write(change) if !undone.contains(&event.seq) => Some((event.seq, event.call?, change)),
            _ => None,
        })
        .filter(|(_, _, change)| {
            paths.is_empty() || paths.iter().any(|path| change.path.starts_with(&path.0))
        })
        .collect();
    let last_call = events.iter().filter_map(|event| event.call).max().unwrap_or(CallId(0));
    let changed_a_file = |call: &CallId| {
        let changes = super::net(writes.iter().filter(|write| write.1 == *call).map(|write| write.2));
        changes.iter().any(Change::is_kept)
    };
    let (first, last) = match calls {
        Calls::One(call) | Calls::After(call) if call > last_call => {
            let has = count(last_call.0 as usize, "call");
            return Err(Error::new(format!("there is no call {call}: the session has {has}"))
                .hint("`chiton log` lists them"));
        }
        Calls::One(call) => (call, call),
        Calls::After(call) => (CallId(call.0 + 1), last_call),
        Calls::Latest => {
            let candidates: BTreeSet<_> = writes.iter().map(|write| write.1).collect();
            let call = candidates.into_iter().rev().find(changed_a_file).unwrap_or(CallId(0));
            (call, call)
        }
    };
    writes.retain(|(_, call, _)| (first..=last).contains(call));
    let calls: BTreeSet<_> = writes.iter().map(|write| write.1).collect();
    let seqs = writes.iter().map(|write| write.0).collect();
    let restore = Restore { calls: calls.into_iter().collect(), writes: seqs, changes: Vec::new() };
    Ok((restore, writes.into_iter().map(|write| write.2.clone()).collect()))
}

fn sent_requests(events: &[Event], calls: &[CallId]) -> BTreeSet<String> {
    let note = |event: &Event| match (&event.body, event.call.filter(|call| calls.contains(call))?) {
        (Body::Connect { host, port, action: Action::Allow, .. }, call) => {
            Some(format!("what call {call} sent to {host}:{port} cannot be taken back"))
        }
        _ => None,
    };
    events.iter().filter_map(note).collect()
}

struct Planner<'a> {
    blobs: &'a Blobs,
    workspace: &'a Path,
    files: BTreeMap<PathBuf, Change>,
    conflicts: BTreeMap<PathBuf, &'static str>,
    notes: Vec<String>,
}

impl Planner<'_> {
    fn take_back(&mut self, forward: &[Change]) -> Result<()> {
        // Steps that follow on from each other count as one, so that no half-written state has to merge.
        let mut runs = BTreeMap::<&Path, Vec<Change>>::new();
        for change in forward {
            let runs = runs.entry(&change.path).or_default();
            match runs.last_mut() {
                Some(run) if run.after == change.before => run.after = change.after.clone(),
                _ => runs.push(change.clone()),
            }
        }
        let mut not_kept = Vec::new();
        for (path, runs) in runs {
            let lost = runs.iter().flat_map(|run| [&run.before, &run.after]).find_map(|state| match state {
                FileState::NotKept { why } => Some(why),
                _ => None,
            });
            if let Some(why) = lost {
                not_kept.push(format!("{} stays as it is: {why}", short_path(path, self.workspace)));
                continue;
            }
            let now = capture_or_note(self.blobs, path);
            let mut target = now.clone();
            for run in runs.iter().rev().filter(|run| !run.is_noop()) {
                match self.revert(run, &target)? {
                    Ok(state) => target = state,
                    Err(why) => drop(self.conflicts.insert(path.into(), why)),
                }
            }
            self.files.insert(path.into(), Change { path: path.into(), before: now, after: target });
        }
        if let [first, rest @ ..] = &not_kept[..] {
            let more = format!(" (and {} not kept)", count(rest.len(), "more path"));
            self.notes.push(first.clone() + if rest.is_empty() { "" } else { &more });
        }
        Ok(())
    }

    /// `now` without `change`, or why there is no such thing.
    fn revert(&self, change: &Change, now: &FileState) -> Result<Result<FileState, &'static str>> {
        use FileState::{Absent, File, Folder};
        Ok(match (&change.before, &change.after, now) {
            (before, after, now) if now == after || now == before => Ok(before.clone()),
            (before, after, now) if is_index(change) && has_same_entries(after, now, self.blobs) => {
                Ok(before.clone())
            }
            (Absent, Folder { .. }, Folder { .. }) => Ok(Absent),
            (Folder { .. }, Absent, Folder { .. }) => Ok(now.clone()),
            (File { .. }, File { .. }, File { .. }) if change.git_folder().is_none() => {
                self.merge([&change.after, now, &change.before])?.ok_or("the same lines have changed since")
            }
            (_, _, Absent) => Err("it has been deleted since"),
            _ => Err("it has changed since"),
        })
    }

    /// Merges three files, given as base, ours and theirs. None on a conflict.
    fn merge(&self, states: [&FileState; 3]) -> Result<Option<FileState>> {
        let files = states.map(|state| match state {
            FileState::File { blob, size, mode } => Some(((blob, *size), *mode)),
            _ => None,
        });
        let [Some(base), Some(ours), Some(theirs)] = files else { return Ok(None) };
        let mode = if ours.1 == base.1 { theirs.1 } else { ours.1 };
        if let Some((blob, size)) =
            [(ours, theirs), (theirs, ours)].iter().find(|(a, _)| a.0 == base.0).map(|(_, b)| b.0)
        {
            return Ok(Some(FileState::File { blob: blob.clone(), size, mode }));
        }
        if [base, ours, theirs].iter().any(|((_, size), _)| *size > MAX_MERGE_BYTES) {
            return Ok(None);
        }
        let [base, ours, theirs] = [base, ours, theirs].map(|((blob, _), _)| self.blobs.get(blob));
        let (base, ours, theirs) = (base?, ours?, theirs?);
        let merge = similar::TextMerge::from_lines(&base[..], &ours[..], &theirs[..]);
        if merge.is_conflicted() || [&base, &ours, &theirs].iter().any(|text| is_binary(text)) {
            return Ok(None);
        }
        let mut merged = Vec::new();
        let stored =
            merge.to_writer(&mut merged).and_then(|()| self.blobs.put(Cursor::new(merged), MAX_FILE_BYTES));
        let (blob, size) = stored.context("cannot store the merged file")?;
        Ok(Some(FileState::File { blob, size, mode }))
    }

    /// Refs, HEAD and index go back together or not at all, and undo removes no object from a repository that stays.
    fn spare_git_history(&mut self, spare_objects: bool) {
        let git_folders: BTreeSet<PathBuf> =
            self.files.values().filter_map(|file| file.git_folder().map(Into::into)).collect();
        for git in git_folders {
            let moved_on = self.conflicts.keys().any(|path| path.starts_with(&git));
            let is_removed = self.files.get(&git).is_some_and(|folder| folder.after == FileState::Absent);
            let objects = git.join("objects");
            self.conflicts.retain(|path, _| !path.starts_with(&git));
            self.files.retain(|path, file| match path.starts_with(&objects) {
                true => file.before == FileState::Absent || !moved_on && (is_removed || !spare_objects),
                false => !moved_on || !path.starts_with(&git),
            });
            if moved_on {
                let git = short_path(&git, self.workspace);
                self.notes.push(format!("git history was kept, because {git} has changed since"));
            }
        }
    }

    /// A folder goes only if it ends up empty, and a file comes back only into a folder.
    fn check_folders(&mut self) {
        let is_folder = |state: &FileState| matches!(state, FileState::Folder { .. });
        let mut kept: Option<PathBuf> = None;
        for path in self.files.keys().rev().cloned().collect::<Vec<_>>() {
            let file = &self.files[&path];
            let stays =
                |child: PathBuf| self.files.get(&child).is_none_or(|child| child.after != FileState::Absent);
            let holds_more = || {
                path.read_dir()
                    .map_or(true, |mut entries| entries.any(|e| e.map_or(true, |e| stays(e.path()))))
            };
            if !is_folder(&file.before) || is_folder(&file.after) || !holds_more() {
                continue;
            }
            if file.after == FileState::Absent {
                self.files.remove(&path);
                kept = Some(path);
            } else {
                self.conflicts.insert(path, "it is now a folder that holds other files");
            }
        }
        self.notes.extend(
            kept.map(|path| format!("{} stays: it holds other files", short_path(&path, self.workspace))),
        );
        for (path, file) in &self.files {
            let Some(parent) =
                path.parent().filter(|_| file.after != file.before && file.after != FileState::Absent)
            else {
                continue;
            };
            let on_disk = || parent.symlink_metadata().is_ok_and(|parent| parent.is_dir());
            if !self.files.get(parent).map_or_else(on_disk, |parent| is_folder(&parent.after)) {
                self.conflicts.insert(path.clone(), "its folder is gone");
            }
        }
    }
}

//! Picks the writes that an undo is about.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::RangeInclusive;

use super::deeds::{CallWrite, Deeds};
use super::plan::Calls;
use crate::changes::git::Layout;
use crate::changes::sqlite::{self, Database};
use crate::changes::{Folds, Place};
use crate::error::{Error, Result};
use crate::event::text::count;
use crate::event::{Body, CallId, Change, Event, FilePath, FileState, Restore};
use crate::timeline::Blobs;

pub struct Criteria<'a> {
    pub calls: Calls,
    /// With none, every file.
    pub paths: &'a [FilePath],
    /// Files for which the later writes of earlier calls go too.
    pub overlapping: &'a BTreeSet<FilePath>,
    pub folds: &'a Folds,
    /// The calls that lost work of the user's. They count as changes to source.
    pub losses: &'a [CallId],
}

pub struct Selection<'a> {
    pub range: RangeInclusive<CallId>,
    /// In the order in which they happened.
    pub taken: Vec<CallWrite<'a>>,
    /// The writes that stay, because they may hold the user's bytes.
    pub left: Vec<CallWrite<'a>>,
    /// Files that may hold the user's bytes, but whose writes are `taken` because the user named them.
    pub named: BTreeSet<&'a FilePath>,
    /// Files that stay because their content was moved there from a file that stays, each with that source.
    pub moved: BTreeMap<&'a FilePath, &'a FilePath>,
    databases: BTreeSet<Database>,
}

/// The undos that no redo has taken back, oldest first.
pub fn undo_stack(events: &[Event]) -> Vec<(&Event, &Restore)> {
    let mut stack = Vec::new();
    for event in events {
        match &event.body {
            Body::Undo(restore) => stack.push((event, restore)),
            Body::Redo(_) => {
                stack.pop();
            }
            _ => {}
        }
    }
    stack
}

/// Returns the session's last call.
pub fn check_call(call: CallId, events: &[Event]) -> Result<CallId> {
    let last = events
        .iter()
        .filter_map(|event| event.call)
        .max()
        .unwrap_or(CallId(0));
    if call > last {
        let has = count(last.0 as usize, "call");
        return Err(
            Error::new(format!("there is no call {call}: the session has {has}"))
                .hint("`chiton log` lists them"),
        );
    }
    Ok(last)
}

/// The `seq` of each write that has been undone.
fn undone(events: &[Event]) -> HashSet<u64> {
    undo_stack(events)
        .iter()
        .flat_map(|(_, restore)| &restore.writes)
        .copied()
        .collect()
}

/// The writes of calls that have not been undone.
pub fn standing_writes(events: &[Event]) -> impl Iterator<Item = &Change> {
    let undone = undone(events);
    events.iter().filter_map(move |event| match &event.body {
        Body::Write(change) if event.call.is_some() && !undone.contains(&event.seq) => Some(change),
        _ => None,
    })
}

pub fn select<'a>(deeds: &'a Deeds, criteria: &Criteria, blobs: &Blobs) -> Result<Selection<'a>> {
    let events = &deeds.events;
    let undone = undone(events);
    let mut writes: Vec<_> = deeds
        .writes()
        .filter(|write| !undone.contains(&write.seq))
        .collect();
    let paths = with_their_groups(criteria.paths, &writes, blobs);
    // A file comes back with the folders that went with it.
    let is_wanted = |change: &Change| {
        let is_way_to = |path: &FilePath| {
            path.starts_with(&change.path.0)
                && change.before.is_folder()
                && change.after == FileState::Absent
        };
        paths.is_empty()
            || paths
                .iter()
                .any(|path| change.path.starts_with(&path.0) || is_way_to(path))
    };
    // What a scan found between calls is more likely the user's, and goes only if it is named.
    let spared = found_between_calls(events);
    writes.retain(|write| {
        let is_named = criteria.calls == Calls::One(write.call) || !paths.is_empty();
        is_wanted(write.change) && (is_named || !spared.contains(&write.call))
    });

    let range = match criteria.calls {
        Calls::One(call) => check_call(call, events).map(|_| call..=call)?,
        Calls::After(call) => CallId(call.0.saturating_add(1))..=check_call(call, events)?,
        Calls::Between(first, last) => first..=last,
        Calls::Latest | Calls::LatestToSource => {
            let call = latest_call(events, &writes, &paths, criteria);
            call..=call
        }
    };
    let mut begun = HashSet::new();
    writes.retain(|write| {
        let path = &write.change.path;
        if range.contains(&write.call) && criteria.overlapping.contains(path) {
            begun.insert(path);
        }
        range.contains(&write.call) || begun.contains(path)
    });
    Ok(set_shared_aside(events, range, writes, &paths, blobs))
}

/// The calls that stand for what a scan found while no call was running.
fn found_between_calls(events: &[Event]) -> HashSet<CallId> {
    events
        .iter()
        .filter(|event| {
            matches!(
                event.body,
                Body::Uncertain {
                    between_calls: true,
                    ..
                }
            )
        })
        .filter_map(|event| event.call)
        .collect()
}

/// To name one file of a database, or of git's history, is to name them all.
fn with_their_groups(paths: &[FilePath], writes: &[CallWrite], blobs: &Blobs) -> Vec<FilePath> {
    if paths.is_empty() {
        return Vec::new();
    }
    let named: BTreeSet<_> = paths.iter().map(|path| Database::named_by(path)).collect();
    let changes = writes.iter().map(|write| write.change);
    let near = changes.filter(|change| named.contains(&Database::named_by(&change.path)));
    let others = sqlite::databases(near, blobs)
        .into_iter()
        .flat_map(|database| database.files());
    let git = Layout::of(writes.iter().map(|write| write.change));
    let others = others.chain(paths.iter().flat_map(|path| git.history_around(path)));
    paths
        .iter()
        .cloned()
        .chain(others.map(Into::into))
        .collect()
}

/// The latest call that has changed a file, or 0.
fn latest_call(
    events: &[Event],
    writes: &[CallWrite],
    paths: &[FilePath],
    criteria: &Criteria,
) -> CallId {
    // What one undo has left is no reason to pick the same call again, unless it is asked for.
    let mut left = HashSet::<u64>::new();
    if paths.is_empty() {
        for (_, restore) in undo_stack(events) {
            left.extend(&restore.left);
        }
    }
    let mut by_call = BTreeMap::<_, Vec<_>>::new();
    for write in writes.iter().filter(|write| !left.contains(&write.seq)) {
        by_call.entry(write.call).or_default().push(write.change);
    }
    let counts = |change: &Change| {
        let can_go_back =
            change.is_kept() || matches!(change.after, FileState::NotKept { stamp: Some(_), .. });
        let is_above = |path: &FilePath| path.starts_with(&change.path.0) && *path != change.path;
        can_go_back && !(change.before.is_folder() && paths.iter().any(is_above))
    };
    let layout = Layout::of(writes.iter().map(|write| write.change));
    let found = by_call.iter_mut().rev().find_map(|(call, changes)| {
        changes.sort_by_key(|change| &change.path);
        let by_path = changes.chunk_by(|a, b| a.path == b.path);
        let mut net = by_path.flat_map(|steps| crate::changes::net(steps.iter().copied()));
        let is_any_wanted = criteria.calls == Calls::Latest || criteria.losses.contains(call);
        let is_wanted = |change: &Change| {
            is_any_wanted || Place::of(change, &layout, criteria.folds).is_listed()
        };
        net.any(|change| counts(&change) && is_wanted(&change))
            .then_some(*call)
    });
    found.unwrap_or(CallId(0))
}

/// A file goes back only as far as its last write that may hold the user's bytes.
fn set_shared_aside<'a>(
    events: &[Event],
    range: RangeInclusive<CallId>,
    mut writes: Vec<CallWrite<'a>>,
    named: &[FilePath],
    blobs: &Blobs,
) -> Selection<'a> {
    let marks = shared_marks(events);
    let databases = if marks.is_empty() {
        BTreeSet::new()
    } else {
        sqlite::databases(writes.iter().map(|write| write.change), blobs)
    };
    let mut named_shared = BTreeSet::new();
    let mut left_until = LeftUntil::new();
    for write in &writes {
        let path = &write.change.path;
        let Some(&mark) = marks
            .get(&(write.call, path))
            .filter(|mark| **mark > write.seq)
        else {
            continue;
        };
        let database = databases.get(&Database::named_by(path));
        if database.is_some_and(|database| database.is_index(path)) {
            continue;
        }
        if named.contains(path) {
            named_shared.insert(path);
        } else if let Some(database) = database {
            // Its files were not read at one instant, so it stays as it is, unless it is gone.
            let until = if database.0.exists() { u64::MAX } else { mark };
            for file in database.files() {
                left_until.insert(file.into(), until);
            }
        } else {
            left_until.insert(path.clone(), write.seq);
        }
    }
    let moved = keep_what_was_moved(&writes, &mut left_until);
    let left = writes
        .extract_if(.., |write| is_left(write, &left_until))
        .collect();
    Selection {
        range,
        taken: writes,
        left,
        named: named_shared,
        moved,
        databases,
    }
}

/// For each call and file, the `seq` of the latest event that says that it was also written from outside.
fn shared_marks(events: &[Event]) -> HashMap<(CallId, &FilePath), u64> {
    let mut marks = HashMap::new();
    for event in events {
        if let Body::Uncertain {
            paths,
            shared: true,
            ..
        } = &event.body
            && let Some(call) = event.call
        {
            marks.extend(paths.iter().map(|path| ((call, path), event.seq)));
        }
    }
    marks
}

/// For each file, the `seq` up to which its writes stay.
type LeftUntil = HashMap<FilePath, u64>;

fn is_left(write: &CallWrite, left_until: &LeftUntil) -> bool {
    left_until
        .get(&write.change.path)
        .is_some_and(|until| write.seq <= *until)
}

/// A move whose source does not come back must not be taken from where it went, or its content would be nowhere.
fn keep_what_was_moved<'a>(
    writes: &[CallWrite<'a>],
    left_until: &mut LeftUntil,
) -> BTreeMap<&'a FilePath, &'a FilePath> {
    if left_until.is_empty() {
        return BTreeMap::new();
    }
    let content = |write: &CallWrite, state: &'a FileState| match state {
        FileState::File {
            blob, size: 1.., ..
        } => Some((write.call, blob)),
        _ => None,
    };
    let mut arrivals = HashMap::<_, Vec<&CallWrite>>::new();
    for write in writes {
        if let Some(key) = content(write, &write.change.after) {
            arrivals.entry(key).or_default().push(write);
        }
    }
    let mut moved = BTreeMap::new();
    // Leaving a write leaves the earlier ones of its file, which may be moves too.
    for source in writes.iter().rev() {
        if source.change.after != FileState::Absent || !is_left(source, left_until) {
            continue;
        }
        let Some(same_content) =
            content(source, &source.change.before).and_then(|key| arrivals.get(&key))
        else {
            continue;
        };
        let nearest = same_content
            .iter()
            .filter(|write| write.change.path != source.change.path)
            .min_by_key(|write| write.seq.abs_diff(source.seq));
        if let Some(arrival) = nearest
            && !is_left(arrival, left_until)
        {
            let was_left = left_until
                .insert(arrival.change.path.clone(), arrival.seq)
                .is_some();
            if !was_left {
                moved.insert(&arrival.change.path, &source.change.path);
            }
        }
    }
    moved
}

impl Selection<'_> {
    /// Of a database, only its main file.
    pub fn left_files(&self) -> BTreeSet<FilePath> {
        let name = |path: &FilePath| {
            self.databases
                .get(&Database::named_by(path))
                .map_or(path.clone(), |found| (&found.0).into())
        };
        self.left
            .iter()
            .map(|write| name(&write.change.path))
            .collect()
    }
}

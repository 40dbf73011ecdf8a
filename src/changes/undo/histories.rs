//! An undo of one call among others leaves states that no write leads to. If nothing but the selected calls and
//! such undos has touched a file, it simply goes back to how the first of them found it.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::deeds::{Deeds, Source};
use super::selection::{Selection, undo_stack};
use crate::changes::git::Layout;
use crate::error::Result;
use crate::event::{Body, Change, Event, FileState, Restore};

/// What becomes of the taken writes to such files.
#[derive(Default)]
pub struct Histories {
    /// The `seq` of each that a history stands for, in order.
    replaced: Vec<u64>,
    /// By the `seq` of its first write, in order: the state that a history ends with, if that write ends otherwise.
    firsts: Vec<(u64, Option<Box<FileState>>)>,
}

/// How far one file's history has been followed. It starts with the write `first`.
#[derive(Default)]
struct Trail<'a> {
    /// Whether an undo or a redo has had to do with it.
    is_restored: bool,
    first: Option<(u64, &'a Change)>,
    /// Where it ends so far, if that is not where the first write does.
    end: Option<Box<FileState>>,
}

type Trails<'a> = HashMap<&'a Path, Trail<'a>>;

impl Histories {
    pub fn find(deeds: &Deeds, selection: &Selection, source: Source) -> Result<Self> {
        let restores: Vec<_> = deeds.events.iter().filter_map(as_restore).collect();
        if restores.is_empty() {
            return Ok(Self::default());
        }
        let git = Layout::of(selection.taken.iter().map(|write| write.change));
        let mut trails = Trails::with_capacity(selection.taken.len());
        for write in &selection.taken {
            trails.entry(&write.change.path).or_default();
        }
        for write in &selection.left {
            trails.remove(&*write.change.path);
        }
        follow_all(&mut trails, deeds, selection, &restores, source)?;
        trails.retain(|path, trail| {
            trail.is_restored && trail.first.is_some() && !git.contains(path)
        });

        let replaced = selection
            .taken
            .iter()
            .filter(|write| trails.contains_key(&*write.change.path));
        let replaced = replaced.map(|write| write.seq).collect();
        let mut firsts: Vec<_> = trails
            .into_values()
            .filter_map(|trail| Some((trail.first?.0, trail.end)))
            .collect();
        firsts.sort_unstable_by_key(|(seq, _)| *seq);
        Ok(Self { replaced, firsts })
    }

    /// Whether the write `seq` is to be taken back. The first write of a history is made to stand for all of it.
    pub fn pick(&mut self, seq: u64, change: &mut Change, is_taken: bool) -> bool {
        let Ok(place) = self.firsts.binary_search_by_key(&seq, |(seq, _)| *seq) else {
            return is_taken && self.replaced.binary_search(&seq).is_err();
        };
        if let Some(end) = self.firsts[place].1.take() {
            change.after = *end;
        }
        true
    }
}

fn as_restore(event: &Event) -> Option<(&Event, &Restore)> {
    match &event.body {
        Body::Undo(restore) | Body::Redo(restore) => Some((event, restore)),
        _ => None,
    }
}

/// Goes through the writes, undos and redos in order. A file that anything else has touched loses its trail.
fn follow_all<'a>(
    trails: &mut Trails<'a>,
    deeds: &'a Deeds,
    selection: &Selection,
    restores: &[(&Event, &Restore)],
    source: Source,
) -> Result<()> {
    let is_within = |restore: &Restore| {
        restore
            .calls
            .iter()
            .all(|call| selection.range.contains(call))
    };
    let ever_undone: HashSet<u64> = restores
        .iter()
        .flat_map(|(_, restore)| &restore.writes)
        .copied()
        .collect();
    let undone: HashSet<u64> = undo_stack(&deeds.events)
        .into_iter()
        .filter(|(_, restore)| is_within(restore))
        .flat_map(|(_, restore)| &restore.writes)
        .copied()
        .collect();
    let mut writes = deeds.writes().peekable();
    for restore in restores.iter().map(Some).chain([None]) {
        let until = restore.map_or(u64::MAX, |(event, _)| event.seq);
        while let Some(write) = writes.next_if(|write| write.seq < until) {
            let is_taken = selection
                .taken
                .binary_search_by_key(&write.seq, |taken| taken.seq)
                .is_ok();
            let is_ours = is_taken || undone.contains(&write.seq);
            // An undo changes nothing where a later call had put the old state back already.
            follow(
                trails,
                write.change,
                is_ours,
                ever_undone.contains(&write.seq),
            );
            if is_ours && let Some(trail) = trails.get_mut(&*write.change.path) {
                trail.first.get_or_insert((write.seq, write.change));
            }
        }
        if let Some((event, restore)) = restore {
            let is_ours = is_within(restore);
            source.each_change(event, |change| follow(trails, &change, is_ours, true))?;
        }
    }
    Ok(())
}

fn follow(trails: &mut Trails, change: &Change, is_ours: bool, is_restored: bool) {
    let Some(trail) = trails.get_mut(&*change.path) else {
        return;
    };
    trail.is_restored |= is_restored;
    let Some((_, first)) = trail.first else {
        return;
    };
    if !is_ours || *trail.end.as_deref().unwrap_or(&first.after) != change.before {
        trails.remove(&*change.path);
    } else if change.after == first.after {
        trail.end = None;
    } else {
        trail.end = Some(Box::new(change.after.clone()));
    }
}

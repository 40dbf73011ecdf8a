//! What an undo reads of a session. Each write is held once, and of the undos and redos only the short ones' changes.

use std::ops::RangeInclusive;
use std::path::Path;

use jiff::Timestamp;

use crate::error::Result;
use crate::event::{Body, CallId, Change, Event};
use crate::progress::Progress;
use crate::timeline::Streams;

#[derive(Clone, Copy)]
pub struct CallWrite<'a> {
    pub seq: u64,
    pub call: CallId,
    pub change: &'a Change,
}

/// Reads a session's events with their paths as they are now.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub streams: Streams<'a>,
    /// The path that its events use.
    pub workspace: &'a Path,
    /// Where that folder is now.
    pub location: &'a Path,
}

impl Source<'_> {
    pub fn each_event(
        self,
        calls: RangeInclusive<CallId>,
        mut take: impl FnMut(Event),
    ) -> Result<()> {
        self.streams.each_to_undo(calls, |mut event| {
            if self.location != self.workspace {
                event.body.relocate(self.workspace, self.location);
            }
            take(event);
        })
    }

    /// The changes of an undo or a redo that `each_event` gave.
    pub fn each_change(self, event: &Event, mut take: impl FnMut(Change)) -> Result<()> {
        // A short one has its changes with it, and those have been moved already.
        let has_own = matches!(&event.body, Body::Undo(restore) | Body::Redo(restore) if !restore.changes.is_empty());
        self.streams.each_change(event, |mut change| {
            if !has_own && self.location != self.workspace {
                change.relocate(self.workspace, self.location);
            }
            take(change);
        })
    }
}

pub struct Deeds {
    /// All but the writes.
    pub events: Vec<Event>,
    /// The `seq`, call and time of each of `changes`. Those are apart so that the planner can have their memory.
    origins: Vec<(u64, CallId, Timestamp)>,
    changes: Vec<Change>,
}

impl Deeds {
    /// `length` is the number of events in the session.
    pub fn load(
        source: Source,
        calls: RangeInclusive<CallId>,
        length: u64,
        progress: Progress,
    ) -> Result<Self> {
        let mut deeds = Self {
            events: Vec::new(),
            origins: Vec::new(),
            changes: Vec::new(),
        };
        source.each_event(calls, |event| {
            progress.report("reading the session", event.seq, length);
            match (event.call, event.body) {
                (Some(call), Body::Write(change)) => {
                    deeds.origins.push((event.seq, call, event.time));
                    deeds.changes.push(change);
                }
                (_, body) => deeds.events.push(Event { body, ..event }),
            }
        })?;
        Ok(deeds)
    }

    /// In order, with those that have been undone.
    pub fn writes(&self) -> impl Iterator<Item = CallWrite<'_>> {
        let writes = self.origins.iter().zip(&self.changes);
        writes.map(|(&(seq, call, _), change)| CallWrite { seq, call, change })
    }

    pub fn time_of_write(&self, seq: u64) -> Option<Timestamp> {
        let place = self.origins.binary_search_by_key(&seq, |(seq, ..)| *seq);
        Some(self.origins[place.ok()?].2)
    }

    /// Gives up the writes. Returns those that `pick` keeps, as it leaves them.
    pub fn take_changes(&mut self, mut pick: impl FnMut(u64, &mut Change) -> bool) -> Vec<Change> {
        let mut origins = std::mem::take(&mut self.origins).into_iter();
        let mut changes = std::mem::take(&mut self.changes);
        changes.retain_mut(|change| origins.next().is_some_and(|(seq, ..)| pick(seq, change)));
        changes
    }
}

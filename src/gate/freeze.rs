//! Stops, resumes and kills the whole process tree.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use super::Gate;
use crate::error::Result;
use crate::event::{Body, Control};
use crate::process::{self, Process};
use crate::sync::lock;

/// A tree that still grows after this many walks is walked again a moment later.
const MAX_WALKS: usize = 64;

/// Who wants the tree to stand still. It runs when nobody does.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Holder {
    User,
    Budget,
}

#[derive(Default)]
pub(super) struct Freezer {
    holders: HashSet<Holder>,
    since: Option<Instant>,
    earlier: Duration,
}

fn signal(pid: i32, signal: Signal) {
    // It may have ended.
    let _ = Pid::from_raw(pid).map(|pid| rustix::process::kill_process(pid, signal));
}

/// Parents first, so that no shell sees its child stop. A whole group is stopped at once where it is sure to
/// lie inside, as one thread cannot outrun a fork bomb.
fn stop_below(keeper: i32, root: Process) {
    let own_session = process::stat(std::process::id().cast_signed()).map(|own| own.session);
    let mut stopped = HashSet::new();
    let mut groups = HashSet::from([keeper]);
    let mut stop_group = |group: i32| {
        let _ = Pid::from_raw(group)
            .filter(|_| groups.insert(group))
            .map(|group| rustix::process::kill_process_group(group, Signal::STOP));
    };
    if root.is_alive() {
        stop_group(root.pid);
    }
    for _ in 0..MAX_WALKS {
        let known = stopped.len();
        let mut pending = process::children(keeper);
        while let Some(stat) = pending.pop().map(process::stat) {
            let Some(stat) = stat else { continue };
            if Some(stat.session) != own_session {
                stop_group(stat.group);
            }
            signal(stat.process.pid, Signal::STOP);
            stopped.insert(stat.process);
            pending.extend(process::children(stat.process.pid));
        }
        if stopped.len() == known {
            return;
        }
    }
}

impl Gate {
    pub fn is_frozen(&self) -> bool {
        !lock(&self.freezer).holders.is_empty()
    }

    pub fn is_frozen_by_user(&self) -> bool {
        lock(&self.freezer).holders.contains(&Holder::User)
    }

    pub(super) fn time_frozen(&self) -> Duration {
        let freezer = lock(&self.freezer);
        freezer.earlier
            + freezer
                .since
                .map(|since| since.elapsed())
                .unwrap_or_default()
    }

    pub(super) fn freeze(&self, holder: Holder) {
        let mut freezer = lock(&self.freezer);
        freezer.holders.insert(holder);
        freezer.since.get_or_insert_with(Instant::now);
        drop(freezer);
        self.keep_frozen();
    }

    /// A timer of its own can wake a stopped process.
    pub(super) fn keep_frozen(&self) {
        let _one_at_a_time = lock(&self.signalling);
        if let Some(&(keeper, root)) = self.tree.get().filter(|_| self.is_frozen()) {
            stop_below(keeper, root);
        }
    }

    pub(super) fn thaw(&self, holder: Holder) {
        let _one_at_a_time = lock(&self.signalling);
        let mut freezer = lock(&self.freezer);
        if freezer.holders.remove(&holder) && freezer.holders.is_empty() {
            let lasted = freezer.since.take().map(|since| since.elapsed());
            freezer.earlier += lasted.unwrap_or_default();
            drop(freezer);
            for pid in self.processes().into_iter().rev() {
                signal(pid, Signal::CONT);
            }
        }
    }

    pub(super) fn processes(&self) -> Vec<i32> {
        self.tree
            .get()
            .map(|(keeper, _)| process::descendants(*keeper))
            .unwrap_or_default()
    }

    pub fn control(&self, action: Control) -> Result<()> {
        match action {
            Control::Freeze | Control::Kill => self.freeze(Holder::User),
            Control::Resume => self.thaw(Holder::User),
        }
        let recorded = self.record(None, Body::Control { action });
        if action == Control::Kill {
            for pid in self.processes().into_iter().rev() {
                signal(pid, Signal::KILL);
            }
        }
        recorded
    }
}

//! The sandbox's processes as a whole: which they are, and stopping, resuming and killing them.

use std::collections::HashSet;
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use super::{Process, children, descendants, descends_from, guest, stat};
use crate::sync::lock;

/// A tree that still grows after this many walks is walked again a moment later.
const MAX_WALKS: usize = 64;
/// How long a process has to close its files before it is killed.
const GRACE: Duration = Duration::from_secs(2);

/// Who wants the tree to stand still. It runs when nobody does.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum FrozenBy {
    User,
    /// The last terminal that showed the session has gone.
    Hangup,
    Budget,
    /// While a call that ran on trial is taken back.
    Trial,
}

#[derive(Clone, Copy)]
pub struct Roots {
    /// Every process in the sandbox descends from it.
    pub keeper: i32,
    /// The launched command.
    pub command: Process,
}

/// How a back end stops, resumes and kills all of its processes. Signals do for those that the host can see.
pub trait TreeControl: Sync {
    fn freeze(&self, roots: Roots) {
        stop_below(roots.keeper, roots.command);
    }

    fn thaw(&self, roots: Roots) {
        signal_below(roots.keeper, Signal::CONT);
    }

    fn kill_all(&self, roots: Roots) {
        signal_below(roots.keeper, Signal::KILL);
    }
}

#[derive(Default)]
struct Freeze {
    by: HashSet<FrozenBy>,
    since: Option<Instant>,
    /// The length of the freezes that are over.
    earlier: Duration,
}

pub struct ProcessTree {
    control: &'static dyn TreeControl,
    roots: OnceLock<Roots>,
    freeze: Mutex<Freeze>,
    /// Held while the tree is being stopped or resumed.
    signalling: Mutex<()>,
}

impl ProcessTree {
    pub fn new(control: &'static dyn TreeControl) -> Self {
        Self {
            control,
            roots: OnceLock::new(),
            freeze: Mutex::default(),
            signalling: Mutex::default(),
        }
    }

    pub fn plant(&self, keeper: i32, command: Process) {
        self.roots.get_or_init(|| Roots { keeper, command });
    }

    pub fn keeper(&self) -> Option<i32> {
        self.roots.get().map(|roots| roots.keeper)
    }

    /// Whether this is the launched command.
    pub fn is_root(&self, process: Process) -> bool {
        self.roots
            .get()
            .is_some_and(|roots| roots.command == process)
    }

    pub fn contains(&self, process: Process) -> bool {
        process.is_alive()
            && self
                .keeper()
                .is_some_and(|keeper| descends_from(process.pid, keeper))
    }

    pub fn pids(&self) -> Vec<i32> {
        match guest::ids() {
            ids if ids.is_empty() => self.keeper().map(descendants).unwrap_or_default(),
            ids => ids,
        }
    }

    pub fn is_frozen(&self) -> bool {
        !lock(&self.freeze).by.is_empty()
    }

    pub fn is_frozen_by(&self, by: FrozenBy) -> bool {
        lock(&self.freeze).by.contains(&by)
    }

    pub fn time_frozen(&self) -> Duration {
        let freeze = lock(&self.freeze);
        freeze.earlier
            + freeze
                .since
                .map(|since| since.elapsed())
                .unwrap_or_default()
    }

    pub fn freeze(&self, by: FrozenBy) {
        let mut freeze = lock(&self.freeze);
        freeze.by.insert(by);
        freeze.since.get_or_insert_with(Instant::now);
        drop(freeze);
        self.keep_frozen();
    }

    /// Stops a frozen tree again, since a timer of its own can wake a stopped process.
    pub fn keep_frozen(&self) {
        let _one_at_a_time = lock(&self.signalling);
        if let Some(roots) = self.roots.get()
            && self.is_frozen()
        {
            self.control.freeze(*roots);
        }
    }

    pub fn thaw(&self, by: FrozenBy) {
        let _one_at_a_time = lock(&self.signalling);
        let mut freeze = lock(&self.freeze);
        if freeze.by.remove(&by) && freeze.by.is_empty() {
            let lasted = freeze.since.take().map(|since| since.elapsed());
            freeze.earlier += lasted.unwrap_or_default();
            drop(freeze);
            if let Some(roots) = self.roots.get() {
                self.control.thaw(*roots);
            }
        }
    }

    /// Freeze the tree first, or it can outgrow this.
    pub fn kill(&self) {
        if let Some(roots) = self.roots.get() {
            self.control.kill_all(*roots);
        }
    }

    /// Asks those of `processes` that are in the tree to end, and kills the ones that do not.
    pub fn terminate(&self, processes: Vec<Process>) {
        self.signal_and_wait(&processes, &[Signal::TERM, Signal::CONT]);
        self.kill_now(processes);
    }

    /// Kills those of `processes` that are in the tree, and waits until they are gone.
    pub fn kill_now(&self, processes: Vec<Process>) {
        self.signal_and_wait(&processes, &[Signal::KILL]);
    }

    fn signal_and_wait(&self, processes: &[Process], signals: &[Signal]) {
        let inside: Vec<_> = processes
            .iter()
            .filter(|process| self.contains(**process))
            .collect();
        for process in &inside {
            for one in signals {
                signal(process.pid, *one);
            }
        }
        let began = Instant::now();
        while inside.iter().any(|process| process.is_alive()) && began.elapsed() < GRACE {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

/// Children first.
fn signal_below(keeper: i32, one: Signal) {
    for pid in descendants(keeper).into_iter().rev() {
        signal(pid, one);
    }
}

fn signal(pid: i32, signal: Signal) {
    if guest::is_guests(pid) {
        return guest::signal(pid, signal);
    }
    // It may have ended.
    let _ = Pid::from_raw(pid).map(|pid| rustix::process::kill_process(pid, signal));
}

/// Parents first, so that no shell sees its child stop. A whole group is stopped at once where it is sure to
/// lie inside, as one thread cannot outrun a fork bomb.
fn stop_below(keeper: i32, root: Process) {
    let own_session = stat(std::process::id().cast_signed()).map(|own| own.session);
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
        let mut pending = children(keeper);
        while let Some(stat) = pending.pop().map(stat) {
            let Some(stat) = stat else { continue };
            if Some(stat.session) != own_session {
                stop_group(stat.group);
            }
            signal(stat.process.pid, Signal::STOP);
            stopped.insert(stat.process);
            pending.extend(children(stat.process.pid));
        }
        if stopped.len() == known {
            return;
        }
    }
}

//! Processes, and where each one hangs in the agent's tree.

use std::collections::HashMap;
use std::sync::Arc;

#[cfg(target_os = "linux")]
pub use super::procfs::{children, parse_stat, stat};
#[cfg(not(target_os = "linux"))]
pub use super::ps::{children, stat};
use crate::policy::base_name;

/// A process id with its start time, which together are never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Process {
    pub pid: i32,
    pub(super) started: u64,
}

#[derive(Clone, Copy)]
pub struct Stat {
    pub process: Process,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    pub is_zombie: bool,
}

/// Tells cheaply whether the machine has more tasks than it had. Without `/proc` it never does.
pub struct TaskCounter(Option<std::fs::File>, Option<u64>);

impl TaskCounter {
    pub fn new() -> Self {
        Self(std::fs::File::open("/proc/loadavg").ok(), None)
    }

    /// Since the last call.
    pub fn gained(&mut self) -> u64 {
        let read = |file: &std::fs::File| {
            let mut line = [0; 128];
            let length = std::os::unix::fs::FileExt::read_at(file, &mut line, 0).ok()?;
            std::str::from_utf8(&line[..length]).ok()?.split(['/', ' ']).nth(4)?.parse::<u64>().ok()
        };
        let now = self.0.as_ref().and_then(read);
        std::mem::replace(&mut self.1, now).zip(now).map_or(0, |(before, now)| now.saturating_sub(before))
    }
}

/// A file of `/proc`, whose size says nothing, and whose reads are short only at its end.
pub fn read_all(file: std::os::fd::OwnedFd) -> rustix::io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(2048);
    loop {
        rustix::io::retry_on_intr(|| rustix::io::read(&file, rustix::buffer::spare_capacity(&mut bytes)))?;
        if bytes.len() < bytes.capacity() {
            return Ok(bytes);
        }
        bytes.reserve(bytes.len());
    }
}

pub fn numbered_entries(folder: &str) -> impl Iterator<Item = i32> + use<> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

pub fn descendants(pid: i32) -> Vec<i32> {
    let mut found = children(pid);
    let mut next = 0;
    while let Some(&parent) = found.get(next) {
        found.extend(children(parent));
        next += 1;
    }
    found
}

/// `pid` and its ancestors, nearest first.
pub fn ancestry(pid: i32) -> impl Iterator<Item = Stat> {
    const MAX_DEPTH: usize = 4096;
    // `successors` would read one ancestor ahead, and most callers stop at the first.
    let mut next = pid;
    std::iter::from_fn(move || stat(next).inspect(|found| next = found.parent)).take(MAX_DEPTH)
}

impl Process {
    /// For what is at work in a sandbox whose processes are not seen.
    pub(super) fn stand_in(number: u32) -> Self {
        Self { pid: 0, started: number.into() }
    }
    pub fn is_alive(self) -> bool {
        stat(self.pid).is_some_and(|stat| stat.process == self && !stat.is_zombie)
    }
}

/// Who is behind a request.
#[derive(Debug, Clone)]
pub struct Origin {
    pub process: Process,
    /// The child of the agent that it descends from. None for the agent itself, and for a shell that is
    /// typed into, whose children start branches too.
    pub(super) branch: Option<Process>,
    pub(super) argv: Arc<[String]>,
    pub(super) reader: crate::lineage::Reader,
    /// The process that ran `argv`.
    pub(super) runner: Option<i32>,
    /// Whether it runs, or descends from, a command that the gate has passed.
    pub(super) judged: bool,
    /// Whether it is, or descends from, a shell that is typed into.
    pub(super) typed: bool,
}

impl Origin {
    pub(super) fn new(process: Process) -> Self {
        let (branch, argv, reader, runner, judged, typed) = Default::default();
        Self { process, branch, argv, reader, runner, judged, typed }
    }
    pub(super) fn is_agent(&self) -> bool {
        self.branch.is_none() && !self.typed
    }

    pub fn program(&self) -> String {
        self.argv.first().map_or("?", |program| base_name(program)).into()
    }

    /// Whether its command line mentions this file, as opposed to coming across it.
    pub(super) fn names(&self, path: &std::path::Path) -> bool {
        self.argv.iter().skip(1).any(|word| std::path::Path::new(word).file_name() == path.file_name())
    }
}

#[derive(Default)]
pub(super) struct Table {
    keeper: i32,
    root: Option<Process>,
    known: HashMap<Process, Origin>,
    /// How many programs the root process has run, the launched one included.
    pub root_execs: u32,
    size_after_pruning: usize,
}

impl Table {
    pub fn plant(&mut self, keeper: i32, root: Process) {
        (self.keeper, self.root) = (keeper, Some(root));
        self.insert(Origin::new(root));
    }

    pub fn is_root(&self, process: Process) -> bool {
        self.root == Some(process)
    }

    pub fn is_root_a_shell(&self) -> bool {
        self.root
            .and_then(|root| self.known.get(&root))
            .is_some_and(|root| root.reader == crate::lineage::Reader::Shell)
    }

    pub fn insert(&mut self, origin: Origin) {
        self.known.insert(origin.process, origin);
    }

    pub fn origin(&mut self, process: Process) -> Origin {
        self.origin_below(process, || Some(stat(process.pid)?.parent))
    }

    /// Forks are not trapped, so a new process takes after its nearest known ancestor.
    pub fn origin_below(&mut self, process: Process, parent: impl FnOnce() -> Option<i32>) -> Origin {
        if let Some(origin) = self.known.get(&process) {
            return origin.clone();
        }
        // An orphan whose trail is lost must not pass for the agent's own.
        let mut origin = Origin { branch: Some(process), typed: true, ..Origin::new(process) };
        for ancestor in
            parent().into_iter().flat_map(ancestry).take_while(|stat| stat.process.pid != self.keeper)
        {
            if let Some(known) = self.known.get(&ancestor.process) {
                origin = Origin { process, branch: known.branch.or(origin.branch), ..known.clone() };
                break;
            }
            origin.branch = Some(ancestor.process);
        }
        self.insert(origin.clone());
        origin
    }

    /// Forgets dead processes once there are many. Returns the branches that are left.
    pub fn prune(&mut self) -> Option<std::collections::HashSet<Process>> {
        (self.known.len() > 2 * self.size_after_pruning + 1024).then(|| {
            self.known.retain(|process, _| process.is_alive());
            self.size_after_pruning = self.known.len();
            self.known.values().filter_map(|origin| origin.branch).collect()
        })
    }
}

//! The processes of this session's virtual machine, as its guest reports them. They get ids above any of the host's,
//! and hang below the keeper, so the rest of chiton treats them as it does any others.
//!
//! The reports are not trusted. They only say whose an effect is.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, OnceLock};

use rustix::process::Signal;
use serde::{Deserialize, Serialize};

use super::{Process, Stat, Writer};
use crate::os::FileId;
use crate::sync::lock;

/// No pid is as high, on either side.
const PID_LIMIT: i32 = 1 << 22;
const FIRST_ID: i32 = 10_000_000;
const MAX_PROCESSES: usize = 1 << 16;

/// The launched command, whose pid is not known before the machine has started.
pub const COMMAND: Process = Process {
    pid: FIRST_ID,
    started: 0,
};
/// Whatever the guest could not name.
pub const UNKNOWN: Process = Process {
    pid: FIRST_ID + PID_LIMIT,
    started: 0,
};

/// By the guest's own pids.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub pid: i32,
    pub parent: i32,
}

#[derive(Default)]
struct Table {
    /// The guest's pid of `COMMAND`.
    command: i32,
    keeper: i32,
    /// The parent of each, by their ids.
    parents: HashMap<i32, i32>,
    /// What chiton holds open for the guest to write, by handle.
    writers: HashMap<u64, Writer>,
}

type Signaller = Box<dyn Fn(i32, Signal) + Send + Sync>;

static TABLE: LazyLock<Mutex<Table>> = LazyLock::new(Mutex::default);
static SIGNALLER: OnceLock<Signaller> = OnceLock::new();

impl Table {
    fn id_of(&self, pid: i32) -> i32 {
        match pid {
            2..PID_LIMIT if pid == self.command => COMMAND.pid,
            2..PID_LIMIT => FIRST_ID + pid,
            _ => self.keeper,
        }
    }
}

pub fn is_guests(id: i32) -> bool {
    id >= FIRST_ID
}

/// `signal` takes the guest's pids.
pub fn begin(keeper: i32, signal: impl Fn(i32, Signal) + Send + Sync + 'static) {
    let mut table = lock(&TABLE);
    table.keeper = keeper;
    table.parents.insert(COMMAND.pid, keeper);
    SIGNALLER.get_or_init(|| Box::new(signal));
}

pub fn set_command(pid: i32) {
    lock(&TABLE).command = pid;
}

/// Returns the first.
pub fn add(members: &[Member]) -> Process {
    let mut table = lock(&TABLE);
    for member in members {
        let (id, parent) = (table.id_of(member.pid), table.id_of(member.parent));
        if is_guests(id) && table.parents.len() < MAX_PROCESSES {
            table.parents.insert(id, parent);
        }
    }
    let first = members.first().map(|member| table.id_of(member.pid));
    first
        .filter(|id| is_guests(*id))
        .map_or(UNKNOWN, |pid| Process { pid, started: 0 })
}

pub fn remove(pids: &[i32]) {
    let mut table = lock(&TABLE);
    for pid in pids {
        let id = table.id_of(*pid);
        table.parents.remove(&id);
    }
}

pub fn ids() -> Vec<i32> {
    lock(&TABLE).parents.keys().copied().collect()
}

pub(super) fn stat(id: i32) -> Option<Stat> {
    let table = lock(&TABLE);
    let parent = *table.parents.get(&id)?;
    let is_orphan = !table.parents.contains_key(&parent);
    Some(Stat {
        process: Process {
            pid: id,
            started: 0,
        },
        parent: if is_orphan { table.keeper } else { parent },
        group: id,
        session: id,
        is_zombie: false,
    })
}

pub(super) fn children(id: i32) -> Vec<i32> {
    let table = lock(&TABLE);
    let children = table.parents.iter().filter(|(_, parent)| **parent == id);
    children.map(|(child, _)| *child).collect()
}

pub(super) fn signal(id: i32, signal: Signal) {
    let pid = if id == COMMAND.pid {
        lock(&TABLE).command
    } else {
        id - FIRST_ID
    };
    if let Some(send) = SIGNALLER.get() {
        send(pid, signal);
    }
}

pub fn add_writer(handle: u64, writer: Writer) {
    lock(&TABLE).writers.insert(handle, writer);
}

pub fn remove_writer(handle: u64) {
    lock(&TABLE).writers.remove(&handle);
}

/// Who opened `file`. Once that process has ended, some other has its descriptor, and the command stands for it.
pub(super) fn writers_of(file: FileId) -> Vec<Writer> {
    let table = lock(&TABLE);
    let mut writers: Vec<_> = table
        .writers
        .values()
        .filter(|writer| writer.file == file)
        .cloned()
        .collect();
    for writer in &mut writers {
        if !table.parents.contains_key(&writer.process.pid) {
            writer.process = COMMAND;
        }
    }
    writers
}

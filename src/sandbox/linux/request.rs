//! One trapped system call.
//!
//! The *target* is the sandboxed thread that made the call. Its other threads can change its memory at
//! any time, so a handler copies each argument once and acts only on the copy.

use std::ops::Deref;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;

use rustix::io::{Errno, Result};

use super::caller::PathAt;
use super::supervisor::Supervisor;
use super::sys;
use super::task::{Task, read_string};
use crate::sync::lock;

const MAX_CACHED_TASKS: usize = 128;

/// A trapped call. It dereferences to the supervisor, whose state every handler needs.
pub struct Request<'a> {
    supervisor: &'a Supervisor,
    pub id: u64,
    pub call: libc::c_long,
    pub args: [u64; 6],
    pub task: Arc<Task>,
}

impl Deref for Request<'_> {
    type Target = Supervisor;

    fn deref(&self) -> &Supervisor {
        self.supervisor
    }
}

impl<'a> Request<'a> {
    pub fn new(supervisor: &'a Supervisor, notice: libc::seccomp_notif) -> Result<Self> {
        Ok(Self {
            supervisor,
            id: notice.id,
            call: notice.data.nr.into(),
            args: notice.data.args,
            task: find_task(supervisor, &notice)?,
        })
    }

    /// Call after reading anything by pid. If the target still waits, its pid was not reused meanwhile.
    pub fn confirm_target(&self) -> Result<()> {
        if self.listener.is_waiting(self.id) {
            Ok(())
        } else {
            Err(Errno::SRCH)
        }
    }

    /// Copies a C string out of the target's memory.
    pub fn string(&self, address: u64, limit: usize) -> Result<Vec<u8>> {
        let text = read_string(self.task.tid, address, limit)?;
        self.confirm_target()?;
        Ok(text)
    }

    pub fn path_at(&self, folder: i32, address: u64) -> Result<PathAt> {
        let path = self.string(address, libc::PATH_MAX as usize)?;
        Ok(PathAt::new(folder, path))
    }

    /// Copies exactly `length` bytes out of the target's memory.
    pub fn bytes(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        if length > 0 && sys::read_memory(self.task.tid, address, &mut bytes)? != length {
            return Err(Errno::FAULT);
        }
        self.confirm_target()?;
        Ok(bytes)
    }

    /// Gives the target a copy of `file`, at the number that `find_free` picks, if it picks one.
    pub fn inject_at_free_number(
        &self,
        file: BorrowedFd,
        close_on_exec: bool,
        find_free: impl FnOnce() -> Option<u32>,
    ) -> Option<RawFd> {
        // The kernel replaces what is at the number, so two threads of the target must not be given the same.
        let _numbering = lock(&self.numbering);
        let number = find_free()?;
        self.listener
            .inject_at(self.id, file, Some(number), close_on_exec)
            .ok()
    }
}

/// The thread that made a call, from the cache or else from `/proc`.
fn find_task(supervisor: &Supervisor, notice: &libc::seccomp_notif) -> Result<Arc<Task>> {
    let tid = notice.pid.cast_signed();
    let cached = lock(&supervisor.tasks).get(&tid).cloned();
    if let Some(task) = cached
        && task.is_live()
    {
        return Ok(task);
    }
    let (task, stat) = Task::open(tid)?;
    if !supervisor.listener.is_waiting(notice.id) {
        return Err(Errno::SRCH);
    }
    supervisor.gate.context.origins.meet(stat);
    let task = Arc::new(task);
    let mut tasks = lock(&supervisor.tasks);
    if tasks.len() == MAX_CACHED_TASKS {
        tasks.clear();
    }
    tasks.insert(tid, task.clone());
    Ok(task)
}

//! One trapped system call, and the supervisor's reply to it.
//!
//! The *target* is the sandboxed thread that made the call. Its other threads can change its memory at
//! any time, so a handler copies each argument once and acts only on the copy.

use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, RwLock};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

use super::supervisor::Supervisor;
use super::sys::{self, Listener};
use super::task::{Task, read_string};
use crate::calls::Origin;
use crate::event::Access;
use crate::gate::Refusal;
use crate::gate::{Admission, Intent, TreeLock};
use crate::os::link_to;
use crate::policy::Zone;
use crate::sync::lock;

const MAX_CACHED_TASKS: usize = 128;

/// Held for reading while the supervisor still has its own copy of a file that it gave to a target.
static HANDING_OVER: RwLock<()> = RwLock::new(());

/// Waits until the supervisor has closed its copies of the files that it handed over.
///
/// Otherwise a program that was just written and closed could still have a writer, and fail to run.
pub fn await_handovers() {
    drop(HANDING_OVER.write());
}

pub enum Reply {
    /// The kernel runs the call, and reads its pointer arguments afresh. This is safe only if
    /// Landlock limits the call anyway, or if the decision rests on registers alone.
    Continue,
    /// The call returns this.
    Value(i64),
    /// The call returns a new descriptor for this file.
    File { file: OwnedFd, close_on_exec: bool },
    /// The handler has already replied.
    Sent,
}

impl Reply {
    pub const DONE: Self = Self::Value(0);

    pub fn send(reply: Result<Self>, listener: &Listener, id: u64) {
        let (value, flags) = match reply {
            Ok(Self::Sent) => return,
            Ok(Self::Continue) => (Ok(0), libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Ok(Self::Value(value)) => (Ok(value), 0),
            Ok(Self::File {
                file,
                close_on_exec,
            }) => {
                let _handing_over = HANDING_OVER.read();
                let sent = listener.respond_with(id, file.as_fd(), close_on_exec);
                drop(file);
                let Err(errno) = sent else { return };
                (Err(errno), 0)
            }
            Err(errno) => (Err(errno), 0),
        };
        let error = value.err().map_or(0, |errno| -errno.raw_os_error());
        listener.respond(libc::seccomp_notif_resp {
            id,
            val: value.unwrap_or(0),
            error,
            flags,
        });
    }
}

/// Makes `file` the result of an open with these flags.
pub fn hand_over(file: OwnedFd, flags: OFlags) -> Reply {
    Reply::File {
        file,
        close_on_exec: flags.contains(OFlags::CLOEXEC),
    }
}

pub fn errno_of(refusal: Refusal) -> Errno {
    match refusal {
        Refusal::Denied(_) | Refusal::DoneOutside => Errno::ACCESS,
        Refusal::Missing => Errno::NOENT,
    }
}

/// A path argument, and the descriptor that it is relative to.
pub struct PathAt {
    pub folder: i32,
    pub path: Vec<u8>,
    /// Only `openat2` has these.
    pub limits: ResolveFlags,
}

impl PathAt {
    pub fn new(folder: i32, path: Vec<u8>) -> Self {
        Self {
            folder,
            path,
            limits: ResolveFlags::empty(),
        }
    }
}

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
    fn confirm_target(&self) -> Result<()> {
        if self.listener.is_waiting(self.id) {
            Ok(())
        } else {
            Err(Errno::SRCH)
        }
    }

    pub fn origin(&self) -> Origin {
        self.gate.context.origins.of(self.task.process)
    }

    /// Whether the target still wants an answer. An ask is withdrawn once it does not.
    pub fn is_waiting(&self) -> bool {
        self.listener.is_waiting(self.id) && self.task.is_patient()
    }

    /// Records a refusal that no approval could change, and returns the error for it.
    pub fn block(&self, access: Access, reason: &str) -> Errno {
        self.gate.blocked(&self.origin(), access, reason);
        Errno::ACCESS
    }

    /// Asks the gate whether these changes may go ahead.
    ///
    /// `None` means that the lock was released to ask the user, so the paths must be resolved again.
    pub fn admit<'t>(
        &self,
        tree: TreeLock<'t>,
        intents: &[Intent],
    ) -> Result<Option<TreeLock<'t>>> {
        match tree
            .admit(&self.origin(), intents, &|| self.is_waiting())
            .map_err(errno_of)?
        {
            Admission::Go(tree) => Ok(Some(tree)),
            Admission::Again => Ok(None),
        }
    }

    pub fn is_writable_zone(&self, path: &Path) -> bool {
        self.gate.policy.files.zone(path) != Zone::Outside || self.gate.temp.contains(path)
    }

    /// Fails early on what the user could not write either, as there is no point in asking about it.
    pub fn check_permission(&self, handle: &OwnedFd, path: &Path) -> Result<()> {
        if self.is_writable_zone(path) {
            Ok(())
        } else {
            rustix::fs::access(link_to(handle), rustix::fs::Access::WRITE_OK)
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

    /// The mode for a new entry of `folder`. A default ACL takes the place of the umask.
    pub fn creation_mode(&self, mode: u32, folder: &OwnedFd) -> Result<Mode> {
        let has_acl = || {
            let acl =
                rustix::fs::getxattr(link_to(folder), "system.posix_acl_default", &mut [0_u8; 0]);
            acl.is_ok_and(|size| size > 0)
        };
        let mut mask = self.task.umask()?;
        if mode & mask != 0 && has_acl() {
            mask = 0;
        }
        Ok(Mode::from_raw_mode(mode & 0o7777 & !mask))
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

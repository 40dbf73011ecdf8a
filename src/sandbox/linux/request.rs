//! One trapped call: its task, its arguments copied once, and its reply.

use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, RwLock};

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};

use super::supervisor::Supervisor;
use super::sys::{self, Listener};
use super::task::{Task, read_string};
use crate::event::Access;
use crate::gate::{Admission, Intent, Tree};
use crate::gate::{Origin, Refusal};
use crate::os::link_to;
use crate::policy::Zone;
use crate::sync::lock;

const MAX_CACHED_TASKS: usize = 128;

/// Held while the supervisor still has its copy of a file that a target has been given.
static HANDING_OVER: RwLock<()> = RwLock::new(());

/// Until then, a file that a program has written and closed still has a writer, and cannot be run.
pub fn await_handovers() {
    drop(HANDING_OVER.write());
}

pub enum Reply {
    /// The kernel runs the call, and reads its pointer arguments afresh. Only where Landlock bounds
    /// the call, or where the decision rests on registers alone.
    Continue,
    Value(i64),
    File {
        file: OwnedFd,
        close_on_exec: bool,
    },
    /// The handler has replied.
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
}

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
        let tid = notice.pid.cast_signed();
        let cached = lock(&supervisor.tasks).get(&tid).cloned();
        let task = match cached.filter(|task| task.is_live()) {
            Some(task) => task,
            None => {
                let (task, stat) = Task::open(tid)?;
                supervisor
                    .listener
                    .is_waiting(notice.id)
                    .then(|| supervisor.gate.meet(stat))
                    .ok_or(Errno::SRCH)?;
                let task = Arc::new(task);
                let mut tasks = lock(&supervisor.tasks);
                if tasks.len() == MAX_CACHED_TASKS {
                    tasks.clear();
                }
                tasks.insert(tid, task.clone());
                task
            }
        };
        let request = Self {
            supervisor,
            id: notice.id,
            call: notice.data.nr.into(),
            args: notice.data.args,
            task,
        };
        request.confirmed(()).map(|()| request)
    }

    /// What was read by pid counts only if the task was still there afterwards.
    fn confirmed<T>(&self, value: T) -> Result<T> {
        self.listener
            .is_waiting(self.id)
            .then_some(value)
            .ok_or(Errno::SRCH)
    }

    pub fn origin(&self) -> Origin {
        self.gate.origin(self.task.process)
    }

    pub fn is_waiting(&self) -> bool {
        self.listener.is_waiting(self.id) && self.task.is_patient()
    }

    pub fn block(&self, access: Access, reason: &str) -> Errno {
        self.gate.blocked(&self.origin(), access, reason);
        Errno::ACCESS
    }

    /// None means that the user was asked, and that the paths have to be resolved again.
    pub fn admit<'t>(&self, tree: Tree<'t>, intents: &[Intent]) -> Result<Option<Tree<'t>>> {
        match tree
            .admit(&self.origin(), intents, &|| self.is_waiting())
            .map_err(errno_of)?
        {
            Admission::Go(tree) => Ok(Some(tree)),
            Admission::Again => Ok(None),
        }
    }

    pub fn is_writable_zone(&self, path: &Path) -> bool {
        self.gate.policy.files.zone(path) != Zone::Outside || self.gate.is_temp(path)
    }

    /// What the user could not write either is no reason to ask.
    pub fn check_permission(&self, handle: &OwnedFd, path: &Path) -> Result<()> {
        if self.is_writable_zone(path) {
            Ok(())
        } else {
            rustix::fs::access(link_to(handle), rustix::fs::Access::WRITE_OK)
        }
    }

    pub fn string(&self, address: u64, limit: usize) -> Result<Vec<u8>> {
        self.confirmed(read_string(self.task.tid, address, limit)?)
    }

    pub fn path_at(&self, folder: i32, address: u64) -> Result<PathAt> {
        Ok(PathAt {
            folder,
            path: self.string(address, libc::PATH_MAX as usize)?,
        })
    }

    pub fn bytes(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        if length == 0 || sys::read_memory(self.task.tid, address, &mut bytes)? == length {
            self.confirmed(bytes)
        } else {
            Err(Errno::FAULT)
        }
    }

    /// The mode for a new entry of `folder`. A default ACL takes the place of the umask.
    pub fn masked(&self, mode: u32, folder: &OwnedFd) -> Result<Mode> {
        let acl = rustix::fs::getxattr(link_to(folder), "system.posix_acl_default", &mut [0_u8; 0]);
        let mask = if acl.is_ok_and(|size| size > 0) {
            0
        } else {
            self.task.umask()?
        };
        Ok(Mode::from_raw_mode(mode & 0o7777 & !mask))
    }
}

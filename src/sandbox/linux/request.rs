//! One trapped call: its task, its arguments copied once, and its reply.

use std::ffi::OsString;
use std::ops::Deref;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock, RwLock};

use rustix::fs::{Access, AtFlags, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::path::DecInt;

use super::supervisor::Supervisor;
use super::sys::{self, Listener};
use crate::gate::{Origin, Refusal};
use crate::process::{self, Process};
use crate::sync::lock;

const MAX_CACHED_TASKS: usize = 128;
const PAGE: u64 = 4096;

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

pub fn errno_of(refusal: Refusal) -> Errno {
    match refusal {
        Refusal::Denied(_) | Refusal::DoneOutside => Errno::ACCESS,
        Refusal::Missing => Errno::NOENT,
    }
}

/// A thread of a sandboxed process.
pub struct Task {
    pub tid: i32,
    pub process: Process,
    /// Its folder in `/proc`, which goes stale with the thread and never passes to another.
    pub folder: OwnedFd,
    /// The folder of its descriptors, in there.
    descriptors: OnceLock<OwnedFd>,
}

impl Task {
    pub fn open(tid: i32) -> Result<(Self, process::Stat)> {
        let folder = rustix::fs::open(
            format!("/proc/{tid}"),
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
        )?;
        let stat = match process::parse_stat(tid, &read(&folder, "stat")?) {
            Some((own, true)) => Some(own),
            _ => field(&read(&folder, "status")?, "Tgid", 10)
                .and_then(|group| process::stat(group as i32)),
        };
        let stat = stat.ok_or(Errno::SRCH)?;
        Ok((
            Self {
                tid,
                process: stat.process,
                folder,
                descriptors: OnceLock::new(),
            },
            stat,
        ))
    }

    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        read(&self.folder, name)
    }

    pub fn umask(&self) -> Result<u32> {
        field(&self.read("status")?, "Umask", 8)
            .map(|mask| mask as u32)
            .ok_or(Errno::SRCH)
    }

    /// False once it has died, or has been sent a signal that asks it to stop, as Ctrl+C is.
    pub fn is_patient(&self) -> bool {
        let impatient: u64 = [libc::SIGHUP, libc::SIGINT, libc::SIGKILL, libc::SIGTERM]
            .iter()
            .map(|n| 1 << (n - 1))
            .sum();
        let Ok(status) = self.read("status") else {
            return false;
        };
        let mask = |name| field(&status, name, 16).unwrap_or(0);
        let pending = (mask("SigPnd") | mask("ShdPnd")) & !mask("SigBlk") & !mask("SigIgn");
        pending & impatient == 0 && self.process.is_alive()
    }

    pub fn is_live(&self) -> bool {
        rustix::fs::accessat(&self.folder, "stat", Access::EXISTS, AtFlags::empty()).is_ok()
    }

    /// Of the link in its folder to one of its descriptors.
    pub fn link_name(fd: i32) -> String {
        if fd == libc::AT_FDCWD {
            "cwd".into()
        } else {
            format!("fd/{fd}")
        }
    }

    pub fn link(&self, name: &str) -> Result<PathBuf> {
        read_link(&self.folder, name)
    }

    /// Where one of its descriptors leads. A search asks this for every file.
    pub fn path_of(&self, fd: i32) -> Result<PathBuf> {
        if fd == libc::AT_FDCWD {
            return self.link("cwd");
        }
        let open = || {
            rustix::fs::openat(
                &self.folder,
                "fd",
                OFlags::PATH | OFlags::CLOEXEC,
                Mode::empty(),
            )
        };
        let descriptors = match self.descriptors.get() {
            Some(descriptors) => descriptors,
            None => open().map(|opened| self.descriptors.get_or_init(|| opened))?,
        };
        read_link(descriptors, DecInt::new(fd))
    }
}

pub fn read_link(folder: impl AsFd, name: impl rustix::path::Arg) -> Result<PathBuf> {
    Ok(OsString::from_vec(rustix::fs::readlinkat(folder, name, Vec::new())?.into_bytes()).into())
}

/// The bytes up to a NUL. Fails with ENAMETOOLONG if there are `limit` or more.
pub fn read_string(tid: i32, mut address: u64, limit: usize) -> Result<Vec<u8>> {
    let mut text = Vec::new();
    let mut chunk = [0; 512];
    while text.len() < limit {
        // The next page may not be mapped.
        let room = chunk.len().min((PAGE - address % PAGE) as usize);
        let length = sys::read_memory(tid, address, &mut chunk[..room])?;
        let end = memchr::memchr(0, &chunk[..length]);
        text.extend(&chunk[..end.unwrap_or(length)]);
        if end.is_some() && text.len() < limit {
            return Ok(text);
        }
        address = address
            .checked_add(length as u64)
            .filter(|_| length > 0)
            .ok_or(Errno::FAULT)?;
    }
    Err(Errno::NAMETOOLONG)
}

fn read(folder: &OwnedFd, name: &str) -> Result<Vec<u8>> {
    let file = rustix::fs::openat(
        folder,
        name,
        OFlags::RDONLY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    process::read_all(file)
}

/// A number from a `/proc` file of `Name: value` lines.
pub fn field(text: &[u8], name: &str, radix: u32) -> Option<u64> {
    let value = text
        .split(|byte| *byte == b'\n')
        .find_map(|line| line.strip_prefix(name.as_bytes())?.strip_prefix(b":"))?;
    u64::from_str_radix(std::str::from_utf8(value).ok()?.trim(), radix).ok()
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
        let acl = rustix::fs::getxattr(
            super::resolve::link_to(folder),
            "system.posix_acl_default",
            &mut [0_u8; 0],
        );
        let mask = if acl.is_ok_and(|size| size > 0) {
            0
        } else {
            self.task.umask()?
        };
        Ok(Mode::from_raw_mode(mode & 0o7777 & !mask))
    }
}

//! Calls that act on another process by number. They may reach only what is inside the sandbox.

use rustix::io::{Errno, Result};

use super::request::{Reply, Request, field};
use super::sys;
use crate::event::Access;
use crate::process::{self, numbered_entries};
use crate::sync::lock;

impl Request<'_> {
    fn outside(&self, what: String) -> Errno {
        self.block(Access::Other { what }, "it is outside the sandbox");
        Errno::PERM
    }

    /// The members of a process group: those inside the sandbox, then the others.
    fn group(&self, group: i32) -> (Vec<i32>, Vec<i32>) {
        let members = numbered_entries("/proc")
            .filter(|pid| process::stat(*pid).is_some_and(|stat| stat.group == group));
        members.partition(|pid| self.contains(*pid))
    }

    /// `pid` is in a register, so the kernel may go on. A negative one is a group, and 0 the caller.
    pub fn only_inside(&self, pid: i32) -> Result<Reply> {
        match pid {
            0 => Ok(Reply::Continue),
            ..0 if self.group(pid.wrapping_neg()).1.is_empty() => Ok(Reply::Continue),
            1.. if pid == self.task.process.pid || self.contains(pid) => Ok(Reply::Continue),
            1.. if process::stat(pid).is_none() => Err(Errno::SRCH),
            _ => Err(self.outside(format!("act on process {pid}"))),
        }
    }

    /// `scope` is 0 for a process, 1 for a group and 2 for a user.
    pub fn reprioritize(&self, scope: i32, who: i32) -> Result<Reply> {
        match (scope, who) {
            (0, 0..) => self.only_inside(who),
            (1, 1..) => self.only_inside(-who),
            (1, 0) => self.only_inside(
                -process::stat(self.task.process.pid)
                    .ok_or(Errno::SRCH)?
                    .group,
            ),
            _ => Err(Errno::PERM),
        }
    }

    pub fn kill(&self, pid: i32, signal: i32) -> Result<Reply> {
        let own = self.task.process.pid;
        let (inside, outside) = match pid {
            1.. => return self.only_inside(pid),
            -1 => (
                process::descendants(self.keeper)
                    .into_iter()
                    .filter(|pid| *pid != own)
                    .collect(),
                vec![1],
            ),
            0 => self.group(process::stat(own).ok_or(Errno::SRCH)?.group),
            _ => self.group(pid.wrapping_neg()),
        };
        // A process can move to another group, so the caller's own cannot be left to the kernel.
        match (inside.is_empty(), outside.is_empty()) {
            (true, true) => Err(Errno::SRCH),
            (false, true) if pid != 0 => Ok(Reply::Continue),
            (true, false) => {
                Err(self.outside(format!("signal process group {}", pid.unsigned_abs())))
            }
            _ => inside
                .into_iter()
                .map(|member| sys::kill(member, signal))
                .fold(Err(Errno::SRCH), Result::or)
                .map(|()| Reply::DONE),
        }
    }

    /// The descriptor could be swapped after a check, so the supervisor sends the signal.
    pub fn signal_by_descriptor(&self, fd: i32, signal: i32) -> Result<Reply> {
        let info = self
            .task
            .read(&format!("fdinfo/{fd}"))
            .or(Err(Errno::BADF))?;
        let named = || {
            super::resolve::proc_owner(
                &super::resolve::Object::new(self.descriptor(fd).ok()?)
                    .ok()?
                    .path,
            )
        };
        let pid = field(&info, "Pid", 10)
            .map(|pid| pid as i32)
            .or_else(named)
            .filter(|pid| *pid > 0);
        let is_pidfd = info.windows(5).any(|window| window == b"\nPid:");
        let pid = pid.ok_or(if is_pidfd { Errno::SRCH } else { Errno::BADF })?;
        self.only_inside(pid)
            .and_then(|_| sys::kill(pid, signal))
            .map(|()| Reply::DONE)
    }

    /// Only by making an object itself does the session come to own one.
    pub fn get_ipc_object(&self, flags_index: usize) -> Result<Reply> {
        let args = [self.args[0], self.args[1], self.args[2]];
        let flags = args[flags_index] as i32;
        let with = |flags: i32| {
            let mut args = args;
            args[flags_index] = flags as u64;
            sys::get_ipc_object(self.call, args)
        };
        let mut owned = lock(&self.ipc_objects);
        if args[0] as i32 == libc::IPC_PRIVATE || flags & libc::IPC_CREAT != 0 {
            match with(flags | libc::IPC_EXCL) {
                Err(Errno::EXIST) if flags & libc::IPC_EXCL == 0 => {}
                made => {
                    return made
                        .inspect(|id| _ = owned.insert((self.call, *id as i32)))
                        .map(Reply::Value);
                }
            }
        }
        let id = with(flags & !libc::IPC_CREAT)?;
        owned
            .contains(&(self.call, id as i32))
            .then_some(Reply::Value(id))
            .ok_or(Errno::ACCESS)
    }

    pub fn use_ipc_object(&self, made_by: libc::c_long) -> Result<Reply> {
        lock(&self.ipc_objects)
            .contains(&(made_by, self.args[0] as i32))
            .then_some(Reply::Continue)
            .ok_or(Errno::ACCESS)
    }
}

//! Calls that act on another process by number. They may reach only what is inside the sandbox.

use rustix::io::{Errno, Result};

use super::object::{Object, proc_owner};
use super::request::{Reply, Request};
use super::sys;
use super::task::field;
use crate::event::Access;
use crate::process::{self, numbered_entries};

fn block_outside(request: &Request, what: String) -> Errno {
    request.block(Access::Other { what }, "it is outside the sandbox");
    Errno::PERM
}

/// The members of a process group: those inside the sandbox, then the others.
fn group_members(request: &Request, group: i32) -> (Vec<i32>, Vec<i32>) {
    let members = numbered_entries("/proc")
        .filter(|pid| process::stat(*pid).is_some_and(|stat| stat.group == group));
    members.partition(|pid| request.contains(*pid))
}

/// `pid` is in a register, so the kernel may go on. A negative one is a group, and 0 the caller.
pub fn only_inside(request: &Request, pid: i32) -> Result<Reply> {
    match pid {
        0 => Ok(Reply::Continue),
        ..0 if group_members(request, pid.wrapping_neg()).1.is_empty() => Ok(Reply::Continue),
        1.. if pid == request.task.process.pid || request.contains(pid) => Ok(Reply::Continue),
        1.. if process::stat(pid).is_none() => Err(Errno::SRCH),
        _ => Err(block_outside(request, format!("act on process {pid}"))),
    }
}

/// `scope` is 0 for a process, 1 for a group and 2 for a user.
pub fn reprioritize(request: &Request, scope: i32, who: i32) -> Result<Reply> {
    match (scope, who) {
        (0, 0..) => only_inside(request, who),
        (1, 1..) => only_inside(request, -who),
        (1, 0) => only_inside(
            request,
            -process::stat(request.task.process.pid)
                .ok_or(Errno::SRCH)?
                .group,
        ),
        _ => Err(Errno::PERM),
    }
}

pub fn kill(request: &Request, pid: i32, signal: i32) -> Result<Reply> {
    let own = request.task.process.pid;
    let (inside, outside) = match pid {
        1.. => return only_inside(request, pid),
        -1 => (
            process::descendants(request.keeper)
                .into_iter()
                .filter(|pid| *pid != own)
                .collect(),
            vec![1],
        ),
        0 => group_members(request, process::stat(own).ok_or(Errno::SRCH)?.group),
        _ => group_members(request, pid.wrapping_neg()),
    };
    // A process can move to another group, so the caller's own cannot be left to the kernel.
    match (inside.is_empty(), outside.is_empty()) {
        (true, true) => Err(Errno::SRCH),
        (false, true) if pid != 0 => Ok(Reply::Continue),
        (true, false) => Err(block_outside(
            request,
            format!("signal process group {}", pid.unsigned_abs()),
        )),
        _ => inside
            .into_iter()
            .map(|member| sys::kill(member, signal))
            .fold(Err(Errno::SRCH), Result::or)
            .map(|()| Reply::DONE),
    }
}

/// The descriptor could be swapped after a check, so the supervisor sends the signal.
pub fn signal_by_descriptor(request: &Request, fd: i32, signal: i32) -> Result<Reply> {
    let info = request
        .task
        .read(&format!("fdinfo/{fd}"))
        .or(Err(Errno::BADF))?;
    let named = || proc_owner(&Object::new(request.descriptor(fd).ok()?).ok()?.path);
    let pid = field(&info, "Pid", 10)
        .map(|pid| pid as i32)
        .or_else(named)
        .filter(|pid| *pid > 0);
    let is_pidfd = info.windows(5).any(|window| window == b"\nPid:");
    let pid = pid.ok_or(if is_pidfd { Errno::SRCH } else { Errno::BADF })?;
    only_inside(request, pid)
        .and_then(|_| sys::kill(pid, signal))
        .map(|()| Reply::DONE)
}

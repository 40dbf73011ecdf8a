//! Calls that act on another process by its id. They may reach only processes inside the sandbox.

use std::fs::File;
use std::io::Write;

use rustix::io::{Errno, Result};

use super::caller::{Caller, Reply};
use super::exec::stderr_of;
use super::object::{Object, proc_owner};
use super::request::Request;
use super::sys;
use super::task::field;
use crate::event::text::visible;
use crate::event::{Access, CallId};
use crate::process::{self, numbered_entries};

fn block_outside(request: &Request, what: String) -> Errno {
    request.block(Access::Other { what }, "it is outside the sandbox");
    Errno::PERM
}

/// The processes that a call would reach, by whether they are in the sandbox.
struct Members {
    inside: Vec<i32>,
    outside: Vec<i32>,
}

fn group_members(request: &Request, group: i32) -> Members {
    let (inside, outside) = numbered_entries("/proc")
        .filter(|pid| process::stat(*pid).is_some_and(|stat| stat.group == group))
        .partition(|pid| request.contains(*pid));
    Members { inside, outside }
}

fn own_group(request: &Request) -> Result<i32> {
    let stat = process::stat(request.task.process.pid).ok_or(Errno::SRCH)?;
    Ok(stat.group)
}

/// Lets a call go on if `pid` is inside the sandbox. A negative one is a group, and 0 the caller.
///
/// The kernel may run the call itself, because `pid` is in a register and cannot be swapped.
pub fn check_target(request: &Request, pid: i32) -> Result<Reply> {
    match pid {
        0 => Ok(Reply::Continue),
        ..0 if group_members(request, pid.wrapping_neg())
            .outside
            .is_empty() =>
        {
            Ok(Reply::Continue)
        }
        1.. if pid == request.task.process.pid || request.contains(pid) => Ok(Reply::Continue),
        1.. if process::stat(pid).is_none() => Err(Errno::SRCH),
        _ => Err(block_outside(request, format!("act on process {pid}"))),
    }
}

/// `scope` is 0 for a process, 1 for a group and 2 for a user.
pub fn reprioritize(request: &Request, scope: i32, who: i32) -> Result<Reply> {
    match (scope, who) {
        (0, 0..) => check_target(request, who),
        (1, 1..) => check_target(request, -who),
        (1, 0) => check_target(request, -own_group(request)?),
        _ => Err(Errno::PERM),
    }
}

pub fn kill(request: &Request, pid: i32, signal: i32) -> Result<Reply> {
    let Members { inside, outside } = match pid {
        1.. => return check_target(request, pid),
        0 => group_members(request, own_group(request)?),
        // Every process but the caller. Pid 1 stands for all those outside.
        -1 => {
            let mut inside = process::descendants(request.keeper);
            inside.retain(|pid| *pid != request.task.process.pid);
            Members {
                inside,
                outside: vec![1],
            }
        }
        _ => group_members(request, pid.wrapping_neg()),
    };
    if inside.is_empty() {
        if outside.is_empty() {
            return Err(Errno::SRCH);
        }
        return Err(block_outside(
            request,
            format!("signal process group {}", pid.unsigned_abs()),
        ));
    }
    // The caller can move to another group after this check, so pid 0 is never left to the kernel.
    if outside.is_empty() && pid != 0 {
        return Ok(Reply::Continue);
    }
    // As in the kernel, the call succeeds if any one signal was sent.
    let mut result = Err(Errno::SRCH);
    for member in inside {
        let sent = sys::kill(member, signal);
        result = result.or(sent);
    }
    result.map(|()| Reply::DONE)
}

/// The descriptor could be swapped after a check, so the supervisor sends the signal.
pub fn signal_by_descriptor(request: &Request, fd: i32, signal: i32) -> Result<Reply> {
    let info = request
        .task
        .read(&format!("fdinfo/{fd}"))
        .or(Err(Errno::BADF))?;
    // A descriptor of `/proc/PID` serves as a pidfd too.
    let named = || {
        let folder = Object::new(request.descriptor(fd).ok()?).ok()?;
        proc_owner(&folder.path)
    };
    let pid = field(&info, "Pid", 10)
        .map(|pid| pid as i32)
        .or_else(named)
        .filter(|pid| *pid > 0);
    let is_pidfd = info.windows(5).any(|window| window == b"\nPid:");
    let pid = pid.ok_or(if is_pidfd { Errno::SRCH } else { Errno::BADF })?;
    check_target(request, pid)?;
    sys::kill(pid, signal)?;
    Ok(Reply::DONE)
}

/// When the launched command ends, so does every process that could still finish a guarded file.
pub fn exit(request: &Request, status: i32) -> Reply {
    let gate = &request.gate;
    let process = request.task.process;
    if gate.context.tree.is_root(process) {
        gate.guarded.end_all(&|| request.is_waiting());
    }
    for call in gate.trials.ending_with(process) {
        judge_trial(request, call);
    }
    gate.call_ends.exiting(process, status);
    Reply::Continue
}

/// With no hook to carry the reason for a no, it goes where the command's own errors would.
fn judge_trial(request: &Request, call: CallId) {
    let trials = &request.gate.trials;
    // A file that chiton held open could not be taken back.
    let is_no_file = |stream: &File| stream.metadata().is_ok_and(|found| !found.is_file());
    let errors = stderr_of(request, &request.task).ok().filter(is_no_file);
    trials.judge(call, &|| request.is_waiting());
    if let Some(mut errors) = errors.filter(|_| !request.gate.policy.has_hooks())
        && let Some(news) = trials.take_untold(Some(call))
    {
        let _ = writeln!(errors, "{}", visible(&news));
    }
}

pub fn refuse_namespace(request: &Request) -> Errno {
    const WHY: &str = "a program in the sandbox cannot make a namespace, as that would change what paths and users \
        mean; turn its own sandbox off (as with --no-sandbox), or run it outside chiton";
    let context = &request.gate.context;
    let origin = request.origin();
    // The model sees only what its call prints, and so does somebody who is typing.
    let is_read = origin.is_typed_into
        || context.recognizer.is_some() && context.calls.of_branch(&origin).is_some();
    if context.explain(&origin, WHY) && is_read {
        super::exec::tell(request, &request.task, &format!("chiton: {WHY}\n"));
    }
    Errno::PERM
}

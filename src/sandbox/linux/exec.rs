//! `execve`.
//!
//! The gate decides at a ptrace stop, after the kernel has loaded the new program. By then the old program
//! can no longer change the arguments, and a parent that used `vfork` is no longer held up by the ask.

use std::io::Write;
use std::sync::Arc;

use rustix::fs::Access as Permission;
use rustix::io::{Errno, Result};

use super::caller::{Caller, PathAt, Reply, errno_of};
use super::fast_path;
use super::object::Object;
use super::request::Request;
use super::sys::{self, Trace};
use super::task::Task;
use super::tracee::{
    self, CANNOT_EXECUTE, end, force_exit, loaded_program, reads_terminal, release, reopen_stderr,
    rewrite_words,
};
use crate::event::Access;
use crate::event::text::visible;
use crate::gate::{Exec, Refusal};
use crate::os::link_to;
use crate::sync::lock;

/// Resolves the program. Fails as the exec would, or if Landlock is going to refuse it.
fn runnable(request: &Request, at: &PathAt, flags: i32) -> Result<Object> {
    let program = request.object(at, flags)?;
    if !program.kind().is_file() {
        return Err(if program.kind().is_symlink() {
            Errno::LOOP
        } else {
            Errno::ACCESS
        });
    }
    rustix::fs::access(link_to(&program.handle), Permission::EXEC_OK)?;
    if !program.is_anonymous() && !request.roots.can_run(&program.path) {
        let what = format!("run {}", program.path.display());
        let reason = "programs can run only from folders that were readable at the start; put it in $TMPDIR, or restart with --read";
        return Err(request.block(Access::Other { what }, reason));
    }
    Ok(program)
}

pub fn exec(request: &Request, at: PathAt, argv: u64, flags: i32) -> Result<Reply> {
    // A search of PATH fails many times, and need not be traced.
    if flags == 0 && fast_path::is_inert(request, &at.path) {
        rustix::fs::access(&at.path[..], Permission::EXEC_OK)?;
    } else {
        drop(runnable(request, &at, flags)?);
    }
    let tid = request.task.tid;
    // After a failed exec the task may try again before its tracer has let go. That tracer will see the stop.
    if !lock(&request.traced).insert(tid) {
        return Ok(Reply::Continue);
    }
    if sys::trace(tid, Trace::Seize).is_err() {
        lock(&request.traced).remove(&tid);
        return judge_unverified(request, &runnable(request, &at, flags)?, argv);
    }
    let loaded = tracee::run_to_exec(&request.listener, request.id, tid, || {
        lock(&request.traced).remove(&tid);
    });
    if let Some(pid) = loaded {
        judge_loaded(request, pid);
    }
    Ok(Reply::Sent)
}

/// Asks the gate about a program that is loaded and stopped, and then releases or ends it.
fn judge_loaded(request: &Request, pid: i32) {
    // A thread that runs a program takes the id of its process.
    let task = if pid == request.task.tid {
        Ok(request.task.clone())
    } else {
        Task::open(pid).map(|(task, _)| Arc::new(task))
    };
    let Ok(task) = task else { return end(pid) };
    let reads_terminal = || reads_terminal(&task);
    let verdict = match loaded_program(&task, &reads_terminal) {
        Ok(exec) => request
            .gate
            .exec
            .exec(request.task.process, &exec, &|| task.is_patient()),
        Err(_) => {
            let reason = "chiton cannot inspect a program that is not readable";
            request.block(
                Access::Other {
                    what: "run a program".into(),
                },
                reason,
            );
            Err(Refusal::Denied(reason.into()))
        }
    };
    let Err(refusal) = verdict else {
        let needs = request.gate.exec.needs_of(request.task.process);
        if let Some(needs) = needs
            && rewrite_words(pid, &task, |words| needs.fill_in(words)).is_err()
        {
            end(pid);
        } else {
            release(pid, 0);
        }
        return;
    };
    let status = if refusal == Refusal::DoneOutside {
        0
    } else {
        CANNOT_EXECUTE
    };
    if let Refusal::Denied(reason) = refusal {
        tell(
            request,
            &task,
            &format!("chiton: denied: {}\n", visible(&reason)),
        );
    }
    force_exit(pid, status);
}

/// Writes to the task's standard error, if that cannot block or overwrite anything.
pub fn tell(request: &Request, task: &Task, message: &str) {
    if let Ok(mut stream) = stderr_of(request, task) {
        let _ = stream.write_all(message.as_bytes());
    }
}

pub fn stderr_of(request: &Request, task: &Task) -> Result<std::fs::File> {
    let stream = request.sockets.copy_of(task, 2);
    stream.or_else(|_| reopen_stderr(task)).map(Into::into)
}

/// A task under a debugger cannot be seized, so its arguments are read while it can still change them.
fn judge_unverified(request: &Request, program: &Object, argv: u64) -> Result<Reply> {
    let argv = tracee::read_argv(request.task.tid, argv)?;
    request.confirm_target()?;
    let exec = Exec {
        argv,
        file: program.path.clone(),
        interpreter: None,
        cwd: request.task.link("cwd")?,
        reads_terminal: &|| reads_terminal(&request.task),
        verified: false,
    };
    request
        .gate
        .exec
        .exec(request.task.process, &exec, &|| request.is_waiting())
        .map_err(errno_of)?;
    Ok(Reply::Continue)
}

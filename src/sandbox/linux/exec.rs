//! `execve`.
//!
//! The gate decides at a ptrace stop, after the kernel has loaded the new program. By then the old program
//! can no longer change the arguments, and a parent that used `vfork` is no longer held up by the ask.

use std::ffi::OsString;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;

use rustix::fs::{Access as Permission, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::fast_path;
use super::object::Object;
use super::request::{PathAt, Reply, Request, errno_of};
use super::sys::{self, Trace};
use super::task::{Task, read_string};
use crate::event::Access;
use crate::event::text::visible;
use crate::gate::{Exec, Refusal};
use crate::os::link_to;
use crate::policy::canonical;
use crate::sync::lock;

/// The kernel's own limits: 128 KiB to a word, and at most 6 MiB in all.
const MAX_WORD: usize = 128 << 10;
const MAX_ARGUMENT_BYTES: usize = 6 << 20;
const CANNOT_EXECUTE: u8 = 126;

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
    Reply::send(Ok(Reply::Continue), &request.listener, request.id);
    // If the exec fails, this is what stops the task, so that it can be let go.
    let _ = sys::trace(tid, Trace::Interrupt);
    let stop = sys::wait_for_tracee();
    lock(&request.traced).remove(&tid);
    if let Ok((pid, status)) = stop
        && libc::WIFSTOPPED(status)
    {
        if status >> 16 == libc::PTRACE_EVENT_EXEC {
            judge_loaded(request, pid);
        } else {
            release_after(pid, status);
        }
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

/// Turns the new program's first system call into an exit, which reads better in a shell than "Killed".
fn force_exit(pid: i32, status: u8) {
    // The first stop is the return from `execve`, and the second the entry to the next call.
    let is_at_first_call = (0..2).all(|_| run_to_syscall_stop(pid));
    if is_at_first_call && sys::turn_into_exit(pid, status).is_ok() {
        release(pid, 0);
    } else {
        end(pid);
    }
}

/// Resumes a tracee until it enters or leaves a system call. False if anything else happens first.
fn run_to_syscall_stop(pid: i32) -> bool {
    loop {
        if sys::trace(pid, Trace::RunToSyscall).is_err() {
            return false;
        }
        let Ok((_, status)) = sys::wait_for_tracee() else {
            return false;
        };
        if status >> 16 != libc::PTRACE_EVENT_STOP {
            return libc::WIFSTOPPED(status) && libc::WSTOPSIG(status) == libc::SIGTRAP | 0x80;
        }
    }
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

fn reopen_stderr(task: &Task) -> Result<OwnedFd> {
    // The link's mode shows whether the task itself has it open for writing.
    let link = rustix::fs::statat(&task.folder, "fd/2", rustix::fs::AtFlags::SYMLINK_NOFOLLOW)?;
    if link.st_mode & 0o200 == 0 {
        return Err(Errno::BADF);
    }
    let flags =
        OFlags::WRONLY | OFlags::APPEND | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    rustix::fs::openat(&task.folder, "fd/2", flags, Mode::empty())
}

/// A task under a debugger cannot be seized, so its arguments are read while it can still change them.
fn judge_unverified(request: &Request, program: &Object, argv: u64) -> Result<Reply> {
    let argv = read_argv(request, argv)?;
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

/// Copies the null-terminated array of strings at `address`.
fn read_argv(request: &Request, mut address: u64) -> Result<Vec<String>> {
    let mut argv = Vec::new();
    let mut total = 0;
    while address != 0 {
        let pointer = request
            .bytes(address, 8)?
            .first_chunk()
            .map_or(0, |bytes| u64::from_ne_bytes(*bytes));
        if pointer == 0 {
            break;
        }
        let word = match request.string(pointer, MAX_WORD) {
            Err(Errno::NAMETOOLONG) => return Err(Errno::TOOBIG),
            result => result?,
        };
        total += word.len() + 8;
        if total > MAX_ARGUMENT_BYTES {
            return Err(Errno::TOOBIG);
        }
        argv.push(String::from_utf8_lossy(&word).into());
        address += 8;
    }
    Ok(argv)
}

/// Changes the arguments and variables of a program that has yet to run its first instruction.
fn rewrite_words(pid: i32, task: &Task, change: impl Fn(&mut [u8])) -> Result<()> {
    /// Counted from the field after the program's name in `/proc/PID/stat`.
    const ARG_START: usize = 45;
    let stat = String::from_utf8_lossy(&task.read("stat")?).into_owned();
    let field = stat
        .rsplit_once(')')
        .and_then(|(_, fields)| fields.split_whitespace().nth(ARG_START));
    let address = field
        .and_then(|field| field.parse().ok())
        .ok_or(Errno::INVAL)?;
    // The kernel lays the variables out right after the arguments.
    let mut words = [task.read("cmdline")?, task.read("environ")?].concat();
    change(&mut words);
    sys::write_memory(pid, address, &words)
}

fn reads_terminal(task: &Task) -> bool {
    task.link("fd/0")
        .is_ok_and(|input| input.starts_with("/dev/pts") || input.starts_with("/dev/tty"))
}

/// The path that was given to `execve`, from the auxiliary vector.
fn requested_name(task: &Task) -> Result<Vec<u8>> {
    let vector: Vec<u64> = task
        .read("auxv")?
        .as_chunks()
        .0
        .iter()
        .map(|word| u64::from_ne_bytes(*word))
        .collect();
    let address = vector
        .chunks_exact(2)
        .find(|pair| pair[0] == libc::AT_EXECFN)
        .map(|pair| pair[1]);
    Ok(address
        .and_then(|address| read_string(task.tid, address, libc::PATH_MAX as usize).ok())
        .unwrap_or_default())
}

/// Describes what the task is about to run. For a script that is the script, not its interpreter.
fn loaded_program<'a>(task: &Task, reads_terminal: &'a dyn Fn() -> bool) -> Result<Exec<'a>> {
    let line = task.read("cmdline")?;
    let words: Vec<&[u8]> = line
        .strip_suffix(b"\0")
        .unwrap_or(&line)
        .split(|byte| *byte == 0)
        .collect();
    let exe = task.link("exe")?;
    let cwd = task.link("cwd").unwrap_or_default();
    // For a script, the kernel puts the interpreter and at most one argument before the name that was run.
    let requested = if words.len() > 1 {
        requested_name(task)?
    } else {
        Vec::new()
    };
    let position = words
        .iter()
        .take(3)
        .skip(1)
        .position(|word| *word == requested && !word.starts_with(b"/proc/"));
    let script = position.map(|index| {
        (
            index + 1,
            canonical(&cwd.join(OsString::from_vec(requested))),
        )
    });
    let loaded = exe
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();
    let (skipped, file) = script
        .filter(|(_, script)| *script != exe)
        .unwrap_or((0, exe));
    let argv = words[skipped..]
        .iter()
        .map(|word| String::from_utf8_lossy(word).into())
        .collect();
    Ok(Exec {
        argv,
        file,
        interpreter: (skipped > 0).then_some(loaded),
        cwd,
        reads_terminal,
        verified: true,
    })
}

/// Stops tracing, and delivers `signal` unless it is 0.
fn release(pid: i32, signal: i32) {
    if sys::trace(pid, Trace::Detach(signal)).is_err() {
        reap();
    }
}

/// Lets go of a tracee that has stopped with `status`. If an ordinary signal stopped it, that is passed on.
pub fn release_after(pid: i32, status: i32) {
    match status >> 16 {
        0 => release(pid, libc::WSTOPSIG(status)),
        _ => release(pid, 0),
    }
}

/// Kills a tracee.
fn end(pid: i32) {
    // The pid cannot have been reused as long as we still trace it.
    if sys::trace(pid, Trace::Interrupt).is_ok() {
        let _ = sys::kill(pid, libc::SIGKILL);
    }
    reap();
}

/// A tracee that died stays hidden from its parent until its tracer has waited for it.
fn reap() {
    while sys::wait_for_tracee().is_ok() {}
}

//! Stops a task when it has loaded a new program, describes that, and lets the task go or ends it.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};

use super::caller::Reply;
use super::sys::{self, Listener, Trace};
use super::task::{Task, read_string};
use crate::gate::Exec;
use crate::policy::canonical;

/// The kernel's own limits: 128 KiB to a word, and at most 6 MiB in all.
const MAX_WORD: usize = 128 << 10;
const MAX_ARGUMENT_BYTES: usize = 6 << 20;
pub const CANNOT_EXECUTE: u8 = 126;

/// Lets the trapped `execve` of a seized task go on. Returns its pid once it has stopped with the new program
/// loaded, and otherwise lets it go. `on_stop` is called in either case.
pub fn run_to_exec(listener: &Listener, id: u64, tid: i32, on_stop: impl FnOnce()) -> Option<i32> {
    Reply::send(Ok(Reply::Continue), listener, id);
    // If the exec fails, this is what stops the task, so that it can be let go.
    let _ = sys::trace(tid, Trace::Interrupt);
    let stop = sys::wait_for_tracee();
    on_stop();
    let (pid, status) = stop.ok().filter(|(_, status)| libc::WIFSTOPPED(*status))?;
    if status >> 16 == libc::PTRACE_EVENT_EXEC {
        return Some(pid);
    }
    release_after(pid, status);
    None
}

/// Copies the null-terminated array of strings at `address`.
pub fn read_argv(tid: i32, mut address: u64) -> Result<Vec<String>> {
    let mut argv = Vec::new();
    let mut total = 0;
    while address != 0 {
        let mut pointer = [0; 8];
        if sys::read_memory(tid, address, &mut pointer)? != pointer.len() {
            return Err(Errno::FAULT);
        }
        let word = match u64::from_ne_bytes(pointer) {
            0 => break,
            pointer => match read_string(tid, pointer, MAX_WORD) {
                Err(Errno::NAMETOOLONG) => return Err(Errno::TOOBIG),
                result => result?,
            },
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

/// Turns the new program's first system call into an exit, which reads better in a shell than "Killed".
pub fn force_exit(pid: i32, status: u8) {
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

pub fn reopen_stderr(task: &Task) -> Result<OwnedFd> {
    // The link's mode shows whether the task itself has it open for writing.
    let link = rustix::fs::statat(&task.folder, "fd/2", rustix::fs::AtFlags::SYMLINK_NOFOLLOW)?;
    if link.st_mode & 0o200 == 0 {
        return Err(Errno::BADF);
    }
    let flags =
        OFlags::WRONLY | OFlags::APPEND | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    rustix::fs::openat(&task.folder, "fd/2", flags, Mode::empty())
}

/// Changes the arguments and variables of a program that has yet to run its first instruction.
pub fn rewrite_words(pid: i32, task: &Task, change: impl Fn(&mut [u8])) -> Result<()> {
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

pub fn reads_terminal(task: &Task) -> bool {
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
pub fn loaded_program<'a>(task: &Task, reads_terminal: &'a dyn Fn() -> bool) -> Result<Exec<'a>> {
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
pub fn release(pid: i32, signal: i32) {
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
pub fn end(pid: i32) {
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

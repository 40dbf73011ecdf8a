//! Safe wrappers for the calls that every back end needs and rustix does not offer.

use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::ExitStatusExt;

use rustix::io::{Errno, Result};

/// Turns the C convention, -1 and `errno`, into a `Result`.
pub fn check(result: libc::c_long) -> Result<libc::c_long> {
    match result {
        -1 => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        value => Ok(value),
    }
}

/// Returns the child's pid in the parent. Only for a process with one thread.
pub fn fork() -> Result<Option<rustix::process::Pid>> {
    // SAFETY: neither the keeper nor the command that launches a session has started a thread, so the child inherits no held lock.
    check(unsafe { libc::fork() }.into()).map(|pid| rustix::process::Pid::from_raw(pid as i32))
}

/// Takes over a descriptor that the parent left open for this purpose.
pub fn adopt(fd: RawFd) -> Result<OwnedFd> {
    // SAFETY: fcntl only tests the number, and sets a flag.
    check(unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) }.into())?;
    // SAFETY: it is open, and nothing else in this fresh process refers to it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

pub fn ignore_signals(signals: &[libc::c_int]) {
    for signal in signals {
        // SAFETY: no handler is installed.
        unsafe { libc::signal(*signal, libc::SIG_IGN) };
    }
}

/// Stores `signal` in `sent` when it arrives. One from a key such as Ctrl+C is skipped, as the terminal
/// sends it to the agent too.
pub fn note_signal(
    signal: libc::c_int,
    sent: std::sync::Arc<std::sync::atomic::AtomicI32>,
) -> std::io::Result<()> {
    let note = move |info: &libc::siginfo_t| {
        if !is_from_terminal(info) || signal == libc::SIGHUP {
            sent.store(signal, std::sync::atomic::Ordering::SeqCst);
        }
    };
    // SAFETY: the handler does one atomic store, which is async-signal-safe.
    unsafe { signal_hook_registry::register_sigaction(signal, note) }.map(drop)
}

/// Puts this process in a group of its own, and makes that its terminal's foreground group.
pub fn enter_foreground() -> Result<()> {
    rustix::process::setpgid(None, None)?;
    // SAFETY: neither disposition is a function.
    let old = unsafe { libc::signal(libc::SIGTTOU, libc::SIG_IGN) };
    let entered = rustix::termios::tcsetpgrp(rustix::stdio::stdin(), rustix::process::getpid());
    // SAFETY: as above, for no handler outlives an exec.
    unsafe { libc::signal(libc::SIGTTOU, old) };
    entered
}

/// `setsid`. rustix's cannot be used: it expects a pid, and gVisor returns 0.
pub fn begin_session() -> Result<()> {
    // SAFETY: it takes no arguments.
    check(unsafe { libc::setsid() }.into()).map(drop)
}

pub fn kill(pid: i32, signal: i32) -> Result<()> {
    // SAFETY: it takes plain numbers.
    check(unsafe { libc::kill(pid, signal) }.into()).map(drop)
}

#[cfg(target_os = "linux")]
fn is_from_terminal(info: &libc::siginfo_t) -> bool {
    info.si_code == libc::SI_KERNEL
}

#[cfg(not(target_os = "linux"))]
fn is_from_terminal(info: &libc::siginfo_t) -> bool {
    info.si_pid == 0
}

/// Marks every descriptor but the standard three to be closed at exec.
#[cfg(not(target_os = "linux"))]
pub fn close_others_at_exec() -> std::io::Result<()> {
    for fd in std::fs::read_dir("/dev/fd")?
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .filter(|fd| *fd > 2)
    {
        // SAFETY: it sets a flag, and fails on a number that is not open.
        unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
    Ok(())
}

/// The exit code, or 128 plus the signal that ended the process.
pub fn shell_status(status: std::process::ExitStatus) -> u8 {
    status
        .code()
        .or(status.signal().map(|signal| 128 + signal))
        .unwrap_or(125) as u8
}

pub fn kernel_release() -> String {
    rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned()
}

/// A static glibc would load the machine's own modules for looking up names, which fit only the glibc that is there.
pub fn keep_to_built_in_lookups() {
    #[cfg(all(target_os = "linux", target_env = "gnu", target_feature = "crt-static"))]
    for (database, services) in [
        (c"hosts", c"files dns"),
        (c"passwd", c"files"),
        (c"group", c"files"),
    ] {
        unsafe extern "C" {
            fn __nss_configure_lookup(
                database: *const libc::c_char,
                services: *const libc::c_char,
            ) -> libc::c_int;
        }
        // SAFETY: it takes two C strings, and no other thread has started.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}

//! The keeper: the process between chiton and the agent.
//!
//! It forks the child that confines itself and becomes the command. The keeper itself stays outside the
//! sandbox, and kills everything in it when the command ends or chiton goes away.

use std::io::{BufRead, BufReader, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{Mode, OFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::{Pid, Signal, WaitOptions};

use super::launch::{CONFINED, Launch, Orders, STOPPED};
use super::{SETUP_FAILED, cleanup, native, unix};
use crate::changes::{CrashReporter, RecoverySpec};
use crate::error::{Context, Error, Result};

/// Runs the orders that arrive on descriptor `channel`, and returns the command's status.
pub fn keep(channel: RawFd) -> Result<u8> {
    let mut channel = UnixStream::from(unix::adopt(channel).context(SETUP_FAILED)?);
    match run(&channel) {
        Ok(status) => Ok(status),
        // chiton reports it, as the keeper's own standard error may be the agent's terminal.
        Err(error) => {
            let message = serde_json::to_vec(&error).context(SETUP_FAILED)?;
            channel.write_all(&message).context(SETUP_FAILED)?;
            Ok(error.status.unwrap_or(125))
        }
    }
}

fn run(channel: &UnixStream) -> Result<u8> {
    let mut text = String::new();
    BufReader::new(channel)
        .read_line(&mut text)
        .context(SETUP_FAILED)?;
    let (orders, recovery): (Orders, RecoverySpec) =
        serde_json::from_str(&text).context(SETUP_FAILED)?;
    let watches = unix::adopt(recovery.watches).context(SETUP_FAILED)?;
    let reporter =
        CrashReporter::begin(recovery, watches.into()).context("cannot write to the store")?;
    crate::process::adopt_orphans(true)?;
    // Job control works only for a process whose parent is in its session.
    if let Some(device) = &orders.launch.terminal {
        lead_session(device).context("cannot attach the agent's terminal")?;
    }
    match unix::fork().context(SETUP_FAILED)? {
        Some(root) => watch(channel, root, &orders.launch, reporter),
        None => {
            confine_self(&orders, channel)?;
            Err(become_command(&orders.launch))
        }
    }
}

/// Confines the forked child, and sends chiton its pid and its seccomp listener.
fn confine_self(orders: &Orders, channel: &UnixStream) -> Result<()> {
    let launch = &orders.launch;

    if launch.terminal.is_some() {
        unix::enter_foreground().context("cannot attach the agent's terminal")?;
    } else if std::fs::File::open("/dev/tty").is_err() {
        // A group of its own can be frozen at once. With a terminal, it must stay in the one that gets the keys.
        rustix::process::setpgid(None, None).context(SETUP_FAILED)?;
    }
    let listener = native::restrict(&orders.restriction, &launch.temp)?;

    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    let descriptors = Vec::from_iter(listener.as_ref().map(AsFd::as_fd));
    if listener.is_some() {
        attached.push(SendAncillaryMessage::ScmRights(&descriptors));
    }
    let message = [&[CONFINED][..], &std::process::id().to_ne_bytes()].concat();
    rustix::net::sendmsg(
        channel,
        &[IoSlice::new(&message)],
        &mut attached,
        SendFlags::empty(),
    )
    .context(SETUP_FAILED)?;
    // The listener is closed on return, so the command never holds it.
    Ok(())
}

/// Executes the command. Returns only if that fails.
pub(super) fn become_command(launch: &Launch) -> Error {
    let mut command = std::process::Command::new(&launch.program);
    if let Some((name, args)) = launch.argv.split_first() {
        command.arg0(name).args(args);
    }
    let error = command.env_clear().envs(launch.env.iter().cloned()).exec();
    let status = if error.kind() == std::io::ErrorKind::NotFound {
        127
    } else {
        126
    };
    Error::new(format!("cannot run {}: {error}", launch.program.display()))
        .hint("check that the file is executable, and that a script's interpreter exists and is readable (--read)")
        .status(status)
}

/// As a shell would give it. `None` for a process that has only stopped.
pub fn exit_status(status: rustix::process::WaitStatus) -> Option<u8> {
    status
        .exit_status()
        .or(status.terminating_signal().map(|signal| 128 + signal))
        .map(|status| status as u8)
}

/// Starts a new session with `device` as its controlling terminal and standard streams.
fn lead_session(device: &Path) -> rustix::io::Result<()> {
    unix::begin_session()?;
    let terminal = rustix::fs::open(
        device,
        OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    rustix::process::ioctl_tiocsctty(&terminal)?;
    take_as_streams(&terminal)
}

pub(super) fn take_as_streams(terminal: &OwnedFd) -> rustix::io::Result<()> {
    rustix::stdio::dup2_stdin(terminal)?;
    rustix::stdio::dup2_stdout(terminal)?;
    rustix::stdio::dup2_stderr(terminal)
}

/// Waits until the command ends or chiton goes, then ends everything else.
fn watch(channel: &UnixStream, root: Pid, launch: &Launch, reporter: CrashReporter) -> Result<u8> {
    unix::ignore_signals(&[
        libc::SIGHUP,
        libc::SIGINT,
        libc::SIGQUIT,
        libc::SIGTERM,
        libc::SIGTSTP,
    ]);
    // A signal to chiton's process group must not take the keeper along.
    let _ = rustix::process::setsid();
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::set_name(crate::process::KEEPER_TITLE);
    let status = wait_for_command(channel, root, launch.terminal.is_some());
    cleanup::kill_all(root);
    // If this fails, recovery is only less sure which changes were the agent's.
    let _ = reporter.report(is_hung_up(channel), native::PROBE);
    cleanup::remove_temp(&launch.temp);
    status.context("cannot watch the sandbox")
}

/// Reaps children and passes on chiton's signals, until the command ends or chiton stops sending.
fn wait_for_command(
    mut channel: &UnixStream,
    root: Pid,
    reports_stops: bool,
) -> std::io::Result<u8> {
    let (mut child_events, notifier) = UnixStream::pair()?;
    signal_hook::low_level::pipe::register(libc::SIGCHLD, notifier)?;
    loop {
        while let Some((pid, status)) =
            rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)?
        {
            if pid != root {
                continue;
            }
            if let Some(status) = exit_status(status) {
                return Ok(status);
            }
            if reports_stops {
                channel.write_all(&[STOPPED])?;
            }
        }
        let mut sources = [
            PollFd::new(channel, PollFlags::IN),
            PollFd::new(&child_events, PollFlags::IN),
        ];
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut sources, None))?;
        if sources[0].revents().is_empty() {
            let _ = child_events.read(&mut [0; 256])?;
            continue;
        }
        match read_signal(channel) {
            Some(signal) => rustix::process::kill_process(root, signal)?,
            None => return Ok(128 + libc::SIGKILL as u8),
        }
    }
}

fn read_signal(mut channel: &UnixStream) -> Option<Signal> {
    let mut number = [0];
    channel.read_exact(&mut number).ok()?;
    Signal::from_named_raw(number[0].into())
}

/// Whether chiton has closed its end, as opposed to only ceasing to send.
fn is_hung_up(channel: &UnixStream) -> bool {
    let mut source = [PollFd::new(channel, PollFlags::IN)];
    rustix::event::poll(&mut source, Some(&Timespec::default())).is_ok()
        && source[0].revents().contains(PollFlags::HUP)
}

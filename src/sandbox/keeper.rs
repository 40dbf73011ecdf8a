//! The process between chiton and the agent. It stays outside the sandbox, and leaves nothing alive in it.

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
use crate::changes::{Duty, Witness};
use crate::error::{Context, Error, Result};

/// Runs the orders that arrive on descriptor `line`, and returns the command's status.
pub fn keep(line: RawFd) -> Result<u8> {
    let mut line = UnixStream::from(unix::adopt(line).context(SETUP_FAILED)?);
    let outcome =
        start(&line).and_then(|(root, launch, witness)| watch(&line, root, &launch, witness));
    outcome.or_else(|error| {
        line.write_all(&serde_json::to_vec(&error).context(SETUP_FAILED)?)
            .context(SETUP_FAILED)?;
        Ok(error.status.unwrap_or(125))
    })
}

fn start(line: &UnixStream) -> Result<(Pid, Launch, Witness)> {
    let mut text = String::new();
    BufReader::new(line)
        .read_line(&mut text)
        .context(SETUP_FAILED)?;
    let (orders, duty): (Orders, Duty) = serde_json::from_str(&text).context(SETUP_FAILED)?;
    let watches = unix::adopt(duty.watches).context(SETUP_FAILED)?;
    let witness = Witness::begin(duty, watches.into()).context("cannot write to the store")?;
    unix::adopt_orphans(true)?;
    // Job control works only for a process whose parent is in its session.
    orders
        .launch
        .terminal
        .as_deref()
        .map(lead_session)
        .transpose()
        .context("cannot attach the agent's terminal")?;
    match unix::fork().context(SETUP_FAILED)? {
        Some(root) => Ok((root, orders.launch, witness)),
        None => launch(&orders, line).map(|never| match never {}),
    }
}

/// Confines this process, and becomes the command.
fn launch(orders: &Orders, line: &UnixStream) -> Result<std::convert::Infallible> {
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
        line,
        &[IoSlice::new(&message)],
        &mut attached,
        SendFlags::empty(),
    )
    .context(SETUP_FAILED)?;
    drop(listener);
    Err(become_command(launch))
}

/// Returns only if it cannot.
pub(super) fn become_command(launch: &Launch) -> Error {
    let mut command = std::process::Command::new(&launch.program);
    launch
        .argv
        .split_first()
        .map(|(name, args)| command.arg0(name).args(args));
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

pub(super) fn exit_status(status: rustix::process::WaitStatus) -> Option<u8> {
    status
        .exit_status()
        .or(status.terminating_signal().map(|signal| 128 + signal))
        .map(|status| status as u8)
}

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
fn watch(line: &UnixStream, root: Pid, launch: &Launch, witness: Witness) -> Result<u8> {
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
    let _ = rustix::thread::set_name(c"sandbox-keeper");
    let wait = || -> std::io::Result<u8> {
        let (mut child_events, notifier) = UnixStream::pair()?;
        signal_hook::low_level::pipe::register(libc::SIGCHLD, notifier)?;
        loop {
            while let Some((pid, status)) =
                rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)?
            {
                match exit_status(status) {
                    Some(status) if pid == root => return Ok(status),
                    None if pid == root && launch.terminal.is_some() => {
                        (&*line).write_all(&[STOPPED])?;
                    }
                    _ => {}
                }
            }
            let mut sources = [
                PollFd::new(line, PollFlags::IN),
                PollFd::new(&child_events, PollFlags::IN),
            ];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut sources, None))?;
            if sources[0].revents().is_empty() {
                let _ = child_events.read(&mut [0; 256])?;
                continue;
            }
            let mut signal = [0];
            match (&*line)
                .read_exact(&mut signal)
                .ok()
                .and_then(|()| Signal::from_named_raw(signal[0].into()))
            {
                Some(signal) => rustix::process::kill_process(root, signal)?,
                None => return Ok(128 + libc::SIGKILL as u8),
            }
        }
    };
    let status = wait();
    cleanup::kill_all(root);
    // With no report, recovery is only less sure of whose bytes are whose.
    let _ = witness.report(is_hung_up(line), native::PROBE);
    cleanup::remove_temp(&launch.temp);
    status.context("cannot watch the sandbox")
}

/// Whether chiton has closed its end, as opposed to only ceasing to send.
fn is_hung_up(line: &UnixStream) -> bool {
    let mut source = [PollFd::new(line, PollFlags::IN)];
    rustix::event::poll(&mut source, Some(&Timespec::default())).is_ok()
        && source[0].revents().contains(PollFlags::HUP)
}

//! The process between chiton and the agent. It stays outside the sandbox, and leaves nothing alive in it.

use std::io::{BufRead, BufReader, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;

use rustix::event::{PollFd, PollFlags};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::{Pid, Signal, WaitOptions};

use super::{Launch, Orders, filter, floor, sys};
use crate::error::{Context, Error, Result};
use crate::gate::process;

/// Not "chiton", so that `killall -9 chiton` leaves it to clean up.
pub const NAME: &str = "sandbox-keeper";
const STEP: &str = "cannot set up the sandbox";
/// Sent each time that the command stops. It is white space to the JSON of a later error.
pub const STOPPED: u8 = b' ';

/// Runs the orders that arrive on descriptor `line`, and returns the command's status.
pub fn keep(line: RawFd) -> Result<u8> {
    let mut line = UnixStream::from(sys::adopt(line).context(STEP)?);
    let outcome = start(&line).and_then(|(root, launch)| watch(&line, root, &launch));
    outcome.or_else(|error| {
        line.write_all(&serde_json::to_vec(&error).context(STEP)?).context(STEP)?;
        Ok(error.status.unwrap_or(125))
    })
}

fn start(line: &UnixStream) -> Result<(Pid, Launch)> {
    let mut text = String::new();
    BufReader::new(line).read_line(&mut text).context(STEP)?;
    let orders: Orders = serde_json::from_str(&text).context(STEP)?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid())).context(STEP)?;
    // Job control works only for a process whose parent is in its session.
    orders
        .launch
        .terminal
        .as_deref()
        .map(lead_session)
        .transpose()
        .context("cannot attach the agent's terminal")?;
    match sys::fork().context(STEP)? {
        Some(root) => Ok((root, orders.launch)),
        None => launch(&orders, line).map(|never| match never {}),
    }
}

/// Confines this process, and becomes the command.
fn launch(orders: &Orders, line: &UnixStream) -> Result<std::convert::Infallible> {
    let launch = &orders.launch;
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).context(STEP)?;
    if launch.terminal.is_some() {
        sys::enter_foreground().context("cannot attach the agent's terminal")?;
    } else if std::fs::File::open("/dev/tty").is_err() {
        // A group of its own can be frozen at once. With a terminal, it must stay in the one that gets the keys.
        rustix::process::setpgid(None, None).context(STEP)?;
    }
    sys::close_others_at_exec().context("cannot close inherited descriptors")?;
    sys::drop_capabilities().context("cannot drop capabilities")?;
    rustix::thread::set_no_new_privs(true).context("cannot set no_new_privs")?;
    floor::restrict(&orders.roots, orders.landlock_abi).map_err(|error| {
        Error::new(format!("{STEP}: Landlock: {error}"))
            .hint("in a container, let its seccomp profile pass the landlock_* calls")
    })?;
    let listener = sys::install_filter(&filter::program(orders.landlock_abi, std::os::unix::process::parent_id())).map_err(|errno| {
        Error::new(format!("{STEP}: no seccomp listener: {errno}")).hint(match errno {
            Errno::BUSY => {
                "a process tree can have only one, and this one has it: start chiton outside any other chiton, \
                 and in WSL2 turn mirrored networking off"
            }
            _ => "use Linux 5.19 or later; in a container, let its seccomp profile pass the seccomp call",
        })
    })?;

    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = SendAncillaryBuffer::new(&mut space);
    let descriptors = [listener.as_fd()];
    attached.push(SendAncillaryMessage::ScmRights(&descriptors));
    let pid = std::process::id().to_ne_bytes();
    rustix::net::sendmsg(line, &[IoSlice::new(&pid)], &mut attached, SendFlags::empty()).context(STEP)?;
    drop(listener);

    let mut command = std::process::Command::new(&launch.program);
    launch.argv.split_first().map(|(name, args)| command.arg0(name).args(args));
    let error = command.env_clear().envs(launch.env.iter().cloned()).exec();
    let status = if error.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 };
    Err(Error::new(format!("cannot run {}: {error}", launch.program.display()))
        .hint("check that the file is executable, and that a script's interpreter exists and is readable (--read)")
        .status(status))
}

fn lead_session(device: &Path) -> rustix::io::Result<()> {
    rustix::process::setsid()?;
    let terminal = rustix::fs::open(device, OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::process::ioctl_tiocsctty(&terminal)?;
    rustix::stdio::dup2_stdin(&terminal)?;
    rustix::stdio::dup2_stdout(&terminal)?;
    rustix::stdio::dup2_stderr(&terminal)
}

/// Waits until the command ends or chiton goes, then ends everything else.
fn watch(line: &UnixStream, root: Pid, launch: &Launch) -> Result<u8> {
    sys::ignore_signals(&[libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGTSTP]);
    // A signal to chiton's process group must not take the keeper along.
    let _ = rustix::process::setsid();
    let _ = rustix::thread::set_name(c"sandbox-keeper");
    let wait = || -> std::io::Result<u8> {
        let (mut child_events, notifier) = UnixStream::pair()?;
        signal_hook::low_level::pipe::register(libc::SIGCHLD, notifier)?;
        loop {
            while let Some((pid, status)) =
                rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)?
            {
                match status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)) {
                    Some(status) if pid == root => return Ok(status as u8),
                    None if pid == root && launch.terminal.is_some() => (&*line).write_all(&[STOPPED])?,
                    _ => {}
                }
            }
            let mut sources = [PollFd::new(line, PollFlags::IN), PollFd::new(&child_events, PollFlags::IN)];
            rustix::io::retry_on_intr(|| rustix::event::poll(&mut sources, None))?;
            if !sources[0].revents().is_empty() {
                return Ok(128 + libc::SIGKILL as u8);
            }
            let _ = child_events.read(&mut [0; 256])?;
        }
    };
    let status = wait();
    clean_up(&launch.temp);
    status.context("cannot watch the sandbox")
}

pub fn clean_up(temp: &Path) {
    end_children();
    let _ = std::fs::remove_dir_all(temp);
}

/// Kills and reaps this subreaper's children, and the orphans that they leave, until there are none.
fn end_children() {
    let own = std::process::id().cast_signed();
    loop {
        // An unreaped child's pid cannot have been reused.
        for child in process::children(own).into_iter().filter_map(Pid::from_raw) {
            let _ = rustix::process::kill_process(child, Signal::KILL);
        }
        loop {
            match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some(_)) => {}
                Ok(None) => break std::thread::sleep(std::time::Duration::from_millis(1)),
                Err(_) => return,
            }
        }
    }
}

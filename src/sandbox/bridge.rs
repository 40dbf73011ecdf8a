//! Carries a terminal, streams and signals to a command that runs on another kernel. Both sides of that use this.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use libc::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Pid, Signal, WaitOptions};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::stdio::stdin;
use rustix::termios::{
    OptionalActions, Termios, Winsize, tcgetattr, tcgetwinsize, tcsetattr, tcsetwinsize,
};
use serde::{Deserialize, Serialize};
use signal_hook::iterator::Signals;

use super::{keeper, unix};
use crate::error::{Context, Result};

/// From outside to inside.
#[derive(Serialize, Deserialize)]
pub enum Control {
    Size { rows: u16, columns: u16 },
    Signal(i32),
}

/// Copies until either side closes. `io::copy` would use `splice`, which gVisor supports only in part.
pub fn copy_stream(mut from: impl Read, mut to: impl Write) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        if to
            .write_all(&buffer[..length])
            .and_then(|()| to.flush())
            .is_err()
        {
            return;
        }
    }
}

/// Carries bytes both ways, on threads of its own.
pub fn relay(port: TcpStream, socket: UnixStream) {
    let _ = port.set_nodelay(true);
    let _ = std::thread::Builder::new().spawn(move || {
        std::thread::scope(|scope| {
            let _ = std::thread::Builder::new().spawn_scoped(scope, || {
                copy_stream(&port, &socket);
                socket.shutdown(Shutdown::Write)
            });
            copy_stream(&socket, &port);
            port.shutdown(Shutdown::Write)
        })
    });
}

/// Returns the modes that the terminal had before.
pub fn enter_raw_mode() -> rustix::io::Result<Termios> {
    let saved = tcgetattr(stdin())?;
    let mut raw = saved.clone();
    raw.make_raw();
    tcsetattr(stdin(), OptionalActions::Now, &raw)?;
    Ok(saved)
}

pub fn catch_signals() -> std::io::Result<Signals> {
    Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGWINCH])
}

/// Sends the terminal's size, and then each signal.
pub fn send_controls(mut signals: Signals, mut inside: impl Write) -> std::io::Result<()> {
    inside.write_all(&serde_json::to_vec(&terminal_size())?)?;
    for signal in signals.forever() {
        let message = if signal == SIGWINCH {
            terminal_size()
        } else {
            Control::Signal(signal)
        };
        inside.write_all(&serde_json::to_vec(&message)?)?;
    }
    Ok(())
}

fn terminal_size() -> Control {
    let (rows, columns) = tcgetwinsize(stdin()).map_or((24, 80), |size| (size.ws_row, size.ws_col));
    Control::Size { rows, columns }
}

pub fn resize(master: &OwnedFd, rows: u16, columns: u16) -> rustix::io::Result<()> {
    tcsetwinsize(
        master,
        Winsize {
            ws_row: rows,
            ws_col: columns,
            ws_xpixel: 0,
            ws_ypixel: 0,
        },
    )
}

/// Makes a terminal this process's own, so that it may ask which job is in the foreground. Returns the master.
pub fn open_terminal() -> rustix::io::Result<OwnedFd> {
    let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    unlockpt(&master)?;
    // It fails for a process that leads its session already.
    let _ = unix::begin_session();
    rustix::process::ioctl_tiocsctty(open_slave(&master)?)?;
    Ok(master)
}

pub fn open_slave(master: impl AsFd) -> rustix::io::Result<OwnedFd> {
    rustix::fs::open(
        ptsname(master, Vec::new())?,
        OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC,
        Mode::empty(),
    )
}

/// Gives the forked child a process group, which is the foreground of the terminal if there is one.
pub fn enter_own_group(terminal: Option<&OwnedFd>) -> rustix::io::Result<()> {
    let Some(master) = terminal else {
        return rustix::process::setpgid(None, None);
    };
    keeper::take_as_streams(&open_slave(master)?)?;
    unix::enter_foreground()
}

/// Reaps every child, as the first process must, until the command has ended.
pub fn wait_for(command: Pid) -> Result<u8> {
    loop {
        let ended = rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::UNTRACED))
            .context("cannot wait for the command")?;
        if let Some((pid, status)) = ended
            && pid == command
        {
            match keeper::exit_status(status) {
                Some(status) => return Ok(status),
                // After Ctrl+Z, no shell out there could bring it back.
                None => drop(rustix::process::kill_process_group(command, Signal::CONT)),
            }
        }
    }
}

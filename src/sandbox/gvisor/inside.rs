//! The inner half of the bridge, which is the sandbox's first process. It offers chiton's ports, and runs
//! the command.

use std::fs::File;
use std::io::{BufReader, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use rustix::fs::{AtFlags, CWD};
use rustix::io::Errno;
use rustix::process::{Pid, Signal};
use rustix::termios::{LocalModes, SpecialCodeIndex, tcgetattr, tcgetpgrp};

use super::{CONTROL_SOCKET, Job};
use crate::error::{Context, Result};
use crate::sandbox::bridge::{
    Control, copy_stream, enter_own_group, open_slave, open_terminal, relay, resize, wait_for,
};
use crate::sandbox::{SETUP_FAILED, keeper, unix};

/// How long to wait for the last output of a command whose children keep its terminal open.
const LAST_OUTPUT: Duration = Duration::from_millis(200);

/// Signals the terminal's foreground job, which may be a shell's child and not the command. gVisor's
/// terminals send no signals of their own.
fn signal_foreground(master: impl AsFd, signal: Signal) {
    // The slave is not kept open, as its last close is what ends the output.
    if let Ok(group) = open_slave(master).and_then(tcgetpgrp) {
        let _ = rustix::process::kill_process_group(group, signal);
    }
}

fn apply(message: Control, terminal: Option<&OwnedFd>, command: Pid) {
    match message {
        Control::Size { rows, columns } => {
            if let Some(master) = terminal
                && resize(master, rows, columns).is_ok()
            {
                signal_foreground(master, Signal::WINCH);
            }
        }
        Control::Signal(number) => {
            if let Some(signal) = Signal::from_named_raw(number) {
                let _ = rustix::process::kill_process_group(command, signal);
            }
        }
    }
}

fn warn_if_ls_fails(on_a_raw_terminal: bool) {
    if rustix::fs::statat(CWD, "/", AtFlags::NO_AUTOMOUNT).err() == Some(Errno::INVAL) {
        let _ = writeln!(
            std::io::stderr(),
            "chiton: this runsc refuses a flag that `ls -l` and `stat` pass, so they fail; `find -ls` works, or upgrade gVisor{}",
            if on_a_raw_terminal { "\r" } else { "" }
        );
    }
}

/// Writes keys to the terminal, and turns Ctrl+C and Ctrl+\ into signals, as a real kernel would.
struct Keys {
    master: File,
}

impl Write for Keys {
    fn write(&mut self, keys: &[u8]) -> std::io::Result<usize> {
        let modes = tcgetattr(&self.master)
            .ok()
            .filter(|modes| modes.local_modes.contains(LocalModes::ISIG));
        let signal_of = |key: &u8| {
            let special = [
                (SpecialCodeIndex::VINTR, Signal::INT),
                (SpecialCodeIndex::VQUIT, Signal::QUIT),
            ];
            special.into_iter().find(|(code, _)| {
                modes
                    .as_ref()
                    .is_some_and(|modes| modes.special_codes[*code] == *key)
            })
        };
        if let Some((_, signal)) = keys.first().and_then(signal_of) {
            signal_foreground(&self.master, signal);
            return Ok(1);
        }
        let plain = keys
            .iter()
            .take_while(|key| signal_of(key).is_none())
            .count();
        self.master.write(&keys[..plain])
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub fn inside(bridge: &Path) -> Result<u8> {
    let Job { launch, ports } = Job::read(bridge)?;
    warn_if_ls_fails(launch.terminal.is_some());
    let mut listeners = Vec::new();
    for port in ports {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).context(SETUP_FAILED)?;
        listeners.push((listener, bridge.join(port.to_string())));
    }
    let control = UnixStream::connect(bridge.join(CONTROL_SOCKET)).context(SETUP_FAILED)?;
    let mut messages = serde_json::Deserializer::from_reader(BufReader::new(control))
        .into_iter()
        .map_while(Result::ok);
    let terminal = match launch.terminal {
        Some(_) => Some(open_terminal().context(SETUP_FAILED)?),
        None => None,
    };
    if let (Some(Control::Size { rows, columns }), Some(master)) = (messages.next(), &terminal) {
        resize(master, rows, columns).context(SETUP_FAILED)?;
    }

    // No thread may start before this fork.
    let Some(command) = unix::fork().context(SETUP_FAILED)? else {
        enter_own_group(terminal.as_ref()).context(SETUP_FAILED)?;
        return Err(keeper::become_command(&launch));
    };
    for (listener, socket) in listeners {
        forward_to_bridge(listener, socket);
    }
    // Nothing is sent on this. It disconnects when the output ends.
    let (output_open, output_ended) = mpsc::channel();
    match &terminal {
        Some(master) => relay_terminal(master, output_open)?,
        None => drop(output_open),
    }
    std::thread::spawn(move || {
        for message in messages {
            apply(message, terminal.as_ref(), command);
        }
    });
    let status = wait_for(command)?;
    let _ = output_ended.recv_timeout(LAST_OUTPUT);
    Ok(status)
}

/// Passes each connection to a port on to the outer half's socket.
fn forward_to_bridge(listener: TcpListener, socket: PathBuf) {
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            if let Ok(socket) = UnixStream::connect(&socket) {
                relay(stream, socket);
            }
        }
    });
}

/// Connects the terminal to the standard streams. Drops `output_open` when its output ends.
fn relay_terminal(master: &OwnedFd, output_open: Sender<()>) -> Result<()> {
    let keys = Keys {
        master: master.try_clone().context(SETUP_FAILED)?.into(),
    };
    let screen = File::from(master.try_clone().context(SETUP_FAILED)?);
    std::thread::spawn(move || copy_stream(std::io::stdin(), keys));
    std::thread::spawn(move || {
        copy_stream(screen, std::io::stdout());
        drop(output_open);
    });
    Ok(())
}

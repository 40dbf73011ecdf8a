//! The half of the bridge that is the sandbox's first process. It offers chiton's ports, and runs the command.

use std::fs::File;
use std::io::{BufReader, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Pid, Signal, WaitOptions};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{LocalModes, SpecialCodeIndex, Winsize, tcgetattr, tcgetpgrp, tcsetwinsize};

use super::{CONTROL, Job, Word, join, pump};
use crate::error::{Context, Result};
use crate::sandbox::{SETUP_FAILED, keeper, unix};

/// For the last output of a command whose children keep its terminal open.
const LAST_OUTPUT: Duration = Duration::from_millis(200);

/// Signals the job that the terminal serves, which a shell may have put in the command's place. gVisor's
/// terminals send no signals of their own.
fn signal_foreground(master: impl AsFd, signal: Signal) {
    // The slave is not kept open, as its last close is what ends the output.
    let _ = open_slave(master)
        .and_then(tcgetpgrp)
        .and_then(|group| rustix::process::kill_process_group(group, signal));
}

fn obey(word: Word, terminal: Option<&OwnedFd>, command: Pid) {
    match (word, terminal) {
        (Word::Size { rows, columns }, Some(master)) => {
            let _ =
                resize(master, rows, columns).map(|()| signal_foreground(master, Signal::WINCH));
        }
        (Word::Size { .. }, None) => {}
        (Word::Signal(number), _) => {
            let _ = Signal::from_named_raw(number)
                .map(|signal| rustix::process::kill_process_group(command, signal));
        }
    }
}

fn resize(master: &OwnedFd, rows: u16, columns: u16) -> rustix::io::Result<()> {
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
fn open_terminal() -> rustix::io::Result<OwnedFd> {
    let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    unlockpt(&master)?;
    // It fails for a process that leads its session already.
    let _ = unix::begin_session();
    rustix::process::ioctl_tiocsctty(open_slave(&master)?).map(|()| master)
}

fn open_slave(master: impl AsFd) -> rustix::io::Result<OwnedFd> {
    rustix::fs::open(
        ptsname(master, Vec::new())?,
        OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC,
        Mode::empty(),
    )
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

/// Types into the terminal, and does the kernel's part for Ctrl+C and Ctrl+\.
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
        self.master.write(
            &keys[..keys
                .iter()
                .take_while(|key| signal_of(key).is_none())
                .count()],
        )
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub fn inside(bridge: &Path) -> Result<u8> {
    let Job { launch, ports } = Job::read(bridge)?;
    warn_if_ls_fails(launch.terminal.is_some());
    let listeners = ports
        .iter()
        .map(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)))
        .collect::<Result<Vec<_>, _>>()
        .context(SETUP_FAILED)?;
    let control = BufReader::new(UnixStream::connect(bridge.join(CONTROL)).context(SETUP_FAILED)?);
    let mut words = serde_json::Deserializer::from_reader(control)
        .into_iter()
        .map_while(Result::ok);
    let terminal = launch
        .terminal
        .as_ref()
        .map(|_| open_terminal())
        .transpose()
        .context(SETUP_FAILED)?;
    if let (Some(Word::Size { rows, columns }), Some(master)) = (words.next(), &terminal) {
        resize(master, rows, columns).context(SETUP_FAILED)?;
    }

    let Some(command) = unix::fork().context(SETUP_FAILED)? else {
        match &terminal {
            Some(master) => open_slave(master)
                .and_then(|slave| keeper::take_as_streams(&slave))
                .and_then(|()| unix::enter_foreground()),
            None => rustix::process::setpgid(None, None),
        }
        .context(SETUP_FAILED)?;
        return Err(keeper::become_command(&launch));
    };
    for (listener, port) in listeners.into_iter().zip(ports) {
        let socket = bridge.join(port.to_string());
        let forward = move |port| {
            for (socket, port) in UnixStream::connect(&socket).into_iter().zip([port]) {
                join(port, socket);
            }
        };
        std::thread::spawn(move || listener.incoming().flatten().for_each(forward));
    }
    let (drained, is_drained) = std::sync::mpsc::channel::<()>();
    match &terminal {
        Some(master) => {
            let copy = || master.try_clone().map(File::from).context(SETUP_FAILED);
            let keys = copy()?;
            let screen = copy()?;
            std::thread::spawn(move || pump(std::io::stdin(), Keys { master: keys }));
            std::thread::spawn(move || {
                pump(screen, std::io::stdout());
                drop(drained);
            });
        }
        None => drop(drained),
    }
    std::thread::spawn(move || words.for_each(|word| obey(word, terminal.as_ref(), command)));
    loop {
        let ended = rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty()))
            .context("cannot wait for the command")?;
        if let Some(status) = ended
            .filter(|(pid, _)| *pid == command)
            .and_then(|(_, status)| keeper::exit_status(status))
        {
            let _ = is_drained.recv_timeout(LAST_OUTPUT);
            return Ok(status);
        }
    }
}

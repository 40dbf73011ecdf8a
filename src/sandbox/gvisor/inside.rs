//! The half of the bridge that is the sandbox's first process. It offers chiton's ports, and runs the command.

use std::fs::File;
use std::io::{BufReader, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::process::{Pid, Signal, WaitOptions};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{LocalModes, SpecialCodeIndex, Winsize, tcgetattr, tcsetwinsize};

use super::{CONTROL, Job, Word, join, pump};
use crate::error::{Context, Result};
use crate::sandbox::{STEP, keeper, linux, unix};

/// For the last output of a command whose children keep its terminal open.
const LAST_OUTPUT: Duration = Duration::from_millis(200);

fn obey(word: Word, terminal: Option<&OwnedFd>, command: Option<Pid>) {
    let signal = match word {
        Word::Size { rows, columns } => terminal
            .and_then(|terminal| {
                tcsetwinsize(terminal, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 })
                    .ok()
            })
            .map(|()| Signal::WINCH),
        Word::Signal(number) => Signal::from_named_raw(number),
    };
    // gVisor's terminals send no signals of their own.
    let _ = command.zip(signal).map(|(command, signal)| rustix::process::kill_process_group(command, signal));
}

/// Types into the terminal, and does the kernel's part for Ctrl+C and Ctrl+\.
struct Keys {
    master: File,
    command: Pid,
}

impl Write for Keys {
    fn write(&mut self, keys: &[u8]) -> std::io::Result<usize> {
        let modes = tcgetattr(&self.master).ok().filter(|modes| modes.local_modes.contains(LocalModes::ISIG));
        let signal_of = |key: &u8| {
            let special = [(SpecialCodeIndex::VINTR, Signal::INT), (SpecialCodeIndex::VQUIT, Signal::QUIT)];
            special
                .into_iter()
                .find(|(code, _)| modes.as_ref().is_some_and(|modes| modes.special_codes[*code] == *key))
        };
        if let Some((_, signal)) = keys.first().and_then(signal_of) {
            let _ = rustix::process::kill_process_group(self.command, signal);
            return Ok(1);
        }
        self.master.write(&keys[..keys.iter().take_while(|key| signal_of(key).is_none()).count()])
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

pub fn inside(bridge: &Path) -> Result<u8> {
    let Job { launch, ports } = Job::read(bridge)?;
    linux::mend_statx()?;
    let listeners = ports
        .iter()
        .map(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, *port)))
        .collect::<Result<Vec<_>, _>>()
        .context(STEP)?;
    let control = BufReader::new(UnixStream::connect(bridge.join(CONTROL)).context(STEP)?);
    let mut words = serde_json::Deserializer::from_reader(control).into_iter().map_while(Result::ok);
    let open = |_| {
        openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)
            .and_then(|master| unlockpt(&master).map(|()| master))
    };
    let terminal = launch.terminal.as_ref().map(open).transpose().context(STEP)?;
    words.next().into_iter().for_each(|size| obey(size, terminal.as_ref(), None));

    let Some(command) = unix::fork().context(STEP)? else {
        match &terminal {
            Some(master) => ptsname(master, Vec::new())
                .and_then(|name| keeper::lead_session(Path::new(&*name.to_string_lossy()))),
            None => rustix::process::setpgid(None, None),
        }
        .context(STEP)?;
        return Err(keeper::become_command(&launch));
    };
    for (listener, port) in listeners.into_iter().zip(ports) {
        let socket = bridge.join(port.to_string());
        let forward = move |port| {
            UnixStream::connect(&socket).into_iter().zip([port]).for_each(|(socket, port)| join(port, socket))
        };
        std::thread::spawn(move || listener.incoming().flatten().for_each(forward));
    }
    let (drained, is_drained) = std::sync::mpsc::channel::<()>();
    match &terminal {
        Some(master) => {
            let copy = || master.try_clone().map(File::from).context(STEP);
            let (keys, screen) = (copy()?, copy()?);
            std::thread::spawn(move || pump(std::io::stdin(), Keys { master: keys, command }));
            std::thread::spawn(move || {
                pump(screen, std::io::stdout());
                drop(drained);
            });
        }
        None => drop(drained),
    }
    std::thread::spawn(move || words.for_each(|word| obey(word, terminal.as_ref(), Some(command))));
    loop {
        let ended = rustix::io::retry_on_intr(|| rustix::process::wait(WaitOptions::empty()))
            .context("cannot wait for the command")?;
        if let Some(status) =
            ended.filter(|(pid, _)| *pid == command).and_then(|(_, status)| keeper::exit_status(status))
        {
            let _ = is_drained.recv_timeout(LAST_OUTPUT);
            return Ok(status);
        }
    }
}

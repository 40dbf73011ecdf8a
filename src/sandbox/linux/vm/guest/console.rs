//! The command's terminal, or its three pipes, and the streams that carry them to the runner.

use std::fs::File;
use std::io::{self, BufReader};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::JoinHandle;

use rustix::process::{Pid, Signal, Uid};

use super::stream::Stream;
use crate::sandbox::bridge::{
    Control, copy_stream, enter_own_group, open_slave, open_terminal, resize,
};
use crate::sandbox::linux::vm::wire::{self, Console, Job, Purpose};

pub enum Streams {
    /// The slave is held so that the output does not end before the command has it.
    Terminal { master: OwnedFd, slave: OwnedFd },
    /// Input, output and errors.
    Pipes {
        commands: [OwnedFd; 3],
        helpers: [OwnedFd; 3],
    },
}

pub struct Carried {
    control: Arc<Stream>,
    outputs: Vec<JoinHandle<()>>,
}

impl Streams {
    pub fn open(job: &Job) -> io::Result<Self> {
        // So that the command can open them again, as `/dev/stdout`.
        let give = |end: &OwnedFd| rustix::fs::fchown(end, Some(Uid::from_raw(job.user)), None);
        if job.launch.terminal.is_some() {
            let master = open_terminal()?;
            let slave = open_slave(&master)?;
            give(&slave)?;
            resize(&master, job.size.0, job.size.1)?;
            return Ok(Self::Terminal { master, slave });
        }
        let [input, output, errors] = [io::pipe()?, io::pipe()?, io::pipe()?];
        let commands = [input.0.into(), output.1.into(), errors.1.into()];
        commands.iter().try_for_each(give)?;
        Ok(Self::Pipes {
            commands,
            helpers: [input.1.into(), output.0.into(), errors.0.into()],
        })
    }

    /// In the command's process.
    pub fn attach(&self) -> rustix::io::Result<()> {
        match self {
            Self::Terminal { master, .. } => enter_own_group(Some(master)),
            Self::Pipes {
                commands: [input, output, errors],
                ..
            } => {
                rustix::stdio::dup2_stdin(input)?;
                rustix::stdio::dup2_stdout(output)?;
                rustix::stdio::dup2_stderr(errors)?;
                enter_own_group(None)
            }
        }
    }

    /// In the helper's.
    pub fn carry(self, command: Pid) -> io::Result<Carried> {
        let (terminal, [input, output, errors]) = match self {
            Self::Terminal { master, slave } => {
                drop(slave);
                let ends = [
                    master.try_clone()?,
                    master.try_clone()?,
                    File::open("/dev/null")?.into(),
                ];
                (Some(master), ends)
            }
            Self::Pipes { commands, helpers } => {
                drop(commands);
                (None, helpers)
            }
        };
        let open = |kind| Stream::open(&Purpose::Console(kind));
        let control = Arc::new(open(Console::Control)?);
        let controls = control.clone();
        std::thread::spawn(move || obey(&controls, terminal.as_ref(), command));
        let typed = open(Console::Input)?;
        std::thread::spawn(move || copy_stream(&typed, File::from(input)));
        let mut outputs = Vec::new();
        for (kind, end) in [(Console::Output, output), (Console::Errors, errors)] {
            let stream = open(kind)?;
            outputs.push(std::thread::spawn(move || {
                copy_stream(File::from(end), &stream);
            }));
        }
        Ok(Carried { control, outputs })
    }
}

fn obey(controls: &Stream, terminal: Option<&OwnedFd>, command: Pid) {
    for message in serde_json::Deserializer::from_reader(BufReader::new(controls))
        .into_iter()
        .map_while(Result::ok)
    {
        // The command may have ended.
        let _ = match (message, terminal) {
            (Control::Size { rows, columns }, Some(master)) => resize(master, rows, columns),
            (Control::Size { .. }, None) => Ok(()),
            (Control::Signal(number), _) => Signal::from_named_raw(number)
                .map_or(Ok(()), |signal| {
                    rustix::process::kill_process_group(command, signal)
                }),
        };
    }
}

impl Carried {
    /// No other process is left, so the output ends.
    pub fn finish(self, status: u8) -> io::Result<()> {
        for output in self.outputs {
            let _ = output.join();
        }
        wire::send(&*self.control, &status)
    }
}

//! Inside the machine. The first process mounts the share, and starts the command and the *helper*, which carries the
//! terminal, hooks and connections, and tells the host of programs and processes.

mod boot;
mod connections;
mod console;
mod processes;
mod stream;
mod traps;

use std::io::{BufReader, PipeReader, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::Mode;
use rustix::process::{Gid, Pid, PidfdFlags, PidfdGetfdFlags, Resource, Rlimit, Signal, Uid};

use self::console::Streams;
use self::processes::Processes;
use self::stream::Stream;
use super::wire::{self, Job, Order, Purpose};
use crate::error::{Context, Error, Result};
use crate::sandbox::linux::{filter, sys};
use crate::sandbox::{SETUP_FAILED, bridge, keeper, unix};

/// When this returns the machine stops, and the runner shows the error.
pub fn init() -> Result<u8> {
    if std::process::id() != 1 {
        return Err(Error::new(
            "this runs only as the first process of a virtual machine",
        ));
    }
    if let Err(error) = run() {
        eprintln!("{}", error.cause);
    }
    // The kernel would otherwise bury that under its panic.
    let _ = rustix::termios::tcdrain(rustix::stdio::stderr());
    rustix::system::reboot(rustix::system::RebootCommand::Restart)
        .map(|()| 1)
        .context("cannot stop the machine")
}

fn run() -> Result<()> {
    boot::mount_share()?;
    let job: Job = Stream::ask(&Purpose::Job).context("cannot hear the host")?;
    boot::set_up(&job).context("cannot set the machine up")?;
    let streams = Streams::open(&job).context("cannot open a terminal")?;
    let (listener_number, mut to_helper) = std::io::pipe().context(SETUP_FAILED)?;
    let Some(command) = unix::fork().context(SETUP_FAILED)? else {
        let error = become_command(&job, &streams, &mut to_helper).unwrap_or_else(|error| error);
        eprintln!("chiton: {}", error.cause);
        std::process::exit(error.status.unwrap_or(125).into());
    };
    drop(to_helper);
    // A process of its own, since this one's `wait` would take the stops of those that it traces.
    let (status, mut to_helper) = std::io::pipe().context(SETUP_FAILED)?;
    if unix::fork().context(SETUP_FAILED)?.is_none() {
        return help(&job, command, streams, listener_number, status)
            .context("the helper has failed");
    }
    drop(streams);
    to_helper
        .write_all(&[bridge::wait_for(command)?])
        .context(SETUP_FAILED)?;
    while rustix::process::wait(rustix::process::WaitOptions::empty()).is_ok() {}
    Ok(())
}

/// Returns why it could not.
fn become_command(job: &Job, streams: &Streams, to_helper: &mut impl Write) -> Result<Error> {
    let step = |result: rustix::io::Result<()>| result.context(SETUP_FAILED);
    step(streams.attach())?;
    step(rustix::process::setrlimit(
        Resource::Nofile,
        Rlimit {
            current: Some(1024),
            maximum: Some(1 << 19),
        },
    ))?;
    step(rustix::thread::set_thread_groups(
        &job.groups
            .iter()
            .copied()
            .map(Gid::from_raw)
            .collect::<Vec<_>>(),
    ))?;
    step(rustix::thread::set_thread_gid(Gid::from_raw(job.group)))?;
    step(rustix::thread::set_thread_uid(Uid::from_raw(job.user)))?;
    step(sys::drop_capabilities())?;
    step(rustix::thread::set_no_new_privs(true))?;
    rustix::process::umask(Mode::from_raw_mode(job.umask));
    std::env::set_current_dir(&job.cwd).context("cannot enter the workspace")?;
    step(sys::close_others_at_exec())?;
    // It stays open while the exec waits, which is until the helper has its copy.
    let listener = sys::install_filter(&filter::guest_program()).context(SETUP_FAILED)?;
    to_helper
        .write_all(&listener.as_raw_fd().to_ne_bytes())
        .context(SETUP_FAILED)?;
    Ok(keeper::become_command(&job.launch))
}

fn take_listener(command: Pid, mut number: PipeReader) -> std::io::Result<OwnedFd> {
    let mut bytes = [0; 4];
    number.read_exact(&mut bytes)?;
    let process = rustix::process::pidfd_open(command, PidfdFlags::empty())?;
    Ok(rustix::process::pidfd_getfd(
        process,
        i32::from_ne_bytes(bytes),
        PidfdGetfdFlags::empty(),
    )?)
}

fn help(
    job: &Job,
    command: Pid,
    streams: Streams,
    listener_number: PipeReader,
    mut status: PipeReader,
) -> std::io::Result<()> {
    // The kernel is to pick any other process when memory runs out.
    std::fs::write("/proc/self/oom_score_adj", "-1000")?;
    rustix::process::setrlimit(
        Resource::Nofile,
        Rlimit {
            current: Some(1 << 16),
            maximum: Some(1 << 16),
        },
    )?;
    let console = streams.carry(command)?;
    let processes = Arc::new(Processes::default());
    let mut orders = BufReader::new(Stream::open(&Purpose::Orders {
        command: command.as_raw_pid(),
    })?);
    wire::receive::<i32>(&mut orders)?;
    let known = processes.clone();
    std::thread::spawn(move || obey(orders, &known));
    let known = processes.clone();
    std::thread::spawn(move || known.report());
    connections::serve(&job.sockets, &processes)?;
    // If the command failed before its filter, it has said why.
    if let Ok(listener) = take_listener(command, listener_number) {
        traps::serve(sys::Listener(listener), processes.clone());
    }

    let mut own_status = [0];
    status.read_exact(&mut own_status)?;
    processes.end_all();
    console.finish(own_status[0])?;
    // The runner ends the machine once it has all the output.
    loop {
        std::thread::park();
    }
}

fn obey(mut orders: BufReader<Stream>, processes: &Processes) -> std::io::Result<()> {
    loop {
        let mut answer = Vec::new();
        match wire::receive(&mut orders)? {
            Order::Describe { thread } => answer = processes.ancestry(thread),
            Order::DescribeIfPatient { thread } if processes::is_patient(thread) => {
                answer = processes.ancestry(thread);
            }
            Order::DescribeIfPatient { .. } => {}
            Order::Signal { pid, signal } => {
                if let Some((pid, signal)) = Pid::from_raw(pid).zip(Signal::from_named_raw(signal))
                {
                    let _ = rustix::process::kill_process(pid, signal);
                }
            }
            Order::Dial { id, port } => {
                drop(std::thread::Builder::new().spawn(move || connections::dial(id, port)));
            }
            // It waits for the host, which may be waiting for this thread.
            Order::ForgetFiles => drop(
                std::thread::Builder::new()
                    .spawn(|| std::fs::write("/proc/sys/vm/drop_caches", "2")),
            ),
        }
        wire::send(orders.get_ref(), &answer)?;
    }
}

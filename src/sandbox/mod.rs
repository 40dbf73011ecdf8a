//! The `supervised` back end: Landlock is the floor, and a seccomp supervisor performs the rest.
//!
//! `docs/architecture.md` explains the mechanism.

#![allow(unsafe_code)]

mod datagrams;
mod descriptors;
mod entries;
mod exec;
mod filter;
mod floor;
mod keeper;
mod metadata;
mod neighbours;
mod open;
mod pointers;
pub mod probes;
mod rename;
mod request;
mod resolve;
mod sockets;
mod supervisor;
mod sys;

use std::ffi::OsString;
use std::io::{IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::{Arc, Weak};

use rustix::fs::Mode;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Resource, Rlimit, Signal};
use serde::{Deserialize, Serialize};

pub use keeper::keep;
pub use sys::note_signal;

use crate::error::{Context, Error, Result};
use crate::event::{Host, Protection};
use crate::gate::{Gate, process};

/// Lowers the Landlock ABI that chiton uses, to try what an older kernel would do.
const ABI_CAP: &str = "CHITON_LANDLOCK_ABI";
const MIN_ABI: u8 = 2;
pub const KEEPER_COMMAND: &str = "__keep";

/// What to run.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub program: OsString,
    pub argv: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    /// The PTY to run on. With none, chiton's own standard streams.
    pub terminal: Option<PathBuf>,
    /// A folder to delete once nothing runs, even if chiton is gone by then.
    pub temp: PathBuf,
}

/// The ways out that the supervisor leads sockets to.
pub struct Exits {
    pub proxy: SocketAddr,
    /// A program that is set to use one of these gets chiton's proxy, which chains to it.
    pub company_proxies: Vec<Host>,
    pub ssh_agent: Option<PathBuf>,
    /// Answers the DNS queries on a socket. The result lives as long as it does.
    pub serve_dns: Box<dyn Fn(OwnedFd) -> Weak<()> + Send + Sync>,
}

#[derive(Serialize, Deserialize)]
struct Orders {
    launch: Launch,
    roots: Vec<OsString>,
    landlock_abi: u8,
}

/// Checks that this kernel can hold a session.
pub fn probe(warnings: &mut Vec<String>) -> Result<Protection> {
    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    let unusable =
        |cause: String, hint: &str| Error::new(format!("cannot set up the sandbox: {cause}")).hint(hint);
    let abi = sys::landlock_abi().map_err(|errno| {
        let hint = "use Linux 5.19 or later with `landlock` in the kernel's lsm= list; \
                    in a container, let its seccomp profile pass the landlock_* calls";
        unusable(format!("Landlock is not available on this kernel ({kernel}): {errno}"), hint)
    })?;
    let cap = std::env::var(ABI_CAP).ok().map(|cap| cap.parse::<u8>()).transpose().context(ABI_CAP)?;
    let landlock_abi = abi.min(cap.unwrap_or(u8::MAX));
    if landlock_abi < MIN_ABI {
        let cause = format!("Landlock ABI {landlock_abi} is older than the {MIN_ABI} that chiton needs");
        return Err(unusable(cause, "use Linux 5.19 or later"));
    }
    if landlock_abi < abi {
        warnings.push(format!("{ABI_CAP} limits Landlock to ABI {landlock_abi}; this kernel has {abi}"));
    }
    let own = rustix::process::pidfd_open(rustix::process::getpid(), PidfdFlags::empty());
    let taken =
        own.and_then(|own| rustix::process::pidfd_getfd(&own, own.as_raw_fd(), PidfdGetfdFlags::empty()));
    Ok(Protection { backend: "supervised".into(), kernel, landlock_abi, pidfd_getfd: taken.is_ok() })
}

/// chiton acts for the agent, so it must hold no right that the agent lacks. Call before any thread starts.
pub fn shed_capabilities() -> Result<()> {
    sys::drop_capabilities().context("cannot drop capabilities")
}

/// A running sandbox. Dropping it ends every process inside.
pub struct Sandbox {
    keeper: Child,
    line: UnixStream,
    root: OwnedFd,
    group: Pid,
    temp: PathBuf,
}

impl Sandbox {
    pub fn start(launch: Launch, protection: &Protection, gate: Arc<Gate>, exits: Exits) -> Result<Self> {
        const STEP: &str = "cannot set up the sandbox";
        let roots = floor::Roots::new(&gate.policy.files);
        let (terminal, temp) = (launch.terminal.clone(), launch.temp.clone());
        let orders = Orders { launch, roots: roots.all(), landlock_abi: protection.landlock_abi };

        // If the keeper is killed, what it kept comes to us.
        rustix::process::set_child_subreaper(Some(rustix::process::getpid())).context(STEP)?;
        let (mut line, far_end) = UnixStream::pair().context(STEP)?;
        rustix::io::fcntl_setfd(&far_end, rustix::io::FdFlags::empty()).context(STEP)?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0(keeper::NAME).args([KEEPER_COMMAND, &far_end.as_raw_fd().to_string()]).env_clear();
        let mut keeper = command.spawn().context(STEP)?;
        drop(far_end);
        // Each connection takes two descriptors. The agent has inherited the user's own limit by now.
        let most = rustix::process::getrlimit(Resource::Nofile).maximum;
        let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
        line.write_all(&[serde_json::to_vec(&orders).context(STEP)?, b"\n".into()].concat()).context(STEP)?;

        let (root, listener) = receive_listener(&mut line).inspect_err(|_| drop(keeper.wait()))?;
        check_oversight(root)?;
        let root_process = process::stat(root.as_raw_pid()).ok_or_else(|| Error::new(STEP))?.process;
        let (group, root) = (root, rustix::process::pidfd_open(root, PidfdFlags::empty()).context(STEP)?);
        let keeper_pid = keeper.id().cast_signed();
        gate.plant_root(keeper_pid, root_process);
        // From here on files get their modes from the agent's umask.
        rustix::process::umask(Mode::empty());
        let inherited = open::Inherited::new(terminal.as_deref());
        supervisor::Supervisor::start(
            listener,
            gate,
            roots,
            inherited,
            keeper_pid,
            exits,
            protection.pidfd_getfd,
        );
        Ok(Self { keeper, line, root, group, temp })
    }

    /// Becomes readable when everything inside has ended.
    pub fn ended(&self) -> Result<OwnedFd> {
        rustix::process::pidfd_open(Pid::from_child(&self.keeper), PidfdFlags::empty())
            .context("cannot watch the sandbox")
    }

    /// Becomes readable when `has_stopped` may have news.
    pub fn stops(&self) -> std::os::fd::BorrowedFd<'_> {
        std::os::fd::AsFd::as_fd(&self.line)
    }

    /// Whether the command has stopped, as it does on Ctrl+Z. It stays so until `resume`.
    pub fn has_stopped(&self) -> bool {
        let mut byte = [0];
        let _ = rustix::net::recv(&self.line, &mut byte, RecvFlags::PEEK | RecvFlags::DONTWAIT);
        byte == [keeper::STOPPED] && (&self.line).read_exact(&mut byte).is_ok()
    }

    pub fn resume(&self) {
        let _ = rustix::process::kill_process_group(self.group, Signal::CONT);
    }

    pub fn signal(&self, signal: Signal) {
        // It may have ended already.
        let _ = rustix::process::pidfd_send_signal(&self.root, signal);
    }

    /// Ends what is still running, and returns the command's status as a shell would.
    pub fn finish(mut self) -> Result<u8> {
        let _ = self.line.shutdown(std::net::Shutdown::Write);
        let status = self.keeper.wait().context("cannot wait for the sandbox")?;
        keeper::clean_up(&self.temp);
        let mut complaint = Vec::new();
        let _ = self.line.read_to_end(&mut complaint);
        match serde_json::from_slice(&complaint) {
            Ok(error) => Err(error),
            Err(_) => Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(125) as u8),
        }
    }
}

/// The supervisor reads each call's arguments from memory, and judges each exec at a ptrace stop.
fn check_oversight(root: Pid) -> Result<()> {
    use rustix::io::Errno;
    // Both attempts are meant to fail, only not for want of permission.
    let (what, refusal) = match sys::read_memory(root.as_raw_pid(), 0, &mut [0]) {
        Err(Errno::FAULT) => ("use ptrace on it", sys::trace(root.as_raw_pid(), sys::Trace::Interrupt).err()),
        result => ("read its memory", result.err()),
    };
    refusal.filter(|errno| *errno != Errno::SRCH).map_or(Ok(()), |errno| {
        Err(Error::new(format!("cannot set up the sandbox: chiton may not {what}: {errno}")).hint(
            "set kernel.yama.ptrace_scope to 0 or 1; in a container, let its seccomp profile pass ptrace and process_vm_readv",
        ))
    })
}

/// The launcher sends its pid with the listener attached, or else an error.
fn receive_listener(line: &mut UnixStream) -> Result<(Pid, OwnedFd)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let mut head = [0; 4];
    let received = rustix::net::recvmsg(
        &*line,
        &mut [IoSliceMut::new(&mut head)],
        &mut attached,
        RecvFlags::CMSG_CLOEXEC,
    );
    let mut message = head[..received.context("cannot hear the sandbox")?.bytes].to_vec();
    if let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = attached.drain().next()
        && let Some(found) = Pid::from_raw(i32::from_ne_bytes(head)).zip(descriptors.next())
    {
        return Ok(found);
    }
    let _ = line.read_to_end(&mut message);
    Err(serde_json::from_slice(&message)
        .unwrap_or_else(|_| Error::new("cannot set up the sandbox: its launcher died")))
}

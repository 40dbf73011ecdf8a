//! The back ends, and the keeper that starts each of them. `docs/architecture.md` explains the mechanisms.
#![allow(unsafe_code)]

#[cfg(target_os = "linux")]
pub mod gvisor;
mod keeper;
#[cfg(target_os = "linux")]
mod linux;
pub mod probes;
#[cfg(target_os = "linux")]
mod roots;
pub mod seatbelt;
mod unix;

use std::ffi::OsString;
use std::io::{IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::{Arc, Weak};

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::process::{Pid, Resource, Rlimit, Signal};
use serde::{Deserialize, Serialize};

pub use keeper::keep;
#[cfg(target_os = "linux")]
use linux as native;
pub use native::{PROBE, adopt_orphans, probe, shed_capabilities};
#[cfg(not(target_os = "linux"))]
use seatbelt as native;
pub use unix::note_signal;

use crate::error::{Context, Error, Result};
use crate::event::{Host, Protection};
use crate::gate::Gate;
use crate::policy::fixed::Confinement;
use crate::process;

pub const KEEPER_COMMAND: &str = "__keep";
const STEP: &str = "cannot set up the sandbox";

/// What to run.
#[derive(Clone, Serialize, Deserialize)]
pub struct Launch {
    pub program: OsString,
    pub argv: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    /// The PTY to run on. With none, chiton's own standard streams.
    pub terminal: Option<PathBuf>,
    /// A folder to delete once nothing runs, even if chiton is gone by then.
    pub temp: PathBuf,
}

/// The ways out of the sandbox.
pub struct Exits {
    pub proxy: SocketAddr,
    /// A program that is set to use one of these gets chiton's proxy, which chains to it.
    pub company_proxies: Vec<Host>,
    pub ssh_agent: Option<PathBuf>,
    /// Answers the DNS queries on a socket. The result lives as long as it does.
    pub serve_dns: Box<dyn Fn(OwnedFd) -> Weak<()> + Send + Sync>,
}

/// For a back end whose policy is fixed at launch.
pub struct Fixed {
    pub confinement: Confinement,
    /// Those of the proxy, the hooks and the gateways, on loopback.
    pub ports: Vec<u16>,
}

/// What the keeper's child does to itself before it becomes the command.
#[derive(Serialize, Deserialize)]
enum Restraint {
    Supervised {
        roots: Vec<OsString>,
        abi: u8,
        traps_walks: bool,
    },
    Landlock {
        read: Vec<OsString>,
        write: Vec<OsString>,
        ports: Vec<u16>,
        abi: u8,
    },
    /// The command is one that confines the agent.
    Delegated,
}

#[derive(Serialize, Deserialize)]
struct Orders {
    launch: Launch,
    restraint: Restraint,
}

#[derive(PartialEq, Eq)]
pub enum News {
    None,
    /// As on Ctrl+Z. It stays so until `resume`.
    Stopped,
    Ended,
}

/// A running sandbox. Dropping it ends every process inside.
pub struct Sandbox {
    keeper: Child,
    line: UnixStream,
    root: Pid,
    temp: PathBuf,
}

impl Sandbox {
    pub fn start(
        launch: Launch,
        protection: &Protection,
        gate: Arc<Gate>,
        exits: Exits,
        fixed: Option<Fixed>,
    ) -> Result<Self> {
        native::start(launch, protection, gate, exits, fixed)
    }

    /// Returns once the command is confined, with its seccomp listener if it has one.
    fn launch(orders: &Orders, gate: &Gate) -> Result<(Self, Option<OwnedFd>)> {
        // If the keeper is killed, what it kept comes to us.
        adopt_orphans(true)?;
        let (mut line, far_end) = UnixStream::pair().context(STEP)?;
        rustix::io::fcntl_setfd(&far_end, rustix::io::FdFlags::empty()).context(STEP)?;
        // Unlike the original, this copy is inherited.
        let watches = rustix::io::dup(gate.journal_watches()).context(STEP)?;
        let duty = gate.keepers_duty(watches.as_raw_fd());
        let own = if cfg!(target_os = "linux") {
            "/proc/self/exe".into()
        } else {
            std::env::current_exe().context(STEP)?
        };
        let mut command = Command::new(own);
        command
            .arg0(keeper::NAME)
            .args([KEEPER_COMMAND, &far_end.as_raw_fd().to_string()])
            .env_clear();
        let mut keeper = command.spawn().context(STEP)?;
        drop((far_end, watches));
        // Each connection takes two descriptors. The agent has inherited the user's own limit by now.
        let most = rustix::process::getrlimit(Resource::Nofile).maximum;
        let _ = rustix::process::setrlimit(
            Resource::Nofile,
            Rlimit {
                current: most.or(Some(10_240)),
                maximum: most,
            },
        );
        line.write_all(
            &[
                serde_json::to_vec(&(orders, duty)).context(STEP)?,
                b"\n".into(),
            ]
            .concat(),
        )
        .context(STEP)?;

        let (root, listener) = receive_root(&mut line).inspect_err(|_| drop(keeper.wait()))?;
        // With no supervisor to wait for, it may have ended already.
        if let Some(stat) = process::stat(root.as_raw_pid()) {
            gate.plant_root(keeper.id().cast_signed(), stat.process);
        }
        Ok((
            Self {
                keeper,
                line,
                root,
                temp: orders.launch.temp.clone(),
            },
            listener,
        ))
    }

    /// Becomes readable when there is `news`.
    pub fn line(&self) -> BorrowedFd<'_> {
        self.line.as_fd()
    }

    pub fn news(&self) -> News {
        let mut byte = [0];
        match rustix::net::recv(&self.line, &mut byte, RecvFlags::PEEK | RecvFlags::DONTWAIT) {
            Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => News::None,
            _ if byte == [keeper::STOPPED] && (&self.line).read_exact(&mut byte).is_ok() => {
                News::Stopped
            }
            _ => News::Ended,
        }
    }

    pub fn resume(&self) {
        let _ = rustix::process::kill_process_group(self.root, Signal::CONT);
    }

    /// The keeper sends it, as only a parent knows that a pid is still its child's.
    pub fn signal(&self, signal: Signal) {
        let _ = (&self.line).write_all(&[signal.as_raw() as u8]);
    }

    /// Ends what is still running, and returns the command's status as a shell would.
    pub fn finish(mut self) -> Result<u8> {
        let _ = self.line.shutdown(std::net::Shutdown::Write);
        let status = self.keeper.wait().context("cannot wait for the sandbox")?;
        keeper::clean_up(self.root, &self.temp);
        let mut complaint = Vec::new();
        let _ = self.line.read_to_end(&mut complaint);
        serde_json::from_slice(&complaint).map_or(Ok(shell_status(status)), Err)
    }
}

fn shell_status(status: std::process::ExitStatus) -> u8 {
    status
        .code()
        .or(status.signal().map(|signal| 128 + signal))
        .unwrap_or(125) as u8
}

/// The launcher sends a mark and its pid, with any listener attached, or else an error.
fn receive_root(line: &mut UnixStream) -> Result<(Pid, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let mut head = [0; 5];
    let received = rustix::net::recvmsg(
        &*line,
        &mut [IoSliceMut::new(&mut head)],
        &mut attached,
        RecvFlags::empty(),
    );
    let mut message = head[..received.context("cannot hear the sandbox")?.bytes].to_vec();
    if let [keeper::CONFINED, a, b, c, d] = message[..]
        && let Some(root) = Pid::from_raw(i32::from_ne_bytes([a, b, c, d]))
    {
        let listener = attached.drain().find_map(|part| {
            if let RecvAncillaryMessage::ScmRights(mut all) = part {
                all.next()
            } else {
                None
            }
        });
        listener
            .iter()
            .try_for_each(|listener| {
                rustix::io::fcntl_setfd(listener, rustix::io::FdFlags::CLOEXEC)
            })
            .context(STEP)?;
        return Ok((root, listener));
    }
    let _ = line.read_to_end(&mut message);
    Err(serde_json::from_slice(&message).unwrap_or_else(|_| {
        Error::new(format!("{STEP}: its launcher died")).hint("`chiton doctor` tests this machine")
    }))
}

//! chiton's side of a running keeper.

use std::io::{IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};

use rustix::io::{Errno, FdFlags};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::process::{Pid, Resource, Rlimit, Signal};

use super::launch::{CONFINED, KEEPER_COMMAND, KEEPER_NAME, Orders, STOPPED};
use super::{SETUP_FAILED, cleanup, unix};
use crate::error::{Context, Error, Result};
use crate::gate::Gate;
use crate::process;

/// What has happened to the command.
#[derive(PartialEq, Eq)]
pub enum News {
    None,
    /// As on Ctrl+Z. It stays stopped until `resume`.
    Stopped,
    Ended,
}

/// Dropping this closes the channel, on which the keeper kills every process in the sandbox.
pub struct KeeperHandle {
    pub process: Child,
    /// The command, which is the keeper's child.
    pub root: Pid,
    channel: UnixStream,
    temp: PathBuf,
    /// Called once no process is left.
    pub on_end: Option<Box<dyn FnOnce() + Send>>,
}

impl KeeperHandle {
    /// Returns once the command is confined, with its seccomp listener if it has one.
    pub fn spawn(orders: &Orders, gate: &Gate) -> Result<(Self, Option<OwnedFd>)> {
        // If the keeper is killed, its descendants become our children.
        crate::process::adopt_orphans(true)?;
        let (mut channel, far_end) = UnixStream::pair().context(SETUP_FAILED)?;
        rustix::io::fcntl_setfd(&far_end, FdFlags::empty()).context(SETUP_FAILED)?;
        // Unlike the original, this copy is inherited.
        let watches = rustix::io::dup(gate.changes.journal().watches()).context(SETUP_FAILED)?;
        let recovery = gate.recovery_spec(watches.as_raw_fd());
        let mut keeper = keeper_command(&far_end)?.spawn().context(SETUP_FAILED)?;
        drop((far_end, watches));
        // Only now, so that the agent inherits the user's own limit.
        raise_descriptor_limit();

        let mut message = serde_json::to_vec(&(orders, recovery)).context(SETUP_FAILED)?;
        message.push(b'\n');
        channel.write_all(&message).context(SETUP_FAILED)?;

        let (root, listener) = receive_root(&mut channel).inspect_err(|_| drop(keeper.wait()))?;
        // With no supervisor to wait for, it may have ended already.
        if gate.policy.capabilities.is_machine {
            gate.plant_root(keeper.id().cast_signed(), process::guest::COMMAND);
        } else if let Some(stat) = process::stat(root.as_raw_pid()) {
            gate.plant_root(keeper.id().cast_signed(), stat.process);
        }
        let handle = Self {
            process: keeper,
            root,
            channel,
            temp: orders.launch.temp.clone(),
            on_end: None,
        };
        Ok((handle, listener))
    }

    /// Becomes readable when there is `news`.
    pub fn channel(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    pub fn news(&self) -> News {
        let mut byte = [0];
        // Only a peek, because the first byte of an error must stay for `finish`.
        let peeked = rustix::net::recv(
            &self.channel,
            &mut byte,
            RecvFlags::PEEK | RecvFlags::DONTWAIT,
        );
        if matches!(peeked, Err(Errno::AGAIN | Errno::INTR)) {
            News::None
        } else if byte == [STOPPED] && (&self.channel).read_exact(&mut byte).is_ok() {
            News::Stopped
        } else {
            News::Ended
        }
    }

    pub fn resume(&self) {
        let _ = rustix::process::kill_process_group(self.root, Signal::CONT);
    }

    /// The keeper sends it, as only a parent knows that a pid is still its child's.
    pub fn signal(&self, signal: Signal) {
        let _ = (&self.channel).write_all(&[signal.as_raw() as u8]);
    }

    /// Kills what is still running, and returns the command's status as a shell would.
    pub fn finish(mut self) -> Result<u8> {
        let _ = self.channel.shutdown(std::net::Shutdown::Write);
        let status = self.process.wait().context("cannot wait for the sandbox")?;
        // The keeper has done the same, unless it was killed.
        cleanup::kill_all(self.root);
        if let Some(on_end) = self.on_end.take() {
            on_end();
        }
        cleanup::remove_temp(&self.temp);
        let mut last_message = Vec::new();
        let _ = self.channel.read_to_end(&mut last_message);
        match serde_json::from_slice::<Error>(&last_message) {
            Ok(error) => Err(error),
            Err(_) => Ok(unix::shell_status(status)),
        }
    }
}

fn keeper_command(channel: &UnixStream) -> Result<Command> {
    let mut command = crate::os::own_command().context(SETUP_FAILED)?;
    command
        .arg0(KEEPER_NAME)
        .args([KEEPER_COMMAND, &channel.as_raw_fd().to_string()])
        .env_clear();
    Ok(command)
}

/// Each connection through the proxy takes two of chiton's descriptors.
fn raise_descriptor_limit() {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    let current = maximum.or(Some(10_240));
    let _ = rustix::process::setrlimit(Resource::Nofile, Rlimit { current, maximum });
}

/// Receives the pid of the confined command and any seccomp listener, or else the error that stopped it.
fn receive_root(channel: &mut UnixStream) -> Result<(Pid, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    let mut head = [0; 5];
    let received = rustix::net::recvmsg(
        &*channel,
        &mut [IoSliceMut::new(&mut head)],
        &mut attached,
        RecvFlags::empty(),
    )
    .context("cannot hear the sandbox")?;
    let mut message = head[..received.bytes].to_vec();
    if let [CONFINED, a, b, c, d] = message[..]
        && let Some(root) = Pid::from_raw(i32::from_ne_bytes([a, b, c, d]))
    {
        let listener = attached.drain().find_map(|part| match part {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        if let Some(listener) = &listener {
            rustix::io::fcntl_setfd(listener, FdFlags::CLOEXEC).context(SETUP_FAILED)?;
        }
        return Ok((root, listener));
    }
    let _ = channel.read_to_end(&mut message);
    Err(serde_json::from_slice(&message).unwrap_or_else(|_| {
        Error::new(format!("{SETUP_FAILED}: its launcher died"))
            .hint("`chiton doctor` tests this machine")
    }))
}

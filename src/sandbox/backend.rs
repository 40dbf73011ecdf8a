//! The interface that every back end implements.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::process::Signal;

use super::SETUP_FAILED;
use super::handle::KeeperHandle;
use super::launch::Launch;
use crate::error::{Error, Result};
use crate::event::{Host, Protection};
use crate::gate::Gate;
use crate::policy::Policy;
use crate::policy::backend::{BackendKind, Capabilities};
use crate::policy::fixed::Confinement;
use crate::process::TreeControl;

/// One way to confine a command.
///
/// Every back end starts its command below a keeper process, so the provided methods control the
/// command through that. `TreeControl` freezes and kills the whole tree; it is a trait of its own
/// because the gate, which lies below this layer, does that at a budget.
pub trait Backend: TreeControl {
    fn kind(&self) -> BackendKind;

    /// The table is in `policy`, so that lower layers can read it too.
    fn capabilities(&self) -> Capabilities {
        self.kind().capabilities()
    }

    /// Checks that this machine can run the back end, and says what protection it will give.
    fn probe(&self, warnings: &mut Vec<String>) -> Result<Protection>;

    /// Checks what only the policy names, before anything is started.
    fn check(&self, _policy: &Policy, _warnings: &mut Vec<String>) -> Result<()> {
        Ok(())
    }

    /// Starts the command. None of its code runs before it is confined.
    fn launch(&self, setup: Setup) -> Result<KeeperHandle>;

    /// Sends a signal to the command alone.
    fn signal(&self, keeper: &KeeperHandle, signal: Signal) {
        keeper.signal(signal);
    }

    /// Lets the command's process group go on after a stop, such as Ctrl+Z.
    fn resume(&self, keeper: &KeeperHandle) {
        keeper.resume();
    }

    /// Kills every process that is left, and returns the command's status as a shell would.
    fn kill(&self, keeper: KeeperHandle) -> Result<u8> {
        keeper.finish()
    }
}

/// Everything that a back end may need to start a command.
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub struct Setup<'a> {
    pub launch: Launch,
    /// What [`Backend::probe`] found.
    pub protection: &'a Protection,
    pub gate: Arc<Gate>,
    pub exits: Exits,
    /// Present if the back end's policy is fixed at launch.
    pub fixed: Option<Fixed>,
}

impl Setup<'_> {
    pub fn fixed(&self) -> Result<&Fixed> {
        self.fixed.as_ref().ok_or_else(|| Error::new(SETUP_FAILED))
    }
}

/// Takes a datagram, unless it is a DNS query, and says whether it did.
pub type Route = Box<dyn Fn(&[u8]) -> bool + Send>;

/// The ways out of the sandbox.
pub struct Exits {
    pub proxy: SocketAddr,
    /// The user's upstream proxies. A connection to one goes to chiton's proxy, which chains to it.
    pub upstream_proxies: Vec<Host>,
    /// The sockets of chiton's filters in front of the user's ssh-agent and gpg-agent.
    pub key_agents: Vec<PathBuf>,
    /// The abstract names of the sockets for hooks and MCP gateways.
    pub session_sockets: Vec<String>,
    /// Starts answering the DNS queries on a socket.
    pub serve_datagrams: Box<dyn Fn(OwnedFd, Route) + Send + Sync>,
}

/// The whole policy, for a back end that takes it once at launch.
pub struct Fixed {
    pub confinement: Confinement,
    /// The loopback ports of the proxy, the hooks and the MCP gateways.
    pub ports: Vec<u16>,
}

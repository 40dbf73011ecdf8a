//! The connections to the proxy that the supervisor has announced. No other is served.

use std::collections::HashMap;
use std::sync::Mutex;

use crate::calls::Origin;
use crate::event::{CallId, Host};
use crate::sync::lock;

/// A sandboxed process that is connecting to the proxy, or to the filter before the ssh-agent.
pub struct Peer {
    pub origin: Origin,
    /// Where it thinks that it is connecting, if it does not know of the proxy.
    pub diverted: Option<Diverted>,
}

pub struct Diverted {
    pub host: Host,
    /// The call that it was allowed for, or why it was not.
    pub decision: Result<Option<CallId>, String>,
}

/// The address of a client's own end.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum PeerAddress {
    Port(u16),
    Abstract(Vec<u8>),
}

#[derive(Default)]
pub struct Peers(Mutex<HashMap<PeerAddress, Peer>>);

impl Peers {
    pub fn expect(&self, address: PeerAddress, peer: Peer) {
        lock(&self.0).insert(address, peer);
    }

    pub fn take(&self, address: &PeerAddress) -> Option<Peer> {
        lock(&self.0).remove(address)
    }
}

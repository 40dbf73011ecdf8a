//! A fork's ports of its own. A server whose port is taken listens on another, and the session's processes never learn of it.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::Mutex;

use crate::event::{Host, Port};
use crate::sync::lock;

/// Of claims, and of sockets whose address is remembered.
const MAX_REMEMBERED: usize = 256;

#[derive(Default)]
pub struct Ports {
    /// The real port for each one that was taken. It stays when the server ends, so that a connection is then refused.
    moved: Mutex<BTreeMap<u16, u16>>,
    claims: Mutex<HashMap<u16, File>>,
    /// By inode, the address that each of the latest moved sockets asked for.
    wanted: Mutex<BTreeMap<u64, SocketAddr>>,
    /// Held while a bind is decided and made.
    pub binding: Mutex<()>,
}

impl Ports {
    pub fn real(&self, port: u16) -> u16 {
        lock(&self.moved).get(&port).copied().unwrap_or(port)
    }

    pub fn apparent(&self, real: u16) -> u16 {
        let moved = lock(&self.moved);
        let found = moved.iter().find(|(_, to)| **to == real);
        found.map_or(real, |(inside, _)| *inside)
    }

    /// Where a connection to `address` really goes.
    pub fn route(&self, mut address: SocketAddr) -> SocketAddr {
        if Host::from(address).is_loopback() {
            address.set_port(self.real(address.port()));
        }
        address
    }

    pub fn moved(&self) -> Vec<Port> {
        let moved = lock(&self.moved);
        moved
            .iter()
            .map(|(&inside, &outside)| Port { inside, outside })
            .collect()
    }

    pub fn set_moved(&self, port: Port) {
        lock(&self.moved).insert(port.inside, port.outside);
    }

    pub fn note_socket(&self, inode: u64, wanted: SocketAddr) {
        let mut sockets = lock(&self.wanted);
        if sockets.len() == MAX_REMEMBERED {
            sockets.pop_first();
        }
        sockets.insert(inode, wanted);
    }

    pub fn wanted_by(&self, inode: u64) -> Option<SocketAddr> {
        lock(&self.wanted).get(&inode).copied()
    }

    /// False if another session has this port. The kernel lets two sockets bind one port, and fails only the second
    /// `listen`, by when it is too late to move. `run` is the store's folder of locks.
    pub fn claim(&self, port: u16, run: &Path) -> bool {
        let mut claims = lock(&self.claims);
        if claims.contains_key(&port) || claims.len() == MAX_REMEMBERED {
            return true;
        }
        let folder = run.join("ports");
        let Ok(file) = std::fs::create_dir_all(&folder)
            .and_then(|()| File::create(folder.join(port.to_string())))
        else {
            return true;
        };
        let is_free = file.try_lock().is_ok();
        if is_free {
            claims.insert(port, file);
        }
        is_free
    }
}

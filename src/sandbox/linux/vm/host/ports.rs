//! Offers the guest's servers on the host's loopback address.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::event::{Body, Port};
use crate::gate::Gate;
use crate::gate::servers::Listener;
use crate::sandbox::linux::sys;
use crate::sync::lock;

const MAX_PORTS: usize = 128;
/// Connections that the helper has yet to come for.
const MAX_WAITING: usize = 256;

#[derive(Default)]
pub struct Forwarded {
    /// By the guest's port.
    listeners: Mutex<HashMap<u16, Arc<TcpListener>>>,
    waiting: Mutex<HashMap<u64, TcpStream>>,
    accepted: AtomicU64,
}

fn bind(port: u16) -> io::Result<TcpListener> {
    let socket = rustix::net::socket_with(
        AddressFamily::INET,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    rustix::net::sockopt::set_socket_reuseaddr(&socket, true)?;
    sys::confine_to_loopback(&socket)?;
    rustix::net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, port))?;
    rustix::net::listen(&socket, MAX_WAITING as i32)?;
    Ok(socket.into())
}

impl Forwarded {
    /// Listens on the same port, or on another if that is taken. None if it does so already, or has too many.
    pub fn offer(&self, inside: u16, gate: &Gate) -> io::Result<Option<Arc<TcpListener>>> {
        let mut listeners = lock(&self.listeners);
        if inside == 0 || listeners.len() == MAX_PORTS || listeners.contains_key(&inside) {
            return Ok(None);
        }
        let servers = &gate.network.servers;
        let real = servers.ports.real(inside);
        // Another program's listener counts at any address, as `localhost` could lead to it.
        let usual = (servers.on_port(inside) == Listener::Nobody).then(|| bind(real));
        let listener = usual.and_then(Result::ok).map_or_else(|| bind(0), Ok)?;
        let outside = listener.local_addr()?.port();
        if outside != real {
            servers.ports.set_moved(Port { inside, outside });
            let text = format!(
                "port {inside} is taken, so from outside this machine it is http://localhost:{outside}"
            );
            gate.context.recorder.note(None, Body::Notice { text });
        }
        servers.add_port(outside);
        servers.add_socket(rustix::fs::fstat(&listener)?.st_ino);
        Ok(Some(
            listeners.entry(inside).or_insert(listener.into()).clone(),
        ))
    }

    pub fn keep_only(&self, ports: &[u16]) {
        for (_, listener) in lock(&self.listeners).extract_if(|port, _| !ports.contains(port)) {
            // This also ends the thread that accepts.
            let _ = rustix::net::shutdown(&*listener, rustix::net::Shutdown::Both);
        }
    }

    /// Returns the id by which the helper comes for it.
    pub fn hold(&self, connection: TcpStream) -> Option<u64> {
        let id = self.accepted.fetch_add(1, SeqCst);
        let mut waiting = lock(&self.waiting);
        (waiting.len() < MAX_WAITING).then(|| {
            waiting.insert(id, connection);
            id
        })
    }

    pub fn take(&self, id: u64) -> Option<TcpStream> {
        lock(&self.waiting).remove(&id)
    }
}

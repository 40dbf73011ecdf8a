//! In a fork, a server whose port is taken is bound to another one. These calls keep that from showing.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;

use rustix::io::{Errno, Result};

use super::caller::Reply;
use super::datagrams::{self, give_address};
use super::descriptors::inode;
use super::divert::local_port;
use super::request::Request;
use crate::event::{Body, Host, Port};
use crate::gate::servers::Listener;
use crate::sync::lock;

pub fn may_move(request: &Request, port: u16) -> bool {
    let exits = &request.exits;
    let is_proxy = port == exits.proxy.port()
        || exits
            .upstream_proxies
            .iter()
            .any(|proxy| proxy.port() == port);
    !is_proxy && request.gate.network.may_move(port)
}

pub fn bind(request: &Request, socket: &OwnedFd, wanted: SocketAddr) -> Result<()> {
    let context = &request.gate.context;
    let servers = &request.gate.network.servers;
    let ports = &servers.ports;
    let _one_at_a_time = lock(&ports.binding);
    let bind_to = |port| rustix::net::bind(socket, &SocketAddr::new(wanted.ip(), port));
    let inside = wanted.port();
    let real = ports.real(inside);
    let listener = servers.on_port(inside);
    // Another program's listener counts at any address, as `localhost` could lead to it.
    let is_free = listener != Listener::Host
        && (real != inside || ports.claim(inside, &context.store.run_folder()));
    match is_free.then(|| bind_to(real)) {
        Some(Err(Errno::ADDRINUSE)) if listener == Listener::Session => {
            return Err(Errno::ADDRINUSE);
        }
        Some(Err(Errno::ADDRINUSE)) | None => {
            bind_to(0)?;
            let outside = local_port(socket)?;
            ports.set_moved(Port { inside, outside });
            let text = format!(
                "port {inside} is taken, so from outside this fork it is http://localhost:{outside}"
            );
            context.recorder.note(None, Body::Notice { text });
        }
        Some(result) => result?,
    }
    if ports.real(inside) != inside {
        ports.note_socket(inode(socket)?, wanted);
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Own,
    Peer,
}

/// `getsockname` and `getpeername`.
pub fn address_of(
    request: &Request,
    end: End,
    fd: i32,
    address: u64,
    length: u64,
) -> Result<Reply> {
    match (apparent_address(request, end, fd), end) {
        (Some(apparent), _) => {
            give_address(request, apparent, address, length).map(|()| Reply::DONE)
        }
        (None, End::Own) => datagrams::own_address(request, fd, address, length),
        (None, End::Peer) => datagrams::peer_address(request, fd, address, length),
    }
}

/// None if the real one will do.
fn apparent_address(request: &Request, end: End, fd: i32) -> Option<SocketAddr> {
    let ports = &request.gate.network.servers.ports;
    if ports.moved().is_empty() {
        return None;
    }
    let Some(socket) = request.sockets.get(&request.task, fd).ok()? else {
        return ports
            .wanted_by(request.task.file_at(fd).ok()?.st_ino)
            .filter(|_| end == End::Own);
    };
    let real = match end {
        End::Own => rustix::net::getsockname(&socket).ok()?,
        End::Peer => rustix::net::getpeername(&socket).ok()??,
    };
    let real = SocketAddr::try_from(real).ok()?;
    let apparent = SocketAddr::new(real.ip(), ports.apparent(real.port()));
    (apparent != real && Host::from(real).is_loopback()).then_some(apparent)
}

//! Makes a TCP connection for a process of the sandbox.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::io::{Errno, Result};
use rustix::net::AddressFamily;

use super::caller::Caller;
use crate::event::Host;
use crate::gate::servers::Listener;
use crate::gate::{Diverted, Peer, PeerAddress, Refusal};
use crate::sandbox::backend::Exits;

pub fn local_port(socket: &OwnedFd) -> Result<u16> {
    SocketAddr::try_from(rustix::net::getsockname(socket)?).map(|local| local.port())
}

pub fn refused(refusal: Refusal) -> Errno {
    if refusal == Refusal::Missing {
        Errno::CONNREFUSED
    } else {
        Errno::ACCESS
    }
}

/// Connects to the proxy, whatever the address, unless the server is one of the session's own.
pub fn connect_inet(
    caller: &dyn Caller,
    exits: &Exits,
    socket: &OwnedFd,
    address: SocketAddr,
    family: AddressFamily,
) -> Result<()> {
    if address.is_ipv6() != (family == AddressFamily::INET6) {
        return Err(Errno::AFNOSUPPORT);
    }
    let origin = caller.origin();
    let host = caller.gate().network.names.host_at(address);
    let mut diverted = None;
    if host != Host::from(exits.proxy) && !exits.upstream_proxies.contains(&host) {
        let decision = match caller
            .gate()
            .network
            .connect(&origin, &host, &|| caller.is_waiting())
        {
            // An HTTP client can be told why.
            Err(Refusal::Denied(reason)) if host.port() == 80 => Err(reason),
            decided => Ok(decided.map_err(refused)?),
        };
        // The session's own servers are not watched, and a closed port must refuse the connection itself.
        if decision.is_ok()
            && host.is_loopback()
            && caller.gate().network.servers.on_port(host.port()) != Listener::Host
        {
            let ports = &caller.gate().network.servers.ports;
            return rustix::net::connect(socket, &ports.route(address));
        }
        diverted = Some(Diverted { host, decision });
    }
    let proxy = exits.proxy;
    let loopback = if address.is_ipv6() {
        Ipv4Addr::LOCALHOST.to_ipv6_mapped().into()
    } else {
        proxy.ip()
    };
    if local_port(socket)? == 0 {
        rustix::net::bind(socket, &SocketAddr::new(loopback, 0))?;
    }
    let connect = || rustix::net::connect(socket, &SocketAddr::new(loopback, proxy.port()));
    introduce(
        caller,
        PeerAddress::Port(local_port(socket)?),
        Peer { origin, diverted },
        connect,
    )
}

/// Tells one of chiton's own servers who is about to connect.
pub fn introduce(
    caller: &dyn Caller,
    address: PeerAddress,
    peer: Peer,
    connect: impl FnOnce() -> Result<()>,
) -> Result<()> {
    caller.gate().network.peers.expect(address.clone(), peer);
    let result = connect();
    if !matches!(result, Ok(()) | Err(Errno::INPROGRESS | Errno::ALREADY)) {
        caller.gate().network.peers.take(&address);
    }
    result
}

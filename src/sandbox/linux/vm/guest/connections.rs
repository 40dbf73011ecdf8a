//! What leads out of a machine that has no network: the session's sockets, name lookups and TCP connections.

use std::io::{self, BufReader};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener, UnixStream};
use std::sync::Arc;

use rustix::io::Errno;

use super::processes::Processes;
use super::stream::{Stream, carry};
use crate::sandbox::linux::datagrams::STUB;
use crate::sandbox::linux::vm::wire::{self, Ancestry, Purpose};

pub fn serve(sockets: &[String], processes: &Arc<Processes>) -> io::Result<()> {
    for name in sockets {
        let listener = UnixListener::bind_addr(&net::SocketAddr::from_abstract_name(name)?)?;
        let (name, processes) = (name.clone(), processes.clone());
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (name, processes) = (name.clone(), processes.clone());
                let _ =
                    std::thread::Builder::new().spawn(move || pass_on(client, name, &processes));
            }
        });
    }
    // With no `resolv.conf`, programs ask at 127.0.0.1.
    for address in [STUB, (Ipv4Addr::LOCALHOST, STUB.1)] {
        let socket = UdpSocket::bind(address)?;
        std::thread::spawn(move || {
            let mut query = [0; 1024];
            while let Ok((length, client)) = socket.recv_from(&mut query) {
                // As with any datagram, an answer may be lost.
                let _ = Stream::ask(&Purpose::Lookup(query[..length].into()))
                    .and_then(|reply: Vec<u8>| socket.send_to(&reply, client));
            }
        });
    }
    Ok(())
}

fn open(purpose: &Purpose) -> io::Result<BufReader<Stream>> {
    let mut stream = BufReader::new(Stream::open(purpose)?);
    match wire::receive(&mut stream)? {
        0 => Ok(stream),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

fn pass_on(client: UnixStream, name: String, processes: &Processes) -> io::Result<()> {
    let by = processes.ancestry(
        rustix::net::sockopt::socket_peercred(&client)?
            .pid
            .as_raw_pid(),
    );
    carry(open(&Purpose::Socket { by, name })?, client.into())
}

/// If the host allows it, connects a program's `socket` to the helper, which then carries that connection.
pub fn connect(socket: &OwnedFd, to: SocketAddr, by: Ancestry) -> io::Result<()> {
    let host = open(&Purpose::Connect { by, to })?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let loopback: IpAddr = if to.is_ipv6() {
        Ipv4Addr::LOCALHOST.to_ipv6_mapped().into()
    } else {
        Ipv4Addr::LOCALHOST.into()
    };
    let connected = rustix::net::connect(
        socket,
        &SocketAddr::new(loopback, listener.local_addr()?.port()),
    );
    if matches!(connected, Ok(()) | Err(Errno::INPROGRESS)) {
        let (near, _) = listener.accept()?;
        near.set_nodelay(true)?;
        std::thread::Builder::new().spawn(move || carry(host, near.into()))?;
    }
    Ok(connected?)
}

/// Takes a connection from the host to a server in here.
pub fn dial(id: u64, port: u16) -> io::Result<()> {
    let host = BufReader::new(Stream::open(&Purpose::Dialed(id))?);
    let addresses: [SocketAddr; 2] = [
        (Ipv4Addr::LOCALHOST, port).into(),
        (Ipv6Addr::LOCALHOST, port).into(),
    ];
    let server = TcpStream::connect(&addresses[..])?;
    server.set_nodelay(true)?;
    carry(host, server.into())
}

//! Emulated UDP sockets. Each is one end of a unix SEQPACKET pair, with chiton on the other: its DNS
//! stub answers queries, and `udp_ports` carries the rest between the session's own sockets.
//!
//! Resolvers check whom they are talking to. So the socket gets a descriptor number from a reserved range.
//! The filter traps `getsockname` and similar calls in that range, and the supervisor answers them as a
//! UDP socket would.

use std::mem::offset_of;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Instant;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};

use super::address::{Address, encode, parse};
use super::caller::{Caller, Reply};
use super::descriptors::inode;
use super::object::kind;
use super::request::Request;
use super::sys;
use super::udp_ports::{DNS_PORT, UdpSocket, is_this_machine};
use crate::event::Access;
use crate::gate::servers::is_udp_port_taken;
use crate::sync::lock;

/// A descriptor is reserved if it has all of these bits, which means the last 128 numbers of each 1,024.
///
/// 896 to 1,023 are the highest that `select` and the usual limit allow. The later blocks are for
/// programs with many files open.
pub const RESERVED_BITS: [u32; 3] = [512, 256, 128];
const BLOCK: u32 = 1024;
const MAX_BLOCKS: u32 = 64;
pub const STUB: (Ipv4Addr, u16) = (Ipv4Addr::new(127, 0, 0, 53), DNS_PORT);
const MAX_DATAGRAM: usize = 65_507;
const MAX_PIECES: u64 = 1024;
/// How often a receiver that waits is checked for a signal.
const SIGNAL_CHECK: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 50_000_000,
};
/// The kernel's ERESTARTSYS: it runs the signal's handler, and then restarts the call or fails it with EINTR.
const RESTART: Errno = Errno::from_raw_os_error(512);

pub fn udp_socket(
    request: &Request,
    is_ipv6: bool,
    flags: SocketFlags,
    close_on_exec: bool,
) -> Result<Reply> {
    let (inside, stub) =
        rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    request.sockets.keep(&inside, request.keeper)?;
    let udp = inode(&inside)?;
    lock(&request.udp).add(udp, rustix::io::fcntl_dupfd_cloexec(&stub, 0)?, is_ipv6)?;
    let ports = request.udp.clone();
    (request.exits.serve_datagrams)(
        stub,
        Box::new(move |datagram| lock(&ports).route(udp, datagram)),
    );
    let choose = || free_reserved_number(request);
    if let Some(fd) = request.inject_at_free_number(inside.as_fd(), close_on_exec, choose) {
        request.sockets.note_arrived(udp);
        return Ok(Reply::Value(fd.into()));
    }
    Ok(Reply::File {
        file: inside,
        close_on_exec,
    })
}

/// A reserved descriptor number that the target is not using, and is not about to.
fn free_reserved_number(request: &Request) -> Option<u32> {
    let is_free = |fd: &u32| inode_at(request, fd.cast_signed()).is_none();
    let first: u32 = RESERVED_BITS.iter().sum();
    // The kernel hands out the lowest free number. So if one a little below the range is free, the
    // target's other threads will not open anything in the range meanwhile.
    (0..MAX_BLOCKS)
        .map(|block| block * BLOCK)
        .filter(|block| is_free(&(block + first - 16)))
        .flat_map(|block| block + first..block + BLOCK)
        .find(is_free)
}

/// The inode of the socket at `fd`. It is 0 for any other file, and `None` if `fd` is closed.
fn inode_at(request: &Request, fd: i32) -> Option<u64> {
    let stat = request.task.file_at(fd).ok()?;
    Some(if kind(&stat).is_socket() {
        stat.st_ino
    } else {
        0
    })
}

fn with_udp_socket<T>(
    request: &Request,
    fd: i32,
    work: impl FnOnce(&mut UdpSocket) -> T,
) -> Option<T> {
    let inode = inode_at(request, fd)?;
    lock(&request.udp).get(inode).map(work)
}

/// The inode of the emulated socket at `fd`.
pub fn udp_at(request: &Request, fd: i32) -> Option<u64> {
    inode_at(request, fd).filter(|inode| lock(&request.udp).get(*inode).is_some())
}

pub fn bind(request: &Request, udp: u64, raw: &[u8]) -> Result<Reply> {
    let Address::Inet(address) = parse(raw) else {
        return Err(Errno::AFNOSUPPORT);
    };
    if !is_this_machine(address) || address.port() == DNS_PORT {
        return Err(block(request, address));
    }
    lock(&request.udp).bind(udp, address).map(|()| Reply::DONE)
}

pub fn connect(request: &Request, udp: u64, raw: &[u8]) -> Result<Reply> {
    let peer = match parse(raw) {
        Address::Inet(address) if address.port() == DNS_PORT || is_this_machine(address) => {
            Some(address)
        }
        // A resolver sorts its results by connecting to each, which is not worth a record.
        Address::Inet(_) => return Err(Errno::NETUNREACH),
        _ => None,
    };
    set_peer(request, udp, peer).map(|()| Reply::DONE)
}

fn set_peer(request: &Request, udp: u64, peer: Option<SocketAddr>) -> Result<()> {
    let mut ports = lock(&request.udp);
    ports.bind_if_unbound(udp)?;
    ports.get(udp).ok_or(Errno::BADF)?.peer = peer;
    Ok(())
}

/// Each of `buffers` is an address and a size.
///
/// No socket in the sandbox obeys the address that it is given, so the kernel may always go on. A refusal
/// here enforces nothing: it gives the program an error, and the user a reason.
pub fn send(request: &Request, fd: i32, buffers: &[(u64, u64)], raw: &[u8]) -> Result<Reply> {
    let (Some(udp), Address::Inet(to)) = (udp_at(request, fd), parse(raw)) else {
        return Ok(Reply::Continue);
    };
    if to.port() == DNS_PORT {
        return set_peer(request, udp, Some(to)).map(|()| Reply::Continue);
    }
    let mut datagram = Vec::new();
    for (address, size) in buffers {
        if *size > (MAX_DATAGRAM - datagram.len()) as u64 {
            return Err(Errno::MSGSIZE);
        }
        datagram.extend(request.bytes(*address, *size as usize)?);
    }
    // What is sent to a port that nobody has is lost, as it would be outside.
    let is_sent = is_this_machine(to)
        && (lock(&request.udp).send(udp, to, &datagram)? || !is_udp_port_taken(to.port()));
    if !is_sent {
        return Err(block(request, to));
    }
    Ok(Reply::Value(datagram.len() as i64))
}

pub fn send_message(request: &Request, fd: i32, header: u64) -> Result<Reply> {
    if udp_at(request, fd).is_none() {
        return Ok(Reply::Continue);
    }
    let name = word(request, header, offset_of!(libc::msghdr, msg_name))?;
    let length = word(request, header, offset_of!(libc::msghdr, msg_namelen))? as u32;
    let length = if name == 0 {
        0
    } else {
        (length as usize).min(size_of::<libc::sockaddr_storage>())
    };
    send(
        request,
        fd,
        &buffers_of(request, header)?,
        &request.bytes(name, length)?,
    )
}

/// Sends only the first, which a caller must expect.
pub fn send_messages(request: &Request, fd: i32, headers: u64, count: u32) -> Result<Reply> {
    if count == 0 {
        return Ok(Reply::Continue);
    }
    let Reply::Value(length) = send_message(request, fd, headers)? else {
        return Ok(Reply::Continue);
    };
    let field = headers.wrapping_add(offset_of!(libc::mmsghdr, msg_len) as u64);
    sys::write_memory(request.task.tid, field, &(length as u32).to_ne_bytes())
        .map(|()| Reply::Value(1))
}

fn word(request: &Request, start: u64, offset: usize) -> Result<u64> {
    number(request, start.wrapping_add(offset as u64)).map(u64::from_ne_bytes)
}

fn buffers_of(request: &Request, header: u64) -> Result<Vec<(u64, u64)>> {
    let pieces = word(request, header, offset_of!(libc::msghdr, msg_iov))?;
    let count = word(request, header, offset_of!(libc::msghdr, msg_iovlen))?;
    if count > MAX_PIECES {
        return Err(Errno::MSGSIZE);
    }
    let offsets = (0..count as usize).map(|index| index * size_of::<libc::iovec>());
    offsets
        .map(|at| Ok((word(request, pieces, at)?, word(request, pieces, at + 8)?)))
        .collect()
}

fn block(request: &Request, address: SocketAddr) -> Errno {
    let what = format!(
        "use UDP with {}",
        request.gate.network.names.host_at(address)
    );
    request.block(
        Access::Other { what },
        "only TCP and name look-ups leave the sandbox",
    )
}

/// Options of IP and UDP mean nothing here, and a resolver gives up if one fails.
pub fn set_option(request: &Request, fd: i32, level: i32, name: i32) -> Reply {
    let shares_port =
        level == libc::SOL_SOCKET && [libc::SO_REUSEADDR, libc::SO_REUSEPORT].contains(&name);
    if level == libc::SOL_SOCKET && !shares_port {
        return Reply::Continue;
    }
    with_udp_socket(request, fd, |socket| socket.shares_port |= shares_port)
        .map_or(Reply::Continue, |()| Reply::DONE)
}

/// Programs ask a UDP socket for the addresses of the machine's interfaces.
pub fn interface_address(request: &Request, fd: i32, query: u32, interface: u64) -> Result<Reply> {
    if udp_at(request, fd).is_none() {
        return Ok(Reply::Continue);
    }
    let mut fields = number(request, interface)?;
    let real = rustix::net::socket_with(
        AddressFamily::INET,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    sys::query_address(real, query, &mut fields)?;
    sys::write_memory(request.task.tid, interface, &fields).map(|()| Reply::DONE)
}

pub fn own_address(request: &Request, fd: i32, address: u64, length: u64) -> Result<Reply> {
    let Some(own) = with_udp_socket(request, fd, |socket| socket.own_address()) else {
        return Ok(Reply::Continue);
    };
    give_address(request, own, address, length).map(|()| Reply::DONE)
}

pub fn peer_address(request: &Request, fd: i32, address: u64, length: u64) -> Result<Reply> {
    let Some(peer) = with_udp_socket(request, fd, |socket| socket.peer) else {
        return Ok(Reply::Continue);
    };
    give_address(request, peer.ok_or(Errno::NOTCONN)?, address, length).map(|()| Reply::DONE)
}

/// Writes `given` to the target's buffer at `address`, and its size to the `socklen_t` at `length`.
pub fn give_address(request: &Request, given: SocketAddr, address: u64, length: u64) -> Result<()> {
    if address == 0 {
        return Ok(());
    }
    let raw = encode(given);
    let room = number::<4>(request, length).map(u32::from_ne_bytes)?;
    sys::write_memory(
        request.task.tid,
        address,
        &raw[..raw.len().min(room as usize)],
    )?;
    sys::write_memory(request.task.tid, length, &(raw.len() as u32).to_ne_bytes())
}

fn number<const BYTES: usize>(request: &Request, address: u64) -> Result<[u8; BYTES]> {
    request
        .bytes(address, BYTES)?
        .try_into()
        .or(Err(Errno::FAULT))
}

pub fn receive_message(request: &Request, fd: i32, header: u64, flags: i32) -> Result<Reply> {
    if udp_at(request, fd).is_none() {
        return Ok(Reply::Continue);
    }
    let field = |offset: usize| header.wrapping_add(offset as u64);
    let name = (
        word(request, header, offset_of!(libc::msghdr, msg_name))?,
        field(offset_of!(libc::msghdr, msg_namelen)),
    );
    let reply = receive(request, fd, &buffers_of(request, header)?, flags, name)?;
    sys::write_memory(
        request.task.tid,
        field(offset_of!(libc::msghdr, msg_controllen)),
        &[0; 8],
    )?;
    sys::write_memory(
        request.task.tid,
        field(offset_of!(libc::msghdr, msg_flags)),
        &[0; 4],
    )
    .map(|()| reply)
}

/// Each of `buffers` is an address and a size. `sender` is the `address` and `length` of `give_address`.
pub fn receive(
    request: &Request,
    fd: i32,
    buffers: &[(u64, u64)],
    flags: i32,
    sender: (u64, u64),
) -> Result<Reply> {
    if udp_at(request, fd).is_none() {
        return Ok(Reply::Continue);
    }
    let Some(socket) = request.sockets.get(&request.task, fd)? else {
        return Ok(Reply::Continue);
    };
    let flags = RecvFlags::from_bits_retain(flags.cast_unsigned());
    if flags.contains(RecvFlags::ERRQUEUE) {
        return Err(Errno::AGAIN);
    }
    let mut message = vec![0; MAX_DATAGRAM];
    let length = next_datagram(request, &socket, &mut message, flags)?;
    let from = with_udp_socket(request, fd, |socket| {
        socket
            .sender_of(&message[..length], flags.contains(RecvFlags::PEEK))
            .or(socket.peer)
    });
    let mut rest = &message[..length];
    for (address, size) in buffers {
        let piece;
        (piece, rest) = rest.split_at(rest.len().min(*size as usize));
        if !piece.is_empty() {
            sys::write_memory(request.task.tid, *address, piece)?;
        }
    }
    give_address(
        request,
        from.flatten().unwrap_or(STUB.into()),
        sender.0,
        sender.1,
    )?;
    Ok(Reply::Value((length - rest.len()) as i64))
}

/// Waits as the kernel would. That could not say who sent the datagram.
fn next_datagram(
    request: &Request,
    socket: &OwnedFd,
    message: &mut [u8],
    flags: RecvFlags,
) -> Result<usize> {
    let waits = !flags.contains(RecvFlags::DONTWAIT)
        && !rustix::fs::fcntl_getfl(socket)?.contains(OFlags::NONBLOCK);
    let timeout = sockopt::socket_timeout(socket, Timeout::Recv)?;
    let began = Instant::now();
    loop {
        match rustix::net::recv(
            socket,
            &mut *message,
            flags & RecvFlags::PEEK | RecvFlags::DONTWAIT,
        ) {
            Err(Errno::AGAIN)
                if waits && timeout.is_none_or(|timeout| began.elapsed() < timeout) => {}
            received => return received.map(|(length, _)| length),
        }
        let _ = rustix::event::poll(
            &mut [PollFd::new(socket, PollFlags::IN)],
            Some(&SIGNAL_CHECK),
        );
        if !request.listener.is_waiting(request.id) || request.task.has_signal() {
            return Err(RESTART);
        }
    }
}

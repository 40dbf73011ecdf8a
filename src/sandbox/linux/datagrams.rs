//! Emulated UDP sockets. Each is one end of a unix SEQPACKET pair, with chiton's DNS stub on the other.
//!
//! Resolvers check whom they are talking to. So the socket gets a descriptor number from a reserved range.
//! The filter traps `getsockname` and similar calls in that range, and the supervisor answers them as a
//! UDP socket would.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{AtFlags, OFlags};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};

use super::descriptors::inode;
use super::object::kind;
use super::request::{Reply, Request};
use super::supervisor::UdpSocket;
use super::sys;
use crate::event::Access;
use crate::sync::lock;

/// A descriptor is reserved if it has all of these bits, which means the last 128 numbers of each 1,024.
///
/// 896 to 1,023 are the highest that `select` and the usual limit allow. The later blocks are for
/// programs with many files open.
pub const RESERVED_BITS: [u32; 3] = [512, 256, 128];
const BLOCK: u32 = 1024;
const MAX_BLOCKS: u32 = 64;
/// What the agent reads as `/etc/resolv.conf`. The real one's search list would make resolvers ask the
/// stub for names that nobody meant.
pub const RESOLV_CONF: &[u8] = b"nameserver 127.0.0.53\n";
const STUB: (Ipv4Addr, u16) = (Ipv4Addr::new(127, 0, 0, 53), DNS_PORT);
const DNS_PORT: u16 = 53;
/// musl connects here to learn whether IPv4 works at all.
const MUSL_PROBE: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 65535);
const MAX_OPEN: usize = 512;
const MAX_MESSAGE: usize = 4096;
const ANSWER_WAIT: Timespec = Timespec {
    tv_sec: 1,
    tv_nsec: 0,
};

/// As a `sockaddr_in` or `sockaddr_in6`.
fn encode(address: SocketAddr) -> Vec<u8> {
    let head = |family: i32| [(family as u16).to_ne_bytes(), address.port().to_be_bytes()].concat();
    match address {
        SocketAddr::V4(address) => {
            [&head(libc::AF_INET)[..], &address.ip().octets(), &[0; 8]].concat()
        }
        SocketAddr::V6(address) => [
            &head(libc::AF_INET6)[..],
            &[0; 4],
            &address.ip().octets(),
            &[0; 4],
        ]
        .concat(),
    }
}

pub fn udp_socket(
    request: &Request,
    is_ipv6: bool,
    flags: SocketFlags,
    close_on_exec: bool,
) -> Result<Reply> {
    let (inside, stub) =
        rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
    request.sockets.keep(&inside, request.keeper)?;
    let mut open = lock(&request.udp_sockets);
    open.retain(|_, socket| socket.served.strong_count() > 0);
    if open.len() == MAX_OPEN {
        return Err(Errno::NOBUFS);
    }
    open.insert(
        inode(&inside)?,
        UdpSocket {
            is_ipv6,
            peer: None,
            served: (request.exits.serve_dns)(stub),
        },
    );
    if let Some(number) = free_reserved_number(request)
        && let Ok(fd) =
            request
                .listener
                .inject_at(request.id, inside.as_fd(), Some(number), close_on_exec)
    {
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
    let stat =
        rustix::fs::statat(&request.task.folder, format!("fd/{fd}"), AtFlags::empty()).ok()?;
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
    lock(&request.udp_sockets).get_mut(&inode).map(work)
}

pub fn is_udp(request: &Request, fd: i32) -> bool {
    with_udp_socket(request, fd, |_| ()).is_some()
}

/// Notes where a socket connects or, with `sends`, sends to.
///
/// Only the stub hears what is sent, whatever the address. So a refusal here enforces nothing: it
/// gives the program an error, and the user a reason.
pub fn set_destination(request: &Request, fd: i32, address: SocketAddr, sends: bool) -> Result<()> {
    if address.port() == DNS_PORT || !sends && address == MUSL_PROBE.into() {
        with_udp_socket(request, fd, |socket| socket.peer = Some(address)).ok_or(Errno::BADF)
    } else if sends {
        Err(block_udp(request, address))
    } else {
        // A resolver sorts its results by connecting to each, which is not worth a record.
        Err(Errno::NETUNREACH)
    }
}

pub fn block_udp(request: &Request, address: SocketAddr) -> Errno {
    let what = format!(
        "use UDP with {}",
        request.gate.network.names.host_at(address)
    );
    request.block(
        Access::Other { what },
        "the sandbox carries only TCP and name look-ups",
    )
}

/// Options of IP and UDP mean nothing here, and a resolver gives up if one fails.
pub fn set_option(request: &Request, fd: i32, level: i32) -> Reply {
    if level != libc::SOL_SOCKET && is_udp(request, fd) {
        Reply::DONE
    } else {
        Reply::Continue
    }
}

pub fn own_address(request: &Request, fd: i32, address: u64, length: u64) -> Result<Reply> {
    const PORT: u16 = 49152;
    let own = match with_udp_socket(request, fd, |socket| socket.is_ipv6) {
        Some(true) => (Ipv6Addr::LOCALHOST, PORT).into(),
        Some(false) => (Ipv4Addr::LOCALHOST, PORT).into(),
        None => return Ok(Reply::Continue),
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
fn give_address(request: &Request, given: SocketAddr, address: u64, length: u64) -> Result<()> {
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
    use std::mem::offset_of;
    if !is_udp(request, fd) {
        return Ok(Reply::Continue);
    }
    let field = |offset: usize| header.wrapping_add(offset as u64);
    let word = |address| number(request, address).map(u64::from_ne_bytes);
    let pieces = word(field(offset_of!(libc::msghdr, msg_iov)))?;
    let buffers = (0..word(field(offset_of!(libc::msghdr, msg_iovlen)))?.min(8)).map(|index| {
        let piece = pieces.wrapping_add(index * size_of::<libc::iovec>() as u64);
        Ok((word(piece)?, word(piece.wrapping_add(8))?))
    });
    let name = (
        word(field(offset_of!(libc::msghdr, msg_name)))?,
        field(offset_of!(libc::msghdr, msg_namelen)),
    );
    let reply = receive(
        request,
        fd,
        &buffers.collect::<Result<Vec<_>>>()?,
        flags,
        name,
    )?;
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
    let Some(peer) = with_udp_socket(request, fd, |socket| socket.peer) else {
        return Ok(Reply::Continue);
    };
    let Some(socket) = request.sockets.get(&request.task, fd)? else {
        return Ok(Reply::Continue);
    };
    let flags = RecvFlags::from_bits_retain(flags.cast_unsigned());
    if flags.contains(RecvFlags::ERRQUEUE) {
        return Err(Errno::AGAIN);
    }
    // A longer wait is left to the kernel, where a signal can end it.
    if !flags.contains(RecvFlags::DONTWAIT) && is_kept_waiting(&socket)? {
        return Ok(Reply::Continue);
    }
    let mut message = [0; MAX_MESSAGE];
    let (length, _) = rustix::net::recv(
        &socket,
        &mut message,
        flags & RecvFlags::PEEK | RecvFlags::DONTWAIT,
    )?;
    let mut rest = &message[..length];
    for (address, size) in buffers {
        let piece;
        (piece, rest) = rest.split_at(rest.len().min(*size as usize));
        if !piece.is_empty() {
            sys::write_memory(request.task.tid, *address, piece)?;
        }
    }
    give_address(request, peer.unwrap_or(STUB.into()), sender.0, sender.1)?;
    Ok(Reply::Value((length - rest.len()) as i64))
}

/// Whether a blocking socket still has nothing to read after `ANSWER_WAIT`.
fn is_kept_waiting(socket: &OwnedFd) -> Result<bool> {
    if rustix::fs::fcntl_getfl(socket)?.contains(OFlags::NONBLOCK) {
        return Ok(false);
    }
    let mut source = [PollFd::new(socket, PollFlags::IN)];
    let ready = rustix::event::poll(&mut source, Some(&ANSWER_WAIT)).unwrap_or(0);
    Ok(ready == 0)
}

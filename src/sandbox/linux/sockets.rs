//! Sockets. The supervisor performs each connect, bind and listen, on an address that it has copied.

use std::ffi::OsStr;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};

use super::address::{Address, parse};
use super::caller::{Caller, PathAt, Reply};
use super::descriptors::{Sockets, inode};
use super::divert::{connect_inet, introduce, local_port, refused};
use super::object::{Entry, is_same_file};
use super::request::Request;
use super::tcp_ports;
use super::{datagrams, entries, sys};
use crate::gate::{Peer, PeerAddress};
use crate::os::link_to;
use crate::policy::Edit;

const MAX_ADDRESS: usize = size_of::<libc::sockaddr_storage>();
const TYPE_BITS: i32 = 0xf;

fn is_inet(socket: &OwnedFd) -> Result<bool> {
    Ok([AddressFamily::INET, AddressFamily::INET6].contains(&sockopt::socket_domain(socket)?))
}

fn socket_flags(kind: i32) -> SocketFlags {
    SocketFlags::from_bits_retain((kind & !TYPE_BITS).cast_unsigned()) | SocketFlags::CLOEXEC
}

/// Copies a `sockaddr` out of the target's memory.
pub fn address(request: &Request, address: u64, length: i32) -> Result<Vec<u8>> {
    let length = usize::try_from(length)
        .ok()
        .filter(|length| *length <= MAX_ADDRESS)
        .ok_or(Errno::INVAL)?;
    request.bytes(address, length)
}

/// A datagram socket could name any destination in `sendmsg`, where the filter cannot see it. So the
/// sandbox never gets one. It gets a SEQPACKET socket instead, which ignores that address.
pub fn socket(request: &Request, family: i32, kind: i32, protocol: i32) -> Result<Reply> {
    use libc::{AF_INET, AF_INET6, AF_NETLINK, AF_UNIX, SOCK_DGRAM, SOCK_SEQPACKET, SOCK_STREAM};
    let (family, bare_kind) = match (family, kind & TYPE_BITS, protocol) {
        (AF_UNIX, bare @ (SOCK_STREAM | SOCK_SEQPACKET), 0 | AF_UNIX) => (family, bare),
        (AF_INET | AF_INET6, SOCK_STREAM, 0 | libc::IPPROTO_TCP) => (family, SOCK_STREAM),
        (AF_NETLINK, bare, libc::NETLINK_ROUTE) => (family, bare),
        (AF_UNIX, SOCK_DGRAM, 0) => (AF_UNIX, SOCK_SEQPACKET),
        (AF_INET | AF_INET6, SOCK_DGRAM, 0 | libc::IPPROTO_UDP) => {
            return datagrams::udp_socket(
                request,
                family == AF_INET6,
                socket_flags(kind),
                kind & libc::SOCK_CLOEXEC != 0,
            );
        }
        (AF_INET | AF_INET6, ..) => return Err(Errno::PROTONOSUPPORT),
        _ => return Err(Errno::AFNOSUPPORT),
    };
    if bare_kind == kind & TYPE_BITS && matches!(request.sockets, Sockets::Taken) {
        return Ok(Reply::Continue);
    }
    let family = AddressFamily::from_raw(family as u16);
    let bare_kind = SocketType::from_raw(bare_kind.cast_unsigned());
    let file = rustix::net::socket_with(family, bare_kind, socket_flags(kind), None)?;
    request.sockets.keep(&file, request.keeper)?;
    Ok(Reply::File {
        file,
        close_on_exec: kind & libc::SOCK_CLOEXEC != 0,
    })
}

/// `socketpair` for datagrams. `result` is where the two descriptors go.
pub fn datagram_pair(request: &Request, kind: i32, result: u64) -> Result<Reply> {
    let (a, b) = rustix::net::socketpair(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        socket_flags(kind),
        None,
    )?;
    let inject = |end: &OwnedFd| {
        request
            .listener
            .inject(request.id, end.as_fd(), kind & libc::SOCK_CLOEXEC != 0)
    };
    let numbers = [inject(&a)?.to_ne_bytes(), inject(&b)?.to_ne_bytes()];
    sys::write_memory(request.task.tid, result, numbers.as_flattened()).map(|()| Reply::DONE)
}

pub fn connect(request: &Request, fd: i32, raw: &[u8]) -> Result<Reply> {
    if let Some(udp) = datagrams::udp_at(request, fd) {
        return datagrams::connect(request, udp, raw);
    }
    let socket = request
        .sockets
        .get(&request.task, fd)?
        .ok_or(Errno::ISCONN)?;
    let family = sockopt::socket_domain(&socket)?;
    let result = if family == AddressFamily::NETLINK {
        sys::connect(&socket, raw)
    } else if rustix::net::getpeername(&socket).is_ok_and(|peer| peer.is_some()) {
        Err(Errno::ISCONN)
    } else {
        match parse(raw) {
            Address::Inet(address) if is_inet(&socket)? => {
                connect_inet(request, &request.exits, &socket, address, family)
            }
            Address::Path(path) if family == AddressFamily::UNIX => {
                connect_path(request, &socket, path)
            }
            Address::Abstract(name) if family == AddressFamily::UNIX => {
                request
                    .gate
                    .network
                    .connect_socket(&request.origin(), &name, None, &|| request.is_waiting())
                    .map_err(refused)?;
                sys::connect(&socket, raw)
            }
            _ => Err(Errno::AFNOSUPPORT),
        }
    };
    if matches!(result, Ok(()) | Err(Errno::INPROGRESS)) {
        request.sockets.release(&socket);
    }
    result.map(|()| Reply::DONE)
}

/// Connects to a unix socket by way of its handle, so that the path cannot be swapped after the check.
fn connect_path(request: &Request, socket: &OwnedFd, path: Vec<u8>) -> Result<()> {
    let server = request.object(&PathAt::new(libc::AT_FDCWD, path), 0)?;
    if !server.kind().is_socket() || server.is_unlinked {
        return Err(Errno::CONNREFUSED);
    }
    rustix::fs::access(link_to(&server.handle), rustix::fs::Access::WRITE_OK)?;
    // A bind holds this lock until it has noted its socket as the session's.
    drop(request.gate.lock_tree());
    request
        .gate
        .network
        .connect_socket(
            &request.origin(),
            &server.path,
            Some(&server.handle),
            &|| request.is_waiting(),
        )
        .map_err(refused)?;
    let connect = || rustix::net::connect(socket, &SocketAddrUnix::new(link_to(&server.handle))?);
    if request.exits.key_agents.contains(&server.path) {
        // chiton's filters tell their clients apart by their own addresses.
        let name =
            format!("chiton-{}-{}", request.gate.context.session, inode(socket)?).into_bytes();
        rustix::net::bind(socket, &SocketAddrUnix::new_abstract_name(&name)?)?;
        introduce(
            request,
            PeerAddress::Abstract(name),
            Peer {
                origin: request.origin(),
                diverted: None,
            },
            connect,
        )
    } else {
        connect()
    }
}

pub fn bind(request: &Request, fd: i32, raw: &[u8]) -> Result<Reply> {
    request.sockets.sweep(request.keeper);
    if let Some(udp) = datagrams::udp_at(request, fd) {
        request.sockets.note_arrived(udp);
        return datagrams::bind(request, udp, raw);
    }
    let socket = request
        .sockets
        .get(&request.task, fd)?
        .ok_or(Errno::INVAL)?;
    request.sockets.note_arrived(inode(&socket)?);
    match (parse(raw), sockopt::socket_domain(&socket)?) {
        (Address::Path(path), AddressFamily::UNIX) => {
            let at = PathAt::new(libc::AT_FDCWD, path);
            let made = entries::make(request, &at, Edit::Content, |entry, path, _| {
                bind_path(request, &socket, &at.path, entry, path)
            });
            made.map_err(|errno| {
                if errno == Errno::EXIST {
                    Errno::ADDRINUSE
                } else {
                    errno
                }
            })?;
        }
        (Address::Inet(wanted), _)
            if is_inet(&socket)? && tcp_ports::may_move(request, wanted.port()) =>
        {
            sys::confine_to_loopback(&socket)?;
            tcp_ports::bind(request, &socket, wanted)?;
        }
        _ if is_inet(&socket)? => {
            sys::confine_to_loopback(&socket)?;
            sys::bind(&socket, raw)?;
        }
        _ => sys::bind(&socket, raw)?,
    }
    Ok(Reply::DONE)
}

/// Binds a unix socket at `entry`, whose canonical form is `path`.
///
/// Programs read the name back, so it is bound as `written` where that is sure to lead to `entry`.
fn bind_path(
    request: &Request,
    socket: &OwnedFd,
    written: &[u8],
    entry: &Entry,
    path: &Path,
) -> Result<()> {
    rustix::fs::fchmod(socket, request.creation_mode(0o777, &entry.folder)?)?;
    let written = Path::new(OsStr::from_bytes(written));
    let bind_to = |name: &Path| rustix::net::bind(socket, &SocketAddrUnix::new(name)?);
    let as_written = || {
        if written.is_relative() {
            enter_targets_folder(request).ok()?;
        }
        if leads_to_free_entry(written, entry) {
            Some(bind_to(written))
        } else {
            None
        }
    };
    // On a thread of its own, because it may change the current folder.
    match std::thread::scope(|scope| scope.spawn(as_written).join()) {
        Ok(Some(bound)) => bound?,
        _ => bind_to(&Path::new(&link_to(&entry.folder)).join(&entry.name))?,
    }
    request.gate.network.servers.add_file(path);
    Ok(())
}

/// Gives the calling thread, and no other, the target's current folder.
fn enter_targets_folder(request: &Request) -> Result<()> {
    sys::unshare_current_folder()?;
    rustix::process::fchdir(request.descriptor(libc::AT_FDCWD)?)
}

/// Whether nothing is at `written`, and its folder is that of `entry`.
fn leads_to_free_entry(written: &Path, entry: &Entry) -> bool {
    // A way through /proc would depend on descriptors, which can change while the tree is locked.
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let found = rustix::fs::openat2(
        CWD,
        written,
        flags,
        Mode::empty(),
        ResolveFlags::NO_MAGICLINKS,
    );
    if found.err() != Some(Errno::NOENT) {
        return false;
    }
    let folder = match written.parent() {
        Some(folder) if !folder.as_os_str().is_empty() => folder,
        _ => Path::new("."),
    };
    match (rustix::fs::stat(folder), rustix::fs::fstat(&entry.folder)) {
        (Ok(ours), Ok(resolved)) => is_same_file(&ours, &resolved),
        _ => false,
    }
}

pub fn listen(request: &Request, fd: i32, backlog: i32) -> Result<Reply> {
    let Some(socket) = request.sockets.get(&request.task, fd)? else {
        return Ok(Reply::DONE);
    };
    if is_inet(&socket)? {
        sys::confine_to_loopback(&socket)?;
        if local_port(&socket)? == 0 {
            let is_ipv6 = sockopt::socket_domain(&socket)? == AddressFamily::INET6;
            let any = if is_ipv6 {
                IpAddr::from([0; 16])
            } else {
                IpAddr::from([0; 4])
            };
            rustix::net::bind(&socket, &SocketAddr::new(any, 0))?;
        }
        request.gate.network.servers.add_port(local_port(&socket)?);
    }
    request.gate.network.servers.add_socket(inode(&socket)?);
    rustix::net::listen(&socket, backlog)?;
    request.sockets.release(&socket);
    Ok(Reply::DONE)
}

//! Carries datagrams between the session's emulated UDP sockets. Their ports exist only here, so nothing on
//! the host can send to one, or be sent to.

use std::collections::{HashMap, VecDeque};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::{Errno, Result};
use rustix::net::SendFlags;

pub const DNS_PORT: u16 = 53;
const MAX_OPEN: usize = 512;
/// More than a socket's buffer holds.
const MAX_SENDERS: usize = 4096;
const FIRST_FREE_PORT: u16 = 49152;

pub struct UdpSocket {
    /// chiton's end.
    stub: OwnedFd,
    is_ipv6: bool,
    own: Option<SocketAddr>,
    /// Where it is connected, or the name server that it last sent to.
    pub peer: Option<SocketAddr>,
    /// Whether it has set SO_REUSEADDR or SO_REUSEPORT.
    pub shares_port: bool,
    /// Of the datagrams that wait, with the hash of each.
    senders: VecDeque<(blake3::Hash, SocketAddr)>,
}

impl UdpSocket {
    fn is_open(&self) -> bool {
        let mut source = [PollFd::new(&self.stub, PollFlags::empty())];
        let _ = rustix::event::poll(&mut source, Some(&Timespec::default()));
        !source[0].revents().contains(PollFlags::HUP)
    }

    /// An address in this socket's family.
    fn spell(&self, ip: IpAddr, port: u16) -> SocketAddr {
        match ip.to_canonical() {
            IpAddr::V4(ip) if self.is_ipv6 => (ip.to_ipv6_mapped(), port).into(),
            IpAddr::V6(_) if !self.is_ipv6 => (Ipv4Addr::LOCALHOST, port).into(),
            ip => (ip, port).into(),
        }
    }

    fn any_address(&self) -> IpAddr {
        if self.is_ipv6 {
            Ipv6Addr::UNSPECIFIED.into()
        } else {
            Ipv4Addr::UNSPECIFIED.into()
        }
    }

    /// A connected socket shows the address that it sends from.
    pub fn own_address(&self) -> SocketAddr {
        let own = self.own.unwrap_or((self.any_address(), 0).into());
        match self.peer {
            Some(peer) if own.ip().is_unspecified() => {
                self.spell(loopback_toward(peer), own.port())
            }
            _ => own,
        }
    }

    /// `read` takes a datagram with no trap, so the senders before this one's are stale.
    pub fn sender_of(&mut self, datagram: &[u8], is_peek: bool) -> Option<SocketAddr> {
        let hash = blake3::hash(datagram);
        let index = self.senders.iter().position(|(known, _)| *known == hash)?;
        let (_, sender) = self.senders[index];
        self.senders.drain(..index + usize::from(!is_peek));
        Some(sender)
    }
}

pub fn is_this_machine(address: SocketAddr) -> bool {
    let ip = address.ip().to_canonical();
    ip.is_loopback() || ip.is_unspecified()
}

fn loopback_toward(address: SocketAddr) -> IpAddr {
    if address.ip().to_canonical().is_ipv6() {
        Ipv6Addr::LOCALHOST.into()
    } else {
        Ipv4Addr::LOCALHOST.into()
    }
}

/// By the inode of the program's end.
#[derive(Default)]
pub struct UdpPorts {
    sockets: HashMap<u64, UdpSocket>,
    /// Ports are handed out in turn, so that a late answer does not reach a new socket.
    handed_out: u16,
}

impl UdpPorts {
    pub fn add(&mut self, inode: u64, stub: OwnedFd, is_ipv6: bool) -> Result<()> {
        self.sockets.retain(|_, socket| socket.is_open());
        if self.sockets.len() == MAX_OPEN {
            return Err(Errno::NOBUFS);
        }
        let socket = UdpSocket {
            stub,
            is_ipv6,
            own: None,
            peer: None,
            shares_port: false,
            senders: VecDeque::new(),
        };
        self.sockets.insert(inode, socket);
        Ok(())
    }

    pub fn get(&mut self, inode: u64) -> Option<&mut UdpSocket> {
        self.sockets.get_mut(&inode)
    }

    fn on_port(&mut self, port: u16) -> impl Iterator<Item = &mut UdpSocket> {
        let is_there = move |socket: &&mut UdpSocket| {
            socket.own.is_some_and(|own| own.port() == port) && socket.is_open()
        };
        self.sockets.values_mut().filter(is_there)
    }

    pub fn bind(&mut self, inode: u64, mut address: SocketAddr) -> Result<()> {
        let socket = self.get(inode).ok_or(Errno::BADF)?;
        let shares = socket.shares_port;
        if socket.own.is_some() {
            return Err(Errno::INVAL);
        }
        if address.port() != 0
            && self
                .on_port(address.port())
                .any(|other| !shares || !other.shares_port)
        {
            return Err(Errno::ADDRINUSE);
        }
        while address.port() == 0 {
            self.handed_out = self.handed_out.wrapping_add(1);
            let port = FIRST_FREE_PORT | self.handed_out;
            if self.on_port(port).next().is_none() {
                address.set_port(port);
            }
        }
        self.get(inode).ok_or(Errno::BADF)?.own = Some(address);
        Ok(())
    }

    /// As the kernel does at a socket's first use. Returns its port.
    pub fn bind_if_unbound(&mut self, inode: u64) -> Result<u16> {
        let socket = self.get(inode).ok_or(Errno::BADF)?;
        if socket.own.is_none() {
            let any = socket.any_address();
            self.bind(inode, (any, 0).into())?;
        }
        Ok(self.get(inode).ok_or(Errno::BADF)?.own_address().port())
    }

    /// False if no socket of the session has that port.
    pub fn send(&mut self, inode: u64, to: SocketAddr, datagram: &[u8]) -> Result<bool> {
        let port = self.bind_if_unbound(inode)?;
        // A socket that is connected to the sender comes first, and one that is connected elsewhere last.
        let rank = |socket: &&mut UdpSocket| {
            socket
                .peer
                .map_or(1, |peer| if peer.port() == port { 0 } else { 2 })
        };
        let Some(receiver) = self.on_port(to.port()).min_by_key(rank) else {
            return Ok(false);
        };
        let is_wanted = receiver
            .peer
            .is_none_or(|peer| [port, DNS_PORT].contains(&peer.port()));
        // As with UDP, a datagram that finds no room is lost.
        if is_wanted
            && rustix::net::send(
                &receiver.stub,
                datagram,
                SendFlags::DONTWAIT | SendFlags::NOSIGNAL,
            )
            .is_ok()
        {
            if receiver.senders.len() == MAX_SENDERS {
                receiver.senders.pop_front();
            }
            let sender = receiver.spell(loopback_toward(to), port);
            receiver.senders.push_back((blake3::hash(datagram), sender));
        }
        Ok(true)
    }

    /// Takes what a connected socket has written with no trap. False if that is for the DNS stub.
    pub fn route(&mut self, inode: u64, datagram: &[u8]) -> bool {
        let peer = self.get(inode).and_then(|socket| socket.peer);
        let Some(peer) = peer.filter(|peer| peer.port() != DNS_PORT) else {
            return false;
        };
        let _ = self.send(inode, peer, datagram);
        true
    }
}

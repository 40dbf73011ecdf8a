//! Tells the servers that the session started from those of the host machine.

use std::collections::{BTreeSet, HashSet};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::Mutex;

use super::ports::Ports;
use crate::event::Port;
use crate::os::{FileIdentity, identity, identity_of};
use crate::policy::known::KNOWN;
use crate::process::{self, Process, name_of, numbered_entries};
use crate::sync::lock;

#[derive(Default)]
pub struct Servers {
    /// The inode numbers of sockets that the session bound.
    sockets: Mutex<HashSet<u64>>,
    files: Mutex<HashSet<FileIdentity>>,
    /// The real ones.
    listened_on: Mutex<HashSet<u16>>,
    pub ports: Ports,
    /// The processes that chiton and its clients run under. One of them holds the user's terminal.
    above: Mutex<HashSet<Process>>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Listener {
    Nobody,
    Session,
    Host,
}

fn table(name: &str) -> String {
    String::from_utf8_lossy(&std::fs::read(format!("/proc/net/{name}")).unwrap_or_default()).into()
}

/// The listening unix sockets with this name, which is `@NAME` for an abstract one. One that was
/// bound by a relative path counts if its last part fits.
fn unix_listeners(name: &Path) -> Vec<u64> {
    const ACCEPTING: &str = "00010000";
    // It may have been bound by way of a link, as `/var/run` is one.
    let leads_there = |bound: &str| {
        bound.starts_with('/')
            && identity(bound.as_ref()).is_some_and(|own| Some(own) == identity(name))
    };
    let listener = |line: &str| {
        let fields: Vec<&str> = line.split_whitespace().take(7).collect();
        let inode = fields.get(6).filter(|_| fields[3] == ACCEPTING)?;
        let bound = line.split_once(&format!(" {inode} "))?.1;
        let may_be_it = name.is_absolute()
            && !bound.starts_with(['/', '@'])
            && Path::new(bound).file_name() == name.file_name();
        inode
            .parse()
            .ok()
            .filter(|_| may_be_it || bound == name.to_string_lossy() || leads_there(bound))
    };
    table("unix").lines().filter_map(listener).collect()
}

const LISTENING: &str = "0A";

fn tcp_listeners(port: u16) -> Vec<u64> {
    sockets_on(&["tcp", "tcp6"], port, |state| state == LISTENING)
}

/// In order, each once.
pub fn listening_ports() -> Vec<u16> {
    let listeners = sockets(&["tcp", "tcp6"], |state| state == LISTENING).into_iter();
    listeners
        .map(|(port, _)| port)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .collect()
}

/// Whether a program of the host takes datagrams on this port. None of the session's is a real one.
pub fn is_udp_port_taken(port: u16) -> bool {
    !sockets_on(&["udp", "udp6"], port, |_| true).is_empty()
}

fn sockets_on(tables: &[&str], port: u16, has_state: impl Fn(&str) -> bool) -> Vec<u64> {
    let all = sockets(tables, has_state).into_iter();
    all.filter_map(|(own, inode)| (own == port).then_some(inode))
        .collect()
}

/// Each one's local port and inode.
fn sockets(tables: &[&str], has_state: impl Fn(&str) -> bool) -> Vec<(u16, u64)> {
    let socket = |line: &str| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let inode = fields.get(9).filter(|_| has_state(fields[3]))?;
        let port = u16::from_str_radix(fields[1].rsplit_once(':')?.1, 16).ok()?;
        Some((port, inode.parse().ok()?))
    };
    let text: String = tables.iter().map(|name| table(name)).collect();
    text.lines().filter_map(socket).collect()
}

fn holds(pid: i32, inode: u64) -> bool {
    let link = format!("socket:[{inode}]");
    numbered_entries(&format!("/proc/{pid}/fd")).any(|fd| {
        std::fs::read_link(format!("/proc/{pid}/fd/{fd}")).is_ok_and(|to| to == Path::new(&link))
    })
}

/// A program of the host that listens on a socket.
pub struct Server {
    pub name: String,
    pub command: String,
}

impl Server {
    pub fn behind(name: &Path) -> Option<Self> {
        Self::holding(*unix_listeners(name).first()?)
    }

    pub fn on_port(port: u16) -> Option<Self> {
        Self::holding(*tcp_listeners(port).first()?)
    }

    fn holding(inode: u64) -> Option<Self> {
        let pid = numbered_entries("/proc").find(|pid| holds(*pid, inode))?;
        let command = std::fs::read(format!("/proc/{pid}/cmdline")).ok()?;
        Some(Self {
            name: name_of(pid)?,
            command: String::from_utf8_lossy(&command)
                .replace('\0', " ")
                .trim()
                .into(),
        })
    }
}

impl Servers {
    pub fn add_socket(&self, inode: u64) {
        lock(&self.sockets).insert(inode);
    }

    pub fn add_port(&self, port: u16) {
        lock(&self.listened_on).insert(port);
    }

    /// True from before the session listens on a port, and for good: it can close a listener and keep
    /// the connections, so no look at the kernel's tables could tell whose a connection is.
    pub fn may_listen_on(&self, port: u16) -> bool {
        lock(&self.listened_on).contains(&port)
    }

    pub fn add_file(&self, path: &Path) {
        lock(&self.files).extend(identity(path));
    }

    pub fn at_file(&self, file: &OwnedFd) -> Listener {
        let found = std::fs::metadata(format!("/proc/self/fd/{}", file.as_raw_fd()));
        match found.ok().as_ref().map(identity_of) {
            Some(identity) if lock(&self.files).contains(&identity) => Listener::Session,
            Some(_) => Listener::Host,
            None => Listener::Nobody,
        }
    }

    pub fn at_abstract_name(&self, name: &Path) -> Listener {
        self.owner(&unix_listeners(name))
    }

    /// A port counts as the session's only if no other program listens on it, at any address.
    pub fn on_port(&self, port: u16) -> Listener {
        self.owner(&tcp_listeners(self.ports.real(port)))
    }

    /// The ports on which the session listens now.
    pub fn listening(&self) -> Vec<Port> {
        let own = lock(&self.sockets).clone();
        let ports = lock(&self.listened_on).clone();
        if ports.is_empty() {
            return Vec::new();
        }
        let listeners = sockets(&["tcp", "tcp6"], |state| state == LISTENING).into_iter();
        let found = listeners.filter(|(port, inode)| ports.contains(port) && own.contains(inode));
        let port = |(outside, _)| Port {
            inside: self.ports.apparent(outside),
            outside,
        };
        found
            .map(port)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }

    /// Whether a server of another session has this port, or had it a moment ago: many try a port before they use it.
    pub fn is_another_sessions(&self, port: u16) -> bool {
        let real = self.ports.real(port);
        let Some(&inode) = tcp_listeners(real).first() else {
            return true;
        };
        numbered_entries("/proc").any(|pid| holds(pid, inode) && process::is_in_a_sandbox(pid))
            || !tcp_listeners(real).contains(&inode)
    }

    /// Takes note of a process that shows the session, and of its ancestors.
    pub fn run_under(&self, pid: i32) {
        let mut above = lock(&self.above);
        above.retain(|process| process.is_alive());
        let own = std::process::id().cast_signed();
        above.extend(
            process::ancestry(pid)
                .map(|stat| stat.process)
                .filter(|process| process.pid != own),
        );
    }

    /// Whether a program that chiton runs under listens on this unix socket. It could type an answer.
    pub fn is_held_above(&self, name: &Path) -> bool {
        let inodes = unix_listeners(name);
        let above = lock(&self.above).clone();
        above.into_iter().any(|process| {
            let is_activator = || {
                name_of(process.pid)
                    .is_some_and(|name| KNOWN.socket_servers.activators.contains(&name))
            };
            inodes.iter().any(|inode| holds(process.pid, *inode))
                && process.is_alive()
                && !is_activator()
        })
    }

    fn owner(&self, inodes: &[u64]) -> Listener {
        let own = lock(&self.sockets);
        match inodes {
            [] => Listener::Nobody,
            _ if inodes.iter().all(|inode| own.contains(inode)) => Listener::Session,
            _ => Listener::Host,
        }
    }
}

//! Tells the servers that the session started from those of the host machine.

use std::collections::HashSet;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::Mutex;

use crate::os::{FileIdentity, identity, identity_of};
use crate::process::numbered_entries;
use crate::sync::lock;

#[derive(Default)]
pub struct Servers {
    /// The inode numbers of sockets that the session bound.
    sockets: Mutex<HashSet<u64>>,
    files: Mutex<HashSet<FileIdentity>>,
    ports: Mutex<HashSet<u16>>,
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
            .filter(|_| may_be_it || bound == name.to_string_lossy())
    };
    table("unix").lines().filter_map(listener).collect()
}

fn tcp_listeners(port: u16) -> Vec<u64> {
    const LISTENING: &str = "0A";
    sockets_on(&["tcp", "tcp6"], port, |state| state == LISTENING)
}

/// Whether a program of the host takes datagrams on this port. None of the session's is a real one.
pub fn is_udp_port_taken(port: u16) -> bool {
    !sockets_on(&["udp", "udp6"], port, |_| true).is_empty()
}

fn sockets_on(tables: &[&str], port: u16, has_state: impl Fn(&str) -> bool) -> Vec<u64> {
    let suffix = format!(":{port:04X}");
    let socket = |line: &str| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let inode = fields
            .get(9)
            .filter(|_| fields[1].ends_with(&suffix) && has_state(fields[3]))?;
        inode.parse().ok()
    };
    let text: String = tables.iter().map(|name| table(name)).collect();
    text.lines().filter_map(socket).collect()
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
        let link = format!("socket:[{inode}]");
        let holds = |pid: &i32| {
            let mut descriptors = numbered_entries(&format!("/proc/{pid}/fd"));
            descriptors.any(|fd| {
                std::fs::read_link(format!("/proc/{pid}/fd/{fd}"))
                    .is_ok_and(|to| to == Path::new(&link))
            })
        };
        let pid = numbered_entries("/proc").find(holds)?;
        let read = |file: &str| {
            let bytes = std::fs::read(format!("/proc/{pid}/{file}")).ok()?;
            Some(
                String::from_utf8_lossy(&bytes)
                    .replace('\0', " ")
                    .trim()
                    .into(),
            )
        };
        Some(Self {
            name: read("comm")?,
            command: read("cmdline")?,
        })
    }
}

impl Servers {
    pub fn add_socket(&self, inode: u64) {
        lock(&self.sockets).insert(inode);
    }

    pub fn add_port(&self, port: u16) {
        lock(&self.ports).insert(port);
    }

    /// True from before the session listens on a port, and for good: it can close a listener and keep
    /// the connections, so no look at the kernel's tables could tell whose a connection is.
    pub fn may_listen_on(&self, port: u16) -> bool {
        lock(&self.ports).contains(&port)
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
        self.owner(&tcp_listeners(port))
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

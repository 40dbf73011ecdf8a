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

/// The name of the program that listens on a unix socket.
pub fn program_behind(name: &Path) -> Option<String> {
    let link = format!("socket:[{}]", unix_listeners(name).first()?);
    let holds = |pid: &i32| {
        let mut descriptors = numbered_entries(&format!("/proc/{pid}/fd"));
        descriptors.any(|fd| {
            std::fs::read_link(format!("/proc/{pid}/fd/{fd}"))
                .is_ok_and(|to| to == Path::new(&link))
        })
    };
    let pid = numbered_entries("/proc").find(holds)?;
    Some(
        std::fs::read_to_string(format!("/proc/{pid}/comm"))
            .ok()?
            .trim()
            .into(),
    )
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
        const LISTENING: &str = "0A";
        let suffix = format!(":{port:04X}");
        let listener = |line: &str| {
            let fields: Vec<&str> = line.split_whitespace().collect();
            fields
                .get(9)
                .filter(|_| fields[1].ends_with(&suffix) && fields[3] == LISTENING)?
                .parse()
                .ok()
        };
        self.owner(
            &(table("tcp") + &table("tcp6"))
                .lines()
                .filter_map(listener)
                .collect::<Vec<u64>>(),
        )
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

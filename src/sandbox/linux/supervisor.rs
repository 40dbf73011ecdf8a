//! The state that the handlers of trapped system calls share.

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use rustix::fs::Mode;

use super::descriptors::Sockets;
use super::object::Entry;
use super::streams::InheritedStreams;
use super::sys::Listener;
use super::task::Task;
use super::udp_ports::UdpPorts;
use crate::gate::Gate;
use crate::process::{self, Process};
use crate::sandbox::backend::Exits;
use crate::sandbox::roots::Roots;

pub struct Supervisor {
    pub listener: Listener,
    pub gate: Arc<Gate>,
    /// What Landlock lets the agent read directly.
    pub roots: Roots,
    pub inherited: InheritedStreams,
    /// The keeper's pid. Every sandboxed process descends from it.
    pub keeper: i32,
    pub exits: Exits,
    /// By the clock that stamps files.
    pub began: jiff::Timestamp,
    /// Where `/etc/resolv.conf` leads.
    pub resolv_conf: PathBuf,
    pub sockets: Sockets,
    pub udp: Arc<Mutex<UdpPorts>>,
    /// A cache, by thread id.
    pub tasks: Mutex<HashMap<i32, Arc<Task>>>,
    /// Tasks that one of our threads has seized for an exec.
    pub traced: Mutex<HashSet<i32>>,
    /// The System V objects that the session made, by the call that makes them and their id.
    pub ipc_objects: Mutex<HashSet<(libc::c_long, i32)>>,
    /// By the git process that is writing each.
    pub pointers: Mutex<HashMap<Process, PointerDraft>>,
    /// A cache of `fast_path::is_inert`, by the absolute name that was opened.
    pub inert_names: Mutex<HashMap<Vec<u8>, bool>>,
}

/// A file that git has written to memory, and that has yet to be vetted. See `git_pointers`.
pub struct PointerDraft {
    pub entry: Entry,
    pub content: OwnedFd,
    pub mode: Mode,
}

impl Supervisor {
    pub fn new(
        listener: OwnedFd,
        gate: Arc<Gate>,
        roots: Roots,
        inherited: InheritedStreams,
        keeper: i32,
        exits: Exits,
        pidfd_getfd: bool,
    ) -> Self {
        let listener = Listener(listener);
        listener.prefer_direct_switch();
        Self {
            listener,
            gate,
            roots,
            inherited,
            keeper,
            exits,
            began: crate::os::file_clock(),
            resolv_conf: crate::policy::canonical("/etc/resolv.conf".as_ref()),
            sockets: Sockets::new(pidfd_getfd),
            udp: Arc::default(),
            tasks: Mutex::default(),
            traced: Mutex::default(),
            ipc_objects: Mutex::default(),
            pointers: Mutex::default(),
            inert_names: Mutex::default(),
        }
    }

    /// Whether a process or thread belongs to the sandbox.
    pub fn contains(&self, pid: i32) -> bool {
        process::descends_from(pid, self.keeper)
    }
}

//! The state that the handlers of trapped system calls share.

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use super::caller::FileState;
use super::descriptors::Sockets;
use super::streams::InheritedStreams;
use super::sys::Listener;
use super::task::Task;
use super::udp_ports::UdpPorts;
use crate::gate::Gate;
use crate::process::{self};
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
    pub files: FileState,
    pub sockets: Sockets,
    pub udp: Arc<Mutex<UdpPorts>>,
    /// Held from finding a descriptor number free until the target has a file there.
    pub numbering: Mutex<()>,
    /// A cache, by thread id.
    pub tasks: Mutex<HashMap<i32, Arc<Task>>>,
    /// Tasks that one of our threads has seized for an exec.
    pub traced: Mutex<HashSet<i32>>,
    /// The System V objects that the session made, by the call that makes them and their id.
    pub ipc_objects: Mutex<HashSet<(libc::c_long, i32)>>,
    /// A cache of `fast_path::is_inert`, by the absolute name that was opened.
    pub inert_names: Mutex<HashMap<Vec<u8>, bool>>,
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
            files: FileState::new(),
            sockets: Sockets::new(pidfd_getfd),
            udp: Arc::default(),
            numbering: Mutex::default(),
            tasks: Mutex::default(),
            traced: Mutex::default(),
            ipc_objects: Mutex::default(),
            inert_names: Mutex::default(),
        }
    }

    /// Whether a process or thread belongs to the sandbox.
    pub fn contains(&self, pid: i32) -> bool {
        process::descends_from(pid, self.keeper)
    }
}

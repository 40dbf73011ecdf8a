//! What the parts that serve one machine share.

use std::collections::HashMap;
use std::io::{self, BufReader};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::ports::Forwarded;
use crate::gate::Gate;
use crate::process::{self, Process, guest};
use crate::sandbox::backend::Exits;
use crate::sandbox::linux::caller::FileState;
use crate::sandbox::linux::vm::wire::{self, Ancestry, Job, Order};
use crate::sync::lock;

const MAX_KNOWN_THREADS: usize = 4096;
const MAX_ANCESTORS: usize = 4096;

pub struct Session {
    pub gate: Arc<Gate>,
    pub exits: Exits,
    pub files: FileState,
    pub job: Job,
    /// The private one, with the runner's socket.
    pub folder: PathBuf,
    pub orders: Mutex<Option<BufReader<UnixStream>>>,
    pub resolver: Mutex<UnixDatagram>,
    pub ports: Forwarded,
    pub is_over: AtomicBool,
    /// The process of each of the guest's threads that has been met. The guest reuses no id for millions of forks.
    threads: Mutex<HashMap<i32, Process>>,
}

impl Session {
    pub fn new(gate: Arc<Gate>, exits: Exits, job: Job, folder: PathBuf) -> io::Result<Self> {
        let (resolver, stub) = UnixDatagram::pair()?;
        // The stub does not answer what is no query.
        resolver.set_read_timeout(Some(Duration::from_secs(1)))?;
        (exits.serve_datagrams)(stub.into(), Box::new(|_| false));
        Ok(Self {
            gate,
            exits,
            files: FileState::new(),
            job,
            folder,
            orders: Mutex::default(),
            resolver: resolver.into(),
            ports: Forwarded::default(),
            is_over: false.into(),
            threads: Mutex::default(),
        })
    }

    /// Waits for the helper's answer, so no lock of the gate's may be held. Empty if there is no helper.
    pub fn order(&self, order: &Order) -> Ancestry {
        let mut orders = lock(&self.orders);
        let Some(stream) = orders.as_mut() else {
            return Ancestry::new();
        };
        wire::send(stream.get_ref(), order)
            .and_then(|()| wire::receive(stream))
            .unwrap_or_default()
    }

    /// Gives a process its place in the agent's tree.
    pub fn meet(&self, ancestry: &Ancestry) -> Process {
        let process = guest::add(&ancestry[..ancestry.len().min(MAX_ANCESTORS)]);
        if let Some(stat) = process::stat(process.pid) {
            self.gate.context.origins.meet(stat);
        }
        process
    }

    pub fn process_of(&self, thread: i32) -> Process {
        if let Some(process) = lock(&self.threads).get(&thread) {
            return *process;
        }
        let process = self.meet(&self.order(&Order::Describe { thread }));
        let mut threads = lock(&self.threads);
        if threads.len() == MAX_KNOWN_THREADS {
            threads.clear();
        }
        if process != guest::UNKNOWN {
            threads.insert(thread, process);
        }
        process
    }

    /// With no thread, for as long as the machine runs.
    pub fn is_waiting(&self, thread: Option<i32>) -> bool {
        let is_patient = |thread| {
            self.gate.context.tree.is_frozen()
                || !self.order(&Order::DescribeIfPatient { thread }).is_empty()
        };
        !self.is_over.load(SeqCst) && thread.is_none_or(is_patient)
    }
}

//! The files that the guest knows by number, and those that it has open.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use rustix::io::{Errno, Result};
use rustix::process::Resource;

use crate::os::FileId;
use crate::process::Process;

pub const ROOT: u64 = 1;
/// Of nodes, and of open files. Each holds a descriptor, so a low limit on those lowers this.
const MAX_HELD: u64 = 100_000;

struct Node {
    /// It only refers to the file, by the name at which that was last found.
    handle: Arc<OwnedFd>,
    id: FileId,
    lookups: u64,
}

pub struct OpenFile {
    pub file: File,
    pub opener: Process,
    pub is_writable: bool,
    /// Held while a folder's position is used.
    pub position: Mutex<()>,
}

pub struct Nodes {
    by_number: HashMap<u64, Node>,
    by_id: HashMap<FileId, u64>,
    open: HashMap<u64, Arc<OpenFile>>,
    /// No number is used twice.
    next: u64,
    limit: usize,
}

impl Nodes {
    pub fn new(root: OwnedFd) -> Result<Self> {
        let descriptors = rustix::process::getrlimit(Resource::Nofile)
            .current
            .unwrap_or(u64::MAX);
        let mut nodes = Self {
            by_number: HashMap::new(),
            by_id: HashMap::new(),
            open: HashMap::new(),
            next: ROOT,
            limit: MAX_HELD.min(descriptors / 3) as usize,
        };
        let id = FileId::of_stat(&rustix::fs::fstat(&root)?);
        nodes.remember(root, id)?;
        Ok(nodes)
    }

    fn new_number(&mut self) -> u64 {
        self.next += 1;
        self.next - 1
    }

    /// Counts one more lookup of the file, and returns its number.
    pub fn remember(&mut self, handle: OwnedFd, id: FileId) -> Result<u64> {
        if let Some(number) = self.by_id.get(&id)
            && let Some(node) = self.by_number.get_mut(number)
        {
            node.handle = handle.into();
            node.lookups += 1;
            return Ok(*number);
        }
        if self.by_number.len() >= self.limit {
            return Err(Errno::NFILE);
        }
        let number = self.new_number();
        self.by_id.insert(id, number);
        self.by_number.insert(
            number,
            Node {
                handle: handle.into(),
                id,
                lookups: 1,
            },
        );
        Ok(number)
    }

    pub fn is_crowded(&self) -> bool {
        self.by_number.len() > self.limit / 2
    }

    pub fn forget(&mut self, number: u64, lookups: u64) {
        let Some(node) = self.by_number.get_mut(&number).filter(|_| number != ROOT) else {
            return;
        };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 {
            self.by_id.remove(&node.id);
            self.by_number.remove(&number);
        }
    }

    pub fn handle(&self, number: u64) -> Result<Arc<OwnedFd>> {
        Ok(self
            .by_number
            .get(&number)
            .ok_or(Errno::STALE)?
            .handle
            .clone())
    }

    pub fn add_open(&mut self, file: OpenFile) -> Result<u64> {
        if self.open.len() >= self.limit {
            return Err(Errno::NFILE);
        }
        let number = self.new_number();
        self.open.insert(number, file.into());
        Ok(number)
    }

    pub fn open_file(&self, number: u64) -> Result<Arc<OpenFile>> {
        self.open.get(&number).cloned().ok_or(Errno::BADF)
    }

    pub fn close(&mut self, number: u64) -> Option<Arc<OpenFile>> {
        self.open.remove(&number)
    }

    /// From then on nothing can be found or opened.
    pub fn close_all(&mut self) {
        self.by_number.clear();
        self.open.clear();
        self.limit = 0;
    }
}

//! The host's files as the guest sees them: all at their own paths, and each opened and changed through the gate.

mod fuse;

use std::ffi::CStr;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{OpenOptions, stat64};
use fuse_backend_rs::api::filesystem::{Context, Entry};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};

use super::attributes;
use super::caller::{GuestCaller, entry_in};
use super::helper;
use super::nodes::{Nodes, OpenFile};
use super::session::Session;
use super::streams::Streams;
use crate::os::{self, FileId};
use crate::policy::Zone;
use crate::process::{Writer, guest};
use crate::sandbox::linux::caller::{Caller, PathAt, Reply};
use crate::sandbox::linux::metadata::{self, Change};
use crate::sandbox::linux::object::{HANDLE, Object};
use crate::sandbox::linux::vm::wire::Order;
use crate::sandbox::linux::{drafts, git_pointers, open};
use crate::sync::lock;

/// How long the guest may go by what it has learnt: of a folder's metadata, and of what the agent cannot change. Of any other
/// file it asks each time, so that it never works on less than the user has saved.
const FOLDER_TIME: Duration = Duration::from_secs(1);
const SYSTEM_TIME: Duration = Duration::from_secs(10);

pub struct Share {
    session: Arc<Session>,
    nodes: Mutex<Nodes>,
    streams: Mutex<Streams>,
    is_forgetting: Arc<AtomicBool>,
}

fn at(handle: i32, name: &CStr) -> PathAt {
    PathAt::new(handle, name.to_bytes().into())
}

/// The first of a caller's handles itself.
fn itself() -> PathAt {
    PathAt::new(0, Vec::new())
}

fn entry_of(node: u64, attr: stat64, time: Duration) -> Entry {
    Entry {
        inode: node,
        generation: 0,
        attr,
        attr_flags: 0,
        attr_timeout: time,
        entry_timeout: time,
    }
}

impl Share {
    pub fn new(session: Arc<Session>) -> Result<Self> {
        let nodes = Nodes::new(rustix::fs::open("/", HANDLE, Mode::empty())?)?;
        Ok(Self {
            session,
            nodes: nodes.into(),
            streams: Mutex::default(),
            is_forgetting: Arc::default(),
        })
    }

    /// The machine has ended.
    pub fn close(&self) {
        self.session.is_over.store(true, SeqCst);
        lock(&self.streams).close_all();
        self.session.ports.keep_only(&[]);
        // A change that is under way ends first.
        let _tree = self.session.gate.lock_tree();
        lock(&self.nodes).close_all();
    }

    fn handle(&self, node: u64) -> Result<Arc<OwnedFd>> {
        lock(&self.nodes).handle(node)
    }

    fn open_file(&self, number: u64) -> Result<Arc<OpenFile>> {
        lock(&self.nodes).open_file(number)
    }

    fn caller<'a>(&'a self, context: &Context, handles: &'a [&'a OwnedFd]) -> GuestCaller<'a> {
        let process = self.session.process_of(context.pid);
        let thread = Some(context.pid).filter(|_| process != guest::UNKNOWN);
        GuestCaller {
            session: &self.session,
            process,
            thread,
            handles,
        }
    }

    /// Runs a file operation, in whose paths `folder` counts in `nodes`.
    fn perform<T>(
        &self,
        context: &Context,
        nodes: &[u64],
        operation: impl FnOnce(&GuestCaller) -> Result<T>,
    ) -> Result<T> {
        let held: Vec<_> = nodes
            .iter()
            .map(|node| self.handle(*node))
            .collect::<Result<_>>()?;
        let handles: Vec<&OwnedFd> = held.iter().map(|handle| &**handle).collect();
        let caller = self.caller(context, &handles);
        git_pointers::install_pointer(&caller)?;
        drafts::catch_up(&caller);
        operation(&caller)
    }

    fn is_systems(&self, path: &std::path::Path) -> bool {
        self.session.gate.reads.ignores(path) && path != self.session.files.resolv_conf
    }

    /// With how long they hold.
    fn attributes(&self, context: &Context, object: &Object) -> (stat64, Duration) {
        let mut attributes = attributes::of(&object.stat);
        if self.is_systems(&object.path) {
            return (attributes, SYSTEM_TIME);
        }
        if object.kind().is_dir() {
            return (attributes, FOLDER_TIME);
        }
        // Programs read as much as the size says.
        if object.kind().is_file()
            && !object.is_unlinked
            && let Some(copy) = self.caller(context, &[]).copy_of(&object.path)
        {
            attributes.st_size = copy.len() as i64;
        }
        (attributes, Duration::ZERO)
    }

    fn remember(&self, context: &Context, object: Object) -> Result<Entry> {
        let (attributes, time) = self.attributes(context, &object);
        // The user may put another folder at this name, and the next write must go there.
        let files = &self.session.gate.policy.files;
        let name_time = if time.is_zero() || matches!(files.zone(&object.path), Zone::Outside) {
            time
        } else {
            Duration::ZERO
        };
        let mut nodes = lock(&self.nodes);
        let node = nodes.remember(object.handle, FileId::of_stat(&object.stat));
        if nodes.is_crowded() && !self.is_forgetting.swap(true, SeqCst) {
            let (session, is_forgetting) = (self.session.clone(), self.is_forgetting.clone());
            std::thread::spawn(move || {
                session.order(&Order::ForgetFiles);
                std::thread::sleep(Duration::from_millis(100));
                is_forgetting.store(false, SeqCst);
            });
        }
        Ok(Entry {
            entry_timeout: name_time,
            ..entry_of(node?, attributes, time)
        })
    }

    fn object(&self, node: u64) -> Result<Object> {
        Object::new(rustix::io::fcntl_dupfd_cloexec(self.handle(node)?, 0)?)
    }

    /// Has `make` put something at `name`, and gives what is there then.
    fn make(
        &self,
        context: &Context,
        folder: u64,
        name: &CStr,
        make: impl FnOnce(&GuestCaller, PathAt) -> Result<Reply>,
    ) -> io::Result<Entry> {
        self.perform(context, &[folder], |caller| make(caller, at(0, name)))?;
        self.made(context, folder, name)
    }

    /// What a change has left at `name`.
    fn made(&self, context: &Context, folder: u64, name: &CStr) -> io::Result<Entry> {
        let entry = entry_in(&*self.handle(folder)?, name.to_bytes())?;
        Ok(self.remember(context, Object::at(&entry)?)?)
    }

    fn keep_open(
        &self,
        caller: &GuestCaller,
        opened: Reply,
        flags: OFlags,
    ) -> Result<(u64, FileId)> {
        let Reply::File { file, .. } = opened else {
            return Err(Errno::IO);
        };
        let id = FileId::of_stat(&rustix::fs::fstat(&file)?);
        let is_writable = flags.intersects(OFlags::ACCMODE);
        let number = lock(&self.nodes).add_open(OpenFile {
            file: file.into(),
            opener: caller.process,
            is_writable,
            position: Mutex::default(),
        })?;
        if is_writable {
            guest::add_writer(
                number,
                Writer {
                    process: caller.process,
                    program: caller.origin().program(),
                    file: id,
                },
            );
        }
        Ok((number, id))
    }

    fn close_file(&self, number: u64) {
        let closed = lock(&self.nodes).close(number);
        drop(closed);
        guest::remove_writer(number);
    }

    fn open_node(&self, context: &Context, node: u64, flags: OFlags) -> Result<(u64, OpenOptions)> {
        let object = self.object(node)?;
        let is_changed = flags.intersects(OFlags::ACCMODE | OFlags::TRUNC);
        let is_pointer = is_changed
            && !object.is_unlinked
            && self
                .session
                .gate
                .policy
                .files
                .git_file(&object.path)
                .is_some();
        let (number, id) = self.perform(context, &[node], |caller| {
            let opened = if is_pointer {
                // These are known by their names, and by the flags that git has given.
                let folder = os::open_folder_of(&object.path)?;
                let name = object
                    .path
                    .file_name()
                    .unwrap_or_default()
                    .as_encoded_bytes();
                let in_folder = GuestCaller {
                    handles: &[&folder],
                    ..*caller
                };
                open::open(
                    &in_folder,
                    PathAt::new(0, name.into()),
                    (flags | OFlags::CREATE).bits().cast_signed(),
                    object.stat.st_mode,
                )?
            } else {
                open::open(caller, itself(), flags.bits().cast_signed(), 0)?
            };
            self.keep_open(caller, opened, flags)
        })?;
        let caching = if id != FileId::of_stat(&object.stat) {
            // A copy or a draft must not pass for the file in the guest's cache.
            OpenOptions::DIRECT_IO
        } else if !is_changed && object.kind().is_file() && self.is_systems(&object.path) {
            OpenOptions::KEEP_CACHE
        } else {
            OpenOptions::empty()
        };
        Ok((number, caching))
    }

    fn open_stream(&self) -> io::Result<(Entry, Option<u64>, OpenOptions, Option<u32>)> {
        let (number, far_end) = lock(&self.streams).open()?;
        let session = self.session.clone();
        std::thread::Builder::new().spawn(move || helper::serve(&session, far_end))?;
        let entry = entry_of(number, attributes::of_stream(number), Duration::ZERO);
        Ok((entry, Some(number), OpenOptions::DIRECT_IO, None))
    }

    fn change(&self, context: &Context, node: u64, change: Change) -> Result<()> {
        self.perform(context, &[node], |caller| {
            metadata::change(caller, None, &|| caller.object(&itself(), 0), change).map(drop)
        })
    }
}

//! A process that asks for a file operation, which chiton performs for it. The operations are the same whether
//! its system call was trapped or its virtual machine sent a request.

use std::collections::HashMap;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, RwLock};

use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

use super::object::{Entry, Found, Object};
use super::sys::Listener;
use crate::calls::Origin;
use crate::event::Access;
use crate::gate::{Admission, Gate, Intent, Refusal, TreeLock};
use crate::os::link_to;
use crate::policy::Zone;
use crate::process::Process;

/// What the agent reads as `/etc/resolv.conf`. The real one's search list would make resolvers ask the stub for
/// names that nobody meant.
const RESOLV_CONF: &[u8] = b"nameserver 127.0.0.53\n";

/// Held for reading while the supervisor still has its own copy of a file that it gave to a target.
static HANDING_OVER: RwLock<()> = RwLock::new(());

/// Waits until the supervisor has closed its copies of the files that it handed over.
///
/// Otherwise a program that was just written and closed could still have a writer, and fail to run.
pub fn await_handovers() {
    drop(HANDING_OVER.write());
}

pub enum Reply {
    /// The kernel runs the call, and reads its pointer arguments afresh. This is safe only if
    /// Landlock limits the call anyway, or if the decision rests on registers alone.
    Continue,
    /// The call returns this.
    Value(i64),
    /// The call returns a new descriptor for this file.
    File { file: OwnedFd, close_on_exec: bool },
    /// The handler has already replied.
    Sent,
}

impl Reply {
    pub const DONE: Self = Self::Value(0);

    pub fn send(reply: Result<Self>, listener: &Listener, id: u64) {
        let (value, flags) = match reply {
            Ok(Self::Sent) => return,
            Ok(Self::Continue) => (Ok(0), libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
            Ok(Self::Value(value)) => (Ok(value), 0),
            Ok(Self::File {
                file,
                close_on_exec,
            }) => {
                let _handing_over = HANDING_OVER.read();
                let sent = listener.respond_with(id, file.as_fd(), close_on_exec);
                drop(file);
                let Err(errno) = sent else { return };
                (Err(errno), 0)
            }
            Err(errno) => (Err(errno), 0),
        };
        let error = value.err().map_or(0, |errno| -errno.raw_os_error());
        listener.respond(libc::seccomp_notif_resp {
            id,
            val: value.unwrap_or(0),
            error,
            flags,
        });
    }
}

/// Makes `file` the result of an open with these flags.
pub fn hand_over(file: OwnedFd, flags: OFlags) -> Reply {
    Reply::File {
        file,
        close_on_exec: flags.contains(OFlags::CLOEXEC),
    }
}

pub fn errno_of(refusal: Refusal) -> Errno {
    match refusal {
        Refusal::Denied(_) | Refusal::DoneOutside => Errno::ACCESS,
        Refusal::Missing => Errno::NOENT,
    }
}

/// A path argument, and the descriptor that it is relative to.
pub struct PathAt {
    pub folder: i32,
    pub path: Vec<u8>,
    /// Only `openat2` has these.
    pub limits: ResolveFlags,
}

impl PathAt {
    pub fn new(folder: i32, path: Vec<u8>) -> Self {
        Self {
            folder,
            path,
            limits: ResolveFlags::empty(),
        }
    }
}

/// A file that git has written to memory, and that has yet to be vetted. See `git_pointers`.
pub struct PointerDraft {
    pub entry: Entry,
    pub content: OwnedFd,
    pub mode: Mode,
}

/// What the file operations of one session share.
pub struct FileState {
    /// By the clock that stamps files.
    pub began: jiff::Timestamp,
    /// Where `/etc/resolv.conf` leads.
    pub resolv_conf: PathBuf,
    /// By the git process that is writing each.
    pub pointers: Mutex<HashMap<Process, PointerDraft>>,
}

impl FileState {
    pub fn new() -> Self {
        Self {
            began: crate::os::file_clock(),
            resolv_conf: crate::policy::canonical("/etc/resolv.conf".as_ref()),
            pointers: Mutex::default(),
        }
    }
}

pub trait Caller: Sync {
    fn gate(&self) -> &Gate;

    fn files(&self) -> &FileState;

    fn process(&self) -> Process;

    /// Whether it still wants an answer. An ask is withdrawn once it does not.
    fn is_waiting(&self) -> bool;

    /// What has yet to be taken from the mode of a new file.
    fn umask(&self) -> Result<u32>;

    /// Resolves all but the last part.
    fn entry(&self, at: &PathAt) -> Result<Entry>;

    /// Resolves the whole path. `follow` says whether a symlink in the last part is followed. `may_be_free` only
    /// picks the quicker way.
    fn find(&self, at: &PathAt, follow: bool, may_be_free: bool) -> Result<Found>;

    /// Resolves a path that must exist. Understands AT_SYMLINK_NOFOLLOW and AT_EMPTY_PATH.
    fn object(&self, at: &PathAt, flags: i32) -> Result<Object>;

    /// How to open something that is none of the gate's business. Fails on what may never be opened.
    fn own_opening(&self, object: &Object, flags: OFlags, changes: bool)
    -> Result<Option<Opening>>;

    /// Spares a look at the file's permissions before the gate is asked.
    fn is_known_readable(&self, _path: &Path) -> bool {
        false
    }

    /// How to open something that the gate has let it read.
    fn read_opening(&self, object: &Object, flags: OFlags) -> Result<Opening>;

    /// Whether a change to its metadata is none of the gate's business.
    fn owns_metadata(&self, object: &Object, is_times: bool) -> bool;

    fn hand_over_draft(&self, file: OwnedFd, flags: OFlags) -> Reply {
        hand_over(file, flags)
    }

    fn origin(&self) -> Origin {
        self.gate().context.origins.of(self.process())
    }

    /// What it finds in a file, where that is not what is on disk.
    fn copy_of(&self, path: &Path) -> Option<Vec<u8>> {
        if path == self.files().resolv_conf {
            return Some(RESOLV_CONF.into());
        }
        self.gate().copies.amended(&self.origin(), path)
    }

    /// Records a refusal that no approval could change, and returns the error for it.
    fn block(&self, access: Access, reason: &str) -> Errno {
        self.gate().blocked(&self.origin(), access, reason);
        Errno::ACCESS
    }

    /// Asks the gate whether these changes may go ahead.
    ///
    /// `None` means that the lock was released to ask the user, so the paths must be resolved again.
    fn admit<'t>(&self, tree: TreeLock<'t>, intents: &[Intent]) -> Result<Option<TreeLock<'t>>> {
        match tree
            .admit(&self.origin(), intents, &|| self.is_waiting())
            .map_err(errno_of)?
        {
            Admission::Go(tree) => Ok(Some(tree)),
            Admission::Again => Ok(None),
        }
    }

    fn is_writable_zone(&self, path: &Path) -> bool {
        self.gate().policy.files.zone(path) != Zone::Outside || self.gate().temp.contains(path)
    }

    /// Fails early on what the user could not write either, as there is no point in asking about it.
    fn check_permission(&self, handle: &OwnedFd, path: &Path) -> Result<()> {
        if self.is_writable_zone(path) {
            Ok(())
        } else {
            rustix::fs::access(link_to(handle), rustix::fs::Access::WRITE_OK)
        }
    }

    /// The mode for a new entry of `folder`. A default ACL takes the place of the umask.
    fn creation_mode(&self, mode: u32, folder: &OwnedFd) -> Result<Mode> {
        let has_acl = || {
            let acl =
                rustix::fs::getxattr(link_to(folder), "system.posix_acl_default", &mut [0_u8; 0]);
            acl.is_ok_and(|size| size > 0)
        };
        let mut mask = self.umask()?;
        if mode & mask != 0 && has_acl() {
            mask = 0;
        }
        Ok(Mode::from_raw_mode(mode & 0o7777 & !mask))
    }
}

/// Who opens a file.
pub enum Opening {
    /// Landlock limits the caller's own open.
    Kernel,
    Chiton,
}

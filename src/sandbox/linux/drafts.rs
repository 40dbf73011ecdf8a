//! Gives a program a draft in place of a guarded file. `gate::drafts` decides it once it is written.
//!
//! A draft gets a descriptor number from a reserved range, in which the filter traps `close`. So the file
//! has its name by the time that the program looks for it.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Mutex;

use rustix::fs::{MemfdFlags, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::exec::release_after;
use super::object::Object;
use super::request::{Reply, Request, hand_over};
use super::sys::{self, Trace};
use crate::gate::{Draft, Intent, MAX_VETTED_BYTES, TreeLock};
use crate::os::{self, FileId, link_to};
use crate::policy::Edit;
use crate::policy::document::read_small;
use crate::process::{self, Process};

/// Eight numbers, the first a multiple of eight.
pub const NUMBERS: std::ops::Range<u32> = 1016..1024;

/// Also for a log-in, and for a file that records where a cache is, as those are put right before they are installed.
pub fn is_for(request: &Request, path: &Path) -> bool {
    let gate = &request.gate;
    if gate.copies.logins.in_file(path).is_some() {
        return true;
    }
    let is_guarded = || {
        gate.policy.files.is_vetted(path) && {
            let origin = request.origin();
            gate.writes.goes_by_content(&origin, path)
                || gate.writes.saves_own_settings(&origin, path)
        }
    };
    (gate.policy.toolchains.recorded_in(path).is_some() || is_guarded())
        && gate.guarded.drafts.has_room()
}

/// What a draft stands for.
pub enum Original<'a> {
    File(&'a Object),
    /// With the mode that the program asked for.
    None(u32),
}

/// `None` means that the path has to be resolved again.
pub fn open(
    request: &Request,
    tree: TreeLock,
    path: &Path,
    original: Original,
    flags: OFlags,
) -> Result<Option<Reply>> {
    let folder = os::open_folder_of(path)?;
    let checked = match original {
        Original::File(file) => &file.handle,
        Original::None(_) => &folder,
    };
    rustix::fs::access(link_to(checked), rustix::fs::Access::WRITE_OK)?;
    let intent = Intent {
        is_draft: true,
        ..Intent::new(path, Edit::Content)
    };
    // Nothing changes yet. The lock keeps two threads from picking one number.
    let Some(_tree) = request.admit(tree, &[intent])? else {
        return Ok(None);
    };
    let (mut file, copied) = match original {
        Original::None(mode) => (
            unnamed_file(&folder, request.creation_mode(mode, &folder)?, flags)?,
            None,
        ),
        Original::File(old) => copy_of(request, old, &folder, flags)?,
    };
    file.rewind().or(Err(Errno::IO))?;
    request.gate.budgets.meter(file.as_fd())?;
    request.gate.guarded.drafts.add(Draft {
        path: path.into(),
        origin: request.origin(),
        family: family_of(request),
        id: FileId::of_stat(&rustix::fs::fstat(&file)?),
        file: os::reopen(&file, OFlags::RDONLY | OFlags::CLOEXEC)?.into(),
        copied,
        is_settled: Mutex::new(false),
    });
    Ok(Some(give(request, file.into(), flags)))
}

fn unnamed_file(folder: &OwnedFd, mode: Mode, flags: OFlags) -> Result<File> {
    let access = if flags & OFlags::ACCMODE == OFlags::WRONLY {
        OFlags::WRONLY
    } else {
        OFlags::RDWR
    };
    let append = flags & OFlags::APPEND;
    let mode = mode | Mode::RUSR;
    if let Ok(file) = rustix::fs::openat(
        folder,
        ".",
        OFlags::TMPFILE | OFlags::CLOEXEC | access | append,
        mode,
    ) {
        return Ok(file.into());
    }
    // Not every file system has unnamed files. The kernel counts only a reopened memfd as being written.
    let memory = rustix::fs::memfd_create("draft", MemfdFlags::CLOEXEC)?;
    let file = os::reopen(&memory, OFlags::CLOEXEC | access | append)?;
    rustix::fs::fchmod(&file, mode)?;
    Ok(file.into())
}

/// With the hash of what was copied, if anything was.
fn copy_of(
    request: &Request,
    old: &Object,
    folder: &OwnedFd,
    flags: OFlags,
) -> Result<(File, Option<blake3::Hash>)> {
    let mode = Mode::from_raw_mode(old.stat.st_mode & 0o777);
    let mut file = unnamed_file(folder, mode, flags)?;
    rustix::fs::fchmod(&file, mode | Mode::RUSR)?;
    if flags.contains(OFlags::TRUNC) {
        return Ok((file, None));
    }
    let content = match request.gate.copies.logins.in_file(&old.path) {
        Some(login) => login.copy(),
        None => {
            read_small(link_to(&old.handle).as_ref(), MAX_VETTED_BYTES).or(Err(Errno::ACCESS))?
        }
    };
    file.write_all(&content).or(Err(Errno::NOSPC))?;
    Ok((file, Some(blake3::hash(&content))))
}

/// The target's parent, which may be a shell that runs the next command. An agent itself is not held up.
fn family_of(request: &Request) -> Process {
    let context = &request.gate.context;
    let own = request.task.process;
    let parent = process::ancestry(own.pid).nth(1).map(|stat| stat.process);
    let is_agent =
        |parent: &Process| context.recognizer.is_some() && context.origins.of(*parent).is_agent();
    parent
        .filter(|parent| parent.pid != request.keeper && !is_agent(parent))
        .unwrap_or(own)
}

fn file_at(request: &Request, fd: u32) -> Option<FileId> {
    let found = request.task.file_at(fd.cast_signed());
    found.ok().as_ref().map(FileId::of_stat)
}

fn give(request: &Request, file: OwnedFd, flags: OFlags) -> Reply {
    let is_free = |fd: &u32| file_at(request, *fd).is_none();
    // A program that has closed a standard stream expects that number. One with nearly as many files open
    // as the range begins at could be about to get a number in it.
    let may_choose = !(0..3).any(|fd| is_free(&fd)) && is_free(&(NUMBERS.start - 16));
    if let Some(number) = NUMBERS.filter(|_| may_choose).find(is_free)
        && let Ok(fd) = request.listener.inject_at(
            request.id,
            file.as_fd(),
            Some(number),
            flags.contains(OFlags::CLOEXEC),
        )
    {
        return Reply::Value(fd.into());
    }
    hand_over(file, flags)
}

/// `close` of a reserved number. The target is stopped on its way back from the call, when the kernel no
/// longer counts it as a writer.
pub fn close(request: &Request, fd: u32) -> Reply {
    let drafts = &request.gate.guarded.drafts;
    let is_draft = |id| drafts.all().iter().any(|draft| draft.id == id);
    let tid = request.task.tid;
    // Under a debugger, the draft waits for the target's next trapped call.
    if drafts.is_empty()
        || !file_at(request, fd).is_some_and(is_draft)
        || sys::trace(tid, Trace::Seize).is_err()
    {
        return Reply::Continue;
    }
    let _ = sys::trace(tid, Trace::Interrupt);
    Reply::send(Ok(Reply::Continue), &request.listener, request.id);
    if let Ok((pid, status)) = sys::wait_for_tracee()
        && libc::WIFSTOPPED(status)
    {
        let task = &request.task;
        request
            .gate
            .guarded
            .catch_up(task.process, &|| task.is_patient());
        release_after(pid, status);
    }
    Reply::Sent
}

pub fn catch_up(request: &Request) {
    let guarded = &request.gate.guarded;
    if !guarded.drafts.is_empty() {
        guarded.catch_up(request.task.process, &|| request.is_waiting());
    }
}

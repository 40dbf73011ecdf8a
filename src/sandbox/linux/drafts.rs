//! Gives a program a draft in place of a guarded file. `gate::drafts` decides it once it is written.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Mutex;

use rustix::fs::{MemfdFlags, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::caller::{Caller, Reply};
use super::object::Object;
use crate::gate::{Draft, Intent, MAX_VETTED_BYTES, TreeLock};
use crate::os::{self, FileId, link_to};
use crate::policy::Edit;
use crate::policy::document::read_small;
use crate::process::{self, Process};

/// Also for a log-in, and for a file that records where a cache is, as those are put right before they are installed.
pub fn is_for(caller: &dyn Caller, path: &Path) -> bool {
    let gate = caller.gate();
    if gate.copies.logins.in_file(path).is_some() {
        return true;
    }
    let is_guarded = || {
        gate.policy.files.is_vetted(path) && {
            let origin = caller.origin();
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
    caller: &dyn Caller,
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
    let Some(_tree) = caller.admit(tree, &[intent])? else {
        return Ok(None);
    };
    let (mut file, copied) = match original {
        Original::None(mode) => (
            unnamed_file(&folder, caller.creation_mode(mode, &folder)?, flags)?,
            None,
        ),
        Original::File(old) => copy_of(caller, old, &folder, flags)?,
    };
    file.rewind().or(Err(Errno::IO))?;
    caller.gate().budgets.meter(file.as_fd())?;
    caller.gate().guarded.drafts.add(Draft {
        path: path.into(),
        origin: caller.origin(),
        family: family_of(caller),
        id: FileId::of_stat(&rustix::fs::fstat(&file)?),
        file: os::reopen(&file, OFlags::RDONLY | OFlags::CLOEXEC)?.into(),
        copied,
        is_settled: Mutex::new(false),
    });
    Ok(Some(caller.hand_over_draft(file.into(), flags)))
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
    caller: &dyn Caller,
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
    let content = match caller.gate().copies.logins.in_file(&old.path) {
        Some(login) => login.copy(),
        None => {
            read_small(link_to(&old.handle).as_ref(), MAX_VETTED_BYTES).or(Err(Errno::ACCESS))?
        }
    };
    file.write_all(&content).or(Err(Errno::NOSPC))?;
    Ok((file, Some(blake3::hash(&content))))
}

/// The target's parent, which may be a shell that runs the next command. An agent itself is not held up.
fn family_of(caller: &dyn Caller) -> Process {
    let context = &caller.gate().context;
    let own = caller.process();
    let parent = process::ancestry(own.pid).nth(1).map(|stat| stat.process);
    let is_agent =
        |parent: &Process| context.recognizer.is_some() && context.origins.of(*parent).is_agent();
    parent
        .filter(|parent| Some(parent.pid) != context.tree.keeper() && !is_agent(parent))
        .unwrap_or(own)
}

pub fn catch_up(caller: &dyn Caller) {
    let guarded = &caller.gate().guarded;
    if !guarded.drafts.is_empty() {
        guarded.catch_up(caller.process(), &|| caller.is_waiting());
    }
}

//! Answers plain opens for reading, which are most of all traps, with few system calls.
//!
//! Anything unusual goes on to `open`. Either way the kernel does the open itself, so Landlock still
//! limits it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, OFlags};
use rustix::io::{Errno, Result};

use super::caller::{Reply, errno_of};
use super::object::kind;

use super::supervisor::Supervisor;
use super::task::{Task, read_string};
use crate::policy::{Zone, canonical_from, is_beneath};
use crate::sync::lock;

const MAX_CACHED_NAMES: usize = 16_384;
/// The flags with which an open does more than read. The last is O_TMPFILE's own bit.
pub const CHANGING: OFlags = OFlags::ACCMODE
    .union(OFlags::CREATE)
    .union(OFlags::TRUNC)
    .union(OFlags::TMPFILE.difference(OFlags::DIRECTORY));

/// `None` if the call needs the full handler.
pub fn try_read(supervisor: &Supervisor, notice: &libc::seccomp_notif) -> Option<Result<Reply>> {
    let [folder, address, flags] = openat_arguments(&notice.data)?;
    let tid = notice.pid.cast_signed();
    let flags = OFlags::from_bits_retain(flags as u32);
    if flags.intersects(CHANGING)
        || !lock(&supervisor.files.pointers).is_empty()
        || !supervisor.gate.guarded.drafts.is_empty()
    {
        return None;
    }
    let name = read_string(tid, address, libc::PATH_MAX as usize).ok()?;
    if !is_inert(supervisor, &name) {
        let task = lock(&supervisor.tasks).get(&tid).cloned()?;
        let path = path_in_workspace(supervisor, &task, folder as i32, &name)?;
        let is_folder = match kind_at(&path, name.contains(&b'/')) {
            Ok(FileType::Directory) => true,
            Ok(FileType::RegularFile) if !flags.contains(OFlags::DIRECTORY) => false,
            Err(Errno::NOENT) => return Some(Err(Errno::NOENT)),
            _ => return None,
        };
        let origin = supervisor.gate.context.origins.of(task.process);
        let waiting = || supervisor.listener.is_waiting(notice.id) && task.is_patient();
        if supervisor.gate.copies.amended(&origin, &path).is_some() {
            return None;
        }
        if let Err(refusal) = supervisor
            .gate
            .reads
            .read(&origin, &path, is_folder, &waiting)
        {
            return Some(Err(errno_of(refusal)));
        }
    }
    supervisor.gate.secrets.read_left_to_kernel();
    Some(Ok(Reply::Continue))
}

/// The first three arguments as `openat` takes them. `None` if the call is not an open.
fn openat_arguments(call: &libc::seccomp_data) -> Option<[u64; 3]> {
    let [a, b, c, ..] = call.args;
    match call.nr.into() {
        libc::SYS_openat => Some([a, b, c]),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_open => Some([libc::AT_FDCWD as u64, a, b]),
        _ => None,
    }
}

/// Whether an absolute name, such as a library's, leads to a file that the agent may read and run
/// unrecorded, and the agent cannot make it lead elsewhere.
pub fn is_inert(supervisor: &Supervisor, name: &[u8]) -> bool {
    let path = Path::new(OsStr::from_bytes(name));
    // Where these lead depends on who asks.
    let is_same_for_all = |path: &Path| !["/proc", "/dev"].iter().any(|top| path.starts_with(top));
    if !name.starts_with(b"/")
        || is_beneath(path, &supervisor.gate.policy.places.workspace)
        || !is_same_for_all(path)
    {
        return false;
    }
    if let Some(known) = lock(&supervisor.inert_names).get(name) {
        return *known;
    }
    // An install reads thousands of names in a package cache, once each.
    if supervisor.gate.policy.files.zone(path) != Zone::Outside {
        return false;
    }
    // The agent could make a name lead elsewhere if any step of it were within its reach.
    let step = |folder: PathBuf, part| {
        Some(canonical_from(folder, part)).filter(|place| {
            is_same_for_all(place) && supervisor.gate.reads.is_beyond_the_agent(place)
        })
    };
    let is_inert = path
        .iter()
        .map(Path::new)
        .try_fold(PathBuf::new(), step)
        .is_some_and(|real| {
            supervisor.roots.can_read(&real)
                && real != supervisor.files.resolv_conf
                && supervisor.gate.reads.ignores(&real)
        });
    let mut cache = lock(&supervisor.inert_names);
    if cache.len() == MAX_CACHED_NAMES {
        cache.clear();
    }
    cache.insert(name.into(), is_inert);
    is_inert
}

/// The path that `name` leads to if no symlink is on the way, where that is in the workspace.
fn path_in_workspace(
    supervisor: &Supervisor,
    task: &Task,
    folder: i32,
    name: &[u8],
) -> Option<PathBuf> {
    let name = name
        .strip_prefix(b"./")
        .filter(|rest| !rest.starts_with(b"/"))
        .unwrap_or(name);
    let mut parts = name
        .strip_prefix(b"/")
        .unwrap_or(name)
        .split(|byte| *byte == b'/');
    if parts.any(|part| matches!(part, b"" | b"." | b"..")) {
        return None;
    }
    // Both branches also prove that the cached task has not ended, and so that its id is not reused.
    let mut path = if name.starts_with(b"/") {
        if !task.is_live() {
            return None;
        }
        PathBuf::new()
    } else {
        let start = task.path_of(folder).ok()?;
        if start.as_os_str().as_bytes().ends_with(b" (deleted)") {
            return None;
        }
        start
    };
    path.push(OsStr::from_bytes(name));
    if !is_beneath(&path, &supervisor.gate.policy.places.workspace)
        || !supervisor.roots.can_read(&path)
        || path == supervisor.files.resolv_conf
    {
        return None;
    }
    Some(path)
}

/// Fails if a symlink is on the way. Without `has_folders`, all but the last part came from the kernel.
fn kind_at(path: &Path, has_folders: bool) -> Result<FileType> {
    let found = if has_folders {
        crate::os::open_beneath(path, OFlags::PATH).and_then(rustix::fs::fstat)
    } else {
        rustix::fs::lstat(path)
    };
    Ok(kind(&found?))
}

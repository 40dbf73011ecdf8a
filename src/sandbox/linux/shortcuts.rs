//! The reads that are most of all traps, answered with few calls. Anything unusual takes the full way.
//!
//! They end as they would there, with the kernel doing the open, so Landlock bounds them all the same.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::fs::{FileType, OFlags};
use rustix::io::Result;

use super::request::{Reply, Task, errno_of, read_string};
use super::resolve::kind;
use super::supervisor::Supervisor;
use crate::policy::{canonical_from, is_beneath};
use crate::sync::lock;

const MAX_REMEMBERED: usize = 16_384;
/// What an open must not ask for, if it is only to read. The last is O_TMPFILE's own bit.
pub const CHANGING: OFlags = OFlags::ACCMODE
    .union(OFlags::CREATE)
    .union(OFlags::TRUNC)
    .union(OFlags::TMPFILE.difference(OFlags::DIRECTORY));

/// Whether each absolute name that has been opened, such as a library's or a header's, is of no interest to the gate.
#[derive(Default)]
pub struct Verdicts(Mutex<HashMap<Vec<u8>, bool>>);

impl Supervisor {
    pub fn shortcut(&self, notice: &libc::seccomp_notif) -> Option<Result<Reply>> {
        let [folder, address, flags] = match (notice.data.nr.into(), notice.data.args) {
            (libc::SYS_openat, [folder, address, flags, ..]) => [folder, address, flags],
            #[cfg(target_arch = "x86_64")]
            (libc::SYS_open, [address, flags, ..]) => [libc::AT_FDCWD as u64, address, flags],
            _ => return None,
        };
        let tid = notice.pid.cast_signed();
        let flags = OFlags::from_bits_retain(flags as u32);
        if flags.intersects(CHANGING) || !lock(&self.drafts).is_empty() {
            return None;
        }
        let name = read_string(tid, address, libc::PATH_MAX as usize).ok()?;
        if !self.is_inert(&name) {
            let task = lock(&self.tasks).get(&tid).cloned()?;
            let (path, is_folder) = self.find_plainly(&task, folder as i32, &name, flags)?;
            let origin = self.gate.origin(task.process);
            let waiting = || self.listener.is_waiting(notice.id) && task.is_patient();
            if self.gate.amended(&origin, &path).is_some() {
                return None;
            } else if let Err(refusal) = self.gate.read(&origin, &path, is_folder, &waiting) {
                return Some(Err(errno_of(refusal)));
            }
        }
        self.gate.read_left_to_kernel();
        Some(Ok(Reply::Continue))
    }

    /// Whether an absolute name leads, whatever the agent does, to what it may read and run unrecorded.
    pub fn is_inert(&self, name: &[u8]) -> bool {
        let path = Path::new(OsStr::from_bytes(name));
        // Where these lead depends on who asks.
        let is_fixed = |path: &Path| !["/proc", "/dev"].iter().any(|top| path.starts_with(top));
        if !name.starts_with(b"/")
            || is_beneath(path, &self.gate.policy.places.workspace)
            || !is_fixed(path)
        {
            return false;
        }
        if let Some(known) = lock(&self.verdicts.0).get(name) {
            return *known;
        }
        // The agent could make a name lead elsewhere if any step of it were within its reach.
        let step = |folder: PathBuf, part| {
            Some(canonical_from(folder, part))
                .filter(|place| is_fixed(place) && self.gate.is_beyond_the_agent(place))
        };
        let is_inert = path
            .iter()
            .map(Path::new)
            .try_fold(PathBuf::new(), step)
            .is_some_and(|real| {
                self.roots.can_read(&real)
                    && real != self.resolver_settings
                    && self.gate.ignores_reads_of(&real)
            });
        let mut verdicts = lock(&self.verdicts.0);
        if verdicts.len() == MAX_REMEMBERED {
            verdicts.clear();
        }
        verdicts.insert(name.into(), is_inert);
        is_inert
    }

    /// The path of a file or a folder of the workspace that `name` leads to by no symlink, and which of the two it is.
    fn find_plainly(
        &self,
        task: &Task,
        folder: i32,
        name: &[u8],
        flags: OFlags,
    ) -> Option<(PathBuf, bool)> {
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
        // Either call also shows that the task is still the one that was cached.
        let mut path = if name.starts_with(b"/") {
            task.is_live().then(PathBuf::new)?
        } else {
            task.path_of(folder)
                .ok()
                .filter(|start| !start.as_os_str().as_bytes().ends_with(b" (deleted)"))?
        };
        path.push(OsStr::from_bytes(name));
        if !is_beneath(&path, &self.gate.policy.places.workspace)
            || !self.roots.can_read(&path)
            || path == self.resolver_settings
        {
            return None;
        }
        let found = if name.contains(&b'/') {
            crate::os::open_beneath(&path, OFlags::PATH).and_then(rustix::fs::fstat)
        } else {
            rustix::fs::lstat(&path)
        };
        match kind(&found.ok()?) {
            FileType::Directory => Some((path, true)),
            FileType::RegularFile if !flags.contains(OFlags::DIRECTORY) => Some((path, false)),
            _ => None,
        }
    }
}

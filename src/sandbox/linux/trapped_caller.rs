//! A trapped system call as the file operations see it.

use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{FileType, OFlags};
use rustix::io::{Errno, Result};

use super::caller::{Caller, FileState, Opening, PathAt, Reply};
use super::landlock_rules::is_free_device;
use super::object::{Entry, Found, Object, proc_owner};
use super::request::Request;
use super::streams::writes;
use super::{draft_numbers, own_files};
use crate::event::Access;
use crate::gate::Gate;
use crate::process::Process;

impl Caller for Request<'_> {
    fn gate(&self) -> &Gate {
        &self.gate
    }

    fn files(&self) -> &FileState {
        &self.files
    }

    fn process(&self) -> Process {
        self.task.process
    }

    fn is_waiting(&self) -> bool {
        self.listener.is_waiting(self.id) && self.task.is_patient()
    }

    fn umask(&self) -> Result<u32> {
        self.task.umask()
    }

    fn entry(&self, at: &PathAt) -> Result<Entry> {
        Request::entry(self, at)
    }

    fn find(&self, at: &PathAt, follow: bool, may_be_free: bool) -> Result<Found> {
        Request::find(self, at, follow, may_be_free)
    }

    fn object(&self, at: &PathAt, flags: i32) -> Result<Object> {
        Request::object(self, at, flags)
    }

    fn own_opening(
        &self,
        object: &Object,
        flags: OFlags,
        changes: bool,
    ) -> Result<Option<Opening>> {
        let is_device = object.kind() == FileType::CharacterDevice;
        // Below ABI 3 Landlock misses O_RDONLY | O_TRUNC, and it always misses access mode 3.
        let landlock_checks =
            (writes(flags) || !flags.contains(OFlags::TRUNC)) && !flags.contains(OFlags::ACCMODE);
        if is_device && is_free_device(object.stat.st_rdev) && landlock_checks {
            return leave_to_kernel(self, object).map(Some);
        }
        Ok(is_own_file(self, object, flags, changes)?.then_some(Opening::Chiton))
    }

    fn is_known_readable(&self, path: &Path) -> bool {
        self.roots.can_read(path)
    }

    fn read_opening(&self, object: &Object, flags: OFlags) -> Result<Opening> {
        // /proc is always left to the kernel, as the supervisor can read there what the agent must not.
        if self.roots.can_read(&object.path) && !flags.contains(OFlags::CREATE)
            || object.path.starts_with("/proc")
        {
            leave_to_kernel(self, object)
        } else {
            Ok(Opening::Chiton)
        }
    }

    fn owns_metadata(&self, object: &Object, is_times: bool) -> bool {
        self.inherited.allows(&object.stat, OFlags::WRONLY)
            || own_files::is_own_terminal(self, object)
            || own_files::may_write_in_proc(self, &object.path)
            || is_times && is_free_device(object.stat.st_rdev)
    }

    fn hand_over_draft(&self, file: OwnedFd, flags: OFlags) -> Reply {
        draft_numbers::give(self, file, flags)
    }
}

/// Whether the file belongs to the sandbox, so that the gate need not decide.
///
/// Fails on any other terminal, and on any other change in `/proc`.
fn is_own_file(request: &Request, object: &Object, flags: OFlags, changes: bool) -> Result<bool> {
    let access = || {
        if changes {
            Access::write(&object.path)
        } else {
            Access::read(&object.path)
        }
    };
    if object.is_anonymous()
        || request.inherited.allows(&object.stat, flags)
        || own_files::is_own_terminal(request, object)
    {
        return Ok(true);
    }
    if object.kind() == FileType::CharacterDevice && own_files::is_terminal(&object.stat) {
        return Err(request.block(access(), "it is a terminal outside the sandbox"));
    }
    if object.path.starts_with("/proc") && changes {
        if !own_files::may_write_in_proc(request, &object.path) {
            return Err(request.block(access(), "it is outside the sandbox"));
        }
        return Ok(true);
    }
    Ok(false)
}

fn leave_to_kernel(request: &Request, object: &Object) -> Result<Opening> {
    const TTY: (u32, u32) = (5, 0);
    if request.call != libc::SYS_openat2 {
        return Ok(Opening::Kernel);
    }
    // The supervisor has another terminal, and can read in /proc what the target cannot. ENOSYS makes a
    // program fall back on `openat`.
    let device = object.stat.st_rdev;
    let is_tty = (rustix::fs::major(device), rustix::fs::minor(device)) == TTY;
    if is_tty || proc_owner(&object.path).is_some_and(|pid| pid != request.task.process.pid) {
        return Err(Errno::NOSYS);
    }
    Ok(Opening::Chiton)
}

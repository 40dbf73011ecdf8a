//! Files that the agent may use without asking, as they are its own: the terminals that it made,
//! and its entries in `/proc`.

use std::path::Path;

use rustix::fs::{FileType, Stat};

use super::object::{Object, proc_owner};
use super::request::Request;
use super::task::field;
use crate::process::{descendants, numbered_entries};

const PTY_MAJOR: u32 = 136;

/// Whether this is the slave of a PTY whose master is held inside the sandbox.
pub fn is_own_terminal(request: &Request, object: &Object) -> bool {
    let device = object.stat.st_rdev;
    if object.kind() != FileType::CharacterDevice || rustix::fs::major(device) != PTY_MAJOR {
        return false;
    }
    let is_master = |pid: i32, fd: i32| {
        let info = std::fs::read(format!("/proc/{pid}/fdinfo/{fd}")).unwrap_or_default();
        field(&info, "tty-index", 10) == Some(rustix::fs::minor(device).into())
    };
    let holds_master =
        |pid: i32| numbered_entries(&format!("/proc/{pid}/fd")).any(|fd| is_master(pid, fd));
    holds_master(request.task.process.pid)
        || descendants(request.keeper).into_iter().any(holds_master)
}

/// Any sandboxed process's files in `/proc` may be written, but its `mem` only by itself or its debugger.
pub fn may_write_in_proc(request: &Request, path: &Path) -> bool {
    let own = request.task.process.pid;
    let is_debugger = |pid: i32| {
        let tracer = field(
            &std::fs::read(format!("/proc/{pid}/status")).unwrap_or_default(),
            "TracerPid",
            10,
        );
        tracer.is_some_and(|tracer| Path::new(&format!("/proc/{own}/task/{tracer}")).exists())
    };
    proc_owner(path).is_some_and(|pid| {
        pid == own || request.contains(pid) && (!path.ends_with("mem") || is_debugger(pid))
    })
}

/// Consoles, serial lines and PTYs.
pub fn is_terminal(stat: &Stat) -> bool {
    matches!(rustix::fs::major(stat.st_rdev), 4 | 5 | 7 | PTY_MAJOR..=143)
}

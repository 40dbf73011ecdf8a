//! A request of the guest as the file operations see it. The guest's kernel has followed every symlink, so a path
//! is one name in a folder that chiton holds, or the thing that it holds.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use super::session::Session;
use crate::gate::Gate;
use crate::process::Process;
use crate::sandbox::linux::caller::{Caller, FileState, Opening, PathAt};
use crate::sandbox::linux::object::{Entry, Found, Object, path_of};
use crate::sandbox::linux::vm::wire::is_guests_own;

pub struct GuestCaller<'a> {
    pub session: &'a Session,
    pub process: Process,
    pub thread: Option<i32>,
    /// The `folder` of a `PathAt` counts in these.
    pub handles: &'a [&'a OwnedFd],
}

/// `name` in `folder`, if that is one name, and in a folder whose content is served.
pub fn entry_in(folder: &OwnedFd, name: &[u8]) -> Result<Entry> {
    if matches!(name, b"" | b"." | b"..") || name.contains(&b'/') {
        return Err(Errno::INVAL);
    }
    // In any mount of proc, `self` would be chiton.
    if is_guests_own(&path_of(folder)?)
        || rustix::fs::fstatfs(folder)?.f_type == rustix::fs::PROC_SUPER_MAGIC
    {
        return Err(Errno::ACCESS);
    }
    Ok(Entry {
        folder: rustix::io::fcntl_dupfd_cloexec(folder, 0)?,
        name: OsStr::from_bytes(name).into(),
        has_trailing_slash: false,
    })
}

impl GuestCaller<'_> {
    fn handle(&self, at: &PathAt) -> Result<&OwnedFd> {
        self.handles
            .get(at.folder as usize)
            .copied()
            .ok_or(Errno::BADF)
    }
}

impl Caller for GuestCaller<'_> {
    fn gate(&self) -> &Gate {
        &self.session.gate
    }

    fn files(&self) -> &FileState {
        &self.session.files
    }

    fn process(&self) -> Process {
        self.process
    }

    fn is_waiting(&self) -> bool {
        self.session.is_waiting(self.thread)
    }

    fn umask(&self) -> Result<u32> {
        Ok(0)
    }

    fn entry(&self, at: &PathAt) -> Result<Entry> {
        if self
            .session
            .is_over
            .load(std::sync::atomic::Ordering::SeqCst)
        {
            return Err(Errno::NOTCONN);
        }
        entry_in(self.handle(at)?, &at.path)
    }

    fn find(&self, at: &PathAt, _follow: bool, _may_be_free: bool) -> Result<Found> {
        if at.path.is_empty() {
            return Object::new(rustix::io::fcntl_dupfd_cloexec(self.handle(at)?, 0)?)
                .map(Found::Object);
        }
        let entry = self.entry(at)?;
        match Object::at(&entry) {
            Err(Errno::NOENT) => Ok(Found::Free(entry)),
            found => found.map(Found::Object),
        }
    }

    fn object(&self, at: &PathAt, _flags: i32) -> Result<Object> {
        match self.find(at, false, false)? {
            Found::Object(object) => Ok(object),
            Found::Free(_) => Err(Errno::NOENT),
        }
    }

    /// The guest's kernel makes its own of a FIFO or a device, so an honest one never asks for the host's.
    fn own_opening(
        &self,
        object: &Object,
        _flags: OFlags,
        _changes: bool,
    ) -> Result<Option<Opening>> {
        let is_plain = object.kind().is_file() || object.kind().is_dir();
        if is_plain && !is_guests_own(&object.path) {
            Ok(None)
        } else {
            Err(Errno::ACCESS)
        }
    }

    fn read_opening(&self, _object: &Object, _flags: OFlags) -> Result<Opening> {
        Ok(Opening::Chiton)
    }

    fn owns_metadata(&self, _object: &Object, _is_times: bool) -> bool {
        false
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::Mode;

    use super::*;
    use crate::sandbox::linux::object::HANDLE;

    #[test]
    fn a_guest_names_one_entry_of_a_folder_that_is_served() {
        let refusal = |folder: &str, name: &str| {
            let folder = rustix::fs::open(folder, HANDLE, Mode::empty()).unwrap();
            entry_in(&folder, name.as_bytes()).err()
        };
        assert_eq!([refusal("/", "proc"), refusal("/etc", "passwd")], [None; 2]);
        for name in ["", ".", "..", "../proc", "/proc/self/mem", "a/"] {
            assert_eq!(refusal("/etc", name), Some(Errno::INVAL), "{name}");
        }
        for folder in [
            "/proc",
            "/proc/self",
            "/proc/self/fd",
            "/sys",
            "/dev",
            "/dev/pts",
        ] {
            assert_eq!(refusal(folder, "0"), Some(Errno::ACCESS), "{folder}");
        }
    }
}

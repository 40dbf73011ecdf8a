//! Resolves a path into descriptors, as the kernel would for the target.
//!
//! Handlers act only on those descriptors, so changing the path afterwards cannot redirect them.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::{Errno, Result};

use super::caller::PathAt;
use super::object::{Entry, Found, HANDLE, Object, kind, path_of, proc_owner};
use super::request::Request;

const MAX_SYMLINKS: u8 = 40;

enum Step {
    Handle(OwnedFd),
    Free(Entry),
}

impl Request<'_> {
    /// What one of the target's descriptors refers to.
    pub fn descriptor(&self, fd: i32) -> Result<OwnedFd> {
        self.handle_of(fd, OFlags::empty())
    }

    fn handle_of(&self, fd: i32, flags: OFlags) -> Result<OwnedFd> {
        let opened = self.task.handle_of(fd, flags);
        opened.map_err(|errno| {
            if errno == Errno::NOENT {
                Errno::BADF
            } else {
                errno
            }
        })
    }

    /// The folder that a relative path starts from. `None` for an absolute one.
    fn start(&self, at: &PathAt) -> Result<Option<OwnedFd>> {
        match at.path.first() {
            None => Err(Errno::NOENT),
            Some(b'/') => Ok(None),
            Some(_) => self.handle_of(at.folder, OFlags::DIRECTORY).map(Some),
        }
    }

    /// Resolves all but the last part.
    pub fn entry(&self, at: &PathAt) -> Result<Entry> {
        let mut links_left = MAX_SYMLINKS;
        match self.start(at)? {
            Some(folder) if !at.path.contains(&b'/') => Ok(Entry {
                folder,
                name: OsStr::from_bytes(&at.path).into(),
                has_trailing_slash: false,
            }),
            start => self.entry_from(start.as_ref(), &at.path, &mut links_left),
        }
    }

    /// Resolves the whole path. `follow` says whether a symlink in the last part is followed.
    /// `may_be_free` only picks the quicker way.
    pub fn find(&self, at: &PathAt, follow: bool, may_be_free: bool) -> Result<Found> {
        if !at.limits.is_empty()
            && let Some(found) = self.find_within_limits(at, follow)?
        {
            return Ok(found);
        }
        let start = self.start(at)?;
        let last = if follow {
            OFlags::empty()
        } else {
            OFlags::NOFOLLOW
        };
        let mut links_left = MAX_SYMLINKS;
        let at_once = (!may_be_free).then(|| without_symlinks(start.as_ref(), &at.path, last));
        let step = match at_once {
            Some(Ok(handle)) => Step::Handle(handle),
            _ => self.walk(start.as_ref(), &at.path, follow, &mut links_left)?,
        };
        match step {
            Step::Handle(handle) => match Object::new(handle) {
                Err(Errno::NAMETOOLONG) => self.deep_file(at, follow).map(Found::Object),
                found => found.map(Found::Object),
            },
            Step::Free(entry) => Ok(Found::Free(entry)),
        }
    }

    /// Has the kernel apply the limits of `openat2`. `None` if the path keeps to them and ends in `/proc`,
    /// where the kernel would have taken `self` for the supervisor.
    fn find_within_limits(&self, at: &PathAt, follow: bool) -> Result<Option<Found>> {
        let uses_folder =
            at.path.first() != Some(&b'/') || at.limits.contains(ResolveFlags::IN_ROOT);
        let start = uses_folder
            .then(|| self.handle_of(at.folder, OFlags::DIRECTORY))
            .transpose()?;
        let open = |path: &[u8], flags: OFlags| {
            let start = start.as_ref().map_or(CWD, AsFd::as_fd);
            rustix::fs::openat2(
                start,
                path,
                HANDLE | flags,
                Mode::empty(),
                at.limits | ResolveFlags::NO_MAGICLINKS,
            )
        };
        let last = if follow {
            OFlags::empty()
        } else {
            OFlags::NOFOLLOW
        };
        let mut path = at.path.clone();
        for _ in 0..MAX_SYMLINKS {
            match open(&path, last) {
                Err(Errno::NOENT) if !path.is_empty() && !path.ends_with(b"/") => {}
                found => {
                    let object = Object::new(found?)?;
                    return Ok((!object.path.starts_with("/proc")).then_some(Found::Object(object)));
                }
            }
            let (parents, name) =
                path.split_at(memchr::memrchr(b'/', &path).map_or(0, |slash| slash + 1));
            let entry = Entry {
                folder: open(&[parents, b"."].concat(), OFlags::DIRECTORY)?,
                name: OsStr::from_bytes(name).into(),
                has_trailing_slash: false,
            };
            // A link that leads nowhere names the file to make.
            path = match rustix::fs::readlinkat(&entry.folder, name, Vec::new()) {
                Ok(target) if target.as_bytes().starts_with(b"/") => target.into_bytes(),
                Ok(target) => [parents, target.as_bytes()].concat(),
                Err(_) => return Ok(Some(Found::Free(entry))),
            };
        }
        Err(Errno::LOOP)
    }

    /// A file whose path is too long for the kernel to give is named through its folder.
    fn deep_file(&self, at: &PathAt, follow: bool) -> Result<Object> {
        let entry = self.entry(at)?;
        let object = Object::at(&entry)?;
        if entry.is_dots() || entry.has_trailing_slash || follow && object.kind().is_symlink() {
            return Err(Errno::NAMETOOLONG);
        }
        Ok(object)
    }

    /// Resolves a path that must exist. Understands AT_SYMLINK_NOFOLLOW and AT_EMPTY_PATH.
    pub fn object(&self, at: &PathAt, flags: i32) -> Result<Object> {
        if at.path.is_empty() && flags & libc::AT_EMPTY_PATH != 0 {
            return Object::new(self.descriptor(at.folder)?);
        }
        match self.find(at, flags & libc::AT_SYMLINK_NOFOLLOW == 0, false)? {
            Found::Object(object) => Ok(object),
            Found::Free(_) => Err(Errno::NOENT),
        }
    }

    fn entry_from(
        &self,
        start: Option<&OwnedFd>,
        path: &[u8],
        links_left: &mut u8,
    ) -> Result<Entry> {
        // Where the path ends, not counting trailing slashes.
        let end = path
            .iter()
            .rposition(|byte| *byte != b'/')
            .map_or(0, |last| last + 1);
        let (parents, name) = if end == 0 {
            (&b"/"[..], &b"."[..])
        } else if let Some(slash) = path[..end].iter().rposition(|byte| *byte == b'/') {
            (&path[..=slash], &path[slash + 1..end])
        } else {
            (&b"."[..], &path[..end])
        };
        let folder = match without_symlinks(start, parents, OFlags::DIRECTORY) {
            Err(Errno::LOOP) => {
                let top = if path[0] == b'/' { b"/" } else { b"." };
                let top = without_symlinks(start, top, OFlags::DIRECTORY)?;
                self.descend(top, parents, links_left)?
            }
            result => result?,
        };
        Ok(Entry {
            folder,
            name: OsStr::from_bytes(name).into(),
            has_trailing_slash: end < path.len(),
        })
    }

    /// Resolves a path of folders one part at a time, because there is a symlink among them.
    fn descend(&self, mut folder: OwnedFd, path: &[u8], links_left: &mut u8) -> Result<OwnedFd> {
        for part in path
            .split(|byte| *byte == b'/')
            .filter(|part| !part.is_empty())
        {
            let entry = Entry {
                folder,
                name: OsStr::from_bytes(part).into(),
                has_trailing_slash: true,
            };
            folder = match self.step(entry, true, links_left)? {
                Step::Handle(handle) => handle,
                Step::Free(_) => return Err(Errno::NOENT),
            };
        }
        Ok(folder)
    }

    fn walk(
        &self,
        start: Option<&OwnedFd>,
        path: &[u8],
        follow: bool,
        links_left: &mut u8,
    ) -> Result<Step> {
        let entry = self.entry_from(start, path, links_left)?;
        self.step(entry, follow, links_left)
    }

    /// Opens one entry. A symlink is followed if `follow` is set or a slash comes after it.
    fn step(&self, entry: Entry, follow: bool, links_left: &mut u8) -> Result<Step> {
        let mut handle = match entry.handle() {
            Err(Errno::NOENT) => return Ok(Step::Free(entry)),
            result => result?,
        };
        let mut stat = rustix::fs::fstat(&handle)?;
        if kind(&stat).is_symlink() && (follow || entry.has_trailing_slash) {
            *links_left = links_left.checked_sub(1).ok_or(Errno::LOOP)?;
            handle = match self.follow(&entry, &handle, &stat, links_left)? {
                Step::Handle(handle) => handle,
                Step::Free(end) => {
                    let has_trailing_slash = end.has_trailing_slash || entry.has_trailing_slash;
                    return Ok(Step::Free(Entry {
                        has_trailing_slash,
                        ..end
                    }));
                }
            };
            stat = rustix::fs::fstat(&handle)?;
        }
        if entry.has_trailing_slash && !kind(&stat).is_dir() {
            Err(Errno::NOTDIR)
        } else {
            Ok(Step::Handle(handle))
        }
    }

    /// Follows the symlink `link`, which is at `entry`. Links in `/proc` need care, as `self` would mean the supervisor.
    fn follow(
        &self,
        entry: &Entry,
        link: &OwnedFd,
        stat: &Stat,
        links_left: &mut u8,
    ) -> Result<Step> {
        let pid = self.task.process.pid;
        let tid = self.task.tid;
        if rustix::fs::fstatfs(&entry.folder)?.f_type == rustix::fs::PROC_SUPER_MAGIC {
            let folder = path_of(&entry.folder)?;
            let own = match (entry.name.as_bytes(), proc_owner(&folder)) {
                // These lead to an open file, not to a path. Only those of sandboxed processes may be followed.
                (_, Some(owner)) if owner == pid || self.contains(owner) => {
                    return rustix::fs::openat(&entry.folder, &entry.name, HANDLE, Mode::empty())
                        .map(Step::Handle);
                }
                (_, Some(_)) => return Err(Errno::ACCESS),
                // In another mount of proc, the pids are not ours.
                _ if !folder.starts_with("/proc") => return Err(Errno::ACCESS),
                (b"self", _) => Some(format!("{pid}")),
                (b"thread-self", _) => Some(format!("{pid}/task/{tid}")),
                _ => None,
            };
            if let Some(own) = own {
                return self.walk(Some(&entry.folder), own.as_bytes(), true, links_left);
            }
        }
        // As with fs.protected_symlinks: refuse another user's link in a sticky, world-writable folder.
        if stat.st_uid != rustix::process::geteuid().as_raw() {
            let folder = rustix::fs::fstat(&entry.folder)?;
            if folder.st_mode & 0o1002 == 0o1002 && folder.st_uid != stat.st_uid {
                return Err(Errno::ACCESS);
            }
        }
        self.walk(
            Some(&entry.folder),
            rustix::fs::readlinkat(link, "", Vec::new())?.as_bytes(),
            true,
            links_left,
        )
    }
}

/// The kernel does the whole walk at once where no symlink, and so no `/proc/self`, is involved.
fn without_symlinks(start: Option<&OwnedFd>, path: &[u8], flags: OFlags) -> Result<OwnedFd> {
    let start = start.map_or(CWD, AsFd::as_fd);
    rustix::fs::openat2(
        start,
        path,
        HANDLE | flags,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )
}

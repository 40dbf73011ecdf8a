//! `open`. A read is left to the kernel where Landlock allows it; the supervisor performs every write.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{FileType, OFlags, Stat};
use rustix::io::{Errno, Result};

use super::floor::is_free_device;
use super::request::{PathAt, Reply, Request, errno_of, field};
use super::resolve::{Entry, Found, Object, is_same_file, link_to, proc_owner};
use crate::event::Access;
use crate::gate::{Intent, Tree};
use crate::policy::Edit;
use crate::process::{descendants, numbered_entries};

const PTY_MAJOR: u32 = 136;

/// The files behind the agent's standard streams, which it may open again as `/dev/stdout` and the like.
pub struct Inherited(Vec<(Stat, OFlags)>);

impl Inherited {
    pub fn new(terminal: Option<&Path>) -> Self {
        let stream = |fd| {
            Some((
                rustix::fs::fstat(fd).ok()?,
                rustix::fs::fcntl_getfl(fd).ok()? & OFlags::ACCMODE,
            ))
        };
        Self(match terminal {
            Some(device) => rustix::fs::stat(device)
                .into_iter()
                .map(|stat| (stat, OFlags::RDWR))
                .collect(),
            None => [
                rustix::stdio::stdin(),
                rustix::stdio::stdout(),
                rustix::stdio::stderr(),
            ]
            .into_iter()
            .filter_map(stream)
            .collect(),
        })
    }

    pub fn allows(&self, file: &Stat, wanted: OFlags) -> bool {
        let wanted = if wanted.contains(OFlags::TRUNC) && !writes(wanted) {
            OFlags::RDWR
        } else {
            wanted & OFlags::ACCMODE
        };
        self.0
            .iter()
            .any(|(stat, held)| is_same_file(stat, file) && [OFlags::RDWR, wanted].contains(held))
    }
}

fn writes(flags: OFlags) -> bool {
    flags.intersects(OFlags::ACCMODE)
}

impl Request<'_> {
    pub fn open(&self, at: PathAt, flags: i32, mode: u32) -> Result<Reply> {
        let flags = OFlags::from_bits_retain(flags.cast_unsigned());
        let is_exclusive = flags.contains(OFlags::CREATE | OFlags::EXCL);
        let follow = !flags.contains(OFlags::NOFOLLOW) && !is_exclusive;
        let is_temporary = flags.contains(OFlags::TMPFILE);
        if flags.contains(OFlags::CREATE | OFlags::DIRECTORY) || is_temporary && !writes(flags) {
            return Err(Errno::INVAL);
        }
        if flags.contains(OFlags::CREATE) && at.path.ends_with(b"/") {
            let entry = self.entry(&at)?;
            entry.stat()?;
            return Err(if is_exclusive && entry.is_dots() {
                Errno::EXIST
            } else {
                Errno::ISDIR
            });
        }
        if let Some(reply) = self.draft_pointer(&at, flags, mode)? {
            return Ok(reply);
        }
        let changes = writes(flags) || flags.contains(OFlags::TRUNC);
        loop {
            let tree = (changes || flags.contains(OFlags::CREATE)).then(|| self.gate.lock_tree());
            let reply = match (self.find(&at, follow)?, tree) {
                (Found::Free(entry), Some(tree)) if flags.contains(OFlags::CREATE) => {
                    self.create(tree, &entry, flags, mode)?
                }
                (Found::Free(_), _) => return Err(Errno::NOENT),
                (Found::Object(_), _) if is_exclusive => return Err(Errno::EXIST),
                (Found::Object(object), tree) => match (object.kind(), tree) {
                    (FileType::Directory, _) if is_temporary => {
                        Some(self.temporary_file(&object, flags, mode)?)
                    }
                    (FileType::Directory, Some(_)) => return Err(Errno::ISDIR),
                    (kind, _) if !kind.is_dir() && flags.contains(OFlags::DIRECTORY) => {
                        return Err(Errno::NOTDIR);
                    }
                    (FileType::Symlink, _) => return Err(Errno::LOOP),
                    (FileType::Socket, _) => return Err(Errno::NXIO),
                    (_, tree) => self.open_existing(tree.filter(|_| changes), &object, flags)?,
                },
            };
            if let Some(reply) = reply {
                return Ok(reply);
            }
        }
    }

    /// None means that the path has to be resolved again. `tree` is there if the open can change the file.
    fn open_existing(
        &self,
        tree: Option<Tree>,
        object: &Object,
        flags: OFlags,
    ) -> Result<Option<Reply>> {
        let access = || {
            if tree.is_some() {
                Access::write(&object.path)
            } else {
                Access::read(&object.path)
            }
        };
        let is_device = object.kind() == FileType::CharacterDevice;
        // Below ABI 3 Landlock would not see a truncation that opens for reading, and it never sees mode 3.
        let is_bounded =
            (writes(flags) || !flags.contains(OFlags::TRUNC)) && !flags.contains(OFlags::ACCMODE);
        if is_device && is_free_device(object.stat.st_rdev) && is_bounded {
            return Ok(Some(self.leave_to_kernel()));
        }
        let is_exempt = if object.is_anonymous()
            || self.inherited.allows(&object.stat, flags)
            || self.is_own_terminal(object)
        {
            true
        } else if is_device && is_terminal(&object.stat) {
            return Err(self.block(access(), "it is a terminal outside the sandbox"));
        } else if object.path.starts_with("/proc") && tree.is_some() {
            self.may_write_in_proc(&object.path)
                .then_some(true)
                .ok_or_else(|| self.block(access(), "it is outside the sandbox"))?
        } else {
            false
        };
        match tree {
            tree if is_exempt => {
                drop(tree);
                self.reopen(object, flags).map(Some)
            }
            None => self.open_to_read(object, flags).map(Some),
            Some(tree) => self.open_to_change(tree, object, flags),
        }
    }

    fn leave_to_kernel(&self) -> Reply {
        self.gate.read_left_to_kernel();
        Reply::Continue
    }

    pub fn block(&self, access: Access, reason: &str) -> Errno {
        self.gate.blocked(&self.origin(), access, reason);
        Errno::ACCESS
    }

    fn open_to_read(&self, object: &Object, flags: OFlags) -> Result<Reply> {
        let in_roots = self.roots.can_read(&object.path);
        if !in_roots {
            // What the user cannot read either is no reason to ask.
            rustix::fs::access(link_to(&object.handle), rustix::fs::Access::READ_OK)?;
        }
        let is_folder = object.kind().is_dir();
        let origin = self.origin();
        self.gate
            .read(&origin, &object.path, is_folder, &|| self.is_waiting())
            .map_err(errno_of)?;
        let for_resolver = (object.path == self.resolver_settings)
            .then(|| super::datagrams::RESOLVER_SETTINGS.into());
        if let Some(content) = for_resolver.or_else(|| self.gate.amended(&origin, &object.path)) {
            let file = rustix::fs::memfd_create("settings", rustix::fs::MemfdFlags::CLOEXEC)?;
            return rustix::io::pwrite(&file, &content, 0).map(|_| hand_over(file, flags));
        }
        // The supervisor could read in /proc what Landlock keeps from the agent.
        if in_roots && !flags.contains(OFlags::CREATE) || object.path.starts_with("/proc") {
            Ok(self.leave_to_kernel())
        } else {
            self.reopen(object, flags)
        }
    }

    fn open_to_change(&self, tree: Tree, object: &Object, flags: OFlags) -> Result<Option<Reply>> {
        if object.is_unlinked {
            drop(tree);
            // No write can be lost here, unless the file has another name that we do not know.
            if object.stat.st_nlink > 0 {
                return Err(self.block(
                    Access::write(&object.path),
                    "the file now goes by another name",
                ));
            }
            self.gate
                .read(&self.origin(), &object.path, false, &|| self.is_waiting())
                .map_err(errno_of)?;
            let file = object.reopen(flags)?;
            return self
                .gate
                .meter(file.as_fd())
                .map(|()| Some(hand_over(file, flags)));
        }
        self.check_permission(&object.handle, &object.path)?;
        let intent = Intent {
            reads: flags & OFlags::ACCMODE != OFlags::WRONLY,
            in_place: true,
            ..Intent::new(&object.path, Edit::Content)
        };
        let Some(mut tree) = self.admit(tree, &[intent])? else {
            return Ok(None);
        };
        if !object.kind().is_file() {
            drop(tree);
            return self.reopen(object, flags).map(Some);
        }
        let file = if writes(flags) {
            tree.open_to_write(object.handle.as_fd(), || object.reopen(flags))?
        } else {
            tree.unwatched(|| object.reopen(flags))?
        };
        let metered = if writes(flags) {
            tree.unwatched(|| self.gate.meter(file.as_fd()))
        } else {
            Ok(())
        };
        tree.done();
        metered.map(|()| Some(hand_over(file, flags)))
    }

    fn create(&self, tree: Tree, entry: &Entry, flags: OFlags, mode: u32) -> Result<Option<Reply>> {
        if entry.has_trailing_slash {
            return Err(Errno::ISDIR);
        }
        let path = entry.path()?;
        self.check_permission(&entry.folder, &path)?;
        let intent = Intent {
            is_new: true,
            ..Intent::new(&path, Edit::Content)
        };
        let Some(mut tree) = self.admit(tree, &[intent])? else {
            return Ok(None);
        };
        let ours = flags | OFlags::EXCL | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = match rustix::fs::openat(
            &entry.folder,
            &entry.name,
            ours,
            self.masked(mode, &entry.folder)?,
        ) {
            // Someone outside made it just now, and its content has not been saved.
            Err(Errno::EXIST) => return Ok(None),
            result => result?,
        };
        let followed = if writes(flags) {
            self.gate
                .meter(file.as_fd())
                .and_then(|()| tree.made_to_write(file.as_fd()))
        } else {
            Ok(())
        };
        tree.done();
        followed.map(|()| Some(hand_over(file, flags)))
    }

    /// A file with no name changes nothing until it is linked, which is decided then.
    fn temporary_file(&self, folder: &Object, flags: OFlags, mode: u32) -> Result<Reply> {
        if !self.is_writable_zone(&folder.path) {
            return Err(Errno::OPNOTSUPP);
        }
        let file = rustix::fs::openat(
            &folder.handle,
            ".",
            flags | OFlags::CLOEXEC,
            self.masked(mode, &folder.handle)?,
        )?;
        self.gate.meter(file.as_fd())?;
        Ok(hand_over(file, flags))
    }

    /// May block, so no lock may be held.
    fn reopen(&self, object: &Object, flags: OFlags) -> Result<Reply> {
        let waits_for_reader = object.kind().is_fifo()
            && flags & (OFlags::ACCMODE | OFlags::NONBLOCK) == OFlags::WRONLY;
        if !waits_for_reader {
            return Ok(hand_over(object.reopen(flags)?, flags));
        }
        // Polled, so that a writer that is killed meanwhile does not leave its end open.
        loop {
            match object.reopen(flags | OFlags::NONBLOCK) {
                Err(Errno::NXIO) if self.is_waiting() => {
                    std::thread::sleep(Duration::from_millis(2));
                }
                Err(Errno::NXIO) => return Err(Errno::INTR),
                result => {
                    let file = result?;
                    return rustix::fs::fcntl_setfl(&file, flags).map(|()| hand_over(file, flags));
                }
            }
        }
    }

    /// Whether this is the slave of a PTY whose master is held inside the sandbox.
    pub fn is_own_terminal(&self, object: &Object) -> bool {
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
        holds_master(self.task.process.pid)
            || descendants(self.keeper).into_iter().any(holds_master)
    }

    /// A process inside may be tuned. Its memory is only for itself and its debugger.
    pub fn may_write_in_proc(&self, path: &Path) -> bool {
        let own = self.task.process.pid;
        let is_debugger = |pid: i32| {
            let tracer = field(
                &std::fs::read(format!("/proc/{pid}/status")).unwrap_or_default(),
                "TracerPid",
                10,
            );
            tracer.is_some_and(|tracer| Path::new(&format!("/proc/{own}/task/{tracer}")).exists())
        };
        proc_owner(path).is_some_and(|pid| {
            pid == own || self.contains(pid) && (!path.ends_with("mem") || is_debugger(pid))
        })
    }
}

/// Consoles, serial lines and PTYs.
fn is_terminal(stat: &Stat) -> bool {
    matches!(rustix::fs::major(stat.st_rdev), 4 | 5 | 7 | PTY_MAJOR..=143)
}

pub fn hand_over(file: OwnedFd, flags: OFlags) -> Reply {
    Reply::File {
        file,
        close_on_exec: flags.contains(OFlags::CLOEXEC),
    }
}

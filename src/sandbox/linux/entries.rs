//! Calls that make or remove a name.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{Access, AtFlags, CWD, FileType, OFlags};
use rustix::io::{Errno, Result};

use super::request::{PathAt, Reply, Request, errno_of};
use super::resolve::{Entry, kind, link_to};
use super::sys;
use crate::gate::{Admission, Intent, Tree};
use crate::policy::{Edit, Zone};

#[cfg(target_arch = "x86_64")]
pub const SYS_RENAMEAT: libc::c_long = libc::SYS_renameat;
#[cfg(target_arch = "aarch64")]
pub const SYS_RENAMEAT: libc::c_long = 38;

impl Request<'_> {
    /// None means that the user was asked, and that the paths have to be resolved again.
    pub fn admit<'t>(&self, tree: Tree<'t>, intents: &[Intent]) -> Result<Option<Tree<'t>>> {
        match tree
            .admit(&self.origin(), intents, &|| self.is_waiting())
            .map_err(errno_of)?
        {
            Admission::Go(tree) => Ok(Some(tree)),
            Admission::Again => Ok(None),
        }
    }

    pub fn is_writable_zone(&self, path: &Path) -> bool {
        self.gate.policy.files.zone(path) != Zone::Outside || self.gate.is_temp(path)
    }

    /// What the user could not write either is no reason to ask.
    pub fn check_permission(&self, handle: &OwnedFd, path: &Path) -> Result<()> {
        if self.is_writable_zone(path) {
            Ok(())
        } else {
            rustix::fs::access(link_to(handle), Access::WRITE_OK)
        }
    }

    /// Runs `make` on a name that is free.
    pub fn make(
        &self,
        at: &PathAt,
        edit: Edit,
        make: impl Fn(&Entry, &Path, &mut Tree) -> Result<()>,
    ) -> Result<Reply> {
        loop {
            let tree = self.gate.lock_tree();
            let entry = self.entry(at)?;
            let path = self.free_name(&entry, edit == Edit::Folder)?;
            if let Some(mut tree) = self.admit(tree, &[Intent::new(&path, edit)])? {
                make(&entry, &path, &mut tree)?;
                tree.done();
                return Ok(Reply::DONE);
            }
        }
    }

    fn free_name(&self, entry: &Entry, for_folder: bool) -> Result<std::path::PathBuf> {
        if entry.stat()?.is_some() {
            return Err(Errno::EXIST);
        }
        if entry.has_trailing_slash && !for_folder {
            return Err(Errno::NOENT);
        }
        let path = entry.path()?;
        self.check_permission(&entry.folder, &path).map(|()| path)
    }

    pub fn make_folder(&self, at: PathAt, mode: u32) -> Result<Reply> {
        self.make(&at, Edit::Folder, |entry, _, _| {
            rustix::fs::mkdirat(
                &entry.folder,
                &entry.name,
                self.masked(mode, &entry.folder)?,
            )
        })
    }

    pub fn make_node(&self, at: PathAt, mode: u32) -> Result<Reply> {
        let kind = match FileType::from_raw_mode(mode) {
            _ if mode & libc::S_IFMT == 0 => FileType::RegularFile,
            FileType::Symlink | FileType::Unknown => return Err(Errno::INVAL),
            FileType::Directory => return Err(Errno::PERM),
            kind => kind,
        };
        if kind.is_char_device() || kind.is_block_device() {
            let entry = self.entry(&at)?;
            self.free_name(&entry, false)?;
            return rustix::fs::access(link_to(&entry.folder), Access::WRITE_OK)
                .and(Err(Errno::PERM));
        }
        self.make(&at, Edit::Content, |entry, _, _| {
            rustix::fs::mknodat(
                &entry.folder,
                &entry.name,
                kind,
                self.masked(mode, &entry.folder)?,
                0,
            )
        })
    }

    pub fn make_symlink(&self, target: u64, at: PathAt) -> Result<Reply> {
        let target =
            Some(self.string(target, libc::PATH_MAX as usize)?).filter(|target| !target.is_empty());
        let target = target.ok_or(Errno::NOENT)?;
        let is_local = !target.contains(&b'/') && !target.starts_with(b".");
        self.make(&at, Edit::Symlink { is_local }, |entry, _, _| {
            rustix::fs::symlinkat(&target[..], &entry.folder, &entry.name)
        })
    }

    pub fn link(&self, from: PathAt, to: PathAt, flags: i32) -> Result<Reply> {
        if flags & !(libc::AT_SYMLINK_FOLLOW | libc::AT_EMPTY_PATH) != 0 {
            return Err(Errno::INVAL);
        }
        let lookup = if flags & libc::AT_SYMLINK_FOLLOW == 0 {
            flags | libc::AT_SYMLINK_NOFOLLOW
        } else {
            flags
        };
        loop {
            let tree = self.gate.lock_tree();
            let source = self.object(&from, lookup)?;
            let entry = self.entry(&to)?;
            let path = self.free_name(&entry, false)?;
            // Only an O_TMPFILE can be linked with no name, and a folder cannot be linked at all.
            let has_name = source.stat.st_nlink > 0 && !source.kind().is_dir();
            if has_name && (source.is_unlinked || !self.gate.may_link(&source.path, &path)) {
                return Err(Errno::XDEV);
            }
            let edit = if source.kind().is_symlink() {
                Edit::Symlink { is_local: false }
            } else {
                Edit::Content
            };
            if let Some(tree) = self.admit(tree, &[Intent::new(&path, edit)])? {
                tree.will_link(source.stat.st_ino, &source.path);
                rustix::fs::linkat(
                    CWD,
                    link_to(&source.handle),
                    &entry.folder,
                    &entry.name,
                    AtFlags::SYMLINK_FOLLOW,
                )?;
                tree.done();
                return Ok(Reply::DONE);
            }
        }
    }

    pub fn remove(&self, at: PathAt, flags: i32) -> Result<Reply> {
        if flags & !libc::AT_REMOVEDIR != 0 {
            return Err(Errno::INVAL);
        }
        let mut may_move = true;
        loop {
            let tree = self.gate.lock_tree();
            let entry = self.entry(&at)?;
            let remove = || {
                rustix::fs::unlinkat(
                    &entry.folder,
                    entry.as_written(),
                    AtFlags::from_bits_retain(flags.cast_unsigned()),
                )
            };
            let found = entry.stat()?.ok_or(Errno::NOENT)?;
            if entry.is_dots() {
                return remove().map(|()| Reply::DONE);
            }
            let path = entry.path()?;
            self.check_permission(&entry.folder, &path)?;
            // Programs try the wrong one of the two calls first, to learn what is there.
            let is_writable = || rustix::fs::access(link_to(&entry.folder), Access::WRITE_OK);
            match (kind(&found).is_dir(), flags != 0) {
                (is_folder, false) if entry.has_trailing_slash => {
                    return Err(if is_folder {
                        Errno::ISDIR
                    } else {
                        Errno::NOTDIR
                    });
                }
                (true, false) => return is_writable().and(Err(Errno::ISDIR)),
                (false, true) => return is_writable().and(Err(Errno::NOTDIR)),
                _ => {}
            }
            let movable = may_move && self.is_movable(&entry, &found, &path);
            if let Some(mut tree) = self.admit(
                tree,
                &[Intent {
                    movable,
                    ..Intent::new(&path, Edit::Remove)
                }],
            )? {
                match tree.move_to_store(&path, entry.folder.as_fd(), &entry.name) {
                    Some(Ok(())) => {}
                    Some(Err(_)) => {
                        may_move = false;
                        continue;
                    }
                    None => remove()?,
                }
                tree.done();
                return Ok(Reply::DONE);
            }
        }
    }

    /// Whether a file can be saved by moving it: nothing else leads to it, so it cannot change in the store.
    fn is_movable(&self, entry: &Entry, found: &rustix::fs::Stat, path: &Path) -> bool {
        /// Smaller files take one block either way.
        const WORTH_MOVING: i64 = 256;
        let files = &self.gate.policy.files;
        let is_watched = files.has_secret_name(path) || files.forbidden(path, true).is_some();
        let open = || {
            rustix::fs::openat(
                &entry.folder,
                &entry.name,
                OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC,
                rustix::fs::Mode::empty(),
            )
        };
        kind(found).is_file()
            && found.st_nlink == 1
            && found.st_size >= WORTH_MOVING
            && !is_watched
            && self.gate.is_versioned(path)
            && open().is_ok_and(|file| sys::is_open_only_here(file.as_fd()))
    }
}

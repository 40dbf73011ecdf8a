//! Calls that make or remove a name: `mkdir`, `mknod`, `symlink`, `link`, `unlink` and `rmdir`.

use std::os::fd::AsFd;
use std::path::Path;

use rustix::fs::{Access, AtFlags, CWD, FileType, OFlags};
use rustix::io::{Errno, Result};

use super::caller::{Caller, PathAt, Reply};
use super::object::{Entry, kind};
use super::sys;
use crate::gate::{Intent, TreeLock};
use crate::os::link_to;
use crate::policy::Edit;

/// Resolves a name that must be free, asks the gate, and calls `make` to create it.
pub fn make(
    caller: &dyn Caller,
    at: &PathAt,
    edit: Edit,
    make: impl Fn(&Entry, &Path, &mut TreeLock) -> Result<()>,
) -> Result<Reply> {
    loop {
        let tree = caller.gate().lock_tree();
        let entry = caller.entry(at)?;
        let path = free_name(caller, &entry, edit == Edit::Folder)?;
        if let Some(mut tree) = caller.admit(tree, &[filling(&path, edit)])? {
            make(&entry, &path, &mut tree)?;
            tree.done();
            return Ok(Reply::DONE);
        }
    }
}

fn filling<'a>(path: &Path, edit: Edit<'a>) -> Intent<'a> {
    Intent {
        is_free: true,
        ..Intent::new(path, edit)
    }
}

/// The path of `entry`, if it is free and the user could create it.
fn free_name(caller: &dyn Caller, entry: &Entry, for_folder: bool) -> Result<std::path::PathBuf> {
    if entry.stat()?.is_some() {
        return Err(Errno::EXIST);
    }
    if entry.has_trailing_slash && !for_folder {
        return Err(Errno::NOENT);
    }
    let path = entry.path()?;
    caller.check_permission(&entry.folder, &path)?;
    Ok(path)
}

pub fn make_folder(caller: &dyn Caller, at: PathAt, mode: u32) -> Result<Reply> {
    make(caller, &at, Edit::Folder, |entry, _, _| {
        rustix::fs::mkdirat(
            &entry.folder,
            &entry.name,
            caller.creation_mode(mode, &entry.folder)?,
        )
    })
}

pub fn make_node(caller: &dyn Caller, at: PathAt, mode: u32) -> Result<Reply> {
    let kind = if mode & libc::S_IFMT == 0 {
        FileType::RegularFile
    } else {
        FileType::from_raw_mode(mode)
    };
    match kind {
        FileType::Symlink | FileType::Unknown => return Err(Errno::INVAL),
        FileType::Directory => return Err(Errno::PERM),
        _ => {}
    }
    if kind.is_char_device() || kind.is_block_device() {
        let entry = caller.entry(&at)?;
        free_name(caller, &entry, false)?;
        rustix::fs::access(link_to(&entry.folder), Access::WRITE_OK)?;
        return Err(Errno::PERM);
    }
    make(caller, &at, Edit::Content, |entry, _, _| {
        rustix::fs::mknodat(
            &entry.folder,
            &entry.name,
            kind,
            caller.creation_mode(mode, &entry.folder)?,
            0,
        )
    })
}

pub fn make_symlink(caller: &dyn Caller, target: &[u8], at: PathAt) -> Result<Reply> {
    if target.is_empty() {
        return Err(Errno::NOENT);
    }
    let is_local = !target.contains(&b'/') && !target.starts_with(b".");
    make(caller, &at, Edit::Symlink { is_local }, |entry, _, _| {
        rustix::fs::symlinkat(target, &entry.folder, &entry.name)
    })
}

pub fn link(caller: &dyn Caller, from: PathAt, to: PathAt, flags: i32) -> Result<Reply> {
    if flags & !(libc::AT_SYMLINK_FOLLOW | libc::AT_EMPTY_PATH) != 0 {
        return Err(Errno::INVAL);
    }
    let lookup = if flags & libc::AT_SYMLINK_FOLLOW == 0 {
        flags | libc::AT_SYMLINK_NOFOLLOW
    } else {
        flags
    };
    loop {
        let tree = caller.gate().lock_tree();
        let source = caller.object(&from, lookup)?;
        let entry = caller.entry(&to)?;
        let path = free_name(caller, &entry, false)?;
        // Only an O_TMPFILE can be linked with no name, and a folder cannot be linked at all.
        let has_name = source.stat.st_nlink > 0 && !source.kind().is_dir();
        let is_login = caller.gate().copies.logins.in_file(&path).is_some();
        if is_login
            || has_name
                && (source.is_unlinked || !caller.gate().writes.may_link(&source.path, &path))
        {
            return Err(Errno::XDEV);
        }
        let edit = if source.kind().is_symlink() {
            Edit::Symlink { is_local: false }
        } else {
            Edit::Content
        };
        if let Some(tree) = caller.admit(tree, &[filling(&path, edit)])? {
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

pub fn remove(caller: &dyn Caller, at: &PathAt, flags: i32) -> Result<Reply> {
    if flags & !libc::AT_REMOVEDIR != 0 {
        return Err(Errno::INVAL);
    }
    let mut may_move = true;
    loop {
        let tree = caller.gate().lock_tree();
        let entry = caller.entry(at)?;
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
        caller.check_permission(&entry.folder, &path)?;
        check_removed_kind(&entry, kind(&found).is_dir(), flags != 0)?;
        let movable = may_move && is_movable(caller, &entry, &found, &path);
        if let Some(mut tree) = caller.admit(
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

/// Fails as the kernel would on `unlink` of a folder or `rmdir` of a file.
///
/// Programs try the wrong call first to learn what is there, which must not raise an ask.
fn check_removed_kind(entry: &Entry, is_folder: bool, is_rmdir: bool) -> Result<()> {
    let wrong_kind = if is_folder {
        Errno::ISDIR
    } else {
        Errno::NOTDIR
    };
    if !is_rmdir && entry.has_trailing_slash {
        return Err(wrong_kind);
    }
    if is_folder != is_rmdir {
        rustix::fs::access(link_to(&entry.folder), Access::WRITE_OK)?;
        return Err(wrong_kind);
    }
    Ok(())
}

/// Whether a file can be saved by moving it: nothing else leads to it, so it cannot change in the store.
fn is_movable(caller: &dyn Caller, entry: &Entry, found: &rustix::fs::Stat, path: &Path) -> bool {
    /// A smaller file is quicker to add to a pack.
    const WORTH_MOVING: i64 = 64 << 10;
    let files = &caller.gate().policy.files;
    let largest_copy = caller.gate().policy.limits.max_file_size.0;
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
        && (found.st_size >= WORTH_MOVING || found.st_size.cast_unsigned() > largest_copy)
        && !is_watched
        && caller.gate().policy.files.is_versioned(path)
        && open().is_ok_and(|file| sys::is_open_only_here(file.as_fd()))
}

//! `open`. A read is left to the kernel where Landlock allows it; the supervisor performs every write.

use std::os::fd::AsFd;
use std::time::Duration;

use rustix::fs::{FileType, OFlags};
use rustix::io::{Errno, Result};

use super::caller::{Caller, Opening, PathAt, Reply, errno_of, hand_over};
use super::drafts::{self, Original};
use super::object::{Entry, Found, Object};
use super::streams::writes;
use super::{cache_links, git_pointers};
use crate::event::Access;
use crate::gate::{Intent, TreeLock};
use crate::os::link_to;
use crate::policy::Edit;

pub fn open(caller: &dyn Caller, at: PathAt, flags: i32, mode: u32) -> Result<Reply> {
    let flags = OFlags::from_bits_retain(flags.cast_unsigned());
    check_arguments(caller, &at, flags)?;
    if at.limits.is_empty()
        && let Some(reply) = git_pointers::draft_pointer(caller, &at, flags, mode)?
    {
        return Ok(reply);
    }
    loop {
        if let Some(reply) = try_open(caller, &at, flags, mode)? {
            return Ok(reply);
        }
    }
}

/// Fails as the kernel would on flags that contradict each other or the path.
fn check_arguments(caller: &dyn Caller, at: &PathAt, flags: OFlags) -> Result<()> {
    if flags.contains(OFlags::CREATE | OFlags::DIRECTORY)
        || flags.contains(OFlags::TMPFILE) && !writes(flags)
    {
        return Err(Errno::INVAL);
    }
    if flags.contains(OFlags::CREATE) && at.path.ends_with(b"/") {
        let entry = caller.entry(at)?;
        entry.stat()?;
        if flags.contains(OFlags::EXCL) && entry.is_dots() {
            return Err(Errno::EXIST);
        }
        return Err(Errno::ISDIR);
    }
    Ok(())
}

/// Resolves the path and opens it. Here and below, `None` means that it has to be resolved again.
fn try_open(caller: &dyn Caller, at: &PathAt, flags: OFlags, mode: u32) -> Result<Option<Reply>> {
    let creates = flags.contains(OFlags::CREATE);
    let changes = writes(flags) || flags.contains(OFlags::TRUNC);
    let is_exclusive = creates && flags.contains(OFlags::EXCL);
    let follow = !flags.contains(OFlags::NOFOLLOW) && !is_exclusive;

    let tree = (changes || creates).then(|| caller.gate().lock_tree());
    let object = match caller.find(at, follow, creates)? {
        Found::Object(object) => object,
        Found::Free(entry) => {
            return match tree {
                Some(tree) if creates => create(caller, tree, at, &entry, flags, mode),
                _ => Err(Errno::NOENT),
            };
        }
    };
    if is_exclusive {
        return Err(Errno::EXIST);
    }
    if changes && cache_links::make_private(caller, at, &object)? {
        return Ok(None);
    }
    match object.kind() {
        FileType::Directory if flags.contains(OFlags::TMPFILE) => {
            temporary_file(caller, &object, flags, mode).map(Some)
        }
        FileType::Directory if changes || creates => Err(Errno::ISDIR),
        kind if !kind.is_dir() && flags.contains(OFlags::DIRECTORY) => Err(Errno::NOTDIR),
        FileType::Symlink => Err(Errno::LOOP),
        FileType::Socket => Err(Errno::NXIO),
        // O_CREAT alone changes nothing in a file that exists, so the lock is released.
        _ => open_existing(caller, tree.filter(|_| changes), &object, flags),
    }
}

/// `tree` is held if the open can change the file.
fn open_existing(
    caller: &dyn Caller,
    tree: Option<TreeLock>,
    object: &Object,
    flags: OFlags,
) -> Result<Option<Reply>> {
    if let Some(opening) = caller.own_opening(object, flags, tree.is_some())? {
        drop(tree);
        return carry_out(caller, opening, object, flags).map(Some);
    }
    match tree {
        None => open_to_read(caller, object, flags).map(Some),
        Some(tree) => open_to_change(caller, tree, object, flags),
    }
}

fn carry_out(
    caller: &dyn Caller,
    opening: Opening,
    object: &Object,
    flags: OFlags,
) -> Result<Reply> {
    match opening {
        Opening::Kernel => {
            caller.gate().secrets.read_left_to_kernel();
            Ok(Reply::Continue)
        }
        Opening::Chiton => reopen(caller, object, flags),
    }
}

fn open_to_read(caller: &dyn Caller, object: &Object, flags: OFlags) -> Result<Reply> {
    if !caller.is_known_readable(&object.path) {
        // There is no point in asking about a file that the user cannot read either.
        rustix::fs::access(link_to(&object.handle), rustix::fs::Access::READ_OK)?;
    }
    let is_folder = object.kind().is_dir();
    let origin = caller.origin();
    caller
        .gate()
        .reads
        .read(&origin, &object.path, is_folder, &|| caller.is_waiting())
        .map_err(errno_of)?;
    if let Some(content) = caller.copy_of(&object.path) {
        let file = rustix::fs::memfd_create("settings", rustix::fs::MemfdFlags::CLOEXEC)?;
        rustix::io::pwrite(&file, &content, 0)?;
        return Ok(hand_over(file, flags));
    }
    carry_out(caller, caller.read_opening(object, flags)?, object, flags)
}

fn open_to_change(
    caller: &dyn Caller,
    tree: TreeLock,
    object: &Object,
    flags: OFlags,
) -> Result<Option<Reply>> {
    if object.is_unlinked {
        drop(tree);
        return open_unlinked(caller, object, flags).map(Some);
    }
    if object.kind().is_file() && drafts::is_for(caller, &object.path) {
        return drafts::open(caller, tree, &object.path, Original::File(object), flags);
    }
    caller.check_permission(&object.handle, &object.path)?;
    let intent = Intent {
        reads: flags & OFlags::ACCMODE != OFlags::WRONLY,
        in_place: true,
        has_one_name: object.stat.st_nlink == 1,
        ..Intent::new(&object.path, Edit::Content)
    };
    let Some(mut tree) = caller.admit(tree, &[intent])? else {
        return Ok(None);
    };
    if !object.kind().is_file() {
        drop(tree);
        return reopen(caller, object, flags).map(Some);
    }
    let file = if writes(flags) {
        tree.open_to_write(object.handle.as_fd(), || object.reopen(flags))?
    } else {
        tree.unwatched(|| object.reopen(flags))?
    };
    let metered = if writes(flags) {
        tree.unwatched(|| caller.gate().budgets.meter(file.as_fd()))
    } else {
        Ok(())
    };
    tree.done();
    metered?;
    Ok(Some(hand_over(file, flags)))
}

fn open_unlinked(caller: &dyn Caller, object: &Object, flags: OFlags) -> Result<Reply> {
    let waiting = || caller.is_waiting();
    caller
        .gate()
        .reads
        .read(&caller.origin(), &object.path, false, &waiting)
        .map_err(errno_of)?;
    // No write can be lost here, unless the file has a name that we do not know. A draft gets one under this lock.
    let tree = caller.gate().lock_tree();
    if rustix::fs::fstat(&object.handle)?.st_nlink > 0 {
        return Err(caller.block(
            Access::write(&object.path),
            "the file now goes by another name",
        ));
    }
    let tree = Some(tree).filter(|_| object.kind().is_file());
    let file = object.reopen(flags)?;
    drop(tree);
    caller.gate().budgets.meter(file.as_fd())?;
    Ok(hand_over(file, flags))
}

fn create(
    caller: &dyn Caller,
    tree: TreeLock,
    at: &PathAt,
    entry: &Entry,
    flags: OFlags,
    mode: u32,
) -> Result<Option<Reply>> {
    if entry.has_trailing_slash {
        return Err(Errno::ISDIR);
    }
    let path = entry.path()?;
    if let Some(dangling) = cache_links::link_at(caller, at, &path) {
        return cache_links::remove(&dangling).map(|()| None);
    }
    if drafts::is_for(caller, &path) {
        return drafts::open(caller, tree, &path, Original::None(mode), flags);
    }
    caller.check_permission(&entry.folder, &path)?;
    let intent = Intent {
        is_new: true,
        is_free: true,
        ..Intent::new(&path, Edit::Content)
    };
    let Some(mut tree) = caller.admit(tree, &[intent])? else {
        return Ok(None);
    };
    let ours = flags | OFlags::EXCL | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = match rustix::fs::openat(
        &entry.folder,
        &entry.name,
        ours,
        caller.creation_mode(mode, &entry.folder)?,
    ) {
        // Someone outside made it just now, and its content has not been saved.
        Err(Errno::EXIST) => return Ok(None),
        result => result?,
    };
    let followed = if writes(flags) {
        caller
            .gate()
            .budgets
            .meter(file.as_fd())
            .and_then(|()| tree.made_to_write(file.as_fd()))
    } else {
        Ok(())
    };
    tree.done();
    followed?;
    Ok(Some(hand_over(file, flags)))
}

/// A file with no name changes nothing until it is linked, which is decided then.
fn temporary_file(caller: &dyn Caller, folder: &Object, flags: OFlags, mode: u32) -> Result<Reply> {
    if !caller.is_writable_zone(&folder.path) {
        return Err(Errno::OPNOTSUPP);
    }
    let file = rustix::fs::openat(
        &folder.handle,
        ".",
        flags | OFlags::CLOEXEC,
        caller.creation_mode(mode, &folder.handle)?,
    )?;
    caller.gate().budgets.meter(file.as_fd())?;
    Ok(hand_over(file, flags))
}

/// Opens the object and hands it over. This may block on a FIFO, so no lock may be held.
fn reopen(caller: &dyn Caller, object: &Object, flags: OFlags) -> Result<Reply> {
    let waits_for_reader =
        object.kind().is_fifo() && flags & (OFlags::ACCMODE | OFlags::NONBLOCK) == OFlags::WRONLY;
    if !waits_for_reader {
        return Ok(hand_over(object.reopen(flags)?, flags));
    }
    // Polled, so that a writer that is killed meanwhile does not leave its end open.
    loop {
        match object.reopen(flags | OFlags::NONBLOCK) {
            Err(Errno::NXIO) if caller.is_waiting() => {
                std::thread::sleep(Duration::from_millis(2));
            }
            Err(Errno::NXIO) => return Err(Errno::INTR),
            result => {
                let file = result?;
                rustix::fs::fcntl_setfl(&file, flags)?;
                return Ok(hand_over(file, flags));
            }
        }
    }
}

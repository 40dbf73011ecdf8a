//! `open`. A read is left to the kernel where Landlock allows it; the supervisor performs every write.

use std::os::fd::AsFd;
use std::time::Duration;

use rustix::fs::{FileType, OFlags};
use rustix::io::{Errno, Result};

use super::drafts::{self, Original};
use super::landlock_rules::is_free_device;
use super::object::{Entry, Found, Object, proc_owner};
use super::request::{PathAt, Reply, Request, errno_of, hand_over};
use super::streams::writes;
use super::{cache_links, datagrams, git_pointers, own_files};
use crate::event::Access;
use crate::gate::{Intent, TreeLock};
use crate::os::link_to;
use crate::policy::Edit;

pub fn open(request: &Request, at: PathAt, flags: i32, mode: u32) -> Result<Reply> {
    let flags = OFlags::from_bits_retain(flags.cast_unsigned());
    check_arguments(request, &at, flags)?;
    if at.limits.is_empty()
        && let Some(reply) = git_pointers::draft_pointer(request, &at, flags, mode)?
    {
        return Ok(reply);
    }
    loop {
        if let Some(reply) = try_open(request, &at, flags, mode)? {
            return Ok(reply);
        }
    }
}

/// Fails as the kernel would on flags that contradict each other or the path.
fn check_arguments(request: &Request, at: &PathAt, flags: OFlags) -> Result<()> {
    if flags.contains(OFlags::CREATE | OFlags::DIRECTORY)
        || flags.contains(OFlags::TMPFILE) && !writes(flags)
    {
        return Err(Errno::INVAL);
    }
    if flags.contains(OFlags::CREATE) && at.path.ends_with(b"/") {
        let entry = request.entry(at)?;
        entry.stat()?;
        if flags.contains(OFlags::EXCL) && entry.is_dots() {
            return Err(Errno::EXIST);
        }
        return Err(Errno::ISDIR);
    }
    Ok(())
}

/// Resolves the path and opens it. Here and below, `None` means that it has to be resolved again.
fn try_open(request: &Request, at: &PathAt, flags: OFlags, mode: u32) -> Result<Option<Reply>> {
    let creates = flags.contains(OFlags::CREATE);
    let changes = writes(flags) || flags.contains(OFlags::TRUNC);
    let is_exclusive = creates && flags.contains(OFlags::EXCL);
    let follow = !flags.contains(OFlags::NOFOLLOW) && !is_exclusive;

    let tree = (changes || creates).then(|| request.gate.lock_tree());
    let object = match request.find(at, follow, creates)? {
        Found::Object(object) => object,
        Found::Free(entry) => {
            return match tree {
                Some(tree) if creates => create(request, tree, at, &entry, flags, mode),
                _ => Err(Errno::NOENT),
            };
        }
    };
    if is_exclusive {
        return Err(Errno::EXIST);
    }
    if changes && cache_links::make_private(request, at, &object)? {
        return Ok(None);
    }
    match object.kind() {
        FileType::Directory if flags.contains(OFlags::TMPFILE) => {
            temporary_file(request, &object, flags, mode).map(Some)
        }
        FileType::Directory if changes || creates => Err(Errno::ISDIR),
        kind if !kind.is_dir() && flags.contains(OFlags::DIRECTORY) => Err(Errno::NOTDIR),
        FileType::Symlink => Err(Errno::LOOP),
        FileType::Socket => Err(Errno::NXIO),
        // O_CREAT alone changes nothing in a file that exists, so the lock is released.
        _ => open_existing(request, tree.filter(|_| changes), &object, flags),
    }
}

/// `tree` is held if the open can change the file.
fn open_existing(
    request: &Request,
    tree: Option<TreeLock>,
    object: &Object,
    flags: OFlags,
) -> Result<Option<Reply>> {
    let is_device = object.kind() == FileType::CharacterDevice;
    // Below ABI 3 Landlock misses O_RDONLY | O_TRUNC, and it always misses access mode 3.
    let landlock_checks =
        (writes(flags) || !flags.contains(OFlags::TRUNC)) && !flags.contains(OFlags::ACCMODE);
    if is_device && is_free_device(object.stat.st_rdev) && landlock_checks {
        return leave_to_kernel(request, object, flags).map(Some);
    }
    if is_own_file(request, object, flags, tree.is_some())? {
        drop(tree);
        return reopen(request, object, flags).map(Some);
    }
    match tree {
        None => open_to_read(request, object, flags).map(Some),
        Some(tree) => open_to_change(request, tree, object, flags),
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

fn leave_to_kernel(request: &Request, object: &Object, flags: OFlags) -> Result<Reply> {
    const TTY: (u32, u32) = (5, 0);
    if request.call != libc::SYS_openat2 {
        request.gate.secrets.read_left_to_kernel();
        return Ok(Reply::Continue);
    }
    // The supervisor has another terminal, and can read in /proc what the target cannot. ENOSYS makes a
    // program fall back on `openat`.
    let device = object.stat.st_rdev;
    let is_tty = (rustix::fs::major(device), rustix::fs::minor(device)) == TTY;
    if is_tty || proc_owner(&object.path).is_some_and(|pid| pid != request.task.process.pid) {
        return Err(Errno::NOSYS);
    }
    reopen(request, object, flags)
}

fn open_to_read(request: &Request, object: &Object, flags: OFlags) -> Result<Reply> {
    let in_roots = request.roots.can_read(&object.path);
    if !in_roots {
        // There is no point in asking about a file that the user cannot read either.
        rustix::fs::access(link_to(&object.handle), rustix::fs::Access::READ_OK)?;
    }
    let is_folder = object.kind().is_dir();
    let origin = request.origin();
    request
        .gate
        .reads
        .read(&origin, &object.path, is_folder, &|| request.is_waiting())
        .map_err(errno_of)?;
    let for_resolver = (object.path == request.resolv_conf).then(|| datagrams::RESOLV_CONF.into());
    if let Some(content) =
        for_resolver.or_else(|| request.gate.copies.amended(&origin, &object.path))
    {
        let file = rustix::fs::memfd_create("settings", rustix::fs::MemfdFlags::CLOEXEC)?;
        rustix::io::pwrite(&file, &content, 0)?;
        return Ok(hand_over(file, flags));
    }
    // /proc is always left to the kernel, as the supervisor can read there what the agent must not.
    if in_roots && !flags.contains(OFlags::CREATE) || object.path.starts_with("/proc") {
        leave_to_kernel(request, object, flags)
    } else {
        reopen(request, object, flags)
    }
}

fn open_to_change(
    request: &Request,
    tree: TreeLock,
    object: &Object,
    flags: OFlags,
) -> Result<Option<Reply>> {
    if object.is_unlinked {
        drop(tree);
        return open_unlinked(request, object, flags).map(Some);
    }
    if object.kind().is_file() && drafts::is_for(request, &object.path) {
        return drafts::open(request, tree, &object.path, Original::File(object), flags);
    }
    request.check_permission(&object.handle, &object.path)?;
    let intent = Intent {
        reads: flags & OFlags::ACCMODE != OFlags::WRONLY,
        in_place: true,
        has_one_name: object.stat.st_nlink == 1,
        ..Intent::new(&object.path, Edit::Content)
    };
    let Some(mut tree) = request.admit(tree, &[intent])? else {
        return Ok(None);
    };
    if !object.kind().is_file() {
        drop(tree);
        return reopen(request, object, flags).map(Some);
    }
    let file = if writes(flags) {
        tree.open_to_write(object.handle.as_fd(), || object.reopen(flags))?
    } else {
        tree.unwatched(|| object.reopen(flags))?
    };
    let metered = if writes(flags) {
        tree.unwatched(|| request.gate.budgets.meter(file.as_fd()))
    } else {
        Ok(())
    };
    tree.done();
    metered?;
    Ok(Some(hand_over(file, flags)))
}

fn open_unlinked(request: &Request, object: &Object, flags: OFlags) -> Result<Reply> {
    let waiting = || request.is_waiting();
    request
        .gate
        .reads
        .read(&request.origin(), &object.path, false, &waiting)
        .map_err(errno_of)?;
    // No write can be lost here, unless the file has a name that we do not know. A draft gets one under this lock.
    let tree = request.gate.lock_tree();
    if rustix::fs::fstat(&object.handle)?.st_nlink > 0 {
        return Err(request.block(
            Access::write(&object.path),
            "the file now goes by another name",
        ));
    }
    let tree = Some(tree).filter(|_| object.kind().is_file());
    let file = object.reopen(flags)?;
    drop(tree);
    request.gate.budgets.meter(file.as_fd())?;
    Ok(hand_over(file, flags))
}

fn create(
    request: &Request,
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
    if let Some(dangling) = cache_links::link_at(request, at, &path) {
        return cache_links::remove(&dangling).map(|()| None);
    }
    if drafts::is_for(request, &path) {
        return drafts::open(request, tree, &path, Original::None(mode), flags);
    }
    request.check_permission(&entry.folder, &path)?;
    let intent = Intent {
        is_new: true,
        is_free: true,
        ..Intent::new(&path, Edit::Content)
    };
    let Some(mut tree) = request.admit(tree, &[intent])? else {
        return Ok(None);
    };
    let ours = flags | OFlags::EXCL | OFlags::NOCTTY | OFlags::CLOEXEC;
    let file = match rustix::fs::openat(
        &entry.folder,
        &entry.name,
        ours,
        request.creation_mode(mode, &entry.folder)?,
    ) {
        // Someone outside made it just now, and its content has not been saved.
        Err(Errno::EXIST) => return Ok(None),
        result => result?,
    };
    let followed = if writes(flags) {
        request
            .gate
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
fn temporary_file(request: &Request, folder: &Object, flags: OFlags, mode: u32) -> Result<Reply> {
    if !request.is_writable_zone(&folder.path) {
        return Err(Errno::OPNOTSUPP);
    }
    let file = rustix::fs::openat(
        &folder.handle,
        ".",
        flags | OFlags::CLOEXEC,
        request.creation_mode(mode, &folder.handle)?,
    )?;
    request.gate.budgets.meter(file.as_fd())?;
    Ok(hand_over(file, flags))
}

/// Opens the object and hands it over. This may block on a FIFO, so no lock may be held.
fn reopen(request: &Request, object: &Object, flags: OFlags) -> Result<Reply> {
    let waits_for_reader =
        object.kind().is_fifo() && flags & (OFlags::ACCMODE | OFlags::NONBLOCK) == OFlags::WRONLY;
    if !waits_for_reader {
        return Ok(hand_over(object.reopen(flags)?, flags));
    }
    // Polled, so that a writer that is killed meanwhile does not leave its end open.
    loop {
        match object.reopen(flags | OFlags::NONBLOCK) {
            Err(Errno::NXIO) if request.is_waiting() => {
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

//! Changes of mode, owner, times, extended attributes and length.
//!
//! Landlock cannot be relied on for any of these, so the supervisor performs them all.

use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::{Errno, Result};

use super::landlock_rules::is_free_device;
use super::object::Object;
use super::request::{PathAt, Reply, Request};
use super::{cache_links, own_files};
use crate::gate::Intent;
use crate::os::{FileId, link_to};
use crate::policy::Edit;

const MAX_ATTRIBUTE_NAME: usize = 256;
const MAX_ATTRIBUTE_VALUE: u64 = 65536;

/// The file that a call changes.
pub enum Subject {
    /// With `AT_` flags.
    Path(PathAt, i32),
    Descriptor(i32),
}

pub enum Change {
    Length(i64),
    Mode(u32),
    Owner(u32, u32),
    Times(Timestamps),
    Attribute {
        name: Vec<u8>,
        value: Option<(Vec<u8>, XattrFlags)>,
    },
}

/// How a call gives its two times.
#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub enum TimeFormat {
    Seconds,
    Microseconds,
    Nanoseconds,
}

/// For the calls in which a null path stands for the descriptor itself.
pub fn path_or_descriptor(request: &Request, flags: i32) -> Result<Subject> {
    let fd = request.args[0] as i32;
    let path = request.args[1];
    if path != 0 || fd == libc::AT_FDCWD {
        Ok(Subject::Path(request.path_at(fd, path)?, flags))
    } else if flags == 0 {
        Ok(Subject::Descriptor(fd))
    } else {
        Err(Errno::INVAL)
    }
}

pub fn times(request: &Request, address: u64, format: TimeFormat) -> Result<Change> {
    let now = Timespec {
        tv_sec: 0,
        tv_nsec: rustix::fs::UTIME_NOW,
    };
    if address == 0 {
        return Ok(Change::Times(Timestamps {
            last_access: now,
            last_modification: now,
        }));
    }
    let words_each = if format == TimeFormat::Seconds { 1 } else { 2 };
    let bytes = request.bytes(address, 16 * words_each)?;
    let words: Vec<i64> = bytes
        .as_chunks()
        .0
        .iter()
        .map(|word| i64::from_ne_bytes(*word))
        .collect();
    let time = |words: &[i64]| {
        let tv_nsec = match format {
            TimeFormat::Seconds => 0,
            TimeFormat::Microseconds if (0..1_000_000).contains(&words[1]) => words[1] * 1000,
            TimeFormat::Microseconds => return Err(Errno::INVAL),
            TimeFormat::Nanoseconds => words[1],
        };
        Ok(Timespec {
            tv_sec: words[0],
            tv_nsec,
        })
    };
    Ok(Change::Times(Timestamps {
        last_access: time(&words)?,
        last_modification: time(&words[words_each..])?,
    }))
}

/// Reads the arguments of `setxattr`, where `value` is an address, a size and flags, or else of `removexattr`.
pub fn attribute(request: &Request, name: u64, value: Option<(u64, u64, i32)>) -> Result<Change> {
    let name = match request.string(name, MAX_ATTRIBUTE_NAME) {
        Err(Errno::NAMETOOLONG) => return Err(Errno::RANGE),
        result => result?,
    };
    let Some((address, size, flags)) = value else {
        return Ok(Change::Attribute { name, value: None });
    };
    if size > MAX_ATTRIBUTE_VALUE {
        return Err(Errno::TOOBIG);
    }
    let bytes = request.bytes(address, size as usize)?;
    let flags = XattrFlags::from_bits_retain(flags.cast_unsigned());
    Ok(Change::Attribute {
        name,
        value: Some((bytes, flags)),
    })
}

fn resolve_subject(request: &Request, subject: &Subject) -> Result<Object> {
    match subject {
        Subject::Path(_, flags)
            if flags & !(libc::AT_SYMLINK_NOFOLLOW | libc::AT_EMPTY_PATH) != 0 =>
        {
            Err(Errno::INVAL)
        }
        Subject::Path(at, flags) => request.object(at, *flags),
        Subject::Descriptor(fd) => {
            // The link of an O_PATH descriptor has no permission bits.
            let link = rustix::fs::statat(
                request.task.descriptors()?,
                rustix::path::DecInt::new(*fd),
                AtFlags::SYMLINK_NOFOLLOW,
            );
            if !link.is_ok_and(|link| link.st_mode & 0o777 != 0) {
                return Err(Errno::BADF);
            }
            Object::new(request.descriptor(*fd)?)
        }
    }
}

pub fn change(request: &Request, subject: Subject, change: Change) -> Result<Reply> {
    let is_omitted = |time: &Timespec| time.tv_nsec == rustix::fs::UTIME_OMIT;
    match &change {
        Change::Length(..0) => return Err(Errno::INVAL),
        Change::Times(times)
            if is_omitted(&times.last_access) && is_omitted(&times.last_modification) =>
        {
            return Ok(Reply::DONE);
        }
        _ => {}
    }
    // Whoever may write a file changes its times anyway. Archivers set them on every file.
    if let (Subject::Descriptor(fd), Change::Times(times)) = (&subject, &change)
        && let Some(file) = request.task.writer(*fd)
    {
        return rustix::fs::futimens(file, times).map(|()| Reply::DONE);
    }
    loop {
        let tree = request.gate.lock_tree();
        let object = resolve_subject(request, &subject)?;
        let is_own = request.inherited.allows(&object.stat, OFlags::WRONLY)
            || own_files::is_own_terminal(request, &object)
            || own_files::may_write_in_proc(request, &object.path)
            || matches!(change, Change::Times(_)) && is_free_device(object.stat.st_rdev);
        if is_own || object.is_anonymous() || object.stat.st_nlink == 0 {
            return apply(&object, &change).map(|()| Reply::DONE);
        }
        if let Subject::Path(at, _) = &subject {
            // Tools touch what they use in their caches, which is not worth a copy.
            if matches!(change, Change::Times(_))
                && cache_links::link_at(request, at, &object.path).is_some()
            {
                return Ok(Reply::DONE);
            }
            if cache_links::make_private(request, at, &object)? {
                continue;
            }
        }
        check_user_may(request, &object, &change)?;
        let edit = match change {
            Change::Length(_) => Edit::Content,
            _ => Edit::Metadata,
        };
        let was_a_draft = || {
            request
                .gate
                .guarded
                .was_a_draft(FileId::of_stat(&object.stat))
        };
        if object.is_unlinked && (edit == Edit::Content || was_a_draft()) {
            return Err(Errno::ACCESS);
        }
        // Git touches the objects that it shares with other clones, and times are harmless there.
        let in_place = match change {
            Change::Mode(mode) => mode & 0o7777 != object.stat.st_mode & 0o7777,
            Change::Times(_) => !request.gate.policy.files.is_git_object(&object.path),
            _ => true,
        };
        let intent = Intent {
            in_place,
            has_one_name: object.stat.st_nlink == 1,
            is_cosmetic: match change {
                Change::Times(_) => true,
                Change::Mode(_) => !in_place,
                _ => false,
            },
            mode: match change {
                Change::Mode(mode) => Some(mode),
                Change::Attribute {
                    ref name,
                    value: Some((ref acl, _)),
                } if name.starts_with(b"system.") => mode_of_acl(acl),
                Change::Owner(..) | Change::Attribute { .. } => Some(object.stat.st_mode),
                _ => None,
            },
            ..Intent::new(&object.path, edit)
        };
        let Some(tree) = request.admit(tree, &[intent])? else {
            continue;
        };
        tree.unwatched(|| apply(&object, &change))?;
        tree.done();
        return Ok(Reply::DONE);
    }
}

/// Editors copy a file's mode as an ACL of three entries. None for one that says more.
fn mode_of_acl(acl: &[u8]) -> Option<u32> {
    // After a version, each entry has a tag, permissions and an id.
    let ([owner, group, others], []) = acl.get(4..)?.as_chunks::<8>() else {
        return None;
    };
    Some(
        [owner, group, others]
            .iter()
            .fold(0, |mode, entry| mode << 3 | u32::from(entry[2] & 7)),
    )
}

/// Fails early on what the user could not change either, as there is no point in asking about it.
fn check_user_may(request: &Request, object: &Object, change: &Change) -> Result<()> {
    let is_foreign = object.stat.st_uid != rustix::process::geteuid().as_raw();
    let may_write = || request.check_permission(&object.handle, &object.path);
    match change {
        Change::Length(_) => may_write(),
        Change::Mode(_) if is_foreign => Err(Errno::PERM),
        Change::Owner(..) | Change::Times(_) | Change::Attribute { .. } if is_foreign => {
            may_write().or(Err(Errno::PERM))
        }
        _ => Ok(()),
    }
}

fn apply(object: &Object, change: &Change) -> Result<()> {
    let link = link_to(&object.handle);
    match change {
        Change::Length(_) if object.kind().is_dir() => Err(Errno::ISDIR),
        Change::Length(_) if !object.kind().is_file() => Err(Errno::INVAL),
        Change::Length(length) => super::sys::truncate(&link, *length),
        Change::Mode(_) if object.kind().is_symlink() => Err(Errno::OPNOTSUPP),
        Change::Mode(mode) => rustix::fs::chmod(link, Mode::from_raw_mode(mode & 0o7777)),
        Change::Owner(user, group) => {
            let user = (*user != u32::MAX).then(|| Uid::from_raw(*user));
            let group = (*group != u32::MAX).then(|| Gid::from_raw(*group));
            rustix::fs::chownat(&object.handle, "", user, group, AtFlags::EMPTY_PATH)
        }
        Change::Times(times) => rustix::fs::utimensat(CWD, link, times, AtFlags::empty()),
        Change::Attribute {
            name,
            value: Some((value, flags)),
        } => rustix::fs::setxattr(link, &name[..], value, *flags),
        Change::Attribute { name, value: None } => rustix::fs::removexattr(link, &name[..]),
    }
}

//! Reads the arguments of the trapped calls that change metadata.

use rustix::fs::{AtFlags, Timespec, Timestamps, XattrFlags};
use rustix::io::{Errno, Result};

use super::caller::{PathAt, Reply};
use super::metadata::{self, Change};
use super::object::Object;
use super::request::Request;

const MAX_ATTRIBUTE_NAME: usize = 256;
const MAX_ATTRIBUTE_VALUE: u64 = 65536;

/// The file that a call changes.
pub enum Subject {
    /// With `AT_` flags.
    Path(PathAt, i32),
    Descriptor(i32),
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
    let at = match &subject {
        Subject::Path(at, _) => Some(at),
        Subject::Descriptor(_) => None,
    };
    metadata::change(request, at, &|| resolve_subject(request, &subject), change)
}

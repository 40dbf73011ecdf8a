//! `openat2`. Its flags are in the target's memory, where they can change. So it is never left to the kernel.

use rustix::fs::{OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

use super::caller::{PathAt, Reply};
use super::object::Found;
use super::open;
use super::request::Request;

/// `struct open_how` has three 64-bit fields. Later ones must be zero.
const KNOWN_BYTES: usize = 24;
const MAX_BYTES: u64 = 4096;

pub fn open(request: &Request, mut at: PathAt, address: u64, size: u64) -> Result<Reply> {
    let [flags, mode, limits] = read_how(request, address, size)?;
    let mut flags = OFlags::from_bits_retain(u32::try_from(flags).or(Err(Errno::INVAL))?);
    at.limits = ResolveFlags::from_bits_retain(limits);
    // The kernel checks the fields before it finds that the path is empty.
    match super::sys::check_open_how([flags.bits().into(), mode, limits]) {
        Ok(()) | Err(Errno::NOENT) => {}
        Err(errno) => return Err(errno),
    }
    let follow = !flags.contains(OFlags::NOFOLLOW);
    if flags.contains(OFlags::PATH) {
        // The kernel passes no O_PATH descriptor from the supervisor, so the target gets one to read.
        let Found::Object(object) = request.find(&at, follow, false)? else {
            return Err(Errno::NOENT);
        };
        if !object.kind().is_dir() && !object.kind().is_file() && !flags.contains(OFlags::DIRECTORY)
        {
            return Err(Errno::NOSYS);
        }
        flags.remove(OFlags::PATH);
    }
    open::open(request, at, flags.bits().cast_signed(), mode as u32)
}

fn read_how(request: &Request, address: u64, size: u64) -> Result<[u64; 3]> {
    if size > MAX_BYTES {
        return Err(Errno::TOOBIG);
    }
    let bytes = request.bytes(address, size as usize)?;
    let (known, later) = bytes.split_at_checked(KNOWN_BYTES).ok_or(Errno::INVAL)?;
    if later.iter().any(|byte| *byte != 0) {
        return Err(Errno::TOOBIG);
    }
    let fields = known.as_chunks().0;
    Ok([0, 1, 2].map(|index| u64::from_ne_bytes(fields[index])))
}

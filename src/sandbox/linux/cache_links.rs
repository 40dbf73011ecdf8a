//! A private cache shows the user's files as symlinks. One that is about to be changed becomes a copy first.

use std::fs::File;
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::caller::{Caller, PathAt};
use super::object::{Entry, Object, kind};
use crate::policy::{Zone, is_beneath};

/// The link that `at` names, if it is in a private cache and `target` is outside.
pub fn link_at(caller: &dyn Caller, at: &PathAt, target: &Path) -> Option<Entry> {
    let policy = &caller.gate().policy;
    let mut caches = policy.toolchains.caches.iter();
    if policy.files.zone(target) != Zone::Outside
        || !caches.any(|cache| is_beneath(target, &cache.yours_resolved))
    {
        return None;
    }
    let entry = caller.entry(at).ok()?;
    let is_link = kind(&entry.stat().ok()??).is_symlink();
    (is_link && is_beneath(&entry.path().ok()?, &policy.toolchains.private)).then_some(entry)
}

/// False if `at` is no such link. The caller holds the tree's lock, and resolves the path again.
pub fn make_private(caller: &dyn Caller, at: &PathAt, target: &Object) -> Result<bool> {
    let is_public = || target.kind().is_file() && caller.gate().reads.is_open_to_all(&target.path);
    let Some(link) = link_at(caller, at, &target.path).filter(|_| is_public()) else {
        return Ok(false);
    };
    let mut content = File::from(target.reopen(OFlags::RDONLY)?);
    remove(&link)?;
    let create = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mode = Mode::from_raw_mode(target.stat.st_mode & 0o755);
    let mut copy = File::from(rustix::fs::openat(&link.folder, &link.name, create, mode)?);
    if std::io::copy(&mut content, &mut copy).is_err() {
        remove(&link)?;
        return Err(Errno::NOSPC);
    }
    Ok(true)
}

pub fn remove(link: &Entry) -> Result<()> {
    rustix::fs::unlinkat(&link.folder, &link.name, AtFlags::empty())
}

//! Fills a private cache with symlinks to the user's. What the agent has put there stays.
//!
//! The agent can change the private side meanwhile, so that is reached only by descriptors. Whatever fails
//! is left out, and the tool fetches it.

use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, FileType, OFlags};

use crate::os;
use crate::policy::toolchains::Cache;

const MAX_ENTRIES: usize = 4_000_000;
const MAX_COPIED_BYTES: u64 = 2 << 30;
const MAX_DEPTH: usize = 64;
/// SQLite follows a symlink by itself, and keeps its journal beside what it finds.
const DATABASE: &[u8] = b".db";
const JOURNALS: [&str; 3] = ["-wal", "-shm", "-journal"];

/// `top` is the folder of all private caches.
pub fn update(cache: &Cache, top: &Path) {
    let text = &cache.text;
    let mut linker = Linker {
        left: MAX_ENTRIES,
        copies: text.copies,
        bytes_left: MAX_COPIED_BYTES,
    };
    for (folders, depth) in [(&text.link_files, MAX_DEPTH), (&text.link_entries, 0)] {
        for folder in folders {
            let yours = folder.within(&cache.yours);
            if yours.is_dir()
                && let Some(private) = make_folders(top, &folder.within(&cache.private))
            {
                linker.link_folder(&yours, &private, depth);
            }
        }
    }
    for folder in &text.link_whole {
        let yours = folder.within(&cache.yours);
        let private = folder.within(&cache.private);
        if let Some((above, name)) = private.parent().zip(private.file_name())
            && yours.is_dir()
            && let Some(above) = make_folders(top, above)
        {
            let _ = rustix::fs::symlinkat(&yours, &above, name);
        }
    }
}

fn make_folders(top: &Path, folder: &Path) -> Option<OwnedFd> {
    let mut names = folder.strip_prefix(top).ok()?.iter();
    names.try_fold(
        os::open_beneath(top, OFlags::DIRECTORY).ok()?,
        |above, name| {
            let _ = rustix::fs::mkdirat(&above, name, os::mode(0o755));
            enter(&above, name)
        },
    )
}

fn enter(folder: &OwnedFd, name: &OsStr) -> Option<OwnedFd> {
    let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat(folder, name, flags, os::mode(0)).ok()
}

fn entries_of(folder: &OwnedFd) -> HashMap<OsString, FileType> {
    let entries = Dir::read_from(folder).into_iter().flatten().flatten();
    let named = entries.map(|entry| {
        (
            OsStr::from_bytes(entry.file_name().to_bytes()).to_owned(),
            entry.file_type(),
        )
    });
    named
        .filter(|(name, _)| name != "." && name != "..")
        .collect()
}

struct Linker {
    left: usize,
    copies: bool,
    bytes_left: u64,
}

impl Linker {
    /// At depth 0, folders are linked whole.
    fn link_folder(&mut self, yours: &Path, private: &OwnedFd, depth: usize) {
        let mut known = entries_of(private);
        for entry in yours.read_dir().into_iter().flatten().flatten() {
            let (Some(left), Ok(kind)) = (self.left.checked_sub(1), entry.file_type()) else {
                return;
            };
            self.left = left;
            let name = entry.file_name();
            // A tool must have its locks and temp files to itself.
            if depth == 0 && name.as_bytes().starts_with(b".") || name == ".lock" {
                continue;
            }
            let there = known.remove(&name);
            if kind.is_dir() && depth > 0 {
                if there.is_none() {
                    let _ = rustix::fs::mkdirat(private, &name, os::mode(0o755));
                }
                if let Some(below) = enter(private, &name) {
                    self.link_folder(&entry.path(), &below, depth - 1);
                }
            } else if there.is_none()
                || there == Some(FileType::RegularFile) && is_newer(&entry.path(), private, &name)
            {
                self.link(&entry.path(), kind, private, &name);
            }
        }
        // What the user has cleared out would be left as links to nothing.
        for (name, kind) in known {
            if kind.is_symlink() && leads_into(yours, private, &name) {
                let _ = rustix::fs::unlinkat(private, &name, AtFlags::empty());
            } else if kind.is_dir()
                && depth > 0
                && let Some(below) = enter(private, &name)
            {
                self.link_folder(&yours.join(&name), &below, depth - 1);
                let _ = rustix::fs::unlinkat(private, &name, AtFlags::REMOVEDIR);
            }
        }
    }

    fn link(&mut self, yours: &Path, kind: std::fs::FileType, private: &OwnedFd, name: &OsStr) {
        let bytes = name.as_bytes();
        let is_journal = JOURNALS.iter().any(|end| {
            bytes
                .strip_suffix(end.as_bytes())
                .is_some_and(|rest| rest.ends_with(DATABASE))
        });
        if is_journal || !(kind.is_file() || kind.is_dir() || kind.is_symlink()) {
            return;
        }
        let _ = rustix::fs::unlinkat(private, name, AtFlags::empty());
        if bytes.ends_with(DATABASE) {
            for end in JOURNALS {
                let _ = rustix::fs::unlinkat(
                    private,
                    [bytes, end.as_bytes()].concat(),
                    AtFlags::empty(),
                );
            }
        }
        if !kind.is_file() || !self.copies && !bytes.ends_with(DATABASE) {
            let _ = rustix::fs::symlinkat(yours, private, name);
        } else if self.bytes_left > 0 {
            if bytes.ends_with(DATABASE) {
                let _ = copy(&log_of(yours), private, log_of(name.as_ref()).as_os_str());
            }
            match copy(yours, private, name) {
                Ok(copied) => self.bytes_left = self.bytes_left.saturating_sub(copied),
                Err(_) => drop(rustix::fs::unlinkat(private, name, AtFlags::empty())),
            }
        }
    }
}

fn leads_into(yours: &Path, private: &OwnedFd, name: &OsStr) -> bool {
    let target = rustix::fs::readlinkat(private, name, Vec::new());
    target.is_ok_and(|target| Path::new(OsStr::from_bytes(target.as_bytes())).starts_with(yours))
}

fn is_newer(yours: &Path, private: &OwnedFd, name: &OsStr) -> bool {
    let flags = os::HANDLE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let own = rustix::fs::openat(private, name, flags, os::mode(0)).map(File::from);
    let Ok(Ok(own)) = own.map(|file| file.metadata()?.modified()) else {
        return false;
    };
    let is_later = |file: &Path| {
        file.metadata()
            .and_then(|found| found.modified())
            .is_ok_and(|time| time > own)
    };
    is_later(yours) || name.as_bytes().ends_with(DATABASE) && is_later(&log_of(yours))
}

/// Where SQLite has a database's latest changes.
fn log_of(database: &Path) -> PathBuf {
    database.with_extension("db-wal")
}

fn copy(yours: &Path, private: &OwnedFd, name: &OsStr) -> std::io::Result<u64> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut content = File::open(yours)?;
    let mode = os::mode(content.metadata()?.mode() & 0o755);
    std::io::copy(
        &mut content,
        &mut File::from(rustix::fs::openat(private, name, flags, mode)?),
    )
}

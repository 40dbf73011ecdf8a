//! Carries out a plan: all of it, or none.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::fs::{AtFlags, FileType, Mode, OFlags};

use super::capture::{capture_or_note, open_beneath};
use super::undo::Plan;
use crate::error::{Context, Error, Result};
use crate::event::{Change, FileState, SessionId};
use crate::timeline::{Blobs, Store};

impl Plan {
    pub fn check(&self) -> Result<()> {
        self.conflicts.first().map_or(Ok(()), |first| {
            Err(Error::new(format!("nothing was changed, because of a conflict in {first}"))
                .hint("undo the later calls too with --to, or pick other files with --path"))
        })
    }

    /// Applies this fresh plan if it is the one that the user saw, and records it. If a write or the
    /// record fails, the files are put back.
    pub fn apply(&self, previewed: &Self, store: &Store, session: &SessionId) -> Result<()> {
        let blobs = &store.blobs;
        if self.restore != previewed.restore {
            return Err(
                Error::new("the files changed after the preview, so nothing was changed").hint("try again")
            );
        }
        self.check()?;
        let changes = &self.restore.changes;
        for change in changes {
            if let FileState::File { blob, .. } = &change.after {
                let nothing_changed =
                    |error: Error| error.hint("nothing was changed; pick other files with --path");
                blobs.copy(blob, std::io::sink()).map_err(nothing_changed)?;
            }
        }
        let Err(error) =
            write_all(changes, blobs).and_then(|()| store.append(session, &[(None, self.event())]))
        else {
            return Ok(());
        };
        let back = changes.iter().map(|change| Change {
            path: change.path.clone(),
            before: capture_or_note(blobs, &change.path),
            after: change.before.clone(),
        });
        Err(match write_all(&back.filter(|change| !change.is_noop()).collect::<Vec<_>>(), blobs) {
            Ok(()) => error.hint("nothing was changed; fix that and try again"),
            Err(second) => {
                error.hint(format!("some files were changed, and {second}; fix that and try again"))
            }
        })
    }
}

/// `changes` are in path order, so a folder comes before what it holds.
fn write_all(changes: &[Change], blobs: &Blobs) -> Result<()> {
    let is_folder = |state: &FileState| matches!(state, FileState::Folder { .. });
    let each = |change: &Change, step: &dyn Fn(&OwnedFd, &std::ffi::OsStr) -> std::io::Result<()>| {
        let run = || {
            let (parent, name) =
                change.path.parent().zip(change.path.file_name()).ok_or(rustix::io::Errno::INVAL)?;
            step(&open_beneath(parent, OFlags::PATH | OFlags::DIRECTORY)?, name)
        };
        run().context(format_args!("cannot restore {}", change.path.display()))
    };
    let set_mode = |change: &Change, mode: u32| {
        each(change, &|_, _| {
            let folder = open_beneath(&change.path, OFlags::PATH | OFlags::DIRECTORY)?;
            Ok(rustix::fs::chmod(format!("/proc/self/fd/{}", folder.as_raw_fd()), Mode::from_raw_mode(mode))?)
        })
    };
    for change in changes.iter().filter(|change| is_folder(&change.before)) {
        set_mode(change, 0o700)?;
    }
    for change in changes.iter().rev().filter(|change| change.before != FileState::Absent) {
        if change.after == FileState::Absent || is_folder(&change.before) != is_folder(&change.after) {
            let flags = if is_folder(&change.before) { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            each(change, &|parent, name| Ok(rustix::fs::unlinkat(parent, name, flags)?))?;
        }
    }
    for change in changes {
        match &change.after {
            FileState::Folder { .. } if !is_folder(&change.before) => {
                each(change, &|parent, name| Ok(rustix::fs::mkdirat(parent, name, Mode::RWXU)?))?;
            }
            FileState::File { .. } | FileState::Symlink { .. } | FileState::Node { .. } => {
                each(change, &|parent, name| replace(parent, name, &change.after, blobs))?;
            }
            _ => {}
        }
    }
    changes.iter().rev().try_for_each(|change| match change.after {
        FileState::Folder { mode } => set_mode(change, mode),
        _ => Ok(()),
    })
}

/// Writes beside the target and renames, so that the target is never half written.
fn replace(
    parent: &OwnedFd,
    name: &std::ffi::OsStr,
    state: &FileState,
    blobs: &Blobs,
) -> std::io::Result<()> {
    let temp = format!(".chiton-restore-{}", std::process::id());
    let write = || {
        if let FileState::File { blob, mode, .. } = state {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
            let file = File::from(rustix::fs::openat(parent, &temp, flags, Mode::RUSR | Mode::WUSR)?);
            blobs.copy(blob, &file).map_err(|error| std::io::Error::other(error.cause))?;
            rustix::fs::fchmod(&file, Mode::from_raw_mode(*mode))?;
        } else if let FileState::Symlink { target } = state {
            rustix::fs::symlinkat(&target.0, parent, &temp)?;
        } else if let FileState::Node { mode } = *state {
            rustix::fs::mknodat(parent, &temp, FileType::from_raw_mode(mode), Mode::from_raw_mode(mode), 0)?;
            let node = rustix::fs::openat(
                parent,
                &temp,
                OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::empty(),
            )?;
            rustix::fs::chmod(format!("/proc/self/fd/{}", node.as_raw_fd()), Mode::from_raw_mode(mode))?;
        }
        Ok(rustix::fs::renameat(parent, &temp, parent, name)?)
    };
    write().inspect_err(|_| _ = rustix::fs::unlinkat(parent, &temp, AtFlags::empty()))
}

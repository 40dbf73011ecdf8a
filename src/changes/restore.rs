//! Writes a set of changes: all of it or none, even across a crash.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags, RenameFlags};
use serde::{Deserialize, Serialize};

use super::capture::Camera;
use super::links::LinkFinder;
use super::{in_use, locked};
use crate::error::{Context, Error, Result};
use crate::event::{Body, CallId, Change, FileState, SessionId};
use crate::os::{self, Probe, identity_of, link_to, open_beneath};
use crate::timeline::{Blobs, Store};

#[derive(Serialize, Deserialize)]
pub struct Restoration {
    /// From what is on disk to what will be, in path order. Both contents are in the store.
    pub changes: Vec<Change>,
    /// What is recorded once they are written.
    pub events: Vec<(Option<CallId>, Body)>,
    #[serde(default)]
    pub began: Option<jiff::Timestamp>,
}

impl Restoration {
    pub fn new(changes: Vec<Change>, events: Vec<(Option<CallId>, Body)>) -> Self {
        Self {
            changes,
            events,
            began: Some(jiff::Timestamp::now()),
        }
    }

    pub fn carry_out(&self, store: &Store, session: &SessionId, probe: Probe) -> Result<()> {
        let nothing_changed = |error: Error| {
            error.hint("nothing was changed; fix that, or pick other files with --path")
        };
        self.check(&store.blobs).map_err(nothing_changed)?;
        // After a power cut, either side may be needed: to finish the restore, or to take it back.
        let contents = self
            .changes
            .iter()
            .flat_map(|change| [change.before.blob(), change.after.blob()]);
        let synced = store.blobs.sync_all(&contents.flatten().collect());
        synced
            .context("cannot save what would be overwritten")
            .map_err(nothing_changed)?;
        store.begin_restore(session, self)?;
        let writer = Writer {
            probe: Some(probe),
            ..Writer::new(&store.blobs, session)
        };
        self.conclude(writer.write_all(&self.changes), store, session)
    }

    /// Records it if it was written, and otherwise takes it back.
    pub(super) fn conclude(
        &self,
        written: Result<()>,
        store: &Store,
        session: &SessionId,
    ) -> Result<()> {
        let Err(error) = written.and_then(|()| store.end_restore(session, &self.events)) else {
            return Ok(());
        };
        let back: Vec<_> = self.changes.iter().map(Change::reversed).collect();
        Err(
            match Writer::new(&store.blobs, session)
                .write_the_rest(&back)
                .and_then(|()| store.end_restore(session, &[]))
            {
                Ok(()) => error.hint("nothing was changed; fix that and try again"),
                Err(second) => error.hint(format!(
                    "it is half done ({}); fix that, and `chiton log` finishes it",
                    second.cause
                )),
            },
        )
    }

    fn check(&self, blobs: &Blobs) -> Result<()> {
        let contents = self.changes.iter().filter_map(|change| change.after.blob());
        for blob in contents {
            blobs.copy(blob, io::sink())?;
        }
        let own_folders: BTreeSet<&Path> =
            self.changes.iter().map(|change| &*change.path).collect();
        let named = self
            .changes
            .iter()
            .filter(|change| !(change.before.is_folder() && change.after.is_folder()));
        let folders: BTreeSet<&Path> = named.filter_map(|change| change.path.parent()).collect();
        folders.difference(&own_folders).try_for_each(|folder| {
            let writable = locked::open_beneath(folder, os::HANDLE)
                .and_then(|folder| rustix::fs::access(link_to(&folder), Access::WRITE_OK));
            writable.context(format_args!("cannot write in {}", folder.display()))
        })
    }
}

/// The two ends of each file that `changes` move without a copy: where it goes from, and where to.
pub fn moves(changes: &[Change]) -> Vec<[&Change; 2]> {
    let mut leaving = HashMap::<_, Vec<_>>::new();
    for change in changes
        .iter()
        .filter(|change| change.after == FileState::Absent)
    {
        if let Some(inode) = change.before.inode() {
            leaving.entry(inode).or_default().push(change);
        }
    }
    let arriving = changes
        .iter()
        .filter(|change| change.before == FileState::Absent);
    arriving
        .filter_map(|to| Some([leaving.get_mut(to.after.inode()?)?.pop()?, to]))
        .collect()
}

pub(super) struct Writer<'a> {
    blobs: &'a Blobs,
    /// The name under which each file is written before it takes its place.
    draft: String,
    no_links: LinkFinder,
    /// With it, a file that somebody has begun to write stops the work.
    probe: Option<Probe>,
}

impl<'a> Writer<'a> {
    pub fn new(blobs: &'a Blobs, session: &SessionId) -> Self {
        Self {
            blobs,
            draft: format!(".chiton-restore-{session}"),
            no_links: LinkFinder::new(Path::new("")),
            probe: None,
        }
    }

    pub fn look(&self, path: &Path) -> io::Result<FileState> {
        Camera {
            blobs: self.blobs,
            links: &self.no_links,
            limits: None,
        }
        .identify(path)
    }

    /// Removes the draft that a crash may have left beside a path.
    pub fn remove_draft(&self, change: &Change) {
        let _ = in_folder(change, |folder, _| {
            Ok(rustix::fs::unlinkat(folder, &self.draft, AtFlags::empty())?)
        });
    }

    /// Writes what is left of `changes`. A path that holds neither side's content has been changed by
    /// someone else, and stays.
    pub fn write_the_rest(&self, changes: &[Change]) -> Result<()> {
        let mut rest = Vec::new();
        for change in changes {
            if !change.is_kept() {
                rest.push(change.clone());
                continue;
            }
            self.remove_draft(change);
            let now = self
                .look(&change.path)
                .context(format_args!("cannot read {}", change.path.display()))?;
            let is_ours = [&change.before, &change.after]
                .iter()
                .any(|side| **side == now || side.is_folder() && now.is_folder());
            let is_done = now == change.after
                && !now.is_folder()
                && change.after.links().is_empty()
                && change.before != change.after;
            if !is_done && (is_ours || now == FileState::Absent) {
                rest.push(Change {
                    before: now,
                    ..change.clone()
                });
            }
        }
        self.write_all(&rest)
    }

    /// `changes` are in path order, so a folder comes before what it holds.
    pub fn write_all(&self, changes: &[Change]) -> Result<()> {
        let set_mode = |change: &Change, mode: u32| {
            in_folder(change, |_, _| {
                let folder = open_beneath(&change.path, os::HANDLE | OFlags::DIRECTORY)?;
                Ok(rustix::fs::chmod(link_to(&folder), os::mode(mode))?)
            })
        };
        let check_unchanged =
            |change: &Change, expected: &FileState| match self.look(&change.path)? {
                _ if self
                    .probe
                    .is_some_and(|probe| in_use::has_writer(&change.path, probe)) =>
                {
                    Err(io::Error::other("a process has just opened it for writing"))
                }
                now if now == *expected || now.is_folder() && expected.is_folder() => Ok(()),
                _ => Err(io::Error::other("it changed just now")),
            };
        let goes_first = |change: &Change| {
            change.after == FileState::Absent
                || change.before.is_folder() != change.after.is_folder()
        };
        for change in changes {
            if let FileState::Folder { mode } = change.before {
                set_mode(change, mode | 0o700)?;
            }
        }
        let made = move_files(changes)?;
        let removed = changes
            .iter()
            .filter(|change| change.before != FileState::Absent && change.is_kept());
        for change in removed.rev().filter(|change| goes_first(change)) {
            let flags = if change.before.is_folder() {
                AtFlags::REMOVEDIR
            } else {
                AtFlags::empty()
            };
            in_folder(change, |folder, name| {
                check_unchanged(change, &change.before)
                    .and_then(|()| Ok(rustix::fs::unlinkat(folder, name, flags)?))
            })?;
        }
        for change in changes {
            match &change.after {
                FileState::Folder { .. }
                    if change.before.is_folder() || made.contains(&*change.path) => {}
                FileState::Folder { .. } => in_folder(change, |folder, name| {
                    Ok(rustix::fs::mkdirat(folder, name, Mode::RWXU)?)
                })?,
                FileState::Absent | FileState::NotKept { .. } => {}
                state => self.replace(change, |folder| {
                    self.write_draft(folder, state)?;
                    check_unchanged(
                        change,
                        if goes_first(change) {
                            &FileState::Absent
                        } else {
                            &change.before
                        },
                    )
                })?,
            }
        }
        self.link_again(changes)?;
        changes
            .iter()
            .rev()
            .try_for_each(|change| match change.after {
                FileState::Folder { mode } => set_mode(change, mode),
                _ => Ok(()),
            })
    }

    /// Joins the names that were one file, where they hold the same again.
    fn link_again(&self, changes: &[Change]) -> Result<()> {
        let by_path: HashMap<&Path, &Change> = changes
            .iter()
            .map(|change| (&*change.path, change))
            .collect();
        for change in changes
            .iter()
            .filter(|change| !change.after.links().is_empty())
        {
            let mut names: Vec<&Path> = change
                .after
                .links()
                .iter()
                .chain([&change.path])
                .map(|name| &**name)
                .collect();
            names.retain(|name| self.look(name).is_ok_and(|now| now == change.after));
            // A name that is not being restored keeps its file.
            names.sort_by_key(|name| (by_path.contains_key(name), *name));
            for other in names.iter().skip(1).filter_map(|name| by_path.get(name)) {
                self.replace(other, |folder| {
                    let file = open_beneath(names[0], os::HANDLE | OFlags::NOFOLLOW)?;
                    Ok(rustix::fs::linkat(
                        CWD,
                        link_to(&file),
                        folder,
                        &self.draft,
                        AtFlags::SYMLINK_FOLLOW,
                    )?)
                })?;
            }
        }
        Ok(())
    }

    /// Renames the draft that `make` makes onto the path, which is thus never half written.
    fn replace(&self, change: &Change, make: impl Fn(&OwnedFd) -> io::Result<()>) -> Result<()> {
        in_folder(change, |folder, name| {
            let renamed = make(folder)
                .and_then(|()| Ok(rustix::fs::renameat(folder, &self.draft, folder, name)?));
            // A rename onto another name of the same file leaves both.
            let _ = rustix::fs::unlinkat(folder, &self.draft, AtFlags::empty());
            renamed
        })
    }

    fn write_draft(&self, folder: &OwnedFd, state: &FileState) -> io::Result<()> {
        let (file, mode) = match state {
            FileState::File { blob, mode, .. } => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = File::from(rustix::fs::openat(
                    folder,
                    &self.draft,
                    flags,
                    Mode::RUSR | Mode::WUSR,
                )?);
                self.blobs
                    .copy(blob, &file)
                    .map_err(|error| io::Error::other(error.cause))?;
                (file.into(), mode)
            }
            FileState::Node { mode } => {
                os::make_node(folder, &self.draft, *mode)?;
                (
                    rustix::fs::openat(
                        folder,
                        &self.draft,
                        os::HANDLE | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                        Mode::empty(),
                    )?,
                    mode,
                )
            }
            FileState::Symlink { target } => {
                return Ok(rustix::fs::symlinkat(&target.0, folder, &self.draft)?);
            }
            _ => return Ok(()),
        };
        Ok(rustix::fs::chmod(link_to(&file), os::mode(*mode))?)
    }
}

/// Moves those files that are still where they were. Returns the folders that it had to make for them.
fn move_files(changes: &[Change]) -> Result<HashSet<&Path>> {
    let new_folders = changes
        .iter()
        .filter(|change| change.before == FileState::Absent && change.after.is_folder());
    let new_folders: HashMap<&Path, &Change> =
        new_folders.map(|change| (&*change.path, change)).collect();
    let mut made = HashSet::new();
    for [from, to] in moves(changes) {
        if locked::metadata(&from.path)
            .map(|now| identity_of(&now))
            .as_deref()
            != from.before.inode()
        {
            continue;
        }
        let above: Vec<_> = to
            .path
            .ancestors()
            .filter_map(|folder| new_folders.get(folder))
            .collect();
        for change in above
            .into_iter()
            .rev()
            .filter(|change| made.insert(&*change.path))
        {
            in_folder(change, |folder, name| {
                Ok(rustix::fs::mkdirat(folder, name, Mode::RWXU)?)
            })?;
        }
        in_folder(from, |old_folder, old_name| {
            let (new_folder, new_name) = place_of(&to.path)?;
            Ok(rustix::fs::renameat_with(
                old_folder,
                old_name,
                new_folder,
                new_name,
                RenameFlags::NOREPLACE,
            )?)
        })?;
    }
    Ok(made)
}

/// The folder of a path, which is reached by no symlink, and its name there.
fn place_of(path: &Path) -> io::Result<(OwnedFd, &OsStr)> {
    let (parent, name) = path
        .parent()
        .zip(path.file_name())
        .ok_or(rustix::io::Errno::INVAL)?;
    Ok((open_beneath(parent, os::HANDLE | OFlags::DIRECTORY)?, name))
}

fn in_folder(change: &Change, step: impl FnOnce(&OwnedFd, &OsStr) -> io::Result<()>) -> Result<()> {
    let done = place_of(&change.path).and_then(|(folder, name)| step(&folder, name));
    done.context(format_args!("cannot restore {}", change.path.display()))
}

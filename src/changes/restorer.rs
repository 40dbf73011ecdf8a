//! Puts stored states on disk, one path at a time. No path is ever half written, or reached by a symlink.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, RenameFlags};

use super::capture::{ContentMode, Snapshotter};
use super::cursor::{Cursor, Glance};
use super::links::LinkFinder;
use super::{in_use, locked, planned};
use crate::error::{Context, Result};
use crate::event::{Change, FileState, SessionId};
use crate::os::{self, Probe, identity_of, link_to, open_beneath};
use crate::progress::Progress;
use crate::timeline::Blobs;

const REMOVING_THREADS: usize = 8;
const LEAST_SHARE: usize = 512;

/// The two ends of each file that `changes` move without a copy: where it goes from, and where to.
pub fn moves(changes: &[Change]) -> Vec<[&Change; 2]> {
    let mut leaving = HashMap::<_, Vec<_>>::new();
    for change in changes
        .iter()
        .filter(|change| change.after == FileState::Absent)
    {
        if let Some(identity) = change.before.identity() {
            leaving.entry(identity).or_default().push(change);
        }
    }
    let arriving = changes
        .iter()
        .filter(|change| change.before == FileState::Absent);
    arriving
        .filter_map(|to| Some([leaving.get_mut(to.after.identity()?)?.pop()?, to]))
        .collect()
}

pub(super) struct Restorer<'a> {
    blobs: &'a Blobs,
    /// The name under which each file is written before it takes its place.
    draft: String,
    no_links: LinkFinder,
    /// With it, a file that somebody has begun to write stops the work.
    probe: Option<Probe>,
    progress: Progress<'a>,
    cursor: Cursor,
}

impl<'a> Restorer<'a> {
    pub fn new(blobs: &'a Blobs, session: &SessionId) -> Self {
        Self::with_draft(blobs, format!(".chiton-restore-{session}"))
    }

    fn with_draft(blobs: &'a Blobs, draft: String) -> Self {
        Self {
            blobs,
            draft,
            no_links: LinkFinder::new(Path::new("")),
            probe: None,
            progress: Progress::NONE,
            cursor: Cursor::default(),
        }
    }

    pub fn stopping_for_writers(self, probe: Probe) -> Self {
        Self {
            probe: Some(probe),
            ..self
        }
    }

    pub fn reporting(self, progress: Progress<'a>) -> Self {
        Self { progress, ..self }
    }

    pub fn current_state(&self, path: &Path) -> io::Result<FileState> {
        self.state_after(&self.cursor.glance(path), path)
    }

    fn state_after(&self, glance: &Glance, path: &Path) -> io::Result<FileState> {
        let snapshotter = Snapshotter {
            blobs: self.blobs,
            links: &self.no_links,
            limits: None,
        };
        match glance.state(path, snapshotter, ContentMode::Name) {
            Some(state) => Ok(state),
            None => snapshotter.identify(path),
        }
    }

    fn in_folder(
        &self,
        change: &Change,
        step: impl FnOnce(&OwnedFd, &OsStr) -> io::Result<()>,
    ) -> Result<()> {
        let place = self.cursor.place_of(&change.path).map_err(io::Error::from);
        let done = place.and_then(|(folder, name)| step(&folder, name));
        done.context(format_args!("cannot restore {}", change.path.display()))
    }

    /// Removes the draft that a crash may have left beside a path.
    pub fn remove_draft(&self, change: &Change) {
        let _ = self.in_folder(change, |folder, _| {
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
                .current_state(&change.path)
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
        // Folders are open to their owner while the work goes on, and get their modes last.
        for change in changes {
            if let FileState::Folder { mode } = change.before {
                self.set_folder_mode(change, mode | 0o700)?;
            }
        }
        let made = self.move_files(changes)?;
        let leaving = changes.iter().filter(|change| {
            change.before != FileState::Absent && change.is_kept() && must_be_removed(change)
        });
        let (folders, files): (Vec<_>, Vec<_>) =
            leaving.partition(|change| change.before.is_folder());
        self.remove_files(&files)?;
        for change in folders.into_iter().rev() {
            self.remove(change)?;
        }
        for change in self.progress.over("writing files", changes) {
            if !made.contains(&*change.path) {
                self.write(change)?;
            }
        }
        self.link_again(changes)?;
        for change in changes.iter().rev() {
            if let FileState::Folder { mode } = change.after {
                self.set_folder_mode(change, mode)?;
            }
        }
        Ok(())
    }

    /// Most of a removal's time is a wait for the disk, so many files are shared out among threads.
    fn remove_files(&self, files: &[&Change]) -> Result<()> {
        let mut shares = files.chunks(files.len().div_ceil(REMOVING_THREADS).max(LEAST_SHARE));
        let own = shares.next().unwrap_or_default();
        let (blobs, probe) = (self.blobs, self.probe);
        std::thread::scope(|scope| {
            let remove_share = move |share: &[&Change]| {
                let restorer = Restorer {
                    probe,
                    ..Restorer::with_draft(blobs, String::new())
                };
                share.iter().try_for_each(|change| restorer.remove(change))
            };
            let others: Vec<_> = shares
                .map(|share| scope.spawn(move || remove_share(share)))
                .collect();
            for (change, done) in own.iter().zip(0..) {
                let all_done = done * (others.len() + 1);
                self.progress.report(
                    "removing files",
                    all_done.min(files.len()) as u64,
                    files.len() as u64,
                );
                self.remove(change)?;
            }
            for other in others {
                other
                    .join()
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            }
            Ok(())
        })
    }

    fn remove(&self, change: &Change) -> Result<()> {
        let flags = if change.before.is_folder() {
            AtFlags::REMOVEDIR
        } else {
            AtFlags::empty()
        };
        self.in_folder(change, |folder, name| {
            self.check_unchanged(&change.path, &change.before)?;
            Ok(rustix::fs::unlinkat(folder, name, flags)?)
        })
    }

    fn write(&self, change: &Change) -> Result<()> {
        match &change.after {
            FileState::Absent | FileState::NotKept { .. } => Ok(()),
            FileState::Folder { .. } if change.before.is_folder() => Ok(()),
            FileState::Folder { .. } => self.make_folder(change),
            state => {
                let expected = if must_be_removed(change) {
                    &FileState::Absent
                } else {
                    &change.before
                };
                self.replace(change, |folder| {
                    self.write_draft(folder, state)?;
                    self.check_unchanged(&change.path, expected)
                })
            }
        }
    }

    fn check_unchanged(&self, path: &Path, expected: &FileState) -> io::Result<()> {
        let glance = self.cursor.glance(path);
        let now = self.state_after(&glance, path)?;
        if self
            .probe
            .is_some_and(|probe| in_use::has_writer(path, &glance, probe))
        {
            Err(io::Error::other("a process has just opened it for writing"))
        } else if now == *expected || now.is_folder() && expected.is_folder() {
            Ok(())
        } else {
            Err(io::Error::other("it changed just now"))
        }
    }

    /// Joins the names that were one file, where they hold the same again.
    fn link_again(&self, changes: &[Change]) -> Result<()> {
        let change_of = |name: &Path| planned::find(changes, name);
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
            names.retain(|name| {
                self.current_state(name)
                    .is_ok_and(|now| now == change.after)
            });
            // A name that is not being restored keeps its file.
            names.sort_by_key(|name| (change_of(name).is_some(), *name));
            for other in names.iter().skip(1).filter_map(|name| change_of(name)) {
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
                // A rename onto another name of the same file leaves both.
                self.remove_draft(other);
            }
        }
        Ok(())
    }

    /// Renames the draft that `make` makes onto the path, which is thus never half written.
    fn replace(&self, change: &Change, make: impl Fn(&OwnedFd) -> io::Result<()>) -> Result<()> {
        self.in_folder(change, |folder, name| {
            let renamed = make(folder)
                .and_then(|()| Ok(rustix::fs::renameat(folder, &self.draft, folder, name)?));
            if renamed.is_err() {
                let _ = rustix::fs::unlinkat(folder, &self.draft, AtFlags::empty());
            }
            renamed
        })
    }

    fn write_draft(&self, folder: &OwnedFd, state: &FileState) -> io::Result<()> {
        match state {
            FileState::File { blob, mode, .. } => {
                let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
                let file = File::from(rustix::fs::openat(
                    folder,
                    &self.draft,
                    flags,
                    Mode::RUSR | Mode::WUSR,
                )?);
                self.blobs
                    .copy_to_file(blob, &file)
                    .map_err(|error| io::Error::other(error.cause))?;
                Ok(rustix::fs::fchmod(&file, os::mode(*mode))?)
            }
            FileState::Node { mode } => {
                os::make_node(folder, &self.draft, *mode)?;
                let flags = os::HANDLE | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                let node = rustix::fs::openat(folder, &self.draft, flags, Mode::empty())?;
                Ok(rustix::fs::chmod(link_to(&node), os::mode(*mode))?)
            }
            FileState::Symlink { target } => {
                Ok(rustix::fs::symlinkat(&target.0, folder, &self.draft)?)
            }
            _ => Ok(()),
        }
    }

    fn make_folder(&self, change: &Change) -> Result<()> {
        self.in_folder(change, |folder, name| {
            Ok(rustix::fs::mkdirat(folder, name, Mode::RWXU)?)
        })
    }

    fn set_folder_mode(&self, change: &Change, mode: u32) -> Result<()> {
        self.in_folder(change, |_, _| {
            let folder = open_beneath(&change.path, os::HANDLE | OFlags::DIRECTORY)?;
            Ok(rustix::fs::chmod(link_to(&folder), os::mode(mode))?)
        })
    }

    /// Moves those files that are still where they were. Returns the folders that it had to make for them.
    fn move_files<'c>(&self, changes: &'c [Change]) -> Result<HashSet<&'c Path>> {
        let new_folders = changes
            .iter()
            .filter(|change| change.before == FileState::Absent && change.after.is_folder());
        let new_folders: HashMap<&Path, &Change> =
            new_folders.map(|change| (&*change.path, change)).collect();
        let mut made = HashSet::new();
        for [from, to] in moves(changes) {
            if locked::metadata(&from.path)
                .map(|now| identity_of(&now))
                .as_ref()
                != from.before.identity()
            {
                continue;
            }
            let above: Vec<_> = to
                .path
                .ancestors()
                .filter_map(|folder| new_folders.get(folder))
                .collect();
            for change in above.into_iter().rev() {
                if made.insert(&*change.path) {
                    self.make_folder(change)?;
                }
            }
            self.in_folder(from, |old_folder, old_name| {
                let (new_folder, new_name) = self.cursor.place_of(&to.path)?;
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
}

/// Whether the old state must go by itself, because no rename can replace it with the new one.
fn must_be_removed(change: &Change) -> bool {
    change.after == FileState::Absent || change.before.is_folder() != change.after.is_folder()
}

//! The lock under which a change to a file is decided, saved and made.
//!
//! Every change to the file tree from inside the sandbox holds it, so a path that was resolved under it
//! means the same thing until the change is made.

use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::MutexGuard;
use std::time::Duration;

use super::intent::Intent;
use super::writes::WriteGuard;
use crate::calls::Origin;
use crate::changes::{Effect, FolderMove, FolderWatch, Journal, Keep, SaveError};
use crate::event::text::short_path;
use crate::event::{Access, CallId, Reason};
use crate::gate::budgets::BudgetGuard;
use crate::gate::changes::Changes;
use crate::gate::context::{Refusal, Stop};
use crate::policy::effects::{AskScope, Keeping};
use crate::policy::{Edit, FileRules};
use crate::sync::Waiting;

/// How long a write waits before it looks again whether lineage has room.
const LINEAGE_PAUSE: Duration = Duration::from_millis(10);

/// The right to change the file tree. Dropping it before `done` says that nothing was changed.
pub struct TreeLock<'a> {
    guard: &'a WriteGuard,
    budgets: &'a BudgetGuard,
    changes: &'a Changes,
    journal: MutexGuard<'a, Journal>,
    saved: Vec<(PathBuf, Effect)>,
    temp: Vec<PathBuf>,
}

pub enum Admission<'a> {
    Go(TreeLock<'a>),
    /// The user has answered, and the tree may have changed meanwhile: resolve the paths again.
    Again,
}

impl<'a> TreeLock<'a> {
    pub(in crate::gate) fn new(
        guard: &'a WriteGuard,
        budgets: &'a BudgetGuard,
        changes: &'a Changes,
    ) -> Self {
        let mut journal = changes.journal();
        guard.secrets.unwatched(|| journal.catch_up_in_passing());
        Self {
            guard,
            budgets,
            changes,
            journal,
            saved: Vec::new(),
            temp: Vec::new(),
        }
    }

    /// Decides every intent, and saves what they would overwrite. The lock is let go while an ask waits.
    pub fn admit(
        mut self,
        origin: &Origin,
        intents: &[Intent],
        waiting: Waiting,
    ) -> Result<Admission<'a>, Refusal> {
        let context = &self.guard.context;
        let changes = self.changes;
        if intents
            .iter()
            .any(|intent| self.journal.awaits_a_move(&intent.path))
        {
            drop(self);
            changes.record_moves()?;
            return Ok(Admission::Again);
        }
        if context.lineage.is_behind() && waiting() {
            drop(self);
            std::thread::sleep(LINEAGE_PAUSE);
            return Ok(Admission::Again);
        }
        let Err(stop) = self.try_admit(origin, intents) else {
            return Ok(Admission::Go(self));
        };
        drop(self);
        context.wait_out(stop, waiting)?;
        Ok(Admission::Again)
    }

    fn try_admit(&mut self, origin: &Origin, intents: &[Intent]) -> Result<(), Stop> {
        let guard = self.guard;
        let recorder = &guard.context.recorder;
        let (other_names, has_outside_name) = self.other_names(intents);
        let intents: Vec<&Intent> = intents.iter().chain(&other_names).collect();
        let mut rulings = Vec::with_capacity(intents.len());
        for intent in &intents {
            rulings.push(guard.check(origin, intent, has_outside_name)?);
        }
        if recorder.trouble().is_some() {
            recorder.commit().map_err(Stop::Wait)?;
        }
        if intents
            .iter()
            .any(|intent| intent.is_new || intent.edit == Edit::Folder && intent.from.is_none())
        {
            self.budgets.count_new_name();
        }
        for (intent, (keeping, call)) in intents.iter().zip(rulings) {
            guard.content.known.commits.before_writing(&intent.path);
            match keeping {
                Keeping::Temp => self.temp.push(intent.path.clone()),
                Keeping::Untracked => {}
                Keeping::Saved
                    if intent.is_cosmetic && self.journal.is_writing(&intent.path, call) => {}
                Keeping::Saved => {
                    guard.secrets.before_writing(&intent.path, intent.is_new);
                    guard
                        .secrets
                        .unwatched(|| self.save(origin, intent, call))?;
                    self.saved.push((intent.path.clone(), intent.effect()));
                }
            }
        }
        Ok(())
    }

    /// A write in place changes the file under its other names too. The flag is set if one of those lies
    /// outside the workspace.
    fn other_names<'i>(&mut self, intents: &[Intent<'i>]) -> (Vec<Intent<'i>>, bool) {
        let files = &self.guard.context.policy.files;
        let in_place = intents
            .iter()
            .find(|intent| intent.in_place && !intent.has_one_name);
        let Some(intent) = in_place.filter(|intent| files.is_versioned(&intent.path)) else {
            return (Vec::new(), false);
        };
        let (names, are_all) = self.journal.links.other_names(&intent.path);
        let under = |path: &PathBuf| Intent {
            reads: intent.reads,
            in_place: true,
            ..Intent::new(path, intent.edit)
        };
        (names.iter().map(under).collect(), !are_all)
    }

    fn save(&mut self, origin: &Origin, intent: &Intent, call: Option<CallId>) -> Result<(), Stop> {
        let context = &self.guard.context;
        let path = &intent.path;
        let effect = intent.effect();
        let earlier = self.journal.take_earlier(path, call, &effect);
        if !earlier.is_empty() {
            self.guard.tracer.note_records(earlier);
            context.recorder.commit().map_err(Stop::Wait)?;
        }
        let keep = how_to_keep(intent, &context.policy.files);
        if keep == Keep::Synced {
            let guard = self.guard;
            self.journal
                .store_neighbours(path, call, |other| guard.is_ordinary(other));
        }
        let error = match self.journal.save(path, call, keep, &effect) {
            Ok(()) => {
                context.recorder.set_trouble(None);
                return Ok(());
            }
            Err(SaveError::Timeline(error)) => return Err(Stop::Wait(error)),
            Err(SaveError::Content(error)) => error,
        };
        let refuse =
            |cause: String| context.refuse(call, Access::write(path), Reason::Unsupported(cause));
        let Some(asker) = call else {
            return Err(refuse(error.to_string()));
        };
        let name = short_path(path, &context.policy.places.workspace);
        // A full store would otherwise ask for every file.
        let what = if error.kind() == std::io::ErrorKind::StorageFull {
            "files"
        } else {
            &name
        };
        let access = Access::Other {
            what: format!("change {what} with no way to undo it"),
        };
        let reason = Reason::Unsaveable(name, error.to_string());
        context.ask(context.question(asker, origin, access, reason, AskScope::NamedEffect))?;
        self.journal
            .save(path, call, Keep::IfPossible, &effect)
            .map_err(|error| refuse(error.to_string()))
    }

    /// Saves a free name that chiton itself is about to fill, as part of `call`.
    pub(in crate::gate) fn save_own(
        &mut self,
        origin: &Origin,
        path: &Path,
        edit: Edit,
        call: Option<CallId>,
    ) -> Option<()> {
        let intent = Intent {
            is_free: true,
            ..Intent::new(path, edit)
        };
        self.save(origin, &intent, call).ok()?;
        self.saved.push((path.into(), intent.effect()));
        Some(())
    }

    /// Deletes an admitted file, if it was saved to be moved. After a failure, admit it again as not movable.
    pub fn move_to_store(
        &mut self,
        path: &Path,
        folder: BorrowedFd,
        name: &OsStr,
    ) -> Option<std::io::Result<()>> {
        self.journal.move_to_store(path, (folder, name))
    }

    pub fn watch_folder(&mut self, folder: &Path) -> FolderWatch {
        self.journal.watch_folder(folder)
    }

    /// The paths below `folder` that have a write with no event yet, relative to it.
    pub fn unrecorded_in(&self, folder: &Path) -> Vec<PathBuf> {
        let paths = self.journal.unrecorded_in(folder);
        paths
            .filter_map(|path| Some(path.strip_prefix(folder).ok()?.into()))
            .collect()
    }

    /// Runs `rename` on an admitted folder. The names in `folder` are recorded afterwards.
    pub fn move_folder(
        &mut self,
        folder: FolderMove,
        rename: impl FnOnce() -> rustix::io::Result<()>,
    ) -> rustix::io::Result<()> {
        self.journal
            .save_move(&folder)
            .or(Err(rustix::io::Errno::NOSPC))?;
        rename()?;
        self.journal.moved(folder);
        Ok(())
    }

    /// Notes that the file at `path` is about to get another name.
    pub fn will_link(&self, inode: u64, path: &Path) {
        self.journal.links.note(inode, path);
    }

    /// The change was made, and its result is on disk.
    pub fn done(mut self) {
        for path in &self.temp {
            self.guard.temp.adopt(path);
        }
        let effects = std::mem::take(&mut self.saved);
        self.guard
            .secrets
            .unwatched(|| self.journal.changed(&effects));
    }

    /// The same, but `path` is as it was.
    pub fn done_but_for(mut self, path: &Path) {
        self.saved.retain(|(saved, _)| saved != path);
        self.journal.abandon(path);
        self.done();
    }

    /// Runs work in which chiton itself opens what was admitted.
    pub fn unwatched<T>(&self, work: impl FnOnce() -> T) -> T {
        self.guard.secrets.unwatched(work)
    }

    /// Runs `open`, which opens the admitted file behind `handle` for the agent to write.
    pub fn open_to_write<T>(
        &mut self,
        handle: BorrowedFd,
        open: impl FnOnce() -> rustix::io::Result<T>,
    ) -> rustix::io::Result<T> {
        let paths: Vec<_> = self.saved.iter().map(|(path, _)| path.clone()).collect();
        self.guard.secrets.unwatched(|| {
            if paths.is_empty() {
                open()
            } else {
                self.journal.open_existing(&paths, handle, open)
            }
        })
    }

    /// The admitted file has been made, and the agent is about to get it to write.
    pub fn made_to_write(&mut self, file: BorrowedFd) -> rustix::io::Result<()> {
        match self.saved.first() {
            Some((path, _)) => self.journal.opened_new(path, file),
            None => Ok(()),
        }
    }
}

impl Drop for TreeLock<'_> {
    fn drop(&mut self) {
        for (path, _) in &self.saved {
            self.journal.abandon(path);
        }
    }
}

fn how_to_keep(intent: &Intent, files: &FileRules) -> Keep {
    if files.is_unversioned(&intent.path) {
        // A move between a versioned and an unversioned path is kept at both ends, so that undo leaves no half.
        let crosses_over = match (&intent.from, &intent.to) {
            (Some(from), _) => {
                files.is_versioned(from) && crate::os::metadata(&intent.path).is_err()
            }
            (None, to) => to.as_ref().is_some_and(|to| files.is_versioned(to)),
        };
        return if crosses_over {
            Keep::IfPossible
        } else {
            Keep::Never
        };
    }
    match intent.edit {
        _ if intent.is_free => Keep::Nothing,
        Edit::Remove if intent.movable => Keep::ByMove,
        Edit::Content if intent.in_place => Keep::Synced,
        _ => Keep::Always,
    }
}

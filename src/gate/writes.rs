//! Changes to files: decided, saved, and then made, all under one lock.
//!
//! Every change to the file tree from inside the sandbox holds that lock, so a path that was
//! resolved under it means the same thing until the change is made.

use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::MutexGuard;

use super::asks::{APPROVING, Question, Reach};
use super::{Chore, Detail, Gate, Origin, Refusal, Ruling, State, Waiting};
use crate::changes::{Effect, Journal, Keep, SaveError, diff};
use crate::event::{Access, CallId, Mode};
use crate::policy::{CHANGES_A_FILE, Edit, OUTSIDE, Verdict, Zone, is_beneath};
use crate::sync::lock;

pub struct Intent<'a> {
    pub path: PathBuf,
    pub edit: Edit<'a>,
    /// Whether this makes a new, empty file.
    pub is_new: bool,
    /// Whether the file is opened to read as well.
    pub reads: bool,
    /// Whether the file itself changes, under every name that it has.
    pub in_place: bool,
    /// Whether the file can be deleted by `Tree::move_to_store`.
    pub movable: bool,
    /// Where the content comes from, in a rename.
    pub from: Option<PathBuf>,
    /// Where it goes.
    pub to: Option<PathBuf>,
}

impl<'a> Intent<'a> {
    pub fn new(path: &Path, edit: Edit<'a>) -> Self {
        Self {
            path: path.into(),
            edit,
            is_new: false,
            reads: false,
            in_place: false,
            movable: false,
            from: None,
            to: None,
        }
    }
}

impl Intent<'_> {
    fn effect(&self) -> Effect {
        match (self.edit, &self.from) {
            (Edit::Remove, _) => Effect::Removed,
            (Edit::Metadata, _) => Effect::Metadata,
            (Edit::Replace { .. }, _) => Effect::Replaced,
            (_, Some(from)) => Effect::MovedFrom(from.into()),
            _ if self.in_place || self.is_new => Effect::Rewritten,
            _ => Effect::Replaced,
        }
    }

    /// Whether it leaves what is there as it is. Git's drafts of objects start with `tmp_`.
    fn is_addition(&self) -> bool {
        let is_draft = self
            .path
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"tmp_"));
        is_draft
            || self.edit == Edit::Metadata && !self.in_place
            || self.path.symlink_metadata().is_err()
    }
}

/// The right to change the file tree. Dropping it before `done` says that nothing was changed.
pub struct Tree<'a> {
    gate: &'a Gate,
    journal: MutexGuard<'a, Journal>,
    saved: Vec<(PathBuf, Effect)>,
    temp: Vec<PathBuf>,
}

pub enum Admission<'a> {
    Go(Tree<'a>),
    /// The user has answered, and the tree may have changed meanwhile: resolve the paths again.
    Again,
}

/// What happens to the old state of a path.
enum Care {
    Temp,
    Untracked,
    Saved(Option<CallId>),
}

impl Gate {
    pub fn lock_tree(&self) -> Tree<'_> {
        let mut journal = lock(&self.journal);
        self.unwatched(|| journal.catch_up());
        Tree {
            gate: self,
            journal,
            saved: Vec::new(),
            temp: Vec::new(),
        }
    }

    /// `is_shared` is for a file that has another name outside the workspace.
    fn rule_on_write(
        &self,
        state: &mut State,
        origin: &Origin,
        intent: &Intent,
        is_shared: bool,
    ) -> Result<Care, Ruling> {
        let files = &self.policy.files;
        let path = intent.path.as_path();
        let access = Access::write(path);
        let owner = state.calls.owner(origin, &access);
        let pass_or = |ruling| {
            if matches!(ruling, Ruling::Pass) {
                Ok(())
            } else {
                Err(ruling)
            }
        };
        let zone = files.zone(path);
        let is_temp = self.is_temp(path);
        let is_probe =
            zone == Zone::Outside && !is_temp && files.is_quiet(path) && !origin.names(path);
        if is_probe && !self.is_allowed(state, owner, &access, false) {
            return Err(Ruling::Refuse(Refusal::Denied(OUTSIDE.into())));
        }
        // `touch` sets the times by name once its open has been refused.
        if intent.edit == Edit::Metadata
            && let Some(call) = state.calls.current(origin, &access)
            && let Some(reason) = state.calls[call].refused.get(&access)
            && !self.is_allowed(state, Some(call), &access, true)
        {
            return Err(Ruling::Refuse(Refusal::Denied(reason.clone())));
        }
        let by_rule = self.limiting_rule(&access).unwrap_or(Verdict::Allow);
        let rule_asks = match (
            self.within_walls(state, origin, &access, by_rule),
            files.unwritable(path, owner.is_some() || !origin.is_agent()),
        ) {
            (Verdict::Deny(reason), _) => return Err(state.refuse(owner, access, &reason)),
            (_, Some(reason)) => return Err(state.refuse(owner, access, reason)),
            (Verdict::Ask(reason), _) => Some(reason),
            _ => None,
        };
        // Under a new name, a secret could be read unasked.
        let is_read_guarded = |from: &&Path| {
            let read = Access::read(from);
            self.is_secret(from)
                || self.limiting_rule(&read).is_some()
                || self.policy.inherited.wall(&read).is_some()
        };
        if let Some(from) = intent
            .from
            .as_deref()
            .or(intent.reads.then_some(path))
            .filter(is_read_guarded)
        {
            pass_or(self.rule_on_read(state, origin, from, false))?;
        }
        // What a call leaves in a temp folder or a cache can be run later too.
        if (is_temp || zone == Zone::State)
            && intent.edit == Edit::Content
            && !self.is_own_business(origin, owner)
        {
            self.lineage
                .will_write(state.actor(owner, Some(origin)), path);
        }
        let is_unsaved_state = zone == Zone::State
            && (intent.edit == Edit::Folder
                || path.is_dir()
                || !self.policy.lineage.instructions.contains(path));
        if is_temp && rule_asks.is_none() {
            return Ok(Care::Temp);
        }
        let guard = match intent.from.as_deref().filter(|from| !self.is_temp(from)) {
            Some(from) => files.guard_arrival(from, path, intent.edit),
            None => files.guard(path, intent.edit),
        };
        let guard = guard.or_else(|| {
            is_shared.then(|| "it is a hard link, and changes outside the workspace too".into())
        });
        let is_housekeeping = self.is_own_business(origin, owner)
            && (files.is_housekeeping(path)
                || files.is_git_index(path) && !intent.in_place
                || files.is_git_object(path) && intent.is_addition());
        // The agent makes and removes the folders, and its git fills them.
        let tends_worktree = self.is_own_business(origin, owner)
            && (matches!(intent.edit, Edit::Folder | Edit::Remove)
                || state.calls.chore(origin) == Some(Chore::Own))
            && files.is_for_worktrees(path);
        match zone {
            _ if guard.is_some() && files.is_quiet(path) && self.is_own_business(origin, owner) => {
                return Err(state.refuse(
                    None,
                    access,
                    &format!("it is guarded, and {}", super::UNASKED),
                ));
            }
            _ if guard.is_some() || rule_asks.is_some() => {}
            Zone::State if is_unsaved_state => return Ok(Care::Untracked),
            Zone::Outside
                if intent.edit == Edit::Folder
                    && intent.from.is_none()
                    && files.leads_to_state(path) =>
            {
                return Ok(Care::Untracked);
            }
            // A checkout is where the work starts, and no part of it.
            Zone::Work if tends_worktree && intent.is_addition() => return Ok(Care::Untracked),
            Zone::Work if is_housekeeping || tends_worktree => return Ok(Care::Saved(None)),
            _ => {}
        }

        let call = self.call_for(state, origin, &access);
        let leads_to_allowed = || {
            let is_below = |held: &Access| matches!(held, Access::Write { path: held } if is_beneath(held, path));
            state.calls[call]
                .allowed
                .iter()
                .chain(&state.calls[call].shown)
                .any(is_below)
                || !self
                    .policy
                    .rules
                    .matching(|rule| rule.leads_through(path))
                    .is_empty()
        };
        let is_allowed = self.is_allowed(state, Some(call), &access, guard.is_some())
            || guard.is_none() && intent.edit == Edit::Folder && leads_to_allowed();
        let may_change = state.mode == Mode::Auto
            || state.calls[call].cleared
            || files.is_git_index(path)
            || zone == Zone::State;
        let asks = match (guard, rule_asks) {
            _ if is_allowed => None,
            (Some(reason), _) => Some((reason, Reach::NamedEffect)),
            (_, Some(reason)) => Some((reason, Reach::Effect)),
            _ if zone == Zone::Outside => Some((OUTSIDE.into(), Reach::Effect)),
            _ if may_change => None,
            // A shell that only opens a redirect has yet to show its command.
            _ if origin.branch.is_some() && !origin.judged => {
                Some((CHANGES_A_FILE.into(), Reach::Effect))
            }
            _ => Some((
                format!("{CHANGES_A_FILE}{APPROVING} lets this call change the workspace"),
                Reach::FirstChange,
            )),
        };
        if let Some((reason, reach)) = asks {
            let detail = match intent.edit {
                Edit::Replace { old, new } => {
                    Detail::Diff(String::from_utf8_lossy(&diff::hunks(old, new)).into())
                }
                Edit::Remove => Detail::Text("It is deleted or moved away.".into()),
                _ => Detail::None,
            };
            pass_or(self.ask_about_path(
                state,
                Question {
                    detail,
                    ..self.question(call, origin, access, reason, reach)
                },
            ))?;
        }
        Ok(if is_temp {
            Care::Temp
        } else if is_unsaved_state {
            Care::Untracked
        } else {
            Care::Saved(Some(call))
        })
    }
}

impl<'a> Tree<'a> {
    /// Decides every intent, and saves what they would overwrite.
    pub fn admit(
        mut self,
        origin: &Origin,
        intents: &[Intent],
        waiting: Waiting,
    ) -> Result<Admission<'a>, Refusal> {
        let gate = self.gate;
        match self.try_admit(origin, intents) {
            Err(Ruling::Pass) | Ok(()) => Ok(Admission::Go(self)),
            Err(ruling) => {
                drop(self);
                gate.follow(ruling, waiting).map(|_| Admission::Again)
            }
        }
    }

    fn try_admit(&mut self, origin: &Origin, intents: &[Intent]) -> Result<(), Ruling> {
        let gate = self.gate;
        let in_place = intents.iter().find(|intent| intent.in_place);
        let linked = in_place.filter(|intent| gate.is_versioned(&intent.path));
        let (names, are_all) = linked.map_or((Vec::new(), true), |intent| {
            self.journal.links.other_names(&intent.path)
        });
        let others = names.iter().zip(in_place.iter().cycle());
        let others: Vec<_> = others
            .map(|(path, intent)| Intent {
                reads: intent.reads,
                in_place: true,
                ..Intent::new(path, intent.edit)
            })
            .collect();
        let intents: Vec<_> = intents.iter().chain(&others).collect();
        let mut state = gate.state();
        let cares: Vec<Care> = intents
            .iter()
            .map(|intent| gate.rule_on_write(&mut state, origin, intent, !are_all))
            .collect::<Result<_, _>>()?;
        if gate.trouble().is_some() {
            gate.commit(&mut state)
                .map_err(|error| Ruling::Wait(error.cause))?;
        }
        drop(state);
        if intents
            .iter()
            .any(|intent| intent.is_new || intent.edit == Edit::Folder && intent.from.is_none())
        {
            gate.meter_new_name();
        }
        for (intent, care) in intents.iter().zip(cares) {
            match care {
                Care::Temp => self.temp.push(intent.path.clone()),
                Care::Untracked => {}
                Care::Saved(call) => {
                    gate.before_writing(&intent.path, intent.is_new);
                    gate.unwatched(|| self.save(origin, intent, call))?;
                    self.saved.push((intent.path.clone(), intent.effect()));
                }
            }
        }
        Ok(())
    }

    fn save(
        &mut self,
        origin: &Origin,
        intent: &Intent,
        call: Option<CallId>,
    ) -> Result<(), Ruling> {
        let gate = self.gate;
        let path = &intent.path;
        let refuse = |cause: String| gate.state().refuse(call, Access::write(path), &cause);
        let earlier = self.journal.take_earlier(path, call, &intent.effect());
        if !earlier.is_empty() {
            let mut state = gate.state();
            gate.note_records(&mut state, earlier);
            gate.commit(&mut state)
                .map_err(|error| Ruling::Wait(error.cause))?;
        }
        // A move between a versioned and an unversioned path is kept at both ends, so that undo leaves no half.
        let crosses_over = || match (&intent.from, &intent.to) {
            (Some(from), _) => gate.is_versioned(from) && path.symlink_metadata().is_err(),
            (_, to) => to.as_ref().is_some_and(|to| gate.is_versioned(to)),
        };
        let is_unversioned = gate.policy.files.is_unversioned(path);
        let keep = match intent.edit {
            _ if is_unversioned && crosses_over() => Keep::IfPossible,
            _ if is_unversioned => Keep::Never,
            Edit::Remove if intent.movable => Keep::ByMove,
            Edit::Content if intent.in_place => Keep::Synced,
            _ => Keep::Always,
        };
        let error = match self.journal.save(path, call, keep, &intent.effect()) {
            Ok(()) => {
                gate.set_trouble(None);
                return Ok(());
            }
            Err(SaveError::Timeline(error)) => return Err(Ruling::Wait(error.cause)),
            Err(SaveError::Content(error)) => error,
        };
        let Some(call) = call else {
            return Err(refuse(error.to_string()));
        };
        let name = crate::event::text::short_path(path, &gate.policy.places.workspace);
        // A full store would otherwise ask for every file.
        let what = if error.kind() == std::io::ErrorKind::StorageFull {
            "files"
        } else {
            &name
        };
        let access = Access::Other {
            what: format!("change {what} with no way to undo it"),
        };
        let question = gate.question(
            call,
            origin,
            access,
            format!("{name} cannot be saved: {error}"),
            Reach::NamedEffect,
        );
        let ruling = gate.state().ask(question);
        match ruling {
            Ruling::Pass => self
                .journal
                .save(path, Some(call), Keep::IfPossible, &intent.effect())
                .map_err(|error| refuse(error.to_string())),
            ruling => Err(ruling),
        }
    }

    /// Deletes an admitted file, if it was saved to be moved. After a failure, admit it again as not movable.
    pub fn move_to_store(
        &mut self,
        path: &Path,
        folder: BorrowedFd,
        name: &std::ffi::OsStr,
    ) -> Option<std::io::Result<()>> {
        self.journal.move_to_store(path, (folder, name))
    }

    /// Notes that the file at `path` is about to get another name.
    pub fn will_link(&self, inode: u64, path: &Path) {
        self.journal.links.note(inode, path);
    }

    /// The change was made, and its result is on disk.
    pub fn done(mut self) {
        for path in &self.temp {
            self.gate.temp.changed(path);
        }
        let effects = std::mem::take(&mut self.saved);
        self.gate.unwatched(|| self.journal.changed(&effects));
    }

    /// The same, but `path` is as it was.
    pub fn done_but_for(mut self, path: &Path) {
        self.saved.retain(|(saved, _)| saved != path);
        self.journal.abandon(path);
        self.done();
    }

    /// Runs work in which chiton itself opens what was admitted.
    pub fn unwatched<T>(&self, work: impl FnOnce() -> T) -> T {
        self.gate.unwatched(work)
    }

    /// Runs `open`, which opens the admitted file behind `handle` for the agent to write.
    pub fn open_to_write<T>(
        &mut self,
        handle: BorrowedFd,
        open: impl FnOnce() -> rustix::io::Result<T>,
    ) -> rustix::io::Result<T> {
        let paths: Vec<_> = self.saved.iter().map(|(path, _)| path.clone()).collect();
        self.gate.unwatched(|| {
            if paths.is_empty() {
                open()
            } else {
                self.journal.open_existing(&paths, handle, open)
            }
        })
    }

    /// The admitted file has been made, and the agent is about to get it to write.
    pub fn made_to_write(&mut self, file: BorrowedFd) -> rustix::io::Result<()> {
        self.saved
            .first()
            .map_or(Ok(()), |(path, _)| self.journal.opened_new(path, file))
    }
}

impl Drop for Tree<'_> {
    fn drop(&mut self) {
        for (path, _) in &self.saved {
            self.journal.abandon(path);
        }
    }
}

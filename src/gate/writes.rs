//! Changes to files: decided, saved, and then made, all under one lock.
//!
//! Every change to the file tree from inside the sandbox holds that lock, so a path that was
//! resolved under it means the same thing until the change is made.

use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::MutexGuard;

use super::asks::Question;
use super::{Detail, Gate, Origin, Refusal, Ruling, State, Waiting};
use crate::changes::{Journal, Keep, diff};
use crate::event::{Access, Body, CallId, Mode};
use crate::policy::{Edit, Zone, is_beneath};
use crate::sync::lock;

pub(super) const OUTSIDE: &str = "it is outside the workspace";

pub struct Intent<'a> {
    pub path: PathBuf,
    pub edit: Edit<'a>,
    /// Whether this makes a new, empty file.
    pub is_new: bool,
    /// Whether the file is opened to read as well.
    pub reads: bool,
    /// Whether the file itself changes, under every name that it has.
    pub in_place: bool,
    /// Where the content comes from, in a rename.
    pub from: Option<PathBuf>,
}

impl<'a> Intent<'a> {
    pub fn new(path: &Path, edit: Edit<'a>) -> Self {
        Self { path: path.into(), edit, is_new: false, reads: false, in_place: false, from: None }
    }
}

/// The right to change the file tree.
pub struct Tree<'a> {
    gate: &'a Gate,
    journal: MutexGuard<'a, Journal>,
    saved: Vec<PathBuf>,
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
        self.unwatched(|| journal.notice_closes());
        Tree { gate: self, journal, saved: Vec::new(), temp: Vec::new() }
    }

    /// `is_shared` is for a file that has another name outside the workspace.
    fn rule_on_write(
        &self,
        state: &mut State,
        origin: &Origin,
        intent: &Intent,
        is_shared: bool,
    ) -> Result<Care, Ruling> {
        let (files, path) = (&self.policy.files, intent.path.as_path());
        let access = Access::write(path);
        let owner = state.calls.owner(origin, &access);
        let pass_or = |ruling| if matches!(ruling, Ruling::Pass) { Ok(()) } else { Err(ruling) };
        let zone = files.zone(path);
        let is_temp = self.is_temp(path);
        let is_probe = zone == Zone::Outside && !is_temp && files.is_quiet(path) && !origin.names(path);
        if is_probe && !state.is_covered(owner, &access) {
            return Err(Ruling::Refuse(Refusal::Denied(OUTSIDE.into())));
        }
        if let Some(reason) = files.forbidden(path, owner.is_some() || origin.branch.is_some()) {
            return Err(state.refuse(owner, access, reason));
        }
        // Under a new name, a secret could be read unasked.
        if let Some(from) =
            intent.from.as_deref().or(intent.reads.then_some(path)).filter(|from| self.is_secret(from))
        {
            pass_or(self.rule_on_read(state, origin, from, false))?;
        }
        if is_temp {
            return Ok(Care::Temp);
        }
        let guard = match intent.from.as_deref().filter(|from| !self.is_temp(from)) {
            Some(from) => files.guard_arrival(from, path, intent.edit),
            None => files.guard(path, intent.edit),
        };
        let guard = guard
            .or_else(|| is_shared.then(|| "it is a hard link, and changes outside the workspace too".into()));
        let is_housekeeping = owner.is_none()
            && (files.is_housekeeping(path) || files.is_git_index(path) && self.has_adapter());
        match zone {
            Zone::State if guard.is_none() => return Ok(Care::Untracked),
            Zone::Work if guard.is_none() && is_housekeeping => return Ok(Care::Saved(None)),
            _ => {}
        }

        let call = self.call_for(state, origin, &access);
        let leads_to_allowed =
            |held: &Access| matches!(held, Access::Write { path: held } if is_beneath(held, path));
        let is_covered = state.is_covered(Some(call), &access)
            || intent.edit == Edit::Folder
                && state.grants.iter().chain(&state.calls[call].allowed).any(leads_to_allowed);
        let may_change = state.mode == Mode::Auto || state.calls[call].cleared || files.is_git_index(path);
        let (reason, clears) = match guard {
            Some(reason) => (Some(reason), false),
            None if is_covered => (None, false),
            None if zone == Zone::Outside => (Some(OUTSIDE.into()), false),
            None if may_change => (None, false),
            // A shell that only opens a redirect has yet to show its command.
            None if origin.branch.is_some() && !origin.judged => (Some("it changes a file".into()), false),
            None => (Some("it changes a file; approving lets this call change the workspace".into()), true),
        };
        if let Some(reason) = reason {
            let detail = match intent.edit {
                Edit::Replace { old, new } => {
                    Detail::Diff(String::from_utf8_lossy(&diff::hunks(old, new)).into())
                }
                Edit::Remove => Detail::Text("It is deleted or moved away.".into()),
                _ => Detail::None,
            };
            pass_or(state.ask(Question { detail, clears, ..Question::about_effect(call, access, reason) }))?;
        }
        Ok(if zone == Zone::State { Care::Untracked } else { Care::Saved(Some(call)) })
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
            Err(Ruling::Refuse(refusal)) => Err(refusal),
            Err(Ruling::Ask(question)) => {
                drop(self);
                gate.hold(*question, waiting).map(|()| Admission::Again)
            }
        }
    }

    fn try_admit(&mut self, origin: &Origin, intents: &[Intent]) -> Result<(), Ruling> {
        let gate = self.gate;
        let in_place = intents.iter().find(|intent| intent.in_place);
        let names = in_place.map_or(Some(Vec::new()), |intent| gate.other_names(&intent.path));
        let others = names.iter().flatten().zip(in_place.iter().cycle());
        let others: Vec<_> = others
            .map(|(path, intent)| Intent { reads: intent.reads, ..Intent::new(path, intent.edit) })
            .collect();
        let intents: Vec<_> = intents.iter().chain(&others).collect();
        let mut state = gate.state();
        let cares: Vec<Care> = intents
            .iter()
            .map(|intent| gate.rule_on_write(&mut state, origin, intent, names.is_none()))
            .collect::<Result<_, _>>()?;
        drop(state);
        for (intent, care) in intents.iter().zip(cares) {
            match care {
                Care::Temp => self.temp.push(intent.path.clone()),
                Care::Untracked => {}
                Care::Saved(call) => {
                    gate.before_writing(&intent.path, intent.is_new);
                    gate.unwatched(|| self.save(&intent.path, call))?;
                    self.saved.push(intent.path.clone());
                }
            }
        }
        Ok(())
    }

    fn save(&mut self, path: &Path, call: Option<CallId>) -> Result<(), Ruling> {
        let gate = self.gate;
        let refuse =
            |error: crate::error::Error| gate.state().refuse(call, Access::write(path), &error.cause);
        if let Some((earlier, change)) = self.journal.take_foreign(path, call) {
            gate.record(earlier, Body::Write(change)).map_err(refuse)?;
        }
        let keep = if gate.policy.files.is_unversioned(path) { Keep::Never } else { Keep::Always };
        let Err(error) = self.journal.save(path, call, keep) else { return Ok(()) };
        let Some(call) = call else { return Err(refuse(error)) };
        let name = crate::event::text::short_path(path, &gate.policy.places.workspace);
        let access = Access::Other { what: format!("change {name} with no way to undo it") };
        let question =
            Question::about_effect(call, access, format!("its content cannot be saved: {}", error.cause));
        let ruling = gate.state().ask(question);
        match ruling {
            Ruling::Pass => self.journal.save(path, Some(call), Keep::IfPossible).map_err(refuse),
            ruling => Err(ruling),
        }
    }

    /// The change was made, and its result is on disk.
    pub fn done(mut self) {
        self.temp.iter().for_each(|path| self.gate.temp.changed(path));
        self.gate.unwatched(|| self.saved.iter().for_each(|path| self.journal.changed(path)));
    }

    /// Runs the open of a file that was admitted.
    pub fn open<T>(&self, open: impl FnOnce() -> T) -> T {
        self.gate.unwatched(open)
    }

    /// What was admitted is now open for writing, so its result is yet to come.
    pub fn opened(&mut self, file: BorrowedFd) {
        self.journal.opened(&std::mem::take(&mut self.saved), file);
    }

    /// A file that is still being written has arrived at `path`.
    pub fn arrived_open(&mut self, path: &Path, file: BorrowedFd) {
        self.saved.retain(|saved| saved != path);
        self.journal.opened(&[path.into()], file);
    }

    pub fn moved(&mut self, moves: &[(&Path, &Path)]) {
        self.journal.moved(moves);
    }
}

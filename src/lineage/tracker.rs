//! Follows one session: the untrusted input that it took in, and the planted files that it ran.
//!
//! Only a run is looked up at once. Reads and writes wait in a queue for `catch_up`.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use jiff::Timestamp;

use super::content::{self, Glance, glance, record_of};
use super::recorder::{Job, Recorder};
use crate::error::Result;
use crate::event::{BlobId, CallId, Change, Finding, SessionId, redact};
use crate::os::file_clock;
use crate::policy::Policy;
use crate::seen::Seen;
use crate::sync::lock;
use crate::timeline::{Author, Input, Store, Writing};

/// The first half of these stay, and the later ones give way to newer.
const MAX_INPUTS: usize = 16;
const MAX_SOURCE_CHARS: usize = 200;
/// Of the files that each table below remembers. Beyond it, a read goes unlisted and a run is looked up again.
const MAX_FILES: usize = 100_000;

/// Who does something.
#[derive(Debug, Clone)]
pub struct Actor {
    pub call: Option<CallId>,
    pub summary: Arc<str>,
    pub is_uncertain: bool,
}

/// A file that another session wrote after untrusted input, and that this one has met.
#[derive(Debug, Clone)]
pub struct Planted {
    pub path: PathBuf,
    pub writing: Writing,
    /// None stands for every call, as all descend from the launched command.
    pub(super) call: Option<CallId>,
    pub(super) was_run: bool,
}

#[derive(Default)]
pub(super) struct Memory {
    /// What the model may have seen.
    pub inputs: Vec<(Input, Timestamp)>,
    /// For each call, the first download or dependency that only its programs saw.
    pub unseen_inputs: HashMap<Option<CallId>, (Input, Timestamp)>,
    pub met: Vec<Planted>,
    jobs: Vec<Job>,
    /// Writes whose end nothing reports, as in a temp folder.
    unwatched: HashMap<PathBuf, Actor>,
    used: Seen,
    /// Files that were run when the record of their last write may not have been made yet.
    fresh: HashSet<(Option<CallId>, PathBuf)>,
    running_input: HashSet<Option<CallId>>,
    identities: HashMap<PathBuf, (Glance, (BlobId, u64))>,
}

pub struct Tracker {
    pub(super) store: Arc<Store>,
    pub(super) session: SessionId,
    pub(super) began: Timestamp,
    pub(super) memory: Mutex<Memory>,
    recorder: Mutex<Recorder>,
}

impl Tracker {
    pub fn new(store: Arc<Store>, session: SessionId) -> Self {
        Self {
            store,
            session,
            began: file_clock(),
            memory: Mutex::default(),
            recorder: Mutex::default(),
        }
    }

    /// `is_seen` says whether the model may have seen it. If not, it bears only on its own call.
    pub fn take_in(&self, input: Input, is_seen: bool) {
        if is_seen {
            return self.take_in_since(input, file_clock());
        }
        lock(&self.memory)
            .unseen_inputs
            .entry(input.call)
            .or_insert_with(|| (abridged(input), file_clock()));
    }

    pub(super) fn take_in_since(&self, input: Input, time: Timestamp) {
        let input = abridged(input);
        let inputs = &mut lock(&self.memory).inputs;
        if !inputs.iter().any(|(known, _)| *known == input) {
            if inputs.len() == MAX_INPUTS {
                inputs.remove(MAX_INPUTS / 2);
            }
            inputs.push((input, time));
        }
    }

    /// Gives a fetch from `host` its URL, where the proxy has seen one.
    pub fn name_input(&self, call: Option<CallId>, host: &str, url: &str) {
        for (input, _) in lock(&self.memory)
            .inputs
            .iter_mut()
            .filter(|(input, _)| input.call == call)
        {
            if input.source == host {
                input.source = fit_to_keep(url);
            }
        }
    }

    pub fn wrote(&self, actor: Actor, change: &Change) {
        if change.git_folder().is_none() {
            lock(&self.memory).jobs.push(Job::Write(
                actor,
                change.path.0.clone(),
                Some(change.clone()),
            ));
        }
    }

    /// For a write that the journal does not follow. Its result is read at `end_writes`.
    pub fn will_write(&self, actor: Actor, path: &Path) {
        let unwatched = &mut lock(&self.memory).unwatched;
        if unwatched.len() < MAX_FILES {
            unwatched.insert(path.into(), actor);
        }
    }

    pub fn end_writes(&self) {
        let memory = &mut *lock(&self.memory);
        memory.jobs.extend(
            memory
                .unwatched
                .drain()
                .map(|(path, actor)| Job::Write(actor, path, None)),
        );
    }

    /// Notes a read or a run, which bears on `call`, or with none on all. True if a planted file may now be running.
    pub fn used(
        &self,
        actor: Actor,
        call: Option<CallId>,
        path: &Path,
        is_run: bool,
        policy: &Policy,
    ) -> Result<bool> {
        let mut memory = lock(&self.memory);
        if memory.used.is_new((actor.call, path.as_os_str(), is_run))
            && memory.jobs.len() < MAX_FILES
        {
            memory.jobs.push(Job::Use {
                actor,
                path: path.into(),
                is_run,
                time: file_clock(),
            });
        }
        let may_be_run = !is_run
            && [call, None]
                .iter()
                .any(|call| memory.running_input.contains(call));
        drop(memory);
        let Some(about) = is_run.then(|| glance(path)).flatten() else {
            return Ok(may_be_run);
        };
        let is_fresh = about.1 >= self.began;
        if is_fresh && lock(&self.memory).fresh.len() < MAX_FILES {
            lock(&self.memory).fresh.insert((call, path.into()));
        }
        let found = self.look_up(path, about, policy)?;
        Ok(found.is_some_and(|writing| self.meet(call, path, writing, true)) || is_fresh)
    }

    /// From now on, whatever this call reads counts as run.
    pub fn runs_its_input(&self, call: Option<CallId>) {
        lock(&self.memory).running_input.insert(call);
    }

    /// The record of what a file holds, if that was planted and the user has not cleared it.
    pub(super) fn look_up(
        &self,
        path: &Path,
        about: Glance,
        policy: &Policy,
    ) -> Result<Option<Writing>> {
        // To open a secret would look like a raced read of the agent's.
        if !self.store.is_any_planted_of_size(about.0)? || policy.files.has_secret_name(path) {
            return Ok(None);
        }
        let known = lock(&self.memory)
            .identities
            .get(path)
            .filter(|(then, _)| *then == about)
            .cloned();
        let Some(identity) = known
            .map(|(_, identity)| identity)
            .or_else(|| content::identify(path))
        else {
            return Ok(None);
        };
        let mut memory = lock(&self.memory);
        if memory.identities.len() < MAX_FILES {
            memory
                .identities
                .insert(path.into(), (about, identity.clone()));
        }
        drop(memory);
        // Every project has the same copies of its dependencies.
        let is_its_own =
            |found: &Writing| *found.path == *path || !policy.lineage.dependencies.contains(path);
        self.if_planted(record_of(&self.store, path, &identity, |_| false)?.filter(is_its_own))
    }

    pub(super) fn if_planted(&self, writing: Option<Writing>) -> Result<Option<Writing>> {
        let Some(writing) = writing.filter(|writing| writing.planted_in.is_some()) else {
            return Ok(None);
        };
        Ok((!self.store.is_cleared(&writing.hash)?).then_some(writing))
    }

    /// False if this session planted it, which is no news.
    pub(super) fn meet(
        &self,
        call: Option<CallId>,
        path: &Path,
        writing: Writing,
        was_run: bool,
    ) -> bool {
        const MAX_MET: usize = 4096;
        let is_foreign = writing.planted_in.as_ref() != Some(&self.session);
        let met = &mut lock(&self.memory).met;
        let is_known = met
            .iter()
            .any(|met| (met.call, met.writing.id, met.was_run) == (call, writing.id, was_run));
        let has_room = met.len() < MAX_MET
            || was_run && !met.iter().any(|met| met.call == call && met.was_run);
        met.extend((is_foreign && !is_known && has_room).then(|| Planted {
            path: path.into(),
            writing,
            call,
            was_run,
        }));
        is_foreign
    }

    /// Whether `planted_in` needs the writes that are under way to be reported first.
    pub fn has_run_fresh_files(&self) -> bool {
        !lock(&self.memory).fresh.is_empty()
    }

    /// Works off the queue, and returns the findings on what was written.
    pub fn catch_up(&self, policy: &Policy) -> Result<Vec<(Option<CallId>, Finding)>> {
        let mut recorder = lock(&self.recorder);
        let jobs = std::mem::take(&mut lock(&self.memory).jobs);
        recorder
            .work_off(&jobs, self, policy)
            .inspect_err(|_| drop(lock(&self.memory).jobs.splice(..0, jobs)))
    }

    /// Looks again at the files that were run just after they were written. `record` brings their records up to date.
    pub fn review_fresh_runs(&self, record: impl FnOnce() -> Result<()>) -> Result<()> {
        let fresh = lock(&self.memory).fresh.clone();
        record()?;
        for run @ (call, path) in &fresh {
            let written_here = self
                .store
                .writing_at(path, None)?
                .filter(|found| found.author.session == self.session);
            self.if_planted(written_here)?
                .map(|writing| self.meet(*call, path, writing, true));
            lock(&self.memory).fresh.remove(run);
        }
        Ok(())
    }

    /// The planted files that this call has run, and that the user has not cleared.
    pub fn planted_in(&self, call: Option<CallId>) -> Vec<Planted> {
        let memory = lock(&self.memory);
        let applies = |met: &&Planted| {
            let is_piped = || {
                memory.running_input.contains(&None)
                    || met.call == call && memory.running_input.contains(&call)
            };
            met.was_run && [call, None].contains(&met.call) || !met.was_run && is_piped()
        };
        memory.met.iter().filter(applies).cloned().collect()
    }

    /// Remembers the user's yes for this content, and for what it was made from.
    pub fn clear(&self, files: &[Planted]) -> Result<()> {
        let ancestors = files
            .iter()
            .map(|file| super::Chain::from(&self.store, file.writing.clone()));
        let chains = ancestors.collect::<Result<Vec<_>>>()?;
        let hashes: Vec<_> = chains
            .iter()
            .flat_map(|chain| &chain.0)
            .map(|writing| &writing.hash)
            .collect();
        lock(&self.memory)
            .met
            .retain(|met| !hashes.contains(&&met.writing.hash));
        self.store.clear_content(&hashes)
    }

    pub(super) fn author(&self, actor: &Actor, inputs: Vec<Input>) -> Author {
        Author {
            session: self.session.clone(),
            call: actor.call,
            summary: fit_to_keep(&actor.summary),
            inputs,
            uncertain: actor.is_uncertain,
        }
    }
}

fn fit_to_keep(text: &str) -> String {
    redact(text).chars().take(MAX_SOURCE_CHARS).collect()
}

fn abridged(input: Input) -> Input {
    Input {
        source: fit_to_keep(&input.source),
        ..input
    }
}

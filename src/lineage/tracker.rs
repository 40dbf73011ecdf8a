//! Follows one session: the untrusted input that it took in, and the planted files that it ran.
//!
//! Only a run is looked up at once. Reads and writes wait in a queue for `catch_up`.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::content::FileStat;
use super::exposure::{Actor, Exposure, MAX_FILES, Planted};
use super::indexer::{Indexer, Job};
use crate::error::Result;
use crate::event::{CallId, Change, Finding, SessionId};
use crate::os::file_clock;
use crate::policy::Policy;
use crate::policy::readers::source_of;
use crate::seen::Seen;
use crate::sync::lock;
use crate::timeline::{Input, Store};

const MAX_QUEUED_WRITES: usize = 16_384;

#[derive(Default)]
struct Backlog {
    jobs: Vec<Job>,
    /// How many of them `wrote` has queued.
    writes: usize,
    /// Writes whose end nothing reports, as in a temp folder.
    unwatched: HashMap<PathBuf, Actor>,
    /// The reads and runs that have been queued once already.
    used: Seen,
    /// Files that were run when the record of their last write may not have been made yet.
    fresh: HashSet<(Option<CallId>, PathBuf)>,
}

impl Backlog {
    /// Whether this is bytecode of a source that the call has run. The source's lineage then stands for it.
    fn has_compiled(&self, call: Option<CallId>, path: &Path) -> bool {
        // The launched command reads as part of no call.
        let has_run = |source: PathBuf| {
            [call, None]
                .iter()
                .any(|call| self.used.contains((*call, source.as_os_str(), true)))
        };
        source_of(path).is_some_and(has_run)
    }
}

pub struct Tracker {
    exposure: Exposure,
    backlog: Mutex<Backlog>,
    indexer: Mutex<Indexer>,
}

impl Tracker {
    pub fn new(store: Arc<Store>, session: SessionId) -> Self {
        Self {
            exposure: Exposure::new(store, session),
            backlog: Mutex::default(),
            indexer: Mutex::default(),
        }
    }

    /// Notes untrusted input. `is_seen` says whether the model may have seen it. If not, it bears only on its own call.
    pub fn take_in(&self, input: Input, is_seen: bool) {
        self.exposure.take_in(input, is_seen);
    }

    /// The untrusted input that the model may have seen.
    pub fn seen_inputs(&self) -> Vec<Input> {
        self.exposure.seen_inputs()
    }

    /// Gives a fetch from `host` its URL, where the proxy has seen one.
    pub fn name_input(&self, call: Option<CallId>, host: &str, url: &str) {
        self.exposure.name_input(call, host, url);
    }

    /// From now on, whatever this call reads counts as run.
    pub fn runs_its_input(&self, call: Option<CallId>) {
        self.exposure.runs_its_input(call);
    }

    /// The planted files that this call has run, and that the user has not cleared.
    pub fn planted_in(&self, call: Option<CallId>) -> Vec<Planted> {
        self.exposure.planted_in(call)
    }

    /// Remembers the user's yes for this content, and for what it was made from.
    pub fn clear(&self, files: &[Planted]) -> Result<()> {
        self.exposure.clear(files)
    }

    pub fn wrote(&self, actor: Actor, change: &Change) {
        if change.git_folder().is_none() {
            let mut backlog = lock(&self.backlog);
            if backlog.has_compiled(actor.call, &change.path) {
                return;
            }
            backlog.writes += 1;
            backlog.jobs.push(Job::Write(
                actor,
                change.path.0.clone(),
                Some(change.clone()),
            ));
        }
    }

    /// For a write that the journal does not follow. Its result is read at `end_writes`.
    pub fn will_write(&self, actor: Actor, path: &Path) {
        let mut backlog = lock(&self.backlog);
        if backlog.unwatched.len() < MAX_FILES && !backlog.has_compiled(actor.call, path) {
            backlog.unwatched.insert(path.into(), actor);
        }
    }

    pub fn end_writes(&self) {
        let backlog = &mut *lock(&self.backlog);
        backlog.jobs.extend(
            backlog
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
        let mut backlog = lock(&self.backlog);
        if backlog.used.is_new((actor.call, path.as_os_str(), is_run))
            && backlog.jobs.len() < MAX_FILES
        {
            backlog.jobs.push(Job::Use {
                actor,
                path: path.into(),
                is_run,
                time: file_clock(),
            });
        }
        drop(backlog);
        if !is_run {
            return Ok(self.exposure.is_running_its_input(call));
        }
        let Some(stat) = FileStat::at(path) else {
            return Ok(false);
        };
        let is_fresh = stat.changed >= self.exposure.began;
        if is_fresh {
            let fresh = &mut lock(&self.backlog).fresh;
            if fresh.len() < MAX_FILES {
                fresh.insert((call, path.into()));
            }
        }
        let is_planted = match self.exposure.look_up(path, stat, policy)? {
            Some(provenance) => self.exposure.encounter(call, path, provenance, true),
            None => false,
        };
        Ok(is_planted || is_fresh)
    }

    /// Whether `planted_in` needs the queued reads to be looked up first.
    pub fn is_any_input_run(&self) -> bool {
        self.exposure.is_any_input_run()
    }

    /// Whether so many writes are queued that further ones should wait.
    pub fn is_behind(&self) -> bool {
        lock(&self.backlog).writes > MAX_QUEUED_WRITES
    }

    /// Whether `planted_in` needs the writes that are under way to be reported first.
    pub fn has_run_fresh_files(&self) -> bool {
        !lock(&self.backlog).fresh.is_empty()
    }

    /// Processes the queue. `note` gets each finding before any other caller returns, so a session's end misses none.
    pub fn catch_up(
        &self,
        policy: &Policy,
        mut note: impl FnMut(Option<CallId>, Finding),
    ) -> Result<()> {
        let mut indexer = lock(&self.indexer);
        let mut backlog = lock(&self.backlog);
        let jobs = std::mem::take(&mut backlog.jobs);
        let writes = std::mem::take(&mut backlog.writes);
        drop(backlog);
        let findings = indexer.process(&jobs, &self.exposure, policy);
        if findings.is_err() {
            // They are tried again, ahead of any that have come since.
            let mut backlog = lock(&self.backlog);
            backlog.jobs.splice(..0, jobs);
            backlog.writes += writes;
        }
        for (call, finding) in findings? {
            note(call, finding);
        }
        Ok(())
    }

    /// Looks again at the files that were run just after they were written. `record` brings their records up to date.
    pub fn review_fresh_runs(&self, record: impl FnOnce() -> Result<()>) -> Result<()> {
        let fresh = lock(&self.backlog).fresh.clone();
        record()?;
        for run @ (call, path) in &fresh {
            let written_here = self
                .exposure
                .store
                .provenance()
                .latest_at(path, None)?
                .filter(|found| found.author.session == self.exposure.session);
            if let Some(provenance) = self.exposure.if_planted(written_here)? {
                self.exposure.encounter(*call, path, provenance, true);
            }
            lock(&self.backlog).fresh.remove(run);
        }
        Ok(())
    }
}

//! Secret files in the workspace, and whether one was opened behind the gate's back.
//!
//! The kernel lets the agent read its whole workspace, and a process can change a path after the
//! gate has looked at it. So each secret is also watched.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::classifier::Classifier;
use crate::error::Result;
use crate::event::text::short_path;
use crate::event::{Body, Finding, Severity};
use crate::gate::context::Context;
use crate::gate::taint::Taint;
use crate::os::{FileEvent, Watched, Watches};
use crate::sync::lock;

const MAX_SCANNED_AT_START: usize = 4096;
const MAX_SCANNED: usize = 200_000;
/// inotify does not say who opened a file. An open counts as the agent's this soon after a read of its own.
const SUSPECT_FOR: Duration = Duration::from_millis(500);

pub struct Secrets {
    context: Arc<Context>,
    taint: Arc<Taint>,
    pub opens: Watches,
    /// Whether chiton itself may now open a secret, to save or restore it.
    is_in_journal: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    classifier: Classifier,
    watched: HashMap<i32, PathBuf>,
    /// Secrets that the user let the agent read, or that have been reported.
    released: HashSet<PathBuf>,
    last_read: Option<Instant>,
}

impl Secrets {
    pub fn new(context: Arc<Context>, taint: Arc<Taint>) -> Result<Self> {
        Ok(Self {
            context,
            taint,
            opens: Watches::new()?,
            is_in_journal: AtomicBool::new(false),
            state: Mutex::default(),
        })
    }

    pub fn is_secret(&self, path: &Path) -> bool {
        let files = &self.context.policy.files;
        let is_secret =
            files.has_secret_name(path) && lock(&self.state).classifier.is_secret(path, files);
        if is_secret {
            self.watch(path);
        }
        is_secret
    }

    fn watch(&self, path: &Path) {
        let mut state = lock(&self.state);
        if let Ok(watch) = self.opens.add(path, Watched::Opens) {
            state.watched.insert(watch, path.into());
        }
    }

    /// The agent may read this file, so an open of it is no finding.
    pub fn release(&self, path: &Path) {
        let mut state = lock(&self.state);
        if state.watched.values().any(|watched| watched == path) {
            state.released.insert(path.into());
        }
    }

    /// Finds the secrets at the top of the workspace at once, and the deeper ones in the background.
    pub fn watch_all(self: Arc<Self>) {
        let mut folders = VecDeque::new();
        self.watch_in(
            &self.context.policy.places.workspace,
            &mut folders,
            MAX_SCANNED_AT_START,
        );
        std::thread::spawn(move || {
            let mut scanned = 0;
            while let Some(folder) = folders.pop_front().filter(|_| scanned < MAX_SCANNED) {
                scanned += self.watch_in(&folder, &mut folders, MAX_SCANNED);
            }
        });
    }

    /// Returns how many entries it looked at.
    fn watch_in(&self, folder: &Path, deeper: &mut VecDeque<PathBuf>, limit: usize) -> usize {
        let files = &self.context.policy.files;
        let mut scanned = 0;
        for entry in folder
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .take(limit)
        {
            let path = entry.path();
            scanned += 1;
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                if !files.is_never_secret(&path) {
                    deeper.push_back(path);
                }
            } else if files.forbidden(&path, true).is_some() {
                self.watch(&path);
            } else {
                self.is_secret(&path);
            }
        }
        scanned
    }

    pub fn before_writing(&self, path: &Path, is_new: bool) {
        let files = &self.context.policy.files;
        let bears_on_others = lock(&self.state)
            .classifier
            .before_writing(path, is_new, files);
        if !bears_on_others && self.is_secret(path) {
            self.is_in_journal.store(true, Ordering::Relaxed);
        }
    }

    /// The kernel is about to open a path that the gate passed, and that the process may have changed since.
    pub fn read_left_to_kernel(&self) {
        lock(&self.state).last_read = Some(Instant::now());
    }

    /// Runs work in which chiton itself may open a secret.
    pub fn unwatched<T>(&self, work: impl FnOnce() -> T) -> T {
        if !self.is_in_journal.load(Ordering::Relaxed) {
            return work();
        }
        self.as_chitons_own(work)
    }

    pub(in crate::gate) fn as_chitons_own<T>(&self, work: impl FnOnce() -> T) -> T {
        self.report_raced_reads();
        let result = work();
        self.opens.take();
        result
    }

    pub fn report_raced_reads(&self) {
        for event in self.opens.take() {
            if event.kind == FileEvent::Open
                && let Some(path) = self.take_suspect(event.watch)
            {
                self.report(&path);
            }
        }
    }

    /// The file behind `watch`, if the agent may just have opened it and that is news.
    fn take_suspect(&self, watch: i32) -> Option<PathBuf> {
        let mut state = lock(&self.state);
        let path = state.watched.get(&watch)?.clone();
        let is_suspect = state
            .last_read
            .is_some_and(|time| time.elapsed() < SUSPECT_FOR);
        (is_suspect && state.released.insert(path.clone())).then_some(path)
    }

    fn report(&self, path: &Path) {
        self.taint.secret_was_read(path);
        let name = short_path(path, &self.context.policy.places.workspace);
        let detail = format!(
            "{name} was opened without approval: by a raced read, unless a program of yours opened it"
        );
        let evidence = format!(
            "the kernel reported an open of {name} within {SUSPECT_FOR:?} of a read by the agent"
        );
        let finding = Finding::new("raced-secret-read", Severity::High, detail, vec![evidence]);
        // If it cannot be stored now, the next commit tries again.
        let _ = self.context.recorder.record(None, Body::Finding(finding));
    }
}

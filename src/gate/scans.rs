//! For the back ends that see no write: gives each change that a scan finds to the call that most likely made it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::hooks::Hooks;
use super::{Classifier, Gate, State};
use crate::changes::scan::{Hints, Interest, Scanner, summary};
use crate::error::{Context, Result};
use crate::event::text::{quote, short_path};
use crate::event::{Access, Body, CallId, Change, FilePath, FileState, Finding, Severity};
use crate::policy::{Edit, Policy, Zone};
use crate::sync::lock;
use crate::timeline::Store;

/// With no hook to say so, a pause this long ends a call.
const QUIET: Duration = Duration::from_millis(400);
const MAX_LISTED: usize = 1000;
const MAX_VETTED_BYTES: u64 = 64 << 20;

pub struct Scans {
    scanner: Scanner,
    hints: Hints,
    /// The unversioned folders that have been met.
    skipped: Arc<std::sync::Mutex<Vec<FilePath>>>,
}

impl Scans {
    /// Takes the baseline.
    pub fn begin(
        policy: &Policy,
        store: &Store,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Self> {
        let files = policy.files.clone();
        let instructions = policy.lineage.instructions.clone();
        let skipped = Arc::<std::sync::Mutex<Vec<FilePath>>>::default();
        let met = skipped.clone();
        let cache = policy.places.cache.clone();
        let interest = move |path: &Path| match files.zone(path) {
            _ if files.forbidden(path, false).is_some() || path.starts_with(&cache) => {
                Interest::None
            }
            Zone::State if files.is_vetted(path) || instructions.contains(path) => Interest::Kept,
            Zone::State => Interest::Passage,
            _ if files.is_unversioned(path) => {
                let mut met = lock(&met);
                let is_new =
                    met.len() < MAX_LISTED && !met.iter().any(|top| path.starts_with(&top.0));
                met.extend(is_new.then(|| path.into()));
                Interest::None
            }
            _ => Interest::Kept,
        };
        let roots = policy
            .confinement(&policy.places.workspace, Vec::new())?
            .write;
        let mut scanner = Scanner::load(
            store,
            &policy.places.workspace,
            roots,
            policy.limits,
            Arc::new(interest),
        )?;
        let interest = scanner.interest.clone();
        let is_wanted = move |path: &Path| {
            matches!(interest(path), Interest::Kept)
                || interest(path) == Interest::Passage && path.is_dir()
        };
        let hints = Hints::watch(&scanner.roots, &store.run_folder(), is_wanted)
            .context("cannot watch the workspace")?;
        scanner.scan(store, None, progress)?;
        scanner.save(store).map(|()| Self {
            scanner,
            hints,
            skipped,
        })
    }

    /// The files that ask before a read, where that can be asked.
    pub fn secrets(&self, policy: &Policy) -> Vec<PathBuf> {
        let mut classifier = Classifier::default();
        let is_secret = |path: &&Path| {
            classifier.is_secret(path, &policy.files)
                && !policy.rules.allow_by_name(&Access::read(path))
        };
        self.scanner
            .files()
            .map(|(path, _)| path)
            .filter(is_secret)
            .map(Into::into)
            .collect()
    }

    /// What the user should know before the agent starts.
    pub fn warnings(&self, workspace: &Path) -> Vec<String> {
        let not_kept = self
            .scanner
            .files()
            .filter_map(|(path, state)| match state {
                FileState::NotKept { why, .. } => Some((short_path(path, workspace), why)),
                _ => None,
            });
        let (names, reasons): (Vec<_>, Vec<_>) = not_kept.unzip();
        let unsaved = reasons.first().map(|why| {
            format!(
                "a change to {} could not be undone: {why}",
                crate::event::text::some_of(&names)
            )
        });
        let blind = self.hints.is_blind().then(|| {
            "there are too many folders to watch, so changes show late; raise fs.inotify.max_user_watches"
                .into()
        });
        unsaved.into_iter().chain(blind).collect()
    }
}

impl Gate {
    fn is_guarded(&self, path: &Path) -> bool {
        self.policy.files.is_vetted(path) || self.limiting_rule(&Access::write(path)).is_some()
    }

    /// Scans at a quiet moment, and at once for a guarded file.
    pub(super) fn scan_if_due(&self) -> Result<()> {
        let is_due = self.scans.as_ref().is_some_and(|scans| {
            lock(scans)
                .hints
                .are_due(QUIET, |path| self.is_guarded(path))
        });
        if is_due { self.scan(false) } else { Ok(()) }
    }

    /// With `everything`, no hint is relied on.
    pub(super) fn scan(&self, everything: bool) -> Result<()> {
        let scans = self
            .scans
            .as_ref()
            .filter(|_| !self.is_over.load(std::sync::atomic::Ordering::SeqCst));
        scans.map_or(Ok(()), |scans| self.scan_with(&mut lock(scans), everything))
    }

    pub(super) fn scan_with(
        &self,
        Scans {
            scanner,
            hints,
            skipped,
        }: &mut Scans,
        everything: bool,
    ) -> Result<()> {
        let changes = scanner.scan(
            &self.store,
            hints.take().filter(|_| !everything),
            &mut |_, _| {},
        )?;
        log::debug!("a scan found {} changes", changes.len());
        let changes = changes
            .into_iter()
            .map(|change| (self.objection(&change), change));
        // Agents rewrite their settings all the time.
        let is_routine = |path: &Path| {
            self.policy.files.zone(path) == Zone::State
                && !self.policy.lineage.instructions.contains(path)
        };
        let changes: Vec<_> = changes
            .filter(|(objection, change)| objection.is_some() || !is_routine(&change.path))
            .collect();
        let is_news = !changes.is_empty();
        let mut state = self.state();
        self.attribute(&mut state, changes);
        self.commit(&mut state)?;
        drop(state);
        if is_news {
            self.store
                .baselines()
                .begin_scanning(&self.session, &lock(skipped))?;
        }
        scanner.save(&self.store)
    }

    pub(super) fn begin_scanning(&self) -> Result<()> {
        self.scans.iter().try_for_each(|scans| {
            self.store
                .baselines()
                .begin_scanning(&self.session, &lock(&lock(scans).skipped))
        })
    }

    /// Takes what an undo wrote into the baseline, as it is not the agent's doing.
    pub(super) fn rebase(&self, scans: &mut Scans, restored: &[Change]) -> Result<()> {
        let paths = restored
            .iter()
            .map(|change| change.path.0.clone())
            .collect();
        scans
            .scanner
            .scan(&self.store, Some(paths), &mut |_, _| {})
            .and_then(|_| scans.scanner.save(&self.store))
    }

    /// Why the supervised back end would have stopped this change.
    fn objection(&self, change: &Change) -> Option<String> {
        let files = &self.policy.files;
        let access = Access::write(&change.path);
        let content = |state: &FileState| match state {
            FileState::File {
                blob,
                size: ..=MAX_VETTED_BYTES,
                ..
            } => self.store.blobs.get(blob).unwrap_or_default(),
            _ => Vec::new(),
        };
        let guard = match &change.after {
            FileState::Symlink { .. } => {
                files.guard(&change.path, Edit::Symlink { is_local: false })
            }
            _ if !self.is_guarded(&change.path) => None,
            FileState::Absent => files.guard(&change.path, Edit::Remove),
            FileState::Folder { .. } => files.guard(&change.path, Edit::Folder),
            FileState::File { .. } => files.guard(
                &change.path,
                Edit::Replace {
                    old: &content(&change.before),
                    new: &content(&change.after),
                },
            ),
            _ => files.guard(&change.path, Edit::Content),
        };
        let by_rule = || {
            self.limiting_rule(&access)
                .map(|_| "a rule guards it".into())
        };
        guard
            .filter(|_| !self.policy.rules.allow_by_name(&access))
            .or_else(by_rule)
    }

    fn attribute(&self, state: &mut State, changes: Vec<(Option<String>, Change)>) {
        let files = &self.policy.files;
        let workspace = &self.policy.places.workspace;
        let mut by_call = BTreeMap::<_, Vec<_>>::new();
        for (objection, change) in changes {
            let named = state.calls.announced_write(&change.path);
            by_call
                .entry((named.or_else(|| state.calls.at_work()), named.is_some()))
                .or_default()
                .push((objection, change));
        }
        for ((call, is_certain), found) in by_call {
            let (objections, changes): (Vec<_>, Vec<_>) = found.into_iter().unzip();
            let is_chore = |change: &Change| {
                files.is_housekeeping(&change.path)
                    || files.is_git_index(&change.path)
                    || files.is_git_object(&change.path) && change.before == FileState::Absent
            };
            let between_calls = call.is_none() && state.hooks != Hooks::Awaited;
            if call.is_none() && self.recognizer.is_some() && changes.iter().all(is_chore) {
                for change in changes {
                    self.note_write(state, None, change);
                }
                continue;
            }
            let id = call.unwrap_or_else(|| {
                state.calls.begin_aside(
                    "scan",
                    summary(&changes, workspace),
                    Access::write(&changes[0].path),
                )
            });
            let paths = changes
                .iter()
                .take(MAX_LISTED)
                .map(|change| change.path.clone())
                .collect();
            if !is_certain {
                state.note(
                    Some(id),
                    Body::Uncertain {
                        paths,
                        between_calls,
                        shared: false,
                    },
                );
            }
            for (objection, change) in objections.into_iter().zip(changes) {
                let is_approved = state.calls[id].is_allowed(&Access::write(&change.path), true);
                let finding = objection
                    .filter(|_| !is_approved)
                    .map(|why| self.flag_guarded(id, &change.path, why));
                self.note_found_write(state, Some(id), change, is_certain);
                if let Some(finding) = finding {
                    state.flag_once(Some(id), finding);
                }
            }
            if call.is_none() {
                state.end_call(id, false);
            }
        }
    }

    fn flag_guarded(&self, call: CallId, path: &Path, why: String) -> Finding {
        let revert = format!(
            "chiton undo {} --call {call} --path {}",
            self.session,
            quote(&path.to_string_lossy())
        );
        let detail = format!(
            "{} was changed with no approval; to revert it: {revert}",
            short_path(path, &self.policy.places.workspace)
        );
        Finding::new("protected-file-changed", Severity::High, detail, vec![why])
    }
}

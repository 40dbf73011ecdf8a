//! For the back ends that see no write: gives each change that a scan finds to the call that most likely made it.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::baseline::Baseline;
use super::context::Context;
use super::tracer::Tracer;
use crate::changes::scan::summary;
use crate::error::Result;
use crate::event::text::{quote, short_path};
use crate::event::{Access, Body, CallId, Change, Ending, FileState, Finding, Reason, Severity};
use crate::policy::{Edit, Zone};
use crate::sync::lock;

/// With no hook to say so, a pause this long ends a call.
const QUIET: Duration = Duration::from_millis(400);
const MAX_LISTED: usize = 1000;
const MAX_VETTED_BYTES: u64 = 64 << 20;

/// A change, and why the supervised back end would have stopped it.
type Found = (Change, Option<Reason>);

pub struct Scans {
    context: Arc<Context>,
    tracer: Arc<Tracer>,
    baseline: Mutex<Baseline>,
    /// Set when the session ends. Later changes are the user's.
    is_over: AtomicBool,
}

impl Scans {
    pub fn begin(context: Arc<Context>, tracer: Arc<Tracer>, baseline: Baseline) -> Result<Self> {
        context
            .store
            .baselines()
            .begin_scanning(&context.session, &lock(&baseline.skipped))?;
        Ok(Self {
            context,
            tracer,
            baseline: Mutex::new(baseline),
            is_over: false.into(),
        })
    }

    /// Scans at a quiet moment, and at once for a guarded file.
    pub fn scan_if_due(&self) -> Result<()> {
        let is_due = lock(&self.baseline)
            .hints
            .are_due(QUIET, |path| self.is_guarded(path));
        if is_due { self.scan() } else { Ok(()) }
    }

    pub fn scan(&self) -> Result<()> {
        if self.is_over.load(SeqCst) {
            return Ok(());
        }
        self.record_changes(&mut lock(&self.baseline), true)
    }

    /// Scans everything for the last time.
    pub fn finish(&self) -> Result<()> {
        self.record_changes(&mut lock(&self.baseline), false)?;
        self.context
            .store
            .baselines()
            .end_scanning(&self.context.session)?;
        self.is_over.store(true, SeqCst);
        Ok(())
    }

    /// Runs an undo, and takes the changes that it returns into the baseline, as they are not the agent's.
    pub fn around_restore(&self, restore: impl FnOnce() -> Result<Vec<Change>>) -> Result<()> {
        let store = &self.context.store;
        let mut baseline = lock(&self.baseline);
        self.record_changes(&mut baseline, true)?;
        let paths = restore()?.into_iter().map(|change| change.path.0).collect();
        baseline.scanner.scan(store, Some(paths), &mut |_, _| {})?;
        baseline.scanner.save(store)
    }

    fn record_changes(&self, baseline: &mut Baseline, trusts_hints: bool) -> Result<()> {
        let Context {
            policy,
            store,
            session,
            recorder,
            ..
        } = &*self.context;
        let hinted = baseline.hints.take().filter(|_| trusts_hints);
        let changes = baseline.scanner.scan(store, hinted, &mut |_, _| {})?;
        log::debug!("a scan found {} changes", changes.len());
        let mut found = Vec::new();
        for change in changes {
            let objection = self.objection(&change);
            // Agents rewrite their settings all the time.
            let is_routine = policy.files.zone(&change.path) == Zone::State
                && !policy.lineage.instructions.contains(&change.path);
            if objection.is_some() || !is_routine {
                found.push((change, objection));
            }
        }
        let is_news = !found.is_empty();
        self.attribute(found);
        recorder.commit()?;
        if is_news {
            store
                .baselines()
                .begin_scanning(session, &lock(&baseline.skipped))?;
        }
        baseline.scanner.save(store)
    }

    fn is_guarded(&self, path: &Path) -> bool {
        let policy = &self.context.policy;
        policy.files.is_vetted(path) || policy.limiting_rule(&Access::write(path)).is_some()
    }

    /// Why the supervised back end would have stopped this change.
    fn objection(&self, change: &Change) -> Option<Reason> {
        let files = &self.context.policy.files;
        let access = Access::write(&change.path);
        let content = |state: &FileState| match state {
            FileState::File {
                blob,
                size: ..=MAX_VETTED_BYTES,
                ..
            } => self.context.store.blobs.get(blob).unwrap_or_default(),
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
            self.context
                .policy
                .limiting_rule(&access)
                .map(|_| Reason::GuardedByRule)
        };
        guard
            .filter(|_| !self.context.policy.rules.allow_by_name(&access))
            .or_else(by_rule)
    }

    fn attribute(&self, found: Vec<Found>) {
        let calls = &self.context.calls;
        let mut by_call = BTreeMap::<_, Vec<Found>>::new();
        for one in found {
            let announcer = calls.announced_write(&one.0.path);
            let call = announcer.or_else(|| calls.at_work());
            by_call
                .entry((call, announcer.is_some()))
                .or_default()
                .push(one);
        }
        for ((call, is_certain), found) in by_call {
            let is_own_business = call.is_none() && self.context.recognizer.is_some();
            if is_own_business && found.iter().all(|(change, _)| self.is_housekeeping(change)) {
                for (change, _) in found {
                    self.tracer.note_write(None, change, true);
                }
            } else {
                self.note_in_call(call, is_certain, found);
            }
        }
    }

    fn is_housekeeping(&self, change: &Change) -> bool {
        let files = &self.context.policy.files;
        files.is_housekeeping(&change.path)
            || files.is_git_index(&change.path)
            || files.is_git_object(&change.path) && change.before == FileState::Absent
    }

    /// With no `call`, the changes become a call of their own.
    fn note_in_call(&self, call: Option<CallId>, is_certain: bool, found: Vec<Found>) {
        let Context {
            policy,
            recorder,
            calls,
            hooks,
            approvals,
            ..
        } = &*self.context;
        let (changes, objections): (Vec<_>, Vec<_>) = found.into_iter().unzip();
        let id = call.unwrap_or_else(|| {
            let summary = summary(&changes, &policy.places.workspace);
            self.context
                .begin_own_call("scan", summary, Access::write(&changes[0].path))
        });
        let between_calls = call.is_none() && !hooks.are_awaited();
        if !is_certain {
            let paths = changes
                .iter()
                .take(MAX_LISTED)
                .map(|change| change.path.clone())
                .collect();
            recorder.note(
                Some(id),
                Body::Uncertain {
                    paths,
                    between_calls,
                    shared: false,
                },
            );
        }
        for (change, objection) in changes.into_iter().zip(objections) {
            let is_approved = approvals.permits(id, |permits| {
                permits.allow(&Access::write(&change.path), true)
            });
            let finding = objection
                .filter(|_| !is_approved)
                .map(|why| self.unapproved(id, &change.path, &why));
            if is_certain || !between_calls {
                self.tracer.losses.note(id, &change);
            }
            self.tracer.note_write(Some(id), change, is_certain);
            if let Some(finding) = finding {
                recorder.note_finding_once(Some(id), finding);
            }
        }
        if call.is_none() {
            calls.end(id, Ending::DONE);
        }
    }

    fn unapproved(&self, call: CallId, path: &Path, why: &Reason) -> Finding {
        let Context {
            session, policy, ..
        } = &*self.context;
        let revert = format!(
            "chiton undo {session} --call {call} --path {}",
            quote(&path.to_string_lossy())
        );
        let name = short_path(path, &policy.places.workspace);
        let detail = format!("{name} was changed with no approval; to revert it: {revert}");
        Finding::new(
            "protected-file-changed",
            Severity::High,
            detail,
            vec![why.to_string()],
        )
    }
}

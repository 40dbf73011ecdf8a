//! Finishes the record of a session that died.

mod folders;
mod outcome;
mod reporter;
mod rescan;
mod resume;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use jiff::{SignedDuration, Timestamp};

pub use reporter::{CrashReporter, RecoverySpec};

use self::outcome::{Notes, Outcome, outcome_of, outcome_without_note, read_notes};
use self::reporter::{KeeperReport, await_report};
use super::capture::Snapshotter;
use super::links::LinkFinder;
use super::restore::Restoration;
use super::version::Version;
use super::write_log::{Note, WriteState};
use crate::error::{Context, Result};
use crate::event::text::{short_path, some_of};
use crate::event::{Body, CallId, Change, FilePath, SessionId};
use crate::os::Probe;
use crate::policy::StoreLimits;
use crate::timeline::{OpenWrite, Store};

/// With no other sign of life, a session counts as alive for this long after its last event.
const LAST_EVENT_SLACK: SignedDuration = SignedDuration::from_secs(1);

type Batch = Vec<(Option<CallId>, Body)>;

/// Recovers every session that died, before later work could be taken for its own. Returns warnings.
pub fn recover_all(store: &Store, probe: Probe) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    for session in store.unfinished_sessions()? {
        if let Some(_claim) = store.claim(&session)? {
            warnings.extend(recover(store, &session, probe)?);
        }
    }
    Ok(warnings)
}

/// Finishes the restore and the writes that were under way when a session died. The caller holds the session.
/// Returns a warning if some of the restore had to be left.
pub fn recover(store: &Store, session: &SessionId, probe: Probe) -> Result<Option<String>> {
    let files = store.recovery_files(session);
    let report = await_report(&files.report, session)?;
    store.index_strays()?;
    let ended = report.as_ref().map(|report| report.ended);
    let signed = store.length(session)?;
    store.index(session)?;
    let restored: BTreeSet<FilePath> = Restoration::unfinished(store, session)?
        .into_iter()
        .flat_map(|restoration| restoration.changes)
        .map(|change| change.path)
        .collect();
    let left = resume::resume(store, session, probe)?;
    let has_open_writes =
        files.log.last().is_some() || !store.open_writes().list(session)?.is_empty();
    if has_open_writes && !store.is_sealed(session)? {
        let found = recover_writes(store, session, report, &restored)?;
        store.seal(session, signed, &found)?;
    }
    rescan::rescan(store, session, ended)?;
    files.remove();
    let names: Vec<_> = left
        .iter()
        .map(|path| short_path(path, Path::new("no workspace")))
        .collect();
    if names.is_empty() {
        return Ok(None);
    }
    Ok(Some(format!(
        "warning: an interrupted undo, redo or merge in session {session} is now finished, but for what has been changed or opened since: {}",
        some_of(&names)
    )))
}

/// The events of the writes that were under way.
fn recover_writes(
    store: &Store,
    session: &SessionId,
    report: Option<KeeperReport>,
    restored: &BTreeSet<FilePath>,
) -> Result<Batch> {
    let step = format_args!("cannot read the log of session {session}");
    let under_way = store.log_of(session).under_way().context(step)?;
    let notes = read_notes(&under_way);
    let listed = [store.open_writes().list(session)?, under_way.writes.clone()].concat();
    let writes = unrecorded_writes(listed, &notes);
    if writes.is_empty() && under_way.notes.is_empty() {
        return Ok(Batch::new());
    }
    let (ended, mut outcomes) = match report {
        Some(report) => (report.ended, report.outcomes),
        None => (last_sign_of_life(store, session)?, BTreeMap::new()),
    };
    let links = LinkFinder::new(
        &store
            .find_session(Some(&session.0), Path::new(""))?
            .workspace,
    );
    let snapshotter = Snapshotter {
        blobs: &store.blobs,
        links: &links,
        limits: Some(StoreLimits::default()),
    };

    let mut events = folders::moved_files(&under_way, snapshotter);
    let mut shared = Vec::<(CallId, FilePath)>::new();
    for OpenWrite { path, call, before } in writes {
        let note = notes.get(&path);
        let Outcome { after, is_shared } = if restored.contains(&path) {
            // What a restore wrote there is not the agent's.
            Outcome {
                after: before.clone(),
                is_shared: false,
            }
        } else if let Some(reported) = outcomes.remove(&path) {
            reported
        } else if let Some(note) = note {
            outcome_of(note, &notes, ended, snapshotter)
        } else {
            outcome_without_note(&path, &before, ended, snapshotter)
        };
        if is_shared && let Some(note) = note {
            shared.extend(note.doubted.clone());
        }
        let change = Change {
            path,
            before,
            after,
        };
        if change.is_noop()
            || change.before == change.after && note.is_some_and(|note| note.pending.is_some())
        {
            continue;
        }
        if is_shared
            && change.is_kept()
            && let Some(call) = call
        {
            shared.push((call, change.path.clone()));
        }
        events.push((call, Body::Write(change)));
    }
    events.extend(
        shared
            .into_iter()
            .map(|(call, path)| (Some(call), Body::shared(path))),
    );
    Ok([missing_calls(store, session, &events)?, events].concat())
}

/// The writes that had begun and have no event, in the order of their calls.
fn unrecorded_writes(listed: Vec<OpenWrite>, notes: &Notes) -> Vec<OpenWrite> {
    let mut writes: BTreeMap<_, _> = listed
        .into_iter()
        .map(|write| (write.path.clone(), write))
        .collect();
    // An open file is off the list for a moment after each of its events.
    for Note { path, progress, .. } in notes.values() {
        if let WriteState::Open { call, before, .. } = progress {
            let write = OpenWrite {
                path: path.clone(),
                call: *call,
                before: before.clone(),
            };
            writes.entry(path.clone()).or_insert(write);
        }
    }
    let mut writes: Vec<_> = writes.into_values().collect();
    writes.sort_by_key(|write| write.call);
    writes
}

/// A call's own event is stored with its first write's, so it may have died with chiton.
fn missing_calls(store: &Store, session: &SessionId, events: &Batch) -> Result<Batch> {
    let mut calls = Vec::new();
    for call in events
        .iter()
        .filter_map(|(call, _)| *call)
        .collect::<BTreeSet<_>>()
    {
        if !store.has_call(session, call)? {
            let tool = "write".into();
            let summary = "(cut off by a crash)".into();
            calls.push((
                Some(call),
                Body::Call {
                    tool,
                    summary,
                    unannounced: false,
                    access: None,
                },
            ));
        }
    }
    Ok(calls)
}

/// For a session whose keeper left no report, as after a power cut.
fn last_sign_of_life(store: &Store, session: &SessionId) -> Result<Timestamp> {
    let last_event = store.last_event_time(session)?.unwrap_or_default();
    let log = store.log_of(session).last();
    Ok(match log.and_then(|log| Version::at(&log)) {
        Some(log) => log.modified.max(last_event),
        None => last_event
            .saturating_add(LAST_EVENT_SLACK)
            .unwrap_or(last_event),
    })
}

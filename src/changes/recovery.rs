//! Finishes the record of a session that died.
//!
//! The keeper outlives chiton, so it knows the moment at which the sandbox ended, and reads the files that the
//! agent was writing. Whatever changes after that moment is the user's.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::os::fd::{AsFd, RawFd};
use std::path::Path;
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::capture::{Camera, Content, Version};
use super::links::LinkFinder;
use super::restore::Restoration;
use super::write_log::{self, Effect, Note, Progress};
use crate::error::{Context, Error, Result};
use crate::event::text::{short_path, some_of};
use crate::event::{Body, CallId, Change, FilePath, FileState, SessionId};
use crate::os::{self, Heard, Probe, Sighting, Watches, Writers};
use crate::policy::{Bytes, StoreLimits};
use crate::timeline::{Blobs, OpenWrite, RecoveryFiles, Store};

/// How long to wait for a keeper that is still at work.
const KEEPER_PATIENCE: Duration = Duration::from_secs(60);
/// With no other sign of life, a session counts as alive for this long after its last event.
const LAST_EVENT_SLACK: SignedDuration = SignedDuration::from_secs(1);

/// What the keeper needs to know.
#[derive(Serialize, Deserialize)]
pub struct Duty {
    pub store: FilePath,
    pub session: SessionId,
    pub workspace: FilePath,
    pub max_file_size: u64,
    /// The journal's inotify descriptor, which the keeper inherits.
    pub watches: RawFd,
}

/// What the keeper leaves behind.
#[derive(Serialize, Deserialize)]
struct Report {
    /// By then no process was left in the sandbox.
    ended: Timestamp,
    outcomes: BTreeMap<FilePath, Outcome>,
}

#[derive(Serialize, Deserialize)]
struct Outcome {
    after: FileState,
    is_shared: bool,
}

/// The keeper's part. Recovery waits for as long as this lives.
pub struct Witness {
    duty: Duty,
    report: File,
    watches: Watches,
}

impl Witness {
    pub fn begin(duty: Duty, watches: Watches) -> io::Result<Self> {
        let report = File::create(RecoveryFiles::of(&duty.store, &duty.session).report)?;
        report.lock()?;
        Ok(Self {
            duty,
            report,
            watches,
        })
    }

    /// Call it once no process is left. While chiton lives, it reads the files itself.
    pub fn report(mut self, chiton_is_gone: bool, probe: Probe) -> io::Result<()> {
        let ended = Timestamp::now();
        let outcomes = if chiton_is_gone {
            self.read_files(ended, probe)
        } else {
            BTreeMap::new()
        };
        self.report
            .write_all(&serde_json::to_vec(&Report { ended, outcomes })?)
    }

    fn read_files(&self, ended: Timestamp, probe: Probe) -> BTreeMap<FilePath, Outcome> {
        let Duty {
            store,
            session,
            workspace,
            max_file_size,
            ..
        } = &self.duty;
        let blobs = Blobs::of_store(store);
        let links = LinkFinder::new(workspace);
        let limits = StoreLimits {
            max_file_size: Bytes(*max_file_size),
            ..StoreLimits::default()
        };
        let camera = Camera {
            blobs: &blobs,
            links: &links,
            limits: Some(limits),
        };
        let notes = read_notes(&RecoveryFiles::of(store, session).write_log);
        let (open, closed): (Vec<_>, Vec<_>) = notes
            .values()
            .partition(|note| matches!(note.progress, Progress::Open { .. }));

        let mut outcomes = BTreeMap::new();
        let mut may_have_readers = HashSet::new();
        for note in &open {
            let mut outcome = judge(note, &notes, ended, camera);
            let reader = os::open_beneath(&note.path, OFlags::NOFOLLOW | OFlags::NONBLOCK).ok();
            let reader = reader.as_ref().map(AsFd::as_fd);
            // Only somebody outside can still be writing it.
            outcome.is_shared |= reader.map(probe.writers) == Some(Writers::Some);
            if reader.map(probe.is_alone) != Some(true) {
                may_have_readers.insert(&note.path);
            }
            outcomes.insert(note.path.clone(), outcome);
        }
        let mut unheard = HashMap::<i32, Vec<Heard>>::new();
        let mut has_overflowed = false;
        for Sighting { watch, heard } in self.watches.take() {
            has_overflowed |= heard == Heard::Overflow;
            unheard.entry(watch).or_default().push(heard);
        }
        for note in open {
            if let Progress::Open { watch, tally, .. } = &note.progress
                && let Some(outcome) = outcomes.get_mut(&note.path)
            {
                let mut tally = tally.clone();
                for heard in watch
                    .and_then(|watch| unheard.get(&watch))
                    .into_iter()
                    .flatten()
                {
                    tally.hear(*heard);
                }
                outcome.is_shared |= has_overflowed
                    || tally.had_second_writer(may_have_readers.contains(&note.path));
            }
        }
        outcomes.extend(
            closed
                .into_iter()
                .map(|note| (note.path.clone(), judge(note, &notes, ended, camera))),
        );
        outcomes
    }
}

type Batch = Vec<(Option<CallId>, Body)>;
type Notes = BTreeMap<FilePath, Note>;

/// If chiton died just after it renamed an open file, what is known of that file goes with it.
fn read_notes(log: &Path) -> Notes {
    let mut notes = write_log::read(log);
    let arrival = |note: &Note| {
        let Some(Effect::MovedFrom(source)) = &note.pending else {
            return None;
        };
        let source = notes.get(source)?;
        let found = Version::at(&note.path)?.file;
        let has_arrived = matches!(source.progress, Progress::Open { file, .. } if file == found);
        has_arrived.then(|| Note {
            path: note.path.clone(),
            pending: None,
            ..source.clone()
        })
    };
    for note in notes.values().filter_map(arrival).collect::<Vec<_>>() {
        notes.insert(note.path.clone(), note);
    }
    notes
}

/// What the agent made of a path, if the sandbox was alive until `ended`.
fn judge(note: &Note, notes: &Notes, ended: Timestamp, camera: Camera) -> Outcome {
    let outcome = |after, is_agents: bool| Outcome {
        after,
        is_shared: note.is_shared || !is_agents,
    };
    let is_stored = |state: &FileState| state.blob().is_none_or(|blob| camera.blobs.reuse(blob));
    let old = note.state();
    if note.pending.is_none() && matches!(note.progress, Progress::Left(_)) && is_stored(old) {
        return outcome(old.clone(), true);
    }
    let (mut now, version) = read(&note.path, old, camera);
    let is_late = version.is_some_and(|version| version.changed > ended);
    let is_pending_result = !is_late
        && note
            .pending
            .as_ref()
            .is_some_and(|effect| could_leave(effect, old, &now, notes));
    match &note.progress {
        Progress::Open {
            file,
            mode: agents_mode,
            tally,
            ..
        } if version.is_some_and(|now| now.file == *file) => {
            if let FileState::File { mode, .. } = &mut now
                && note.pending != Some(Effect::Metadata)
            {
                *mode = *mode & 0o7000 | agents_mode & 0o777;
            }
            outcome(now, !is_late && !tally.has_extra_close(false))
        }
        _ if is_pending_result => outcome(now, true),
        Progress::Left(_) if now == *old || is_stored(old) => outcome(old.clone(), true),
        _ => outcome(now, false),
    }
}

/// Whether an operation on a path in the state `old` could leave it as it is `now`.
fn could_leave(effect: &Effect, old: &FileState, now: &FileState, notes: &Notes) -> bool {
    match effect {
        Effect::Rewritten => matches!(
            now,
            FileState::File { size: 0, .. } | FileState::NotKept { .. }
        ),
        Effect::Metadata => *now != FileState::Absent && now.blob() == old.blob(),
        Effect::Replaced => true,
        Effect::MovedFrom(source) => {
            let moved = notes
                .get(source)
                .map(Note::state)
                .filter(|state| state.why_not_kept().is_none());
            *now != FileState::Absent
                && moved
                    .is_none_or(|moved| moved.blob() == now.blob() || now.why_not_kept().is_some())
        }
        Effect::Removed => *now == FileState::Absent,
    }
}

/// The state of a path, and its version once that has been read.
fn read(path: &Path, old_state: &FileState, camera: Camera) -> (FileState, Option<Version>) {
    let content = match old_state {
        FileState::NotKept {
            why, stamp: None, ..
        } => Content::Skip(why),
        _ => Content::Store,
    };
    let state = camera.snapshot_or_note(path, content).state;
    // A folder's times move with what is in it.
    let version = Version::at(path).filter(|_| !state.is_folder());
    (state, version)
}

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
    let ended = report.as_ref().map(|report| report.ended);
    let restoration = store.unfinished_restore::<Restoration>(session)?;
    let restored = restoration
        .map(|restoration| restoration.changes)
        .unwrap_or_default();
    let left = super::resume::resume(store, session, probe)?;
    recover_writes(store, session, report, &restored)?;
    super::scan::recover(store, session, ended)?;
    files.remove();
    let names: Vec<_> = left
        .iter()
        .map(|path| short_path(path, Path::new("no workspace")))
        .collect();
    Ok((!names.is_empty()).then(|| {
        format!("warning: an interrupted undo, redo or merge in session {session} is now finished, but for what has been changed or opened since: {}", some_of(&names))
    }))
}

/// None if the keeper was killed too.
fn await_report(path: &Path, session: &SessionId) -> Result<Option<Report>> {
    let Ok(file) = File::open(path) else {
        return Ok(None);
    };
    let began = Instant::now();
    loop {
        match file.try_lock_shared() {
            Err(TryLockError::WouldBlock) if began.elapsed() < KEEPER_PATIENCE => {
                std::thread::sleep(Duration::from_millis(2));
            }
            Err(TryLockError::WouldBlock) => {
                return Err(Error::new(format!(
                    "the sandbox of session {session} has not ended yet"
                ))
                .hint(
                    "try again; if its `sandbox-keeper` process is stopped, continue or end it",
                ));
            }
            result => {
                result.context(format_args!("cannot lock {}", path.display()))?;
                return Ok(serde_json::from_reader(io::BufReader::new(&file)).ok());
            }
        }
    }
}

fn recover_writes(
    store: &Store,
    session: &SessionId,
    report: Option<Report>,
    restored: &[Change],
) -> Result<()> {
    let log = store.recovery_files(session).write_log;
    let notes = read_notes(&log);
    let mut writes: BTreeMap<_, _> = store
        .open_writes(session)?
        .into_iter()
        .map(|write| (write.path.clone(), write))
        .collect();
    // An open file is off the store's list for a moment after each of its events.
    for Note { path, progress, .. } in notes.values() {
        if let Progress::Open { call, before, .. } = progress {
            let write = OpenWrite {
                path: path.clone(),
                call: *call,
                before: before.clone(),
            };
            writes.entry(path.clone()).or_insert(write);
        }
    }
    if writes.is_empty() {
        return Ok(());
    }
    let (ended, mut outcomes) = match report {
        Some(report) => (report.ended, report.outcomes),
        None => (last_sign_of_life(store, session, &log)?, BTreeMap::new()),
    };
    let links = LinkFinder::new(
        &store
            .find_session(Some(&session.0), Path::new(""))?
            .workspace,
    );
    let camera = Camera {
        blobs: &store.blobs,
        links: &links,
        limits: Some(StoreLimits::default()),
    };
    let mut writes = writes.into_values().collect::<Vec<_>>();
    writes.sort_by_key(|write| write.call);

    let mut events = Vec::new();
    let mut shared = Vec::<(CallId, FilePath)>::new();
    for OpenWrite { path, call, before } in writes {
        let note = notes.get(&path);
        let Outcome { after, is_shared } = match (outcomes.remove(&path), note) {
            // What a restore wrote there is not the agent's.
            _ if restored.iter().any(|change| change.path == path) => Outcome {
                after: before.clone(),
                is_shared: false,
            },
            (Some(outcome), _) => outcome,
            (None, Some(note)) => judge(note, &notes, ended, camera),
            (None, None) => {
                let (after, version) = read(&path, &before, camera);
                Outcome {
                    after,
                    is_shared: version.is_some_and(|version| version.changed > ended),
                }
            }
        };
        if is_shared {
            shared.extend(note.into_iter().flat_map(|note| note.doubted.clone()));
        }
        let change = Change {
            path,
            before,
            after,
        };
        if change.is_noop()
            || change.before == change.after && note.is_some_and(|note| note.pending.is_some())
        {
            store.drop_write(session, &change.path)?;
            continue;
        }
        shared.extend(
            call.filter(|_| is_shared && change.is_kept())
                .map(|call| (call, change.path.clone())),
        );
        events.push((call, Body::Write(change)));
    }
    events.extend(
        shared
            .into_iter()
            .map(|(call, path)| (Some(call), Body::shared(path))),
    );
    if events.is_empty() {
        return Ok(());
    }
    store.append(
        session,
        &[missing_calls(store, session, &events)?, events].concat(),
    )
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
fn last_sign_of_life(store: &Store, session: &SessionId, log: &Path) -> Result<Timestamp> {
    let last_event = store.last_event_time(session)?.unwrap_or_default();
    Ok(match Version::at(log) {
        Some(log) => log.modified.max(last_event),
        None => last_event
            .saturating_add(LAST_EVENT_SLACK)
            .unwrap_or(last_event),
    })
}

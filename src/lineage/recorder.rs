//! Turns a session's reads and writes into records, and works out what each new content was made from.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::content::{self, Glance, Lines, glance, record_of};
use super::findings;
use super::tracker::{Actor, Tracker};
use crate::error::Result;
use crate::event::{BlobId, CallId, Change, FileState, Finding};
use crate::policy::Policy;
use crate::sync::lock;
use crate::timeline::{Input, InputKind, Notice, Use, Writing};

/// A read can be queued before the write that it followed, which waits this long in the journal.
const WRITE_LAG: jiff::SignedDuration = jiff::SignedDuration::from_secs(5);
const MAX_REMEMBERED: usize = 100_000;
const BATCH: usize = 256;

pub(super) enum Job {
    /// With no change, what is on disk counts.
    Write(Actor, PathBuf, Option<Change>),
    Use {
        actor: Actor,
        path: PathBuf,
        is_run: bool,
        time: Timestamp,
    },
}

#[derive(Default)]
pub(super) struct Recorder {
    /// Content that was there before an agent touched it. A checkout or a move does not make it the agent's.
    users_own: HashSet<BlobId>,
    /// The tracked files that this session has read.
    read: HashSet<PathBuf>,
    flagged: HashSet<PathBuf>,
    writings: Vec<Writing>,
    uses: Vec<Use>,
}

impl Recorder {
    pub fn work_off(
        &mut self,
        jobs: &[Job],
        tracker: &Tracker,
        policy: &Policy,
    ) -> Result<Vec<(Option<CallId>, Finding)>> {
        if self.users_own.len() + self.read.len() > MAX_REMEMBERED {
            (self.users_own, self.read) = Default::default();
        }
        let written: HashMap<_, _> = jobs
            .iter()
            .filter_map(|job| {
                if let Job::Write(_, path, Some(change)) = job {
                    Some((path, change))
                } else {
                    None
                }
            })
            .rev()
            .collect();
        for (path, change) in written {
            if let FileState::File { blob, size, .. } = &change.before
                && record_of(&tracker.store, path, &(blob.clone(), *size), |_| false)?.is_none()
            {
                self.users_own.insert(blob.clone());
            }
        }
        let mut found = Vec::new();
        let of_interest = jobs
            .chunks(BATCH)
            .map(|jobs| worth_doing(jobs, tracker))
            .collect::<Result<Vec<_>>>()?;
        for job in of_interest.into_iter().flatten() {
            match job {
                Job::Use {
                    actor,
                    path,
                    is_run,
                    time,
                } => self.note_use(actor, path, *is_run, *time, tracker, policy)?,
                Job::Write(actor, path, change) => {
                    let inputs = self.note_write(actor, path, change.as_ref(), tracker, policy)?;
                    let finding = change
                        .as_ref()
                        .map(|change| self.flag(change, &inputs, tracker, policy));
                    found.extend(
                        finding
                            .transpose()?
                            .flatten()
                            .map(|finding| (actor.call, finding)),
                    );
                }
            }
            if self.writings.len() + self.uses.len() >= BATCH {
                self.store(tracker)?;
            }
        }
        self.store(tracker).map(|()| found)
    }

    fn store(&mut self, tracker: &Tracker) -> Result<()> {
        let writings = std::mem::take(&mut self.writings);
        let uses = std::mem::take(&mut self.uses);
        if writings.is_empty() && uses.is_empty() {
            Ok(())
        } else {
            tracker.store.add_lineage(&writings, &uses)
        }
    }

    fn note_use(
        &mut self,
        actor: &Actor,
        path: &Path,
        ran: bool,
        time: Timestamp,
        tracker: &Tracker,
        policy: &Policy,
    ) -> Result<()> {
        let about = glance(path);
        let planted = about
            .map(|about| tracker.look_up(path, about, policy))
            .transpose()?
            .flatten();
        if planted.is_none()
            && !is_being_written(about, time, tracker)
            && tracker.store.writing_at(path, None)?.is_none()
        {
            return Ok(());
        }
        self.read.insert(path.into());
        self.uses.push(Use {
            path: path.into(),
            author: tracker.author(actor, Vec::new()),
            ran,
            time,
        });
        if let Some(writing) = planted.filter(|_| !ran) {
            // What a call saved of its own fetch is that fetched content still.
            let author = &writing.author;
            let fetch = author
                .inputs
                .iter()
                .rfind(|input| input.kind == InputKind::Fetch && input.call == author.call);
            if let Some(fetch) = fetch.filter(|_| {
                author.session != tracker.session && !policy.lineage.generated.contains(path)
            }) {
                tracker.take_in_since(
                    Input {
                        call: actor.call,
                        ..fetch.clone()
                    },
                    time,
                );
            }
            tracker.meet(actor.call, path, writing, false);
        }
        Ok(())
    }

    /// Returns the untrusted input that came before it.
    fn note_write(
        &mut self,
        actor: &Actor,
        path: &Path,
        change: Option<&Change>,
        tracker: &Tracker,
        policy: &Policy,
    ) -> Result<Vec<Input>> {
        let may_open = !policy.files.has_secret_name(path);
        let identity = match change.map(|change| &change.after) {
            Some(FileState::File { blob, size, .. }) => Some((blob.clone(), *size)),
            Some(FileState::NotKept { .. }) | None if may_open => content::identify(path),
            _ => None,
        };
        let old = change.and_then(|change| change.before.blob());
        let Some(identity) = identity.filter(|(hash, _)| Some(hash) != old) else {
            return Ok(Vec::new());
        };
        // What follows looks these up.
        if self.writings.iter().any(|waiting| {
            waiting.path.as_os_str() == path.as_os_str()
                || waiting.hash == identity.0 && identity.1 > 0
        }) {
            self.store(tracker)?;
        }
        let time = glance(path).map_or_else(Timestamp::now, |(_, changed)| changed);
        let is_dependency = policy.lineage.dependencies.contains(path);
        let was_read = |source: &Path| self.read.contains(source);
        let twin = record_of(&tracker.store, path, &identity, was_read)?
            .filter(|twin| *twin.path == *path || !is_dependency || was_read(&twin.path));
        let is_new = twin.is_none() && !self.users_own.contains(&identity.0);
        let inputs = if is_new {
            inputs_before(time, actor.call, path, tracker, policy)
        } else {
            Vec::new()
        };
        let lines = LazyCell::new(|| Lines::of(path, if may_open { identity.1 } else { u64::MAX }));
        let parent = if is_new {
            planted_source(actor.call, path, old, &lines, tracker)?
        } else {
            twin
        };
        let is_inert =
            change.is_some_and(|change| findings::keeps_its_scripts(change, &tracker.store.blobs));
        let planted_in = (parent.as_ref().and_then(|parent| parent.planted_in.clone()))
            .or_else(|| (!inputs.is_empty() && !is_inert).then(|| tracker.session.clone()));
        self.writings.push(Writing {
            id: 0,
            path: path.into(),
            hash: identity.0.clone(),
            size: identity.1,
            time,
            author: tracker.author(actor, inputs.clone()),
            parent: parent.map(|parent| parent.id),
            sketch: if planted_in.is_some() {
                lines.sketch()
            } else {
                Vec::new()
            },
            planted_in,
        });
        Ok(inputs)
    }

    fn flag(
        &mut self,
        change: &Change,
        inputs: &[Input],
        tracker: &Tracker,
        policy: &Policy,
    ) -> Result<Option<Finding>> {
        let is_users_own = change
            .after
            .blob()
            .is_some_and(|blob| self.users_own.contains(blob));
        let finding = (!self.flagged.contains(&*change.path))
            .then(|| findings::about(change, inputs, is_users_own, policy, &tracker.store.blobs))
            .flatten();
        if finding.is_some() && policy.lineage.instructions.contains(&change.path) {
            let session = tracker.session.clone();
            let path = change.path.clone();
            tracker.store.save_notice(&Notice {
                session,
                path,
                is_told: false,
            })?;
        }
        self.flagged
            .extend(finding.as_ref().map(|_| change.path.0.clone()));
        Ok(finding)
    }
}

/// Whether this session may have written a file so shortly before it was used that no record shows it yet.
fn is_being_written(about: Option<Glance>, used: Timestamp, tracker: &Tracker) -> bool {
    about.is_none_or(|(_, changed)| {
        changed >= tracker.began && used.duration_since(changed) < WRITE_LAG
    })
}

/// Leaves out the uses of files that no agent wrote, which are most, at one query's cost.
fn worth_doing<'a>(jobs: &'a [Job], tracker: &Tracker) -> Result<Vec<&'a Job>> {
    let is_old = |job: &'a Job| {
        let Job::Use { path, .. } = job else {
            return None;
        };
        glance(path)
            .filter(|(_, changed)| *changed < tracker.began)
            .map(|(size, _)| (path.as_path(), size))
    };
    let old = jobs.iter().map(is_old).collect::<Vec<_>>();
    let mut tracked = tracker
        .store
        .may_be_tracked(old.iter().flatten().copied())?
        .into_iter();
    Ok(jobs
        .iter()
        .zip(old)
        .filter(|(_, old)| old.is_none() || tracked.next() == Some(true))
        .map(|(job, _)| job)
        .collect())
}

fn inputs_before(
    time: Timestamp,
    call: Option<CallId>,
    path: &Path,
    tracker: &Tracker,
    policy: &Policy,
) -> Vec<Input> {
    let memory = lock(&tracker.memory);
    let unseen = memory
        .unseen_inputs
        .get(&call)
        .or(memory.unseen_inputs.get(&None));
    let inputs = memory
        .inputs
        .iter()
        .chain(unseen.filter(|_| !policy.lineage.generated.contains(path)));
    inputs
        .filter(|(_, since)| *since <= time)
        .map(|(input, _)| input.clone())
        .collect()
}

/// The planted file that new content was made from: its own old content or a file that the call read, if
/// some of their lines are left, or else a file that the call ran.
fn planted_source(
    call: Option<CallId>,
    path: &Path,
    old: Option<&BlobId>,
    lines: &LazyCell<Lines, impl FnOnce() -> Lines>,
    tracker: &Tracker,
) -> Result<Option<Writing>> {
    let earlier = tracker.if_planted(tracker.store.writing_at(path, old)?)?;
    // Content with no line to go by is inherited only by an edit that the journal saw.
    let is_kept = |source: &Writing| {
        lines.share_any_with(&source.sketch) || source.sketch.is_empty() && old.is_some()
    };
    if let Some(earlier) = earlier.filter(is_kept) {
        return Ok(Some(earlier));
    }
    let memory = lock(&tracker.memory);
    let mut met = memory
        .met
        .iter()
        .filter(|met| [call, None].contains(&met.call));
    Ok(met
        .find(|met| met.was_run || lines.share_any_with(&met.writing.sketch))
        .map(|met| met.writing.clone()))
}

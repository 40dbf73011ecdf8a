//! Turns a session's reads and writes into records, and works out what each new content was made from.

use std::cell::LazyCell;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::content::{self, FileStat, Lines, record_of};
use super::exposure::{Actor, Exposure};
use super::findings;
use crate::error::Result;
use crate::event::{BlobId, CallId, Change, FileState, Finding};
use crate::policy::Policy;

use crate::timeline::{Input, InputKind, Notice, Provenance, Use};

/// A read can be queued before the write that it followed, which waits this long in the journal.
const WRITE_LAG: jiff::SignedDuration = jiff::SignedDuration::from_secs(5);
const MAX_REMEMBERED: usize = 100_000;
const BATCH: usize = 1024;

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
pub(super) struct Indexer {
    /// Content that was there before an agent touched it. A checkout or a move does not make it the agent's.
    users_own: HashSet<BlobId>,
    /// The tracked files that this session has read.
    read: HashSet<PathBuf>,
    flagged: HashSet<PathBuf>,
    /// The paths of the batch at hand whose first write needs no look-up.
    unprecedented: HashSet<PathBuf>,
    records: Vec<Provenance>,
    uses: Vec<Use>,
}

impl Indexer {
    pub fn process(
        &mut self,
        jobs: &[Job],
        exposure: &Exposure,
        policy: &Policy,
    ) -> Result<Vec<(Option<CallId>, Finding)>> {
        if self.users_own.len() + self.read.len() > MAX_REMEMBERED {
            self.users_own = HashSet::new();
            self.read = HashSet::new();
        }
        self.note_users_content(jobs, exposure)?;
        let mut found = Vec::new();
        for jobs in jobs.chunks(BATCH) {
            self.process_batch(&worth_doing(jobs, exposure)?, exposure, policy, &mut found)?;
        }
        Ok(found)
    }

    fn process_batch(
        &mut self,
        jobs: &[&Job],
        exposure: &Exposure,
        policy: &Policy,
        found: &mut Vec<(Option<CallId>, Finding)>,
    ) -> Result<()> {
        self.unprecedented = unprecedented(jobs, exposure)?;
        for job in jobs {
            match job {
                Job::Use {
                    actor,
                    path,
                    is_run,
                    time,
                } => self.note_use(actor, path, *is_run, *time, exposure, policy)?,
                Job::Write(actor, path, change) => {
                    let inputs = self.note_write(actor, path, change.as_ref(), exposure, policy)?;
                    if let Some(change) = change
                        && let Some(finding) = self.flag(change, &inputs, exposure, policy)?
                    {
                        found.push((actor.call, finding));
                    }
                }
            }
        }
        self.store(exposure)
    }

    /// Remembers what each written path held first, if no agent had written that.
    fn note_users_content(&mut self, jobs: &[Job], exposure: &Exposure) -> Result<()> {
        let mut seen = HashSet::new();
        for job in jobs {
            let Job::Write(_, path, Some(change)) = job else {
                continue;
            };
            let is_first = seen.insert(path);
            if is_first
                && let Some(content) = change.before.content_id()
                && record_of(&exposure.store, path, &content, |_| false)?.is_none()
            {
                self.users_own.insert(content.blob);
            }
        }
        Ok(())
    }

    fn store(&mut self, exposure: &Exposure) -> Result<()> {
        let records = std::mem::take(&mut self.records);
        let uses = std::mem::take(&mut self.uses);
        if records.is_empty() && uses.is_empty() {
            Ok(())
        } else {
            exposure.store.provenance().add(&records, &uses)
        }
    }

    fn note_use(
        &mut self,
        actor: &Actor,
        path: &Path,
        ran: bool,
        time: Timestamp,
        exposure: &Exposure,
        policy: &Policy,
    ) -> Result<()> {
        let stat = FileStat::at(path);
        let planted = match stat {
            Some(stat) => exposure.look_up(path, stat, policy)?,
            None => None,
        };
        if planted.is_none()
            && !is_being_written(stat, time, exposure)
            && exposure.store.provenance().latest_at(path, None)?.is_none()
        {
            return Ok(());
        }
        self.read.insert(path.into());
        self.uses.push(Use {
            path: path.into(),
            author: exposure.author(actor, Vec::new()),
            ran,
            time,
        });
        if !ran && let Some(provenance) = planted {
            // To read what another session saved from a fetch is to take in that fetched content.
            let author = &provenance.author;
            let fetch = author
                .inputs
                .iter()
                .rfind(|input| input.kind == InputKind::Fetch && input.call == author.call);
            if let Some(fetch) = fetch
                && author.session != exposure.session
                && !policy.lineage.generated.contains(path)
            {
                exposure.add_input(
                    Input {
                        call: actor.call,
                        ..fetch.clone()
                    },
                    time,
                );
            }
            exposure.encounter(actor.call, path, provenance, false);
        }
        Ok(())
    }

    /// Returns the untrusted input that came before it.
    fn note_write(
        &mut self,
        actor: &Actor,
        path: &Path,
        change: Option<&Change>,
        exposure: &Exposure,
        policy: &Policy,
    ) -> Result<Vec<Input>> {
        let has_precedent = !self.unprecedented.remove(path);
        let may_open = !policy.files.has_secret_name(path);
        let content = match change.map(|change| &change.after) {
            Some(FileState::NotKept { .. }) | None if may_open => content::identify(path),
            Some(state) => state.content_id(),
            None => None,
        };
        let old = change.and_then(|change| change.before.blob());
        let Some(content) = content.filter(|content| Some(&content.blob) != old) else {
            return Ok(Vec::new());
        };
        // The lookups below go to the store, so any record that they could match must be there first.
        let could_match = |waiting: &Provenance| {
            waiting.path.as_os_str() == path.as_os_str()
                || waiting.hash == content.blob && content.size > 0
        };
        if has_precedent && self.records.iter().any(could_match) {
            self.store(exposure)?;
        }
        let time = FileStat::at(path).map_or_else(Timestamp::now, |stat| stat.changed);
        let is_dependency = policy.lineage.dependencies.contains(path);
        let was_read = |source: &Path| self.read.contains(source);
        let mut twin = None;
        if has_precedent {
            twin = record_of(&exposure.store, path, &content, was_read)?
                .filter(|twin| *twin.path == *path || !is_dependency || was_read(&twin.path));
        }
        let is_new = twin.is_none() && !self.users_own.contains(&content.blob);
        let inputs = if is_new {
            exposure.inputs_before(time, actor.call, path, policy)
        } else {
            Vec::new()
        };
        let lines =
            LazyCell::new(|| Lines::of(path, if may_open { content.size } else { u64::MAX }));
        let parent = if is_new {
            let mut earlier = None;
            if has_precedent {
                earlier = exposure.if_planted(exposure.store.provenance().latest_at(path, old)?)?;
            }
            planted_source(actor.call, earlier, old, &lines, exposure)
        } else {
            twin
        };
        let is_inert =
            change.is_some_and(|change| findings::keeps_its_scripts(change, &exposure.store.blobs));
        let mut planted_in = parent.as_ref().and_then(|parent| parent.planted_in.clone());
        if planted_in.is_none() && !inputs.is_empty() && !is_inert {
            planted_in = Some(exposure.session.clone());
        }
        self.records.push(Provenance {
            id: 0,
            path: path.into(),
            hash: content.blob.clone(),
            size: content.size,
            time,
            author: exposure.author(actor, inputs.clone()),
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
        exposure: &Exposure,
        policy: &Policy,
    ) -> Result<Option<Finding>> {
        let is_users_own = change
            .after
            .blob()
            .is_some_and(|blob| self.users_own.contains(blob));
        if self.flagged.contains(&*change.path) {
            return Ok(None);
        }
        let Some(finding) =
            findings::for_change(change, inputs, is_users_own, policy, &exposure.store.blobs)
        else {
            return Ok(None);
        };
        if policy.lineage.instructions.contains(&change.path) {
            let session = exposure.session.clone();
            let path = change.path.clone();
            exposure.store.notices().save(&Notice {
                session,
                path,
                is_told: false,
            })?;
        }
        self.flagged.insert(change.path.0.clone());
        Ok(Some(finding))
    }
}

/// Whether this session may have written a file so shortly before it was used that no record shows it yet.
fn is_being_written(stat: Option<FileStat>, used: Timestamp, exposure: &Exposure) -> bool {
    stat.is_none_or(|stat| {
        stat.changed >= exposure.began && used.duration_since(stat.changed) < WRITE_LAG
    })
}

/// Leaves out the uses of files that no agent wrote, which are most, at one query's cost.
fn worth_doing<'a>(jobs: &'a [Job], exposure: &Exposure) -> Result<Vec<&'a Job>> {
    let is_old = |job: &'a Job| {
        let Job::Use { path, .. } = job else {
            return None;
        };
        FileStat::at(path)
            .filter(|stat| stat.changed < exposure.began)
            .map(|stat| (path.as_path(), stat.size))
    };
    let old = jobs.iter().map(is_old).collect::<Vec<_>>();
    let mut tracked = exposure
        .store
        .provenance()
        .may_be_tracked(old.iter().flatten().copied())?
        .into_iter();
    Ok(jobs
        .iter()
        .zip(old)
        .filter(|(_, old)| old.is_none() || tracked.next() == Some(true))
        .map(|(job, _)| job)
        .collect())
}

/// The written paths that no record shares a path or a content with, in the store or earlier among `jobs`. In an
/// install these are nearly all, and they are found at one query's cost.
fn unprecedented(jobs: &[&Job], exposure: &Exposure) -> Result<HashSet<PathBuf>> {
    let mut paths = HashSet::new();
    let mut contents = HashSet::new();
    let mut firsts = HashMap::new();
    for job in jobs {
        let Job::Write(_, path, change) = job else {
            continue;
        };
        let is_first = paths.insert(path.as_os_str());
        match change.as_ref().map(|change| &change.after) {
            // Its content is not known yet, and later files could be copies of it.
            Some(FileState::NotKept { .. }) | None => break,
            Some(state) => match state.content_id() {
                Some(content) if contents.insert(content.blob.clone()) && is_first => {
                    firsts.insert(path.as_os_str(), content);
                }
                _ => {}
            },
        }
    }
    let files = firsts
        .iter()
        .map(|(path, content)| (Path::new(path), content.clone()));
    let have_records = exposure.store.provenance().have_records(files)?;
    let answers = firsts.keys().zip(have_records);
    Ok(answers
        .filter(|(_, has_record)| !has_record)
        .map(|(path, _)| path.into())
        .collect())
}

/// The planted file that new content was made from: its own `earlier` content or a file that the call read, if
/// some of their lines are left, or else a file that the call ran.
fn planted_source(
    call: Option<CallId>,
    earlier: Option<Provenance>,
    old: Option<&BlobId>,
    lines: &LazyCell<Lines, impl FnOnce() -> Lines>,
    exposure: &Exposure,
) -> Option<Provenance> {
    // Content with no line to go by is inherited only by an edit that the journal saw.
    let is_kept = |source: &Provenance| {
        lines.share_any_with(&source.sketch) || source.sketch.is_empty() && old.is_some()
    };
    if let Some(earlier) = earlier.filter(is_kept) {
        return Some(earlier);
    }
    exposure.find_encountered(call, |file| {
        file.was_run || lines.share_any_with(&file.provenance.sketch)
    })
}

//! `chiton fork list`, and what it and the dashboard say of each fork.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::found::FoundFork;
use crate::changes::fork::Part;
use crate::cli::output;
use crate::error::Result;
use crate::event::text::{count, short_path, some_of};
use crate::event::{FilePath, SessionId};
use crate::policy::Places;
use crate::review::StoredReview;
use crate::timeline::{SessionInfo, Store};

const MAX_OVERLAPS_SHOWN: usize = 3;

/// Its JSON form is public.
#[derive(Clone, Serialize)]
pub struct Summary {
    pub name: String,
    pub root: FilePath,
    pub origin: FilePath,
    /// Oldest first.
    pub sessions: Vec<SessionId>,
    pub running: bool,
    pub merged: bool,
    /// By its sessions, without generated and ignored files.
    pub files_changed: usize,
    pub overlaps: Vec<Overlap>,
}

/// Another fork of the same project, and the files that both have changed.
#[derive(Clone, Serialize)]
pub struct Overlap {
    pub fork: String,
    pub paths: Vec<FilePath>,
}

impl Overlap {
    pub fn describe(&self) -> String {
        let names: Vec<_> = self
            .paths
            .iter()
            .map(|path| path.display().to_string())
            .collect();
        format!("{} also changed {}", self.fork, some_of(&names))
    }
}

/// The source files that each session has changed, read again only when it has more events.
#[derive(Default)]
pub struct Changed {
    files: HashMap<SessionId, (u64, BTreeSet<FilePath>)>,
    /// By each fork's root: whether it was merged, when its project's sessions had that many events.
    merged: HashMap<FilePath, (u64, bool)>,
}

impl Changed {
    fn by_session(&mut self, store: &Store, session: &SessionInfo) -> Result<&BTreeSet<FilePath>> {
        let length = store.length(&session.id)?;
        let known = self.files.entry(session.id.clone()).or_default();
        if known.0 != length {
            *known = (length, StoredReview::source_files(store, session)?);
        }
        Ok(&known.1)
    }

    fn by_fork(&mut self, store: &Store, found: &FoundFork) -> Result<BTreeSet<PathBuf>> {
        let mut names = BTreeSet::new();
        for session in &found.sessions {
            let paths = self.by_session(store, session)?.iter();
            names.extend(
                paths.filter_map(|path| Some(path.strip_prefix(&*found.fork.root).ok()?.into())),
            );
        }
        Ok(names)
    }

    /// A merge may have been undone since, or the fork worked in.
    fn is_merged(&mut self, store: &Store, found: &FoundFork) -> Result<bool> {
        if !found.fork.is_merged {
            return Ok(false);
        }
        let mut sessions = store.sessions()?;
        sessions.retain(|session| {
            session
                .fork_of
                .as_ref()
                .unwrap_or(&session.workspace)
                .starts_with(&*found.fork.origin)
        });
        let events = sessions
            .iter()
            .map(|session| store.length(&session.id))
            .sum::<Result<u64>>()?;
        let known = self.merged.entry(found.fork.root.clone()).or_default();
        if known.0 != events {
            *known = (
                events,
                found
                    .plan(store, &Part::default())
                    .is_ok_and(|merge| merge.is_empty()),
            );
        }
        Ok(known.1)
    }

    pub fn summaries(&mut self, store: &Store, forks: &[FoundFork]) -> Result<Vec<Summary>> {
        let files = forks
            .iter()
            .map(|found| self.by_fork(store, found))
            .collect::<Result<Vec<_>>>()?;
        let mut summaries = Vec::new();
        for (found @ FoundFork { fork, sessions }, own) in forks.iter().zip(&files) {
            let is_rival = |(other, _): &(&FoundFork, _)| {
                other.fork.origin == fork.origin && other.fork != *fork && !other.fork.is_merged
            };
            let overlap = |(other, theirs): (&FoundFork, &BTreeSet<PathBuf>)| Overlap {
                fork: other.fork.name(),
                paths: own.intersection(theirs).map(Into::into).collect(),
            };
            let overlaps = forks.iter().zip(&files).filter(is_rival).map(overlap);
            let merged = self.is_merged(store, found)?;
            summaries.push(Summary {
                name: fork.name(),
                root: fork.root.clone(),
                origin: fork.origin.clone(),
                sessions: sessions.iter().map(|session| session.id.clone()).collect(),
                running: sessions.iter().any(|session| session.running),
                merged,
                files_changed: own.len(),
                overlaps: overlaps
                    .filter(|overlap| !overlap.paths.is_empty() && !merged)
                    .collect(),
            });
        }
        Ok(summaries)
    }
}

pub fn run(store: &Store, is_json: bool) -> Result<()> {
    let here = Places::discover()?.workspace;
    let forks = FoundFork::all(store)?;
    let summaries = Changed::default().summaries(store, &forks)?;
    let mut rows: Vec<_> = forks.iter().zip(summaries).collect();
    rows.sort_by_key(|(found, _)| !found.is_of(&here, &forks));
    if is_json {
        return output::json_lines(rows.iter().map(|(_, summary)| summary));
    }
    if rows.is_empty() {
        output::say("there is no fork; `chiton --fork=NAME AGENT` makes one");
    }
    let width = rows
        .iter()
        .map(|(_, summary)| summary.name.len())
        .max()
        .unwrap_or(0);
    let mut lines = Vec::new();
    for (found, summary) in rows {
        let state = match (summary.running, summary.merged) {
            (true, _) => "running",
            (_, true) => "merged",
            _ => "not merged",
        };
        let latest = found
            .sessions
            .last()
            .map(|session| format!("{} {}  ", session.id, session.identity.agent));
        lines.push(format!(
            "{:width$}  {state:10}  {:>9}  {}of {}",
            summary.name,
            count(summary.files_changed, "file"),
            latest.unwrap_or_default(),
            short_path(&summary.origin, Path::new("no workspace"))
        ));
        lines.extend(
            summary
                .overlaps
                .iter()
                .take(MAX_OVERLAPS_SHOWN)
                .map(|overlap| format!("  {}", overlap.describe())),
        );
    }
    output::lines(lines)
}

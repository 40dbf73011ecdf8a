//! The chain behind a file and the uses after it, in words.

use std::path::Path;

use serde::Serialize;

use super::content::{identify, record_of};
use crate::error::Result;
use crate::event::text::{local_time, short_path, some_of};
use crate::event::{Body, Event, FilePath, SessionId};
use crate::timeline::{Author, Input, InputKind, Provenance, Store, Use};

const MAX_STEPS: usize = 256;
const MAX_STEPS_TOLD: usize = 4;
const MAX_USES_TOLD: usize = 20;
const DAY: &str = "%a %Y-%m-%d %H:%M";

/// The record of some content, then of what it was made from, and so on. Never empty.
pub struct Chain(pub(super) Vec<Provenance>);

impl Chain {
    pub fn ending_in(store: &Store, last: Provenance) -> Result<Self> {
        let mut chain = vec![last];
        while chain.len() < MAX_STEPS
            && let Some(parent) = chain.last().and_then(|provenance| provenance.parent)
        {
            let Some(parent) = store.provenance().get(parent)? else {
                break;
            };
            chain.push(parent);
        }
        Ok(Self(chain))
    }

    /// Newest first. Of a long chain, the latest steps and the first.
    pub fn lines(&self, workspace: &Path) -> Vec<String> {
        let mut lines = Vec::new();
        for (step, provenance) in self.0.iter().enumerate() {
            let name = short_path(&provenance.path, workspace);
            let source = self.0.get(step + 1);
            if step >= MAX_STEPS_TOLD && source.is_some() {
                if step == MAX_STEPS_TOLD {
                    lines.push("…".into());
                }
                continue;
            }
            let how = match source {
                None => "written".into(),
                Some(source)
                    if source.path == provenance.path && source.hash == provenance.hash =>
                {
                    "put back".into()
                }
                Some(source) if source.path == provenance.path => "edited".into(),
                Some(source) if source.hash == provenance.hash => {
                    format!(
                        "copied or moved from {}",
                        short_path(&source.path, workspace)
                    )
                }
                Some(source) => format!("made from {}", short_path(&source.path, workspace)),
            };
            lines.push(format!(
                "{name} was {how} on {}{} by {}",
                local_time(provenance.time, DAY),
                if provenance.author.uncertain {
                    ", perhaps"
                } else {
                    ""
                },
                describe(&provenance.author)
            ));
            lines.extend(
                describe_inputs(&provenance.author.inputs)
                    .into_iter()
                    .map(|line| format!("  {line}")),
            );
        }
        lines
    }
}

fn describe(author: &Author) -> String {
    let Author {
        session, summary, ..
    } = author;
    let who = author
        .call
        .map_or("the command".into(), |call| format!("call {call}"));
    let more = if summary.chars().count() > 60 {
        "…"
    } else {
        ""
    };
    format!("{who} of session {session} ({summary:.60}{more})")
}

/// The latest first, in one line for each kind.
pub fn describe_inputs(inputs: &[Input]) -> Vec<String> {
    let kinds = [
        (InputKind::Fetch, "fetching"),
        (InputKind::Dependency, "reading"),
        (InputKind::Mcp, "output from"),
    ];
    let line = |(kind, verb)| {
        let mut sources: Vec<String> = Vec::new();
        for input in inputs.iter().rev().filter(|input| input.kind == kind) {
            if !sources.contains(&input.source) {
                sources.push(input.source.clone());
            }
        }
        (!sources.is_empty()).then(|| format!("after {verb} {}", some_of(&sources)))
    };
    kinds.into_iter().filter_map(line).collect()
}

/// What `chiton why` says.
#[derive(Serialize)]
pub struct Story {
    path: FilePath,
    exists: bool,
    /// Who first wrote this very content.
    #[serde(flatten)]
    author: Author,
    time: jiff::Timestamp,
    hash: crate::event::BlobId,
    /// Whether it comes, by any step, from a write after untrusted input.
    planted: bool,
    cleared: bool,
    #[serde(serialize_with = "serialize_chain")]
    chain: Chain,
    uses: Vec<Use>,
}

fn serialize_chain<S: serde::Serializer>(chain: &Chain, serializer: S) -> Result<S::Ok, S::Error> {
    chain.0.serialize(serializer)
}

impl Story {
    /// The story of a file, or why there is none.
    pub fn tell(store: &Store, path: &Path, workspace: &Path) -> Result<Vec<String>> {
        Ok(match Self::of(store, path)? {
            Some(story) => story.lines(workspace),
            None => vec![Self::lack(store, path, workspace)?],
        })
    }

    /// None if no agent wrote what the file holds. For a file that is gone, its last content counts.
    pub fn of(store: &Store, path: &Path) -> Result<Option<Self>> {
        let exists = path.symlink_metadata().is_ok();
        let found = match identify(path) {
            Some(content) => record_of(store, path, &content, |_| false)?,
            None if exists => None,
            None => store.provenance().latest_at(path, None)?,
        };
        let Some(last) = found else { return Ok(None) };
        let hash = last.hash.clone();
        let planted = last.planted_in.is_some();
        let chain = Chain::ending_in(store, last)?;
        let copies: Vec<_> = chain
            .0
            .iter()
            .take_while(|provenance| provenance.hash == hash)
            .collect();
        let first = copies[copies.len() - 1];
        let names: std::collections::BTreeSet<_> = copies
            .iter()
            .map(|copy| copy.path.clone())
            .chain([path.into()])
            .collect();
        let mut uses = names
            .iter()
            .map(|name| store.provenance().uses_of(name))
            .collect::<Result<Vec<_>>>()?
            .concat();
        // A use is stamped by a coarser clock, and a change of mode makes the write look later.
        let is_since = |used: &Use| {
            if used.author.session == first.author.session {
                used.author.call > first.author.call || used.time >= first.time
            } else {
                used.time >= first.time
            }
        };
        uses.retain(is_since);
        uses.sort_by_key(|used| (used.time, used.author.call, !used.ran));
        uses.dedup_by(|read, run| read.author == run.author && read.path == run.path);
        let author = first.author.clone();
        let time = first.time;
        let cleared = store.provenance().is_cleared(&hash)?;
        Ok(Some(Self {
            path: path.into(),
            exists,
            author,
            time,
            hash,
            planted,
            cleared,
            chain,
            uses,
        }))
    }

    pub fn lines(&self, workspace: &Path) -> Vec<String> {
        let name = short_path(&self.path, workspace);
        let written_as = &self.chain.0[0].path;
        let standing = match (self.exists, self.planted, self.cleared) {
            (false, ..) => "It is gone.",
            (_, false, _) => "No untrusted input came before it.",
            (_, true, false) => {
                "A later supervised session that runs it asks before it sends anything."
            }
            (_, true, true) => "You have allowed this content to send.",
        };
        let mut lines = Vec::new();
        if *written_as != self.path {
            lines.push(format!(
                "{name} holds the same as {}",
                short_path(written_as, workspace)
            ));
        }
        lines.extend(self.chain.lines(workspace));
        lines.push(standing.into());
        if self.uses.is_empty() {
            lines.push("No run or read of it is on record.".into());
        } else {
            lines.push("Since then it was:".into());
        }
        let skipped = self.uses.len().saturating_sub(MAX_USES_TOLD);
        if skipped > 0 {
            lines.push(format!("  used {skipped} times, and then"));
        }
        for used in &self.uses[skipped..] {
            let verb = if used.ran { "run" } else { "read" };
            let day = local_time(used.time, DAY);
            lines.push(format!("  {verb} on {day} by {}", describe(&used.author)));
        }
        lines
    }

    /// What to say about a file that has no story.
    pub fn lack(store: &Store, path: &Path, workspace: &Path) -> Result<String> {
        let name = short_path(path, workspace);
        if store.provenance().latest_at(path, None)?.is_none() {
            return Ok(format!("no agent wrote {name}"));
        }
        Ok(match restore_that_wrote(store, path)? {
            Some((session, event)) => {
                let verb = if matches!(event.body, Body::Redo(_)) {
                    "a redo"
                } else {
                    "an undo"
                };
                let day = local_time(event.time, DAY);
                format!("{name} holds what {verb} of session {session} left there on {day}")
            }
            None => format!("{name} has been rewritten since an agent wrote it, so it is yours"),
        })
    }
}

/// The undo or redo that gave the file its present content, if one did.
fn restore_that_wrote(store: &Store, path: &Path) -> Result<Option<(SessionId, Event)>> {
    let content = identify(path);
    for (session, event) in store.latest_restores()? {
        let mut written = None;
        store.streams(&session).each_change(&event, |change| {
            if *change.path == *path {
                written = Some(change.after);
            }
        })?;
        if let Some(written) = written {
            return Ok((written.content_id() == content).then_some((session, event)));
        }
    }
    Ok(None)
}

//! One call of the agent's, with what it did and what was decided about it.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::Effects;
use crate::changes::{self, Folds, Listing};
use crate::event::{
    Access, Action, Body, CallId, Change, Decider, Decision, Ending, Event, FilePath,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    /// In a replay that has not come so far.
    Ahead,
    Running,
    Waiting,
    Denied,
    Done,
    Failed,
    Killed,
    Undone,
}

impl Status {
    pub fn label(self) -> &'static str {
        match self {
            Self::Ahead => "ahead",
            Self::Running => "running",
            Self::Waiting => "waiting",
            Self::Denied => "denied",
            Self::Done => "done",
            Self::Failed => "failed",
            Self::Killed => "killed",
            Self::Undone => "undone",
        }
    }
}

#[derive(Clone)]
pub struct Write {
    pub seq: u64,
    pub time: Timestamp,
    pub change: Arc<Change>,
    /// False for git's own files, and for those that fold.
    pub is_source: bool,
}

impl Write {
    pub(super) fn new(event: &Event, change: &Change, is_source: bool) -> Self {
        Self {
            seq: event.seq,
            time: event.time,
            change: Arc::new(change.clone()),
            is_source,
        }
    }
}

pub struct Call {
    pub id: CallId,
    pub tool: String,
    pub summary: String,
    /// What it said that it would do.
    pub wanted: Option<Access>,
    /// Whether a hook should have announced it, and none did.
    pub unannounced: bool,
    /// How many prompts came before it.
    pub turn: usize,
    pub began: Timestamp,
    /// The latest decision on the call as a whole, and its time.
    pub decision: Option<(Decision, Timestamp)>,
    /// The single effects that the user allowed.
    pub approved: Vec<Access>,
    pub by_approver: Vec<Access>,
    /// The fingerprints of the keys that signed its answers.
    pub signed_by: Vec<String>,
    /// In a `StoredReview`, only the shared ones and those that decide its status.
    pub writes: Vec<Write>,
    /// What all of its writes come to, where `writes` has only some.
    pub(super) listing: Option<Listing>,
    /// How many earlier ones a live view has dropped.
    pub forgotten_writes: usize,
    /// Whether a scan found some of them, which the user may have made.
    pub is_uncertain: bool,
    /// For each file that was also written from outside, the `seq` up to which its writes may hold the user's bytes.
    pub shared: BTreeMap<FilePath, u64>,
    /// The start of what an MCP tool returned.
    pub result: Option<String>,
    pub effects: Effects,
    /// The files whose content was the user's, and in no commit.
    pub lost: Vec<FilePath>,
    pub changes_source: bool,
    /// From each ask to its answer.
    waits: Vec<std::ops::Range<Timestamp>>,
    ended: Option<Timestamp>,
    pub ending: Ending,
}

impl Call {
    pub(super) fn new(
        id: CallId,
        tool: &str,
        summary: &str,
        turn: usize,
        began: Timestamp,
    ) -> Self {
        Self {
            id,
            tool: tool.into(),
            summary: summary.into(),
            wanted: None,
            unannounced: false,
            turn,
            began,
            decision: None,
            approved: Vec::new(),
            by_approver: Vec::new(),
            signed_by: Vec::new(),
            writes: Vec::new(),
            listing: None,
            forgotten_writes: 0,
            is_uncertain: false,
            shared: BTreeMap::new(),
            result: None,
            effects: Effects::default(),
            waits: Vec::new(),
            ended: None,
            ending: Ending::DONE,
            lost: Vec::new(),
            changes_source: false,
        }
    }

    /// Folds in an event of this call.
    pub(super) fn add(&mut self, event: &Event, folds: &Folds) {
        self.effects.add(event);
        let time = event.time;
        match &event.body {
            Body::Signature(signature) if !self.signed_by.contains(&signature.fingerprint) => {
                self.signed_by.push(signature.fingerprint.clone());
            }
            Body::Ask { .. } if self.waits.last().is_none_or(|wait| wait.end <= time) => {
                self.waits.push(time..Timestamp::MAX);
            }
            Body::Decision(decision) => self.decide(decision, time),
            Body::Write(change) => {
                let is_source =
                    change.git_folder().is_none() && change.is_kept() && folds.of(change).is_none();
                self.changes_source |= is_source;
                self.writes.push(Write::new(event, change, is_source));
            }
            Body::Loss { paths } => self.lost.extend(paths.iter().cloned()),
            Body::Uncertain {
                paths,
                shared: true,
                ..
            } => {
                for path in paths {
                    self.shared.insert(path.clone(), event.seq);
                }
            }
            Body::Uncertain { .. } => self.is_uncertain = true,
            Body::McpResult { result, .. } => {
                let text = result["content"][0]["text"].as_str().or(result.as_str());
                let text = text.map_or_else(|| result.to_string(), Into::into);
                self.result = Some(format!("{text:.200}"));
            }
            Body::CallEnd(ending) => {
                self.ended = Some(time);
                self.ending = *ending;
            }
            _ => {}
        }
    }

    /// Drops this many of its writes, the earliest first, and those to source last.
    pub(super) fn forget_writes(&mut self, count: usize) {
        let mut left = count;
        self.writes.retain(|write| {
            let is_dropped = left > 0 && !write.is_source;
            left -= usize::from(is_dropped);
            !is_dropped
        });
        self.writes.drain(..left);
        self.forgotten_writes += count;
    }

    /// As in `failed (exit 127)`.
    pub fn describe(&self, status: Status) -> String {
        match self.ending.status.filter(|_| status == Status::Failed) {
            Some(code) => format!("failed (exit {code})"),
            None => status.label().into(),
        }
    }

    /// As it was at `now`, leaving undo aside.
    pub(super) fn status(&self, now: Timestamp) -> Status {
        let is_waiting = self
            .waits
            .iter()
            .any(|wait| wait.contains(&now) || wait.end == Timestamp::MAX && wait.start <= now);
        let is_denied = self
            .decision
            .as_ref()
            .is_some_and(|(decision, time)| decision.action == Action::Deny && *time <= now);
        if now < self.began {
            Status::Ahead
        } else if is_waiting {
            Status::Waiting
        } else if is_denied && self.writes.is_empty() {
            Status::Denied
        } else if self.ended.is_none_or(|end| now < end) {
            Status::Running
        } else if self.ending.killed {
            Status::Killed
        } else if self.ending.failed {
            Status::Failed
        } else {
            Status::Done
        }
    }

    /// What its writes come to.
    pub(super) fn listing(&self, folds: &Folds) -> Listing {
        if let Some(listing) = &self.listing {
            return listing.clone();
        }
        let changes = changes::net(self.writes.iter().map(|write| &*write.change));
        Listing::of(|| changes.iter(), folds)
    }

    /// Whether one of its writes may hold the user's bytes too.
    pub fn is_shared(&self, write: &Write) -> bool {
        self.shared
            .get(&write.change.path)
            .is_some_and(|until| write.seq < *until)
    }

    pub fn ended(&self) -> Option<Timestamp> {
        self.ended
    }

    /// Without the time that it waited for the user.
    pub fn duration(&self) -> Option<SignedDuration> {
        let end = self.ended()?;
        let waited = self
            .waits
            .iter()
            .map(|wait| wait.end.min(end).duration_since(wait.start.min(end)));
        Some(end.duration_since(self.began) - waited.sum())
    }

    fn decide(&mut self, decision: &Decision, time: Timestamp) {
        if let Some(wait) = self.waits.last_mut() {
            wait.end = wait.end.min(time);
        }
        match (decision.action, decision.by) {
            (Action::Allow, Decider::User) => self.approved.extend(decision.access.clone()),
            (Action::Allow, Decider::Approver) => self.by_approver.extend(decision.access.clone()),
            _ => {}
        }
        if decision.access.is_none() || self.decision.is_none() {
            self.decision = Some((decision.clone(), time));
        }
    }
}

//! Events folded into the one model behind the live view, replay, `log` and exports.

pub mod asciicast;
mod call;
pub mod html;
pub mod network;
pub mod ocsf;
pub mod preview;
mod seqs;
mod stored;
pub mod text;
mod turn;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use jiff::Timestamp;

pub use call::{Call, Status, Write};
pub use stored::StoredReview;
pub use turn::Fact;

use crate::changes::Folds;
use crate::event::text::command_line;
use crate::event::{
    Access, Action, Body, CallId, Change, Comment, Decider, Decision, Event, FilePath, FileState,
    Folding, Grant, Hunks, Restore, SessionId, Start,
};
use network::Network;
use seqs::Seqs;

/// Of the processes of one call, and of its reads. The rest are counted.
const MAX_KEPT: usize = 200;
/// A live view holds this many calls and writes, and the processes and reads of the latest few.
const LIVE_CALLS: usize = 2000;
const LIVE_WRITES: usize = 20_000;
const LIVE_DETAILED: usize = 100;

pub struct Program {
    pid: i32,
    /// How many of the call's programs it descends from.
    pub depth: usize,
    pub command: String,
}

/// The first few of many, and how many there were.
pub struct Sample<T> {
    pub first: Vec<T>,
    pub count: usize,
}

impl<T> Default for Sample<T> {
    fn default() -> Self {
        Self {
            first: Vec::new(),
            count: 0,
        }
    }
}

impl<T> Sample<T> {
    fn insert(&mut self, place: usize, item: impl FnOnce() -> T) {
        self.count += 1;
        if self.count <= MAX_KEPT {
            self.first.insert(place, item());
        }
    }
}

/// What was done in a call, or outside every call.
#[derive(Default)]
pub struct Effects {
    /// Each below the one that started it.
    pub programs: Sample<Program>,
    pub reads: Sample<FilePath>,
    pub blocks: Vec<Block>,
    /// How often each credential and ssh key was used, by a phrase for that.
    pub secrets_used: BTreeMap<String, usize>,
    pub network: Network,
}

/// One effect that was refused.
pub struct Block {
    pub time: Timestamp,
    pub access: Access,
    pub reason: String,
    /// Whether it would have been asked about, so that a flag can allow it.
    pub is_grantable: bool,
}

#[derive(Default)]
pub struct Review {
    pub workspace: PathBuf,
    pub folds: Folds,
    /// The earlier sessions of its conversation, oldest first.
    pub continues: Vec<SessionId>,
    pub began: Timestamp,
    /// None for the merge of a fork.
    pub start: Option<Start>,
    pub calls: BTreeMap<CallId, Call>,
    /// The last call that a live view has dropped.
    pub forgotten: Option<CallId>,
    pub outside: Effects,
    pub network: Network,
    /// The time of each denial in a call.
    pub denials: Vec<Timestamp>,
    pub findings: Vec<crate::event::Finding>,
    pub notices: Vec<String>,
    /// Each with whether it was revoked.
    pub grants: Vec<(Grant, bool)>,
    /// The prompt of each turn.
    pub turns: Vec<String>,
    /// The tokens of each turn. Those before the first are under 0.
    pub usage: BTreeMap<usize, crate::event::Usage>,
    /// Whether the latest turn has ended, with no call since.
    pub is_turn_over: bool,
    /// Each with the turn in which it was handed over.
    pub comments: Vec<(usize, Comment)>,
    pub last_seq: u64,
    /// The `seq` of the latest write, undo or redo.
    pub last_change: u64,
    pub undone_hunks: Vec<Hunks>,
    undone: Seqs,
    /// The writes that an undo had to leave.
    left: Seqs,
    /// What undos and redos of single hunks changed.
    hunk_writes: Vec<Write>,
}

impl Review {
    pub fn of<'a>(
        workspace: &std::path::Path,
        events: impl IntoIterator<Item = &'a Event>,
    ) -> Self {
        let mut review = Self {
            workspace: workspace.into(),
            folds: Folds::new(workspace, &Folding::default()),
            ..Self::default()
        };
        for event in events {
            review.add(event);
        }
        review
    }

    /// Keeps a live view from growing with its session.
    pub fn forget_old(&mut self) {
        for call in self.calls.values_mut().rev().skip(LIVE_DETAILED) {
            call.effects.programs.first = Vec::new();
            call.effects.reads.first = Vec::new();
        }
        let mut writes: usize = self.calls.values().map(|call| call.writes.len()).sum();
        while self.calls.len() > LIVE_CALLS || writes > LIVE_WRITES {
            // The few calls that wrote whole trees give way first, and the edits around them stay.
            if writes > LIVE_WRITES
                && let Some(call) = self.calls.values_mut().max_by_key(|call| call.writes.len())
                && call.writes.len() > MAX_KEPT
            {
                let half = call.writes.len() / 2;
                call.forget_writes(half);
                writes -= half;
            } else if let Some((id, call)) = self.calls.pop_first() {
                writes -= call.writes.len();
                self.forgotten = Some(id);
            }
        }
    }

    pub fn add(&mut self, event: &Event) {
        if self.last_seq == 0 {
            self.began = event.time;
        }
        self.last_seq = event.seq;
        self.network.add(event);
        self.add_to_its_call(event);
        match &event.body {
            Body::Start(start) => {
                self.workspace = start.workspace.0.clone();
                self.folds = Folds::new(&start.workspace, &start.folding);
                self.start = Some(start.clone());
            }
            Body::Turn { prompt } => {
                self.turns.push(prompt.clone());
                self.is_turn_over = false;
            }
            Body::Usage(usage) => self.usage.entry(self.turns.len()).or_default().add(usage),
            Body::TurnEnd => self.is_turn_over = true,
            Body::Continues { sessions } => self.continues.clone_from(sessions),
            Body::Comment(comment) => self.comments.push((self.turns.len(), comment.clone())),
            Body::Call {
                tool,
                summary,
                unannounced,
                access,
            } => {
                let Some(id) = event.call else { return };
                let mut call = Call::new(id, tool.as_str(), summary, self.turns.len(), event.time);
                call.wanted = access.clone();
                call.unannounced =
                    *unannounced && self.start.as_ref().is_some_and(|start| start.hooks);
                self.calls.insert(id, call);
                self.is_turn_over = false;
            }
            Body::Write(change) => {
                self.last_change = event.seq;
                self.folds.note(change);
            }
            Body::Finding(finding) => self.findings.push(finding.clone()),
            Body::Notice { text } => self.notices.push(text.clone()),
            Body::Grant(grant) => self.grants.push((grant.clone(), false)),
            Body::Revoke { id } => {
                for (grant, revoked) in &mut self.grants {
                    *revoked |= grant.id == *id;
                }
            }
            Body::Undo(restore) => self.add_undo(event, restore),
            Body::Redo(restore) => self.add_redo(event, restore),
            _ => {}
        }
    }

    fn add_to_its_call(&mut self, event: &Event) {
        let Some(call) = event.call.and_then(|id| self.calls.get_mut(&id)) else {
            return self.outside.add(event);
        };
        call.add(event, &self.folds);
        match &event.body {
            Body::Decision(decision) if decision.action == Action::Deny => {
                self.denials.push(event.time);
            }
            Body::Uncertain { shared: true, .. } => self.last_change = event.seq,
            _ => {}
        }
    }

    fn add_undo(&mut self, event: &Event, restore: &Restore) {
        self.last_change = event.seq;
        if let Some(hunks) = restore.hunks.as_deref() {
            self.add_hunk_writes(event, restore);
            self.undone_hunks.push(hunks.clone());
        } else {
            self.undone.insert_all(&restore.writes);
            self.left.insert_all(&restore.left);
        }
    }

    fn add_redo(&mut self, event: &Event, restore: &Restore) {
        self.last_change = event.seq;
        if restore.hunks.is_some() {
            self.add_hunk_writes(event, restore);
            self.undone_hunks.pop();
        } else {
            self.undone.remove_all(&restore.writes);
            self.left.remove_all(&restore.left);
        }
    }

    fn add_hunk_writes(&mut self, event: &Event, restore: &Restore) {
        for change in &restore.changes {
            self.hunk_writes.push(Write::new(event, change, true));
        }
    }

    /// As it was at `now`.
    pub fn status(&self, call: &Call, now: Timestamp) -> Status {
        let status = call.status(now);
        if !matches!(status, Status::Ahead | Status::Waiting) && self.is_undone(call) {
            Status::Undone
        } else {
            status
        }
    }

    pub fn is_undone(&self, call: &Call) -> bool {
        !call.writes.is_empty()
            && call
                .writes
                .iter()
                .all(|write| self.counts_as_undone(write.seq, &write.change))
    }

    /// A folder that an undo had to leave does.
    fn counts_as_undone(&self, seq: u64, change: &Change) -> bool {
        let is_new_folder = change.before == FileState::Absent && change.after.is_folder();
        self.undone.contains(seq) || is_new_folder && self.left.contains(seq)
    }

    /// The files whose standing writes by these calls may hold the user's bytes too.
    pub fn shared_files<'a>(
        &self,
        calls: impl IntoIterator<Item = &'a Call>,
    ) -> BTreeSet<FilePath> {
        let mut files = BTreeSet::new();
        for call in calls.into_iter().filter(|call| !call.shared.is_empty()) {
            let shared = call
                .writes
                .iter()
                .filter(|write| call.is_shared(write) && self.stands(write));
            files.extend(shared.map(|write| write.change.path.clone()));
        }
        files
    }

    /// Whether it has lost work of the user's that no undo has brought back.
    pub fn has_standing_loss(&self, call: &Call) -> bool {
        !call.lost.is_empty() && !self.is_undone(call)
    }

    pub fn stands(&self, write: &Write) -> bool {
        !self.undone.contains(write.seq)
    }
}

impl Effects {
    fn add(&mut self, event: &Event) {
        match &event.body {
            Body::Exec {
                pid, parent, argv, ..
            } => {
                let known = &self.programs.first;
                let above = known
                    .iter()
                    .rposition(|program| Some(program.pid) == *parent);
                let depth = above.map_or(0, |above| known[above].depth + 1);
                let after = above.map_or(known.len(), |above| above + 1);
                let place = after
                    + known[after..]
                        .iter()
                        .take_while(|program| program.depth >= depth)
                        .count();
                self.programs.insert(place, || Program {
                    pid: *pid,
                    depth,
                    command: command_line(argv),
                });
            }
            Body::Read { path } => self.reads.insert(self.reads.first.len(), || path.clone()),
            Body::Decision(Decision {
                action: Action::Deny,
                access: Some(access),
                reason,
                by,
                code,
            }) => {
                let is_grantable =
                    *by != Decider::Rule || *code == crate::event::ReasonCode::Unasked;
                self.blocks.push(Block {
                    time: event.time,
                    access: access.clone(),
                    reason: reason.clone(),
                    is_grantable,
                });
            }
            Body::Credential { name, request, .. } => {
                *self
                    .secrets_used
                    .entry(format!("used {name} toward {}", request.host))
                    .or_default() += 1;
            }
            Body::Decision(Decision {
                by: Decider::Rule,
                access: Some(Access::SshKey { .. } | Access::GpgKey { .. }),
                reason,
                ..
            }) => *self.secrets_used.entry(reason.clone()).or_default() += 1,
            _ => self.network.add(event),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_live_view_stays_within_its_limits() {
        let mut review = Review::default();
        for id in 1..=LIVE_CALLS as u32 + 50 {
            let call = Body::Call {
                tool: "exec".into(),
                summary: String::new(),
                unannounced: false,
                access: None,
            };
            for body in [
                call,
                Body::Read {
                    path: std::path::Path::new("/a").into(),
                },
            ] {
                review.add(&Event {
                    seq: review.last_seq + 1,
                    time: Timestamp::MIN,
                    call: Some(CallId(id)),
                    body,
                });
            }
        }
        review.forget_old();
        let listed: usize = review
            .calls
            .values()
            .map(|call| call.effects.reads.first.len())
            .sum();
        assert_eq!(
            (review.calls.len(), review.forgotten, listed),
            (LIVE_CALLS, Some(CallId(50)), LIVE_DETAILED)
        );
    }

    #[test]
    fn a_call_that_writes_a_whole_tree_keeps_only_its_latest_writes_in_a_live_view() {
        use crate::event::FileState::{Absent, Folder};
        let mut review = Review::default();
        for (id, writes) in (1..200).map(|id| (id, 3)).chain([(200, 3 * LIVE_WRITES)]) {
            let call = Body::Call {
                tool: "exec".into(),
                summary: String::new(),
                unannounced: false,
                access: None,
            };
            let write = |n| {
                Body::Write(Change {
                    path: PathBuf::from(format!("/{n}")).into(),
                    before: Absent,
                    after: Folder { mode: 0 },
                })
            };
            for body in [call].into_iter().chain((0..writes).map(write)) {
                review.add(&Event {
                    seq: review.last_seq + 1,
                    time: Timestamp::MIN,
                    call: Some(CallId(id)),
                    body,
                });
            }
        }
        review.forget_old();
        let [small, large] = [1, 200].map(|id| &review.calls[&CallId(id)]);
        assert_eq!((small.writes.len(), small.forgotten_writes), (3, 0));
        assert_eq!(
            (large.writes.len(), large.forgotten_writes),
            (15_000, 45_000)
        );
        assert_eq!(
            large.writes.last().map(|write| write.seq),
            Some(review.last_seq)
        );
        assert!(
            large
                .story(&review.folds)
                .iter()
                .any(|line| line.contains("45000 earlier writes"))
        );
    }
}

//! Events folded into the one model behind the live view, replay and `log`.

pub mod files;
pub mod text;

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;

use jiff::Timestamp;

use crate::changes;
use crate::event::{Access, Action, Body, CallId, Change, Decider, Decision, Event, Grant, Host, Start};

/// Older rows of the network pane give way. The store keeps them all.
const MAX_TRAFFIC_ROWS: usize = 2000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Running,
    Waiting,
    Denied,
    Done,
    Failed,
    Undone,
}

impl Status {
    pub fn label(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Waiting => "waiting",
            Self::Denied => "denied",
            Self::Done => "done",
            Self::Failed => "failed",
            Self::Undone => "undone",
        }
    }
}

pub struct Call {
    pub id: CallId,
    pub tool: String,
    pub summary: String,
    /// Whether a hook should have announced it, and none did.
    pub unannounced: bool,
    /// How many prompts came before it.
    pub turn: usize,
    pub began: Timestamp,
    /// The latest decision on the call as a whole.
    pub decision: Option<Decision>,
    /// The single effects that the user allowed.
    pub approved: Vec<Access>,
    /// With their `seq`.
    pub writes: Vec<(u64, Change)>,
    waiting: bool,
    failed: Option<bool>,
}

impl Call {
    pub fn changes(&self) -> Vec<Change> {
        changes::net(self.writes.iter().map(|(_, change)| change))
    }
}

/// Connections or requests that differ only in their time.
#[derive(PartialEq)]
pub struct Traffic {
    pub call: Option<CallId>,
    pub program: String,
    pub host: Host,
    pub action: Action,
    /// Method, URL and status, for plain HTTP.
    pub request: Option<(String, String, Option<u16>)>,
}

/// One effect that was refused.
pub struct Block {
    pub call: Option<CallId>,
    pub access: Access,
    pub reason: String,
}

#[derive(Default)]
pub struct Review {
    pub workspace: PathBuf,
    /// None for the merge of a fork.
    pub start: Option<Start>,
    pub calls: BTreeMap<CallId, Call>,
    /// Oldest first, each with how often it happened.
    pub traffic: Vec<(Traffic, u32)>,
    pub blocks: Vec<Block>,
    pub findings: Vec<String>,
    /// Each with whether it was revoked.
    pub grants: Vec<(Grant, bool)>,
    /// The prompt of each turn.
    pub turns: Vec<String>,
    pub last_seq: u64,
    undone: HashSet<u64>,
    /// What undos and redos of single hunks changed, with their `seq`.
    hunks: Vec<(u64, Change)>,
}

impl Review {
    pub fn of<'a>(workspace: &std::path::Path, events: impl IntoIterator<Item = &'a Event>) -> Self {
        let mut review = Self { workspace: workspace.into(), ..Self::default() };
        events.into_iter().for_each(|event| review.add(event));
        review
    }

    pub fn add(&mut self, event: &Event) {
        self.last_seq = event.seq;
        match (&event.body, event.call.and_then(|id| self.calls.get_mut(&id))) {
            (Body::Start(start), _) => {
                (self.workspace, self.start) = (start.workspace.0.clone(), Some(start.clone()))
            }
            (Body::Turn { prompt }, _) => self.turns.push(prompt.clone()),
            (Body::Call { tool, summary, unannounced, .. }, _) => self.calls.extend(event.call.map(|id| {
                let unannounced = *unannounced && self.start.as_ref().is_some_and(|start| start.hooks);
                let (tool, summary) = (tool.clone(), summary.clone());
                let (decision, writes, waiting, failed) = Default::default();
                (
                    id,
                    Call {
                        id,
                        tool,
                        summary,
                        unannounced,
                        approved: Vec::new(),
                        turn: self.turns.len(),
                        began: event.time,
                        decision,
                        writes,
                        waiting,
                        failed,
                    },
                )
            })),
            (Body::Ask { .. }, Some(call)) => call.waiting = true,
            (Body::Decision(decision), call) => {
                if let Some(call) = call {
                    call.waiting = false;
                    call.approved.extend(
                        decision
                            .access
                            .clone()
                            .filter(|_| decision.action == Action::Allow && decision.by == Decider::User),
                    );
                    if decision.access.is_none() || call.decision.is_none() {
                        call.decision = Some(decision.clone());
                    }
                }
                if let (Action::Deny, Some(access)) = (decision.action, decision.access.clone()) {
                    self.blocks.push(Block { call: event.call, access, reason: decision.reason.clone() });
                }
            }
            (Body::Write(change), Some(call)) => call.writes.push((event.seq, change.clone())),
            (Body::CallEnd { failed }, Some(call)) => call.failed = Some(*failed),
            (Body::Connect { host, port, program, action }, _) => {
                if let Some(host) = Host::new(host, *port) {
                    self.count(Traffic {
                        call: event.call,
                        program: program.clone(),
                        host,
                        action: *action,
                        request: None,
                    });
                }
            }
            (Body::Request { method, url, status, program }, _) => {
                let Some(host) = Host::of_url(url) else { return };
                let connection = Traffic {
                    call: event.call,
                    program: program.clone(),
                    host,
                    action: Action::Allow,
                    request: None,
                };
                // The request takes the place of the connection that carried it.
                if let Some(index) = self.traffic.iter().rposition(|(row, _)| *row == connection) {
                    self.traffic[index].1 -= 1;
                    self.traffic.retain(|(_, count)| *count > 0);
                }
                self.count(Traffic { request: Some((method.clone(), url.clone(), *status)), ..connection });
            }
            (Body::Finding { detail, .. }, _) => self.findings.push(detail.clone()),
            (Body::Grant(grant), _) => self.grants.push((grant.clone(), false)),
            (Body::Revoke { id }, _) => {
                self.grants.iter_mut().for_each(|(grant, revoked)| *revoked |= grant.id == *id)
            }
            (Body::Undo(restore) | Body::Redo(restore), _) if restore.writes.is_empty() => {
                self.hunks.extend(restore.changes.iter().map(|change| (event.seq, change.clone())));
            }
            (Body::Undo(restore), _) => self.undone.extend(&restore.writes),
            (Body::Redo(restore), _) => restore.writes.iter().for_each(|seq| _ = self.undone.remove(seq)),
            _ => {}
        }
    }

    fn count(&mut self, traffic: Traffic) {
        let earlier = self
            .traffic
            .iter()
            .rposition(|(row, _)| *row == traffic)
            .map(|index| self.traffic.remove(index).1);
        if self.traffic.len() == MAX_TRAFFIC_ROWS {
            self.traffic.remove(0);
        }
        self.traffic.push((traffic, earlier.unwrap_or(0) + 1));
    }

    pub fn status(&self, call: &Call) -> Status {
        let is_denied = call.decision.as_ref().is_some_and(|decision| decision.action == Action::Deny);
        match call.failed {
            _ if call.waiting => Status::Waiting,
            _ if !call.writes.is_empty() && call.writes.iter().all(|(seq, _)| self.undone.contains(seq)) => {
                Status::Undone
            }
            _ if is_denied && call.writes.is_empty() => Status::Denied,
            None => Status::Running,
            Some(true) => Status::Failed,
            Some(false) => Status::Done,
        }
    }

    /// What the agent changed and has not been undone, in order.
    pub fn standing_writes(&self) -> Vec<&Change> {
        let mut writes: Vec<_> = self.calls.values().flat_map(|call| &call.writes).collect();
        writes.retain(|(seq, _)| !self.undone.contains(seq));
        let changed: HashSet<_> = writes.iter().map(|(_, change)| &change.path).collect();
        writes.extend(self.hunks.iter().filter(|(_, change)| changed.contains(&change.path)));
        writes.sort_by_key(|(seq, _)| *seq);
        writes.into_iter().map(|(_, change)| change).collect()
    }
}

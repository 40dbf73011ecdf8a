//! Questions for the user, and what their answers allow.

use std::sync::{Arc, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::calls::covers;
use super::{Gate, Refusal, Ruling, State};
use crate::error::{Error, Result};
use crate::event::{Access, Action, Body, CallId, Decider, Decision, SessionId};

const MAX_WAITING: usize = 128;
const CHECK_ASKER_EVERY: Duration = Duration::from_millis(100);

/// Says whether the asker still wants an answer.
pub type Waiting<'a> = &'a (dyn Fn() -> bool + Sync);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", content = "text", rename_all = "snake_case")]
pub enum Detail {
    None,
    Command(String),
    /// The hunks of a unified diff.
    Diff(String),
    Text(String),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Ask {
    pub id: String,
    pub session: SessionId,
    pub call: CallId,
    pub tool: String,
    pub summary: String,
    pub reason: String,
    pub detail: Detail,
    /// What allowing it for the session would allow.
    pub access: Access,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Once,
    Session,
    Deny(Option<String>),
}

pub(super) struct Question {
    pub call: CallId,
    pub access: Access,
    pub reason: String,
    pub detail: Detail,
    /// Whether the answer is on the call as a whole, as opposed to one of its effects.
    pub whole_call: bool,
    /// Whether approval lets the call change the workspace.
    pub clears: bool,
}

impl Question {
    pub fn about_effect(call: CallId, access: Access, reason: String) -> Self {
        Self { call, access, reason, detail: Detail::None, whole_call: false, clears: false }
    }
}

struct Held {
    ask: Arc<Ask>,
    question: Question,
    askers: usize,
    /// The reason, if it was denied.
    outcome: Arc<OnceLock<Option<String>>>,
}

#[derive(Default)]
pub(super) struct Queue {
    held: Vec<Held>,
    count: u32,
}

impl Queue {
    pub fn concerns(&self, call: CallId) -> bool {
        self.held.iter().any(|held| held.ask.call == call)
    }
}

impl State {
    /// Whether the user has allowed `access`, or a folder above it.
    pub(super) fn is_covered(&self, call: Option<CallId>, access: &Access) -> bool {
        let allowed = call.iter().flat_map(|id| &self.calls[*id].allowed);
        self.is_allowed_exactly(call, access)
            || self.grants.iter().chain(allowed).any(|held| covers(held, access))
    }

    /// A guarded or secret file is allowed only by its own name.
    pub(super) fn is_allowed_exactly(&self, call: Option<CallId>, access: &Access) -> bool {
        let call = call.map(|id| &self.calls[id]);
        self.grants.contains(access)
            || call.is_some_and(|call| call.allowed.contains(access) || call.shown.contains(access))
    }

    /// Asks, unless this very thing has been answered for this call.
    pub(super) fn ask(&self, question: Question) -> Ruling {
        if self.is_allowed_exactly(Some(question.call), &question.access) {
            return Ruling::Pass;
        }
        match self.calls[question.call].refused.get(&question.access) {
            Some(reason) => Ruling::Refuse(Refusal::Denied(reason.clone())),
            None => Ruling::Ask(Box::new(question)),
        }
    }
}

impl Gate {
    /// Blocks until the question is answered. The same question from the same call is asked once.
    pub(super) fn hold(&self, question: Question, waiting: Waiting) -> Result<(), Refusal> {
        let deadline = self.ask_timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let mut state = self.state();
        let question = match state.ask(question) {
            Ruling::Ask(question) => *question,
            Ruling::Pass => return Ok(()),
            Ruling::Refuse(refusal) => return Err(refusal),
        };
        let is_same = |held: &Held| held.ask.call == question.call && held.ask.access == question.access;
        let index = match state.asks.held.iter().position(is_same) {
            Some(index) => index,
            None if state.asks.held.len() == MAX_WAITING => {
                let reason = format!("{MAX_WAITING} asks are waiting already");
                state.refuse(Some(question.call), question.access, &reason);
                return Err(Refusal::Denied(reason));
            }
            None => self.enqueue(&mut state, question),
        };
        let held = &mut state.asks.held[index];
        held.askers += 1;
        let (id, outcome) = (held.ask.id.clone(), held.outcome.clone());
        while let Some(index) = state.asks.held.iter().position(|held| held.ask.id == id) {
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                let reason = format!("{}, and nobody approved it", state.asks.held[index].ask.reason);
                self.resolve(&mut state, index, Decider::Timeout, Action::Deny, reason);
            } else if !waiting() {
                state.asks.held[index].askers -= 1;
                if state.asks.held[index].askers > 0 {
                    break;
                }
                self.resolve(&mut state, index, Decider::Timeout, Action::Deny, WITHDRAWN.into());
            } else {
                let _ = self.commit(&mut state);
                state = self
                    .answered
                    .wait_timeout(state, CHECK_ASKER_EVERY)
                    .unwrap_or_else(PoisonError::into_inner)
                    .0;
            }
        }
        self.commit(&mut state).map_err(|error| Refusal::Denied(error.cause))?;
        match outcome.get() {
            Some(None) => Ok(()),
            denied => Err(Refusal::Denied(denied.cloned().flatten().unwrap_or(WITHDRAWN.into()))),
        }
    }

    fn enqueue(&self, state: &mut State, question: Question) -> usize {
        state.asks.count += 1;
        let call = &state.calls[question.call];
        let ask = Ask {
            id: format!("{}-{}", self.session, state.asks.count),
            session: self.session.clone(),
            call: question.call,
            tool: call.tool.clone(),
            summary: match &question.access {
                Access::Command { command } => command.clone(),
                _ if question.whole_call => call.summary.clone(),
                access => access.describe(&self.policy.places.workspace),
            },
            reason: question.reason.clone(),
            detail: question.detail.clone(),
            access: question.access.clone(),
        };
        if self.ask_timeout != Some(Duration::ZERO) {
            state.note(
                Some(ask.call),
                Body::Ask { id: ask.id.clone(), summary: ask.summary.clone(), reason: ask.reason.clone() },
            );
        }
        state.asks.held.push(Held { ask: Arc::new(ask), question, askers: 0, outcome: Arc::default() });
        state.asks.held.len() - 1
    }

    fn resolve(&self, state: &mut State, index: usize, by: Decider, action: Action, reason: String) {
        let Held { question, outcome, .. } = state.asks.held.remove(index);
        let call = &mut state.calls[question.call];
        call.active = Instant::now();
        match action {
            Action::Allow => {
                call.allowed.push(question.access.clone());
                call.cleared |= question.clears;
            }
            Action::Deny if reason == WITHDRAWN => {}
            Action::Deny => drop(call.refused.insert(question.access.clone(), reason.clone())),
        }
        outcome.get_or_init(|| (action == Action::Deny).then(|| reason.clone()));
        let access = (!question.whole_call).then_some(question.access);
        state.note(Some(question.call), Body::Decision(Decision { action, by, reason, access }));
        self.answered.notify_all();
    }

    /// Adds a grant, and lets through the asks that were waiting for just that.
    pub(super) fn add_grant(&self, state: &mut State, access: Access) {
        while let Some(index) = state.asks.held.iter().position(|held| held.ask.access == access) {
            self.resolve(state, index, Decider::User, Action::Allow, FOR_THE_SESSION.into());
        }
        state.note(None, Body::Grant { access: access.clone() });
        state.grants.push(access);
    }

    /// Oldest first.
    pub fn pending(&self) -> Vec<Ask> {
        self.state().asks.held.iter().map(|held| Ask::clone(&held.ask)).collect()
    }

    /// With the number of asks that are waiting.
    pub fn oldest_ask(&self) -> (Option<Arc<Ask>>, usize) {
        let held = &self.state().asks.held;
        (held.first().map(|held| held.ask.clone()), held.len())
    }

    pub fn answer(&self, id: &str, answer: Answer) -> Result<()> {
        let mut state = self.state();
        let index = state.asks.held.iter().position(|held| held.ask.id == id);
        let index = index.ok_or_else(|| {
            Error::new(format!("no ask `{id}` is waiting")).hint("`chiton pending` lists them")
        })?;
        match answer {
            Answer::Once => {
                self.resolve(&mut state, index, Decider::User, Action::Allow, "allowed once".into())
            }
            Answer::Session => {
                let access = state.asks.held[index].ask.access.clone();
                self.add_grant(&mut state, access);
            }
            Answer::Deny(reason) => {
                let reason =
                    reason.filter(|reason| !reason.trim().is_empty()).unwrap_or("the user said no".into());
                self.resolve(&mut state, index, Decider::User, Action::Deny, reason);
            }
        }
        self.commit(&mut state)
    }

    pub(super) fn withdraw_asks(&self) {
        let mut state = self.state();
        while !state.asks.held.is_empty() {
            self.resolve(&mut state, 0, Decider::Timeout, Action::Deny, WITHDRAWN.into());
        }
    }
}

pub(super) const FOR_THE_SESSION: &str = "allowed for the session";
const WITHDRAWN: &str = "the agent stopped waiting for an answer";

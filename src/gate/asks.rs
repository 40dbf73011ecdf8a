//! Questions for the user, and the waiting for their answers.

use std::sync::{Arc, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::{Gate, Origin, Refusal, Ruling, State};
use crate::event::{Access, Action, Body, CallId, Decider, Decision, SessionId};

const MAX_WAITING: usize = 128;
const CHECK_ASKER_EVERY: Duration = Duration::from_millis(100);
const WITHDRAWN: &str = "the agent stopped waiting for an answer";
/// Sets what an approval would do apart from the reason to ask.
pub(super) const APPROVING: &str = "; approving";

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
    /// The program that wants it.
    pub who: String,
    pub tool: String,
    pub summary: String,
    pub reason: String,
    pub detail: Detail,
    /// The exact thing.
    pub access: Access,
    /// A pattern for it and its like.
    pub offer: Option<String>,
}

/// What an answer is about.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    WholeCall,
    Effect,
    /// One effect that no pattern covers, as on a guarded or secret file.
    NamedEffect,
    /// A call's first change to the workspace, which stands for its others.
    FirstChange,
}

pub(super) struct Question {
    pub call: CallId,
    pub who: String,
    pub access: Access,
    pub reason: String,
    pub detail: Detail,
    pub offer: Option<String>,
    pub reach: Reach,
    pub caution: Option<super::sends::Caution>,
}

impl Question {
    fn is_beside(&self, other: &Access) -> bool {
        let paths = self.access.path().zip(other.path());
        self.reach == Reach::Effect
            && paths.is_some_and(|(own, path)| {
                own.parent() == path.parent() && self.access.at(path) == *other
            })
    }
}

pub(super) struct Held {
    pub ask: Arc<Ask>,
    pub question: Question,
    /// Other calls that want the same thing.
    also_for: Vec<CallId>,
    askers: usize,
    /// The reason, if it was denied.
    outcome: Arc<OnceLock<Option<String>>>,
}

impl Held {
    /// Whether `question` should wait for this answer, instead of becoming an ask of its own.
    fn is_like(&self, question: &Question) -> bool {
        let own = &self.question;
        let is_same_call = self.question.call == question.call;
        let are_effects =
            own.reach == question.reach && matches!(own.reach, Reach::Effect | Reach::NamedEffect);
        own.access == question.access && (is_same_call || are_effects)
            || is_same_call
                && own.reach == Reach::FirstChange
                && question.reach == Reach::FirstChange
            || is_same_call && are_effects && question.is_beside(&own.access)
    }
}

#[derive(Default)]
pub(super) struct Queue {
    pub held: Vec<Held>,
    count: u32,
}

impl Queue {
    pub fn concerns(&self, call: CallId) -> bool {
        self.held
            .iter()
            .any(|held| held.ask.call == call || held.also_for.contains(&call))
    }
}

impl State {
    /// Asks, unless this very thing has been answered for this call.
    pub(super) fn ask(&self, question: Question) -> Ruling {
        let call = &self.calls[question.call];
        match call.refused.get(&question.access) {
            _ if call.is_allowed(&question.access, true) => Ruling::Pass,
            Some(reason) => Ruling::Refuse(Refusal::Denied(reason.clone())),
            None => Ruling::Ask(Box::new(question)),
        }
    }
}

impl Gate {
    pub(super) fn question(
        &self,
        call: CallId,
        origin: &Origin,
        access: Access,
        reason: String,
        reach: Reach,
    ) -> Question {
        let offer = self
            .policy
            .offer(&access)
            .filter(|_| reach != Reach::NamedEffect);
        Question {
            call,
            who: origin.program(),
            access,
            reason,
            detail: Detail::None,
            offer,
            reach,
            caution: None,
        }
    }

    /// A call that has had its answer on one file of a folder is not asked file by file: a no stands
    /// for the others, and after a yes the folder is what is asked about.
    pub(super) fn ask_about_path(&self, state: &mut State, mut question: Question) -> Ruling {
        let call = &state.calls[question.call];
        let path = question.access.path();
        let folder = path
            .filter(|path| !path.is_dir())
            .and_then(|path| self.policy.folder_to_offer(path));
        let Some(folder) = folder
            .map(|folder| question.access.at(folder))
            .filter(|_| self.has_listener())
        else {
            return state.ask(question);
        };
        let refused = call
            .refused
            .iter()
            .find(|(access, _)| question.is_beside(access) || **access == folder);
        if let Some(reason) = refused
            .map(|(_, reason)| reason.clone())
            .filter(|_| !call.refused.contains_key(&question.access))
        {
            return state.refuse(Some(question.call), question.access, &reason);
        }
        if call.allowed.iter().any(|access| question.is_beside(access)) {
            question.reason += &format!("{APPROVING} opens the whole folder to this call");
            question.access = folder;
        }
        state.ask(question)
    }

    fn has_listener(&self) -> bool {
        self.ask_timeout != Some(Duration::ZERO)
    }

    /// Blocks until the question, or one like it, is answered. Unless it was refused, rule on it again.
    pub(super) fn hold(&self, question: Question, waiting: Waiting) -> Result<(), Refusal> {
        let deadline = self
            .ask_timeout
            .and_then(|timeout| Instant::now().checked_add(timeout));
        let mut state = self.state();
        let question = match state.ask(question) {
            Ruling::Ask(question) => *question,
            Ruling::Pass | Ruling::Wait(_) => return Ok(()),
            Ruling::Refuse(refusal) => return Err(refusal),
        };
        let call = question.call;
        let access = question.access.clone();
        let index = match state
            .asks
            .held
            .iter()
            .position(|held| held.is_like(&question))
        {
            Some(index) => index,
            None if state.asks.held.len() == MAX_WAITING => {
                let reason = format!("{MAX_WAITING} asks are waiting already");
                state.refuse(Some(call), access, &reason);
                return Err(Refusal::Denied(reason));
            }
            None => self.enqueue(&mut state, question),
        };
        let held = &mut state.asks.held[index];
        held.askers += 1;
        held.also_for
            .extend((held.ask.call != call && !held.also_for.contains(&call)).then_some(call));
        let id = held.ask.id.clone();
        let outcome = held.outcome.clone();
        let is_own = held.ask.access == access;
        while let Some(index) = state.asks.held.iter().position(|held| held.ask.id == id) {
            let held = &mut state.asks.held[index];
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                let reason = format!(
                    "{}, and nobody approved it",
                    held.ask.reason.split(APPROVING).next().unwrap_or_default()
                );
                self.resolve(&mut state, index, Decider::Timeout, Action::Deny, reason);
            } else if !waiting() {
                held.askers -= 1;
                if held.askers > 0 {
                    break;
                }
                self.resolve(
                    &mut state,
                    index,
                    Decider::Timeout,
                    Action::Deny,
                    WITHDRAWN.into(),
                );
            } else {
                let _ = self.commit(&mut state);
                state = self
                    .answered
                    .wait_timeout(state, CHECK_ASKER_EVERY)
                    .unwrap_or_else(PoisonError::into_inner)
                    .0;
            }
        }
        let outcome = outcome.get().cloned().unwrap_or(Some(WITHDRAWN.into()));
        if let Some(reason) = outcome
            .as_ref()
            .filter(|reason| !is_own && *reason != WITHDRAWN)
        {
            state.refuse(Some(call), access, reason);
        }
        self.await_record(state, waiting)?;
        outcome.map_or(Ok(()), |reason| Err(Refusal::Denied(reason)))
    }

    fn enqueue(&self, state: &mut State, question: Question) -> usize {
        state.asks.count += 1;
        let call = &state.calls[question.call];
        let ask = Ask {
            id: format!("{}-{}", self.session, state.asks.count),
            session: self.session.clone(),
            call: question.call,
            who: question.who.clone(),
            tool: call.tool.clone(),
            summary: match &question.access {
                Access::Command { command } => command.clone(),
                _ if question.reach == Reach::WholeCall => call.summary.clone(),
                access => access.describe(&self.policy.places.workspace),
            },
            reason: question.reason.clone(),
            detail: match (&question.detail, &call.access) {
                (Detail::None, Some(Access::Command { command })) => {
                    Detail::Command(command.clone())
                }
                (detail, _) => detail.clone(),
            },
            access: question.access.clone(),
            offer: question.offer.clone(),
        };
        if self.has_listener() {
            state.note(
                Some(ask.call),
                Body::Ask {
                    id: ask.id.clone(),
                    summary: ask.summary.clone(),
                    reason: ask.reason.clone(),
                },
            );
        }
        state.asks.held.push(Held {
            ask: Arc::new(ask),
            question,
            also_for: Vec::new(),
            askers: 0,
            outcome: Arc::default(),
        });
        state.asks.held.len() - 1
    }

    pub(super) fn resolve(
        &self,
        state: &mut State,
        index: usize,
        by: Decider,
        action: Action,
        reason: String,
    ) {
        let Held {
            mut question,
            also_for,
            outcome,
            ..
        } = state.asks.held.remove(index);
        if let Some(caution) = question
            .caution
            .take()
            .filter(|_| (by, action) == (Decider::User, Action::Allow))
        {
            self.clear(state, caution);
        }
        for id in [question.call].into_iter().chain(also_for) {
            let call = &mut state.calls[id];
            call.active = Instant::now();
            match action {
                Action::Allow => {
                    call.allowed.push(question.access.clone());
                    call.cleared |= question.reach == Reach::FirstChange && by == Decider::User;
                }
                Action::Deny if reason == WITHDRAWN => {}
                Action::Deny => drop(call.refused.insert(question.access.clone(), reason.clone())),
            }
            let access = (question.reach != Reach::WholeCall).then(|| question.access.clone());
            state.note(
                Some(id),
                Body::Decision(Decision {
                    action,
                    by,
                    reason: reason.clone(),
                    access,
                }),
            );
        }
        outcome.get_or_init(|| (action == Action::Deny).then_some(reason));
        self.answered.notify_all();
    }

    /// Oldest first.
    pub fn pending(&self) -> Vec<Ask> {
        self.state()
            .asks
            .held
            .iter()
            .map(|held| Ask::clone(&held.ask))
            .collect()
    }

    /// With the number of asks that are waiting.
    pub fn oldest_ask(&self) -> (Option<Arc<Ask>>, usize) {
        let held = &self.state().asks.held;
        (held.first().map(|held| held.ask.clone()), held.len())
    }

    pub(super) fn withdraw_asks(&self) {
        let mut state = self.state();
        while !state.asks.held.is_empty() {
            self.resolve(
                &mut state,
                0,
                Decider::Timeout,
                Action::Deny,
                WITHDRAWN.into(),
            );
        }
    }
}

//! The asks that wait for an answer, and what the answers so far allow. The lock here is never held
//! across I/O.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::ask::{Ask, Detail, Question};
use super::permits::Permits;
use crate::event::{
    Access, Action, Body, CallId, Decider, Decision, Mode, Reason, SessionId, ToolName,
};
use crate::policy::answers::Signers;
use crate::policy::effects::AskScope;
use crate::sync::{Waiting, Waker, Wakers, lock};
use crate::timeline::Recorder;

const MAX_WAITING: usize = 128;
const CHECK_ASKER_EVERY: Duration = Duration::from_millis(100);

/// A yes, or the reason for a no.
pub type Outcome = Result<(), Reason>;

/// What an ask shows of the call that it is part of.
pub struct CallHeading {
    pub tool: ToolName,
    pub summary: String,
    pub command: Option<String>,
    pub description: Option<String>,
    pub sub_agent: Option<String>,
}

struct Pending {
    ask: Arc<Ask>,
    question: Question,
    /// Other calls that want the same thing.
    also_for: Vec<CallId>,
    /// How many threads wait for it.
    askers: usize,
    /// It does not time out while the approver is at work on it.
    is_with_approver: bool,
    outcome: Arc<OnceLock<Outcome>>,
}

#[derive(Default)]
struct State {
    mode: Mode,
    is_turn_trusted: bool,
    /// The calls that run on trial, until they are kept or taken back.
    on_trial: BTreeSet<CallId>,
    /// Oldest first.
    pending: Vec<Pending>,
    asks_so_far: u32,
    permits: HashMap<CallId, Permits>,
}

impl State {
    fn position(&self, id: &str) -> Option<usize> {
        self.pending.iter().position(|pending| pending.ask.id == id)
    }

    fn earlier_answer(&self, question: &Question) -> Option<Outcome> {
        let permits = self.permits.get(&question.call)?;
        let is_allowed = if question.is_signed_by_rule {
            permits.allowed.contains(&question.access)
        } else {
            permits.allow(&question.access, true)
        };
        if is_allowed {
            return Some(Ok(()));
        }
        permits.refused.get(&question.access).cloned().map(Err)
    }
}

pub struct Approvals {
    recorder: Arc<Recorder>,
    wake: Waker,
    session: SessionId,
    workspace: PathBuf,
    /// None waits for ever.
    timeout: Option<Duration>,
    has_approver: bool,
    state: Mutex<State>,
    answered: Condvar,
    /// Woken when an ask comes or goes.
    pub watchers: Wakers,
}

impl Approvals {
    pub fn new(
        recorder: Arc<Recorder>,
        wake: Waker,
        session: SessionId,
        workspace: PathBuf,
        mode: Mode,
        timeout: Option<Duration>,
        has_approver: bool,
    ) -> Self {
        let state = Mutex::new(State {
            mode,
            ..State::default()
        });
        Self {
            recorder,
            wake,
            session,
            workspace,
            timeout,
            has_approver,
            state,
            answered: Condvar::new(),
            watchers: Wakers::default(),
        }
    }

    pub fn mode(&self) -> Mode {
        lock(&self.state).mode
    }

    /// The mode that holds for a call just now, and the reason why `auto` lets something pass.
    pub fn mode_for(&self, call: Option<CallId>) -> (Mode, Reason) {
        let state = lock(&self.state);
        if call.is_some_and(|call| state.on_trial.contains(&call)) {
            (Mode::Auto, Reason::Tried)
        } else if state.is_turn_trusted {
            (Mode::Auto, Reason::TurnTrusted)
        } else {
            (state.mode, Reason::AutoMode)
        }
    }

    pub fn is_turn_trusted(&self) -> bool {
        lock(&self.state).is_turn_trusted
    }

    /// Until `end_turn`, calls are judged as in `auto`. So are those that wait, besides the ask that is being answered.
    pub fn trust_turn(&self, answered: &str) {
        let mut state = lock(&self.state);
        state.is_turn_trusted = true;
        let passes_now =
            |pending: &Pending| pending.question.is_for_the_mode && pending.ask.id != answered;
        while let Some(index) = state.pending.iter().position(passes_now) {
            self.resolve_at(
                &mut state,
                index,
                Decider::Rule,
                Action::Allow,
                Reason::TurnTrusted,
            );
        }
        (self.wake)();
    }

    pub fn end_turn(&self) {
        if std::mem::take(&mut lock(&self.state).is_turn_trusted) {
            (self.wake)();
        }
    }

    pub fn is_on_trial(&self, call: CallId) -> bool {
        lock(&self.state).on_trial.contains(&call)
    }

    pub fn trials(&self) -> Vec<CallId> {
        lock(&self.state).on_trial.iter().copied().collect()
    }

    /// False if its trial was over already.
    pub fn end_trial(&self, call: CallId) -> bool {
        lock(&self.state).on_trial.remove(&call)
    }

    pub fn set_mode(&self, mode: Mode) {
        // Noted under the lock, so that the record precedes whatever the new mode lets pass.
        let mut state = lock(&self.state);
        state.mode = mode;
        state.is_turn_trusted = false;
        self.recorder.note(None, Body::Mode { mode });
    }

    /// False if every ask is denied at once.
    pub fn has_listener(&self) -> bool {
        self.has_approver || self.timeout != Some(Duration::ZERO)
    }

    pub fn note_approver_done(&self, id: &str) {
        let mut state = lock(&self.state);
        if let Some(index) = state.position(id) {
            state.pending[index].is_with_approver = false;
            self.answered.notify_all();
        }
    }

    /// Looks at what a call may do. This leaves no entry behind for a call that has been forgotten.
    pub fn permits<T>(&self, call: CallId, read: impl FnOnce(&Permits) -> T) -> T {
        match lock(&self.state).permits.get(&call) {
            Some(permits) => read(permits),
            None => read(&Permits::default()),
        }
    }

    pub fn change_permits<T>(&self, call: CallId, change: impl FnOnce(&mut Permits) -> T) -> T {
        change(lock(&self.state).permits.entry(call).or_default())
    }

    /// Takes back from every call what a grant that is being revoked covers.
    pub fn disallow(&self, is_covered: impl Fn(&Access) -> bool) {
        for permits in lock(&self.state).permits.values_mut() {
            permits.allowed.retain(|access| !is_covered(access));
        }
    }

    pub fn forget(&self, calls: &[CallId]) {
        let mut state = lock(&self.state);
        for call in calls {
            state.permits.remove(call);
        }
    }

    /// The answer that this call has had about this very thing.
    pub fn earlier_answer(&self, question: &Question) -> Option<Outcome> {
        lock(&self.state).earlier_answer(question)
    }

    pub fn is_asking(&self, call: CallId) -> bool {
        let concerns =
            |pending: &Pending| pending.ask.call == call || pending.also_for.contains(&call);
        lock(&self.state).pending.iter().any(concerns)
    }

    /// Oldest first.
    pub fn pending(&self) -> Vec<Arc<Ask>> {
        lock(&self.state)
            .pending
            .iter()
            .map(|pending| pending.ask.clone())
            .collect()
    }

    pub fn question(&self, id: &str) -> Option<Question> {
        let state = lock(&self.state);
        Some(state.pending[state.position(id)?].question.clone())
    }

    /// Blocks until the question, or one like it, is answered.
    pub fn ask(&self, question: Question, heading: CallHeading, waiting: Waiting) -> Outcome {
        let call = question.call;
        let access = question.access.clone();
        let mut state = lock(&self.state);
        if let Some(outcome) = state.earlier_answer(&question) {
            return outcome;
        }
        let like_it = state
            .pending
            .iter()
            .position(|pending| pending.question.stands_for(&question));
        let index = match like_it {
            Some(index) => index,
            None if state.pending.len() == MAX_WAITING => {
                let reason = Reason::TooManyAsks(MAX_WAITING);
                self.recorder.note_refusal(Some(call), access, &reason);
                return Err(reason);
            }
            None => self.enqueue(&mut state, question, heading),
        };
        let pending = &mut state.pending[index];
        pending.askers += 1;
        if pending.ask.call != call && !pending.also_for.contains(&call) {
            pending.also_for.push(call);
        }
        let ask = pending.ask.clone();
        let outcome = pending.outcome.clone();
        if !self.has_listener() {
            self.time_out(&mut state, index);
        }
        drop(state);

        self.wait_for(&ask.id, waiting);
        let outcome = outcome.get().cloned().unwrap_or(Err(Reason::Withdrawn));
        if let Err(reason) = &outcome
            && ask.access != access
            && *reason != Reason::Withdrawn
        {
            self.recorder.note_refusal(Some(call), access, reason);
        }
        outcome
    }

    /// Returns when the ask is resolved, or this asker has left it to the others.
    fn wait_for(&self, id: &str, waiting: Waiting) {
        let deadline = self
            .timeout
            .and_then(|timeout| Instant::now().checked_add(timeout));
        loop {
            // A failure is met again before the effect goes ahead.
            let _ = self.recorder.commit();
            let is_waiting = waiting();
            let mut state = lock(&self.state);
            let Some(index) = state.position(id) else {
                return;
            };
            if deadline.is_some_and(|deadline| Instant::now() >= deadline)
                && !state.pending[index].is_with_approver
            {
                return self.time_out(&mut state, index);
            }
            if !is_waiting {
                state.pending[index].askers -= 1;
                if state.pending[index].askers == 0 {
                    self.resolve_at(
                        &mut state,
                        index,
                        Decider::Timeout,
                        Action::Deny,
                        Reason::Withdrawn,
                    );
                }
                return;
            }
            let woken = self.answered.wait_timeout(state, CHECK_ASKER_EVERY);
            if woken
                .unwrap_or_else(PoisonError::into_inner)
                .0
                .position(id)
                .is_none()
            {
                return;
            }
        }
    }

    fn enqueue(&self, state: &mut State, question: Question, heading: CallHeading) -> usize {
        state.asks_so_far += 1;
        let ask = Ask {
            id: format!("{}-{}", self.session, state.asks_so_far),
            session: self.session.clone(),
            call: question.call,
            who: question.who.clone(),
            tool: heading.tool,
            summary: match &question.access {
                Access::Command { command } => command.clone(),
                _ if question.scope == AskScope::WholeCall => heading.summary,
                access => access.describe(&self.workspace),
            },
            reason: question.explanation(),
            detail: match (&question.detail, heading.command) {
                (Detail::None, Some(command)) => Detail::Command(command),
                (detail, _) => detail.clone(),
            },
            access: question.access.clone(),
            offer: question.offer.clone(),
            scripts: question.outline.scripts.clone(),
            description: heading.description,
            sub_agent: heading.sub_agent,
            can_try: question.can_try,
            effects: question.effects.clone(),
            irreversible: question.is_irreversible,
            signers: question
                .signers
                .as_ref()
                .map(Signers::fingerprints)
                .unwrap_or_default(),
        };
        if self.has_listener() {
            let event = Body::Ask {
                id: ask.id.clone(),
                summary: ask.summary.clone(),
                reason: ask.reason.clone(),
                signers: ask.signers.clone(),
            };
            self.recorder.note(Some(ask.call), event);
            self.watchers.wake();
            (self.wake)();
        }
        state.pending.push(Pending {
            ask: Arc::new(ask),
            question,
            also_for: Vec::new(),
            askers: 0,
            is_with_approver: self.has_approver,
            outcome: Arc::default(),
        });
        state.pending.len() - 1
    }

    fn time_out(&self, state: &mut State, index: usize) {
        let reason = Reason::Unanswered(state.pending[index].question.reason.clone().into());
        self.resolve_at(state, index, Decider::Timeout, Action::Deny, reason);
    }

    /// False if no such ask waits.
    pub fn resolve(&self, id: &str, by: Decider, action: Action, reason: Reason) -> bool {
        let mut state = lock(&self.state);
        let Some(index) = state.position(id) else {
            return false;
        };
        self.resolve_at(&mut state, index, by, action, reason);
        true
    }

    fn resolve_at(
        &self,
        state: &mut State,
        index: usize,
        by: Decider,
        action: Action,
        reason: Reason,
    ) {
        let Pending {
            question,
            also_for,
            outcome,
            ..
        } = state.pending.remove(index);
        for call in [question.call].into_iter().chain(also_for) {
            let permits = state.permits.entry(call).or_default();
            permits.answered = Some(Instant::now());
            // After these two, the guard judges the call afresh, as `auto` would.
            let stands = !question.is_about_content && reason != Reason::TurnTrusted;
            if reason == Reason::Tried {
                permits.tried = Some(question.access.clone());
                state.on_trial.insert(call);
            } else if stands && action == Action::Allow {
                permits.allowed.push(question.access.clone());
                permits.may_change_workspace |=
                    question.scope == AskScope::FirstChange && by != Decider::Rule;
            } else if stands && reason != Reason::Withdrawn {
                permits
                    .refused
                    .insert(question.access.clone(), reason.clone());
            }
            let access = (question.scope != AskScope::WholeCall).then(|| question.access.clone());
            self.recorder.note(
                Some(call),
                Body::Decision(Decision::new(action, by, &reason, access)),
            );
        }
        outcome.get_or_init(|| {
            if action == Action::Allow {
                Ok(())
            } else {
                Err(reason)
            }
        });
        self.answered.notify_all();
        self.watchers.wake();
        (self.wake)();
    }

    pub fn withdraw_all(&self) {
        let mut state = lock(&self.state);
        while !state.pending.is_empty() {
            self.resolve_at(
                &mut state,
                0,
                Decider::Timeout,
                Action::Deny,
                Reason::Withdrawn,
            );
        }
    }
}

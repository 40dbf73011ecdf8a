//! The session's side of the protocol: each command is a call of one part of the gate.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::stage::{Request, Stage};
use crate::approvals::{Answerer, Ask};
use crate::error::{Error, Result};
use crate::event::{SessionId, redact};
use crate::gate::Gate;
use crate::lineage::Story;
use crate::process::FrozenBy;
use crate::protocol::{Activity, Command, Handle, Line, Overview, Reply, Service, Status};
use crate::sandbox;
use crate::terminal::Report;

pub struct GateService {
    pub gate: Arc<Gate>,
    /// None for a headless session.
    stage: Option<Arc<Stage>>,
    pub(super) asks_elsewhere: AtomicUsize,
}

impl GateService {
    pub(super) fn new(gate: Arc<Gate>, stage: Option<Arc<Stage>>) -> Self {
        Self {
            gate,
            stage,
            asks_elsewhere: 0.into(),
        }
    }

    /// The agent's own word comes before the hooks', which do not tell of a turn that the user has interrupted.
    fn activity(&self, is_asking: bool) -> Activity {
        let context = &self.gate.context;
        let report = self
            .stage
            .as_ref()
            .and_then(|stage| stage.terminal.emulator().report);
        let is_at_work = || {
            context
                .hooks
                .is_in_turn()
                .unwrap_or_else(|| !context.calls.open_calls().is_empty())
        };
        if context.tree.is_frozen_by(FrozenBy::User) || context.tree.is_frozen_by(FrozenBy::Hangup)
        {
            return Activity::Frozen;
        }
        match report {
            _ if is_asking => Activity::Waiting,
            Some(Report::Blocked) => Activity::Waiting,
            Some(Report::Working) => Activity::Working,
            // With no terminal there is nobody to wait for.
            None if self.stage.is_none() || is_at_work() => Activity::Working,
            Some(Report::Idle) | None => Activity::Idle,
        }
    }

    fn asks(&self) -> Vec<Ask> {
        let pending = self.gate.context.approvals.pending();
        pending.into_iter().map(Arc::unwrap_or_clone).collect()
    }

    fn overview(&self) -> Overview {
        let calls = &self.gate.context.calls;
        let asks = self.asks();
        let latest = calls.open_calls().into_iter().map(|call| call.id).max();
        Overview {
            activity: self.activity(!asks.is_empty()),
            call: latest.map(|call| redact(&calls.title(call))),
            asks,
            ports: self.gate.network.servers.listening(),
            has_screen: self.stage.is_some(),
        }
    }

    fn with_earlier<T>(
        &self,
        session: &SessionId,
        work: impl FnOnce(Handle) -> Result<T>,
    ) -> Result<T> {
        let context = &self.gate.context;
        let info = context
            .store
            .find_session(Some(&session.0), &context.policy.places.workspace)?;
        work(Handle::open(&context.store, &info, sandbox::PROBE)?)
    }
}

impl Service for GateService {
    fn execute(&self, command: Command) -> Result<Reply> {
        let Gate {
            context,
            permissions,
            changes,
            undo,
            ..
        } = &*self.gate;
        Ok(match command {
            Command::Pending => Reply::Asks(self.asks()),
            Command::Overview => Reply::Overview(self.overview()),
            Command::Answer(id, answer, ssh_agent) => Reply::Grants(permissions.answer(
                &id,
                answer,
                Answerer::User(ssh_agent.as_deref()),
            )?),
            Command::Grant(access, approval) => {
                Reply::Grants(permissions.grant(&access, &approval)?)
            }
            Command::Grants => Reply::Grants(permissions.list()),
            Command::Revoke(id) => Reply::Found(permissions.revoke(&id)?),
            Command::Block(host) => done(permissions.block(&host))?,
            Command::SetMode(mode) => {
                context.approvals.set_mode(mode);
                done(context.recorder.commit())?
            }
            Command::Control(action) => done(context.control(action, FrozenBy::User))?,
            Command::Settle => done(changes.settle_lineage())?,
            Command::Plan(step) => Reply::Plan(undo.plan(step)?.into()),
            Command::PlanEarlier(session, step) => Reply::Plan(
                self.with_earlier(&session, |earlier| earlier.plan(step))?
                    .into(),
            ),
            Command::Restore(plan) if plan.session == context.session => done(undo.restore(&plan))?,
            Command::Restore(plan) => done(self.with_earlier(&plan.session, |earlier| {
                undo.with_writes_held(|| earlier.restore(&plan))
            }))?,
            Command::Comment(comment) => done(context.store.side_files().add_comment(&comment))?,
            Command::EndWriters(plan) => Reply::Plan(undo.end_writers(&plan)?.into()),
            Command::Why(path) => {
                changes.settle_lineage()?;
                Reply::Lines(Story::tell(
                    &context.store,
                    &path,
                    &context.policy.places.workspace,
                )?)
            }
        })
    }

    fn status(&self) -> Status {
        let context = &self.gate.context;
        let asks = context.approvals.pending();
        Status {
            activity: self.activity(!asks.is_empty()),
            moved_ports: self.gate.network.servers.ports.moved(),
            asks_elsewhere: self.asks_elsewhere.load(Ordering::SeqCst),
            mode: context.approvals.mode(),
            is_turn_trusted: context.approvals.is_turn_trusted(),
            agent_mode: context.hooks.agent_mode(),
            asks,
            is_frozen: context.tree.is_frozen(),
            is_frozen_by_user: context.tree.is_frozen_by(FrozenBy::User),
            waits_for_store: context.recorder.trouble().is_some(),
            are_hooks_silent: context.hooks.are_silent(),
        }
    }

    fn door(&self) -> Result<Box<dyn FnOnce(Line)>> {
        let stage = self.stage.clone().ok_or_else(|| {
            Error::new(format!("session {} is headless, and has no screen", self.gate.context.session))
                .hint("`chiton log --follow` shows its calls, and `chiton run --detach` starts a session that has one")
        })?;
        Ok(Box::new(move |line| stage.request(Request::Admit(line))))
    }
}

fn done(result: Result<()>) -> Result<Reply> {
    result.map(|()| Reply::Done)
}

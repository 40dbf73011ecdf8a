//! The session's side of the protocol: each command is a call of one part of the gate.

use std::sync::Arc;

use crate::error::Result;
use crate::event::SessionId;
use crate::gate::Gate;
use crate::lineage::Story;
use crate::process::FrozenBy;
use crate::protocol::{Command, Handle, Reply, Service, Status};
use crate::sandbox;

pub struct GateService(pub Arc<Gate>);

impl GateService {
    fn with_earlier<T>(
        &self,
        session: &SessionId,
        work: impl FnOnce(Handle) -> Result<T>,
    ) -> Result<T> {
        let context = &self.0.context;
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
        } = &*self.0;
        Ok(match command {
            Command::Pending => Reply::Asks(
                context
                    .approvals
                    .pending()
                    .into_iter()
                    .map(Arc::unwrap_or_clone)
                    .collect(),
            ),
            Command::Answer(id, answer) => Reply::Grants(permissions.answer(&id, answer)?),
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
            Command::Control(action) => done(context.control(action))?,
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
        let context = &self.0.context;
        Status {
            mode: context.approvals.mode(),
            is_turn_trusted: context.approvals.is_turn_trusted(),
            agent_mode: context.hooks.agent_mode(),
            asks: context.approvals.pending(),
            is_frozen: context.tree.is_frozen(),
            is_frozen_by_user: context.tree.is_frozen_by(FrozenBy::User),
            waits_for_store: context.recorder.trouble().is_some(),
            are_hooks_silent: context.hooks.are_silent(),
        }
    }
}

fn done(result: Result<()>) -> Result<Reply> {
    result.map(|()| Reply::Done)
}

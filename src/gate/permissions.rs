//! What the user allows, blocks and revokes while the session runs, and what that does to open connections.

use std::sync::Arc;

use super::call_judge::CallJudge;
use super::context::Context;
use super::network::flows::Flows;
use crate::approvals::{Answer, Answerer, Approval, Grants, Leases};
use crate::error::{Error, Result};
use crate::event::{Access, Grant, Host, Reason};
use crate::policy::Ruling;

pub struct Permissions {
    pub(super) context: Arc<Context>,
    pub(super) judge: Arc<CallJudge>,
    pub(super) flows: Arc<Flows>,
    pub(super) grants: Grants,
    pub leases: Leases,
}

impl Permissions {
    /// Returns the grants that it made.
    pub fn answer(&self, ask: &str, answer: Answer, answerer: Answerer) -> Result<Vec<Grant>> {
        let made = self.grants.answer(ask, answer, answerer)?;
        self.context.recorder.commit()?;
        Ok(made)
    }

    /// Allows something that nobody is asking about.
    pub fn grant(&self, access: &Access, approval: &Approval) -> Result<Vec<Grant>> {
        if let Some(reason) = self.judge.beyond_grants(access) {
            return Err(Error::new(reason.to_string()));
        }
        self.grants.unblock(access);
        if let Ruling::Deny(reason) = self.by_policy(access) {
            let what = access.describe(&self.context.policy.places.workspace);
            return Err(Error::new(format!(
                "cannot allow the agent to {what}: {reason}"
            )));
        }
        let made = self.grants.grant(access, approval)?;
        self.context.recorder.commit()?;
        Ok(made)
    }

    fn by_policy(&self, access: &Access) -> Ruling {
        let policy = &self.context.policy;
        match access {
            Access::Read { path } => policy.judge_read(path, false).into(),
            Access::Write { path } => policy.judge_write(path, false).into(),
            Access::Connect(host) => policy.judge_host(host).into(),
            Access::Socket { path } => self.judge.network.by_socket(path),
            Access::Request(_) | Access::SshKey { .. } | Access::GpgKey { .. } => {
                policy.limiting_rule(access).unwrap_or_default()
            }
            Access::Other { .. } => Ruling::Deny(Reason::Unsupported(
                "the sandbox has no way to allow it".into(),
            )),
            Access::Command { .. } | Access::Tool { .. } => Ruling::Allow,
        }
    }

    /// Denies a host for the rest of the session, and closes its connections.
    pub fn block(&self, host: &Host) -> Result<()> {
        self.grants.block(host)?;
        self.flows.review(true);
        self.context.recorder.commit()
    }

    /// This session's grants and leases, and the saved grants that it uses.
    pub fn list(&self) -> Vec<Grant> {
        [self.grants.list(), self.leases.running()].concat()
    }

    /// False if no grant or lease has this id.
    pub fn revoke(&self, id: &str) -> Result<bool> {
        let was_found = if let Some(name) = self.leases.revoke(id) {
            // A reply or a WebSocket could go on for ever.
            let credential = self
                .context
                .policy
                .credentials
                .iter()
                .find(|credential| credential.name == name);
            self.flows
                .cut_where(|host| credential.is_some_and(|credential| credential.goes_to(host)));
            Ok(true)
        } else {
            let was_found = self.grants.revoke(id);
            self.flows.review(true);
            was_found
        };
        self.context.recorder.commit()?;
        was_found
    }
}

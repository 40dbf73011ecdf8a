//! The user's answers, and the grants that they leave behind.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::asks::{Question, Reach};
use super::{Gate, State, servers};
use crate::error::{Error, Result};
use crate::event::{Access, Action, Body, CallId, Decider, Decision, Grant, Host};
use crate::policy::grants::{self, Term};
use crate::policy::rules::{Rule, RuleAction, RuleText};
use crate::policy::{Level, Verdict};

/// The source of the rules that `block` makes.
const BLOCKED: &str = "the network pane";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Approval {
    /// None for the exact thing.
    pub pattern: Option<String>,
    pub term: Term,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Allow(Approval),
    Deny(Option<String>),
}

impl Approval {
    pub fn exactly(term: Term) -> Self {
        Self {
            pattern: None,
            term,
        }
    }
}

impl Gate {
    /// Whether an answer or a rule allows `access`. With `by_name`, no folder or pattern counts.
    pub(super) fn is_allowed(
        &self,
        state: &State,
        call: Option<CallId>,
        access: &Access,
        by_name: bool,
    ) -> bool {
        let rules = &self.policy.rules;
        call.is_some_and(|call| state.calls[call].is_allowed(access, by_name))
            || if by_name {
                rules.allow_by_name(access)
            } else {
                rules.allow(access)
            }
    }

    /// Returns the grants that it made.
    pub fn answer(&self, id: &str, answer: Answer) -> Result<Vec<Grant>> {
        let mut state = self.state();
        let index = state.asks.held.iter().position(|held| held.ask.id == id);
        let index = index.ok_or_else(|| {
            Error::new(format!("no ask `{id}` is waiting")).hint("`chiton pending` lists them")
        })?;
        let ask = state.asks.held[index].ask.clone();
        let (action, reason, made) = match answer {
            Answer::Deny(reason) => (
                Action::Deny,
                reason
                    .filter(|reason| !reason.trim().is_empty())
                    .unwrap_or("the user said no".into()),
                Vec::new(),
            ),
            Answer::Allow(Approval {
                pattern: None,
                term: Term::Once,
            }) => (Action::Allow, "allowed once".into(), Vec::new()),
            // Its reach is fixed, and the ask has said what it is.
            Answer::Allow(_)
                if state.asks.held[index].question.caution.is_some()
                    && matches!(ask.access, Access::Other { .. }) =>
            {
                (Action::Allow, "allowed once".into(), Vec::new())
            }
            Answer::Allow(approval) => {
                let mut rules = self.rules_for(&ask.access, &approval)?;
                if !self
                    .policy
                    .is_matched_by(&ask.access, self.rules_for(&ask.access, &approval)?)
                {
                    return Err(Error::new("the pattern does not match what is being asked")
                        .hint("widen it, or allow only what is asked"));
                }
                if approval.term == Term::Once {
                    state.calls[ask.call].patterns.append(&mut rules);
                }
                (
                    Action::Allow,
                    format!("allowed {}", approval.term),
                    self.add_grants(&mut state, rules, approval.term)?,
                )
            }
        };
        self.resolve(&mut state, index, Decider::User, action, reason);
        self.release_covered_asks(&mut state).map(|()| made)
    }

    /// Denies a host for the rest of the session, and closes its connections.
    pub fn block(&self, host: &Host) -> Result<()> {
        let action = RuleAction::Deny;
        let reason = Some("the user blocked this host");
        let text = RuleText {
            host: Some(host.to_string()),
            action,
            reason: reason.map(Into::into),
            ..RuleText::default()
        };
        self.policy
            .rules
            .add([Rule::new(text, BLOCKED, &self.policy.places)?]);
        let mut state = self.state();
        let reason = "you blocked it for the session".into();
        let access = Some(Access::Connect(host.clone()));
        state.note(
            None,
            Body::Decision(Decision {
                action: Action::Deny,
                by: Decider::User,
                reason,
                access,
            }),
        );
        self.tend_flows(&mut state, true);
        self.commit(&mut state)
    }

    /// Allows something that nobody is asking about.
    pub fn grant(&self, access: &Access, approval: &Approval) -> Result<Vec<Grant>> {
        if let Some(reason) = self.beyond_grants(access) {
            return Err(Error::new(reason));
        }
        self.policy
            .rules
            .remove(|rule| rule.source == BLOCKED && rule.covers(access));
        let verdict = match access {
            Access::Read { path } => self.policy.judge_read(path, false).into(),
            Access::Write { path } => self.policy.judge_write(path, false).into(),
            Access::Connect(host) => self.policy.judge_host(host).into(),
            Access::Socket { path } => self
                .policy
                .socket(path, servers::program_behind(path).as_deref()),
            Access::Request(_) | Access::SshKey { .. } => {
                self.limiting_rule(access).unwrap_or(Verdict::Allow)
            }
            Access::Other { .. } => Verdict::Deny("the sandbox has no way to allow it".into()),
            Access::Command { .. } | Access::Tool { .. } => Verdict::Allow,
        };
        if let Verdict::Deny(reason) = verdict {
            let what = access.describe(&self.policy.places.workspace);
            return Err(Error::new(format!(
                "cannot allow the agent to {what}: {reason}"
            )));
        }
        let mut state = self.state();
        let made = self.add_grants(&mut state, self.rules_for(access, approval)?, approval.term)?;
        self.release_covered_asks(&mut state).map(|()| made)
    }

    fn rules_for(
        &self,
        access: &Access,
        Approval { pattern, term }: &Approval,
    ) -> Result<Vec<Rule>> {
        grants::rules_for(
            access,
            pattern.as_deref(),
            *term,
            &format!("session {}", self.session),
            &self.policy.places,
        )
    }

    fn add_grants(&self, state: &mut State, rules: Vec<Rule>, term: Term) -> Result<Vec<Grant>> {
        let mut made = Vec::new();
        for rule in rules {
            if self.policy.rules.revoke(&rule.id()).is_none() {
                term.file(&self.policy.places)
                    .map(|file| grants::save(&file, &rule.text))
                    .transpose()?;
            }
            made.push(rule.as_grant());
            state.note(None, Body::Grant(rule.as_grant()));
            self.policy.rules.add([rule]);
        }
        Ok(made)
    }

    fn release_covered_asks(&self, state: &mut State) -> Result<()> {
        while let Some(index) = state
            .asks
            .held
            .iter()
            .position(|held| self.is_settled(state, &held.question))
        {
            self.resolve(
                state,
                index,
                Decider::Rule,
                Action::Allow,
                "a grant covers it".into(),
            );
        }
        self.commit(state)
    }

    fn is_settled(
        &self,
        state: &State,
        Question {
            call,
            access,
            reach,
            ..
        }: &Question,
    ) -> bool {
        let policy = &self.policy;
        let with_tool_rules = |judgement| {
            policy.judge_tool(
                &state.calls[*call].tool,
                &state.calls[*call].arguments,
                judgement,
            )
        };
        let judgement = match access {
            _ if *reach != Reach::WholeCall => {
                return self.is_allowed(state, Some(*call), access, *reach == Reach::NamedEffect);
            }
            // What else it names was part of the ask, and a grant does not speak for that.
            _ if state.calls[*call].names_more => return false,
            Access::Command { command } => policy.judge_script(command, &policy.places.workspace),
            Access::Read { path } => policy.judge_read(path, self.is_secret(path)),
            Access::Write { path } => policy.judge_write(path, false),
            _ => {
                return policy.rules.allow(access)
                    && with_tool_rules(crate::policy::Judgement::read_only()).level < Level::Ask;
            }
        };
        with_tool_rules(judgement).level == Level::Granted
    }

    /// This session's grants and leases, and the saved grants that it uses.
    pub fn grants(&self) -> Vec<Grant> {
        let is_grant = |rule: &Rule| rule.is_grant || rule.is_users_own(&self.policy.places);
        self.policy
            .rules
            .matching(is_grant)
            .iter()
            .map(|rule| rule.as_grant())
            .chain(self.running_leases())
            .collect()
    }

    /// Ends a grant here, and takes it out of the file that holds it. False if there is none with this id.
    pub fn revoke(&self, id: &str) -> Result<bool> {
        if self.revoke_lease(id) {
            return self
                .record(None, Body::Revoke { id: id.into() })
                .map(|()| true);
        }
        let is_it = |rule: &Rule| rule.action() == RuleAction::Allow && rule.id() == id;
        let Some(rule) = self.policy.rules.matching(is_it).pop() else {
            return Ok(false);
        };
        self.policy.rules.revoke(id);
        self.state().calls.disallow(|access| rule.covers(access));
        self.tend_flows(&mut self.state(), true);
        self.record(None, Body::Revoke { id: id.into() })?;
        if rule.is_users_own(&self.policy.places) {
            grants::remove(Path::new(&rule.source), &rule.text)?;
        }
        Ok(true)
    }
}

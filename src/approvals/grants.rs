//! The user's answers, and the grants that they leave behind.

use std::path::Path;
use std::sync::{Arc, Mutex};

use super::ask::{Answer, Approval, Ask, Question};
use super::queue::Approvals;
use super::signing;
use crate::error::{Error, Result};
use crate::event::signature::Signature;
use crate::event::{
    Access, Action, Body, Decider, Decision, Grant, Host, Reason, SessionId, ToolName,
};
use crate::policy::effects::AskScope;
use crate::policy::grants::{self, Term};
use crate::policy::rules::{Rule, RuleAction, RuleText};
use crate::policy::{Judgement, Level, Policy};
use crate::sync::lock;
use crate::timeline::Recorder;

/// The source of the rules that `block` makes.
const BLOCKED: &str = "the network pane";

/// Says whether a file is a secret.
pub type SecretTest = Box<dyn Fn(&Path) -> bool + Send + Sync>;

#[derive(Clone, Copy)]
pub enum Answerer<'a> {
    /// With the socket of their ssh-agent.
    User(Option<&'a Path>),
    /// With its reason, which may be empty.
    Approver(&'a str),
}

pub struct Grants {
    policy: Arc<Policy>,
    recorder: Arc<Recorder>,
    approvals: Arc<Approvals>,
    session: SessionId,
    is_secret: SecretTest,
    /// Of two answers to one ask, only the first may leave a grant. It also keeps two changes to a file of
    /// saved grants from overwriting each other.
    changing: Mutex<()>,
}

impl Grants {
    pub fn new(
        policy: Arc<Policy>,
        recorder: Arc<Recorder>,
        approvals: Arc<Approvals>,
        session: SessionId,
        is_secret: SecretTest,
    ) -> Self {
        Self {
            policy,
            recorder,
            approvals,
            session,
            is_secret,
            changing: Mutex::default(),
        }
    }

    /// Checks that this yes may come from `answerer`, and has it signed if it must be. That may take a touch.
    fn vouch_for(
        &self,
        ask: &Ask,
        question: &Question,
        answer: &Answer,
        answerer: Answerer,
    ) -> Result<Option<Signature>> {
        let may_be_irreversible = self
            .policy
            .approver
            .as_ref()
            .is_some_and(|approver| approver.irreversible);
        let is_once = *answer == Answer::Allow(Approval::exactly(Term::Once));
        match (answerer, &question.signers) {
            _ if matches!(answer, Answer::Deny(_)) => Ok(None),
            (Answerer::Approver(_), Some(_)) => Err(Error::new("a yes to it must be signed")),
            (Answerer::Approver(_), None) if question.is_irreversible && !may_be_irreversible => {
                Err(Error::new(
                    "undo could not reverse it, and `approver.irreversible` is not set",
                ))
            }
            (_, None) => Ok(None),
            _ if question.is_signed_by_rule && !is_once => Err(Error::new(
                "a rule wants each yes to this signed, so it can only be allowed once",
            )),
            (Answerer::User(ssh_agent), Some(signers)) => {
                signing::sign(ask, answer, signers, ssh_agent).map(Some)
            }
        }
    }

    /// Returns the grants that it made.
    pub fn answer(&self, id: &str, answer: Answer, answerer: Answerer) -> Result<Vec<Grant>> {
        let not_waiting =
            || Error::new(format!("no ask `{id}` is waiting")).hint("`chiton pending` lists them");
        let ask = self
            .approvals
            .pending()
            .into_iter()
            .find(|ask| ask.id == id);
        let (ask, question) = ask
            .zip(self.approvals.question(id))
            .ok_or_else(not_waiting)?;
        let signature = self.vouch_for(&ask, &question, &answer, answerer)?;
        let _one_at_a_time = lock(&self.changing);
        self.approvals.question(id).ok_or_else(not_waiting)?;
        if let Some(signature) = signature {
            self.recorder
                .note(Some(ask.call), Body::Signature(signature));
        }
        if let (Answer::Deny(_), Some(on_denial)) = (&answer, &question.on_denial) {
            on_denial()?;
        }
        if answer == Answer::TrustTurn {
            self.approvals.trust_turn(id);
        }
        let (action, reason, made) = match answer {
            Answer::Try if question.can_try => (Action::Allow, Reason::Tried, Vec::new()),
            Answer::Try => return Err(self.cannot_try(&question)),
            Answer::Allow(_) | Answer::TrustTurn if question.effects.is_some() => {
                (Action::Allow, Reason::Kept, Vec::new())
            }
            Answer::TrustTurn => {
                self.approve(&question, &Approval::exactly(Term::Once))?;
                (
                    Action::Allow,
                    Reason::Approved("for this turn".into()),
                    Vec::new(),
                )
            }
            Answer::Deny(Some(message)) if !message.trim().is_empty() => {
                (Action::Deny, Reason::UserMessage(message), Vec::new())
            }
            Answer::Deny(_) => (Action::Deny, Reason::UserDenied, Vec::new()),
            Answer::Allow(approval) => {
                let (term, made) = self.approve(&question, &approval)?;
                (Action::Allow, Reason::Approved(term.to_string()), made)
            }
        };
        let after_colon = |why: &str| {
            if why.is_empty() {
                String::new()
            } else {
                format!(": {why}")
            }
        };
        let (by, reason) = match (answerer, action) {
            (Answerer::User(_), _) => (Decider::User, reason),
            (Answerer::Approver(why), Action::Allow) => {
                (Decider::Approver, Reason::ApproverAllows(after_colon(why)))
            }
            (Answerer::Approver(why), Action::Deny) => {
                (Decider::Approver, Reason::ApproverDenies(after_colon(why)))
            }
        };
        if !self.approvals.resolve(id, by, action, reason) && made.is_empty() {
            return Err(not_waiting());
        }
        self.release_covered_asks();
        Ok(made)
    }

    fn cannot_try(&self, question: &Question) -> Error {
        let cause = if question.effects.is_some() {
            "it has been tried already"
        } else if self.policy.capabilities.intercepts() {
            "undo could not take it back, or it asks in every mode"
        } else {
            "only the supervised back end can hold back what undo cannot reverse"
        };
        Error::new(format!("this cannot be tried: {cause}")).hint("approve it or deny it")
    }

    /// Returns the term for which the yes holds, and the grants that it made.
    fn approve(&self, question: &Question, approval: &Approval) -> Result<(Term, Vec<Grant>)> {
        // What such a yes covers is fixed, and the ask has said what it is.
        let is_fixed =
            question.on_approval.is_some() && matches!(question.access, Access::Other { .. });
        let mut outcome = (Term::Once, Vec::new());
        if !is_fixed && *approval != Approval::exactly(Term::Once) {
            let rules = self.rules_for(&question.access, approval)?;
            if !self.policy.is_matched_by(
                &question.access,
                self.rules_for(&question.access, approval)?,
            ) {
                return Err(Error::new("the pattern does not match what is being asked")
                    .hint("widen it, or allow only what is asked"));
            }
            if approval.term == Term::Once {
                self.approvals
                    .change_permits(question.call, |permits| permits.patterns.extend(rules));
            } else {
                outcome = (approval.term, self.add(rules, approval.term)?);
            }
        }
        if matches!(approval.term, Term::Project | Term::Always) {
            for access in question
                .lasting
                .iter()
                .filter(|access| !self.policy.is_granted_for_project(access))
            {
                let rules = self.rules_for(access, &Approval::exactly(Term::Project))?;
                outcome.1.extend(self.add(rules, Term::Project)?);
                if is_fixed {
                    outcome.0 = Term::Project;
                }
            }
        }
        if let Some(on_approval) = &question.on_approval {
            on_approval();
        }
        Ok(outcome)
    }

    /// Allows something that nobody is asking about.
    pub fn grant(&self, access: &Access, approval: &Approval) -> Result<Vec<Grant>> {
        if self.policy.signers.is_some() {
            return Err(Error::new("every yes in this session must be signed")
                .hint("let the agent try, and approve its ask"));
        }
        let _one_at_a_time = lock(&self.changing);
        let made = self.add(self.rules_for(access, approval)?, approval.term)?;
        self.release_covered_asks();
        Ok(made)
    }

    /// Denies a host for the rest of the session.
    pub fn block(&self, host: &Host) -> Result<()> {
        let text = RuleText {
            host: Some(host.to_string()),
            action: RuleAction::Deny,
            reason: Some("the user blocked this host".into()),
            ..RuleText::default()
        };
        self.policy
            .rules
            .add([Rule::new(text, BLOCKED, &self.policy.places)?]);
        let access = Some(Access::Connect(host.clone()));
        let decision = Decision::new(Action::Deny, Decider::User, &Reason::UserBlocked, access);
        self.recorder.note(None, Body::Decision(decision));
        Ok(())
    }

    pub fn unblock(&self, access: &Access) {
        self.policy
            .rules
            .remove(|rule| rule.source == BLOCKED && rule.covers(access));
    }

    /// This session's grants, and the saved ones that it uses.
    pub fn list(&self) -> Vec<Grant> {
        let is_grant = |rule: &Rule| rule.is_grant || rule.is_users_own(&self.policy.places);
        self.policy
            .rules
            .matching(is_grant)
            .iter()
            .map(|rule| rule.as_grant())
            .collect()
    }

    /// Ends a grant here, and takes it out of the file that holds it. False if there is none with this id.
    pub fn revoke(&self, id: &str) -> Result<bool> {
        let _one_at_a_time = lock(&self.changing);
        let is_it = |rule: &Rule| rule.action() == RuleAction::Allow && rule.id() == id;
        let Some(rule) = self.policy.rules.matching(is_it).pop() else {
            return Ok(false);
        };
        self.policy.rules.revoke(id);
        self.approvals.disallow(|access| rule.covers(access));
        self.recorder.note(None, Body::Revoke { id: id.into() });
        if rule.is_users_own(&self.policy.places) {
            grants::remove(Path::new(&rule.source), &rule.text)?;
        }
        Ok(true)
    }

    fn rules_for(&self, access: &Access, approval: &Approval) -> Result<Vec<Rule>> {
        let source = format!("session {}", self.session);
        grants::rules_for(
            access,
            approval.pattern.as_deref(),
            approval.term,
            &source,
            &self.policy.places,
        )
    }

    fn add(&self, rules: Vec<Rule>, term: Term) -> Result<Vec<Grant>> {
        let mut made = Vec::new();
        for rule in rules {
            let is_new = self.policy.rules.revoke(&rule.id()).is_none();
            if is_new && let Some(file) = term.file(&self.policy.places) {
                grants::save(&file, &rule.text)?;
            }
            made.push(rule.as_grant());
            self.recorder.note(None, Body::Grant(rule.as_grant()));
            self.policy.rules.add([rule]);
        }
        Ok(made)
    }

    fn release_covered_asks(&self) {
        for ask in self.approvals.pending() {
            let question = self.approvals.question(&ask.id);
            if question.is_some_and(|question| self.is_covered(&question, &ask.tool)) {
                self.approvals.resolve(
                    &ask.id,
                    Decider::Rule,
                    Action::Allow,
                    Reason::CoveredByGrant,
                );
            }
        }
    }

    fn is_covered(&self, question: &Question, tool: &ToolName) -> bool {
        let policy = &self.policy;
        let access = &question.access;
        if question.is_signed_by_rule {
            return false;
        }
        if self.approvals.is_on_trial(question.call) {
            return self
                .approvals
                .permits(question.call, |permits| permits.allow(access, false));
        }
        if question.scope != AskScope::WholeCall {
            let by_name = question.scope == AskScope::NamedEffect;
            return self
                .approvals
                .permits(question.call, |permits| permits.allow(access, by_name))
                || policy.is_allowed_by_rule(access, by_name);
        }
        if question.names_more {
            return false;
        }
        let level = |judgement| {
            policy
                .judge_tool(tool.as_str(), &question.arguments, judgement)
                .level
        };
        let judgement = match access {
            Access::Command { command } => policy.judge_script(command, &policy.places.workspace),
            Access::Read { path } => policy.judge_read(path, (self.is_secret)(path)),
            Access::Write { path } => policy.judge_write(path, false),
            _ => return policy.rules.allow(access) && level(Judgement::read_only()) < Level::Ask,
        };
        level(judgement) == Level::Granted
    }
}

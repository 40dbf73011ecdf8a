//! What all guards share, and the steps that each of them takes: find the call, refuse or ask, and record.

use std::sync::Arc;

use crate::approvals::{Approvals, CallHeading, Question};
use crate::calls::{Calls, Hooks, Label, Origin, Origins, Recognizer, Source};
use crate::error::{Error, Result};
use crate::event::text::command_line;
use crate::event::{Access, Action, Body, CallId, Control, Mode, Reason, SessionId, ToolName};
use crate::lineage::Tracker;
use crate::policy::answers::Signers;
use crate::policy::effects::AskScope;
use crate::policy::{Policy, Ruling, is_beneath};
use crate::process::{FrozenBy, ProcessTree};
use crate::sync::Waiting;
use crate::timeline::{Recorder, Store};

/// What the agent is told when an effect does not go ahead.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Refusal {
    Denied(String),
    /// To be answered as if the thing did not exist.
    Missing,
    /// chiton has done what the program was run for, so it ends with success.
    DoneOutside,
}

impl From<Reason> for Refusal {
    fn from(reason: Reason) -> Self {
        Self::Denied(reason.to_string())
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Denied(error.cause)
    }
}

/// Why an effect cannot go ahead yet.
pub enum Stop {
    Refuse(Refusal),
    Ask(Box<Question>),
    /// The store takes no record just now.
    Wait(Error),
}

pub struct Context {
    pub policy: Arc<Policy>,
    pub store: Arc<Store>,
    pub session: SessionId,
    pub recorder: Arc<Recorder>,
    pub tree: Arc<ProcessTree>,
    pub origins: Origins,
    pub calls: Calls,
    pub hooks: Hooks,
    pub approvals: Arc<Approvals>,
    pub lineage: Tracker,
    /// None for a command with no adapter.
    pub recognizer: Option<Box<dyn Recognizer>>,
}

impl Context {
    /// Runs `check` again after each ask, until it passes or refuses. A pass is then committed.
    pub fn decide<T>(
        &self,
        waiting: Waiting,
        check: impl FnMut() -> Result<T, Stop>,
    ) -> Result<T, Refusal> {
        let passed = self.decide_uncommitted(waiting, check)?;
        self.recorder.commit_patiently(waiting)?;
        Ok(passed)
    }

    /// For a caller that has more to note before it commits.
    pub fn decide_uncommitted<T>(
        &self,
        waiting: Waiting,
        mut check: impl FnMut() -> Result<T, Stop>,
    ) -> Result<T, Refusal> {
        loop {
            match check() {
                Ok(passed) => return Ok(passed),
                Err(stop) => {
                    self.recorder.commit_patiently(waiting)?;
                    self.wait_out(stop, waiting)?;
                }
            }
        }
    }

    /// Unless this refuses the effect, check it again.
    pub fn wait_out(&self, stop: Stop, waiting: Waiting) -> Result<(), Refusal> {
        match stop {
            Stop::Refuse(refusal) => Err(refusal),
            Stop::Wait(error) => Ok(self.recorder.back_off(error, waiting)?),
            Stop::Ask(mut question) => {
                let Label {
                    tool,
                    summary,
                    access,
                    description,
                    sub_agent,
                } = self.calls.label(question.call);
                let command = match access {
                    Some(Access::Command { command }) => Some(command),
                    _ => None,
                };
                self.add_conditions(&mut question, &tool);
                let outcome = self.approvals.ask(
                    *question,
                    CallHeading {
                        tool,
                        summary,
                        command,
                        description,
                        sub_agent,
                    },
                    waiting,
                );
                self.recorder.commit_patiently(waiting)?;
                Ok(outcome?)
            }
        }
    }

    /// Says in a question who may approve it.
    fn add_conditions(&self, question: &mut Question, tool: &ToolName) {
        let policy = &self.policy;
        let call =
            (question.scope == AskScope::WholeCall).then_some((tool.as_str(), &question.arguments));
        let by_rule = policy.signers_by_rule(&question.access, call);
        question.is_signed_by_rule = by_rule.is_some();
        question.signers = Signers::meeting(by_rule.iter().chain(&policy.signers));
        if question.is_signed_by_rule {
            question.offer = None;
            question.can_try = false;
        }
        question.is_irreversible = question.reason.is_irreversible()
            || matches!(&question.access, Access::Command { command } if policy.has_irreversible_part(command));
    }

    /// Refuses by rule, and notes that.
    pub fn refuse(&self, call: Option<CallId>, access: Access, reason: Reason) -> Stop {
        self.recorder.note_refusal(call, access, &reason);
        Stop::Refuse(reason.into())
    }

    /// Explains why something works otherwise in the sandbox. False if that has been said already.
    pub fn explain(&self, origin: &Origin, text: &str) -> bool {
        let is_first = self.recorder.is_first(text);
        if is_first {
            let notice = Body::Notice { text: text.into() };
            self.recorder.note(self.calls.of_branch(origin), notice);
        }
        is_first
    }

    /// A question about one effect, with a pattern to offer.
    pub fn question(
        &self,
        call: CallId,
        origin: &Origin,
        access: Access,
        reason: Reason,
        scope: AskScope,
    ) -> Question {
        let offer = self
            .policy
            .offer(&access)
            .filter(|_| scope != AskScope::NamedEffect);
        Question {
            offer,
            ..Question::new(call, origin.program(), access, reason, scope)
        }
    }

    /// Asks, unless this very thing has been answered for this call.
    pub fn ask(&self, mut question: Question) -> Result<(), Stop> {
        question.is_signed_by_rule = self
            .policy
            .signers_by_rule(&question.access, None)
            .is_some();
        match self.approvals.earlier_answer(&question) {
            Some(outcome) => outcome.map_err(|reason| Stop::Refuse(reason.into())),
            None => Err(Stop::Ask(question.into())),
        }
    }

    /// A call that has had its answer on one file of a folder is not asked file by file: a no stands
    /// for the others, and after a yes the folder is what is asked about.
    pub fn ask_about_path(&self, mut question: Question) -> Result<(), Stop> {
        if self
            .policy
            .signers_by_rule(&question.access, None)
            .is_some()
        {
            return self.ask(question);
        }
        let repository = self.policy.repository_to_offer(&question.access);
        if let Some(top) = repository
            .filter(|_| question.reason == Reason::Outside && self.approvals.has_listener())
        {
            let wanted = question.access.describe(&self.policy.places.workspace);
            question.consequence = Some(format!(
                "lets this call {wanted}, and change the whole repository"
            ));
            question.access = Access::write(top);
            return self.ask(question);
        }
        let file = question.access.path().filter(|path| !path.is_dir());
        let folder = file.and_then(|file| self.policy.folder_to_offer(file));
        let Some(folder) = folder.filter(|_| self.approvals.has_listener()) else {
            return self.ask(question);
        };
        let folder = question.access.at(folder);
        let (refusal, had_a_yes) = self.approvals.permits(question.call, |permits| {
            (
                permits.refusal_beside(&question, &folder),
                permits.allow_beside(&question),
            )
        });
        if let Some(reason) = refusal {
            return Err(self.refuse(Some(question.call), question.access, reason));
        }
        if had_a_yes {
            question.consequence = Some("opens the whole folder to this call".into());
            question.access = folder;
        }
        self.ask(question)
    }

    /// Whether an answer or a rule allows `access`. With `by_name`, no folder or pattern counts.
    pub fn is_allowed(&self, call: Option<CallId>, access: &Access, by_name: bool) -> bool {
        let by_answer = |call| {
            let is_signed = self.policy.signers_by_rule(access, None).is_some();
            self.approvals.permits(call, |permits| {
                permits.allow(access, by_name) && (!is_signed || permits.allowed.contains(access))
            })
        };
        call.is_some_and(by_answer) || self.policy.is_allowed_by_rule(access, by_name)
    }

    pub fn is_on_trial(&self, call: Option<CallId>) -> bool {
        call.is_some_and(|call| self.approvals.is_on_trial(call))
    }

    /// Whether an effect is the agent's own doing, outside any call.
    pub fn is_own_business(&self, origin: &Origin, owner: Option<CallId>) -> bool {
        owner.is_none() && self.recognizer.is_some() && !origin.is_typed_into
    }

    /// What the agent's own sandbox would have said. It holds the commands of tool calls, and neither the
    /// agent nor its helpers.
    pub fn agents_wall(&self, origin: &Origin, access: &Access) -> Ruling {
        let Some(wall) = self.policy.inherited.wall(access) else {
            return Ruling::Allow;
        };
        let is_exempt = origin.is_agent()
            || self.calls.chore(origin).is_some()
            || self
                .calls
                .of_branch(origin)
                .is_some_and(|call| self.calls.is_unwalled(call));
        if is_exempt {
            Ruling::Allow
        } else {
            wall.into()
        }
    }

    /// The call for an effect that needs one. What no hook announced becomes a call here.
    pub fn call_for(&self, origin: &Origin, access: &Access) -> CallId {
        let label = |source: &Source| self.label_for(origin, access, source);
        let (call, begun) = self.calls.current_or_begin(origin, access, label);
        let Some(source) = begun else { return call };
        let workspace = &self.policy.places.workspace;
        if origin.is_agent()
            && access
                .path()
                .is_some_and(|path| is_beneath(path, workspace))
        {
            self.hooks.missed();
        }
        if let (Source::Burst(_), (Mode::Auto, why)) = (source, self.approvals.mode_for(None)) {
            self.recorder
                .note_ruling(Some(call), Action::Allow, &why, None);
        }
        call
    }

    fn label_for(&self, origin: &Origin, access: &Access, source: &Source) -> Label {
        if let Access::Command { command } = access {
            return Label {
                tool: ToolName::exec(),
                summary: command.clone(),
                access: Some(access.clone()),
                ..Label::default()
            };
        }
        // A shell that was given one command replaces itself with it.
        let is_plain_command =
            self.recognizer.is_none() && !origin.is_typed_into && self.origins.root_execs() > 1;
        if is_plain_command && matches!(source, Source::Burst(_)) {
            return Label {
                tool: ToolName::exec(),
                summary: command_line(&origin.argv),
                ..Label::default()
            };
        }
        let what = access.describe(&self.policy.places.workspace);
        let verb = ["write", "read", "open"]
            .into_iter()
            .find(|verb| what.starts_with(verb))
            .unwrap_or("connect");
        let object = what.trim_start_matches(verb).trim_start();
        Label {
            tool: verb.into(),
            summary: format!("{object} ({})", origin.program()),
            ..Label::default()
        }
    }

    /// A call of chiton's own, to hang an ask or a scan's findings on.
    pub fn begin_own_call(&self, tool: &str, summary: String, access: Access) -> CallId {
        self.calls.begin(
            Source::Chiton,
            Label {
                tool: tool.into(),
                summary,
                access: Some(access),
                ..Label::default()
            },
        )
    }

    /// Freezes, resumes or kills every process for the user, or for want of one.
    pub fn control(&self, action: Control, by: FrozenBy) -> Result<()> {
        match action {
            Control::Freeze | Control::Kill => self.tree.freeze(by),
            Control::Resume => {
                self.tree.thaw(by);
                self.tree.thaw(FrozenBy::Hangup);
            }
        }
        let recorded = self.recorder.record(None, Body::Control { action });
        if action == Control::Kill {
            self.tree.kill();
        }
        recorded
    }
}

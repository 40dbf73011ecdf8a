//! The agent's own modes, prompts and sandbox, where chiton stands in for them.

use super::announce::Motion;
use super::{Gate, Origin, Refusal, State, ToolCall, Waiting};
use crate::event::Access;
use crate::policy::inherited::AgentMode;
use crate::policy::{Judgement, Level, Verdict};

impl Gate {
    pub fn agent_mode(&self) -> AgentMode {
        crate::sync::lock(&self.agent_mode).unwrap_or(self.policy.inherited.mode)
    }

    pub fn hear_agent_mode(&self, mode: AgentMode) {
        if crate::sync::lock(&self.agent_mode).replace(mode) != Some(mode) {
            (self.wake)();
        }
    }

    /// The agent is about to prompt for a call that chiton has let pass. A yes to the call answers this too.
    pub fn answer_prompt(
        &self,
        prompt: ToolCall,
        is_routine: bool,
        waiting: Waiting,
    ) -> Result<(), Refusal> {
        let mut state = self.state();
        let Some(call) = state.calls.announced_with(&prompt.tool, &prompt.summary) else {
            drop(state);
            let objection = self.prompt_judgement();
            return self
                .decide_call(prompt, Some(objection), true, waiting)
                .map(drop);
        };
        if is_routine || state.calls[call].is_approved {
            return Ok(());
        }
        let access = state.calls[call]
            .access
            .clone()
            .unwrap_or(Access::Tool { name: prompt.tool });
        // A permission may have opened it, which is no answer.
        state.calls[call].allowed.retain(|opened| *opened != access);
        drop(state);
        let who = self.policy.name.clone();
        let judgement = self.prompt_judgement();
        let motion = Motion {
            call,
            who,
            access,
            judgement,
            detail: prompt.detail,
            named: Vec::new(),
        };
        self.decide(waiting, |state| self.rule_on(state, &motion))
            .inspect_err(|_| self.end_calls(|ending, _| ending.id == call, true))
    }

    fn prompt_judgement(&self) -> Judgement {
        match self
            .agent_mode()
            .label()
            .filter(|_| self.agent_mode().refuses())
        {
            Some(mode) => Judgement::new(
                Level::Deny,
                format!("the agent may not do this now ({mode})"),
            ),
            None => Judgement::new(Level::Ask, "the agent's own settings ask about it"),
        }
    }

    /// `verdict`, or what the agent's sandbox would have said if that is stricter. It holds the commands
    /// of tool calls, and neither the agent nor its helpers.
    pub(super) fn within_walls(
        &self,
        state: &State,
        origin: &Origin,
        access: &Access,
        verdict: Verdict,
    ) -> Verdict {
        let is_held = || {
            !origin.is_agent()
                && state.calls.chore(origin).is_none()
                && state
                    .calls
                    .of_branch(origin)
                    .is_none_or(|call| !state.calls[call].is_unwalled)
        };
        match (
            self.policy
                .inherited
                .wall(access)
                .filter(|_| is_held())
                .map(Verdict::from),
            verdict,
        ) {
            (_, denied @ Verdict::Deny(_)) | (Some(denied @ Verdict::Deny(_)), _) => denied,
            (Some(asked), Verdict::Allow) => asked,
            (_, verdict) => verdict,
        }
    }
}

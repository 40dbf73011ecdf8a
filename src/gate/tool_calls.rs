//! The guard on tool calls that a hook announces, and the turns around them.

use std::sync::Arc;

use super::call_ends::CallEnds;
use super::call_judge::{CallJudge, CallRequest, Outlook};
use super::changes::Changes;
use super::context::{Context, Refusal};
use super::mcp_traffic::{McpTraffic, SeenBy};
use super::tool_call::{ToolCall, ToolKind};
use crate::calls::{Label, OpenCall, Source};
use crate::error::Result;
use crate::event::{Access, Body, CallId, Reason};
use crate::policy::inherited::Attempt;
use crate::policy::{Judgement, Level};
use crate::sync::Waiting;
use crate::timeline::{Input, InputKind};

const MAX_PROMPT_CHARS: usize = 200;

pub struct ToolCallGuard {
    pub(super) context: Arc<Context>,
    pub(super) judge: Arc<CallJudge>,
    pub(super) changes: Arc<Changes>,
    pub(super) call_ends: Arc<CallEnds>,
    pub(super) mcp_traffic: Arc<McpTraffic>,
}

impl ToolCallGuard {
    /// Decides a tool call before it runs. A refusal's reason is for the model.
    pub fn announce(&self, call: ToolCall, waiting: Waiting) -> Result<(), Refusal> {
        self.context.hooks.arrived();
        self.call_ends.end_bursts();
        self.decide(call, None, waiting).map(drop)
    }

    /// `objection` is what speaks against it besides the policy.
    pub(super) fn decide(
        &self,
        call: ToolCall,
        objection: Option<Judgement>,
        waiting: Waiting,
    ) -> Result<CallId, Refusal> {
        let context = &self.context;
        let Outlook {
            mut targets,
            judgement,
            mut named,
        } = self.judge.outlook(&call.kind);
        named.retain(|access| self.judge.beyond_grants(access).is_none());
        let access = targets.first().cloned().unwrap_or(Access::Tool {
            name: call.tool.to_string(),
        });
        let own = self.judge_by_policy(&call, &targets, objection, judgement, &access);
        let would_ask = own.level == Level::Ask;
        let attempt = Attempt {
            tool: call.tool.as_str(),
            arguments: &call.arguments,
            object: call.kind.object(),
            mode: context.hooks.agent_mode(),
            reported: call.rules.as_deref(),
        };
        let judgement = context.policy.judge_with_agents_rules(&attempt, own);
        let is_opened_by_setting = would_ask && judgement.level == Level::Allowed;

        let id = self.begin(&call, access.clone());
        let request = CallRequest {
            named,
            has_more_targets: targets.len() > 1,
            arguments: call.arguments.clone(),
            cwd: call.kind.cwd(),
            can_try: call.kind.can_try(judgement.level),
            ..CallRequest::new(
                id,
                context.policy.name.clone(),
                access,
                judgement,
                call.detail.clone(),
            )
        };
        self.decide_or_end(&request, waiting)?;

        // What has changed up to now is not this call's doing. A failure is met again at its end.
        let _ = self.changes.scan();
        self.trace_input(&call, id);
        for path in targets
            .iter()
            .filter_map(Access::path)
            .filter(|_| call.edits_in_part)
        {
            self.changes.tracer.losses.will_edit(id, path);
        }
        if is_opened_by_setting {
            context.approvals.change_permits(id, |permits| {
                permits.allowed.extend(targets.iter().cloned());
            });
        }
        if call.kind == ToolKind::Other {
            targets.push(request.access);
        }
        let is_unwalled = matches!(&call.kind, ToolKind::Shell { command, .. } if context.policy.is_unwalled(command));
        context.calls.set_targets(id, targets, is_unwalled);
        Ok(id)
    }

    fn judge_by_policy(
        &self,
        call: &ToolCall,
        targets: &[Access],
        mut objection: Option<Judgement>,
        by_effect: Judgement,
        access: &Access,
    ) -> Judgement {
        let policy = &self.context.policy;
        if objection.is_none() && by_effect.level == Level::Ask {
            let out_of_reach = targets
                .iter()
                .find_map(|target| self.judge.beyond_grants(target));
            objection = out_of_reach.map(|reason| Judgement::new(Level::Deny, reason));
        }
        let judgement = policy.judge_tool(
            call.tool.as_str(),
            &call.arguments,
            objection.unwrap_or(by_effect),
        );
        match access {
            Access::Tool { .. } => judgement.offering(policy.offer(access)),
            _ => judgement,
        }
    }

    fn begin(&self, call: &ToolCall, access: Access) -> CallId {
        let (source, seen_by) = match &call.id {
            Some(id) => (Source::Hook(id.clone()), SeenBy::Hook),
            None => (Source::Chiton, SeenBy::Gateway),
        };
        let label = Label {
            tool: call.tool.clone(),
            summary: call.summary.clone(),
            access: Some(access),
            description: call.description.clone(),
            sub_agent: call.sub_agent.clone(),
        };
        let id = self.context.calls.begin(source, label);
        if call.tool.is_mcp() {
            self.mcp_traffic
                .begin(id, &call.tool, &call.arguments, seen_by);
        }
        id
    }

    fn decide_or_end(&self, request: &CallRequest, waiting: Waiting) -> Result<(), Refusal> {
        let decision = self.context.decide(waiting, || self.judge.check(request));
        if decision.is_err() {
            self.call_ends.end(request.call, true);
        }
        decision
    }

    /// Tells lineage of a call that brings outside text to the model.
    fn trace_input(&self, call: &ToolCall, id: CallId) {
        let (kind, source) = match call.kind {
            ToolKind::Fetch(_) | ToolKind::WebSearch => (InputKind::Fetch, call.summary.clone()),
            _ if call.tool.is_mcp() => (InputKind::Mcp, call.tool.to_string()),
            _ => return,
        };
        self.context.lineage.take_in(
            Input {
                kind,
                source,
                call: Some(id),
            },
            true,
        );
    }

    /// The agent is about to prompt for a call that chiton has let pass. A yes to the call answers this too.
    pub fn answer_prompt(&self, prompt: ToolCall, waiting: Waiting) -> Result<(), Refusal> {
        let Context {
            calls,
            approvals,
            hooks,
            policy,
            ..
        } = &*self.context;
        let mode = hooks.agent_mode();
        let judgement = match mode.label().filter(|_| mode.refuses()) {
            Some(mode) => Judgement::new(Level::Deny, Reason::AgentMode(mode)),
            None => Judgement::new(Level::Ask, Reason::AgentPrompts),
        };
        let Some(call) = calls.announced_with(&prompt.tool, &prompt.summary) else {
            return self.decide(prompt, Some(judgement), waiting).map(drop);
        };
        if approvals.permits(call, |permits| permits.is_approved) {
            return Ok(());
        }
        let access = calls.label(call).access.unwrap_or(Access::Tool {
            name: prompt.tool.to_string(),
        });
        // A setting may have opened it, which is no answer.
        approvals.change_permits(call, |permits| {
            permits.allowed.retain(|opened| *opened != access);
        });
        // A grant for the first of its targets is no answer for the others.
        let Outlook { targets, named, .. } = self.judge.outlook(&prompt.kind);
        let request = CallRequest {
            has_more_targets: targets.len() > 1 || !named.is_empty(),
            cwd: prompt.kind.cwd(),
            can_try: prompt.kind.can_try(judgement.level),
            ..CallRequest::new(call, policy.name.clone(), access, judgement, prompt.detail)
        };
        self.decide_or_end(&request, waiting)
    }

    /// Records and scans an MCP tool's result, once, before the model sees it.
    pub fn mcp_result(&self, call: CallId, result: &serde_json::Value, failed: bool) -> Result<()> {
        match self.mcp_traffic.answer(call, result, failed) {
            None => return Ok(()),
            Some(SeenBy::Gateway) => self.call_ends.end(call, failed),
            Some(SeenBy::Hook | SeenBy::Both) => {}
        }
        self.context.recorder.commit()
    }

    /// A hook reports what a tool returned.
    pub fn returned(&self, id: &str, result: &serde_json::Value, failed: bool) {
        if let Some(call) = self.context.calls.announced_as(id) {
            // If it cannot be stored now, the next commit tries again.
            let _ = self.mcp_result(call, result, failed);
        }
    }

    /// The agent reports that a call is over, or with no id that its turn is.
    pub fn conclude(&self, ended: Option<&str>, failed: bool) {
        self.context.hooks.arrived();
        let is_over = |call: &OpenCall| match &call.source {
            Source::Hook(id) => ended.is_none_or(|ended| ended == id),
            Source::Chiton => ended.is_none(),
            _ => false,
        };
        let Context {
            calls, approvals, ..
        } = &*self.context;
        self.call_ends.end_each(|call| {
            if !is_over(call) || approvals.is_asking(call.id) {
                return None;
            }
            calls.reported_over(call.id, failed)
        });
    }

    /// The agent has answered, and waits for the user.
    pub fn end_turn(&self) {
        self.conclude(None, false);
        self.context.hooks.set_in_turn(false);
        self.context.approvals.end_turn();
        // What cannot be stored now goes with the next commit.
        let _ = self.changes.settle_losses(true);
        let _ = self.context.recorder.record(None, Body::TurnEnd);
    }

    /// Earlier calls stay open: the user may type while they run.
    pub fn begin_turn(&self, prompt: &str) {
        self.context.hooks.arrived();
        self.context.hooks.set_in_turn(true);
        self.context.approvals.end_turn();
        self.mcp_traffic.hear_prompt(prompt);
        let prompt = prompt.trim().chars().take(MAX_PROMPT_CHARS).collect();
        // If it cannot be stored now, the next commit tries again.
        let _ = self.context.recorder.record(None, Body::Turn { prompt });
    }
}

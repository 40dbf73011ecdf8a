//! Calls of MCP tools, which a hook, the gateway or both report: decided once, recorded and scanned.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::announce::Motion;
use super::pins::McpServer;
use super::{Detail, Gate, Refusal, State, ToolCall, ToolKind, Waiting};
use crate::error::Result;
use crate::event::text::start;
use crate::event::{Access, Body, CallId, Finding, Severity};
use crate::lineage::scan::{self, Hit};
use crate::policy::{Judgement, Level};

/// Of arguments and of a result, as JSON. All of it is scanned.
const MAX_RECORDED_BYTES: usize = 64 << 10;
const MAX_PROMPT_BYTES: usize = 1 << 20;
const MAX_SUMMARY_CHARS: usize = 200;

#[derive(Default)]
pub(super) struct Mcp {
    /// Whether each server had no pins when the session first met it.
    pub first_uses: HashMap<McpServer, bool>,
    /// The tools whose changed definitions the user has not accepted.
    pub withheld: HashSet<String>,
    /// The call that asked about each change.
    pub changes: HashMap<String, CallId>,
    /// The calls that have no result yet.
    unanswered: HashMap<CallId, Unanswered>,
    /// The latest call whose result looked like instructions.
    flagged: Option<(CallId, Hit)>,
    /// All that the user has asked for, in lower case.
    prompts: String,
}

struct Unanswered {
    arguments: Value,
    seen_by_hook: bool,
    seen_by_gateway: bool,
}

/// Agents rewrite the signs in a tool's name, each in its own way.
fn letters(name: &str) -> String {
    name.to_lowercase()
        .replace(|c: char| !c.is_alphanumeric(), "")
}

fn to_record(value: &Value) -> Value {
    match value.to_string() {
        text if text.len() > MAX_RECORDED_BYTES => {
            format!("{}…", start(&text, MAX_RECORDED_BYTES)).into()
        }
        _ => value.clone(),
    }
}

impl State {
    pub(super) fn flag_once(&mut self, call: Option<CallId>, finding: Finding) {
        if self.is_first(
            None,
            Access::Other {
                what: format!("{finding} {:?}", finding.evidence),
            },
        ) {
            self.note(call, Body::Finding(finding));
        }
    }

    pub(super) fn flag_hits(&mut self, call: Option<CallId>, place: &str, hits: &[Hit]) {
        for Hit {
            rule,
            severity,
            what,
            excerpt,
        } in hits
        {
            self.flag_once(
                call,
                Finding::new(
                    rule,
                    *severity,
                    format!("{place} holds {what} (a heuristic)"),
                    vec![excerpt.clone()],
                ),
            );
        }
    }

    pub(super) fn hear_prompt(&mut self, prompt: &str) {
        let prompts = &mut self.mcp.prompts;
        if prompts.len() > MAX_PROMPT_BYTES {
            prompts.clear();
        }
        *prompts += &format!("{}\n", start(prompt, MAX_PROMPT_BYTES).to_lowercase());
    }

    /// Flags a send that follows a flagged result, and that goes where the user never said.
    pub(super) fn check_drift(&mut self, call: Option<CallId>, destination: &str) {
        let Some((earlier, hit)) = self
            .mcp
            .flagged
            .as_ref()
            .filter(|(earlier, _)| Some(*earlier) < call)
        else {
            return;
        };
        let names = if destination == "127.0.0.1" {
            [destination, "localhost"]
        } else {
            [destination; 2]
        };
        let mut words = self
            .mcp
            .prompts
            .split(|c: char| !c.is_alphanumeric() && !"._-@+".contains(c));
        if !words.any(|word| names.contains(&word.trim_end_matches('.'))) {
            let detail = format!(
                "a call sends to {destination}, which no prompt named, after a flagged result (a heuristic)"
            );
            let evidence = format!(
                "call {earlier} ({}) returned: {}",
                self.calls[*earlier].tool, hit.excerpt
            );
            self.flag_once(
                call,
                Finding::new("mcp-drift", Severity::High, detail, vec![evidence]),
            );
        }
    }

    /// Records and scans the arguments of a call that is about to be decided.
    pub(super) fn begin_mcp(
        &mut self,
        call: CallId,
        arguments: &Value,
        hits: &[Hit],
        seen_by_hook: bool,
    ) {
        let name = self.calls[call].tool.clone();
        let (server, tool) = name
            .trim_start_matches("mcp__")
            .split_once("__")
            .unwrap_or((&name, ""));
        self.note(
            Some(call),
            Body::McpCall {
                server: server.into(),
                tool: tool.into(),
                arguments: to_record(arguments),
            },
        );
        self.flag_hits(Some(call), &format!("an argument of {name}"), hits);
        for destination in &scan::destinations(arguments) {
            self.check_drift(Some(call), destination);
        }
        self.mcp.unanswered.insert(
            call,
            Unanswered {
                arguments: arguments.clone(),
                seen_by_hook,
                seen_by_gateway: !seen_by_hook,
            },
        );
    }

    pub(super) fn end_mcp(&mut self, call: CallId) {
        self.mcp.unanswered.remove(&call);
    }

    /// The call that a hook has announced, and that the gateway now sees too.
    fn join(&mut self, name: &str, arguments: &Value) -> Option<CallId> {
        let is_none = |arguments: &Value| {
            arguments
                .as_object()
                .map_or(arguments.is_null(), |fields| fields.is_empty())
        };
        let is_it = |(call, known): &(&CallId, &mut Unanswered)| {
            !known.seen_by_gateway
                && self.calls[**call].is_joinable()
                && letters(&self.calls[**call].tool) == letters(name)
                && (known.arguments == *arguments
                    || is_none(&known.arguments) && is_none(arguments))
        };
        let (call, known) = self
            .mcp
            .unanswered
            .iter_mut()
            .filter(is_it)
            .min_by_key(|(call, _)| **call)?;
        known.seen_by_gateway = true;
        Some(*call)
    }
}

impl Gate {
    /// Decides a call that has reached the gateway.
    pub fn mcp_call(
        &self,
        server: &McpServer,
        tool: &str,
        arguments: Value,
        waiting: Waiting,
    ) -> Result<CallId, Refusal> {
        let name = server.tool(tool);
        let detail = Detail::Text(format!("{arguments:#}"));
        let withheld = self.state().mcp.withheld.contains(&name).then(|| {
            Judgement::new(
                Level::Deny,
                "its definition has changed since it was pinned, and the user has not accepted that",
            )
        });
        let Some(call) = self.state().join(&name, &arguments) else {
            let summary = start(&arguments.to_string(), MAX_SUMMARY_CHARS).into();
            let call = ToolCall {
                id: String::new(),
                tool: name,
                summary,
                kind: ToolKind::Other,
                detail,
                arguments,
                rules: None,
            };
            return self.decide_call(call, withheld, false, waiting);
        };
        // The hook may have known it by another name, which some rule missed.
        let judgement = self.policy.judge_tool(
            &name,
            &arguments,
            withheld.unwrap_or(Judgement::read_only()),
        );
        if judgement.level >= Level::Ask {
            let access = Access::Tool {
                name: self.state().calls[call].tool.clone(),
            };
            let motion = Motion {
                call,
                who: self.policy.name.clone(),
                access,
                judgement,
                detail,
                named: Vec::new(),
            };
            self.decide(waiting, |state| self.rule_on(state, &motion))?;
        }
        Ok(call)
    }

    /// Records and scans a result, once, before the model sees it.
    pub fn mcp_result(&self, call: CallId, result: &Value, failed: bool) -> Result<()> {
        let Some(Unanswered { seen_by_hook, .. }) = self.state().mcp.unanswered.remove(&call)
        else {
            return Ok(());
        };
        let hits = scan::scan(result);
        let mut state = self.state();
        state.note(
            Some(call),
            Body::McpResult {
                result: to_record(result),
                failed,
            },
        );
        let place = format!("a result of {}", state.calls[call].tool);
        state.flag_hits(Some(call), &place, &hits);
        state.mcp.flagged = hits
            .into_iter()
            .next()
            .map(|hit| (call, hit))
            .or(state.mcp.flagged.take());
        drop(state);
        self.end_calls(|ending, _| ending.id == call && !seen_by_hook, failed);
        self.commit(&mut self.state())
    }

    pub fn mcp_fault(&self, server: &McpServer, fault: &str) -> Result<()> {
        let mut state = self.state();
        let detail = format!("the MCP server {} {fault:.300}", server.name);
        state.flag_once(
            None,
            Finding::new(
                "mcp-server-fault",
                Severity::Low,
                detail,
                vec![format!("its program is `{}`", server.program)],
            ),
        );
        self.commit(&mut state)
    }
}

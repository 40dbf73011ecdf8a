//! The arguments and results of MCP calls, which a hook, the gateway or both report: recorded once, and scanned.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use serde_json::Value;

use super::context::Context;
use crate::event::text::start;
use crate::event::{Body, CallId, Finding, Severity, ToolName};
use crate::lineage::scan::{self, Hit};
use crate::sync::lock;

/// Of arguments and of a result, as JSON. All of it is scanned.
pub const MAX_RECORDED_BYTES: usize = 64 << 10;
const MAX_PROMPT_BYTES: usize = 1 << 20;

/// Who has reported a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SeenBy {
    Hook,
    Gateway,
    Both,
}

/// A call that has no result yet.
struct Unanswered {
    arguments: Value,
    seen_by: SeenBy,
}

#[derive(Default)]
struct State {
    unanswered: HashMap<CallId, Unanswered>,
    /// The latest call whose result looked like instructions.
    flagged: Option<(CallId, Hit)>,
    /// All that the user has asked for, in lower case.
    prompts: String,
}

pub struct McpTraffic {
    context: Arc<Context>,
    state: Mutex<State>,
}

impl McpTraffic {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            state: Mutex::default(),
        }
    }

    pub fn hear_prompt(&self, prompt: &str) {
        let prompts = &mut lock(&self.state).prompts;
        if prompts.len() > MAX_PROMPT_BYTES {
            prompts.clear();
        }
        *prompts += &format!("{}\n", start(prompt, MAX_PROMPT_BYTES).to_lowercase());
    }

    /// Records and scans the arguments of a call that is about to be decided.
    pub fn begin(&self, call: CallId, name: &ToolName, arguments: &Value, seen_by: SeenBy) {
        let (server, tool) = name.mcp_parts().unwrap_or((name.as_str(), ""));
        let event = Body::McpCall {
            server: server.into(),
            tool: tool.into(),
            arguments: abridged(arguments),
        };
        self.context.recorder.note(Some(call), event);
        self.flag(
            Some(call),
            &format!("an argument of {name}"),
            &scan::scan(arguments),
        );
        for destination in scan::destinations(arguments) {
            self.check_drift(Some(call), &destination);
        }
        lock(&self.state).unanswered.insert(
            call,
            Unanswered {
                arguments: arguments.clone(),
                seen_by,
            },
        );
    }

    /// The call that a hook has announced, and that the gateway now sees too.
    pub fn join(&self, name: &ToolName, arguments: &Value) -> Option<CallId> {
        let calls = &self.context.calls;
        let is_it = |(call, known): &(&CallId, &mut Unanswered)| {
            known.seen_by == SeenBy::Hook
                && calls.has_targets(**call)
                && letters(&calls.label(**call).tool) == letters(name)
                && (known.arguments == *arguments
                    || is_empty(&known.arguments) && is_empty(arguments))
        };
        let mut state = lock(&self.state);
        let (call, known) = state
            .unanswered
            .iter_mut()
            .filter(is_it)
            .min_by_key(|(call, _)| **call)?;
        known.seen_by = SeenBy::Both;
        Some(*call)
    }

    /// Records and scans a result. None if this call has had one.
    pub fn answer(&self, call: CallId, result: &Value, failed: bool) -> Option<SeenBy> {
        let Unanswered { seen_by, .. } = lock(&self.state).unanswered.remove(&call)?;
        let name = self.context.calls.label(call).tool;
        self.record_result(Some(call), name.as_str(), result, failed);
        Some(seen_by)
    }

    pub fn is_unanswered(&self, call: CallId) -> bool {
        lock(&self.state).unanswered.contains_key(&call)
    }

    pub fn record_result(&self, call: Option<CallId>, of: &str, result: &Value, failed: bool) {
        self.context.recorder.note(
            call,
            Body::McpResult {
                result: abridged(result),
                failed,
            },
        );
        self.scan_for_model(call, &format!("a result of {of}"), result);
    }

    /// Scans what a model may read. What it does after a hit is watched for drift.
    pub fn scan_for_model(&self, call: Option<CallId>, place: &str, content: &Value) {
        let hits = scan::scan(content);
        self.flag(call, place, &hits);
        if let Some(flagged) = call.zip(hits.into_iter().next()) {
            lock(&self.state).flagged = Some(flagged);
        }
    }

    pub fn forget(&self, call: CallId) {
        lock(&self.state).unanswered.remove(&call);
    }

    /// Makes a finding of each hit in `place`.
    pub fn flag(&self, call: Option<CallId>, place: &str, hits: &[Hit]) {
        for Hit {
            rule,
            severity,
            what,
            excerpt,
        } in hits
        {
            let detail = format!("{place} holds {what} (a heuristic)");
            self.context.recorder.note_finding_once(
                call,
                Finding::new(rule, *severity, detail, vec![excerpt.clone()]),
            );
        }
    }

    /// Flags a send that follows a flagged result, and that goes where the user never said.
    pub fn check_drift(&self, call: Option<CallId>, destination: &str) {
        let state = lock(&self.state);
        let Some((earlier, hit)) = state
            .flagged
            .as_ref()
            .filter(|(earlier, _)| Some(*earlier) < call)
        else {
            return;
        };
        let is_destination =
            |word: &str| word == destination || word == "localhost" && destination == "127.0.0.1";
        let mut words = state
            .prompts
            .split(|c: char| !c.is_alphanumeric() && !"._-@+".contains(c));
        if words.any(|word| is_destination(word.trim_end_matches('.'))) {
            return;
        }
        let detail = format!(
            "a call sends to {destination}, which no prompt named, after a flagged result (a heuristic)"
        );
        let tool = self.context.calls.label(*earlier).tool;
        let evidence = format!("call {earlier} ({tool}) returned: {}", hit.excerpt);
        self.context.recorder.note_finding_once(
            call,
            Finding::new("mcp-drift", Severity::High, detail, vec![evidence]),
        );
    }
}

/// Agents rewrite the signs in a tool's name, each in its own way.
fn letters(name: &ToolName) -> String {
    name.as_str()
        .to_lowercase()
        .replace(|c: char| !c.is_alphanumeric(), "")
}

fn is_empty(arguments: &Value) -> bool {
    arguments
        .as_object()
        .map_or(arguments.is_null(), |fields| fields.is_empty())
}

fn abridged(value: &Value) -> Value {
    let text = value.to_string();
    if text.len() > MAX_RECORDED_BYTES {
        return format!("{}…", start(&text, MAX_RECORDED_BYTES)).into();
    }
    value.clone()
}

//! The guard at the MCP gateway: it decides calls, pins tools at first use, and asks when they change.

pub mod deferred;
pub mod messages;
mod pins;
pub mod report;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

pub use pins::McpServer;
use pins::Tools;
use report::{Reply, Report};
use serde_json::Value;

use super::call_judge::CallRequest;
use super::context::{Context, Refusal};
use super::mcp_traffic::MAX_RECORDED_BYTES;
use super::tool_call::{ToolCall, ToolKind};
use super::tool_calls::ToolCallGuard;
use crate::approvals::{Detail, Question};
use crate::error::Result;
use crate::event::text::{some_of, start};
use crate::event::{Access, Body, CallId, Finding, Reason, Severity, ToolName};
use crate::lineage::scan;
use crate::policy::effects::AskScope;
use crate::policy::{Judgement, Level};
use crate::sync::{Waiting, lock};

const MAX_SUMMARY_CHARS: usize = 200;
const MAX_EVIDENCE_LINES: usize = 10;

#[derive(Default)]
struct State {
    /// Whether each server had no pins when the session first met it.
    first_uses: HashMap<McpServer, bool>,
    /// The tools whose changed definitions the user has not accepted.
    withheld: HashSet<ToolName>,
    /// The call that asked about each change, by the server's name and the hash of the difference.
    changes: HashMap<(String, blake3::Hash), CallId>,
    /// Those that were recorded, by the server's name and their hash.
    instructions: HashSet<(String, blake3::Hash)>,
}

pub struct McpGuard {
    context: Arc<Context>,
    tool_calls: Arc<ToolCallGuard>,
    state: Mutex<State>,
}

impl McpGuard {
    pub(super) fn new(context: Arc<Context>, tool_calls: Arc<ToolCallGuard>) -> Self {
        Self {
            context,
            tool_calls,
            state: Mutex::default(),
        }
    }

    pub fn hear(&self, server: &McpServer, report: Report, waiting: Waiting) -> Reply {
        let noted = match report {
            Report::Tools(tools) => {
                let withheld = self.vet_tools(server, &tools, waiting);
                return withheld.map_or_else(|error| Reply::Refused(error.cause), Reply::Withhold);
            }
            Report::Call { tool, arguments } => {
                return match self.call(server, &tool, arguments, waiting) {
                    Ok(call) => Reply::Allowed(call),
                    Err(Refusal::Denied(reason)) => Reply::Refused(reason),
                    Err(_) => Reply::Refused("the session is ending".into()),
                };
            }
            Report::Result {
                call,
                result,
                failed,
            } => self.tool_calls.mcp_result(call, &result, failed),
            Report::Interim { call, content } => self.scan_interim(server, call, &content),
            Report::TaskResult {
                call,
                result,
                failed,
            } => self.task_result(server, call, &result, failed),
            Report::Instructions(text) => self.instructions(server, &text),
            Report::Fault(fault) => self.fault(server, &fault),
        };
        noted.map_or_else(|error| Reply::Refused(error.cause), |()| Reply::Noted)
    }

    /// Decides a call that has reached the gateway.
    fn call(
        &self,
        server: &McpServer,
        tool: &str,
        arguments: Value,
        waiting: Waiting,
    ) -> Result<CallId, Refusal> {
        let Context { policy, calls, .. } = &*self.context;
        let tool = server.tool(tool);
        let detail = Detail::Text(format!("{arguments:#}"));
        let is_withheld = lock(&self.state).withheld.contains(&tool);
        let objection = is_withheld.then(|| Judgement::new(Level::Deny, Reason::ToolWithheld));
        let Some(call) = self.tool_calls.mcp_traffic.join(&tool, &arguments) else {
            let summary = start(&arguments.to_string(), MAX_SUMMARY_CHARS).into();
            let call = ToolCall {
                description: None,
                sub_agent: None,
                edits_in_part: false,
                id: None,
                tool,
                summary,
                kind: ToolKind::Other,
                detail,
                arguments,
                rules: None,
            };
            return self.tool_calls.decide(call, objection, waiting);
        };
        // The hook may have known it by another name, which some rule missed.
        let judgement = policy.judge_tool(
            tool.as_str(),
            &arguments,
            objection.unwrap_or(Judgement::read_only()),
        );
        if judgement.level >= Level::Ask {
            let access = Access::Tool {
                name: calls.label(call).tool.to_string(),
            };
            let request = CallRequest::new(call, policy.name.clone(), access, judgement, detail);
            self.context
                .decide(waiting, || self.tool_calls.judge.check(&request))?;
        }
        Ok(call)
    }

    /// Returns the names of the tools that the model must not be shown.
    fn vet_tools(
        &self,
        server: &McpServer,
        offered: &[Value],
        waiting: Waiting,
    ) -> Result<Vec<String>> {
        let Context {
            store,
            policy,
            recorder,
            ..
        } = &*self.context;
        let workspace = &policy.places.workspace;
        let (tools, mut withheld) = pins::by_name(offered);
        let (own, others) = server.own_pins(store.pins().list()?, workspace);
        let is_first_use = *lock(&self.state)
            .first_uses
            .entry(server.clone())
            .or_insert(own.is_empty());
        let pinned: Tools = own
            .iter()
            .map(|pin| (&*pin.tool, &pin.definition))
            .collect();
        for (name, definition) in &tools {
            let place = format!("the definition of {}", server.tool(name));
            self.tool_calls
                .mcp_traffic
                .flag(None, &place, &scan::scan(definition));
            if let Some(finding) = pins::shadowing(workspace, server, name, definition, &others) {
                recorder.note_finding_once(None, finding);
            }
        }
        let has_changed = |(name, definition): &(&str, &Value)| {
            pinned
                .get(name)
                .map_or(!is_first_use, |old| old != definition)
        };
        let (changed, mut accepted): (Tools, Tools) = tools.into_iter().partition(has_changed);
        self.set_withheld(server, accepted.keys().copied(), false);
        self.set_withheld(
            server,
            changed
                .keys()
                .copied()
                .chain(withheld.iter().map(String::as_str)),
            true,
        );
        recorder.commit()?;

        if changed.is_empty()
            || self
                .ask_about_change(server, &pinned, &changed, waiting)
                .is_ok()
        {
            self.set_withheld(server, changed.keys().copied(), false);
            accepted.extend(changed);
        } else {
            withheld.extend(changed.into_keys().map(String::from));
        }
        store
            .pins()
            .save((&server.name, &server.program), accepted, workspace)?;
        Ok(withheld)
    }

    fn set_withheld<'a>(
        &self,
        server: &McpServer,
        names: impl Iterator<Item = &'a str>,
        is_withheld: bool,
    ) {
        let withheld = &mut lock(&self.state).withheld;
        for tool in names.map(|name| server.tool(name)) {
            if is_withheld {
                withheld.insert(tool);
            } else {
                withheld.remove(&tool);
            }
        }
    }

    fn ask_about_change(
        &self,
        server: &McpServer,
        pinned: &Tools,
        changed: &Tools,
        waiting: Waiting,
    ) -> Result<(), Refusal> {
        let context = &self.context;
        let difference = pins::difference(pinned, changed);
        let names = some_of(
            &changed
                .keys()
                .map(|name| name.to_string())
                .collect::<Vec<_>>(),
        );
        let access = Access::Other {
            what: format!("offer changed tools: {names}"),
        };
        let key = (server.name.clone(), blake3::hash(difference.as_bytes()));
        let call = *lock(&self.state).changes.entry(key).or_insert_with(|| {
            let call = context.begin_own_call(
                "mcp",
                format!("{} changed {names}", server.name),
                access.clone(),
            );
            let detail = format!(
                "the MCP server {} has changed its tools since they were pinned: {names}",
                server.name
            );
            let edits = difference
                .lines()
                .filter(|line| line.starts_with(['+', '-']));
            let evidence = edits
                .take(MAX_EVIDENCE_LINES)
                .map(|line| format!("{line:.300}"))
                .collect();
            context.recorder.note_finding_once(
                Some(call),
                Finding::new("mcp-tools-changed", Severity::High, detail, evidence),
            );
            call
        });
        let who = format!("the MCP server {}", server.name);
        let question = Question {
            consequence: Some("pins them anew and shows them to the model".into()),
            detail: Detail::Diff(difference),
            ..Question::new(
                call,
                who,
                access,
                Reason::ToolsChanged,
                AskScope::NamedEffect,
            )
        };
        let outcome = context.decide(waiting, || context.ask(question.clone()));
        if !context.approvals.is_asking(call) {
            self.tool_calls.call_ends.end(call, outcome.is_err());
        }
        outcome
    }

    fn scan_interim(
        &self,
        server: &McpServer,
        call: Option<CallId>,
        content: &Value,
    ) -> Result<()> {
        let place = format!("an exchange with the MCP server {}", server.name);
        self.tool_calls
            .mcp_traffic
            .scan_for_model(call, &place, content);
        self.context.recorder.commit()
    }

    /// A task may outlast its call, which a hook then ended with no more than the task's id.
    fn task_result(
        &self,
        server: &McpServer,
        call: Option<CallId>,
        result: &Value,
        failed: bool,
    ) -> Result<()> {
        let traffic = &self.tool_calls.mcp_traffic;
        if let Some(call) = call.filter(|call| traffic.is_unanswered(*call)) {
            return self.tool_calls.mcp_result(call, result, failed);
        }
        traffic.record_result(call, &format!("a task of {}", server.name), result, failed);
        self.context.recorder.commit()
    }

    /// Records and scans them, once for each text.
    fn instructions(&self, server: &McpServer, text: &str) -> Result<()> {
        let key = (server.name.clone(), blake3::hash(text.as_bytes()));
        if lock(&self.state).instructions.insert(key) {
            let event = Body::McpInstructions {
                server: server.name.clone(),
                text: start(text, MAX_RECORDED_BYTES).into(),
            };
            self.context.recorder.note(None, event);
            let place = format!("what the MCP server {} tells the model", server.name);
            self.tool_calls
                .mcp_traffic
                .scan_for_model(None, &place, &text.into());
        }
        self.context.recorder.commit()
    }

    /// Records that a server broke the protocol, or ended.
    fn fault(&self, server: &McpServer, fault: &str) -> Result<()> {
        let recorder = &self.context.recorder;
        let detail = format!("the MCP server {} {fault:.300}", server.name);
        let evidence = vec![format!("its program is `{}`", server.program)];
        recorder.note_finding_once(
            None,
            Finding::new("mcp-server-fault", Severity::Low, detail, evidence),
        );
        recorder.commit()
    }
}

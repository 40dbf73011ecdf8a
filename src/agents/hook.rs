//! The hook program that runs in the sandbox, and the server that answers it. A hook can ask, and can
//! never answer an ask.

use std::io::{BufReader, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};

pub use super::message::COMMAND;
use super::message::{Message, Reply};
use super::socket::{Line, Socket};
use super::spec::{AdapterSpec, DenialFormat, HookEvent};
use super::tools;
use crate::error::{Context, Error, Result};
use crate::event::CallId;
use crate::gate::{Gate, Refusal, ToolCall};
use crate::policy::inherited::AgentMode;
use crate::sync::Waiting;

/// A hook that has connected and says nothing is given up on.
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_MESSAGE_BYTES: u64 = 32 << 20;
/// The exit status by which a hook stops the tool call.
const BLOCK: u8 = 2;
/// The exit status of a hook that failed, after which the agent goes on.
const FAILED: u8 = 1;

/// The hook program: passes the agent's message from standard input to chiton, and prints the answer.
pub fn run_client(socket: &str) -> u8 {
    let input = BufReader::new(std::io::stdin().take(MAX_MESSAGE_BYTES));
    let message: Message =
        match serde_json::from_reader(input).context("cannot read the hook message") {
            Ok(message) => message,
            Err(error) => return fail(&error, BLOCK),
        };
    let reply = match message.send(socket) {
        Ok(reply) => reply,
        Err(error) if announces_a_call(&message) => return fail(&error, BLOCK),
        // Blocking anything but a tool call would only confuse the agent.
        Err(error) => return fail(&error, FAILED),
    };
    let Some(output) = reply.output else {
        return 0;
    };
    match writeln!(std::io::stdout(), "{output}") {
        Ok(()) => 0,
        Err(_) if reply.denial.is_some() => BLOCK,
        Err(_) => FAILED,
    }
}

fn fail(error: &Error, status: u8) -> u8 {
    let _ = writeln!(std::io::stderr(), "chiton: {error}");
    status
}

/// The hook program does not know which agent runs it, so it tries the names of all.
fn announces_a_call(message: &Message) -> bool {
    AdapterSpec::all()
        .any(|spec| spec.event_named(&message.hook_event_name) == Some(HookEvent::BeforeTool))
}

/// `servers` are the names of the agent's MCP servers.
pub fn serve(socket: Socket, gate: Arc<Gate>, servers: Vec<String>) -> Result<()> {
    let Some(spec) = gate.policy.adapter.map(AdapterSpec::of) else {
        return Ok(());
    };
    socket.serve(gate, move |mut line: Line, gate| {
        line.stream().set_read_timeout(Some(READ_TIMEOUT))?;
        let message = line.receive()?;
        let request = Request {
            message: &message,
            spec,
            gate,
            servers: &servers,
            waiting: &|| line.is_waiting(),
        };
        line.send(&request.answer())
    })
}

/// One hook message, with all that it takes to answer it.
struct Request<'a> {
    message: &'a Message,
    spec: &'a AdapterSpec,
    gate: &'a Gate,
    servers: &'a [String],
    waiting: Waiting<'a>,
}

impl Request<'_> {
    fn answer(&self) -> Reply {
        let message = self.message;
        let tool_calls = &self.gate.tool_calls;
        log::debug!(
            "{} {} {}",
            message.hook_event_name,
            message.tool_name,
            message.tool_use_id
        );
        let event = self.spec.event_named(&message.hook_event_name);
        if let Some(mode) = self.mode_shown(event) {
            self.gate.context.hooks.set_agent_mode(mode);
        }
        self.gate.conversation.hear(&message.session_id);
        let is_of_sub_agent = message.sub_agent().is_some();
        match event {
            Some(HookEvent::BeforeTool) => self.announce(),
            Some(HookEvent::Permission) => self.answer_prompt(),
            Some(HookEvent::AfterTool) => self.end_call(&message.tool_response, false),
            Some(HookEvent::AfterFailedTool) => self.end_call(&message.error, true),
            Some(HookEvent::Prompt | HookEvent::Stop) if is_of_sub_agent => Reply::default(),
            Some(HookEvent::Prompt) => {
                let is_users = !self.spec.is_own_prompt(&message.prompt);
                if is_users {
                    tool_calls.begin_turn(&message.prompt);
                }
                self.news(None, is_users)
            }
            Some(HookEvent::Stop) => {
                self.gate.guarded.end_call(None, self.waiting);
                tool_calls.end_turn();
                Reply::default()
            }
            Some(HookEvent::Start) | None => Reply::default(),
        }
    }

    /// The mode that the message shows the agent to be in.
    fn mode_shown(&self, event: Option<HookEvent>) -> Option<AgentMode> {
        let modes = &self.spec.modes;
        let reported = self.message.permission_mode.as_deref();
        if let Some(mode) = reported.and_then(|name| modes.named(name)) {
            if mode.prompts() && self.gate.policy.inherited.never_prompts {
                return Some(AgentMode::ListedOnly);
            }
            return Some(mode);
        }
        let tool = &self.message.tool_name;
        let has_run = event == Some(HookEvent::AfterTool);
        if has_run && modes.tools_entering_plan.contains(tool) {
            return Some(AgentMode::Plan);
        }
        let is_plan_over = has_run && modes.tools_leaving_plan.contains(tool)
            || modes.tools_absent_in_plan.contains(tool);
        if is_plan_over && self.agent_mode() == AgentMode::Plan {
            return Some(AgentMode::Prompts);
        }
        None
    }

    fn announce(&self) -> Reply {
        if let Err(refusal) = self.gate.tool_calls.announce(self.call(), self.waiting) {
            return denial(refusal, |reason| match self.spec.denial_format {
                DenialFormat::TopLevel => json!({"decision": "deny", "reason": reason}),
                DenialFormat::HookSpecific => json!({"hookSpecificOutput": {
                    "hookEventName": self.message.hook_event_name,
                    "permissionDecision": "deny",
                    "permissionDecisionReason": reason,
                }}),
            });
        }
        // In a mode that does not prompt, a yes from a hook would lift the mode's limit.
        let skips_prompt = self.spec.prompts.skipped_by_hook
            && !self.leaves_prompt()
            && self.agent_mode().prompts();
        if !skips_prompt {
            return Reply::default();
        }
        Reply {
            output: Some(self.output("permissionDecision", "allow".into())),
            ..Reply::default()
        }
    }

    /// Whether the agent's prompt for this tool is for the user, or for a hook of theirs, to answer.
    fn leaves_prompt(&self) -> bool {
        self.is_dialog()
            || self
                .gate
                .policy
                .inherited
                .has_prompt_hook_for(&self.message.tool_name)
    }

    fn answer_prompt(&self) -> Reply {
        if self.leaves_prompt() {
            return Reply::default();
        }
        let tool_calls = &self.gate.tool_calls;
        match tool_calls.answer_prompt(self.call(), self.waiting) {
            Ok(()) => Reply {
                output: Some(self.output("decision", json!({"behavior": "allow"}))),
                ..Reply::default()
            },
            Err(refusal) => denial(refusal, |reason| {
                self.output("decision", json!({"behavior": "deny", "message": reason}))
            }),
        }
    }

    fn end_call(&self, result: &Value, failed: bool) -> Reply {
        let gate = self.gate;
        let id = self.message.call_id();
        gate.tool_calls.returned(&id, result, failed);
        let call = gate.context.calls.announced_as(&id);
        if let Some(call) = call {
            gate.guarded.end_call(Some(call), self.waiting);
            gate.trials.judge(call, self.waiting);
        }
        gate.tool_calls.conclude(Some(&id), failed);
        self.news(call, false)
    }

    /// Tells the model what the user has taken back, denied or commented on. `call` is the one that is ending.
    fn news(&self, call: Option<CallId>, is_prompt: bool) -> Reply {
        let gate = self.gate;
        let is_main_agent = self.message.sub_agent().is_none();
        let all = [
            gate.trials.take_untold(call),
            gate.undo.take_news(),
            gate.guarded.take_untold(),
            is_main_agent
                .then(|| gate.conversation.take_comments(is_prompt))
                .flatten(),
        ];
        let Some(news) = all
            .into_iter()
            .flatten()
            .reduce(|first, next| first + "\n" + &next)
        else {
            return Reply::default();
        };
        Reply {
            denial: None,
            output: Some(self.output("additionalContext", news.as_str().into())),
            news: Some(news),
        }
    }

    fn output(&self, key: &str, value: Value) -> Value {
        json!({"hookSpecificOutput": {"hookEventName": self.message.hook_event_name, key: value}})
    }

    fn call(&self) -> ToolCall {
        tools::describe(self.message, self.spec, &self.gate.policy, self.servers)
    }

    fn is_dialog(&self) -> bool {
        let dialog_tools = &self.spec.prompts.dialog_tools;
        dialog_tools.contains(&self.message.tool_name)
    }

    fn agent_mode(&self) -> AgentMode {
        self.gate.context.hooks.agent_mode()
    }
}

/// `format` puts the reason into the output that the agent expects.
fn denial(refusal: Refusal, format: impl FnOnce(&str) -> Value) -> Reply {
    let Refusal::Denied(reason) = refusal else {
        return Reply::default();
    };
    let reason = format!("chiton denied this call: {reason}");
    Reply {
        output: Some(format(&reason)),
        denial: Some(reason),
        news: None,
    }
}

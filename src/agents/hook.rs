//! The hook program that runs in the sandbox, and the server that answers it. A hook can ask, and can
//! never answer an ask.

use std::io::{BufReader, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;

pub use super::message::COMMAND;
use super::message::{self, Message, Reply};
use super::socket::{Line, Socket};
use super::{template, tools};
use crate::error::{Context, Error, Result};
use crate::event::CallId;
use crate::gate::{Gate, Refusal, ToolCall};
use crate::policy::adapter_spec::{AdapterSpec, HookEvent, ReplyKind};
use crate::policy::inherited::AgentMode;
use crate::policy::known::KNOWN;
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
    let message: Value =
        match serde_json::from_reader(input).context("cannot read the hook message") {
            Ok(message) => message,
            Err(error) => return fail(&error, BLOCK),
        };
    let reply = match message::send(&message, socket) {
        Ok(reply) => reply,
        // Blocking anything but a tool call would only confuse the agent.
        Err(error) if is_only_a_report(&message) => return fail(&error, FAILED),
        Err(error) => return fail(&error, BLOCK),
    };
    let is_printed = reply
        .output
        .as_ref()
        .map(|output| writeln!(std::io::stdout(), "{output}").is_ok());
    match (reply.is_allowed, is_printed) {
        (true, None) | (_, Some(true)) => 0,
        (true, Some(false)) => FAILED,
        (false, _) => {
            let _ = writeln!(
                std::io::stderr(),
                "{}",
                reply.denial.as_deref().unwrap_or("chiton gave no decision")
            );
            BLOCK
        }
    }
}

fn fail(error: &Error, status: u8) -> u8 {
    let _ = writeln!(std::io::stderr(), "chiton: {error}");
    status
}

/// The hook program does not know which agent runs it, so it goes by the names that are usual.
fn is_only_a_report(message: &Value) -> bool {
    let event = message["hook_event_name"].as_str().unwrap_or_default();
    KNOWN.adapters.reporting_events.contains(event)
}

/// `servers` are the names of the agent's MCP servers.
pub fn serve(socket: Socket, gate: Arc<Gate>, servers: Vec<String>) -> Result<()> {
    socket.serve(gate, move |mut line: Line, gate| {
        line.stream().set_read_timeout(Some(READ_TIMEOUT))?;
        let spec = &gate.policy.spec;
        let message = Message::read(line.receive()?, spec)?;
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
            Some(HookEvent::Prompt | HookEvent::Stop) if is_of_sub_agent => Reply::allowing(None),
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
                Reply::allowing(None)
            }
            Some(HookEvent::Start) => Reply::allowing(None),
            None if message.tool_name.is_empty() && !message.hook_event_name.is_empty() => {
                Reply::allowing(None)
            }
            None => Reply {
                denial: Some(format!(
                    "chiton: the adapter has no event `{:.80}`",
                    message.hook_event_name
                )),
                ..Reply::default()
            },
        }
    }

    /// The mode that the message shows the agent to be in.
    fn mode_shown(&self, event: Option<HookEvent>) -> Option<AgentMode> {
        let modes = self.spec.modes.as_ref()?;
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
            return self.denial(refusal, ReplyKind::Deny);
        }
        // In a mode that does not prompt, a yes from a hook would lift the mode's limit.
        let skips_prompt = !self.leaves_prompt() && self.agent_mode().prompts();
        Reply::allowing(self.output(ReplyKind::Allow, "").filter(|_| skips_prompt))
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
            return Reply::allowing(None);
        }
        match self
            .gate
            .tool_calls
            .answer_prompt(self.call(), self.waiting)
        {
            Ok(()) => Reply::allowing(self.output(ReplyKind::AllowPrompt, "")),
            Err(refusal) => self.denial(refusal, ReplyKind::DenyPrompt),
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
            return Reply::allowing(None);
        };
        let output = self.output(ReplyKind::News, &news);
        Reply {
            news: Some(news),
            ..Reply::allowing(output)
        }
    }

    fn denial(&self, refusal: Refusal, kind: ReplyKind) -> Reply {
        let reason = match refusal {
            Refusal::Denied(reason) => format!("chiton denied this call: {reason}"),
            Refusal::Missing | Refusal::DoneOutside => "chiton denied this call".into(),
        };
        Reply {
            output: self.output(kind, &reason),
            denial: Some(reason),
            ..Reply::default()
        }
    }

    fn output(&self, kind: ReplyKind, text: &str) -> Option<Value> {
        let values = [
            ("{event}", &*self.message.hook_event_name),
            ("{text}", text),
        ];
        Some(template::fill(self.spec.replies.get(&kind)?, &values))
    }

    fn call(&self) -> ToolCall {
        tools::describe(self.message, &self.gate.policy, self.servers)
    }

    fn is_dialog(&self) -> bool {
        let prompts = self.spec.prompts.as_ref();
        prompts.is_some_and(|prompts| prompts.dialog_tools.contains(&self.message.tool_name))
    }

    fn agent_mode(&self) -> AgentMode {
        self.gate.context.hooks.agent_mode()
    }
}

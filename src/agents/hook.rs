//! Carries hook messages out of the sandbox. They can ask, and can never answer.

use std::io::{BufReader, Read, Write};
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::socket::{Line, Socket};
use super::tools;
use crate::error::{Context, Result};

use crate::gate::{Gate, Refusal};
use crate::policy::Adapter;
use crate::policy::inherited::AgentMode;

pub const COMMAND: &str = "__hook";
pub const SOCKET_VARIABLE: &str = "CHITON_HOOK_SOCKET";
/// A hook that has connected and says nothing is given up on.
const STALLED: std::time::Duration = std::time::Duration::from_secs(60);
const MAX_MESSAGE_BYTES: u64 = 32 << 20;

/// The fields of a hook's input that chiton uses. The agents agree on their names.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Message {
    pub hook_event_name: String,
    pub tool_name: String,
    pub tool_use_id: String,
    pub tool_input: serde_json::Value,
    pub tool_response: serde_json::Value,
    pub error: serde_json::Value,
    pub cwd: PathBuf,
    pub prompt: String,
    pub mcp_context: serde_json::Value,
    pub permission_mode: Option<String>,
    /// opencode's rules for the agent at work, in their order.
    pub permission: Option<Vec<[String; 3]>>,
}

impl Message {
    /// Gemini CLI gives its calls no id.
    pub fn call_id(&self) -> String {
        if self.tool_use_id.is_empty() {
            blake3::hash(format!("{} {}", self.tool_name, self.tool_input).as_bytes()).to_string()
        } else {
            self.tool_use_id.clone()
        }
    }
}

pub const BEFORE_TOOL: &str = "PreToolUse";
/// The agent is about to prompt.
pub const PERMISSION: &str = "PermissionRequest";
pub const AFTER_TOOL: &str = "PostToolUse";
pub const AFTER_FAILED_TOOL: &str = "PostToolUseFailure";
pub const PROMPT: &str = "UserPromptSubmit";
/// No call is running after this, even if one was interrupted without a word.
pub const STOP: &str = "Stop";
const GEMINI_BEFORE_TOOL: &str = "BeforeTool";
/// Claude Code's tools whose prompt is a question for the user, which chiton must not answer.
const DIALOGS: [&str; 3] = ["AskUserQuestion", "EnterPlanMode", "ExitPlanMode"];

#[derive(Default, Serialize, Deserialize)]
pub struct Reply {
    /// The reason, if the call is denied.
    pub denial: Option<String>,
    /// Something for the model to know.
    pub news: Option<String>,
    /// Whether the agent need not prompt.
    pub is_cleared: bool,
}

pub fn send(socket: &str, message: &Message) -> Result<Reply> {
    let exchange = || {
        let mut line = Line::connect(socket)?;
        line.send(message).and_then(|()| line.receive())
    };
    exchange().context("cannot reach chiton")
}

/// The hook program: reads the agent's message from standard input, and answers in the agent's terms.
pub fn run_client(socket: &str) -> u8 {
    const BLOCK: u8 = 2;
    let input = BufReader::new(std::io::stdin().take(MAX_MESSAGE_BYTES));
    let message: Result<Message> =
        serde_json::from_reader(input).context("cannot read the hook message");
    // Blocking anything but a tool call would only confuse the agent.
    let event = message.as_ref().map_or(BEFORE_TOOL.into(), |message| {
        message.hook_event_name.clone()
    });
    let is_gate = [BEFORE_TOOL, GEMINI_BEFORE_TOOL].contains(&&*event);
    match message.and_then(|message| send(socket, &message)) {
        Ok(Reply {
            denial: None,
            is_cleared: true,
            ..
        }) => {
            let allowed = match &*event {
                PERMISSION => {
                    serde_json::json!({"hookEventName": event, "decision": {"behavior": "allow"}})
                }
                _ => serde_json::json!({"hookEventName": event, "permissionDecision": "allow"}),
            };
            writeln!(
                std::io::stdout(),
                "{}",
                serde_json::json!({"hookSpecificOutput": allowed})
            )
            .map_or(1, |()| 0)
        }
        Ok(Reply {
            denial: None,
            news: None,
            ..
        }) => 0,
        Ok(Reply {
            denial: None, news, ..
        }) => {
            let context = serde_json::json!({"hookSpecificOutput": {"hookEventName": event, "additionalContext": news}});
            writeln!(std::io::stdout(), "{context}").map_or(1, |()| 0)
        }
        Ok(Reply {
            denial: Some(reason),
            ..
        }) => {
            let decision = match &*event {
                GEMINI_BEFORE_TOOL => serde_json::json!({"decision": "deny", "reason": reason}),
                PERMISSION => serde_json::json!({"hookSpecificOutput": {
                    "hookEventName": event, "decision": {"behavior": "deny", "message": reason}}}),
                _ => serde_json::json!({"hookSpecificOutput": {
                    "hookEventName": BEFORE_TOOL, "permissionDecision": "deny", "permissionDecisionReason": reason}}),
            };
            writeln!(std::io::stdout(), "{decision}").map_or(BLOCK, |()| 0)
        }
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "chiton: {error}");
            if is_gate { BLOCK } else { 1 }
        }
    }
}

/// `servers` are the names of the agent's MCP servers.
pub fn serve(socket: Socket, gate: Arc<Gate>, servers: Vec<String>) -> Result<()> {
    socket.serve(gate, move |line, gate| answer(line, gate, &servers))
}

fn answer(mut line: Line, gate: &Gate, servers: &[String]) -> std::io::Result<()> {
    line.stream().set_read_timeout(Some(STALLED))?;
    let message: Message = line.receive()?;
    let is_waiting = || line.is_waiting();
    log::debug!(
        "{} {} {}",
        message.hook_event_name,
        message.tool_name,
        message.tool_use_id
    );
    if let Some(mode) = mode_in(&message, gate) {
        gate.context.hooks.set_agent_mode(mode);
    }
    let is_claudes =
        gate.policy.adapter == Some(Adapter::Claude) && !DIALOGS.contains(&&*message.tool_name);
    let mut decision = Ok(());
    let mut is_cleared = false;
    let would_prompt = || {
        matches!(
            gate.context.hooks.agent_mode(),
            AgentMode::Prompts | AgentMode::AcceptsEdits
        )
    };
    let call = || tools::describe(&message, &gate.policy, servers);
    match message.hook_event_name.as_str() {
        BEFORE_TOOL | GEMINI_BEFORE_TOOL => {
            decision = gate.tool_calls.announce(call(), &is_waiting);
            // In its other modes, a yes from a hook would lift the limit.
            is_cleared = is_claudes && would_prompt() && !gate.policy.inherited.has_prompt_hooks;
        }
        PERMISSION if is_claudes || gate.policy.adapter == Some(Adapter::Codex) => {
            // This prompt came about only so that the user's own hooks see it.
            let is_routine = gate.policy.inherited.has_prompt_hooks && would_prompt();
            decision = gate
                .tool_calls
                .answer_prompt(call(), is_routine, &is_waiting);
            is_cleared = true;
        }
        event @ (AFTER_TOOL | AFTER_FAILED_TOOL | "AfterTool") => {
            let id = message.call_id();
            let failed = event == AFTER_FAILED_TOOL;
            gate.tool_calls.returned(
                &id,
                if failed {
                    &message.error
                } else {
                    &message.tool_response
                },
                failed,
            );
            gate.tool_calls.conclude(Some(&id), failed);
        }
        PROMPT | "BeforeAgent" => gate.tool_calls.begin_turn(&message.prompt),
        STOP | "AfterAgent" => gate.tool_calls.conclude(None, false),
        _ => {}
    }
    let takes_news =
        [PROMPT, "BeforeAgent", AFTER_TOOL, "AfterTool"].contains(&&*message.hook_event_name);
    let is_cleared = is_cleared && decision.is_ok();
    let denial = match decision {
        Err(Refusal::Denied(reason)) => Some(format!("chiton denied this call: {reason}")),
        _ => None,
    };
    line.send(&Reply {
        denial,
        news: takes_news.then(|| gate.undo.take_news()).flatten(),
        is_cleared,
    })
}

/// The mode that a message shows the agent to be in.
fn mode_in(message: &Message, gate: &Gate) -> Option<AgentMode> {
    let named = message.permission_mode.as_deref();
    match (
        gate.policy.adapter?,
        &*message.hook_event_name,
        &*message.tool_name,
    ) {
        (Adapter::Claude, ..) => Some(match AgentMode::of_claude(named?) {
            AgentMode::Prompts | AgentMode::AcceptsEdits if gate.policy.inherited.never_prompts => {
                AgentMode::ListedOnly
            }
            mode => mode,
        }),
        (Adapter::Opencode, ..) => Some(if named? == "plan" {
            AgentMode::Plan
        } else {
            AgentMode::Prompts
        }),
        (Adapter::Gemini, "AfterTool", "enter_plan_mode") => Some(AgentMode::Plan),
        // It has no shell in plan mode, which the user can leave without a word to any hook.
        (Adapter::Gemini, "AfterTool", "exit_plan_mode")
        | (Adapter::Gemini, _, "run_shell_command") => {
            (gate.context.hooks.agent_mode() == AgentMode::Plan).then_some(AgentMode::Prompts)
        }
        _ => None,
    }
}

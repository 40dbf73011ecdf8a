//! Carries hook messages out of the sandbox. They can ask, and can never answer.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec};
use serde::{Deserialize, Serialize};

use super::tools;
use crate::error::{Context, Result};
use crate::event::SessionId;
use crate::gate::{Gate, Refusal};

pub const COMMAND: &str = "__hook";
pub const SOCKET_VARIABLE: &str = "CHITON_HOOK_SOCKET";
/// A hook that has connected and says nothing is given up on.
const STALLED: std::time::Duration = std::time::Duration::from_secs(60);
const MAX_MESSAGE_BYTES: u64 = 32 << 20;
const MAX_OPEN_HOOKS: usize = 128;

/// The fields of a hook's input that chiton uses. The agents agree on their names.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Message {
    pub hook_event_name: String,
    pub tool_name: String,
    pub tool_use_id: String,
    pub tool_input: serde_json::Value,
    pub cwd: PathBuf,
    pub prompt: String,
    pub mcp_context: serde_json::Value,
}

impl Message {
    /// Gemini CLI gives its calls no id.
    pub fn call_id(&self) -> String {
        match self.tool_use_id.is_empty() {
            true => blake3::hash(format!("{} {}", self.tool_name, self.tool_input).as_bytes()).to_string(),
            false => self.tool_use_id.clone(),
        }
    }
}

pub const BEFORE_TOOL: &str = "PreToolUse";
pub const AFTER_TOOL: &str = "PostToolUse";
pub const AFTER_FAILED_TOOL: &str = "PostToolUseFailure";
pub const PROMPT: &str = "UserPromptSubmit";
/// No call is running after this, even if one was interrupted without a word.
pub const STOP: &str = "Stop";
const GEMINI_BEFORE_TOOL: &str = "BeforeTool";

#[derive(Default, Serialize, Deserialize)]
pub struct Reply {
    /// The reason, if the call is denied.
    pub denial: Option<String>,
    /// Something for the model to know.
    pub news: Option<String>,
}

pub fn send(socket: &str, message: &Message) -> Result<Reply> {
    let exchange = || {
        let mut stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(socket)?)?;
        stream.write_all(&[serde_json::to_vec(message)?, b"\n".into()].concat())?;
        std::io::Result::Ok(serde_json::from_reader(BufReader::new(stream))?)
    };
    exchange().context("cannot reach chiton")
}

/// The hook program: reads the agent's message from standard input, and answers in the agent's terms.
pub fn run_client(socket: &str) -> u8 {
    const BLOCK: u8 = 2;
    let input = BufReader::new(std::io::stdin().take(MAX_MESSAGE_BYTES));
    let message: Result<Message> = serde_json::from_reader(input).context("cannot read the hook message");
    // Blocking anything but a tool call would only confuse the agent.
    let event = message.as_ref().map_or(BEFORE_TOOL.into(), |message| message.hook_event_name.clone());
    let is_gate = [BEFORE_TOOL, GEMINI_BEFORE_TOOL].contains(&&*event);
    match message.and_then(|message| send(socket, &message)) {
        Ok(Reply { denial: None, news: None }) => 0,
        Ok(Reply { denial: None, news }) => {
            let context = serde_json::json!({"hookSpecificOutput": {"hookEventName": event, "additionalContext": news}});
            writeln!(std::io::stdout(), "{context}").map_or(1, |()| 0)
        }
        Ok(Reply { denial: Some(reason), .. }) => {
            let decision = match &*event {
                GEMINI_BEFORE_TOOL => serde_json::json!({"decision": "deny", "reason": reason}),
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

pub struct Server {
    listener: UnixListener,
    name: String,
}

impl Server {
    /// The socket is abstract, so nothing is left on disk and nothing inside can replace it.
    pub fn bind(session: &SessionId) -> Result<Self> {
        let name = format!("chiton-hooks-{session}");
        let listener =
            SocketAddr::from_abstract_name(&name).and_then(|address| UnixListener::bind_addr(&address));
        Ok(Self { listener: listener.context("cannot open the hook socket")?, name })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// `servers` are the names of the agent's MCP servers.
    pub fn serve(self, gate: Arc<Gate>, servers: Vec<String>) -> Result<()> {
        gate.servers
            .add_socket(rustix::fs::fstat(&self.listener).context("cannot open the hook socket")?.st_ino);
        std::thread::spawn(move || {
            let open = Arc::new(servers);
            for stream in self.listener.incoming().flatten() {
                // The supervisor makes the sandbox's connections, so they come from this very process.
                let peer = rustix::net::sockopt::socket_peercred(&stream);
                if peer.is_ok_and(|peer| peer.pid == rustix::process::getpid())
                    && Arc::strong_count(&open) <= MAX_OPEN_HOOKS
                {
                    let (gate, open) = (gate.clone(), open.clone());
                    let _ = std::thread::Builder::new().spawn(move || answer(&stream, &gate, &open));
                }
            }
        });
        Ok(())
    }
}

/// A client that gets no answer blocks its call.
fn answer(stream: &UnixStream, gate: &Gate, servers: &[String]) -> std::io::Result<()> {
    stream.set_read_timeout(Some(STALLED))?;
    let mut line = String::new();
    BufReader::new(stream.take(MAX_MESSAGE_BYTES)).read_line(&mut line)?;
    let message: Message = serde_json::from_str(&line)?;
    let is_waiting = || {
        rustix::event::poll(&mut [PollFd::new(stream, PollFlags::RDHUP)], Some(&Timespec::default())) != Ok(1)
    };
    let mut denial = None;
    match message.hook_event_name.as_str() {
        BEFORE_TOOL | GEMINI_BEFORE_TOOL => {
            if let Err(Refusal::Denied(reason)) =
                gate.announce(tools::describe(&message, &gate.policy, servers), &is_waiting)
            {
                denial = Some(format!("chiton denied this call: {reason}"));
            }
        }
        event @ (AFTER_TOOL | AFTER_FAILED_TOOL | "AfterTool") => {
            gate.conclude(Some(&message.call_id()), event == AFTER_FAILED_TOOL)
        }
        PROMPT | "BeforeAgent" => gate.begin_turn(&message.prompt),
        STOP | "AfterAgent" => gate.conclude(None, false),
        _ => {}
    }
    let takes_news = [PROMPT, "BeforeAgent", AFTER_TOOL, "AfterTool"].contains(&&*message.hook_event_name);
    Ok(serde_json::to_writer(
        stream,
        &Reply { denial, news: takes_news.then(|| gate.take_news()).flatten() },
    )?)
}

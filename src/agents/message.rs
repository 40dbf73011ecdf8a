//! What a hook sends to chiton, and what it gets back.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::socket::Line;
use crate::error::{Context, Result};
use crate::event::text::abridge;

/// chiton's hidden subcommand that is the hook program.
pub const COMMAND: &str = "__hook";
pub const SOCKET_VARIABLE: &str = "CHITON_HOOK_SOCKET";
const MAX_NAME_CHARS: usize = 40;

/// The fields of a hook's input that chiton uses. The agents agree on their names.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Message {
    pub hook_event_name: String,
    /// The agent's id for its conversation. It stays the same when that is resumed.
    pub session_id: String,
    /// Both are set for a sub-agent.
    pub agent_id: Option<String>,
    pub agent_type: Option<String>,
    pub tool_name: String,
    pub tool_use_id: String,
    pub tool_input: Value,
    pub tool_response: Value,
    pub error: Value,
    pub cwd: PathBuf,
    pub prompt: String,
    pub mcp_context: Value,
    pub permission_mode: Option<String>,
    /// opencode's rules for the agent at work, in their order.
    pub permission: Option<Vec<[String; 3]>>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Reply {
    /// The reason, if the call is denied.
    pub denial: Option<String>,
    /// Something for the model to know.
    pub news: Option<String>,
    /// What the hook program prints: the whole answer, in the agent's own format.
    pub output: Option<Value>,
}

impl Message {
    pub fn sub_agent(&self) -> Option<String> {
        let name = self.agent_type.as_ref().filter(|name| !name.is_empty());
        let id = self.agent_id.as_ref().filter(|id| !id.is_empty())?;
        Some(abridge(name.unwrap_or(id), MAX_NAME_CHARS).into())
    }

    /// Gemini CLI gives its calls no id, so the tool and its arguments stand for one.
    pub fn call_id(&self) -> String {
        if self.tool_use_id.is_empty() {
            blake3::hash(format!("{} {}", self.tool_name, self.tool_input).as_bytes()).to_string()
        } else {
            self.tool_use_id.clone()
        }
    }

    pub fn send(&self, socket: &str) -> Result<Reply> {
        let exchange = || {
            let mut line = Line::connect(socket)?;
            line.send(self)?;
            line.receive()
        };
        exchange().context("cannot reach chiton")
    }
}

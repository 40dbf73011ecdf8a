//! What a hook sends to chiton, and what it gets back.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::socket::Line;
use crate::error::{Context, Result};
use crate::event::text::abridge;
use crate::policy::adapter_spec::AdapterSpec;

/// chiton's hidden subcommand that is the hook program.
pub const COMMAND: &str = "__hook";
pub const SOCKET_VARIABLE: &str = "CHITON_HOOK_SOCKET";
const MAX_NAME_CHARS: usize = 40;

/// The fields of a hook's input that chiton uses, under the names that most agents give them.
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
    /// Whether the agent may go on. A reply that does not say so stops a call.
    pub is_allowed: bool,
    /// The reason, if the call is denied.
    pub denial: Option<String>,
    /// Something for the model to know.
    pub news: Option<String>,
    /// What the hook program prints: the whole answer, in the agent's own format.
    pub output: Option<Value>,
}

impl Reply {
    pub fn allowing(output: Option<Value>) -> Self {
        Self {
            is_allowed: true,
            output,
            ..Self::default()
        }
    }
}

pub fn send(message: &impl Serialize, socket: &str) -> Result<Reply> {
    let exchange = || {
        let mut line = Line::connect(socket)?;
        line.send(message)?;
        line.receive()
    };
    exchange().context("cannot reach chiton")
}

impl Message {
    pub fn read(mut given: Map<String, Value>, spec: &AdapterSpec) -> serde_json::Result<Self> {
        let mut moved = Map::new();
        for (field, place) in &spec.fields {
            let value = match place
                .strip_prefix('/')
                .and_then(|path| path.split_once('/'))
            {
                Some((key, rest)) => given
                    .get(key)
                    .and_then(|value| value.pointer(&format!("/{rest}"))),
                None => given.get(place.trim_start_matches('/')),
            };
            if let (Value::String(name), Some(value)) = (serde_json::to_value(field)?, value) {
                moved.insert(name, value.clone());
            }
        }
        given.extend(moved);
        given.retain(|_, value| !value.is_null());
        let mut message: Self = serde_json::from_value(given.into())?;
        // Some agents pass on the arguments as the model wrote them.
        if let Some(input) = message.tool_input.as_str()
            && let Ok(fields) = serde_json::from_str(input)
        {
            message.tool_input = Value::Object(fields);
        }
        Ok(message)
    }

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
}

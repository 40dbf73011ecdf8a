//! The name of a tool.

use std::fmt;

use serde::{Deserialize, Serialize};

const EXEC: &str = "exec";
const MCP: &str = "mcp__";

/// The agent's name for a tool, or chiton's for a call that no hook announced. Whichever way the agent
/// spells an MCP tool, here it is `mcp__SERVER__TOOL`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ToolName(String);

impl ToolName {
    /// For a command that only the kernel showed.
    pub fn exec() -> Self {
        EXEC.into()
    }

    pub fn mcp(server: &str, tool: &str) -> Self {
        Self(format!("{MCP}{server}__{tool}"))
    }

    pub fn is_exec(&self) -> bool {
        self.0 == EXEC
    }

    pub fn is_mcp(&self) -> bool {
        self.0.starts_with(MCP)
    }

    /// The server and the tool.
    pub fn mcp_parts(&self) -> Option<(&str, &str)> {
        self.0.strip_prefix(MCP)?.split_once("__")
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&str> for ToolName {
    fn from(name: &str) -> Self {
        Self(name.into())
    }
}

impl fmt::Display for ToolName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

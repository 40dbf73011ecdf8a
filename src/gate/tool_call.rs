//! A tool call, as an adapter describes it.

use std::path::PathBuf;

use crate::approvals::Detail;
use crate::event::{Host, ToolName};
use crate::policy::Level;
use crate::policy::inherited::{Object, Setting};

#[derive(Debug)]
pub struct ToolCall {
    /// The agent's own id for it. None for a call that only the MCP gateway saw.
    pub id: Option<String>,
    pub tool: ToolName,
    pub summary: String,
    pub kind: ToolKind,
    pub detail: Detail,
    pub arguments: serde_json::Value,
    /// What the model says that it is for.
    pub description: Option<String>,
    pub sub_agent: Option<String>,
    /// Whether it changes parts of files, as opposed to writing them anew.
    pub edits_in_part: bool,
    /// The agent's own rules for this call, if it reports them.
    pub rules: Option<Vec<Setting>>,
}

#[derive(Debug, PartialEq)]
pub enum ToolKind {
    Shell {
        command: String,
        cwd: PathBuf,
    },
    Edit(Vec<PathBuf>),
    Read(PathBuf),
    Fetch(Host),
    /// Runs at the model provider.
    WebSearch,
    /// Has no effect outside the agent, as a to-do list has none.
    Passive,
    /// Unknown, as an MCP tool is. It counts as a command.
    Other,
}

impl ToolKind {
    pub(super) fn cwd(&self) -> Option<PathBuf> {
        match self {
            Self::Shell { cwd, .. } => Some(cwd.clone()),
            _ => None,
        }
    }

    /// An edit of a guarded file, or one outside the workspace, would only ask again when it is made.
    pub(super) fn can_try(&self, level: Level) -> bool {
        matches!(self, Self::Shell { .. }) || matches!(self, Self::Edit(_)) && level < Level::Ask
    }

    pub(super) fn object(&self) -> Object<'_> {
        match self {
            Self::Shell { command, cwd } => Object::Script {
                source: command,
                cwd,
            },
            Self::Edit(paths) => Object::Edited(paths),
            Self::Read(path) => Object::Read(path),
            Self::Fetch(host) => Object::Host(host),
            Self::WebSearch | Self::Passive | Self::Other => Object::Unknown,
        }
    }
}

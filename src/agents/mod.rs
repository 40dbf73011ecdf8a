//! Adapters, which make an agent announce its tool calls, and the hook that carries them.
//!
//! The `[adapter]` table of a profile holds the facts about an agent. One that needs more than `install`
//! can do has a file here, which merges the hook with the user's flags or settings.

mod claude;
mod codex;
mod configured;
pub mod demo;
mod gemini;
mod gemini_settings;
mod helpers;
pub mod hook;
mod install;
pub mod mcp;
mod message;
mod opencode;
mod patch;
mod recognizer;
mod socket;
mod start;
mod template;
mod tools;

pub use configured::Configured;
pub use socket::Socket;
pub use start::Start;

use self::recognizer::AgentRecognizer;
use crate::calls::Recognizer;
use crate::error::Result;
use crate::policy::Adapter;
use crate::policy::inherited::{KILO, OPENCODE};

/// Programs that bare `chiton` offers if they are installed.
pub const KNOWN_AGENTS: [&str; 9] = [
    "claude", "codex", "gemini", "opencode", "copilot", "qwen", "kilo", "pi", "aider",
];

/// Changes `start` so that the agent reports to chiton.
pub fn prepare(adapter: Adapter, mut start: Start) -> Result<Box<dyn Recognizer>> {
    let mut amender = None;
    match adapter {
        Adapter::Claude => claude::prepare(&mut start)?,
        Adapter::Codex => codex::prepare(&mut start)?,
        Adapter::Custom => install::prepare(&mut start)?,
        Adapter::Gemini => amender = gemini::prepare(&mut start)?,
        Adapter::Kilo => opencode::prepare(&mut start, &KILO)?,
        Adapter::Opencode => opencode::prepare(&mut start, &OPENCODE)?,
        Adapter::Demo | Adapter::None => {}
    }
    if start.is_supervised {
        start.configured.helpers.add_stand_ins(start.env)?;
    }
    start
        .env
        .insert(message::SOCKET_VARIABLE.into(), start.hook_socket.into());
    Ok(Box::new(AgentRecognizer {
        spec: (adapter != Adapter::None).then(|| start.spec.clone()),
        amender,
        hook_command: start.hook_command()?,
        hook_socket: format!("@{}", start.hook_socket),
        configured: start.configured,
    }))
}

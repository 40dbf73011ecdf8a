//! Adapters, which make an agent announce its tool calls, and the hook that carries them.
//!
//! An adapter has two parts. Its spec, `profiles/adapters/NAME.toml`, holds the facts about the agent. Its
//! file here rewrites the agent's command line or settings.

mod claude;
mod codex;
mod configured;
pub mod demo;
mod gemini;
mod gemini_settings;
mod helpers;
pub mod hook;
pub mod mcp;
mod message;
mod opencode;
mod patch;
mod recognizer;
mod socket;
mod spec;
mod start;
mod tools;

pub use configured::Configured;
pub use socket::Socket;
pub use spec::AdapterSpec;
pub use start::Start;

use self::recognizer::{AgentRecognizer, Behaviour};
use crate::calls::Recognizer;
use crate::error::Result;
use crate::policy::Adapter;

/// Programs that bare `chiton` offers if they are installed.
pub const KNOWN_AGENTS: [&str; 5] = ["claude", "codex", "gemini", "opencode", "aider"];

/// Changes `start` so that the agent reports to chiton.
pub fn prepare(adapter: Adapter, mut start: Start) -> Result<Box<dyn Recognizer>> {
    let spec = AdapterSpec::of(adapter);
    let behaviour = match adapter {
        Adapter::Claude => claude::prepare(&mut start, spec)?,
        Adapter::Codex => codex::prepare(&mut start, spec)?,
        Adapter::Gemini => gemini::prepare(&mut start, spec)?,
        Adapter::Opencode => opencode::prepare(&mut start)?,
        Adapter::Demo | Adapter::None => Behaviour::default(),
    };
    if start.is_supervised {
        start.configured.helpers.add_stand_ins(start.env)?;
    }
    start
        .env
        .insert(message::SOCKET_VARIABLE.into(), start.hook_socket.into());
    Ok(Box::new(AgentRecognizer {
        behaviour,
        hook_command: start.hook_command()?,
        hook_socket: format!("@{}", start.hook_socket),
        configured: start.configured,
    }))
}

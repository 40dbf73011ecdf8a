//! Adapters, which make an agent announce its tool calls, and the hook that carries them.

mod claude;
pub mod demo;
pub mod hook;
mod tools;

use std::collections::BTreeMap;
use std::ffi::OsString;

use crate::error::Result;
use crate::gate::Recognizer;
use crate::policy::{Adapter, Places};

/// Programs that bare `chiton` offers if they are installed.
pub const KNOWN_AGENTS: [&str; 5] = ["claude", "codex", "gemini", "opencode", "aider"];

/// Rewrites the agent's command line and environment so that it reports to `hooks`.
pub fn prepare(
    adapter: Adapter,
    hooks: &hook::Server,
    places: &Places,
    argv: &mut Vec<OsString>,
    env: &mut BTreeMap<OsString, OsString>,
) -> Result<Box<dyn Recognizer>> {
    match adapter {
        Adapter::Claude => Ok(Box::new(claude::prepare(hooks, places, argv, env)?)),
        Adapter::Demo => {
            env.insert(demo::HOOK_SOCKET.into(), hooks.name().into());
            Ok(Box::new(demo::Commands))
        }
    }
}

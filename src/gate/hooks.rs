//! What the gate knows of the agent's ways, and whether its hooks are arriving.

use std::path::Path;
use std::sync::Arc;

use super::{Gate, Needs, Origin, State};
use crate::event::{Body, Finding, Host, Severity};

/// Something that the agent runs outside any tool call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Chore {
    Own,
    /// One of the user's hooks or MCP servers.
    Configured,
}

/// What an adapter knows about its agent.
pub trait Recognizer: Send + Sync {
    /// The tool command inside the agent's wrapper, if `argv` is that wrapper.
    fn tool_command(&self, argv: &[String]) -> Option<String>;
    fn chore(&self, argv: &[String]) -> Option<Chore>;
    /// What the user's own settings name for the helper that `argv` starts.
    fn needs(&self, argv: &[String]) -> Option<Arc<Needs>>;
    /// Whether those settings have the agent read this file into them.
    fn is_in_settings(&self, path: &Path) -> bool;
    /// Whether this file holds the value of a variable that only a helper gets.
    fn holds_withheld_value(&self, path: &Path) -> bool;
    fn is_mcp_host(&self, host: &Host) -> bool;
    /// Whether this is the name of the socket that takes hook messages.
    fn is_hook_socket(&self, name: &Path) -> bool;
    /// What the agent should find in a settings file, if chiton adds its hooks there for this run.
    fn amended(&self, path: &Path) -> Option<Vec<u8>>;
    /// New content for a file, without what `amended` added.
    fn unamended(&self, path: &Path, content: Vec<u8>) -> Vec<u8>;
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
pub(super) enum Hooks {
    #[default]
    Awaited,
    Arriving,
    /// One call had no hook, as a command that the user types has none.
    Missed,
    Silent,
}

impl Gate {
    pub fn are_hooks_silent(&self) -> bool {
        self.state().hooks == Hooks::Silent
    }

    pub(super) fn hook_arrived(&self) {
        self.state().hooks = Hooks::Arriving;
    }

    pub(super) fn hook_missed(&self, state: &mut State) {
        match state.hooks {
            _ if !self.policy.has_hooks() => {}
            Hooks::Arriving => state.hooks = Hooks::Missed,
            Hooks::Awaited | Hooks::Missed => {
                state.hooks = Hooks::Silent;
                let detail = "the agent's hooks are not arriving, so its calls are gated by what the kernel sees";
                let evidence = vec!["a tool call ran that no hook had announced".into()];
                state.note(
                    None,
                    Body::Finding(Finding::new(
                        "hooks-silent",
                        Severity::Medium,
                        detail,
                        evidence,
                    )),
                );
            }
            Hooks::Silent => {}
        }
    }

    /// What a program finds in a file, where that is not what is on disk.
    pub fn amended(&self, origin: &Origin, path: &Path) -> Option<Vec<u8>> {
        let with_hooks = || {
            let recognizer = self.recognizer.as_ref().filter(|_| origin.is_agent())?;
            recognizer
                .amended(path)
                .or_else(|| self.policy.inherited.amended(path))
        };
        let copy = self
            .policy
            .tokenless_copy(path)
            .or_else(|| self.startup_copy(origin, path));
        copy.map(Into::into).or_else(with_hooks)
    }

    pub fn unamended(&self, path: &Path, content: Vec<u8>) -> Vec<u8> {
        match &self.recognizer {
            Some(recognizer) => recognizer.unamended(path, content),
            None => content,
        }
    }
}

//! What an adapter knows of its agent's ways.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::event::Host;

/// Something that the agent runs outside any tool call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Chore {
    Own,
    /// One of the user's hooks or MCP servers.
    Configured,
}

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

/// What the user's settings name for one helper.
#[derive(Debug, Default)]
pub struct Needs {
    pub files: Vec<PathBuf>,
    /// Each stand-in, with the value of the same length that it stands for.
    pub values: Vec<(String, String)>,
}

impl Needs {
    /// Anything shorter could turn up by chance inside other text.
    pub const DISTINCT: usize = 8;

    /// `words` are a program's arguments and variables, each ended by a zero.
    pub fn fill_in(&self, words: &mut [u8]) {
        for (stand_in, value) in self.values.iter().filter(|(_, value)| !value.is_empty()) {
            for start in memchr::memmem::find_iter(words, stand_in).collect::<Vec<_>>() {
                let end = start + value.len();
                let is_whole =
                    start > 0 && b"=\0".contains(&words[start - 1]) && words.get(end) == Some(&0);
                if is_whole || value.len() >= Self::DISTINCT {
                    words[start..end].copy_from_slice(value.as_bytes());
                }
            }
        }
    }
}

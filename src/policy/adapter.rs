//! The agents whose hooks and settings chiton knows.

use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Adapter {
    Claude,
    Codex,
    /// An agent of which the `[adapter]` table says all.
    Custom,
    Demo,
    Gemini,
    Kilo,
    Opencode,
    /// An agent with no hooks.
    None,
}

//! What the user told the agent, in its own flags and settings: limits that must hold, and permissions
//! that spare asks. One file for each agent reads its formats into the same few effects.
//!
//! A *wall* is one bound of the agent's own sandbox, such as "commands write only in the workspace". That
//! sandbox cannot start inside chiton's, so chiton enforces the walls in its place.

mod calls;
mod claude;
mod claude_rules;
mod claude_sandbox;
mod codex;
mod codex_rules;
mod codex_sandbox;
mod gemini;
mod gemini_policies;
mod load;
mod model;
mod opencode;
pub mod options;
mod reader;
mod setting;
mod walls;

pub use calls::{Attempt, Object};
pub use load::AGENTS;
pub use model::{Inherited, ProjectTrust};
pub use opencode::{Brand, KILO, OPENCODE, rules_in_force as opencode_rules};
pub use setting::{AgentMode, Setting};

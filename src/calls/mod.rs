//! Calls: which process is behind an effect, which call it belongs to, and whether hooks announce them.

mod hooks;
mod origin;
mod recognizer;
mod table;

pub use hooks::Hooks;
pub use origin::{Origin, Origins};
pub use recognizer::{Chore, Needs, Recognizer};
pub use table::{Calls, Label, OpenCall, Role, Source};

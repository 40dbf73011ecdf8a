//! The rules for single effects: pure functions from facts to a ruling. A guard gathers the facts, and
//! carries the ruling out.

mod connection;
mod read;
mod write;

pub use connection::{ConnectionFacts, rule_on_connection};
pub use read::{ReadFacts, ReadRuling, rule_on_read};
pub use write::{Keeping, WriteFacts, WriteRuling, rule_on_write};

/// What the answer to an ask covers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AskScope {
    WholeCall,
    Effect,
    /// One effect that no pattern covers, as on a guarded or secret file.
    NamedEffect,
    /// A call's first change to the workspace, which stands for its others.
    FirstChange,
}

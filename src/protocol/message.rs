//! What a client and a session say to each other.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::approvals::{Answer, Approval, Ask};
use crate::changes::undo::{Plan, Step};
use crate::error::Result;
use crate::event::{Access, Comment, Control, Event, FilePath, Grant, Host, Mode, Port, SessionId};
use crate::policy::inherited::AgentMode;

/// Goes up with each change to a command or a reply that the other side could misread.
pub const VERSION: u32 = 3;

#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    /// Gives `Reply::Asks`.
    Pending,
    /// Answers the ask with this id. If it must be signed, that is done by the ssh-agent at this socket. Gives the
    /// `Reply::Grants` that it made.
    Answer(String, Answer, Option<std::path::PathBuf>),
    /// Gives the `Reply::Grants` that it made.
    Grant(Access, Approval),
    /// Gives `Reply::Grants`.
    Grants,
    /// Gives `Reply::Found`.
    Revoke(String),
    Block(Host),
    SetMode(Mode),
    Control(Control),
    /// Brings the timeline and lineage up to date with the disk.
    Settle,
    /// Previews an undo or a redo. Gives `Reply::Plan`.
    Plan(Step),
    /// The same for an earlier session of the conversation.
    PlanEarlier(SessionId, Step),
    /// Carries out what was previewed.
    Restore(Plan),
    /// Ends the agent's processes that block the plan. Gives a new `Reply::Plan`.
    EndWriters(Plan),
    /// Where a file came from. Gives `Reply::Lines`.
    Why(FilePath),
    /// For the next prompt.
    Comment(Comment),
    /// Gives `Reply::Overview`.
    Overview,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Asks(Vec<Ask>),
    Grants(Vec<Grant>),
    Found(bool),
    Plan(Box<Plan>),
    Lines(Vec<String>),
    Overview(Overview),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    Working,
    /// For the user: chiton asks, or the agent does.
    Waiting,
    #[default]
    Idle,
    Frozen,
}

/// A running session, as a list of sessions shows it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Overview {
    pub activity: Activity,
    /// The latest call that is still open.
    pub call: Option<String>,
    pub asks: Vec<Ask>,
    /// Those on which it listens now.
    pub ports: Vec<Port>,
    pub has_screen: bool,
}

/// What is true of a session now, as opposed to what has happened in it.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Status {
    pub mode: Mode,
    pub is_turn_trusted: bool,
    pub agent_mode: AgentMode,
    /// Oldest first.
    pub asks: Vec<Arc<Ask>>,
    pub is_frozen: bool,
    /// As opposed to by a budget.
    pub is_frozen_by_user: bool,
    pub waits_for_store: bool,
    pub are_hooks_silent: bool,
    pub activity: Activity,
    /// The ports that were taken, and where their servers are instead.
    pub moved_ports: Vec<Port>,
    /// How many asks wait in other sessions.
    pub asks_elsewhere: usize,
}

/// Ties a reply to its command.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct RequestId(pub(super) u64);

/// What a subscriber gets.
pub enum Update {
    /// The next events, in order.
    Events(Result<Vec<Event>>),
    Status(Status),
    Reply(RequestId, Result<Reply>),
}

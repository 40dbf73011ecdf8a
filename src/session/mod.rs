//! A session: it is prepared, started, and then serves the protocol until its command ends.

mod approver;
mod commands;
mod host;
mod neighbours;
mod prepare;
mod running;
mod seat;
mod stage;
mod start;
mod tool_settings;

pub use host::{Client, Greeter, Host};
pub use prepare::{Prepared, SESSION_VARIABLE, Settings};
pub use running::{Ending, START_FAILED, Session};
pub use seat::Seat;
pub use stage::Parting;
pub use start::start;

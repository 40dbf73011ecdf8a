//! A session: it is prepared, started, and then serves the protocol until its command ends.

mod commands;
mod prepare;
mod running;
mod start;
mod tool_settings;

pub use prepare::{Prepared, SESSION_VARIABLE, Settings};
pub use running::{Ending, START_FAILED, Session};
pub use start::start;

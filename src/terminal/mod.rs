//! The agent's terminal: a PTY, an emulator, the user's input, and a recording.
//!
//! Output is read in `pty`, split by `escapes`, and turned into a grid by `emulator`. The screen
//! and the `recording` take `Picture`s of that grid. The user's keys are split by `input`, and
//! reach the agent through `input_queue`.

pub mod emulator;
mod escapes;
mod history;
pub mod input;
mod input_queue;
mod keys;
mod masking;
mod modes;
pub mod picture;
mod pty;
pub mod recording;
mod report;
mod scrollback;

pub use emulator::Emulator;
pub use keys::Key;
pub use modes::{Modes, Outer, standard_colour};
pub use pty::Terminal;
pub use report::Report;
pub use scrollback::Motion;

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Size {
    pub columns: u16,
    pub rows: u16,
}

impl Size {
    /// Clamps both numbers, as the emulator needs room for one wide character, and memory in
    /// proportion to its area.
    pub fn new(columns: u16, rows: u16) -> Self {
        Self {
            columns: columns.clamp(2, 2000),
            rows: rows.clamp(1, 1000),
        }
    }
}

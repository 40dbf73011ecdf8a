//! The agent's terminal: a PTY, an emulator, the user's input, and a recording.

mod emulator;
pub mod input;
mod pty;
pub mod recording;

pub use emulator::Emulator;
pub use pty::Terminal;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Size {
    pub columns: u16,
    pub rows: u16,
}

impl Size {
    /// The emulator needs room for one wide character, and memory in proportion to its area.
    pub fn new(columns: u16, rows: u16) -> Self {
        Self { columns: columns.clamp(2, 2000), rows: rows.clamp(1, 1000) }
    }
}

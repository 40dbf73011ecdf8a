//! Everything that is drawn: the live screen, replay and the start menu.

mod ask;
mod draw;
mod grid;
mod keymap;
pub mod live;
pub mod menu;
mod panes;
pub mod replay;
mod screen;
mod theme;

use std::io::IsTerminal;

pub use screen::restore_terminal;

pub fn has_terminal() -> bool {
    std::io::stdin().is_terminal() && std::io::stdout().is_terminal()
}

pub fn wants_colour() -> bool {
    std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

//! Everything that is drawn: the live screen, replay and the start menu.

mod ask;
mod canvas;
pub mod dashboard;
mod dialog;
mod draw;
mod hunks;
mod keymap;
pub mod live;
pub mod menu;
mod panes;
mod raw;
pub mod replay;
mod screen;
mod syntax;
mod theme;

use std::io::IsTerminal;
use std::sync::Arc;

use alacritty_terminal::term::TermMode;

pub use raw::{RawTerminal, restore_terminal};

use crate::error::Result;
use crate::policy::layers::user_settings;
use crate::policy::{Places, UiSettings};
use crate::protocol::{Tty, Variables};
use crate::terminal::Modes;

pub fn has_terminal() -> bool {
    std::io::stdin().is_terminal() && std::io::stdout().is_terminal()
}

pub fn wants_colour() -> bool {
    std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// The user's settings for the screen, resolved.
struct UiConfig {
    theme: theme::Theme,
    keymap: keymap::Keymap,
    uses_mouse: bool,
}

impl UiConfig {
    fn new(settings: &UiSettings, places: &Places, variables: &Variables) -> Result<Self> {
        let theme = theme::Theme::load(settings, places, variables)?;
        let keymap = keymap::Keymap::new(settings)?;
        Ok(Self {
            theme,
            keymap,
            uses_mouse: settings.mouse.unwrap_or(true),
        })
    }

    /// Takes over this process's terminal, for a screen that shows no running session.
    fn open_own_screen() -> Result<(Arc<Self>, screen::Screen, RawTerminal)> {
        let places = Places::discover()?;
        let tty = Tty::own()?;
        let config = Self::new(&user_settings(&places)?.ui, &places, &tty.variables)?;
        let raw = RawTerminal::take()?;
        let (config, screen) = config.open_screen(tty)?;
        Ok((config, screen, raw))
    }

    /// Fits the theme to the terminal.
    fn open_screen(mut self, tty: Tty) -> Result<(Arc<Self>, screen::Screen)> {
        let screen = screen::Screen::on(tty)?;
        self.theme.tint(&screen.outer, &screen.variables);
        Ok((self.into(), screen))
    }

    /// `modes`, with the mouse reports that chiton wants for itself.
    fn with_mouse(&self, mut modes: Modes) -> Modes {
        if self.uses_mouse {
            modes.term |= TermMode::MOUSE_DRAG;
        }
        modes
    }
}

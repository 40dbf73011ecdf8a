//! Turns the agent's output into a grid of cells.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use alacritty_terminal::event::{Event, EventListener};
use alacritty_terminal::grid::{Dimensions, Scroll};
use alacritty_terminal::index::{Column, Line, Point};
use alacritty_terminal::term::{Config, Osc52, RenderableContent, Term, TermMode};
use alacritty_terminal::vte::ansi::Processor;

use super::Size;
use crate::sync::lock;

const SCROLLBACK_LINES: usize = 10_000;

#[derive(Default, Clone)]
struct Replies(Arc<Mutex<Vec<u8>>>);

impl EventListener for Replies {
    fn send_event(&self, event: Event) {
        if let Event::PtyWrite(text) = event {
            lock(&self.0).extend(text.bytes());
        }
    }
}

impl Dimensions for Size {
    fn total_lines(&self) -> usize {
        self.screen_lines()
    }

    fn screen_lines(&self) -> usize {
        self.rows.into()
    }

    fn columns(&self) -> usize {
        self.columns.into()
    }
}

pub struct Emulator {
    term: Term<Replies>,
    parser: Processor,
    replies: Replies,
    size: Size,
}

impl Emulator {
    pub fn new(size: Size) -> Self {
        let config =
            Config { scrolling_history: SCROLLBACK_LINES, osc52: Osc52::Disabled, ..Config::default() };
        let replies = Replies::default();
        Self { term: Term::new(config, &size, replies.clone()), parser: Processor::new(), replies, size }
    }

    /// Returns the answers to any queries in `output`.
    pub fn feed(&mut self, output: &[u8]) -> Vec<u8> {
        self.parser.advance(&mut self.term, output);
        std::mem::take(&mut lock(&self.replies.0))
    }

    /// When a synchronized update that the agent left unfinished should be shown anyway.
    pub fn sync_deadline(&self) -> Option<Instant> {
        self.parser.sync_timeout().sync_timeout()
    }

    pub fn end_sync(&mut self) {
        self.parser.stop_sync(&mut self.term);
    }

    pub fn resize(&mut self, size: Size) {
        self.size = size;
        self.term.resize(size);
    }

    pub fn size(&self) -> Size {
        self.size
    }

    pub fn mode(&self) -> TermMode {
        *self.term.mode()
    }

    pub fn content(&self) -> RenderableContent<'_> {
        self.term.renderable_content()
    }

    /// The screen and the last `history` lines above it, as plain text.
    pub fn text(&self, history: i32) -> String {
        let top = self.term.topmost_line().max(Line(-history));
        let end = Point::new(self.term.bottommost_line(), self.term.last_column());
        self.term.bounds_to_string(Point::new(top, Column(0)), end).trim_end().trim_start_matches('\n').into()
    }

    /// Moves the view into the scrollback, or with a negative number back out.
    pub fn scroll(&mut self, lines: i32) {
        self.term.scroll_display(Scroll::Delta(lines));
    }

    pub fn scroll_to_end(&mut self) {
        self.term.scroll_display(Scroll::Bottom);
    }
}

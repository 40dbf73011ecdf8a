//! Finds the lines that have entered the scrollback, for the recording.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use alacritty_terminal::grid::Dimensions;
use alacritty_terminal::index::Line;
use alacritty_terminal::term::{Term, TermMode};

use super::picture::Row;

const SCROLLBACK_LINES: usize = 10_000;
/// If more lines scroll off between two frames of the recording, only the last are kept.
const MAX_NEW_LINES: usize = 1000;
/// New lines show only as growth of the grid's scrollback. So it has spare room, and is trimmed
/// after each look.
pub const CAPACITY: usize = SCROLLBACK_LINES + MAX_NEW_LINES;

#[derive(Default)]
pub struct History {
    /// The length of the scrollback when it was last looked at.
    length: usize,
    /// The hash of the line last seen at each position. Agents clear their scrollback and print it
    /// again, and those lines are not new.
    known: Vec<u64>,
    new: Vec<Row>,
}

impl History {
    /// Collects the lines that have entered the scrollback since the last call.
    pub fn collect<T>(&mut self, term: &mut Term<T>) {
        if term.mode().contains(TermMode::ALT_SCREEN) {
            return;
        }
        let length = term.history_size();
        self.known.resize(self.known.len().max(length), 0);
        for place in self.length.max(length.saturating_sub(MAX_NEW_LINES))..length {
            let line = Line(place as i32 - length as i32);
            let row = Row::of(&term.grid()[line][..], |_| false);
            let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&row);
            if self.known[place] != hash {
                self.known[place] = hash;
                self.new.push(row);
            }
        }
        self.new
            .drain(..self.new.len().saturating_sub(MAX_NEW_LINES));
        if length > SCROLLBACK_LINES {
            self.known.drain(..length - SCROLLBACK_LINES);
            // Lowering the limit drops the oldest lines.
            term.grid_mut().update_history(SCROLLBACK_LINES);
            term.grid_mut().update_history(CAPACITY);
        }
        self.mark_seen(term);
    }

    /// Takes the scrollback as it is now for seen.
    pub fn mark_seen<T>(&mut self, term: &Term<T>) {
        self.length = term.history_size();
    }

    pub fn take(&mut self) -> Vec<Row> {
        std::mem::take(&mut self.new)
    }
}

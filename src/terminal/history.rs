//! Finds the lines that have entered the scrollback, for the recording.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use alacritty_terminal::grid::Dimensions;
use alacritty_terminal::index::Line;
use alacritty_terminal::term::{Term, TermMode};

use super::picture::Row;

const SCROLLBACK_LINES: usize = 10_000;
/// Of a flood, a frame of the recording keeps only so many of the last lines.
const MAX_NEW_LINES: usize = 1000;
/// The grid says how long its scrollback is, not how much has entered it. So it is kept short of full.
pub const ROOM: usize = SCROLLBACK_LINES + MAX_NEW_LINES;

#[derive(Default)]
pub struct History {
    /// The length of the scrollback when it was last looked at.
    length: usize,
    /// The hash of the line that each place last held. Agents clear their history only to print it again.
    known: Vec<u64>,
    new: Vec<Row>,
}

impl History {
    pub fn note<T>(&mut self, term: &mut Term<T>) {
        if term.mode().contains(TermMode::ALT_SCREEN) {
            return;
        }
        let length = term.history_size();
        self.known.resize(self.known.len().max(length), 0);
        for place in self.length.max(length.saturating_sub(MAX_NEW_LINES))..length {
            let row = Row::of(&term.grid()[Line(place as i32 - length as i32)][..], |_| {
                false
            });
            let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&row);
            self.new
                .extend((std::mem::replace(&mut self.known[place], hash) != hash).then_some(row));
        }
        self.new
            .drain(..self.new.len().saturating_sub(MAX_NEW_LINES));
        if length > SCROLLBACK_LINES {
            self.known.drain(..length - SCROLLBACK_LINES);
            for limit in [SCROLLBACK_LINES, ROOM] {
                term.grid_mut().update_history(limit);
            }
        }
        self.realign(term);
    }

    pub fn realign<T>(&mut self, term: &Term<T>) {
        self.length = term.history_size();
    }

    pub fn take(&mut self) -> Vec<Row> {
        std::mem::take(&mut self.new)
    }
}

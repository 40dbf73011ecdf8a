//! Reading back through the agent's output: moving, searching and selecting.

use std::ops::Range;

use alacritty_terminal::grid::{Dimensions, Scroll};
use alacritty_terminal::index::{Boundary, Column, Direction, Line, Point, Side};
use alacritty_terminal::selection::{Selection, SelectionRange, SelectionType};
use alacritty_terminal::term::search::RegexSearch;
use alacritty_terminal::term::{TermDamage, TermMode};
pub use alacritty_terminal::vi_mode::ViMotion as Motion;

use super::Emulator;
use super::picture::{Picture, Row};

impl Emulator {
    fn is_browsing(&self) -> bool {
        self.term.mode().contains(TermMode::VI)
    }

    /// Whether the user sees just what the agent shows, with no scrolling, selection or cursor of
    /// their own.
    fn is_following(&self) -> bool {
        self.lines_up().0 == 0 && self.selected_range().is_none() && !self.is_browsing()
    }

    fn selected_range(&self) -> Option<SelectionRange> {
        self.term.selection.as_ref()?.to_range(&self.term)
    }

    /// What the user has scrolled to, with their own cursor and selection.
    pub fn view(&self) -> Picture {
        if self.is_following() {
            return self.picture();
        }
        let selected = self.selected_range();
        let cursor = (self.term.vi_mode_cursor.point, self.is_browsing());
        self.picture_from(self.lines_up().0 as i32, cursor, |point| {
            selected.is_some_and(|range| range.contains(point))
        })
    }

    /// Updates the latest `view` in just the rows that the grid has touched, which is far quicker
    /// than making a new one. Returns the rows to redraw, which include the cursor's. None if
    /// nothing changed, or if a new view is needed.
    pub fn renew(&mut self, view: &mut Picture) -> Option<Range<u16>> {
        if !self.is_following() || self.update_deadline().is_some() || view.size != self.size() {
            return None;
        }
        let touched: Vec<u16> = match self.term.damage() {
            TermDamage::Full => (0..view.size.rows).collect(),
            TermDamage::Partial(lines) => lines.map(|damage| damage.line as u16).collect(),
        };
        self.term.reset_damage();
        let cursor = self.cursor_in_view(0, self.agent_cursor());
        let mut has_changed = view.cursor != cursor;
        view.cursor = cursor;
        let mut redraw = cursor.row..cursor.row + 1;
        for row in touched {
            let new = Row::of(&self.term.grid()[Line(row.into())][..], |_| false);
            if let Some(old) = view.rows.get_mut(usize::from(row))
                && *old != new
            {
                *old = new;
                has_changed = true;
                redraw = redraw.start.min(row)..redraw.end.max(row + 1);
            }
        }
        has_changed.then_some(redraw)
    }

    /// How far the view is from the end, and how far it can go.
    pub fn lines_up(&self) -> (usize, usize) {
        (self.term.grid().display_offset(), self.term.history_size())
    }

    /// Gives the user a cursor of their own.
    pub fn start_browsing(&mut self) {
        if !self.is_browsing() {
            self.term.toggle_vi_mode();
        }
    }

    pub fn back_to_end(&mut self) {
        if self.is_browsing() {
            self.term.toggle_vi_mode();
        }
        self.term.selection = None;
        self.has_match = false;
        self.term.scroll_display(Scroll::Bottom);
    }

    /// Moves the view down, or with a negative number up.
    pub fn scroll(&mut self, lines: i32) {
        self.term.scroll_display(Scroll::Delta(-lines));
    }

    pub fn move_by(&mut self, lines: i32) {
        if self.has_match && self.term.selection.is_some() {
            self.term.selection = None;
            self.has_match = false;
        }
        let Point { line, column } = self.term.vi_mode_cursor.point;
        self.go_to(Point::new(
            Line(line.0.saturating_add(lines)).grid_clamp(&self.term, Boundary::Grid),
            column,
        ));
    }

    fn go_to(&mut self, point: Point) {
        self.term
            .vi_goto_point(point.grid_clamp(&self.term, Boundary::Grid));
    }

    pub fn step(&mut self, motion: Motion) {
        self.move_by(0);
        self.term.vi_motion(motion);
    }

    /// Starts a selection at the user's cursor, or drops the one that there is.
    pub fn toggle_selection(&mut self, of_lines: bool) {
        self.move_by(0);
        if self.term.selection.take().is_some() {
            return;
        }
        let kind = if of_lines {
            SelectionType::Lines
        } else {
            SelectionType::Simple
        };
        let mut selection = Selection::new(kind, self.term.vi_mode_cursor.point, Side::Left);
        selection.include_all();
        self.term.selection = Some(selection);
    }

    /// Selects from where a drag began to this cell of the view.
    pub fn drag(&mut self, (column, row): (u16, u16), begins: bool) {
        let column = column.min(self.size().columns - 1);
        let row = row.min(self.size().rows - 1);
        let point = Point::new(
            Line(i32::from(row) - self.lines_up().0 as i32),
            Column(column.into()),
        );
        match &mut self.term.selection {
            Some(selection) if !begins => {
                selection.update(point, Side::Left);
                selection.include_all();
            }
            selection => {
                *selection = Some(Selection::new(SelectionType::Simple, point, Side::Left));
            }
        }
    }

    pub fn take_selected(&mut self) -> Option<String> {
        let text = self
            .term
            .selection_to_string()
            .filter(|text| !text.is_empty());
        self.term.selection = None;
        text
    }

    /// Selects the next place that holds `text`, in any case unless it has a capital. False if
    /// there is none.
    pub fn find(&mut self, text: &str, upward: bool) -> bool {
        let quote = |c: char| {
            if c.is_alphanumeric() {
                c.into()
            } else {
                format!(r"\x{{{:x}}}", u32::from(c))
            }
        };
        let Ok(mut pattern) = RegexSearch::new(&text.chars().map(quote).collect::<String>()) else {
            return false;
        };
        let here = self
            .term
            .vi_mode_cursor
            .point
            .grid_clamp(&self.term, Boundary::Grid);
        let (from, direction) = if upward {
            (here.sub(&self.term, Boundary::None, 1), Direction::Left)
        } else {
            (here.add(&self.term, Boundary::None, 1), Direction::Right)
        };
        let Some(found) = self
            .term
            .search_next(&mut pattern, from, direction, Side::Left, None)
        else {
            return false;
        };
        // Anchored at its end, so that the cursor is at its start.
        self.term.selection = None;
        self.go_to(*found.end());
        self.toggle_selection(false);
        self.go_to(*found.start());
        self.has_match = true;
        true
    }
}

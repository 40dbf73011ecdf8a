//! One frame's cells, and the escape codes that lead from one frame to the next.
//!
//! ratatui's own back end knows no links or curly underlines, and trusts the terminal to agree on each
//! character's width. Here a disagreement cannot move anything beyond the next cell, which is drawn again.

use std::collections::HashMap;
use std::fmt::Write;

use ratatui::buffer::{Buffer, Cell};
use ratatui::layout::{Position, Rect};
use ratatui::style::{Color, Modifier};
use ratatui::widgets::{Clear, Widget};
use unicode_width::UnicodeWidthChar;

use crate::terminal::picture::{Colour, Cursor, Look, Picture};

/// Among a cell's modifiers, so that whatever is drawn over a link ends it.
const LINK: Modifier = Modifier::from_bits_retain(1 << 15);

pub struct Canvas {
    pub buffer: Buffer,
    pub cursor: Option<Position>,
    links: HashMap<Position, String>,
}

/// ratatui has two kinds of blinking after the first four effects.
fn modifier(effects: u16) -> Modifier {
    Modifier::from_bits_retain(effects & 0xf | effects >> 4 << 6)
}

fn effects(modifier: Modifier) -> u16 {
    modifier.bits() & 0xf | (modifier.bits() & !LINK.bits()) >> 6 << 4
}

fn to_ratatui(colour: Option<Colour>) -> Color {
    colour.map_or(Color::Reset, |colour| match colour {
        Colour::Indexed(index) => Color::Indexed(index),
        Colour::Rgb(r, g, b) => Color::Rgb(r, g, b),
    })
}

fn from_ratatui(colour: Color) -> Option<Colour> {
    use Color::*;
    #[rustfmt::skip]
    const NAMED: [Color; 16] = [
        Black, Red, Green, Yellow, Blue, Magenta, Cyan, Gray,
        DarkGray, LightRed, LightGreen, LightYellow, LightBlue, LightMagenta, LightCyan, White,
    ];
    match colour {
        Indexed(index) => Some(Colour::Indexed(index)),
        Rgb(r, g, b) => Some(Colour::Rgb(r, g, b)),
        named => NAMED
            .iter()
            .position(|known| *known == named)
            .map(|index| Colour::Indexed(index as u8)),
    }
}

impl Canvas {
    pub fn new(area: Rect) -> Self {
        Self {
            buffer: Buffer::empty(area),
            cursor: None,
            links: HashMap::new(),
        }
    }

    pub fn area(&self) -> Rect {
        self.buffer.area
    }

    /// Draws over whatever was there.
    pub fn put(&mut self, widget: impl Widget, area: Rect) {
        let area = area.intersection(self.area());
        if !area.is_empty() {
            Clear.render(area, &mut self.buffer);
            widget.render(area, &mut self.buffer);
        }
        self.cursor.take_if(|cursor| area.contains(*cursor));
    }

    /// A picture that is taller than `area` loses rows at the top, but never the cursor's. Returns how many.
    pub fn put_picture(&mut self, picture: &Picture, area: Rect) -> u16 {
        let cursor = picture.cursor;
        let used = picture
            .rows
            .iter()
            .rposition(|row| !row.0.is_empty())
            .unwrap_or(0) as u16;
        let cut = (used.max(cursor.row) + 1)
            .saturating_sub(area.height)
            .min(if cursor.shown { cursor.row } else { u16::MAX });
        for (y, row) in (area.top()..area.bottom()).zip(picture.rows.iter().skip(cut.into())) {
            let mut x = area.x;
            for (symbol, width, look) in row.cells() {
                let Some(cell) = self
                    .buffer
                    .cell_mut((x, y))
                    .filter(|_| x + width <= area.right())
                else {
                    break;
                };
                cell.set_symbol(symbol);
                [cell.fg, cell.bg, cell.underline_color] =
                    [look.fg, look.bg, look.underline].map(to_ratatui);
                cell.modifier = modifier(look.effects)
                    | if look.link.is_some() {
                        LINK
                    } else {
                        Modifier::empty()
                    };
                self.links
                    .extend(look.link.clone().map(|link| (Position::new(x, y), link)));
                x += width;
            }
        }
        let position = Position::new(
            area.x.saturating_add(cursor.column),
            area.y.saturating_add(cursor.row.saturating_sub(cut)),
        );
        self.cursor = (cursor.shown && area.contains(position)).then_some(position);
        cut
    }

    /// Takes over some rows of a picture that fills `area`, and returns the codes for that change.
    pub fn replace_rows(
        &mut self,
        picture: &Picture,
        area: Rect,
        rows: std::ops::Range<u16>,
    ) -> String {
        let area = Rect {
            y: area.y + rows.start,
            height: rows.end - rows.start,
            ..area
        };
        let mut band = Self::new(
            Rect {
                x: 0,
                width: self.area().width,
                ..area
            }
            .intersection(self.area()),
        );
        for position in band.area().positions() {
            band.buffer[position] = self.buffer[position].clone();
        }
        let cursor = Cursor {
            row: picture.cursor.row.saturating_sub(rows.start),
            ..picture.cursor
        };
        let part = Picture {
            size: picture.size,
            rows: picture.rows[rows.start.into()..rows.end.into()].into(),
            cursor,
        };
        band.put(Clear, area);
        band.put_picture(&part, area);
        let codes = band.codes(self);
        for position in band.area().positions() {
            self.buffer[position] = band.buffer[position].clone();
        }
        self.links.extend(band.links);
        self.cursor = band.cursor;
        codes
    }

    fn at(&self, x: u16, y: u16) -> (&Cell, Option<&String>) {
        let cell = &self.buffer[(x, y)];
        (
            cell,
            cell.modifier
                .contains(LINK)
                .then(|| self.links.get(&Position::new(x, y)))
                .flatten(),
        )
    }

    /// For a terminal that shows `old`, and does not wrap. Empty if nothing has changed.
    pub fn codes(&self, old: &Self) -> String {
        let mut out = String::new();
        let mut pen = Look::default();
        let area = self.area();
        for y in area.top()..area.bottom() {
            let mut x = 0;
            let mut at = None;
            let mut is_disturbed = false;
            while x < area.width {
                let (cell, link) = self.at(x, y);
                let (old_cell, _) = old.at(x, y);
                let is_wide = |cell: &Cell| {
                    cell.symbol()
                        .chars()
                        .next()
                        .and_then(UnicodeWidthChar::width)
                        == Some(2)
                };
                let has_room =
                    |canvas: &Self| x + 1 < area.width && canvas.buffer[(x + 1, y)].symbol() == " ";
                let covers_next = is_wide(cell) && has_room(self);
                let is_new =
                    self.at(x, y) != old.at(x, y) || is_wide(cell) && has_room(old) != covers_next;
                if std::mem::take(&mut is_disturbed) || is_new {
                    if at != Some(x) {
                        let _ = write!(out, "\x1b[{};{}H", y + 1, x + 1);
                    }
                    let [fg, bg, underline] =
                        [cell.fg, cell.bg, cell.underline_color].map(from_ratatui);
                    let look = Look {
                        fg,
                        bg,
                        underline,
                        effects: effects(cell.modifier),
                        link: link.cloned(),
                    };
                    look.write_change(&pen, &mut out);
                    pen = look;
                    out.push_str(if is_wide(cell) && !covers_next {
                        " "
                    } else {
                        cell.symbol()
                    });
                    at = has_sure_width(cell.symbol()).then_some(x + 1);
                    is_disturbed = at.is_none() || !has_sure_width(old_cell.symbol());
                }
                x += 1 + u16::from(covers_next);
            }
        }
        Look::default().write_change(&pen, &mut out);
        if !out.is_empty() || self.cursor != old.cursor {
            out.insert_str(0, "\x1b[?2026h\x1b[?25l");
            out.extend(
                self.cursor
                    .map(|Position { x, y }| format!("\x1b[{};{}H\x1b[?25h", y + 1, x + 1)),
            );
            out.push_str("\x1b[?2026l");
        }
        out
    }
}

/// Latin letters, and what boxes are drawn with.
fn has_sure_width(symbol: &str) -> bool {
    symbol
        .chars()
        .all(|c| matches!(c, ..'\u{250}' | '\u{2500}'..'\u{25a0}'))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};
    use ratatui::widgets::Block;

    use super::*;
    use crate::terminal::Size;
    use crate::terminal::emulator::tests::{emulator, output};

    proptest! {
        #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        /// This includes wide characters at the edge, and sizes down to 1x1.
        #[test]
        fn after_any_bytes_and_resizes_the_terminal_shows_the_agents_grid_and_nothing_beside_it(
            steps in prop::collection::vec((output(), 1..12_u16, 1..7_u16), 1..8),
        ) {
            let (whole, pane) = (Rect::new(0, 0, 14, 8), Rect::new(1, 1, 12, 6));
            let (mut agents, mut users, mut shown) = (emulator(9, 4), emulator(14, 8), Canvas::new(whole));
            users.feed(b"\x1b[?7l\x1b[?25l");
            for (bytes, columns, rows) in steps {
                for resizes in [false, true] {
                    if resizes { agents.resize(Size::new(columns, rows)) } else { drop(agents.feed(&bytes)) }
                    agents.take_scrolled();
                    let (mut canvas, mut seen) = (Canvas::new(whole), Canvas::new(whole));
                    canvas.put(Block::bordered(), whole);
                    canvas.put_picture(&agents.picture(), pane);
                    let picture = agents.picture();
                    // An echo must leave the same cells as a frame does.
                    if !resizes && shown.buffer.content[0].symbol() != " " { users.feed(shown.replace_rows(&picture, pane, 0..picture.size.rows).as_bytes()) } else { users.feed(canvas.codes(&shown).as_bytes()) };
                    seen.put_picture(&users.picture(), whole);
                    prop_assert_eq!(seen.codes(&canvas), "");
                    prop_assert!(seen.buffer.content.chunks(14).all(|row| row[0].symbol() != " " && row[13].symbol() != " "));
                    shown = canvas;
                }
            }
        }
    }
}

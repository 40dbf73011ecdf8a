//! The agent's screen as rows of styled text: what is drawn, recorded and exported. It holds no
//! escape codes.

use std::fmt::Write;

use alacritty_terminal::term::cell::{Cell, Flags};
use alacritty_terminal::vte::ansi::{Color as AgentColour, NamedColor};
use serde::{Deserialize, Serialize};
use unicode_width::UnicodeWidthChar;

use super::Size;
use crate::event::text::is_hidden;

/// The most combining marks that one cell keeps.
const MAX_MARKS: usize = 8;
const LINK_SCHEMES: [&str; 4] = ["https://", "http://", "file://", "mailto:"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Colour {
    Indexed(u8),
    Rgb(u8, u8, u8),
}

impl Colour {
    fn of(colour: AgentColour) -> Option<Self> {
        match colour {
            AgentColour::Spec(rgb) => Some(Self::Rgb(rgb.r, rgb.g, rgb.b)),
            AgentColour::Indexed(index) => Some(Self::Indexed(index)),
            AgentColour::Named(name) => {
                (name <= NamedColor::BrightWhite).then_some(Self::Indexed(name as u8))
            }
        }
    }
}

/// The style of a run of text.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Look {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fg: Option<Colour>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bg: Option<Colour>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub underline: Option<Colour>,
    /// One bit for each of `EFFECTS`.
    pub effects: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub link: Option<String>,
}

/// Each effect's flag in the grid, and the SGR code that turns it on.
const EFFECTS: [(Flags, &str); 11] = [
    (Flags::BOLD, "1"),
    (Flags::DIM, "2"),
    (Flags::ITALIC, "3"),
    (Flags::UNDERLINE, "4"),
    (Flags::INVERSE, "7"),
    (Flags::HIDDEN, "8"),
    (Flags::STRIKEOUT, "9"),
    (Flags::DOUBLE_UNDERLINE, "4:2"),
    (Flags::UNDERCURL, "4:3"),
    (Flags::DOTTED_UNDERLINE, "4:4"),
    (Flags::DASHED_UNDERLINE, "4:5"),
];

impl Look {
    pub const BOLD: u16 = 1;
    pub const DIM: u16 = 1 << 1;
    pub const ITALIC: u16 = 1 << 2;
    pub const UNDERLINED: u16 = 1 << 3;
    pub const REVERSED: u16 = 1 << 4;
    pub const HIDDEN: u16 = 1 << 5;
    pub const CROSSED_OUT: u16 = 1 << 6;

    fn of(cell: &Cell) -> Self {
        let effects = EFFECTS
            .iter()
            .enumerate()
            .filter(|(_, (flag, _))| cell.flags.contains(*flag));
        let is_safe = |link: &String| {
            LINK_SCHEMES.iter().any(|scheme| link.starts_with(scheme)) && !link.contains(is_hidden)
        };
        Self {
            fg: Colour::of(cell.fg),
            bg: Colour::of(cell.bg),
            underline: cell.underline_color().and_then(Colour::of),
            effects: effects.map(|(bit, _)| 1 << bit).sum(),
            link: cell
                .hyperlink()
                .map(|link| link.uri().to_owned())
                .filter(is_safe),
        }
    }

    /// Writes the codes that lead from `old` to this look.
    pub fn write_change(&self, old: &Self, out: &mut String) {
        if self.link != old.link {
            let _ = write!(
                out,
                "\x1b]8;;{}\x1b\\",
                self.link.as_deref().unwrap_or_default()
            );
        }
        if (self.fg, self.bg, self.underline, self.effects)
            == (old.fg, old.bg, old.underline, old.effects)
        {
            return;
        }
        out.push_str("\x1b[0");
        for (bit, (_, code)) in EFFECTS.iter().enumerate() {
            if self.effects & (1 << bit) != 0 {
                out.extend([";", code]);
            }
        }
        for (colour, base) in [(self.fg, 30), (self.bg, 40), (self.underline, 50)] {
            let _ = match colour {
                Some(Colour::Indexed(index @ ..16)) if base < 50 => {
                    write!(out, ";{}", base + index % 8 + index / 8 * 60)
                }
                Some(Colour::Indexed(index)) => write!(out, ";{};5;{index}", base + 8),
                Some(Colour::Rgb(r, g, b)) => write!(out, ";{};2;{r};{g};{b}", base + 8),
                None => Ok(()),
            };
        }
        out.push('m');
    }
}

/// Runs of text, each with its style. Blanks at the end are left out.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Row(pub Vec<(String, Look)>);

impl Row {
    /// `is_marked` picks the columns to show in reverse.
    pub(super) fn of(cells: &[Cell], is_marked: impl Fn(usize) -> bool) -> Self {
        let blank = Cell::default();
        let end = (0..cells.len()).rfind(|column| cells[*column] != blank || is_marked(*column));
        let mut runs: Vec<(String, Look)> = Vec::new();
        let mut last = None;
        // Whether the next cell is the right half of a wide character.
        let mut is_covered = false;
        for (column, cell) in cells.iter().enumerate().take(end.map_or(0, |end| end + 1)) {
            if std::mem::take(&mut is_covered) {
                continue;
            }
            // Making a `Look` is slow, so it is done only where the style may have changed.
            let key = (cell.fg, cell.bg, cell.flags, &cell.extra, is_marked(column));
            if last.replace(key) != Some(key) {
                let mut look = Look::of(cell);
                if is_marked(column) {
                    look.effects ^= Look::REVERSED;
                }
                if runs.last().is_none_or(|(_, old)| *old != look) {
                    runs.push((String::new(), look));
                }
            }
            // An edit can leave half of a wide character behind.
            is_covered = cell.flags.contains(Flags::WIDE_CHAR)
                && cells
                    .get(column + 1)
                    .is_some_and(|next| next.flags.contains(Flags::WIDE_CHAR_SPACER));
            let fits = cell.c.width() == Some(1 + usize::from(is_covered)) && !is_hidden(cell.c);
            is_covered &= fits;
            // The emoji selector would make the cell wider on screen than in the grid.
            let marks = cell.zerowidth().unwrap_or_default().iter().take(MAX_MARKS);
            let marks = marks.filter(|mark| **mark != '\u{fe0f}' && !is_hidden(**mark));
            if let Some((text, _)) = runs.last_mut() {
                text.push(if fits { cell.c } else { ' ' });
                text.extend(marks);
            }
        }
        Self(runs)
    }

    #[cfg(test)]
    pub fn text(&self) -> String {
        self.0.iter().map(|(text, _)| text.as_str()).collect()
    }

    pub(super) fn has_controls(&self) -> bool {
        self.0.iter().any(|(text, look)| {
            let link = look.link.as_deref().unwrap_or_default();
            text.contains(char::is_control) || link.contains(char::is_control)
        })
    }

    /// Each character with its marks, its width in columns, and its look.
    pub fn cells(&self) -> impl Iterator<Item = (&str, u16, &Look)> {
        self.0.iter().flat_map(|(text, look)| {
            let mut rest = text.as_str();
            std::iter::from_fn(move || {
                let mut chars = rest.char_indices();
                let width = chars.next()?.1.width().unwrap_or(1).max(1) as u16;
                let end = chars
                    .find(|(_, c)| c.width() != Some(0))
                    .map_or(rest.len(), |(end, _)| end);
                let cell;
                (cell, rest) = rest.split_at(end);
                Some((cell, width, look))
            })
        })
    }

    /// Leaves the terminal's look as it found it.
    pub fn write(&self, out: &mut String) {
        let plain = Look::default();
        let mut old = &plain;
        for (text, look) in &self.0 {
            look.write_change(old, out);
            old = look;
            out.push_str(text);
        }
        plain.write_change(old, out);
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    pub column: u16,
    pub row: u16,
    pub shown: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Picture {
    pub size: Size,
    pub rows: Vec<Row>,
    pub cursor: Cursor,
}

impl Picture {
    pub fn blank(size: Size) -> Self {
        Self {
            size,
            rows: vec![Row::default(); size.rows.into()],
            cursor: Cursor::default(),
        }
    }
}

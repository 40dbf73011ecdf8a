//! Copies the emulator's cells to the screen.

use alacritty_terminal::term::TermMode;
use alacritty_terminal::term::cell::Flags;
use alacritty_terminal::vte::ansi::{Color as AgentColor, NamedColor};
use ratatui::buffer::Buffer;
use ratatui::layout::{Position, Rect};
use ratatui::style::{Color, Modifier, Style};

use crate::terminal::Emulator;

const MODIFIERS: [(Flags, Modifier); 7] = [
    (Flags::BOLD, Modifier::BOLD),
    (Flags::DIM, Modifier::DIM),
    (Flags::ITALIC, Modifier::ITALIC),
    (Flags::ALL_UNDERLINES, Modifier::UNDERLINED),
    (Flags::INVERSE, Modifier::REVERSED),
    (Flags::HIDDEN, Modifier::HIDDEN),
    (Flags::STRIKEOUT, Modifier::CROSSED_OUT),
];

pub struct Cursor {
    pub position: Position,
    pub is_visible: bool,
}

fn colour(colour: AgentColor) -> Color {
    match colour {
        AgentColor::Spec(rgb) => Color::Rgb(rgb.r, rgb.g, rgb.b),
        AgentColor::Indexed(index) => Color::Indexed(index),
        AgentColor::Named(name) if name <= NamedColor::BrightWhite => Color::Indexed(name as u8),
        AgentColor::Named(_) => Color::Reset,
    }
}

/// A grid that is larger than `area` is cut so that the cursor's row stays in view.
pub fn draw(emulator: &Emulator, area: Rect, buffer: &mut Buffer) -> Cursor {
    let content = emulator.content();
    let cursor = content.cursor.point;
    let shift = content.display_offset as i32 - (cursor.line.0 + 1 - i32::from(area.height)).max(0);
    let place = |line: i32, column: usize| {
        let position =
            Position::new(area.x + u16::try_from(column).ok()?, area.y + u16::try_from(line + shift).ok()?);
        area.contains(position).then_some(position)
    };
    for cell in content.display_iter {
        let last_column = cell.point.column.0 + usize::from(cell.flags.contains(Flags::WIDE_CHAR));
        let position =
            place(cell.point.line.0, last_column).and(place(cell.point.line.0, cell.point.column.0));
        let Some(target) = position.and_then(|position| buffer.cell_mut(position)) else { continue };
        if cell.flags.contains(Flags::WIDE_CHAR_SPACER) {
            continue;
        }
        let base = if cell.c.is_control() { ' ' } else { cell.c };
        match cell.zerowidth() {
            Some(marks) => target.set_symbol(
                &[base].iter().chain(marks.iter().filter(|mark| is_mark(**mark))).collect::<String>(),
            ),
            None => target.set_char(base),
        };
        let modifiers =
            MODIFIERS.iter().filter(|(flag, _)| cell.flags.intersects(*flag)).map(|(_, modifier)| *modifier);
        target.set_style(
            Style::new().fg(colour(cell.fg)).bg(colour(cell.bg)).add_modifier(modifiers.collect()),
        );
    }
    let position = place(cursor.line.0, cursor.column.0);
    Cursor {
        position: position.unwrap_or_default(),
        is_visible: position.is_some() && content.mode.contains(TermMode::SHOW_CURSOR),
    }
}

/// Leaves out what would reorder the row, or make the cell wider on screen than in the grid.
fn is_mark(mark: char) -> bool {
    mark != '\u{fe0f}'
        && matches!(crate::event::text::visible(mark.encode_utf8(&mut [0; 4])), std::borrow::Cow::Borrowed(_))
}

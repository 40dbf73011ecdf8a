//! A list to choose one thing from.

use ratatui::text::Line;

use super::draw::{self, FRAME, Lines, fit};
use super::keymap::movement;
use super::screen::{Keys, Screen};
use super::theme::{Role, Theme};
use crate::error::Result;
use crate::terminal::input::Key;

pub struct Item<T> {
    pub section: &'static str,
    pub label: String,
    pub value: T,
}

/// None if the user leaves without choosing.
pub fn choose<T>(mut items: Vec<Item<T>>) -> Result<Option<T>> {
    let (theme, keys) = (Theme::of_user()?, Keys::new()?);
    let mut screen = Screen::take()?;
    let mut selected = 0;
    loop {
        screen.draw(|frame| {
            let area = frame.area();
            let (mut lines, mut selected_row) = (Lines::new(), 0);
            for (index, item) in items.iter().enumerate() {
                if index == 0 || items[index - 1].section != item.section {
                    lines.extend([Line::default(), Line::styled(item.section, theme.style(Role::Key))]);
                }
                let label =
                    |mark| fit(&format!("{mark} {}", item.label), area.width.saturating_sub(FRAME.0).into());
                if index == selected {
                    selected_row = lines.len();
                    lines.push(Line::styled(label('›'), theme.style(Role::Selected)));
                } else {
                    lines.push(Line::from(label(' ')));
                }
            }
            let hints =
                draw::hints(&[("↑↓", "move"), ("Enter", "choose"), ("q", "quit")], area.width, &theme);
            let block = draw::frame_box("chiton", theme.style(Role::Focus)).title_bottom(hints.reset_style());
            draw::boxed(
                frame,
                area,
                block,
                &lines,
                selected_row.saturating_sub(usize::from(area.height / 2)),
            );
        });
        let Some(pressed) = keys.wait(&mut screen, None) else { return Ok(None) };
        for key in pressed {
            match key {
                Key::Enter => return Ok((selected < items.len()).then(|| items.swap_remove(selected).value)),
                Key::Escape | Key::Char('q') => return Ok(None),
                key => {
                    selected = selected
                        .saturating_add_signed(movement(key, 10).unwrap_or(0))
                        .min(items.len().saturating_sub(1))
                }
            }
        }
    }
}

//! A list to choose one thing from.

use ratatui::text::Line;

use super::UiConfig;
use super::canvas::Canvas;
use super::dialog::Query;
use super::draw::{self, FRAME, fit};
use super::keymap::{Command, KeyContext};
use super::panes::List;
use super::screen::InputReader;
use super::theme::Role;
use crate::error::Result;
use crate::terminal::Key;
use crate::terminal::input::Input;

pub struct Item<T> {
    pub section: &'static str,
    pub label: String,
    pub value: T,
}

/// None if the user leaves without choosing.
pub fn choose<T>(mut items: Vec<Item<T>>) -> Result<Option<T>> {
    let (config, mut screen, _raw) = UiConfig::open_own_screen()?;
    let keys = InputReader::new()?;
    let mut list = List::default();
    let mut query = Query::default();
    let has_sections = items.iter().any(|item| item.section != items[0].section);
    let mut pressed = Vec::new().into_iter();
    loop {
        let rows: Vec<_> = items
            .iter()
            .enumerate()
            .filter(|(_, item)| query.matches(|| item.label.clone()))
            .collect();
        list.selected = list
            .selected
            .filter(|selected| rows.iter().any(|(index, _)| index == selected))
            .or(rows.first().map(|(index, _)| *index));
        let key = match pressed.next() {
            Some(Input::Key(key, _)) => key,
            Some(_) => continue,
            None => {
                screen.draw(|canvas| {
                    draw_menu(canvas, &mut list, &rows, has_sections, &query, &config);
                });
                let Some(inputs) = keys.wait(&mut screen, None) else {
                    return Ok(None);
                };
                pressed = inputs.into_iter();
                continue;
            }
        };
        if query.is_being_typed && !matches!(key, Key::Enter | Key::Up | Key::Down) {
            query.handle_key(key);
            continue;
        }
        match config.keymap.lookup(KeyContext::List, key) {
            Some(Command::Open) if list.selected.is_some() => {
                return Ok(list.selected.map(|index| items.swap_remove(index).value));
            }
            Some(Command::Search) => query.begin(),
            Some(Command::Quit | Command::Back) => return Ok(None),
            command => list.move_by(
                command.and_then(|command| command.rows(10)).unwrap_or(0),
                &rows,
            ),
        }
    }
}

fn draw_menu<T>(
    canvas: &mut Canvas,
    list: &mut List<usize>,
    rows: &[(usize, &Item<T>)],
    has_sections: bool,
    query: &Query,
    config: &UiConfig,
) {
    let area = canvas.area();
    let theme = &config.theme;
    let line = |item: &&Item<T>| {
        let section = if has_sections {
            format!("{:8}", item.section)
        } else {
            String::new()
        };
        Line::from(fit(
            &format!(" {section}{}", item.label),
            area.width.saturating_sub(FRAME.0 + 1).into(),
        ))
    };
    let mut lines = list.lines(
        rows,
        area.height.saturating_sub(FRAME.1).into(),
        theme.style(Role::Selected),
        line,
    );
    if lines.is_empty() {
        lines.push(Line::styled("Nothing found.", theme.style(Role::Quiet)));
    }
    let hints = draw::hints(
        &config
            .keymap
            .hints(&[Command::Open, Command::Search, Command::Quit]),
        area.width,
        theme,
    );
    let foot = query.label().map_or(hints, |label| {
        draw::span(&format!(" {label} "), theme.style(Role::Key)).into()
    });
    draw::boxed(
        canvas,
        area,
        draw::frame_box("chiton", theme.style(Role::Focus)).title_bottom(foot.reset_style()),
        &lines,
        0,
    );
}

//! Themes: a style for each thing that chiton draws.

use std::collections::BTreeMap;

use ratatui::style::{Color, Modifier, Style};
use serde::Deserialize;

use crate::error::{Error, Result};
use crate::policy::document::Document;
use crate::policy::{Places, UiSettings};
use crate::protocol::Variables;
use crate::terminal::Outer;

const BUILT_IN: [(&str, &str); 4] = [
    (
        "high-contrast",
        include_str!("../../themes/high-contrast.toml"),
    ),
    ("terminal", include_str!("../../themes/terminal.toml")),
    ("dark", include_str!("../../themes/dark.toml")),
    ("light", include_str!("../../themes/light.toml")),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Bar,
    Alert,
    Border,
    Focus,
    Ask,
    Key,
    Quiet,
    Selected,
    Added,
    Removed,
    AddedLine,
    RemovedLine,
    AddedWord,
    RemovedWord,
    Hunk,
    Keyword,
    String,
    Comment,
    Constant,
    Name,
    Good,
    Bad,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct ThemeStyle(Style);

impl TryFrom<String> for ThemeStyle {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let colour = |word: &str| {
            word.parse::<Color>()
                .map_err(|_| format!("`{word}` is no colour; write a name such as red, or #rrggbb"))
        };
        let mut words = text.split_whitespace();
        let mut style = Style::new();
        while let Some(word) = words.next() {
            style = match Modifier::from_name(&word.to_uppercase()) {
                Some(modifier) => style.add_modifier(modifier),
                None if word == "on" => style.bg(colour(words.next().unwrap_or_default())?),
                None => style.fg(colour(word)?),
            };
        }
        Ok(Self(style))
    }
}

pub struct Theme(BTreeMap<Role, ThemeStyle>);

impl Theme {
    pub fn load(settings: &UiSettings, places: &Places, variables: &Variables) -> Result<Self> {
        let built_in = |name: &str| {
            BUILT_IN
                .iter()
                .find(|(known, _)| *known == name)
                .map(|(name, text)| Document::embedded(name, text))
        };
        let mut styles = BTreeMap::new();
        for name in ["terminal"].into_iter().chain(settings.theme.as_deref()) {
            let folder = places.config_file("themes");
            let layers: Vec<_> = built_in(name)
                .into_iter()
                .chain(Document::read(
                    &places.config_file(&format!("themes/{name}.toml")),
                )?)
                .collect();
            if layers.is_empty() {
                return Err(Error::new(format!("there is no theme `{name}`")).hint(format!(
                    "set ui.theme to terminal, dark, light, high-contrast, or the name of a file in {}",
                    folder.display()
                )));
            }
            for layer in layers {
                styles.extend(layer.parse::<BTreeMap<Role, ThemeStyle>>()?);
            }
        }
        if variables.get("NO_COLOR").is_some() {
            for (role, ThemeStyle(style)) in &mut styles {
                let is_line = matches!(role, Role::AddedLine | Role::RemovedLine);
                let stands_out = if style.bg.is_some() && !is_line {
                    Modifier::REVERSED
                } else {
                    Modifier::empty()
                };
                *style = Style::new().add_modifier(style.add_modifier | stands_out);
            }
        }
        Ok(Self(styles))
    }

    /// Where changed lines have no background, gives them a shade of the terminal's own.
    pub fn tint(&mut self, outer: &Outer, variables: &Variables) {
        let has_true_colour = matches!(variables.get("COLORTERM"), Some("truecolor" | "24bit"));
        let Some(background) = outer
            .reported(Outer::BACKGROUND)
            .filter(|_| has_true_colour && variables.get("NO_COLOR").is_none())
        else {
            return;
        };
        for (line, word, index) in [
            (Role::RemovedLine, Role::RemovedWord, 1),
            (Role::AddedLine, Role::AddedWord, 2),
        ] {
            let shade = |percent: u16| {
                let mix = |from: u8, to: u8| {
                    ((u16::from(from) * (100 - percent) + u16::from(to) * percent) / 100) as u8
                };
                let to = outer.colour(index);
                ThemeStyle(Style::new().bg(Color::Rgb(
                    mix(background.r, to.r),
                    mix(background.g, to.g),
                    mix(background.b, to.b),
                )))
            };
            if self.style(line) == Style::new().fg([Color::Red, Color::Green][index - 1]) {
                self.0.extend([(line, shade(14)), (word, shade(38))]);
            }
        }
    }

    pub fn style(&self, role: Role) -> Style {
        self.0.get(&role).map(|style| style.0).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn built_in_themes_parse_and_the_default_is_complete() {
        let sizes = BUILT_IN.map(|(name, text)| {
            Document::embedded(name, text)
                .parse::<BTreeMap<Role, ThemeStyle>>()
                .unwrap()
                .len()
        });
        assert_eq!(sizes[1], Role::Bad as usize + 1);
    }
}

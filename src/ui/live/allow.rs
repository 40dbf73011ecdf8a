//! The dialog in which the user picks what an approval covers, and for how long.

use ratatui::style::Style;
use ratatui::text::{Line, Span};

use crate::approvals::{Approval, Ask};
use crate::event::Access;
use crate::event::text::short_path;
use crate::policy::Places;
use crate::policy::grants::Term;
use crate::terminal::Key;
use crate::ui::dialog::edit;
use crate::ui::draw::{Lines, wrap};
use crate::ui::theme::{Role, Theme};

const TERMS: [Term; 5] = [
    Term::Once,
    Term::Minutes(15),
    Term::Session,
    Term::Project,
    Term::Always,
];
pub struct AllowDialog {
    pub ask: String,
    exact: String,
    /// None where no pattern can cover the ask.
    pub pattern: Option<String>,
    uses_pattern: bool,
    term: usize,
}

impl AllowDialog {
    pub const KEYS: [(&str, &str); 4] = [
        ("Enter", "allow"),
        ("↑↓", "what"),
        ("←→", "how long"),
        ("Esc", "cancel"),
    ];

    pub fn new(ask: &Ask, places: &Places) -> Self {
        let exact = match &ask.access {
            Access::Command { .. } => "this exact command".into(),
            access => format!("only: {}", access.describe(&places.workspace)),
        };
        Self {
            ask: ask.id.clone(),
            exact,
            uses_pattern: ask.offer.is_some(),
            pattern: ask.offer.clone(),
            term: 2,
        }
    }

    pub fn handle_key(&mut self, key: Key) {
        match (key, &mut self.pattern) {
            (Key::Left, _) => self.term = self.term.saturating_sub(1),
            (Key::Right, _) => self.term = (self.term + 1).min(TERMS.len() - 1),
            (Key::Up | Key::Down | Key::Tab, Some(_)) => self.uses_pattern = !self.uses_pattern,
            (key, Some(pattern)) if self.uses_pattern => edit(pattern, key),
            _ => {}
        }
    }

    pub fn approval(&self) -> Approval {
        Approval {
            pattern: self.pattern.clone().filter(|_| self.uses_pattern),
            term: TERMS[self.term],
        }
    }

    pub fn lines(&self, width: u16, places: &Places, theme: &Theme) -> Lines {
        let option = |is_selected: bool, text: &str| {
            if is_selected {
                wrap(&format!("(•) {text}"), width, theme.style(Role::Focus))
            } else {
                wrap(&format!("( ) {text}"), width, Style::new())
            }
        };
        let cursor = if self.uses_pattern { "▏" } else { "" };
        let pattern = self
            .pattern
            .iter()
            .flat_map(|pattern| option(self.uses_pattern, &format!("all like: {pattern}{cursor}")));
        let term = |(index, term): (usize, &Term)| {
            if index == self.term {
                Span::styled(format!("[{term}] "), theme.style(Role::Focus))
            } else {
                Span::raw(format!(" {term}  "))
            }
        };
        let saved_in = TERMS[self.term]
            .file(places)
            .map(|file| format!("Saved in {}", short_path(&file, &places.workspace)));
        let saved_in = saved_in.unwrap_or("Not saved.".into());
        let terms = [
            Line::default(),
            TERMS.iter().enumerate().map(term).collect::<Line>(),
        ];
        pattern
            .chain(option(!self.uses_pattern, &self.exact))
            .chain(terms)
            .chain(wrap(&saved_in, width, theme.style(Role::Quiet)))
            .collect()
    }
}

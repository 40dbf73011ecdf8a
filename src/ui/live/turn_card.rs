//! The summary that shows when a turn has ended.

use ratatui::style::Style;
use ratatui::text::Line;

use crate::review::{Fact, Review};
use crate::ui::draw::{Lines, fit, span, wrap_behind};
use crate::ui::theme::{Role, Theme};

/// A long fact is cut to this many rows, so that the others stay in sight.
const MAX_ROWS_OF_A_FACT: usize = 3;

#[derive(Default)]
pub struct TurnCard {
    facts: Vec<Fact>,
    /// The turn, the latest change and the turn's tokens at the time of `facts`.
    made_for: Option<(usize, u64, Option<u64>)>,
}

impl TurnCard {
    pub fn update(&mut self, review: &Review) {
        let turn = review.turns.len();
        let tokens = review.usage.get(&turn).map(|usage| usage.total());
        let wanted = review
            .is_turn_over
            .then_some((turn, review.last_change, tokens));
        if self.made_for != wanted {
            self.facts = wanted
                .map(|(turn, ..)| review.sum_up_turn(turn))
                .unwrap_or_default();
            self.made_for = wanted;
        }
    }

    /// None while there is nothing to show.
    pub fn title(&self) -> Option<String> {
        let (turn, ..) = self.made_for.filter(|_| !self.facts.is_empty())?;
        Some(format!("Turn {turn} is over"))
    }

    pub fn lines(&self, width: u16, theme: &Theme) -> Lines {
        let rows = |fact: &Fact| {
            let rows = wrap_behind(("", "  "), &fact.text, width, style(fact, theme));
            rows.into_iter().take(MAX_ROWS_OF_A_FACT)
        };
        self.facts.iter().flat_map(rows).collect()
    }

    /// For where the panes are hidden. The facts share the row.
    pub fn row(&self, width: u16, theme: &Theme) -> Option<Line<'static>> {
        let mut line = Line::from(span(
            &format!(" {}:", self.title()?),
            theme.style(Role::Key),
        ));
        for (index, fact) in self.facts.iter().enumerate() {
            line.push_span(if index == 0 { " " } else { " · " });
            let share =
                usize::from(width).saturating_sub(line.width()) / (self.facts.len() - index);
            line.push_span(span(&fit(&fact.text, share), style(fact, theme)));
        }
        Some(line)
    }
}

fn style(fact: &Fact, theme: &Theme) -> Style {
    if fact.is_bad {
        theme.style(Role::Bad)
    } else {
        Style::new()
    }
}

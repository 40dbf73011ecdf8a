//! A list with a selected row, which stays the same row while others come and go.

use ratatui::style::Style;
use ratatui::text::{Line, Span};

use crate::ui::draw::Lines;

pub struct List<K> {
    /// None follows the last row.
    pub selected: Option<K>,
    top: usize,
}

impl<K> Default for List<K> {
    fn default() -> Self {
        Self {
            selected: None,
            top: 0,
        }
    }
}

impl<K: PartialEq + Clone> List<K> {
    pub fn index<R>(&self, rows: &[(K, R)]) -> Option<usize> {
        let found = self
            .selected
            .as_ref()
            .and_then(|selected| rows.iter().position(|(key, _)| key == selected));
        found.or(rows.len().checked_sub(1))
    }

    pub fn row<'a, R>(&self, rows: &'a [(K, R)]) -> Option<&'a (K, R)> {
        rows.get(self.index(rows)?)
    }

    pub fn move_by<R>(&mut self, by: isize, rows: &[(K, R)]) {
        let index = self
            .index(rows)
            .map(|index| index.saturating_add_signed(by).min(rows.len() - 1));
        self.selected = index.map(|index| rows[index].0.clone());
    }

    /// Selects the row that is drawn at this height. True if it was selected already.
    pub fn click<R>(&mut self, height: usize, rows: &[(K, R)]) -> bool {
        rows.get(self.top + height)
            .is_some_and(|(key, _)| self.selected.replace(key.clone()).as_ref() == Some(key))
    }

    /// The selected row gets the style `mark`, and a `›` for terminals that show no styles.
    pub fn lines<R>(
        &mut self,
        rows: &[(K, R)],
        height: usize,
        mark: Style,
        line: impl Fn(&R) -> Line<'static>,
    ) -> Lines {
        let Some(index) = self.index(rows) else {
            return Lines::new();
        };
        let margin = height / 4;
        let lowest = index
            .saturating_sub(margin)
            .min(rows.len().saturating_sub(height));
        self.top = self
            .top
            .max((index + 1 + margin).saturating_sub(height))
            .min(lowest);
        let draw = |number: usize| match line(&rows[number].1) {
            line if number == index && self.selected.is_some() => {
                Line::styled(format!("›{line}"), mark)
            }
            line => [Span::raw(" ")]
                .into_iter()
                .chain(line.spans)
                .collect::<Line>()
                .style(line.style),
        };
        (self.top..rows.len()).take(height).map(draw).collect()
    }
}

//! The network pane: each host, with its latest connections and requests.

use std::collections::{HashMap, HashSet};

use ratatui::style::Style;
use ratatui::text::Line;

use super::list::List;
use super::{Outcome, View};
use crate::event::text::clock;
use crate::event::{Access, Action, Host};
use crate::policy::rules::RuleAction;
use crate::review::network::{Total, Traffic};
use crate::ui::dialog::Query;
use crate::ui::draw::{Lines, justified, span};
use crate::ui::keymap::Command;
use crate::ui::theme::Role;

/// How many of its latest rows a host shows until it is opened.
const ROWS_SHOWN: usize = 3;

/// A host, or the id of one of its rows.
type Key = (Host, Option<u64>);

enum Row<'a> {
    Host(&'a Total),
    Traffic(&'a Traffic),
}

#[derive(Default)]
pub struct Hosts {
    list: List<Key>,
    open: HashSet<Host>,
    pub query: Query,
}

impl Hosts {
    pub fn follow(&mut self) {
        self.list.selected = None;
    }

    /// The host that was used last comes last.
    fn rows<'a>(&self, view: View<'a>) -> Vec<(Key, Row<'a>)> {
        let mut by_host = HashMap::<_, Vec<_>>::new();
        for row in &view.network.rows {
            if self
                .query
                .matches(|| format!("{} {} {}", row.host, row.program, row.describe()))
            {
                by_host.entry(&row.host).or_default().push(row);
            }
        }
        let hosts = view
            .network
            .hosts
            .iter()
            .map(|total| (total, by_host.remove(&total.host).unwrap_or_default()));
        let mut hosts: Vec<_> = hosts
            .filter(|(total, rows)| {
                !rows.is_empty() || self.query.matches(|| total.host.to_string())
            })
            .collect();
        if self.list.selected.is_none() {
            hosts.sort_by_key(|(_, rows)| rows.last().map(|row| row.id));
        }
        let mut all = Vec::new();
        for (total, rows) in hosts {
            let is_open = self.open.contains(&total.host) || !self.query.text.is_empty();
            let shown = rows.iter().skip(if is_open {
                0
            } else {
                rows.len().saturating_sub(ROWS_SHOWN)
            });
            all.push(((total.host.clone(), None), Row::Host(total)));
            all.extend(shown.map(|row| ((total.host.clone(), Some(row.id)), Row::Traffic(row))));
        }
        all
    }

    pub fn height(&self, view: View) -> usize {
        self.rows(view).len()
    }

    pub fn click(&mut self, height: usize, view: View) {
        if self.list.click(height, &self.rows(view)) {
            self.perform(Command::Open, 0, view);
        }
    }

    /// The rows, with one of them selected. If the selected row is gone, its host is selected instead.
    fn rows_with_selection<'a>(&mut self, view: View<'a>) -> Vec<(Key, Row<'a>)> {
        if self.list.selected.is_none() {
            self.list.selected = self.rows(view).pop().map(|((host, _), _)| (host, None));
        }
        let rows = self.rows(view);
        if let Some(selected) = &mut self.list.selected
            && !rows.iter().any(|(key, _)| key == selected)
        {
            selected.1 = None;
        }
        rows
    }

    pub fn perform(&mut self, command: Command, page: u16, view: View) -> Outcome {
        let rows = self.rows_with_selection(view);
        self.list.move_by(command.rows(page).unwrap_or(0), &rows);
        match (command, self.list.selected.clone()) {
            (Command::Open, Some((host, _))) if self.open.contains(&host) => {
                self.open.remove(&host);
            }
            (Command::Open, Some((host, _))) => {
                self.open.insert(host);
            }
            (Command::Grant, Some((host, _))) => return Outcome::Allow(Access::Connect(host)),
            (Command::Block, Some((host, _))) => return Outcome::Block(host),
            _ => {}
        }
        Outcome::Done
    }

    pub fn lines(&mut self, width: u16, height: usize, is_focused: bool, view: View) -> Lines {
        let rows = if is_focused {
            self.rows_with_selection(view)
        } else {
            self.rows(view)
        };
        let width = width.saturating_sub(1);
        let line = |row: &Row| match row {
            Row::Host(total) => host_line(total, width, view),
            Row::Traffic(traffic) => traffic_line(traffic, width, view),
        };
        self.list
            .lines(&rows, height, view.config.theme.style(Role::Selected), line)
    }
}

fn host_line(total: &Total, width: u16, view: View) -> Line<'static> {
    let theme = &view.config.theme;
    let rule = view
        .rules
        .and_then(|rules| rules.about(&Access::Connect(total.host.clone())));
    let (mark, word, role) = match (total.latest, rule.map(|rule| rule.action())) {
        (Action::Deny, Some(RuleAction::Allow)) => ("✓ ", "now allowed".into(), Role::Good),
        (Action::Allow, Some(RuleAction::Deny)) => ("✗ ", "blocked".into(), Role::Bad),
        (Action::Deny, _) => ("✗ ", format!("denied ×{}", total.denied), Role::Bad),
        (Action::Allow, _) => ("✓ ", format!("×{}", total.allowed), Role::Good),
    };
    let tail = if width >= 50 || role == Role::Good {
        format!("{} {word}", total.volume)
    } else {
        word
    };
    let tail_role = if role == Role::Bad { role } else { Role::Quiet };
    justified(
        span(mark, theme.style(role)),
        (&total.host.to_string(), theme.style(Role::Key)),
        span(tail.trim(), theme.style(tail_role)),
        width,
    )
}

fn traffic_line(row: &Traffic, width: u16, view: View) -> Line<'static> {
    let theme = &view.config.theme;
    let quiet = theme.style(Role::Quiet);
    let call = row.call.map_or("agent".into(), |call| format!("#{call}"));
    let time = clock(row.latest.duration_since(view.review.began));
    let text = format!("{} {}", row.program, row.describe_briefly());
    let style = if row.action == Action::Deny {
        theme.style(Role::Bad)
    } else {
        Style::new()
    };
    let volume = if width >= 60 {
        row.volume.to_string()
    } else {
        String::new()
    };
    justified(
        span(&format!("  {time} {call} "), quiet),
        (&text, style),
        span(&volume, quiet),
        width,
    )
}

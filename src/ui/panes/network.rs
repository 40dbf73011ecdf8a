//! The network pane: each host, with its latest connections and requests.

use std::collections::{HashMap, HashSet};

use ratatui::style::Style;
use ratatui::text::Line;

use super::list::List;
use super::{Outcome, View};
use crate::event::text::{clock, count};
use crate::event::{Access, Action, Host};
use crate::policy::rules::RuleAction;
use crate::review::network::{Total, Traffic};
use crate::ui::dialog::Query;
use crate::ui::draw::{Lines, justified, justified_name, span};
use crate::ui::keymap::Command;
use crate::ui::theme::Role;

/// How many of its latest rows a host shows until it is opened.
const ROWS_SHOWN: usize = 3;

/// A host, or the id of one of its rows. None is the line for the agent's own traffic.
type Key = Option<(Host, Option<u64>)>;

enum Row<'a> {
    /// The hosts that only the agent itself has used, outside any call.
    Own(Vec<&'a Total>),
    Host(&'a Total),
    Traffic(&'a Traffic),
}

#[derive(Default)]
pub struct Hosts {
    list: List<Key>,
    open: HashSet<Host>,
    shows_own: bool,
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
        if self.query.text.is_empty() && view.review.start.as_ref().is_some_and(|start| start.hooks)
        {
            hosts.sort_by_key(|(total, _)| total.is_for_calls);
            let own = hosts.partition_point(|(total, _)| !total.is_for_calls);
            if own > 0 {
                all.push((
                    None,
                    Row::Own(hosts[..own].iter().map(|(total, _)| *total).collect()),
                ));
            }
            if !self.shows_own {
                hosts.drain(..own);
            }
        }
        for (total, rows) in hosts {
            let is_open = self.open.contains(&total.host) || !self.query.text.is_empty();
            let shown = rows.iter().skip(if is_open {
                0
            } else {
                rows.len().saturating_sub(ROWS_SHOWN)
            });
            all.push((Some((total.host.clone(), None)), Row::Host(total)));
            all.extend(
                shown.map(|row| (Some((total.host.clone(), Some(row.id))), Row::Traffic(row))),
            );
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
            self.list.selected = self
                .rows(view)
                .pop()
                .map(|(key, _)| key.map(|(host, _)| (host, None)));
        }
        let rows = self.rows(view);
        if let Some(selected) = &mut self.list.selected
            && !rows.iter().any(|(key, _)| key == selected)
            && let Some((_, row)) = selected
        {
            *row = None;
        }
        rows
    }

    pub fn perform(&mut self, command: Command, page: u16, view: View) -> Outcome {
        let rows = self.rows_with_selection(view);
        self.list.move_by(command.rows(page).unwrap_or(0), &rows);
        match (command, self.list.selected.clone().flatten()) {
            (Command::Open, None) => self.shows_own = !self.shows_own,
            (Command::Grant | Command::Block, None) => return Outcome::Say("Choose a host."),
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
        let shows_own = self.shows_own;
        let line = |row: &Row| match row {
            Row::Own(hosts) => own_line(hosts, shows_own, width, view),
            Row::Host(total) => host_line(total, width, view),
            Row::Traffic(traffic) => traffic_line(traffic, width, view),
        };
        self.list
            .lines(&rows, height, view.config.theme.style(Role::Selected), line)
    }
}

fn own_line(hosts: &[&Total], is_open: bool, width: u16, view: View) -> Line<'static> {
    let quiet = view.config.theme.style(Role::Quiet);
    let denied = hosts
        .iter()
        .filter(|total| total.latest == Action::Deny)
        .count();
    let tail = if denied > 0 {
        format!("{denied} denied")
    } else {
        String::new()
    };
    justified(
        span(if is_open { "▾ " } else { "▸ " }, quiet),
        (
            &format!("the agent's own: {}", count(hosts.len(), "host")),
            quiet,
        ),
        span(&tail, quiet),
        width,
    )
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
        (Action::Allow, _) if !total.was_reached() => {
            ("! ", format!("failed ×{}", total.failed), Role::Bad)
        }
        (Action::Allow, _) => ("✓ ", format!("×{}", total.allowed), Role::Good),
    };
    let tail = if usize::from(width)
        >= total.host.to_string().len()
            + total.volume.to_string().chars().count()
            + word.chars().count()
            + 4
    {
        format!("{} {word}", total.volume)
    } else {
        word
    };
    let tail_role = if role == Role::Bad { role } else { Role::Quiet };
    justified_name(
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
    let style = if row.action == Action::Deny || row.has_failed {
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

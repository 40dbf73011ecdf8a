//! Lays out and draws the live screen. Only a change of the real terminal resizes the agent.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::allow::Choice;
use super::{Dialog, Focus, Live};
use crate::event::Grant;
use crate::terminal::{Size, Terminal};
use crate::ui::draw::{self, FRAME, Lines, fit, span, wrap};
use crate::ui::grid;
use crate::ui::keymap::{self, prefix_name};
use crate::ui::panes::{Pane, View, call_line};
use crate::ui::theme::Role;

/// From this width on there is room for the panes beside an agent of 80 columns.
const WIDE: u16 = 120;
const DIALOG_WIDTH: u16 = 76;

pub struct Areas {
    pub agent: Rect,
    /// The panes, on a wide screen.
    side: Option<Rect>,
    /// On a narrow screen, one row that sums up the latest call.
    strip: Option<Rect>,
    /// Everything above the status line.
    body: Rect,
    status: Rect,
}

impl Areas {
    pub fn new(screen: Rect) -> Self {
        let last_row = [Constraint::Fill(1), Constraint::Length(1)];
        let [body, status] = Layout::vertical(last_row).areas(screen);
        if screen.width >= WIDE {
            let side = (screen.width - 80).min(screen.width / 5 * 2);
            let [agent, side] =
                Layout::horizontal([Constraint::Fill(1), Constraint::Length(side)]).areas(body);
            return Self { agent, side: Some(side), strip: None, body, status };
        }
        let [agent, strip] = Layout::vertical(last_row).areas(body);
        Self { agent, side: None, strip: Some(strip), body, status }
    }

    pub fn agent_size(&self) -> Size {
        Size::new(self.agent.width, self.agent.height)
    }
}

impl Live {
    pub(super) fn draw(&mut self, frame: &mut Frame, terminal: &Terminal) {
        let areas = Areas::new(frame.area());
        let cursor = grid::draw(&terminal.emulator(), areas.agent, frame.buffer_mut());
        let ask = self.place_ask(&areas, cursor.position.y);

        let view = View {
            review: &self.review,
            blobs: &self.gate.store.blobs,
            theme: &self.theme,
            rules: Some(&self.gate.policy.rules),
        };
        let focused = if let Focus::Pane(pane) = self.focus { Some(pane) } else { None };
        let below_ask = |area: Rect| {
            let taken = ask.filter(|ask| ask.y == area.y && ask.intersects(area)).map_or(0, |ask| ask.height);
            Rect { y: area.y + taken, height: area.height - taken, ..area }
        };
        if let Some(strip) = areas.strip {
            frame.render_widget(latest_call(strip.width, view), strip);
        }
        match (focused, areas.side) {
            (Some(pane), side) if self.is_zoomed || side.is_none() => {
                frame.render_widget(ratatui::widgets::Clear, areas.body);
                self.panes.draw(frame, below_ask(areas.body), pane, true, view);
            }
            (_, Some(side)) if below_ask(side).height >= 9 => {
                self.panes.draw_all(frame, below_ask(side), focused, view)
            }
            _ => {}
        }
        if let Some(area) = ask {
            let prefix = prefix_name(self.prefix);
            let keys = match self.focus {
                Focus::Ask => keymap::hints(keymap::IN_ASK),
                _ => vec![(format!("{prefix} y"), "allow"), ("n".into(), "deny"), ("a".into(), "more")],
            };
            let hints = draw::hints(&keys, area.width.saturating_sub(2), &self.theme);
            self.ask.iter_mut().for_each(|ask| ask.draw(frame, area, hints.clone(), &self.theme));
        }
        self.draw_dialog(frame, areas.body);
        self.draw_status(frame, areas.status);
        let is_typing = self.focus == Focus::Agent || self.focus == Focus::Ask && ask.is_none();
        if is_typing
            && self.dialog.is_none()
            && cursor.is_visible
            && !ask.is_some_and(|ask| ask.contains(cursor.position))
        {
            frame.set_cursor_position(cursor.position);
        }
    }

    /// Beside the agent if there is room. Otherwise over it, away from where the user types.
    fn place_ask(&mut self, areas: &Areas, cursor_row: u16) -> Option<Rect> {
        let (is_focused, workspace) = (self.focus == Focus::Ask, &self.gate.policy.places.workspace);
        let ask = self.ask.as_mut()?;
        let mut height = |width| ask.height(width, workspace, &self.theme);
        let (column, most) = match areas.side {
            Some(side) if is_focused && (side.width < DIALOG_WIDTH || height(side.width) > side.height) => {
                (areas.body, u16::MAX)
            }
            Some(side) => (side, if is_focused { u16::MAX } else { side.height / 3 * 2 }),
            None => (areas.body, if is_focused { u16::MAX } else { areas.agent.height / 2 }),
        };
        let height = height(column.width).min(most.max(4)).min(column.height);
        let hides_cursor =
            areas.side.is_none() && cursor_row < height && !matches!(self.focus, Focus::Pane(_));
        Some(Rect { y: if hides_cursor { column.bottom() - height } else { column.y }, height, ..column })
    }

    fn draw_dialog(&self, frame: &mut Frame, within: Rect) {
        let Some(dialog) = &self.dialog else { return };
        let (theme, prefix) = (&self.theme, prefix_name(self.prefix));
        let width = DIALOG_WIDTH.min(within.width).saturating_sub(FRAME.0);
        let (title, lines, keys): (String, Lines, &[(&str, &str)]) = match dialog {
            Dialog::Help => {
                let line = |key: &str, help: &str| {
                    Line::from(vec![
                        span(&format!("{key:>7}  "), theme.style(Role::Key)),
                        Span::raw(help.to_owned()),
                    ])
                };
                let bindings =
                    keymap::AFTER_PREFIX.iter().map(|binding| line(&binding.key.to_string(), binding.help));
                let head = Line::from(format!("Every key goes to the agent, except {prefix}. After it:"));
                let tail = [line(&prefix, "send it to the agent"), line("Esc", "back to the agent")];
                (
                    "Keys".into(),
                    [head, Line::default()].into_iter().chain(bindings).chain(tail).collect(),
                    &[("Esc", "close")],
                )
            }
            Dialog::Restore(plan) => {
                let style = |line: &str| {
                    if line.starts_with("conflict") { theme.style(Role::Bad) } else { Style::new() }
                };
                let preview = plan.preview(&self.gate.policy.places.workspace);
                let lines = preview.iter().flat_map(|line| wrap(line, width, style(line))).collect();
                let keys: &[_] = if plan.conflicts.is_empty() {
                    &[("y", "go ahead"), ("Esc", "cancel")]
                } else {
                    &[("Esc", "close")]
                };
                (plan.title(), lines, keys)
            }
            Dialog::Reason { text, .. } => (
                "Tell the agent why".into(),
                wrap(&format!("{text}▏"), width, Style::new()),
                &[("Enter", "deny"), ("Esc", "cancel")],
            ),
            Dialog::Allow(choice) => {
                ("Allow".into(), choice.lines(width, &self.gate.policy.places, theme), &Choice::KEYS)
            }
            Dialog::Grants(grants, chosen) => {
                let row = |(row, grant): (usize, &Grant)| match row == *chosen {
                    true => wrap(&format!("› {}", grant.describe()), width, theme.style(Role::Selected)),
                    false => vec![Line::from(fit(&format!("  {}", grant.describe()), width.into()))],
                };
                let above = chosen.saturating_sub(usize::from(within.height / 2));
                let none =
                    grants.is_empty().then(|| Line::from("None. An answer other than \"once\" makes one."));
                (
                    "Grants".into(),
                    grants.iter().enumerate().skip(above).flat_map(row).chain(none).collect(),
                    &[("x", "revoke"), ("↑↓", "move"), ("Esc", "close")],
                )
            }
            Dialog::Quit => (
                "Quit".into(),
                vec![Line::from("End the agent and everything that it started?")],
                &[("y", "quit"), ("Esc", "cancel")],
            ),
        };
        let block = draw::frame_box(&title, theme.style(Role::Focus))
            .title_bottom(draw::hints(keys, width, theme).reset_style());
        draw::boxed(frame, draw::centered(within, DIALOG_WIDTH, lines.len()), block, &lines, 0);
    }

    fn draw_status(&self, frame: &mut Frame, area: Rect) {
        let theme = &self.theme;
        let backend = self.review.start.as_ref().map_or("", |start| &start.protection.backend);
        let mut line = Line::from(span(
            &format!(" {} · {} · {backend} ", self.gate.policy.name, self.gate.mode()),
            Style::new(),
        ));
        line.push_span(match &self.ask {
            Some(ask) => Span::styled(
                format!(" {} waiting ", crate::event::text::count(ask.behind + 1, "ask")),
                theme.style(Role::Alert).not_reversed(),
            ),
            None => Span::raw("· 0 asks "),
        });
        line.extend(
            self.gate
                .are_hooks_silent()
                .then(|| Span::styled(" hooks not arriving ", theme.style(Role::Alert).not_reversed())),
        );
        let back = ("Esc".to_owned(), "back");
        let scroll = ("↑↓".to_owned(), "move");
        let keys = match self.focus {
            _ if self.after_prefix => keymap::hints(keymap::AFTER_PREFIX),
            Focus::Ask if self.ask.is_some() => vec![back, scroll],
            Focus::Ask | Focus::Agent => {
                let panes = keymap::hints(keymap::AFTER_PREFIX).into_iter().skip(3).take(4);
                [(format!("{} ?", prefix_name(self.prefix)), "help")].into_iter().chain(panes).collect()
            }
            Focus::Scrollback => vec![back, scroll, ("PgUp PgDn".into(), "page")],
            Focus::Pane(pane) => {
                let across = (pane == Pane::Diffs)
                    .then(|| [("n p".to_owned(), "next hunk"), ("←→".to_owned(), "call")])
                    .into_iter()
                    .flatten();
                [back]
                    .into_iter()
                    .chain(keymap::hints(keymap::in_pane(pane)))
                    .chain(across)
                    .chain([scroll, ("Tab".into(), "next pane")])
                    .collect()
            }
        };
        let room = |line: &Line| usize::from(area.width).saturating_sub(line.width());
        let right = match &self.notice {
            Some((notice, _)) if !self.after_prefix => {
                if notice.len() + 2 > room(&line) {
                    line.spans.truncate(usize::from(notice.len() + 36 < usize::from(area.width)));
                }
                Line::from(span(
                    &format!(" {} ", fit(notice, room(&line).saturating_sub(2))),
                    theme.style(Role::Key),
                ))
            }
            _ => {
                let wanted = draw::hints(&keys, u16::MAX, theme).width();
                if self.after_prefix && wanted > room(&line) {
                    line.spans.clear();
                }
                draw::hints(&keys, room(&line) as u16, theme)
            }
        };
        line.push_span(" ".repeat(room(&line).saturating_sub(right.width())));
        line.extend(right);
        frame.render_widget(line.style(theme.style(Role::Bar)), area);
    }
}

fn latest_call(width: u16, view: View) -> Line<'static> {
    let quiet = view.theme.style(Role::Quiet);
    let Some(call) = view.review.calls.values().next_back() else {
        return Line::styled(" No calls yet.", quiet);
    };
    let is_decision = |detail: &String| ["allowed", "you "].iter().any(|start| detail.starts_with(start));
    let effect = view.review.details(Some(call)).into_iter().rfind(|detail| !is_decision(detail));
    let effect = effect.map(|effect| fit(&format!("  {effect}"), usize::from(width / 2))).unwrap_or_default();
    let mut line = call_line(call, width.saturating_sub(effect.chars().count() as u16 + 1), view);
    line.spans.insert(0, " ".into());
    line.push_span(Span::styled(effect, quiet));
    line
}

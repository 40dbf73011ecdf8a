//! Draws the live screen.

use std::path::Path;

use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::allow::AllowDialog;
use super::layout::Areas;
use super::{Dialog, Focus, Live, POPUP_DELAY, panes_view};
use crate::changes::file_diff;
use crate::event::text::{count, short_path};
use crate::event::{Comment, Grant, Mode};
use crate::policy::Arrangement;
use crate::terminal::picture::Picture;
use crate::ui::UiConfig;
use crate::ui::ask::AskBox;
use crate::ui::canvas::Canvas;
use crate::ui::dialog::{self, footer, prefix_popup};
use crate::ui::draw::{self, FRAME, Lines, fit, span, wrap};
use crate::ui::keymap::{Command, KeyContext};
use crate::ui::panes::{View, call_line};
use crate::ui::theme::{Role, Theme};

const MAX_PORTS_SHOWN: usize = 2;
const FRESH_CALLS: usize = 5;

impl Live {
    /// `lines_up` is how far the agent's picture is scrolled back, and how far it can be.
    pub(super) fn draw(
        &mut self,
        canvas: &mut Canvas,
        picture: &Picture,
        lines_up: (usize, usize),
    ) {
        let areas = Areas::new(canvas.area(), self.arrangement);
        let ask = self.place_ask(&areas);
        let beside_ask = |area: Rect| match ask.filter(|ask| ask.intersects(area)) {
            Some(ask) if ask.y <= area.y => Rect {
                y: ask.bottom(),
                height: area.bottom().saturating_sub(ask.bottom()),
                ..area
            },
            Some(ask) => Rect {
                height: ask.y - area.y,
                ..area
            },
            None => area,
        };
        self.agent_area = beside_ask(areas.agent);
        self.rows_cut = canvas.put_picture(picture, self.agent_area);
        let mut panes = beside_ask(areas.panes);
        if areas.arrangement == Arrangement::Hidden {
            let card = self.turn_card.row(areas.panes.width, &self.config.theme);
            canvas.put(
                card.unwrap_or_else(|| self.summary_line(areas.panes.width)),
                areas.panes,
            );
        } else if ask.is_none() && self.panes.focus.is_none() {
            panes = self.draw_turn_card(canvas, panes);
        }
        self.panes
            .draw(canvas, panes, beside_ask(areas.body), panes_view!(self));

        let config = self.config.clone();
        let keys = self.ask_hints(self.focus == Focus::Ask);
        if let Some((area, shown)) = ask.zip(self.ask.as_mut()) {
            shown.draw(
                canvas,
                area,
                draw::hints(&keys, area.width.saturating_sub(2), &config.theme),
                &config.theme,
            );
        }
        self.draw_dialog(canvas, areas.body);
        if self
            .after_prefix
            .is_some_and(|since| since.elapsed() >= POPUP_DELAY)
        {
            prefix_popup(
                canvas,
                beside_ask(areas.body),
                &self.commands_after_prefix(),
                &config,
            );
        }
        self.draw_status(canvas, areas.status, lines_up);
        if self.panes.focus.is_some() || (self.focus == Focus::Ask && ask.is_some()) {
            canvas.cursor = None;
        }
    }

    /// It always covers cells that the agent cannot draw on, so no picture of the agent's can pass for it.
    fn place_ask(&mut self, areas: &Areas) -> Option<Rect> {
        let is_focused = self.focus == Focus::Ask;
        let workspace = &self.policy.places.workspace;
        let ask = self.ask.as_mut()?;
        let side = areas.panes;
        let body = areas.body;
        let mut height = |width| ask.height(width, workspace, &self.config.theme);
        // Beside the agent it must fit whole, and hardly wrap more than it would on the whole width.
        let is_beside = areas.arrangement == Arrangement::Beside
            && height(side.width) <= side.height.min(height(body.width).saturating_add(2))
            && (!is_focused || side.width >= dialog::WIDTH);
        let (column, most) = if is_beside {
            (side, side.height)
        } else {
            (body, body.height * 2 / 3)
        };
        let height = height(column.width)
            .min(if is_focused { u16::MAX } else { most.max(4) })
            .min(column.height);
        Some(Rect {
            y: if is_beside {
                column.y
            } else {
                column.bottom() - height
            },
            height,
            ..column
        })
    }

    /// Returns what is left of `area`.
    fn draw_turn_card(&self, canvas: &mut Canvas, area: Rect) -> Rect {
        let Some(title) = self.turn_card.title() else {
            return area;
        };
        let UiConfig { theme, keymap, .. } = &*self.config;
        let lines = self
            .turn_card
            .lines(area.width.saturating_sub(FRAME.0), theme);
        let height = (lines.len() as u16 + FRAME.1).min(area.height / 2);
        let [card, rest] =
            Layout::vertical([Constraint::Length(height), Constraint::Fill(1)]).areas(area);
        let keys = keymap.prefixed_hints(&[Command::ReviewTurn, Command::UndoTurn]);
        let hints = draw::hints(&keys, area.width.saturating_sub(2), theme);
        let block =
            draw::frame_box(&title, theme.style(Role::Focus)).title_bottom(hints.reset_style());
        draw::boxed(canvas, card, block, &lines, 0);
        rest
    }

    /// Whether a command has a use with the ask on show, or with none.
    fn applies(&self, command: Command) -> bool {
        let ask = self.ask.as_ref();
        match command {
            Command::Allow | Command::Deny | Command::Ask => ask.is_some(),
            Command::TrustTurn if self.status.mode == Mode::Auto || self.status.is_turn_trusted => {
                false
            }
            Command::Try
            | Command::AllowPattern
            | Command::TrustTurn
            | Command::AllowMore
            | Command::AllowForSession
            | Command::DenyWithReason => ask.is_some_and(|shown| shown.offers(command)),
            _ => true,
        }
    }

    fn ask_hints(&self, is_focused: bool) -> Vec<(String, &'static str)> {
        use Command::{Allow, AllowPattern, Ask, Deny, TrustTurn, Try};
        let mut commands = if is_focused {
            KeyContext::Ask.commands()
        } else {
            vec![Allow, Deny, Ask, Try, AllowPattern, TrustTurn]
        };
        commands.retain(|command| self.applies(*command));
        let keymap = &self.config.keymap;
        let hints = if is_focused {
            keymap.hints(&commands)
        } else {
            keymap.prefixed_hints(&commands)
        };
        self.ask
            .as_ref()
            .map(|shown| shown.reworded(hints))
            .unwrap_or_default()
    }

    fn draw_dialog(&mut self, canvas: &mut Canvas, within: Rect) {
        let theme = &self.config.theme;
        let width = dialog::inner_width(within);
        let content: (_, Lines, &[_]) = match &mut self.dialog {
            None => return,
            Some(Dialog::Pager(pager)) => return pager.draw(canvas, within, &self.config),
            Some(Dialog::Reason { text, .. }) => (
                "Tell the agent why",
                wrap(&format!("{text}▏"), width, Style::new()),
                if self.ask.as_ref().is_some_and(AskBox::is_verdict) {
                    &[("Enter", "take it back"), ("Esc", "cancel")]
                } else {
                    &[("Enter", "deny"), ("Esc", "cancel")]
                },
            ),
            Some(Dialog::Comment(comment)) => (
                "Comment",
                comment_lines(comment, &self.policy.places.workspace, width, theme),
                &[("Enter", "send with the next prompt"), ("Esc", "cancel")],
            ),
            Some(Dialog::Kill) => (
                "Kill",
                wrap(
                    "Kill the agent and everything that it started? Nothing gets time to finish.",
                    width,
                    Style::new(),
                ),
                &[("y", "kill"), ("Esc", "cancel")],
            ),
            Some(Dialog::Allow(allow)) => (
                "Allow",
                allow.lines(width, &self.policy.places, theme),
                &AllowDialog::KEYS,
            ),
            Some(Dialog::Grants(grants, selected)) => (
                "Grants",
                grant_lines(grants, *selected, within, theme),
                &[("x", "revoke"), ("↑↓", "move"), ("Esc", "close")],
            ),
            Some(Dialog::Quit) => (
                "Quit",
                vec![Line::from("End the agent and everything that it started?")],
                &[("y", "quit"), ("Esc", "cancel")],
            ),
        };
        dialog::show(canvas, within, content, 0, &self.config);
    }

    fn commands_after_prefix(&self) -> Vec<Command> {
        let mut commands = KeyContext::AfterPrefix.commands();
        commands.retain(|command| self.applies(*command));
        commands
    }

    fn draw_status(&self, canvas: &mut Canvas, area: Rect, lines_up: (usize, usize)) {
        let alert_style = self.config.theme.style(Role::Alert).not_reversed();
        let mut state = Line::from(span(&self.state_text(area.width, lines_up), Style::new()));
        for alert in self.alerts() {
            state.push_span(Span::styled(format!(" {alert} "), alert_style));
        }
        let notice = if self.requests.is_stalled() {
            Some("Waiting for the session. Esc cancels.")
        } else if self.after_prefix.is_some() {
            None
        } else {
            self.notice.as_ref().map(|(notice, _)| notice.as_str())
        };
        footer(canvas, area, state, notice, &self.key_hints(), &self.config);
    }

    /// The keys that work now.
    fn key_hints(&self) -> Vec<(String, &str)> {
        let keymap = &self.config.keymap;
        if self.after_prefix.is_some() {
            keymap.hints(&self.commands_after_prefix())
        } else if self.panes.focus.is_some() {
            keymap.hints(&self.panes.commands(panes_view!(self)))
        } else if self.focus == Focus::Scrollback {
            keymap.hints(&KeyContext::Scrollback.commands())
        } else if self.status.is_frozen_by_user {
            let mut hints = keymap.prefixed_hints(&[Command::Freeze, Command::Kill]);
            for (_, hint) in hints.iter_mut().filter(|(_, hint)| *hint == "freeze") {
                *hint = "resume";
            }
            hints
        } else if self.focus == Focus::Ask && self.ask.is_some() {
            keymap.hints(&[Command::Back, Command::Help])
        } else if self.ask.is_some() {
            let mut commands = vec![
                Command::Try,
                Command::AllowPattern,
                Command::TrustTurn,
                Command::Help,
                Command::Diffs,
            ];
            commands.retain(|command| self.applies(*command));
            keymap.prefixed_hints(&commands)
        } else if self.status.asks_elsewhere > 0 {
            keymap.prefixed_hints(&[Command::Dashboard, Command::Help, Command::Diffs])
        } else if self.turn_card.title().is_some() {
            keymap.prefixed_hints(&[
                Command::ReviewTurn,
                Command::UndoTurn,
                Command::Help,
                Command::Diffs,
                Command::Timeline,
            ])
        } else if self.has_fresh_loss() {
            keymap.prefixed_hints(&[
                Command::Undo,
                Command::Help,
                Command::Diffs,
                Command::Timeline,
            ])
        } else {
            keymap.prefixed_hints(&[
                Command::Help,
                Command::Diffs,
                Command::Network,
                Command::Timeline,
                Command::Undo,
            ])
        }
    }

    /// The left end of the status line.
    fn state_text(&self, width: u16, (lines_up, history): (usize, usize)) -> String {
        if self.search.is_being_typed
            && let Some(search) = self.search.label()
        {
            return format!(" {search} ");
        }
        if self.focus == Focus::Scrollback || lines_up > 0 {
            return format!(" scrollback {lines_up}/{history} ");
        }
        let mode = self.status.mode;
        let has_many_hints = self.panes.focus.is_some() || self.after_prefix.is_some();
        if width < 160 && has_many_hints {
            return format!(" {mode} ");
        }
        let start = self.review.start.as_ref();
        let backend = start.map_or("", |start| &start.protection.backend);
        let asks = if self.ask.is_none() { "· 0 asks " } else { "" };
        let mut text = format!(" {} · {mode} · {backend} {asks}", self.policy.name);
        // Half an address would be a wrong one.
        for port in self.status.moved_ports.iter().take(MAX_PORTS_SHOWN) {
            let address = format!("· {port} ");
            if text.chars().count() + address.len() <= usize::from(width) {
                text += &address;
            }
        }
        text
    }

    /// Whether the latest turn has lost work that is not back. With no turns, the latest few calls count.
    fn has_fresh_loss(&self) -> bool {
        let turn = self.review.turns.len();
        let calls = self.review.calls_of_turn(turn).rev();
        let mut latest = calls.take(if turn == 0 { FRESH_CALLS } else { usize::MAX });
        latest.any(|call| self.review.has_standing_loss(call))
    }

    fn alerts(&self) -> Vec<String> {
        let mut alerts = Vec::new();
        if let Some(ask) = &self.ask {
            alerts.push(format!("{} waiting", count(ask.behind + 1, "ask")));
        }
        if self.status.asks_elsewhere > 0 {
            alerts.push(format!(
                "{} elsewhere",
                count(self.status.asks_elsewhere, "ask")
            ));
        }
        if self.status.is_turn_trusted {
            alerts.push("turn trusted".into());
        }
        if self.has_fresh_loss() {
            alerts.push("work lost".into());
        }
        if let Some(mode) = self.status.agent_mode.label() {
            alerts.push(mode.to_string());
        }
        if self.status.is_frozen {
            alerts.push("frozen".into());
        }
        if self.status.waits_for_store {
            alerts.push("waiting for the store".into());
        }
        if self.status.are_hooks_silent {
            alerts.push("hooks not arriving".into());
        }
        alerts
    }

    /// The one line that stands in for hidden panes: the latest call and its latest effect.
    fn summary_line(&self, width: u16) -> Line<'static> {
        let quiet = self.config.theme.style(Role::Quiet);
        let workspace = &self.review.workspace;
        let Some(call) = self.review.calls.values().next_back() else {
            let share = usize::from(width).saturating_sub(7) / 3;
            let parts: Vec<_> = self
                .panes
                .welcome
                .iter()
                .map(|part| fit(part, share))
                .collect();
            return Line::styled(format!(" {}", parts.join(" · ")), quiet);
        };
        // Listing a call's files is too slow for each frame once it has many writes.
        let written = if call.writes.len() <= 50 {
            call.files(&self.review.folds).pop()
        } else {
            let last = call.writes.iter().rfind(|write| write.is_source);
            last.map(|write| format!("wrote {}", file_diff::name(&write.change, workspace)))
        };
        let effect = call
            .loss(workspace)
            .filter(|_| self.review.has_standing_loss(call))
            .or(call.effects.refusals(workspace).last())
            .or(call.effects.requests().last())
            .or(written);
        let effect = effect
            .map(|effect| fit(&format!("  {effect}"), usize::from(width / 2)))
            .unwrap_or_default();
        let mut line = call_line(
            call,
            width.saturating_sub(effect.chars().count() as u16 + 2),
            panes_view!(self),
        );
        line.spans.insert(0, " ".into());
        if let Some(gap) = line.spans.iter_mut().nth_back(1) {
            *gap = " ".into();
        }
        line.push_span(Span::styled(effect, quiet));
        line
    }
}

fn comment_lines(comment: &Comment, workspace: &Path, width: u16, theme: &Theme) -> Lines {
    let line = comment
        .line
        .map(|line| format!(":{line}"))
        .unwrap_or_default();
    let place = short_path(&comment.path, workspace) + &line;
    let mut lines = wrap(&place, width, theme.style(Role::Key));
    if let Some(quote) = &comment.quote {
        lines.push(Line::styled(
            fit(&format!("│ {}", quote.trim()), width.into()),
            theme.style(Role::Quiet),
        ));
    }
    lines.extend(wrap(&format!("{}▏", comment.text), width, Style::new()));
    lines
}

fn grant_lines(grants: &[Grant], selected: usize, within: Rect, theme: &Theme) -> Lines {
    if grants.is_empty() {
        return vec![Line::from("None. An answer other than \"once\" makes one.")];
    }
    let width = dialog::inner_width(within);
    let first = selected.saturating_sub(usize::from(within.height / 2));
    let mut lines = Lines::new();
    for (row, grant) in grants.iter().enumerate().skip(first) {
        let text = grant.describe();
        if row == selected {
            lines.extend(wrap(
                &format!("› {text}"),
                width,
                theme.style(Role::Selected),
            ));
        } else {
            lines.push(Line::from(fit(&format!("  {text}"), width.into())));
        }
    }
    lines
}

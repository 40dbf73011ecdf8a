//! Draws the live screen.

use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::allow::Choice;
use super::layout::Areas;
use super::{Dialog, Focus, Live, POPUP_DELAY, shown};
use crate::event::Grant;
use crate::event::text::count;
use crate::policy::Arrangement;
use crate::terminal::picture::Picture;
use crate::ui::board::{View, call_line};
use crate::ui::canvas::Canvas;
use crate::ui::dialog::{self, footer, prefix_popup};
use crate::ui::draw::{self, Lines, fit, span, wrap};
use crate::ui::keymap::{Command, Place};
use crate::ui::theme::Role;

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
        if areas.arrangement == Arrangement::Hidden {
            canvas.put(self.strip(areas.panes.width), areas.panes);
        }
        self.board.draw(
            canvas,
            beside_ask(areas.panes),
            beside_ask(areas.body),
            shown!(self),
        );
        let (skin, keymap) = (self.skin.clone(), &self.skin.keymap);
        if let Some((area, shown)) = ask.zip(self.ask.as_mut()) {
            let keys = match self.focus {
                Focus::Ask => keymap.hints(&Place::Ask.commands()),
                _ => keymap.prefixed_hints(&[Command::Allow, Command::Deny, Command::Ask]),
            };
            shown.draw(
                canvas,
                area,
                draw::hints(&keys, area.width.saturating_sub(2), &skin.theme),
                &skin.theme,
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
                &skin,
            );
        }
        self.draw_status(canvas, areas.status, lines_up);
        canvas
            .cursor
            .take_if(|_| self.board.focus.is_some() || self.focus == Focus::Ask && ask.is_some());
    }

    /// It always covers cells that the agent cannot draw on, so no picture of the agent's can pass for it.
    fn place_ask(&mut self, areas: &Areas) -> Option<Rect> {
        let is_focused = self.focus == Focus::Ask;
        let workspace = &self.policy.places.workspace;
        let ask = self.ask.as_mut()?;
        let side = areas.panes;
        let body = areas.body;
        let mut height = |width| ask.height(width, workspace, &self.skin.theme);
        let is_beside = areas.arrangement == Arrangement::Beside
            && !(is_focused && (side.width < dialog::WIDTH || height(side.width) > side.height));
        let (column, most) = if is_beside {
            (side, side.height / 3 * 2)
        } else {
            (body, body.height / 2)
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

    fn draw_dialog(&mut self, canvas: &mut Canvas, within: Rect) {
        let theme = &self.skin.theme;
        let width = dialog::inner_width(within);
        let content: (_, Lines, &[_]) = match &mut self.dialog {
            None => return,
            Some(Dialog::Reading(reading)) => return reading.draw(canvas, within, &self.skin),
            Some(Dialog::Reason { text, .. }) => (
                "Tell the agent why",
                wrap(&format!("{text}▏"), width, Style::new()),
                &[("Enter", "deny"), ("Esc", "cancel")],
            ),
            Some(Dialog::Allow(choice)) => (
                "Allow",
                choice.lines(width, &self.policy.places, theme),
                &Choice::KEYS,
            ),
            Some(Dialog::Grants(grants, chosen)) => {
                let row = |(row, grant): (usize, &Grant)| {
                    if row == *chosen {
                        wrap(
                            &format!("› {}", grant.describe()),
                            width,
                            theme.style(Role::Selected),
                        )
                    } else {
                        vec![Line::from(fit(
                            &format!("  {}", grant.describe()),
                            width.into(),
                        ))]
                    }
                };
                let above = chosen.saturating_sub(usize::from(within.height / 2));
                let none = grants
                    .is_empty()
                    .then(|| Line::from("None. An answer other than \"once\" makes one."));
                let lines = grants
                    .iter()
                    .enumerate()
                    .skip(above)
                    .flat_map(row)
                    .chain(none)
                    .collect();
                (
                    "Grants",
                    lines,
                    &[("x", "revoke"), ("↑↓", "move"), ("Esc", "close")],
                )
            }
            Some(Dialog::Quit) => (
                "Quit",
                vec![Line::from("End the agent and everything that it started?")],
                &[("y", "quit"), ("Esc", "cancel")],
            ),
        };
        dialog::show(canvas, within, content, 0, &self.skin);
    }

    fn commands_after_prefix(&self) -> Vec<Command> {
        let mut commands = Place::AfterPrefix.commands();
        commands.retain(|command| {
            self.ask.is_some() || !matches!(command, Command::Allow | Command::Deny | Command::Ask)
        });
        commands
    }

    fn draw_status(&self, canvas: &mut Canvas, area: Rect, (lines_up, history): (usize, usize)) {
        let keymap = &self.skin.keymap;
        let alert = self.skin.theme.style(Role::Alert).not_reversed();
        let backend = self
            .review
            .start
            .as_ref()
            .map_or("", |start| &start.protection.backend);
        let keys = match self.focus {
            _ if self.after_prefix.is_some() => keymap.hints(&self.commands_after_prefix()),
            _ if self.board.focus.is_some() => keymap.hints(&self.board.commands(shown!(self))),
            Focus::Scrollback => keymap.hints(&Place::Scrollback.commands()),
            _ if self.status.is_frozen_by_user => {
                let mut hints = keymap.prefixed_hints(&[Command::Freeze, Command::Kill]);
                for (_, hint) in hints.iter_mut().filter(|(_, hint)| *hint == "freeze") {
                    *hint = "resume";
                }
                hints
            }
            Focus::Ask if self.ask.is_some() => keymap.hints(&[Command::Back, Command::Help]),
            _ => keymap.prefixed_hints(&[
                Command::Help,
                Command::Diffs,
                Command::Network,
                Command::Timeline,
                Command::Undo,
            ]),
        };
        let needs_room =
            area.width < 160 && (self.board.focus.is_some() || self.after_prefix.is_some());
        let state = match self.search.label() {
            Some(search) if self.search.is_being_typed => format!(" {search} "),
            _ if self.focus == Focus::Scrollback || lines_up > 0 => {
                format!(" scrollback {lines_up}/{history} ")
            }
            _ if needs_room => format!(" {} ", self.status.mode),
            _ => format!(
                " {} · {} · {backend} {}",
                self.policy.name,
                self.status.mode,
                if self.ask.is_none() { "· 0 asks " } else { "" }
            ),
        };
        let waiting = self
            .ask
            .as_ref()
            .map(|ask| format!(" {} waiting ", count(ask.behind + 1, "ask")));
        let warnings = [
            (self.status.is_frozen, " frozen "),
            (self.status.waits_for_store, " waiting for the store "),
            (self.status.are_hooks_silent, " hooks not arriving "),
        ];
        let alerts = waiting
            .into_iter()
            .chain(
                self.status
                    .agent_mode
                    .label()
                    .map(|mode| format!(" {mode} ")),
            )
            .chain(
                warnings
                    .into_iter()
                    .filter(|(holds, _)| *holds)
                    .map(|(_, text)| text.into()),
            );
        let state = [span(&state, Style::new())]
            .into_iter()
            .chain(alerts.map(|text| Span::styled(text, alert)));
        let notice = self
            .notice
            .as_ref()
            .filter(|_| self.after_prefix.is_none())
            .map(|(notice, _)| notice.as_str());
        footer(canvas, area, state.collect(), notice, &keys, &self.skin);
    }

    /// The latest call and its latest effect.
    fn strip(&self, width: u16) -> Line<'static> {
        let quiet = self.skin.theme.style(Role::Quiet);
        let workspace = &self.review.workspace;
        let Some(call) = self.review.calls.values().next_back() else {
            let share = usize::from(width).saturating_sub(7) / 3;
            let parts: Vec<_> = self
                .board
                .welcome
                .iter()
                .map(|part| fit(part, share))
                .collect();
            return Line::styled(format!(" {}", parts.join(" · ")), quiet);
        };
        let written = call
            .writes
            .iter()
            .rfind(|write| write.change.git_folder().is_none());
        let written = written.map(|write| {
            format!(
                "wrote {}",
                crate::review::files::name(&write.change, workspace)
            )
        });
        let written = if call.writes.len() <= 50 {
            call.files(workspace).pop()
        } else {
            written
        };
        let effect = call
            .effects
            .refusals(workspace)
            .last()
            .or(call.effects.requests().last())
            .or(written);
        let effect = effect
            .map(|effect| fit(&format!("  {effect}"), usize::from(width / 2)))
            .unwrap_or_default();
        let mut line = call_line(
            call,
            width.saturating_sub(effect.chars().count() as u16 + 2),
            shown!(self),
        );
        line.spans.insert(0, " ".into());
        if let Some(gap) = line.spans.get_mut(3) {
            *gap = " ".into();
        }
        line.push_span(Span::styled(effect, quiet));
        line
    }
}

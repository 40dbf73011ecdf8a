//! Draws the dashboard.

use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Style;
use ratatui::text::{Line, Span};
use unicode_width::UnicodeWidthStr;

use super::{DEMO, Dashboard, Dialog, Entry};
use crate::event::text::count;
use crate::ui::UiConfig;
use crate::ui::canvas::Canvas;
use crate::ui::dialog::{self, footer};
use crate::ui::draw::{self, FRAME, Lines, fit, span, wrap};
use crate::ui::keymap::Command;
use crate::ui::theme::Role;

const MAX_DETAILS: usize = 6;

impl Dashboard {
    pub(super) fn draw(&mut self, canvas: &mut Canvas, config: &UiConfig) {
        let [body, status] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(canvas.area());
        let mut details = self.selected().map(|row| row.details()).unwrap_or_default();
        details.truncate(MAX_DETAILS);
        let workspace = self
            .selected()
            .map(|row| row.info.workspace.0.clone())
            .unwrap_or_default();
        let most = if self.is_ask_open {
            body.height
        } else {
            body.height * 3 / 5
        };
        let ask_height = self.ask.as_mut().map_or(0, |ask| {
            ask.height(body.width, &workspace, &config.theme).min(most)
        });
        let heights = [
            Constraint::Fill(1),
            Constraint::Max(details.len() as u16),
            Constraint::Length(ask_height),
        ];
        let [list, below, ask] = Layout::vertical(heights).areas(body);
        self.draw_list(canvas, list, config);
        for (line, row) in details.iter().zip(below.rows()) {
            let line = fit(&format!("  {line}"), row.width.into());
            canvas.put(Line::styled(line, config.theme.style(Role::Quiet)), row);
        }
        if let Some(shown) = &mut self.ask {
            let mut commands = vec![
                Command::Allow,
                Command::Deny,
                Command::Ask,
                Command::Try,
                Command::AllowPattern,
                Command::DenyWithReason,
            ];
            commands.retain(|command| shown.offers(*command));
            let hints = shown.reworded(config.keymap.hints(&commands));
            shown.draw(
                canvas,
                ask,
                draw::hints(&hints, ask.width.saturating_sub(2), &config.theme),
                &config.theme,
            );
        }
        self.draw_dialog(canvas, body, config);
        self.draw_status(canvas, status, config);
    }

    fn draw_list(&mut self, canvas: &mut Canvas, area: Rect, config: &UiConfig) {
        let theme = &config.theme;
        let width = usize::from(area.width.saturating_sub(FRAME.0 + 1));
        let widest = self.sessions.iter().map(|row| row.place().width()).max();
        let place_width = widest.unwrap_or(0).min(width / 4);
        let rows: Vec<_> = self
            .rows()
            .into_iter()
            .map(|(entry, index)| (entry.clone(), (entry, index)))
            .collect();
        let line = |row: &(Entry, Option<usize>)| match row {
            (_, Some(index)) => self.sessions[*index].line(width, place_width, theme),
            (Entry::Run("demo"), _) => Line::from(fit(&format!(" try     {DEMO}"), width)),
            (Entry::Run(name), _) => Line::from(fit(&format!(" run     {name}"), width)),
            (Entry::Session(_), None) => Line::default(),
        };
        let mut lines = self.list.lines(
            &rows,
            area.height.saturating_sub(FRAME.1).into(),
            theme.style(Role::Selected),
            line,
        );
        if lines.is_empty() {
            lines.push(Line::styled("Nothing found.", theme.style(Role::Quiet)));
        }
        draw::boxed(
            canvas,
            area,
            draw::frame_box("chiton", theme.style(Role::Focus)),
            &lines,
            0,
        );
    }

    fn draw_dialog(&mut self, canvas: &mut Canvas, within: Rect, config: &UiConfig) {
        let width = dialog::inner_width(within);
        let typed = |text: &str| wrap(&format!("{text}▏"), width, Style::new());
        let content: (_, Lines, &[_]) = match &mut self.dialog {
            None => return,
            Some(Dialog::Help(pager)) => return pager.draw(canvas, within, config),
            Some(Dialog::Reason { text, .. }) => (
                "Tell the agent why",
                typed(text),
                &[("Enter", "deny"), ("Esc", "cancel")],
            ),
            Some(Dialog::ForkName { agent, text, .. }) => {
                let question = wrap(
                    &format!("Start {agent} in the fork with this name:"),
                    width,
                    config.theme.style(Role::Quiet),
                );
                (
                    "New fork",
                    [question, typed(text)].concat(),
                    &[("Enter", "start"), ("Esc", "cancel")],
                )
            }
        };
        dialog::show(canvas, within, content, 0, config);
    }

    fn draw_status(&self, canvas: &mut Canvas, area: Rect, config: &UiConfig) {
        let running = self.sessions.iter().filter(|row| row.info.running).count();
        let left = self
            .query
            .label()
            .unwrap_or_else(|| format!("{running} running"));
        let mut state = Line::from(span(&format!(" {left} "), Style::new()));
        let overviews = self.sessions.iter().filter_map(|row| row.overview.as_ref());
        if let asks @ 1.. = overviews.map(|overview| overview.asks.len()).sum() {
            let alert = config.theme.style(Role::Alert).not_reversed();
            state.push_span(Span::styled(
                format!(" {} waiting ", count(asks, "ask")),
                alert,
            ));
        }
        let row = self.selected();
        let mut commands = vec![Command::Open, Command::Help];
        commands.extend(row.map(|_| Command::Diffs));
        if row.is_some_and(|row| row.fork.is_some() && !row.info.running) {
            commands.extend([Command::Merge, Command::Discard]);
        }
        commands.extend([Command::Start, Command::Quit, Command::Search]);
        let mut hints = config.keymap.hints(&commands);
        for (_, hint) in &mut hints {
            *hint = match (*hint, row) {
                ("open", Some(row)) if row.info.running => "attach",
                ("open", Some(_)) => "replay",
                ("open", None) => "run",
                ("quit", _) if self.from.is_some() => "back",
                (other, _) => other,
            };
        }
        footer(canvas, area, state, self.notice.as_deref(), &hints, config);
    }
}

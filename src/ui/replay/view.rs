//! Draws a replay.

use std::collections::BTreeSet;

use jiff::Timestamp;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::text::{Line, Span};

use super::{Player, panes_view};
use crate::event::text::clock;
use crate::ui::canvas::Canvas;
use crate::ui::dialog::footer;
use crate::ui::panes::View;
use crate::ui::theme::Role;

const MIN_SIDE: u16 = 40;

impl Player<'_> {
    pub(super) fn draw(&mut self, canvas: &mut Canvas) {
        let [body, scrubber, status] = Layout::vertical([
            Constraint::Fill(1),
            Constraint::Length(1),
            Constraint::Length(1),
        ])
        .areas(canvas.area());
        let picture = self
            .recording
            .as_mut()
            .map(|recording| recording.picture_at(self.now));
        let [screen, panes] = match &picture {
            None => [Rect::ZERO, body],
            Some(_) if !self.shows_panes => [body, Rect::ZERO],
            Some(picture) if body.width >= picture.size.columns.min(80) + MIN_SIDE => {
                let side = body
                    .width
                    .saturating_sub(picture.size.columns)
                    .max(MIN_SIDE);
                Layout::horizontal([Constraint::Fill(1), Constraint::Length(side)]).areas(body)
            }
            Some(_) => Layout::vertical([Constraint::Fill(3), Constraint::Fill(2)]).areas(body),
        };
        if let Some(picture) = &picture {
            _ = canvas.put_picture(picture, screen);
        }
        canvas.cursor = None;
        self.panes.draw(canvas, panes, body, panes_view!(self));
        if let Some(dialog) = &mut self.dialog {
            dialog.draw(canvas, body, &self.config);
        }
        self.draw_scrubber(canvas, scrubber);

        let state = if self.is_playing {
            "playing"
        } else if self.now == self.end {
            "ended"
        } else {
            "paused"
        };
        let mut text = format!(" {} · {state}", self.info.id);
        if self.speed != 1.0 {
            text += &format!(" ×{}", self.speed);
        }
        if !self.skips_idle {
            text += " · with idle time";
        }
        if picture.is_none() {
            text += " · headless";
        }
        let state = Line::from(text + " ");
        footer(
            canvas,
            status,
            state,
            self.notice.as_deref(),
            &self.config.keymap.hints(&self.commands()),
            &self.config,
        );
    }

    /// A track with a mark at each call and each denial.
    fn draw_scrubber(&mut self, canvas: &mut Canvas, area: Rect) {
        let since_start = |time: Timestamp| time.duration_since(self.info.started);
        let whole = clock(since_start(self.end));
        let label = format!(
            " {:>1$}/{whole} ",
            clock(since_start(self.now)),
            whole.len()
        );
        let width = area.width.saturating_sub(label.len() as u16 + 1);
        let column = |time| {
            let part =
                since_start(time).as_secs_f64() / since_start(self.end).as_secs_f64().max(1e-9);
            (part.clamp(0.0, 1.0) * f64::from(width.saturating_sub(1))).round() as usize
        };
        let mut track: Vec<_> = (0..width.max(1).into())
            .map(|at: usize| {
                if at < column(self.now) {
                    ("━", Role::Focus)
                } else {
                    ("─", Role::Border)
                }
            })
            .collect();
        let calls: BTreeSet<_> = self
            .review
            .calls
            .values()
            .map(|call| column(call.began))
            .collect();
        for at in calls {
            track[at].0 = if track[at].1 == Role::Focus {
                "┷"
            } else {
                "┴"
            };
        }
        for time in &self.review.denials {
            track[column(*time)] = ("✗", Role::Bad);
        }
        track[column(self.now)] = ("●", Role::Focus);
        self.track = Rect {
            x: area.x + label.len() as u16,
            width,
            ..area
        };
        let marks = track
            .into_iter()
            .map(|(mark, role)| Span::styled(mark, self.config.theme.style(role)));
        canvas.put(
            [Span::raw(label)]
                .into_iter()
                .chain(marks)
                .collect::<Line>(),
            area,
        );
    }
}

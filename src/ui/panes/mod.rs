//! The timeline, diff and network panes, which the live screen and replay share.

mod diffs;
mod list;
mod network;
mod renderer;
mod timeline;

use std::sync::Arc;

use jiff::Timestamp;
use ratatui::layout::{Constraint, Layout, Position, Rect};
use ratatui::text::Line;

pub use list::List;
pub use timeline::call_line;

use super::UiConfig;
use super::canvas::Canvas;
use super::dialog::Query;
use super::draw::{self, FRAME};
use super::keymap::{Command, KeyContext, Pane};
use super::theme::Role;
use crate::changes::undo::{Calls, Step};
use crate::event::{Access, CallId, FilePath, Host};
use crate::policy::rules::Rules;
use crate::review::network::Network;
use crate::review::{Call, Review};
use crate::sync::Waker;
use crate::terminal::Key;
use crate::terminal::input::{Gesture, Mouse};
use crate::timeline::Store;

pub const NO_CHANGE: &str = "There is nothing to undo.";
const ALL_PANES: [Pane; 3] = [Pane::Timeline, Pane::Diffs, Pane::Network];

/// What the panes show.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub review: &'a Review,
    pub network: &'a Network,
    /// The moment on show. In a replay, later events are left out or marked as still to come.
    pub now: Timestamp,
    pub config: &'a UiConfig,
    /// None in a replay.
    pub rules: Option<&'a Rules>,
}

impl View<'_> {
    fn now_allows(&self, access: &Access) -> bool {
        self.rules.is_some_and(|rules| rules.allow(access))
    }
}

/// What is left to do after a key.
pub enum Outcome {
    Done,
    Help,
    Restore(Step),
    Allow(Access),
    Block(Host),
    Why(FilePath),
    Say(&'static str),
}

impl Outcome {
    pub fn undo(calls: Calls) -> Self {
        Self::Restore(Step::Undo {
            calls,
            paths: Vec::new(),
            hunks: Vec::new(),
        })
    }
}

fn turn_of(call: &Call, review: &Review) -> Calls {
    let mut ids = review
        .calls
        .values()
        .filter(|other| other.turn == call.turn)
        .map(|other| other.id);
    Calls::Between(
        ids.next().unwrap_or(call.id),
        ids.next_back().unwrap_or(call.id),
    )
}

pub struct Panes {
    pub focus: Option<Pane>,
    pub is_zoomed: bool,
    /// What the timeline shows until there is a call.
    pub welcome: Vec<String>,
    timeline: timeline::Timeline,
    diffs: diffs::Diffs,
    hosts: network::Hosts,
    /// Where each pane was last drawn.
    drawn: Vec<(Pane, Rect)>,
}

impl Panes {
    pub fn new(store: Arc<Store>, config: Arc<UiConfig>, wake: Waker) -> Self {
        Self {
            focus: None,
            is_zoomed: false,
            welcome: Vec::new(),
            timeline: timeline::Timeline::default(),
            diffs: diffs::Diffs::new(renderer::Renderer::start(store, config, wake)),
            hosts: network::Hosts::default(),
            drawn: Vec::new(),
        }
    }

    /// Gives up the focus, and goes back to following the newest of everything.
    pub fn leave(&mut self) {
        self.focus = None;
        self.is_zoomed = false;
        for pane in ALL_PANES {
            *self.query(pane) = Query::default();
        }
        self.hosts.follow();
        self.select(None);
    }

    pub fn select(&mut self, call: Option<CallId>) {
        self.timeline.select(call);
        self.diffs.select(call);
    }

    pub fn selected(&self, view: View) -> Option<CallId> {
        self.timeline.call(view)
    }

    fn query(&mut self, pane: Pane) -> &mut Query {
        match pane {
            Pane::Timeline => &mut self.timeline.query,
            Pane::Diffs => &mut self.diffs.query,
            Pane::Network => &mut self.hosts.query,
        }
    }

    /// The focused pane's commands, without those that a replay cannot carry out.
    pub fn commands(&self, view: View) -> Vec<Command> {
        let mut commands = self
            .focus
            .map(|pane| KeyContext::Pane(pane).commands())
            .unwrap_or_default();
        commands.retain(|command| {
            view.rules.is_some() || !matches!(command, Command::Grant | Command::Block)
        });
        commands
    }

    pub fn handle_key(&mut self, key: Key, view: View) -> Outcome {
        let Some(pane) = self.focus else {
            return Outcome::Done;
        };
        if self.query(pane).is_being_typed {
            self.query(pane).handle_key(key);
            return Outcome::Done;
        }
        let command = view
            .config
            .keymap
            .lookup(KeyContext::Pane(pane), key)
            .or((key == Key::Control(3)).then_some(Command::Back));
        command.map_or(Outcome::Done, |command| self.perform(pane, command, view))
    }

    fn perform(&mut self, pane: Pane, command: Command, view: View) -> Outcome {
        let page = self
            .drawn
            .iter()
            .find(|(drawn, _)| *drawn == pane)
            .map_or(1, |(_, area)| area.height.saturating_sub(FRAME.1));
        match (command, pane) {
            (Command::Back, _) if !self.query(pane).text.is_empty() => {
                self.query(pane).text.clear();
            }
            (Command::Back | Command::Quit, _) => self.leave(),
            (Command::Help, _) => return Outcome::Help,
            (Command::Search, _) => self.query(pane).begin(),
            (Command::Zoom, _) => self.is_zoomed = !self.is_zoomed,
            (Command::NextPane, _) => {
                self.focus = Some(ALL_PANES[(pane as usize + 1) % ALL_PANES.len()]);
            }
            (Command::Timeline, _) => self.focus = Some(Pane::Timeline),
            (Command::Diffs, _) => self.focus = Some(Pane::Diffs),
            (Command::Network, _) => self.focus = Some(Pane::Network),
            (_, Pane::Timeline) => return self.timeline.perform(command, page, view),
            (_, Pane::Diffs) => return self.diffs.perform(command, page, view),
            (_, Pane::Network) => return self.hosts.perform(command, page, view),
        }
        Outcome::Done
    }

    fn under(&self, mouse: Mouse) -> Option<(Pane, Rect)> {
        self.drawn
            .iter()
            .copied()
            .find(|(_, area)| area.contains(Position::new(mouse.column, mouse.row)))
    }

    pub fn covers(&self, mouse: Mouse) -> bool {
        self.under(mouse).is_some()
    }

    /// False if the mouse is on no pane.
    pub fn handle_mouse(&mut self, mouse: Mouse, view: View) -> bool {
        let Some((pane, area)) = self.under(mouse) else {
            return false;
        };
        match (
            mouse.gesture(),
            pane,
            usize::from(mouse.row - area.y).checked_sub(1),
        ) {
            (Gesture::Wheel(rows), Pane::Diffs, _) => self
                .diffs
                .scroll_by(rows.into(), area.height.saturating_sub(FRAME.1 + 1)),
            (Gesture::Wheel(rows), ..) if self.focus == Some(pane) => {
                _ = self.perform(
                    pane,
                    if rows < 0 { Command::Up } else { Command::Down },
                    view,
                );
            }
            (Gesture::Press, Pane::Timeline, Some(height)) => self.timeline.click(height, view),
            (Gesture::Press, Pane::Diffs, Some(height)) => self.diffs.click(height),
            (Gesture::Press, Pane::Network, Some(height)) => self.hosts.click(height, view),
            _ => {}
        }
        if mouse.gesture() == Gesture::Press {
            self.focus = Some(pane);
        }
        true
    }

    /// Draws as many panes as fit in `area`, which may be empty. A focused pane that needs it takes `whole`.
    pub fn draw(&mut self, canvas: &mut Canvas, area: Rect, whole: Rect, view: View) {
        self.drawn = self.layout(area, whole, view);
        for (pane, area) in self.drawn.clone() {
            self.draw_pane(canvas, pane, area, view);
        }
    }

    fn layout(&mut self, area: Rect, whole: Rect, view: View) -> Vec<(Pane, Rect)> {
        if let Some(pane) = self.focus
            && (self.is_zoomed || area.height < 6 || area.width < 50)
        {
            return vec![(pane, whole)];
        }
        if area.height < 3 {
            return Vec::new();
        }
        let is_tall = area.height >= 15 && area.width < 6 * area.height;
        let layout = if is_tall {
            Layout::vertical(self.stacked_heights(area.height, view))
        } else if area.width >= 120 {
            Layout::horizontal([3, 4, 3].map(Constraint::Fill))
        } else {
            return vec![(self.focus.unwrap_or(Pane::Timeline), area)];
        };
        ALL_PANES.into_iter().zip(layout.areas::<3>(area)).collect()
    }

    /// The two lists take what they need, up to a share of `total`. The diffs get the rest.
    fn stacked_heights(&mut self, total: u16, view: View) -> [Constraint; 3] {
        let calls = match self.timeline.height(view) {
            0 => 2 * self.welcome.len(),
            rows => rows,
        };
        let height = |pane, rows: usize, share: u16| {
            if self.focus == Some(pane) {
                Constraint::Length(total / 2)
            } else {
                Constraint::Length((rows.clamp(1, 100) as u16 + FRAME.1).min(total / share))
            }
        };
        [
            height(Pane::Timeline, calls, 3),
            Constraint::Fill(1),
            height(Pane::Network, self.hosts.height(view), 4),
        ]
    }

    fn draw_pane(&mut self, canvas: &mut Canvas, pane: Pane, area: Rect, view: View) {
        let width = area.width.saturating_sub(FRAME.0);
        let height = area.height.saturating_sub(FRAME.1).into();
        let is_focused = self.focus == Some(pane);
        let theme = &view.config.theme;
        let (mut lines, title, empty) = match pane {
            Pane::Timeline => (
                self.timeline.lines(width, height, is_focused, view),
                self.timeline.title(),
                "No calls.",
            ),
            Pane::Diffs => (
                self.diffs.lines(width, height, is_focused, view),
                self.diffs.title(),
                "No files changed.",
            ),
            Pane::Network => (
                self.hosts.lines(width, height, is_focused, view),
                "Network".into(),
                "No requests.",
            ),
        };
        if is_focused && pane == Pane::Timeline {
            self.diffs.select(self.selected(view));
        }
        if lines.is_empty() {
            let is_new =
                pane == Pane::Timeline && view.review.calls.is_empty() && !self.welcome.is_empty();
            let texts = if is_new {
                &self.welcome[..]
            } else {
                &[empty.into()]
            };
            for text in texts {
                lines.extend(draw::wrap(text, width, theme.style(Role::Quiet)));
            }
        }
        let (title, role) = if is_focused {
            (format!("▸ {title}"), Role::Focus)
        } else {
            (title, Role::Border)
        };
        let query = self
            .query(pane)
            .label()
            .map(|label| Line::from(draw::span(&format!(" {label} "), theme.style(Role::Key))));
        draw::boxed(
            canvas,
            area,
            draw::frame_box(&title, theme.style(role)).title_bottom(query.unwrap_or_default()),
            &lines,
            0,
        );
    }
}

//! The timeline, diff and network panes, which the live screen and replay share.

mod cursor;
mod diffs;
mod list;
mod network;
mod renderer;
mod timeline;

use std::cmp::Reverse;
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
use crate::event::{Access, CallId, Comment, FilePath, Host, SessionId};
use crate::policy::rules::Rules;
use crate::review::network::Network;
use crate::review::{Call, Review};
use crate::sync::Waker;
use crate::terminal::Key;
use crate::terminal::input::{Gesture, Mouse};
use crate::timeline::Store;

pub const NO_CHANGE: &str = "There is nothing to undo.";
const ALL_PANES: [Pane; 3] = [Pane::Timeline, Pane::Diffs, Pane::Network];

/// An earlier session of the conversation.
pub struct Earlier {
    pub session: SessionId,
    pub review: Review,
}

/// A call in one of the sessions on show. They count back from this one, which is 0.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct CallAt {
    back: Reverse<usize>,
    id: CallId,
}

impl CallAt {
    fn new(back: usize, id: CallId) -> Self {
        Self {
            back: Reverse(back),
            id,
        }
    }
}

/// What the panes show.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub review: &'a Review,
    /// Oldest first.
    pub earlier: &'a [Earlier],
    pub network: &'a Network,
    /// The moment on show. In a replay, later events are left out or marked as still to come.
    pub now: Timestamp,
    pub config: &'a UiConfig,
    /// None in a replay.
    pub rules: Option<&'a Rules>,
}

impl<'a> View<'a> {
    fn earlier_at(&self, back: usize) -> Option<&'a Earlier> {
        self.earlier.iter().nth_back(back.checked_sub(1)?)
    }

    /// The view of one session alone.
    fn at(self, back: usize) -> Self {
        Self {
            review: self
                .earlier_at(back)
                .map_or(self.review, |earlier| &earlier.review),
            earlier: &[],
            ..self
        }
    }

    /// Oldest first.
    fn sessions(self) -> impl DoubleEndedIterator<Item = (usize, Self)> {
        (0..=self.earlier.len())
            .rev()
            .map(move |back| (back, self.at(back)))
    }

    fn calls(self) -> impl DoubleEndedIterator<Item = (CallAt, &'a Call)> {
        self.sessions().flat_map(|(back, view)| {
            view.review
                .calls
                .values()
                .map(move |call| (CallAt::new(back, call.id), call))
        })
    }

    /// Has an undo go to the session that it is about.
    fn in_session(&self, back: usize, outcome: Outcome) -> Outcome {
        match (self.earlier_at(back), outcome) {
            (Some(earlier), Outcome::Restore(step)) => {
                Outcome::RestoreEarlier(earlier.session.clone(), step)
            }
            (_, outcome) => outcome,
        }
    }

    /// Undoes `pick` of the latest session that has a change to undo.
    pub fn undo_in_latest(self, pick: impl Fn(&Review, &Call) -> Calls) -> Option<Outcome> {
        let stands = |(at, call): &(CallAt, &Call)| {
            !call.writes.is_empty() && !self.at(at.back.0).review.is_undone(call)
        };
        let (at, call) = self.calls().rfind(stands)?;
        Some(self.in_session(
            at.back.0,
            Outcome::undo(pick(self.at(at.back.0).review, call)),
        ))
    }

    fn now_allows(&self, access: &Access) -> bool {
        self.rules.is_some_and(|rules| rules.allow(access))
    }
}

/// What is left to do after a key.
pub enum Outcome {
    Done,
    Help,
    Restore(Step),
    RestoreEarlier(SessionId, Step),
    /// Its text is yet to be typed.
    Comment(Comment),
    /// Open a file at a line.
    Edit(FilePath, usize),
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

pub fn turn_of(review: &Review, call: &Call) -> Calls {
    review
        .range_of_turn(call.turn)
        .unwrap_or(Calls::One(call.id))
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

    /// For another terminal than the one that they were made for.
    pub fn move_to(&mut self, store: Arc<Store>, config: Arc<UiConfig>, wake: Waker) {
        self.diffs
            .replace_renderer(renderer::Renderer::start(store, config, wake));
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

    /// Shows the diffs of the latest turn that changed a file.
    pub fn review_turn(&mut self) {
        self.focus = Some(Pane::Diffs);
        self.diffs.show_turn();
    }

    pub fn select(&mut self, call: Option<CallId>) {
        let call = call.map(|id| CallAt::new(0, id));
        self.timeline.select(call);
        self.diffs.select(call);
    }

    pub fn selected(&self, view: View) -> Option<CallId> {
        self.timeline.call(view).map(|at| at.id)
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
            view.rules.is_some()
                || !matches!(
                    command,
                    Command::Grant | Command::Block | Command::Comment | Command::Edit
                )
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
            (Gesture::Wheel(rows), Pane::Diffs, _) => self.diffs.scroll_by(rows.into()),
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
            self.diffs.select(self.timeline.call(view));
        }
        if lines.is_empty() {
            let is_new =
                pane == Pane::Timeline && view.calls().next().is_none() && !self.welcome.is_empty();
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

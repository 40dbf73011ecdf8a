//! Plays a session's recorded screen beside its calls.

use std::iter::Peekable;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use ratatui::Frame;
use ratatui::layout::{Constraint, Layout};
use ratatui::text::Line;

use super::panes::{Pane, Panes, View};
use super::screen::{Keys, Screen};
use super::theme::{Role, Theme};
use super::{draw, grid};
use crate::error::Result;
use crate::event::{CallId, Event};
use crate::review::Review;
use crate::terminal::input::Key;
use crate::terminal::recording::{self, Frame as Recorded};
use crate::terminal::{Emulator, Size};
use crate::timeline::{SessionInfo, Store};

const TICK: Duration = Duration::from_millis(33);
/// A pause in the recording is played for at most this long.
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_secs(2);
const JUMP: SignedDuration = SignedDuration::from_secs(5);
const MIN_SIDE: u16 = 34;

type Frames = Peekable<Box<dyn Iterator<Item = (Timestamp, Recorded)>>>;

/// The agent's screen at one moment.
struct Tape {
    path: PathBuf,
    frames: Frames,
    emulator: Emulator,
    now: Timestamp,
}

impl Tape {
    fn rewound(path: PathBuf, start: Timestamp) -> Self {
        let frames: Box<dyn Iterator<Item = _>> = Box::new(recording::frames(&path).into_iter().flatten());
        Self { path, frames: frames.peekable(), emulator: Emulator::new(Size::new(80, 24)), now: start }
    }

    fn seek(&mut self, to: Timestamp) {
        if to < self.now {
            *self = Self::rewound(self.path.clone(), to);
        }
        self.now = to;
        while let Some((_, frame)) = self.frames.next_if(|(time, _)| *time <= to) {
            match frame {
                Recorded::Output(bytes) => drop(self.emulator.feed(&bytes)),
                Recorded::Resize(size) => self.emulator.resize(size),
            }
        }
    }
}

struct Player<'a> {
    info: &'a SessionInfo,
    view: View<'a>,
    events: &'a [Event],
    tape: Tape,
    has_screen: bool,
    end: Timestamp,
    panes: Panes,
    /// The call that the panes are on.
    call: Option<CallId>,
    focus: Option<Pane>,
    is_playing: bool,
    shows_panes: bool,
    speed: i32,
}

pub fn play(store: &Store, info: &SessionInfo, events: Vec<Event>) -> Result<()> {
    let (theme, review, path) =
        (Theme::of_user()?, Review::of(&info.workspace, &events), store.recording(&info.id));
    let last_frame =
        info.status.is_none().then(|| recording::frames(&path)?.last()).flatten().map(|(time, _)| time);
    let mut player = Player {
        info,
        view: View { review: &review, blobs: &store.blobs, theme: &theme, rules: None },
        events: &events,
        has_screen: path.exists(),
        end: events.last().map(|event| event.time).max(last_frame).unwrap_or(info.started).max(info.started),
        tape: Tape::rewound(path, info.started),
        panes: Panes::default(),
        call: None,
        focus: None,
        is_playing: true,
        shows_panes: true,
        speed: 1,
    };
    player.seek(info.started);
    player.panes.select(None, &review);
    let keys = Keys::new()?;
    let mut screen = Screen::take()?;
    loop {
        screen.draw(|frame| player.draw(frame));
        let before = Instant::now();
        let Some(pressed) = keys.wait(&mut screen, player.is_playing.then_some(TICK)) else { return Ok(()) };
        player.advance(before.elapsed());
        if !pressed.into_iter().all(|key| player.press(key)) {
            return Ok(());
        }
    }
}

impl Player<'_> {
    fn seek(&mut self, to: Timestamp) {
        let to = to.clamp(self.info.started, self.end);
        self.tape.seek(to);
        self.is_playing &= to < self.end;
        let call = self.view.review.calls.values().rfind(|call| call.began <= to).map(|call| call.id);
        if std::mem::replace(&mut self.call, call) != call {
            self.panes.select(call, self.view.review);
        }
    }

    fn shift(&mut self, by: SignedDuration) {
        self.seek(self.tape.now.checked_add(by).unwrap_or(self.end));
    }

    fn advance(&mut self, elapsed: Duration) {
        if !self.is_playing {
            return;
        }
        let next_event = self
            .events
            .get(self.events.partition_point(|event| event.time <= self.tape.now))
            .map(|event| event.time);
        let next = self
            .tape
            .frames
            .peek()
            .map(|(time, _)| *time)
            .into_iter()
            .chain(next_event)
            .min()
            .unwrap_or(self.end);
        let idle = next.duration_since(self.tape.now) - LONGEST_PAUSE;
        self.shift((SignedDuration::try_from(elapsed).unwrap_or_default() * self.speed).max(idle));
    }

    /// Pauses on the screen as a call left it, just before the next one began.
    fn step(&mut self, by: i64) {
        let calls = &self.view.review.calls;
        let last = calls.keys().next_back().map_or(0, |id| id.0);
        let target =
            CallId((i64::from(self.call.map_or(0, |id| id.0)) + by).clamp(1, last.max(1).into()) as u32);
        let next = calls.values().find(|call| call.id > target).map(|call| call.began);
        self.is_playing = false;
        self.seek(
            next.and_then(|time| time.checked_sub(SignedDuration::from_nanos(1)).ok()).unwrap_or(self.end),
        );
    }

    /// False to leave.
    fn press(&mut self, key: Key) -> bool {
        match (key, self.focus) {
            (Key::Escape, Some(_)) => self.focus = None,
            (Key::Char('q') | Key::Escape, _) => return false,
            (Key::Char('d') | Key::Enter, _) => self.focus = Some(Pane::Diffs),
            (Key::Char('w'), _) => self.focus = Some(Pane::Network),
            (Key::Char('t'), _) => self.focus = Some(Pane::Timeline),
            (key, Some(pane)) => self.panes.navigate(pane, key, self.view.review),
            (Key::Char(' '), _) => {
                if self.tape.now == self.end {
                    self.seek(self.info.started);
                }
                self.is_playing = !self.is_playing;
            }
            (Key::Down | Key::Char('j' | 'n'), _) => self.step(1),
            (Key::Up | Key::Char('k' | 'p'), _) => self.step(-1),
            (Key::Right, _) => self.shift(JUMP),
            (Key::Left, _) => self.shift(-JUMP),
            (Key::Home, _) => self.seek(self.info.started),
            (Key::End, _) => self.seek(self.end),
            (Key::Char('+' | '='), _) => self.speed = (self.speed * 2).min(32),
            (Key::Char('-'), _) => self.speed = (self.speed / 2).max(1),
            (Key::Char('z'), _) => self.shows_panes = !self.shows_panes,
            _ => {}
        }
        self.is_playing &= self.focus.is_none();
        true
    }

    fn draw(&mut self, frame: &mut Frame) {
        let theme = self.view.theme;
        let [body, status] =
            Layout::vertical([Constraint::Fill(1), Constraint::Length(1)]).areas(frame.area());
        let side = match (self.has_screen, self.shows_panes) {
            (false, _) => body.width,
            (true, true) => body.width.saturating_sub(self.tape.emulator.size().columns).max(MIN_SIDE),
            (true, false) => 0,
        };
        let [screen, side] = Layout::horizontal([Constraint::Fill(1), Constraint::Length(side)]).areas(body);
        grid::draw(&self.tape.emulator, screen, frame.buffer_mut());
        match self.focus {
            Some(pane) => self.panes.draw(frame, body, pane, true, self.view),
            None => self.panes.draw_all(frame, side, None, self.view),
        }

        let clock = |time: Timestamp| {
            let seconds = time.duration_since(self.info.started).as_secs();
            format!("{}:{:02}", seconds / 60, seconds % 60)
        };
        let state = match self.is_playing {
            _ if !self.has_screen => "headless, no screen".into(),
            true => format!("playing ×{}", self.speed),
            false if self.tape.now == self.end => "ended".into(),
            false => "paused".into(),
        };
        let mut line =
            Line::from(format!(" {} · {}/{} {state} ", self.info.id, clock(self.tape.now), clock(self.end)));
        let keys: &[(&str, &str)] = match self.focus {
            Some(_) => &[("Esc", "back"), ("↑↓", "move"), ("q", "quit")],
            None => &[
                ("q", "quit"),
                ("Space", "play"),
                ("↑↓", "call"),
                ("d", "diff"),
                ("z", "wide"),
                ("←→", "5s"),
                ("w", "network"),
                ("t", "details"),
                ("+-", "speed"),
            ],
        };
        let room = usize::from(status.width).saturating_sub(line.width());
        let hints = draw::hints(keys, room as u16, theme);
        line.push_span(" ".repeat(room - hints.width()));
        line.extend(hints);
        frame.render_widget(line.style(theme.style(Role::Bar)), status);
    }
}

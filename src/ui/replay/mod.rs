//! Replay: the agent's screen, the calls, the diffs and the requests, all at one moment that the user moves.

mod view;

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use ratatui::layout::Rect;

use super::UiConfig;
use super::dialog::{Pager, Response, done_notice};
use super::keymap::{Command, KeyContext, Pane};
use super::panes::{NO_CHANGE, Outcome, Panes, View};
use super::screen::InputReader;
use crate::changes::undo::{Calls, Plan};
use crate::error::{Error, Result};
use crate::event::{Body, CallId, Event};
use crate::lineage::Story;
use crate::protocol::Handle;
use crate::review::Review;
use crate::review::network::{Network, Past};
use crate::sandbox::PROBE;
use crate::terminal::input::{Gesture, Input, Mouse};
use crate::terminal::recording::Recording;
use crate::terminal::{Key, Modes};
use crate::timeline::{SessionInfo, Store};

const TICK: Duration = Duration::from_millis(33);
/// When idle time is skipped, a pause is played for at most this long.
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_secs(2);
const JUMP: SignedDuration = SignedDuration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    Quit,
    ToList,
}

struct Player<'a> {
    store: &'a Store,
    info: &'a SessionInfo,
    events: &'a [Event],
    config: Arc<UiConfig>,
    review: Review,
    past: Past<'a>,
    /// As it is at `now`.
    network: Network,
    recording: Option<Recording>,
    now: Timestamp,
    end: Timestamp,
    panes: Panes,
    dialog: Option<Pager>,
    notice: Option<String>,
    /// Where the scrubber's track was last drawn.
    track: Rect,
    is_playing: bool,
    skips_idle: bool,
    shows_panes: bool,
    speed: f64,
    exit: Option<Exit>,
}

pub fn play(store: &Arc<Store>, info: &SessionInfo, events: &[Event]) -> Result<Exit> {
    let (config, mut screen, _raw) = UiConfig::open_own_screen()?;
    let keys = InputReader::new()?;
    let mut recording = Recording::open(&store.recording(&info.id));
    let end = end_time(info, events, recording.as_mut());
    let mut player = Player {
        store,
        info,
        events,
        review: Review::of(&info.workspace, events),
        past: Past::new(events),
        network: Network::default(),
        now: info.started,
        end,
        panes: Panes::new(store.clone(), config.clone(), keys.wakeup.waker()),
        config,
        dialog: None,
        notice: None,
        track: Rect::ZERO,
        is_playing: recording.is_some(),
        skips_idle: true,
        shows_panes: true,
        speed: 1.0,
        exit: None,
        recording,
    };
    // With no screen to watch, the result is what there is to see.
    player.seek(if player.is_playing {
        info.started
    } else {
        player.end
    });
    screen.mirror(
        player.config.with_mouse(Modes::default()),
        &format!("chiton replay {}", info.id),
        None,
    );
    loop {
        let before = Instant::now();
        screen.draw(|canvas| player.draw(canvas));
        let Some(inputs) = keys.wait(&mut screen, player.is_playing.then_some(TICK)) else {
            return Ok(Exit::Quit);
        };
        player.advance(before.elapsed());
        for input in inputs {
            player.notice = player
                .handle(input)
                .unwrap_or_else(|error| Some(error.cause));
        }
        if let Some(exit) = player.exit {
            return Ok(exit);
        }
    }
}

/// When the session's last event or output came. Undos do not count, as they may be days later.
fn end_time(info: &SessionInfo, events: &[Event], recording: Option<&mut Recording>) -> Timestamp {
    let last_event = events
        .iter()
        .rfind(|event| !matches!(event.body, Body::Undo(_) | Body::Redo(_)));
    let times = [
        last_event.map(|event| event.time),
        recording.and_then(Recording::end),
    ];
    times
        .into_iter()
        .flatten()
        .fold(info.started, Timestamp::max)
}

/// What the panes show. A method would borrow all of `self`, and the panes could not change meanwhile.
macro_rules! panes_view {
    ($player:expr) => {
        View {
            review: &$player.review,
            earlier: &[],
            network: &$player.network,
            now: $player.now,
            config: &$player.config,
            rules: None,
        }
    };
}
use panes_view;

impl<'a> Player<'a> {
    fn seek(&mut self, to: Timestamp) {
        self.now = to.clamp(self.info.started, self.end);
        if self.now == self.end {
            self.is_playing = false;
        }
        self.network = self.past.at(self.now);
        if self.panes.focus.is_none() {
            self.panes
                .select(self.call().or(self.review.calls.keys().next().copied()));
        }
    }

    /// The latest call that has begun by now.
    fn call(&self) -> Option<CallId> {
        self.review
            .calls
            .values()
            .rfind(|call| call.began <= self.now)
            .map(|call| call.id)
    }

    fn shift(&mut self, by: SignedDuration) {
        self.seek(self.now.checked_add(by).unwrap_or(self.end));
    }

    fn advance(&mut self, elapsed: Duration) {
        if self.is_playing {
            let next_event = self
                .events
                .get(self.events.partition_point(|event| event.time <= self.now));
            let next_frame = self
                .recording
                .as_mut()
                .and_then(|recording| recording.next_change(self.now));
            let next = next_event
                .map(|event| event.time)
                .into_iter()
                .chain(next_frame)
                .fold(self.end, Timestamp::min);
            let idle = if self.skips_idle {
                next.duration_since(self.now) - LONGEST_PAUSE
            } else {
                SignedDuration::ZERO
            };
            self.shift(
                SignedDuration::try_from(elapsed.mul_f64(self.speed))
                    .unwrap_or_default()
                    .max(idle),
            );
        }
    }

    /// Pauses on things as a call left them, just before the next one began.
    fn stop_after(&mut self, call: CallId) {
        let next = self
            .review
            .calls
            .range(CallId(call.0 + 1)..)
            .next()
            .map(|(_, call)| call.began);
        self.is_playing = false;
        self.seek(
            next.and_then(|time| time.checked_sub(SignedDuration::from_nanos(1)).ok())
                .unwrap_or(self.end),
        );
    }

    /// Returns what to tell the user.
    fn handle(&mut self, input: Input) -> Result<Option<String>> {
        let selected = self.panes.selected(panes_view!(self));
        let had_focus = self.panes.focus.is_some();
        let outcome = match (input, self.dialog.take()) {
            (Input::Key(key, _), Some(dialog)) => {
                match dialog.handle_key(key, &self.config) {
                    Response::GoAhead(plan) => return self.restore(&plan).map(Some),
                    Response::EndWriters(plan) => self.preview(self.session()?.end_writers(&plan)?),
                    Response::Stay(dialog) => self.dialog = Some(dialog),
                    Response::Close => {}
                }
                Outcome::Done
            }
            (Input::Key(key, _), None) if had_focus => {
                self.panes.handle_key(key, panes_view!(self))
            }
            (Input::Key(key, _), None) => self.handle_key(key),
            (Input::Mouse(mouse), None) => {
                self.handle_mouse(mouse);
                Outcome::Done
            }
            (_, dialog) => {
                self.dialog = dialog;
                Outcome::Done
            }
        };
        match (self.panes.focus, self.panes.selected(panes_view!(self))) {
            (Some(Pane::Timeline), Some(call)) if Some(call) != selected => self.stop_after(call),
            (Some(_), _) => self.is_playing = false,
            (None, _) if had_focus => self.seek(self.now),
            (None, _) => {}
        }
        self.apply_outcome(outcome)
    }

    fn handle_mouse(&mut self, mouse: Mouse) {
        let gesture = mouse.gesture();
        if matches!(gesture, Gesture::Press | Gesture::Drag) && mouse.row == self.track.y {
            let part = f64::from(mouse.column.saturating_sub(self.track.x))
                / f64::from(self.track.width.max(2) - 1);
            let length = self.end.duration_since(self.info.started);
            self.shift(length.mul_f64(part.min(1.0)) - self.now.duration_since(self.info.started));
            return;
        }
        let is_on_pane = self.panes.handle_mouse(mouse, panes_view!(self));
        if !is_on_pane && gesture == Gesture::Press {
            self.panes.leave();
        }
    }

    fn session(&self) -> Result<Handle<'a>> {
        Handle::open(self.store, self.info, PROBE)
    }

    fn preview(&mut self, plan: Plan) {
        self.dialog = Some(Pager::preview(plan, &self.info.location, &self.store.blobs));
    }

    /// Returns what to tell the user.
    fn restore(&mut self, plan: &Plan) -> Result<String> {
        self.session()?.restore(plan)?;
        self.store
            .each_event(&self.info.id, self.review.last_seq, |event| {
                self.review.add(&event);
            })?;
        let done = done_notice(plan, &self.info.location);
        Ok(format!("{done} `chiton redo` reverses it."))
    }

    fn apply_outcome(&mut self, outcome: Outcome) -> Result<Option<String>> {
        match outcome {
            Outcome::Done => {}
            Outcome::Help => {
                self.dialog = Some(Pager::help(
                    KeyContext::Replay,
                    &self.commands(),
                    &self.config,
                ));
            }
            Outcome::Restore(step) => {
                let plan = self.session()?.plan(step)?;
                if plan.is_empty() {
                    return Err(Error::new(NO_CHANGE));
                }
                self.preview(plan);
            }
            Outcome::Allow(_)
            | Outcome::Block(_)
            | Outcome::Comment(_)
            | Outcome::Edit(..)
            | Outcome::RestoreEarlier(..) => return Err(Error::new("This is a replay.")),
            Outcome::Why(path) => {
                let lines = Story::tell(self.store, &path, &self.info.workspace)?;
                self.dialog = Some(Pager::why(&path, &self.info.workspace, lines));
            }
            Outcome::Say(text) => return Ok(Some(text.into())),
        }
        if self.dialog.is_some() {
            self.is_playing = false;
        }
        Ok(None)
    }

    fn commands(&self) -> Vec<Command> {
        if self.panes.focus.is_some() {
            self.panes.commands(panes_view!(self))
        } else {
            KeyContext::Replay.commands()
        }
    }

    fn handle_key(&mut self, key: Key) -> Outcome {
        let call = self.call().map_or(0, |call| call.0);
        let denials = &self.review.denials;
        let Some(command) = self.config.keymap.lookup(KeyContext::Replay, key) else {
            return Outcome::Done;
        };
        match command {
            Command::Quit => self.exit = Some(Exit::Quit),
            Command::Sessions => self.exit = Some(Exit::ToList),
            Command::Help => return Outcome::Help,
            Command::UndoAfter => return Outcome::undo(Calls::After(CallId(call))),
            Command::Diffs => self.panes.focus = Some(Pane::Diffs),
            Command::Network => self.panes.focus = Some(Pane::Network),
            Command::Timeline => self.panes.focus = Some(Pane::Timeline),
            Command::Play => {
                self.seek(if self.now == self.end {
                    self.info.started
                } else {
                    self.now
                });
                self.is_playing = !self.is_playing;
            }
            Command::Down => self.stop_after(CallId(call + 1)),
            Command::Up => self.stop_after(CallId(call.saturating_sub(1))),
            Command::Later => self.shift(JUMP),
            Command::Earlier => self.shift(-JUMP),
            Command::Top => self.seek(self.info.started),
            Command::Bottom => self.seek(self.end),
            Command::NextDenial | Command::PreviousDenial => {
                let found = match command {
                    Command::NextDenial => denials
                        .iter()
                        .find(|time| **time > self.now)
                        .or(denials.first()),
                    _ => denials
                        .iter()
                        .rfind(|time| **time < self.now)
                        .or(denials.last()),
                };
                let Some(&time) = found else {
                    return Outcome::Say("Nothing was denied.");
                };
                self.is_playing = false;
                self.seek(time);
            }
            Command::Faster => self.speed = (self.speed * 2.0).min(64.0),
            Command::Slower => self.speed = (self.speed / 2.0).max(0.25),
            Command::SkipIdle => self.skips_idle = !self.skips_idle,
            Command::Hide => self.shows_panes = !self.shows_panes,
            _ => {}
        }
        Outcome::Done
    }
}

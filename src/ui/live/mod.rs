//! The screen of a running session.

mod allow;
mod commands;
mod images;
mod keys;
mod layout;
mod pointer;
mod requests;
mod view;

use std::sync::Arc;
use std::time::{Duration, Instant};

use ratatui::layout::Rect;

use super::Skin;
use super::ask::AskBox;
use super::board::Board;
use super::dialog::{Query, Reading};
use super::screen::{self, Screen};
use crate::desktop;
use crate::error::Result;
use crate::event::Grant;
use crate::event::text::count;
use crate::policy::Arrangement;
use crate::policy::Policy;
use crate::protocol::{Connection, Link, Status, Woken};
use crate::review::Review;
use crate::sync::Waker;
use crate::terminal::picture::Picture;
use crate::terminal::{Modes, Terminal};
use crate::terminal::{Outer, Size};
use crate::timeline::Store;
use layout::Areas;

/// However much the agent prints, the screen is drawn at most this often.
const FRAME_TIME: Duration = Duration::from_millis(12);
const NOTICE_TIME: Duration = Duration::from_secs(4);
/// Whoever knows the keys has typed the next one by then.
const POPUP_DELAY: Duration = Duration::from_millis(400);
/// An agent that stops later than this after Ctrl+Z was not told to, and must not send the user's typing to their shell.
const STOP_TIME: Duration = Duration::from_secs(5);

/// Where keys go while no pane has them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Focus {
    Agent,
    Ask,
    Scrollback,
}

/// Something that takes the keys until it is closed.
enum Dialog {
    Reading(Reading),
    Allow(allow::Choice),
    /// With the chosen row.
    Grants(Vec<Grant>, usize),
    /// The reason for denying the ask with this id.
    Reason {
        ask: String,
        text: String,
    },
    Quit,
}

/// What has been typed to the agent.
#[derive(Default)]
struct Typing {
    /// The start of the paste that is under way.
    pasted: Vec<u8>,
    /// Whether the last key that was pressed went to it, so that its release should too.
    had_last_key: bool,
    suspended_at: Option<Instant>,
    is_dragging: bool,
}

struct Live {
    link: Link,
    policy: Arc<Policy>,
    /// Only for the content of files.
    store: Arc<Store>,
    status: Status,
    requests: requests::Requests,
    skin: Arc<Skin>,
    review: Review,
    board: Board,
    arrangement: Arrangement,
    ask: Option<AskBox>,
    focus: Focus,
    dialog: Option<Dialog>,
    /// In the scrollback.
    search: Query,
    after_prefix: Option<Instant>,
    notice: Option<(String, Instant)>,
    /// Where the agent was last drawn, and how many of its top rows were left out.
    agent_area: Rect,
    rows_cut: u16,
    /// The agent's picture as it is on show, unless something may be drawn over it.
    uncovered: Option<Picture>,
    typing: Typing,
    to_copy: Option<String>,
    wants_to_end: bool,
    temp: std::path::PathBuf,
}

/// What the board shows. It borrows only fields, so that the board can change meanwhile.
macro_rules! shown {
    ($live:expr) => {
        View {
            review: &$live.review,
            network: &$live.review.network,
            now: jiff::Timestamp::MAX,
            skin: &$live.skin,
            rules: Some(&$live.policy.rules),
        }
    };
}
use shown;

/// The user's terminal, taken over before the session starts. Dropping it gives the terminal back.
pub struct LiveScreen {
    policy: Arc<Policy>,
    skin: Arc<Skin>,
    screen: Screen,
}

/// What the screen needs of a session besides its `Connection`.
pub struct Attachment {
    pub link: Link,
    pub store: Arc<Store>,
    /// Ends a `Connection::wait`.
    pub wake: Waker,
    /// The agent's `TMPDIR`, for pictures that are pasted.
    pub temp: std::path::PathBuf,
    pub first_notice: Option<String>,
}

impl LiveScreen {
    pub fn open(policy: Arc<Policy>) -> Result<Self> {
        let (skin, screen) = Skin::new(&policy.ui, &policy.places)?.put_on()?;
        Ok(Self {
            policy,
            skin,
            screen,
        })
    }

    /// What the agent's PTY should be like.
    pub fn agents_terminal(&self) -> (Size, Outer) {
        let arrangement = self.policy.ui.panes.unwrap_or_default();
        (
            Areas::new(screen::area(), arrangement).agent_size(),
            self.screen.outer.clone(),
        )
    }

    /// Shows the session until it ends.
    pub fn show(mut self, session: &mut dyn Connection, attachment: Attachment) -> Result<()> {
        let Attachment {
            link,
            store,
            wake,
            temp,
            first_notice,
        } = attachment;
        let mut board = Board::new(store.clone(), self.skin.clone(), wake);
        board.welcome = self.policy.overview().into();
        let mut live = Live {
            link,
            store,
            status: Status::default(),
            requests: requests::Requests::default(),
            board,
            skin: self.skin,
            review: Review::default(),
            arrangement: self.policy.ui.panes.unwrap_or_default(),
            policy: self.policy,
            ask: None,
            focus: Focus::Agent,
            dialog: None,
            search: Query::default(),
            after_prefix: None,
            notice: first_notice.map(|text| (text, Instant::now())),
            agent_area: Rect::ZERO,
            rows_cut: 0,
            uncovered: None,
            typing: Typing::default(),
            to_copy: None,
            wants_to_end: false,
            temp,
        };
        let shown = live.run(session, &mut self.screen);
        // The terminal is given back before the link waits for a slow command.
        drop(self.screen);
        shown
    }
}

impl Live {
    fn run(&mut self, session: &mut dyn Connection, screen: &mut Screen) -> Result<()> {
        let mut next_frame = Instant::now();
        let mut has_input = true;
        // After a key, the frame that shows its echo does not wait its turn.
        let mut urgent_frames = 0_u8;
        let mut may_put_off = true;
        while let Some(terminal) = session.terminal() {
            let now = Instant::now();
            let mut deadlines = vec![
                screen.input_deadline(),
                self.after_prefix
                    .map(|since| since + POPUP_DELAY)
                    .filter(|popup| *popup > now),
            ];
            if now < next_frame && urgent_frames == 0 {
                // Until then, only a key is worth waking up for.
                session.rest(has_input.then(rustix::stdio::stdin), next_frame - now);
                deadlines.push(Some(now));
            } else if now < next_frame && self.can_echo() {
                urgent_frames -= u8::from(self.echo(terminal, screen));
                deadlines.push(Some(next_frame));
            } else {
                may_put_off = true;
                deadlines.push(self.refresh(terminal, screen)?);
                next_frame = Instant::now() + FRAME_TIME;
                urgent_frames = urgent_frames.saturating_sub(1);
            }
            let timeout = deadlines
                .into_iter()
                .flatten()
                .min()
                .map(|deadline| deadline.saturating_duration_since(now));
            let woken = session.wait(has_input.then(rustix::stdio::stdin), timeout);
            match woken {
                Woken::Ended => break,
                Woken::Stopped => {
                    let asked_at = self.typing.suspended_at.take();
                    if asked_at.is_some_and(|time| time.elapsed() < STOP_TIME) {
                        screen.suspend()?;
                    }
                    session.resume();
                }
                Woken::Input => urgent_frames = 2,
                Woken::Other => {}
            }
            match (screen.inputs(woken == Woken::Input), session.terminal()) {
                (Some(inputs), Some(terminal)) => self.handle(inputs, terminal),
                _ => (has_input, self.wants_to_end) = (false, true),
            }
            if woken == Woken::Input && self.can_echo() && std::mem::take(&mut may_put_off) {
                next_frame = Instant::now() + FRAME_TIME;
            }
            if std::mem::take(&mut self.wants_to_end) {
                session.hang_up();
            }
        }
        Ok(())
    }

    /// Returns when it should be called again, even if nothing happens.
    fn refresh(&mut self, terminal: &Terminal, screen: &mut Screen) -> Result<Option<Instant>> {
        let findings = self.review.findings.len();
        self.take_updates(terminal)?;
        if let Some(finding) = self.review.findings.get(findings) {
            self.notify(format!("Warning: {}", finding.detail));
        }
        self.notice
            .take_if(|(_, since)| since.elapsed() >= NOTICE_TIME);
        if self.show_oldest_ask()
            && let Some(shown) = &self.ask
        {
            screen.alert(&format!(
                "chiton: {} is waiting for your approval",
                shown.ask.who
            ));
        }
        terminal.resize(Areas::new(screen::area(), self.arrangement).agent_size())?;
        let mut emulator = terminal.emulator();
        emulator.outer.clone_from(&screen.outer);
        let wishes = std::mem::take(&mut emulator.wishes);
        let mut modes = emulator.modes();
        let title = self.title(&emulator.title);
        let picture = emulator.view();
        let lines_up = emulator.lines_up();
        let deadline = emulator.update_deadline();
        drop(emulator);

        if wishes.bell {
            screen.ring();
        }
        if let Some(text) = wishes.copy {
            screen.copy(&text);
            self.notify(format!(
                "The agent copied {}: {text:.200}",
                count(text.chars().count(), "character")
            ));
        }
        if let Some(text) = self.to_copy.take() {
            screen.copy(&text);
            desktop::copy(&self.policy, &text);
            self.notify(format!(
                "Copied {}.",
                count(text.chars().count(), "character")
            ));
        }
        if !self.has_agent_the_keys() {
            modes = Modes {
                kitty: modes.kitty & 1,
                cursor_shape: 0,
                ..modes
            };
        }
        screen.mirror(self.skin.with_mouse(modes), &title);
        screen.draw(|canvas| self.draw(canvas, &picture, lines_up));
        let is_whole = self.has_agent_the_keys()
            && self.ask.is_none()
            && self.agent_area.height >= picture.size.rows;
        self.uncovered = is_whole.then_some(picture);
        Ok(deadline
            .into_iter()
            .chain(self.requests.deadline())
            .chain(self.notice.as_ref().map(|(_, since)| *since + NOTICE_TIME))
            .min())
    }

    fn can_echo(&self) -> bool {
        self.uncovered.is_some() && self.has_agent_the_keys()
    }

    /// Draws only the rows that the agent has changed, which is far quicker than a frame. False if there are none.
    fn echo(&mut self, terminal: &Terminal, screen: &mut Screen) -> bool {
        let Some(picture) = &mut self.uncovered else {
            return false;
        };
        let changed = terminal.emulator().renew(picture);
        changed
            .map(|rows| screen.redraw_rows(picture, self.agent_area, rows))
            .is_some()
    }

    /// The agent's own title comes last, so that it cannot pass for chiton's.
    fn title(&self, agents: &str) -> String {
        let project = self
            .policy
            .places
            .workspace
            .file_name()
            .unwrap_or_default()
            .display();
        let waiting = if self.ask.is_some() {
            "(waiting for approval) "
        } else {
            ""
        };
        format!(
            "{waiting}chiton: {project}{}{agents:.100}",
            if agents.is_empty() { "" } else { " · " }
        )
    }

    /// True if that changes what is on show.
    fn show_oldest_ask(&mut self) -> bool {
        let shown = self.ask.as_ref().map(|shown| shown.ask.id.clone());
        let oldest = self.status.asks.first().cloned();
        let is_new = oldest.as_ref().map(|ask| &ask.id) != shown.as_ref();
        if is_new {
            self.ask = oldest.map(|ask| AskBox::new(Arc::unwrap_or_clone(ask)));
            self.dialog
                .take_if(|dialog| matches!(dialog, Dialog::Reason { .. } | Dialog::Allow(_)));
        }
        if let Some(ask) = &mut self.ask {
            ask.behind = self.status.asks.len() - 1;
        }
        is_new
    }

    fn notify(&mut self, text: impl Into<String>) {
        self.notice = Some((text.into(), Instant::now()));
    }
}

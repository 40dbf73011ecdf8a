//! The screen of a running session.

mod allow;
mod commands;
mod images;
mod keys;
mod layout;
mod pointer;
mod view;

use std::sync::Arc;
use std::time::{Duration, Instant};

use ratatui::layout::Rect;
use rustix::process::Signal;

use super::Skin;
use super::ask::AskBox;
use super::board::Board;
use super::dialog::{Query, Reading};
use super::screen::{self, Screen};
use crate::error::Result;
use crate::event::Grant;
use crate::event::text::count;
use crate::gate::Gate;
use crate::policy::Arrangement;
use crate::review::Review;
use crate::session::{Ending, Prepared, Session, Woken, desktop};
use crate::terminal::picture::Picture;
use crate::terminal::{Modes, Terminal};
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
    gate: Arc<Gate>,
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
            rules: Some(&$live.gate.policy.rules),
        }
    };
}
use shown;

/// Runs a session on the user's terminal, and gives the terminal back.
pub fn attend(prepared: Prepared) -> Result<(Arc<Gate>, Ending)> {
    let policy = &prepared.policy;
    let arrangement = policy.ui.panes.unwrap_or_default();
    let welcome = policy.overview();
    let notice = prepared
        .warnings
        .first()
        .map(|warning| (warning.clone(), Instant::now()));
    let (skin, mut screen) = Skin::new(&policy.ui, &policy.places)?.put_on()?;
    let mut session = prepared.start(Some((
        Areas::new(screen::area(), arrangement).agent_size(),
        screen.outer.clone(),
    )))?;
    let mut live = Live {
        gate: session.gate.clone(),
        board: Board::new(
            session.gate.store.clone(),
            skin.clone(),
            session.wakeup.waker(),
        ),
        skin,
        review: Review::default(),
        arrangement,
        ask: None,
        focus: Focus::Agent,
        dialog: None,
        search: Query::default(),
        after_prefix: None,
        notice,
        agent_area: Rect::ZERO,
        rows_cut: 0,
        uncovered: None,
        typing: Typing::default(),
        to_copy: None,
        wants_to_end: false,
        temp: session.temp.clone(),
    };
    live.board.welcome = welcome.into();
    let shown = live.run(&mut session, &mut screen);
    drop(screen);
    let mut ending = session.finish();
    ending.problems.extend(shown.err());
    Ok((live.gate, ending))
}

impl Live {
    fn run(&mut self, session: &mut Session, screen: &mut Screen) -> Result<()> {
        session.wakeup.on_signal(libc::SIGWINCH)?;
        let mut next_frame = Instant::now();
        let mut has_input = true;
        // After a key, the frame that shows its echo does not wait its turn.
        let mut urgent_frames = 0_u8;
        let mut may_put_off = true;
        while let Some(terminal) = &session.terminal {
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
                    self.typing
                        .suspended_at
                        .take()
                        .filter(|time| time.elapsed() < STOP_TIME)
                        .map(|_| screen.suspend())
                        .transpose()?;
                    session.resume();
                }
                Woken::Input => urgent_frames = 2,
                Woken::Other => {}
            }
            match (screen.inputs(woken == Woken::Input), &session.terminal) {
                (Some(inputs), Some(terminal)) => self.handle(inputs, terminal),
                _ => (has_input, self.wants_to_end) = (false, true),
            }
            if woken == Woken::Input && self.can_echo() && std::mem::take(&mut may_put_off) {
                next_frame = Instant::now() + FRAME_TIME;
            }
            if std::mem::take(&mut self.wants_to_end) {
                session.stop(Signal::HUP);
            }
        }
        Ok(())
    }

    /// Returns when it should be called again, even if nothing happens.
    fn refresh(&mut self, terminal: &Terminal, screen: &mut Screen) -> Result<Option<Instant>> {
        let findings = self.review.findings.len();
        let seen = self.review.last_seq;
        self.gate
            .store
            .each_event(&self.gate.session, seen, |event| self.review.add(&event))?;
        if self.review.last_seq > seen {
            self.review.forget_old();
        }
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
            desktop::copy(&self.gate.policy, &text);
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
            .gate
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
        let (oldest, waiting) = self.gate.oldest_ask();
        let is_new = oldest.as_ref().map(|ask| &ask.id) != shown.as_ref();
        if is_new {
            self.ask = oldest.map(|ask| AskBox::new(Arc::unwrap_or_clone(ask)));
            self.dialog
                .take_if(|dialog| matches!(dialog, Dialog::Reason { .. } | Dialog::Allow(_)));
        }
        if let Some(ask) = &mut self.ask {
            ask.behind = waiting - 1;
        }
        is_new
    }

    fn notify(&mut self, text: impl Into<String>) {
        self.notice = Some((text.into(), Instant::now()));
    }
}

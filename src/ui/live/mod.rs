//! The screen of a running session.

mod allow;
mod commands;
mod earlier;
mod images;
mod keys;
mod layout;
pub mod opening;
mod pointer;
mod requests;
mod turn_card;
mod view;

use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ratatui::layout::Rect;

use super::UiConfig;
use super::ask::AskBox;
use super::dialog::{Pager, Query};
use super::keymap::Command;
use super::panes::Panes;
use super::screen::Screen;
use crate::desktop;
use crate::error::Result;
use crate::event::text::count;
use crate::event::{Body, CallId, Comment, Grant};
use crate::policy::{Arrangement, Policy};
use crate::protocol::{Activity, Connection, Errand, Link, Status, Update, Woken};
use crate::review::Review;
use crate::terminal::picture::Picture;
use crate::terminal::{Report, Terminal};
use crate::timeline::Store;
use earlier::EarlierSessions;
use images::Images;
use layout::Areas;
use requests::Requests;
use turn_card::TurnCard;

/// However much the agent prints, the screen is drawn at most this often.
const FRAME_TIME: Duration = Duration::from_millis(12);
const NOTICE_TIME: Duration = Duration::from_secs(4);
/// The list of keys appears this long after the prefix, so that a practised user never sees it.
const POPUP_DELAY: Duration = Duration::from_millis(400);
/// chiton suspends itself only if the agent stops this soon after Ctrl+Z. Otherwise an agent could stop
/// at will, and send the user's typing to their shell.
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
    Pager(Pager),
    Allow(allow::AllowDialog),
    /// With the selected row.
    Grants(Vec<Grant>, usize),
    /// The reason for denying the ask with this id.
    Reason {
        ask: String,
        text: String,
    },
    Comment(Comment),
    Kill,
    Quit,
}

/// Why the screen has closed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    Detached,
    TerminalGone,
    /// The session knows why.
    Told,
}

/// What a key wants of the session or the client.
enum Wish {
    End,
    Detach,
    Errand(Errand),
}

/// What has been typed to the agent.
#[derive(Default)]
struct Typing {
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
    requests: Requests,
    images: Images,
    config: Arc<UiConfig>,
    review: Review,
    /// Of the latest event in `review`.
    last_seq: u64,
    /// False if the client is at another display than the session's, as over ssh.
    is_on_own_desktop: bool,
    /// The client's, for answers that must be signed.
    ssh_agent: Option<PathBuf>,
    earlier: EarlierSessions,
    turn_card: TurnCard,
    panes: Panes,
    arrangement: Arrangement,
    ask: Option<AskBox>,
    focus: Focus,
    dialog: Option<Dialog>,
    /// The search in the scrollback.
    search: Query,
    /// When the prefix key was pressed, until the key after it comes.
    after_prefix: Option<Instant>,
    notice: Option<(String, Instant)>,
    /// The whole terminal, as last drawn.
    area: Rect,
    /// Where the agent was last drawn, and how many of its top rows were left out.
    agent_area: Rect,
    rows_cut: u16,
    /// The agent's picture as last drawn, which `echo` updates. None while something may cover it.
    echo_base: Option<Picture>,
    typing: Typing,
    to_copy: Option<String>,
    wish: Option<Wish>,
}

/// What the panes show. A method would borrow all of `self`, and the panes could not change meanwhile.
macro_rules! panes_view {
    ($live:expr) => {
        View {
            review: &$live.review,
            earlier: &$live.earlier.loaded,
            network: &$live.review.network,
            now: jiff::Timestamp::MAX,
            config: &$live.config,
            rules: Some(&$live.policy.rules),
        }
    };
}
use panes_view;

impl Live {
    fn run(&mut self, session: &mut dyn Connection, screen: &mut Screen) -> Result<Exit> {
        let mut next_frame = Instant::now();
        let (terminal, input) = (&*session.terminal(), screen.input.clone());
        // After a key, the frame that shows its echo does not wait its turn.
        let mut urgent_frames = 0_u8;
        // A key may delay the next full frame once, so that its echo is drawn first.
        let mut may_delay_frame = true;
        while !session.is_closed() {
            let now = Instant::now();
            let frame_deadline = if now < next_frame && urgent_frames == 0 {
                // Until then, only a key is worth waking up for.
                session.rest(input.as_fd(), next_frame - now);
                Some(now)
            } else if now < next_frame && self.can_echo() && session.is_alone() {
                if self.echo(terminal, screen) {
                    urgent_frames -= 1;
                }
                Some(next_frame)
            } else {
                let deadline = self.refresh(terminal, screen, session.is_leading())?;
                next_frame = Instant::now() + FRAME_TIME;
                urgent_frames = urgent_frames.saturating_sub(1);
                may_delay_frame = true;
                deadline
            };
            // Just before sleeping, as `refresh` handles held keys, which may have been the ones to quit.
            match self.wish.take() {
                Some(Wish::End) => session.end(),
                Some(Wish::Detach) => return Ok(Exit::Detached),
                Some(Wish::Errand(errand)) => {
                    self.send_on(errand, session, screen);
                    continue;
                }
                None => {}
            }
            let popup = self.after_prefix.map(|since| since + POPUP_DELAY);
            let deadline = earliest([
                frame_deadline,
                screen.input_deadline(),
                popup.filter(|popup| *popup > now),
            ]);
            let timeout = deadline.map(|deadline| deadline.saturating_duration_since(now));
            let woken = session.wait(input.as_fd(), timeout);
            match woken {
                Woken::Ended => break,
                Woken::Stopped => {
                    let asked_at = self.typing.suspended_at.take();
                    if asked_at.is_some_and(|time| time.elapsed() < STOP_TIME) {
                        self.send_on(Errand::Suspend, session, screen);
                    }
                    session.resume();
                    continue;
                }
                Woken::Resized => {
                    session.lead();
                    screen.forget();
                    self.echo_base = None;
                }
                Woken::Input => {
                    session.lead();
                    urgent_frames = 2;
                }
                Woken::Other => {}
            }
            let Some(inputs) = screen.inputs(woken == Woken::Input) else {
                return Ok(Exit::TerminalGone);
            };
            self.handle_inputs(inputs, terminal);
            if woken == Woken::Input && self.can_echo() && may_delay_frame {
                may_delay_frame = false;
                next_frame = Instant::now() + FRAME_TIME;
            }
        }
        Ok(Exit::Told)
    }

    fn send_on(&mut self, errand: Errand, session: &mut dyn Connection, screen: &mut Screen) {
        if let Err(error) = session.lend(errand) {
            self.notify(error.cause);
        }
        screen.forget();
        self.echo_base = None;
    }

    /// Draws a full frame. Returns when it should be called again, even if nothing happens.
    fn refresh(
        &mut self,
        terminal: &Terminal,
        screen: &mut Screen,
        is_leading: bool,
    ) -> Result<Option<Instant>> {
        self.area = screen.area();
        self.take_updates()?;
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
        self.release_held_keys(terminal);

        if is_leading {
            terminal.resize(Areas::new(self.area, self.arrangement).agent_size())?;
        }

        let mut emulator = terminal.emulator();
        let mut from_agent = crate::terminal::emulator::Wishes::default();
        if is_leading {
            emulator.outer.clone_from(&screen.outer);
            from_agent = std::mem::take(&mut emulator.wishes);
        }
        let mut modes = emulator.modes();
        let title = self.title(&emulator.title);
        let picture = emulator.view();
        let lines_up = emulator.lines_up();
        let emulator_deadline = emulator.update_deadline();
        drop(emulator);

        if from_agent.bell {
            screen.ring();
        }
        self.copy_to_clipboard(from_agent.copy, screen);
        if !self.agent_has_focus() {
            modes.kitty &= 1;
            modes.cursor_shape = 0;
        }
        let report = match self.status.activity {
            Activity::Working => Report::Working,
            Activity::Waiting => Report::Blocked,
            Activity::Idle | Activity::Frozen => Report::Idle,
        };
        screen.mirror(self.config.with_mouse(modes), &title, Some(report));
        screen.draw(|canvas| self.draw(canvas, &picture, lines_up));
        let is_whole = self.agent_has_focus()
            && self.ask.is_none()
            && self.agent_area.height >= picture.size.rows;
        self.echo_base = is_whole.then_some(picture);
        let notice_ends = self.notice.as_ref().map(|(_, since)| *since + NOTICE_TIME);
        Ok(earliest([
            emulator_deadline,
            self.requests.deadline(),
            notice_ends,
        ]))
    }

    fn take_updates(&mut self) -> Result<()> {
        let known_findings = self.review.findings.len();
        let known_notices = self.review.notices.len();
        for update in self.link.updates() {
            match update {
                Update::Events(events) => {
                    for event in &events? {
                        self.review.add(event);
                        self.last_seq = event.seq;
                        if let (Body::Loss { .. }, Some(call)) = (&event.body, event.call) {
                            self.tell_of_loss(call);
                        }
                    }
                    self.review.forget_old();
                }
                Update::Status(status) => self.status = status,
                Update::Reply(request, reply) => {
                    if let Some(on_reply) = self.requests.finish(request)
                        && let Err(error) = self.take_reply(on_reply, reply)
                    {
                        self.notify(error.cause);
                    }
                }
            }
        }
        self.turn_card.update(&self.review);
        if let Err(error) = self.earlier.update(&self.review.continues) {
            self.notify(error.cause);
        }
        if let Some(notice) = self.review.notices.get(known_notices) {
            self.notify(notice.clone());
        }
        if let Some(finding) = self.review.findings.get(known_findings) {
            self.notify(format!("Warning: {}", finding.detail));
        }
        Ok(())
    }

    fn tell_of_loss(&mut self, call: CallId) {
        let loss = self
            .review
            .calls
            .get(&call)
            .and_then(|call| call.loss(&self.review.workspace));
        let keys = self.config.keymap.prefixed_hints(&[Command::Undo]).pop();
        if let (Some(loss), Some((keys, _))) = (loss, keys)
            && self.status.asks.iter().all(|ask| ask.call != call)
        {
            self.notify(format!("{keys} undoes: call {call} {loss}"));
        }
    }

    fn release_held_keys(&mut self, terminal: &Terminal) {
        if let Some((inputs, typed_at)) = self.requests.release(&self.status) {
            if let Some(ask) = &mut self.ask {
                ask.note_late_keys(typed_at);
            }
            self.handle_inputs(inputs, terminal);
        }
    }

    /// Copies what the agent has asked to copy, and then what the user has selected.
    fn copy_to_clipboard(&mut self, from_agent: Option<String>, screen: &Screen) {
        let length = |text: &str| count(text.chars().count(), "character");
        if let Some(text) = from_agent {
            screen.copy(&text);
            self.notify(format!("The agent copied {}: {text:.200}", length(&text)));
        }
        if let Some(text) = self.to_copy.take() {
            screen.copy(&text);
            if self.is_on_own_desktop {
                desktop::copy(&self.policy, &text);
            }
            self.notify(format!("Copied {}.", length(&text)));
        }
    }

    fn can_echo(&self) -> bool {
        self.echo_base.is_some() && self.agent_has_focus()
    }

    /// Draws only the rows that the agent has changed, which is far quicker than a frame. False if there are none.
    fn echo(&mut self, terminal: &Terminal, screen: &mut Screen) -> bool {
        let Some(picture) = &mut self.echo_base else {
            return false;
        };
        let Some(rows) = terminal.emulator().renew(picture) else {
            return false;
        };
        screen.redraw_rows(picture, self.agent_area, rows);
        true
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

fn earliest(deadlines: [Option<Instant>; 3]) -> Option<Instant> {
    deadlines.into_iter().flatten().min()
}

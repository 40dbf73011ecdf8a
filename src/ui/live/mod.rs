//! The screen of a running session.

mod allow;
mod images;
mod keys;
mod view;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::ask::AskBox;
use super::keymap::DEFAULT_PREFIX;
use super::panes::{Pane, Panes};
use super::screen::{self, Screen};
use super::theme::Theme;
use crate::changes::undo::Plan;
use crate::error::Result;
use crate::event::Grant;
use crate::gate::Gate;
use crate::review::Review;
use crate::session::{Ending, Prepared, Session, Woken};
use crate::terminal::Terminal;

/// However much the agent prints, the screen is drawn at most this often.
const FRAME_TIME: Duration = Duration::from_millis(12);
const NOTICE_TIME: Duration = Duration::from_secs(4);

/// Where keys go.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Focus {
    Agent,
    Ask,
    Pane(Pane),
    Scrollback,
}

/// Something that takes the keys until it is closed.
enum Dialog {
    Help,
    Restore(Plan),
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

struct Live {
    gate: Arc<Gate>,
    theme: Theme,
    prefix: u8,
    review: Review,
    panes: Panes,
    ask: Option<AskBox>,
    focus: Focus,
    dialog: Option<Dialog>,
    after_prefix: bool,
    is_zoomed: bool,
    wants_to_end: bool,
    notice: Option<(String, Instant)>,
    /// The start of the paste that is going to the agent.
    pasted: Vec<u8>,
    temp: std::path::PathBuf,
}

/// Runs a session on the user's terminal, and gives the terminal back.
pub fn attend(prepared: Prepared) -> Result<(Arc<Gate>, Ending)> {
    let policy = &prepared.policy;
    let theme = Theme::load(&policy.ui, &policy.places)?;
    let prefix = policy.ui.prefix.map_or(DEFAULT_PREFIX, |key| key.0);
    let notice = prepared.warnings.first().map(|warning| (warning.clone(), Instant::now()));
    let mut session = prepared.start(Some(view::Areas::new(screen::area()).agent_size()))?;
    let mut live = Live {
        gate: session.gate.clone(),
        theme,
        prefix,
        review: Review::default(),
        panes: Panes::default(),
        ask: None,
        focus: Focus::Agent,
        dialog: None,
        after_prefix: false,
        is_zoomed: false,
        wants_to_end: false,
        notice,
        pasted: Vec::new(),
        temp: session.temp.clone(),
    };
    let shown = live.run(&mut session);
    let mut ending = session.finish();
    ending.problems.extend(shown.err());
    Ok((live.gate, ending))
}

impl Live {
    fn run(&mut self, session: &mut Session) -> Result<()> {
        session.wakeup.on_signal(libc::SIGWINCH)?;
        let mut screen = Screen::take()?;
        screen.set_title(&self.title());
        let (mut next_frame, mut has_input) = (Instant::now(), true);
        while let Some(terminal) = &session.terminal {
            let now = Instant::now();
            let mut deadlines =
                vec![screen.input_deadline(), self.notice.as_ref().map(|(_, since)| *since + NOTICE_TIME)];
            if now < next_frame {
                deadlines.push(Some(next_frame));
            } else {
                self.refresh(terminal, &mut screen)?;
                next_frame = now + FRAME_TIME;
                deadlines.push(terminal.emulator().sync_deadline());
                deadlines.push(terminal.flush_recording().then(|| now + Duration::from_millis(500)));
            }
            let timeout =
                deadlines.into_iter().flatten().min().map(|deadline| deadline.saturating_duration_since(now));
            let woken = session.wait(has_input.then(rustix::stdio::stdin), timeout);
            if woken == Woken::Ended {
                break;
            }
            match (screen.inputs(woken == Woken::Input), &session.terminal) {
                (Some(inputs), Some(terminal)) => self.handle(inputs, terminal),
                _ => (has_input, self.wants_to_end) = (false, true),
            }
            if std::mem::take(&mut self.wants_to_end) {
                session.stop(Signal::HUP);
            }
        }
        Ok(())
    }

    fn refresh(&mut self, terminal: &Terminal, screen: &mut Screen) -> Result<()> {
        let findings = self.review.findings.len();
        for event in self.gate.store.events_after(&self.gate.session, self.review.last_seq)? {
            self.review.add(&event);
        }
        if let Some(finding) = self.review.findings.get(findings) {
            self.notify(format!("Warning: {finding}"));
        }
        self.notice.take_if(|(_, since)| since.elapsed() >= NOTICE_TIME);
        if self.show_oldest_ask() {
            screen.set_title(&self.title());
            self.ask.iter().for_each(|shown| {
                screen.alert(&format!("chiton: {} is waiting for your approval", shown.ask.who))
            });
        }
        let areas = view::Areas::new(screen::area());
        terminal.resize(areas.agent_size())?;
        let mut emulator = terminal.emulator();
        if emulator.sync_deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            emulator.end_sync();
        }
        let mode = emulator.mode();
        drop(emulator);
        screen.mirror(mode);
        screen.draw(|frame| self.draw(frame, terminal));
        Ok(())
    }

    fn title(&self) -> String {
        let project = self.gate.policy.places.workspace.file_name().unwrap_or_default().display();
        format!("{}chiton: {project}", if self.ask.is_some() { "(waiting for approval) " } else { "" })
    }

    /// True if that changes what is on show.
    fn show_oldest_ask(&mut self) -> bool {
        let shown = self.ask.as_ref().map(|shown| shown.ask.id.clone());
        let (oldest, waiting) = self.gate.oldest_ask();
        let is_new = oldest.as_ref().map(|ask| &ask.id) != shown.as_ref();
        if is_new {
            self.ask = oldest.map(|ask| AskBox::new(Arc::unwrap_or_clone(ask)));
            self.dialog.take_if(|dialog| matches!(dialog, Dialog::Reason { .. } | Dialog::Allow(_)));
        }
        self.ask.iter_mut().for_each(|ask| ask.behind = waiting - 1);
        is_new
    }

    fn notify(&mut self, text: impl Into<String>) {
        self.notice = Some((text.into(), Instant::now()));
    }
}

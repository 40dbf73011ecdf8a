//! The process that has the user's terminal while a session draws on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering::SeqCst};

use rustix::process::{Pid, Signal};

use super::output;
use crate::error::{Context, Error, Result};
use crate::event::SessionId;
use crate::protocol::{Errand, Farewell, FromClient, Line, ToClient, Tty};
use crate::ui::RawTerminal;
use crate::wakeup::Wakeup;
use crate::{desktop, sandbox};

/// Shows the dashboard, with the session that this terminal is attached to.
pub type ShowDashboard<'a> = &'a dyn Fn(&SessionId) -> Result<()>;

pub enum Outcome {
    /// It was launched with no screen.
    Started(SessionId),
    Detached(SessionId),
    /// By a signal to this process, or by the loss of its terminal.
    Interrupted(Signal),
    Ended(Farewell),
    /// The session's process went without a word.
    Lost,
}

pub struct Client<'a> {
    line: Line,
    /// The session's process, if this command launched it. It then gets this one's signals.
    launched: Option<Pid>,
    /// None under a dashboard, to which the key then leads back.
    dashboard: Option<ShowDashboard<'a>>,
    raw: Option<RawTerminal>,
    wakeup: Wakeup,
    signal: Arc<AtomicI32>,
    was_resized: Arc<AtomicBool>,
    interruption: Option<Signal>,
}

impl<'a> Client<'a> {
    pub fn new(
        line: Line,
        launched: Option<Pid>,
        dashboard: Option<ShowDashboard<'a>>,
    ) -> Result<Self> {
        const STEP: &str = "cannot handle signals";
        let client = Self {
            line,
            launched,
            dashboard,
            raw: None,
            wakeup: Wakeup::new()?,
            signal: Arc::default(),
            was_resized: Arc::default(),
            interruption: None,
        };
        for number in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM] {
            sandbox::note_signal(number, client.signal.clone()).context(STEP)?;
            client.wakeup.on_signal(number)?;
        }
        signal_hook::flag::register(libc::SIGWINCH, client.was_resized.clone()).context(STEP)?;
        client.wakeup.on_signal(libc::SIGWINCH)?;
        Ok(client)
    }

    pub fn hand_over_terminal(&mut self) -> Result<()> {
        self.raw = Some(RawTerminal::take()?);
        self.line
            .send_tty(Tty::own()?)
            .context("cannot attach the terminal")
    }

    /// A session that has gone is noticed when the line is next read.
    fn tell(&self, message: &FromClient) {
        let _ = self.line.send(message);
    }

    /// The terminal is given back before this returns.
    pub fn attend(mut self) -> Result<Outcome> {
        loop {
            let has_message = self.wakeup.wait(&[self.line.fd()], None)[0];
            if self.was_resized.swap(false, SeqCst) && self.raw.is_some() {
                self.tell(&FromClient::Resized);
            }
            self.pass_on_signal();
            if !has_message {
                continue;
            }
            let Ok(message) = self.line.receive() else {
                return Ok(Outcome::Lost);
            };
            match message {
                Some(ToClient::TakeTerminal) => self.hand_over_terminal()?,
                Some(ToClient::Started(session)) => return Ok(Outcome::Started(session)),
                Some(ToClient::Errand(_, Errand::Dashboard)) if self.dashboard.is_none() => {
                    self.tell(&FromClient::Detach);
                }
                Some(ToClient::Errand(session, errand)) => self.run_errand(&session, errand),
                Some(ToClient::Detached(session)) => {
                    return Ok(self
                        .interruption
                        .map_or(Outcome::Detached(session), Outcome::Interrupted));
                }
                Some(ToClient::Ending) => self.raw = None,
                Some(ToClient::Ended(farewell)) => return Ok(Outcome::Ended(farewell)),
                None => {}
            }
        }
    }

    fn pass_on_signal(&mut self) {
        let Some(signal) = Signal::from_named_raw(self.signal.swap(0, SeqCst)) else {
            return;
        };
        match self.launched {
            Some(session) if signal != Signal::HUP || self.raw.is_none() => {
                let _ = rustix::process::kill_process(session, signal);
            }
            _ => self.leave(signal),
        }
    }

    /// A session that does not answer must not hold this terminal, so a second signal ends the wait.
    fn leave(&mut self, signal: Signal) {
        self.tell(&FromClient::HungUp);
        if self
            .interruption
            .replace(signal)
            .is_some_and(|_| signal != Signal::HUP)
        {
            let _ = self.line.0.shutdown(std::net::Shutdown::Both);
        }
    }

    fn run_errand(&mut self, session: &SessionId, errand: Errand) {
        self.raw = None;
        let done = match errand {
            // With no shell above, this returns at once.
            Errand::Suspend => {
                rustix::process::kill_current_process_group(Signal::TSTP).context("cannot suspend")
            }
            Errand::Edit(file, line) => desktop::edit(&file, line),
            Errand::Dashboard => self.dashboard.map_or(Ok(()), |show| show(session)),
        };
        match RawTerminal::take() {
            Ok(raw) => {
                self.raw = Some(raw);
                self.tell(&FromClient::Back(done.err()));
            }
            Err(_) => {
                self.signal.store(0, SeqCst);
                self.leave(Signal::HUP);
            }
        }
    }
}

impl Outcome {
    /// Says what happened, and returns the exit status.
    pub fn report(self) -> Result<u8> {
        match self {
            Self::Started(session) => output::lines([session.0]).map(|()| 0),
            Self::Detached(session) => {
                output::say(&format!(
                    "session {session} goes on; `chiton attach {session}` comes back to it"
                ));
                Ok(0)
            }
            Self::Interrupted(signal) => Ok(128 + signal.as_raw() as u8),
            Self::Ended(farewell) => Ok(say_farewell(&farewell)),
            Self::Lost => Err(Error::new("the session's process has died")
                .hint("`chiton log` shows what it did, and `chiton undo` still works")),
        }
    }
}

pub fn say_farewell(farewell: &Farewell) -> u8 {
    // The user's terminal may be gone, which is one way for a session to end.
    let _ = output::write(farewell.scrollback.as_bytes());
    for line in &farewell.summary {
        output::say(line);
    }
    for problem in &farewell.problems {
        output::print_error(problem);
    }
    farewell.status
}

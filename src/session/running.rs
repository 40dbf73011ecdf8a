//! A session from its start to its end.

use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::Signal;

use super::commands::GateService;
use crate::error::{Error, Result};
use crate::gate::Gate;
use crate::network::otlp::Streaming;
use crate::protocol::{Connection, Link, Server, Subscription, Woken};
use crate::sandbox::{News, Sandbox};
use crate::terminal::Terminal;
use crate::timeline::Claim;
use crate::wakeup::Wakeup;

/// How long the agent has to end by itself after chiton is told to end.
const GRACE: Duration = Duration::from_secs(3);
pub const START_FAILED: u8 = 125;

pub struct Session {
    pub gate: Arc<Gate>,
    pub wakeup: Wakeup,
    /// The agent's `TMPDIR`.
    pub temp: PathBuf,
    pub(super) terminal: Option<Terminal>,
    pub(super) sandbox: Sandbox,
    pub(super) signal: Arc<AtomicI32>,
    /// For the one subscriber.
    pub(super) news: Option<Receiver<()>>,
    /// When the session ends, whatever the agent does.
    pub(super) deadline: Option<Instant>,
    pub(super) streaming: Option<Streaming>,
    pub(super) _server: Server,
    pub(super) _claim: Arc<Claim>,
}

pub struct Ending {
    pub status: u8,
    pub problems: Vec<Error>,
    pub terminal: Option<Terminal>,
}

impl Session {
    /// Connects a client in this process, which gets the events after `seq`.
    pub fn link(&mut self, seq: u64) -> Result<Link> {
        let context = &self.gate.context;
        let subscription = Subscription {
            store: context.store.clone(),
            session: context.session.clone(),
            after: seq,
            news: self
                .news
                .take()
                .ok_or_else(|| Error::new("the session has a screen already"))?,
        };
        let gate = self.gate.clone();
        let on_enter = Arc::new(move || {
            gate.call_ends.close_bursts();
            // With no hook to say so, each line that the user sends begins a turn.
            if !gate.policy.has_hooks() || gate.context.hooks.are_silent() {
                gate.context.approvals.end_turn();
            }
        });
        Ok(Link::open(
            Arc::new(GateService(self.gate.clone())),
            self.wakeup.waker(),
            on_enter,
            subscription,
        ))
    }

    /// Signals the agent. If the signal means to end, the session ends soon whatever the agent does.
    fn pass_on(&mut self, signal: Signal) {
        self.sandbox.signal(signal);
        if signal != Signal::INT {
            self.deadline.get_or_insert(Instant::now() + GRACE);
        }
    }

    /// Ends every process, and closes the timeline.
    pub fn finish(mut self) -> Ending {
        let mut problems = Vec::new();
        let status = self.sandbox.finish().unwrap_or_else(|error| {
            let status = error.status.unwrap_or(START_FAILED);
            problems.push(error);
            status
        });
        log::debug!("the command ended with {status}");
        if let Some(terminal) = &mut self.terminal {
            problems.extend(terminal.finish().err());
        }
        problems.extend(self.gate.finish(status).err());
        if let Some(streaming) = self.streaming {
            problems.extend(streaming.finish());
        }
        Ending {
            status,
            problems,
            terminal: self.terminal,
        }
    }
}

impl Connection for Session {
    fn terminal(&self) -> Option<&Terminal> {
        self.terminal.as_ref()
    }

    /// Signals that were sent to chiton are passed on to the agent here.
    fn wait(&mut self, input: Option<BorrowedFd>, timeout: Option<Duration>) -> Woken {
        let left = self
            .deadline
            .map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let echo = input.and(self.terminal.as_ref().and_then(Terminal::echo_source));
        let sources: Vec<_> = [self.sandbox.line()]
            .into_iter()
            .chain(input)
            .chain(echo)
            .collect();
        let ready = self
            .wakeup
            .wait(&sources, timeout.into_iter().chain(left).min());
        let [has_input, has_echo] = [1, 2].map(|source| ready.get(source) == Some(&true));
        if has_echo && let Some(terminal) = &self.terminal {
            terminal.take_echo();
        }
        if let Some(signal) = Signal::from_named_raw(self.signal.swap(0, Ordering::SeqCst)) {
            self.pass_on(signal);
        }
        let news = self.sandbox.news();
        if news == News::Ended || left == Some(Duration::ZERO) {
            Woken::Ended
        } else if news == News::Stopped {
            Woken::Stopped
        } else if has_input {
            Woken::Input
        } else {
            Woken::Other
        }
    }

    fn rest(&self, input: Option<BorrowedFd>, time: Duration) {
        let sources = [self.sandbox.line()].into_iter().chain(input);
        let mut sources: Vec<_> = sources
            .map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN))
            .collect();
        let _ = rustix::event::poll(&mut sources, Timespec::try_from(time).ok().as_ref());
    }

    fn resume(&self) {
        if !self.gate.context.tree.is_frozen() {
            self.sandbox.resume();
        }
    }

    fn hang_up(&mut self) {
        self.pass_on(Signal::HUP);
    }
}

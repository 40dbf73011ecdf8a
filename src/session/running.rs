//! A session from its start to its end.

use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::Signal;

use super::commands::GateService;
use super::stage::{Request, Stage};
use crate::error::Error;
use crate::gate::Gate;
use crate::network::otlp::Streaming;
use crate::protocol::Server;
use crate::sandbox::{News, Sandbox};
use crate::sync::Waker;
use crate::terminal::Terminal;
use crate::timeline::Claim;
use crate::wakeup::Wakeup;

/// How long the agent has to end by itself after chiton is told to end.
const GRACE: Duration = Duration::from_secs(3);
pub const START_FAILED: u8 = 125;

pub struct Session {
    pub gate: Arc<Gate>,
    pub(super) wakeup: Wakeup,
    pub(super) service: Arc<GateService>,
    pub(super) terminal: Option<Arc<Terminal>>,
    pub(super) sandbox: Sandbox,
    pub(super) signal: Arc<AtomicI32>,
    /// For the `Host`, if it has a screen.
    pub(super) stage: Option<(Arc<Stage>, Receiver<Request>)>,
    /// What listens to the gate does so until these are dropped.
    pub(super) _listeners: Vec<Waker>,
    /// When the session ends, whatever the agent does.
    pub(super) deadline: Option<Instant>,
    pub(super) streaming: Option<Streaming>,
    pub(super) _server: Server,
    pub(super) _claim: Arc<Claim>,
}

pub struct Ending {
    pub status: u8,
    pub problems: Vec<Error>,
    pub terminal: Option<Arc<Terminal>>,
}

impl Session {
    /// Signals the agent. If the signal means to end, the session ends soon whatever the agent does.
    pub(super) fn pass_on(&mut self, signal: Signal) {
        self.sandbox.signal(signal);
        if signal != Signal::INT {
            self.deadline.get_or_insert(Instant::now() + GRACE);
        }
    }

    /// Ends every process, and closes the timeline.
    pub fn finish(self) -> Ending {
        let mut problems = Vec::new();
        let status = self.sandbox.finish().unwrap_or_else(|error| {
            let status = error.status.unwrap_or(START_FAILED);
            problems.push(error);
            status
        });
        log::debug!("the command ended with {status}");
        if let Some(terminal) = &self.terminal {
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

    /// Sleeps until there is news, or for a headless session an event. Signals that were sent to chiton are passed on
    /// to the agent here.
    pub fn wait(&mut self, timeout: Option<Duration>) -> News {
        let left = self
            .deadline
            .map(|deadline| deadline.saturating_duration_since(Instant::now()));
        self.wakeup.wait(
            &[self.sandbox.line()],
            timeout.into_iter().chain(left).min(),
        );
        if let Some(signal) = Signal::from_named_raw(self.signal.swap(0, Ordering::SeqCst)) {
            self.pass_on(signal);
        }
        if left == Some(Duration::ZERO) {
            return News::Ended;
        }
        self.sandbox.news()
    }

    /// Sleeps through events, unless the session ends.
    pub fn rest(&self, time: Duration) {
        let mut line = [PollFd::from_borrowed_fd(self.sandbox.line(), PollFlags::IN)];
        let _ = rustix::event::poll(&mut line, Timespec::try_from(time).ok().as_ref());
    }

    /// Lets the agent go on after it has stopped itself.
    pub(super) fn resume(&self) {
        if !self.gate.context.tree.is_frozen() {
            self.sandbox.resume();
        }
    }
}

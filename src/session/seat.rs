//! The session's side of one attached client: what its screen sees of the session.

use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

use super::commands::GateService;
use super::stage::{Parting, Request, Stage};
use crate::error::{Error, Result};
use crate::protocol::{Connection, Errand, FromClient, Line, Link, Subscription, ToClient, Woken};
use crate::sync::Waker;
use crate::terminal::Terminal;
use crate::timeline::Store;
use crate::wakeup::Wakeup;

pub struct Seat {
    pub(super) id: u64,
    pub(super) line: Line,
    pub(super) stage: Arc<Stage>,
    pub(super) service: Arc<GateService>,
    /// Why the screen must close, once it must.
    pub(super) parting: Option<Parting>,
    wakeup: Wakeup,
    wake: Waker,
}

impl Seat {
    pub(super) fn new(
        id: u64,
        line: Line,
        stage: Arc<Stage>,
        service: Arc<GateService>,
    ) -> Result<Self> {
        let wakeup = Wakeup::new()?;
        let wake = wakeup.waker();
        stage.news.add(&wake);
        stage.pictures.add(&wake);
        Ok(Self {
            id,
            line,
            stage,
            service,
            parting: None,
            wakeup,
            wake,
        })
    }

    /// Reads one message, which is None if it is of no concern to the screen.
    fn hear(&mut self) -> Option<FromClient> {
        match self.line.receive() {
            Ok(Some(FromClient::HungUp)) => self.parting = Some(Parting::HungUp),
            Ok(Some(FromClient::Detach)) => self.parting = Some(Parting::Detached),
            Err(_) => self.parting = Some(Parting::Killed),
            Ok(message) => return message,
        }
        None
    }

    fn must_close(&mut self) -> bool {
        if self.stage.is_over.load(SeqCst) {
            self.parting = Some(Parting::SessionEnded);
        }
        self.parting.is_some()
    }
}

impl Connection for Seat {
    fn store(&self) -> Arc<Store> {
        self.service.gate.context.store.clone()
    }

    fn temp(&self) -> PathBuf {
        self.stage.temp.clone()
    }

    fn link(&self, seq: u64) -> Link {
        let gate = self.service.gate.clone();
        let subscription = Subscription {
            store: self.store(),
            session: gate.context.session.clone(),
            after: seq,
            news: self.stage.news.clone(),
        };
        let on_enter = Arc::new(move || {
            gate.call_ends.close_bursts();
            // With no hook to say so, each line that the user sends begins a turn.
            if !gate.policy.has_hooks() || gate.context.hooks.are_silent() {
                gate.context.approvals.end_turn();
            }
        });
        Link::open(
            self.service.clone(),
            self.wake.clone(),
            on_enter,
            subscription,
        )
    }

    fn waker(&self) -> Waker {
        self.wake.clone()
    }

    fn terminal(&self) -> Arc<Terminal> {
        self.stage.terminal.clone()
    }

    fn wait(&mut self, input: BorrowedFd, timeout: Option<Duration>) -> Woken {
        if self.must_close() {
            return Woken::Ended;
        }
        let echo = self.stage.terminal.echo_source();
        let sources: Vec<_> = [self.line.fd(), input].into_iter().chain(echo).collect();
        let ready = self.wakeup.wait(&sources, timeout);
        let [has_message, has_input, has_echo] =
            [0, 1, 2].map(|source| ready.get(source) == Some(&true));
        if has_echo {
            self.stage.terminal.take_echo();
            if !self.is_alone() {
                self.stage.pictures.wake();
            }
        }
        // First, as the keys on the terminal of a client that has gone are its shell's.
        let message = if has_message { self.hear() } else { None };
        if self.must_close() {
            Woken::Ended
        } else if matches!(message, Some(FromClient::Resized)) {
            Woken::Resized
        } else if self.is_leading() && self.stage.has_stopped.swap(false, SeqCst) {
            Woken::Stopped
        } else if has_input {
            Woken::Input
        } else {
            Woken::Other
        }
    }

    fn rest(&self, input: BorrowedFd, time: Duration) {
        let mut sources =
            [self.line.fd(), input].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let _ = rustix::event::poll(&mut sources, Timespec::try_from(time).ok().as_ref());
    }

    fn resume(&self) {
        self.stage.request(Request::Resume);
    }

    fn end(&self) {
        self.stage.request(Request::End);
    }

    fn lend(&mut self, errand: Errand) -> Result<()> {
        let sent = self.line.send(&ToClient::Errand(
            self.service.gate.context.session.clone(),
            errand,
        ));
        sent.map_err(|_| Error::new("The client has gone."))?;
        while !self.must_close() {
            if self.wakeup.wait(&[self.line.fd()], None)[0]
                && let Some(FromClient::Back(problem)) = self.hear()
            {
                return problem.map_or(Ok(()), Err);
            }
            // Nobody can have pressed Ctrl+Z here.
            if self.is_leading() && self.stage.has_stopped.swap(false, SeqCst) {
                self.resume();
            }
        }
        Ok(())
    }

    fn lead(&self) {
        if self.stage.leader.swap(self.id, SeqCst) != self.id {
            self.stage.pictures.wake();
        }
    }

    fn is_leading(&self) -> bool {
        self.stage.leader.load(SeqCst) == self.id
    }

    fn is_alone(&self) -> bool {
        self.stage.seats.load(SeqCst) == 1
    }

    fn is_closed(&self) -> bool {
        self.parting.is_some()
    }
}

//! Runs a session that has a screen: clients come and go, and each gets a thread.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::commands::GateService;
use super::neighbours;
use super::running::{Ending, Session};
use super::seat::Seat;
use super::stage::{Parting, Request, Stage};
use crate::error::{Error, Result};
use crate::event::Control;
use crate::policy::OnHangup;
use crate::process::FrozenBy;
use crate::protocol::{Farewell, Line, ToClient, Tty};
use crate::sandbox::News;

const MAX_SEATS: usize = 16;
/// The seat of the command that launched the session.
const LAUNCHER: u64 = 1;
/// How long a session stays frozen after its terminal has hung up.
const FROZEN_TIME: Duration = Duration::from_secs(12 * 60 * 60);
const LOOK_AROUND_EVERY: Duration = Duration::from_secs(1);
const CHECK_STORE_EVERY: Duration = Duration::from_secs(60);
/// How long the end waits for a screen whose terminal takes no output, and then for its client.
const PATIENCE: Duration = Duration::from_secs(3);

/// Draws a screen on a terminal until it must close, or the user leaves.
pub type Show = Box<dyn FnOnce(&mut Seat) -> Result<Parting> + Send>;

/// A client whose terminal has come.
pub struct Client {
    pub pid: i32,
    /// Only to tell whether the terminal has hung up.
    pub terminal: OwnedFd,
    pub show: Show,
}

/// Sets up a screen for a terminal.
pub type Greeter = Arc<dyn Fn(Tty) -> Result<Client> + Send + Sync>;

pub struct Host {
    session: Session,
    stage: Arc<Stage>,
    requests: Receiver<Request>,
    greet: Greeter,
    seats: BTreeSet<u64>,
    latest_seat: u64,
    /// Set while it is frozen for want of a terminal.
    gives_up_at: Option<Instant>,
    /// Each screen's thread holds a sender.
    threads: (Sender<()>, Receiver<()>),
}

/// The clients that were attached at the end.
pub struct Audience {
    stage: Arc<Stage>,
    threads: Receiver<()>,
}

impl Audience {
    pub fn dismiss(self, farewell: Farewell) {
        self.stage.farewell.get_or_init(|| farewell);
        let _ = self.threads.recv_timeout(PATIENCE);
    }
}

impl Host {
    /// None for a headless session.
    pub fn new(mut session: Session, greet: Greeter) -> Option<Self> {
        let (stage, requests) = session.stage.take()?;
        Some(Self {
            session,
            stage,
            requests,
            greet,
            seats: BTreeSet::new(),
            latest_seat: LAUNCHER,
            gives_up_at: None,
            threads: channel(),
        })
    }

    pub fn run(mut self, launcher: Option<(Line, Client)>) -> (Ending, Audience) {
        if let Some((line, client)) = launcher {
            self.seat(LAUNCHER, line, Some(client));
        }
        loop {
            let pause = if self.seats.is_empty() {
                CHECK_STORE_EVERY
            } else {
                LOOK_AROUND_EVERY
            };
            let left = self
                .gives_up_at
                .map(|time| time.saturating_duration_since(Instant::now()));
            match self
                .session
                .wait(Some(left.map_or(pause, |left| left.min(pause))))
            {
                News::Ended => break,
                News::Stopped if self.seats.is_empty() => self.session.resume(),
                News::Stopped => {
                    self.stage.has_stopped.store(true, SeqCst);
                    self.stage.pictures.wake();
                }
                News::None => {}
            }
            while let Ok(request) = self.requests.try_recv() {
                self.serve(request);
            }
            self.look_around();
        }
        self.close_screens();
        let audience = Audience {
            stage: self.stage,
            threads: self.threads.1,
        };
        (self.session.finish(), audience)
    }

    fn serve(&mut self, request: Request) {
        match request {
            Request::Admit(line) if self.seats.len() < MAX_SEATS => {
                self.latest_seat += 1;
                self.seat(self.latest_seat, line, None);
                if self.gives_up_at.take().is_some() {
                    self.control(Control::Resume);
                }
                // It may be suspended, with the client on another terminal.
                self.session.resume();
            }
            Request::Admit(line) => {
                let full = Error::new(format!("{MAX_SEATS} terminals are attached already"));
                let _ = line.send(&ToClient::Ended(failure(full.hint("detach one of them"))));
            }
            Request::Resume => self.session.resume(),
            Request::End => self.session.pass_on(Signal::HUP),
            Request::Left { seat, parting } => self.part(seat, parting),
        }
    }

    fn part(&mut self, seat: u64, parting: Parting) {
        self.seats.remove(&seat);
        self.stage.seats.store(self.seats.len() as u64, SeqCst);
        if self.stage.leader.load(SeqCst) == seat {
            self.stage
                .leader
                .store(self.seats.last().copied().unwrap_or(0), SeqCst);
            self.stage.has_stopped.store(false, SeqCst);
            self.stage.terminal.emulator().back_to_end();
            // Its client may have been suspended with the agent.
            self.session.resume();
            self.stage.pictures.wake();
        }
        match parting {
            Parting::Killed if seat == LAUNCHER => self.kill(),
            Parting::Killed | Parting::HungUp if self.seats.is_empty() => self.hang_up(),
            _ => {}
        }
    }

    fn hang_up(&mut self) {
        match self.session.gate.policy.ui.on_hangup.unwrap_or_default() {
            OnHangup::Continue => {}
            OnHangup::End => self.session.pass_on(Signal::HUP),
            OnHangup::Freeze => {
                self.control(Control::Freeze);
                self.gives_up_at = Some(Instant::now() + frozen_time());
            }
        }
    }

    fn control(&self, action: Control) {
        // What cannot be stored now goes with the next commit.
        let _ = self.session.gate.context.control(action, FrozenBy::Hangup);
    }

    fn kill(&mut self) {
        self.control(Control::Kill);
        self.session.pass_on(Signal::KILL);
    }

    fn look_around(&mut self) {
        let context = &self.session.gate.context;
        // `chiton resume` lets it go on unwatched.
        if !context.tree.is_frozen_by(FrozenBy::Hangup) {
            self.gives_up_at = None;
        }
        if !self.seats.is_empty() {
            let asks = neighbours::asks_elsewhere(&context.store, &context.session);
            if self.session.service.asks_elsewhere.swap(asks, SeqCst) != asks {
                self.stage.pictures.wake();
            }
        } else if self.gives_up_at.take_if(|time| *time <= Instant::now()).is_some()
            // With its store deleted, nobody could ever attach to it or end it.
            || !context.store.run_folder().exists()
        {
            self.kill();
        }
    }

    fn seat(&mut self, id: u64, line: Line, client: Option<Client>) {
        self.seats.insert(id);
        self.stage.seats.store(self.seats.len() as u64, SeqCst);
        self.stage.leader.store(id, SeqCst);
        let (stage, service) = (self.stage.clone(), self.session.service.clone());
        let (greet, is_alive) = (self.greet.clone(), self.threads.0.clone());
        std::thread::spawn(move || {
            attend(id, line, client, &greet, &stage, service);
            drop(is_alive);
        });
    }

    /// Their commands are carried out before the timeline is closed.
    fn close_screens(&mut self) {
        self.stage.is_over.store(true, SeqCst);
        self.stage.pictures.wake();
        let deadline = Instant::now() + PATIENCE;
        while !self.seats.is_empty()
            && let Ok(request) = self
                .requests
                .recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            if let Request::Left { seat, .. } = request {
                self.seats.remove(&seat);
            }
        }
    }
}

fn frozen_time() -> Duration {
    let for_tests = std::env::var("CHITON_TEST_FROZEN_SECONDS")
        .ok()
        .filter(|_| cfg!(debug_assertions));
    for_tests
        .and_then(|seconds| seconds.parse().ok())
        .map_or(FROZEN_TIME, Duration::from_secs)
}

fn failure(error: Error) -> Farewell {
    Farewell {
        problems: vec![error],
        status: 1,
        ..Farewell::default()
    }
}

/// One client's thread, from its greeting to its last message.
fn attend(
    id: u64,
    line: Line,
    client: Option<Client>,
    greet: &Greeter,
    stage: &Arc<Stage>,
    service: Arc<GateService>,
) {
    let leave = |parting| stage.request(Request::Left { seat: id, parting });
    let session = service.gate.context.session.clone();
    let Ok(mut seat) = Seat::new(id, line, stage.clone(), service) else {
        return leave(Parting::HungUp);
    };
    let parting = show(&mut seat, client, greet);
    leave(*parting.as_ref().unwrap_or(&Parting::HungUp));
    // A client that has gone needs no telling.
    let _ = match parting {
        Ok(Parting::SessionEnded) => {
            let _ = seat.line.send(&ToClient::Ending);
            seat.line
                .send(&ToClient::Ended(stage.farewell.wait().clone()))
        }
        Ok(_) => seat.line.send(&ToClient::Detached(session)),
        Err(error) => {
            let hint = format!("the session is still there: `chiton attach {session}`");
            seat.line.send(&ToClient::Ended(failure(error.hint(hint))))
        }
    };
}

fn show(seat: &mut Seat, client: Option<Client>, greet: &Greeter) -> Result<Parting> {
    let client = match client {
        Some(client) => client,
        None => match seat.line.receive_tty() {
            Ok(tty) => greet(tty)?,
            Err(_) => return Ok(Parting::HungUp),
        },
    };
    seat.service.gate.network.servers.run_under(client.pid);
    let chosen = (client.show)(seat)?;
    Ok(match seat.parting.unwrap_or(chosen) {
        // A terminal that closes may kill its programs without a word.
        Parting::Killed if rustix::termios::tcgetattr(client.terminal.as_fd()).is_err() => {
            Parting::HungUp
        }
        parting => parting,
    })
}

//! What the screens of a session share with each other and with its main thread.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};

use crate::protocol::{Farewell, Line};
use crate::sync::{Waker, Wakers};
use crate::terminal::Terminal;

/// Why a screen has closed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Parting {
    Detached,
    HungUp,
    /// Its client died, while the terminal is still there.
    Killed,
    SessionEnded,
}

/// What the screens want of the session's main thread.
pub(super) enum Request {
    Admit(Line),
    Resume,
    End,
    Left { seat: u64, parting: Parting },
}

pub(super) struct Stage {
    pub terminal: Arc<Terminal>,
    /// Woken by events.
    pub news: Arc<Wakers>,
    /// Woken by whatever else changes what a screen shows.
    pub pictures: Arc<Wakers>,
    pub requests: Sender<Request>,
    pub wake_session: Waker,
    pub temp: PathBuf,
    /// The seat that was used last.
    pub leader: AtomicU64,
    pub seats: AtomicU64,
    /// The agent has stopped, and the leader has yet to hear of it.
    pub has_stopped: AtomicBool,
    pub is_over: AtomicBool,
    pub farewell: OnceLock<Farewell>,
}

impl Stage {
    pub fn request(&self, request: Request) {
        // The session may have ended meanwhile.
        let _ = self.requests.send(request);
        (self.wake_session)();
    }
}

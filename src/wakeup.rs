//! Lets one thread sleep until another thread, a signal or a descriptor has news.

use std::io::{Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

use crate::error::{Context, Result};
use crate::sync::Waker;

const STEP: &str = "cannot make a socket pair";

pub struct Wakeup {
    heard: UnixStream,
    bell: Arc<UnixStream>,
}

impl Wakeup {
    pub fn new() -> Result<Self> {
        let (heard, bell) = UnixStream::pair().context(STEP)?;
        heard
            .set_nonblocking(true)
            .and(bell.set_nonblocking(true))
            .context(STEP)?;
        Ok(Self {
            heard,
            bell: Arc::new(bell),
        })
    }

    pub fn waker(&self) -> Waker {
        let bell = self.bell.clone();
        // A full buffer wakes the sleeper just as well.
        Arc::new(move || drop((&*bell).write(&[0])))
    }

    pub fn on_signal(&self, signal: i32) -> Result<()> {
        let register = |bell| signal_hook::low_level::pipe::register(signal, bell);
        self.bell
            .try_clone()
            .and_then(register)
            .map(drop)
            .context("cannot handle signals")
    }

    /// Says which of `sources` can be read.
    pub fn wait(&self, sources: &[BorrowedFd], timeout: Option<Duration>) -> Vec<bool> {
        let mut polled: Vec<_> = sources
            .iter()
            .map(|source| PollFd::new(source, PollFlags::IN))
            .collect();
        polled.push(PollFd::new(&self.heard, PollFlags::IN));
        // An interruption is a wake-up too.
        let _ = rustix::event::poll(
            &mut polled,
            timeout
                .and_then(|timeout| Timespec::try_from(timeout).ok())
                .as_ref(),
        );
        let _ = (&self.heard).read(&mut [0; 4096]);
        polled[..sources.len()]
            .iter()
            .map(|source| !source.revents().is_empty())
            .collect()
    }
}

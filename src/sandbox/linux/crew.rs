//! The threads that take trapped calls.
//!
//! The kernel wakes every thread that waits for a call, so only one does. Any call may block, so a lookout
//! adds a thread whenever none is free for long.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};

use super::request::Reply;
use super::supervisor::Supervisor;

/// Each call that waits, for an answer or for a FIFO, holds a thread. Further calls queue in the kernel.
const MAX_THREADS: usize = 1024;
const LOOK_EVERY: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Crew {
    threads: AtomicUsize,
    receiving: AtomicUsize,
    taken: AtomicU64,
    /// Whether the lookout sleeps until the next call.
    is_asleep: AtomicBool,
}

impl Supervisor {
    /// The lookout's work, until no process is left.
    pub fn keep_staffed(self: Arc<Self>) {
        let crew = &self.crew;
        let mut taken = 0;
        while !self.queue().contains(PollFlags::HUP) {
            let is_still = std::mem::replace(&mut taken, crew.taken.load(SeqCst)) == taken;
            if crew.receiving.load(SeqCst) == 0
                && (is_still || self.queue().contains(PollFlags::IN))
            {
                self.add_thread();
            } else if is_still {
                crew.is_asleep.store(true, SeqCst);
                (crew.taken.load(SeqCst) == taken).then(std::thread::park);
            }
            std::thread::sleep(LOOK_EVERY);
        }
    }

    fn queue(&self) -> PollFlags {
        let mut source = [PollFd::new(&self.listener.0, PollFlags::IN)];
        let _ = rustix::event::poll(&mut source, Some(&Timespec::default()));
        source[0].revents()
    }

    fn add_thread(self: &Arc<Self>) {
        let supervisor = self.clone();
        let lookout = std::thread::current();
        let crew = &self.crew;
        crew.receiving.fetch_add(1, SeqCst);
        let has_room = crew.threads.fetch_add(1, SeqCst) < MAX_THREADS;
        if !has_room
            || std::thread::Builder::new()
                .spawn(move || supervisor.work(&lookout))
                .is_err()
        {
            crew.receiving.fetch_sub(1, SeqCst);
            crew.threads.fetch_sub(1, SeqCst);
        }
    }

    fn work(&self, lookout: &std::thread::Thread) {
        let crew = &self.crew;
        loop {
            let notice = match self.listener.receive() {
                Ok(notice) => notice,
                Err(_) if self.queue().contains(PollFlags::HUP) => break,
                Err(_) => continue,
            };
            crew.receiving.fetch_sub(1, SeqCst);
            crew.taken.fetch_add(1, SeqCst);
            if crew.is_asleep.swap(false, SeqCst) {
                lookout.unpark();
            }
            let reply = self.answer(notice);
            if let Some(errno) = reply
                .as_ref()
                .err()
                .filter(|errno| **errno != rustix::io::Errno::NOENT)
            {
                log::debug!(
                    "system call {} of task {}: {errno}",
                    notice.data.nr,
                    notice.pid
                );
            }
            // Before the reply, as the next call may come before this thread runs again.
            let is_needed = crew
                .receiving
                .compare_exchange(0, 1, SeqCst, SeqCst)
                .is_ok();
            Reply::send(reply, &self.listener, notice.id);
            if !is_needed {
                break;
            }
        }
        crew.threads.fetch_sub(1, SeqCst);
    }
}

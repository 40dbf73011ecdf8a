//! The way of input into the PTY. Whoever sends never waits for an agent that is not reading.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{SyncSender, sync_channel};

use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, Result};

/// How many reads of the user's input may wait for the agent.
const QUEUE: usize = 4096;

pub struct InputQueue {
    master: Arc<OwnedFd>,
    queue: SyncSender<Vec<u8>>,
    /// What has been queued, and is not yet written in full.
    queued: Arc<AtomicUsize>,
}

/// Repeats a call on a descriptor that does not block, until it need not wait.
pub fn when_ready<T>(
    master: &OwnedFd,
    wanted: PollFlags,
    mut call: impl FnMut() -> Result<T>,
) -> Result<T> {
    loop {
        match call() {
            Err(Errno::AGAIN | Errno::INTR) => {
                let mut source = [PollFd::new(master, wanted)];
                let _ = rustix::event::poll(&mut source, None);
                if source[0].revents() == PollFlags::HUP {
                    return call();
                }
            }
            result => return result,
        }
    }
}

impl InputQueue {
    /// `master` must not block.
    pub fn new(master: Arc<OwnedFd>) -> Self {
        let (queue, waiting) = sync_channel::<Vec<u8>>(QUEUE);
        let input = Self {
            master: master.clone(),
            queue,
            queued: Arc::default(),
        };
        let queued = input.queued.clone();
        std::thread::spawn(move || {
            for bytes in waiting {
                let mut rest = &bytes[..];
                while !rest.is_empty() {
                    rest = &rest[when_ready(&master, PollFlags::OUT, || {
                        rustix::io::write(&master, rest)
                    })?..];
                }
                queued.fetch_sub(1, SeqCst);
            }
            Result::Ok(())
        });
        input
    }

    /// False if the queue is full.
    pub fn send(&mut self, mut bytes: Vec<u8>) -> bool {
        // A key is spared the way through another thread.
        if !bytes.is_empty() && self.queued.load(SeqCst) == 0 {
            bytes.drain(..rustix::io::write(&self.master, &bytes).unwrap_or(0));
        }
        bytes.is_empty() || {
            self.queued.fetch_add(1, SeqCst);
            self.queue
                .try_send(bytes)
                .inspect_err(|_| _ = self.queued.fetch_sub(1, SeqCst))
                .is_ok()
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_key_never_overtakes_a_paste_that_waits_and_a_full_queue_refuses() {
        let (mut agent, master) = std::io::pipe().unwrap();
        rustix::io::ioctl_fionbio(&master, true).unwrap();
        let mut input = InputQueue::new(Arc::new(master.into()));
        let mut sent = vec![0; 1 << 20];
        let mut heard = vec![0; 1 << 16];
        assert!(input.send(sent.clone()));
        agent.read_exact(&mut heard).unwrap();
        sent.extend(
            (1..=u8::MAX)
                .cycle()
                .take(2 * QUEUE)
                .take_while(|key| input.send(vec![*key])),
        );
        assert!((QUEUE - 1..=QUEUE).contains(&(sent.len() - (1 << 20))));
        drop(input);
        agent.read_to_end(&mut heard).unwrap();
        assert!(heard == sent);
    }
}

//! Writes input to the PTY. The sender never blocks, even if the agent has stopped reading.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::{SyncSender, sync_channel};

use rustix::event::{PollFd, PollFlags};
use rustix::io::{Errno, Result};

/// How many reads of the user's input may wait for the agent.
const MAX_QUEUED: usize = 4096;

pub struct InputQueue {
    master: Arc<OwnedFd>,
    queue: SyncSender<Vec<u8>>,
    /// How many entries are queued or partly written.
    queued: Arc<AtomicUsize>,
}

/// Makes a blocking call out of one on a non-blocking descriptor, by polling between tries.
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

fn write_all(master: &OwnedFd, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        let written = when_ready(master, PollFlags::OUT, || rustix::io::write(master, bytes))?;
        bytes = &bytes[written..];
    }
    Ok(())
}

impl InputQueue {
    /// `master` must not block.
    pub fn new(master: Arc<OwnedFd>) -> Self {
        let (queue, waiting) = sync_channel::<Vec<u8>>(MAX_QUEUED);
        let queued = Arc::new(AtomicUsize::new(0));
        let input = Self {
            master: master.clone(),
            queue,
            queued: queued.clone(),
        };
        std::thread::spawn(move || {
            for bytes in waiting {
                if write_all(&master, &bytes).is_err() {
                    return;
                }
                queued.fetch_sub(1, SeqCst);
            }
        });
        input
    }

    /// False if the queue is full.
    pub fn send(&mut self, mut bytes: Vec<u8>) -> bool {
        // With nothing queued, a key is written at once. That saves waking the other thread.
        if !bytes.is_empty() && self.queued.load(SeqCst) == 0 {
            let written = rustix::io::write(&self.master, &bytes).unwrap_or(0);
            bytes.drain(..written);
        }
        if bytes.is_empty() {
            return true;
        }
        self.queued.fetch_add(1, SeqCst);
        let is_queued = self.queue.try_send(bytes).is_ok();
        if !is_queued {
            self.queued.fetch_sub(1, SeqCst);
        }
        is_queued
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
                .take(2 * MAX_QUEUED)
                .take_while(|key| input.send(vec![*key])),
        );
        assert!((MAX_QUEUED - 1..=MAX_QUEUED).contains(&(sent.len() - (1 << 20))));
        drop(input);
        agent.read_to_end(&mut heard).unwrap();
        assert!(heard == sent);
    }
}

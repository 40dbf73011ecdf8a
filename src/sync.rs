//! Small helpers for the threads of a session.

use std::sync::mpsc::{Receiver, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// Tells whoever shows the session that there is something new. Never blocks.
pub type Waker = Arc<dyn Fn() + Send + Sync>;

/// Wakes any number of listeners, each for as long as it keeps its waker.
#[derive(Default)]
pub struct Wakers(Mutex<Vec<Weak<dyn Fn() + Send + Sync>>>);

impl Wakers {
    pub fn add(&self, waker: &Waker) {
        let mut all = lock(&self.0);
        all.retain(|old| old.strong_count() > 0);
        all.push(Arc::downgrade(waker));
    }

    /// A channel that has a message after each wake-up, until the waker is dropped.
    pub fn subscribe(&self) -> (Waker, Receiver<()>) {
        let (sender, receiver) = sync_channel(1);
        // A message that is waiting already says the same.
        let waker: Waker = Arc::new(move || _ = sender.try_send(()));
        self.add(&waker);
        (waker, receiver)
    }

    pub fn wake(&self) {
        for waker in lock(&self.0).iter().filter_map(Weak::upgrade) {
            waker();
        }
    }

    pub fn as_one(self: &Arc<Self>) -> Waker {
        let all = self.clone();
        Arc::new(move || all.wake())
    }
}

pub fn random<const BYTES: usize>() -> std::io::Result<[u8; BYTES]> {
    let made = ring::rand::generate(&ring::rand::SystemRandom::new());
    made.map(|random| random.expose())
        .map_err(|_| std::io::Error::other("the system gives no random numbers"))
}

/// A panic on any thread ends the process, so a poisoned lock is only ever seen on the way out.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Says whether the asker still wants an answer.
pub type Waiting<'a> = &'a (dyn Fn() -> bool + Sync);

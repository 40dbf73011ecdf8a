//! Small helpers for the threads of a session.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Tells whoever shows the session that there is something new. Never blocks.
pub type Waker = Arc<dyn Fn() + Send + Sync>;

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

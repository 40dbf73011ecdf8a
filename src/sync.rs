//! Small helpers for the threads of a session.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

/// Tells whoever shows the session that there is something new. Never blocks.
pub type Waker = Arc<dyn Fn() + Send + Sync>;

/// A panic on any thread ends the process, so a poisoned lock is only ever seen on the way out.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! The thread that indexes a running session's log, in batches, while the agent goes on.

use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::Store;
use super::log::Log;
use crate::error::{Error, Result};
use crate::sync::{Waker, lock};

/// Events gather for this long after a batch.
const PAUSE: Duration = Duration::from_millis(25);
const RETRY_AFTER: Duration = Duration::from_millis(100);
const SYNC_EVERY: Duration = Duration::from_millis(500);

/// Its thread ends when this is dropped.
pub struct Indexer {
    news: SyncSender<()>,
    failure: Arc<Mutex<Option<Error>>>,
}

struct Worker {
    store: Arc<Store>,
    log: Arc<Log>,
    wake: Waker,
    failure: Arc<Mutex<Option<Error>>>,
}

impl Indexer {
    /// `wake` is called after each batch.
    pub fn start(store: Arc<Store>, log: Arc<Log>, wake: Waker) -> Self {
        let (news, notified) = sync_channel(1);
        let failure = Arc::<Mutex<_>>::default();
        let worker = Worker {
            store,
            log,
            wake,
            failure: failure.clone(),
        };
        std::thread::spawn(move || worker.run(&notified));
        Self { news, failure }
    }

    pub fn notify(&self) {
        // A message that is waiting already says the same.
        let _ = self.news.try_send(());
    }

    /// Fails while the database refuses events, as nobody could then see or undo them. A lock is no refusal.
    pub fn check(&self) -> Result<()> {
        lock(&self.failure).clone().map_or(Ok(()), Err)
    }
}

impl Worker {
    fn run(&self, notified: &Receiver<()>) {
        let mut synced = Instant::now();
        loop {
            let is_done = self.index();
            if self.log.wants_sync() && synced.elapsed() >= SYNC_EVERY {
                // The content is on the disk already. If this fails, a power cut can cost only the record.
                let _ = self.log.sync();
                let _ = self.store.sync();
                synced = Instant::now();
            }
            std::thread::sleep(PAUSE);
            let is_over = if is_done && !self.log.wants_sync() {
                notified.recv().is_err()
            } else {
                notified.recv_timeout(RETRY_AFTER) == Err(RecvTimeoutError::Disconnected)
            };
            if is_over {
                return;
            }
        }
    }

    /// False if it must be tried again.
    fn index(&self) -> bool {
        let indexed = self.store.index_unless_busy(&self.log.session);
        *lock(&self.failure) = indexed.as_ref().err().cloned();
        (self.wake)();
        indexed.unwrap_or(false)
    }
}

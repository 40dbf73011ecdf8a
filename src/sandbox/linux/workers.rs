//! The pool of threads that receive and answer trapped calls.
//!
//! The kernel wakes every thread that waits for a call, so the pool keeps only one waiting. Any call
//! may block, on an ask for example, so a monitor thread adds a worker whenever none is free.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::thread::Thread;
use std::time::Duration;

use rustix::io::Errno;

use super::caller::Reply;
use super::dispatch;

use super::supervisor::Supervisor;

/// Each call that waits, for an answer or for a FIFO, holds a worker. Further calls queue in the kernel.
const MAX_WORKERS: usize = 1024;
const MONITOR_INTERVAL: Duration = Duration::from_millis(1);

pub struct WorkerPool {
    supervisor: Supervisor,
    workers: AtomicUsize,
    /// Workers that wait for a call, or are about to.
    idle_workers: AtomicUsize,
    calls_received: AtomicU64,
    /// Set while the monitor sleeps until the next call.
    monitor_is_parked: AtomicBool,
}

impl WorkerPool {
    /// Answers calls in the background until no sandboxed process is left.
    pub fn start(supervisor: Supervisor) {
        let pool = Arc::new(Self {
            supervisor,
            workers: AtomicUsize::new(0),
            idle_workers: AtomicUsize::new(0),
            calls_received: AtomicU64::new(0),
            monitor_is_parked: AtomicBool::new(false),
        });
        std::thread::spawn(move || pool.monitor());
    }

    fn monitor(self: Arc<Self>) {
        let mut last_count = 0;
        while !self.supervisor.listener.has_no_process() {
            let count = self.calls_received.load(SeqCst);
            let is_quiet = count == last_count;
            last_count = count;
            if self.idle_workers.load(SeqCst) == 0
                && (is_quiet || self.supervisor.listener.has_queued_call())
            {
                self.add_worker();
            } else if is_quiet {
                self.monitor_is_parked.store(true, SeqCst);
                // A call that came before the flag was set will not wake us.
                if self.calls_received.load(SeqCst) == count {
                    std::thread::park();
                }
            }
            std::thread::sleep(MONITOR_INTERVAL);
        }
    }

    /// Only the monitor calls this.
    fn add_worker(self: &Arc<Self>) {
        let pool = self.clone();
        let monitor = std::thread::current();
        self.idle_workers.fetch_add(1, SeqCst);
        let has_room = self.workers.fetch_add(1, SeqCst) < MAX_WORKERS;
        let has_started = has_room
            && std::thread::Builder::new()
                .spawn(move || pool.work(&monitor))
                .is_ok();
        if !has_started {
            self.idle_workers.fetch_sub(1, SeqCst);
            self.workers.fetch_sub(1, SeqCst);
        }
    }

    /// Answers calls until another worker is found idle, which makes this one spare.
    fn work(&self, monitor: &Thread) {
        let listener = &self.supervisor.listener;
        loop {
            let notice = match listener.receive() {
                Ok(notice) => notice,
                Err(_) if self.supervisor.listener.has_no_process() => break,
                Err(_) => continue,
            };
            self.idle_workers.fetch_sub(1, SeqCst);
            self.calls_received.fetch_add(1, SeqCst);
            if self.monitor_is_parked.swap(false, SeqCst) {
                monitor.unpark();
            }
            let reply = dispatch::answer(&self.supervisor, notice);
            if let Err(errno) = &reply
                && *errno != Errno::NOENT
            {
                log::debug!(
                    "system call {} of task {}: {errno}",
                    notice.data.nr,
                    notice.pid
                );
            }
            // Counted as idle before the reply, as the next call may come before this thread runs again.
            let is_needed = self
                .idle_workers
                .compare_exchange(0, 1, SeqCst, SeqCst)
                .is_ok();
            Reply::send(reply, listener, notice.id);
            if !is_needed {
                break;
            }
        }
        self.workers.fetch_sub(1, SeqCst);
    }
}

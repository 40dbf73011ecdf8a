//! A client in the session's own process. Commands and the store's events go by threads of their own, so
//! nothing that the client calls here waits for the store or a guard.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::Duration;

use super::attach::{Errand, Line};
use super::message::{Command, Reply, RequestId, Status, Update};
use crate::error::{Error, Result};
use crate::event::SessionId;
use crate::sync::{Waker, Wakers};
use crate::terminal::Terminal;
use crate::timeline::Store;

const MAX_QUEUED_COMMANDS: usize = 64;
const MAX_QUEUED_UPDATES: usize = 64;
const MAX_EVENTS_IN_UPDATE: usize = 1000;

/// The session's side of the protocol.
pub trait Service: Send + Sync {
    /// May wait for the store.
    fn execute(&self, command: Command) -> Result<Reply>;
    /// Never waits for the store.
    fn status(&self) -> Status;
    /// The way in for a client that brings a terminal. An error if the session has no screen.
    fn door(&self) -> Result<Box<dyn FnOnce(Line)>>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Woken {
    Ended,
    Input,
    /// The agent has stopped, as on Ctrl+Z, and waits for `resume`.
    Stopped,
    /// The user's terminal has another size.
    Resized,
    Other,
}

/// The agent's terminal and its life, as the screen needs them. None of this waits for the store.
pub trait Connection {
    /// For commands, and the events after `seq`.
    fn link(&self, seq: u64) -> Link;
    /// Only for the content of files, and for earlier sessions.
    fn store(&self) -> Arc<Store>;
    /// The agent's `TMPDIR`, for images that are pasted.
    fn temp(&self) -> std::path::PathBuf;
    /// Ends a `wait`.
    fn waker(&self) -> Waker;
    /// It holds the agent's picture, and takes its keys.
    fn terminal(&self) -> Arc<Terminal>;
    /// Sleeps until there is an update, a new picture, or `input`.
    fn wait(&mut self, input: BorrowedFd, timeout: Option<Duration>) -> Woken;
    /// Sleeps through updates and pictures, unless `input` can be read or the client has news.
    fn rest(&self, input: BorrowedFd, time: Duration);
    fn resume(&self);
    /// Ends the session. The agent hears what it would of a closed terminal.
    fn end(&self);
    /// Has the client do something with its terminal, and waits until it is done.
    fn lend(&mut self, errand: Errand) -> Result<()>;
    /// Of several screens, the one that was used last gives the agent its size, and gets its bell.
    fn lead(&self);
    fn is_leading(&self) -> bool;
    fn is_alone(&self) -> bool;
    /// Whether the terminal is no longer the screen's to draw on.
    fn is_closed(&self) -> bool;
}

/// Dropping it waits for the commands that have been sent.
pub struct Link {
    service: Arc<dyn Service>,
    commands: Option<SyncSender<(RequestId, Command)>>,
    updates: Option<Receiver<Update>>,
    worker: Option<JoinHandle<()>>,
    sent: u64,
    status: Option<Status>,
    on_enter: Waker,
    /// Dropping it ends the subscription.
    _subscribed: Waker,
}

impl Link {
    /// `wake` is called for each update, and `on_enter` by `note_enter`.
    pub fn open(
        service: Arc<dyn Service>,
        wake: Waker,
        on_enter: Waker,
        subscription: Subscription,
    ) -> Self {
        let (commands, queued) = sync_channel(MAX_QUEUED_COMMANDS);
        let (sender, updates) = sync_channel(MAX_QUEUED_UPDATES);
        let outbox = Outbox { sender, wake };
        let events = outbox.clone();
        let (subscribed, news) = subscription.news.subscribe();
        std::thread::spawn(move || subscription.feed(&news, &events));
        let executor = service.clone();
        let worker = std::thread::spawn(move || {
            for (id, command) in queued {
                outbox.send(Update::Reply(id, executor.execute(command)));
            }
        });
        Self {
            service,
            commands: Some(commands),
            updates: Some(updates),
            worker: Some(worker),
            sent: 0,
            status: None,
            on_enter,
            _subscribed: subscribed,
        }
    }

    /// Commands are carried out in order, and each gets an `Update::Reply`.
    pub fn send(&mut self, command: Command) -> Result<RequestId> {
        self.sent += 1;
        let id = RequestId(self.sent);
        let commands = self.commands.as_ref();
        if commands.is_none_or(|commands| commands.try_send((id, command)).is_err()) {
            return Err(Error::new("The session is busy. Try again in a moment."));
        }
        Ok(id)
    }

    /// The user is about to send Enter to the agent. This takes effect at once, ahead of any command.
    pub fn note_enter(&self) {
        (self.on_enter)();
    }

    /// All that has come since the last call. A new status comes first, and is no older than any reply.
    pub fn updates(&mut self) -> Vec<Update> {
        let queued = self.updates.iter().flat_map(Receiver::try_iter);
        let mut updates: Vec<Update> = queued.take(2 * MAX_QUEUED_UPDATES).collect();
        let status = self.service.status();
        if self.status.as_ref() != Some(&status) {
            self.status = Some(status.clone());
            updates.insert(0, Update::Status(status));
        }
        updates
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.commands = None;
        self.updates = None;
        if let Some(worker) = self.worker.take() {
            // A panic on that thread has ended the process already.
            let _ = worker.join();
        }
    }
}

#[derive(Clone)]
struct Outbox {
    sender: SyncSender<Update>,
    wake: Waker,
}

impl Outbox {
    /// False once the client has gone.
    fn send(&self, update: Update) -> bool {
        let is_sent = self.sender.send(update).is_ok();
        (self.wake)();
        is_sent
    }
}

/// A session's events from a given point on.
pub struct Subscription {
    pub store: Arc<Store>,
    pub session: SessionId,
    /// The `seq` of the last event that the client has.
    pub after: u64,
    /// Woken whenever the session has stored events.
    pub news: Arc<Wakers>,
}

impl Subscription {
    fn feed(mut self, news: &Receiver<()>, outbox: &Outbox) {
        loop {
            let mut batch = Vec::new();
            let read = self.store.each_event(&self.session, self.after, |event| {
                self.after = event.seq;
                batch.push(event);
                if batch.len() == MAX_EVENTS_IN_UPDATE {
                    outbox.send(Update::Events(Ok(std::mem::take(&mut batch))));
                }
            });
            let is_news = read.is_err() || !batch.is_empty();
            if is_news && !outbox.send(Update::Events(read.map(|()| batch))) {
                return;
            }
            if news.recv().is_err() {
                return;
            }
        }
    }
}

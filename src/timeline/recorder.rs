//! The one way of a running session's events into the store.
//!
//! `note` queues an event, and never waits for the disk. `commit` stores all that has been noted.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::Store;
use crate::error::{Error, Result};
use crate::event::text::count;
use crate::event::{Access, Action, Body, CallId, Decider, Decision, Finding, Reason, SessionId};
use crate::seen::Seen;
use crate::sync::{Waiting, Waker, lock};

const RETRY_AFTER: Duration = Duration::from_millis(100);

type Batch = Vec<(Option<CallId>, Body)>;

pub struct Recorder {
    store: Arc<Store>,
    session: SessionId,
    wake: Waker,
    queue: Mutex<Queue>,
    /// What has left the queue, and is not yet in the store. This lock is held while the store is written.
    unwritten: Mutex<Batch>,
    /// Why the store takes no events just now.
    trouble: Mutex<Option<String>>,
}

#[derive(Default)]
struct Queue {
    events: Batch,
    /// The `call` events that wait for the first other event of their call.
    call_events: HashMap<CallId, Body>,
    seen: Seen,
    is_closed: bool,
}

impl Recorder {
    pub fn new(store: Arc<Store>, session: SessionId, wake: Waker) -> Self {
        Self {
            store,
            session,
            wake,
            queue: Mutex::default(),
            unwritten: Mutex::default(),
            trouble: Mutex::default(),
        }
    }

    /// A shell opens a redirect before it runs the command, so a call is named as late as possible: `event`
    /// is stored just before the call's first other event.
    pub fn begin_call(&self, call: CallId, event: Body) {
        lock(&self.queue).call_events.insert(call, event);
    }

    /// Replaces what `begin_call` was given, unless that has gone out.
    pub fn rename_call(&self, call: CallId, event: Body) {
        if let Some(waiting) = lock(&self.queue).call_events.get_mut(&call) {
            *waiting = event;
        }
    }

    pub fn note(&self, call: Option<CallId>, body: Body) {
        if let Body::Decision(Decision {
            action: Action::Deny,
            reason,
            access,
            ..
        }) = &body
        {
            log::debug!("denied {access:?} of {call:?}: {reason}");
        }
        let mut queue = lock(&self.queue);
        if queue.is_closed {
            return;
        }
        if let Some(event) = call.and_then(|call| queue.call_events.remove(&call)) {
            queue.events.push((call, event));
        }
        queue.events.push((call, body));
    }

    /// Notes a decision that no person made.
    pub fn note_ruling(
        &self,
        call: Option<CallId>,
        action: Action,
        reason: &Reason,
        access: Option<Access>,
    ) {
        self.note(
            call,
            Body::Decision(Decision::new(action, Decider::Rule, reason, access)),
        );
    }

    /// A program that keeps trying is recorded once.
    pub fn note_refusal(&self, call: Option<CallId>, access: Access, reason: &Reason) {
        if self.is_first((call, &access)) {
            self.note_ruling(call, Action::Deny, reason, Some(access));
        }
    }

    /// The same finding is recorded once in a session.
    pub fn note_finding_once(&self, call: Option<CallId>, finding: Finding) {
        if self.is_first((finding.to_string(), &finding.evidence)) {
            self.note(call, Body::Finding(finding));
        }
    }

    /// Whether this is the first time that anybody has asked about `key`.
    pub fn is_first(&self, key: impl Hash) -> bool {
        lock(&self.queue).seen.is_new(key)
    }

    pub fn queued(&self) -> usize {
        lock(&self.queue).events.len()
    }

    /// What cannot be stored stays, and is tried again by the next commit.
    pub fn commit(&self) -> Result<()> {
        let mut batch = lock(&self.unwritten);
        batch.append(&mut std::mem::take(&mut lock(&self.queue).events));
        if batch.is_empty() {
            return Ok(());
        }
        if let Err(error) = self.store.append(&self.session, &batch) {
            log::debug!("cannot store events: {}", error.cause);
            self.set_trouble(Some(error.cause.clone()));
            return Err(error);
        }
        log::debug!("stored {}", count(batch.len(), "event"));
        self.set_trouble(None);
        *batch = Batch::new();
        (self.wake)();
        Ok(())
    }

    pub fn record(&self, call: Option<CallId>, body: Body) -> Result<()> {
        self.note(call, body);
        self.commit()
    }

    /// For an event whose effect is yet to come.
    pub fn record_patiently(
        &self,
        call: Option<CallId>,
        body: Body,
        waiting: Waiting,
    ) -> Result<()> {
        self.note(call, body);
        self.commit_patiently(waiting)
    }

    /// Tries to commit until that works, or the asker stops waiting.
    pub fn commit_patiently(&self, waiting: Waiting) -> Result<()> {
        while let Err(error) = self.commit() {
            self.back_off(error, waiting)?;
        }
        Ok(())
    }

    /// Lets a moment pass after the store has failed. Returns the error once the asker stops waiting.
    pub fn back_off(&self, error: Error, waiting: Waiting) -> Result<()> {
        self.set_trouble(Some(error.cause.clone()));
        std::thread::sleep(RETRY_AFTER);
        if waiting() { Ok(()) } else { Err(error) }
    }

    pub fn trouble(&self) -> Option<String> {
        lock(&self.trouble).clone()
    }

    pub fn set_trouble(&self, trouble: Option<String>) {
        let before = std::mem::replace(&mut *lock(&self.trouble), trouble.clone());
        if before != trouble {
            (self.wake)();
        }
    }

    /// Records the session's end. Whatever is noted later is dropped.
    pub fn close(&self, status: u8) -> Result<()> {
        // Under one lock, so that no other thread's event lands after the end.
        let mut queue = lock(&self.queue);
        if !queue.is_closed {
            queue.events.push((None, Body::End { status }));
            queue.is_closed = true;
        }
        drop(queue);
        self.commit()
    }
}

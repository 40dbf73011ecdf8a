//! The one way of a running session's events into the store.
//!
//! `note` queues an event, and never waits for the disk. `commit` appends all that has been noted to the
//! session's log. The indexer's thread takes it from there to the database.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use jiff::Timestamp;

use super::Store;
use super::indexer::Indexer;
use super::log::{EventText, Log, Record};
use crate::error::{Context, Error, Result};
use crate::event::{Access, Action, Body, CallId, Decider, Decision, Finding, Reason};
use crate::seen::Seen;
use crate::sync::{Waiting, Waker, lock};

const RETRY_AFTER: Duration = Duration::from_millis(100);
/// Further news is dropped until some is taken. It is all in the log.
const MAX_NEWS: usize = 100_000;

pub struct Recorder {
    store: Arc<Store>,
    pub log: Arc<Log>,
    indexer: Indexer,
    wake: Waker,
    queue: Mutex<Queue>,
    /// Held from the queue to the log, so that events keep their order. None unless `keep_news` was called.
    news: Mutex<Option<Vec<EventText>>>,
    /// Why the log takes no events just now.
    trouble: Mutex<Option<String>>,
}

#[derive(Default)]
struct Queue {
    events: Vec<(Timestamp, Option<CallId>, Body)>,
    /// The `call` events that wait for the first other event of their call.
    call_events: HashMap<CallId, Body>,
    seen: Seen,
    is_closed: bool,
}

impl Recorder {
    pub fn start(store: Arc<Store>, log: Arc<Log>, wake: Waker) -> Self {
        Self {
            indexer: Indexer::start(store.clone(), log.clone(), wake.clone()),
            store,
            log,
            wake,
            queue: Mutex::default(),
            news: Mutex::default(),
            trouble: Mutex::default(),
        }
    }

    /// From now on, the events that are about no single file or program also wait for `take_news`.
    pub fn keep_news(&self) {
        lock(&self.news).get_or_insert_default();
    }

    /// These need not be indexed yet, so a locked database does not hold them up.
    pub fn take_news(&self) -> Vec<(Option<CallId>, Body)> {
        let news = lock(&self.news).as_mut().map(std::mem::take);
        let parse = |event: EventText| Some((event.call, serde_json::from_str(&event.json).ok()?));
        news.into_iter().flatten().filter_map(parse).collect()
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
        let time = Timestamp::now();
        if let Some(event) = call.and_then(|call| queue.call_events.remove(&call)) {
            queue.events.push((time, call, event));
        }
        queue.events.push((time, call, body));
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

    /// What the log does not take stays, and is tried again by the next commit.
    pub fn commit(&self) -> Result<()> {
        let mut news = lock(&self.news);
        let events = std::mem::take(&mut lock(&self.queue).events);
        let has_events = !events.is_empty();
        let mut has_news = false;
        for (time, call, body) in events {
            let event = EventText::new(time, call, &body).context("cannot record an event")?;
            let is_news = !matches!(body, Body::Read { .. } | Body::Write(_) | Body::Exec { .. });
            if let Some(news) = news
                .as_mut()
                .filter(|news| is_news && news.len() < MAX_NEWS)
            {
                has_news |= news.is_empty();
                news.push(event.clone());
            }
            self.log.add(&Record::Event(event));
        }
        let flushed = self.log.flush();
        drop(news);
        let had_trouble = self.set_trouble(flushed.as_ref().err().map(|error| error.cause.clone()));
        if has_events || had_trouble {
            self.indexer.notify();
        }
        if has_news {
            (self.wake)();
        }
        flushed?;
        self.indexer.check()
    }

    /// Commits, and waits until the database has it all. Nothing that the agent waits for may call this.
    pub fn index(&self) -> Result<()> {
        self.commit()?;
        self.store.index(&self.log.session)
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

    /// Why no effect may go ahead just now.
    pub fn trouble(&self) -> Option<String> {
        let trouble = lock(&self.trouble).clone();
        trouble.or_else(|| self.indexer.check().err().map(|error| error.cause))
    }

    /// True if that changes it.
    pub fn set_trouble(&self, trouble: Option<String>) -> bool {
        let before = std::mem::replace(&mut *lock(&self.trouble), trouble.clone());
        if before != trouble {
            log::debug!("trouble with the log: {trouble:?}");
            (self.wake)();
        }
        before != trouble
    }

    /// Records the session's end, and indexes and deletes its log. Whatever is noted later is dropped.
    pub fn close(&self, status: u8) -> Result<()> {
        // Under one lock, so that no other thread's event lands after the end.
        let mut queue = lock(&self.queue);
        if !queue.is_closed {
            let end = (Timestamp::now(), None, Body::End { status });
            queue.events.push(end);
            queue.is_closed = true;
        }
        drop(queue);
        self.commit()?;
        self.store.finish_log(&self.log.session)
    }
}

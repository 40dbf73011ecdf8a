//! The way of events into the store. An effect that cannot be recorded waits.

use std::sync::MutexGuard;

use super::{Gate, Refusal, State, TICK, Waiting};
use crate::error::Result;
use crate::event::text::count;
use crate::event::{Body, CallId};
use crate::sync::lock;

pub(super) type Batch = Vec<(Option<CallId>, Body)>;

impl Gate {
    /// Adds the backlog to what an earlier attempt left.
    fn take_backlog(&self, state: &mut State) -> MutexGuard<'_, Batch> {
        let mut unwritten = lock(&self.unwritten);
        unwritten.extend(
            std::mem::take(&mut state.backlog)
                .into_iter()
                .filter(|_| !state.ended),
        );
        unwritten
    }

    /// What cannot be written stays, and is tried again.
    fn write(&self, batch: &mut Batch) -> Result<()> {
        if !batch.is_empty() {
            let appended = self.store.append(&self.session, batch);
            if let Ok(()) = &appended {
                log::debug!("stored {}", count(batch.len(), "event"));
            }
            if let Some(error) = &appended.as_ref().err() {
                log::debug!("cannot store events: {}", error.cause);
            }
            self.set_trouble(appended.as_ref().err().map(|error| error.cause.clone()));
            appended?;
            *batch = Batch::new();
            (self.wake)();
        }
        Ok(())
    }

    /// Writes the backlog to the store.
    pub(super) fn commit(&self, state: &mut State) -> Result<()> {
        self.write(&mut self.take_backlog(state))
    }

    /// The same, while the agent's reads go on.
    pub(super) fn commit_aside(&self) -> Result<()> {
        let mut batch = self.take_backlog(&mut self.state());
        self.write(&mut batch)
    }

    pub fn record(&self, call: Option<CallId>, body: Body) -> Result<()> {
        let mut state = self.state();
        state.note(call, body);
        self.commit(&mut state)
    }

    pub(super) fn set_trouble(&self, trouble: Option<String>) {
        let has_changed = std::mem::replace(&mut *lock(&self.trouble), trouble.clone()) != trouble;
        if has_changed {
            (self.wake)();
        }
    }

    pub fn trouble(&self) -> Option<String> {
        lock(&self.trouble).clone()
    }

    /// Lets a moment pass before an effect that could not be recorded is tried again.
    pub(super) fn await_store(&self, cause: String, waiting: Waiting) -> Result<(), Refusal> {
        self.set_trouble(Some(cause.clone()));
        std::thread::sleep(TICK);
        waiting().then_some(()).ok_or(Refusal::Denied(cause))
    }

    /// Returns once all that has been noted is in the store.
    pub(super) fn await_record<'a>(
        &'a self,
        mut state: MutexGuard<'a, State>,
        waiting: Waiting,
    ) -> Result<(), Refusal> {
        while let Err(error) = self.commit(&mut state) {
            drop(state);
            self.await_store(error.cause, waiting)?;
            state = self.state();
        }
        Ok(())
    }

    /// For an event whose effect is yet to come.
    pub fn record_first(
        &self,
        call: Option<CallId>,
        body: Body,
        waiting: Waiting,
    ) -> Result<(), Refusal> {
        let mut state = self.state();
        state.note(call, body);
        self.await_record(state, waiting)
    }
}

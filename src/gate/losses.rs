//! Says when a call has destroyed work of the user's. Git is asked in the background, so the agent does not wait.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::context::Context;
use crate::changes::Folds;
use crate::changes::loss::{self, Ledger, Suspects};
use crate::event::{Body, CallId, Change};
use crate::sync::lock;

const MAX_PATHS_IN_EVENT: usize = 1000;

pub struct Losses {
    context: Arc<Context>,
    ledger: Mutex<Ledger>,
    due: Mutex<Vec<(CallId, Suspects)>>,
    /// Held while `due` is worked off, so that a second caller returns only when that is done.
    reporting: Mutex<()>,
}

impl Losses {
    pub fn new(context: Arc<Context>) -> Self {
        let folds = Folds::new(&context.policy.places.workspace, &context.policy.folding);
        Self {
            context,
            ledger: Mutex::new(Ledger::new(folds)),
            due: Mutex::default(),
            reporting: Mutex::default(),
        }
    }

    pub fn will_edit(&self, call: CallId, path: &Path) {
        lock(&self.ledger).will_edit(call, path);
    }

    pub fn note(&self, call: CallId, change: &Change) {
        lock(&self.ledger).note(call, change);
    }

    /// All that the call has done so far is recorded, and can be judged as a whole.
    pub fn close(&self, call: CallId) {
        let suspects = lock(&self.ledger).close(call);
        lock(&self.due).extend(suspects.map(|suspects| (call, suspects)));
    }

    /// The same for the calls that have written nothing for this long: those that are over, or with `open_too` all.
    pub fn close_quiet(&self, time: Duration, open_too: bool) {
        let quiet = lock(&self.ledger).quiet_calls(time);
        for call in quiet {
            if open_too || !self.context.calls.is_open(call) {
                self.close(call);
            }
        }
    }

    /// Notes the losses of the calls that have been closed.
    pub fn report(&self) {
        let Context {
            policy,
            store,
            recorder,
            ..
        } = &*self.context;
        let _one_at_a_time = lock(&self.reporting);
        let due = std::mem::take(&mut *lock(&self.due));
        for (call, suspects) in due {
            let git = policy.host_program("git".as_ref());
            let lost = loss::lost(&suspects, &store.blobs, git.as_deref());
            lock(&self.ledger).note_losses(&suspects, &lost);
            for paths in lost.chunks(MAX_PATHS_IN_EVENT) {
                let paths = paths.iter().map(Into::into).collect();
                recorder.note(Some(call), Body::Loss { paths });
            }
        }
    }
}

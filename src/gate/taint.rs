//! The secrets that the session has read. After one, a send to an allowed host asks after all.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use crate::event::Access;
use crate::sync::lock;

#[derive(Default)]
pub struct Taint {
    state: Mutex<State>,
    epoch: AtomicU64,
}

#[derive(Default)]
struct State {
    secrets: Vec<PathBuf>,
    /// Where the user has let it send since the latest secret.
    cleared: HashSet<Access>,
}

impl Taint {
    pub fn secret_was_read(&self, path: &Path) {
        let mut state = lock(&self.state);
        if !state.secrets.iter().any(|known| known == path) {
            state.secrets.push(path.into());
            state.cleared.clear();
            self.advance_epoch();
        }
    }

    /// Goes up with each new cause for caution. An open connection from an earlier epoch is checked again.
    pub fn epoch(&self) -> u64 {
        self.epoch.load(SeqCst)
    }

    pub fn advance_epoch(&self) {
        self.epoch.fetch_add(1, SeqCst);
    }

    /// Oldest first. Empty if the user has cleared this destination since the latest.
    pub fn secrets_toward(&self, destination: &Access) -> Vec<PathBuf> {
        let state = lock(&self.state);
        if state.cleared.contains(destination) {
            Vec::new()
        } else {
            state.secrets.clone()
        }
    }

    /// The user said yes, knowing of this many secrets.
    pub fn clear(&self, destination: Access, secrets_known: usize) {
        let mut state = lock(&self.state);
        if secrets_known == state.secrets.len() {
            state.cleared.insert(destination);
        }
    }
}

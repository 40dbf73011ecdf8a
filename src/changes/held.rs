//! New content that was read when its file was closed, and is stored later, while the agent goes on.
//!
//! Nothing depends on it until its event is recorded: after a crash, it is read from the disk again.

use std::sync::{Arc, Mutex, Weak};

use crate::event::{BlobId, FileState, Stamp};
use crate::policy::StoreLimits;
use crate::sync::lock;
use crate::timeline::Blobs;

/// Beyond these, content is stored at once.
const MAX_FILE_BYTES: u64 = 256 << 10;
const MAX_QUEUED_BYTES: u64 = 4 << 20;
const MAX_QUEUED_FILES: usize = 1024;

enum Stage {
    Waiting(Vec<u8>),
    Stored,
    Failed(String),
}

pub struct Held {
    id: BlobId,
    stage: Mutex<Stage>,
    /// Of the file as it was read.
    stamp: Stamp,
    budget: u64,
}

impl Held {
    /// Stores the content, unless that was done already. The error is the state to record instead.
    pub fn store(&self, blobs: &Blobs) -> Result<(), FileState> {
        let mut stage = lock(&self.stage);
        if let Stage::Waiting(content) = &*stage {
            let stored = blobs.put_hashed(&self.id, content, self.budget);
            *stage = match stored {
                Ok(()) => Stage::Stored,
                Err(error) => Stage::Failed(error.to_string()),
            };
        }
        match &*stage {
            Stage::Failed(why) => Err(FileState::NotKept {
                why: why.clone(),
                stamp: Some(self.stamp.clone()),
                identity: None,
            }),
            _ => Ok(()),
        }
    }
}

/// What is overwritten or deleted while it waits here is never stored.
#[derive(Default)]
pub struct HeldQueue {
    waiting: Vec<Weak<Held>>,
    bytes: u64,
}

impl HeldQueue {
    pub fn has_room_for(&self, size: u64) -> bool {
        size <= MAX_FILE_BYTES
            && self.bytes + size <= MAX_QUEUED_BYTES
            && self.waiting.len() < MAX_QUEUED_FILES
    }

    pub fn hold(
        &mut self,
        id: BlobId,
        content: Vec<u8>,
        stamp: Stamp,
        limits: StoreLimits,
    ) -> Arc<Held> {
        self.bytes += content.len() as u64;
        let held = Arc::new(Held {
            id,
            stage: Mutex::new(Stage::Waiting(content)),
            stamp,
            budget: limits.max_size.0,
        });
        self.waiting.push(Arc::downgrade(&held));
        held
    }

    pub fn store_all(self, blobs: &Blobs) {
        // The journal meets a failure again when it makes the event.
        for held in self.waiting.iter().filter_map(Weak::upgrade) {
            let _ = held.store(blobs);
        }
    }
}

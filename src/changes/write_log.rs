//! The journal's notes in a session's log, from which a crash is recovered.
//!
//! The log has each path's old state. These notes say how far the agent had got with it, so that what the
//! user changed is not taken for the agent's. The last for a path counts.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::tally::Tally;
use crate::event::{CallId, FilePath, FileState};
use crate::os::FileId;
use crate::timeline::{LogRecord, UnderWay};

/// What an operation does to one path.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Effect {
    /// It is made, opened for writing or truncated.
    Rewritten,
    Metadata,
    /// Something else is there now.
    Replaced,
    MovedFrom(FilePath),
    Removed,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Note {
    pub path: FilePath,
    /// What chiton is in the middle of doing to it.
    pub pending: Option<Effect>,
    pub progress: WriteState,
    /// Whether somebody outside may have written it too.
    pub is_shared: bool,
    /// Earlier writes that were recorded while another process may have had the file open. They count as
    /// shared if this one does.
    pub doubted: Vec<(CallId, FilePath)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum WriteState {
    /// What the agent has made of it. Content may not be stored yet.
    Left(FileState),
    /// The agent can write to it at any time.
    Open {
        call: Option<CallId>,
        before: FileState,
        file: FileId,
        mode: u32,
        watch: Option<i32>,
        tally: Tally,
    },
}

impl Note {
    /// The last state that is known to be the agent's.
    pub fn state(&self) -> &FileState {
        match &self.progress {
            WriteState::Left(state) | WriteState::Open { before: state, .. } => state,
        }
    }
}

impl From<Note> for LogRecord {
    fn from(note: Note) -> Self {
        // Only writing can fail, and this is memory.
        Self::Note(serde_json::to_vec(&note).unwrap_or_default())
    }
}

pub fn latest(under_way: &UnderWay) -> BTreeMap<FilePath, Note> {
    let mut latest = BTreeMap::new();
    for json in &under_way.notes {
        if let Ok(note) = serde_json::from_slice::<Note>(json) {
            latest.insert(note.path.clone(), note);
        }
    }
    latest
}

//! A session's notes on the writes that have no event yet, from which a crash is recovered.
//!
//! The store has each path's old state. These notes say how far the agent had got with it, so that what the
//! user changed is not taken for the agent's. A note is one line of JSON, and the last for a path counts.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::tally::Tally;
use crate::event::{CallId, FilePath, FileState};
use crate::os::FileId;

/// The log is written afresh once it has grown by this much, and has doubled.
const SLACK_BYTES: u64 = 256 << 10;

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

pub struct WriteLog {
    path: PathBuf,
    file: File,
    bytes: u64,
    bytes_when_fresh: u64,
}

impl WriteLog {
    pub fn create(path: PathBuf) -> io::Result<Self> {
        let file = File::options().append(true).create(true).open(&path)?;
        Ok(Self {
            path,
            file,
            bytes: 0,
            bytes_when_fresh: 0,
        })
    }

    /// A note that a full disk refuses makes recovery less sure, which is no reason to refuse the write.
    pub fn add(&mut self, note: &Note) {
        let line = line(note);
        self.bytes += line.len() as u64;
        let _ = self.file.write_all(&line);
    }

    /// The log's modification time is the last moment at which the session is known to have been watching.
    pub fn touch(&self) {
        let _ = self.file.set_modified(SystemTime::now());
    }

    pub fn is_long(&self) -> bool {
        self.bytes > 2 * self.bytes_when_fresh + SLACK_BYTES
    }

    pub fn replace(&mut self, notes: impl Iterator<Item = Note>) -> io::Result<()> {
        let mut draft = tempfile::Builder::new()
            .append(true)
            .tempfile_in(self.path.parent().unwrap_or(&self.path))?;
        let lines: Vec<u8> = notes.flat_map(|note| line(&note)).collect();
        draft.write_all(&lines)?;
        self.file = draft.persist(&self.path)?;
        self.bytes = lines.len() as u64;
        self.bytes_when_fresh = lines.len() as u64;
        Ok(())
    }
}

/// The line break comes first, so that a torn note does not spoil the next.
fn line(note: &Note) -> Vec<u8> {
    let mut line = vec![b'\n'];
    // Only writing can fail, and this is memory.
    let _ = serde_json::to_writer(&mut line, note);
    line
}

pub fn read(path: &Path) -> BTreeMap<FilePath, Note> {
    let lines = std::fs::read(path).unwrap_or_default();
    let notes = lines
        .split(|byte| *byte == b'\n')
        .filter_map(|line| serde_json::from_slice::<Note>(line).ok());
    let mut latest = BTreeMap::new();
    for note in notes {
        latest.insert(note.path.clone(), note);
    }
    latest
}

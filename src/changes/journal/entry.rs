//! One write that has no event yet, and what becomes of it.

use std::io;
use std::path::Path;
use std::time::Instant;

use super::open_files::OpenFiles;
use crate::changes::capture::{ContentMode, Snapshot};
use crate::changes::held::HeldQueue;
use crate::changes::write_log::{Effect, Note, WriteState};
use crate::error::Error;
use crate::event::{CallId, Change, FilePath, FileState};
use crate::timeline::{LogRecord, OpenWrite};

pub(super) const UNVERSIONED: &str = "it is unversioned";

/// How surely a path's old content must be kept.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    /// No write goes ahead unless the old content is stored.
    Always,
    /// The same, for a name that was found free, and that the operation takes only if it still is.
    Nothing,
    /// As `Always`, and on the disk too, as the write destroys the only other copy.
    Synced,
    /// The file is about to be deleted by `move_to_store`, which is what stores it.
    ByMove,
    /// The user accepted that the old content may be lost.
    IfPossible,
    Never,
}

pub enum Record {
    Write(Option<CallId>, Change),
    /// What this call has written to the path so far may hold the user's bytes too.
    Shared(CallId, FilePath),
}

/// Why a path's old state could not be saved.
#[derive(Debug)]
pub enum SaveError {
    /// The timeline takes no records just now, so no write may go ahead.
    Timeline(Error),
    /// The content could not be read or stored. The user may let the write go ahead without it.
    Content(io::Error),
}

impl From<io::Error> for SaveError {
    fn from(error: io::Error) -> Self {
        Self::Content(error)
    }
}

impl std::fmt::Display for SaveError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Timeline(error) => f.write_str(&error.cause),
            Self::Content(error) => error.fmt(f),
        }
    }
}

/// One call's change to one path, until it becomes an event.
pub(super) struct PendingWrite {
    pub call: Option<CallId>,
    pub keep: Keep,
    pub before: FileState,
    /// As the agent left it. While the file is open, this is out of date.
    pub after: Snapshot,
    /// False until an operation on it has gone ahead.
    pub is_touched: bool,
    /// What chiton is in the middle of doing to it.
    pub pending: Option<Effect>,
    /// Whether `before` is in the log as an open write, and whether it would outlast a power cut.
    pub is_listed: bool,
    pub is_synced: bool,
    /// These two are taken over from the `OpenFile` when the file is closed.
    pub is_shared: bool,
    pub doubted: Vec<(CallId, FilePath)>,
    /// Before this, it is not read again.
    pub rests_until: Option<Instant>,
    pub began: Instant,
}

impl PendingWrite {
    pub fn new(call: Option<CallId>, keep: Keep, before: Snapshot) -> Self {
        Self {
            call,
            keep,
            before: before.state.clone(),
            after: before,
            is_touched: false,
            pending: None,
            is_listed: false,
            is_synced: false,
            is_shared: false,
            doubted: Vec::new(),
            rests_until: None,
            began: Instant::now(),
        }
    }

    pub fn open_write(&self, path: &Path) -> LogRecord {
        LogRecord::OpenWrite(OpenWrite {
            path: path.into(),
            call: self.call,
            before: self.before.clone(),
        })
    }

    pub fn content<'a>(&self, unstored: &'a mut HeldQueue) -> ContentMode<'a> {
        if self.keep == Keep::Never {
            ContentMode::Skip(UNVERSIONED)
        } else {
            ContentMode::Hold(unstored)
        }
    }

    pub fn note(&self, path: &Path, open: &OpenFiles) -> Note {
        let (progress, is_shared, doubted) =
            match open.at(path).and_then(|id| Some((id, open.get(id)?))) {
                Some((id, file)) => {
                    let progress = WriteState::Open {
                        call: self.call,
                        before: self.before.clone(),
                        file: id,
                        mode: file.mode,
                        watch: file.watch,
                        tally: file.tally.clone(),
                    };
                    (progress, file.is_shared, &file.doubted)
                }
                None => (
                    WriteState::Left(self.after.state.clone()),
                    self.is_shared,
                    &self.doubted,
                ),
            };
        Note {
            path: path.into(),
            pending: self.pending.clone(),
            progress,
            is_shared,
            doubted: doubted.clone(),
        }
    }
}

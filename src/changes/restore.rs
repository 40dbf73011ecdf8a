//! Writes a set of changes: all of it or none, even across a crash.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use rustix::fs::Access;
use serde::{Deserialize, Serialize};

use super::restorer::Restorer;
use super::{locked, planned};
use crate::error::{Context, Error, Result};
use crate::event::{Body, CallId, Change, FilePath, SessionId};
use crate::os::{self, Probe, link_to};
use crate::progress::Progress;
use crate::timeline::{Blobs, Store};

#[derive(Serialize, Deserialize)]
pub struct Restoration {
    /// From what is on disk to what will be, in path order. Both contents are in the store.
    /// The store keeps them in parts. Up to format 2, it kept them here.
    #[serde(default, skip_serializing)]
    pub changes: Vec<Change>,
    /// What is recorded once they are written, unless there is an `undo`.
    pub events: Vec<(Option<CallId>, Body)>,
    #[serde(default)]
    pub undo: Option<UndoEvent>,
    #[serde(default)]
    pub began: Option<jiff::Timestamp>,
}

/// An undo or a redo. It gets the changes only as it is recorded, so that they are held once.
#[derive(Serialize, Deserialize)]
pub struct UndoEvent {
    pub body: Body,
    /// The path that the session's events use, and where that folder is now.
    pub workspace: FilePath,
    pub location: FilePath,
}

impl Restoration {
    pub fn new(changes: Vec<Change>, events: Vec<(Option<CallId>, Body)>) -> Self {
        Self {
            changes,
            events,
            undo: None,
            began: Some(jiff::Timestamp::now()),
        }
    }

    /// The one that a crash has interrupted.
    pub fn unfinished(store: &Store, session: &SessionId) -> Result<Option<Self>> {
        let Some((mut restoration, changes)) = store.restores().unfinished::<Self>(session)? else {
            return Ok(None);
        };
        if restoration.changes.is_empty() {
            restoration.changes = changes;
        }
        Ok(Some(restoration))
    }

    /// Returns the changes.
    pub fn carry_out(
        self,
        store: &Store,
        session: &SessionId,
        probe: Probe,
        progress: Progress,
    ) -> Result<Vec<Change>> {
        let nothing_changed = |error: Error| {
            error.hint("nothing was changed; fix that, or pick other files with --path")
        };
        self.check(&store.blobs, progress)
            .map_err(nothing_changed)?;
        // After a power cut, either side may be needed: to finish the restore, or to take it back.
        let contents = self
            .changes
            .iter()
            .flat_map(|change| [change.before.blob(), change.after.blob()]);
        let synced = store.blobs.sync_all(&contents.flatten().collect());
        synced
            .context("cannot save what would be overwritten")
            .map_err(nothing_changed)?;
        let noted = progress.over("noting the changes", &self.changes);
        store.restores().begin(session, &self, noted)?;
        let restorer = Restorer::new(&store.blobs, session)
            .stopping_for_writers(probe)
            .reporting(progress);
        let written = restorer.write_all(&self.changes);
        self.conclude(written, store, session, progress)
    }

    /// Records it if it was written, and otherwise takes it back.
    pub(super) fn conclude(
        mut self,
        written: Result<()>,
        store: &Store,
        session: &SessionId,
        progress: Progress,
    ) -> Result<Vec<Change>> {
        let Err(error) = written.and_then(|()| self.record(store, session, progress)) else {
            return Ok(self.changes);
        };
        for change in &mut self.changes {
            change.reverse();
        }
        let taken_back = Restorer::new(&store.blobs, session)
            .reporting(progress)
            .write_the_rest(&self.changes)
            .and_then(|()| store.restores().end(session, &[]));
        let hint = match taken_back {
            Ok(()) => "nothing was changed; fix that and try again".into(),
            Err(second) => format!(
                "it is half done ({}); fix that, and `chiton log` finishes it",
                second.cause
            ),
        };
        Err(error.hint(hint))
    }

    fn record(&self, store: &Store, session: &SessionId, progress: Progress) -> Result<()> {
        let Some(undo) = &self.undo else {
            return store.restores().end(session, &self.events);
        };
        let changes = progress.over("recording it", &self.changes).map(|change| {
            let mut change = change.clone();
            if undo.location != undo.workspace {
                change.relocate(&undo.location, &undo.workspace);
            }
            change
        });
        store.restores().end_with(session, &undo.body, changes)
    }

    fn check(&self, blobs: &Blobs, progress: Progress) -> Result<()> {
        let mut folders = BTreeSet::<&Path>::new();
        for change in progress.over("checking the saved content", &self.changes) {
            if let Some(blob) = change.after.blob() {
                blobs.copy(blob, io::sink())?;
            }
            if !(change.before.is_folder() && change.after.is_folder()) {
                folders.extend(change.path.parent());
            }
        }
        folders.retain(|folder| planned::find(&self.changes, folder).is_none());
        for folder in folders {
            let writable = locked::open_beneath(folder, os::HANDLE)
                .and_then(|folder| rustix::fs::access(link_to(&folder), Access::WRITE_OK));
            writable.context(format_args!("cannot write in {}", folder.display()))?;
        }
        Ok(())
    }
}

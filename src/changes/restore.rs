//! Writes a set of changes: all of it or none, even across a crash.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use rustix::fs::Access;
use serde::{Deserialize, Serialize};

use super::locked;
use super::restorer::Restorer;
use crate::error::{Context, Error, Result};
use crate::event::{Body, CallId, Change, SessionId};
use crate::os::{self, Probe, link_to};
use crate::timeline::{Blobs, Store};

#[derive(Serialize, Deserialize)]
pub struct Restoration {
    /// From what is on disk to what will be, in path order. Both contents are in the store.
    pub changes: Vec<Change>,
    /// What is recorded once they are written.
    pub events: Vec<(Option<CallId>, Body)>,
    #[serde(default)]
    pub began: Option<jiff::Timestamp>,
}

impl Restoration {
    pub fn new(changes: Vec<Change>, events: Vec<(Option<CallId>, Body)>) -> Self {
        Self {
            changes,
            events,
            began: Some(jiff::Timestamp::now()),
        }
    }

    pub fn carry_out(&self, store: &Store, session: &SessionId, probe: Probe) -> Result<()> {
        let nothing_changed = |error: Error| {
            error.hint("nothing was changed; fix that, or pick other files with --path")
        };
        self.check(&store.blobs).map_err(nothing_changed)?;
        // After a power cut, either side may be needed: to finish the restore, or to take it back.
        let contents = self
            .changes
            .iter()
            .flat_map(|change| [change.before.blob(), change.after.blob()]);
        let synced = store.blobs.sync_all(&contents.flatten().collect());
        synced
            .context("cannot save what would be overwritten")
            .map_err(nothing_changed)?;
        store.restores().begin(session, self)?;
        let restorer = Restorer::new(&store.blobs, session).stopping_for_writers(probe);
        self.conclude(restorer.write_all(&self.changes), store, session)
    }

    /// Records it if it was written, and otherwise takes it back.
    pub(super) fn conclude(
        &self,
        written: Result<()>,
        store: &Store,
        session: &SessionId,
    ) -> Result<()> {
        let Err(error) = written.and_then(|()| store.restores().end(session, &self.events)) else {
            return Ok(());
        };
        let back: Vec<_> = self.changes.iter().map(Change::reversed).collect();
        let taken_back = Restorer::new(&store.blobs, session)
            .write_the_rest(&back)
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

    fn check(&self, blobs: &Blobs) -> Result<()> {
        let contents = self.changes.iter().filter_map(|change| change.after.blob());
        for blob in contents {
            blobs.copy(blob, io::sink())?;
        }
        let own_folders: BTreeSet<&Path> =
            self.changes.iter().map(|change| &*change.path).collect();
        let named = self
            .changes
            .iter()
            .filter(|change| !(change.before.is_folder() && change.after.is_folder()));
        let folders: BTreeSet<&Path> = named.filter_map(|change| change.path.parent()).collect();
        for folder in folders.difference(&own_folders) {
            let writable = locked::open_beneath(folder, os::HANDLE)
                .and_then(|folder| rustix::fs::access(link_to(&folder), Access::WRITE_OK));
            writable.context(format_args!("cannot write in {}", folder.display()))?;
        }
        Ok(())
    }
}

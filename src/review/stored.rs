//! A review whose writes stay in the store, and are read when they are needed. So its memory does not grow with them.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;

use super::{Call, Review, Write};
use crate::changes::{ByPath, FileCounts, Listing};
use crate::error::Result;
use crate::event::{Body, CallId, Change, FilePath, SessionId};
use crate::progress::Progress;
use crate::timeline::{Blobs, Note, SessionInfo, Store};

const READING: &str = "reading the session";

pub struct StoredReview<'a> {
    /// Its calls have no writes until `sum_up_calls`.
    pub review: Review,
    pub(super) progress: Progress<'a>,
    store: &'a Store,
    session: &'a SessionId,
}

impl<'a> StoredReview<'a> {
    /// What a running session records later is left out, also by the other methods.
    pub fn load(
        store: &'a Store,
        session: &'a SessionId,
        workspace: &Path,
        progress: Progress<'a>,
    ) -> Result<Self> {
        let last = store.length(session)?;
        let mut review = Review::of(workspace, []);
        store.streams(session).each_but_writes(last, |event| {
            progress.report(READING, event.seq, last);
            review.add(&event);
        })?;
        review.last_seq = last;
        Ok(Self {
            review,
            progress,
            store,
            session,
        })
    }

    pub(super) fn blobs(&self) -> &Blobs {
        &self.store.blobs
    }

    fn each_write(&self, call: CallId, mut take: impl FnMut(Write)) -> Result<()> {
        let last = self.review.last_seq;
        self.store.streams(self.session).each_write(call, |event| {
            self.progress.report(READING, event.seq, last);
            if let Body::Write(change) = event.body
                && event.seq <= last
            {
                take(Write {
                    seq: event.seq,
                    time: event.time,
                    change: Arc::new(change),
                    is_source: true,
                });
            }
        })
    }

    /// Gives each call its status and its list of files.
    pub fn sum_up_calls(&mut self) -> Result<()> {
        for id in self.review.calls.keys().copied().collect::<Vec<_>>() {
            let (writes, listing) = self.sum_up(&self.review.calls[&id])?;
            if let Some(call) = self.review.calls.get_mut(&id) {
                call.writes = writes;
                call.listing = Some(listing);
            }
        }
        Ok(())
    }

    /// Of the writes it keeps the first, the first that is not undone, and the shared ones.
    fn sum_up(&self, call: &Call) -> Result<(Vec<Write>, Listing)> {
        let mut kept = Vec::new();
        let mut is_undone = true;
        let changes = self.writes_of(&[call.id], |write| {
            let is_first_standing =
                is_undone && !self.review.counts_as_undone(write.seq, &write.change);
            is_undone &= !is_first_standing;
            if kept.is_empty() || is_first_standing || call.is_shared(write) {
                kept.push(write.clone());
            }
        })?;
        let listing = Listing::of(|| changes.net(self.progress), &self.review.folds);
        changes.finish()?;
        Ok((kept, listing))
    }

    /// All of these calls' writes, undone or not. `notice` sees each.
    pub fn writes_of(&self, calls: &[CallId], mut notice: impl FnMut(&Write)) -> Result<ByPath> {
        ByPath::collect(self.store, |push| {
            for call in calls {
                self.each_write(*call, |write| {
                    notice(&write);
                    push(write.seq, Arc::unwrap_or_clone(write.change));
                })?;
            }
            Ok(())
        })
    }

    /// What the agent changed and has not been undone.
    pub fn standing_writes(&self) -> Result<ByPath> {
        // An undo of hunks counts only for a file that has a standing write.
        let mut of_hunks = HashMap::<&FilePath, Vec<&Write>>::new();
        for write in &self.review.hunk_writes {
            of_hunks.entry(&write.change.path).or_default().push(write);
        }
        ByPath::collect(self.store, |push| {
            for call in self.review.calls.keys() {
                self.each_write(*call, |write| {
                    if !self.review.stands(&write) {
                        return;
                    }
                    for hunks in of_hunks.remove(&write.change.path).unwrap_or_default() {
                        push(hunks.seq, (*hunks.change).clone());
                    }
                    push(write.seq, Arc::unwrap_or_clone(write.change));
                })?;
            }
            Ok(())
        })
    }

    /// How many files the standing writes change.
    pub fn changed_files(&self) -> Result<FileCounts> {
        let changes = self.standing_writes()?;
        let files = Listing::of(|| changes.net(self.progress), &self.review.folds).file_counts();
        changes.finish().map(|()| files)
    }

    /// The same for any session, remembered for as long as it has no further event.
    pub fn count_files(store: &Store, info: &SessionInfo) -> Result<FileCounts> {
        let notes = store.side_files();
        let length = store.length(&info.id)?;
        if let Some((counted_at, counts)) =
            notes.note::<(u64, FileCounts)>(&info.id, Note::FileCounts)
            && counted_at == length
        {
            return Ok(counts);
        }
        if !store.has_writes(&info.id)? {
            return Ok(FileCounts::default());
        }
        let stored = StoredReview::load(store, &info.id, &info.workspace, Progress::NONE)?;
        let counts = stored.changed_files()?;
        // On a full disk they are counted again next time.
        let _ = notes.save_note(&info.id, Note::FileCounts, &(length, counts));
        Ok(counts)
    }

    /// The first source files that a session has changed.
    pub fn source_files(store: &Store, info: &SessionInfo) -> Result<BTreeSet<FilePath>> {
        const MAX_FILES: usize = 10_000;
        let stored = StoredReview::load(store, &info.id, &info.workspace, Progress::NONE)?;
        let changes = stored.standing_writes()?;
        let is_source = |change: &Change| {
            !change.before.is_folder()
                && !change.after.is_folder()
                && change.git_folder().is_none()
                && stored.review.folds.of(change).is_none()
        };
        let source = changes.net(Progress::NONE).filter(is_source);
        let files = source.take(MAX_FILES).map(|change| change.path).collect();
        changes.finish().map(|()| files)
    }

    /// The files whose standing writes may hold the user's bytes too: of some calls, or of all.
    pub fn shared_files(&self, only: Option<&[CallId]>) -> Result<BTreeSet<FilePath>> {
        let mut files = BTreeSet::new();
        for call in self.review.calls.values() {
            if call.shared.is_empty() || only.is_some_and(|only| !only.contains(&call.id)) {
                continue;
            }
            self.each_write(call.id, |write| {
                if call.is_shared(&write) && self.review.stands(&write) {
                    files.insert(write.change.path.clone());
                }
            })?;
        }
        Ok(files)
    }
}

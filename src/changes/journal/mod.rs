//! Saves a path's old state before the agent writes, and its new state once the writing is done.
//!
//! For one operation the gate calls `take_earlier` and `save` on each path, lets it go ahead, and then calls
//! `changed`, or else `abandon`. `flush` turns the entries into records.

mod descriptors;
mod open_files;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use self::open_files::OpenFiles;
use super::capture::{Camera, Content, Snapshot, Version};
use super::git;
use super::held::Queue;
use super::links::LinkFinder;
use super::write_log::{Effect, Note, Progress, WriteLog};
use crate::error::{Context, Result};
use crate::event::{CallId, Change, FilePath, FileState, SessionId};
use crate::os::{Probe, Watches};
use crate::policy::StoreLimits;
use crate::timeline::{OpenWrite, Store};

/// Lock files and drafts are gone again by this age, and leave no event.
const FLEETING: Duration = Duration::from_millis(100);
const UNVERSIONED: &str = "it is unversioned";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    /// No write goes ahead unless the old content is stored.
    Always,
    /// The same, and on the disk too, as the write destroys the only other copy.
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

struct Entry {
    call: Option<CallId>,
    keep: Keep,
    before: FileState,
    /// As the agent left it. While the file is open, this is out of date.
    after: Snapshot,
    /// False until an operation on it has gone ahead.
    is_touched: bool,
    /// What chiton is in the middle of doing to it.
    pending: Option<Effect>,
    /// Whether `before` is in the store's list of open writes, and whether it would outlast a power cut.
    is_listed: bool,
    is_synced: bool,
    /// As in `OpenFile`, from when it is no longer open.
    is_shared: bool,
    doubted: Vec<(CallId, FilePath)>,
    /// Before this, it is not read again.
    rests_until: Option<Instant>,
    began: Instant,
}

impl Entry {
    fn new(call: Option<CallId>, keep: Keep, before: Snapshot) -> Self {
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

    fn content<'a>(&self, unstored: &'a mut Queue) -> Content<'a> {
        if self.keep == Keep::Never {
            Content::Skip(UNVERSIONED)
        } else {
            Content::Hold(unstored)
        }
    }
}

pub struct Journal {
    store: Arc<Store>,
    session: SessionId,
    limits: StoreLimits,
    pub links: Arc<LinkFinder>,
    workspace: PathBuf,
    /// By the bytes of each path, which compare far quicker than its parts.
    entries: BTreeMap<OsString, Entry>,
    unstored: Queue,
    open: OpenFiles,
    log: WriteLog,
}

impl Journal {
    /// How `save` fails when it is the timeline that takes nothing.
    pub const UNRECORDED: io::ErrorKind = io::ErrorKind::ResourceBusy;

    pub fn new(
        store: Arc<Store>,
        session: SessionId,
        workspace: &Path,
        limits: StoreLimits,
        probe: Probe,
    ) -> Result<Self> {
        let log = WriteLog::create(store.recovery_files(&session).write_log);
        Ok(Self {
            open: OpenFiles::new(probe)?,
            log: log.context("cannot start the session's write log")?,
            store,
            session,
            limits,
            links: Arc::new(LinkFinder::new(workspace)),
            workspace: workspace.into(),
            entries: BTreeMap::new(),
            unstored: Queue::default(),
        })
    }

    /// Names the process that all of the sandbox descends from.
    pub fn set_keeper(&mut self, keeper: i32) {
        self.open.keeper = Some(keeper);
    }

    /// How many paths have a write that has no event yet.
    pub fn unrecorded(&self) -> usize {
        self.entries.len()
    }

    /// To be stored with no lock held, which leaves `flush` little to do.
    pub fn take_unstored(&mut self) -> Queue {
        std::mem::take(&mut self.unstored)
    }

    /// Readable when `catch_up` has work.
    pub fn watches(&self) -> Arc<Watches> {
        self.open.watches()
    }

    /// Whether `catch_up` will soon have work that no event announces.
    pub fn awaits_a_close(&self) -> bool {
        self.open.has_due()
    }

    fn camera(&self) -> Camera<'_> {
        Camera {
            blobs: &self.store.blobs,
            links: &self.links,
            limits: Some(self.limits),
        }
    }

    /// What has happened to `path` that must not become part of this call's next operation on it: another call's
    /// change, or one that the user has had a hand in since. It must be recorded before `save`.
    pub fn take_earlier(
        &mut self,
        path: &Path,
        call: Option<CallId>,
        effect: &Effect,
    ) -> Vec<Record> {
        if let Some(id) = self.open.at(path) {
            self.review(id, !matches!(effect, Effect::Rewritten | Effect::Metadata));
        }
        let Some(entry) = self.entries.get(path.as_os_str()) else {
            return Vec::new();
        };
        match self.open.at(path).and_then(|id| self.open.get(id)) {
            Some(file) if entry.call != call || file.is_shared => self.checkpoint(path),
            None if entry.call != call
                || entry.is_shared
                || self.has_changed_since(path, &entry.after) =>
            {
                self.finish(path)
            }
            _ => Vec::new(),
        }
    }

    fn has_changed_since(&self, path: &Path, left: &Snapshot) -> bool {
        if left.version.is_some() && left.version == Version::at(path) {
            return false;
        }
        match &left.state {
            FileState::NotKept { stamp: None, .. } => false,
            FileState::NotKept { .. } => true,
            state => self.camera().identify(path).is_ok_and(|now| now != *state),
        }
    }

    /// Puts the present state of `path` in the store, unless this call has done so already.
    pub fn save(
        &mut self,
        path: &Path,
        call: Option<CallId>,
        keep: Keep,
        effect: &Effect,
    ) -> io::Result<()> {
        let is_strict = matches!(keep, Keep::Always | Keep::Synced | Keep::ByMove);
        let mut entry = match self.entries.remove(path.as_os_str()) {
            None => Entry::new(call, keep, self.read_old_state(path, keep)?),
            Some(entry) => entry,
        };
        // Another call has it open. Its record has just ended, and this one's starts from that very state.
        if entry.call != call {
            if is_strict && matches!(entry.before, FileState::NotKept { .. }) {
                match self.camera().snapshot(path, Content::Store) {
                    Ok(now) => entry.before = now.state,
                    Err(error) => {
                        self.entries.insert(path.into(), entry);
                        return Err(error);
                    }
                }
            }
            entry.call = call;
            entry.is_listed = false;
        }
        entry.pending = Some(effect.clone());
        self.entries.insert(path.into(), entry);
        self.note(path);
        self.list(path, keep == Keep::Synced)
            .inspect_err(|_| self.abandon(path))
    }

    fn read_old_state(&self, path: &Path, keep: Keep) -> io::Result<Snapshot> {
        match keep {
            Keep::Always | Keep::Synced => self.camera().snapshot(path, Content::Store),
            Keep::ByMove => self.camera().snapshot(path, Content::Name),
            Keep::IfPossible => Ok(self.camera().snapshot_or_note(path, Content::Store)),
            Keep::Never => Ok(self
                .camera()
                .snapshot_or_note(path, Content::Skip(UNVERSIONED))),
        }
    }

    /// Has the store list the entry's old state, from which a crash is recovered.
    fn list(&mut self, path: &Path, must_sync: bool) -> io::Result<()> {
        let Some(entry) = self.entries.get_mut(path.as_os_str()) else {
            return Ok(());
        };
        let unrecorded = |error: crate::error::Error| io::Error::new(Self::UNRECORDED, error.cause);
        let at_stake = entry
            .before
            .blob()
            .filter(|_| must_sync && !entry.is_synced);
        if let Some(blob) = at_stake {
            self.store.blobs.sync(blob)?;
        }
        if !entry.is_listed {
            let write = OpenWrite {
                path: path.into(),
                call: entry.call,
                before: entry.before.clone(),
            };
            self.store
                .open_write(&self.session, &write)
                .map_err(unrecorded)?;
            entry.is_listed = true;
        }
        if at_stake.is_some() {
            self.store.sync().map_err(unrecorded)?;
            entry.is_synced = true;
        }
        Ok(())
    }

    /// Deletes a file that was saved with `Keep::ByMove`. None if it was not, and must be unlinked.
    /// After a failure nothing has changed, and nothing is saved.
    pub fn move_to_store(
        &mut self,
        path: &Path,
        place: (BorrowedFd, &OsStr),
    ) -> Option<io::Result<()>> {
        let entry = self
            .entries
            .get_mut(path.as_os_str())
            .filter(|entry| entry.keep == Keep::ByMove)?;
        entry.keep = Keep::Always;
        let FileState::File { blob, size, .. } = &entry.before else {
            return None;
        };
        let is_unchanged = || entry.after.version == Version::at(path);
        let moved =
            self.store
                .blobs
                .adopt(place, (blob, *size), self.limits.max_size.0, is_unchanged);
        Some(moved.inspect_err(|_| self.abandon(path)))
    }

    /// The operation that `path` was saved for did not go ahead.
    pub fn abandon(&mut self, path: &Path) {
        let Some(entry) = self.entries.get_mut(path.as_os_str()) else {
            return;
        };
        entry.pending = None;
        let is_untouched = !entry.is_touched;
        self.note(path);
        if is_untouched {
            self.entries.remove(path.as_os_str());
            // A row that stays behind is recovered as no change.
            let _ = self.store.drop_write(&self.session, &path.into());
        }
    }

    /// Takes in the result of an operation. Where that follows from the old state, the disk is not read, so
    /// that no edit of the user's can slip in.
    pub fn changed(&mut self, effects: &[(PathBuf, Effect)]) {
        let mut arrivals = Vec::new();
        for (path, effect) in effects {
            if let Effect::MovedFrom(source) = effect {
                let known = self
                    .entries
                    .get(source.as_os_str())
                    .filter(|entry| entry.keep != Keep::Never);
                let has_one_name = |left: &Snapshot| left.state.links().is_empty();
                let left = known.map(|entry| entry.after.clone()).filter(has_one_name);
                arrivals.push((path, left, self.open.at(source)));
            } else if *effect == Effect::Replaced {
                arrivals.push((path, None, None));
            }
        }
        let mut unnamed = Vec::new();
        for (path, effect) in effects {
            match effect {
                Effect::Rewritten if self.open.at(path).is_some() => {}
                Effect::Rewritten => self.read_new_state(path),
                Effect::Metadata => self.read_new_mode(path),
                Effect::Removed | Effect::Replaced | Effect::MovedFrom(_) => {
                    unnamed.extend(self.open.remove_name(path));
                    self.set_after(path, FileState::Absent.into());
                }
            }
        }
        for (path, left, open) in arrivals {
            let is_kept = self
                .entries
                .get(path.as_os_str())
                .is_some_and(|entry| entry.keep != Keep::Never);
            match (
                open,
                left.filter(|left| is_kept && !matches!(left.state, FileState::NotKept { .. })),
            ) {
                (Some(id), _) => self.open.add_name(id, path),
                (None, Some(left)) => self.set_after(path, left),
                (None, None) if self.follow_if_open(path) => {}
                (None, None) => self.read_new_state(path),
            }
        }
        for id in unnamed {
            self.open.forget_if_nameless(id);
        }
        // Arrivals are noted first: recovery compares a pending one with the note on its source.
        let (removed, others): (Vec<_>, Vec<_>) = effects
            .iter()
            .partition(|(_, effect)| *effect == Effect::Removed);
        for (path, _) in others.into_iter().chain(removed) {
            if let Some(entry) = self.entries.get_mut(path.as_os_str()) {
                entry.is_touched = true;
                entry.pending = None;
                self.note(path);
            }
        }
    }

    fn set_after(&mut self, path: &Path, after: Snapshot) {
        if let Some(entry) = self.entries.get_mut(path.as_os_str()) {
            entry.after = after;
        }
    }

    fn read_new_state(&mut self, path: &Path) {
        let Some(entry) = self.entries.get_mut(path.as_os_str()) else {
            return;
        };
        let camera = Camera {
            blobs: &self.store.blobs,
            links: &self.links,
            limits: Some(self.limits),
        };
        entry.after = camera.snapshot_or_note(path, entry.content(&mut self.unstored));
    }

    fn read_new_mode(&mut self, path: &Path) {
        use std::os::unix::fs::MetadataExt;
        if let Some(file) = self.open.at(path).and_then(|id| self.open.get_mut(id)) {
            file.mode = file
                .reader
                .metadata()
                .map_or(file.mode, |about| about.mode());
            return;
        }
        let Some(entry) = self.entries.get_mut(path.as_os_str()) else {
            return;
        };
        match (&mut entry.after, path.symlink_metadata()) {
            (
                Snapshot {
                    state: FileState::File { mode, .. },
                    version: Some(version),
                    ..
                },
                Ok(about),
            ) => {
                *mode = about.mode() & 0o7777;
                let now = Version::of(&about);
                if (now.file, now.size) == (version.file, version.size) {
                    *version = now;
                }
            }
            _ => self.read_new_state(path),
        }
    }

    /// Ends the entry of a path that is not open.
    fn finish(&mut self, path: &Path) -> Vec<Record> {
        let Some(entry) = self.entries.remove(path.as_os_str()) else {
            return Vec::new();
        };
        let change = Change {
            path: path.into(),
            before: entry.before,
            after: entry.after.stored(&self.store.blobs),
        };
        let mut records = Vec::new();
        let mut shared = entry.doubted;
        if change.is_noop() || git::is_refresh(&change, &self.store.blobs) {
            // A row that stays behind is recovered as the same no-op.
            let _ = self.store.drop_write(&self.session, &change.path);
        } else {
            shared.extend(
                entry
                    .call
                    .filter(|_| entry.is_shared && change.is_kept())
                    .map(|call| (call, path.into())),
            );
            records.push(Record::Write(entry.call, change));
        }
        records.extend(
            shared
                .into_iter()
                .map(|(call, path)| Record::Shared(call, path)),
        );
        records
    }

    /// Hands finished changes to `record`. With `open_too` it hands over all, files still being written included.
    pub fn flush(
        &mut self,
        open_too: bool,
        record: impl FnOnce(Vec<Record>) -> Result<()>,
    ) -> Result<()> {
        self.open.poll();
        self.catch_up();
        if open_too {
            self.review_all();
        }
        let is_due = |entry: &Entry| open_too || entry.began.elapsed() >= FLEETING;
        let due: Vec<PathBuf> = self
            .entries
            .iter()
            .filter(|(_, entry)| is_due(entry))
            .map(|(path, _)| path.into())
            .collect();
        let mut records = Vec::new();
        let mut still_open = Vec::new();
        for path in due {
            if self.open.at(&path).is_none() {
                records.extend(self.finish(&path));
                continue;
            }
            if open_too {
                records.extend(self.checkpoint(&path));
            }
            still_open.push(path);
        }
        record(records)?;
        for path in still_open {
            self.list(&path, false).context("cannot record a write")?;
        }
        if !self.open.is_empty() {
            self.log.touch();
        }
        if self.log.is_long() {
            let notes = self
                .entries
                .iter()
                .map(|(path, entry)| note_of(path.as_ref(), entry, &self.open));
            // The old log stays, and says the same.
            let _ = self.log.replace(notes);
        }
        Ok(())
    }

    fn note(&mut self, path: &Path) {
        if let Some(entry) = self.entries.get(path.as_os_str()) {
            self.log.add(&note_of(path, entry, &self.open));
        }
    }
}

fn note_of(path: &Path, entry: &Entry, open: &OpenFiles) -> Note {
    let (progress, is_shared, doubted) =
        match open.at(path).and_then(|id| Some((id, open.get(id)?))) {
            Some((id, file)) => {
                let progress = Progress::Open {
                    call: entry.call,
                    before: entry.before.clone(),
                    file: id,
                    mode: file.mode,
                    watch: file.watch,
                    tally: file.tally.clone(),
                };
                (progress, file.is_shared, &file.doubted)
            }
            None => (
                Progress::Left(entry.after.state.clone()),
                entry.is_shared,
                &entry.doubted,
            ),
        };
    Note {
        path: path.into(),
        pending: entry.pending.clone(),
        progress,
        is_shared,
        doubted: doubted.clone(),
    }
}

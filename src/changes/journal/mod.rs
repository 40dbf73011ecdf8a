//! Saves a path's old state before the agent writes, and its new state once the writing is done.
//!
//! For one operation the gate calls `take_earlier` and `save` on each path, lets it go ahead, and then calls
//! `changed`, or else `abandon`. `flush` turns the entries into records.

mod ahead;
mod bursts;
mod descriptors;
mod entry;
mod folders;
mod known;
mod open_files;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use self::entry::{Keep, Record, SaveError};
pub use self::folders::FolderWatch;

use self::ahead::Overwrites;
use self::entry::{PendingWrite, UNVERSIONED};
use self::folders::Folders;
use self::known::KnownFiles;
use self::open_files::OpenFiles;
use super::capture::{ContentMode, Snapshot, Snapshotter};
use super::git;
use super::held::HeldQueue;
use super::links::LinkFinder;
use super::version::Version;
use super::write_log::Effect;
use crate::error::Result;
use crate::event::{CallId, Change, FileState};
use crate::os::{self, FileId, Probe, Watches};
use crate::policy::StoreLimits;
use crate::timeline::{Budget, Log, LogRecord, Store};

/// Lock files and drafts are gone again by this age, and leave no event.
const FLEETING: Duration = Duration::from_millis(100);

/// A file that an operation has put at `path`, with what was known of it under its old name.
struct Arrival<'a> {
    path: &'a Path,
    snapshot: Option<Snapshot>,
    open_file: Option<FileId>,
}

pub struct Journal {
    store: Arc<Store>,
    limits: StoreLimits,
    pub links: Arc<LinkFinder>,
    workspace: PathBuf,
    /// By the bytes of each path, which compare far quicker than its parts.
    entries: BTreeMap<OsString, PendingWrite>,
    unstored: HeldQueue,
    open: OpenFiles,
    /// Whether the last batch of closed files was too large to be read whole.
    left_unread: bool,
    known: KnownFiles,
    folders: Folders,
    overwrites: Overwrites,
    log: Arc<Log>,
}

impl Journal {
    pub fn new(
        store: Arc<Store>,
        log: Arc<Log>,
        workspace: &Path,
        limits: StoreLimits,
        probe: Probe,
    ) -> Result<Self> {
        Ok(Self {
            open: OpenFiles::new(probe)?,
            log,
            store,
            limits,
            links: Arc::new(LinkFinder::new(workspace)),
            workspace: workspace.into(),
            entries: BTreeMap::new(),
            left_unread: false,
            known: KnownFiles::default(),
            folders: Folders::default(),
            overwrites: Overwrites::default(),
            unstored: HeldQueue::default(),
        })
    }

    /// Names the process that all of the sandbox descends from.
    pub fn set_keeper(&mut self, keeper: i32) {
        self.open.keeper = Some(keeper);
    }

    /// To be stored with no lock held, which leaves `flush` little to do.
    pub fn take_unstored(&mut self) -> HeldQueue {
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

    fn snapshotter(&self) -> Snapshotter<'_> {
        Snapshotter {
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
        let mut records = self.take_moved(path);
        records.extend(self.take_earlier_write(path, call, effect));
        records
    }

    /// Whether this call has the file open, so that its state is read only later.
    pub fn is_writing(&self, path: &Path, call: Option<CallId>) -> bool {
        let entry = self.entries.get(path.as_os_str());
        self.open.at(path).is_some() && entry.is_some_and(|entry| entry.call == call)
    }

    fn take_earlier_write(
        &mut self,
        path: &Path,
        call: Option<CallId>,
        effect: &Effect,
    ) -> Vec<Record> {
        if let Some(id) = self.open.at(path) {
            self.refresh_open_file(id, effect);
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
            state => self
                .snapshotter()
                .identify(path)
                .is_ok_and(|now| now != *state),
        }
    }

    /// Puts the present state of `path` in the store, unless this call has done so already.
    pub fn save(
        &mut self,
        path: &Path,
        call: Option<CallId>,
        keep: Keep,
        effect: &Effect,
    ) -> Result<(), SaveError> {
        let is_strict = !matches!(keep, Keep::IfPossible | Keep::Never);
        self.folders.note_change(path);
        if *effect != Effect::Rewritten {
            self.open.forget_last_folder();
        }
        if is_strict && !self.entries.contains_key(path.as_os_str()) {
            let max_size = self.limits.max_size.0;
            self.store.blobs.check_room_for_records(max_size)?;
        }
        let mut entry = match self.entries.remove(path.as_os_str()) {
            None => PendingWrite::new(call, keep, self.read_old_state(path, keep)?),
            Some(entry) => entry,
        };
        // Another call has it open. Its record has just ended, and this one's starts from that very state.
        if entry.call != call {
            if is_strict && matches!(entry.before, FileState::NotKept { .. }) {
                match self.snapshotter().snapshot(path, ContentMode::Store) {
                    Ok(now) => entry.before = now.state,
                    Err(error) => {
                        self.entries.insert(path.into(), entry);
                        return Err(error.into());
                    }
                }
            }
            entry.call = call;
            entry.is_listed = false;
        }
        entry.pending = Some(effect.clone());
        self.entries.insert(path.into(), entry);
        self.add_note(path);
        self.save_open_write(path, keep == Keep::Synced)
            .inspect_err(|_| self.abandon(path))
    }

    fn read_old_state(&mut self, path: &Path, keep: Keep) -> io::Result<Snapshot> {
        if !matches!(keep, Keep::Nothing | Keep::Never)
            && let Some(known) = self.known.take(path)
            && known
                .state
                .blob()
                .is_some_and(|blob| self.store.blobs.has_sound_copy(blob))
        {
            return Ok(known);
        }
        match keep {
            Keep::Nothing => Ok(FileState::Absent.into()),
            Keep::Always | Keep::Synced => self.snapshotter().snapshot(path, ContentMode::Store),
            Keep::ByMove => self.snapshotter().snapshot(path, ContentMode::Name),
            Keep::IfPossible => Ok(self
                .snapshotter()
                .snapshot_or_not_kept(path, ContentMode::Store)),
            Keep::Never => Ok(self
                .snapshotter()
                .snapshot_or_not_kept(path, ContentMode::Skip(UNVERSIONED))),
        }
    }

    /// Logs the entry's old state, from which a crash is recovered.
    fn save_open_write(&mut self, path: &Path, must_sync: bool) -> Result<(), SaveError> {
        let Some(entry) = self.entries.get_mut(path.as_os_str()) else {
            return Ok(());
        };
        if !entry.is_listed {
            self.log.add(&entry.open_write(path));
            entry.is_listed = true;
        }
        self.log.flush().map_err(SaveError::Timeline)?;
        if let Some(blob) = entry.before.blob()
            && must_sync
            && !entry.is_synced
        {
            self.store.blobs.sync(blob)?;
            self.log.sync_soon();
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
        let content = entry.before.content_id()?;
        let is_unchanged = || entry.after.version == Version::at(path);
        let budget = Budget {
            max_size: self.limits.max_size.0,
            path: Some(path),
        };
        let moved = self
            .store
            .blobs
            .adopt(place, &content, budget, is_unchanged);
        Some(moved.inspect_err(|_| self.abandon(path)))
    }

    /// The operation that `path` was saved for did not go ahead.
    pub fn abandon(&mut self, path: &Path) {
        let Some(entry) = self.entries.get_mut(path.as_os_str()) else {
            return;
        };
        entry.pending = None;
        let is_untouched = !entry.is_touched;
        self.add_note(path);
        if is_untouched {
            self.entries.remove(path.as_os_str());
            self.log.add(&LogRecord::Unchanged(path.into()));
        }
        self.flush_notes();
    }

    /// Takes in the result of an operation. Where that follows from the old state, the disk is not read, so
    /// that no edit of the user's can slip in.
    pub fn changed(&mut self, effects: &[(PathBuf, Effect)]) {
        // What moves is looked up before its source is marked as gone.
        let arrivals: Vec<_> = effects
            .iter()
            .filter_map(|(path, effect)| self.arrival(path, effect))
            .collect();
        let mut unnamed = Vec::new();
        for (path, effect) in effects {
            match effect {
                Effect::Rewritten if self.open.at(path).is_some() => {}
                Effect::Rewritten => self.read_new_state(path),
                Effect::Metadata => self.read_new_mode(path),
                Effect::Removed | Effect::Replaced | Effect::MovedFrom(_) => {
                    if let Some(id) = self.open.remove_name(path) {
                        unnamed.push(id);
                    }
                    self.set_after(path, FileState::Absent.into());
                }
            }
        }
        for arrival in arrivals {
            self.note_arrival(arrival);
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
                self.add_note(path);
            }
        }
        self.flush_notes();
    }

    /// None unless `effect` puts another file at `path`.
    fn arrival<'a>(&self, path: &'a Path, effect: &Effect) -> Option<Arrival<'a>> {
        match effect {
            Effect::MovedFrom(source) => {
                let known = self.entries.get(source.as_os_str()).filter(|entry| {
                    entry.keep != Keep::Never && entry.after.state.links().is_empty()
                });
                Some(Arrival {
                    path,
                    snapshot: known.map(|entry| entry.after.clone()),
                    open_file: self.open.at(source),
                })
            }
            Effect::Replaced => Some(Arrival {
                path,
                snapshot: None,
                open_file: None,
            }),
            Effect::Rewritten | Effect::Metadata | Effect::Removed => None,
        }
    }

    fn note_arrival(&mut self, arrival: Arrival) {
        let path = arrival.path;
        let is_kept = self
            .entries
            .get(path.as_os_str())
            .is_some_and(|entry| entry.keep != Keep::Never);
        if let Some(id) = arrival.open_file {
            self.open.add_name(id, path);
        } else if let Some(snapshot) = arrival.snapshot
            && is_kept
            && snapshot.state.why_not_kept().is_none()
        {
            self.set_after(path, snapshot);
        } else if !self.follow_if_open(path) {
            self.read_new_state(path);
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
        let snapshotter = Snapshotter {
            blobs: &self.store.blobs,
            links: &self.links,
            limits: Some(self.limits),
        };
        entry.after = snapshotter.snapshot_or_not_kept(path, entry.content(&mut self.unstored));
    }

    fn read_new_mode(&mut self, path: &Path) {
        if let Some(file) = self.open.at(path).and_then(|id| self.open.get_mut(id)) {
            file.mode = file
                .reader
                .metadata()
                .map_or(file.mode, |metadata| metadata.mode());
            return;
        }
        let Some(entry) = self.entries.get_mut(path.as_os_str()) else {
            return;
        };
        let (FileState::File { mode, .. }, Some(version), Ok(metadata)) = (
            &mut entry.after.state,
            &mut entry.after.version,
            os::metadata(path),
        ) else {
            return self.read_new_state(path);
        };
        *mode = metadata.mode() & 0o7777;
        let now = Version::of(&metadata);
        if (now.file, now.size) == (version.file, version.size) {
            *version = now;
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
            self.log.add(&LogRecord::Unchanged(change.path));
        } else {
            if entry.is_shared
                && change.is_kept()
                && let Some(call) = entry.call
            {
                shared.push((call, path.into()));
            }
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
            self.refresh_open_files();
        }
        let is_due = |entry: &PendingWrite| open_too || entry.began.elapsed() >= FLEETING;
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
        self.flush_notes();
        record(records)?;
        for path in still_open {
            if let Err(SaveError::Timeline(error)) = self.save_open_write(&path, false) {
                return Err(error);
            }
        }
        if !self.open.is_empty() {
            self.log.touch();
        }
        if self.log.is_long() {
            let under_way = self.entries.iter().flat_map(|(path, entry)| {
                let note = entry.note(path.as_ref(), &self.open);
                [entry.open_write(path.as_ref()), note.into()]
            });
            let moves = self
                .folders
                .moves
                .iter()
                .flat_map(|(_, folder)| folder.notes());
            // If this fails, the old segment goes on.
            let _ = self.log.begin_segment(under_way.chain(moves));
        }
        Ok(())
    }

    /// The note goes out with the next record that must.
    fn add_note(&mut self, path: &Path) {
        if let Some(entry) = self.entries.get(path.as_os_str()) {
            self.log.add(&entry.note(path, &self.open).into());
        }
    }

    /// A note that a full disk holds up makes recovery less sure, which is no reason to stop.
    fn flush_notes(&self) {
        let _ = self.log.flush();
    }
}

//! The journal's side of writes through descriptors: from the open to the moment that the sandbox lets go.

use std::fs::File;
use std::io;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::fs::OFlags;

use super::Journal;
use super::bursts::Reading;
use super::entry::{PendingWrite, Record};
use crate::changes::capture::{Snapshot, Snapshotter, open_to_read, reader_of};
use crate::changes::tally::Tally;
use crate::changes::version::Version;
use crate::changes::write_log::Effect;
use crate::event::{Change, FileState};
use crate::os::{self, FileId, Writers, link_to};

/// A file that took longer than this to read is then left alone for ten times as long.
const QUICK_READ: Duration = Duration::from_millis(2);
const MAX_REST: Duration = Duration::from_secs(1);
/// A file that has been recorded this often with an open unexplained counts as shared.
const MAX_DOUBTED: usize = 256;

impl Journal {
    /// Runs `open`, which gives the agent a writable descriptor to the file behind `handle`. `paths` are its
    /// saved names.
    pub fn open_existing<T>(
        &mut self,
        paths: &[PathBuf],
        handle: BorrowedFd,
        open: impl FnOnce() -> rustix::io::Result<T>,
    ) -> rustix::io::Result<T> {
        let stat = rustix::fs::fstat(handle)?;
        let id = FileId::of_stat(&stat);
        if self.open.get(id).is_none() {
            let reader = reader_of(handle, stat.st_mode as _)?;
            self.open
                .follow(reader, id, stat.st_mode as _, Tally::starting_at(0));
            // The watch has begun, so whoever wrote since the save is either still there or has left a trace.
            let has_writer = self.open.writers_of(id) == Writers::Some;
            let now = self.open.version_of(id);
            let saved = |path: &PathBuf| self.entries.get(path.as_os_str())?.after.version;
            let has_changed = paths
                .iter()
                .filter_map(saved)
                .any(|saved| now.is_none_or(|now| !saved.has_same_content(now)));
            if let Some(file) = self.open.get_mut(id) {
                file.is_shared = has_writer || has_changed;
            }
        }
        self.read_events();
        self.add_names(id, paths);
        if let Some(file) = self.open.get_mut(id) {
            file.tally.hand_out();
        }
        self.note_file(id);
        self.flush_notes();
        let opened = open();
        if opened.is_err()
            && let Some(file) = self.open.get_mut(id)
        {
            file.tally.take_back();
            if file.tally.is_unused() {
                self.open.forget(id);
            }
        }
        opened
    }

    /// Notes that the agent is about to get `file`, which has just been made at `path`.
    pub fn opened_new(&mut self, path: &Path, file: BorrowedFd) -> rustix::io::Result<()> {
        let stat = rustix::fs::fstat(file)?;
        let id = FileId::of_stat(&stat);
        let reader = reader_of(file, stat.st_mode as _)?;
        self.open
            .follow(reader, id, stat.st_mode as _, Tally::starting_at(1));
        self.add_names(id, &[path.into()]);
        // The agent has yet to get it, so any content is somebody else's.
        let has_content = rustix::fs::fstat(file)?.st_size > 0;
        if let Some(file) = self.open.get_mut(id) {
            file.is_shared = has_content;
        }
        Ok(())
    }

    /// Follows a file that has arrived at `path`, if it is still being written.
    pub(super) fn follow_if_open(&mut self, path: &Path) -> bool {
        let Ok(handle) = os::open_beneath(path, os::HANDLE | OFlags::NOFOLLOW).map(File::from)
        else {
            return false;
        };
        let Some(metadata) = handle.metadata().ok().filter(|metadata| metadata.is_file()) else {
            return false;
        };
        let id = FileId::of(&metadata);
        if self.open.get(id).is_none() {
            match open_to_read(&handle, metadata.mode()) {
                Ok(reader) if self.open.writers(&reader) != Writers::None => {
                    self.open
                        .follow(reader, id, metadata.mode(), Tally::default());
                }
                _ => return false,
            }
        }
        self.add_names(id, &[path.into()]);
        true
    }

    fn add_names(&mut self, id: FileId, paths: &[PathBuf]) {
        for path in paths {
            self.open.add_name(id, path);
            if let Some((entry, file)) = self
                .entries
                .get(path.as_os_str())
                .zip(self.open.get_mut(id))
            {
                file.rests_until = file.rests_until.max(entry.rests_until);
            }
        }
    }

    /// Reads the files that the agent has finished with, before anyone else changes them.
    pub fn catch_up(&mut self) {
        self.read_events();
        for id in self.open.take_renamed() {
            self.drop_lost_names(id);
        }
        let (finished, searched) = self.open.take_finished(self.defers_closes());
        self.close_and_note(finished, &searched);
        self.flush_notes();
    }

    /// The same before an operation of the agent's, unless there is a burst.
    pub fn catch_up_in_passing(&mut self) {
        if !self.defers_closes() {
            self.catch_up();
        }
    }

    /// Once no process is left in the sandbox, any writer is the user's.
    pub fn close_all(&mut self) {
        self.read_events();
        for id in self.open.ids() {
            self.close(id);
        }
        self.flush_notes();
    }

    pub(super) fn read_events(&mut self) {
        let changed = self.open.read_events();
        for id in &changed {
            self.note_file(*id);
        }
        // Until the log has them, a crash would lose these events: the keeper sees only those still queued.
        if !changed.is_empty() {
            self.flush_notes();
        }
    }

    fn paths_of(&self, id: FileId) -> Vec<PathBuf> {
        self.open
            .get(id)
            .map(|file| file.paths.clone())
            .unwrap_or_default()
    }

    fn note_file(&mut self, id: FileId) {
        for path in self.paths_of(id) {
            self.add_note(&path);
        }
    }

    fn close_and_note(&mut self, finished: Vec<FileId>, searched: &[FileId]) {
        for id in finished {
            self.close(id);
        }
        for id in searched {
            self.note_file(*id);
        }
    }

    fn search_if_worth_it(&mut self, ids: &[FileId]) {
        let ids = self.open.worth_searching(ids);
        let finished = self.open.search(&ids);
        self.close_and_note(finished, &ids);
    }

    /// Brings what is known of an open file up to date before an operation on it. If it is about to lose a name,
    /// there may be no later evidence.
    pub(super) fn refresh_open_file(&mut self, id: FileId, effect: &Effect) {
        let loses_name = !matches!(effect, Effect::Rewritten | Effect::Metadata);
        // In a burst, nobody may have looked at its last close yet.
        let may_be_closed = self.is_burst() && *effect == Effect::Rewritten;
        self.open.void_ticket(id);
        self.read_events();
        self.drop_lost_names(id);
        let may_be_closed =
            may_be_closed && self.open.get(id).is_some_and(|file| !file.is_resting());
        if (loses_name || may_be_closed) && self.open.writers_of(id) == Writers::None {
            self.close(id);
        } else if loses_name {
            self.search_if_worth_it(&[id]);
            if let Some(file) = self.open.get_mut(id) {
                file.is_shared |= file.tally.is_suspect();
            }
        } else if self
            .open
            .get(id)
            .is_some_and(|file| file.tally.has_extra_close(true))
        {
            // Another descriptor would hide that there has been one close too many.
            self.search_if_worth_it(&[id]);
        }
    }

    pub(super) fn refresh_open_files(&mut self) {
        for id in self.open.ids() {
            if self.open.writers_of(id) == Writers::None {
                self.close(id);
            } else {
                self.drop_lost_names(id);
            }
        }
        self.search_if_worth_it(&self.open.ids());
    }

    /// Ends the agent's change to each path where the user has put another inode, or none.
    pub(super) fn drop_lost_names(&mut self, id: FileId) {
        let is_lost = |path: &PathBuf| match os::metadata(path) {
            Ok(metadata) => FileId::of(&metadata) != id,
            Err(error) => matches!(
                error.kind(),
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
            ),
        };
        let lost: Vec<_> = self.paths_of(id).into_iter().filter(is_lost).collect();
        let Some(first) = lost.first() else { return };
        for path in &lost {
            self.read_open(id, path);
        }
        self.read_events();
        self.search_if_worth_it(&[id]);
        let Some(file) = self.open.get_mut(id) else {
            return;
        };
        file.is_shared |= file.tally.is_suspect();
        self.follow_users_rename(id, first);
        for path in &lost {
            self.drop_name(id, path);
        }
        self.open.forget_if_nameless(id);
    }

    /// If the user moved the file within the workspace, what the agent goes on to write is recorded there.
    fn follow_users_rename(&mut self, id: FileId, old_path: &Path) {
        let Some((file, old)) = self
            .open
            .get(id)
            .zip(self.entries.get(old_path.as_os_str()))
        else {
            return;
        };
        let Ok(path) = std::fs::read_link(link_to(&file.reader)) else {
            return;
        };
        let is_there = Version::at(&path).is_some_and(|found| found.file == id);
        if !is_there
            || !path.starts_with(&self.workspace)
            || self.entries.contains_key(path.as_os_str())
        {
            return;
        }
        let start = old.after.clone().stored(&self.store.blobs);
        let entry = PendingWrite {
            is_touched: true,
            ..PendingWrite::new(old.call, old.keep, start.into())
        };
        self.entries.insert(path.clone().into(), entry);
        self.open.add_name(id, &path);
        self.add_note(&path);
    }

    /// Takes the last state of a file that the sandbox can no longer write.
    fn close(&mut self, id: FileId) {
        let paths = self.paths_of(id);
        let began = Instant::now();
        let clock = os::file_clock();
        for path in &paths {
            self.read_open(id, path);
        }
        let cost = began.elapsed();
        // Whoever wrote during the read either still has the file open, or inotify has reported its close.
        let writers = self.open.writers_of(id);
        self.read_events();
        if let Some(file) = self.open.get_mut(id) {
            file.is_shared |= writers == Writers::Some;
        }
        for path in &paths {
            if let Some(entry) = self.entries.get_mut(path.as_os_str()) {
                entry.rests_until =
                    (cost > QUICK_READ).then(|| Instant::now() + MAX_REST.min(cost * 10));
                if writers == Writers::None {
                    self.known.remember(&entry.after, clock);
                }
            }
        }
        self.let_go(id);
    }

    /// The same for a file with one name, which has been read already. The events since have been taken in.
    pub(super) fn close_as_read(&mut self, id: FileId, reading: Reading) {
        if let Some(file) = self.open.get(id)
            && let Some(path) = file.paths.first()
            && let Some(entry) = self.entries.get_mut(path.as_os_str())
        {
            entry.after = with_mode(reading.snapshot, file.mode);
            self.known.remember(&entry.after, reading.began);
        }
        self.let_go(id);
    }

    /// Decides whether a file that has been read for the last time had a second writer, and stops following it.
    fn let_go(&mut self, id: FileId) {
        let may_have_readers = self.open.may_have_readers(id);
        if !may_have_readers {
            self.read_events();
        }
        let Some(file) = self.open.get_mut(id) else {
            return;
        };
        while !file.is_shared && file.tally.had_second_writer(may_have_readers) {
            file.note_second_writer();
        }
        for path in self.paths_of(id) {
            self.drop_name(id, &path);
        }
        // Until this is logged, the keeper would need the watch after a crash.
        self.flush_notes();
        self.open.forget(id);
    }

    /// Stops following one name of a file, and copies `is_shared` to that path's entry.
    fn drop_name(&mut self, id: FileId, path: &Path) {
        if let Some((entry, file)) = self
            .entries
            .get_mut(path.as_os_str())
            .zip(self.open.get_mut(id))
            && file.is_shared
        {
            entry.is_shared = true;
            entry.doubted.append(&mut file.doubted);
        }
        self.open.remove_name(path);
        self.add_note(path);
    }

    /// Reads the inode into the entry of one of its names.
    fn read_open(&mut self, id: FileId, path: &Path) {
        let Some((entry, file)) = self
            .entries
            .get_mut(path.as_os_str())
            .zip(self.open.get(id))
        else {
            return;
        };
        let snapshotter = Snapshotter {
            blobs: &self.store.blobs,
            links: &self.links,
            limits: Some(self.limits),
        };
        let content = entry.content(&mut self.unstored);
        let snapshot = snapshotter.snapshot_of_open(path, &file.reader, content);
        entry.after = with_mode(snapshot, file.mode);
    }

    /// Records how far the writing of an open file has come. Its entry goes on from exactly that state.
    pub(super) fn checkpoint(&mut self, path: &Path) -> Vec<Record> {
        let Some(id) = self.open.at(path) else {
            return Vec::new();
        };
        self.read_open(id, path);
        self.read_events();
        let Some((entry, file)) = self
            .entries
            .get_mut(path.as_os_str())
            .zip(self.open.get_mut(id))
        else {
            return Vec::new();
        };
        let mut records = Vec::new();
        let after = entry.after.clone().stored(&self.store.blobs);
        if after != entry.before {
            let before = std::mem::replace(&mut entry.before, after.clone());
            entry.is_listed = false;
            entry.is_synced = false;
            let change = Change {
                path: path.into(),
                before,
                after,
            };
            let is_in_doubt =
                file.is_shared || file.tally.has_strangers() || file.tally.may_be_done();
            file.recorded = entry
                .call
                .filter(|_| change.is_kept())
                .map(|call| (call, path.into()));
            if is_in_doubt
                && let Some(recorded) = &file.recorded
                && !file.doubted.contains(recorded)
            {
                file.doubted.push(recorded.clone());
            }
            records.push(Record::Write(entry.call, change));
        }
        file.is_shared |= file.doubted.len() > MAX_DOUBTED;
        if file.is_shared {
            records.extend(
                file.doubted
                    .drain(..)
                    .map(|(call, path)| Record::Shared(call, path)),
            );
        }
        self.add_note(path);
        records
    }
}

/// Any other mode than the agent's is the user's doing.
fn with_mode(mut snapshot: Snapshot, agents_mode: u32) -> Snapshot {
    if let FileState::File { mode, .. } = &mut snapshot.state
        && (*mode ^ agents_mode) & 0o777 != 0
    {
        *mode = *mode & 0o7000 | agents_mode & 0o777;
        snapshot.version = None;
    }
    snapshot
}

//! The files that the agent has open for writing, and what the kernel says of them.
//!
//! A write through a descriptor is never trapped, so a file is followed by its inode until no process in the
//! sandbox can write it. `docs/undo.md` has the model.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use crate::changes::capture::lending_read;
use crate::changes::tally::Tally;
use crate::changes::version::Version;
use crate::error::Result;
use crate::event::{BlobId, CallId, FilePath};
use crate::os::{self, FileEvent, FileId, Probe, WatchEvent, Watched, Watches, Writers, link_to};
use crate::process;
use crate::timeline::Blobs;

/// The kernel reports a close a moment before it stops counting that writer.
const CLOSE_TAKES: Duration = Duration::from_millis(20);
const SEARCH_EVERY: Duration = Duration::from_millis(200);
/// A writer that no search has found by then belongs to another user.
const SEARCH_FOR: Duration = Duration::from_secs(2);
/// With no watch a second writer goes unnoticed, so a file that stays open for longer counts as shared.
const UNWATCHED_FOR: Duration = Duration::from_secs(1);
const MAX_HASHED_BYTES: u64 = 4 << 20;
/// In each round of upkeep.
const MAX_POLLED: usize = 256;

pub struct OpenFile {
    /// Keeps hold of the inode, and serves to read it and to ask about its writers.
    pub reader: Arc<File>,
    /// Its names that are being recorded.
    pub paths: Vec<PathBuf>,
    /// As the agent found or set it. Any other change to it is the user's.
    pub mode: u32,
    pub watch: Option<i32>,
    pub tally: Tally,
    /// Set once somebody outside may have written it too.
    pub is_shared: bool,
    /// The writes that were recorded while another process may have had it open. They count as shared if the
    /// file turns out to be.
    pub doubted: Vec<(CallId, FilePath)>,
    /// What was last recorded of it.
    pub recorded: Option<(CallId, FilePath)>,
    /// Until then it is left open, as it takes long to read and is opened again and again.
    pub rests_until: Option<Instant>,
    /// Set while another thread reads it, and taken away if the agent does anything to it.
    ticket: Option<u64>,
    /// Set once such a thread has found that it cannot do without the journal.
    is_unusual: bool,
    folder_watches: Vec<i32>,
    opened: Instant,
    /// Since when the kernel has counted a writer that the tally does not expect.
    overdue: Option<Instant>,
    /// When the processes were last searched for its writers, and the tally then.
    searched: Option<(Instant, Tally)>,
    last_version: Option<Version>,
    /// Its content at a moment when no stranger had opened it.
    agents_content: Option<(Version, BlobId)>,
}

pub struct OpenFiles {
    watches: Arc<Watches>,
    pub probe: Probe,
    /// Every process in the sandbox descends from it.
    pub keeper: Option<i32>,
    files: HashMap<FileId, OpenFile>,
    by_path: HashMap<OsString, FileId>,
    by_watch: HashMap<i32, FileId>,
    folder_watches: HashSet<i32>,
    /// The folder of the last file, which the next is likely to share, and its watch.
    last_folder: Option<(PathBuf, i32)>,
    tickets: u64,
    /// To be asked about, as their last writer may have gone.
    due: HashSet<FileId>,
    /// They may have lost a name.
    renamed: HashSet<FileId>,
    /// No event before this was lost.
    read_until: Timestamp,
    polled: usize,
}

impl OpenFiles {
    pub fn new(probe: Probe) -> Result<Self> {
        Ok(Self {
            watches: Arc::new(Watches::new()?),
            probe,
            keeper: None,
            files: HashMap::new(),
            by_path: HashMap::new(),
            by_watch: HashMap::new(),
            folder_watches: HashSet::new(),
            last_folder: None,
            tickets: 0,
            due: HashSet::new(),
            renamed: HashSet::new(),
            read_until: os::file_clock(),
            polled: 0,
        })
    }

    pub fn watches(&self) -> Arc<Watches> {
        self.watches.clone()
    }

    pub fn ids(&self) -> Vec<FileId> {
        self.files.keys().copied().collect()
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub fn len(&self) -> usize {
        self.files.len()
    }

    pub fn version_of(&self, id: FileId) -> Option<Version> {
        Version::of_open(&self.get(id)?.reader)
    }

    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn at(&self, path: &Path) -> Option<FileId> {
        self.by_path.get(path.as_os_str()).copied()
    }

    pub fn get(&self, id: FileId) -> Option<&OpenFile> {
        self.files.get(&id)
    }

    pub fn get_mut(&mut self, id: FileId) -> Option<&mut OpenFile> {
        self.files.get_mut(&id)
    }

    pub fn writers(&self, file: &File) -> Writers {
        (self.probe.writers)(file.as_fd())
    }

    pub fn writers_of(&self, id: FileId) -> Writers {
        self.get(id)
            .map_or(Writers::None, |file| self.writers(&file.reader))
    }

    /// Asks only if the verdict depends on it, as the asking holds up other opens for an instant.
    pub fn may_have_readers(&self, id: FileId) -> bool {
        self.get(id).is_none_or(|file| {
            !file.tally.hinges_on_readers() || !(self.probe.is_alone)(file.reader.as_fd())
        })
    }

    /// Begins to follow the file that `reader` refers to. `add_name` comes next.
    pub fn follow(&mut self, reader: File, id: FileId, mode: u32, tally: Tally) {
        let link = link_to(&reader);
        let add_watch = || {
            self.watches
                .add(&link, Watched::Uses)
                .map_err(io::Error::from)
        };
        let watch = lending_read(&link, mode, add_watch).ok();
        if let Some(watch) = watch {
            self.by_watch.insert(watch, id);
        }
        let mut file = OpenFile {
            reader: reader.into(),
            paths: Vec::new(),
            mode,
            ticket: None,
            is_unusual: false,
            watch,
            tally,
            is_shared: false,
            doubted: Vec::new(),
            recorded: None,
            rests_until: None,
            folder_watches: Vec::new(),
            opened: Instant::now(),
            overdue: None,
            searched: None,
            last_version: None,
            agents_content: None,
        };
        if watch.is_none() {
            file.tally.note_that_closes_merge();
        }
        // It may have been closed before the watch began.
        if watch.is_none() || file.tally == Tally::default() {
            self.due.insert(id);
        }
        self.files.insert(id, file);
    }

    pub fn add_name(&mut self, id: FileId, path: &Path) {
        if self.at(path) == Some(id) {
            return;
        }
        self.remove_name(path);
        let Some(file) = self.files.get_mut(&id) else {
            return;
        };
        file.paths.push(path.into());
        self.by_path.insert(path.into(), id);
        // inotify merges an event into an equal one just before it. The folder's copy of each keeps them apart.
        let folder = path.parent().unwrap_or(path);
        let last = self.last_folder.as_ref();
        let watch = match last.filter(|(last, _)| last.as_os_str() == folder.as_os_str()) {
            Some((_, watch)) => Ok(*watch),
            None => self
                .watches
                .add(folder, Watched::UsesInside)
                .inspect(|watch| {
                    self.last_folder = Some((folder.into(), *watch));
                }),
        };
        match watch {
            Ok(watch) => {
                if !file.folder_watches.contains(&watch) {
                    file.folder_watches.push(watch);
                }
                self.folder_watches.insert(watch);
            }
            Err(_) => file.tally.note_that_closes_merge(),
        }
    }

    /// Its path may be about to mean another folder.
    pub fn forget_last_folder(&mut self) {
        self.last_folder = None;
    }

    /// Up to `limit` of the due files that another thread can read.
    pub fn plain_due(&self, limit: usize) -> Vec<FileId> {
        let is_plain = |id: &FileId| self.get(*id).is_some_and(OpenFile::is_plain);
        self.due
            .iter()
            .copied()
            .filter(is_plain)
            .take(limit)
            .collect()
    }

    pub fn issue_ticket(&mut self, id: FileId) -> u64 {
        self.tickets += 1;
        self.due.remove(&id);
        if let Some(file) = self.files.get_mut(&id) {
            file.ticket = Some(self.tickets);
        }
        self.tickets
    }

    pub fn void_ticket(&mut self, id: FileId) {
        if let Some(file) = self.files.get_mut(&id) {
            file.ticket = None;
        }
    }

    /// Whether nothing has happened to the file and its name since the ticket was issued.
    pub fn redeem_ticket(&mut self, id: FileId, ticket: u64, path: &Path) -> bool {
        self.files.get_mut(&id).is_some_and(|file| {
            file.ticket.take_if(|own| *own == ticket).is_some() && file.paths == [path]
        })
    }

    pub fn mark_due(&mut self, id: FileId, is_plain: bool) {
        if let Some(file) = self.files.get_mut(&id) {
            file.is_unusual |= !is_plain;
            self.due.insert(id);
        }
    }

    /// The file is followed on, in case it gets another name, until `forget_if_nameless`.
    pub fn remove_name(&mut self, path: &Path) -> Option<FileId> {
        let id = self.by_path.remove(path.as_os_str())?;
        self.files.get_mut(&id)?.paths.retain(|name| name != path);
        Some(id)
    }

    pub fn forget_if_nameless(&mut self, id: FileId) {
        if self.get(id).is_some_and(|file| file.paths.is_empty()) {
            self.forget(id);
        }
    }

    pub fn forget(&mut self, id: FileId) -> Option<OpenFile> {
        let file = self.files.remove(&id)?;
        for path in &file.paths {
            self.by_path.remove(path.as_os_str());
        }
        if let Some(watch) = file.watch {
            self.by_watch.remove(&watch);
            self.watches.remove(watch);
        }
        self.due.remove(&id);
        Some(file)
    }

    /// Takes in what inotify has to say. Returns the files whose evidence has changed.
    pub fn read_events(&mut self) -> HashSet<FileId> {
        let now = os::file_clock();
        let mut changed = HashSet::new();
        for WatchEvent { watch, kind: event } in self.watches.take() {
            if event == FileEvent::Overflow {
                self.note_overflow();
                changed.extend(self.files.keys());
            }
            let Some(&id) = self.by_watch.get(&watch) else {
                continue;
            };
            let Some(file) = self.files.get_mut(&id) else {
                continue;
            };
            let strangers = file.tally.strangers();
            file.tally.add_event(event);
            if !file.tally.has_strangers() && !file.is_shared && !file.tally.may_be_done() {
                file.doubted.clear();
            }
            match event {
                FileEvent::CloseAfterWriting => {
                    self.due.insert(id);
                }
                FileEvent::Renamed => {
                    self.renamed.insert(id);
                }
                _ => {}
            }
            if event == FileEvent::CloseAfterWriting || strangers != file.tally.strangers() {
                changed.insert(id);
            }
        }
        self.read_until = now;
        changed
    }

    /// Whoever wrote a file while events were being dropped went unnoticed.
    fn note_overflow(&mut self) {
        for (id, file) in &mut self.files {
            file.tally.add_event(FileEvent::Overflow);
            file.is_shared |=
                Version::of_open(&file.reader).is_none_or(|now| now.modified >= self.read_until);
            self.due.insert(*id);
            self.renamed.insert(*id);
        }
    }

    pub fn take_renamed(&mut self) -> HashSet<FileId> {
        std::mem::take(&mut self.renamed)
    }

    /// The files that no process in the sandbox can write any more, and those that were searched for.
    /// With `leaves_plain`, those that another thread can read stay due.
    pub fn take_finished(&mut self, leaves_plain: bool) -> (Vec<FileId>, Vec<FileId>) {
        let mut finished = Vec::new();
        let mut to_search = Vec::new();
        let now = Instant::now();
        for id in std::mem::take(&mut self.due) {
            let Some(file) = self.files.get_mut(&id) else {
                continue;
            };
            file.is_shared |= file.watch.is_none() && file.opened.elapsed() > UNWATCHED_FOR;
            if file.is_resting() || leaves_plain && file.is_plain() {
                self.due.insert(id);
            } else if (self.probe.writers)(file.reader.as_fd()) == Writers::None {
                finished.push(id);
            } else if file.tally.may_be_done() {
                self.due.insert(id);
                let has_waited = now - *file.overdue.get_or_insert(now) >= CLOSE_TAKES;
                if has_waited
                    && file
                        .searched
                        .as_ref()
                        .is_none_or(|(time, _)| time.elapsed() >= SEARCH_EVERY)
                {
                    to_search.push(id);
                }
            }
        }
        finished.extend(self.search(&to_search));
        (finished, to_search)
    }

    /// Of `ids`, those that a stranger has opened or closed since the last search.
    pub fn worth_searching(&self, ids: &[FileId]) -> Vec<FileId> {
        let has_news = |file: &OpenFile| {
            file.searched
                .as_ref()
                .is_none_or(|(_, tally)| *tally != file.tally)
        };
        let is_worth =
            |file: &OpenFile| !file.is_shared && file.tally.has_strangers() && has_news(file);
        ids.iter()
            .copied()
            .filter(|id| self.get(*id).is_some_and(is_worth))
            .collect()
    }

    /// Looks through the processes for the writers of these files. Returns those that the sandbox has let go of.
    pub fn search(&mut self, ids: &[FileId]) -> Vec<FileId> {
        if ids.is_empty() {
            return Vec::new();
        }
        let mut inside = HashSet::new();
        let mut outside = HashSet::new();
        for writer in process::writers(&ids.iter().copied().collect()) {
            // chiton holds a descriptor itself until it has handed it over.
            let pid = writer.process.pid;
            let is_inside = || {
                pid.cast_unsigned() == std::process::id()
                    || self
                        .keeper
                        .is_some_and(|keeper| process::descends_from(pid, keeper))
            };
            // The trail breaks if the writer or its parent ends meanwhile, so look twice. One that has
            // ended has left a close for the tally.
            if (0..2).any(|_| is_inside()) {
                inside.insert(writer.file);
            } else if writer.process.is_alive() {
                outside.insert(writer.file);
            }
        }
        let mut finished = Vec::new();
        for id in ids {
            let Some(file) = self.files.get_mut(id) else {
                continue;
            };
            file.is_shared |= outside.contains(id);
            if inside.contains(id) {
                if file.tally.has_extra_close(true) {
                    file.note_second_writer();
                }
                file.overdue = None;
                if file.watch.is_some() {
                    self.due.remove(id);
                }
            } else if outside.contains(id)
                || (self.probe.writers)(file.reader.as_fd()) != Writers::Some
            {
                finished.push(*id);
            } else if file.overdue.is_some_and(|time| time.elapsed() > SEARCH_FOR) {
                file.is_shared = true;
                finished.push(*id);
            }
            file.searched = Some((Instant::now(), file.tally.clone()));
        }
        finished
    }

    /// Periodic checks, which do not depend on inotify, since it can lose events.
    pub fn poll(&mut self) {
        let used: HashSet<i32> = self
            .files
            .values()
            .flat_map(|file| &file.folder_watches)
            .copied()
            .collect();
        for watch in self.folder_watches.difference(&used) {
            self.watches.remove(*watch);
        }
        self.folder_watches = used;
        self.last_folder = None;

        let start = if self.polled < self.files.len() {
            self.polled
        } else {
            0
        };
        self.polled = start + MAX_POLLED;
        for (id, file) in self.files.iter_mut().skip(start).take(MAX_POLLED) {
            if self.due.contains(id) && file.is_plain() || file.ticket.is_some() {
                continue;
            }
            file.remember_content(&self.watches);
            if (self.probe.writers)(file.reader.as_fd()) == Writers::None {
                self.due.insert(*id);
            }
        }
    }
}

impl OpenFile {
    pub fn is_resting(&self) -> bool {
        self.rests_until.is_some_and(|time| Instant::now() < time)
    }

    /// Whether it can be read with the journal unlocked.
    fn is_plain(&self) -> bool {
        self.paths.len() == 1
            && self.watch.is_some()
            && self.tally.may_be_done()
            && !self.is_unusual
            && !self.is_resting()
    }

    /// Somebody else had it open for writing. That is harmless if they left it as it was, as `touch` does.
    pub fn note_second_writer(&mut self) {
        let is_unchanged =
            |(_, content): &(Version, BlobId)| self.hash().is_some_and(|now| now == *content);
        if !self.is_shared && self.agents_content.as_ref().is_some_and(is_unchanged) {
            self.tally.excuse_one();
        } else if !self.is_shared {
            self.is_shared = true;
            // Their open was missed, so it may have come before the last record.
            if !self.tally.has_strangers()
                && let Some(recorded) = self.recorded.take()
            {
                self.doubted.push(recorded);
            }
        }
    }

    /// Hashes a small file once it has come to rest.
    fn remember_content(&mut self, watches: &Watches) {
        let Some(now) = Version::of_open(&self.reader) else {
            return;
        };
        let is_at_rest = self.last_version.replace(now) == Some(now);
        let is_known = self
            .agents_content
            .as_ref()
            .is_some_and(|(version, _)| *version == now);
        let is_agents_alone =
            !self.is_shared && !self.tally.has_strangers() && !self.tally.may_be_done();
        if is_at_rest && !is_known && is_agents_alone {
            // An event that is yet to be read could be a stranger's.
            let hash = self.hash().filter(|_| watches.is_quiet());
            self.agents_content = hash.map(|hash| (now, hash));
        }
    }

    fn hash(&self) -> Option<BlobId> {
        if self.reader.metadata().ok()?.len() > MAX_HASHED_BYTES {
            return None;
        }
        let reader = os::ReadAt::start_of(&self.reader);
        Blobs::hash(io::Read::take(reader, MAX_HASHED_BYTES + 1))
            .ok()
            .map(|id| id.blob)
    }
}

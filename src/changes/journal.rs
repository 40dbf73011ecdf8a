//! Saves a path's old state before the agent writes, and its new state once the writing is done.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::capture::{Camera, glance};
use super::git_index;
use super::held::{Held, Queue};
use super::links::LinkFinder;
use super::restore::Restoration;
use crate::error::{Context, Result};
use crate::event::{Body, CallId, Change, FileState, SessionId};
use crate::os::{Sighting, Watched, Watches, link_to};
use crate::policy::StoreLimits;
use crate::timeline::{OpenWrite, Store};

/// A file that one call closes again and again is read at most this often.
const RECAPTURE_AFTER: Duration = Duration::from_millis(200);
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

struct Entry {
    call: Option<CallId>,
    keep: Keep,
    before: FileState,
    /// None while the disk is newer than what was last read.
    after: Option<FileState>,
    /// The content of `after`, if that may not be stored yet.
    held: Option<Arc<Held>>,
    last_read: Option<Instant>,
    began: Instant,
}

impl Entry {
    fn new(call: Option<CallId>, keep: Keep, before: FileState, after: Option<FileState>) -> Self {
        Self { call, keep, before, after, held: None, last_read: None, began: Instant::now() }
    }

    fn forget_after(&mut self) {
        (self.after, self.held) = (None, None);
    }
}

/// A file that the agent holds open for writing. Writes through descriptors are never trapped.
struct Writers {
    /// Each of its hard links.
    paths: Vec<PathBuf>,
    count: u32,
}

pub struct Journal {
    store: Arc<Store>,
    session: SessionId,
    limits: StoreLimits,
    pub links: LinkFinder,
    /// By the bytes of each path, which compare far quicker than its parts.
    entries: BTreeMap<OsString, Entry>,
    unstored: Queue,
    closes: Arc<Watches>,
    writers: HashMap<i32, Writers>,
    /// Files that could not be watched, and so count as open until the session ends.
    unwatched: Vec<PathBuf>,
}

impl Journal {
    /// How `save` fails when it is the timeline that takes nothing.
    pub const UNRECORDED: std::io::ErrorKind = std::io::ErrorKind::ResourceBusy;
    pub fn new(store: Arc<Store>, session: SessionId, workspace: &Path, limits: StoreLimits) -> Result<Self> {
        let closes = Watches::new()?;
        let (entries, unstored, writers, unwatched) = Default::default();
        Ok(Self {
            store,
            session,
            limits,
            links: LinkFinder::new(workspace),
            entries,
            unstored,
            closes: Arc::new(closes),
            writers,
            unwatched,
        })
    }

    /// How many paths have a write that has no event yet.
    pub fn unrecorded(&self) -> usize {
        self.entries.len()
    }

    /// To be stored with no lock held, which leaves `flush` little to do.
    pub fn take_unstored(&mut self) -> Queue {
        std::mem::take(&mut self.unstored)
    }

    /// Readable when `notice_closes` has work.
    pub fn closes(&self) -> Arc<Watches> {
        self.closes.clone()
    }

    /// The unfinished change that another call made to `path`. It must be recorded before `save`.
    pub fn take_foreign(&mut self, path: &Path, call: Option<CallId>) -> Option<(Option<CallId>, Change)> {
        self.entries.get(path.as_os_str()).filter(|entry| entry.call != call)?;
        self.take(path)
    }

    fn camera(&self) -> Camera<'_> {
        Camera { blobs: &self.store.blobs, links: &self.links, limits: Some(self.limits) }
    }

    /// Puts the present state of `path` in the store, unless this call has done so already.
    pub fn save(&mut self, path: &Path, call: Option<CallId>, keep: Keep) -> std::io::Result<()> {
        if self.entries.contains_key(path.as_os_str()) {
            return Ok(());
        }
        let before = match keep {
            Keep::Always | Keep::Synced => self.camera().capture(path)?,
            Keep::ByMove => self.camera().identify(path)?,
            Keep::IfPossible | Keep::Never => self.read(path, keep),
        };
        let at_stake = before.blob().filter(|_| keep == Keep::Synced).cloned();
        at_stake.iter().try_for_each(|blob| self.store.blobs.sync(blob))?;
        let begun = self.begin(path, Entry::new(call, keep, before.clone(), Some(before)));
        begun
            .and_then(|()| at_stake.map_or(Ok(()), |_| self.store.sync()))
            .map_err(|error| std::io::Error::new(Self::UNRECORDED, error.cause))
    }

    /// Deletes a file that was saved with `Keep::ByMove`. None if it was not, and must be unlinked.
    /// After a failure nothing has changed, and nothing is saved.
    pub fn move_to_store(
        &mut self,
        path: &Path,
        place: (BorrowedFd, &std::ffi::OsStr),
    ) -> Option<std::io::Result<()>> {
        let entry = self.entries.get_mut(path.as_os_str()).filter(|entry| entry.keep == Keep::ByMove)?;
        entry.keep = Keep::Always;
        let FileState::File { blob, size, .. } = &entry.before else { return None };
        let moved = self.store.blobs.adopt(place, (blob, *size), self.limits.max_size.0);
        Some(moved.inspect_err(|_| drop(self.entries.remove(path.as_os_str()))))
    }

    fn begin(&mut self, path: &Path, entry: Entry) -> Result<()> {
        let write = OpenWrite { path: path.into(), call: entry.call, before: entry.before.clone() };
        self.store.open_write(&self.session, &write)?;
        self.entries.insert(path.into(), entry);
        Ok(())
    }

    fn read(&self, path: &Path, keep: Keep) -> FileState {
        match keep {
            Keep::Never => glance(path, UNVERSIONED),
            _ => self.camera().capture_or_note(path),
        }
    }

    /// Reads the new state of a saved path now, before anyone else can change it.
    pub fn changed(&mut self, path: &Path) {
        let is_open = self.is_open(path);
        let Some(entry) = self.entries.get_mut(path.as_os_str()) else { return };
        let camera = Camera { blobs: &self.store.blobs, links: &self.links, limits: Some(self.limits) };
        (entry.after, entry.held) = match entry.keep {
            _ if is_open => (None, None),
            Keep::Never => (Some(glance(path, UNVERSIONED)), None),
            _ => {
                let (after, held) = camera.capture_or_hold(path, &mut self.unstored);
                (Some(after), held)
            }
        };
    }

    /// Notes that the agent now holds `file` open for writing.
    pub fn opened(&mut self, names: &[PathBuf], file: BorrowedFd) {
        let mut paths = names.to_vec();
        paths.retain(|path| self.entries.get_mut(path.as_os_str()).map(Entry::forget_after).is_some());
        if paths.is_empty() {
            return;
        }
        match self.closes.add(link_to(file), Watched::ClosesAfterWriting) {
            Ok(watch) => {
                let writers = self.writers.entry(watch).or_insert(Writers { paths: Vec::new(), count: 0 });
                paths.retain(|path| !writers.paths.contains(path));
                writers.paths.extend(paths);
                writers.count += 1;
            }
            Err(_) => self.unwatched.extend(paths),
        }
    }

    /// Follows open files through a rename.
    pub fn moved(&mut self, moves: &[(&Path, &Path)]) {
        let open =
            self.writers.values_mut().flat_map(|writers| &mut writers.paths).chain(&mut self.unwatched);
        for path in open {
            let moved = moves.iter().find_map(|(from, to)| Some(to.join(path.strip_prefix(from).ok()?)));
            *path = moved.unwrap_or(std::mem::take(path)).components().collect();
        }
    }

    pub fn notice_closes(&mut self) {
        for Sighting { watch, is_end } in self.closes.take() {
            let Some(writers) = self.writers.get_mut(&watch) else { continue };
            writers.count -= 1;
            let paths = writers.paths.clone();
            if writers.count == 0 || is_end {
                self.writers.remove(&watch);
                self.closes.remove(watch);
            }
            for path in paths {
                let Some(entry) = self.entries.get_mut(path.as_os_str()) else { continue };
                entry.forget_after();
                if entry.last_read.is_none_or(|time| time.elapsed() > RECAPTURE_AFTER) {
                    entry.last_read = Some(Instant::now());
                    self.changed(&path);
                }
            }
        }
    }

    fn is_open(&self, path: &Path) -> bool {
        self.writers
            .values()
            .flat_map(|writers| &writers.paths)
            .chain(&self.unwatched)
            .any(|open| open.as_os_str() == path.as_os_str())
    }

    fn take(&mut self, path: &Path) -> Option<(Option<CallId>, Change)> {
        let entry = self.entries.remove(path.as_os_str())?;
        let after = match entry.after.filter(|_| !self.is_open(path)) {
            Some(after) => entry.held.and_then(|held| held.store(&self.store.blobs).err()).unwrap_or(after),
            None => self.read(path, entry.keep),
        };
        let change = Change { path: path.into(), before: entry.before, after };
        if change.is_noop() || git_index::is_refresh(&change, &self.store.blobs) {
            // A row that stays behind is recovered as the same no-op.
            let _ = self.store.drop_write(&self.session, &change.path);
            return None;
        }
        Some((entry.call, change))
    }

    /// Hands finished changes to `record`. With `open_too` it hands over all, files still being written included.
    pub fn flush(
        &mut self,
        open_too: bool,
        record: impl FnOnce(Vec<(Option<CallId>, Change)>) -> Result<()>,
    ) -> Result<()> {
        self.notice_closes();
        let due = self.entries.iter().filter(|(_, entry)| open_too || entry.began.elapsed() >= FLEETING);
        let (open, closed): (Vec<_>, Vec<_>) =
            due.map(|(path, _)| PathBuf::from(path)).partition(|path| self.is_open(path));
        let mut changes: Vec<_> = closed.iter().filter_map(|path| self.take(path)).collect();
        let mut continued = Vec::new();
        for path in open.into_iter().filter(|_| open_too) {
            let Some(&Entry { call, keep, ref before, .. }) = self.entries.get(path.as_os_str()) else {
                continue;
            };
            let change =
                Change { path: (&path).into(), before: before.clone(), after: self.read(&path, keep) };
            if change.before != change.after {
                continued.push((path, Entry::new(call, keep, change.after.clone(), None)));
                changes.push((call, change));
            }
        }
        record(changes)?;
        continued.into_iter().try_for_each(|(path, entry)| self.begin(&path, entry))
    }

    /// Once no process is left, nothing is open.
    pub fn close_all(&mut self) {
        self.notice_closes();
        let open =
            self.writers.drain().flat_map(|(_, writers)| writers.paths).chain(self.unwatched.drain(..));
        for path in open {
            self.entries.entry(path.into()).and_modify(Entry::forget_after);
        }
    }

    /// Starts afresh from what an undo left at `paths`, which is not the agent's doing.
    pub fn rebase<'a>(&mut self, paths: impl IntoIterator<Item = &'a Path>) -> Result<()> {
        for path in paths {
            if let Some(Entry { call, keep, .. }) = self.entries.remove(path.as_os_str()) {
                self.save(path, call, keep).context("cannot save a file")?;
            }
        }
        Ok(())
    }
}

/// Recovers every session that died, before later work could be taken for its own.
pub fn recover_all(store: &Store) -> Result<()> {
    for session in store.unfinished_sessions()? {
        store.claim(&session)?.map(|_claim| recover(store, &session)).transpose()?;
    }
    Ok(())
}

/// Finishes the restore and the writes that were open when a session died. What is on disk counts as
/// the result of a write. The caller holds the session.
pub fn recover(store: &Store, session: &SessionId) -> Result<()> {
    let (mut events, writes) = (Vec::new(), store.open_writes(session)?);
    // The writes were flushed before the restore began, and what it wrote is not theirs.
    let restored = store
        .unfinished_restore::<Restoration>(session)?
        .map(|restoration| restoration.changes)
        .unwrap_or_default();
    Restoration::resume(store, session)?;
    let info =
        (!writes.is_empty()).then(|| store.find_session(Some(&session.0), Path::new(""))).transpose()?;
    let links = LinkFinder::new(info.as_ref().map_or(Path::new(""), |info| &info.workspace));
    let camera = Camera { blobs: &store.blobs, links: &links, limits: Some(StoreLimits::default()) };
    for OpenWrite { path, call, before } in writes {
        let after = match &before {
            _ if restored.iter().any(|change| change.path == path) => before.clone(),
            FileState::NotKept { why, .. } => glance(&path, why),
            _ => camera.capture_or_note(&path),
        };
        match (Change { path, before, after }) {
            change if change.is_noop() => store.drop_write(session, &change.path)?,
            change => events.push((call, Body::Write(change))),
        }
    }
    (!events.is_empty()).then(|| store.append(session, &events)).transpose()?;
    super::scan::recover(store, session)
}

//! Follows the user's content through the writes of a session. It reads no content.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::{BuildHasher, Hash, RandomState};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::changes::Folds;
use crate::event::{CallId, Change, FileState};

/// Of the user's files that one call changes, and of those that the session has edited. Further ones are not examined.
const MAX_FILES: usize = 50_000;
/// Of the files that the agent has written. Further ones count as the user's.
const MAX_WRITTEN: usize = 1_000_000;

/// A hash stands for each path and each content, as a session may write a great many.
type Key = u64;

/// What one call has done to a file that holds the user's content.
pub(super) struct Touch {
    /// As the user left it.
    pub original: FileState,
    /// As the call found it, which may include earlier edits of the agent's.
    pub found: FileState,
    pub now: FileState,
    pub is_secret: bool,
}

/// What one call has done to the user's files.
#[derive(Default)]
pub struct Suspects {
    pub(super) touches: BTreeMap<PathBuf, Touch>,
    /// The files that it changed with a tool for editing.
    pub(super) edited: HashSet<PathBuf>,
    /// The ids of the git objects that it made.
    pub(super) new_objects: HashSet<String>,
    /// Where each content was that it removed.
    removed: HashMap<Key, PathBuf>,
    last_write: Option<Instant>,
}

pub struct Ledger {
    folds: Folds,
    hasher: RandomState,
    /// For each path, what the agent last left there.
    written: HashMap<Key, Key>,
    /// For each content, where the agent last put it.
    places: HashMap<Key, Key>,
    /// The agent's edits and moves of the user's files: for each content, what the user had.
    originals: HashMap<Key, FileState>,
    calls: HashMap<CallId, Suspects>,
}

impl Ledger {
    pub fn new(folds: Folds) -> Self {
        Self {
            folds,
            hasher: RandomState::new(),
            written: HashMap::new(),
            places: HashMap::new(),
            originals: HashMap::new(),
            calls: HashMap::new(),
        }
    }

    fn key(&self, value: impl Hash) -> Key {
        self.hasher.hash_one(value)
    }

    /// None for what holds no content to lose.
    fn content(&self, state: &FileState) -> Option<Key> {
        match state {
            FileState::File {
                blob, size: 1.., ..
            } => Some(self.key(blob)),
            FileState::NotKept {
                stamp: Some(_),
                identity,
                ..
            } => Some(self.key(identity)),
            _ => None,
        }
    }

    /// The call is about to change a part of this file.
    pub fn will_edit(&mut self, call: CallId, path: &Path) {
        let edited = &mut self.calls.entry(call).or_default().edited;
        if edited.len() < MAX_FILES {
            edited.insert(path.into());
        }
    }

    pub fn note(&mut self, call: CallId, change: &Change) {
        let [before, after] = [&change.before, &change.after].map(|state| self.content(state));
        if let Some(folder) = change.git_folder() {
            return self.note_in_git(call, change, folder);
        }
        let is_agents = self.put(&change.path, after) == before;
        let touched = self.calls.get_mut(&call);
        if let Some(suspects) = touched {
            suspects.last_write = Some(Instant::now());
            // The call has moved it here, and goes on with it.
            let source = before
                .filter(|_| is_agents)
                .and_then(|key| suspects.removed.remove(&key));
            if let Some(moved) = source.and_then(|source| suspects.take_if_gone(&source)) {
                suspects.touches.insert(change.path.0.clone(), moved);
            }
            if let Some(touch) = suspects.touches.get_mut(&change.path.0) {
                touch.now = change.after.clone();
                return;
            }
        }
        let Some(before) = before else { return };
        let original = if is_agents {
            self.originals.get(&before)
        } else {
            Some(&change.before)
        };
        let Some(original) = original
            .filter(|_| !self.folds.is_generated(&change.path))
            .cloned()
        else {
            return;
        };
        let suspects = self.calls.entry(call).or_default();
        if suspects.add(
            &change.path,
            original,
            change,
            self.folds.is_secret(&change.path),
        ) && change.after == FileState::Absent
        {
            suspects.removed.insert(before, change.path.0.clone());
        }
    }

    /// Returns what the agent had left there before.
    fn put(&mut self, path: &Path, content: Option<Key>) -> Option<Key> {
        let path = self.key(path);
        let earlier = self.written.remove(&path);
        if let Some(earlier) = earlier.filter(|earlier| self.places.get(earlier) == Some(&path)) {
            self.places.remove(&earlier);
        }
        if let Some(content) = content.filter(|_| self.written.len() < MAX_WRITTEN) {
            self.written.insert(path, content);
            self.places.insert(content, path);
        }
        earlier
    }

    /// A repository's `HEAD` stands for all of its history.
    fn note_in_git(&mut self, call: CallId, change: &Change, folder: &Path) {
        if change.path.0 == folder.join("HEAD") {
            let key = self.key(folder);
            let is_agents = self.written.contains_key(&key);
            let suspects = self.calls.entry(call).or_default();
            if change.before == FileState::Absent {
                suspects.touches.remove(folder);
                self.written.insert(key, key);
            } else if change.after == FileState::Absent
                && !is_agents
                && !self.folds.is_generated(folder)
            {
                suspects.add(folder, change.before.clone(), change, false);
            }
            return;
        }
        let mut names = change.path.iter().rev().map(|name| name.to_string_lossy());
        if let (Some(rest), Some(start), Some(objects)) = (names.next(), names.next(), names.next())
            && objects == "objects"
            && change.before == FileState::Absent
        {
            let made = &mut self.calls.entry(call).or_default().new_objects;
            if made.len() < MAX_FILES {
                made.insert(format!("{start}{rest}"));
            }
        }
    }

    /// The calls that have written nothing for this long, and have not been closed since.
    pub fn quiet_calls(&self, time: Duration) -> Vec<CallId> {
        let is_quiet = |suspects: &Suspects| {
            suspects
                .last_write
                .is_none_or(|last| last.elapsed() >= time)
        };
        let quiet = self.calls.iter().filter(|(_, suspects)| is_quiet(suspects));
        quiet.map(|(call, _)| *call).collect()
    }

    /// What the call has done so far to content of the user's that the agent has put nowhere else.
    pub fn close(&mut self, call: CallId) -> Option<Suspects> {
        let mut suspects = self.calls.remove(&call)?;
        suspects.touches.retain(|_, touch| {
            let [found, now] = [&touch.found, &touch.now].map(|state| self.content(state));
            let is_elsewhere = found.is_some_and(|found| self.places.contains_key(&found));
            let heir = now.or(found.filter(|_| is_elsewhere));
            if let Some(heir) = heir.filter(|_| self.originals.len() < MAX_FILES) {
                self.originals.insert(heir, touch.original.clone());
            }
            !is_elsewhere
        });
        Some(suspects).filter(|suspects| !suspects.touches.is_empty())
    }

    /// What took the place of a lost file holds nothing of the user's.
    pub fn note_losses(&mut self, suspects: &Suspects, lost: &[PathBuf]) {
        for touch in lost.iter().filter_map(|path| suspects.touches.get(path)) {
            if let Some(now) = self.content(&touch.now) {
                self.originals.remove(&now);
            }
        }
    }
}

impl Suspects {
    /// False if there is no more room.
    fn add(&mut self, path: &Path, original: FileState, change: &Change, is_secret: bool) -> bool {
        self.last_write = Some(Instant::now());
        let has_room = self.touches.len() < MAX_FILES;
        if has_room {
            let touch = Touch {
                original,
                found: change.before.clone(),
                now: change.after.clone(),
                is_secret,
            };
            self.touches.insert(path.into(), touch);
        }
        has_room
    }

    fn take_if_gone(&mut self, path: &Path) -> Option<Touch> {
        self.touches
            .get(path)
            .filter(|touch| touch.now == FileState::Absent)?;
        self.touches.remove(path)
    }
}

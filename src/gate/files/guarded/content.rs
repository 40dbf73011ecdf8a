//! The content that the user has had in guarded files, or has approved.
//!
//! Nothing else ever gets a guarded name. So whatever is found under one is the user's.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::commits::Commits;
use crate::changes::git::ObjectFormat;
use crate::gate::context::Context;
use crate::policy::document::read_small;
use crate::policy::is_temp_name;
use crate::sync::lock;

/// A larger file goes by its name.
pub const MAX_VETTED_BYTES: u64 = 64 << 20;
const MAX_REMEMBERED: usize = 100_000;
const MAX_SEARCHED: usize = 200_000;

/// What a regular file holds.
pub struct Version {
    pub bytes: Vec<u8>,
    pub mode: u32,
}

impl Version {
    pub fn at(path: &Path) -> Option<Self> {
        let found = path
            .symlink_metadata()
            .ok()
            .filter(|found| found.is_file())?;
        Some(Self {
            bytes: read_small(path, MAX_VETTED_BYTES).ok()?,
            mode: found.mode(),
        })
    }
}

pub fn is_executable(mode: u32) -> bool {
    mode & 0o111 != 0
}

#[derive(Default)]
struct State {
    /// By role and hash: whether it may be executable.
    had: HashMap<(PathBuf, blake3::Hash), bool>,
    /// By path, or for a temp file by its folder.
    approved: HashSet<(PathBuf, blake3::Hash)>,
    /// Of all the above, as git names them.
    blobs: HashSet<String>,
}

pub struct KnownContent {
    context: Arc<Context>,
    pub commits: Commits,
    state: Mutex<State>,
}

impl KnownContent {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            commits: Commits::new(context.clone()),
            context,
            state: Mutex::default(),
        }
    }

    /// Remembers what a guarded file holds now.
    pub fn remember(&self, path: &Path, role: &Path) -> Option<Version> {
        let version = Version::at(path)?;
        self.add(role, &version.bytes, is_executable(version.mode));
        Some(version)
    }

    pub fn approve(&self, path: &Path, role: &Path, bytes: &[u8]) {
        self.add(role, bytes, true);
        lock(&self.state)
            .approved
            .insert((approved_for(path).into(), blake3::hash(bytes)));
    }

    pub fn is_approved(&self, path: &Path, bytes: &[u8]) -> bool {
        let hash = blake3::hash(bytes);
        let approved = &lock(&self.state).approved;
        path.ancestors()
            .take(2)
            .any(|place| approved.contains(&(place.into(), hash)))
    }

    fn add(&self, role: &Path, bytes: &[u8], may_run: bool) {
        let blobs = self.blobs_of(bytes);
        let mut state = lock(&self.state);
        if state.had.len() == MAX_REMEMBERED {
            *state = State::default();
        }
        *state
            .had
            .entry((role.into(), blake3::hash(bytes)))
            .or_default() |= may_run;
        state.blobs.extend(blobs);
    }

    /// Looks in the cheapest places first.
    pub fn holds(&self, path: &Path, role: &Path, bytes: &[u8], mode: u32) -> bool {
        let hash = blake3::hash(bytes);
        let is_remembered = || {
            let state = lock(&self.state);
            let may_run = state.had.get(&(role.into(), hash));
            may_run.is_some_and(|may_run| *may_run || !is_executable(mode))
        };
        let is_committed = || {
            let blobs = self.blobs_of(bytes);
            blobs
                .iter()
                .any(|blob| self.commits.hold(role, blob, is_executable(mode)))
        };
        if is_remembered() || self.is_approved(path, bytes) || is_committed() {
            return true;
        }
        for file in self.files_in_role(role) {
            self.remember(&file, role);
        }
        is_remembered()
    }

    /// Git may have put CRs before the line feeds.
    fn blobs_of(&self, bytes: &[u8]) -> [String; 2] {
        let format = ObjectFormat::around(&self.context.policy.places.workspace);
        let lines = bytes.split_inclusive(|byte| *byte == b'\n');
        let unix: Vec<u8> = lines
            .flat_map(|line| {
                line.strip_suffix(b"\r\n")
                    .map_or(line.into(), |text| [text, b"\n"].concat())
            })
            .collect();
        [bytes, &unix].map(|content| format.blob_id(Some(content)))
    }

    fn files_in_role(&self, role: &Path) -> Vec<PathBuf> {
        let policy = &self.context.policy;
        let files = &policy.files;
        let mut found = files.templates_for(role);
        let mut folders = std::collections::VecDeque::from([files
            .repository_top()
            .unwrap_or(&policy.places.workspace)
            .to_owned()]);
        let mut searched = 0;
        while let Some(folder) = folders.pop_front().filter(|_| searched < MAX_SEARCHED) {
            let file = folder.join(role);
            if file.is_file()
                && crate::policy::canonical(&file) == file
                && files.role(&file).as_deref() == Some(role)
            {
                found.push(file);
            }
            for entry in folder.read_dir().into_iter().flatten().flatten() {
                searched += 1;
                let path = entry.path();
                let is_skipped = || {
                    path.ends_with(".git")
                        || files.is_in_package(&path)
                        || files.is_unversioned(&path)
                };
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) && !is_skipped() {
                    folders.push_back(path);
                }
            }
        }
        found
    }

    /// At the session's end.
    pub fn finish(&self) {
        self.commits.finish(|committed| {
            if let Some(role) = self.context.policy.files.role(&committed.path) {
                self.remember(&committed.path, &role);
            }
            lock(&self.state).blobs.contains(&committed.blob)
        });
    }
}

/// In a folder that is guarded as a whole, a program may write its content under a temp name first.
pub fn approved_for(path: &Path) -> &Path {
    let is_temp = !path.exists()
        && path
            .file_name()
            .is_some_and(|name| is_temp_name(&name.to_string_lossy()));
    path.parent().filter(|_| is_temp).unwrap_or(path)
}

//! The versions of guarded files in the user's commits and index.
//!
//! They are listed before the agent first changes the repository. That list is stored, and what has been
//! added to it by the session's end is remembered as the agent's, so that no later session takes it for the
//! user's. After a crash, the next session does that.

use std::cell::LazyCell;
use std::collections::{BTreeSet, HashSet};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crate::changes::git::{Committed, committed_versions, index};
use crate::gate::context::Context;
use crate::policy::document::read_small;
use crate::policy::is_beneath;

const MAX_LIST_BYTES: u64 = 64 << 20;
const AGENTS: &str = "agents";

pub struct Commits {
    context: Arc<Context>,
    top: PathBuf,
    /// The last is the work tree's own. A workspace may get its repository during the session.
    git_folders: Vec<PathBuf>,
    /// By role, blob and whether it is executable.
    users: OnceLock<HashSet<(PathBuf, String, bool)>>,
    /// What git's index held before the agent first changed that.
    staged: OnceLock<Vec<Committed>>,
}

impl Commits {
    pub fn new(context: Arc<Context>) -> Self {
        let workspace = &context.policy.places.workspace;
        let repository = context.policy.files.repository();
        let (top, git_folders) = match &repository.top {
            Some(top) => (top.clone(), repository.folders.clone()),
            None => (workspace.clone(), vec![workspace.join(".git")]),
        };
        Self {
            context,
            top,
            git_folders,
            users: OnceLock::new(),
            staged: OnceLock::new(),
        }
    }

    pub fn before_writing(&self, path: &Path) {
        if self.users.get().is_some()
            || !self
                .git_folders
                .iter()
                .any(|folder| is_beneath(path, folder))
        {
            return;
        }
        // Even `git status` writes the index, and should not wait for a search of the history.
        if self.context.policy.files.is_git_index(path) {
            self.staged();
        } else {
            self.users();
        }
    }

    fn staged(&self) -> &[Committed] {
        self.staged.get_or_init(|| self.in_index())
    }

    fn in_index(&self) -> Vec<Committed> {
        let files = &self.context.policy.files;
        let bytes = files
            .git_index()
            .and_then(|file| read_small(&file, index::MAX_INDEX_BYTES).ok());
        let entries = bytes.as_deref().and_then(index::parse).unwrap_or_default();
        let versions = entries
            .iter()
            .filter_map(|entry| Committed::of_entry(entry, &self.top));
        versions
            .filter(|version| files.role(&version.path).is_some())
            .collect()
    }

    pub fn hold(&self, role: &Path, blob: &str, is_executable: bool) -> bool {
        let holds = |bit| self.users().contains(&(role.into(), blob.into(), bit));
        holds(true) || !is_executable && holds(false)
    }

    /// Remembers what has been committed since the list was made, but for what `has_passed`.
    pub fn finish(&self, has_passed: impl Fn(&Committed) -> bool) {
        let Some(staged) = self.staged.get() else {
            return;
        };
        let mut added = self.in_index();
        added.retain(|version| staged.iter().all(|old| old.blob != version.blob));
        let own = self.folder().join(&self.context.session.0);
        if self.users.get().is_some() {
            added.extend(added_to(&own, &self.list()).cloned());
        }
        added.retain(|version| !has_passed(version));
        if added.is_empty() || self.note_agents(added.iter()).is_ok() {
            let _ = std::fs::remove_file(own);
        }
    }

    fn folder(&self) -> PathBuf {
        self.context
            .policy
            .places
            .commits_record(&self.git_folders[0])
    }

    /// Where anything fails, no commit counts as the user's.
    fn users(&self) -> &HashSet<(PathBuf, String, bool)> {
        self.users.get_or_init(|| {
            let versions = [self.staged(), &self.list()].concat();
            let Ok(agents) = self.begin(&versions) else {
                return HashSet::new();
            };
            let files = &self.context.policy.files;
            let users = versions
                .into_iter()
                .filter(|version| !agents.contains(&version.blob));
            users
                .filter_map(|version| {
                    Some((
                        files.role(&version.path)?,
                        version.blob,
                        version.is_executable,
                    ))
                })
                .collect()
        })
    }

    /// Stores this session's list, and returns the blobs that are not the user's.
    fn begin(&self, versions: &[Committed]) -> std::io::Result<BTreeSet<String>> {
        let folder = self.folder();
        std::fs::create_dir_all(&folder)?;
        let sessions = LazyCell::new(|| self.context.store.sessions().unwrap_or_default());
        let mut agents = blobs_in(&folder.join(AGENTS));
        for entry in folder
            .read_dir()?
            .flatten()
            .filter(|entry| entry.file_name() != AGENTS)
        {
            let added: Vec<_> = added_to(&entry.path(), versions).collect();
            agents.extend(added.iter().map(|version| version.blob.clone()));
            let is_running = sessions
                .iter()
                .any(|info| info.running && entry.file_name() == info.id.0.as_str());
            if !is_running {
                self.note_agents(added.into_iter())?;
                std::fs::remove_file(entry.path())?;
            }
        }
        std::fs::write(
            folder.join(&self.context.session.0),
            lines_of(versions.iter()),
        )?;
        Ok(agents)
    }

    fn note_agents<'a>(
        &self,
        versions: impl Iterator<Item = &'a Committed>,
    ) -> std::io::Result<()> {
        std::fs::create_dir_all(self.folder())?;
        let mut file = std::fs::File::options()
            .append(true)
            .create(true)
            .open(self.folder().join(AGENTS))?;
        file.write_all(lines_of(versions).as_bytes())
    }

    fn list(&self) -> Vec<Committed> {
        let policy = &self.context.policy;
        let git_folder = self.git_folders.last().filter(|folder| folder.is_dir());
        let (Some(git_folder), Some(git)) = (git_folder, policy.host_program("git".as_ref()))
        else {
            return Vec::new();
        };
        committed_versions(&git, git_folder, &self.top, &policy.files.protected_names())
            .unwrap_or_default()
    }
}

fn lines_of<'a>(versions: impl Iterator<Item = &'a Committed>) -> String {
    let blobs: BTreeSet<_> = versions.map(|version| &version.blob).collect();
    blobs.into_iter().flat_map(|blob| [blob, "\n"]).collect()
}

fn blobs_in(list: &Path) -> BTreeSet<String> {
    let text = read_small(list, MAX_LIST_BYTES).unwrap_or_default();
    String::from_utf8_lossy(&text)
        .lines()
        .map(Into::into)
        .collect()
}

fn added_to<'a>(
    list: &Path,
    versions: &'a [Committed],
) -> impl Iterator<Item = &'a Committed> + use<'a> {
    let listed = blobs_in(list);
    versions
        .iter()
        .filter(move |version| !listed.contains(&version.blob))
}

//! Secret files in the workspace: which they are, and whether one was opened behind the gate's back.
//!
//! The kernel lets the agent read its whole workspace, and a process can change a path after the
//! gate has looked at it. So each secret is also watched.

use std::collections::{HashMap, HashSet, VecDeque};
use std::ffi::OsStr;

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::Gate;
use crate::changes::git::index as git_index;
use crate::error::Result;
use crate::event::text::short_path;
use crate::event::{Body, Finding, Severity};
use crate::os::{FileEvent, Watched, Watches};
use crate::policy::document::read_small;
use crate::policy::rules::{Rule, RuleAction, Use};
use crate::policy::{FileRules, Policy, Shape, is_beneath};
use crate::sync::lock;

const MAX_SCANNED: usize = 200_000;
/// inotify does not say who opened a file. An open counts as the agent's this soon after a read of its own.
const SUSPECT_FOR: Duration = Duration::from_millis(500);

pub(super) struct Secrets {
    pub opens: Watches,
    /// Whether chiton itself may now open a secret, to save or restore it.
    in_journal: AtomicBool,
    inner: Mutex<Inner>,
}

/// Tells secret files from public ones.
#[derive(Default)]
pub struct Classifier {
    /// Each ignore file as it was first seen, so that editing it makes nothing public.
    ignores: HashMap<PathBuf, Gitignore>,
    /// The files with a secret's name that git tracked before the agent first changed the index.
    tracked: Option<HashSet<PathBuf>>,
    /// Files that the agent made itself.
    own: HashSet<PathBuf>,
}

#[derive(Default)]
struct Inner {
    classifier: Classifier,
    watched: HashMap<i32, PathBuf>,
    /// Secrets that the user let the agent read, or that have been reported.
    released: HashSet<PathBuf>,
    last_read: Option<Instant>,
}

impl Classifier {
    /// Outside a repository nothing says what is public, so the name alone counts.
    pub fn is_secret(&mut self, path: &Path, files: &FileRules) -> bool {
        let top = files.repository_top().filter(|top| is_beneath(path, top));
        files.has_secret_name(path)
            && path.symlink_metadata().is_ok_and(|found| found.is_file())
            && !self.own.contains(path)
            && top
                .is_none_or(|top| self.is_ignored(path, top) && !self.tracked(files).contains(path))
    }
    fn rules(&mut self, folder: &Path, file: &str) -> &Gitignore {
        self.ignores
            .entry(folder.join(file))
            .or_insert_with_key(|path| {
                let mut builder = GitignoreBuilder::new(folder);
                for line in
                    String::from_utf8_lossy(&read_small(path, 1 << 20).unwrap_or_default()).lines()
                {
                    // Git skips a bad pattern too.
                    let _ = builder.add_line(None, line);
                }
                builder.build().unwrap_or_else(|_| Gitignore::empty())
            })
    }

    fn tracked(&mut self, files: &FileRules) -> &HashSet<PathBuf> {
        let read = || {
            let index = read_small(&files.git_index()?, git_index::MAX_INDEX_BYTES).ok()?;
            let top = files.repository_top()?;
            let paths = git_index::parse(&index)?
                .into_iter()
                .map(|entry| top.join(OsStr::from_bytes(&entry.name)));
            Some(paths.filter(|path| files.has_secret_name(path)).collect())
        };
        self.tracked
            .get_or_insert_with(|| read().unwrap_or_default())
    }

    fn is_ignored(&mut self, path: &Path, top: &Path) -> bool {
        let folders = path
            .ancestors()
            .skip(1)
            .take_while(|folder| is_beneath(folder, top));
        for (folder, file) in folders
            .map(|folder| (folder, ".gitignore"))
            .chain([(top, ".git/info/exclude")])
        {
            match self
                .rules(folder, file)
                .matched_path_or_any_parents(path, false)
            {
                Match::None => {}
                found => return found.is_ignore(),
            }
        }
        let global = self
            .ignores
            .entry(PathBuf::new())
            .or_insert_with(|| GitignoreBuilder::new(top).build_global().0);
        global.matched_path_or_any_parents(path, false).is_ignore()
    }
}

/// Something readable that only the supervisor keeps from the agent, if there is any.
pub fn first_guarded_read(policy: &Policy) -> Option<String> {
    let files = &policy.files;
    let workspace = &policy.places.workspace;
    let mut classifier = Classifier::default();
    let limits_reads = |rule: &Rule| {
        rule.action() != RuleAction::Allow
            && rule.text.path.is_some()
            && rule.text.access != Some(Use::Write)
    };
    if let Some(rule) = policy.rules.matching(limits_reads).first() {
        return Some(format!("the rule for {}", rule.text));
    }
    if let Some(setting) = policy.inherited.first_wall(true) {
        return Some(setting);
    }
    // Landlock hides the rest.
    let is_exposed = |shape: &Shape| is_beneath(&shape.start, workspace) || shape.glob.is_some();
    let is_readable =
        |path: &PathBuf| rustix::fs::access(path, rustix::fs::Access::READ_OK).is_ok();
    let hidden = files.hidden().shapes().into_iter().filter(is_exposed);
    if let Some(path) = hidden
        .flat_map(|shape| shape.existing().unwrap_or(vec![shape.start]))
        .find(is_readable)
    {
        return Some(short_path(&path, workspace));
    }
    let mut folders = vec![workspace.clone()];
    let mut scanned = 0;
    while let Some(folder) = folders.pop() {
        for entry in folder
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .inspect(|_| scanned += 1)
        {
            match (
                entry.path(),
                entry.file_type().is_ok_and(|kind| kind.is_dir()),
            ) {
                (path, true) => {
                    folders.extend(Some(path).filter(|path| !files.is_never_secret(path)));
                }
                (path, false) if classifier.is_secret(&path, files) => {
                    return Some(short_path(&path, workspace));
                }
                _ => {}
            }
        }
        if scanned > 10 * MAX_SCANNED {
            return Some("a workspace that is too large to search for secrets".into());
        }
    }
    None
}

impl Secrets {
    pub fn new() -> Result<Self> {
        Ok(Self {
            opens: Watches::new()?,
            in_journal: AtomicBool::new(false),
            inner: Mutex::default(),
        })
    }

    fn watch(&self, path: &Path) {
        let mut inner = lock(&self.inner);
        inner.watched.extend(
            self.opens
                .add(path, Watched::Opens)
                .map(|watch| (watch, path.into())),
        );
    }

    pub fn release(&self, path: &Path) {
        let mut inner = lock(&self.inner);
        if inner.watched.values().any(|watched| watched == path) {
            inner.released.insert(path.into());
        }
    }

    fn take_opened(&self) -> Vec<i32> {
        self.opens
            .take()
            .into_iter()
            .filter(|sighting| sighting.kind == FileEvent::Open)
            .map(|sighting| sighting.watch)
            .collect()
    }
}

impl Gate {
    pub(super) fn is_secret(&self, path: &Path) -> bool {
        let files = &self.policy.files;
        let is_secret = files.has_secret_name(path)
            && lock(&self.secrets.inner).classifier.is_secret(path, files);
        if is_secret {
            self.secrets.watch(path);
        }
        is_secret
    }

    /// Finds the secrets at the top at once, and the deeper ones in the background.
    pub(super) fn watch_secrets(self: &Arc<Self>) {
        let mut folders = VecDeque::new();
        self.scan_for_secrets(&self.policy.places.workspace, &mut folders, 4096);
        let gate = self.clone();
        std::thread::spawn(move || {
            let mut scanned = 0;
            while let Some(folder) = folders.pop_front().filter(|_| scanned < MAX_SCANNED) {
                scanned += gate.scan_for_secrets(&folder, &mut folders, MAX_SCANNED);
            }
        });
    }

    fn scan_for_secrets(
        &self,
        folder: &Path,
        deeper: &mut VecDeque<PathBuf>,
        limit: usize,
    ) -> usize {
        let entries = folder
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .take(limit);
        let visit =
            |entry: &std::fs::DirEntry| match entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                true => deeper.extend(
                    Some(entry.path()).filter(|path| !self.policy.files.is_never_secret(path)),
                ),
                false if self.policy.files.forbidden(&entry.path(), true).is_some() => {
                    self.secrets.watch(&entry.path());
                }
                false => drop(self.is_secret(&entry.path())),
            };
        entries.inspect(visit).count()
    }

    /// Keeps the verdicts on secrets right across a write to `path`.
    pub(super) fn before_writing(&self, path: &Path, is_new: bool) {
        if let Some(folder) = path.parent().filter(|_| path.ends_with(".gitignore")) {
            lock(&self.secrets.inner)
                .classifier
                .rules(folder, ".gitignore");
        } else if self.policy.files.is_git_index(path) {
            lock(&self.secrets.inner)
                .classifier
                .tracked(&self.policy.files);
        } else if is_new && self.policy.files.has_secret_name(path) {
            lock(&self.secrets.inner).classifier.own.insert(path.into());
        } else if self.is_secret(path) {
            self.secrets.in_journal.store(true, Ordering::Relaxed);
        }
    }

    /// The kernel is about to open a path that the gate passed, and that the process may have changed since.
    pub fn read_left_to_kernel(&self) {
        lock(&self.secrets.inner).last_read = Some(Instant::now());
    }

    /// Runs work in which chiton itself may open a secret.
    pub(super) fn unwatched<T>(&self, work: impl FnOnce() -> T) -> T {
        if !self.secrets.in_journal.load(Ordering::Relaxed) {
            return work();
        }
        self.report_raced_reads();
        let result = work();
        self.secrets.take_opened();
        result
    }

    pub(super) fn report_raced_reads(&self) {
        for watch in self.secrets.take_opened() {
            let mut inner = lock(&self.secrets.inner);
            let is_suspect = inner
                .last_read
                .is_some_and(|time| time.elapsed() < SUSPECT_FOR);
            let Some(path) = inner.watched.get(&watch).cloned().filter(|_| is_suspect) else {
                continue;
            };
            if inner.released.insert(path.clone()) {
                drop(inner);
                let name = short_path(&path, &self.policy.places.workspace);
                let detail = format!(
                    "{name} was opened without approval: by a raced read, unless a program of yours opened it"
                );
                self.mark_secret_read(&mut self.state(), &path);
                let evidence = vec![format!(
                    "the kernel reported an open of {name} within {SUSPECT_FOR:?} of a read by the agent"
                )];
                let _ = self.record(
                    None,
                    Body::Finding(Finding::new(
                        "raced-secret-read",
                        Severity::High,
                        detail,
                        evidence,
                    )),
                );
            }
        }
    }
}

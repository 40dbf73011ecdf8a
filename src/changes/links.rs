//! Finds the other names of a hard-linked file. Only a search can, so its result is kept for a while.

use std::collections::{BTreeSet, HashMap};
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::sync::lock;

const MAX_SEARCHED: usize = 2_000_000;
/// The searches take at most about one part in this many of the time.
const REST: u32 = 20;

pub struct LinkFinder {
    workspace: PathBuf,
    cache: Mutex<Cache>,
}

#[derive(Default)]
struct Cache {
    /// By inode. Each name is checked before it is used.
    names: HashMap<u64, BTreeSet<PathBuf>>,
    next_search: Option<Instant>,
}

impl LinkFinder {
    pub fn new(workspace: &Path) -> Self {
        Self {
            workspace: workspace.into(),
            cache: Mutex::default(),
        }
    }

    /// Notes a name that a file is about to share.
    pub fn note(&self, inode: u64, path: &Path) {
        lock(&self.cache)
            .names
            .entry(inode)
            .or_default()
            .insert(path.into());
    }

    /// Also says whether those are all: a name outside the workspace, as in a package manager's store,
    /// is never found.
    pub fn other_names(&self, path: &Path) -> (Vec<PathBuf>, bool) {
        let Some(file) = path
            .symlink_metadata()
            .ok()
            .filter(|file| file.is_file() && file.nlink() > 1)
        else {
            return (Vec::new(), true);
        };
        let is_same = |name: &PathBuf| {
            let handle =
                crate::os::open_beneath(name, crate::os::HANDLE | rustix::fs::OFlags::NOFOLLOW);
            let other = handle
                .ok()
                .and_then(|handle| std::fs::File::from(handle).metadata().ok());
            other.is_some_and(|other| (other.dev(), other.ino()) == (file.dev(), file.ino()))
        };
        let mut cache = lock(&self.cache);
        loop {
            let names = cache.names.entry(file.ino()).or_default();
            names.insert(path.into());
            names.retain(is_same);
            let others: Vec<_> = names.iter().filter(|name| *name != path).cloned().collect();
            let are_all = others.len() as u64 + 1 >= file.nlink();
            if are_all || cache.next_search.is_some_and(|time| Instant::now() < time) {
                return (others, are_all);
            }
            let began = Instant::now();
            cache.names = self.search();
            cache.next_search =
                Some(Instant::now() + began.elapsed() * REST + Duration::from_millis(1));
        }
    }

    fn search(&self) -> HashMap<u64, BTreeSet<PathBuf>> {
        let mut folders = vec![self.workspace.clone()];
        let mut names = HashMap::<_, BTreeSet<_>>::new();
        while let Some(folder) = folders.pop()
            && names.len() < MAX_SEARCHED
        {
            for entry in folder.read_dir().into_iter().flatten().flatten() {
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(entry.path());
                } else {
                    names.entry(entry.ino()).or_default().insert(entry.path());
                }
            }
        }
        names.retain(|_, names| names.len() > 1);
        names
    }
}

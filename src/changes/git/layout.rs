//! Git folders, recognised as git does: by what they hold, whatever they are called.

use std::borrow::Borrow;
use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use crate::event::Change;

/// The names by which a git folder, or the top of a work tree, is known.
const LANDMARKS: [&str; 5] = ["HEAD", "objects", "refs", "commondir", ".git"];

/// The parts of a git folder that make sense only together.
const HISTORY: [&str; 7] = [
    "HEAD",
    "index",
    "refs",
    "packed-refs",
    "reftable",
    "logs",
    "objects",
];

/// Of folders. Paths mostly come in order, so an old one is seldom asked about again.
const MAX_REMEMBERED: usize = 50_000;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    GitFolder,
    WorkTree,
    Other,
}

/// Tells which paths lie in git folders. It looks at the disk, and at changes, which also show deleted folders.
#[derive(Default)]
pub struct Layout {
    changed_landmarks: HashSet<PathBuf>,
    kinds: RefCell<HashMap<PathBuf, Kind>>,
}

impl Layout {
    pub fn of(changes: impl IntoIterator<Item: Borrow<Change>>) -> Self {
        let landmark = |change: &Change| {
            let name = change.path.file_name()?;
            LANDMARKS
                .iter()
                .any(|landmark| name == *landmark)
                .then(|| change.path.0.clone())
        };
        let landmarks = changes
            .into_iter()
            .filter_map(|change| landmark(change.borrow()));
        Self {
            changed_landmarks: landmarks.collect(),
            kinds: RefCell::default(),
        }
    }

    fn kind(&self, folder: &Path) -> Kind {
        if let Some(kind) = RefCell::borrow(&self.kinds).get(folder) {
            return *kind;
        }
        let has = |name: &str| {
            let path = folder.join(name);
            self.changed_landmarks.contains(&path) || path.symlink_metadata().is_ok()
        };
        let kind = if has("HEAD") && (has("objects") && has("refs") || has("commondir")) {
            Kind::GitFolder
        } else if has(".git") {
            Kind::WorkTree
        } else {
            Kind::Other
        };
        let mut kinds = self.kinds.borrow_mut();
        if kinds.len() >= MAX_REMEMBERED {
            kinds.clear();
        }
        kinds.insert(folder.into(), kind);
        kind
    }

    /// The git folders that hold `path`, innermost first. A submodule's and a linked worktree's lie in another.
    /// A work tree can lie in one too, as in a bare clone, and its files are not git's.
    fn folders<'a>(&self, path: &'a Path) -> impl Iterator<Item = &'a Path> {
        let above = path
            .ancestors()
            .skip(1)
            .take_while(|folder| self.kind(folder) != Kind::WorkTree);
        let own = Some(path).filter(|path| {
            !self.changed_landmarks.is_empty()
                && self.changed_landmarks.contains(&path.join("HEAD"))
        });
        own.into_iter()
            .chain(above)
            .filter(|folder| self.kind(folder) == Kind::GitFolder)
    }

    pub fn is_git_folder(&self, folder: &Path) -> bool {
        self.kind(folder) == Kind::GitFolder
    }

    pub fn contains(&self, path: &Path) -> bool {
        self.folders(path).next().is_some()
    }

    /// Whether a change is git's own business, which people want counted and no patch can hold.
    pub fn is_internal(&self, change: &Change) -> bool {
        change.git_folder().is_some() || self.contains(&change.path)
    }

    /// The outermost git folder that holds `path`.
    pub fn repository<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        self.folders(path).last()
    }

    /// The git folder that `path` belongs to, and its name there.
    pub(super) fn locate<'a>(&self, path: &'a Path) -> Option<(&'a Path, &'a Path)> {
        let folder = self.folders(path).next()?;
        Some((folder, path.strip_prefix(folder).ok()?))
    }

    /// If `path` is part of a repository's history, all the parts: they make sense only together.
    pub fn history_around(&self, path: &Path) -> Vec<PathBuf> {
        let is_part = |name: &Path| HISTORY.iter().any(|part| name.starts_with(part));
        match self.locate(path) {
            Some((folder, name)) if is_part(name) => {
                HISTORY.iter().map(|part| folder.join(part)).collect()
            }
            _ => Vec::new(),
        }
    }

    pub fn is_object(&self, path: &Path) -> bool {
        let stores = ["objects", "lfs/objects", "annex/objects"];
        self.locate(path)
            .is_some_and(|(_, name)| stores.iter().any(|store| name.starts_with(store)))
    }
}

//! The trees that a kernel is told to open. It cannot leave out a part of one, so they are split around their holes.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::policy::fixed::Confinement;
use crate::policy::is_beneath;

#[derive(Default)]
pub struct Roots {
    pub folders: BTreeSet<PathBuf>,
    pub files: BTreeSet<PathBuf>,
    pub links: BTreeSet<PathBuf>,
}

impl Roots {
    pub fn new<'a>(
        tops: impl IntoIterator<Item = &'a Path>,
        holes: impl IntoIterator<Item = &'a Path>,
    ) -> Self {
        let is_reachable =
            |hole: &&Path| rustix::fs::access(*hole, rustix::fs::Access::READ_OK).is_ok();
        let holes: Vec<&Path> = holes.into_iter().filter(is_reachable).collect();
        let mut roots = Self::default();
        for root in tops {
            roots.add(root, &holes);
        }
        roots
    }

    /// Those to read and those to write. `whole` is never split, as nothing new could be made at its top.
    pub fn of(confinement: &Confinement, holes: &[PathBuf], whole: Option<&Path>) -> [Self; 2] {
        let is_hole = |hole: &&Path| !whole.is_some_and(|whole| is_beneath(hole, whole));
        let holes = || {
            holes
                .iter()
                .chain([&confinement.home])
                .map(PathBuf::as_path)
                .filter(is_hole)
        };
        [&confinement.read, &confinement.write]
            .map(|tops| Self::new(tops.iter().map(PathBuf::as_path), holes()))
    }

    fn add(&mut self, path: &Path, holes: &[&Path]) {
        let Ok(found) = path.symlink_metadata() else {
            return;
        };
        if found.is_file() {
            self.files.insert(path.into());
        } else if found.is_symlink() {
            self.links.insert(path.into());
        } else if found.is_dir()
            && !holes
                .iter()
                .any(|hole| is_beneath(hole, path) && *hole != path)
        {
            self.folders.insert(path.into());
        } else if found.is_dir() {
            let children = path
                .read_dir()
                .into_iter()
                .flatten()
                .flatten()
                .map(|entry| entry.path());
            for child in children.filter(|child| !holes.contains(&child.as_path())) {
                self.add(&child, holes);
            }
        }
    }

    /// A rule on a single file stays on its inode when the file is replaced, so only folders count here.
    pub fn can_read(&self, path: &Path) -> bool {
        self.folders.iter().any(|folder| is_beneath(path, folder))
    }

    pub fn can_run(&self, path: &Path) -> bool {
        self.files.contains(path) || self.can_read(path)
    }

    pub fn all(&self) -> Vec<OsString> {
        self.folders
            .iter()
            .chain(&self.files)
            .map(Into::into)
            .collect()
    }
}

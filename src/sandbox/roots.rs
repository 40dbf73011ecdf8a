//! The trees that the kernel is told to allow.
//!
//! Landlock and bind mounts cannot leave out part of a tree. So a tree with a *hole*, a path that must stay
//! closed, is split: to allow `/a` but not `/a/b`, every other child of `/a` becomes a root.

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

    /// The roots to read and the roots to write. Holes in `whole` are ignored, because once a folder is split
    /// nothing new can be created in it.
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
        } else if found.is_dir() {
            self.add_folder(path, holes);
        }
    }

    fn add_folder(&mut self, folder: &Path, holes: &[&Path]) {
        let has_hole = holes
            .iter()
            .any(|hole| is_beneath(hole, folder) && *hole != folder);
        if !has_hole {
            self.folders.insert(folder.into());
            return;
        }
        let Ok(children) = folder.read_dir() else {
            return;
        };
        for child in children.flatten() {
            let child = child.path();
            if !holes.contains(&child.as_path()) {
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

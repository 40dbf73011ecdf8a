//! One change for each path, in path order. It is a plain list, as a map would take twice the memory.

use std::path::{Path, PathBuf};

use crate::event::Change;

#[derive(Default)]
pub struct Planned(Vec<Change>);

/// The change of `path`, in a list that is in path order.
pub fn find<'a>(changes: &'a [Change], path: &Path) -> Option<&'a Change> {
    changes.get(place_of(changes, path).ok()?)
}

fn place_of(changes: &[Change], path: &Path) -> Result<usize, usize> {
    changes.binary_search_by(|change| (*change.path).cmp(path))
}

impl Planned {
    /// No path may be there twice.
    pub fn of(mut changes: Vec<Change>) -> Self {
        changes.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        Self(changes)
    }

    pub fn get(&self, path: &Path) -> Option<&Change> {
        find(&self.0, path)
    }

    pub fn get_mut(&mut self, path: &Path) -> Option<&mut Change> {
        let place = place_of(&self.0, path).ok()?;
        self.0.get_mut(place)
    }

    pub fn contains(&self, path: &Path) -> bool {
        self.get(path).is_some()
    }

    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.0.iter().map(|change| &change.path.0)
    }

    pub fn iter(&self) -> std::slice::Iter<'_, Change> {
        self.0.iter()
    }

    pub fn retain(&mut self, keep: impl FnMut(&Change) -> bool) {
        self.0.retain(keep);
    }

    pub fn into_vec(self) -> Vec<Change> {
        self.0
    }
}

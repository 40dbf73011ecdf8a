//! Hard links: a file with several names can be changed under the rules of any one of them.

use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::Gate;
use crate::changes::Keep;
use crate::event::Access;
use crate::policy::Zone;

const MAX_SEARCHED: usize = 1_000_000;

impl Gate {
    /// Whether a second name for a file could be used to change it unseen. If so, programs must copy.
    pub fn may_link(&self, from: &Path, to: &Path) -> bool {
        let files = &self.policy.files;
        let area = |path: &Path| match files.zone(path) {
            _ if files.forbidden(path, true).is_some()
                || self.is_secret(path)
                || self.limiting_rule(&Access::write(path)).is_some() =>
            {
                None
            }
            Zone::Outside => self.is_temp(path).then_some(Keep::IfPossible),
            _ if files.is_vetted(path) => None,
            Zone::State => Some(Keep::IfPossible),
            Zone::Work if files.is_unversioned(path) => Some(Keep::Never),
            Zone::Work => Some(Keep::Always),
        };
        area(from).is_some() && area(from) == area(to)
    }

    /// The other names of a workspace file. None if it has one elsewhere, as in a package manager's store.
    pub(super) fn other_names(&self, path: &Path) -> Option<Vec<PathBuf>> {
        let (files, mut names) = (&self.policy.files, Vec::new());
        let is_linked = |file: &std::fs::Metadata| file.is_file() && file.nlink() > 1;
        let is_versioned = || files.zone(path) == Zone::Work && !files.is_unversioned(path);
        let Some(file) = path.symlink_metadata().ok().filter(|file| is_linked(file) && is_versioned()) else {
            return Some(names);
        };
        let (mut folders, mut searched) = (vec![self.policy.places.workspace.clone()], 0);
        while let Some(folder) = folders.pop().filter(|_| searched < MAX_SEARCHED) {
            for entry in folder.read_dir().into_iter().flatten().flatten() {
                searched += 1;
                if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    folders.push(entry.path());
                } else if entry.ino() == file.ino() && entry.path() != path {
                    names.extend(
                        entry.metadata().is_ok_and(|found| found.dev() == file.dev()).then(|| entry.path()),
                    );
                }
            }
            if names.len() as u64 + 1 >= file.nlink() {
                return Some(names);
            }
        }
        None
    }
}

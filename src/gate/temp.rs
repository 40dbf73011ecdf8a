//! Which entries of `/tmp` and its like are the agent's own.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::error::Result;
use crate::os::{FileIdentity, identity};
use crate::policy::{is_temp_folder, temp_entry};
use crate::sync::lock;
use crate::timeline::Store;

#[derive(Default)]
pub(super) struct TempFiles {
    own: Mutex<HashMap<PathBuf, FileIdentity>>,
}

impl TempFiles {
    /// True for a name that is free, and for anything in an entry that an agent made.
    pub fn may_change(&self, path: &Path, store: &Store) -> bool {
        let Some(entry) = temp_entry(path) else {
            return false;
        };
        identity(entry).is_none_or(|identity| {
            lock(&self.own).get(entry) == Some(&identity)
                || store.temp_files().contains(&entry.into(), &identity)
        })
    }

    /// Notes the result of a change that `may_change` allowed.
    pub fn changed(&self, path: &Path) {
        if temp_entry(path) == Some(path) {
            match identity(path) {
                Some(identity) => lock(&self.own).insert(path.into(), identity),
                None => lock(&self.own).remove(path),
            };
        }
    }

    /// So that the next session can use the same fixed name again.
    pub fn remember(&self, store: &Store) -> Result<()> {
        let own = lock(&self.own);
        let mut left = own
            .iter()
            .filter(|(path, known)| identity(path).as_ref() == Some(known));
        left.try_for_each(|(path, identity)| store.temp_files().add(&path.into(), identity))
    }
}

impl super::Gate {
    /// Gives the agent a folder that chiton made for it.
    pub fn adopt_temp(&self, folder: &Path) {
        self.temp.changed(folder);
    }

    pub fn is_temp(&self, path: &Path) -> bool {
        let is_outside = self.policy.files.zone(path) == crate::policy::Zone::Outside;
        is_outside && (is_temp_folder(path) || self.temp.may_change(path, &self.store))
    }
}

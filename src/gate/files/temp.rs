//! Which entries of `/tmp` and its like are the agent's own.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use crate::error::Result;
use crate::gate::context::Context;
use crate::os::{FileIdentity, identity};
use crate::policy::{Zone, is_temp_folder, temp_entry};
use crate::sync::lock;

pub struct TempFiles {
    context: Arc<Context>,
    own: Mutex<HashMap<PathBuf, FileIdentity>>,
}

impl TempFiles {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            context,
            own: Mutex::default(),
        }
    }

    /// Whether the agent may treat this path as scratch space.
    pub fn contains(&self, path: &Path) -> bool {
        self.context.policy.files.zone(path) == Zone::Outside
            && (is_temp_folder(path) || self.may_change(path))
    }

    /// True for a name that is free, and for anything in an entry that an agent made.
    pub fn may_change(&self, path: &Path) -> bool {
        let Some(entry) = temp_entry(path) else {
            return false;
        };
        identity(entry).is_none_or(|identity| {
            lock(&self.own).get(entry) == Some(&identity)
                || self
                    .context
                    .store
                    .temp_files()
                    .contains(&entry.into(), &identity)
        })
    }

    /// Takes whatever is now at `path` for the agent's.
    pub fn adopt(&self, path: &Path) {
        if temp_entry(path) == Some(path) {
            match identity(path) {
                Some(identity) => lock(&self.own).insert(path.into(), identity),
                None => lock(&self.own).remove(path),
            };
        }
    }

    /// So that the next session can use the same fixed name again.
    pub fn remember(&self) -> Result<()> {
        for (path, known) in lock(&self.own).iter() {
            if identity(path).as_ref() == Some(known) {
                self.context.store.temp_files().add(&path.into(), known)?;
            }
        }
        Ok(())
    }
}

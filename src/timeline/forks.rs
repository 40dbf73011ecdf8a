//! The list of forks. Their files live outside the store.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::database::{Db, from_json, path_at, to_json};
use crate::error::Result;
use crate::event::FilePath;

#[derive(Debug, Clone, PartialEq)]
pub struct Fork {
    /// The copy, and what it is a copy of.
    pub root: FilePath,
    pub origin: FilePath,
    pub is_merged: bool,
}

impl Fork {
    /// Its folder is `RANDOM-NAME`, so that a new fork of the same name has neither its sessions nor its conversations.
    pub fn name(&self) -> String {
        let folder = self.root.parent().and_then(|folder| folder.file_name());
        let folder = folder.unwrap_or_default().to_string_lossy();
        folder
            .split_once('-')
            .map_or(&*folder, |(_, name)| name)
            .into()
    }
}

pub struct ForkTable<'a> {
    pub(super) db: &'a Db,
}

impl ForkTable<'_> {
    /// `base` is what the fork started from.
    pub fn save(&self, fork: &Fork, base: &impl Serialize) -> Result<()> {
        let insert = "INSERT OR REPLACE INTO forks VALUES (?, ?, ?, ?)";
        self.db.write(|db| {
            db.execute(
                insert,
                (
                    fork.root.encode(),
                    fork.origin.encode(),
                    fork.is_merged,
                    to_json(base)?,
                ),
            )
            .map(drop)
        })
    }

    pub fn list(&self) -> Result<Vec<Fork>> {
        self.db.read(|db| {
            let mut query = db.prepare("SELECT root, origin, is_merged FROM forks")?;
            query
                .query_map([], |row| {
                    Ok(Fork {
                        root: path_at(row, 0)?,
                        origin: path_at(row, 1)?,
                        is_merged: row.get(2)?,
                    })
                })?
                .collect()
        })
    }

    pub fn base<T: DeserializeOwned>(&self, fork: &Fork) -> Result<T> {
        let read = |row: &rusqlite::Row| from_json(row, 0);
        self.db.read(|db| {
            db.query_row(
                "SELECT base FROM forks WHERE root = ?",
                [fork.root.encode()],
                read,
            )
        })
    }

    pub fn forget(&self, fork: &Fork) -> Result<()> {
        self.db.write(|db| {
            db.execute("DELETE FROM forks WHERE root = ?", [fork.root.encode()])
                .map(drop)
        })
    }
}

//! The list of forks. Their files live outside the store.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Store, from_json, to_json};
use crate::error::Result;
use crate::event::FilePath;

#[derive(Debug, Clone, PartialEq)]
pub struct Fork {
    /// The copy, and what it is a copy of.
    pub root: FilePath,
    pub origin: FilePath,
    pub is_merged: bool,
}

impl Store {
    /// `base` is what the fork started from.
    pub fn save_fork(&self, fork: &Fork, base: &impl Serialize) -> Result<()> {
        let insert = "INSERT OR REPLACE INTO forks VALUES (?, ?, ?, ?)";
        self.with(|db| {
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

    pub fn forks(&self) -> Result<Vec<Fork>> {
        self.with(|db| {
            let path = |row: &rusqlite::Row, column| {
                row.get::<_, String>(column)
                    .map(|text| FilePath::decode(&text))
            };
            let mut query = db.prepare("SELECT root, origin, is_merged FROM forks")?;
            query
                .query_map([], |row| {
                    Ok(Fork {
                        root: path(row, 0)?,
                        origin: path(row, 1)?,
                        is_merged: row.get(2)?,
                    })
                })?
                .collect()
        })
    }

    pub fn fork_base<T: DeserializeOwned>(&self, fork: &Fork) -> Result<T> {
        let read = |row: &rusqlite::Row| from_json(row, 0);
        self.with(|db| {
            db.query_row(
                "SELECT base FROM forks WHERE root = ?",
                [fork.root.encode()],
                read,
            )
        })
    }

    pub fn forget_fork(&self, fork: &Fork) -> Result<()> {
        self.with(|db| {
            db.execute("DELETE FROM forks WHERE root = ?", [fork.root.encode()])
                .map(drop)
        })
    }
}

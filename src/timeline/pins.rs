//! The definitions of MCP tools as they were when the user first used them, or last accepted them.

use std::path::Path;

use serde::Serialize;
use serde_json::Value;

use super::database::{Db, from_json, path_at};
use crate::error::Result;
use crate::event::FilePath;

#[derive(Debug, Clone, Serialize)]
pub struct Pin {
    pub server: String,
    /// Tells two servers of one name apart.
    pub program: String,
    pub tool: String,
    pub definition: Value,
    /// Where it was last offered.
    pub workspace: FilePath,
}

pub struct PinTable<'a> {
    pub(super) db: &'a Db,
}

impl PinTable<'_> {
    pub fn list(&self) -> Result<Vec<Pin>> {
        let read = |row: &rusqlite::Row| {
            let workspace = path_at(row, 4)?;
            Ok(Pin {
                server: row.get(0)?,
                program: row.get(1)?,
                tool: row.get(2)?,
                definition: from_json(row, 3)?,
                workspace,
            })
        };
        self.db.read(|db| {
            db.prepare("SELECT * FROM pins ORDER BY server, program, tool")?
                .query_map([], read)?
                .collect()
        })
    }

    pub fn save<'a>(
        &self,
        (server, program): (&str, &str),
        tools: impl IntoIterator<Item = (&'a str, &'a Value)>,
        workspace: &Path,
    ) -> Result<()> {
        let workspace = FilePath::from(workspace).encode();
        self.db.transact(|db| {
            let mut insert = db.prepare("INSERT OR REPLACE INTO pins VALUES (?, ?, ?, ?, ?)")?;
            for (tool, definition) in tools {
                insert.execute([server, program, tool, &definition.to_string(), &workspace])?;
            }
            Ok(())
        })
    }

    /// Returns how many there were.
    pub fn forget(&self, server: &str) -> Result<usize> {
        self.db
            .execute("DELETE FROM pins WHERE server = ?", [server])
    }
}

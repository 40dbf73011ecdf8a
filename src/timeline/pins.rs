//! The definitions of MCP tools as they were when the user first used them, or last accepted them.

use std::path::Path;

use serde::Serialize;
use serde_json::Value;

use super::{Store, from_json};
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

impl Store {
    pub fn pins(&self) -> Result<Vec<Pin>> {
        let read = |row: &rusqlite::Row| {
            let workspace = FilePath::decode(row.get_ref(4)?.as_str()?);
            Ok(Pin {
                server: row.get(0)?,
                program: row.get(1)?,
                tool: row.get(2)?,
                definition: from_json(row, 3)?,
                workspace,
            })
        };
        self.with(|db| {
            db.prepare("SELECT * FROM pins ORDER BY server, program, tool")?
                .query_map([], read)?
                .collect()
        })
    }

    pub fn pin<'a>(
        &self,
        (server, program): (&str, &str),
        tools: impl IntoIterator<Item = (&'a str, &'a Value)>,
        workspace: &Path,
    ) -> Result<()> {
        let workspace = FilePath::from(workspace).encode();
        self.transact(|db| {
            let mut insert = db.prepare("INSERT OR REPLACE INTO pins VALUES (?, ?, ?, ?, ?)")?;
            tools.into_iter().try_for_each(|(tool, definition)| {
                insert
                    .execute([server, program, tool, &definition.to_string(), &workspace])
                    .map(drop)
            })
        })
    }

    /// Returns how many there were.
    pub fn forget_pins(&self, server: &str) -> Result<usize> {
        self.with(|db| db.execute("DELETE FROM pins WHERE server = ?", [server]))
    }
}

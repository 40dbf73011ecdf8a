//! The old state of each path whose write has begun and has no event yet. Recovery starts from these.
//!
//! They are records of the session's log. Only sessions of store formats 1 and 2 have them in the database.

use serde::{Deserialize, Serialize};

use super::database::{Db, from_json, path_at};
use crate::error::Result;
use crate::event::{CallId, FilePath, FileState, SessionId};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct OpenWrite {
    pub path: FilePath,
    pub call: Option<CallId>,
    pub before: FileState,
}

pub struct OpenWriteTable<'a> {
    pub(super) db: &'a Db,
}

impl OpenWriteTable<'_> {
    pub fn list(&self, session: &SessionId) -> Result<Vec<OpenWrite>> {
        let read = |row: &rusqlite::Row| {
            Ok(OpenWrite {
                path: path_at(row, 0)?,
                call: row.get::<_, Option<u32>>(1)?.map(CallId),
                before: from_json(row, 2)?,
            })
        };
        let query = "SELECT path, call, before FROM open_writes WHERE session = ?";
        self.db
            .read(|db| db.prepare(query)?.query_map([&session.0], read)?.collect())
    }
}

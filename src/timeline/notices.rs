//! Changed instruction files that the user has yet to keep or revert.

use rusqlite::{Row, params};

use super::database::{Db, path_at};
use crate::error::Result;
use crate::event::{FilePath, SessionId};

/// An instruction file that a session changed.
pub struct Notice {
    pub session: SessionId,
    pub path: FilePath,
    pub is_told: bool,
}

pub struct NoticeTable<'a> {
    pub(super) db: &'a Db,
}

impl NoticeTable<'_> {
    pub fn save(&self, notice: &Notice) -> Result<()> {
        let row = params![notice.session.0, notice.path.encode(), notice.is_told];
        self.db
            .execute("INSERT OR REPLACE INTO notices VALUES (?, ?, ?)", row)?;
        Ok(())
    }

    pub fn remove(&self, notice: &Notice) -> Result<()> {
        let delete = "DELETE FROM notices WHERE session = ? AND path = ?";
        self.db
            .execute(delete, [&notice.session.0, &notice.path.encode()])?;
        Ok(())
    }

    /// Newest first, which is the order to revert them in.
    pub fn list(&self) -> Result<Vec<Notice>> {
        let read = |row: &Row| {
            let path = path_at(row, 1)?;
            Ok(Notice {
                session: SessionId(row.get(0)?),
                path,
                is_told: row.get(2)?,
            })
        };
        let query = "SELECT session, path, is_told FROM notices JOIN sessions ON id = session ORDER BY sessions.rowid DESC";
        self.db
            .read(|db| db.prepare(query)?.query_map([], read)?.collect())
    }
}

//! What each scanned workspace held when it was last looked at.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use rusqlite::{OptionalExtension, Row, params};

use super::{Store, from_json, to_json};
use crate::error::Result;
use crate::event::{FilePath, FileState, SessionId};

pub struct Known {
    /// While it stays the same, so does the state. None if it cannot be trusted.
    pub stamp: Option<String>,
    pub state: FileState,
}

impl Store {
    pub fn baseline(&self, workspace: &Path) -> Result<BTreeMap<PathBuf, Known>> {
        let read = |row: &Row| {
            Ok((
                FilePath::decode(row.get_ref(0)?.as_str()?).0,
                Known { stamp: row.get(1)?, state: from_json(row, 2)? },
            ))
        };
        let query = "SELECT path, stamp, state FROM baselines WHERE workspace = ?";
        self.with(|db| db.prepare(query)?.query_map([FilePath::from(workspace).encode()], read)?.collect())
    }

    /// None is for a path that is gone.
    pub fn save_baseline<'a>(
        &self,
        workspace: &Path,
        paths: impl IntoIterator<Item = (&'a Path, Option<&'a Known>)>,
    ) -> Result<()> {
        let workspace = FilePath::from(workspace).encode();
        self.transact(|db| {
            for (path, known) in paths {
                let path = FilePath::from(path).encode();
                match known {
                    Some(Known { stamp, state }) => db
                        .prepare_cached("INSERT OR REPLACE INTO baselines VALUES (?, ?, ?, ?)")?
                        .execute(params![workspace, path, stamp, to_json(state)?])?,
                    None => db
                        .prepare_cached("DELETE FROM baselines WHERE workspace = ? AND path = ?")?
                        .execute([&workspace, &path])?,
                };
            }
            self.count_blobs(db)
        })
    }

    /// Until `end_scanning`, a crash leaves changes to be found. `unversioned` are the folders to leave out then.
    pub fn begin_scanning(&self, session: &SessionId, unversioned: &[FilePath]) -> Result<()> {
        self.with(|db| {
            db.execute("INSERT OR REPLACE INTO scanning VALUES (?, ?)", [&session.0, &to_json(&unversioned)?])
                .map(drop)
        })
    }

    pub fn end_scanning(&self, session: &SessionId) -> Result<()> {
        self.with(|db| db.execute("DELETE FROM scanning WHERE session = ?", [&session.0]).map(drop))
    }

    pub fn scanned_by(&self, session: &SessionId) -> Result<Option<(FilePath, Vec<FilePath>)>> {
        let read = |row: &Row| Ok((FilePath::decode(row.get_ref(0)?.as_str()?), from_json(row, 1)?));
        let query =
            "SELECT workspace, unversioned FROM scanning JOIN sessions ON id = session WHERE session = ?";
        self.with(|db| db.query_row(query, [&session.0], read).optional())
    }
}

//! What each scanned workspace held when it was last looked at.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rusqlite::{OptionalExtension, Row, params};

use super::{Store, from_json, to_json};
use crate::error::{Context, Result};
use crate::event::{FilePath, FileState, SessionId};

pub struct Known {
    /// While it stays the same, so does the state. None if it cannot be trusted.
    pub stamp: Option<String>,
    pub state: FileState,
}

/// Keeps `gc` from deleting a workspace's baseline.
pub struct BaselineLock {
    _file: File,
}

impl Store {
    /// Each user of the baseline holds a shared lock on it. It is modified whenever the content has been checked.
    pub(super) fn baseline_lock(&self, workspace: &Path) -> io::Result<File> {
        let name = format!(
            "baseline-{:.16}",
            blake3::hash(workspace.as_os_str().as_encoded_bytes()).to_hex()
        );
        File::options()
            .create(true)
            .append(true)
            .open(self.run_folder().join(name))
    }

    /// A file whose stored content is damaged has no stamp, so that the next scan stores it afresh.
    pub fn baseline(&self, workspace: &Path) -> Result<(BTreeMap<PathBuf, Known>, BaselineLock)> {
        let lock = self
            .baseline_lock(workspace)
            .and_then(|file| file.lock_shared().map(|()| file));
        let mut lock = lock.context("cannot lock the workspace's baseline")?;
        let about = lock.metadata().ok().filter(|about| about.len() > 0);
        let checked = about
            .and_then(|about| about.modified().ok())
            .unwrap_or(SystemTime::UNIX_EPOCH);
        let mut known = self.read_baseline(workspace)?;
        let mut is_sound = HashMap::new();
        for file in known.values_mut() {
            let Some(blob) = file.state.blob() else {
                continue;
            };
            if !*is_sound
                .entry(blob.clone())
                .or_insert_with(|| self.blobs.reuse_if_checked(blob, checked))
            {
                file.stamp = None;
            }
        }
        if is_sound.values().all(|is_sound| *is_sound) {
            // If this fails, the content is only checked again.
            let _ = lock
                .set_len(0)
                .and_then(|()| lock.write_all(b"\n"))
                .and_then(|()| lock.set_modified(SystemTime::now()));
        }
        Ok((known, BaselineLock { _file: lock }))
    }

    fn read_baseline(&self, workspace: &Path) -> Result<BTreeMap<PathBuf, Known>> {
        let read = |row: &Row| {
            Ok((
                FilePath::decode(row.get_ref(0)?.as_str()?).0,
                Known {
                    stamp: row.get(1)?,
                    state: from_json(row, 2)?,
                },
            ))
        };
        let query = "SELECT path, stamp, state FROM baselines WHERE workspace = ?";
        self.with(|db| {
            db.prepare(query)?
                .query_map([FilePath::from(workspace).encode()], read)?
                .collect()
        })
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
            db.execute(
                "INSERT OR REPLACE INTO scanning VALUES (?, ?)",
                [&session.0, &to_json(&unversioned)?],
            )
            .map(drop)
        })
    }

    pub fn end_scanning(&self, session: &SessionId) -> Result<()> {
        self.with(|db| {
            db.execute("DELETE FROM scanning WHERE session = ?", [&session.0])
                .map(drop)
        })
    }

    pub fn scanned_by(&self, session: &SessionId) -> Result<Option<(FilePath, Vec<FilePath>)>> {
        let read = |row: &Row| {
            Ok((
                FilePath::decode(row.get_ref(0)?.as_str()?),
                from_json(row, 1)?,
            ))
        };
        let query = "SELECT workspace, unversioned FROM scanning JOIN sessions ON id = session WHERE session = ?";
        self.with(|db| db.query_row(query, [&session.0], read).optional())
    }
}

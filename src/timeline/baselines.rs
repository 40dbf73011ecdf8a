//! What each scanned workspace held when it was last looked at.

use std::collections::{BTreeMap, HashMap};
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rusqlite::{OptionalExtension, Row, params};

use super::Store;
use super::database::{from_json, path_at, to_json};
use crate::error::{Context, Result};
use crate::event::{FilePath, FileState, SessionId};

/// A file could change again within one tick of its clock, and some file systems tick this slowly.
const FRESH_SECONDS: i64 = 2;

/// A file's mode, inode number, size and times. While they stay the same, a scan does not read the file.
#[derive(Debug, PartialEq)]
pub struct ScanStamp(String);

impl ScanStamp {
    /// None for a file that changed so lately that it could change again and look the same.
    pub fn of(metadata: &Metadata, now: jiff::Timestamp) -> Option<Self> {
        let now = now.as_second();
        if now - metadata.ctime() <= FRESH_SECONDS
            || (now - metadata.mtime()).abs() <= FRESH_SECONDS
        {
            return None;
        }
        let file = (metadata.mode(), metadata.ino(), metadata.len());
        let times = [
            metadata.mtime(),
            metadata.mtime_nsec(),
            metadata.ctime(),
            metadata.ctime_nsec(),
        ];
        Some(Self(format!("{file:?}{times:?}")))
    }
}

pub struct BaselineFile {
    /// None if the next scan must read the file again.
    pub stamp: Option<ScanStamp>,
    pub state: FileState,
}

/// What a running session scans.
pub struct ScanScope {
    pub workspace: FilePath,
    /// The folders that it leaves out.
    pub unversioned: Vec<FilePath>,
}

/// Keeps `gc` from deleting a workspace's baseline.
pub struct BaselineLock {
    _file: File,
}

pub struct BaselineTable<'a> {
    pub(super) store: &'a Store,
}

impl BaselineTable<'_> {
    /// Each user of the baseline holds a shared lock on it. Its mtime says when the content was last checked.
    pub(super) fn lock_file(&self, workspace: &Path) -> io::Result<File> {
        let name = format!(
            "baseline-{:.16}",
            blake3::hash(workspace.as_os_str().as_encoded_bytes()).to_hex()
        );
        File::options()
            .create(true)
            .append(true)
            .open(self.store.run_folder().join(name))
    }

    /// A file whose stored content is damaged has no stamp, so that the next scan stores it afresh.
    pub fn load(
        &self,
        workspace: &Path,
    ) -> Result<(BTreeMap<PathBuf, BaselineFile>, BaselineLock)> {
        let lock = self
            .lock_file(workspace)
            .and_then(|file| file.lock_shared().map(|()| file));
        let mut lock = lock.context("cannot lock the workspace's baseline")?;
        let metadata = lock.metadata().ok().filter(|metadata| metadata.len() > 0);
        let checked = metadata
            .and_then(|metadata| metadata.modified().ok())
            .unwrap_or(SystemTime::UNIX_EPOCH);
        let mut known = self.read(workspace)?;
        let mut is_sound = HashMap::new();
        for file in known.values_mut() {
            let Some(blob) = file.state.blob() else {
                continue;
            };
            if !*is_sound
                .entry(blob.clone())
                .or_insert_with(|| self.store.blobs.reuse_if_checked(blob, checked))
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

    fn read(&self, workspace: &Path) -> Result<BTreeMap<PathBuf, BaselineFile>> {
        let read = |row: &Row| {
            Ok((
                path_at(row, 0)?.0,
                BaselineFile {
                    stamp: row.get::<_, Option<String>>(1)?.map(ScanStamp),
                    state: from_json(row, 2)?,
                },
            ))
        };
        let query = "SELECT path, stamp, state FROM baselines WHERE workspace = ?";
        self.store.db.read(|db| {
            db.prepare(query)?
                .query_map([FilePath::from(workspace).encode()], read)?
                .collect()
        })
    }

    /// None is for a path that is gone.
    pub fn save<'a>(
        &self,
        workspace: &Path,
        paths: impl IntoIterator<Item = (&'a Path, Option<&'a BaselineFile>)>,
    ) -> Result<()> {
        let workspace = FilePath::from(workspace).encode();
        self.store.db.transact(|db| {
            for (path, known) in paths {
                let path = FilePath::from(path).encode();
                match known {
                    Some(BaselineFile { stamp, state }) => db
                        .prepare_cached("INSERT OR REPLACE INTO baselines VALUES (?, ?, ?, ?)")?
                        .execute(params![
                            workspace,
                            path,
                            stamp.as_ref().map(|stamp| &stamp.0),
                            to_json(state)?
                        ])?,
                    None => db
                        .prepare_cached("DELETE FROM baselines WHERE workspace = ? AND path = ?")?
                        .execute([&workspace, &path])?,
                };
            }
            self.store.update_usage(db)
        })
    }

    /// Until `end_scanning`, a crash leaves changes to be found. `unversioned` are the folders to leave out then.
    pub fn begin_scanning(&self, session: &SessionId, unversioned: &[FilePath]) -> Result<()> {
        self.store.db.write(|db| {
            db.execute(
                "INSERT OR REPLACE INTO scanning VALUES (?, ?)",
                [&session.0, &to_json(&unversioned)?],
            )
            .map(drop)
        })
    }

    pub fn end_scanning(&self, session: &SessionId) -> Result<()> {
        self.store
            .db
            .execute("DELETE FROM scanning WHERE session = ?", [&session.0])?;
        Ok(())
    }

    pub fn scanned_by(&self, session: &SessionId) -> Result<Option<ScanScope>> {
        let read = |row: &Row| {
            Ok(ScanScope {
                workspace: path_at(row, 0)?,
                unversioned: from_json(row, 1)?,
            })
        };
        let query = "SELECT workspace, unversioned FROM scanning JOIN sessions ON id = session WHERE session = ?";
        self.store
            .db
            .read(|db| db.query_row(query, [&session.0], read).optional())
    }
}

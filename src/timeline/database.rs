//! The SQLite connections, and the conversions that every table needs.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use rusqlite::types::{FromSql, FromSqlResult, ValueRef};
use rusqlite::{Connection, ErrorCode, Transaction, TransactionBehavior};

use crate::error::{Error, Result};
use crate::event::{BlobId, FilePath};
use crate::sync::lock;

pub const IF_UNUSABLE: &str =
    "check its owner and free space, or set XDG_DATA_HOME to keep a new store elsewhere";
pub const IF_DAMAGED: &str = "chiton leaves it as it is, and `chiton verify` may say where; restore that folder from a backup, or move it aside to start afresh";
const IF_LOCKED: &str = "resume a chiton that is suspended (`fg`), or close the program that has timeline.db open, and try again";

/// Each thread that reads at the same time has a connection of its own. This many are kept.
const MAX_IDLE_READERS: usize = 4;
/// How long a write waits for another process's.
pub const PATIENCE: Duration = Duration::from_secs(30);
const A_MOMENT: Duration = Duration::from_millis(200);

pub struct Db {
    writer: Mutex<Connection>,
    readers: Mutex<Vec<Connection>>,
    /// The store's folder.
    folder: PathBuf,
}

pub fn open(folder: &Path) -> rusqlite::Result<Connection> {
    let db = Connection::open(folder.join("timeline.db"))?;
    db.busy_timeout(PATIENCE)?;
    db.set_prepared_statement_cache_capacity(64);
    Ok(db)
}

impl Db {
    pub fn new(writer: Connection, folder: &Path) -> Self {
        Self {
            writer: Mutex::new(writer),
            readers: Mutex::default(),
            folder: folder.into(),
        }
    }

    fn explain(&self, error: &rusqlite::Error) -> Error {
        let step = format!("cannot use the store in {}", self.folder.display());
        explain(error, &step)
    }

    /// Runs a query that only reads. It waits for no writer, in this process or another.
    pub fn read<T>(&self, query: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Result<T> {
        let idle = lock(&self.readers).pop();
        let connect = || {
            let db = open(&self.folder)?;
            db.pragma_update(None, "query_only", true)?;
            Ok(db)
        };
        let mut db = idle
            .map_or_else(connect, Ok)
            .map_err(|error| self.explain(&error))?;
        let result = query(&mut db);
        let mut readers = lock(&self.readers);
        if readers.len() < MAX_IDLE_READERS {
            readers.push(db);
        }
        result.map_err(|error| self.explain(&error))
    }

    /// Runs `change` on the one connection that may write. Nothing that the agent waits for may call this.
    pub fn write<T>(
        &self,
        change: impl FnOnce(&mut Connection) -> rusqlite::Result<T>,
    ) -> Result<T> {
        change(&mut lock(&self.writer)).map_err(|error| self.explain(&error))
    }

    /// Runs `change` in a transaction that takes the write lock at once.
    pub fn transact<T>(
        &self,
        change: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T> {
        self.write(|db| {
            let tx = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let result = change(&tx)?;
            tx.commit()?;
            Ok(result)
        })
    }

    /// The same, but None if another process holds the lock for more than a moment.
    pub fn transact_unless_busy<T>(
        &self,
        change: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<Option<T>> {
        self.write(|db| {
            db.busy_timeout(A_MOMENT)?;
            let begun = Transaction::new_unchecked(db, TransactionBehavior::Immediate);
            db.busy_timeout(PATIENCE)?;
            let tx = match begun {
                Err(error) if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) => {
                    return Ok(None);
                }
                begun => begun?,
            };
            let result = change(&tx)?;
            tx.commit()?;
            Ok(Some(result))
        })
    }

    /// Runs one statement, and returns how many rows it changed.
    pub fn execute(&self, statement: &str, values: impl rusqlite::Params) -> Result<usize> {
        self.write(|db| db.prepare_cached(statement)?.execute(values))
    }
}

pub fn explain(error: &rusqlite::Error, step: &str) -> Error {
    use rusqlite::ErrorCode::{DatabaseCorrupt, NotADatabase};
    let is_unreadable = matches!(error, rusqlite::Error::FromSqlConversionFailure(..));
    if is_unreadable
        || matches!(
            error.sqlite_error_code(),
            Some(DatabaseCorrupt | NotADatabase)
        )
    {
        Error::new(format!("{step}: it is damaged: {error}")).hint(IF_DAMAGED)
    } else if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy) {
        Error::new(format!("{step}: another process keeps it locked")).hint(IF_LOCKED)
    } else {
        Error::new(format!("{step}: {error}")).hint(IF_UNUSABLE)
    }
}

pub fn to_json(value: &impl serde::Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(value)
        .map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))
}

pub fn from_json<T: serde::de::DeserializeOwned>(
    row: &rusqlite::Row,
    column: usize,
) -> rusqlite::Result<T> {
    serde_json::from_str(row.get_ref(column)?.as_str()?).map_err(damaged)
}

pub fn damaged(error: impl std::error::Error + Send + Sync + 'static) -> rusqlite::Error {
    rusqlite::Error::FromSqlConversionFailure(0, rusqlite::types::Type::Text, error.into())
}

pub fn path_at(row: &rusqlite::Row, column: usize) -> rusqlite::Result<FilePath> {
    Ok(FilePath::decode(row.get_ref(column)?.as_str()?))
}

impl FromSql for BlobId {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_str().map(Self::from_hex)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_waits_in_vain_says_that_the_store_is_locked() {
        let folder = tempfile::tempdir().unwrap();
        let other = open(folder.path()).unwrap();
        other.execute_batch("BEGIN IMMEDIATE").unwrap();
        let writer = open(folder.path()).unwrap();
        writer.busy_timeout(Duration::ZERO).unwrap();
        let db = Db::new(writer, folder.path());
        let error = db.transact(|_| Ok(())).unwrap_err();
        assert!(
            error
                .to_string()
                .contains("another process keeps it locked")
        );
        drop(other);
        db.transact(|_| Ok(())).unwrap();
    }
}

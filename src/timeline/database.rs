//! The SQLite connection, and the conversions that every table needs.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rusqlite::types::{FromSql, FromSqlResult, ValueRef};
use rusqlite::{Connection, TransactionBehavior};

use crate::error::{Error, Result};
use crate::event::{BlobId, FilePath};
use crate::sync::lock;

pub const IF_UNUSABLE: &str =
    "check its owner and free space, or set XDG_DATA_HOME to keep a new store elsewhere";
pub const IF_DAMAGED: &str = "chiton leaves it as it is, and `chiton verify` may say where; restore that folder from a backup, or move it aside to start afresh";

pub struct Db {
    connection: Mutex<Connection>,
    /// The store's folder, for error messages.
    folder: PathBuf,
}

impl Db {
    pub fn new(connection: Connection, folder: &Path) -> Self {
        Self {
            connection: Mutex::new(connection),
            folder: folder.into(),
        }
    }

    /// Runs `query` with the connection locked.
    pub fn with<T>(&self, query: impl FnOnce(&mut Connection) -> rusqlite::Result<T>) -> Result<T> {
        query(&mut lock(&self.connection)).map_err(|error| {
            let step = format!("cannot use the store in {}", self.folder.display());
            explain(&error, &step)
        })
    }

    /// Runs `change` in a transaction that takes the write lock at once.
    pub fn transact<T>(
        &self,
        change: impl FnOnce(&Connection) -> rusqlite::Result<T>,
    ) -> Result<T> {
        self.with(|db| {
            let tx = db.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let result = change(&tx)?;
            tx.commit()?;
            Ok(result)
        })
    }

    /// Runs one statement, and returns how many rows it changed.
    pub fn execute(&self, statement: &str, values: impl rusqlite::Params) -> Result<usize> {
        self.with(|db| db.prepare_cached(statement)?.execute(values))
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

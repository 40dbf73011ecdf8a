//! The entries of `/tmp` and its like that an agent made and left behind.

use super::database::Db;
use crate::error::Result;
use crate::event::FilePath;
use crate::os::FileIdentity;

pub struct TempFileTable<'a> {
    pub(super) db: &'a Db,
}

impl TempFileTable<'_> {
    pub fn add(&self, path: &FilePath, identity: &FileIdentity) -> Result<()> {
        self.db.execute(
            "INSERT OR REPLACE INTO temp_files VALUES (?, ?)",
            [&path.encode(), identity.as_str()],
        )?;
        Ok(())
    }

    /// False if the store cannot be read.
    pub fn contains(&self, path: &FilePath, identity: &FileIdentity) -> bool {
        let query = "SELECT 1 FROM temp_files WHERE path = ? AND identity = ?";
        self.db
            .read(|db| {
                db.prepare_cached(query)?
                    .exists([&path.encode(), identity.as_str()])
            })
            .unwrap_or(false)
    }
}

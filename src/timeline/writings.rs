//! The tables of lineage: each content that an agent wrote, and who used it since.

use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::{Deserialize, Serialize};

use super::{Store, damaged, from_json, to_json};
use crate::error::Result;
use crate::event::{BlobId, CallId, FilePath, SessionId};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InputKind {
    Fetch,
    Dependency,
    Mcp,
}

/// Text from someone other than the user.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Input {
    pub kind: InputKind,
    pub source: String,
    pub call: Option<CallId>,
}

/// A call, or with none the command that the user launched.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Author {
    pub session: SessionId,
    pub call: Option<CallId>,
    pub summary: String,
    /// The untrusted input that came before, oldest first.
    #[serde(default)]
    pub inputs: Vec<Input>,
    /// Whether only a scan found the write, so that the user may have made it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub uncertain: bool,
}

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Writing {
    #[serde(skip)]
    pub id: i64,
    pub path: FilePath,
    pub hash: BlobId,
    pub size: u64,
    pub time: Timestamp,
    #[serde(flatten)]
    pub author: Author,
    /// The writing that it was copied or made from.
    #[serde(skip)]
    pub parent: Option<i64>,
    /// The session that wrote it, or what it was made from, after untrusted input.
    #[serde(skip)]
    pub planted_in: Option<SessionId>,
    /// Tells whether other content holds some of its lines.
    #[serde(skip)]
    pub sketch: Vec<u8>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Use {
    pub path: FilePath,
    #[serde(flatten)]
    pub author: Author,
    pub ran: bool,
    pub time: Timestamp,
}

/// An instruction file that a session changed.
pub struct Notice {
    pub session: SessionId,
    pub path: FilePath,
    pub is_told: bool,
}

const WRITINGS: &str =
    "SELECT writings.id, path, hash, size, time, body, parent, planted_in, sketch
    FROM writings JOIN authors ON authors.id = author";

fn writing(row: &Row) -> rusqlite::Result<Writing> {
    Ok(Writing {
        id: row.get(0)?,
        path: FilePath::decode(row.get_ref(1)?.as_str()?),
        hash: BlobId(row.get(2)?),
        size: row.get::<_, i64>(3)?.cast_unsigned(),
        time: row.get_ref(4)?.as_str()?.parse().map_err(damaged)?,
        author: from_json(row, 5)?,
        parent: row.get(6)?,
        planted_in: row.get::<_, Option<String>>(7)?.map(SessionId),
        sketch: row.get(8)?,
    })
}

fn author_id(db: &Connection, author: &Author) -> rusqlite::Result<i64> {
    let body = to_json(author)?;
    let known = db
        .prepare_cached("SELECT id FROM authors WHERE body = ?")?
        .query_row([&body], |row| row.get(0));
    known.optional()?.map_or_else(
        || {
            db.prepare_cached("INSERT INTO authors (body) VALUES (?)")?
                .insert([&body])
        },
        Ok,
    )
}

impl Store {
    fn writing_where(
        &self,
        clause: &str,
        values: impl rusqlite::Params,
    ) -> Result<Option<Writing>> {
        self.with(|db| {
            db.prepare_cached(&format!("{WRITINGS} WHERE {clause}"))?
                .query_row(values, writing)
                .optional()
        })
    }

    pub fn writing(&self, id: i64) -> Result<Option<Writing>> {
        self.writing_where("writings.id = ?", [id])
    }

    /// The latest at this path, of this content if one is given.
    pub fn writing_at(&self, path: &Path, hash: Option<&BlobId>) -> Result<Option<Writing>> {
        self.writing_where(
            "path = ?1 AND coalesce(hash = ?2, TRUE) ORDER BY writings.id DESC",
            params![FilePath::from(path).encode(), hash.map(|hash| &hash.0)],
        )
    }

    /// The latest with this content, at any path.
    pub fn writing_of(&self, hash: &BlobId, size: u64) -> Result<Option<Writing>> {
        self.writing_where(
            "size = ? AND hash = ? ORDER BY writings.id DESC",
            params![size.cast_signed(), hash.0],
        )
    }

    /// Spares the hashing of nearly every file that is run.
    pub fn is_any_planted_of_size(&self, size: u64) -> Result<bool> {
        let query =
            "SELECT 1 FROM writings INDEXED BY planted WHERE size = ? AND planted_in IS NOT NULL";
        self.with(|db| db.prepare_cached(query)?.exists([size.cast_signed()]))
    }

    /// For each path and size, whether a file was written there or planted with that size.
    pub fn may_be_tracked<'a>(
        &self,
        files: impl Iterator<Item = (&'a Path, u64)>,
    ) -> Result<Vec<bool>> {
        self.with(|db| {
            let tx = db.transaction()?;
            let mut is_tracked = tx.prepare_cached(
                "SELECT 1 FROM writings WHERE path = ? UNION ALL SELECT 1 FROM writings INDEXED BY planted WHERE size = ? AND planted_in IS NOT NULL",
            )?;
            files.map(|(path, size)| is_tracked.exists(params![FilePath::from(path).encode(), size.cast_signed()])).collect()
        })
    }

    pub fn add_lineage(&self, writings: &[Writing], uses: &[Use]) -> Result<()> {
        self.transact(|db| {
            for new in writings {
                db.prepare_cached("INSERT INTO writings VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)")?
                    .execute(params![
                        new.path.encode(),
                        new.hash.0,
                        new.size.cast_signed(),
                        new.time.to_string(),
                        author_id(db, &new.author)?,
                        new.parent,
                        new.planted_in.as_ref().map(|session| &session.0),
                        new.sketch,
                    ])?;
            }
            uses.iter().try_for_each(
                |Use {
                     path,
                     author,
                     ran,
                     time,
                 }| {
                    let row = params![path.encode(), author_id(db, author)?, ran, time.to_string()];
                    db.prepare_cached("INSERT OR REPLACE INTO uses VALUES (?, ?, ?, ?)")?
                        .execute(row)
                        .map(drop)
                },
            )
        })
    }

    pub fn uses_of(&self, path: &FilePath) -> Result<Vec<Use>> {
        let query = "SELECT body, is_run, time FROM uses JOIN authors ON authors.id = author WHERE path = ?";
        let read = |row: &Row| {
            let time = row.get_ref(2)?.as_str()?.parse().map_err(damaged)?;
            Ok(Use {
                path: path.clone(),
                author: from_json(row, 0)?,
                ran: row.get(1)?,
                time,
            })
        };
        self.with(|db| {
            db.prepare(query)?
                .query_map([path.encode()], read)?
                .collect()
        })
    }

    /// Notes that the user lets this content send.
    pub fn clear_content(&self, hashes: &[&BlobId]) -> Result<()> {
        let insert = "INSERT OR IGNORE INTO cleared VALUES (?)";
        self.transact(|db| {
            hashes
                .iter()
                .try_for_each(|hash| db.prepare_cached(insert)?.execute([&hash.0]).map(drop))
        })
    }

    pub fn is_cleared(&self, hash: &BlobId) -> Result<bool> {
        self.with(|db| {
            db.prepare_cached("SELECT 1 FROM cleared WHERE hash = ?")?
                .exists([&hash.0])
        })
    }

    pub fn save_notice(
        &self,
        Notice {
            session,
            path,
            is_told,
        }: &Notice,
    ) -> Result<()> {
        let row = params![session.0, path.encode(), is_told];
        self.with(|db| {
            db.execute("INSERT OR REPLACE INTO notices VALUES (?, ?, ?)", row)
                .map(drop)
        })
    }

    pub fn drop_notice(&self, Notice { session, path, .. }: &Notice) -> Result<()> {
        let delete = "DELETE FROM notices WHERE session = ? AND path = ?";
        self.with(|db| db.execute(delete, [&session.0, &path.encode()]).map(drop))
    }

    /// Newest first, which is the order to revert them in.
    pub fn notices(&self) -> Result<Vec<Notice>> {
        let read = |row: &Row| {
            let path = FilePath::decode(row.get_ref(1)?.as_str()?);
            Ok(Notice {
                session: SessionId(row.get(0)?),
                path,
                is_told: row.get(2)?,
            })
        };
        let query = "SELECT session, path, is_told FROM notices JOIN sessions ON id = session ORDER BY sessions.rowid DESC";
        self.with(|db| db.prepare(query)?.query_map([], read)?.collect())
    }

    /// Forgets content that was replaced or deleted, unless something was made from it. Planted
    /// content may come back from git, so it stays for `max_age`.
    pub fn prune_lineage(&self, max_age: SignedDuration) -> Result<()> {
        const LEAVES: &str = "
            SELECT id, path, EXISTS (SELECT 1 FROM writings newer WHERE newer.path = old.path AND newer.id > old.id)
            FROM writings old WHERE (planted_in IS NULL OR time < ?)
                AND id NOT IN (SELECT parent FROM writings WHERE parent IS NOT NULL)";
        let oldest = Timestamp::now()
            .checked_sub(max_age)
            .unwrap_or(Timestamp::MIN)
            .to_string();
        let leaves: Vec<(i64, String, bool)> = self.with(|db| {
            db.prepare(LEAVES)?
                .query_map([&oldest], |row| row.try_into())?
                .collect()
        })?;
        let is_gone = |path: &str| FilePath::decode(path).symlink_metadata().is_err();
        let spent: Vec<_> = leaves
            .iter()
            .filter(|(_, path, is_replaced)| *is_replaced || is_gone(path))
            .collect();
        self.transact(|db| {
            for (id, ..) in spent {
                db.prepare_cached("DELETE FROM writings WHERE id = ?")?.execute([id])?;
            }
            db.execute("DELETE FROM uses WHERE time < ? OR path NOT IN (SELECT path FROM writings)", [&oldest])?;
            db.execute("DELETE FROM authors WHERE id NOT IN (SELECT author FROM writings UNION SELECT author FROM uses)", [])
                .map(drop)
        })
    }
}

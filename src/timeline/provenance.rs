//! The tables behind `lineage`: where each content that an agent wrote came from, and who used it since.
//!
//! Content is *planted* if it was written after untrusted input, or made from content that was.

use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::{Deserialize, Serialize};

use super::database::{Db, damaged, from_json, path_at, to_json};
use crate::error::Result;
use crate::event::{BlobId, CallId, ContentId, FilePath, SessionId};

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

/// Who wrote one content at one path, and from what. A row of the table `writings`.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Provenance {
    #[serde(skip)]
    pub id: i64,
    pub path: FilePath,
    pub hash: BlobId,
    pub size: u64,
    pub time: Timestamp,
    #[serde(flatten)]
    pub author: Author,
    /// The id of the record that it was copied or made from.
    #[serde(skip)]
    pub parent: Option<i64>,
    /// The session that wrote it, or what it was made from, after untrusted input.
    #[serde(skip)]
    pub planted_in: Option<SessionId>,
    /// Hashes of its longest lines, which tell whether other content was made from it.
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

const SELECT: &str = "SELECT writings.id, path, hash, size, time, body, parent, planted_in, sketch
    FROM writings JOIN authors ON authors.id = author";

fn from_row(row: &Row) -> rusqlite::Result<Provenance> {
    Ok(Provenance {
        id: row.get(0)?,
        path: path_at(row, 1)?,
        hash: row.get(2)?,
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
    match known.optional()? {
        Some(id) => Ok(id),
        None => db
            .prepare_cached("INSERT INTO authors (body) VALUES (?)")?
            .insert([&body]),
    }
}

pub struct ProvenanceTable<'a> {
    pub(super) db: &'a Db,
}

impl ProvenanceTable<'_> {
    fn first_where(
        &self,
        clause: &str,
        values: impl rusqlite::Params,
    ) -> Result<Option<Provenance>> {
        self.db.read(|db| {
            db.prepare_cached(&format!("{SELECT} WHERE {clause}"))?
                .query_row(values, from_row)
                .optional()
        })
    }

    pub fn get(&self, id: i64) -> Result<Option<Provenance>> {
        self.first_where("writings.id = ?", [id])
    }

    /// The latest at this path, of this content if one is given.
    pub fn latest_at(&self, path: &Path, hash: Option<&BlobId>) -> Result<Option<Provenance>> {
        self.first_where(
            "path = ?1 AND coalesce(hash = ?2, TRUE) ORDER BY writings.id DESC",
            params![FilePath::from(path).encode(), hash.map(BlobId::as_hex)],
        )
    }

    /// The latest with this content, at any path.
    pub fn latest_with(&self, content: &ContentId) -> Result<Option<Provenance>> {
        self.first_where(
            "size = ? AND hash = ? ORDER BY writings.id DESC",
            params![content.size.cast_signed(), content.blob.as_hex()],
        )
    }

    /// Spares the hashing of nearly every file that is run.
    pub fn is_any_planted_of_size(&self, size: u64) -> Result<bool> {
        let query =
            "SELECT 1 FROM writings INDEXED BY planted WHERE size = ? AND planted_in IS NOT NULL";
        self.db
            .read(|db| db.prepare_cached(query)?.exists([size.cast_signed()]))
    }

    /// For each path and size, whether a file was written there or planted with that size.
    pub fn may_be_tracked<'a>(
        &self,
        files: impl Iterator<Item = (&'a Path, u64)>,
    ) -> Result<Vec<bool>> {
        const QUERY: &str = "
            SELECT 1 FROM writings WHERE path = ?
            UNION ALL SELECT 1 FROM writings INDEXED BY planted WHERE size = ? AND planted_in IS NOT NULL";
        self.db.read(|db| {
            let tx = db.transaction()?;
            let mut is_tracked = tx.prepare_cached(QUERY)?;
            let mut answers = Vec::new();
            for (path, size) in files {
                let values = params![FilePath::from(path).encode(), size.cast_signed()];
                answers.push(is_tracked.exists(values)?);
            }
            Ok(answers)
        })
    }

    /// For each path and content, whether any record has that path or that content.
    pub fn have_records<'a>(
        &self,
        files: impl Iterator<Item = (&'a Path, ContentId)>,
    ) -> Result<Vec<bool>> {
        const QUERY: &str = "
            SELECT 1 FROM writings WHERE path = ?
            UNION ALL SELECT 1 FROM writings WHERE size = ? AND hash = ?";
        self.db.read(|db| {
            let tx = db.transaction()?;
            let mut has_record = tx.prepare_cached(QUERY)?;
            let mut answers = Vec::new();
            for (path, content) in files {
                let path = FilePath::from(path).encode();
                let values = params![path, content.size.cast_signed(), content.blob.as_hex()];
                answers.push(has_record.exists(values)?);
            }
            Ok(answers)
        })
    }

    pub fn add(&self, records: &[Provenance], uses: &[Use]) -> Result<()> {
        self.db.transact(|db| {
            // Most come in long runs by one author.
            let mut last = None;
            for new in records {
                let author = match last {
                    Some((author, id)) if author == &new.author => id,
                    _ => author_id(db, &new.author)?,
                };
                last = Some((&new.author, author));
                db.prepare_cached("INSERT INTO writings VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)")?
                    .execute(params![
                        new.path.encode(),
                        new.hash.as_hex(),
                        new.size.cast_signed(),
                        new.time.to_string(),
                        author,
                        new.parent,
                        new.planted_in.as_ref().map(|session| &session.0),
                        new.sketch,
                    ])?;
            }
            for used in uses {
                let row = params![
                    used.path.encode(),
                    author_id(db, &used.author)?,
                    used.ran,
                    used.time.to_string()
                ];
                db.prepare_cached("INSERT OR REPLACE INTO uses VALUES (?, ?, ?, ?)")?
                    .execute(row)?;
            }
            Ok(())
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
        self.db.read(|db| {
            db.prepare(query)?
                .query_map([path.encode()], read)?
                .collect()
        })
    }

    /// Notes that the user lets this content send.
    pub fn clear_content(&self, hashes: &[&BlobId]) -> Result<()> {
        let insert = "INSERT OR IGNORE INTO cleared VALUES (?)";
        self.db.transact(|db| {
            for hash in hashes {
                db.prepare_cached(insert)?.execute([hash.as_hex()])?;
            }
            Ok(())
        })
    }

    pub fn is_cleared(&self, hash: &BlobId) -> Result<bool> {
        self.db.read(|db| {
            db.prepare_cached("SELECT 1 FROM cleared WHERE hash = ?")?
                .exists([hash.as_hex()])
        })
    }

    /// Forgets content that was replaced or deleted, unless something was made from it. Planted
    /// content may come back from git, so it stays for `max_age`.
    pub fn prune(&self, max_age: SignedDuration) -> Result<()> {
        const LEAVES: &str = "
            SELECT id, path, EXISTS (SELECT 1 FROM writings newer WHERE newer.path = old.path AND newer.id > old.id)
            FROM writings old WHERE (planted_in IS NULL OR time < ?)
                AND id NOT IN (SELECT parent FROM writings WHERE parent IS NOT NULL)";
        const PRUNE_USES: &str =
            "DELETE FROM uses WHERE time < ? OR path NOT IN (SELECT path FROM writings)";
        const PRUNE_AUTHORS: &str = "
            DELETE FROM authors
            WHERE id NOT IN (SELECT author FROM writings UNION SELECT author FROM uses)";
        let oldest = Timestamp::now()
            .checked_sub(max_age)
            .unwrap_or(Timestamp::MIN)
            .to_string();
        let leaves: Vec<(i64, String, bool)> = self.db.read(|db| {
            db.prepare(LEAVES)?
                .query_map([&oldest], |row| row.try_into())?
                .collect()
        })?;
        let is_gone = |path: &str| FilePath::decode(path).symlink_metadata().is_err();
        let spent: Vec<_> = leaves
            .iter()
            .filter(|(_, path, is_replaced)| *is_replaced || is_gone(path))
            .collect();
        self.db.transact(|db| {
            for (id, ..) in spent {
                db.prepare_cached("DELETE FROM writings WHERE id = ?")?
                    .execute([id])?;
            }
            db.execute(PRUNE_USES, [&oldest])?;
            db.execute(PRUNE_AUTHORS, [])?;
            Ok(())
        })
    }
}

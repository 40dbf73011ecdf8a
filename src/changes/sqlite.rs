//! SQLite databases. The main file means nothing without its write-ahead log or journal, so they go back as one.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use super::locked;

use crate::event::{Change, FileState};
use crate::timeline::Blobs;

const INDEX_SUFFIX: &str = "-shm";
const SUFFIXES: [&str; 3] = ["-wal", "-journal", INDEX_SUFFIX];
/// How a main file, a log in either byte order, and a journal start.
const MAGIC: [&[u8]; 4] = [
    b"SQLite format 3\0",
    b"\x37\x7f\x06\x82",
    b"\x37\x7f\x06\x83",
    b"\xd9\xd5\x05\xf9\x20\xa1\x63\xd7",
];
const HEADER_BYTES: u64 = 16;
/// The size of a main file is a multiple of this.
const SMALLEST_PAGE: u64 = 512;

/// By its main file.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Database(pub PathBuf);

impl Database {
    /// The database that a file of this name would be part of.
    pub fn named_by(path: &Path) -> Self {
        let name = path.as_os_str().as_bytes();
        let main = SUFFIXES
            .iter()
            .find_map(|suffix| name.strip_suffix(suffix.as_bytes()))
            .unwrap_or(name);
        Self(OsStr::from_bytes(main).into())
    }

    /// The main file comes first, and the index last.
    pub fn files(&self) -> Vec<PathBuf> {
        let with = |suffix: &str| {
            let mut name = self.0.clone().into_os_string();
            name.push(suffix);
            name.into()
        };
        [""].into_iter().chain(SUFFIXES).map(with).collect()
    }

    /// SQLite rebuilds the `-shm` file from the log, so its content is nobody's work.
    pub fn is_index(&self, path: &Path) -> bool {
        path != self.0
            && path
                .as_os_str()
                .as_bytes()
                .ends_with(INDEX_SUFFIX.as_bytes())
    }

    pub fn is_on_disk(&self) -> bool {
        let header = |path: &PathBuf| {
            locked::metadata(path).filter(std::fs::Metadata::is_file)?;
            let file = crate::os::read_unnoticed(|flags| {
                locked::open_beneath(path, flags | OFlags::NOFOLLOW | OFlags::NONBLOCK)
            })
            .ok()?;
            let mut header = Vec::new();
            file.take(HEADER_BYTES)
                .read_to_end(&mut header)
                .ok()
                .map(|_| header)
        };
        self.files()
            .iter()
            .filter_map(header)
            .any(|header| has_magic(&header))
    }
}

fn has_magic(header: &[u8]) -> bool {
    MAGIC.iter().any(|magic| header.starts_with(magic))
}

/// The databases that these changes touch, and that have more than their main file.
pub fn databases<'a>(
    changes: impl IntoIterator<Item = &'a Change, IntoIter: Clone>,
    blobs: &Blobs,
) -> BTreeSet<Database> {
    let changes = changes.into_iter();
    let mut candidates = BTreeMap::<_, Vec<&Change>>::new();
    for change in changes.clone() {
        let database = Database::named_by(&change.path);
        if database.0 != change.path.0 {
            candidates.entry(database).or_default().push(change);
        }
    }
    let fits = |state: &FileState| !matches!(state, FileState::File { size, .. } if size % SMALLEST_PAGE != 0);
    for change in changes
        .filter(|change| fits(&change.before) && fits(&change.after) && !change.after.is_folder())
    {
        let database = Database::named_by(&change.path);
        let has_more = || {
            candidates.contains_key(&database)
                || database.files()[1..]
                    .iter()
                    .any(|path| path.symlink_metadata().is_ok())
        };
        if database.0 == change.path.0 && has_more() {
            candidates.entry(database).or_default().push(change);
        }
    }
    let is_database = |database: &Database, changes: &[&Change]| {
        let mut stored = changes
            .iter()
            .flat_map(|change| [change.before.blob(), change.after.blob()])
            .flatten();
        database.is_on_disk() || stored.any(|blob| has_magic(&blobs.start(blob, HEADER_BYTES)))
    };
    candidates.retain(|database, changes| is_database(database, changes));
    candidates.into_keys().collect()
}

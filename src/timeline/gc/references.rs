//! Finds the content that the store refers to.
//!
//! Every reference is the text `"blob":"HEX"`, so no record has to be parsed, however large it is.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use memchr::memmem::Finder;

use crate::error::{Context, Result};
use crate::event::SessionId;
use crate::timeline::blobs::Key;
use crate::timeline::{RECOVERY, Store};

const MARK: &[u8] = br#""blob":""#;
const HEX_BYTES: usize = 64;
/// A file is searched this much at a time.
const WINDOW: u64 = 1 << 20;

/// One statement, so that it misses no reference that moves from one table to another.
const ALL: &str = "
    SELECT body FROM events
        WHERE kind IN ('write', 'undo', 'redo') AND session NOT IN (SELECT session FROM deletions)
    UNION ALL SELECT before FROM open_writes WHERE session NOT IN (SELECT session FROM deletions)
    UNION ALL SELECT body FROM restores WHERE session NOT IN (SELECT session FROM deletions)
    UNION ALL SELECT changes FROM parts WHERE session NOT IN (SELECT session FROM deletions)
    UNION ALL SELECT base FROM forks
    UNION ALL SELECT state FROM baselines";

/// A baseline goes with the last session of its workspace, so it counts as the newest one's.
const OF_SESSION: &str = "
    SELECT body FROM events WHERE session = ?1 AND kind IN ('write', 'undo', 'redo')
    UNION ALL SELECT before FROM open_writes WHERE session = ?1
    UNION ALL SELECT body FROM restores WHERE session = ?1
    UNION ALL SELECT changes FROM parts WHERE session = ?1
    UNION ALL SELECT state FROM baselines WHERE workspace = (
        SELECT workspace FROM sessions own WHERE id = ?1
            AND NOT EXISTS (SELECT 1 FROM sessions WHERE workspace = own.workspace AND rowid > own.rowid))";

struct Search {
    finder: Finder<'static>,
    found: HashSet<Key>,
}

impl Search {
    fn new() -> Self {
        Self {
            finder: Finder::new(MARK),
            found: HashSet::new(),
        }
    }

    fn in_text(&mut self, text: &[u8]) {
        for at in self.finder.find_iter(text) {
            let digits = text[at + MARK.len()..].get(..HEX_BYTES);
            if let Some(Ok(hash)) = digits.map(blake3::Hash::from_hex) {
                self.found.insert(hash.into());
            }
        }
    }

    fn in_path(&mut self, path: &Path) -> io::Result<()> {
        let searched = if path.is_dir() {
            self.in_folder(path)
        } else {
            File::open(path).and_then(|file| self.in_stream(file))
        };
        match searched {
            // What it held is in the database by now.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            searched => searched,
        }
    }

    fn in_folder(&mut self, folder: &Path) -> io::Result<()> {
        for entry in folder.read_dir()? {
            self.in_path(&entry?.path())?;
        }
        Ok(())
    }

    fn in_stream(&mut self, mut stream: impl Read) -> io::Result<()> {
        let mut window = Vec::new();
        while stream.by_ref().take(WINDOW).read_to_end(&mut window)? > 0 {
            self.in_text(&window);
            // The end may be the start of a reference.
            window.drain(..window.len().saturating_sub(MARK.len() + HEX_BYTES));
        }
        Ok(())
    }

    fn in_rows(&mut self, store: &Store, query: &str, values: impl rusqlite::Params) -> Result<()> {
        store.db.read(|db| {
            let mut query = db.prepare_cached(query)?;
            let mut rows = query.query(values)?;
            while let Some(row) = rows.next()? {
                self.in_text(row.get_ref(0)?.as_bytes()?);
            }
            Ok(())
        })
    }
}

pub fn all(store: &Store) -> Result<HashSet<Key>> {
    let mut search = Search::new();
    // The files come first, as references move from them to the database and never back.
    let folder = store.folder.join(RECOVERY);
    search
        .in_path(&folder)
        .context(format_args!("cannot read {}", folder.display()))?;
    search.in_rows(store, ALL, [])?;
    Ok(search.found)
}

pub fn of_session(store: &Store, session: &SessionId) -> Result<HashSet<Key>> {
    let mut search = Search::new();
    search.in_rows(store, OF_SESSION, [&session.0])?;
    Ok(search.found)
}

pub fn of_forks(store: &Store) -> Result<HashSet<Key>> {
    let mut search = Search::new();
    search.in_rows(store, "SELECT base FROM forks", [])?;
    Ok(search.found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reference_is_found_wherever_a_window_ends() {
        let hash = blake3::hash(b"content");
        let reference = format!(r#""blob":"{hash}""#);
        for before_end in 0..=reference.len() {
            let padding = io::repeat(b'x').take(WINDOW - before_end as u64);
            let mut search = Search::new();
            search
                .in_stream(padding.chain(reference.as_bytes()))
                .unwrap();
            assert_eq!(search.found, [hash.into()].into());
        }
    }
}

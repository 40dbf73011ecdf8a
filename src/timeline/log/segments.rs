//! Finds and reads the files of a session's log.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufReader, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use super::record::{Beginning, Record};
use crate::event::{Body, FilePath, SessionId};
use crate::timeline::open_writes::OpenWrite;
use crate::timeline::{RECOVERY, frames};

/// A place in a log.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position {
    pub segment: u32,
    pub offset: u64,
}

/// What a log says of the writes that have no event.
#[derive(Default)]
pub struct UnderWay {
    pub writes: Vec<OpenWrite>,
    /// Oldest first.
    pub notes: Vec<Vec<u8>>,
    /// For each path with a write event, how many notes came before its last.
    pub written: HashMap<FilePath, usize>,
}

#[derive(Clone)]
pub struct Segments {
    folder: PathBuf,
    session: SessionId,
}

fn list(folder: &Path) -> impl Iterator<Item = (SessionId, u32)> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.filter_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        let (session, number) = name.strip_suffix(".log")?.split_once('.')?;
        Some((SessionId(session.into()), number.parse().ok()?))
    })
}

impl Segments {
    pub fn of(store: &Path, session: &SessionId) -> Self {
        Self {
            folder: store.join(RECOVERY),
            session: session.clone(),
        }
    }

    /// The sessions that have a log: those that run, and those that await recovery.
    pub fn sessions(store: &Path) -> Vec<SessionId> {
        let mut sessions: Vec<_> = list(&store.join(RECOVERY)).map(|(id, _)| id).collect();
        sessions.sort_by(|a, b| a.0.cmp(&b.0));
        sessions.dedup();
        sessions
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(super) fn path(&self, segment: u32) -> PathBuf {
        self.folder.join(format!("{}.{segment}.log", self.session))
    }

    pub(super) fn numbers(&self) -> BTreeSet<u32> {
        let own = list(&self.folder).filter(|(session, _)| *session == self.session);
        own.map(|(_, number)| number).collect()
    }

    /// The segment that takes new records. None if there is no log.
    pub fn last(&self) -> Option<PathBuf> {
        self.numbers().last().map(|number| self.path(*number))
    }

    /// Where the log ends just now. None if there is no log.
    pub(super) fn end(&self) -> Option<Position> {
        loop {
            let segment = *self.numbers().last()?;
            match self.path(segment).symlink_metadata() {
                // It has been indexed just now, so there is a later one or none.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                found => {
                    let offset = found.ok()?.len();
                    return Some(Position { segment, offset });
                }
            }
        }
    }

    pub(super) fn open_at(&self, position: Position) -> io::Result<BufReader<File>> {
        let mut file = File::open(self.path(position.segment))?;
        file.seek(SeekFrom::Start(position.offset))?;
        Ok(BufReader::with_capacity(64 << 10, file))
    }

    /// None once the first segment has been indexed.
    pub fn beginning(&self) -> Option<Beginning> {
        let mut first = File::open(self.path(0)).ok()?;
        match Record::parse(&frames::read(&mut first).ok()??)? {
            Record::Beginning(beginning) => Some(beginning),
            _ => None,
        }
    }

    /// Only the last segment is read, as each begins with all that was under way then.
    pub fn under_way(&self) -> io::Result<UnderWay> {
        let Some(last) = self.last() else {
            return Ok(UnderWay::default());
        };
        let mut file = BufReader::new(File::open(last)?);
        let mut writes = HashMap::new();
        let mut notes = Vec::new();
        let mut written = HashMap::new();
        while let Some(payload) = frames::read(&mut file)? {
            match Record::parse(&payload) {
                Some(Record::OpenWrite(write)) => {
                    writes.insert(write.path.clone(), write);
                }
                Some(Record::Unchanged(path)) => {
                    writes.remove(&path);
                }
                Some(Record::Event(event)) => {
                    if let Ok(Body::Write(change)) = serde_json::from_str(&event.json) {
                        writes.remove(&change.path);
                        written.insert(change.path, notes.len());
                    }
                }
                Some(Record::Note(note)) => notes.push(note),
                Some(Record::Beginning(_)) | None => {}
            }
        }
        let writes = writes.into_values().collect();
        Ok(UnderWay {
            writes,
            notes,
            written,
        })
    }

    /// Oldest first, so that an earlier segment never passes for the last.
    pub(super) fn remove_before(&self, segment: u32) {
        for number in self.numbers().range(..segment) {
            // Another process may have been quicker.
            let _ = std::fs::remove_file(self.path(*number));
        }
    }

    pub fn remove(&self) {
        self.remove_before(u32::MAX);
        let _ = std::fs::remove_file(self.draft());
    }

    /// Where the next segment is written before it gets its number.
    pub(super) fn draft(&self) -> PathBuf {
        self.folder.join(format!("{}.next", self.session))
    }
}

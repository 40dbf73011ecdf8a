//! One pack: a file of records, to which only the process that made it appends.
//!
//! A process holds a shared lock on each pack that it writes or relies on. `gc` needs the exclusive lock
//! to change or delete one.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::{self, BufReader, Seek, SeekFrom};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::SystemTime;

use super::record::{Key, Kind, Record};
use crate::sync::{lock, random};
use crate::timeline::frames;

/// `gc` can take a new pack in the moment before its maker locks it. Then another is made.
const CREATE_ATTEMPTS: usize = 8;

/// Random, so that the name of a deleted pack does not come back.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PackId(pub i64);

impl PackId {
    pub fn path(self, folder: &Path) -> PathBuf {
        folder.join(format!("{:012x}.pack", self.0))
    }

    pub fn all_in(folder: &Path) -> io::Result<Vec<Self>> {
        let entries = match folder.read_dir() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            result => result?,
        };
        let mut ids = Vec::new();
        for entry in entries {
            let name = entry?.file_name();
            let digits = name.to_str().and_then(|name| name.strip_suffix(".pack"));
            if let Some(Ok(id)) = digits.map(|digits| i64::from_str_radix(digits, 16)) {
                ids.push(Self(id));
            }
        }
        Ok(ids)
    }
}

/// Where one copy of a record is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Location {
    pub key: Key,
    pub kind: Kind,
    pub pack: PackId,
    pub offset: u64,
    /// Of the whole frame.
    pub length: u32,
}

impl Location {
    pub fn of(record: &Record, pack: PackId, offset: u64) -> Self {
        Self {
            key: record.key,
            kind: record.kind,
            pack,
            offset,
            length: record.frame_bytes(),
        }
    }

    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.length.into())
    }
}

pub struct Pack {
    pub id: PackId,
    pub file: File,
    /// When the file had last changed, as of its opening.
    pub changed: SystemTime,
    path: PathBuf,
    /// How much of it is known to be on the disk.
    synced: Mutex<u64>,
    /// The kernel reports a failed sync only once, so a later success would prove nothing.
    has_failed: AtomicBool,
}

impl Pack {
    fn new(id: PackId, path: PathBuf, file: File) -> io::Result<Self> {
        Ok(Self {
            id,
            changed: super::changed(&file.metadata()?),
            file,
            path,
            synced: Mutex::new(0),
            has_failed: false.into(),
        })
    }

    /// A new pack, with the shared lock.
    pub fn create(folder: &Path) -> io::Result<Self> {
        match DirBuilder::new().mode(0o700).create(folder) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            made => made.and_then(|()| sync_parent(folder))?,
        }
        for _ in 0..CREATE_ATTEMPTS {
            // SQLite stores 47 bits in six bytes.
            let id = PackId((u64::from_le_bytes(random()?) >> 17).cast_signed());
            let path = id.path(folder);
            let mut options = File::options();
            options.read(true).write(true).create_new(true).mode(0o600);
            let file = options.open(&path)?;
            let pack = Self::new(id, path, file)?;
            if pack.try_hold()? {
                return Ok(pack);
            }
        }
        Err(io::Error::other("`chiton gc` deletes each new pack"))
    }

    /// None if it is gone.
    pub fn open(folder: &Path, id: PackId) -> io::Result<Option<Self>> {
        let path = id.path(folder);
        match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            file => Self::new(id, path, file?).map(Some),
        }
    }

    /// Opens it with the exclusive lock. None if it is gone, or a process holds it.
    pub fn take(folder: &Path, id: PackId) -> io::Result<Option<Self>> {
        let path = id.path(folder);
        let pack = match File::options().read(true).write(true).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => Self::new(id, path, file?)?,
        };
        Ok(pack.is_locked(pack.file.try_lock())?.then_some(pack))
    }

    /// Takes the shared lock. False if `gc` has the pack, or has deleted it.
    pub fn try_hold(&self) -> io::Result<bool> {
        self.is_locked(self.file.try_lock_shared())
    }

    fn is_locked(&self, attempt: Result<(), TryLockError>) -> io::Result<bool> {
        match attempt {
            Ok(()) => Ok(self.file.metadata()?.nlink() > 0),
            Err(TryLockError::WouldBlock) => Ok(false),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    /// `offset` is where the last record ends.
    pub fn append(&self, record: &Record, offset: u64) -> io::Result<Location> {
        if let Err(error) = self.file.write_all_at(&record.to_frame(), offset) {
            // If this fails too, the next record overwrites the torn one.
            let _ = self.file.set_len(offset);
            return Err(error);
        }
        Ok(Location::of(record, self.id, offset))
    }

    /// None if the copy is damaged.
    pub fn read(&self, location: &Location) -> io::Result<Option<Record>> {
        if location.length as usize > frames::MAX_PAYLOAD_BYTES {
            return Ok(None);
        }
        let mut frame = vec![0; location.length as usize];
        match self.file.read_exact_at(&mut frame, location.offset) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
            result => result?,
        }
        let record = frames::read(&mut &frame[..])?.and_then(Record::parse);
        Ok(record.filter(|record| (record.key, record.kind) == (location.key, location.kind)))
    }

    /// The records from `offset` up to the end, or up to a torn one.
    pub fn scan(self, mut offset: u64) -> io::Result<Vec<Location>> {
        let mut reader = BufReader::with_capacity(64 << 10, self.file);
        reader.seek(SeekFrom::Start(offset))?;
        let mut found = Vec::new();
        while let Some(record) = frames::read(&mut reader)?.and_then(Record::parse) {
            let location = Location::of(&record, self.id, offset);
            offset = location.end();
            found.push(location);
        }
        Ok(found)
    }

    /// Makes the first `length` bytes outlast a power cut.
    pub fn sync(&self, length: u64) -> io::Result<()> {
        let mut synced = lock(&self.synced);
        if *synced >= length {
            return Ok(());
        }
        if self.has_failed() {
            return Err(io::Error::other("the disk failed to write the store"));
        }
        let written = self.file.metadata()?.len();
        if let Err(error) = self.file.sync_data() {
            self.has_failed.store(true, Relaxed);
            return Err(error);
        }
        if *synced == 0 {
            sync_parent(&self.path)?;
        }
        *synced = written;
        Ok(())
    }

    pub fn delete(&self) -> io::Result<()> {
        std::fs::remove_file(&self.path)?;
        // Its blocks are free at once, though other processes may have it open. They look again.
        self.file.set_len(0)
    }
}

fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

/// How many packs a process locks at a time, so that most of its descriptors stay free for other work.
pub fn max_locked() -> usize {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    (limit.current.unwrap_or(u64::MAX) / 4).clamp(8, 1024) as usize
}

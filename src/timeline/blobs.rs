//! File content, named by its hash. It is compressed, unless it was moved or cloned here and `gc` has not yet seen it.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{DirBuilder, File};
use std::io::{self, Read, Seek, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, CWD, Mode, Timespec, Timestamps};
use zstd::bulk::{Compressor, Decompressor};

use super::in_progress::GcGuard;
use crate::error::{Context, Result};
use crate::event::{BlobId, ContentId};
use crate::sync::lock;

const CHUNK: usize = 64 << 10;
const BLOCK: usize = 4096;
/// Up to this size, a file is read only once.
const IN_MEMORY: usize = 60 << 10;
/// For more, one sync of the whole file system is quicker.
const MAX_SYNCED_SINGLY: usize = 64;
const LEVEL: i32 = 1;
const RAW: &str = "raw";
/// Left free, so that a full disk can still be recorded and asked about.
const MAX_RESERVE: u64 = 64 << 20;

pub struct Blobs {
    folder: PathBuf,
    /// What the store is known to hold, and what this process has added since, in bytes.
    pub(super) counted: AtomicU64,
    pub(super) uncounted: AtomicU64,
    /// Held from the look for a blob until it is there, so that no draft replaces one that has been synced.
    adding: Mutex<()>,
    /// Kept for reuse: creating one takes longer than compressing a small file.
    compressor: Mutex<Option<Compressor<'static>>>,
    decompressor: Mutex<Option<Decompressor<'static>>>,
    /// Taken before the first blob is added or marked as in use.
    pub(super) gc_guard: GcGuard,
}

/// A blob that is open to read.
enum OpenBlob {
    Raw(File),
    Compressed(File),
}

/// A file of the blob folder.
pub struct BlobFile {
    /// None for what a crash left behind.
    pub id: Option<BlobId>,
    pub bytes: u64,
    path: PathBuf,
    metadata: std::fs::Metadata,
}

impl Blobs {
    pub fn of_store(store: &Path) -> Self {
        Self {
            folder: store.join("blobs"),
            gc_guard: GcGuard::new(store.join(super::PINS)),
            decompressor: Mutex::default(),
            counted: 0.into(),
            uncounted: 0.into(),
            adding: Mutex::default(),
            compressor: Mutex::default(),
        }
    }

    /// Compressed, then raw.
    fn paths(&self, id: &BlobId) -> [PathBuf; 2] {
        let hex = id.as_hex();
        let (head, tail) = hex.split_at_checked(2).unwrap_or_default();
        let path = self.folder.join(head).join(tail);
        [path.clone(), path.with_extension(RAW)]
    }

    pub fn hash(content: impl Read) -> io::Result<ContentId> {
        copy_hashed(content, io::sink())
    }

    pub fn used(&self) -> u64 {
        self.counted.load(Relaxed) + self.uncounted.load(Relaxed)
    }

    /// Whether the blob is there, and is what its name says. If so, it is marked as in use.
    pub fn reuse(&self, id: &BlobId) -> bool {
        if self.gc_guard.hold().is_err() {
            return false;
        }
        let [compressed, raw] = self.paths(id);
        if touch(&raw) {
            if self.is_sound(&raw, id) {
                return true;
            }
            // It would be read in place of a sound copy. A damaged compressed one is simply replaced.
            let _ = std::fs::remove_file(&raw);
        }
        touch(&compressed) && self.is_sound(&compressed, id)
    }

    /// The same, but a blob that has not changed since `checked` is not read again.
    pub fn reuse_if_checked(&self, id: &BlobId, checked: SystemTime) -> bool {
        let [compressed, raw] = self.paths(id);
        let found = [raw, compressed]
            .into_iter()
            .find_map(|path| Some((path.metadata().ok()?, path)));
        match found {
            Some((metadata, path)) if changed(&metadata) < checked => {
                self.gc_guard.hold().is_ok() && touch(&path)
            }
            _ => self.reuse(id),
        }
    }

    fn is_sound(&self, path: &Path, id: &BlobId) -> bool {
        let check = || {
            let mut file = File::open(path)?;
            if path.extension().is_some() {
                return Self::hash(file);
            }
            let mut start = Vec::with_capacity(IN_MEMORY + 1);
            (&mut file)
                .take(IN_MEMORY as u64 + 1)
                .read_to_end(&mut start)?;
            if start.is_empty() {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            if start.len() <= IN_MEMORY
                && let Ok(content) = lock(&self.decompressor)
                    .get_or_insert_default()
                    .decompress(&start, IN_MEMORY)
            {
                return Ok(ContentId {
                    blob: BlobId::of(&content),
                    size: content.len() as u64,
                });
            }
            Self::hash(zstd::Decoder::new(start.chain(file))?)
        };
        check().is_ok_and(|found| found.blob == *id)
    }

    fn check_budget(&self, size: u64, budget: u64) -> io::Result<()> {
        if self.used().saturating_add(size) > budget {
            Err(io::Error::new(
                io::ErrorKind::StorageFull,
                "the store is over its budget (run `chiton gc`, or raise store.max_size)",
            ))
        } else {
            Ok(())
        }
    }

    fn check_disk_space(&self, size: u64) -> io::Result<()> {
        let disk = rustix::fs::statvfs(&self.folder)?;
        let reserve = MAX_RESERVE.min(disk.f_blocks * disk.f_frsize / 8);
        if disk.f_blocks > 0 && disk.f_bavail * disk.f_frsize < size + reserve {
            return Err(io::Error::new(
                io::ErrorKind::StorageFull,
                "the disk that holds the store is full",
            ));
        }
        Ok(())
    }

    /// Stores the first `limit` bytes of `content`, if the store then stays within `budget`.
    pub fn put(
        &self,
        mut content: impl Read + Seek,
        limit: u64,
        budget: u64,
    ) -> io::Result<ContentId> {
        let mut start = Vec::with_capacity(IN_MEMORY + 1);
        content
            .by_ref()
            .take(limit.min(IN_MEMORY as u64 + 1))
            .read_to_end(&mut start)?;
        let rest = content.by_ref().take(if start.len() > IN_MEMORY {
            limit - start.len() as u64
        } else {
            0
        });
        let id = Self::hash(start.chain(rest))?;
        let _adding = lock(&self.adding);
        if self.reuse(&id.blob) {
            return Ok(id);
        }
        self.check_budget(id.size, budget)?;
        self.gc_guard.hold()?;
        self.check_disk_space(id.size)?;
        if start.len() <= IN_MEMORY {
            self.put_whole(&id.blob, &start)?;
            return Ok(id);
        }
        // The file may have changed since, so the name comes from what this pass reads.
        content.rewind()?;
        self.compress(content.take(limit), id.size)
    }

    fn put_whole(&self, id: &BlobId, content: &[u8]) -> io::Result<()> {
        let packed = lock(&self.compressor)
            .get_or_insert_with(|| Compressor::new(LEVEL).unwrap_or_default())
            .compress(content)?;
        let [path, _] = self.paths(id);
        // One write of a block leaves all of it or an empty file, which `reuse` does not take.
        if packed.len() <= BLOCK
            && let Ok(mut file) = File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(&path)
        {
            if let Err(error) = file.write_all(&packed) {
                let _ = std::fs::remove_file(&path);
                return Err(error);
            }
        } else {
            let mut draft = tempfile::NamedTempFile::new_in(&self.folder)?;
            draft.write_all(&packed)?;
            make_parent(&path)?;
            draft.persist(&path)?;
        }
        self.uncounted.fetch_add(packed.len() as u64, Relaxed);
        Ok(())
    }

    /// Stores a file by sharing its blocks. None where the file system cannot, or it is too small to be worth it.
    pub fn put_clone(&self, file: &File, size: u64, budget: u64) -> Option<ContentId> {
        const WORTH_CLONING: u64 = 64 << 10;
        if size < WORTH_CLONING {
            return None;
        }
        self.check_budget(size, budget).ok()?;
        self.gc_guard.hold().ok()?;
        let draft = tempfile::Builder::new()
            .make_in(&self.folder, |path| crate::os::clone_file(file, path))
            .ok()?;
        let id = File::open(draft.path()).and_then(Self::hash).ok()?;
        let [_, path] = self.paths(&id.blob);
        let _adding = lock(&self.adding);
        if !self.reuse(&id.blob) {
            make_parent(&path).ok()?;
            draft.persist(path).ok()?;
            self.uncounted.fetch_add(id.size, Relaxed);
        }
        Some(id)
    }

    fn compress(&self, content: impl Read, expected_size: u64) -> io::Result<ContentId> {
        let mut temp = tempfile::NamedTempFile::new_in(&self.folder)?;
        let mut encoder = zstd::Encoder::new(temp.as_file_mut(), LEVEL)?;
        encoder.set_parameter(zstd::zstd_safe::CParameter::WindowLog(
            expected_size.max(1024).ilog2().min(19) + 1,
        ))?;
        let id = copy_hashed(content, &mut encoder)?;
        self.uncounted
            .fetch_add(encoder.finish()?.stream_position()?, Relaxed);
        let [path, _] = self.paths(&id.blob);
        make_parent(&path)?;
        temp.persist(path)?;
        Ok(id)
    }

    /// Deletes a file by moving it into the store. Nobody may have it open, and `id` is its hash for as long as
    /// `is_unchanged`.
    pub fn adopt(
        &self,
        (folder, name): (BorrowedFd, &OsStr),
        id: &ContentId,
        budget: u64,
        is_unchanged: impl Fn() -> bool,
    ) -> io::Result<()> {
        let _adding = lock(&self.adding);
        let is_stored = self.reuse(&id.blob);
        if !is_unchanged() {
            return Err(io::Error::other("it changed just now"));
        }
        if is_stored {
            return Ok(rustix::fs::unlinkat(folder, name, AtFlags::empty())?);
        }
        self.check_budget(id.size, budget)?;
        self.gc_guard.hold()?;
        let [_, path] = self.paths(&id.blob);
        make_parent(&path)?;
        rustix::fs::renameat(folder, name, CWD, &path)?;
        self.uncounted.fetch_add(id.size, Relaxed);
        // It could be read before, and lies in a private folder.
        let _ = rustix::fs::chmod(&path, Mode::RUSR);
        Ok(())
    }

    /// Tries the raw form first, since `gc` makes the compressed one before it removes the raw one.
    fn open(&self, id: &BlobId) -> io::Result<OpenBlob> {
        let [compressed, raw] = self.paths(id);
        match File::open(raw) {
            Ok(file) => Ok(OpenBlob::Raw(file)),
            Err(_) => File::open(compressed).map(OpenBlob::Compressed),
        }
    }

    /// Makes a blob outlast a power cut.
    pub fn sync(&self, id: &BlobId) -> io::Result<()> {
        let (OpenBlob::Raw(file) | OpenBlob::Compressed(file)) = self.open(id)?;
        file.sync_all()?;
        if let Some(folder) = self.paths(id)[0].parent() {
            File::open(folder)?.sync_all()?;
        }
        Ok(())
    }

    pub fn sync_all(&self, ids: &HashSet<&BlobId>) -> io::Result<()> {
        if ids.len() > MAX_SYNCED_SINGLY
            && let Some(synced) = crate::os::sync_file_system(&File::open(&self.folder)?)
        {
            return synced;
        }
        for id in ids {
            self.sync(id)?;
        }
        Ok(())
    }

    /// The first bytes of a blob, unchecked. Empty if it cannot be read.
    pub fn start(&self, id: &BlobId, length: u64) -> Vec<u8> {
        let mut start = Vec::new();
        let _ = self.open(id).and_then(|found| match found {
            OpenBlob::Raw(file) => file.take(length).read_to_end(&mut start),
            OpenBlob::Compressed(file) => zstd::Decoder::new(file)?
                .take(length)
                .read_to_end(&mut start),
        });
        start
    }

    /// Writes a blob to `target`, and fails if it is not what its name says.
    pub fn copy(&self, id: &BlobId, target: impl Write) -> Result<()> {
        let copy = || {
            let found = match self.open(id)? {
                OpenBlob::Raw(file) => copy_hashed(file, target)?,
                OpenBlob::Compressed(file) => copy_hashed(zstd::Decoder::new(file)?, target)?,
            };
            if found.blob == *id {
                Ok(())
            } else {
                Err(io::Error::other("it is damaged"))
            }
        };
        copy().context(format_args!(
            "cannot get the saved content {}",
            self.paths(id)[0].display()
        ))
    }

    pub fn get(&self, id: &BlobId) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.copy(id, &mut bytes)?;
        Ok(bytes)
    }

    pub fn is_empty(&self) -> bool {
        self.folder
            .read_dir()
            .is_ok_and(|mut entries| entries.next().is_none())
    }

    pub(super) fn list(&self) -> Vec<BlobFile> {
        let entries = |folder: &Path| {
            folder
                .read_dir()
                .into_iter()
                .flatten()
                .flatten()
                .map(|entry| entry.path())
        };
        let paths = entries(&self.folder).flat_map(|path| {
            if path.is_dir() {
                entries(&path).collect()
            } else {
                vec![path]
            }
        });
        let stored = |path: PathBuf| {
            let name = path
                .strip_prefix(&self.folder)
                .ok()?
                .with_extension("")
                .to_str()?
                .replace('/', "");
            let metadata = path.metadata().ok()?;
            Some(BlobFile {
                id: (name.len() == 64).then(|| BlobId::from_hex(name)),
                bytes: metadata.len(),
                path,
                metadata,
            })
        };
        paths.filter_map(stored).collect()
    }

    /// Deletes a blob unless it has been used since `time`. True if it did.
    pub(super) fn remove_if_idle(&self, blob: &BlobFile, time: SystemTime) -> bool {
        // Once it is set aside nobody can start to use it, so a second look is final.
        let aside = blob.path.with_extension("gone");
        if changed(&blob.metadata) >= time || std::fs::rename(&blob.path, &aside).is_err() {
            return false;
        }
        if aside.metadata().and_then(|now| now.modified()).ok() == blob.metadata.modified().ok() {
            std::fs::remove_file(aside).is_ok()
        } else {
            std::fs::rename(aside, &blob.path).is_err()
        }
    }

    pub(super) fn compress_if_raw(&self, blob: &BlobFile) -> io::Result<()> {
        if blob.path.extension().is_some_and(|form| form == RAW) {
            let id = self.compress(File::open(&blob.path)?, blob.bytes)?.blob;
            if Some(&id) == blob.id.as_ref() {
                let [compressed, _] = self.paths(&id);
                for path in [&compressed, compressed.parent().unwrap_or(&compressed)] {
                    File::open(path)?.sync_all()?;
                }
                std::fs::remove_file(&blob.path)?;
            }
        }
        Ok(())
    }
}

/// Keeps a running `gc` off a blob. False if it is not there.
fn touch(path: &Path) -> bool {
    let now = Timespec {
        tv_sec: 0,
        tv_nsec: rustix::fs::UTIME_NOW,
    };
    rustix::fs::utimensat(
        CWD,
        path,
        &Timestamps {
            last_access: now,
            last_modification: now,
        },
        AtFlags::empty(),
    )
    .is_ok()
}

fn changed(metadata: &std::fs::Metadata) -> SystemTime {
    SystemTime::UNIX_EPOCH
        + Duration::new(
            metadata.ctime().cast_unsigned(),
            metadata.ctime_nsec() as u32,
        )
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), |folder| {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)
    })
}

fn copy_hashed(source: impl Read, mut target: impl Write) -> io::Result<ContentId> {
    let mut source = io::BufReader::with_capacity(CHUNK, source);
    let mut hasher = blake3::Hasher::new();
    loop {
        let chunk = io::BufRead::fill_buf(&mut source)?;
        let length = chunk.len();
        if length == 0 {
            return Ok(ContentId {
                blob: hasher.finalize().into(),
                size: hasher.count(),
            });
        }
        hasher.update(chunk);
        target.write_all(chunk)?;
        io::BufRead::consume(&mut source, length);
    }
}

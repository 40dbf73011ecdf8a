//! Adds content. Nothing here waits for another process.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io::{self, Cursor, Read, Seek, SeekFrom};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{AtFlags, CWD, Mode};

use super::record::{KEY_BYTES, Key, Kind};
use super::usage::Budget;
use super::{Blobs, chunks, key_of, sparse};
use crate::event::{BlobId, ContentId};
use crate::sync::lock;
use crate::timeline::disk::blocks;

const WORTH_CLONING: u64 = 64 << 10;

impl Blobs {
    /// Larger content is cut into chunks.
    pub const MAX_UNCUT: u64 = 128 << 10;

    /// Stores the first `limit` bytes of `content`, which is at its start, if they fit in `budget`.
    pub fn put<'a>(
        &self,
        mut content: impl Read + Seek,
        limit: u64,
        budget: impl Into<Budget<'a>>,
    ) -> io::Result<ContentId> {
        let budget = budget.into();
        // It is not filled with zeros, so a small file does not pay for its size.
        let mut start = Vec::with_capacity(Self::MAX_UNCUT as usize / 2);
        let mut head = content.by_ref().take(limit.min(Self::MAX_UNCUT + 1));
        let size = head.read_to_end(&mut start)? as u64;
        if size > Self::MAX_UNCUT {
            return self.put_large(content, limit, budget);
        }
        let blob = BlobId::of(&start);
        self.put_hashed(&blob, &start, budget.max_size)?;
        Ok(ContentId { blob, size })
    }

    /// The same for content that is in memory, and whose hash is `id`.
    pub fn put_hashed(&self, id: &BlobId, content: &[u8], max_size: u64) -> io::Result<()> {
        let size = content.len() as u64;
        if size > Self::MAX_UNCUT {
            self.put_large(Cursor::new(content), size, max_size.into())?;
            return Ok(());
        }
        let key = key_of(id)?;
        if self.packs.rely_on(&key, Kind::Bytes, None) {
            return Ok(());
        }
        match self.check_room(size, max_size.into()) {
            Ok(()) => self.append(&key, Kind::Bytes, content).map(drop),
            Err(_) if self.loose.rely_on(&key, None) => Ok(()),
            Err(error) => Err(error),
        }
    }

    fn check_room(&self, size: u64, budget: Budget) -> io::Result<()> {
        self.usage.check_room(&self.packs.index, size, budget)
    }

    /// Returns the bytes that it took.
    fn append(&self, key: &Key, kind: Kind, bytes: &[u8]) -> io::Result<u64> {
        let record = self.packs.codec.encode(key, kind, bytes)?;
        self.packs.append(&record)?;
        let cost = record.frame_bytes().into();
        self.usage.add(cost);
        Ok(cost)
    }

    fn put_large(
        &self,
        mut content: impl Read + Seek,
        limit: u64,
        budget: Budget,
    ) -> io::Result<ContentId> {
        // What a growing file gains from here on has not been counted, so it is left for its next version.
        let size = content.seek(SeekFrom::End(0))?.min(limit);
        if self.check_room(size, budget).is_err() {
            content.rewind()?;
            let (id, new_bytes) = self.count_new(content.by_ref().take(size))?;
            if self.rely_on(&key_of(&id.blob)?, None) {
                return Ok(id);
            }
            self.check_room(new_bytes, budget)?;
        }
        content.rewind()?;
        let (id, cost) = self.put_chunks(content.take(size))?;
        self.usage.charge(budget, cost);
        // A damaged loose copy would be read in place of the chunks. This removes it.
        self.loose.rely_on(&key_of(&id.blob)?, None);
        Ok(id)
    }

    /// What the content would add before compression. It stores nothing, so a refusal leaves no garbage.
    fn count_new(&self, content: impl Read) -> io::Result<(ContentId, u64)> {
        let mut seen = HashSet::new();
        let mut new_bytes = 0;
        let (id, _) = chunks::cut(content, |key, chunk| {
            if seen.insert(*key) && !self.packs.rely_on(key, Kind::Bytes, None) {
                new_bytes += sparse::size_without_holes(chunk);
            }
            Ok(())
        })?;
        Ok((id, new_bytes + (seen.len() * KEY_BYTES) as u64))
    }

    /// Stores content of any size, whatever the budget. Returns the bytes that it took.
    pub(super) fn put_chunks(&self, mut content: impl Read) -> io::Result<(ContentId, u64)> {
        let mut cost = 0;
        let mut store = |key: &Key, kind, bytes: &[u8]| {
            if !self.packs.rely_on(key, kind, None) {
                cost += self.append(key, kind, bytes)?;
            }
            Ok(())
        };
        let mut start = Vec::new();
        let size = content
            .by_ref()
            .take(Self::MAX_UNCUT + 1)
            .read_to_end(&mut start)? as u64;
        if size <= Self::MAX_UNCUT {
            let blob = BlobId::of(&start);
            store(&key_of(&blob)?, Kind::Bytes, &start)?;
            return Ok((ContentId { blob, size }, cost));
        }
        let content = start.chain(content);
        let (id, list) = chunks::cut(content, |key, chunk| store(key, Kind::Bytes, chunk))?;
        // A single chunk has the content's own hash.
        if list.len() > 1 {
            store(&key_of(&id.blob)?, Kind::List, list.as_flattened())?;
        }
        Ok((id, cost))
    }

    /// Stores a file by sharing its blocks. None where the file system cannot, or it is too small to be worth it.
    pub fn put_clone(&self, file: &File, metadata: &Metadata, budget: Budget) -> Option<ContentId> {
        if metadata.len() < WORTH_CLONING || *lock(&self.cannot_clone) == Some(metadata.dev()) {
            return None;
        }
        let cost = blocks(metadata);
        let index = &self.packs.index;
        self.usage.check_budget(index, cost, budget).ok()?;
        self.loose.gc_guard.hold().ok()?;
        let clone = |path: &_| crate::os::clone_file(file, path);
        let Ok(draft) = tempfile::Builder::new().make_in(&self.loose.folder, clone) else {
            *lock(&self.cannot_clone) = Some(metadata.dev());
            return None;
        };
        let id = File::open(draft.path()).and_then(Self::hash).ok()?;
        let key = key_of(&id.blob).ok()?;
        if !self.rely_on(&key, None) {
            // Another thread's copy may be synced already, and must not be replaced.
            let place = self.loose.place_for(&key).ok()?;
            draft.persist_noclobber(place).ok()?;
            self.usage.add_loose(cost);
            self.usage.charge(budget, cost);
        }
        Some(id)
    }

    /// Deletes a file by moving it into the store. Nobody may have it open, and `id` is its hash for as long as
    /// `is_unchanged`.
    pub fn adopt<'a>(
        &self,
        (folder, name): (BorrowedFd, &OsStr),
        id: &ContentId,
        budget: impl Into<Budget<'a>>,
        is_unchanged: impl Fn() -> bool,
    ) -> io::Result<()> {
        let budget = budget.into();
        let key = key_of(&id.blob)?;
        let is_stored = self.rely_on(&key, None);
        if !is_unchanged() {
            return Err(io::Error::other("it changed just now"));
        }
        if is_stored {
            return Ok(rustix::fs::unlinkat(folder, name, AtFlags::empty())?);
        }
        let found = rustix::fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?;
        let cost = found.st_blocks.cast_unsigned() * 512;
        self.usage.check_budget(&self.packs.index, cost, budget)?;
        let place = self.loose.place_for(&key)?;
        rustix::fs::renameat(folder, name, CWD, &place)?;
        self.usage.add_loose(cost);
        self.usage.charge(budget, cost);
        // It could be read before, and lies in a private folder.
        let _ = rustix::fs::chmod(&place, Mode::RUSR);
        Ok(())
    }
}

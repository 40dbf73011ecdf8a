//! Deletes the content that nothing refers to, and packs loose files.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::time::SystemTime;

use super::loose::LooseFile;
use super::pack::{Pack, PackId, max_locked};
use super::packs::Extents;
use super::record::{Key, Kind};
use super::{Blobs, compaction, index, is_out_of_room, key_of};
use crate::error::{Context, Result};
use crate::timeline::batches::Batches;
use crate::timeline::disk::blocks;

const STEP: &str = "cannot clean up the store";
/// Loose files are packed this many at a time, or this many bytes, and then deleted.
const MAX_PACKED_FILES: usize = 1024;
const MAX_PACKED_BYTES: u64 = 32 << 20;

/// The right to delete content. One process has it at a time.
pub struct Sweeper<'a> {
    blobs: &'a Blobs,
    batches: &'a Batches<'a>,
    _lock: File,
}

/// What each content takes on the disk, for sharing out among sessions.
pub struct Sizes<'a> {
    blobs: &'a Blobs,
    unclaimed: HashMap<Key, (u64, Kind)>,
}

impl<'a> Sizes<'a> {
    pub fn of(blobs: &'a Blobs) -> Result<Self> {
        let mut unclaimed = HashMap::new();
        let listed = blobs.packs.index.each_saved(|location| {
            unclaimed.insert(location.key, (location.length.into(), location.kind));
        });
        listed.context(STEP)?;
        for file in blobs.loose.list() {
            if let Some(key) = file.key {
                // Once it is in a pack too, `gc` deletes the file.
                let size = (blocks(&file.metadata), Kind::Bytes);
                unclaimed.entry(key).or_insert(size);
            }
        }
        Ok(Self { blobs, unclaimed })
    }

    /// The bytes of these contents and their chunks that no earlier call has counted.
    pub fn claim_all(&mut self, keys: &HashSet<Key>) -> u64 {
        keys.iter().map(|key| self.claim(key)).sum()
    }

    fn claim(&mut self, key: &Key) -> u64 {
        match self.unclaimed.remove(key) {
            None => 0,
            Some((bytes, Kind::Bytes)) => bytes,
            Some((bytes, Kind::List)) => {
                let chunks = self.blobs.packs.chunks_of(key).ok().flatten();
                let chunks = chunks.iter().flatten();
                bytes + chunks.map(|chunk| self.claim(chunk)).sum::<u64>()
            }
        }
    }
}

impl<'a> Sweeper<'a> {
    /// Whatever this process has stored or reused is no longer spared, unless something refers to it.
    pub fn new(blobs: &'a Blobs, batches: &'a Batches<'a>) -> Result<Self> {
        let lock = File::open(&blobs.loose.folder).context(STEP)?;
        // Some network file systems cannot lock a folder. The locks on the packs still hold.
        let _ = lock.lock();
        blobs.packs.release();
        blobs.loose.gc_guard.release();
        Ok(Self {
            blobs,
            batches,
            _lock: lock,
        })
    }

    /// Since when other processes have been using loose files.
    pub fn guarded_since(&self) -> Option<SystemTime> {
        self.blobs.loose.gc_guard.oldest()
    }

    fn index_tails(&self) -> Result<()> {
        let packs = &self.blobs.packs;
        packs.index.scan_tails(&packs.folder).context(STEP)?;
        for tail in packs.index.take_unsaved().chunk_by(|a, b| a.pack == b.pack) {
            self.batches.each(tail, index::extend)?;
        }
        Ok(())
    }

    /// False if some garbage may be left, in a pack that a process holds or because the disk is full.
    pub fn sweep_packs(&self, references: impl Fn() -> Result<HashSet<Key>>) -> Result<bool> {
        let packs = &self.blobs.packs;
        let mut is_clean = true;
        let all = PackId::all_in(&packs.folder).context(STEP)?;
        for round in all.chunks(max_locked()) {
            let mut taken = Vec::new();
            for id in round {
                taken.extend(Pack::take(&packs.folder, *id).context(STEP)?);
            }
            is_clean &= taken.len() == round.len();
            if taken.is_empty() {
                continue;
            }
            // From here on nobody can start to rely on these packs, and whoever did has left a reference.
            self.index_tails()?;
            let mut used = references()?;
            self.add_chunks(&mut used).context(STEP)?;
            is_clean &= compaction::compact(packs, self.batches, taken, &used)?;
        }
        packs.release();
        Ok(is_clean)
    }

    fn add_chunks(&self, used: &mut HashSet<Key>) -> io::Result<()> {
        let packs = &self.blobs.packs;
        let mut lists = Vec::new();
        packs.index.each_saved(|location| {
            if location.kind == Kind::List && used.contains(&location.key) {
                lists.push(location.key);
            }
        })?;
        for list in &lists {
            let chunks = packs.with_tails(|| packs.chunks_of(list))?;
            used.extend(chunks.unwrap_or_default());
        }
        Ok(())
    }

    /// Removes the rows of the packs that are gone.
    pub fn forget_deleted_packs(&self) -> Result<()> {
        let packs = &self.blobs.packs;
        // In this order: a pack is there before it has a row.
        let mut gone = packs.index.saved_ends().context(STEP)?;
        for id in PackId::all_in(&packs.folder).context(STEP)? {
            gone.remove(&id);
        }
        if gone.is_empty() {
            return Ok(());
        }
        let mut rows = Vec::new();
        let listed = packs.index.each_saved(|location| {
            if gone.contains_key(&location.pack) {
                rows.push(location);
            }
        });
        listed.context(STEP)?;
        self.batches.each(&rows, index::remove)?;
        let gone: Vec<PackId> = gone.into_keys().collect();
        self.batches.each(&gone, index::remove_packs)
    }

    /// Deletes the loose files that nothing has used since `time`, and that nothing refers to.
    pub fn sweep_loose(
        &self,
        time: SystemTime,
        references: impl Fn() -> Result<HashSet<Key>>,
    ) -> Result<()> {
        let files = self.blobs.loose.list();
        let mut idle = files.filter(|file| file.is_idle_since(time)).peekable();
        if idle.peek().is_none() {
            return Ok(());
        }
        let used = references()?;
        for file in idle {
            if !file.key.is_some_and(|key| used.contains(&key)) {
                file.remove_if_untouched();
            }
        }
        Ok(())
    }

    /// Moves into packs the loose files that nothing has used since `time`, for as long as the disk has room.
    /// A large one that is compressed already stays.
    pub fn pack_loose(&self, time: SystemTime) -> Result<()> {
        let mut packed = Vec::new();
        let mut packed_bytes = 0;
        for file in self.blobs.loose.list() {
            let is_worth_it = file.is_raw() || file.metadata.len() <= Blobs::MAX_UNCUT;
            if !is_worth_it || !file.is_idle_since(time) {
                continue;
            }
            let size = blocks(&file.metadata);
            if !self.batches.has_room_for(packed_bytes + size) {
                continue;
            }
            match file
                .open()
                .and_then(|content| self.blobs.put_chunks(content))
            {
                Ok((id, _)) if key_of(&id.blob).ok() == file.key => packed.push(file),
                Err(error) if is_out_of_room(&error) => break,
                // It is damaged, and stays for `verify` to report.
                _ => continue,
            }
            packed_bytes += size;
            if packed.len() >= MAX_PACKED_FILES || packed_bytes >= MAX_PACKED_BYTES {
                self.remove_packed(&std::mem::take(&mut packed))?;
                packed_bytes = 0;
            }
        }
        self.remove_packed(&packed)?;
        self.blobs.packs.release();
        Ok(())
    }

    fn remove_packed(&self, files: &[LooseFile]) -> Result<()> {
        let packs = &self.blobs.packs;
        let mut extents = Extents::new();
        let mut sound = Vec::new();
        for file in files {
            if let Some(key) = &file.key
                && packs.locate_content(key, &mut extents).context(STEP)?
            {
                sound.push(file);
            }
        }
        packs.sync(&extents).context(STEP)?;
        self.index_tails()?;
        for file in sound {
            file.remove_if_untouched();
        }
        Ok(())
    }

    /// The bytes of the loose files, for the `usage` table.
    pub fn count_loose(&self) -> u64 {
        let loose = &self.blobs.loose;
        // A process that is adding a file has made its folder a moment before.
        if self.guarded_since().is_none() {
            loose.remove_empty_folders();
        }
        self.blobs.usage.reset();
        loose.list().map(|file| blocks(&file.metadata)).sum()
    }
}

//! Removes dead records from packs, and merges tiny packs.
//!
//! Live records are copied, synced and indexed before their old pack goes, so a kill at any moment loses nothing.

use std::collections::{HashMap, HashSet};
use std::io;

use super::index;
use super::pack::{Location, Pack, PackId};
use super::packs::Packs;
use super::record::Key;
use crate::error::{Context, Result};
use crate::timeline::batches::Batches;

const STEP: &str = "cannot compact the store";
/// Packs below this size are merged, until they make `MERGED`.
const TINY: u64 = 1 << 20;
const MERGED: u64 = 4 << 20;

/// A pack under the exclusive lock.
struct Source {
    pack: Pack,
    length: u64,
    /// In their order in the pack.
    live: Vec<Location>,
}

impl Source {
    fn live_bytes(&self) -> u64 {
        self.live.iter().map(|live| u64::from(live.length)).sum()
    }

    fn has_garbage(&self) -> bool {
        self.live_bytes() != self.length
    }

    /// Frees the blocks of all that is dead, and zeroes the rest of it. That needs no room on the disk.
    fn erase_garbage(&self) -> io::Result<()> {
        let starts = [0].into_iter().chain(self.live.iter().map(Location::end));
        let ends = self.live.iter().map(|live| live.offset);
        for (start, end) in starts.zip(ends.chain([self.length])) {
            if start < end {
                crate::os::punch_hole(&self.pack.file, start, end - start)?;
            }
        }
        Ok(())
    }
}

/// `taken` are under the exclusive lock and wholly indexed, and `used` was gathered after they were locked.
/// False if a full disk made it leave some garbage.
pub fn compact(
    packs: &Packs,
    batches: &Batches,
    taken: Vec<Pack>,
    used: &HashSet<Key>,
) -> Result<bool> {
    let sources = find_live(packs, taken, used).context(STEP)?;
    let (dead, mut sources): (Vec<_>, Vec<_>) = sources
        .into_iter()
        .partition(|source| source.live.is_empty());
    // First, as that makes room for the copies.
    for source in dead {
        source.pack.delete().context(STEP)?;
    }
    sources.retain(|source| source.has_garbage() || source.length < TINY);
    sources.sort_by_key(Source::live_bytes);

    let mut is_clean = true;
    let mut group = Vec::new();
    let mut group_bytes = 0;
    for source in sources {
        if group_bytes + source.live_bytes() > MERGED {
            is_clean &= rewrite(packs, batches, std::mem::take(&mut group))?;
            group_bytes = 0;
        }
        group_bytes += source.live_bytes();
        group.push(source);
    }
    Ok(rewrite(packs, batches, group)? && is_clean)
}

/// Of several copies of one record, only the first sound one is live.
fn find_live(packs: &Packs, taken: Vec<Pack>, used: &HashSet<Key>) -> io::Result<Vec<Source>> {
    let mut sources = HashMap::<PackId, Source>::new();
    for pack in taken {
        let source = Source {
            length: pack.file.metadata()?.len(),
            pack,
            live: Vec::new(),
        };
        sources.insert(source.pack.id, source);
    }
    let mut wanted = Vec::new();
    packs.index.each_saved(|location| {
        if sources.contains_key(&location.pack) && used.contains(&location.key) {
            wanted.push(location);
        }
    })?;
    for copies in wanted.chunk_by(|a, b| (a.key, a.kind) == (b.key, b.kind)) {
        let mut best = &copies[0];
        if copies.len() > 1 {
            for copy in copies {
                let pack = &sources[&copy.pack].pack;
                if pack.read(copy)?.is_some() {
                    // A copy that goes may be the only one on the disk.
                    pack.sync(copy.end())?;
                    best = copy;
                    break;
                }
            }
        }
        if let Some(source) = sources.get_mut(&best.pack) {
            source.live.push(*best);
        }
    }
    for source in sources.values_mut() {
        source.live.sort_by_key(|live| live.offset);
    }
    Ok(sources.into_values().collect())
}

/// Replaces the packs of `group` with one. False if some garbage had to stay.
fn rewrite(packs: &Packs, batches: &Batches, group: Vec<Source>) -> Result<bool> {
    if group.len() < 2 && !group.iter().any(Source::has_garbage) {
        return Ok(true);
    }
    let copied = Pack::create(&packs.folder).and_then(|pack| match copy_live(&group, &pack) {
        Ok(copies) => Ok((pack, copies)),
        Err(error) => pack.delete().and(Err(error)),
    });
    let (new, copies) = match copied {
        Err(error) if super::is_out_of_room(&error) => return Ok(erase_garbage(&group)),
        copied => copied.context(STEP)?,
    };
    if batches.each(&copies, index::extend).is_err() {
        // The copy may have taken the last of the room. Other trouble shows in the next transaction.
        new.delete().context(STEP)?;
        return Ok(erase_garbage(&group));
    }
    for source in &group {
        source.pack.delete().context(STEP)?;
    }
    Ok(true)
}

fn erase_garbage(group: &[Source]) -> bool {
    let failed = group
        .iter()
        .filter(|source| source.erase_garbage().is_err());
    failed.count() == 0
}

/// A damaged record is left out. `verify` goes on reporting it, as missing.
fn copy_live(group: &[Source], target: &Pack) -> io::Result<Vec<Location>> {
    let mut copies = Vec::new();
    let mut end = 0;
    for source in group {
        for live in &source.live {
            if let Some(record) = source.pack.read(live)? {
                let copy = target.append(&record, end)?;
                end = copy.end();
                copies.push(copy);
            }
        }
    }
    target.sync(end)?;
    Ok(copies)
}

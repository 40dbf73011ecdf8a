//! All the packs, as one process uses them: it appends to one of its own, and reads from any.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use super::index::Index;
use super::pack::{Location, Pack, PackId, max_locked};
use super::record::{Codec, Key, Kind, Record};
use crate::sync::lock;

/// After this many bytes a process starts a new pack.
const FULL: u64 = 32 << 20;
/// Packs that stay open only to be read.
const MAX_CACHED: usize = 16;
/// A look-up can miss once because the record is in a tail, and once more because `gc` has just moved it.
const ATTEMPTS: usize = 3;

#[derive(Default)]
struct OpenPacks {
    /// With the shared lock. These stay open, as no event may refer yet to what this process needs of them.
    held: HashMap<PackId, Arc<Pack>>,
    cached: HashMap<PackId, Arc<Pack>>,
}

struct OwnPack {
    pack: Arc<Pack>,
    end: u64,
}

/// How much of each pack has to be on the disk.
pub type Extents = HashMap<PackId, u64>;

pub struct Packs {
    pub folder: PathBuf,
    pub index: Index,
    pub codec: Codec,
    open: Mutex<OpenPacks>,
    own: Mutex<Option<OwnPack>>,
}

impl Packs {
    pub fn new(store: &Path) -> Self {
        Self {
            folder: store.join("blobs/packs"),
            index: Index::new(store),
            codec: Codec::default(),
            open: Mutex::default(),
            own: Mutex::default(),
        }
    }

    pub fn append(&self, record: &Record) -> io::Result<()> {
        let mut slot = lock(&self.own);
        let own = match &mut *slot {
            Some(own) if own.end < FULL && !own.pack.has_failed() => own,
            _ => {
                let pack = Arc::new(Pack::create(&self.folder)?);
                lock(&self.open).held.insert(pack.id, pack.clone());
                slot.insert(OwnPack { pack, end: 0 })
            }
        };
        let location = own.pack.append(record, own.end)?;
        own.end = location.end();
        self.index.remember(location);
        let is_due = self.index.add(location);
        drop(slot);
        if is_due {
            // The next transaction carries them instead.
            let _ = self.index.try_save();
        }
        Ok(())
    }

    /// None if the pack is gone.
    fn open(&self, id: PackId) -> io::Result<Option<Arc<Pack>>> {
        let mut open = lock(&self.open);
        if let Some(pack) = open.held.get(&id).or(open.cached.get(&id)) {
            return Ok(Some(pack.clone()));
        }
        let Some(pack) = Pack::open(&self.folder, id)?.map(Arc::new) else {
            return Ok(None);
        };
        if open.cached.len() >= MAX_CACHED
            && let Some(any) = open.cached.keys().next().copied()
        {
            open.cached.remove(&any);
        }
        open.cached.insert(id, pack.clone());
        Ok(Some(pack))
    }

    /// Keeps `gc` off a pack. None if `gc` has it or has deleted it, or too many are held.
    fn hold(&self, id: PackId) -> io::Result<Option<Arc<Pack>>> {
        let Some(pack) = self.open(id)? else {
            return Ok(None);
        };
        let mut open = lock(&self.open);
        if !open.held.contains_key(&id) {
            if open.held.len() >= max_locked() || !pack.try_hold()? {
                return Ok(None);
            }
            open.cached.remove(&id);
            open.held.insert(id, pack.clone());
        }
        Ok(Some(pack).filter(|pack| !pack.has_failed()))
    }

    /// Lets go of every pack. Whatever this process needs must have a reference by now.
    pub fn release(&self) {
        *lock(&self.own) = None;
        *lock(&self.open) = OpenPacks::default();
        self.index.take_unsaved();
    }

    /// Tries each copy until `attempt` gives a result. An error counts only if no copy does.
    fn find<T>(
        &self,
        key: &Key,
        mut attempt: impl FnMut(&Location) -> io::Result<Option<T>>,
    ) -> io::Result<Option<T>> {
        let mut outcome = Ok(None);
        let mut try_each = |copies: Vec<Location>| {
            copies.iter().find_map(|copy| {
                attempt(copy).unwrap_or_else(|error| {
                    outcome = Err(error);
                    None
                })
            })
        };
        let at_hand = try_each(Vec::from_iter(self.index.recent_copy(key)))
            .or_else(|| try_each(self.index.unsaved_copies(key)));
        let found = match at_hand {
            None => try_each(self.index.saved_copies(key)?),
            found => found,
        };
        if found.is_some() { Ok(found) } else { outcome }
    }

    /// Repeats a search that finds nothing, with what other processes have written since.
    pub fn with_tails<T>(
        &self,
        mut search: impl FnMut() -> io::Result<Option<T>>,
    ) -> io::Result<Option<T>> {
        for _ in 1..ATTEMPTS {
            if let Some(found) = search()? {
                return Ok(Some(found));
            }
            self.index.scan_tails(&self.folder)?;
        }
        search()
    }

    fn read_at(&self, location: &Location) -> io::Result<Option<Record>> {
        match self.open(location.pack)? {
            Some(pack) if !pack.has_failed() => pack.read(location),
            _ => Ok(None),
        }
    }

    /// A sound copy, if the index knows of one.
    pub fn read(&self, key: &Key) -> io::Result<Option<Record>> {
        self.find(key, |location| self.read_at(location))
    }

    /// Whether there is a sound copy of this record, which `gc` will now leave alone. A pack that has not changed
    /// since `checked` is taken on trust.
    pub fn rely_on(&self, key: &Key, kind: Kind, checked: Option<SystemTime>) -> bool {
        let found = self.find(key, |location| {
            if location.kind != kind {
                return Ok(None);
            }
            let Some(pack) = self.hold(location.pack)? else {
                return Ok(None);
            };
            if checked.is_some_and(|checked| pack.changed < checked) {
                return Ok(Some(()));
            }
            Ok(pack.read(location)?.map(drop))
        });
        matches!(found, Ok(Some(())))
    }

    /// The same for a list and every chunk that it names.
    pub fn rely_on_list(&self, key: &Key, checked: Option<SystemTime>) -> bool {
        let has_chunk = |chunk: &Key| self.rely_on(chunk, Kind::Bytes, checked);
        self.rely_on(key, Kind::List, checked)
            && matches!(self.chunks_of(key), Ok(Some(chunks)) if chunks.iter().all(has_chunk))
    }

    /// The chunks in a list, with no two neighbours the same. None if there is no sound list.
    pub fn chunks_of(&self, key: &Key) -> io::Result<Option<Vec<Key>>> {
        let Some(list) = self.read(key)?.filter(|record| record.kind == Kind::List) else {
            return Ok(None);
        };
        let mut chunks = self.codec.decode_list(&list)?;
        chunks.dedup();
        Ok(Some(chunks))
    }

    /// Adds the place of a sound copy to `extents`. None if there is none.
    fn locate(&self, key: &Key, extents: &mut Extents) -> io::Result<Option<Kind>> {
        let sound = |location: &Location| Ok(self.read_at(location)?.map(|_| *location));
        let Some(location) = self.find(key, sound)? else {
            return Ok(None);
        };
        let end = extents.entry(location.pack).or_default();
        *end = location.end().max(*end);
        Ok(Some(location.kind))
    }

    /// The same for a whole content: its bytes, or its list and every chunk. False if a part is missing.
    pub fn locate_content(&self, key: &Key, extents: &mut Extents) -> io::Result<bool> {
        if self.locate(key, extents)? == Some(Kind::Bytes) {
            return Ok(true);
        }
        let Some(chunks) = self.chunks_of(key)? else {
            return Ok(false);
        };
        for chunk in &chunks {
            if self.locate(chunk, extents)?.is_none() {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn sync(&self, extents: &Extents) -> io::Result<()> {
        for (id, end) in extents {
            // `gc` syncs the new copies before it deletes a pack.
            if let Some(pack) = self.open(*id)? {
                pack.sync(*end)?;
            }
        }
        Ok(())
    }
}

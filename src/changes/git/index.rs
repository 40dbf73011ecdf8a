//! Reads a git index without its stat data, which `git status` refreshes in passing.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use crate::event::{Change, FileState};
use crate::policy::document::read_small;
use crate::policy::git::Repository;
use crate::timeline::Blobs;

pub const MAX_INDEX_BYTES: u64 = 64 << 20;
/// Of SHA-1 and SHA-256. The index does not say which it uses.
const HASH_LENGTHS: [usize; 2] = [20, 32];

pub fn is_index(change: &Change) -> bool {
    change.path.ends_with("index")
        && (change.git_folder().is_some() || change.path.with_file_name("HEAD").is_file())
}

/// Whether only the stat data of an index changed.
pub fn is_refresh(change: &Change, blobs: &Blobs) -> bool {
    is_index(change) && has_same_entries(&change.before, &change.after, blobs)
}

pub fn has_same_entries(a: &FileState, b: &FileState, blobs: &Blobs) -> bool {
    let load = |state: &FileState| match state {
        FileState::File { blob, size, .. } if *size <= MAX_INDEX_BYTES => blobs.get(blob).ok(),
        _ => None,
    };
    let Some((a, b)) = load(a).zip(load(b)) else {
        return false;
    };
    parse(&a).is_some_and(|entries| Some(entries) == parse(&b))
}

#[derive(PartialEq)]
pub struct IndexEntry<'a> {
    /// Empty for an extension that stands for further entries, as that of a split index does.
    pub name: Vec<u8>,
    mode: &'a [u8],
    object_and_flags: &'a [u8],
}

impl IndexEntry<'_> {
    pub fn mode(&self) -> u32 {
        self.mode.try_into().map_or(0, u32::from_be_bytes)
    }

    /// None for a submodule's commit, and for a file added with `--intent-to-add`.
    pub fn blob_id(&self) -> Option<String> {
        let is_file = self
            .mode
            .get(2)
            .is_some_and(|kind| [0x80, 0xa0].contains(&(kind & 0xf0)));
        // Two bytes of flags follow the id, or four in an entry that is intent-to-add or skip-worktree.
        let id = self
            .object_and_flags
            .get(..self.object_and_flags.len().checked_sub(2)?)?;
        (is_file && HASH_LENGTHS.contains(&id.len())).then(|| hex::encode(id))
    }
}

/// What `pick` makes of each entry of a repository's index, given with its path. Empty if there is none to read.
pub fn read<T>(
    repository: &Repository,
    mut pick: impl FnMut(PathBuf, &IndexEntry) -> Option<T>,
) -> Vec<T> {
    let (Some(top), Some(folder)) = (&repository.top, repository.folders.last()) else {
        return Vec::new();
    };
    let index = read_small(&folder.join("index"), MAX_INDEX_BYTES).unwrap_or_default();
    let entries = parse(&index).unwrap_or_default();
    let pick = |entry: &IndexEntry| pick(top.join(OsStr::from_bytes(&entry.name)), entry);
    entries.iter().filter_map(pick).collect()
}

/// None unless the whole file parses.
pub fn parse(index: &[u8]) -> Option<Vec<IndexEntry<'_>>> {
    HASH_LENGTHS
        .into_iter()
        .find_map(|length| entries(index, length))
}

fn entries(index: &[u8], hash_length: usize) -> Option<Vec<IndexEntry<'_>>> {
    let number = |at: usize| Some(u32::from_be_bytes(*index.get(at..)?.first_chunk()?) as usize);
    let version =
        number(4).filter(|version| index.starts_with(b"DIRC") && (2..=4).contains(version))?;
    let mut entries = Vec::<IndexEntry>::new();
    let mut at = 12;
    for _ in 0..number(8)? {
        let flags = at + 40 + hash_length;
        let mut start = flags + if index.get(flags)? & 0x40 == 0 { 2 } else { 4 };
        let mode = &index[at + 24..at + 28];
        let object_and_flags = index.get(at + 40..start)?;
        let mut shared: &[u8] = &[];
        if version == 4 {
            let (dropped, digits) = dropped_length(&index[start..])?;
            let earlier = entries.last().map_or(shared, |entry| &entry.name);
            shared = &earlier[..earlier.len().checked_sub(dropped)?];
            start += digits;
        }
        let end = start + index[start..].iter().position(|byte| *byte == 0)?;
        let name = [shared, &index[start..end]].concat();
        if name.len() >= libc::PATH_MAX as usize {
            return None;
        }
        entries.push(IndexEntry {
            name,
            mode,
            object_and_flags,
        });
        at = if version == 4 {
            end + 1
        } else {
            at + (end + 1 - at).next_multiple_of(8)
        };
    }
    while at + hash_length < index.len() {
        let extension = index.get(at..at + 8 + number(at + 4)?)?;
        if !extension[0].is_ascii_uppercase() {
            entries.push(IndexEntry {
                name: Vec::new(),
                mode: &[],
                object_and_flags: extension,
            });
        }
        at += extension.len();
    }
    (at + hash_length == index.len()).then_some(entries)
}

/// In version 4, a name starts with how many bytes to drop from the end of the name before it, seven bits to a
/// byte. Returns that number, and how many bytes it took.
fn dropped_length(bytes: &[u8]) -> Option<(usize, usize)> {
    let digits = bytes.iter().take(3).position(|byte| byte & 0x80 == 0)? + 1;
    let sum = bytes[..digits]
        .iter()
        .fold(0, |sum, byte| (sum << 7 | usize::from(byte & 0x7f)) + 1);
    Some((sum - 1, digits))
}

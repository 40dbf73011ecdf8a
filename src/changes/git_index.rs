//! Compares two versions of a git index by their entries. `git status` rewrites the file only to
//! refresh its stat data, which is no change.

use crate::event::{Change, FileState};
use crate::timeline::Blobs;

const MAX_INDEX_BYTES: u64 = 64 << 20;
/// Of SHA-1 and SHA-256. The index does not say which it uses.
const HASH_LENGTHS: [usize; 2] = [20, 32];

pub fn is_index(change: &Change) -> bool {
    change.path.ends_with("index") && change.git_folder().is_some()
}

pub fn is_refresh(change: &Change, blobs: &Blobs) -> bool {
    is_index(change) && has_same_entries(&change.before, &change.after, blobs)
}

pub fn has_same_entries(a: &FileState, b: &FileState, blobs: &Blobs) -> bool {
    let load = |state: &FileState| match state {
        FileState::File { blob, size, .. } if *size <= MAX_INDEX_BYTES => blobs.get(blob).ok(),
        _ => None,
    };
    let Some((a, b)) = load(a).zip(load(b)) else { return false };
    let parse = |index| HASH_LENGTHS.into_iter().find_map(|length| entries(index, length));
    parse(&a).is_some_and(|entries| Some(entries) == parse(&b))
}

/// Each entry's mode, object, flags and name, end to end. None unless the whole file parses.
fn entries(index: &[u8], hash_length: usize) -> Option<Vec<u8>> {
    let number = |at: usize| Some(u32::from_be_bytes(*index.get(at..)?.first_chunk()?) as usize);
    let version = number(4).filter(|version| index.starts_with(b"DIRC") && (2..=4).contains(version))?;
    let (mut kept, mut at) = (Vec::new(), 12);
    for _ in 0..number(8)? {
        let flags = at + 40 + hash_length;
        let mut name = flags + if index.get(flags)? & 0x40 == 0 { 2 } else { 4 };
        if version == 4 {
            // A number of any length says how much of the name before this one to drop.
            name += index.get(name..)?.iter().position(|byte| byte & 0x80 == 0)? + 1;
        }
        let end = name + index.get(name..)?.iter().position(|byte| *byte == 0)? + 1;
        kept.extend([&index[at + 24..at + 28], &index[at + 40..end]].concat());
        at = if version == 4 { end } else { at + (end - at).next_multiple_of(8) };
    }
    // An extension with a capital is a cache. The others, such as a split index, add entries.
    while at + hash_length < index.len() {
        let extension = index.get(at..at + 8 + number(at + 4)?)?;
        kept.extend(if extension[0].is_ascii_uppercase() { &[] } else { extension });
        at += extension.len();
    }
    (at + hash_length == index.len()).then_some(kept)
}

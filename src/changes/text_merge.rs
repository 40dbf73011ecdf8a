//! Merges stored texts, and picks hunks from them. Each result goes into the store.

use std::io::Cursor;
use std::path::Path;

use super::diff::{self, is_binary};
use crate::error::{Context, Error, Result};
use crate::event::text::{count, short_path};
use crate::event::{Change, FileState};
use crate::timeline::Blobs;

const MAX_MERGE_BYTES: u64 = 8 << 20;

/// Hunks of a change, by their numbers from 1.
#[derive(Clone, Copy)]
pub enum Pick<'a> {
    Only(&'a [usize]),
    AllBut(&'a [usize]),
}

/// None for anything but a text file that is small enough to merge.
pub(super) fn text(blobs: &Blobs, state: &FileState) -> Option<Result<Vec<u8>>> {
    let FileState::File {
        blob,
        size: ..=MAX_MERGE_BYTES,
        ..
    } = state
    else {
        return None;
    };
    match blobs.get(blob) {
        Ok(content) if is_binary(&content) => None,
        content => Some(content),
    }
}

pub fn hunks(blobs: &Blobs, old: &FileState, new: &FileState) -> String {
    let [Some(Ok(old)), Some(Ok(new))] = [old, new].map(|state| text(blobs, state)) else {
        return String::new();
    };
    diff::readable(&old, &new).unwrap_or_default()
}

/// `like`, with other content.
pub(super) fn store(blobs: &Blobs, content: Vec<u8>, like: &FileState) -> Result<FileState> {
    let mut state = like.clone();
    if let FileState::File { blob, size, .. } = &mut state {
        let stored = blobs
            .put(Cursor::new(content), u64::MAX, u64::MAX)
            .context("cannot store the merged file")?;
        *blob = stored.blob;
        *size = stored.size;
    }
    Ok(state)
}

/// What a change would have led to with only the picked hunks.
pub fn with_hunks(
    blobs: &Blobs,
    change: &Change,
    pick: Pick,
    workspace: &Path,
) -> Result<FileState> {
    let (numbers, take_those, like) = match pick {
        Pick::Only(numbers) => (numbers, true, &change.before),
        Pick::AllBut(numbers) => (numbers, false, &change.after),
    };
    let name = short_path(&change.path, workspace);
    let [Some(old), Some(new)] = [&change.before, &change.after].map(|state| text(blobs, state))
    else {
        return Err(Error::new(format!(
            "{name} has no hunks: it is new, deleted, binary or huge"
        ))
        .hint("leave out --hunk"));
    };
    let (content, total) = diff::with_hunks(&old?, &new?, |number| {
        numbers.contains(&number) == take_those
    });
    if let Some(number) = numbers.iter().find(|number| !(1..=total).contains(*number)) {
        return Err(Error::new(format!(
            "there is no hunk {number}: the change to {name} has {}",
            count(total, "hunk")
        ))
        .hint("count them from 1 in its diff"));
    }
    store(blobs, content, like)
}

/// A three-way merge of content and mode. None on a conflict.
pub fn merge(
    blobs: &Blobs,
    base: &FileState,
    ours: &FileState,
    theirs: &FileState,
) -> Result<Option<FileState>> {
    let mut merged = if base.blob() == ours.blob() {
        theirs.clone()
    } else if base.blob() == theirs.blob() || ours.blob() == theirs.blob() {
        ours.clone()
    } else {
        let [Some(base_text), Some(our_text), Some(their_text)] =
            [base, ours, theirs].map(|state| text(blobs, state))
        else {
            return Ok(None);
        };
        let base_text = base_text?;
        let our_text = our_text?;
        let their_text = their_text?;
        let merge = similar::TextMerge::from_lines(&base_text[..], &our_text[..], &their_text[..]);
        if merge.is_conflicted() {
            return Ok(None);
        }
        let mut content = Vec::new();
        merge.to_writer(&mut content).context("cannot merge")?;
        store(blobs, content, ours)?
    };
    let mode_of = |state: &FileState| match state {
        FileState::File { mode, .. } => *mode,
        _ => 0,
    };
    if let FileState::File { mode, .. } = &mut merged {
        *mode = if mode_of(ours) == mode_of(base) {
            mode_of(theirs)
        } else {
            mode_of(ours)
        };
    }
    Ok(Some(merged))
}

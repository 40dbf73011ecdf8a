//! Decides which of a call's changes to the user's files are losses.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::ledger::{Suspects, Touch};
use crate::changes::diff::is_binary;
use crate::changes::git::Contents;
use crate::event::FileState;
use crate::policy::git::Repository;
use crate::timeline::Blobs;

/// A larger file is not read, and so counts as one that git does not have.
const MAX_READ_BYTES: u64 = 64 << 20;
/// A larger one that is overwritten goes by its size alone.
const MAX_COMPARED_BYTES: usize = 4 << 20;
const PROGRAM_MAGIC: [&[u8]; 2] = [b"\x7fELF", b"\xcf\xfa\xed\xfe"];

/// `git` is the program to run, if there is one.
pub fn lost(suspects: &Suspects, blobs: &Blobs, git: Option<&Path>) -> Vec<PathBuf> {
    let mut lost = Vec::new();
    for (repository, touches) in by_repository(suspects) {
        let judge = Judge {
            suspects,
            blobs,
            contents: Contents::of(repository),
        };
        let unindexed = |(path, touch)| Some((path, judge.unindexed_ids(path, touch)?));
        let gone: Vec<(&Path, Vec<String>)> = touches.into_iter().filter_map(unindexed).collect();
        let wanted: HashSet<&str> = gone
            .iter()
            .flat_map(|(_, ids)| ids)
            .map(String::as_str)
            .collect();
        let committed = git
            .map(|git| judge.contents.committed(&wanted, git))
            .unwrap_or_default();
        for (path, ids) in &gone {
            // After git's answer: a stash that has gone since was put back before it went.
            if !ids.iter().any(|id| committed.contains(id)) && !judge.is_back(path) {
                lost.push(path.into());
            }
        }
    }
    lost.sort();
    lost
}

type Touches<'a> = Vec<(&'a Path, &'a Touch)>;

fn by_repository(suspects: &Suspects) -> impl Iterator<Item = (Repository, Touches<'_>)> {
    let mut of_folder = HashMap::<&Path, Repository>::new();
    let mut by_top = BTreeMap::new();
    for (path, touch) in &suspects.touches {
        let folder = path.parent().unwrap_or(path);
        let repository = of_folder.entry(folder);
        let repository = repository.or_insert_with(|| Repository::around(folder, Path::new("/")));
        let group = by_top.entry(repository.top.clone());
        let (_, touches) = group.or_insert_with(|| (repository.clone(), Touches::new()));
        touches.push((path, touch));
    }
    by_top.into_values()
}

struct Judge<'a> {
    suspects: &'a Suspects,
    blobs: &'a Blobs,
    contents: Contents,
}

impl Judge<'_> {
    fn read(&self, state: &FileState) -> Option<Vec<u8>> {
        let content = state
            .content_id()
            .filter(|content| content.size <= MAX_READ_BYTES)?;
        self.blobs.get(&content.blob).ok()
    }

    /// Whether a later call has put the content back already.
    fn is_back(&self, path: &Path) -> bool {
        let on_disk = crate::policy::document::read_small(path, MAX_READ_BYTES).ok();
        on_disk.is_some()
            && on_disk
                == self
                    .suspects
                    .touches
                    .get(path)
                    .and_then(|touch| self.read(&touch.found))
    }

    /// If the call destroyed the content, and git's index lacks it: the ids under which a commit could hold it.
    fn unindexed_ids(&self, path: &Path, touch: &Touch) -> Option<Vec<String>> {
        let is_file = matches!(
            touch.now,
            FileState::File { .. } | FileState::NotKept { .. }
        );
        if is_file && self.suspects.edited.contains(path) {
            return None;
        }
        let Some(found) = self.read(&touch.found) else {
            return (!is_file || has_shrunk(touch)).then(Vec::new);
        };
        let mut ids = self.contents.ids(&found);
        if touch.original != touch.found {
            ids.extend(self.contents.ids(&self.read(&touch.original)?));
        }
        let is_safe = ids.iter().any(|id| self.contents.is_in_index(id))
            || PROGRAM_MAGIC.iter().any(|magic| found.starts_with(magic))
            || is_file && !self.is_destroyed(touch, &found)
            || self.contents.is_in_lfs(&found);
        (!is_safe).then_some(ids)
    }

    /// For a file that is still there: whether it went back to git's version, or little of it is left.
    fn is_destroyed(&self, touch: &Touch, found: &[u8]) -> bool {
        let Some(now) = self.read(&touch.now) else {
            return false;
        };
        let is_older_version =
            |id: &String| self.contents.is_in_index(id) && !self.suspects.new_objects.contains(id);
        if self.contents.ids(&now).iter().any(is_older_version) {
            return true;
        }
        if is_binary(found) && is_binary(&now) || found.len().max(now.len()) > MAX_COMPARED_BYTES {
            return has_shrunk(touch);
        }
        let (kept, all) = count_words(found, &now);
        // Each value of a secret file may be the only copy. In any other, a formatter keeps every word, and an edit most.
        if touch.is_secret {
            kept < all
        } else {
            3 * kept < all
        }
    }
}

fn has_shrunk(touch: &Touch) -> bool {
    let size = |state: &FileState| match state {
        FileState::File { size, .. } => Some(*size),
        FileState::NotKept { stamp, .. } => stamp.as_ref()?.size(),
        _ => None,
    };
    size(&touch.found)
        .zip(size(&touch.now))
        .is_some_and(|(found, now)| now < found / 10)
}

/// How many words of `old` are in `new`, and how many it has. As some scripts have no spaces, each of their characters is one.
fn count_words(old: &[u8], new: &[u8]) -> (usize, usize) {
    fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
        let is_one_word = |a: &u8, b: &u8| {
            a.is_ascii_alphanumeric() && b.is_ascii_alphanumeric() || b & 0xc0 == 0x80
        };
        let pieces = text.chunk_by(is_one_word);
        pieces.filter(|word| word[0].is_ascii_alphanumeric() || !word[0].is_ascii())
    }
    let left: HashSet<&[u8]> = words(new).collect();
    let kept = words(old).filter(|word| left.contains(word)).count();
    (kept, words(old).count())
}

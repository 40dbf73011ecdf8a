//! Changed files, each with its diff, for people.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use super::diff;
use super::folds::Folds;
use super::git::{Layout, Side};
use super::listing::{Listing, Place};
use super::undo::CANNOT_TELL;
use crate::event::text::{bytes, count, short_path};
use crate::event::{BlobId, Change, FilePath, FileState};
use crate::timeline::Blobs;

/// Larger files are summed up, so that the screen never waits for a diff.
const MAX_SHOWN_BYTES: u64 = 1 << 20;

pub struct FileDiff {
    pub change: Change,
    /// If it was renamed and not changed, its old path.
    pub from: Option<FilePath>,
    pub name: String,
    /// Such as "new" or "binary, 12 B".
    pub remark: String,
    pub hunks: String,
}

pub struct Diffs {
    pub files: Vec<FileDiff>,
    pub listing: Listing,
    /// On the paths that are neither among `files` nor in a fold that `listing` names.
    pub notes: Vec<String>,
}

impl Diffs {
    /// Lines added, and lines removed.
    pub fn counts(&self) -> [usize; 2] {
        let all = self.files.iter().map(FileDiff::counts);
        all.fold([0, 0], |sum, one| [sum[0] + one[0], sum[1] + one[1]])
    }

    /// A line for each file, and one for each fold.
    pub fn list(&self, workspace: &Path) -> Vec<String> {
        let files = self.files.iter().filter(|file| !file.is_folder());
        let folds = self.listing.folded_lines(workspace);
        files
            .map(FileDiff::heading)
            .chain(folds)
            .chain(self.notes.clone())
            .collect()
    }
}

/// As in `+3 -1`. A zero is left out.
pub fn format_counts([added, removed]: [usize; 2]) -> String {
    match (added, removed) {
        (0, 0) => String::new(),
        (_, 0) => format!("+{added}"),
        (0, _) => format!("-{removed}"),
        _ => format!("+{added} -{removed}"),
    }
}

impl FileDiff {
    pub fn is_folder(&self) -> bool {
        self.change.before.is_folder() || self.change.after.is_folder()
    }

    /// Its counts and its remark.
    pub fn summary(&self) -> String {
        format!("{} {}", format_counts(self.counts()), self.remark)
            .trim()
            .into()
    }

    pub fn heading(&self) -> String {
        format!("{}  {}", self.name, self.summary())
            .trim_end()
            .into()
    }

    pub fn new(change: &Change, workspace: &Path, blobs: &Blobs) -> Self {
        let (hunks, obstacle) = match hunks(change, blobs) {
            Ok(hunks) => (hunks, None),
            Err(why) => (Vec::new(), Some(why)),
        };
        let remark = remark(change)
            .into_iter()
            .chain(obstacle)
            .collect::<Vec<_>>()
            .join(", ");
        Self {
            change: change.clone(),
            from: None,
            name: name(change, workspace),
            remark,
            hunks: String::from_utf8_lossy(&hunks).into(),
        }
    }

    /// The diffs of the first `limit` paths that are worth listing. Each call of `changes` gives the same ones.
    pub fn all<I: Iterator<Item = Change>>(
        changes: impl Fn() -> I,
        limit: usize,
        folds: &Folds,
        blobs: &Blobs,
    ) -> Diffs {
        let workspace = &folds.workspace;
        let layout = Layout::of(changes());
        let mut listing = Listing::default();
        let deleted = deleted(changes().filter(|change| {
            let place = Place::of(change, &layout, folds);
            listing.add(change, &place);
            place.is_listed()
        }));
        let listed = || changes().filter(|change| Place::of(change, &layout, folds).is_listed());
        let renamed = renames(listed(), deleted);
        let sources: HashSet<usize> = renamed.values().copied().collect();
        let shown: Vec<_> = listed()
            .enumerate()
            .filter(|(place, _)| !sources.contains(place))
            .take(limit)
            .collect();
        let wanted: HashSet<_> = shown
            .iter()
            .filter_map(|(place, _)| renamed.get(place))
            .collect();
        let old_paths: HashMap<usize, FilePath> = listed()
            .enumerate()
            .filter(|(place, _)| wanted.contains(place))
            .take(wanted.len())
            .map(|(place, change)| (place, change.path))
            .collect();
        let diff =
            |(place, change)| match renamed.get(&place).and_then(|source| old_paths.get(source)) {
                Some(from) => Self::renamed(change, from, workspace),
                None => Self::new(&change, workspace, blobs),
            };
        let mut notes = Vec::new();
        if let more @ 1.. = listing.paths.saturating_sub(renamed.len() + limit) {
            notes.push(format!("and {}", count(more, "more path")));
        }
        notes.extend(listing.counted());
        Diffs {
            files: shown.into_iter().map(diff).collect(),
            listing,
            notes,
        }
    }

    fn renamed(change: Change, from: &FilePath, workspace: &Path) -> Self {
        Self {
            name: format!(
                "{} → {}",
                short_path(from, workspace),
                name(&change, workspace)
            ),
            change,
            from: Some(from.clone()),
            remark: "renamed".into(),
            hunks: String::new(),
        }
    }

    /// Lines added, and lines removed.
    pub fn counts(&self) -> [usize; 2] {
        ['+', '-'].map(|sign| {
            self.hunks
                .lines()
                .filter(|line| line.starts_with(sign))
                .count()
        })
    }
}

/// The error says why a change's lines cannot be shown.
fn hunks(change: &Change, blobs: &Blobs) -> Result<Vec<u8>, String> {
    let sizes: Vec<u64> = [&change.before, &change.after]
        .into_iter()
        .filter_map(FileState::content_id)
        .map(|content| content.size)
        .collect();
    let sizes_text = sizes
        .iter()
        .map(|size| bytes(*size))
        .collect::<Vec<_>>()
        .join(" to ");
    if sizes.iter().any(|size| *size > MAX_SHOWN_BYTES) {
        return Err(format!("too large to show, {sizes_text}"));
    }
    if !change.is_kept() {
        return Ok(Vec::new());
    }
    let old = Side::load(&change.before, blobs).map_err(|error| error.cause)?;
    let new = Side::load(&change.after, blobs).map_err(|error| error.cause)?;
    let old = Side::content(old.as_ref());
    let new = Side::content(new.as_ref());
    if !diff::is_text(old) || !diff::is_text(new) {
        return Err(format!("binary, {sizes_text}"));
    }
    Ok(diff::hunks(old, new))
}

/// The content of each deleted file, with its place among `changes`. Empty files do not count.
fn deleted(changes: impl Iterator<Item = Change>) -> HashMap<BlobId, usize> {
    let mut deleted = HashMap::new();
    for (place, change) in changes.enumerate() {
        if let (
            FileState::File {
                blob, size: 1.., ..
            },
            FileState::Absent,
        ) = (change.before, change.after)
        {
            deleted.insert(blob, place);
        }
    }
    deleted
}

/// The place of each new file that has the content of a deleted one, with that one's place.
fn renames(
    changes: impl Iterator<Item = Change>,
    mut deleted: HashMap<BlobId, usize>,
) -> HashMap<usize, usize> {
    let mut renamed = HashMap::new();
    for (place, change) in changes.enumerate() {
        if deleted.is_empty() {
            break;
        }
        if let (FileState::Absent, FileState::File { blob, .. }) = (&change.before, &change.after)
            && let Some(source) = deleted.remove(blob)
        {
            renamed.insert(place, source);
        }
    }
    renamed
}

/// Goes with the diff of a file that may hold the user's bytes.
pub fn shared_note(path: &Path, workspace: &Path) -> String {
    format!(
        "{} may hold edits of yours: {CANNOT_TELL}",
        short_path(path, workspace)
    )
}

pub fn name(change: &Change, workspace: &Path) -> String {
    let is_folder = [&change.before, &change.after]
        .iter()
        .any(|state| matches!(state, FileState::Folder { .. }));
    short_path(&change.path, workspace) + if is_folder { "/" } else { "" }
}

/// None for a plain change of content.
pub fn remark(change: &Change) -> Option<String> {
    use FileState::{Absent, File, Folder, NotKept, Symlink};
    match (&change.before, &change.after) {
        (NotKept { why, .. }, _) | (_, NotKept { why, .. }) => Some(format!("not kept: {why}")),
        (_, Absent) => Some("deleted".into()),
        (_, Symlink { .. }) => Some("symlink".into()),
        (Absent, _) => Some("new".into()),
        (
            File { mode: old, .. } | Folder { mode: old },
            File { mode: new, .. } | Folder { mode: new },
        ) if old != new => Some(format!("mode {old:o} to {new:o}")),
        _ => None,
    }
}

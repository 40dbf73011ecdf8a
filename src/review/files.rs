//! Changed files, summed up for people.

use std::collections::HashMap;
use std::path::Path;

use crate::changes::diff;
use crate::changes::git::{Layout, Side};
use crate::changes::undo::CANNOT_TELL;
use crate::event::text::{bytes, count, short_path};
use crate::event::{Change, FilePath, FileState};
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

impl FileDiff {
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

    /// The diffs of the first `limit` paths that are worth listing, and a word on the others.
    pub fn all(
        changes: Vec<Change>,
        limit: usize,
        workspace: &Path,
        blobs: &Blobs,
    ) -> (Vec<Self>, Vec<String>) {
        let (changes, counted) = worth_listing(changes);
        let renamed = renames(&changes);
        let sources: std::collections::HashSet<_> = renamed.values().collect();
        let diff = |change: &Change| match renamed.get(&change.path) {
            Some(from) => Self {
                change: change.clone(),
                from: Some((*from).clone()),
                name: format!(
                    "{} → {}",
                    short_path(from, workspace),
                    name(change, workspace)
                ),
                remark: "renamed".into(),
                hunks: String::new(),
            },
            None => Self::new(change, workspace, blobs),
        };
        let shown = changes
            .iter()
            .filter(|change| !sources.contains(&&&change.path))
            .take(limit)
            .map(diff)
            .collect();
        let more = (changes.len() - renamed.len()).saturating_sub(limit);
        let mut notes = Vec::new();
        if more > 0 {
            notes.push(format!("and {}", count(more, "more path")));
        }
        notes.extend(counted);
        (shown, notes)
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
    if diff::is_binary(old) || diff::is_binary(new) {
        return Err(format!("binary, {sizes_text}"));
    }
    Ok(diff::hunks(old, new))
}

/// Each new file that has the content of a deleted one, with that one's path. Empty files do not count.
fn renames(changes: &[Change]) -> HashMap<&FilePath, &FilePath> {
    let mut deleted = HashMap::new();
    for change in changes {
        if let (
            FileState::File {
                blob, size: 1.., ..
            },
            FileState::Absent,
        ) = (&change.before, &change.after)
        {
            deleted.insert(blob, &change.path);
        }
    }
    let mut renamed = HashMap::new();
    for change in changes {
        if let (FileState::Absent, FileState::File { blob, .. }) = (&change.before, &change.after)
            && let Some(from) = deleted.remove(blob)
        {
            renamed.insert(&change.path, from);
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

/// Splits off what is in `.git` or is unversioned, which people want counted and not listed.
pub fn worth_listing(changes: Vec<Change>) -> (Vec<Change>, Option<String>) {
    let layout = Layout::of(&changes);
    let (git, rest): (Vec<_>, Vec<_>) = changes
        .into_iter()
        .partition(|change| layout.is_internal(change));
    let (kept, not_kept): (Vec<_>, Vec<_>) = rest.into_iter().partition(|change| {
        ![&change.before, &change.after]
            .iter()
            .any(|state| matches!(state, FileState::NotKept { stamp: None, .. }))
    });
    let counted = [(git.len(), "in .git"), (not_kept.len(), "not kept")];
    let counted: Vec<_> = counted
        .iter()
        .filter(|(n, _)| *n > 0)
        .map(|(n, place)| format!("{} {place}", count(*n, "path")))
        .collect();
    (kept, (!counted.is_empty()).then(|| counted.join(", ")))
}

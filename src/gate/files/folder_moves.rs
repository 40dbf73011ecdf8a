//! What is in a folder that is about to be renamed, and which of it needs a decision of its own.

use std::collections::BTreeSet;
use std::fs::FileType;
use std::io;
use std::path::{Path, PathBuf};

use super::writes::WriteGuard;
use crate::event::FilePath;
use crate::policy::Edit;

/// A larger folder is not renamed as a whole.
pub const MAX_MOVED_PATHS: usize = 500_000;

/// By relative path.
#[derive(Default)]
pub struct Listing {
    /// Ordinary files and folders: no rule is about them at either end, so they go with their folder.
    pub plain: BTreeSet<FilePath>,
    pub others: Vec<PathBuf>,
}

pub fn edit_of(kind: FileType) -> Edit<'static> {
    if kind.is_dir() {
        Edit::Folder
    } else if kind.is_symlink() {
        Edit::Symlink { is_local: false }
    } else {
        Edit::Content
    }
}

impl Listing {
    /// None if the folder holds more than `limit` paths.
    pub fn of(
        guard: &WriteGuard,
        from: &Path,
        to: &Path,
        limit: usize,
    ) -> io::Result<Option<Self>> {
        let mut listing = Self::default();
        let mut plain = Vec::new();
        let mut folders = vec![PathBuf::new()];
        while let Some(folder) = folders.pop() {
            for entry in from.join(&folder).read_dir()? {
                let entry = entry?;
                let name = folder.join(entry.file_name());
                let edit = edit_of(entry.file_type()?);
                if edit == Edit::Folder {
                    folders.push(name.clone());
                }
                if guard.is_plain_move(&from.join(&name), &to.join(&name), edit) {
                    plain.push(FilePath(name));
                } else {
                    listing.others.push(name);
                }
                if plain.len() + listing.others.len() > limit {
                    return Ok(None);
                }
            }
        }
        listing.plain = plain.into_iter().collect();
        Ok(Some(listing))
    }
}

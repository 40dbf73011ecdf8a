//! A change to one path, as a back end describes it before it is made.

use std::path::{Path, PathBuf};

use crate::changes::Effect;
use crate::policy::Edit;

pub struct Intent<'a> {
    pub path: PathBuf,
    pub edit: Edit<'a>,
    /// Whether this makes a new, empty file.
    pub is_new: bool,
    /// Whether the name is free, and the operation fails if it no longer is.
    pub is_free: bool,
    /// Whether the file is known to have no other name.
    pub has_one_name: bool,
    /// Whether it changes only what undo does not restore, such as times.
    pub is_cosmetic: bool,
    /// Whether the file is opened to read as well.
    pub reads: bool,
    /// Whether the file itself changes, under every name that it has.
    pub in_place: bool,
    /// Whether the file can be deleted by `TreeLock::move_to_store`.
    pub movable: bool,
    /// Whether the content goes to a draft, and is decided once that is written.
    pub is_draft: bool,
    /// The mode that the file is going to have, where that is known.
    pub mode: Option<u32>,
    /// Where the content comes from, in a rename.
    pub from: Option<PathBuf>,
    /// Where it goes.
    pub to: Option<PathBuf>,
}

impl<'a> Intent<'a> {
    pub fn new(path: &Path, edit: Edit<'a>) -> Self {
        Self {
            path: path.into(),
            edit,
            is_new: false,
            is_free: false,
            has_one_name: false,
            is_cosmetic: false,
            reads: false,
            in_place: false,
            movable: false,
            is_draft: false,
            mode: None,
            from: None,
            to: None,
        }
    }

    pub(super) fn effect(&self) -> Effect {
        match (self.edit, &self.from) {
            (Edit::Remove, _) => Effect::Removed,
            (Edit::Metadata, _) => Effect::Metadata,
            (Edit::Replace { .. }, _) => Effect::Replaced,
            (_, Some(from)) => Effect::MovedFrom(from.into()),
            _ if self.in_place || self.is_new => Effect::Rewritten,
            _ => Effect::Replaced,
        }
    }

    /// Whether it leaves what is there as it is. Git's drafts of objects start with `tmp_`.
    pub(super) fn is_addition(&self) -> bool {
        let is_draft = self
            .path
            .file_name()
            .is_some_and(|name| name.as_encoded_bytes().starts_with(b"tmp_"));
        is_draft
            || self.edit == Edit::Metadata && !self.in_place
            || crate::os::metadata(&self.path).is_err()
    }
}

//! All that diffs, undo and forks know about git.

mod branches;
mod command;
mod committed;
mod contents;
mod copy;
mod history;
mod ignores;
pub mod index;
mod layout;
mod object_format;
mod patch;
mod scratch;
mod shared;
mod soundness;

use std::path::Path;

pub use committed::{Committed, versions as committed_versions};
pub use ignores::Ignores;
pub use layout::Layout;
pub use object_format::ObjectFormat;
pub use patch::{Side, patch};

pub(super) use branches::{Branch, heads};
pub(super) use contents::Contents;
pub(super) use copy::copy_tree;
pub(super) use history::keep_whole;
pub(super) use index::{has_same_entries, is_index, is_refresh};
pub(super) use shared::SharedRepositories;

/// Goes by the name alone. `Layout` also knows git folders of other names.
pub(super) fn is_in_dot_git(path: &Path) -> bool {
    path.iter().any(|part| part == ".git")
}

/// Whether `folder` is the top of a work tree.
pub(super) fn has_repository(folder: &Path) -> bool {
    folder.join(".git").exists()
}

//! The repositories that a fork and its original both have. A merge brings their commits, and not their files.
//! A repository that the original lacks arrives as plain files.

use std::path::{Path, PathBuf};

use super::{Layout, has_repository};
use crate::policy::git::pointer;
use crate::timeline::Fork;

/// All paths are relative to the fork's root.
pub struct SharedRepositories {
    pub work_trees: Vec<PathBuf>,
    /// The git folders that `.git` files lead to, which can have any name.
    linked_folders: Vec<PathBuf>,
}

impl SharedRepositories {
    /// Looks for them among these folders of the fork.
    pub fn find<'a>(fork: &Fork, folders: impl Iterator<Item = &'a Path>) -> Self {
        let mut work_trees = Vec::new();
        let mut linked_folders = Vec::new();
        for name in folders {
            let dot_git = name.join(".git");
            if has_repository(&fork.root.join(name))
                && fork.origin.join(&dot_git).symlink_metadata().is_ok()
            {
                work_trees.push(name.into());
            }
            let Some(own) = pointer(&fork.origin.join(dot_git), "gitdir:") else {
                continue;
            };
            let common = pointer(&own.join("commondir"), "");
            for folder in common.into_iter().chain([own]) {
                if Layout::default().is_git_folder(&folder)
                    && let Ok(inside) = folder.strip_prefix(&*fork.origin)
                    && inside != Path::new("")
                {
                    linked_folders.push(inside.into());
                }
            }
        }
        Self {
            work_trees,
            linked_folders,
        }
    }

    /// Whether `name` is, or lies in, a `.git` that the original has too.
    pub fn is_in_dot_git(fork: &Fork, name: &Path) -> bool {
        name.ancestors().any(|folder| {
            folder.ends_with(".git") && fork.origin.join(folder).symlink_metadata().is_ok()
        })
    }

    pub fn is_in_linked_folder(&self, name: &Path) -> bool {
        self.linked_folders
            .iter()
            .any(|folder| name.starts_with(folder))
    }
}

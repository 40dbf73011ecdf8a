//! Copies a tree, with its modes, times and links, sharing blocks where the file system can.

use std::collections::{BTreeMap, HashMap};
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::{Start, git};
use crate::changes::capture::stamp;
use crate::changes::git::Layout;
use crate::error::{Context, Result};
use crate::event::FilePath;

/// Counted in bytes, with a little more for each file.
#[derive(Clone, Copy)]
pub struct Progress {
    pub done: u64,
    pub total: u64,
}

const COST_OF_A_FILE: u64 = 32 << 10;

/// What is below `top`, by relative path, each folder before what it holds. `top` itself comes first.
pub fn list(top: &Path, is_skipped: &dyn Fn(&Path) -> bool) -> Result<Vec<(PathBuf, Metadata)>> {
    let mut found = vec![(
        PathBuf::new(),
        top.metadata()
            .context(format_args!("cannot read {}", top.display()))?,
    )];
    let mut next = 0;
    while let Some((name, about)) = found.get(next) {
        next += 1;
        if about.is_dir() {
            let (name, folder) = (name.clone(), top.join(name));
            for entry in folder
                .read_dir()
                .context(format_args!("cannot read {}", folder.display()))?
                .flatten()
            {
                found.extend(
                    entry
                        .metadata()
                        .ok()
                        .filter(|_| !is_skipped(&entry.path()))
                        .map(|about| (name.join(entry.file_name()), about)),
                );
            }
        }
    }
    Ok(found)
}

pub fn copy_tree(
    from: &Path,
    to: &Path,
    is_skipped: &dyn Fn(&Path) -> bool,
    progress: &mut dyn FnMut(Progress),
) -> Result<BTreeMap<FilePath, Start>> {
    // Other worktrees belong to the original.
    let layout = Layout::default();
    let lists_worktrees = |path: &Path| {
        path.ends_with("worktrees")
            && path
                .parent()
                .is_some_and(|folder| layout.is_git_folder(folder))
    };
    let entries = list(from, &|path| is_skipped(path) || lists_worktrees(path))?;
    let cost = |about: &Metadata| about.len() + COST_OF_A_FILE;
    let mut state = Progress {
        done: 0,
        total: entries.iter().map(|(_, about)| cost(about)).sum(),
    };
    let mut first_names = HashMap::new();
    let mut originals = Vec::new();
    for (name, about) in &entries {
        let source = from.join(name);
        let target = to.join(name);
        let original = stamp(&source);
        let first_name = (about.is_file() && about.nlink() > 1).then(|| {
            first_names
                .entry((about.dev(), about.ino()))
                .or_insert(target.clone())
        });
        let copied = match first_name.filter(|first| **first != target) {
            Some(first) => std::fs::hard_link(first, &target),
            None => copy_entry(&source, &target, about),
        };
        match copied {
            // Something that was running has removed it meanwhile.
            Err(error) if error.kind() == io::ErrorKind::NotFound && original.is_none() => {}
            copied => copied
                .context(format_args!("cannot copy {}", source.display()))
                .map(|()| originals.push((name, original)))?,
        }
        state.done += cost(about);
        progress(state);
    }
    for (name, _) in entries
        .iter()
        .filter(|(name, about)| name.ends_with(".git") && !about.is_dir())
    {
        git::give_own_folder(&from.join(name), &to.join(name), to)?;
    }
    for (name, about) in entries.iter().rev().filter(|(_, about)| about.is_dir()) {
        std::fs::set_permissions(to.join(name), about.permissions())
            .context(format_args!("cannot copy {}", name.display()))?;
    }
    let originals = originals
        .into_iter()
        .filter(|(name, _)| !name.iter().any(|part| part == ".git"));
    Ok(originals
        .filter_map(|(name, original)| {
            Some((
                name.into(),
                Start::Copied(original?, stamp(&to.join(name))?),
            ))
        })
        .collect())
}

/// Sockets, FIFOs and devices are left out.
fn copy_entry(source: &Path, target: &Path, about: &Metadata) -> io::Result<()> {
    if about.is_dir() {
        std::fs::create_dir_all(target)
    } else if about.is_symlink() {
        std::os::unix::fs::symlink(source.read_link()?, target)
    } else if about.is_file() {
        let mut original = File::open(source)?;
        let copy = crate::os::clone_file(&original, target)
            .and_then(|()| File::open(target))
            .or_else(|_| {
                let mut copy = File::options()
                    .write(true)
                    .create_new(true)
                    .mode(0o600)
                    .open(target)?;
                io::copy(&mut original, &mut copy).map(|_| copy)
            })?;
        // Build tools go by these times.
        copy.set_modified(about.modified()?)
            .and_then(|()| copy.set_permissions(about.permissions()))
    } else {
        Ok(())
    }
}

//! Copies a tree so that each repository in the copy is independent of the original.

use std::path::Path;

use super::command::{git, run_git};
use super::{Layout, is_in_dot_git};
use crate::changes::tree::{self, CopiedFile, Progress};
use crate::error::{Context, Result};
use crate::event::Stamp;
use crate::policy::canonical;
use crate::policy::git::pointer;

/// What each worktree has for itself, besides the files that are named in capitals.
const WORKTREES_OWN: [&str; 11] = [
    "index",
    "logs/HEAD",
    "config.worktree",
    "info/sparse-checkout",
    "modules",
    "rebase-merge",
    "rebase-apply",
    "sequencer",
    "refs/bisect",
    "refs/worktree",
    "refs/rewritten",
];

/// Returns what it copied outside `.git`.
pub fn copy_tree(
    from: &Path,
    to: &Path,
    is_skipped: &dyn Fn(&Path) -> bool,
    progress: &mut dyn FnMut(Progress),
) -> Result<Vec<CopiedFile>> {
    // Other worktrees belong to the original.
    let layout = Layout::default();
    let lists_worktrees = |path: &Path| {
        path.ends_with("worktrees")
            && path
                .parent()
                .is_some_and(|folder| layout.is_git_folder(folder))
    };
    let entries = tree::list(from, &|path| is_skipped(path) || lists_worktrees(path))?;
    let originals = tree::copy_entries(from, to, &entries, progress)?;
    for (name, metadata) in &entries {
        if name.ends_with(".git") && !metadata.is_dir() {
            give_own_folder(&from.join(name), &to.join(name), to)?;
        }
    }
    tree::copy_folder_modes(to, &entries)?;

    let mut copied = Vec::new();
    for (name, original) in originals {
        if !is_in_dot_git(name)
            && let Some(copy) = Stamp::at(&to.join(name))
        {
            copied.push(CopiedFile {
                name: name.into(),
                original,
                copy,
            });
        }
    }
    Ok(copied)
}

/// Replaces the copy of a `.git` file or link that leads out of the fork by a copy of where it leads.
fn give_own_folder(original: &Path, copy: &Path, root: &Path) -> Result<()> {
    let leads_to = |file: &Path| pointer(file, "gitdir:").unwrap_or_else(|| canonical(file));
    let own = leads_to(original);
    if leads_to(copy).starts_with(root) && leads_to(copy).is_dir() || !own.join("HEAD").is_file() {
        return Ok(());
    }
    let common = pointer(&own.join("commondir"), "").unwrap_or_else(|| own.clone());
    let is_linked = common != own;
    let is_worktrees_own = |path: &Path| {
        let name = path
            .strip_prefix(&common)
            .ok()
            .and_then(Path::to_str)
            .unwrap_or_default();
        // As HEAD, MERGE_MSG and BISECT_LOG are.
        let is_in_capitals =
            !name.is_empty() && name.chars().all(|c| c.is_ascii_uppercase() || c == '_');
        is_in_capitals || WORKTREES_OWN.contains(&name)
    };
    std::fs::remove_file(copy).context(format_args!("cannot replace {}", copy.display()))?;
    copy_tree(
        &common,
        copy,
        &|path| path == common.join("worktrees") || is_linked && is_worktrees_own(path),
        &mut |_| {},
    )?;
    if is_linked {
        let is_skipped = |path: &Path| {
            ["commondir", "gitdir", "locked", "reftable"]
                .iter()
                .any(|name| path == own.join(name))
                || path
                    .strip_prefix(&own)
                    .is_ok_and(|name| copy.join(name).is_file())
        };
        copy_tree(&own, copy, &is_skipped, &mut |_| {})?;
    }
    // Git fails if the key is not there.
    let _ = git(
        copy,
        ["config", "--file", "config", "--unset", "core.worktree"],
        Path::new("/"),
    );
    git(
        copy,
        ["config", "--file", "config", "core.bare", "false"],
        Path::new("/"),
    )?;
    if is_linked && own.join("reftable").is_dir() {
        copy_own_refs(&own, copy)?;
    }
    Ok(())
}

/// In reftable, the main worktree's HEAD shares its tables with the branches, so a linked one's must be written there.
fn copy_own_refs(worktree: &Path, copy: &Path) -> Result<()> {
    let run = |folder: &Path, arguments: &[&str]| {
        let no_hooks = ["-c", "core.hooksPath=/dev/null"];
        run_git(Path::new("/"), no_hooks.iter().chain(arguments), folder)
            .map(|line| line.trim_end().to_owned())
    };
    if let Ok(branch) = run(worktree, &["symbolic-ref", "--quiet", "HEAD"]) {
        run(copy, &["symbolic-ref", "HEAD", &branch])?;
    } else {
        run(
            copy,
            &[
                "update-ref",
                "--no-deref",
                "HEAD",
                &run(worktree, &["rev-parse", "--verify", "HEAD"])?,
            ],
        )?;
    }
    for name in [
        "ORIG_HEAD",
        "AUTO_MERGE",
        "BISECT_HEAD",
        "CHERRY_PICK_HEAD",
        "REBASE_HEAD",
        "REVERT_HEAD",
    ] {
        match run(worktree, &["rev-parse", "--quiet", "--verify", name]) {
            Ok(object) => run(copy, &["update-ref", "--no-deref", name, &object])?,
            Err(_) => run(copy, &["update-ref", "--no-deref", "-d", name])?,
        };
    }
    Ok(())
}

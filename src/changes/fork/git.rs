//! A fork's own git folder, and its commits' way back.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};

use super::copy::copy_tree;
use crate::error::{Context, Error, Result};
use crate::policy::canonical;
use crate::policy::git::pointer;

/// Replaces the copy of a `.git` file or link that leads out of the fork by a copy of where it leads.
pub fn give_own_folder(original: &Path, copy: &Path, root: &Path) -> Result<()> {
    let leads_to = |file: &Path| pointer(file, "gitdir:").unwrap_or_else(|| canonical(file));
    let own = leads_to(original);
    if leads_to(copy).starts_with(root) && leads_to(copy).is_dir() || !own.join("HEAD").is_file() {
        return Ok(());
    }
    let common = pointer(&own.join("commondir"), "").unwrap_or_else(|| own.clone());
    let is_linked = common != own;
    let is_worktrees_own = |path: &Path| {
        [
            "HEAD",
            "index",
            "logs/HEAD",
            "config.worktree",
            "info/sparse-checkout",
            "modules",
            "ORIG_HEAD",
            "MERGE_HEAD",
            "rebase-merge",
            "rebase-apply",
        ]
        .iter()
        .any(|name| path == common.join(name))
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
            ["commondir", "gitdir", "locked"].iter().any(|name| path == own.join(name))
                || path.strip_prefix(&own).is_ok_and(|name| copy.join(name).is_file())
        };
        copy_tree(&own, copy, &is_skipped, &mut |_| {})?;
    }
    // Git fails if the key is not there.
    let _ = git(copy, ["config", "--file", "config", "--unset", "core.worktree"], Path::new("/"));
    git(copy, ["config", "--file", "config", "core.bare", "false"], Path::new("/")).map(drop)
}

fn git(
    folder: &Path,
    arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    repository: &Path,
) -> Result<String> {
    let mut command = Command::new("git");
    command
        .arg("--git-dir")
        .arg(repository.join(".git"))
        .args(arguments)
        .current_dir(folder)
        .stdin(Stdio::null());
    let done = command.output().context("cannot run git")?;
    match done.status.success() {
        true => Ok(String::from_utf8_lossy(&done.stdout).into()),
        false => Err(Error::new(format!("git failed: {}", String::from_utf8_lossy(&done.stderr).trim()))),
    }
}

/// The commit of each branch and of HEAD. The fork is read as a remote, whose config git does not act on.
pub fn heads(root: &Path) -> BTreeMap<String, String> {
    let listed = root
        .join(".git")
        .exists()
        .then(|| git(Path::new("/"), [OsStr::new("ls-remote"), root.as_os_str()], Path::new("/")).ok());
    let listed = listed.flatten().unwrap_or_default();
    let refs = listed
        .lines()
        .filter_map(|line| line.split_once('\t'))
        .filter(|(_, name)| *name == "HEAD" || name.starts_with("refs/heads/"));
    refs.map(|(commit, name)| (name.into(), commit.into())).collect()
}

pub fn fetch(origin: &Path, root: &Path, source: &str, branch: &str) -> Result<()> {
    let flags =
        ["fetch", "--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules", "--no-auto-gc"]
            .map(OsStr::new);
    git(
        origin,
        flags.into_iter().chain([root.as_os_str(), format!("+{source}:refs/heads/{branch}").as_ref()]),
        origin,
    )
    .map(drop)
}

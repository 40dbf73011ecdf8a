//! A fork's own git folder, and its commits' way back.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::copy::copy_tree;
use crate::error::{Context, Error, Result};
use crate::event::SessionId;
use crate::policy::canonical;
use crate::policy::document::{MAX_BYTES, read_small};
use crate::policy::git::pointer;
use crate::timeline::Fork;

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

/// The object that each ref and stash entry of a repository names. It is read as a remote, whose
/// config git does not act on.
pub fn heads(root: &Path) -> Result<BTreeMap<String, String>> {
    let listed = git(Path::new("/"), [OsStr::new("ls-remote"), root.as_os_str()], Path::new("/"))?;
    let refs = listed.lines().filter_map(|line| line.split_once('\t'));
    let is_work = |name: &str| !name.starts_with("refs/remotes/") && name != "refs/stash";
    // A tag's second line has its commit, and takes the place of the first.
    let refs = refs
        .filter(|(_, name)| is_work(name))
        .map(|(commit, name)| (name.trim_end_matches("^{}").into(), commit.into()));
    let folder = pointer(&root.join(".git"), "gitdir:").unwrap_or(root.join(".git"));
    let log = read_small(&folder.join("logs/refs/stash"), MAX_BYTES).unwrap_or_default();
    let log = String::from_utf8_lossy(&log);
    let is_hash = |word: &&str| word.len() >= 40 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    let stashed = log.lines().filter_map(|line| line.split(' ').nth(1).filter(is_hash));
    Ok(refs.chain(stashed.map(|commit| (format!("stash-{commit:.7}"), commit.into()))).collect())
}

/// Commits of a fork, and the new branch that they become.
pub struct Branch {
    /// Relative to the fork's root.
    pub repository: PathBuf,
    pub name: String,
    commit: String,
}

impl Branch {
    /// One for each head that is neither among `known` nor a head of the original.
    pub fn all(fork: &Fork, repository: &Path, known: &[String], session: &SessionId) -> Result<Vec<Self>> {
        let taken = heads(&fork.origin.join(repository))?;
        let mut branches = Vec::<Self>::new();
        for (source, commit) in heads(&fork.root.join(repository))? {
            if known
                .iter()
                .chain(taken.values())
                .chain(branches.iter().map(|branch| &branch.commit))
                .any(|old| *old == commit)
            {
                continue;
            }
            let mut name = match source.trim_start_matches("refs/").trim_start_matches("heads/") {
                "HEAD" => format!("chiton/{session}"),
                other => format!("chiton/{session}-{}", other.replace('/', "-")),
            };
            // The user may have built on what an earlier merge brought.
            if taken.contains_key(&format!("refs/heads/{name}")) {
                name += &format!("-{commit:.7}");
            }
            branches.push(Self { repository: repository.into(), name, commit });
        }
        Ok(branches)
    }

    /// Returns the commit.
    pub fn fetch(self, fork: &Fork) -> Result<String> {
        let flags = [
            "fetch",
            "--quiet",
            "--no-tags",
            "--no-write-fetch-head",
            "--no-recurse-submodules",
            "--no-auto-gc",
        ];
        let [origin, source] = [&fork.origin, &fork.root].map(|top| top.join(&self.repository));
        let wanted = format!("{}:refs/heads/{}", self.commit, self.name);
        git(&origin, flags.map(OsStr::new).into_iter().chain([source.as_os_str(), wanted.as_ref()]), &origin)
            .map(|_| self.commit)
    }
}

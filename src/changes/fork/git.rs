//! A fork's own git folder, and its commits' way back.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::copy::copy_tree;
use crate::changes::git::{ObjectFormat, scratch};
use crate::error::{Context, Error, Result};
use crate::event::SessionId;
use crate::policy::canonical;
use crate::policy::document::{MAX_BYTES, read_small};
use crate::policy::git::pointer;
use crate::timeline::Fork;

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

fn git(
    folder: &Path,
    arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    repository: &Path,
) -> Result<String> {
    run_git(folder, arguments, &repository.join(".git"))
}

fn run_git(
    folder: &Path,
    arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    git_folder: &Path,
) -> Result<String> {
    let mut command = Command::new("git");
    command
        .arg("--git-dir")
        .arg(git_folder)
        .args(arguments)
        .current_dir(folder)
        .stdin(Stdio::null());
    let done = command.output().context("cannot run git")?;
    if done.status.success() {
        Ok(String::from_utf8_lossy(&done.stdout).into())
    } else {
        Err(Error::new(format!(
            "git failed: {}",
            String::from_utf8_lossy(&done.stderr)
                .lines()
                .collect::<Vec<_>>()
                .join("; ")
        )))
    }
}

/// The object that each ref and stash entry of a repository names. It is read as a remote, whose
/// config git does not act on.
pub fn heads(root: &Path) -> Result<BTreeMap<String, String>> {
    let listed = git(
        Path::new("/"),
        [OsStr::new("ls-remote"), root.as_os_str()],
        Path::new("/"),
    )?;
    let refs = listed.lines().filter_map(|line| line.split_once('\t'));
    let is_work = |name: &str| !name.starts_with("refs/remotes/") && name != "refs/stash";
    // A tag's second line has its commit, and takes the place of the first.
    let refs = refs
        .filter(|(_, name)| is_work(name))
        .map(|(commit, name)| (name.trim_end_matches("^{}").into(), commit.into()));
    let latest_stash = listed
        .lines()
        .find_map(|line| line.strip_suffix("\trefs/stash"));
    let stashed = latest_stash
        .map(|latest| stashes(root, latest))
        .transpose()?
        .unwrap_or_default();
    Ok(refs
        .chain(
            stashed
                .into_iter()
                .map(|commit| (format!("stash-{commit:.7}"), commit)),
        )
        .collect())
}

/// The commit of each stash entry. Only the `latest` has a ref, and the others are in its log.
fn stashes(root: &Path, latest: &str) -> Result<Vec<String>> {
    let own = pointer(&root.join(".git"), "gitdir:").unwrap_or(root.join(".git"));
    let common = pointer(&own.join("commondir"), "").unwrap_or(own);
    let log = if common.join("reftable").is_dir() {
        let log = scratch::read(
            &common,
            ObjectFormat::of_id(latest),
            &["rev-list", "--walk-reflogs", "refs/stash"],
            "",
        );
        log.context("cannot list the stashes")?
    } else {
        let log = read_small(&common.join("logs/refs/stash"), MAX_BYTES).unwrap_or_default();
        String::from_utf8_lossy(&log)
            .lines()
            .filter_map(|line| line.split(' ').nth(1))
            .collect::<Vec<_>>()
            .join("\n")
    };
    let is_hash = |word: &&str| {
        word.len() == latest.len() && word.bytes().all(|byte| byte.is_ascii_hexdigit())
    };
    Ok(log
        .lines()
        .filter(is_hash)
        .chain([latest])
        .map(Into::into)
        .collect())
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
    pub fn all(
        fork: &Fork,
        repository: &Path,
        known: &[String],
        session: &SessionId,
    ) -> Result<Vec<Self>> {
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
            let mut name = match source
                .trim_start_matches("refs/")
                .trim_start_matches("heads/")
            {
                "HEAD" => format!("chiton/{session}"),
                other => format!("chiton/{session}-{}", other.replace('/', "-")),
            };
            // The user may have built on what an earlier merge brought.
            if taken.contains_key(&format!("refs/heads/{name}")) {
                name += &format!("-{commit:.7}");
            }
            branches.push(Self {
                repository: repository.into(),
                name,
                commit,
            });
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
        git(
            &origin,
            flags
                .map(OsStr::new)
                .into_iter()
                .chain([source.as_os_str(), wanted.as_ref()]),
            &origin,
        )
        .map(|_| self.commit)
    }
}

//! Brings the commits that were made in a fork back to the original, as new branches.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::command::git;
use super::{ObjectFormat, scratch};
use crate::error::{Context, Result};
use crate::event::SessionId;
use crate::policy::document::{MAX_BYTES, read_small};
use crate::policy::git::pointer;
use crate::timeline::Fork;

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
    let mut heads: BTreeMap<String, String> = refs
        .filter(|(_, name)| is_work(name))
        .map(|(commit, name)| (name.trim_end_matches("^{}").into(), commit.into()))
        .collect();
    let latest_stash = listed
        .lines()
        .find_map(|line| line.strip_suffix("\trefs/stash"));
    if let Some(latest) = latest_stash {
        for commit in stashes(root, latest)? {
            heads.insert(format!("stash-{commit:.7}"), commit);
        }
    }
    Ok(heads)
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
        )?;
        Ok(self.commit)
    }
}

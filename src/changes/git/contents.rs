//! Whether git has a copy of some content that its user could get back.

use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use super::command::output_within;
use super::index;
use super::object_format::ObjectFormat;
use crate::policy::git::Repository;

/// What git has not listed by then counts as missing.
const TIME_LIMIT: Duration = Duration::from_secs(5);

pub struct Contents {
    repository: Repository,
    format: ObjectFormat,
    in_index: HashSet<String>,
}

impl Contents {
    pub fn of(repository: Repository) -> Self {
        let ids = index::read(&repository, |_, entry| entry.blob_id());
        Self {
            format: ObjectFormat::of(&repository),
            in_index: ids.into_iter().collect(),
            repository,
        }
    }

    /// The ids under which git may hold it: as it is, and with its line ends converted.
    pub fn ids(&self, content: &[u8]) -> Vec<String> {
        let mut ids = vec![self.format.blob_id(Some(content))];
        if let Ok(text) = str::from_utf8(content)
            && text.contains("\r\n")
        {
            ids.push(
                self.format
                    .blob_id(Some(text.replace("\r\n", "\n").as_bytes())),
            );
        }
        ids
    }

    pub fn is_in_index(&self, id: &str) -> bool {
        self.in_index.contains(id)
    }

    /// Git LFS keeps a file under the SHA-256 of its content.
    pub fn is_in_lfs(&self, content: &[u8]) -> bool {
        let store = self
            .repository
            .folders
            .first()
            .map(|folder| folder.join("lfs/objects"));
        store.filter(|store| store.is_dir()).is_some_and(|store| {
            let id = hex::encode(ring::digest::digest(&ring::digest::SHA256, content));
            store.join(&id[..2]).join(&id[2..4]).join(&id).is_file()
        })
    }

    /// Those of `wanted` that are in a branch, a stash, or a commit that the reflog names. An object that nothing
    /// names any more is as good as gone. `git` is the program to run.
    pub fn committed(&self, wanted: &HashSet<&str>, git: &Path) -> HashSet<String> {
        let Some(folder) = self
            .repository
            .folders
            .last()
            .filter(|_| !wanted.is_empty())
        else {
            return HashSet::new();
        };
        let mut command = Command::new(git);
        command
            .args(["--no-replace-objects", "--git-dir"])
            .arg(folder)
            .args([
                "rev-list",
                "--objects",
                "--no-walk",
                "--missing=allow-any",
                "--ignore-missing",
            ])
            .args([
                "HEAD",
                "ORIG_HEAD",
                "stash^2",
                "stash^3",
                "--branches",
                "--reflog",
                "--",
            ])
            .current_dir(folder);
        let Ok(listing) = output_within(&mut command, TIME_LIMIT) else {
            return HashSet::new();
        };
        let if_wanted = |line: Vec<u8>| {
            let id = str::from_utf8(line.split(|byte| *byte == b' ').next()?).ok()?;
            wanted.contains(id).then(|| id.to_owned())
        };
        let lines = BufReader::new(listing).split(b'\n').map_while(Result::ok);
        lines.filter_map(if_wanted).collect()
    }
}

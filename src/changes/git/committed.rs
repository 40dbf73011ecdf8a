//! The versions that some files have had in a repository's commits.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use super::command::output_within;
use super::index::IndexEntry;
use crate::policy::Shape;

/// The newest commits come first, so only the far end of a long history is missed.
const TIME_LIMIT: Duration = Duration::from_secs(2);
const MAX_LISTING_BYTES: u64 = 32 << 20;

#[derive(Debug, Clone, PartialEq)]
pub struct Committed {
    pub path: PathBuf,
    pub blob: String,
    pub is_executable: bool,
}

impl Committed {
    /// None for a symlink or a submodule.
    pub fn of_entry(entry: &IndexEntry, top: &Path) -> Option<Self> {
        Some(Self {
            path: top.join(OsStr::from_bytes(&entry.name)),
            blob: entry.blob_id().filter(|_| entry.mode() >> 12 == 0o10)?,
            is_executable: entry.mode() & 0o100 != 0,
        })
    }
}

/// Of the files that `names` match, in every branch, tag, stash and reflog. `git` is the program to run.
pub fn versions(
    git: &Path,
    git_folder: &Path,
    top: &Path,
    names: &[Shape],
) -> std::io::Result<Vec<Committed>> {
    let mut command = Command::new(git);
    command
        .args(["--no-replace-objects", "--git-dir"])
        .arg(git_folder)
        .args([
            "log",
            "--all",
            "--reflog",
            "--full-history",
            "--root",
            "-m",
            "--raw",
            "-z",
            "--format=",
        ])
        .args([
            "--no-abbrev",
            "--no-renames",
            "--no-show-signature",
            "--no-color",
            "--",
        ])
        .args(names.iter().flat_map(|shape| pathspecs(shape, top)))
        .current_dir(top);
    let output = output_within(&mut command, TIME_LIMIT)?;
    let mut listing = Vec::new();
    output.take(MAX_LISTING_BYTES).read_to_end(&mut listing)?;
    Ok(parse(&listing, top))
}

fn pathspecs(shape: &Shape, top: &Path) -> Vec<OsString> {
    let Ok(start) = shape.start.strip_prefix(top) else {
        return Vec::new();
    };
    let with_magic =
        |magic: &str, path: &Path| [magic.as_ref(), path.as_os_str()].into_iter().collect();
    match &shape.glob {
        None => vec![with_magic(":(top,literal)", start)],
        Some(glob) => [start.join(glob), start.join(glob).join("**")]
            .map(|pattern| with_magic(":(top,glob)", &pattern))
            .into(),
    }
}

/// Each change is `:OLD_MODE NEW_MODE OLD_ID NEW_ID STATUS` and a path, with a NUL after each.
fn parse(listing: &[u8], top: &Path) -> Vec<Committed> {
    let mut versions = Vec::new();
    let mut pieces = listing.split(|byte| *byte == 0);
    while let Some(change) = pieces.find_map(|piece| piece.trim_ascii().strip_prefix(b":")) {
        let change = String::from_utf8_lossy(change);
        let fields: Vec<&str> = change.split(' ').collect();
        let (Some(path), [old_mode, new_mode, old, new, _]) = (pieces.next(), &fields[..]) else {
            break;
        };
        for (mode, blob) in [(old_mode, old), (new_mode, new)] {
            if mode.starts_with("100") {
                versions.push(Committed {
                    path: top.join(OsStr::from_bytes(path)),
                    blob: blob.to_string(),
                    is_executable: *mode == "100755",
                });
            }
        }
    }
    versions
}

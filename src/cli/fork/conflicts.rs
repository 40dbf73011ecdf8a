//! Shows both sides of a merge's conflicts, and has the user settle them.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use crate::changes::diff;
use crate::changes::fork::{Choice, Merge, Sides};
use crate::cli::output;
use crate::error::{Context, Error, Result};
use crate::event::text::short_path;
use crate::event::{FilePath, FileState};
use crate::timeline::Blobs;

const MAX_SHOWN: usize = 20;
const MAX_LINES_OF_SIDE: usize = 30;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Way {
    /// Keep the workspace's file
    #[value(alias = "ours")]
    Workspace,
    /// Take the fork's file
    #[value(alias = "theirs")]
    Fork,
    /// Write both sides, between git's markers
    Markers,
    /// Run your merge tool, as `git mergetool` would
    Tool,
}

/// What each side did to the file that they started from.
fn describe(sides: &Sides, blobs: &Blobs) -> Vec<String> {
    let texts = sides.texts(blobs);
    let mut lines = Vec::new();
    for (index, name, state) in [
        (1, "the workspace", &sides.workspace),
        (2, "the fork", &sides.fork),
    ] {
        let hunks = texts
            .as_ref()
            .and_then(|texts| diff::readable(&texts[0], &texts[index]));
        match (state, hunks) {
            (FileState::Absent, _) => lines.push(format!("    {name} has no such file")),
            (_, Some(hunks)) => {
                lines.push(format!("    in {name}:"));
                lines.extend(
                    hunks
                        .lines()
                        .take(MAX_LINES_OF_SIDE)
                        .map(|line| format!("    | {line}")),
                );
            }
            (FileState::File { size, .. }, None) => {
                lines.push(format!("    {name} has a file of {size} bytes"));
            }
            (FileState::Symlink { target }, None) => {
                lines.push(format!("    {name} has a link to {}", target.display()));
            }
            (FileState::Folder { .. }, None) => lines.push(format!("    {name} has a folder")),
            (_, None) => lines.push(format!("    {name} has a file that cannot be saved")),
        }
    }
    lines
}

pub fn lines(merge: &Merge, origin: &Path, blobs: &Blobs) -> Vec<String> {
    let mut lines = Vec::new();
    for conflict in merge.conflicts.iter().take(MAX_SHOWN) {
        lines.push(format!(
            "  conflict: {}: {}",
            short_path(&conflict.path, origin),
            conflict.why
        ));
        let sides = merge
            .sides
            .iter()
            .filter(|sides| sides.path == conflict.path);
        lines.extend(sides.flat_map(|sides| describe(sides, blobs)));
    }
    if let more @ 1.. = merge.conflicts.len().saturating_sub(MAX_SHOWN) {
        lines.push(format!("  and {more} more in conflict"));
    }
    lines
}

/// With no `way`, it asks about each file.
pub fn choose(
    merge: &Merge,
    way: Option<Way>,
    origin: &Path,
    blobs: &Blobs,
) -> Result<BTreeMap<FilePath, Choice>> {
    let mut choices = BTreeMap::new();
    for conflict in &merge.conflicts {
        let Some(sides) = merge.sides.iter().find(|sides| sides.path == conflict.path) else {
            continue;
        };
        let name = short_path(&sides.path, origin);
        let choice = match way.map_or_else(|| ask(&name, sides.texts(blobs).is_some()), Ok)? {
            Way::Workspace => Choice::Workspace,
            Way::Fork => Choice::Fork,
            Way::Markers => Choice::Markers,
            Way::Tool => Choice::Text(run_tool(sides, &name, origin, blobs)?),
        };
        // A database and its journal come from the same side.
        if sides.texts(blobs).is_none() {
            choices.extend(conflict.files().map(|file| (file, choice.clone())));
        }
        choices.insert(sides.path.clone(), choice);
    }
    Ok(choices)
}

fn ask(name: &str, is_text: bool) -> Result<Way> {
    let more = if is_text {
        ", [m]arkers, your [t]ool"
    } else {
        ""
    };
    let question = format!("{name}: the [w]orkspace's, the [f]ork's{more}?");
    match output::ask(&question)?.as_str() {
        "w" => Ok(Way::Workspace),
        "f" => Ok(Way::Fork),
        "m" if is_text => Ok(Way::Markers),
        "t" if is_text => Ok(Way::Tool),
        _ => Err(Error::new("nothing was changed")),
    }
}

/// git knows how to start each tool, so it is given the conflict in a scratch repository.
fn run_tool(sides: &Sides, name: &str, origin: &Path, blobs: &Blobs) -> Result<Vec<u8>> {
    const STEP: &str = "cannot run git for your merge tool";
    let (texts, marked) = sides
        .texts(blobs)
        .zip(sides.with_markers(blobs))
        .ok_or_else(|| {
            Error::new(format!("nothing was changed: {name} is no text"))
                .hint("choose the workspace's or the fork's for it")
        })?;
    let scratch = tempfile::tempdir().context(STEP)?;
    let git = |folder: &Path, arguments: &[&str]| {
        let done = Command::new("git")
            .current_dir(folder)
            .args(arguments)
            .output()
            .context(STEP)?;
        Ok::<_, Error>(String::from_utf8_lossy(&done.stdout).into_owned())
    };
    git(scratch.path(), &["init", "--quiet"])?;
    let file_name = sides.path.file_name().unwrap_or_default();
    let file = scratch.path().join(file_name);
    let mut entries = Vec::new();
    for (stage, text) in (1..).zip(texts) {
        std::fs::write(&file, text).context(STEP)?;
        let id = git(
            scratch.path(),
            &[
                "hash-object",
                "-w",
                "--no-filters",
                "--",
                &file.to_string_lossy(),
            ],
        )?;
        entries.extend(
            [
                format!("100644 {} {stage}\t", id.trim()).as_bytes(),
                file_name.as_encoded_bytes(),
                b"\0",
            ]
            .concat(),
        );
    }
    let list = scratch.path().join(".git/conflict");
    std::fs::write(&file, marked)
        .and_then(|()| std::fs::write(&list, entries))
        .context(STEP)?;
    let mut stage = Command::new("git");
    stage
        .current_dir(&scratch)
        .args(["update-index", "-z", "--index-info"]);
    stage
        .stdin(std::fs::File::open(list).context(STEP)?)
        .status()
        .context(STEP)?;

    let mut tool = Command::new("git");
    // The project's own config may choose the tool too.
    for setting in git(
        origin,
        &[
            "config",
            "-z",
            "--get-regexp",
            r"^(merge\.(gui)?tool$|mergetool\.)",
        ],
    )?
    .split_terminator('\0')
    {
        tool.arg("-c").arg(setting.replacen('\n', "=", 1));
    }
    let status = tool
        .current_dir(&scratch)
        .args(["mergetool", "--no-prompt"])
        .status()
        .context(STEP)?;
    if !status.success() || !git(scratch.path(), &["ls-files", "--unmerged"])?.is_empty() {
        return Err(Error::new(format!(
            "nothing was changed: your merge tool did not settle {name}"
        ))
        .hint("`git config merge.tool NAME` chooses the tool"));
    }
    std::fs::read(&file).context(STEP)
}

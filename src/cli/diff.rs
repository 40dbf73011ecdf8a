//! `chiton diff`

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use super::log::settle;
use super::output::Stages;
use super::{SessionArg, output};
use crate::ui;

use crate::changes::git::{Layout, ObjectFormat, patch};
use crate::error::{Error, Result};
use crate::event::text::{count, visible};
use crate::event::{CallId, Change};
use crate::review::StoredReview;
use crate::review::files::shared_note;
use crate::timeline::Blobs;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  chiton diff --call 3 | git apply -R")]
pub struct Args {
    #[command(flatten)]
    which: SessionArg,
    /// Only this call's changes [default: all that have not been undone]
    #[arg(long, value_name = "N")]
    call: Option<u32>,
}

pub fn run(args: &Args) -> Result<u8> {
    let (store, info) = args.which.open()?;
    settle(&store, &info)?;
    let stages = Stages::default();
    let stored = StoredReview::load(&store, &info.id, &info.workspace, stages.progress())?;
    let only = args.call.map(CallId);
    let writes = match only {
        Some(id) if !stored.review.calls.contains_key(&id) => {
            let has = count(stored.review.calls.len(), "call");
            return Err(
                Error::new(format!("there is no call {id}: the session has {has}"))
                    .hint("`chiton log` lists them"),
            );
        }
        Some(id) => stored.writes_of(id, |_| {})?,
        None => stored.standing_writes()?,
    };
    let shared = stored.shared_files(only)?;
    let changes = || {
        writes
            .own_net(&store.blobs, stages.progress())
            .map(|mut change| {
                if info.location != info.workspace {
                    change.relocate(&info.workspace, &info.location);
                }
                change
            })
    };
    print(changes, &info.location, &store.blobs, &stages)?;
    writes.finish()?;
    for path in shared {
        output::say(&format!("warning: {}", shared_note(&path, &info.workspace)));
    }
    Ok(0)
}

/// Each call of `changes` gives the same ones.
pub fn print<I: Iterator<Item = Change>>(
    changes: impl Fn() -> I,
    workspace: &Path,
    blobs: &Blobs,
    stages: &Stages,
) -> Result<()> {
    let layout = Layout::of(changes());
    let format = ObjectFormat::around(workspace);
    let shown = || changes().filter(|change| !layout.is_internal(change));
    let top = patch_top(shown(), workspace);
    stages.erase();
    if top != workspace {
        output::say(&format!(
            "this patch is from the worktree {}",
            top.display()
        ));
    }
    stages.begin_output();
    let is_terminal = std::io::stdout().is_terminal();
    let mut left_out = 0;
    for change in shown() {
        let Some(name) = change
            .path
            .strip_prefix(&top)
            .ok()
            .filter(|_| change.is_kept())
        else {
            left_out += 1;
            continue;
        };
        let patch = patch(&change, name, format, blobs)?;
        output::write(&if is_terminal {
            for_terminal(&patch)
        } else {
            patch
        })?;
    }
    stages.erase();
    if left_out > 0 {
        output::say(&format!(
            "{} left out: outside the workspace, or not kept; see `chiton log`",
            count(left_out, "path")
        ));
    }
    Ok(())
}

/// The folder that a patch's names start from: the workspace, unless all the work is in a linked worktree.
fn patch_top(changes: impl Iterator<Item = Change>, workspace: &Path) -> PathBuf {
    let mut worktree = None;
    for change in changes {
        if change.path.starts_with(workspace) {
            return workspace.into();
        }
        if worktree.is_none() {
            let mut folders = change.path.ancestors();
            worktree = folders
                .find(|folder| folder.join(".git").is_file())
                .map(PathBuf::from);
        }
    }
    worktree.unwrap_or_else(|| workspace.into())
}

fn for_terminal(patch: &[u8]) -> Vec<u8> {
    let has_colour = ui::wants_colour();
    let mut shown = String::new();
    for line in String::from_utf8_lossy(patch).split_terminator('\n') {
        let is_header = line.starts_with("+++ ") || line.starts_with("--- ");
        let style = match line.chars().next() {
            Some('+') if !is_header => "32",
            Some('-') if !is_header => "31",
            Some('@') => "36",
            Some(' ') => "0",
            _ => "1",
        };
        let text = line.split('\t').map(visible).collect::<Vec<_>>().join("\t");
        shown += &if has_colour {
            format!("\x1b[{style}m{text}\x1b[0m\n")
        } else {
            text + "\n"
        };
        if line == "GIT binary patch" {
            break;
        }
    }
    shown.into()
}

//! `chiton diff`

use std::io::IsTerminal;
use std::path::Path;

use super::log::settled_events;
use super::{SessionArg, output};
use crate::changes::own_net;
use crate::ui;

use crate::changes::git::{Layout, ObjectFormat, patch};
use crate::error::{Error, Result};
use crate::event::text::{count, visible};
use crate::event::{CallId, Change};
use crate::review::Review;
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
    let review = Review::of(&info.workspace, &settled_events(&store, &info)?);
    let changes = match args.call.map(CallId) {
        Some(id) => review
            .calls
            .get(&id)
            .map(|call| call.writes.iter().map(|write| &*write.change).collect())
            .ok_or_else(|| {
                Error::new(format!(
                    "there is no call {id}: the session has {}",
                    count(review.calls.len(), "call")
                ))
                .hint("`chiton log` lists them")
            })?,
        None => review.standing_writes(),
    };
    let mut changes = own_net(changes, &store.blobs);
    for change in &mut changes {
        change.relocate(&info.workspace, &info.location);
    }
    print(&changes, &info.location, &store.blobs)?;
    let calls = review
        .calls
        .values()
        .filter(|call| args.call.is_none_or(|only| only == call.id.0));
    for path in review.shared_files(calls) {
        output::say(&format!("warning: {}", shared_note(&path, &info.workspace)));
    }
    Ok(0)
}

pub fn print(changes: &[Change], workspace: &Path, blobs: &Blobs) -> Result<()> {
    let layout = Layout::of(changes);
    let format = ObjectFormat::around(workspace);
    let shown = changes
        .iter()
        .filter(|change| !layout.is_internal(change))
        .collect::<Vec<_>>();
    let top = patch_top(&shown, workspace);
    if top != workspace {
        output::say(&format!(
            "this patch is from the worktree {}",
            top.display()
        ));
    }
    let mut left_out = 0;
    for change in shown {
        let Some(name) = change
            .path
            .strip_prefix(top)
            .ok()
            .filter(|_| change.is_kept())
        else {
            left_out += 1;
            continue;
        };
        let patch = patch(change, name, format, blobs)?;
        output::write(&if std::io::stdout().is_terminal() {
            for_terminal(&patch)
        } else {
            patch
        })?;
    }
    if left_out > 0 {
        output::say(&format!(
            "{} left out: outside the workspace, or not kept; see `chiton log`",
            count(left_out, "path")
        ));
    }
    Ok(())
}

/// The folder that a patch's names start from: the workspace, unless all the work is in a linked worktree.
fn patch_top<'a>(changes: &[&'a Change], workspace: &'a Path) -> &'a Path {
    if changes
        .iter()
        .any(|change| change.path.starts_with(workspace))
    {
        return workspace;
    }
    let mut folders = changes.iter().flat_map(|change| change.path.ancestors());
    folders
        .find(|folder| folder.join(".git").is_file())
        .unwrap_or(workspace)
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

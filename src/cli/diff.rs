//! `chiton diff`

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use super::log::settle;
use super::output::Stages;
use super::pager::Pager;
use super::undo::resolve;
use super::{SessionArg, elsewhere, output};
use crate::changes::file_diff::{FileDiff, format_counts, shared_note};
use crate::changes::git::{Layout, ObjectFormat, patch};
use crate::changes::{Folds, Listing, Place};
use crate::error::{Error, Result};
use crate::event::text::{count, visible};
use crate::event::{CallId, Change};
use crate::review::{Review, StoredReview};
use crate::timeline::{Blobs, SessionInfo, Store};
use crate::ui;

#[derive(clap::Args)]
#[command(
    after_help = "In a terminal, generated and ignored files fold into a line for each folder; name the folder to open it.
Piped, it is the whole patch.

Examples:
  chiton diff --stat --turn 2
  chiton diff -- src
  chiton diff --call 3 | git apply -R"
)]
pub struct Args {
    #[command(flatten)]
    which: SessionArg,
    /// Only this call's changes [default: all that have not been undone]
    #[arg(long, value_name = "N", conflicts_with = "turn")]
    call: Option<u32>,
    /// Only the changes of this turn: a prompt, and the calls up to the next
    #[arg(long, value_name = "N")]
    turn: Option<usize>,
    /// List the files, each with the lines added and removed
    #[arg(long)]
    stat: bool,
    /// Leave out generated files and those that git ignores
    #[arg(long)]
    no_generated: bool,
    /// Only these files and folders
    #[arg(last = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub fn run(args: &Args) -> Result<u8> {
    let is_path = args
        .which
        .session
        .as_ref()
        .filter(|word| Path::new(word).exists());
    let (store, info) = args.which.open().map_err(|error| match is_path {
        Some(path) => error.hint(format!(
            "paths go after two dashes: `chiton diff -- {path}`"
        )),
        None => error,
    })?;
    let has_changes = show(args, &store, &info)?;
    let is_by_default = args.which.session.is_none() && args.call.is_none() && args.turn.is_none();
    if !has_changes && is_by_default && StoredReview::count_files(&store, &info)?.total() == 0 {
        output::say(&format!("no change in session {}", info.id));
        if let Some(other) = elsewhere::offer(&store, &info, "diff", true)? {
            show(args, &store, &other)?;
        }
    }
    Ok(0)
}

/// None stands for every call.
fn chosen_calls(args: &Args, review: &Review) -> Result<Option<Vec<CallId>>> {
    match args.call.map(CallId) {
        Some(id) if !review.calls.contains_key(&id) => {
            let has = count(review.calls.len(), "call");
            Err(
                Error::new(format!("there is no call {id}: the session has {has}"))
                    .hint("`chiton log` lists them"),
            )
        }
        Some(id) => Ok(Some(vec![id])),
        None => args.turn.map(|turn| review.ids_of_turn(turn)).transpose(),
    }
}

/// False if there was no change to show.
fn show(args: &Args, store: &Store, info: &SessionInfo) -> Result<bool> {
    settle(store, info)?;
    let stages = Stages::default();
    let stored = StoredReview::load(store, &info.id, &info.workspace, stages.progress())?;
    let only = chosen_calls(args, &stored.review)?;
    let writes = match &only {
        Some(calls) => stored.writes_of(calls, |_| {})?,
        None => stored.standing_writes()?,
    };
    let shared = stored.shared_files(only.as_deref())?;
    let paths: Vec<_> = args
        .paths
        .iter()
        .map(|path| resolve(path))
        .collect::<Result<_>>()?;
    let all_folds = Folds::new(&info.location, &store.folding(&info.id)?);
    let is_wanted = |change: &Change| {
        (paths.is_empty() || paths.iter().any(|path| change.path.starts_with(path)))
            && !(args.no_generated && all_folds.of(change).is_some())
    };
    let changes = || {
        let net = writes.own_net(&store.blobs, stages.progress());
        let relocate = |mut change: Change| {
            if info.location != info.workspace {
                change.relocate(&info.workspace, &info.location);
            }
            change
        };
        net.map(relocate).filter(is_wanted)
    };
    let folds = all_folds.opening(paths.clone());
    let has_changes = if args.stat {
        print_stat(changes, &folds, &store.blobs, &stages)?
    } else {
        print(changes, &folds, &store.blobs, &stages)?
    };
    writes.finish()?;
    if !has_changes && !paths.is_empty() {
        output::say("no change to those paths");
    } else if !has_changes && args.turn.is_some() {
        output::say("no change in that turn");
    }
    for path in shared {
        output::say(&format!("warning: {}", shared_note(&path, &info.workspace)));
    }
    Ok(has_changes)
}

/// False if there was nothing to list.
fn print_stat<I: Iterator<Item = Change>>(
    changes: impl Fn() -> I,
    folds: &Folds,
    blobs: &Blobs,
    stages: &Stages,
) -> Result<bool> {
    let layout = Layout::of(changes());
    stages.erase();
    stages.begin_output();
    let mut pager = Pager::start();
    let mut listing = Listing::default();
    let mut totals = [0; 2];
    for change in changes() {
        let place = Place::of(&change, &layout, folds);
        listing.add(&change, &place);
        if place.is_listed() && !(change.before.is_folder() || change.after.is_folder()) {
            let file = FileDiff::new(&change, &folds.workspace, blobs);
            let [added, removed] = file.counts();
            totals = [totals[0] + added, totals[1] + removed];
            if !pager.write(format!("{}\n", visible(&file.heading())).as_bytes())? {
                return Ok(true);
            }
        }
    }
    let counts = listing.file_counts();
    let mut lines = listing.folded_lines(&folds.workspace);
    lines.extend(listing.counted());
    if counts.total() > 0 {
        lines.push(format!("{} {}", counts.describe(), format_counts(totals)));
    }
    for line in &lines {
        pager.write(format!("{}\n", visible(line.trim_end())).as_bytes())?;
    }
    Ok(!lines.is_empty())
}

/// Each call of `changes` gives the same ones. False if the patch is empty.
pub fn print<I: Iterator<Item = Change>>(
    changes: impl Fn() -> I,
    folds: &Folds,
    blobs: &Blobs,
    stages: &Stages,
) -> Result<bool> {
    let workspace = &folds.workspace;
    let layout = Layout::of(changes());
    let format = ObjectFormat::around(workspace);
    let shown = || changes().filter(|change| !layout.is_internal(change));
    let top = patch_top(shown(), workspace);
    stages.erase();
    if top != *workspace {
        output::say(&format!(
            "this patch is from the worktree {}",
            top.display()
        ));
    }
    stages.begin_output();
    let is_terminal = std::io::stdout().is_terminal();
    let mut pager = None;
    let mut write = |bytes: &[u8]| pager.get_or_insert_with(Pager::start).write(bytes);
    let mut folded = Listing::default();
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
        if is_terminal && let Some(fold) = folds.of(&change) {
            folded.add(&change, &Place::Folded(fold));
            continue;
        }
        let patch = patch(&change, name, format, blobs)?;
        if !write(&if is_terminal {
            for_terminal(&patch)
        } else {
            patch
        })? {
            return Ok(true);
        }
    }
    let mut lines = folded.folded_lines(workspace);
    lines.extend(folded.counted());
    if !lines.is_empty() {
        lines.push("`chiton diff -- FOLDER` opens a folder".into());
        write(&for_terminal(
            (lines
                .iter()
                .map(|line| format!("# {}\n", visible(line)))
                .collect::<String>())
            .as_bytes(),
        ))?;
    }
    let has_output = pager.take().is_some();
    stages.erase();
    if left_out > 0 {
        output::say(&format!(
            "{} left out: outside the workspace, or not kept; see `chiton log`",
            count(left_out, "path")
        ));
    }
    Ok(has_output || left_out > 0)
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
    let ends_all_lines = crate::changes::diff::has_only_crlf(&String::from_utf8_lossy(patch));
    for line in String::from_utf8_lossy(patch).split_terminator('\n') {
        let is_header = line.starts_with("+++ ") || line.starts_with("--- ");
        let style = match line.chars().next() {
            Some('+') if !is_header => "32",
            Some('-') if !is_header => "31",
            Some('@') => "36",
            Some(' ') => "0",
            _ => "1",
        };
        let line = line
            .strip_suffix('\r')
            .filter(|_| ends_all_lines)
            .unwrap_or(line);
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

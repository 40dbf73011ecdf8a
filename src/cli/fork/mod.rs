//! `chiton fork`

mod conflicts;
mod enter;
mod found;
pub mod list;

use std::path::PathBuf;

pub use enter::{ForkPoint, enter, name};
pub use found::FoundFork;

use super::undo::Consent;
use super::{diff, open_store, output};
use crate::changes::fork::{self, Merge, Part, Turn};
use crate::changes::{Folds, Listing};
use crate::error::{Error, Result};
use crate::event::Folding;
use crate::event::text::{count, short_path};
use crate::review::preview::{in_use, preview};
use crate::timeline::{Fork, SessionInfo, Store};
use conflicts::Way;
use found::Target;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the forks, this workspace's first
    #[command(after_help = "Example:\n  chiton fork list --json")]
    List {
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Print what a merge would change, as a patch
    #[command(after_help = "Example:\n  chiton fork diff src")]
    Diff(Target),
    /// Bring all of a fork, or some files or hunks, into the workspace
    #[command(
        after_help = "Examples:\n  chiton fork merge\n  chiton fork merge login --conflicts markers\n  chiton fork merge src/main.rs --hunk 2"
    )]
    Merge {
        #[command(flatten)]
        target: Target,
        /// Only this hunk of the one file, counted from 1 in `chiton fork diff`
        #[arg(long, value_name = "N")]
        hunk: Vec<usize>,
        /// How to settle each file that conflicts [default: ask in a terminal, and otherwise change nothing]
        #[arg(long, value_name = "HOW")]
        conflicts: Option<Way>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Delete a fork
    #[command(after_help = "Example:\n  chiton fork discard --yes")]
    Discard {
        /// The fork's name or session [default: this workspace's latest]
        #[arg(value_name = "FORK")]
        session: Option<PathBuf>,
        #[command(flatten)]
        consent: Consent,
    },
}

/// With those open that the user has named.
fn folds(fork: &Fork, part: &Part) -> Folds {
    let named = part.paths.iter().map(|path| fork.origin.join(path));
    Folds::new(&fork.origin, &Folding::default()).opening(named.collect())
}

fn branches(merge: &Merge) -> impl Iterator<Item = String> {
    merge.branches.iter().map(|branch| {
        if branch.repository.as_os_str().is_empty() {
            format!("branch  {}", branch.name)
        } else {
            format!("branch  {} in {}", branch.name, branch.repository.display())
        }
    })
}

pub fn run(command: &Command) -> Result<u8> {
    let store = open_store()?;
    let target = match command {
        Command::List { json } => return list::run(&store, *json).map(|()| 0),
        Command::Diff(target) | Command::Merge { target, .. } => target.clone(),
        Command::Discard { session, .. } => Target {
            words: session.iter().cloned().collect(),
        },
    };
    let (found, session, paths) = target.find(&store)?;
    let mut part = Part {
        paths,
        ..Part::default()
    };
    match command {
        Command::Diff(_) | Command::List { .. } => {
            print_diff(&store, &found, &part)?;
        }
        Command::Merge {
            hunk,
            conflicts,
            consent,
            ..
        } => {
            found.check_ended()?;
            part.hunks.extend(hunk);
            merge(&store, &found, &session, (part, *conflicts), consent)?;
        }
        Command::Discard { .. } if !part.paths.is_empty() => {
            return Err(Error::new("a fork is discarded as a whole")
                .hint("merge the paths that you want first"));
        }
        Command::Discard { consent, .. } => {
            found.check_ended()?;
            discard(&store, &found, &part, consent)?;
        }
    }
    Ok(0)
}

fn print_diff(store: &Store, found: &FoundFork, part: &Part) -> Result<()> {
    let fork = &found.fork;
    let mut merge = found.plan(store, part)?;
    for conflict in &merge.conflicts {
        output::say(&format!(
            "conflict: {}: {}",
            short_path(&conflict.path, &fork.origin),
            conflict.why
        ));
    }
    for line in branches(&merge) {
        output::say(&format!("a merge also brings the {line}"));
    }
    merge.changes.append(&mut merge.unmerged);
    diff::print(
        || merge.changes.iter().cloned(),
        &folds(fork, part),
        &store.blobs,
        &output::Stages::default(),
    )?;
    Ok(())
}

fn print_preview(merge: &Merge, fork: &Fork, part: &Part, store: &Store) -> Result<()> {
    let files = preview(
        &Listing::of_restore(&merge.changes, &folds(fork, part)),
        &[],
        &merge.notes,
        ["delete", "add   ", "change"],
        &fork.origin,
    );
    let lines = in_use(&merge.writers, &fork.origin)
        .into_iter()
        .chain(files)
        .chain(branches(merge));
    let head = if merge.is_empty() {
        "Nothing is left to merge of"
    } else {
        "Merge"
    };
    output::lines(
        [format!("{head} fork {}", fork.name())]
            .into_iter()
            .chain(conflicts::lines(merge, &fork.origin, &store.blobs))
            .chain(lines.map(|line| format!("  {line}"))),
    )
}

fn merge(
    store: &Store,
    found: &FoundFork,
    session: &SessionInfo,
    (mut part, way): (Part, Option<Way>),
    consent: &Consent,
) -> Result<()> {
    let fork = &found.fork;
    let wait = || output::say("waiting for another fork or merge of this workspace");
    let _turn = (!consent.is_dry_run())
        .then(|| Turn::take(store, &fork.origin, wait))
        .transpose()?;
    let mut merge = found.plan(store, &part)?;
    let asks = way.is_none() && consent.is_attended();
    if !merge.conflicts.is_empty() && (asks || way.is_some()) {
        if asks {
            print_preview(&merge, fork, &part, store)?;
        }
        part.choices = conflicts::choose(&merge, way, &fork.origin, &store.blobs)?;
        let seen = merge.sides;
        merge = found.plan(store, &part)?;
        let is_as_seen = |sides: &fork::Sides| {
            merge
                .changes
                .iter()
                .all(|change| change.path != sides.path || change.before == sides.workspace)
        };
        if let Some(sides) = seen.iter().find(|sides| !is_as_seen(sides)) {
            let name = short_path(&sides.path, &fork.origin);
            return Err(Error::new(format!(
                "nothing was changed: {name} has changed while you chose"
            ))
            .hint("merge again"));
        }
    }
    print_preview(&merge, fork, &part, store)?;
    merge.check(fork)?;
    let marked = part
        .choices
        .iter()
        .filter(|(_, choice)| **choice == fork::Choice::Markers);
    output::lines(marked.map(|(path, _)| {
        format!(
            "  note: {} gets conflict markers",
            short_path(path, &fork.origin)
        )
    }))?;
    if merge.is_empty() && !consent.is_dry_run() || !merge.is_empty() && consent.is_given()? {
        let has_changes = !merge.changes.is_empty();
        let has_branches = !merge.branches.is_empty();
        merge.apply(store, fork, session)?;
        if has_changes {
            output::say("done; `chiton undo` takes the files back");
        }
        if has_branches {
            output::say("no branch of yours has moved; git can merge or delete the new ones");
        }
    }
    Ok(())
}

fn discard(store: &Store, found: &FoundFork, part: &Part, consent: &Consent) -> Result<()> {
    let fork = &found.fork;
    let lost = found
        .plan(store, part)
        .map_or("it cannot be read".into(), |merge| {
            format!(
                "{} and {} not merged",
                count(merge.changes.len() + merge.conflicts.len(), "path"),
                count(merge.branches.len(), "new head")
            )
        });
    output::lines([format!("Delete {} for good: {lost}", fork.root.display())])?;
    if consent.is_given()? {
        fork::discard(store, fork)?;
    }
    Ok(())
}

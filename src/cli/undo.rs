//! `chiton undo` and `chiton redo`

use std::io::IsTerminal;
use std::path::PathBuf;

use super::log::settle;
use super::output::Stages;
use super::{SessionArg, elsewhere, output};
use crate::changes::undo::{Calls, Step};
use crate::error::{Context, Error, Result};
use crate::event::CallId;
use crate::policy::canonical;
use crate::progress::Progress;
use crate::protocol::Handle;
use crate::review::StoredReview;
use crate::sandbox;
use crate::timeline::{SessionInfo, Store};

#[derive(clap::Args)]
#[command(
    after_help = "With no --call, --turn or --to, the latest call that changed source is taken back. With --yes, or without a
terminal, it is the latest that changed any file.

Examples:
  chiton undo --call 3
  chiton undo --turn 2
  chiton undo --to 0 --path src
  chiton undo --call 3 --path src/main.rs --hunk 2"
)]
pub struct UndoArgs {
    #[command(flatten)]
    which: SessionArg,
    /// Take back this call alone
    #[arg(long, value_name = "N", conflicts_with = "to", value_parser = clap::value_parser!(u32).range(1..))]
    call: Option<u32>,
    /// Take back the calls of this turn: those between one prompt and the next
    #[arg(long, value_name = "N", conflicts_with_all = ["to", "call"])]
    turn: Option<usize>,
    /// Take back every call after this one; 0 is the whole session
    #[arg(long, value_name = "N")]
    to: Option<u32>,
    /// Only this file or folder
    #[arg(long)]
    path: Vec<PathBuf>,
    /// Only this hunk of that file, counted from 1 in the call's diff
    #[arg(long, value_name = "N", requires = "path")]
    hunk: Vec<usize>,
    #[command(flatten)]
    consent: Consent,
}

#[derive(clap::Args)]
pub struct RedoArgs {
    #[command(flatten)]
    which: SessionArg,
    #[command(flatten)]
    consent: Consent,
}

#[derive(clap::Args)]
pub struct Consent {
    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

pub fn undo(args: &UndoArgs) -> Result<u8> {
    let (store, info) = args.which.open()?;
    let is_attended = !args.consent.yes && crate::ui::has_terminal();
    let calls = match (args.call, args.turn, args.to) {
        (Some(call), ..) => Calls::One(CallId(call)),
        (_, Some(turn), _) => calls_of_turn(&store, &info, turn)?,
        (.., Some(to)) => Calls::After(CallId(to)),
        _ if is_attended && args.path.is_empty() => Calls::LatestToSource,
        _ => Calls::Latest,
    };
    let paths = args
        .path
        .iter()
        .map(|path| resolve(path).map(Into::into))
        .collect::<Result<_>>()?;
    let step = Step::Undo {
        calls,
        paths,
        hunks: args.hunk.clone(),
    };
    if preview_and_restore(step.clone(), &store, &info, &args.consent)? {
        return Ok(0);
    }
    // A call's number would mean something else in another session.
    let fits_any = matches!(
        calls,
        Calls::Latest | Calls::LatestToSource | Calls::After(CallId(0))
    );
    if args.which.session.is_none()
        && fits_any
        && let Some(other) = elsewhere::offer(&store, &info, "undo", is_attended)?
    {
        preview_and_restore(step, &store, &other, &args.consent)?;
    } else if !args.path.is_empty() {
        return Err(Error::new(format!(
            "session {} has no change to that path left to undo",
            info.id
        ))
        .hint("`chiton log` lists its changes"));
    }
    Ok(0)
}

fn calls_of_turn(store: &Store, info: &SessionInfo, turn: usize) -> Result<Calls> {
    settle(store, info)?;
    let review = StoredReview::load(store, &info.id, &info.workspace, Progress::NONE)?.review;
    review.ids_of_turn(turn)?;
    // No call has the number 0.
    Ok(review.range_of_turn(turn).unwrap_or(Calls::One(CallId(0))))
}

/// A symlink is a file of its own here, so the last part is not followed.
pub fn resolve(path: &std::path::Path) -> Result<PathBuf> {
    let path = std::path::absolute(path).context("bad path")?;
    Ok(path.parent().zip(path.file_name()).map_or_else(
        || canonical(&path),
        |(folder, name)| canonical(folder).join(name),
    ))
}

pub fn redo(args: &RedoArgs) -> Result<u8> {
    let (store, info) = args.which.open()?;
    preview_and_restore(Step::Redo, &store, &info, &args.consent).map(|_| 0)
}

/// False if there was nothing to do.
fn preview_and_restore(
    step: Step,
    store: &Store,
    info: &SessionInfo,
    consent: &Consent,
) -> Result<bool> {
    let stages = Stages::default();
    let open = || Ok(Handle::open(store, info, sandbox::PROBE)?.reporting(stages.progress()));
    let mut session = open()?;
    let plan = wait_if(
        session.is_running(),
        "the session is comparing the files",
        || session.plan_and_keep(step),
    )?;
    stages.erase();
    // While the user thinks, the session is free for other commands and the files may change.
    let session = consent.yes.then_some(session);
    if plan.is_empty() {
        for note in &plan.notes {
            output::say(&format!("note: {note}"));
        }
        output::say(&format!("nothing to undo in session {}", info.id));
        return Ok(false);
    }
    let preview = plan
        .preview(&info.location, &store.blobs)
        .into_iter()
        .map(|line| format!("  {line}"));
    let place = if info.fork_of.is_some() {
        ", in a fork"
    } else {
        ""
    };
    output::lines(
        [format!("{} of session {}{place}:", plan.title(), info.id)]
            .into_iter()
            .chain(preview),
    )?;
    plan.check(&info.location)?;
    if !consent.is_given()? {
        return Ok(true);
    }
    let session = session.map_or_else(open, Ok)?;
    wait_if(
        session.is_running(),
        "the session is writing the files",
        || session.restore(&plan),
    )?;
    stages.erase();
    let back = if plan.step == Step::Redo {
        "undo"
    } else {
        "redo"
    };
    let left = plan.left(&info.location);
    output::say(&match (!plan.changes_files, left) {
        (true, None) => "no file had to change".into(),
        (true, Some(left)) => format!("nothing was changed: {left} may hold edits of yours"),
        (false, None) => format!("done; `chiton {back}` reverses it"),
        (false, Some(left)) => format!("done, but for {left}; `chiton {back}` reverses it"),
    });
    Ok(true)
}

fn wait_if<T>(is_elsewhere: bool, label: &'static str, work: impl FnOnce() -> T) -> T {
    if is_elsewhere {
        output::while_waiting(label, work)
    } else {
        work()
    }
}

impl Consent {
    /// Whether the user is there to be asked, and wants to be.
    pub fn is_attended(&self) -> bool {
        !self.yes && !self.dry_run && std::io::stdin().is_terminal()
    }

    pub fn is_dry_run(&self) -> bool {
        self.dry_run
    }

    /// False for a dry run. A no is an error.
    pub fn is_given(&self) -> Result<bool> {
        if self.dry_run || self.yes {
            return Ok(!self.dry_run);
        }
        if !std::io::stdin().is_terminal() {
            return Err(
                Error::new("nothing was changed: there is no terminal to ask on")
                    .hint("pass --yes"),
            );
        }
        if !output::confirm("Go ahead?")? {
            return Err(Error::new("nothing was changed"));
        }
        Ok(true)
    }
}

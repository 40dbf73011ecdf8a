//! `chiton undo` and `chiton redo`

use std::io::IsTerminal;
use std::path::PathBuf;

use super::output::Stages;
use super::{SessionArg, output};
use crate::changes::undo::{Calls, Step};
use crate::error::{Context, Error, Result};
use crate::event::CallId;
use crate::policy::canonical;
use crate::protocol::Handle;
use crate::sandbox;

#[derive(clap::Args)]
#[command(
    after_help = "With neither --call nor --to, the latest call that changed a file is taken back.

Examples:
  chiton undo --call 3
  chiton undo --to 0 --path src
  chiton undo --call 3 --path src/main.rs --hunk 2"
)]
pub struct UndoArgs {
    #[command(flatten)]
    which: SessionArg,
    /// Take back this call alone
    #[arg(long, value_name = "N", conflicts_with = "to", value_parser = clap::value_parser!(u32).range(1..))]
    call: Option<u32>,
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
    let calls = match (args.call, args.to) {
        (Some(call), _) => Calls::One(CallId(call)),
        (None, Some(to)) => Calls::After(CallId(to)),
        (None, None) => Calls::Latest,
    };
    let paths = args
        .path
        .iter()
        .map(|path| resolve(path).map(Into::into))
        .collect::<Result<_>>()?;
    preview_and_restore(
        Step::Undo {
            calls,
            paths,
            hunks: args.hunk.clone(),
        },
        &args.which,
        &args.consent,
    )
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
    preview_and_restore(Step::Redo, &args.which, &args.consent)
}

fn preview_and_restore(step: Step, which: &SessionArg, consent: &Consent) -> Result<u8> {
    let (store, info) = which.open()?;
    let stages = Stages::default();
    let open = || Ok(Handle::open(&store, &info, sandbox::PROBE)?.reporting(stages.progress()));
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
        if matches!(&plan.step, Step::Undo { paths, .. } if !paths.is_empty()) {
            return Err(Error::new(format!(
                "session {} has no change to that path left to undo",
                info.id
            ))
            .hint("`chiton log` lists its changes"));
        }
        output::say(&format!(
            "nothing to undo in session {}; `chiton sessions` lists earlier ones",
            info.id
        ));
        return Ok(0);
    }
    let preview = plan
        .preview(&info.location, &store.blobs)
        .into_iter()
        .map(|line| format!("  {line}"));
    output::lines(
        [format!("{} of session {}:", plan.title(), info.id)]
            .into_iter()
            .chain(preview),
    )?;
    plan.check(&info.location)?;
    if !consent.is_given()? {
        return Ok(0);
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
    Ok(0)
}

fn wait_if<T>(is_elsewhere: bool, label: &'static str, work: impl FnOnce() -> T) -> T {
    if is_elsewhere {
        output::while_waiting(label, work)
    } else {
        work()
    }
}

impl Consent {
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

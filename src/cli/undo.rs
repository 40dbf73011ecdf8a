//! `chiton undo` and `chiton redo`

use std::io::IsTerminal;
use std::path::PathBuf;

use super::{Which, output};
use crate::changes::undo::{Calls, Step};
use crate::control::Handle;
use crate::error::{Context, Error, Result};
use crate::event::CallId;
use crate::policy::canonical;

#[derive(clap::Args)]
#[command(after_help = "With neither --call nor --to, the latest call that changed a file is taken back.

Examples:
  chiton undo --call 3
  chiton undo --to 0 --path src")]
pub struct UndoArgs {
    #[command(flatten)]
    which: Which,
    /// Take back this call alone
    #[arg(long, value_name = "N", conflicts_with = "to", value_parser = clap::value_parser!(u32).range(1..))]
    call: Option<u32>,
    /// Take back every call after this one; 0 is the whole session
    #[arg(long, value_name = "N")]
    to: Option<u32>,
    /// Only this file or folder
    #[arg(long)]
    path: Vec<PathBuf>,
    #[command(flatten)]
    consent: Consent,
}

#[derive(clap::Args)]
pub struct RedoArgs {
    #[command(flatten)]
    which: Which,
    #[command(flatten)]
    consent: Consent,
}

#[derive(clap::Args)]
struct Consent {
    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

pub fn undo(args: &UndoArgs) -> Result<u8> {
    let calls = args
        .call
        .map(CallId)
        .map(Calls::One)
        .or(args.to.map(CallId).map(Calls::After))
        .unwrap_or(Calls::Latest);
    // A symlink is a file of its own here, so the last part is not followed.
    let resolve = |path: &PathBuf| {
        let path = std::path::absolute(path).context("bad --path")?;
        Ok(path
            .parent()
            .zip(path.file_name())
            .map_or_else(|| canonical(&path), |(folder, name)| canonical(folder).join(name))
            .into())
    };
    let paths = args.path.iter().map(resolve).collect::<Result<_>>()?;
    take(Step::Undo { calls, paths }, &args.which, &args.consent)
}

pub fn redo(args: &RedoArgs) -> Result<u8> {
    take(Step::Redo, &args.which, &args.consent)
}

fn take(step: Step, which: &Which, consent: &Consent) -> Result<u8> {
    let (store, info) = which.open()?;
    let plan = Handle::open(&store, &info)?.plan(step)?;
    if plan.restore.writes.is_empty() {
        output::say(&format!("nothing to undo: no such change of session {} is left", info.id));
        return Ok(0);
    }
    let preview = plan.preview(&info.workspace).into_iter().map(|line| format!("  {line}"));
    output::lines([format!("{} of session {}:", plan.title(), info.id)].into_iter().chain(preview))?;
    plan.check()?;
    if consent.dry_run {
        return Ok(0);
    }
    if !consent.yes && !confirm()? {
        return Err(Error::new("nothing was changed"));
    }
    Handle::open(&store, &info)?.restore(&plan)?;
    let back = if plan.step == Step::Redo { "undo" } else { "redo" };
    output::say(&format!("done; `chiton {back}` reverses it"));
    Ok(0)
}

fn confirm() -> Result<bool> {
    if !std::io::stdin().is_terminal() {
        return Err(Error::new("nothing was changed: there is no terminal to ask on").hint("pass --yes"));
    }
    output::confirm("Go ahead?")
}

//! `chiton gc` and `chiton delete`

use jiff::{SignedDuration, Timestamp};

use super::fork::FoundFork;
use super::undo::Consent;
use super::{open_store, output, sessions};
use crate::changes::fork::{self, Part};
use crate::error::{Error, Result};
use crate::event::text::{bytes, count};
use crate::policy::layers::user_settings;
use crate::policy::{Places, Policy, StoreLimits};
use crate::timeline::{SessionInfo, Store, gc};

#[derive(clap::Args)]
#[command(
    after_help = "The budgets are store.max_size and store.max_age_days in config.toml.\n\nExample:\n  chiton gc --dry-run"
)]
pub struct Args {
    /// List what would go, and delete nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(clap::Args)]
pub struct DeleteArgs {
    /// The session's id, or the start of it
    session: String,
    #[command(flatten)]
    consent: Consent,
}

pub fn delete(args: &DeleteArgs) -> Result<u8> {
    let store = open_store()?;
    let session = store.find_session(Some(&args.session), std::path::Path::new(""))?;
    if session.fork_of.is_some() {
        let hint = format!("run `chiton fork discard {}` first", session.id);
        return Err(Error::new(format!(
            "session {} has a fork, which needs it for a merge",
            session.id
        ))
        .hint(hint));
    }
    output::lines([format!(
        "Delete for good, with no way to undo its changes: {}",
        sessions::describe(&session)
    )])?;
    if args.consent.is_given()? {
        gc::delete_session(&store, &session.id)?;
        if !gc::sweep(&store, || Ok(()))? {
            output::say(
                "some of its content may be left, as another chiton is running or the disk is full; the next `chiton gc` deletes that",
            );
        }
    }
    Ok(0)
}

fn expendable(store: &Store, limits: StoreLimits) -> Result<Vec<SessionInfo>> {
    gc::expendable(store, limits.max_age(), limits.max_size.0)
}

fn sweep(store: &Store, limits: StoreLimits) -> Result<()> {
    gc::sweep(store, || store.provenance().prune(limits.max_age()))?;
    store.top_up_ballast(limits.max_size.0);
    Ok(())
}

pub fn run(args: &Args) -> Result<u8> {
    let (store, limits) = (open_store()?, user_settings(&Places::discover()?)?.store);
    let verb = if args.dry_run {
        "would delete"
    } else {
        "deleted"
    };
    let sessions = store.sessions()?;
    for found in store
        .forks()
        .list()?
        .into_iter()
        .filter(|fork| fork.is_merged)
        .map(|fork| FoundFork::of(fork, &sessions))
    {
        // It may have changed since, or its merge been undone.
        let is_spent = found
            .plan(&store, &Part::default())
            .is_ok_and(|merge| merge.leaves_nothing(&found.fork));
        if is_spent && !found.sessions.iter().any(|session| session.running) {
            if !args.dry_run {
                fork::discard(&store, &found.fork)?;
            }
            output::lines([format!(
                "{verb} the merged fork {}",
                found.fork.root.display()
            )])?;
        }
    }
    for session in expendable(&store, limits)? {
        if !args.dry_run {
            gc::delete_session(&store, &session.id)?;
        }
        output::lines([format!("{verb} {}", sessions::describe(&session))])?;
    }
    if !args.dry_run {
        sweep(&store, limits)?;
    }
    let kept = count(store.sessions()?.len(), "session");
    output::lines([format!(
        "the store holds {kept}, and takes {} out of {}",
        bytes(store.blobs.used()),
        bytes(limits.max_size.0)
    )])
    .map(|()| 0)
}

/// After a session: once a day, or sooner if the store is nearly full.
pub fn run_if_due(store: &Store, policy: &Policy) -> Result<()> {
    let is_nearly_full = store.blobs.used() > policy.limits.max_size.0 / 10 * 9;
    if is_nearly_full
        || Timestamp::now().duration_since(gc::last_swept(store)?) > SignedDuration::from_hours(24)
    {
        let sessions = expendable(store, policy.limits)?;
        for session in &sessions {
            gc::delete_session(store, &session.id)?;
        }
        if !sessions.is_empty() {
            output::say(&format!(
                "deleted {} to keep the store within its budgets",
                count(sessions.len(), "old session")
            ));
        }
        sweep(store, policy.limits)?;
    }
    Ok(())
}

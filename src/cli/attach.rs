//! `chiton attach`

use super::client::{Client, Outcome, ShowDashboard};
use super::fork::FoundFork;
use super::open_store;
use crate::error::{Error, Result};
use crate::event::SessionId;
use crate::policy::Places;
use crate::protocol::Remote;
use crate::timeline::{SessionInfo, Store};
use crate::ui;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  chiton attach $(chiton run --detach claude)")]
pub struct Args {
    /// A session's id, the start of one, or a fork's name [default: this workspace's latest running one]
    session: Option<String>,
}

pub fn run(args: &Args, dashboard: ShowDashboard) -> Result<u8> {
    let store = open_store()?;
    let here = Places::discover()?.workspace;
    let info = match &args.session {
        Some(word) => {
            let mut forks = FoundFork::all(&store)?
                .into_iter()
                .filter(|found| found.fork.name() == *word);
            let in_fork =
                forks.find_map(|found| found.sessions.into_iter().rfind(|info| info.running));
            in_fork.map_or_else(|| store.find_session(Some(word), &here), Ok)?
        }
        None => latest_running(&store, &here)?,
    };
    if !info.running {
        return Err(Error::new(format!("session {} is not running", info.id))
            .hint(format!("`chiton replay {}` shows what it did", info.id)));
    }
    if !ui::has_terminal() {
        return Err(Error::new("attach needs a terminal").hint("over ssh, use `ssh -t`"));
    }
    attach(&store, &info.id, Some(dashboard))?.report()
}

/// One that has a screen comes before any that is headless.
fn latest_running(store: &Store, here: &std::path::Path) -> Result<SessionInfo> {
    let mut running = store.sessions()?;
    running.retain(|info| info.running);
    running.sort_by_cached_key(|info| {
        let session = &info.id;
        Remote { store, session }
            .overview()
            .is_ok_and(|overview| !overview.has_screen)
    });
    let found = here
        .ancestors()
        .find_map(|folder| running.iter().find(|info| info.belongs_to(folder)));
    found.cloned().ok_or_else(|| {
        Error::new("no session is running in this workspace")
            .hint("bare `chiton` shows all sessions")
    })
}

pub fn attach(
    store: &Store,
    session: &SessionId,
    dashboard: Option<ShowDashboard>,
) -> Result<Outcome> {
    let mut client = Client::new(Remote { store, session }.attach()?, None, dashboard)?;
    client.hand_over_terminal()?;
    client.attend()
}

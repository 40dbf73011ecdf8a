//! `chiton log`

use super::{Which, output, sessions};
use crate::control::Handle;
use crate::error::Result;
use crate::event::Event;
use crate::review::Review;
use crate::timeline::{SessionInfo, Store};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Print every event, one JSON object a line
    #[arg(long)]
    json: bool,
}

/// A session's events, with the writes that are under way or that a crash left open.
pub fn settled_events(store: &Store, info: &SessionInfo) -> Result<Vec<Event>> {
    if info.status.is_none() {
        Handle::open(store, info)?;
    }
    store.events(&info.id)
}

pub fn run(args: &Args) -> Result<u8> {
    let (store, info) = args.which.open()?;
    let events = settled_events(&store, &info)?;
    match args.json {
        true => output::json_lines(events),
        false => output::lines(
            [sessions::describe(&info)].into_iter().chain(Review::of(&info.workspace, &events).log()),
        ),
    }
    .map(|()| 0)
}

//! `chiton replay`

use std::sync::Arc;

use super::log::settled_events;
use super::{Which, open_store, sessions};
use crate::error::{Error, Result};
use crate::event::SessionId;
use crate::ui::replay::Leaving;
use crate::ui::{self, menu};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Choose the session from a list
    #[arg(long, conflicts_with = "session")]
    pick: bool,
}

pub fn run(args: &Args) -> Result<u8> {
    let session = (!args.pick)
        .then(|| args.which.open())
        .transpose()?
        .map(|(_, info)| info.id);
    if !ui::has_terminal() {
        return Err(Error::new("replay needs a terminal")
            .hint("`chiton log` prints the same calls as text"));
    }
    play(session)
}

/// With no session, it starts at the list.
pub fn play(mut session: Option<SessionId>) -> Result<u8> {
    let store = Arc::new(open_store()?);
    loop {
        let choose = || {
            let item = |info: crate::timeline::SessionInfo| {
                let prompt = store
                    .first_prompt(&info.id)?
                    .map(|prompt| format!("  › {prompt}"));
                let label = sessions::describe(&info) + &prompt.unwrap_or_default();
                Ok(menu::Item {
                    section: "replay",
                    label,
                    value: info.id,
                })
            };
            menu::choose(
                store
                    .sessions()?
                    .into_iter()
                    .map(item)
                    .collect::<Result<_>>()?,
            )
        };
        let Some(id) = session.take().map_or_else(choose, |id| Ok(Some(id)))? else {
            return Ok(0);
        };
        let info = store.find_session(Some(&id.0), "".as_ref())?;
        if ui::replay::play(&store, &info, &settled_events(&store, &info)?)? == Leaving::ForGood {
            return Ok(0);
        }
    }
}

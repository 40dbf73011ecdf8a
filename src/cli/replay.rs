//! `chiton replay`

use std::sync::Arc;

use super::log::settled_events;
use super::{SessionArg, open_store, sessions};
use crate::error::{Error, Result};
use crate::event::SessionId;
use crate::timeline::Store;
use crate::ui::replay::Exit;
use crate::ui::{self, menu};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: SessionArg,
    /// Choose the session from a list
    #[arg(long, conflicts_with = "session")]
    pick: bool,
}

pub fn run(args: &Args) -> Result<u8> {
    let session = if args.pick {
        None
    } else {
        Some(args.which.open()?.1.id)
    };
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
        if session.is_none() {
            session = pick_session(&store)?;
        }
        let Some(id) = session.take() else {
            return Ok(0);
        };
        let info = store.find_session(Some(&id.0), "".as_ref())?;
        if ui::replay::play(&store, &info, &settled_events(&store, &info)?)? == Exit::Quit {
            return Ok(0);
        }
    }
}

fn pick_session(store: &Store) -> Result<Option<SessionId>> {
    let mut items = Vec::new();
    for info in store.sessions()? {
        let mut label = sessions::describe(&info);
        if let Some(prompt) = store.first_prompt(&info.id)? {
            label += &format!("  › {prompt}");
        }
        items.push(menu::Item {
            section: "replay",
            label,
            value: info.id,
        });
    }
    menu::choose(items)
}

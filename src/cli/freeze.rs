//! `chiton freeze`, `resume` and `kill`

use super::{SessionArg, output};
use crate::error::{Error, Result};
use crate::event::Control;
use crate::protocol::{Command, Remote};
use crate::timeline::SessionInfo;

pub fn run(which: &SessionArg, action: Control) -> Result<u8> {
    let (store, latest) = which.open()?;
    // A later one may have come and gone.
    let is_meant = |other: &SessionInfo| {
        which.session.is_none() && other.running && other.workspace == latest.workspace
    };
    let running = if latest.running {
        None
    } else {
        store.sessions()?.into_iter().find(is_meant)
    };
    let info = running.unwrap_or(latest);
    if !info.running {
        return Err(Error::new(format!("session {} is not running", info.id))
            .hint("`chiton sessions` shows which are"));
    }
    Remote {
        store: &store,
        session: &info.id,
    }
    .execute(Command::Control(action))?;
    output::say(&match action {
        Control::Freeze => format!(
            "session {0} is frozen; `chiton resume {0}` lets it go on",
            info.id
        ),
        Control::Resume => format!("session {} goes on", info.id),
        Control::Kill => format!("every process of session {} has been killed", info.id),
    });
    Ok(0)
}

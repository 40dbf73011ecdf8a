//! `chiton freeze`, `resume` and `kill`

use super::{Which, output};
use crate::control::Live;
use crate::error::{Error, Result};
use crate::event::Control;

pub fn run(which: &Which, action: Control) -> Result<u8> {
    let (store, info) = which.open()?;
    if !info.running {
        return Err(Error::new(format!("session {} is not running", info.id))
            .hint("`chiton sessions` shows which are"));
    }
    Live { store: &store, session: &info.id }.control(action)?;
    output::say(&match action {
        Control::Freeze => format!("session {0} is frozen; `chiton resume {0}` lets it go on", info.id),
        Control::Resume => format!("session {} goes on", info.id),
        Control::Kill => format!("every process of session {} has been killed", info.id),
    });
    Ok(0)
}

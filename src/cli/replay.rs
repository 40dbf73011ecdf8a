//! `chiton replay`

use super::Which;
use super::log::settled_events;
use crate::error::{Error, Result};
use crate::ui;

pub fn run(which: &Which) -> Result<u8> {
    let (store, info) = which.open()?;
    if !ui::has_terminal() {
        return Err(Error::new("replay needs a terminal").hint("`chiton log` prints the same calls as text"));
    }
    ui::replay::play(&store, &info, settled_events(&store, &info)?).map(|()| 0)
}

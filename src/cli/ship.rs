//! `chiton ship`

use super::policy::ProfileChoice;
use super::{open_store, output};
use crate::error::{Error, Result};
use crate::network::otlp::{Exporter, lost};
use crate::policy::Places;

#[derive(clap::Args)]
#[command(
    after_help = "Sessions send their own events as they run. This sends what an outage left behind.

Example:
  chiton ship --profile ci.toml"
)]
pub struct Args {
    #[command(flatten)]
    profile: ProfileChoice,
}

pub fn run(args: &Args) -> Result<u8> {
    let settings = args.profile.load(&Places::discover()?)?.profile.otlp;
    let unset = || {
        Error::new("no collector is configured").hint("set `endpoint` under [otlp] in config.toml")
    };
    let store = open_store()?;
    store.index_all()?;
    let mut exporter = Exporter::new(&settings, store.into())?.ok_or_else(unset)?;
    let shipped = exporter.ship();
    for loss in &exporter.losses {
        output::print_error(&lost(&exporter.name, loss));
    }
    shipped.map(|()| output::say(&format!("nothing is left to send to {}", exporter.name)))?;
    Ok((!exporter.losses.is_empty()).into())
}

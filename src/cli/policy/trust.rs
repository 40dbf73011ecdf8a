//! `chiton policy trust`, and the same question when a session starts.

use std::path::Path;

use crate::cli::output;
use crate::error::{Context, Result};
use crate::policy::Places;
use crate::policy::layers::{Layers, PROJECT_FILE, Widening};

pub fn run(revoke: bool) -> Result<()> {
    let places = Places::discover()?;
    if revoke {
        let record = places.trust_record();
        record
            .exists()
            .then(|| std::fs::remove_file(record))
            .transpose()
            .context("cannot revoke the trust")?;
        output::say(&format!("{PROJECT_FILE} is not trusted"));
        return Ok(());
    }
    match Layers::load(None, Path::new(""), &places)?.widening {
        Some(widening) => list(&widening, &format!("trusting {PROJECT_FILE} until it changes"))
            .and_then(|()| widening.trust(&places)),
        None => {
            output::say(&format!("nothing to trust: no {PROJECT_FILE} here widens the policy"));
            Ok(())
        }
    }
}

/// Asks about a project file that is new or has changed.
pub fn offer(profile: Option<&str>) -> Result<()> {
    let places = Places::discover()?;
    let Some(widening) =
        Layers::load(profile, Path::new(""), &places)?.widening.filter(|widening| !widening.is_trusted)
    else {
        return Ok(());
    };
    list(&widening, &widening.standing())?;
    output::confirm("Trust it? Otherwise only its limits apply.")?
        .then(|| widening.trust(&places))
        .transpose()
        .map(drop)
}

fn list(widening: &Widening, heading: &str) -> Result<()> {
    output::say(&format!("{heading}. It widens the policy with:"));
    for layer in &widening.layers {
        let settings = layer.settings()?.into_iter().filter(|setting| setting.is_ignored);
        settings.for_each(|setting| output::say(&format!("  {} = {}", setting.key, setting.value)));
    }
    Ok(())
}

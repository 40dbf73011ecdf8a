//! `chiton policy trust`, and the same question when a session starts.

use std::ffi::OsString;
use std::path::Path;

use crate::cli::output;
use crate::error::{Context, Result};
use crate::policy::Places;
use crate::policy::inherited::{AGENTS, Inherited, ProjectTrust};
use crate::policy::layers::{Layers, PROJECT_FILE, Widening, record_trust};

pub fn run(revoke: bool) -> Result<()> {
    let places = Places::discover()?;
    if revoke {
        let records = AGENTS.map(|agent| places.agent_trust_record(agent));
        for record in records
            .into_iter()
            .chain([places.trust_record()])
            .filter(|record| record.exists())
        {
            std::fs::remove_file(record).context("cannot revoke the trust")?;
        }
        output::say(&format!(
            "{PROJECT_FILE} is not trusted, nor are the agent settings here"
        ));
        return Ok(());
    }
    let widening = Layers::load(None, Path::new(""), &places)?.widening;
    if let Some(widening) = &widening {
        list(
            widening,
            &format!("trusting {PROJECT_FILE} until it changes"),
        )?;
        widening.trust(&places)?;
    }
    let mut is_any = widening.is_some();
    for agent in AGENTS {
        let Some(project) = Inherited::read(agent, &[], &places, false)?.project else {
            continue;
        };
        list_permissions(
            &project,
            &format!("trusting {} until these change", project.files.join(", ")),
        );
        record_trust(&project.record, &project.fingerprint)?;
        is_any = true;
    }
    if !is_any {
        output::say(&format!(
            "nothing to trust: no {PROJECT_FILE} or agent settings here widen the policy"
        ));
    }
    Ok(())
}

/// Asks about each project file that is new or has changed.
pub fn offer(profile: Option<&str>, command: &[OsString]) -> Result<()> {
    let places = Places::discover()?;
    let mut layers = Layers::load(
        profile,
        command.first().map_or(Path::new(""), Path::new),
        &places,
    )?;
    if let Some(widening) = layers
        .widening
        .as_ref()
        .filter(|widening| !widening.is_trusted)
    {
        list(widening, &widening.standing())?;
        if output::confirm("Trust it? Otherwise only its limits apply.")? {
            widening.trust(&places)?;
        }
    }
    let arguments = command
        .iter()
        .skip(1)
        .map(|word| word.to_string_lossy().into_owned())
        .collect::<Vec<_>>();
    layers.inherit(&arguments, &places, false)?;
    if let Some(project) = layers
        .inherited
        .project
        .filter(|project| !project.is_trusted)
    {
        list_permissions(&project, &project.standing());
        if output::confirm("Trust it? Otherwise only its limits apply.")? {
            record_trust(&project.record, &project.fingerprint)?;
        }
    }
    Ok(())
}

fn list_permissions(project: &ProjectTrust, heading: &str) {
    output::say(&format!("{heading}:"));
    for permission in &project.permissions {
        output::say(&format!("  {permission}"));
    }
}

fn list(widening: &Widening, heading: &str) -> Result<()> {
    output::say(&format!("{heading}. It widens the policy with:"));
    for layer in &widening.layers {
        let settings = layer
            .settings()?
            .into_iter()
            .filter(|setting| setting.is_ignored);
        for setting in settings {
            output::say(&format!("  {} = {}", setting.key, setting.value));
        }
    }
    Ok(())
}

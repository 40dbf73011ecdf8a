//! `chiton policy`

mod check;
mod suggest;
pub mod trust;

use std::path::Path;

use super::{SessionArg, output};
use crate::error::{Context, Result};
use crate::policy::backend::BackendKind;
use crate::policy::layers::{Layers, Setting};
use crate::policy::{Flags, Places, Policy, Profile};
use crate::sandbox;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the Seatbelt profile that this policy becomes on macOS
    #[command(after_help = "Example:\n  chiton policy seatbelt --profile claude")]
    Seatbelt(ProfileChoice),
    /// Say whether a command, a path, a host or a tool would be allowed, asked about or denied
    Check(check::Args),
    /// Print each value of the policy, with the file that it is from
    #[command(after_help = "Example:\n  chiton policy show --profile claude")]
    Show {
        #[command(flatten)]
        profile: ProfileChoice,
        /// Print one JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Let this workspace's .chiton.toml and agent settings widen the policy, as they are now
    #[command(after_help = "Example:\n  chiton policy trust")]
    Trust {
        /// Stop trusting it
        #[arg(long)]
        revoke: bool,
    },
    /// Print the smallest profile that would have covered a session
    #[command(after_help = "Example:\n  chiton policy suggest > ci.toml")]
    Suggest(SessionArg),
    /// Print the JSON schema of profiles, for editors
    #[command(after_help = "Example:\n  chiton policy schema > chiton.schema.json")]
    Schema,
}

#[derive(clap::Args)]
pub struct ProfileChoice {
    /// A built-in profile, one in your config folder, or a TOML file [default: base]
    #[arg(long, value_name = "NAME|FILE")]
    profile: Option<String>,
}

impl ProfileChoice {
    pub fn load(&self, places: &Places) -> Result<Layers> {
        let mut layers = Layers::load(self.profile.as_deref(), Path::new(""), places)?;
        layers.inherit(&[], places, false)?;
        for warning in &layers.warnings {
            output::say(warning);
        }
        Ok(layers)
    }
}

/// As a session would get it, but for its ports, its temp folder and the secrets that its baseline finds.
fn seatbelt(profile: &ProfileChoice) -> Result<()> {
    let places = Places::discover()?;
    let temp = Path::new("/tmp/chiton-session");
    let flags = Flags {
        backend: BackendKind::Seatbelt,
        ..Default::default()
    };
    let confinement =
        Policy::new(profile.load(&places)?, flags, places)?.confinement(temp, Vec::new())?;
    let fixed = sandbox::Fixed {
        confinement,
        ports: vec![3128],
    };
    output::lines(sandbox::seatbelt::profile(&fixed, temp, None, None)?.lines())
}

pub fn run(command: &Command) -> Result<u8> {
    match command {
        Command::Check(args) => check::run(args),
        Command::Show { profile, json } => show(&profile.load(&Places::discover()?)?, *json),
        Command::Seatbelt(profile) => seatbelt(profile),
        Command::Trust { revoke } => trust::run(*revoke),
        Command::Suggest(which) => suggest::run(which),
        Command::Schema => {
            let schema = schemars::generate::SchemaSettings::draft07()
                .into_generator()
                .into_root_schema_for::<Profile>();
            output::lines(
                serde_json::to_string_pretty(&schema)
                    .context("cannot write JSON")?
                    .lines(),
            )
        }
    }
    .map(|()| 0)
}

fn show(layers: &Layers, json: bool) -> Result<()> {
    let mut rows = Vec::new();
    for layer in &layers.applied {
        rows.extend(
            layer
                .settings()?
                .into_iter()
                .map(|setting| (setting, &layer.document.name)),
        );
    }
    rows.sort_by(|(a, _), (b, _)| a.key.cmp(&b.key));
    let mut seen = std::collections::HashSet::new();
    for one in layers
        .inherited
        .all()
        .filter(|one| seen.insert((&one.key, &one.value, &one.source.name)))
    {
        let key = format!("{}.{}", layers.name, one.key);
        let value = one.value.as_str().into();
        rows.push((
            Setting {
                key,
                value,
                is_ignored: one.is_ignored,
            },
            &one.source.name,
        ));
    }
    if json {
        output::json_lines(rows.iter().map(|(setting, source)| {
        serde_json::json!({"key": setting.key, "value": setting.value, "source": source, "ignored": setting.is_ignored})
    }))
    } else {
        output::lines(rows.iter().map(|(setting, source)| {
            let note = if setting.is_ignored {
                " (ignored: it would widen the policy)"
            } else {
                ""
            };
            format!(
                "{:60}  # {source}{note}",
                format!("{} = {}", setting.key, setting.value)
            )
        }))
    }
}

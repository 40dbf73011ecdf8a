//! Cargo's home is private inside the sandbox, so the user's registry settings are copied there.

use std::io::Write;

use crate::error::{Context, Result};
use crate::policy::{Policy, canonical};

/// The others would be merged twice in a workspace under the home folder, where Cargo finds the user's file too.
const REGISTRY_TABLES: [&str; 4] = ["source", "registries", "registry", "net"];

pub fn carry_settings_over(policy: &Policy) -> Result<()> {
    let places = &policy.places;
    let own = std::env::var_os("CARGO_HOME").map_or(places.home.join(".cargo"), Into::into);
    let file = ["config", "config.toml"]
        .iter()
        .map(|name| canonical(&own.join(name)))
        .find(|file| file.is_file());
    let settings = file.and_then(|file| policy.tokenless_copy(&file)?.parse::<toml::Table>().ok());
    let mut settings = settings.unwrap_or_default();
    settings.retain(|table, _| REGISTRY_TABLES.contains(&table));
    let private = places.cache.join("cargo");
    let text = settings.to_string();
    let copy = private.join("config.toml");
    // The agent can write here, so it could have left a link.
    if private.is_symlink() || text.is_empty() && !copy.exists() {
        return Ok(());
    }
    let write = || {
        std::fs::create_dir_all(&private)?;
        let mut draft = tempfile::NamedTempFile::new_in(&private)?;
        draft.write_all(text.as_bytes())?;
        draft.persist(&copy).map(drop).map_err(std::io::Error::from)
    };
    write().context(format_args!("cannot write {}", copy.display()))
}

//! Some tools have a private home inside the sandbox, so the user's registry settings are copied there.

use std::io::Write;
use std::path::Path;

use crate::error::{Context, Result};
use crate::policy::known::{KNOWN, PrivateHome};
use crate::policy::{Policy, canonical};

pub fn carry_over(policy: &Policy) -> Result<()> {
    for tool in &KNOWN.private_home {
        let Some(name) = tool.files.last() else {
            continue;
        };
        let text = users_settings(tool, policy).unwrap_or_default().to_string();
        let private = policy.places.cache.join(&tool.name);
        let copy = private.join(name);
        // The agent can write here, so it could have left a link.
        if !private.is_symlink() && (!text.is_empty() || copy.exists()) {
            replace(&private, &copy, &text)
                .context(format_args!("cannot write {}", copy.display()))?;
        }
    }
    Ok(())
}

/// The tables to copy, with no token in them.
fn users_settings(tool: &PrivateHome, policy: &Policy) -> Option<toml::Table> {
    let home =
        std::env::var_os(&tool.variable).map_or(policy.places.home.join(&tool.default), Into::into);
    let mut files = tool.files.iter().map(|name| canonical(&home.join(name)));
    let file = files.find(|file| file.is_file())?;
    let mut settings: toml::Table = policy.tokenless_copy(&file)?.parse().ok()?;
    settings.retain(|table, _| tool.tables.iter().any(|kept| kept == table));
    Some(settings)
}

fn replace(folder: &Path, file: &Path, text: &str) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(text.as_bytes())?;
    draft.persist(file)?;
    Ok(())
}

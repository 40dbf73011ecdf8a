//! Some tools have a private home inside the sandbox, so the user's settings for them are copied there.

use std::io::Write;
use std::path::Path;

use crate::error::{Context, Result};
use crate::policy::toolchains::Cache;
use crate::policy::{Policy, canonical};

const MAX_FILES_IN_A_FOLDER: usize = 64;

pub fn carry_over(policy: &Policy) -> Result<()> {
    for cache in &policy.toolchains.caches {
        for name in &cache.text.settings {
            let (yours, private) = (name.within(&cache.yours), name.within(&cache.private));
            let Ok(entries) = yours.read_dir() else {
                carry(&yours, &private, cache, policy)?;
                continue;
            };
            for entry in entries.flatten().take(MAX_FILES_IN_A_FOLDER) {
                carry(
                    &entry.path(),
                    &private.join(entry.file_name()),
                    cache,
                    policy,
                )?;
            }
        }
    }
    Ok(())
}

fn carry(file: &Path, copy: &Path, cache: &Cache, policy: &Policy) -> Result<()> {
    let text = users_settings(file, cache, policy);
    if text.is_none() && !copy.is_file() {
        return Ok(());
    }
    // The agent can write here, so it could have left a link.
    let Some(folder) = copy.parent().filter(|folder| canonical(folder) == *folder) else {
        return Ok(());
    };
    let carried = match text {
        Some(text) => replace(folder, copy, &text),
        None => std::fs::remove_file(copy),
    };
    carried.context(format_args!("cannot write {}", copy.display()))
}

/// With no token in them.
fn users_settings(file: &Path, cache: &Cache, policy: &Policy) -> Option<String> {
    if !file.is_file() {
        return None;
    }
    let file = canonical(file);
    if policy.files.forbidden(&file, true).is_some() {
        return None;
    }
    let text = policy.without_tokens(&file);
    let tables = &cache.text.tables;
    if tables.is_empty() {
        return Some(text);
    }
    let mut settings: toml::Table = text.parse().ok()?;
    settings.retain(|table, _| tables.iter().any(|kept| kept == table));
    Some(settings.to_string())
}

fn replace(folder: &Path, file: &Path, text: &str) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    draft.write_all(text.as_bytes())?;
    draft.persist(file)?;
    Ok(())
}

//! Finds the user's AWS keys. They are kept as one line: the id, the secret and any session token, with spaces between.

use std::path::PathBuf;

use serde_json::Value;

use crate::error::{Context, Error, Result};
use crate::event::text::quote;
use crate::policy::Places;
use crate::policy::aws::AwsScope;
use crate::policy::document::{MAX_BYTES, read_small};

const VARIABLES: [&str; 3] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
];

pub fn profile_of(scope: &AwsScope) -> Option<String> {
    scope
        .profile
        .clone()
        .or_else(|| std::env::var("AWS_PROFILE").ok())
        .filter(|name| !name.is_empty())
}

/// From the variables unless a profile is named, then the shared file, then the AWS CLI, which knows of SSO and roles.
pub fn find(
    scope: &AwsScope,
    places: &Places,
    run: impl FnOnce(&str) -> Result<Vec<u8>>,
) -> Result<String> {
    let named = profile_of(scope);
    if let Some(line) =
        as_line(VARIABLES.map(|name| std::env::var(name).ok())).filter(|_| named.is_none())
    {
        return Ok(line);
    }
    if let Some(line) = in_shared_file(named.as_deref().unwrap_or("default"), places)? {
        return Ok(line);
    }
    let flag = named
        .map(|name| format!(" {}", quote(&format!("--profile={name}"))))
        .unwrap_or_default();
    let printed = run(&format!(
        "aws configure export-credentials --format process{flag}"
    ))
    .map_err(|error| {
        Error::new(format!(
            "no AWS keys were found, and {}; log in with the AWS CLI, version 2",
            error.cause
        ))
    })?;
    let keys: Value = serde_json::from_slice(&printed).unwrap_or_default();
    as_line(
        ["AccessKeyId", "SecretAccessKey", "SessionToken"]
            .map(|key| keys[key].as_str().map(Into::into)),
    )
    .ok_or_else(|| Error::new("the AWS CLI printed no keys"))
}

fn in_shared_file(profile: &str, places: &Places) -> Result<Option<String>> {
    let file = std::env::var_os("AWS_SHARED_CREDENTIALS_FILE")
        .map_or_else(|| places.home.join(".aws/credentials"), PathBuf::from);
    if !file.exists() {
        return Ok(None);
    }
    let step = format!("cannot read {}", file.display());
    let content = read_small(&file, MAX_BYTES).context(&step)?;
    // The parser's message could quote a key.
    let sections = ini::Ini::load_from_str_noescape(
        String::from_utf8_lossy(&content).trim_start_matches('\u{feff}'),
    )
    .map_err(|error| Error::new(format!("{step}: line {} is malformed", error.line)))?;
    let value = |name: &str| {
        sections
            .get_from(Some(profile), &name.to_lowercase())?
            .split_whitespace()
            .next()
            .map(Into::into)
    };
    Ok(as_line(VARIABLES.map(value)))
}

fn as_line(parts: [Option<String>; 3]) -> Option<String> {
    let [id, secret, token] = parts.map(|part| part.filter(|part| !part.is_empty()));
    Some(format!("{} {} {}", id?, secret?, token.unwrap_or_default()))
}

//! Reads an agent's settings, and vets a new version of them by key.

use std::path::Path;

use serde_json::{Map, Value};

use super::paths::PathPattern;

/// A JSON or TOML file that the agent rewrites all the time, and in which some keys run on the host.
#[derive(Debug, Clone, serde::Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SettingsFile {
    pub path: Vec<PathPattern>,
    /// A change under one of these keys asks, at any depth.
    #[serde(default)]
    pub guarded_keys: Vec<String>,
    /// If given, a change to any other top-level key asks.
    pub free_keys: Option<Vec<String>>,
    /// Whether the agent cannot work without writing it. Seatbelt then lets it, and a risky change is flagged.
    #[serde(default)]
    pub is_needed: bool,
}

/// TOML if the name says so, and otherwise JSON, which may have comments.
pub fn parse(path: &Path, bytes: &[u8]) -> Option<Map<String, Value>> {
    let text = std::str::from_utf8(bytes)
        .ok()?
        .trim_start_matches('\u{feff}');
    if path
        .extension()
        .is_some_and(|extension| extension == "toml")
    {
        return toml::from_str(text).ok();
    }
    serde_json::from_str(text).ok().or_else(|| {
        jsonc_parser::parse_to_serde_value(text, &jsonc_parser::ParseOptions::default()).ok()
    })
}

/// The first key that `new` changes and that needs the user's word.
pub fn risky_key(file: &SettingsFile, path: &Path, old: &[u8], new: &[u8]) -> Option<String> {
    let Some(new) = parse(path, new) else {
        return Some("text that chiton cannot vet".into());
    };
    let old = parse(path, old).unwrap_or_default();
    let unfree = file.free_keys.as_ref().and_then(|free| {
        new.keys()
            .chain(old.keys())
            .find(|key| !free.contains(key) && new.get(*key) != old.get(*key))
            .cloned()
    });
    unfree.or_else(|| guarded_change(&file.guarded_keys, &old.into(), &new.into()))
}

/// Recursion is bounded by the parsers' limits on nesting.
fn guarded_change(guarded: &[String], old: &Value, new: &Value) -> Option<String> {
    let is_empty = |value: &Value| match value {
        Value::Object(map) => map.is_empty(),
        Value::Array(list) => list.is_empty(),
        other => other.is_null() || other == false,
    };
    new.as_object()?
        .iter()
        .filter(|(key, value)| old[key] != **value)
        .find_map(|(key, value)| {
            if guarded.contains(key) {
                (!is_empty(value)).then(|| key.clone())
            } else {
                guarded_change(guarded, &old[key], value)
            }
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_listed_keys_matter() {
        let vet = |rule: &str, old: &str, new: &str| {
            risky_key(
                &toml::from_str(&format!("path=['x']\n{rule}")).unwrap(),
                Path::new("x"),
                old.as_bytes(),
                new.as_bytes(),
            )
        };
        let guarded = "guarded_keys=['mcpServers']";
        assert_eq!(
            vet(
                guarded,
                "",
                r#"{"n":1,"projects":{"/a":{"mcpServers":{}}}}"#
            ),
            None
        );
        assert_eq!(
            vet(
                guarded,
                r#"{"mcpServers":{"a":1}}"#,
                r#"{"mcpServers":{"a":1},"n":2}"#
            ),
            None
        );
        assert!(
            vet(
                guarded,
                "{}",
                r#"{"projects":{"/a":{"mcpServers":{"x":{}}}}}"#
            )
            .is_some()
        );
        assert!(vet(guarded, "{}", "{ // comment").is_some());
        let free = "free_keys=['model']";
        assert_eq!(
            vet(free, r#"{"hooks":1}"#, r#"{"hooks":1,"model":"m"}"#),
            None
        );
        assert_eq!(vet(free, r#"{"hooks":1}"#, "{}").as_deref(), Some("hooks"));
    }
}

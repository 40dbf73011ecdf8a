//! Matches the arguments of a tool call against a rule's patterns.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::patterns::wildcard_matches;

/// The plain values under a name, in which dots lead into objects. Lists are opened on the way.
fn values(value: &Value, name: Option<&str>) -> Vec<String> {
    match (value, name) {
        (Value::Array(items), _) => items.iter().flat_map(|item| values(item, name)).collect(),
        (Value::Object(fields), Some(name)) => match (fields.get(name), name.split_once('.')) {
            (Some(field), _) => values(field, None),
            (None, Some((first, rest))) => fields
                .get(first)
                .map(|field| values(field, Some(rest)))
                .unwrap_or_default(),
            (None, None) => Vec::new(),
        },
        (_, Some(_)) => Vec::new(),
        (Value::String(text), None) => vec![text.clone()],
        (other, None) => vec![other.to_string()],
    }
}

/// What a server makes of `a/./b` and `a/x/../b`.
fn as_path(text: &str) -> String {
    let mut parts = Vec::new();
    for (place, part) in text.split('/').enumerate() {
        match part {
            "." => {}
            "" if place > 0 => {}
            ".." if parts.last().is_some_and(|last| !["", ".."].contains(last)) => {
                parts.pop();
            }
            part => parts.push(part),
        }
    }
    parts.join("/")
}

/// The ways to write `value`, if it is a path, that a pattern of this shape could mean.
fn spellings(value: &str, pattern: &str, workspace: &Path) -> Vec<String> {
    let plain = as_path(value);
    let other = match Path::new(&plain).strip_prefix(workspace) {
        Ok(inside) if !pattern.starts_with('*') => inside.to_string_lossy().into(),
        _ if pattern.starts_with('/') => as_path(&workspace.join(value).to_string_lossy()),
        _ if pattern.starts_with("*/") => format!("/{plain}"),
        _ => plain.clone(),
    };
    vec![value.into(), plain, other]
}

/// An allow needs every value to match and none to climb with `..`. For an ask or a deny one is enough, however it is spelled.
pub fn matches(
    patterns: &BTreeMap<String, String>,
    arguments: &Value,
    allows: bool,
    workspace: &Path,
) -> bool {
    patterns.iter().all(|(name, pattern)| {
        let values = values(arguments, Some(name));
        let is_plain = |value: &String| {
            wildcard_matches(pattern, value) && !value.split('/').any(|part| part == "..")
        };
        let is_like = |value: &String| {
            spellings(value, pattern, workspace)
                .iter()
                .any(|form| wildcard_matches(&pattern.to_lowercase(), &form.to_lowercase()))
        };
        if allows {
            !values.is_empty() && values.iter().all(is_plain)
        } else {
            values.iter().any(is_like)
        }
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_allow_is_strict_and_a_deny_is_loose() {
        let judge = |name: &str, arguments: Value| {
            let patterns = BTreeMap::from([(name.into(), "docs/*".into())]);
            let fits = |allows| matches(&patterns, &arguments, allows, Path::new("/work"));
            (fits(true), fits(false))
        };
        assert_eq!(judge("path", json!({"path": "docs/a"})), (true, true));
        assert_eq!(
            judge(
                "edits.path",
                json!({"edits": [{"path": "docs/a"}, {"path": "src/b"}]})
            ),
            (false, true)
        );
        assert_eq!(
            judge("path", json!({"path": "docs/../secret"})),
            (false, true)
        );
        assert_eq!(
            judge("path", json!({"path": "./src/..//Docs/a"})),
            (false, true)
        );
        assert_eq!(
            judge("path", json!({"other": "docs/a", "path": []})),
            (false, false)
        );
    }

    #[test]
    fn a_deny_holds_for_a_relative_and_an_absolute_path_alike() {
        let denies = |pattern: &str, path: &str| {
            let patterns = BTreeMap::from([("path".into(), pattern.into())]);
            matches(&patterns, &json!({"path": path}), false, Path::new("/work"))
        };
        for pattern in ["*/secrets/*", "secrets/*", "/work/secrets/*"] {
            for path in [
                "secrets/k",
                "./secrets/k",
                "/work/secrets/k",
                "/work/a/../secrets/k",
            ] {
                assert!(
                    denies(pattern, path)
                        && !denies(pattern, &path.replace("secrets", "nosecrets")),
                    "{pattern} {path}"
                );
            }
        }
        assert!(!denies("*work*", "test"));
    }
}

//! Matches the arguments of a tool call against a rule's patterns.

use std::collections::BTreeMap;

use serde_json::Value;

use super::patterns::wildcard_matches;

/// The plain values under a name, in which dots lead into objects. Lists are opened on the way.
fn values(value: &Value, name: Option<&str>) -> Vec<String> {
    match (value, name) {
        (Value::Array(items), _) => items.iter().flat_map(|item| values(item, name)).collect(),
        (Value::Object(fields), Some(name)) => match (fields.get(name), name.split_once('.')) {
            (Some(field), _) => values(field, None),
            (None, Some((first, rest))) => {
                fields.get(first).map(|field| values(field, Some(rest))).unwrap_or_default()
            }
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
            ".." if parts.last().is_some_and(|last| !["", ".."].contains(last)) => drop(parts.pop()),
            part => parts.push(part),
        }
    }
    parts.join("/")
}

/// An allow needs every value to match and none to climb with `..`. For an ask or a deny one is enough, in any case.
pub fn matches(patterns: &BTreeMap<String, String>, arguments: &Value, allows: bool) -> bool {
    patterns.iter().all(|(name, pattern)| {
        let values = values(arguments, Some(name));
        let is_plain =
            |value: &String| wildcard_matches(pattern, value) && !value.split('/').any(|part| part == "..");
        let is_like = |value: &String| {
            [value.clone(), as_path(value)]
                .iter()
                .any(|form| wildcard_matches(&pattern.to_lowercase(), &form.to_lowercase()))
        };
        if allows { !values.is_empty() && values.iter().all(is_plain) } else { values.iter().any(is_like) }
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
            (matches(&patterns, &arguments, true), matches(&patterns, &arguments, false))
        };
        assert_eq!(judge("path", json!({"path": "docs/a"})), (true, true));
        assert_eq!(
            judge("edits.path", json!({"edits": [{"path": "docs/a"}, {"path": "src/b"}]})),
            (false, true)
        );
        assert_eq!(judge("path", json!({"path": "docs/../secret"})), (false, true));
        assert_eq!(judge("path", json!({"path": "./src/..//Docs/a"})), (false, true));
        assert_eq!(judge("path", json!({"other": "docs/a", "path": []})), (false, false));
    }
}

//! Fills in the `{name}`s in the texts and tables of an adapter.

use serde_json::Value;

/// What is filled in is not searched for further names.
pub fn fill_text(template: &str, values: &[(&str, &str)]) -> String {
    let Some(((name, value), others)) = values.split_first() else {
        return template.into();
    };
    let pieces: Vec<_> = template
        .split(name)
        .map(|piece| fill_text(piece, others))
        .collect();
    pieces.join(value)
}

pub fn fill(template: &Value, values: &[(&str, &str)]) -> Value {
    replace_texts(template, &|text| fill_text(text, values).into())
}

pub fn replace_texts(template: &Value, replace: &dyn Fn(&str) -> Value) -> Value {
    match template {
        Value::String(text) => replace(text),
        Value::Array(items) => items
            .iter()
            .map(|item| replace_texts(item, replace))
            .collect(),
        Value::Object(fields) => fields
            .iter()
            .map(|(key, field)| (key.clone(), replace_texts(field, replace)))
            .collect(),
        other => other.clone(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn outside_text_stays_text() {
        let values = [("{text}", "\"} {event}"), ("{event}", "{text}")];
        let filled = fill(&json!({"a": ["{event}: {text}", 1]}), &values);
        assert_eq!(filled, json!({"a": ["{text}: \"} {event}", 1]}));
    }
}

//! The form of JSON that is hashed: compact, with sorted keys, and with strings and numbers as serde_json writes
//! them. It is made from text, as a `Value` takes ten times the memory.

use std::borrow::Cow;
use std::io::{self, Write};

use serde::de::IgnoredAny;
use serde_json::Value;

/// Twice what serde_json reads.
const MAX_DEPTH: usize = 256;
/// An integer of this many digits always fits in 64 bits.
const MAX_PLAIN_DIGITS: usize = 18;

/// The keys of an object, each with the JSON text of its value.
pub type Fields<'a> = Vec<(Cow<'a, str>, &'a str)>;

/// Fails unless `json` is a valid object.
pub fn fields(json: &str) -> io::Result<Fields<'_>> {
    serde_json::from_str::<IgnoredAny>(json)?;
    let json = json.trim_ascii();
    if !json.starts_with('{') {
        return Err(io::Error::other("it is no JSON object"));
    }
    fields_of_valid(json)
}

/// Fails if an object has a key twice, since readers differ on which one counts.
pub fn write_object(fields: Fields, out: &mut impl Write) -> io::Result<()> {
    write_fields(fields, 0, out)
}

/// A list with at least one item, without its brackets.
pub fn items_of_array(json: &str) -> io::Result<String> {
    serde_json::from_str::<IgnoredAny>(json)?;
    let mut out = Vec::with_capacity(json.len());
    write_value(json.trim_ascii(), 0, &mut out)?;
    let [b'[', items @ .., b']'] = &out[..] else {
        return Err(io::Error::other("it is no JSON array"));
    };
    if items.is_empty() {
        return Err(io::Error::other("it is an empty array"));
    }
    Ok(str::from_utf8(items).map_err(io::Error::other)?.into())
}

/// The text of each item in a valid array. For an object, of its keys and values in turn.
pub fn items(json: &str) -> impl Iterator<Item = &str> {
    let inside = json.get(1..json.len().saturating_sub(1));
    let mut rest = inside.unwrap_or_default().trim_ascii();
    std::iter::from_fn(move || {
        if rest.is_empty() {
            return None;
        }
        let (item, after) = rest.split_at_checked(length_of_item(rest.as_bytes()))?;
        rest = after.get(1..).unwrap_or_default();
        Some(item.trim_ascii())
    })
}

/// Up to the first comma or colon that is outside every string, array and object.
fn length_of_item(json: &[u8]) -> usize {
    let mut depth = 0_usize;
    let mut at = 0;
    while let Some(byte) = json.get(at) {
        match byte {
            b',' | b':' if depth == 0 => return at,
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            b'"' => at = closing_quote(json, at + 1),
            _ => {}
        }
        at += 1;
    }
    json.len()
}

fn closing_quote(json: &[u8], mut at: usize) -> usize {
    while let Some(found) = memchr::memchr2(b'"', b'\\', json.get(at..).unwrap_or_default()) {
        at += found;
        if json[at] == b'"' {
            return at;
        }
        at += 2;
    }
    json.len()
}

fn fields_of_valid(json: &str) -> io::Result<Fields<'_>> {
    let mut fields = Fields::with_capacity(8);
    let mut items = items(json);
    while let Some((key, value)) = items.next().zip(items.next()) {
        let key = if key.contains('\\') {
            Cow::Owned(serde_json::from_str(key)?)
        } else {
            Cow::Borrowed(key.trim_matches('"'))
        };
        fields.push((key, value));
    }
    Ok(fields)
}

fn write_fields(mut fields: Fields, depth: usize, out: &mut impl Write) -> io::Result<()> {
    fields.sort_unstable_by(|a, b| a.0.cmp(&b.0));
    if fields.windows(2).any(|pair| pair[0].0 == pair[1].0) {
        return Err(io::Error::other("an object has a key twice"));
    }
    out.write_all(b"{")?;
    for (index, (key, value)) in fields.iter().enumerate() {
        if index > 0 {
            out.write_all(b",")?;
        }
        serde_json::to_writer(&mut *out, key)?;
        out.write_all(b":")?;
        write_value(value, depth + 1, out)?;
    }
    out.write_all(b"}")
}

fn write_value(json: &str, depth: usize, out: &mut impl Write) -> io::Result<()> {
    if depth > MAX_DEPTH {
        return Err(io::Error::other("it is nested too deeply"));
    }
    if json.starts_with('{') {
        return write_fields(fields_of_valid(json)?, depth, out);
    }
    if json.starts_with('[') {
        out.write_all(b"[")?;
        for (index, item) in items(json).enumerate() {
            if index > 0 {
                out.write_all(b",")?;
            }
            write_value(item, depth + 1, out)?;
        }
        return out.write_all(b"]");
    }
    let is_plain_string = json.starts_with('"') && !json.contains('\\');
    let is_plain_number =
        json.len() <= MAX_PLAIN_DIGITS && json.bytes().all(|byte| byte.is_ascii_digit());
    if is_plain_string || is_plain_number {
        return out.write_all(json.as_bytes());
    }
    Ok(serde_json::to_writer(out, &json.parse::<Value>()?)?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn canonical(json: &str) -> io::Result<String> {
        let mut out = Vec::new();
        write_object(fields(json)?, &mut out)?;
        Ok(String::from_utf8(out).unwrap())
    }

    fn values() -> impl Strategy<Value = Value> {
        const TEXT: &str = r#"[a-c"\\,:\[\]{} \n\x01é\u{10FF41}]{0,6}"#;
        let leaf = prop_oneof![
            Just(Value::Null),
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            any::<u64>().prop_map(Value::from),
            any::<f64>().prop_map(Value::from),
            TEXT.prop_map(Value::from),
        ];
        leaf.prop_recursive(4, 40, 5, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..5).prop_map(Value::from),
                prop::collection::vec((TEXT, inner), 0..5).prop_map(Value::from_iter),
            ]
        })
    }

    #[test]
    fn keys_are_sorted_and_spellings_made_one() {
        let json = r#" {"b": [1e2, -0, "\u0041\/"], "\u0061": {"z": 1, "": {}}} "#;
        let expected = json.parse::<Value>().unwrap().to_string();
        assert_eq!(canonical(json).unwrap(), expected);
    }

    #[test]
    fn what_is_no_plain_object_is_refused() {
        let deep = format!("{{\"a\":{}{}}}", "[".repeat(5000), "]".repeat(5000));
        for json in ["", "[]", "{", r#"{"a":{"b":1,"\u0062":2}}"#, &deep] {
            assert!(canonical(json).is_err(), "{json}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::config(256))]

        #[test]
        fn it_is_what_a_value_writes(value in values()) {
            let object = serde_json::json!({"value": value});
            prop_assert_eq!(canonical(&format!("{object:#}")).unwrap(), object.to_string());
        }
    }
}

//! Reads an export for `verify`. Of a line that follows from the one before, only the hash is kept.

use std::collections::BTreeMap;
use std::io::{BufRead, Read};

use serde_json::{Value, json};

use super::canonical::{self, Fields};
use super::chain::link_fields;
use super::checker::{Checker, repeats_a_key};
use crate::error::{Context, Error, Result};

/// An undo is one line, with about 350 bytes for each file.
const MAX_LINE_BYTES: u64 = 1 << 30;

pub struct Line {
    pub seq: u64,
    pub seal: Option<Box<Value>>,
    record: Record,
}

enum Record {
    /// Its hash follows from that of the line before it.
    Linked {
        hash: blake3::Hash,
        is_end: bool,
    },
    Whole(Box<Value>),
}

impl Line {
    pub fn hash(&self) -> String {
        match &self.record {
            Record::Linked { hash, .. } => hash.to_string(),
            Record::Whole(record) => record["hash"].as_str().unwrap_or_default().into(),
        }
    }

    pub fn add_to(self, checker: &mut Checker) {
        match self.record {
            Record::Linked { hash, is_end } => {
                let record = json!({"hash": hash.to_string(), "kind": is_end.then_some("end")});
                checker.add_hashed_by(self.seq, record, |_, _| hash.to_string());
            }
            Record::Whole(record) => checker.add(self.seq, *record),
        }
    }
}

/// Each session's lines, in the order of the file.
pub fn read_export(mut input: impl BufRead) -> Result<BTreeMap<String, Vec<Line>>> {
    let mut sessions = BTreeMap::<String, Vec<Line>>::new();
    for number in 1.. {
        let mut text = Vec::new();
        let length = input
            .by_ref()
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut text)
            .context("cannot read the export")?;
        if length == 0 {
            break;
        }
        if text.trim_ascii().is_empty() {
            continue;
        }
        let (session, line) = read_line(&text, &sessions).ok_or_else(|| {
            Error::new(format!(
                "line {number} is no event: the file is damaged, or is no export"
            ))
            .hint("check a file that `chiton export --format jsonl` wrote")
        })?;
        sessions.entry(session).or_default().push(line);
    }
    Ok(sessions)
}

fn read_line(text: &[u8], earlier: &BTreeMap<String, Vec<Line>>) -> Option<(String, Line)> {
    let mut fields = canonical::fields(str::from_utf8(text).ok()?).ok()?;
    let session: String = field(&fields, "session")?;
    let seq = field(&fields, "seq")?;
    let kind: String = field(&fields, "kind").unwrap_or_default();
    let is_end = kind == "end";
    // The hash of a signed answer does not say that its signature holds.
    let is_needed_whole = kind == "signature" || fields.iter().any(|(key, _)| key == "signers");
    let hash: Value = field(&fields, "hash").unwrap_or_default();
    let seal: Value = field(&fields, "seal").unwrap_or_default();
    let has_plain_seal = fields
        .iter()
        .all(|(key, json)| key != "seal" || !repeats_a_key(json.as_bytes(), &seal));
    for name in ["hash", "seal"] {
        // A second one stays, and so breaks the chain.
        if let Some(place) = fields.iter().position(|(key, _)| key == name) {
            fields.remove(place);
        }
    }
    let previous = match earlier.get(&session).and_then(|lines| lines.last()) {
        Some(last) => (last.seq.checked_add(1) == Some(seq)).then(|| last.hash()),
        None => (seq == 1).then(String::new),
    };
    let found = previous.and_then(|previous| link_fields(&previous, fields).ok());
    let record = match found.filter(|found| hash == *found && has_plain_seal && !is_needed_whole) {
        Some(hash) => Record::Linked {
            hash: hash.parse().ok()?,
            is_end,
        },
        None => Record::Whole(Box::new(
            whole(text).unwrap_or_else(|| json!({"hash": hash})),
        )),
    };
    let seal = (!seal.is_null()).then(|| Box::new(seal));
    Some((session, Line { seq, seal, record }))
}

/// None if its content cannot be trusted, so that the chain must break here.
fn whole(text: &[u8]) -> Option<Value> {
    let record = serde_json::from_slice(text).ok()?;
    (!repeats_a_key(text, &record)).then_some(record)
}

/// Of several, the last, as most readers take it.
fn field<T: serde::de::DeserializeOwned>(fields: &Fields, name: &str) -> Option<T> {
    let (_, json) = fields.iter().rfind(|(key, _)| key == name)?;
    serde_json::from_str(json).ok()
}

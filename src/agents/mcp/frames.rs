//! Splits a stream into JSON-RPC messages, each kept with its exact bytes.

use std::io::{BufRead, Read};

use serde_json::Value;

pub const MAX_MESSAGE_BYTES: usize = 16 << 20;
/// How much of each end of a bad line is searched for an id.
const END_BYTES: usize = 256;

pub struct Message {
    pub value: Value,
    /// With its line end.
    pub bytes: Vec<u8>,
}

impl Message {
    pub fn new(value: Value) -> Self {
        Self {
            bytes: format!("{value}\n").into(),
            value,
        }
    }

    pub fn method(&self) -> Option<&str> {
        self.value["method"].as_str()
    }

    pub fn id(&self) -> Option<&Value> {
        Some(&self.value["id"]).filter(|id| !id.is_null())
    }
}

pub enum Frame {
    /// One, or those of a batch.
    Messages(Vec<Message>),
    Bad {
        /// As in "the server …".
        fault: String,
        is_oversized: bool,
        /// What may have been its id.
        ids: Vec<Value>,
    },
}

/// Clients take `"7"` and `7` for the same id.
pub fn key(id: &Value) -> String {
    let number = id.as_f64().or_else(|| id.as_str()?.trim().parse().ok());
    number
        .filter(|number| number.abs() < 1e15)
        .map_or_else(|| id.to_string(), |number| number.to_string())
}

/// JavaScript writes half of a surrogate pair where it has cut a string, which is no reason to drop a message.
fn parse(line: &[u8]) -> Option<Value> {
    let mended = || {
        String::from_utf8_lossy(line)
            .replace("\\ud", "\\uf")
            .replace("\\uD", "\\uF")
    };
    serde_json::from_slice(line)
        .or_else(|_| serde_json::from_str(&mended()))
        .ok()
}

fn bad(fault: String, is_oversized: bool, ends: [&[u8]; 2]) -> Frame {
    let ends = ends.map(String::from_utf8_lossy);
    let after_each_id = ends.iter().flat_map(|end| end.split("\"id\"").skip(1));
    let ids = after_each_id.filter_map(|rest| {
        serde_json::from_str(
            rest.trim_start()
                .strip_prefix(':')?
                .split([',', '}'])
                .next()?,
        )
        .ok()
    });
    Frame::Bad {
        fault,
        is_oversized,
        ids: ids.collect(),
    }
}

fn tail(bytes: &[u8]) -> &[u8] {
    &bytes[bytes.len().saturating_sub(END_BYTES)..]
}

/// None at the end of the stream.
pub fn read(stream: &mut impl BufRead) -> Option<Frame> {
    let mut piece = |limit: usize| {
        let mut bytes = Vec::new();
        stream
            .by_ref()
            .take(limit as u64)
            .read_until(b'\n', &mut bytes)
            .ok()
            .filter(|length| *length > 0)
            .map(|_| bytes)
    };
    let mut line = std::iter::from_fn(|| piece(MAX_MESSAGE_BYTES + 1))
        .find(|line| !line.trim_ascii().is_empty())?;
    let head = line[..line.len().min(END_BYTES)].to_vec();
    if line.len() > MAX_MESSAGE_BYTES {
        while !line.ends_with(b"\n")
            && let Some(more) = piece(1 << 20)
        {
            line = [tail(&line), &more].concat();
        }
        return Some(bad(
            format!("sent a message of over {} MiB", MAX_MESSAGE_BYTES >> 20),
            true,
            [&head, tail(&line)],
        ));
    }
    let is_message = |value: &Value| {
        value["method"].is_string()
            || ["result", "error"]
                .iter()
                .any(|key| value.get(key).is_some())
    };
    Some(match parse(&line) {
        Some(Value::Array(batch)) if !batch.is_empty() && batch.iter().all(is_message) => {
            Frame::Messages(batch.into_iter().map(Message::new).collect())
        }
        Some(value) if is_message(&value) => {
            line.extend((!line.ends_with(b"\n")).then_some(b'\n'));
            Frame::Messages(vec![Message { value, bytes: line }])
        }
        _ => {
            let fault = format!(
                "printed a line that is no JSON-RPC message: {:.80}",
                String::from_utf8_lossy(&head).trim_end()
            );
            bad(fault, false, [&head, tail(&line)])
        }
    })
}

//! Splits a stream into JSON-RPC messages, each kept with its exact bytes.

use std::io::{BufRead, Read};

use serde_json::Value;

use crate::gate::mcp::messages::{MAX_MESSAGE_BYTES, is_message, parse};

/// How much of each end of a bad line is searched for an id.
const END_BYTES: usize = 256;

pub struct Message {
    pub value: Value,
    /// The line to relay, with its line break.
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
    /// One message, or all those of a batch.
    Messages(Vec<Message>),
    Bad {
        /// Completes a sentence that starts with "the server" or "the client".
        fault: String,
        is_oversized: bool,
        /// The ids found near either end of the line. One of them may be its own.
        ids: Vec<Value>,
    },
}

/// `start` and `end` are the two ends of the line.
fn bad_frame(fault: String, is_oversized: bool, start: &[u8], end: &[u8]) -> Frame {
    Frame::Bad {
        fault,
        is_oversized,
        ids: [find_ids(start), find_ids(end)].concat(),
    }
}

/// The value after each `"id":` in a piece of JSON.
fn find_ids(piece: &[u8]) -> Vec<Value> {
    let value_of = |after_key: &str| {
        let rest = after_key.trim_start().strip_prefix(':')?;
        serde_json::from_str(rest.split([',', '}']).next()?).ok()
    };
    let text = String::from_utf8_lossy(piece);
    text.split("\"id\"").skip(1).filter_map(value_of).collect()
}

fn head(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.len().min(END_BYTES)]
}

fn tail(bytes: &[u8]) -> &[u8] {
    &bytes[bytes.len().saturating_sub(END_BYTES)..]
}

/// Reads the next line that is not blank. None at the end of the stream.
pub fn read(stream: &mut impl BufRead) -> Option<Frame> {
    read_within(stream, MAX_MESSAGE_BYTES)
}

fn read_within(stream: &mut impl BufRead, limit: usize) -> Option<Frame> {
    loop {
        let line = read_line(stream, limit + 1)?;
        if line.len() > limit {
            let end = skip_rest_of_line(stream, &line);
            let fault = format!("sent a message of over {} MiB", limit >> 20);
            return Some(bad_frame(fault, true, head(&line), &end));
        }
        if !line.trim_ascii().is_empty() {
            return Some(frame_of(line));
        }
    }
}

/// Reads through the next line break, but at most `limit` bytes. None at the end of the stream.
fn read_line(stream: &mut impl BufRead, limit: usize) -> Option<Vec<u8>> {
    let mut line = Vec::new();
    let length = stream
        .take(limit as u64)
        .read_until(b'\n', &mut line)
        .ok()?;
    (length > 0).then_some(line)
}

/// Discards the rest of the line that begins with `start`, and returns its tail.
fn skip_rest_of_line(stream: &mut impl BufRead, start: &[u8]) -> Vec<u8> {
    let mut end = tail(start).to_vec();
    while !end.ends_with(b"\n")
        && let Some(more) = read_line(stream, 1 << 20)
    {
        end.extend(more);
        end = tail(&end).to_vec();
    }
    end
}

fn frame_of(mut line: Vec<u8>) -> Frame {
    match parse(&line) {
        Some(Value::Array(batch)) if !batch.is_empty() && batch.iter().all(is_message) => {
            Frame::Messages(batch.into_iter().map(Message::new).collect())
        }
        Some(value) if is_message(&value) => {
            if !line.ends_with(b"\n") {
                line.push(b'\n');
            }
            blank_carriage_returns(&mut line);
            Frame::Messages(vec![Message { value, bytes: line }])
        }
        _ => {
            let fault = format!(
                "printed a line that is no JSON-RPC message: {:.80}",
                String::from_utf8_lossy(head(&line)).trim_end()
            );
            bad_frame(fault, false, head(&line), tail(&line))
        }
    }
}

/// In JSON a carriage return is white space, but some readers end a line there. They would find
/// messages inside this one that the gateway never judged.
fn blank_carriage_returns(line: &mut [u8]) {
    let before_line_break = line.len().saturating_sub("\r\n".len());
    for byte in &mut line[..before_line_break] {
        if *byte == b'\r' {
            *byte = b' ';
        }
    }
}

#[cfg(test)]
pub mod tests {
    use std::io::BufReader;

    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::testing::{ChunkedStream, chunk_lengths, config, damaged};

    /// In place of `MAX_MESSAGE_BYTES`, so that many cases go over it.
    const LIMIT: usize = 600;

    fn check_message(message: &Message) {
        assert!(is_message(&message.value));
        assert_eq!(parse(&message.bytes).as_ref(), Some(&message.value));
        // The other side must find this one message in the bytes, whatever it takes for a line
        // break.
        let line = message.bytes.strip_suffix(b"\n").unwrap();
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        assert!(!line.contains(&b'\n') && !line.contains(&b'\r'));
    }

    pub fn check(bytes: &[u8], lengths: &[usize]) {
        let mut stream = BufReader::new(ChunkedStream::new(bytes, lengths));
        // Each line gives one frame, whatever the lines before it were.
        for line in bytes.split_inclusive(|byte| *byte == b'\n') {
            if line.len() <= LIMIT && line.trim_ascii().is_empty() {
                continue;
            }
            match read_within(&mut stream, LIMIT).unwrap() {
                Frame::Messages(messages) => {
                    assert!(line.len() <= LIMIT && !messages.is_empty());
                    for message in &messages {
                        check_message(message);
                    }
                    if line.starts_with(b"{") && !line.contains(&b'\r') {
                        assert!(messages[0].bytes.starts_with(line));
                    }
                }
                Frame::Bad {
                    fault,
                    is_oversized,
                    ids,
                } => {
                    assert_eq!(is_oversized, line.len() > LIMIT);
                    assert!(fault.chars().count() <= 130);
                    assert_eq!(ids, [find_ids(head(line)), find_ids(tail(line))].concat());
                }
            }
        }
        assert!(read_within(&mut stream, LIMIT).is_none());
    }

    fn message() -> impl Strategy<Value = String> {
        let value = prop_oneof![
            4 => select(&["1", "null", "{}", "1e999", r#""\ud83d""#, r#"{"id":"x"}"#][..])
                .prop_map(String::from),
            1 => (LIMIT - 40..LIMIT + 400).prop_map(|length| format!("\"{}\"", "a".repeat(length))),
            1 => (120..135_usize).prop_map(|depth| "[".repeat(depth) + &"]".repeat(depth)),
        ];
        let key = select(
            &[
                r#""method":"ping","params""#,
                r#""result""#,
                r#""error""#,
                r#""x""#,
            ][..],
        );
        let id = select(&["7", "\"7\"", "null"][..]);
        let space = select(&["", "", " ", "\r"][..]);
        (id, key, space, value)
            .prop_map(|(id, key, space, value)| format!("{{\"id\":{id},{key}:{space}{value}}}"))
    }

    fn stream() -> impl Strategy<Value = Vec<u8>> {
        let line = prop_oneof![
            4 => message(),
            1 => prop::collection::vec(message(), 0..3).prop_map(|all| format!("[{}]", all.join(","))),
            1 => select(&["", " ", "Listening…"][..]).prop_map(String::from),
        ];
        let ended =
            (line, select(&["\n", "\n", "\r\n", ""][..])).prop_map(|(line, end)| line + end);
        prop::collection::vec(ended, 1..6).prop_map(|lines| lines.concat().into_bytes())
    }

    proptest! {
        #![proptest_config(config(300))]

        #[test]
        fn any_stream_gives_one_frame_for_each_line_within_the_limits(
            bytes in damaged(stream()),
            lengths in chunk_lengths(),
        ) {
            check(&bytes, &lengths);
        }

        /// Rules judge the parsed value, so it must say what the relayed bytes say.
        #[test]
        fn half_a_surrogate_pair_changes_no_other_string(
            pieces in prop::collection::vec(
                select(&["a", "ud83d", r"\\", r"\ud7ff", r"\ud83d\ude00", r"\uD83D\uDE00"][..]),
                0..6,
            ),
            half in select(&[r"\ud83d", r"\uDE00", r"\ud83d\ud83d\ude00", r"\ud83d\n"][..]),
        ) {
            let string = format!("\"{}\"", pieces.concat());
            let value = parse(format!("[\"{half}\",{string}]").as_bytes()).unwrap();
            prop_assert_eq!(&value[1], &serde_json::from_str::<Value>(&string).unwrap());
        }
    }
}

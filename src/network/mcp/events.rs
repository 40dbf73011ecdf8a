//! Splits a stream of server-sent events, and writes each in one plain form, so that the client finds in it
//! only what the gateway did.

use crate::gate::mcp::messages::MAX_MESSAGE_BYTES;

#[derive(Debug, Default, PartialEq)]
pub struct Event {
    /// The lines that are not data, each with its line break.
    pub other_lines: Vec<u8>,
    pub data: Option<Vec<u8>>,
}

impl Event {
    pub fn has_line(&self, start: &str) -> bool {
        self.other_lines
            .split(|byte| *byte == b'\n')
            .any(|line| line.starts_with(start.as_bytes()))
    }

    pub fn bytes(&self) -> Vec<u8> {
        let mut bytes = self.other_lines.clone();
        for line in self
            .data
            .iter()
            .flat_map(|data| data.split(|byte| *byte == b'\n'))
        {
            bytes.extend([b"data: ", line, b"\n"].concat());
        }
        bytes.push(b'\n');
        bytes
    }

    fn add(&mut self, line: &[u8]) {
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
        let mut parts = line.splitn(2, |byte| *byte == b':');
        let (name, value) = (
            parts.next().unwrap_or_default(),
            parts.next().unwrap_or_default(),
        );
        let value = value.strip_prefix(b" ").unwrap_or(value);
        match (name, &mut self.data) {
            (b"data", Some(data)) => data.extend([b"\n", value].concat()),
            (b"data", None) => self.data = Some(value.into()),
            (b"" | b"event" | b"id" | b"retry", _) => self
                .other_lines
                .extend([name, b": ", value, b"\n"].concat()),
            _ => {}
        }
    }
}

#[derive(Default)]
pub struct Splitter {
    line: Vec<u8>,
    event: Event,
    /// Of the event so far.
    length: usize,
    follows_carriage_return: bool,
}

impl Splitter {
    /// The events that `piece` completes. None if one is too large.
    pub fn feed(&mut self, piece: &[u8]) -> Option<Vec<Event>> {
        let mut events = Vec::new();
        for &byte in piece {
            let is_one_break = std::mem::replace(&mut self.follows_carriage_return, byte == b'\r')
                && byte == b'\n';
            self.length += 1;
            match byte {
                _ if self.length > MAX_MESSAGE_BYTES => return None,
                _ if is_one_break => {}
                b'\r' | b'\n' if self.line.is_empty() => {
                    events.push(std::mem::take(&mut self.event));
                    self.length = 0;
                }
                b'\r' | b'\n' => self.event.add(&std::mem::take(&mut self.line)),
                _ => self.line.push(byte),
            }
        }
        Some(events)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_line_break_gives_the_same_events_wherever_the_pieces_end() {
        let plain = "id: 7\nevent: message\ndata: {\ndata: }\n\n: alive\n\n";
        let sent =
            "\u{feff}id:7\nother: x\nevent: message\ndata:{\ndata: }\n\n:alive\n\ndata: unfinished";
        for line_break in ["\n", "\r\n", "\r"] {
            let sent = sent.replace('\n', line_break);
            for size in 1..sent.len() {
                let mut splitter = Splitter::default();
                let events = sent
                    .as_bytes()
                    .chunks(size)
                    .flat_map(|piece| splitter.feed(piece).unwrap());
                let written: Vec<u8> = events.flat_map(|event| event.bytes()).collect();
                assert_eq!(String::from_utf8(written).unwrap(), plain);
            }
        }
    }
}

//! Cuts a model's reply into its messages as it streams by. It holds one message at a time.

/// The reply is given up on at a longer message.
const MAX_MESSAGE_BYTES: usize = 32 << 20;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Framing {
    /// One JSON document, or server-sent events.
    Text,
    /// AWS's binary event stream.
    AwsEvents,
    /// The frames that a server sends, which have no mask.
    WebSocket,
}

pub struct Splitter {
    framing: Framing,
    pending: Vec<u8>,
    /// How much of `pending` is known to have no line break.
    searched: usize,
    /// The parts so far of a message that takes several lines or frames.
    parts: Vec<u8>,
    pub has_overflowed: bool,
}

impl Splitter {
    pub fn new(framing: Framing) -> Self {
        Self {
            framing,
            pending: Vec::new(),
            searched: 0,
            parts: Vec::new(),
            has_overflowed: false,
        }
    }

    /// Returns the messages that `piece` completes.
    pub fn feed(&mut self, piece: &[u8]) -> Vec<Vec<u8>> {
        let mut messages = Vec::new();
        if self.has_overflowed {
            return messages;
        }
        let mut pending = std::mem::take(&mut self.pending);
        pending.extend_from_slice(piece);
        let mut done = 0;
        while let Some(length) = self.take(&pending[done..], &mut messages) {
            done += length;
        }
        pending.drain(..done);
        self.has_overflowed = pending.len() + self.parts.len() > MAX_MESSAGE_BYTES;
        if !self.has_overflowed {
            self.pending = pending;
        }
        messages
    }

    pub fn finish(&mut self) -> Vec<Vec<u8>> {
        match self.framing {
            Framing::Text if self.is_document(&self.pending) => {
                vec![std::mem::take(&mut self.pending)]
            }
            Framing::Text => self.feed(b"\n\n"),
            Framing::AwsEvents | Framing::WebSocket => Vec::new(),
        }
    }

    /// Servers do not all name the type of their content.
    fn is_document(&self, bytes: &[u8]) -> bool {
        self.parts.is_empty() && matches!(bytes.trim_ascii_start().first(), Some(b'{' | b'['))
    }

    /// Takes the first line or frame, and returns its length. None if it is not whole yet.
    fn take(&mut self, bytes: &[u8], messages: &mut Vec<Vec<u8>>) -> Option<usize> {
        match self.framing {
            Framing::Text if self.is_document(bytes) => None,
            Framing::Text => self.take_line(bytes, messages),
            Framing::AwsEvents => take_aws_event(bytes, messages),
            Framing::WebSocket => self.take_frame(bytes, messages),
        }
    }

    fn take_line(&mut self, bytes: &[u8], messages: &mut Vec<Vec<u8>>) -> Option<usize> {
        let from = std::mem::replace(&mut self.searched, bytes.len());
        let end = from + memchr::memchr(b'\n', &bytes[from..])?;
        self.searched = 0;
        let line = bytes[..end].trim_ascii_end();
        if let Some(data) = line.strip_prefix(b"data:") {
            self.parts.extend_from_slice(data);
        } else if line.is_empty() && !self.parts.is_empty() {
            messages.push(std::mem::take(&mut self.parts));
        }
        Some(end + 1)
    }

    fn take_frame(&mut self, bytes: &[u8], messages: &mut Vec<Vec<u8>>) -> Option<usize> {
        const LAST_PART: u8 = 0x80;
        const CONTROL: u8 = 0x08;
        let (start, length) = match bytes.get(1)? & 0x7f {
            126 => (4, number(bytes.get(2..4)?)),
            127 => (10, number(bytes.get(2..10)?)),
            length => (2, length.into()),
        };
        let payload = bytes.get(start..)?.get(..length)?;
        if bytes[0] & CONTROL == 0 {
            self.parts.extend_from_slice(payload);
            if bytes[0] & LAST_PART != 0 {
                messages.push(std::mem::take(&mut self.parts));
            }
        }
        Some(start + length)
    }
}

/// An event is its length, that of its headers, a checksum, the headers, the payload and a checksum.
fn take_aws_event(bytes: &[u8], messages: &mut Vec<Vec<u8>>) -> Option<usize> {
    let (length, headers) = (number(bytes.get(..4)?), number(bytes.get(4..8)?));
    let event = bytes.get(..length)?;
    messages.push(event.get(12 + headers..length.checked_sub(4)?)?.into());
    Some(length)
}

fn number(big_endian: &[u8]) -> usize {
    big_endian
        .iter()
        .fold(0, |high, low| high << 8 | usize::from(*low))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::testing::config;

    fn split(framing: Framing, bytes: &[u8], size: usize) -> Vec<Vec<u8>> {
        let mut splitter = Splitter::new(framing);
        let mut messages: Vec<_> = bytes
            .chunks(size)
            .flat_map(|piece| splitter.feed(piece))
            .collect();
        messages.extend(splitter.finish());
        messages
    }

    #[test]
    fn each_framing_gives_its_messages_however_it_is_cut() {
        let long = vec![b'x'; 300];
        let frames = [b"\x01\x01a\x89\x01p\x80\x01b\x81\x7e\x01\x2c", &long[..]].concat();
        let event = b"\0\0\0\x14\0\0\0\x02crc.hh{}crc.";
        let cases: [(_, &[u8], Vec<&[u8]>); 4] = [
            (
                Framing::Text,
                b": ping\r\nevent: e\r\ndata:[1,\r\ndata:2]\r\n\r\ndata:3",
                vec![b"[1,2]", b"3"],
            ),
            (
                Framing::Text,
                b"{\n\n\"a\": 1\n}",
                vec![b"{\n\n\"a\": 1\n}"],
            ),
            (Framing::WebSocket, &frames, vec![b"ab", &long]),
            (
                Framing::AwsEvents,
                &[*event, *event].concat(),
                vec![b"{}", b"{}"],
            ),
        ];
        for (framing, bytes, messages) in cases {
            for size in 1..=bytes.len() {
                assert_eq!(
                    split(framing, bytes, size),
                    messages,
                    "{framing:?} by {size}"
                );
            }
        }
    }

    proptest! {
        #![proptest_config(config(300))]

        #[test]
        fn any_bytes_give_the_same_messages_however_they_are_cut(
            bytes in prop::collection::vec(select(&b"\0\0\0\x01\x10\x7e\x7f\x81\xff\n\r{ data:"[..]), 1..80),
            framing in select(&[Framing::Text, Framing::AwsEvents, Framing::WebSocket][..]),
            size in 1..9_usize,
        ) {
            let trimmed = |size| split(framing, &bytes, size).iter().map(|message| message.trim_ascii().to_vec()).collect::<Vec<_>>();
            prop_assert_eq!(trimmed(size), trimmed(bytes.len()));
        }
    }
}

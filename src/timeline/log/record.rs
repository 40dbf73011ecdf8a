//! The records of a log. Each is one frame: a letter for its kind, and then JSON.
//!
//! An event has its time (nanoseconds since 1970, 64 bits) and its call (32 bits, 0 for none) before its JSON.
//! Both are little-endian.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::event::{Body, CallId, FilePath};
use crate::timeline::frames;
use crate::timeline::open_writes::OpenWrite;

const BEGINNING: u8 = b'b';
const EVENT: u8 = b'e';
const OPEN_WRITE: u8 = b'o';
const UNCHANGED: u8 = b'u';
const NOTE: u8 = b'n';

/// A session's row in the list of sessions.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Beginning {
    pub started: Timestamp,
    pub workspace: FilePath,
    pub command: String,
}

/// An event as it will be stored, with its secrets taken out.
#[derive(Debug, Clone, PartialEq)]
pub struct EventText {
    pub time: Timestamp,
    pub call: Option<CallId>,
    pub json: String,
}

impl EventText {
    pub fn new(time: Timestamp, call: Option<CallId>, body: &Body) -> serde_json::Result<Self> {
        let json = body.to_redacted_json()?;
        Ok(Self { time, call, json })
    }

    pub fn all_now(events: &[(Option<CallId>, Body)]) -> Result<Vec<Self>> {
        let time = Timestamp::now();
        let texts = events
            .iter()
            .map(|(call, body)| Self::new(time, *call, body));
        texts
            .collect::<Result<_, _>>()
            .context("cannot record an event")
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Record {
    /// The first of every log.
    Beginning(Beginning),
    Event(EventText),
    /// A write is about to begin. Its event ends it.
    OpenWrite(OpenWrite),
    /// An open write has changed nothing, and gets no event.
    Unchanged(FilePath),
    /// JSON of the journal's, which only recovery reads.
    Note(Vec<u8>),
}

impl Record {
    pub(super) fn push_to(&self, buffer: &mut Vec<u8>) {
        match self {
            Self::Beginning(beginning) => push_json(buffer, BEGINNING, beginning),
            Self::Event(event) => frames::push(buffer, |payload| {
                payload.push(EVENT);
                payload.extend((event.time.as_nanosecond() as i64).to_le_bytes());
                payload.extend(event.call.map_or(0, |call| call.0).to_le_bytes());
                payload.extend(event.json.as_bytes());
            }),
            Self::OpenWrite(write) => push_json(buffer, OPEN_WRITE, write),
            Self::Unchanged(path) => push_json(buffer, UNCHANGED, path),
            Self::Note(json) => frames::push(buffer, |payload| {
                payload.push(NOTE);
                payload.extend(json);
            }),
        }
    }

    /// Spares the index the parsing of what only recovery needs.
    pub(super) fn is_indexed(payload: &[u8]) -> bool {
        matches!(payload.first(), Some(&(BEGINNING | EVENT)))
    }

    /// None for a payload that chiton did not write.
    pub(super) fn parse(payload: &[u8]) -> Option<Self> {
        let (kind, rest) = payload.split_first()?;
        match *kind {
            BEGINNING => serde_json::from_slice(rest).ok().map(Self::Beginning),
            EVENT => parse_event(rest).map(Self::Event),
            OPEN_WRITE => serde_json::from_slice(rest).ok().map(Self::OpenWrite),
            UNCHANGED => serde_json::from_slice(rest).ok().map(Self::Unchanged),
            NOTE => Some(Self::Note(rest.into())),
            _ => None,
        }
    }
}

fn push_json(buffer: &mut Vec<u8>, kind: u8, value: &impl Serialize) {
    frames::push(buffer, |payload| {
        payload.push(kind);
        // Only writing can fail, and this is memory.
        let _ = serde_json::to_writer(payload, value);
    });
}

fn parse_event(bytes: &[u8]) -> Option<EventText> {
    let (time, rest) = bytes.split_first_chunk()?;
    let (call, json) = rest.split_first_chunk()?;
    let call = u32::from_le_bytes(*call);
    Some(EventText {
        time: Timestamp::from_nanosecond(i64::from_le_bytes(*time).into()).ok()?,
        call: (call != 0).then_some(CallId(call)),
        json: std::str::from_utf8(json).ok()?.into(),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::event::FileState;

    #[test]
    fn each_kind_reads_back_as_it_was_written() {
        let path = FilePath::decode("/work/bad\u{10FFFF}\nname");
        let event = |call| EventText::new(Timestamp::now(), call, &Body::End { status: 3 });
        for record in [
            Record::Beginning(Beginning {
                started: Timestamp::now(),
                workspace: path.clone(),
                command: "make".into(),
            }),
            Record::Event(event(None).unwrap()),
            Record::Event(event(Some(CallId(7))).unwrap()),
            Record::OpenWrite(OpenWrite {
                path: path.clone(),
                call: Some(CallId(1)),
                before: FileState::Absent,
            }),
            Record::Unchanged(path.clone()),
            Record::Note(b"{}".into()),
        ] {
            let mut buffer = Vec::new();
            record.push_to(&mut buffer);
            let payload = frames::read(&mut &buffer[..]).unwrap().unwrap();
            assert_eq!(Record::parse(&payload), Some(record));
        }
    }

    proptest! {
        #![proptest_config(crate::testing::config(256))]
        #[test]
        fn an_event_that_parses_is_written_as_it_came(rest in prop::collection::vec(0..128_u8, 0..40)) {
            let payload = [&[EVENT], &rest[..]].concat();
            let record = Record::parse(&payload);
            prop_assert_eq!(record.is_some(), rest.len() >= 12);
            if let Some(record) = record {
                let mut buffer = Vec::new();
                record.push_to(&mut buffer);
                prop_assert_eq!(&buffer[frames::HEADER_BYTES..], payload);
            }
        }
    }
}

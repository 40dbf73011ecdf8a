//! Walks one chain, and tells an edit from a gap, a swap and a cut.

use serde::Serialize;
use serde_json::Value;

use super::chain::{Head, link};
use super::signed_answers::SignedAnswers;

/// Beyond this many links that do not hold, none is tried in another place.
const MAX_TRIED: usize = 16;
const MAX_FAULTS: usize = 100;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Damage {
    Edited,
    Dropped,
    Reordered,
    CutOff,
    Added,
    Signature,
    Blob,
    Missing,
}

#[derive(Debug, Serialize)]
pub struct Fault {
    pub kind: Damage,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seq: Option<u64>,
    pub detail: String,
}

/// Whether `json` has a key twice in one object. Readers differ on which counts, and only one is hashed.
pub fn repeats_a_key(json: &[u8], parsed: &Value) -> bool {
    fn keys(value: &Value) -> usize {
        match value {
            Value::Object(fields) => fields.values().map(|value| 1 + keys(value)).sum(),
            Value::Array(items) => items.iter().map(keys).sum(),
            _ => 0,
        }
    }
    let mut colons = 0;
    let mut is_in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_in_string = !is_in_string,
            b':' if !is_in_string => colons += 1,
            _ => {}
        }
    }
    colons != keys(parsed)
}

/// A record whose hash does not follow from the one before.
struct BrokenLink {
    seq: u64,
    record: Value,
    hash: String,
    previous: String,
}

#[derive(Default)]
pub struct Checker {
    /// The last record so far.
    pub end: Head,
    pub count: u64,
    pub has_ended: bool,
    pub answers: SignedAnswers,
    broken: Vec<BrokenLink>,
    faults: Vec<Fault>,
}

impl Checker {
    pub fn fault(&mut self, kind: Damage, seq: Option<u64>, detail: impl Into<String>) {
        if self.faults.len() < MAX_FAULTS {
            self.faults.push(Fault {
                kind,
                seq,
                detail: detail.into(),
            });
        }
    }

    fn span(first: u64, last: u64) -> String {
        if first == last {
            format!("event {first} is")
        } else {
            format!("events {first} to {last} are")
        }
    }

    /// Records come in the order of their `seq`.
    pub fn add(&mut self, seq: u64, record: Value) {
        self.add_hashed_by(seq, record, link);
    }

    /// For a record that is not all there, so that `link` cannot hash it.
    pub fn add_hashed_by(
        &mut self,
        seq: u64,
        mut record: Value,
        link: impl FnOnce(&str, &mut Value) -> String,
    ) {
        let [_, hash] = ["seal", "hash"].map(|name| record.as_object_mut()?.remove(name));
        let hash = hash
            .as_ref()
            .and_then(Value::as_str)
            .unwrap_or_default()
            .to_owned();
        let before = std::mem::replace(
            &mut self.end,
            Head {
                seq,
                hash: hash.clone(),
                signature: String::new(),
            },
        );
        self.count += 1;
        self.has_ended |= record["kind"] == "end";
        if let Some(fault) = self.answers.add(&record) {
            self.fault(
                Damage::Signature,
                Some(seq),
                format!("event {seq} is an answer, and {fault}"),
            );
        }
        if seq <= before.seq {
            self.fault(
                Damage::Added,
                Some(seq),
                format!("event {seq} is there twice"),
            );
        } else if seq > before.seq + 1 {
            self.fault(
                Damage::Dropped,
                Some(before.seq + 1),
                format!("{} missing", Self::span(before.seq + 1, seq - 1)),
            );
        } else if link(&before.hash, &mut record) != hash && self.broken.len() < MAX_FAULTS {
            self.broken.push(BrokenLink {
                seq,
                record,
                hash,
                previous: before.hash,
            });
        }
    }

    /// The place at which a loose record's hash does hold.
    fn true_place(&self, broken: &BrokenLink) -> Option<u64> {
        let tried = &self.broken;
        if tried.len() > MAX_TRIED || !broken.record.is_object() {
            return None;
        }
        let mut record = broken.record.clone();

        let mut places = tried.iter().map(|other| other.seq);
        places.find(|seq| {
            record["seq"] = (*seq).into();
            tried
                .iter()
                .flat_map(|other| [&other.hash, &other.previous])
                .any(|previous| link(previous, &mut record) == broken.hash)
        })
    }

    /// `head` is what was signed, if the signature holds.
    pub fn finish(mut self, head: Option<&Head>) -> Vec<Fault> {
        let places: Vec<_> = self
            .broken
            .iter()
            .map(|broken| (broken.seq, self.true_place(broken)))
            .collect();
        for (seq, place) in places {
            match place {
                None => self.fault(
                    Damage::Edited,
                    Some(seq),
                    format!("event {seq} is not as it was recorded"),
                ),
                Some(place) if place != seq => self.fault(
                    Damage::Reordered,
                    Some(seq),
                    format!("event {seq} was recorded as event {place}"),
                ),
                // It is whole, and only its neighbour has moved.
                Some(_) => {}
            }
        }
        let end = self.end.clone();
        let is_sound = self.faults.is_empty();
        match head {
            Some(head) if head.seq > end.seq => self.fault(
                Damage::CutOff,
                Some(end.seq + 1),
                format!("{} cut off", Self::span(end.seq + 1, head.seq)),
            ),
            Some(head) if head.seq < end.seq => self.fault(
                Damage::Added,
                Some(head.seq + 1),
                format!("{} not signed", Self::span(head.seq + 1, end.seq)),
            ),
            Some(head) if is_sound && (head.hash != end.hash || !self.broken.is_empty()) => self.fault(
                Damage::Edited,
                None,
                "events were changed and hashed anew: the chain does not end at the signed head",
            ),
            _ => {}
        }
        self.faults
    }
}

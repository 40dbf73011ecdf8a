//! Takes the real values of credentials out of a reply, however it is cut into pieces.

use hyper::header::{HeaderMap, HeaderValue};
use memchr::memmem;

use crate::event::secrets::MIN_SECRET;

#[derive(Clone, Default)]
pub struct Scrubber {
    /// Each secret, and what takes its place.
    pairs: Vec<(Vec<u8>, Vec<u8>)>,
    /// The end of what came so far, where that could be the start of a secret.
    tail: Vec<u8>,
    /// How much of the tail has been passed on.
    passed: usize,
    /// A tail is held back from this length on. A shorter one is passed on at once.
    hold_from: usize,
}

impl Scrubber {
    pub fn add(&mut self, secret: &str, replacement: &str) {
        if !secret.is_empty()
            && !self
                .pairs
                .iter()
                .any(|(known, _)| known == secret.as_bytes())
        {
            self.pairs.push((secret.into(), replacement.into()));
        }
    }

    /// Adapts this to WebSocket frames. A frame states its length, so a replacement must keep that.
    /// The next frame may be long in coming, so a short tail is not held back.
    pub fn for_frames(mut self) -> Self {
        for (secret, replacement) in &mut self.pairs {
            *replacement = vec![b'*'; secret.len()];
        }
        Self {
            hold_from: MIN_SECRET,
            ..self
        }
    }

    /// Returns the bytes that can be passed on now.
    pub fn feed(&mut self, piece: &[u8]) -> Vec<u8> {
        let text = [&self.tail, piece].concat();
        let (mut scrubbed, done) = self.replace_secrets(&text);
        let tail_start = self.unfinished_secret(&text, done);
        self.tail = text[tail_start..].into();
        let passed_before = self.passed;
        self.passed = if self.tail.len() < self.hold_from {
            self.tail.len()
        } else {
            passed_before.saturating_sub(tail_start)
        };
        scrubbed.extend(&text[done..tail_start + self.passed]);
        scrubbed.split_off(passed_before)
    }

    /// Returns `text` up to the end of its last secret with each one replaced, and where that end
    /// is.
    fn replace_secrets(&self, text: &[u8]) -> (Vec<u8>, usize) {
        let mut found: Vec<_> = self
            .pairs
            .iter()
            .flat_map(|pair| memmem::find_iter(text, &pair.0).map(move |at| (at, pair)))
            .collect();
        found.sort_by_key(|(at, (secret, _))| (*at, std::cmp::Reverse(secret.len())));
        let mut scrubbed = Vec::with_capacity(text.len());
        let mut done = 0;
        for (at, (secret, replacement)) in found {
            if at >= done {
                scrubbed.extend(&text[done..at]);
                scrubbed.extend(replacement);
                done = at + secret.len();
            }
        }
        (scrubbed, done)
    }

    /// The first place, not before `from`, where the rest of `text` is the start of a secret. Else
    /// its end.
    fn unfinished_secret(&self, text: &[u8], from: usize) -> usize {
        let secrets = || self.pairs.iter().map(|(secret, _)| secret);
        let longest = secrets().map(Vec::len).max().unwrap_or(0);
        let earliest = from.max(text.len().saturating_sub(longest));
        (earliest..text.len())
            .find(|at| secrets().any(|secret| secret.starts_with(&text[*at..])))
            .unwrap_or(text.len())
    }

    /// Returns what was held back, once the reply has ended.
    pub fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.tail).split_off(std::mem::take(&mut self.passed))
    }

    pub fn whole(&self, text: &[u8]) -> Vec<u8> {
        let mut fresh = Self {
            pairs: self.pairs.clone(),
            ..Self::default()
        };
        [fresh.feed(text), fresh.finish()].concat()
    }

    pub fn headers(&self, headers: &mut HeaderMap) {
        for value in headers.values_mut() {
            *value = HeaderValue::from_bytes(&self.whole(value.as_bytes()))
                .unwrap_or(HeaderValue::from_static(""));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_found_wherever_the_pieces_end() {
        let secret = "abab-secret-1";
        let mut scrubber = Scrubber::default();
        scrubber.add(secret, "stand-in");
        let text = format!("ab{secret}{secret} abab-sec {secret}ab");
        for size in 1..text.len() {
            let scrub = |mut scrubber: Scrubber| {
                let pieces: Vec<_> = text
                    .as_bytes()
                    .chunks(size)
                    .flat_map(|piece| scrubber.feed(piece))
                    .collect();
                String::from_utf8([pieces, scrubber.finish()].concat()).unwrap()
            };
            assert_eq!(scrub(scrubber.clone()), text.replace(secret, "stand-in"));
            let framed = scrub(scrubber.clone().for_frames());
            assert!(
                framed.len() == text.len()
                    && !framed.contains("ret-1")
                    && framed.contains(" abab-sec "),
                "{framed}"
            );
        }
        assert_eq!(
            scrubber.for_frames().feed(b"a frame that ends in ab"),
            b"a frame that ends in ab"
        );
    }
}

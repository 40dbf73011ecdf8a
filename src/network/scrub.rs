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
    /// A shorter tail is passed on at once.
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

    /// For WebSocket frames, which state their lengths, and after which nothing more may come for long.
    pub fn for_frames(mut self) -> Self {
        for (secret, replacement) in &mut self.pairs {
            *replacement = vec![b'*'; secret.len()];
        }
        Self {
            hold_from: MIN_SECRET,
            ..self
        }
    }

    pub fn feed(&mut self, piece: &[u8]) -> Vec<u8> {
        let text = [&self.tail, piece].concat();
        let mut scrubbed = Vec::with_capacity(text.len());
        let mut done = 0;
        let mut found: Vec<_> = self
            .pairs
            .iter()
            .flat_map(|pair| memmem::find_iter(&text, &pair.0).map(move |at| (at, pair)))
            .collect();
        found.sort_by_key(|(at, (secret, _))| (*at, std::cmp::Reverse(secret.len())));
        for (at, (secret, replacement)) in found {
            if at >= done {
                scrubbed.extend([&text[done..at], replacement].concat());
                done = at + secret.len();
            }
        }
        let longest = self
            .pairs
            .iter()
            .map(|(secret, _)| secret.len())
            .max()
            .unwrap_or(0);
        let may_start = |at: &usize| {
            self.pairs
                .iter()
                .any(|(secret, _)| secret.starts_with(&text[*at..]))
        };
        let start = (done.max(text.len().saturating_sub(longest))..text.len())
            .find(may_start)
            .unwrap_or(text.len());
        self.tail = text[start..].into();
        let before = self.passed;
        self.passed = if self.tail.len() < self.hold_from {
            self.tail.len()
        } else {
            before.saturating_sub(start)
        };
        scrubbed.extend(&text[done..start + self.passed]);
        scrubbed.split_off(before)
    }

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

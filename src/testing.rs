//! What the property tests share: their seed, damaged input, and streams that arrive in pieces.

use std::io::{self, Read};
use std::pin::Pin;
use std::task::{Context, Poll};

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed};
use tokio::io::{AsyncRead, ReadBuf};

/// The same `cases` on every run, unless `CHITON_TEST_SEED` or `CHITON_TEST_CASES` asks for others.
pub fn config(cases: u32) -> Config {
    let number =
        |name, default| std::env::var(name).map_or(default, |value| value.parse().unwrap());
    Config {
        cases: number("CHITON_TEST_CASES", cases),
        rng_seed: RngSeed::Fixed(number("CHITON_TEST_SEED", 1).into()),
        failure_persistence: None,
        ..Config::default()
    }
}

/// Well-formed input, half of the time with a few bytes changed, added or removed, or its end cut
/// off.
pub fn damaged(input: impl Strategy<Value = Vec<u8>>) -> impl Strategy<Value = Vec<u8>> {
    let edits = prop::collection::vec((0..4, any::<Index>(), any::<u8>()), 1..4);
    (input, prop::option::of(edits)).prop_map(|(mut bytes, edits)| {
        for (kind, place, byte) in edits.unwrap_or_default() {
            if bytes.is_empty() {
                break;
            }
            let at = place.index(bytes.len());
            match kind {
                0 => bytes[at] = byte,
                1 => bytes.insert(at, byte),
                2 => _ = bytes.remove(at),
                _ => bytes.truncate(at),
            }
        }
        bytes
    })
}

/// The lengths for `chunks`.
pub fn chunk_lengths() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(prop_oneof![1..4_usize, 1..300_usize], 1..6)
}

/// Cuts `bytes` into chunks of these lengths, which repeat. None may be 0.
pub fn chunks<'a>(mut bytes: &'a [u8], lengths: &[usize]) -> Vec<&'a [u8]> {
    let mut chunks = Vec::new();
    for length in lengths.iter().cycle() {
        if bytes.is_empty() {
            break;
        }
        let (chunk, rest) = bytes.split_at(bytes.len().min(*length));
        chunks.push(chunk);
        bytes = rest;
    }
    chunks
}

/// A stream that gives at most one chunk for each read.
pub struct ChunkedStream<'a> {
    /// The next one is last.
    chunks: Vec<&'a [u8]>,
}

impl<'a> ChunkedStream<'a> {
    pub fn new(bytes: &'a [u8], lengths: &[usize]) -> Self {
        let mut chunks = chunks(bytes, lengths);
        chunks.reverse();
        Self { chunks }
    }

    pub fn unread(&self) -> usize {
        self.chunks.iter().map(|chunk| chunk.len()).sum()
    }
}

impl Read for ChunkedStream<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut chunk = self.chunks.pop().unwrap_or_default();
        let length = chunk.read(buffer)?;
        if !chunk.is_empty() {
            self.chunks.push(chunk);
        }
        Ok(length)
    }
}

impl AsyncRead for ChunkedStream<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let length = self.read(buffer.initialize_unfilled())?;
        buffer.advance(length);
        Poll::Ready(Ok(()))
    }
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_time().build().unwrap().block_on(work)
}

//! What one frame of a pack holds: a hash, a kind, a size and zstd bytes.
//!
//! The size is that of the bytes once they are decompressed, as a 32-bit little-endian number.

use std::io;
use std::sync::Mutex;

use zstd::bulk::{Compressor, Decompressor};

use crate::sync::lock;
use crate::timeline::frames;

/// A BLAKE3 hash.
pub type Key = [u8; KEY_BYTES];
pub const KEY_BYTES: usize = 32;
/// Of one record, decompressed. A list of this size names two million chunks.
pub const MAX_BYTES: usize = 64 << 20;
const HEADER_BYTES: usize = KEY_BYTES + 1 + 4;
const LEVEL: i32 = 1;
/// Each thread that is at work has a compressor or a decompressor of its own. This many of each are kept.
const MAX_IDLE_CODERS: usize = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The content itself: a small file, or a chunk of a large one.
    Bytes = 0,
    /// The hashes of the content's chunks, in order.
    List = 1,
}

/// A whole frame whose checksum is right.
pub struct Record {
    pub key: Key,
    pub kind: Kind,
    size: usize,
    payload: Vec<u8>,
}

impl Record {
    pub fn parse(payload: Vec<u8>) -> Option<Self> {
        let (key, rest) = payload.split_first_chunk()?;
        let (kind, rest) = rest.split_first()?;
        let kind = match kind {
            0 => Kind::Bytes,
            1 => Kind::List,
            _ => return None,
        };
        let size = u32::from_le_bytes(*rest.first_chunk()?) as usize;
        if size > MAX_BYTES {
            return None;
        }
        Some(Self {
            key: *key,
            kind,
            size,
            payload,
        })
    }

    pub fn frame_bytes(&self) -> u32 {
        (frames::HEADER_BYTES + self.payload.len()) as u32
    }

    pub fn to_frame(&self) -> Vec<u8> {
        let mut frame = Vec::with_capacity(self.frame_bytes() as usize);
        frames::push(&mut frame, |buffer| buffer.extend(&self.payload));
        frame
    }
}

/// Keeps zstd's contexts for reuse: making one takes longer than compressing a small file.
#[derive(Default)]
pub struct Codec {
    compressors: Mutex<Vec<Compressor<'static>>>,
    decompressors: Mutex<Vec<Decompressor<'static>>>,
}

impl Codec {
    /// `bytes` must not pass `MAX_BYTES`.
    pub fn encode(&self, key: &Key, kind: Kind, bytes: &[u8]) -> io::Result<Record> {
        let idle = lock(&self.compressors).pop();
        let mut compressor = idle.map_or_else(|| Compressor::new(LEVEL), Ok)?;
        let compressed = compressor.compress(bytes)?;
        give_back(&self.compressors, compressor);
        let size = (bytes.len() as u32).to_le_bytes();
        Ok(Record {
            key: *key,
            kind,
            size: bytes.len(),
            payload: [&key[..], &[kind as u8], &size, &compressed].concat(),
        })
    }

    pub fn decode(&self, record: &Record) -> io::Result<Vec<u8>> {
        let idle = lock(&self.decompressors).pop();
        let mut decompressor = idle.map_or_else(Decompressor::new, Ok)?;
        let bytes = decompressor.decompress(&record.payload[HEADER_BYTES..], record.size)?;
        give_back(&self.decompressors, decompressor);
        Ok(bytes)
    }

    /// The chunks that a record of `Kind::List` names.
    pub fn decode_list(&self, record: &Record) -> io::Result<Vec<Key>> {
        Ok(self.decode(record)?.as_chunks().0.to_vec())
    }
}

fn give_back<T>(pool: &Mutex<Vec<T>>, coder: T) {
    let mut idle = lock(pool);
    if idle.len() < MAX_IDLE_CODERS {
        idle.push(coder);
    }
}

//! Cuts large content at places that its bytes choose, so that an edit changes only the chunks around it.

use std::io::{self, Read};

use fastcdc::v2020::FastCDC;

use super::record::{KEY_BYTES, Key, MAX_BYTES};
use super::sparse::is_zero;
use crate::event::ContentId;

const MIN_CHUNK: usize = 16 << 10;
const USUAL_CHUNK: usize = 64 << 10;
const MAX_CHUNK: usize = 256 << 10;
/// This much of the content is in memory at a time.
const WINDOW: usize = 4 * MAX_CHUNK;
const MAX_CHUNKS: usize = MAX_BYTES / KEY_BYTES;

/// Hands each chunk to `take`, unless it repeats the one before, and returns the list of all.
pub fn cut(
    mut content: impl Read,
    mut take: impl FnMut(&Key, &[u8]) -> io::Result<()>,
) -> io::Result<(ContentId, Vec<Key>)> {
    let mut whole = blake3::Hasher::new();
    let mut list: Vec<Key> = Vec::new();
    let mut window = Vec::with_capacity(WINDOW);
    let mut key_of_zeros = None;
    let mut is_at_end = false;
    while !is_at_end {
        let wanted = WINDOW - window.len();
        let mut next = content.by_ref().take(wanted as u64);
        is_at_end = next.read_to_end(&mut window)? < wanted;
        let mut rest = &window[..];
        while rest.len() >= MAX_CHUNK || is_at_end && !rest.is_empty() {
            let hash = |chunk: &[u8]| Key::from(blake3::hash(chunk));
            // A sparse file is mostly this one chunk.
            let (chunk, key) = match rest.get(..MAX_CHUNK).filter(|chunk| is_zero(chunk)) {
                Some(zeros) => (zeros, *key_of_zeros.get_or_insert_with(|| hash(zeros))),
                None => {
                    let chunk = &rest[..first_cut(rest)];
                    (chunk, hash(chunk))
                }
            };
            if list.len() == MAX_CHUNKS {
                return Err(io::ErrorKind::FileTooLarge.into());
            }
            if list.last() != Some(&key) {
                take(&key, chunk)?;
            }
            list.push(key);
            rest = &rest[chunk.len()..];
        }
        let done = window.len() - rest.len();
        whole.update(&window[..done]);
        window.drain(..done);
    }
    let id = ContentId {
        blob: whole.finalize().into(),
        size: whole.count(),
    };
    Ok((id, list))
}

fn first_cut(bytes: &[u8]) -> usize {
    let first = FastCDC::new(bytes, MIN_CHUNK, USUAL_CHUNK, MAX_CHUNK).next();
    first.map_or(bytes.len(), |chunk| chunk.length)
}

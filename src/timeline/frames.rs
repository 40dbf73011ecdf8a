//! The framing of the store's append-only files: a length, a checksum, and that many bytes.
//!
//! Both numbers are 32-bit and little-endian. The checksum is the CRC-32 of the length and the bytes, so
//! the zeros that a power cut can leave are no frame.

use std::io::{self, Read};

pub const HEADER_BYTES: usize = 8;
/// A reader takes a larger length for damage.
pub const MAX_PAYLOAD_BYTES: usize = 256 << 20;

fn checksum(length: [u8; 4], payload: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&length);
    hasher.update(payload);
    hasher.finalize().to_le_bytes()
}

/// Adds a frame to `buffer`. `fill` appends its payload, which must not pass `MAX_PAYLOAD_BYTES`.
pub fn push(buffer: &mut Vec<u8>, fill: impl FnOnce(&mut Vec<u8>)) {
    let start = buffer.len();
    buffer.extend([0; HEADER_BYTES]);
    fill(buffer);
    let (header, payload) = buffer[start..].split_at_mut(HEADER_BYTES);
    let length = (payload.len() as u32).to_le_bytes();
    header[..4].copy_from_slice(&length);
    header[4..].copy_from_slice(&checksum(length, payload));
}

/// The payload of the next frame. None at the end, and at a frame that is torn or damaged.
pub fn read(source: &mut impl Read) -> io::Result<Option<Vec<u8>>> {
    let mut header = [[0; 4]; 2];
    match source.read_exact(header.as_flattened_mut()) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
        result => result?,
    }
    let [length, expected] = header;
    let size = u32::from_le_bytes(length) as usize;
    if size > MAX_PAYLOAD_BYTES {
        return Ok(None);
    }
    // The length is not yet checked, so it does not size the buffer.
    let mut payload = Vec::with_capacity(size.min(1 << 20));
    source.take(size as u64).read_to_end(&mut payload)?;
    let is_whole = payload.len() == size && checksum(length, &payload) == expected;
    Ok(is_whole.then_some(payload))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_all(mut bytes: &[u8]) -> Vec<Vec<u8>> {
        std::iter::from_fn(|| read(&mut bytes).unwrap()).collect()
    }

    #[test]
    fn a_cut_or_a_changed_byte_ends_the_file_at_that_frame() {
        let payloads = [&b"first"[..], b"", b"the last one"];
        let mut file = Vec::new();
        let mut ends = Vec::new();
        for payload in payloads {
            push(&mut file, |buffer| buffer.extend(payload));
            ends.push(file.len());
        }
        assert_eq!(read_all(&file), payloads);
        for at in 0..file.len() {
            let whole = ends.iter().filter(|end| **end <= at).count();
            assert_eq!(read_all(&file[..at]), payloads[..whole], "cut at {at}");
            let mut changed = file.clone();
            changed[at] ^= 0x10;
            assert_eq!(read_all(&changed), payloads[..whole], "changed at {at}");
        }
        assert!(read_all(&[0; 64]).is_empty());
    }
}

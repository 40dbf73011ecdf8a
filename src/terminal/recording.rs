//! The agent's output over time, as one zstd stream of frames. It holds no input.
//!
//! A frame is the time in Unix milliseconds (8 bytes), a kind (1), a length (4) and that many bytes.
//! Numbers are little-endian. Kind 0 is output; kind 1 is a new size, as columns (2) and rows (2).

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::Size;
use crate::error::{Context, Result};

/// Of output before compression. Recording stops there, and the session goes on.
const MAX_BYTES: u64 = 512 << 20;
const MAX_FRAME_BYTES: u32 = 1 << 20;
const FLUSH_EVERY: Duration = Duration::from_millis(500);

#[derive(Debug, PartialEq)]
pub enum Frame {
    Output(Vec<u8>),
    Resize(Size),
}

pub struct Recorder {
    encoder: io::Result<zstd::Encoder<'static, File>>,
    written: u64,
    unflushed_since: Option<Instant>,
}

impl Recorder {
    pub fn create(path: &Path, size: Size) -> Result<Self> {
        let encoder = File::create(path).and_then(|file| zstd::Encoder::new(file, 1));
        let encoder = encoder.context(format_args!("cannot create {}", path.display()))?;
        let mut recorder = Self { encoder: Ok(encoder), written: 0, unflushed_since: None };
        recorder.add(&Frame::Resize(size));
        Ok(recorder)
    }

    fn write(&mut self, step: impl FnOnce(&mut zstd::Encoder<'static, File>) -> io::Result<()>) {
        if let Ok(Err(error)) = self.encoder.as_mut().map(step) {
            self.encoder = Err(error);
        }
    }

    pub fn add(&mut self, frame: &Frame) {
        let (kind, bytes) = match frame {
            Frame::Output(bytes) => (0, &bytes[..]),
            Frame::Resize(size) => (1, &[size.columns.to_le_bytes(), size.rows.to_le_bytes()].concat()[..]),
        };
        self.written += bytes.len() as u64;
        let is_full = self.written > MAX_BYTES;
        self.unflushed_since.get_or_insert_with(Instant::now);
        self.write(|encoder| {
            if is_full {
                return encoder
                    .flush()
                    .and(Err(io::Error::other(format!("it reached {} MiB", MAX_BYTES >> 20))));
            }
            let time = Timestamp::now().as_millisecond().to_le_bytes();
            [&time[..], &[kind], &(bytes.len() as u32).to_le_bytes(), bytes]
                .iter()
                .try_for_each(|part| encoder.write_all(part))
        });
    }

    pub fn flush_if_due(&mut self) -> bool {
        if self.unflushed_since.take_if(|since| since.elapsed() >= FLUSH_EVERY).is_some() {
            self.write(|encoder| encoder.flush());
        }
        self.unflushed_since.is_some()
    }

    pub fn finish(&mut self) -> Result<()> {
        self.write(zstd::Encoder::do_finish);
        self.encoder.as_ref().map(drop).context("the recording of the screen is incomplete")
    }
}

/// The frames of a recording, up to where it ends or was cut off. None if there is no recording.
pub fn frames(path: &Path) -> Option<impl Iterator<Item = (Timestamp, Frame)> + use<>> {
    fn take<const N: usize>(stream: &mut impl Read) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        stream.read_exact(&mut bytes).ok().map(|()| bytes)
    }
    let mut stream = zstd::Decoder::new(File::open(path).ok()?).ok()?;
    let next = move || {
        let time = Timestamp::from_millisecond(i64::from_le_bytes(take(&mut stream)?)).ok()?;
        let [kind] = take(&mut stream)?;
        let length =
            Some(u32::from_le_bytes(take(&mut stream)?)).filter(|length| *length <= MAX_FRAME_BYTES)?;
        let mut bytes = vec![0; length as usize];
        stream.read_exact(&mut bytes).ok()?;
        match (kind, &bytes[..]) {
            (0, _) => Some((time, Frame::Output(bytes))),
            (1, &[a, b, c, d]) => {
                Some((time, Frame::Resize(Size::new(u16::from_le_bytes([a, b]), u16::from_le_bytes([c, d])))))
            }
            _ => None,
        }
    };
    Some(std::iter::from_fn(next).fuse())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_recording_that_was_cut_off_plays_up_to_its_last_flush() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut recorder = Recorder::create(file.path(), Size::new(80, 24)).unwrap();
        recorder.add(&Frame::Output(b"kept".into()));
        recorder.write(|encoder| encoder.flush());
        recorder.add(&Frame::Output(b"lost".into()));
        let played: Vec<_> = frames(file.path()).unwrap().map(|(_, frame)| frame).collect();
        assert_eq!(played, [Frame::Resize(Size::new(80, 24)), Frame::Output(b"kept".into())]);
    }
}

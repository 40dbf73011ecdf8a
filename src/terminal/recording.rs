//! The agent's screen over time. It holds pictures, so no input, and nothing that a terminal would obey.
//!
//! The file is a row of reels. Each is the time of its first frame in Unix milliseconds (8 bytes), its
//! length (8; 0 for one that was never closed), and a zstd stream of `Frame`s as lines of JSON. Numbers are
//! little-endian. The first frame of a reel has every row, so any moment is found by reading one reel.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Size;
use super::masking::Masker;
use super::picture::{Cursor, Picture, Row};
use crate::error::{Context, Result};

/// Of the file. Recording stops there, and the session goes on.
const MAX_BYTES: u64 = 256 << 20;
/// A reel is closed at this length before compression.
const REEL_BYTES: usize = 1 << 20;
const MAX_REEL_BYTES: u64 = 256 << 20;
const HEAD_BYTES: u64 = 16;

#[derive(Debug, Serialize, Deserialize)]
pub struct Frame {
    #[serde(with = "jiff::fmt::serde::timestamp::millisecond::required")]
    pub time: Timestamp,
    pub size: Size,
    pub cursor: Cursor,
    /// The lines that left the top of the screen since the frame before.
    pub scrolled: Vec<Row>,
    /// The rows that changed, by number.
    pub rows: Vec<(usize, Row)>,
}

impl Picture {
    pub fn apply(&mut self, frame: &Frame) {
        self.size = Size::new(frame.size.columns, frame.size.rows);
        self.cursor = frame.cursor;
        self.rows.resize(self.size.rows.into(), Row::default());
        for (number, row) in &frame.rows {
            if let Some(old) = self.rows.get_mut(*number) {
                old.clone_from(row);
            }
        }
    }
}

struct Reel {
    encoder: zstd::Encoder<'static, File>,
    start: u64,
    written: usize,
}

pub struct Recorder {
    file: File,
    reel: Option<Reel>,
    last: Option<Picture>,
    masker: Masker,
}

impl Recorder {
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::create(path).context(format_args!("cannot create {}", path.display()))?;
        Ok(Self {
            file,
            reel: None,
            last: None,
            masker: Masker::default(),
        })
    }

    pub fn add(
        &mut self,
        time: Timestamp,
        mut picture: Picture,
        mut scrolled: Vec<Row>,
    ) -> io::Result<()> {
        self.masker.mask(
            scrolled.iter_mut().chain(&mut picture.rows).collect(),
            picture.size.columns,
        );
        if self.last.as_ref() == Some(&picture) && scrolled.is_empty() {
            return Ok(());
        }
        let known = self
            .last
            .as_ref()
            .filter(|_| self.reel.is_some())
            .map_or(&[][..], |last| &last.rows);
        let rows = picture
            .rows
            .iter()
            .enumerate()
            .filter(|(number, row)| known.get(*number) != Some(row));
        let rows = rows.map(|(number, row)| (number, row.clone())).collect();
        let mut line = serde_json::to_vec(&Frame {
            time,
            size: picture.size,
            cursor: picture.cursor,
            scrolled,
            rows,
        })?;
        line.push(b'\n');
        let mut reel = self.reel.take().map_or_else(|| self.begin_reel(time), Ok)?;
        reel.encoder.write_all(&line)?;
        reel.written += line.len();
        let is_full = reel.written >= REEL_BYTES;
        self.reel = Some(reel);
        self.last = Some(picture);
        if is_full { self.close_reel() } else { Ok(()) }
    }

    fn begin_reel(&mut self, time: Timestamp) -> io::Result<Reel> {
        let start = self.file.stream_position()?;
        if start >= MAX_BYTES {
            return Err(io::Error::other(format!(
                "it reached {} MiB",
                MAX_BYTES >> 20
            )));
        }
        self.file
            .write_all([time.as_millisecond().to_le_bytes(), [0; 8]].as_flattened())?;
        Ok(Reel {
            encoder: zstd::Encoder::new(self.file.try_clone()?, 3)?,
            start,
            written: 0,
        })
    }

    /// Makes what was recorded so far readable.
    pub fn flush(&mut self) -> io::Result<()> {
        self.reel
            .iter_mut()
            .try_for_each(|reel| reel.encoder.flush())
    }

    pub fn close_reel(&mut self) -> io::Result<()> {
        let Some(Reel { encoder, start, .. }) = self.reel.take() else {
            return Ok(());
        };
        let length = encoder.finish()?.stream_position()? - start - HEAD_BYTES;
        self.file.write_all_at(&length.to_le_bytes(), start + 8)
    }
}

/// A recording, up to where it ends or was cut off.
pub struct Recording {
    file: File,
    /// The time and place of each reel.
    reels: Vec<(Timestamp, u64)>,
    /// The reel that was last read, by number.
    loaded: (usize, Vec<Frame>),
}

impl Recording {
    /// None if the session had no screen.
    pub fn open(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        let mut reels = Vec::new();
        let mut next = Some(0);
        let mut head = [[0; 8]; 2];
        while let Some(start) =
            next.filter(|start| file.read_exact_at(head.as_flattened_mut(), *start).is_ok())
        {
            let length = Some(u64::from_le_bytes(head[1])).filter(|length| *length > 0);
            reels.extend(
                Timestamp::from_millisecond(i64::from_le_bytes(head[0]))
                    .map(|time| (time, start + HEAD_BYTES)),
            );
            next = length.and_then(|length| length.checked_add(start + HEAD_BYTES));
        }
        Some(Self {
            file,
            reels,
            loaded: (usize::MAX, Vec::new()),
        })
    }

    fn read(&self, reel: usize) -> Option<Vec<Frame>> {
        (&self.file)
            .seek(SeekFrom::Start(self.reels.get(reel)?.1))
            .ok()?;
        let stream = zstd::Decoder::new(&self.file)
            .ok()?
            .single_frame()
            .take(MAX_REEL_BYTES);
        Some(
            BufReader::new(stream)
                .lines()
                .map_while(|line| serde_json::from_str(&line.ok()?).ok())
                .collect(),
        )
    }

    /// Loads the reel that holds `time`, and says how many of its frames have passed by then.
    fn seek(&mut self, time: Timestamp) -> usize {
        let reel = self
            .reels
            .partition_point(|(start, _)| *start <= time)
            .saturating_sub(1);
        if self.loaded.0 != reel {
            self.loaded = (reel, self.read(reel).unwrap_or_default());
        }
        self.loaded.1.partition_point(|frame| frame.time <= time)
    }

    pub fn picture_at(&mut self, time: Timestamp) -> Picture {
        let passed = self.seek(time);
        let frames = &self.loaded.1;
        let mut picture = Picture::blank(frames.first().map_or(Size::new(80, 24), |first| {
            Size::new(first.size.columns, first.size.rows)
        }));
        for frame in &frames[..passed] {
            picture.apply(frame);
        }
        picture
    }

    pub fn next_change(&mut self, time: Timestamp) -> Option<Timestamp> {
        let passed = self.seek(time);
        let (reel, frames) = &self.loaded;
        frames
            .get(passed)
            .map(|frame| frame.time)
            .or(self.reels.get(reel + 1).map(|(start, _)| *start))
    }

    pub fn end(&mut self) -> Option<Timestamp> {
        self.seek(Timestamp::MAX);
        self.loaded.1.last().map(|frame| frame.time)
    }

    pub fn frames(&self) -> impl Iterator<Item = Frame> {
        (0..self.reels.len())
            .filter_map(|reel| self.read(reel))
            .flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::terminal::emulator::tests::emulator;

    fn at(milliseconds: i64) -> Timestamp {
        Timestamp::from_millisecond(milliseconds).unwrap()
    }

    #[test]
    fn every_moment_is_found_again_also_in_a_recording_that_was_cut_off() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut recorder = Recorder::create(file.path()).unwrap();
        let mut emulator = emulator(100, 30);
        let mut pictures = Vec::new();
        for step in 0..1000 {
            emulator.feed(
                format!(
                    "\x1b[3{}m{step:90}{}",
                    step % 8,
                    ["\r\n", "\r"][step as usize % 2]
                )
                .as_bytes(),
            );
            pictures.push(emulator.picture());
            recorder
                .add(at(step * 10), emulator.picture(), emulator.take_scrolled())
                .unwrap();
        }
        recorder.flush().unwrap();
        let mut recording = Recording::open(file.path()).unwrap();
        assert!(recording.reels.len() > 1);
        for step in (0..1000).step_by(37).chain([999, 3, 0]) {
            assert_eq!(
                recording.picture_at(at(step * 10 + 5)),
                pictures[step as usize]
            );
        }
        assert_eq!(
            (recording.end(), recording.frames().count()),
            (Some(at(9990)), 1000)
        );
    }
}

//! The agent's screen over time. A recording holds only pictures: no input, and no escape codes.
//!
//! The file is a series of segments. Each has, with numbers in little-endian order:
//!
//! - the time of its first frame, in Unix milliseconds (8 bytes);
//! - the length of the rest (8 bytes), or 0 if the segment was never closed;
//! - a zstd stream of `Frame`s, as lines of JSON.
//!
//! The first frame of a segment has every row, so any moment is found by reading one segment.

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

/// Recording stops at this size, and the session goes on.
const MAX_FILE_BYTES: u64 = 256 << 20;
/// A segment is closed at this length before compression.
const SEGMENT_BYTES: usize = 1 << 20;
/// No more than this is read from a segment, after decompression.
const MAX_SEGMENT_BYTES: u64 = 256 << 20;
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

impl Frame {
    /// None for a damaged line. The recorder writes no control characters, and a terminal would
    /// obey them.
    fn parse(line: &str) -> Option<Self> {
        let frame: Self = serde_json::from_str(line).ok()?;
        let changed = frame.rows.iter().map(|(_, row)| row);
        let is_damaged = changed.chain(&frame.scrolled).any(Row::has_controls);
        (!is_damaged).then_some(frame)
    }
}

impl Picture {
    pub fn apply(&mut self, frame: &Frame) {
        self.size = Size::new(frame.size.columns, frame.size.rows);
        self.cursor = Cursor {
            column: frame.cursor.column.min(self.size.columns - 1),
            row: frame.cursor.row.min(self.size.rows - 1),
            shown: frame.cursor.shown,
        };
        self.rows.resize(self.size.rows.into(), Row::default());
        for (number, row) in &frame.rows {
            if let Some(old) = self.rows.get_mut(*number) {
                old.clone_from(row);
            }
        }
    }
}

struct Segment {
    encoder: zstd::Encoder<'static, File>,
    start: u64,
    written: usize,
}

pub struct Recorder {
    file: File,
    segment: Option<Segment>,
    last: Option<Picture>,
    masker: Masker,
}

impl Recorder {
    pub fn create(path: &Path) -> Result<Self> {
        let file = File::create(path).context(format_args!("cannot create {}", path.display()))?;
        Ok(Self {
            file,
            segment: None,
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
        let rows = self.rows_to_store(&picture);
        let mut line = serde_json::to_vec(&Frame {
            time,
            size: picture.size,
            cursor: picture.cursor,
            scrolled,
            rows,
        })?;
        line.push(b'\n');
        let mut segment = match self.segment.take() {
            Some(open) => open,
            None => self.begin_segment(time)?,
        };
        segment.encoder.write_all(&line)?;
        segment.written += line.len();
        let is_full = segment.written >= SEGMENT_BYTES;
        self.segment = Some(segment);
        self.last = Some(picture);
        if is_full {
            self.close_segment()?;
        }
        Ok(())
    }

    /// The rows that changed since the last frame, or all of them at the start of a segment.
    fn rows_to_store(&self, picture: &Picture) -> Vec<(usize, Row)> {
        let stored = match &self.last {
            Some(last) if self.segment.is_some() => &last.rows[..],
            _ => &[],
        };
        let numbered = picture.rows.iter().enumerate();
        numbered
            .filter(|(number, row)| stored.get(*number) != Some(row))
            .map(|(number, row)| (number, row.clone()))
            .collect()
    }

    fn begin_segment(&mut self, time: Timestamp) -> io::Result<Segment> {
        let start = self.file.stream_position()?;
        if start >= MAX_FILE_BYTES {
            return Err(io::Error::other(format!(
                "it reached {} MiB",
                MAX_FILE_BYTES >> 20
            )));
        }
        self.file
            .write_all([time.as_millisecond().to_le_bytes(), [0; 8]].as_flattened())?;
        Ok(Segment {
            encoder: zstd::Encoder::new(self.file.try_clone()?, 3)?,
            start,
            written: 0,
        })
    }

    /// Makes what was recorded so far readable.
    pub fn flush(&mut self) -> io::Result<()> {
        if let Some(segment) = &mut self.segment {
            segment.encoder.flush()?;
        }
        Ok(())
    }

    pub fn close_segment(&mut self) -> io::Result<()> {
        let Some(Segment { encoder, start, .. }) = self.segment.take() else {
            return Ok(());
        };
        let length = encoder.finish()?.stream_position()? - start - HEAD_BYTES;
        self.file.write_all_at(&length.to_le_bytes(), start + 8)
    }
}

/// A recording, up to where it ends or was cut off.
pub struct Recording {
    file: File,
    /// For each segment, the time of its first frame and the offset of its zstd stream.
    segments: Vec<(Timestamp, u64)>,
    /// The segment that was last read, by number.
    loaded: (usize, Vec<Frame>),
}

impl Recording {
    /// None if the session had no screen.
    pub fn open(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        let mut recording = Self {
            segments: find_segments(&file),
            file,
            loaded: (usize::MAX, Vec::new()),
        };
        // A crash can leave a last segment with no whole frame. The recording ends before that one.
        if recording.end().is_none() {
            recording.segments.pop();
        }
        Some(recording)
    }

    /// The frames of a segment, up to the first that is damaged.
    fn read(&self, segment: usize) -> Option<Vec<Frame>> {
        let (_, offset) = *self.segments.get(segment)?;
        let mut file = &self.file;
        file.seek(SeekFrom::Start(offset)).ok()?;
        let stream = zstd::Decoder::new(file).ok()?.single_frame();
        let lines = BufReader::new(stream.take(MAX_SEGMENT_BYTES)).lines();
        Some(lines.map_while(|line| Frame::parse(&line.ok()?)).collect())
    }

    /// Loads the segment that holds `time`, and says how many of its frames have passed by then.
    fn seek(&mut self, time: Timestamp) -> usize {
        let segment = self
            .segments
            .partition_point(|(start, _)| *start <= time)
            .saturating_sub(1);
        if self.loaded.0 != segment {
            self.loaded = (segment, self.read(segment).unwrap_or_default());
        }
        self.loaded.1.partition_point(|frame| frame.time <= time)
    }

    pub fn picture_at(&mut self, time: Timestamp) -> Picture {
        let passed = self.seek(time);
        let frames = &self.loaded.1;
        let size = match frames.first() {
            Some(first) => Size::new(first.size.columns, first.size.rows),
            None => Size::new(80, 24),
        };
        let mut picture = Picture::blank(size);
        for frame in &frames[..passed] {
            picture.apply(frame);
        }
        picture
    }

    pub fn next_change(&mut self, time: Timestamp) -> Option<Timestamp> {
        let passed = self.seek(time);
        let (segment, frames) = &self.loaded;
        let next = match frames.get(passed) {
            Some(frame) => frame.time,
            None => self.segments.get(segment + 1)?.0,
        };
        // The times in a damaged file may be out of order.
        (next > time).then_some(next)
    }

    pub fn end(&mut self) -> Option<Timestamp> {
        self.seek(Timestamp::MAX);
        self.loaded.1.last().map(|frame| frame.time)
    }

    pub fn frames(&self) -> impl Iterator<Item = Frame> {
        (0..self.segments.len())
            .filter_map(|segment| self.read(segment))
            .flatten()
    }
}

/// Follows the lengths in the segments' heads through the file.
fn find_segments(file: &File) -> Vec<(Timestamp, u64)> {
    let mut segments = Vec::new();
    let mut start = 0;
    let mut head = [[0; 8]; 2];
    while file.read_exact_at(head.as_flattened_mut(), start).is_ok() {
        let offset = start + HEAD_BYTES;
        if let Ok(time) = Timestamp::from_millisecond(i64::from_le_bytes(head[0])) {
            segments.push((time, offset));
        }
        let length = u64::from_le_bytes(head[1]);
        match offset.checked_add(length) {
            Some(next) if length > 0 => start = next,
            _ => break,
        }
    }
    segments
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;
    use proptest::sample::{Index, select};
    use serde_json::json;

    use super::*;
    use crate::terminal::emulator::tests::emulator;
    use crate::testing::{config, damaged};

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
        assert!(recording.segments.len() > 1);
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

    fn open(bytes: &[u8]) -> Recording {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        Recording::open(file.path()).unwrap()
    }

    pub fn segment(time: i64, lines: &[u8]) -> Vec<u8> {
        let stream = zstd::bulk::compress(lines, 1).unwrap();
        let head = [time.to_le_bytes(), (stream.len() as u64).to_le_bytes()];
        [head.as_flattened(), &stream].concat()
    }

    fn check_rows(rows: &[Row]) {
        for (text, look) in rows.iter().flat_map(|row| &row.0) {
            let link = look.link.as_deref().unwrap_or_default();
            assert!(!text.contains(char::is_control) && !link.contains(char::is_control));
        }
    }

    pub fn check(bytes: &[u8]) {
        let mut recording = open(bytes);
        assert!(recording.segments.len() <= bytes.len() / HEAD_BYTES as usize);
        let mut times = vec![Timestamp::MIN, Timestamp::MAX];
        for frame in recording.frames() {
            check_rows(&frame.scrolled);
            times.push(frame.time);
        }
        for time in times.into_iter().take(20) {
            let Picture { size, rows, cursor } = recording.picture_at(time);
            assert_eq!(size, Size::new(size.columns, size.rows));
            assert_eq!(rows.len(), usize::from(size.rows));
            assert!(cursor.column < size.columns && cursor.row < size.rows);
            check_rows(&rows);
            // Playing it must move forward.
            assert!(recording.next_change(time).is_none_or(|next| next > time));
        }
    }

    /// A frame's line, with values that the recorder would never write among the usual ones.
    fn line() -> impl Strategy<Value = String> {
        let number = || select(&[0, 1, 2, 24, 80, 65535][..]);
        let text = || select(&["a", "a", "a", "日e\u{301}", "", "", "", "\x1b[2J"][..]);
        let row = || (text(), text()).prop_map(|(text, link)| json!([[text, {"link": link}]]));
        (
            0..50,
            [number(), number(), number(), number(), number()],
            row(),
            row(),
        )
            .prop_map(
                |(time, [columns, rows, column, row, changed], scrolled, content)| {
                    let frame = json!({
                        "time": time,
                        "size": {"columns": columns, "rows": rows},
                        "cursor": {"column": column, "row": row, "shown": true},
                        "scrolled": [scrolled],
                        "rows": [[changed, content]],
                    });
                    format!("{frame}\n")
                },
            )
    }

    fn file() -> impl Strategy<Value = Vec<u8>> {
        let lines = prop::collection::vec(line(), 0..4).prop_map(|all| all.concat().into_bytes());
        let segment = (0..50_i64, damaged(lines)).prop_map(|(time, lines)| segment(time, &lines));
        prop::collection::vec(segment, 1..4).prop_map(|segments| segments.concat())
    }

    proptest! {
        #![proptest_config(config(200))]

        #[test]
        fn any_file_gives_pictures_within_the_limits_and_no_escape_codes(bytes in damaged(file())) {
            check(&bytes);
        }

        #[test]
        fn a_recording_that_is_cut_anywhere_ends_on_its_last_whole_frame(
            closes in prop::collection::vec(any::<bool>(), 1..6),
            cut in any::<Index>(),
        ) {
            let file = tempfile::NamedTempFile::new().unwrap();
            let mut recorder = Recorder::create(file.path()).unwrap();
            let mut emulator = emulator(10, 2);
            let mut pictures = Vec::new();
            for (step, closes) in (0..).zip(closes) {
                emulator.feed(format!("step {step}\r\n").as_bytes());
                pictures.push((at(step), emulator.picture()));
                recorder.add(at(step), emulator.picture(), Vec::new()).unwrap();
                recorder.flush().unwrap();
                if closes {
                    recorder.close_segment().unwrap();
                }
            }
            let bytes = std::fs::read(&file).unwrap();
            let mut recording = open(&bytes[..cut.index(bytes.len() + 1)]);
            if let Some((time, picture)) = pictures[..recording.frames().count()].last() {
                prop_assert_eq!(recording.end(), Some(*time));
                prop_assert_eq!(&recording.picture_at(Timestamp::MAX), picture);
            }
        }
    }
}

//! Sorts any number of changes by path, with a bounded number in memory. The rest wait in a file with no name.

use std::cell::RefCell;
use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::net::{net, own_net};
use crate::error::{Context, Result};
use crate::event::Change;
use crate::progress::Progress;
use crate::timeline::{Blobs, Store};

/// About 8 MB.
const MAX_IN_MEMORY: usize = 32_768;

/// A change, and its place among those of its path.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Step(u64, Change);

impl Ord for Step {
    fn cmp(&self, other: &Self) -> Ordering {
        (&self.1.path, self.0).cmp(&(&other.1.path, other.0))
    }
}

impl PartialOrd for Step {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

pub struct ByPath {
    folder: PathBuf,
    limit: usize,
    count: u64,
    in_memory: Vec<Step>,
    file: Option<File>,
    /// Each is a sorted stretch of the file, with one step on each line.
    batches: Vec<Range<u64>>,
    failure: RefCell<Option<io::Error>>,
}

impl ByPath {
    /// `fill` hands over the changes, each with a number that orders those of one path.
    pub fn collect(
        store: &Store,
        fill: impl FnOnce(&mut dyn FnMut(u64, Change)) -> Result<()>,
    ) -> Result<Self> {
        Self::collect_in(store.run_folder(), MAX_IN_MEMORY, fill)
    }

    fn collect_in(
        folder: PathBuf,
        limit: usize,
        fill: impl FnOnce(&mut dyn FnMut(u64, Change)) -> Result<()>,
    ) -> Result<Self> {
        let mut sorted = Self {
            folder,
            limit,
            count: 0,
            in_memory: Vec::new(),
            file: None,
            batches: Vec::new(),
            failure: RefCell::default(),
        };
        fill(&mut |place, change| sorted.push(Step(place, change)))?;
        sorted.in_memory.sort_unstable();
        Ok(sorted)
    }

    fn push(&mut self, step: Step) {
        self.in_memory.push(step);
        self.count += 1;
        if self.in_memory.len() >= self.limit && self.write_batch().is_err() {
            // On a full disk, `log` and `diff` must still work.
            self.limit = usize::MAX;
        }
    }

    fn write_batch(&mut self) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(&self.folder)?),
        };
        self.in_memory.sort_unstable();
        let mut out = BufWriter::with_capacity(64 << 10, file);
        let start = out.stream_position()?;
        for step in &self.in_memory {
            serde_json::to_writer(&mut out, step)?;
            out.write_all(b"\n")?;
        }
        out.flush()?;
        self.batches.push(start..out.stream_position()?);
        self.in_memory.clear();
        Ok(())
    }

    /// One change for each path, from its first state to its last.
    pub fn net<'a>(&'a self, progress: Progress<'a>) -> impl Iterator<Item = Change> {
        self.paths(progress).flat_map(|steps| net(&steps))
    }

    /// The same, but without the user's edits in between.
    pub fn own_net<'a>(
        &'a self,
        blobs: &'a Blobs,
        progress: Progress<'a>,
    ) -> impl Iterator<Item = Change> {
        self.paths(progress)
            .flat_map(|steps| own_net(&steps, blobs))
    }

    /// Fails if one of the iterators has left changes out, because the file could not be read.
    pub fn finish(self) -> Result<()> {
        let failure = self.failure.into_inner();
        failure
            .map_or(Ok(()), Err)
            .context("cannot read back the sorted changes")
    }

    /// The changes of each path, in order.
    fn paths<'a>(&'a self, progress: Progress<'a>) -> impl Iterator<Item = Vec<Change>> {
        let mut steps = self.merged().peekable();
        let mut done = 0;
        std::iter::from_fn(move || {
            let mut own = vec![steps.next()?];
            while let Some(step) = steps.next_if(|step| step.path == own[0].path) {
                own.push(step);
            }
            done += own.len() as u64;
            progress.report("going through the changes", done, self.count);
            Some(own)
        })
    }

    fn merged(&self) -> impl Iterator<Item = Change> {
        let mut sources: Vec<Box<dyn Iterator<Item = Step>>> = Vec::new();
        sources.push(Box::new(self.in_memory.iter().cloned()));
        if let Some(file) = &self.file {
            for batch in &self.batches {
                sources.push(Box::new(self.read_batch(file, batch.clone())));
            }
        }
        let mut heads = BinaryHeap::new();
        for (index, source) in sources.iter_mut().enumerate() {
            heads.extend(source.next().map(|step| Reverse((step, index))));
        }
        std::iter::from_fn(move || {
            let Reverse((Step(_, change), index)) = heads.pop()?;
            heads.extend(sources[index].next().map(|step| Reverse((step, index))));
            Some(change)
        })
    }

    fn read_batch<'a>(&'a self, file: &'a File, rest: Range<u64>) -> impl Iterator<Item = Step> {
        let lines = BufReader::new(Stretch { file, rest }).lines();
        lines.map_while(|line| {
            let step = line.and_then(|line| Ok(serde_json::from_str(&line)?));
            step.map_err(|error| self.failure.replace(Some(error))).ok()
        })
    }
}

/// A part of a file that others are reading too.
struct Stretch<'a> {
    file: &'a File,
    rest: Range<u64>,
}

impl Read for Stretch<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.rest.end - self.rest.start).min(buffer.len() as u64) as usize;
        let read = self.file.read_at(&mut buffer[..wanted], self.rest.start)?;
        self.rest.start += read as u64;
        Ok(read)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::FileState;

    #[test]
    fn the_net_is_the_same_with_a_file_and_with_no_room_for_one() {
        let changes: Vec<_> = (0..200_u32)
            .map(|n| Change {
                path: ["/a/b", "/a.b", "/a\nb", "/a", "/é", "/z", "/0"][n as usize * 3 % 7].into(),
                before: FileState::Folder { mode: n },
                after: FileState::Folder { mode: n + 1 },
            })
            .collect();
        let folder = tempfile::tempdir().unwrap();
        for (folder, batches) in [(folder.path().into(), 12), (folder.path().join("gone"), 0)] {
            let fill = |push: &mut dyn FnMut(u64, Change)| {
                for (place, change) in changes.iter().enumerate().rev() {
                    push(place as u64, change.clone());
                }
                Ok(())
            };
            let sorted = ByPath::collect_in(folder, 16, fill).unwrap();
            assert_eq!(sorted.batches.len(), batches);
            for _ in 0..2 {
                assert_eq!(
                    sorted.net(Progress::NONE).collect::<Vec<_>>(),
                    net(&changes)
                );
            }
            sorted.finish().unwrap();
        }
    }
}

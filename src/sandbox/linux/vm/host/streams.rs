//! The helper's streams, which it sees as files. Each is one end of a socket pair, whose other end has a thread.

use std::collections::HashMap;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::io::{Errno, Result};

/// The number of their folder. Those of the streams are higher, and those of files lower.
pub const FOLDER: u64 = 1 << 62;
/// Each has a read open, which takes a place in the machine's queue.
const MAX_STREAMS: usize = 512;

#[derive(Default)]
pub struct Streams {
    open: HashMap<u64, Arc<UnixStream>>,
    made: u64,
}

pub fn is_stream(node: u64) -> bool {
    node > FOLDER
}

impl Streams {
    /// Returns its number, and the far end.
    pub fn open(&mut self) -> std::io::Result<(u64, UnixStream)> {
        if self.open.len() == MAX_STREAMS {
            return Err(Errno::NFILE.into());
        }
        let (near, far) = UnixStream::pair()?;
        self.made += 1;
        self.open.insert(FOLDER + self.made, near.into());
        Ok((FOLDER + self.made, far))
    }

    pub fn get(&self, number: u64) -> Result<Arc<UnixStream>> {
        self.open.get(&number).cloned().ok_or(Errno::BADF)
    }

    pub fn close(&mut self, number: u64) {
        if let Some(stream) = self.open.remove(&number) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    pub fn close_all(&mut self) {
        for number in self.open.keys().copied().collect::<Vec<_>>() {
            self.close(number);
        }
    }
}

//! Blocks of zeros, which need no room on a disk.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

const BLOCK: usize = 4096;
static ZEROS: [u8; BLOCK] = [0; BLOCK];

pub fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(BLOCK).all(|part| *part == ZEROS[..part.len()])
}

pub fn size_without_holes(bytes: &[u8]) -> u64 {
    let blocks = bytes.chunks(BLOCK).filter(|block| !is_zero(block));
    blocks.map(|block| block.len() as u64).sum()
}

/// Fills an empty file, and leaves a hole for each block of zeros.
pub struct SparseWriter<'a> {
    file: &'a File,
    position: u64,
    /// The file's length so far.
    written: u64,
}

impl<'a> SparseWriter<'a> {
    pub fn new(file: &'a File) -> Self {
        Self {
            file,
            position: 0,
            written: 0,
        }
    }
}

impl Write for SparseWriter<'_> {
    /// Takes one run of blocks: all zeros, or none.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let to_boundary = BLOCK - (self.position % BLOCK as u64) as usize;
        let (first, rest) = bytes.split_at(to_boundary.min(bytes.len()));
        let is_hole = is_zero(first);
        let alike = rest
            .chunks(BLOCK)
            .take_while(|block| is_zero(block) == is_hole);
        let length = first.len() + alike.map(<[u8]>::len).sum::<usize>();
        if !is_hole {
            self.file.write_all_at(&bytes[..length], self.position)?;
            self.written = self.position + length as u64;
        }
        self.position += length as u64;
        Ok(length)
    }

    /// Adds the hole at the end, if there is one.
    fn flush(&mut self) -> io::Result<()> {
        if self.written < self.position {
            self.file.set_len(self.position)?;
            self.written = self.position;
        }
        Ok(())
    }
}

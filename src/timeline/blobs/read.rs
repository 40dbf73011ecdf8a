//! Reads content back, from wherever it is.

use std::fs::File;
use std::io::{self, Read, Write};

use super::loose::copy_hashed;
use super::record::{Key, Kind};
use super::sparse::SparseWriter;
use super::{Blobs, key_of, missing};
use crate::error::{Context, Result};
use crate::event::BlobId;

enum Source {
    Bytes(Vec<u8>),
    Chunks(Vec<Key>),
    Loose(Box<dyn Read>),
}

impl Blobs {
    /// A loose file comes before a list, as it may have been stored because a chunk is damaged.
    fn source(&self, key: &Key) -> io::Result<Source> {
        let codec = &self.packs.codec;
        let found = self.packs.with_tails(|| {
            let record = self.packs.read(key)?;
            if let Some(record) = &record
                && record.kind == Kind::Bytes
            {
                return Ok(Some(Source::Bytes(codec.decode(record)?)));
            }
            if let Some(content) = self.loose.open(key)? {
                return Ok(Some(Source::Loose(content)));
            }
            let list = record.map(|list| codec.decode_list(&list)).transpose()?;
            Ok(list.map(Source::Chunks))
        });
        found?.ok_or_else(missing)
    }

    fn chunk(&self, key: &Key) -> io::Result<Vec<u8>> {
        let record = self.packs.with_tails(|| self.packs.read(key))?;
        self.packs.codec.decode(&record.ok_or_else(missing)?)
    }

    /// The first bytes of a blob, not checked against its hash. Empty if it cannot be read.
    pub fn start(&self, id: &BlobId, length: u64) -> Vec<u8> {
        let read = || {
            let mut start = Vec::new();
            match self.source(&key_of(id)?)? {
                Source::Bytes(bytes) => start = bytes,
                Source::Loose(content) => drop(content.take(length).read_to_end(&mut start)?),
                Source::Chunks(chunks) => {
                    for chunk in &chunks {
                        if start.len() as u64 >= length {
                            break;
                        }
                        start.extend(self.chunk(chunk)?);
                    }
                }
            }
            start.truncate(length as usize);
            io::Result::Ok(start)
        };
        read().unwrap_or_default()
    }

    fn write_to(&self, id: &BlobId, mut target: impl Write) -> io::Result<()> {
        let found = match self.source(&key_of(id)?)? {
            Source::Bytes(bytes) => {
                target.write_all(&bytes)?;
                BlobId::of(&bytes)
            }
            Source::Loose(content) => copy_hashed(content, target)?.blob,
            Source::Chunks(chunks) => {
                let mut hasher = blake3::Hasher::new();
                for run in chunks.chunk_by(|a, b| a == b) {
                    let bytes = self.chunk(&run[0])?;
                    for _ in run {
                        hasher.update(&bytes);
                        target.write_all(&bytes)?;
                    }
                }
                hasher.finalize().into()
            }
        };
        if found != *id {
            return Err(io::Error::other("it is damaged"));
        }
        Ok(())
    }

    /// Writes a blob to `target`, and fails if it is not what its name says.
    pub fn copy(&self, id: &BlobId, target: impl Write) -> Result<()> {
        self.write_to(id, target).context(format_args!(
            "cannot get the saved content {} from {}",
            id.as_hex(),
            self.loose.folder.display()
        ))
    }

    /// The same for an empty file, which gets a hole for each block of zeros.
    pub fn copy_to_file(&self, id: &BlobId, file: &File) -> Result<()> {
        let mut target = SparseWriter::new(file);
        self.copy(id, &mut target)?;
        target.flush().context("cannot set the file's length")
    }

    pub fn get(&self, id: &BlobId) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.copy(id, &mut bytes)?;
        Ok(bytes)
    }
}

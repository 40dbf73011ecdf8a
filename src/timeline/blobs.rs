//! File content, compressed and named by its hash.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::PathBuf;

use crate::error::{Context, Result};
use crate::event::BlobId;

const CHUNK: usize = 256 << 10;
const LEVEL: i32 = 1;

pub struct Blobs {
    folder: PathBuf,
}

impl Blobs {
    pub(super) fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    fn path(&self, id: &BlobId) -> PathBuf {
        let (head, tail) = id.0.split_at_checked(2).unwrap_or_default();
        self.folder.join(head).join(tail)
    }

    /// Stores the first `limit` bytes of `content`. Returns their id and size.
    pub fn put(&self, mut content: impl Read + Seek, limit: u64) -> io::Result<(BlobId, u64)> {
        let (id, size) = copy_hashed(content.by_ref().take(limit), io::sink())?;
        if self.path(&id).exists() {
            return Ok((id, size));
        }
        // The file may have changed since, so the name comes from what this pass reads.
        content.rewind()?;
        let mut temp = tempfile::NamedTempFile::new_in(&self.folder)?;
        let mut encoder = zstd::Encoder::new(temp.as_file_mut(), LEVEL)?;
        encoder.set_parameter(zstd::zstd_safe::CParameter::WindowLog(size.max(1024).ilog2().min(19) + 1))?;
        let (id, size) = copy_hashed(content.take(limit), &mut encoder)?;
        encoder.finish()?;
        let path = self.path(&id);
        path.parent().map(std::fs::create_dir_all).transpose()?;
        temp.persist(path)?;
        Ok((id, size))
    }

    /// Writes a blob to `target`, and fails if it is not what its name says.
    pub fn copy(&self, id: &BlobId, target: impl Write) -> Result<()> {
        let path = self.path(id);
        let copy = || match copy_hashed(zstd::Decoder::new(File::open(&path)?)?, target)? {
            (found, _) if found == *id => Ok(()),
            _ => Err(io::Error::other("it is damaged")),
        };
        copy().context(format_args!("cannot get the saved content {}", path.display()))
    }

    pub fn get(&self, id: &BlobId) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.copy(id, &mut bytes).map(|()| bytes)
    }
}

fn copy_hashed(source: impl Read, mut target: impl Write) -> io::Result<(BlobId, u64)> {
    let mut source = io::BufReader::with_capacity(CHUNK, source);
    let mut hasher = blake3::Hasher::new();
    loop {
        let chunk = io::BufRead::fill_buf(&mut source)?;
        let length = chunk.len();
        if length == 0 {
            return Ok((BlobId(hasher.finalize().to_hex().to_string()), hasher.count()));
        }
        hasher.update(chunk);
        target.write_all(chunk)?;
        io::BufRead::consume(&mut source, length);
    }
}

//! The helper's end of a stream to the host.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::de::DeserializeOwned;

use crate::sandbox::bridge::copy_stream;
use crate::sandbox::linux::vm::wire::{self, Purpose, STREAMS_FOLDER};

/// It is read and written at offset 0, since the kernel lets only one thread at a time use a file's position.
pub struct Stream(File);

impl Stream {
    pub fn open(purpose: &Purpose) -> io::Result<Self> {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let name = format!("{STREAMS_FOLDER}/{}", OPENED.fetch_add(1, Relaxed));
        let stream = Self(File::create_new(name)?);
        wire::send(&stream, purpose)?;
        Ok(stream)
    }

    pub fn ask<T: DeserializeOwned>(purpose: &Purpose) -> io::Result<T> {
        wire::receive(&mut BufReader::new(Self::open(purpose)?))
    }

    pub fn end_writing(&self) {
        let _ = self.0.sync_data();
    }
}

/// Carries bytes both ways, until both have ended.
pub fn carry(mut from_host: BufReader<Stream>, socket: OwnedFd) -> io::Result<()> {
    // Reading, writing and hanging up are the same calls for each kind of socket.
    let socket = UnixStream::from(socket);
    let to_host = Stream(from_host.get_ref().0.try_clone()?);
    std::thread::scope(|scope| {
        std::thread::Builder::new().spawn_scoped(scope, || {
            copy_stream(&socket, &to_host);
            to_host.end_writing();
        })?;
        copy_stream(&mut from_host, &socket);
        socket.shutdown(Shutdown::Write)
    })
}

impl Read for &Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(buffer, 0)
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&*self).read(buffer)
    }
}

impl Write for &Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write_at(bytes, 0)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

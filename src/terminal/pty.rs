//! The PTY that the agent runs on, and the two threads that serve it.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use portable_pty::{MasterPty, PtySize};

use super::recording::{Frame, Recorder};
use super::{Emulator, Size};
use crate::error::{Context, Error, Result};
use crate::sync::{Waker, lock};

/// How many reads of the user's input may wait for an agent that is not reading.
const INPUT_QUEUE: usize = 4096;

pub struct Terminal {
    master: Box<dyn MasterPty + Send>,
    /// Held until the agent is gone, so that the master never sees an early end of file.
    slave: Option<Box<dyn portable_pty::SlavePty + Send>>,
    pub device: PathBuf,
    emulator: Arc<Mutex<Emulator>>,
    recorder: Arc<Mutex<Recorder>>,
    input: SyncSender<Vec<u8>>,
    drained: Receiver<()>,
}

fn pty_size(size: Size) -> PtySize {
    PtySize { rows: size.rows, cols: size.columns, ..PtySize::default() }
}

impl Terminal {
    pub fn open(size: Size, recording: &Path, wake: Waker) -> Result<Self> {
        const STEP: &str = "cannot open a PTY";
        let pair = portable_pty::native_pty_system().openpty(pty_size(size)).context(STEP)?;
        let mut reader = pair.master.try_clone_reader().context(STEP)?;
        let mut writer = pair.master.take_writer().context(STEP)?;
        let (input, queued) = sync_channel::<Vec<u8>>(INPUT_QUEUE);
        let (reading, drained) = channel();
        let terminal = Self {
            device: pair.master.tty_name().ok_or_else(|| Error::new(STEP))?,
            master: pair.master,
            slave: Some(pair.slave),
            emulator: Arc::new(Mutex::new(Emulator::new(size))),
            recorder: Arc::new(Mutex::new(Recorder::create(recording, size)?)),
            input: input.clone(),
            drained,
        };
        std::thread::spawn(move || queued.iter().try_for_each(|bytes| writer.write_all(&bytes)));
        let (emulator, recorder) = (terminal.emulator.clone(), terminal.recorder.clone());
        std::thread::spawn(move || {
            let mut buffer = vec![0; 64 << 10];
            while let Ok(length @ 1..) = reader.read(&mut buffer) {
                let mut emulator = lock(&emulator);
                lock(&recorder).add(&Frame::Output(buffer[..length].to_vec()));
                let replies = emulator.feed(&buffer[..length]);
                drop(emulator);
                if !replies.is_empty() {
                    // An agent that asks and never reads loses its answers, and blocks nothing.
                    let _ = input.try_send(replies);
                }
                wake();
            }
            drop::<std::sync::mpsc::Sender<()>>(reading);
        });
        Ok(terminal)
    }

    pub fn emulator(&self) -> MutexGuard<'_, Emulator> {
        lock(&self.emulator)
    }

    /// False if the agent has stopped reading and the queue is full.
    pub fn send(&self, bytes: Vec<u8>) -> bool {
        bytes.is_empty() || self.input.try_send(bytes).is_ok()
    }

    pub fn resize(&self, size: Size) -> Result<()> {
        let mut emulator = self.emulator();
        if emulator.size() == size {
            return Ok(());
        }
        emulator.resize(size);
        lock(&self.recorder).add(&Frame::Resize(size));
        self.master.resize(pty_size(size)).context("cannot resize the PTY")
    }

    /// Makes what was recorded so far readable. True if there is more to write later.
    pub fn flush_recording(&self) -> bool {
        lock(&self.recorder).flush_if_due()
    }

    /// Reads what the agent wrote last, and closes the recording.
    pub fn finish(&mut self) -> Result<()> {
        self.slave = None;
        let _ = self.drained.recv_timeout(Duration::from_secs(2));
        self.emulator().end_sync();
        lock(&self.recorder).finish()
    }
}

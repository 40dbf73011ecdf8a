//! The PTY that the agent runs on, and the threads that write to it, read it and record it.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, channel, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use filedescriptor::FileDescriptor;
use portable_pty::{MasterPty, PtySize};
use rustix::event::PollFlags;

use super::input_queue::{InputQueue, when_ready};
use super::recording::Recorder;
use super::{Emulator, Outer, Size};
use crate::error::{Context, Error, Result};
use crate::sync::{Waker, lock};

/// Whoever else wants the emulator waits for at most this much output.
const BYTES_PER_TURN: usize = 512;
const FRAME_TIME: Duration = Duration::from_millis(50);
/// The user's screen comes first.
const FRAME_DELAY: Duration = Duration::from_millis(2);
const FLUSH_AFTER: Duration = Duration::from_secs(1);

/// A mutex alone would let the reader of a flood take it again and again.
struct Shared {
    queue: Mutex<()>,
    emulator: Mutex<Emulator>,
    master: Arc<OwnedFd>,
    input: Mutex<InputQueue>,
    outlet: Mutex<Outlet>,
    /// Whether input was sent, and no output has been read since.
    expects_echo: AtomicBool,
}

/// Whoever holds it reads the agent's output, which keeps that in order.
struct Outlet {
    buffer: Vec<u8>,
    /// To the recorder. None once the output has ended.
    changed: Option<SyncSender<()>>,
}

impl Shared {
    fn emulator(&self) -> MutexGuard<'_, Emulator> {
        let _next_in_line = lock(&self.queue);
        lock(&self.emulator)
    }

    /// Feeds the emulator with one read of output, and returns its length.
    fn pump(&self, Outlet { buffer, changed }: &mut Outlet) -> rustix::io::Result<usize> {
        let length = rustix::io::read(&self.master, &mut buffer[..])?;
        self.expects_echo.store(false, Relaxed);
        for piece in buffer[..length].chunks(BYTES_PER_TURN) {
            let replies = self.emulator().feed(piece);
            // An agent that asks and never reads loses its answers, and blocks nothing.
            if !replies.is_empty() {
                lock(&self.input).send(replies.into());
            }
        }
        for changed in changed.iter() {
            _ = changed.try_send(());
        }
        Ok(length)
    }
}

pub struct Terminal {
    master: Box<dyn MasterPty + Send>,
    /// Held until the agent is gone, so that the master never sees an early end of file.
    slave: Option<Box<dyn portable_pty::SlavePty + Send>>,
    pub device: PathBuf,
    shared: Arc<Shared>,
    recorded: Receiver<std::io::Result<()>>,
}

fn pty_size(size: Size, outer: &Outer) -> PtySize {
    let pixel_width = size.columns.saturating_mul(outer.cell.0);
    let pixel_height = size.rows.saturating_mul(outer.cell.1);
    PtySize {
        rows: size.rows,
        cols: size.columns,
        pixel_width,
        pixel_height,
    }
}

/// From here on, no call on the master blocks.
fn unblock(master: &dyn MasterPty) -> std::io::Result<OwnedFd> {
    let number = master.as_raw_fd().ok_or(std::io::ErrorKind::Unsupported)?;
    let copy = FileDescriptor::dup(&number).map_err(std::io::Error::other)?;
    rustix::io::ioctl_fionbio(&copy, true)?;
    copy.as_fd().try_clone_to_owned()
}

impl Terminal {
    pub fn open((size, outer): (Size, Outer), recording: &Path, wake: Waker) -> Result<Self> {
        const STEP: &str = "cannot open a PTY";
        let pair = portable_pty::native_pty_system()
            .openpty(pty_size(size, &outer))
            .context(STEP)?;
        let master = Arc::new(unblock(&*pair.master).context(STEP)?);
        let (changed, changes) = sync_channel(1);
        let (outcome, recorded) = channel();
        let shared = Arc::new(Shared {
            queue: Mutex::new(()),
            emulator: Mutex::new(Emulator::new(size, outer)),
            input: Mutex::new(InputQueue::new(master.clone())),
            outlet: Mutex::new(Outlet {
                buffer: vec![0; 64 << 10],
                changed: Some(changed),
            }),
            expects_echo: false.into(),
            master,
        });
        let terminal = Self {
            device: pair.master.tty_name().ok_or_else(|| Error::new(STEP))?,
            master: pair.master,
            slave: Some(pair.slave),
            shared: shared.clone(),
            recorded,
        };
        let recorder = Recorder::create(recording)?;
        let watched = shared.clone();
        std::thread::spawn(move || outcome.send(record(recorder, &watched, &changes)));
        std::thread::spawn(move || {
            let pump = || shared.pump(&mut lock(&shared.outlet));
            while let Ok(1..) = when_ready(&shared.master, PollFlags::IN, pump) {
                wake();
            }
            shared.emulator().end_update();
            lock(&shared.outlet).changed = None;
        });
        Ok(terminal)
    }

    pub fn emulator(&self) -> MutexGuard<'_, Emulator> {
        self.shared.emulator()
    }

    /// False if the agent has stopped reading and the queue is full.
    pub fn send(&self, bytes: Vec<u8>) -> bool {
        self.shared
            .expects_echo
            .fetch_or(!bytes.is_empty(), Relaxed);
        lock(&self.shared.input).send(bytes)
    }

    /// After a key, what becomes readable with its echo. To `take_echo` then is quicker than to be woken by the reader.
    pub fn echo_source(&self) -> Option<BorrowedFd<'_>> {
        self.shared
            .expects_echo
            .load(Relaxed)
            .then(|| self.shared.master.as_fd())
    }

    pub fn take_echo(&self) {
        self.shared.expects_echo.store(false, Relaxed);
        // Otherwise the reader has it, and wakes the screen.
        let _ = self
            .shared
            .outlet
            .try_lock()
            .map(|mut outlet| self.shared.pump(&mut outlet));
    }

    pub fn resize(&self, size: Size) -> Result<()> {
        let mut emulator = self.emulator();
        if emulator.size() == size {
            return Ok(());
        }
        emulator.resize(size);
        self.master
            .resize(pty_size(size, &emulator.outer))
            .context("cannot resize the PTY")
    }

    /// Reads what the agent wrote last, and closes the recording.
    pub fn finish(&mut self) -> Result<()> {
        const STEP: &str = "the recording of the screen is incomplete";
        self.slave = None;
        self.recorded
            .recv_timeout(Duration::from_secs(10))
            .context(STEP)?
            .context(STEP)
    }
}

/// Takes a frame after each change, but not too often, until the output ends.
fn record(mut recorder: Recorder, shared: &Shared, changes: &Receiver<()>) -> std::io::Result<()> {
    let mut next_frame = Some(Instant::now());
    let mut flush_at = None;
    let mut earliest = Instant::now();
    loop {
        let due = next_frame.into_iter().chain(flush_at).min();
        let heard = changes.recv_timeout(due.map_or(Duration::MAX, |due: Instant| {
            due.saturating_duration_since(Instant::now())
        }));
        let now = Instant::now();
        let has_ended = heard == Err(RecvTimeoutError::Disconnected);
        if heard.is_ok() {
            let soon = now + FRAME_DELAY;
            next_frame = Some(next_frame.map_or(soon, |due| due.min(soon)).max(earliest));
        }
        if next_frame.take_if(|due| *due <= now).is_some() || has_ended {
            let mut emulator = shared.emulator();
            let picture = emulator.picture();
            let scrolled = emulator.take_scrolled();
            next_frame = emulator.update_deadline();
            earliest = now + FRAME_TIME;
            drop(emulator);
            recorder.add(jiff::Timestamp::now(), picture, scrolled)?;
            flush_at.get_or_insert(now + FLUSH_AFTER);
        }
        if has_ended {
            return recorder.close_segment();
        }
        flush_at
            .take_if(|due| *due <= now)
            .map(|_| recorder.flush())
            .transpose()?;
    }
}

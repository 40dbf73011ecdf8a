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

/// The emulator is unlocked after this much output, so that the screen never waits long for it.
const BYTES_PER_TURN: usize = 512;
/// The shortest time between two frames of the recording.
const FRAME_TIME: Duration = Duration::from_millis(50);
/// A frame is taken this long after a change, so that the user's screen is drawn first.
const FRAME_DELAY: Duration = Duration::from_millis(2);
const FLUSH_AFTER: Duration = Duration::from_secs(1);

struct Shared {
    /// Held while waiting for `emulator`. Without it, the reader of a flood could take that lock
    /// again and again.
    next_in_line: Mutex<()>,
    emulator: Mutex<Emulator>,
    master: Arc<OwnedFd>,
    input: Mutex<InputQueue>,
    reader: Mutex<Reader>,
    /// Whether input was sent, and no output has been read since.
    expects_echo: AtomicBool,
}

/// Two threads may read the agent's output. Each locks this to do so, which keeps the output in
/// order.
struct Reader {
    buffer: Vec<u8>,
    /// Tells the recorder of a change. None once the output has ended.
    changed: Option<SyncSender<()>>,
}

impl Shared {
    fn emulator(&self) -> MutexGuard<'_, Emulator> {
        let _next_in_line = lock(&self.next_in_line);
        lock(&self.emulator)
    }

    /// Feeds the emulator with one read of output, and returns its length.
    fn read_output(&self, Reader { buffer, changed }: &mut Reader) -> rustix::io::Result<usize> {
        let length = rustix::io::read(&self.master, &mut buffer[..])?;
        self.expects_echo.store(false, Relaxed);
        for piece in buffer[..length].chunks(BYTES_PER_TURN) {
            let replies = self.emulator().feed(piece);
            // An agent that asks and never reads loses its answers, and blocks nothing.
            if !replies.is_empty() {
                lock(&self.input).send(replies.into());
            }
        }
        if let Some(changed) = changed {
            let _ = changed.try_send(());
        }
        Ok(length)
    }

    fn read_to_end(&self, wake: &Waker) {
        let read = || self.read_output(&mut lock(&self.reader));
        while let Ok(1..) = when_ready(&self.master, PollFlags::IN, read) {
            wake();
        }
        self.emulator().end_update();
        lock(&self.reader).changed = None;
    }
}

pub struct Terminal {
    master: Mutex<Box<dyn MasterPty + Send>>,
    /// Held until the agent is gone, so that the master never sees an early end of file.
    slave: Mutex<Option<Box<dyn portable_pty::SlavePty + Send>>>,
    pub device: PathBuf,
    shared: Arc<Shared>,
    recorded: Mutex<Receiver<std::io::Result<()>>>,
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

/// The flag is shared, so the original stops blocking too.
fn non_blocking_copy(master: &dyn MasterPty) -> std::io::Result<OwnedFd> {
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
        let master = Arc::new(non_blocking_copy(&*pair.master).context(STEP)?);
        let (changed, changes) = sync_channel(1);
        let (outcome, recorded) = channel();
        let shared = Arc::new(Shared {
            next_in_line: Mutex::new(()),
            emulator: Mutex::new(Emulator::new(size, outer)),
            input: Mutex::new(InputQueue::new(master.clone())),
            reader: Mutex::new(Reader {
                buffer: vec![0; 64 << 10],
                changed: Some(changed),
            }),
            expects_echo: false.into(),
            master,
        });
        let terminal = Self {
            device: pair.master.tty_name().ok_or_else(|| Error::new(STEP))?,
            master: pair.master.into(),
            slave: Some(pair.slave).into(),
            shared: shared.clone(),
            recorded: recorded.into(),
        };
        let recorder = Recorder::create(recording)?;
        let watched = shared.clone();
        std::thread::spawn(move || outcome.send(record(recorder, &watched, &changes)));
        std::thread::spawn(move || shared.read_to_end(&wake));
        Ok(terminal)
    }

    pub fn emulator(&self) -> MutexGuard<'_, Emulator> {
        self.shared.emulator()
    }

    /// False if the agent has stopped reading and the queue is full.
    pub fn send(&self, bytes: Vec<u8>) -> bool {
        if !bytes.is_empty() {
            self.shared.expects_echo.store(true, Relaxed);
        }
        lock(&self.shared.input).send(bytes)
    }

    /// After a key, the descriptor on which its echo will arrive. To poll that and call `take_echo`
    /// is quicker than to be woken by the reading thread.
    pub fn echo_source(&self) -> Option<BorrowedFd<'_>> {
        self.shared
            .expects_echo
            .load(Relaxed)
            .then(|| self.shared.master.as_fd())
    }

    pub fn take_echo(&self) {
        self.shared.expects_echo.store(false, Relaxed);
        // If the lock is taken, the reading thread has the echo, and wakes the screen.
        if let Ok(mut reader) = self.shared.reader.try_lock() {
            let _ = self.shared.read_output(&mut reader);
        }
    }

    pub fn resize(&self, size: Size) -> Result<()> {
        let mut emulator = self.emulator();
        if emulator.size() == size {
            return Ok(());
        }
        emulator.resize(size);
        lock(&self.master)
            .resize(pty_size(size, &emulator.outer))
            .context("cannot resize the PTY")
    }

    /// Reads what the agent wrote last, and closes the recording.
    pub fn finish(&self) -> Result<()> {
        const STEP: &str = "the recording of the screen is incomplete";
        *lock(&self.slave) = None;
        lock(&self.recorded)
            .recv_timeout(Duration::from_secs(10))
            .context(STEP)?
            .context(STEP)
    }
}

/// Takes a frame after each change, but not too often, until the output ends.
fn record(mut recorder: Recorder, shared: &Shared, changes: &Receiver<()>) -> std::io::Result<()> {
    let mut next_frame = Some(Instant::now());
    let mut flush_at: Option<Instant> = None;
    let mut earliest = Instant::now();
    loop {
        let due = next_frame.into_iter().chain(flush_at).min();
        let timeout = match due {
            Some(due) => due.saturating_duration_since(Instant::now()),
            None => Duration::MAX,
        };
        let change = changes.recv_timeout(timeout);
        let now = Instant::now();
        let has_ended = change == Err(RecvTimeoutError::Disconnected);
        if change.is_ok() {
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
        if flush_at.take_if(|due| *due <= now).is_some() {
            recorder.flush()?;
        }
    }
}

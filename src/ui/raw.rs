//! This process's own terminal: taken over, and always given back.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Context, Result};

/// Saves the title; turns on the alternate screen and bracketed paste, and wrapping off; pushes kitty flags.
const ENTER: &str = "\x1b[22;2t\x1b[?1049h\x1b[?2004h\x1b[?7l\x1b[>0u";
const LEAVE: &str = "\x1b[?2026l\x1b[<u\x1b[>4m\x1b[0 q\x1b[?1000;1002;1003;1006;1004;2004l\x1b]8;;\x1b\\\x1b[0m\
                     \x1b[?7h\x1b[?25h\x1b]7501;state=clear\x1b\\\x1b[?1049l\x1b[23;2t";

static TAKEN: AtomicBool = AtomicBool::new(false);

/// Not through `stdout()`, whose lock a panicking thread may hold.
fn write(codes: &str) {
    let _ = rustix::io::write(rustix::stdio::stdout(), codes.as_bytes());
}

/// Safe to call at any time, from any thread.
pub fn restore_terminal() {
    if TAKEN.swap(false, Ordering::SeqCst) {
        write(LEAVE);
        let _ = crossterm::terminal::disable_raw_mode();
    }
}

/// The terminal is in raw mode, and on its alternate screen, until this is dropped.
pub struct RawTerminal(());

impl RawTerminal {
    pub fn take() -> Result<Self> {
        crossterm::terminal::enable_raw_mode().context("cannot set up the terminal")?;
        TAKEN.store(true, Ordering::SeqCst);
        write(ENTER);
        Ok(Self(()))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        restore_terminal();
    }
}

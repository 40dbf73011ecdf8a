//! `CHITON_LOG=FILE`: what chiton itself does, for a bug report. It never goes to a terminal.

use std::fs::File;
use std::io::{IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::error::{Context, Error, Result};
use crate::event::redact;
use crate::event::text::visible;

const VARIABLE: &str = "CHITON_LOG";
/// Of one run. The rest is dropped.
const MAX_BYTES: usize = 256 << 20;

struct DebugLog {
    file: File,
    written: AtomicUsize,
}

impl log::Log for DebugLog {
    fn enabled(&self, about: &log::Metadata) -> bool {
        about.target().starts_with("chiton") && self.written.load(Relaxed) < MAX_BYTES
    }

    fn log(&self, record: &log::Record) {
        if self.enabled(record.metadata()) {
            let time = jiff::Timestamp::now();
            let module = record.target().trim_start_matches("chiton::");
            let line = format!(
                "{time:.6} {} {module}: {}\n",
                std::process::id(),
                visible(&redact(&record.args().to_string()))
            );
            self.written.fetch_add(line.len(), Relaxed);
            // A log that cannot be written must not stop a session.
            let _ = (&self.file).write_all(line.as_bytes());
        }
    }

    fn flush(&self) {}
}

pub fn start() -> Result<()> {
    let Some(path) = std::env::var_os(VARIABLE).filter(|path| !path.is_empty()) else {
        return Ok(());
    };
    let advice = |error: Error| {
        error.hint(format!(
            "set {VARIABLE} to a file that you can write, and watch it with `tail -f`"
        ))
    };
    let opened = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .custom_flags(libc::O_NOCTTY | libc::O_NONBLOCK)
        .open(&path);
    let file = opened
        .context(format_args!("cannot open the debug log {}", path.display()))
        .map_err(advice)?;
    if file.is_terminal() {
        return Err(advice(Error::new(format!(
            "{VARIABLE} is a terminal, where the log would draw over the screen"
        ))));
    }
    log::set_logger(Box::leak(Box::new(DebugLog {
        file,
        written: 0.into(),
    })))
    .context("cannot start the debug log")?;
    log::set_max_level(log::LevelFilter::Debug);
    Ok(())
}

//! Writing to the user. Text from an agent never reaches a terminal as escape codes.

use std::cell::RefCell;
use std::io::{ErrorKind, IsTerminal, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use rustix::fs::FileType;
use serde::Serialize;

use crate::error::{Context, Error, Result};
use crate::event::text::{is_hidden, visible};
use crate::progress::Watcher;

/// A reader that has had enough, as `head` has, is no failure.
pub fn write(bytes: &[u8]) -> Result<()> {
    let mut out = std::io::stdout().lock();
    match out.write_all(bytes).and_then(|()| out.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        Err(error) if error.kind() == ErrorKind::StorageFull => {
            Err(Error::new(format!("cannot write the output: {error}"))
                .hint("send it to a disk with room"))
        }
        result => result.context("cannot write the output"),
    }
}

pub fn lines(lines: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
    write(
        lines
            .into_iter()
            .map(|line| format!("{}\n", visible(line.as_ref())))
            .collect::<String>()
            .as_bytes(),
    )
}

pub fn json_lines(values: impl IntoIterator<Item = impl Serialize>) -> Result<()> {
    let mut out = Vec::new();
    for value in values {
        serde_json::to_writer(&mut out, &value).context("cannot write JSON")?;
        out.push(b'\n');
        if out.len() > 1 << 20 {
            write_json(&std::mem::take(&mut out))?;
        }
    }
    write_json(&out)
}

/// A piece of JSON text, which need not be a whole line.
pub fn json_text(json: &str) -> Result<()> {
    write_json(json.as_bytes())
}

/// JSON escapes only some of the characters that a terminal acts on. The value stays the same.
fn write_json(json: &[u8]) -> Result<()> {
    if json.iter().all(|byte| *byte <= b'~') {
        return write(json);
    }
    let mut safe = String::new();
    for c in String::from_utf8_lossy(json).chars() {
        if c > '~' && is_hidden(c) {
            safe.extend(
                c.encode_utf16(&mut [0; 2])
                    .iter()
                    .map(|unit| format!("\\u{unit:04x}")),
            );
        } else {
            safe.push(c);
        }
    }
    write(safe.as_bytes())
}

/// One line of chiton's own, on standard error. An indented line continues the one before.
pub fn say(line: &str) {
    let prefix = if line.starts_with(' ') {
        ""
    } else {
        "chiton: "
    };
    let _ = std::io::stderr().write_all(format!("{prefix}{}\n", visible(line)).as_bytes());
}

/// Returns the line that is typed, trimmed and in lower case.
pub fn ask(question: &str) -> Result<String> {
    let mut answer = String::new();
    write!(std::io::stderr(), "{} ", visible(question))
        .and_then(|()| std::io::stdin().read_line(&mut answer))
        .context("cannot ask")?;
    Ok(answer.trim().to_lowercase())
}

/// Asks a question that is answered with yes or no.
pub fn confirm(question: &str) -> Result<bool> {
    Ok(["y", "yes"].contains(&ask(&format!("{question} [y/N]"))?.as_str()))
}

/// A bar on a terminal, for work that turns out to take a while. It is erased at the end.
pub struct Progress {
    label: &'static str,
    next_frame: Instant,
    was_shown: bool,
}

impl Progress {
    pub fn new(label: &'static str) -> Self {
        Self {
            label,
            next_frame: Instant::now() + Duration::from_millis(300),
            was_shown: false,
        }
    }

    pub fn show(&mut self, done: u64, total: u64) {
        if Instant::now() >= self.next_frame {
            let percent = (done * 100 / total.max(1)).min(100) as usize;
            self.draw(&format!("[{:25}] {percent}%", "#".repeat(percent / 4)));
        }
    }

    fn draw(&mut self, state: &str) {
        self.next_frame = Instant::now() + Duration::from_millis(80);
        if std::io::stderr().is_terminal() {
            let line = format!("\rchiton: {} {state}\x1b[K", self.label);
            let _ = std::io::stderr().write_all(line.as_bytes());
            self.was_shown = true;
        }
    }

    fn erase(&mut self) {
        if std::mem::take(&mut self.was_shown) {
            let _ = write!(std::io::stderr(), "\r\x1b[K");
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.erase();
    }
}

/// One bar for all the stages of a command. A command that takes less than a second shows none.
pub struct Stages(RefCell<Option<Progress>>);

impl Default for Stages {
    fn default() -> Self {
        let mut bar = Progress::new("");
        bar.next_frame = Instant::now() + Duration::from_secs(1);
        Self(RefCell::new(Some(bar)))
    }
}

impl Watcher for Stages {
    fn show(&self, stage: &'static str, done: u64, total: u64) {
        if let Some(bar) = &mut *self.0.borrow_mut() {
            bar.label = stage;
            bar.show(done, total);
        }
    }
}

impl Stages {
    pub fn progress(&self) -> crate::progress::Progress<'_> {
        crate::progress::Progress::to(self)
    }

    /// Clears its line for other text. The next stage draws it again.
    pub fn erase(&self) {
        if let Some(bar) = &mut *self.0.borrow_mut() {
            bar.erase();
        }
    }

    /// From here on the bar is drawn only if the output goes to a file. A terminal or a pager shows the output itself.
    pub fn begin_output(&self) {
        let kind =
            rustix::fs::fstat(std::io::stdout()).map(|stat| FileType::from_raw_mode(stat.st_mode));
        if kind != Ok(FileType::RegularFile) {
            self.0.take();
        }
    }
}

/// Counts the seconds while another process does some work, and cannot say how far it is.
pub fn while_waiting<T>(label: &'static str, work: impl FnOnce() -> T) -> T {
    let (working, done) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let mut bar = Progress::new(label);
            let mut seconds = 0;
            while done.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
                seconds += 1;
                bar.draw(&format!("({seconds} s)"));
            }
        });
        let result = work();
        drop(working);
        result
    })
}

pub fn print_error(error: &Error) {
    log::debug!("failed: {error}");
    for line in error.lines() {
        say(&line);
    }
}

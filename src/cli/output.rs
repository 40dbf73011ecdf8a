//! Writing to the user. Text from an agent never reaches a terminal as escape codes.

use std::io::{ErrorKind, IsTerminal, Write};
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::error::{Context, Error, Result};
use crate::event::text::{is_hidden, visible};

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
            write_json(std::mem::take(&mut out))?;
        }
    }
    write_json(out)
}

/// JSON escapes only some of the characters that a terminal acts on. The value stays the same.
fn write_json(json: Vec<u8>) -> Result<()> {
    let mut safe = String::new();
    for c in String::from_utf8_lossy(&json).chars() {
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

/// Asks a question that is answered with yes or no.
pub fn confirm(question: &str) -> Result<bool> {
    let mut answer = String::new();
    write!(std::io::stderr(), "{question} [y/N] ")
        .and_then(|()| std::io::stdin().read_line(&mut answer))
        .context("cannot ask")?;
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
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
        if Instant::now() >= self.next_frame && std::io::stderr().is_terminal() {
            let percent = (done * 100 / total.max(1)).min(100) as usize;
            let _ = write!(
                std::io::stderr(),
                "\rchiton: {} [{:25}] {percent}%",
                self.label,
                "#".repeat(percent / 4)
            );
            self.next_frame = Instant::now() + Duration::from_millis(80);
            self.was_shown = true;
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.was_shown {
            let _ = write!(std::io::stderr(), "\r\x1b[K");
        }
    }
}

pub fn print_error(error: &Error) {
    log::debug!("failed: {error}");
    for line in error.lines() {
        say(&line);
    }
}

//! Reads a TOML file, and reports its faults by file, line and cause.

use std::io::Read;
use std::ops::Range;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use serde::de::DeserializeOwned;

use crate::error::{Context, Error, Result};
use crate::event::text::{suggestion, visible};

pub const MAX_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct Document {
    pub name: String,
    /// With no BOM, and `\n` for each line end.
    pub text: String,
}

/// The content of a regular file of at most `limit` bytes. Never waits on a FIFO.
pub fn read_small(path: &Path, limit: u64) -> std::io::Result<Vec<u8>> {
    let careful = OFlags::NONBLOCK | OFlags::NOCTTY;
    let file =
        crate::os::read_unnoticed(|flags| rustix::fs::open(path, flags | careful, Mode::empty()))?;
    read_opened(file, limit)
}

/// As `read_small`, for a file that is open.
pub fn read_opened(file: std::fs::File, limit: u64) -> std::io::Result<Vec<u8>> {
    if !file.metadata()?.is_file() {
        return Err(std::io::Error::other("not a regular file"));
    }
    let mut bytes = Vec::new();
    file.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        Err(std::io::Error::other(format!(
            "larger than the limit of {limit} bytes"
        )))
    } else {
        Ok(bytes)
    }
}

impl Document {
    pub fn embedded(name: &str, text: &str) -> Self {
        Self {
            name: format!("built-in {name}"),
            text: text.into(),
        }
    }

    pub fn is_embedded(&self) -> bool {
        self.name.starts_with("built-in ")
    }

    /// None if there is no such file.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let name = path.display().to_string();
        let bytes = match read_small(path, MAX_BYTES) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Ok(None),
            result => result.context(format_args!("cannot read {name}"))?,
        };
        let text = String::from_utf8(bytes).map_err(|error| {
            let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
            let line = valid.iter().filter(|byte| **byte == b'\n').count() + 1;
            Error::new(format!("{name}:{line}: the text is not UTF-8"))
                .hint("save the file as UTF-8")
        })?;
        Ok(Some(Self {
            name,
            text: text.trim_start_matches('\u{feff}').replace("\r\n", "\n"),
        }))
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        toml::from_str(&self.text).map_err(|error| {
            let fault = self.fault(error.span().unwrap_or_default(), error.message());
            // Serde quotes the unknown name first, then the known ones.
            let mut quoted = error.message().split('`').skip(1).step_by(2);
            let unknown = quoted
                .next()
                .filter(|_| error.message().starts_with("unknown"));
            match unknown.and_then(|name| suggestion(name, quoted)) {
                Some(known) => fault.hint(format!("did you mean `{known}`?")),
                None => fault.hint("correct that line and start again"),
            }
        })
    }

    pub fn fault(&self, span: Range<usize>, cause: &str) -> Error {
        let before = self.text.get(..span.start).unwrap_or_default();
        let number = before.matches('\n').count() + 1;
        let column = before
            .rsplit('\n')
            .next()
            .unwrap_or_default()
            .chars()
            .count();
        let line = self
            .text
            .lines()
            .nth(number - 1)
            .unwrap_or_default()
            .replace('\t', " ");
        let cause = format!(
            "{}:{number}:{}: {}",
            self.name,
            column + 1,
            visible(cause.trim_end())
        );
        Error {
            excerpt: vec![visible(&line).into(), format!("{:column$}^", "")],
            ..Error::new(cause)
        }
    }
}

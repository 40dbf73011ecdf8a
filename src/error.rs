//! The one error that users see: a cause, and what to do next.

use std::fmt::{self, Display};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Error {
    pub cause: String,
    /// The lines of a file that show the fault.
    #[serde(default)]
    pub excerpt: Vec<String>,
    pub hint: Option<String>,
    /// Set where the exit status is part of the interface (126, 127).
    pub status: Option<u8>,
}

impl Error {
    pub fn new(cause: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            excerpt: Vec::new(),
            hint: None,
            status: None,
        }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self {
            hint: Some(hint.into()),
            ..self
        }
    }

    /// Only these are lines. A line break within one, as a file's name may have, is not.
    pub fn lines(&self) -> Vec<String> {
        let excerpt = self.excerpt.iter().map(|line| format!("  | {line}"));
        let hint = self.hint.iter().map(|hint| format!("  hint: {hint}"));
        [self.cause.clone()]
            .into_iter()
            .chain(excerpt)
            .chain(hint)
            .collect()
    }

    pub fn status(self, status: u8) -> Self {
        Self {
            status: Some(status),
            ..self
        }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.lines().join("\n"))
    }
}

pub trait Context<T> {
    /// Names the step that failed, as in "cannot open the store".
    fn context(self, step: impl Display) -> Result<T>;
}

/// What to do about the system's errors, by their text. A step that knows better gives its own hint.
const ADVICE: [(&str, &str); 7] = [
    (
        "Permission denied",
        "check the owner and mode of that path and its folders",
    ),
    (
        "Read-only file system",
        "move it to a disk that can be written",
    ),
    ("No such file", "check that the path exists"),
    ("Not a directory", "check each part of that path"),
    ("Is a directory", "name a file"),
    (
        "No space left",
        "free some space; `chiton gc` deletes old sessions",
    ),
    (
        "Too many open files",
        "close other programs, or raise `ulimit -n`",
    ),
];

impl<T, E: Display> Context<T> for Result<T, E> {
    fn context(self, step: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.to_string();
            let hint = ADVICE
                .iter()
                .find(|(text, _)| error.contains(text))
                .map(|(_, advice)| (*advice).into());
            Error {
                hint,
                ..Error::new(format!("{step}: {error}"))
            }
        })
    }
}

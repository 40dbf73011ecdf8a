//! The one error that users see: a cause, and what to do next.

use std::fmt::{self, Display};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, serde::Serialize, serde::Deserialize)]
pub struct Error {
    pub cause: String,
    pub hint: Option<String>,
    /// Set where the exit status is part of the interface (126, 127).
    pub status: Option<u8>,
}

impl Error {
    pub fn new(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), hint: None, status: None }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    pub fn status(self, status: u8) -> Self {
        Self { status: Some(status), ..self }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.cause)?;
        self.hint.iter().try_for_each(|hint| write!(f, "\n  hint: {hint}"))
    }
}

pub trait Context<T> {
    /// Names the step that failed, as in "cannot open the store".
    fn context(self, step: impl Display) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn context(self, step: impl Display) -> Result<T> {
        self.map_err(|error| Error::new(format!("{step}: {error}")))
    }
}

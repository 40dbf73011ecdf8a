//! Sends long output through the user's pager.

use std::io::{IsTerminal, Write};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;

use super::output;
use crate::error::Result;
use crate::policy::find_program;

/// Standard output, or in a terminal the pager. Dropping it waits until the user leaves that.
pub struct Pager(Option<Child>);

impl Pager {
    pub fn start() -> Self {
        let chosen = std::env::var_os("PAGER");
        let command = chosen.or_else(|| find_program("less".as_ref()).ok().map(|_| "less".into()));
        let Some(command) =
            command.filter(|command| !command.is_empty() && std::io::stdout().is_terminal())
        else {
            return Self(None);
        };
        let mut shell = Command::new("/bin/sh");
        shell.arg("-c").arg(command).stdin(Stdio::piped());
        if std::env::var_os("LESS").is_none() {
            // Colours pass, and what fits on one screen is just printed.
            shell.env("LESS", "FRX");
        }
        // Ctrl+C is the pager's, and must not leave it behind on the terminal.
        let _ = signal_hook::flag::register(libc::SIGINT, Arc::default());
        Self(shell.spawn().ok())
    }

    /// False once the user has left the pager.
    pub fn write(&mut self, bytes: &[u8]) -> Result<bool> {
        match self.0.as_mut().and_then(|pager| pager.stdin.as_mut()) {
            Some(input) => Ok(input.write_all(bytes).is_ok()),
            None => output::write(bytes).map(|()| true),
        }
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        if let Some(pager) = &mut self.0 {
            // How it ended says nothing about the output.
            let _ = pager.wait();
        }
    }
}

//! `chiton sessions`

use std::path::Path;

use super::{open_store, output};
use crate::agents::demo;
use crate::error::Result;
use crate::event::text::{count, local_time, short_path};
use crate::timeline::SessionInfo;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<u8> {
    let sessions = open_store()?.sessions()?;
    if args.json {
        return output::json_lines(sessions).map(|()| 0);
    }
    if sessions.is_empty() {
        output::say("no sessions yet; start one with `chiton AGENT` or `chiton demo`");
    }
    output::lines(sessions.iter().map(describe)).map(|()| 0)
}

pub fn describe(session: &SessionInfo) -> String {
    const COMMAND_CHARS: usize = 40;
    let state = match session.status {
        Some(status) => format!("exit {status}"),
        None if session.running => "running".into(),
        None => "cut off".into(),
    };
    let command = if session.command.contains(demo::COMMAND) {
        "demo"
    } else {
        &session.command
    };
    let place = |folder: &Path| short_path(folder, Path::new("no workspace"));
    let cut = command
        .char_indices()
        .nth(COMMAND_CHARS)
        .map(|(end, _)| format!("{}…", &command[..end]));
    format!(
        "{}  {}  {state:8}  {:>9}  {}  in {}",
        session.id,
        local_time(session.started, "%Y-%m-%d %H:%M"),
        count(session.calls as usize, "call"),
        cut.as_deref().unwrap_or(command),
        session.fork_of.as_ref().map_or_else(
            || place(&session.workspace),
            |origin| format!("a fork of {}", place(origin))
        ),
    )
}

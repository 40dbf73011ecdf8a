//! `chiton sessions`

use std::path::Path;

use serde::Serialize;

use super::{open_store, output};
use crate::agents::demo;
use crate::error::Result;
use crate::event::text::{abridge, count, local_time, short_path};
use crate::policy::Places;
use crate::protocol::{Activity, Remote};
use crate::review::StoredReview;
use crate::timeline::{SessionInfo, Store};

const COMMAND_CHARS: usize = 40;
const PROMPT_CHARS: usize = 50;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object a line, newest first
    #[arg(long)]
    json: bool,
}

/// A session with what it was about. Its JSON form is public.
#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    info: SessionInfo,
    prompt: Option<String>,
    /// Without generated and ignored files. None if the session cannot be read.
    files_changed: Option<usize>,
}

pub fn run(args: &Args) -> Result<u8> {
    let store = open_store()?;
    let row = |info: SessionInfo| Row {
        prompt: store.first_prompt(&info.id).unwrap_or_default(),
        files_changed: StoredReview::count_files(&store, &info)
            .ok()
            .map(|counts| counts.source),
        info,
    };
    let mut rows: Vec<Row> = store.sessions()?.into_iter().map(row).collect();
    if args.json {
        return output::json_lines(rows).map(|()| 0);
    }
    if rows.is_empty() {
        output::say("no sessions yet; start one with `chiton AGENT` or `chiton demo`");
    }
    let here = Places::discover()?.workspace;
    let is_workspace = |folder: &&Path| rows.iter().any(|row| row.info.belongs_to(folder));
    if let Some(workspace) = here.ancestors().find(is_workspace) {
        rows.sort_by_key(|row| !row.info.belongs_to(workspace));
    }
    output::lines(rows.iter().map(|row| row.line(&store))).map(|()| 0)
}

impl Row {
    fn line(&self, store: &Store) -> String {
        let session = &self.info.id;
        let files = self
            .files_changed
            .map_or("? files".into(), |files| count(files, "file"));
        let prompt = self
            .prompt
            .as_ref()
            .map(|prompt| format!("  \"{}\"", abridge(prompt, PROMPT_CHARS)));
        let overview = self
            .info
            .running
            .then(|| Remote { store, session }.overview().ok())
            .flatten();
        let waits = match overview.map(|overview| overview.activity) {
            Some(Activity::Waiting) => "  (waits for you)",
            Some(Activity::Frozen) => "  (frozen)",
            _ => "",
        };
        let counts = format!("{:>9}  {files:>9}", count(self.info.calls as usize, "call"));
        describe_with(&self.info, &counts, &prompt.unwrap_or_default()) + waits
    }
}

pub fn describe(session: &SessionInfo) -> String {
    describe_with(
        session,
        &format!("{:>9}", count(session.calls as usize, "call")),
        "",
    )
}

fn describe_with(session: &SessionInfo, counts: &str, prompt: &str) -> String {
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
    format!(
        "{}  {}  {state:8}  {counts}  {}{prompt}  in {}",
        session.id,
        local_time(session.started, "%Y-%m-%d %H:%M"),
        abridge(command, COMMAND_CHARS),
        session.fork_of.as_ref().map_or_else(
            || place(&session.workspace),
            |origin| format!("a fork of {}", place(origin))
        ),
    )
}

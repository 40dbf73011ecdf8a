//! `chiton pending`, `approve` and `deny`

use super::{open_store, output};
use crate::control::Live;
use crate::error::{Error, Result};
use crate::gate::{Answer, Ask, Detail};

#[derive(clap::Args)]
pub struct PendingArgs {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct ApproveArgs {
    /// The ask's id, as `chiton pending` shows it
    id: String,
    /// Allow the same thing for the rest of the session
    #[arg(long)]
    session: bool,
}

#[derive(clap::Args)]
pub struct DenyArgs {
    /// The ask's id, as `chiton pending` shows it
    id: String,
    /// What the agent is told
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

pub fn pending(args: &PendingArgs) -> Result<u8> {
    let store = open_store()?;
    let running = store.sessions()?.into_iter().rev().filter(|session| session.running);
    // A session that is just starting or ending has no asks.
    let asks: Vec<Ask> = running
        .flat_map(|info| Live { store: &store, session: &info.id }.pending().unwrap_or_default())
        .collect();
    if args.json {
        return output::json_lines(asks).map(|()| 0);
    }
    if asks.is_empty() {
        output::say("no ask is waiting");
    }
    output::lines(asks.iter().flat_map(describe)).map(|()| 0)
}

fn describe(ask: &Ask) -> Vec<String> {
    let detail = match &ask.detail {
        Detail::Diff(text) | Detail::Text(text) => text,
        Detail::None | Detail::Command(_) => "",
    };
    let head = [
        format!("{}  call {}  {}: {}", ask.id, ask.call, ask.tool, ask.summary),
        format!("  why: {}", ask.reason),
    ];
    head.into_iter().chain(detail.split_terminator('\n').map(|line| format!("  | {line}"))).collect()
}

pub fn approve(args: &ApproveArgs) -> Result<u8> {
    answer(&args.id, if args.session { Answer::Session } else { Answer::Once })
}

pub fn deny(args: DenyArgs) -> Result<u8> {
    answer(&args.id, Answer::Deny(args.reason))
}

fn answer(id: &str, answer: Answer) -> Result<u8> {
    let store = open_store()?;
    let session =
        store.sessions()?.into_iter().find(|session| session.running && id.starts_with(&session.id.0));
    let session = session
        .ok_or_else(|| Error::new(format!("no ask `{id}` is waiting")).hint("`chiton pending` lists them"))?;
    Live { store: &store, session: &session.id }.answer(id, answer).map(|()| 0)
}

//! `chiton search`

use serde::Deserialize;
use serde_json::Value;

use super::{open_store, output};
use crate::error::Result;
use crate::event::text::{command_line, local_time};
use crate::event::{Access, Action, Body, Decision, Event};
use crate::policy::wildcard_matches;

#[derive(clap::Args)]
#[command(
    after_help = "A pattern matches anywhere, ignoring case, and `*` stands for any text. The status is 1 if nothing is found.

Examples:
  chiton search --path .env
  chiton search --command 'git push*--force'"
)]
#[command(group = clap::ArgGroup::new("what").required(true))]
pub struct Args {
    /// Reads, writes and refusals of such a path
    #[arg(long, value_name = "PATTERN", group = "what")]
    path: Option<String>,
    /// Connections to such a host
    #[arg(long, value_name = "PATTERN", group = "what")]
    host: Option<String>,
    /// Calls and programs with such a command line
    #[arg(long, value_name = "PATTERN", group = "what")]
    command: Option<String>,
    /// Findings by rule, severity or text; with no pattern, all
    #[arg(long, value_name = "PATTERN", group = "what", num_args = 0..=1, default_missing_value = "")]
    finding: Option<String>,
    /// Print the events, one JSON object a line
    #[arg(long)]
    json: bool,
}

/// What happened, and the text that is searched.
fn subject(body: &Body) -> Option<(&'static str, String)> {
    Some(match body {
        Body::Read { path } => ("read", path.to_string_lossy().into()),
        Body::Write(change) => ("wrote", change.path.to_string_lossy().into()),
        Body::Decision(Decision {
            action: Action::Deny,
            access: Some(access),
            ..
        }) => (
            if matches!(access, Access::Read { .. }) {
                "was denied reading"
            } else {
                "was denied writing"
            },
            access.path()?.to_string_lossy().into(),
        ),
        Body::Connect {
            host, port, action, ..
        } => (
            if *action == Action::Allow {
                "connected to"
            } else {
                "was denied"
            },
            format!("{host}:{port}"),
        ),
        Body::Call { tool, summary, .. } if !tool.is_exec() => {
            ("called", format!("{tool} {summary}"))
        }
        Body::Call { summary, .. } => ("called", summary.clone()),
        Body::Exec { argv, .. } => ("ran", command_line(argv)),
        Body::Finding(finding) => ("warning:", finding.to_string()),
        _ => return None,
    })
}

pub fn run(args: &Args) -> Result<u8> {
    let kinds: [&[&str]; 4] = [
        &["read", "write", "decision"],
        &["connect"],
        &["call", "exec"],
        &["finding"],
    ];
    let given = kinds
        .into_iter()
        .zip([&args.path, &args.host, &args.command, &args.finding]);
    let Some((kinds, pattern)) =
        { given }.find_map(|(kinds, pattern)| Some((kinds, pattern.as_ref()?)))
    else {
        return Ok(2);
    };
    let pattern = format!(
        "*{}*",
        pattern.strip_prefix("./").unwrap_or(pattern).to_lowercase()
    );
    // A run that JSON is sure to hold as it is lets the store skip most events.
    let run = pattern
        .split(|c: char| !c.is_ascii_alphabetic())
        .filter(|_| args.finding.is_none())
        .max_by_key(|run| run.len());
    let mut found: Vec<(Value, String)> = Vec::new();
    let store = open_store()?;
    store.index_all()?;
    store
        .records()
        .each_holding(kinds, run.unwrap_or_default(), |record| {
            let Ok(Event {
                time, call, body, ..
            }) = Event::deserialize(&record)
            else {
                return;
            };
            if let Some((verb, text)) =
                subject(&body).filter(|(_, text)| wildcard_matches(&pattern, &text.to_lowercase()))
            {
                let session = record["session"].as_str().unwrap_or_default();
                let call = call.map(|call| format!("call {call}"));
                let line = format!(
                    "{session}  {}  {:9} {verb} {text:.300}",
                    local_time(time, "%Y-%m-%d %H:%M"),
                    call.unwrap_or_default()
                );
                found.push((if args.json { record } else { Value::Null }, line));
            }
        })?;
    if found.is_empty() {
        output::say("nothing found");
    }
    if args.json {
        output::json_lines(found.iter().map(|(record, _)| record))?;
    } else {
        output::lines(found.iter().map(|(_, line)| line))?;
    }
    Ok(found.is_empty().into())
}

//! `chiton pending`, `approve` and `deny`

use super::{open_store_as_it_is, output};
use crate::approvals::{Answer, Approval, Ask, Detail};
use crate::error::{Error, Result};
use crate::policy::grants::Term;
use crate::protocol::Remote;

#[derive(clap::Args)]
pub struct PendingArgs {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  chiton approve 3fa81c02-1\n  chiton approve 3fa81c02-2 --pattern='cargo test *' --for project"
)]
pub struct ApproveArgs {
    /// The ask's id, as `chiton pending` shows it
    id: String,
    /// How long it holds: once, minutes as in 15m, session, project or always [default: once, or session with --pattern]
    #[arg(long = "for", value_name = "TERM")]
    term: Option<Term>,
    /// Allow its like too: by the pattern that the ask offers, or with `=` by your own
    #[arg(long, require_equals = true)]
    pattern: Option<Option<String>>,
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
    let store = open_store_as_it_is()?;
    let running = store
        .sessions()?
        .into_iter()
        .rev()
        .filter(|session| session.running);
    // A session that is just starting or ending has no asks.
    let asks: Vec<Ask> = running
        .flat_map(|info| {
            Remote {
                store: &store,
                session: &info.id,
            }
            .pending()
            .unwrap_or_default()
        })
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
        Detail::Command(command) if *command != ask.summary => command,
        Detail::None | Detail::Command(_) => "",
    };
    let head = [
        format!(
            "{}  call {}  {}: {}",
            ask.id, ask.call, ask.tool, ask.summary
        ),
        format!("  asked by {}, because {}", ask.who, ask.reason),
    ];
    head.into_iter()
        .chain(
            ask.offer
                .iter()
                .map(|offer| format!("  --pattern would allow: {offer}")),
        )
        .chain(
            detail
                .split_terminator('\n')
                .map(|line| format!("  | {line}")),
        )
        .collect()
}

pub fn approve(ApproveArgs { id, term, pattern }: ApproveArgs) -> Result<u8> {
    answer(&id, |live| {
        let offered = || {
            let offer = live
                .pending()?
                .into_iter()
                .find(|ask| ask.id == id)
                .and_then(|ask| ask.offer);
            offer.ok_or_else(|| {
                Error::new(format!("no ask `{id}` offers a pattern")).hint("leave out --pattern")
            })
        };
        let term = term.unwrap_or(if pattern.is_some() {
            Term::Session
        } else {
            Term::Once
        });
        Ok(Answer::Allow(Approval {
            pattern: pattern
                .map(|own| own.map_or_else(offered, Ok))
                .transpose()?,
            term,
        }))
    })
}

pub fn deny(args: DenyArgs) -> Result<u8> {
    answer(&args.id, |_| Ok(Answer::Deny(args.reason)))
}

fn answer(id: &str, answer: impl FnOnce(&Remote) -> Result<Answer>) -> Result<u8> {
    let store = open_store_as_it_is()?;
    let session = store
        .sessions()?
        .into_iter()
        .find(|session| session.running && id.starts_with(&session.id.0));
    let session = session.ok_or_else(|| {
        Error::new(format!("no ask `{id}` is waiting")).hint("`chiton pending` lists them")
    })?;
    let live = Remote {
        store: &store,
        session: &session.id,
    };
    super::grant::report(&live.answer(id, answer(&live)?)?);
    Ok(0)
}

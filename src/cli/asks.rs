//! `chiton pending`, `approve` and `deny`

use super::{open_store_as_it_is, output};
use crate::approvals::{Answer, Approval, Ask, Detail};
use crate::error::{Error, Result};
use crate::event::Access;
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
    after_help = "Examples:\n  chiton approve 3fa81c02-1\n  chiton approve 3fa81c02-1 --try\n  chiton approve 3fa81c02-2 --pattern='cargo test *' --for project"
)]
pub struct ApproveArgs {
    /// The ask's id, as `chiton pending` shows it
    id: String,
    /// How long it holds: once, minutes as in 15m, session, project or always; or `turn`, which lets the rest of this
    /// turn run as in auto mode [default: once, or session with --pattern]
    #[arg(long = "for", value_name = "TERM")]
    term: Option<For>,
    /// Run the call with all that undo cannot reverse still held, and ask again: `approve` then keeps what it did, and
    /// `deny` takes it back
    #[arg(long = "try", conflicts_with_all = ["term", "pattern"])]
    tries: bool,
    /// Allow its like too: by the pattern that the ask offers, or with `=` by your own
    #[arg(long, require_equals = true)]
    pattern: Option<Option<String>>,
}

#[derive(Clone, Copy)]
enum For {
    Turn,
    Term(Term),
}

impl std::str::FromStr for For {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text == "turn" {
            return Ok(Self::Turn);
        }
        text.parse().map(Self::Term).or(Err(
            "write once, turn, session, project, always, or minutes as in 15m",
        ))
    }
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
    let quoted = |text: &str| -> Vec<String> {
        text.split_terminator('\n')
            .map(|line| format!("  | {line}"))
            .collect()
    };
    let mut lines = vec![
        format!(
            "{}  call {}  {}: {}",
            ask.id, ask.call, ask.tool, ask.summary
        ),
        format!("  asked by {}, because {}", ask.asker(), ask.reason),
    ];
    lines.extend(
        ask.description
            .iter()
            .map(|text| format!("  the model says: {text}")),
    );
    lines.extend(
        ask.offer
            .iter()
            .map(|offer| format!("  --pattern would allow: {offer}")),
    );
    lines.extend(
        ask.effects
            .iter()
            .flatten()
            .map(|effect| format!("  - {effect}")),
    );
    if !ask.signers.is_empty() {
        lines.push(format!(
            "  a yes is signed by: {}",
            ask.signers.join(" or ")
        ));
    }
    lines.extend(quoted(detail));
    for script in &ask.scripts {
        lines.push(format!("  {}:", script.name));
        lines.extend(quoted(&script.text));
    }
    lines
}

pub fn approve(args: ApproveArgs) -> Result<u8> {
    let ApproveArgs {
        id,
        term,
        tries,
        pattern,
    } = args;
    answer(&id, |live| {
        let term = match term {
            _ if tries => return Ok(Answer::Try),
            Some(For::Turn) if pattern.is_some() => {
                return Err(
                    Error::new("`--for turn` takes no pattern").hint("leave out one of the two")
                );
            }
            Some(For::Turn) => return Ok(Answer::TrustTurn),
            Some(For::Term(term)) => term,
            None if pattern.is_some() => Term::Session,
            None => Term::Once,
        };
        let pattern = match pattern {
            Some(None) => offered(live, &id)?,
            own => own.flatten(),
        };
        Ok(Answer::Allow(Approval { pattern, term }))
    })
}

/// None for a command that no pattern would be narrow enough for. It is then allowed exactly as it is.
fn offered(live: &Remote, id: &str) -> Result<Option<String>> {
    match live.pending()?.into_iter().find(|ask| ask.id == id) {
        Some(ask) if ask.offer.is_some() || matches!(ask.access, Access::Command { .. }) => {
            Ok(ask.offer)
        }
        _ => Err(Error::new(format!("no ask `{id}` offers a pattern")).hint("leave out --pattern")),
    }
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

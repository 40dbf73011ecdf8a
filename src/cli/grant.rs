//! `chiton grant`, `grants` and `revoke`

use std::path::{Path, PathBuf};

use super::{SessionArg, open_store, output};
use crate::approvals::Approval;
use crate::error::{Context, Error, Result};
use crate::event::{Access, Grant};
use crate::policy::grants::{self, Term};
use crate::policy::hosts::HostPattern;
use crate::policy::layers::Layers;
use crate::policy::rules::Rule;
use crate::policy::{Places, canonical};
use crate::protocol::Remote;
use crate::timeline::{SessionInfo, Store};

#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  chiton grant --read ~/notes --allow-host 127.0.0.1:5432 --for 30m"
)]
#[command(group = clap::ArgGroup::new("what").required(true).multiple(true))]
pub struct Args {
    #[command(flatten)]
    which: SessionArg,
    /// Let the agent read this file or folder
    #[arg(long, value_name = "PATH", group = "what")]
    read: Vec<PathBuf>,
    /// Let the agent change this file or folder
    #[arg(long, value_name = "PATH", group = "what")]
    write: Vec<PathBuf>,
    /// Let the agent reach this host
    #[arg(long, value_name = "HOST[:PORT]", group = "what")]
    allow_host: Vec<HostPattern>,
    /// Let the agent run commands like this, as in 'cargo *'
    #[arg(long, value_name = "PATTERN", group = "what")]
    command: Vec<String>,
    /// Minutes as in 15m, session, project or always
    #[arg(long = "for", value_name = "TERM", default_value = "session")]
    term: Term,
}

#[derive(clap::Args)]
pub struct ListArgs {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct RevokeArgs {
    /// The grant's id, as `chiton grants` shows it
    id: String,
}

pub fn run(args: &Args) -> Result<u8> {
    let session = args.which.open().and_then(|(store, info)| {
        if !info.running {
            return Err(Error::new(format!("session {} has ended", info.id))
                .hint("give the same flags to `chiton run`, or add `--for project`"));
        }
        Ok((store, info))
    });
    let places = Places::discover()?;
    let file = args
        .term
        .file(&places)
        .filter(|_| args.which.session.is_none());
    let session = match (session, &file) {
        (Err(error), None) => return Err(error),
        (session, _) => session.ok(),
    };
    if args.term == Term::Once {
        return Err(Error::new("only an ask can be allowed once").hint("use `chiton approve`"));
    }
    let mut wanted = Vec::new();
    for (paths, access) in [
        (&args.read, Access::read as fn(&Path) -> Access),
        (&args.write, Access::write),
    ] {
        for path in paths {
            let path = canonical(&std::path::absolute(path).context("bad path")?);
            let of_session = session.as_ref().map(|(_, info)| Places {
                origin: info.fork_of.clone().map(|origin| origin.0),
                ..places.with_workspace(&info.workspace)
            });
            let copy = of_session.and_then(|places| places.in_fork(&path));
            wanted.push((access(&copy.unwrap_or(path)), None));
        }
    }
    wanted.extend(
        args.allow_host
            .iter()
            .filter_map(|hosts| Some((Access::Connect(hosts.example()?), Some(hosts.to_string())))),
    );
    wanted.extend(args.command.iter().map(|pattern| {
        (
            Access::Command {
                command: pattern.clone(),
            },
            Some(pattern.clone()),
        )
    }));
    for (access, pattern) in wanted {
        if let Some((store, info)) = &session {
            let remote = Remote {
                store,
                session: &info.id,
            };
            let term = args.term;
            report(&remote.grant(access, Approval { pattern, term })?);
        } else if let Some(file) = &file {
            for rule in grants::rules_for(&access, pattern.as_deref(), args.term, "", &places)? {
                if !saved(&places)?.iter().any(|known| known.id() == rule.id()) {
                    grants::save(file, &rule.text)?;
                }
                report(&[rule.as_grant()]);
            }
        }
    }
    Ok(0)
}

pub fn report(made: &[Grant]) {
    for grant in made {
        output::say(&format!("granted {}", grant.describe()));
    }
}

fn saved(places: &Places) -> Result<Vec<Rule>> {
    let rules = Layers::load(None, Path::new(""), places)?.rules;
    Ok(rules
        .into_iter()
        .filter(|rule| rule.is_users_own(places) && rule.is_current())
        .collect())
}

fn running(store: &Store) -> Result<impl Iterator<Item = SessionInfo>> {
    Ok(store
        .sessions()?
        .into_iter()
        .filter(|session| session.running))
}

pub fn list(args: &ListArgs) -> Result<u8> {
    let store = open_store()?;
    let mut grants: Vec<Grant> = saved(&Places::discover()?)?
        .iter()
        .map(Rule::as_grant)
        .collect();
    // A session that is just starting or ending has none.
    for grant in running(&store)?.flat_map(|info| {
        Remote {
            store: &store,
            session: &info.id,
        }
        .grants()
        .unwrap_or_default()
    }) {
        if !grants.contains(&grant) {
            grants.push(grant);
        }
    }
    if args.json {
        return output::json_lines(grants).map(|()| 0);
    }
    if grants.is_empty() {
        output::say("no grants; an answer other than \"once\" makes one");
    }
    output::lines(
        grants
            .iter()
            .map(|grant| format!("{}  {}", grant.id, grant.describe())),
    )
    .map(|()| 0)
}

pub fn revoke(RevokeArgs { id }: &RevokeArgs) -> Result<u8> {
    let store = open_store()?;
    let mut was_found = false;
    for rule in saved(&Places::discover()?)?
        .iter()
        .filter(|rule| rule.id() == *id)
    {
        was_found = grants::remove(Path::new(&rule.source), &rule.text).map(|()| true)?;
    }
    for info in running(&store)? {
        was_found |= Remote {
            store: &store,
            session: &info.id,
        }
        .revoke(id)?;
    }
    was_found.then_some(0).ok_or_else(|| {
        Error::new(format!("there is no grant `{id}`")).hint("`chiton grants` lists them")
    })
}

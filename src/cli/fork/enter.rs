//! Makes a fork for `chiton run --fork`, or finds the one to enter again.

use std::ffi::OsString;
use std::path::PathBuf;

use super::found::FoundFork;
use crate::changes::fork::{self, Progress, Turn};
use crate::cli::{open_store, output};
use crate::error::{Error, Result};
use crate::event::CallId;
use crate::policy::{Policy, base_name};
use crate::timeline::{Fork, Store};

const MAX_NAME_CHARS: usize = 40;

pub fn name(text: &str) -> Result<String, &'static str> {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    if text.len() > MAX_NAME_CHARS
        || !text.starts_with(|c: char| c.is_ascii_alphanumeric())
        || !text.chars().all(is_plain)
    {
        return Err(
            "write up to 40 letters, digits, dots, dashes or underscores, as in --fork=login",
        );
    }
    Ok(text.into())
}

/// A call of a session.
#[derive(Clone)]
pub struct ForkPoint {
    session: Option<String>,
    call: CallId,
}

impl std::str::FromStr for ForkPoint {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (session, call) = text
            .split_once(':')
            .map_or((None, text), |(session, call)| (Some(session.into()), call));
        call.parse()
            .map(|call| Self {
                session,
                call: CallId(call),
            })
            .or(Err("write a call's number, as in 3 or 3fa81c02:3"))
    }
}

/// Returns the fork's copy of the workspace. `argv` is the agent's.
pub fn enter(
    policy: &Policy,
    name: Option<&str>,
    from: Option<&ForkPoint>,
    argv: &[OsString],
) -> Result<PathBuf> {
    let store = open_store()?;
    let origin = fork::origin_of(policy);
    let _turn = Turn::take(&store, origin, || {
        output::say("waiting for another fork or merge of this workspace");
    })?;
    let mut forks = FoundFork::all(&store)?;
    forks.retain(|found| *found.fork.origin == *origin);
    let named = |name: &str| forks.iter().find(|found| found.fork.name() == name);
    let resumes = policy.spec.resumes(&argv[1..]);
    let agent = argv[0].to_string_lossy();
    let had_agent = |found: &&FoundFork| {
        found
            .sessions
            .iter()
            .any(|session| session.identity.agent == base_name(&agent))
    };
    let existing = match name {
        Some(name) => named(name),
        None => forks
            .iter()
            .find(had_agent)
            .filter(|_| resumes && from.is_none()),
    };
    let fork = match (existing, name) {
        (Some(found), _) if from.is_some() => {
            return Err(Error::new(format!("the fork {} exists", found.fork.name()))
                .hint("give the new one another name"));
        }
        (Some(found), _) => {
            output::say(&format!("back in the fork {}", found.fork.name()));
            found.fork.clone()
        }
        (None, Some(name)) => create(&store, policy, name, from)?,
        (None, None) => {
            let free = (1..)
                .map(|number| format!("fork-{number}"))
                .find(|name| named(name).is_none());
            create(&store, policy, &free.unwrap_or_default(), from)?
        }
    };
    let inside = policy
        .places
        .workspace
        .strip_prefix(origin)
        .into_iter()
        .flatten();
    Ok(fork.root.iter().chain(inside).collect())
}

fn create(store: &Store, policy: &Policy, name: &str, from: Option<&ForkPoint>) -> Result<Fork> {
    let workspace = &policy.places.workspace;
    let session = from
        .map(|from| store.find_session(from.session.as_deref(), workspace))
        .transpose()?;
    if let Some(session) = session
        .as_ref()
        .filter(|session| *session.workspace != **workspace)
    {
        return Err(Error::new(format!(
            "session {} ran in {}",
            session.id,
            session.workspace.display()
        ))
        .hint("fork it from there"));
    }
    let mut bar = output::Progress::new("copying the workspace");
    let mut show = |Progress { done, total }| bar.show(done, total);
    fork::create(
        store,
        policy,
        name,
        session.as_ref().zip(from.map(|from| from.call)),
        &mut show,
    )
}

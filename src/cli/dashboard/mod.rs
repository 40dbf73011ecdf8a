//! Bare `chiton`: every session, the installed agents and the demo. What takes the terminal is run as the command that
//! the user could have typed.

mod feed;

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;

use super::client::Outcome;
use super::{attach, open_store, output, sessions};
use crate::agents::KNOWN_AGENTS;
use crate::error::{Context, Error, Result};
use crate::event::SessionId;
use crate::policy::find_program;
use crate::protocol::Remote;
use crate::timeline::Store;
use crate::ui::dashboard::{Choice, Dashboard, Sender};
use crate::ui::{self};

const STEP: &str = "cannot run chiton";

fn installed_agents() -> Vec<&'static str> {
    let is_installed = |name: &&str| find_program(name.as_ref()).is_ok();
    KNOWN_AGENTS.into_iter().filter(is_installed).collect()
}

pub fn run() -> Result<u8> {
    if ui::has_terminal() {
        return show(None).map(|()| 0);
    }
    let agents = installed_agents()
        .into_iter()
        .map(|name| format!("chiton {name}"));
    let demo = format!("chiton {}", ui::dashboard::DEMO);
    let past = open_store()?.sessions()?.into_iter();
    let past = past.map(|info| format!("chiton replay {}", sessions::describe(&info)));
    output::lines(agents.chain([demo]).chain(past)).map(|()| 0)
}

/// From the screen of a session, which stays attached meanwhile.
pub fn visit(from: &SessionId) -> Result<()> {
    show(Some(from))
}

fn show(from: Option<&SessionId>) -> Result<()> {
    let store = Arc::new(open_store()?);
    let same_store = store.clone();
    let send: Sender = Arc::new(move |session, command| {
        Remote {
            store: &same_store,
            session,
        }
        .execute(command)
        .map(drop)
    });
    let mut dashboard = Dashboard::new(installed_agents(), from.cloned(), send);
    while let Some(choice) = dashboard.choose(|wake| feed::start(store.clone(), wake))? {
        match choice {
            Choice::Attach(session) if Some(&session) == from => break,
            // The session takes this command's place, and so has its exit status.
            Choice::Run(name) if from.is_none() => {
                return Err(chiton(&[name])?.exec()).context(STEP);
            }
            choice => match carry_out(choice, &store) {
                Ok(Next::Stay) => {}
                Ok(Next::Select(session)) => dashboard.select(session),
                Ok(Next::Leave) => break,
                Err(error) => dashboard.notify(error.cause),
            },
        }
    }
    Ok(())
}

enum Next {
    Stay,
    Select(SessionId),
    Leave,
}

fn carry_out(choice: Choice, store: &Store) -> Result<Next> {
    let (arguments, folder, pauses) = match &choice {
        Choice::Attach(session) => return attach_to(store, session),
        Choice::Start {
            agent,
            project,
            fork,
        } => {
            let flag = if fork.is_empty() {
                "--fork".into()
            } else {
                format!("--fork={fork}")
            };
            return start(&[&flag, "--", agent], project).map(Next::Select);
        }
        Choice::Run("demo") => (vec!["demo"], Path::new("."), true),
        Choice::Run(agent) => return attach_to(store, &start(&["--", agent], Path::new("."))?),
        Choice::Replay(session) => (vec!["replay", &session.0], Path::new("/"), false),
        Choice::Diff(session) => (vec!["diff", &session.0], Path::new("/"), true),
        Choice::ForkDiff(session) => (vec!["fork", "diff", &session.0], Path::new("/"), true),
        Choice::Merge(session) => (vec!["fork", "merge", &session.0], Path::new("/"), true),
        Choice::Discard(session) => (vec!["fork", "discard", &session.0], Path::new("/"), true),
    };
    let status = chiton(&arguments)?
        .current_dir(folder)
        .status()
        .context(STEP)?;
    if pauses || !status.success() {
        pause()?;
    }
    Ok(Next::Stay)
}

fn chiton(arguments: &[&str]) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe().context(STEP)?);
    command.args(arguments);
    Ok(command)
}

fn pause() -> Result<()> {
    output::ask("Enter goes back to the sessions.").map(drop)
}

fn start(arguments: &[&str], project: &Path) -> Result<SessionId> {
    let mut run = chiton(&[&["run", "--detach"], arguments].concat())?;
    let started = run
        .current_dir(project)
        .stdin(Stdio::inherit())
        .stderr(Stdio::inherit())
        .output()
        .context(STEP)?;
    if !started.status.success() {
        pause()?;
        return Err(Error::new("It did not start."));
    }
    Ok(SessionId(
        String::from_utf8_lossy(&started.stdout).trim().into(),
    ))
}

fn attach_to(store: &Store, session: &SessionId) -> Result<Next> {
    match attach::attach(store, session, None)? {
        Outcome::Detached(_) => Ok(Next::Stay),
        Outcome::Interrupted(_) => Ok(Next::Leave),
        outcome => outcome.report().map(|_| Next::Stay),
    }
}

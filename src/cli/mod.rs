//! The command line. Each subcommand has a file, and returns the exit status.

mod asks;
mod attach;
mod backends;
mod client;
mod comment;
mod dashboard;
mod debug_log;
mod demo;
mod diff;
mod doctor;
mod elsewhere;
mod export;
mod fork;
mod freeze;
mod gc;
mod grant;
mod headless;
mod help;
mod instructions;
mod launch;
mod log;
mod manual;
mod mcp;
mod output;
mod pager;
mod policy;
mod replay;
mod run;
mod search;
mod sessions;
mod ship;
mod undo;
mod verify;
mod why;

use std::ffi::OsString;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::changes::recover_all;
use crate::error::{Error, Result};
use crate::event::Control;
use crate::event::text::suggestion;
use crate::policy::Places;
use crate::session::{SESSION_VARIABLE, START_FAILED};
use crate::timeline::{SessionInfo, Store};
use crate::{agents, sandbox};

const HELP_WORDS: [&str; 3] = ["help", "-h", "--help"];
const USAGE: &str = "chiton [OPTIONS] [--] AGENT [ARGS]...\n       chiton COMMAND [OPTIONS]";

/// A terminal shell around coding agents: a kernel sandbox, approvals, live diffs and undo.
#[derive(Parser)]
#[command(version, max_term_width = 100)]
#[command(override_usage = USAGE)]
#[command(after_help = "Examples:
  chiton claude               run Claude Code in this folder
  chiton demo                 try it, with no agent or account
  chiton --mode auto claude   options are those of `chiton run`
  chiton undo                 take back the latest change")]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
}

// A new subcommand also needs a place in `help::GROUPS`.
#[derive(Subcommand)]
enum Command {
    /// Run a command in the sandbox, with the current folder as its workspace
    Run(run::Args),
    /// Watch a scripted agent do real work in a scratch folder
    #[command(after_help = "Example:\n  chiton demo --mode auto")]
    Demo(demo::Args),
    /// Show a running session's screen on this terminal
    Attach(attach::Args),
    /// List sessions, this workspace's first
    #[command(after_help = "Example:\n  chiton sessions --json")]
    Sessions(sessions::Args),
    /// Show the calls of a session, and what each did
    #[command(after_help = "Examples:\n  chiton log 3fa81c02\n  chiton log --follow --json")]
    Log(log::Args),
    /// Print what a session changed, as a patch
    Diff(diff::Args),
    /// Leave a remark on a file or a line, for the model to get with the next prompt
    Comment(comment::Args),
    /// Say which call wrote a file, after what input, and who has used it since
    Why(why::Args),
    /// Take back the changes of one call, or of many
    Undo(undo::UndoArgs),
    /// Put back what the last undo took
    #[command(after_help = "Example:\n  chiton redo --dry-run")]
    Redo(undo::RedoArgs),
    /// List forks, or review, merge or discard what an agent did with --fork
    #[command(subcommand)]
    #[command(after_help = "Example:\n  chiton --fork claude && chiton fork merge")]
    Fork(fork::Command),
    /// Delete a session, and the content that only it kept
    #[command(after_help = "Example:\n  chiton delete 3fa81c02")]
    Delete(gc::DeleteArgs),
    /// Delete the sessions that are over the store's budgets, and merged forks
    Gc(gc::Args),
    /// Play a session's screen beside its calls
    #[command(after_help = "Example:\n  chiton replay --pick")]
    Replay(replay::Args),
    /// Print a session as a web page, an asciicast, JSON Lines or OCSF
    Export(export::Args),
    /// Check that the record of sessions, or an export, is as it was made
    Verify(verify::Args),
    /// Find a path, a host, a command or a finding in every session
    Search(search::Args),
    /// Send the configured OTLP collector the events that it lacks
    Ship(ship::Args),
    /// Stop every process of a running session
    #[command(after_help = "Example:\n  chiton freeze 3fa81c02")]
    Freeze(SessionArg),
    /// Let a frozen session go on
    #[command(after_help = "Example:\n  chiton resume 3fa81c02")]
    Resume(SessionArg),
    /// End every process of a running session at once
    #[command(after_help = "Example:\n  chiton kill 3fa81c02")]
    Kill(SessionArg),
    /// List the asks that are waiting, in every running session
    #[command(after_help = "Example:\n  chiton pending --json")]
    Pending(asks::PendingArgs),
    /// Allow what an ask is about
    Approve(asks::ApproveArgs),
    /// Refuse what an ask is about
    #[command(
        after_help = "Example:\n  chiton deny 3fa81c02-1 --reason 'Leave the lock file alone.'"
    )]
    Deny(asks::DenyArgs),
    /// Allow a path, a host or a command in a running session
    Grant(grant::Args),
    /// List the grants of running sessions, and the saved ones that apply here
    #[command(after_help = "Example:\n  chiton grants --json")]
    Grants(grant::ListArgs),
    /// End a grant
    #[command(after_help = "Example:\n  chiton revoke 9c41e7a0")]
    Revoke(grant::RevokeArgs),
    /// Check, show, trust or suggest a policy
    #[command(subcommand)]
    #[command(after_help = "Example:\n  chiton policy check -- 'git push'")]
    Policy(policy::Command),
    /// Stand in front of a stdio MCP server: gate, record and scan its calls
    Mcp(mcp::Args),
    /// List the MCP tools whose definitions are pinned
    Pins(mcp::PinsArgs),
    /// Test the sandbox on this machine, and report what it does and does not cover
    Doctor(doctor::Args),
    /// Show what each back end enforces
    Backends(backends::Args),
    /// Print a script that completes chiton's commands and flags
    #[command(
        after_help = "Example:\n  chiton completions bash > ~/.local/share/bash-completion/completions/chiton"
    )]
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    #[command(after_help = "Example:\n  chiton man > ~/.local/share/man/man1/chiton.1")]
    Man,
    #[cfg(target_os = "linux")]
    #[command(name = sandbox::gvisor::OUTSIDE_COMMAND, hide = true)]
    Gvisor {
        runsc: std::path::PathBuf,
        bundle: std::path::PathBuf,
    },
    #[cfg(target_os = "linux")]
    #[command(name = sandbox::gvisor::INSIDE_COMMAND, hide = true)]
    Bridge { folder: std::path::PathBuf },
    #[cfg(target_os = "linux")]
    #[command(name = sandbox::vm::RUNNER_COMMAND, hide = true)]
    Machine { folder: std::path::PathBuf },
    #[cfg(target_os = "linux")]
    #[command(name = sandbox::vm::GUEST_COMMAND, hide = true)]
    Guest,
    #[command(name = sandbox::probes::COMMAND, hide = true)]
    Probe {
        attempt: sandbox::probes::Attempt,
        target: OsString,
    },
    #[command(name = sandbox::KEEPER_COMMAND, hide = true)]
    Keep { line: i32 },
    #[command(name = crate::network::refresh::COMMAND, hide = true)]
    Refresh,

    #[command(name = agents::demo::COMMAND, hide = true)]
    DemoAgent { url: String },
}

#[derive(clap::Args)]
struct SessionArg {
    /// A session's id, or the start of one [default: this workspace's latest]
    session: Option<String>,
}

impl SessionArg {
    fn open(&self) -> Result<(Store, SessionInfo)> {
        let places = Places::discover()?;
        let store = open_store()?;
        let info = store.find_session(self.session.as_deref(), &places.workspace)?;
        Ok((store, info))
    }
}

/// Recovers the sessions that died, and takes in the latest events of those that run.
fn open_store() -> Result<Store> {
    let store = open_store_as_it_is()?;
    for warning in recover_all(&store, sandbox::PROBE)? {
        output::say(&warning);
    }
    store.index_all_unless_busy();
    Ok(store)
}

/// Writes nothing, so it waits for no other process.
fn open_store_as_it_is() -> Result<Store> {
    let is_in_session = std::env::var_os(SESSION_VARIABLE).is_some();
    let store = match Store::open(&Places::discover()?.store) {
        Err(error) if is_in_session => {
            return Err(
                error.hint("nothing inside a session can reach the store; use another terminal")
            );
        }
        result => result?,
    };
    if let Some(warning) = &store.warning {
        output::say(warning);
    }
    Ok(store)
}

/// Anything that does not start with a subcommand is short for `run`.
fn with_implied_run(mut words: Vec<OsString>) -> Vec<OsString> {
    let is_own = |word: &OsString| {
        HELP_WORDS
            .iter()
            .chain(&["-V", "--version"])
            .any(|own| word == own)
            || Cli::command().find_subcommand(word).is_some()
    };
    if words.get(1).is_some_and(|first| !is_own(first)) {
        words.insert(1, "run".into());
    }
    words
}

/// A mistyped subcommand is run as an agent, and not found. This adds a hint with the likely name.
fn with_likely_command(error: Error, name: &str) -> Error {
    let whole = Cli::command();
    let names = whole
        .get_subcommands()
        .filter(|command| !command.is_hide_set())
        .map(clap::Command::get_name);
    match suggestion(name, names).filter(|_| error.status == Some(127)) {
        Some(meant) => error.hint(format!("did you mean `chiton {meant}`? If not, install it")),
        None => error,
    }
}

fn parse(words: Vec<OsString>) -> Result<Cli, clap::Error> {
    let mut parser = Cli::command();
    // Laying out the help takes time that no other command should pay.
    if words
        .get(1)
        .is_some_and(|first| HELP_WORDS.iter().any(|word| first == word))
    {
        parser = help::with_groups(parser);
    }
    let mut matches = parser.try_get_matches_from_mut(words)?;
    Cli::from_arg_matches_mut(&mut matches).map_err(|error| error.format(&mut parser))
}

pub fn main() -> u8 {
    let words = std::env::args_os().collect::<Vec<_>>();
    // The hook client runs twice for each tool call, and building the parser would take longer than its job.
    if let [_, command, socket] = &words[..]
        && command == agents::hook::COMMAND
    {
        return agents::hook::run_client(&socket.to_string_lossy());
    }
    let words = with_implied_run(words);
    let starts_session = words
        .get(1)
        .is_some_and(|word| word == "run" || word == "demo" || word == "mcp");
    let command = match parse(words) {
        Ok(cli) => cli.command,
        Err(error) => {
            let _ = error.print();
            return if starts_session && error.use_stderr() {
                START_FAILED
            } else {
                error.exit_code() as u8
            };
        }
    };
    let result = match debug_log::start() {
        Ok(()) => dispatch(command),
        Err(error) => Err(error.status(if starts_session { START_FAILED } else { 1 })),
    };
    result.unwrap_or_else(|error| {
        output::print_error(&error);
        error.status.unwrap_or(1)
    })
}

/// A session that has a screen gets a process of its own, so that it can outlive the terminal.
fn with_own_process(
    has_screen: bool,
    run: impl FnOnce(Option<launch::Launcher>) -> Result<u8>,
) -> Result<u8> {
    if has_screen {
        launch::split(|launcher| run(Some(launcher)), &dashboard::visit)
    } else {
        run(None)
    }
}

fn dispatch(command: Option<Command>) -> Result<u8> {
    match command {
        None => dashboard::run(),
        Some(Command::Run(args)) => {
            let name = args.command[0].to_string_lossy().into_owned();
            with_own_process(args.has_screen(), |launcher| run::run(args, launcher))
                .map_err(|error| with_likely_command(error, &name))
        }
        Some(Command::Demo(args)) => {
            with_own_process(!args.interaction.is_headless(), |launcher| {
                demo::run(args, launcher)
            })
        }
        Some(Command::Attach(args)) => attach::run(&args, &dashboard::visit),
        Some(Command::Sessions(args)) => sessions::run(&args),
        Some(Command::Log(args)) => log::run(&args),
        Some(Command::Diff(args)) => diff::run(&args),
        Some(Command::Comment(args)) => comment::run(&args),
        Some(Command::Why(args)) => why::run(&args),
        Some(Command::Undo(args)) => undo::undo(&args),
        Some(Command::Redo(args)) => undo::redo(&args),
        Some(Command::Replay(args)) => replay::run(&args),
        Some(Command::Export(args)) => export::run(&args),
        Some(Command::Verify(args)) => verify::run(&args),
        Some(Command::Search(args)) => search::run(&args),
        Some(Command::Ship(args)) => ship::run(&args),
        Some(Command::Freeze(which)) => freeze::run(&which, Control::Freeze),
        Some(Command::Resume(which)) => freeze::run(&which, Control::Resume),
        Some(Command::Kill(which)) => freeze::run(&which, Control::Kill),
        Some(Command::Pending(args)) => asks::pending(&args),
        Some(Command::Approve(args)) => asks::approve(args),
        Some(Command::Deny(args)) => asks::deny(args),
        Some(Command::Grant(args)) => grant::run(&args),
        Some(Command::Grants(args)) => grant::list(&args),
        Some(Command::Revoke(args)) => grant::revoke(&args),
        Some(Command::Policy(command)) => policy::run(&command),
        Some(Command::Fork(command)) => fork::run(&command),
        Some(Command::Delete(args)) => gc::delete(&args),
        Some(Command::Gc(args)) => gc::run(&args),
        Some(Command::Mcp(args)) => mcp::run(args),
        Some(Command::Pins(args)) => mcp::pins(&args),
        Some(Command::Doctor(args)) => doctor::run(&args),
        Some(Command::Backends(args)) => backends::run(&args),
        Some(Command::Completions { shell }) => manual::completions(shell),
        Some(Command::Man) => manual::man(),
        #[cfg(target_os = "linux")]
        Some(Command::Gvisor { runsc, bundle }) => sandbox::gvisor::outside(&runsc, &bundle),
        #[cfg(target_os = "linux")]
        Some(Command::Bridge { folder }) => sandbox::gvisor::inside(&folder),
        Some(Command::Probe { attempt, target }) => attempt.make(&target).map(|()| 0),
        #[cfg(target_os = "linux")]
        Some(Command::Machine { folder }) => sandbox::vm::run(&folder),
        #[cfg(target_os = "linux")]
        Some(Command::Guest) => sandbox::vm::init(),
        Some(Command::Keep { line }) => sandbox::keep(line),
        Some(Command::Refresh) => crate::network::refresh::serve().map(|()| 0),

        Some(Command::DemoAgent { url }) => agents::demo::run(&url).map(|()| 0),
    }
}

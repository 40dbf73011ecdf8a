//! `chiton run`

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::client::say_farewell;
use super::launch::Launcher;
use super::policy::trust;
use super::{doctor, fork, gc, headless, instructions, output};
use crate::error::{Context, Error, Result};
use crate::event::text::count;
use crate::event::{Mode, SessionId, Severity, Withheld};
use crate::gate::Gate;
use crate::network::Override;
use crate::policy::backend::BackendKind;
use crate::policy::budget::Budget;
use crate::policy::hosts::HostPattern;
use crate::policy::known::KNOWN;
use crate::policy::layers::is_profile_file;
use crate::policy::{Flags, Policy};
use crate::progress::Progress;
use crate::protocol::Farewell;
use crate::review::{Review, StoredReview};
use crate::sandbox::probes;
use crate::session::{self, Ending, Prepared, START_FAILED, Settings};
use crate::terminal::Terminal;
use crate::ui;

/// How much of the agent's scrollback is left on the user's terminal afterwards.
const LINES_LEFT_BEHIND: i32 = 1000;

/// For `--fail-on`.
const FAILED_CHECK: u8 = 123;

#[derive(Default, clap::Args)]
pub struct Interaction {
    /// [default: review in a terminal, auto when headless]
    #[arg(long)]
    mode: Option<Mode>,
    /// No UI; standard streams are passed through. Implied without a terminal
    #[arg(long)]
    pub headless: bool,
    /// When headless, how long an ask waits for `chiton approve` before it is denied
    #[arg(long, value_name = "SECONDS", default_value = "0", value_parser = seconds)]
    ask_timeout: Duration,
}

impl Interaction {
    pub fn is_headless(&self) -> bool {
        self.headless || !ui::has_terminal()
    }
}

pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    text.parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("write a number of seconds, 0 or more")
}

/// `NAME` or `NAME=VALUE`.
fn variable(text: &str) -> Result<(String, Option<String>), &'static str> {
    let Some((name, value)) = text.split_once('=') else {
        return Ok((text.into(), None));
    };
    if name.is_empty() || name.contains('*') {
        return Err("write one variable's name before the =");
    }
    if KNOWN.variables.proxies.contains(name) || name.starts_with("CHITON_") {
        return Err(
            "chiton sets this one itself; it takes a proxy of yours from its own environment",
        );
    }
    Ok((name.into(), Some(value.into())))
}

#[derive(Default, clap::Args)]
pub struct Options {
    /// A built-in profile, one in your config folder, or a TOML file [default: from the command's name]
    #[arg(long, value_name = "NAME|FILE")]
    pub profile: Option<String>,
    /// Use that profile alone: no config.toml, .chiton.toml or saved grant
    #[arg(long)]
    fixed: bool,
    #[command(flatten)]
    pub interaction: Interaction,
    /// `chiton backends` compares them [default: supervised; on macOS, static]
    #[arg(long, value_parser = PossibleValuesParser::new(["supervised", "static", "gvisor", "vm"]).try_map(|name| name.parse::<BackendKind>()))]
    backend: Option<BackendKind>,
    /// Run doctor's live probes first, and start only if all hold. The first launch on a Mac always does
    #[arg(long)]
    probe_first: bool,
    /// Let the agent read this file or folder
    #[arg(long, value_name = "PATH")]
    read: Vec<PathBuf>,
    /// Let the agent change this file or folder
    #[arg(long, value_name = "PATH")]
    write: Vec<PathBuf>,
    /// Pass this environment variable to the agent as it is, or set it
    #[arg(long, value_name = "NAME[=VALUE]", value_parser = variable)]
    env: Vec<(String, Option<String>)>,
    /// Let the agent reach this host; 127.0.0.1:PORT opens one port of this machine
    #[arg(long, value_name = "HOST[:PORT]")]
    pub allow_host: Vec<HostPattern>,
    /// Connect to ADDRESS whenever the allowed host NAME is asked for
    #[arg(long, value_name = "NAME=ADDRESS")]
    resolve: Vec<Override>,
    #[command(flatten)]
    budget: Budget,
    /// Exit with 123 if the command succeeds and there were any of these
    #[arg(long, value_name = "WHAT", value_delimiter = ',')]
    fail_on: Vec<FailOn>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum FailOn {
    /// Anything denied, but for the agent's own housekeeping
    Denials,
    Findings,
    HighFindings,
}

impl FailOn {
    /// As in "2 denials". None if there were none.
    fn describe(self, review: &Review, has_housekeeping: bool) -> Option<String> {
        let findings = |least| {
            review
                .findings
                .iter()
                .filter(|finding| finding.severity >= least)
                .count()
        };
        let (number, noun) = match self {
            Self::Denials if has_housekeeping => (review.denials.len(), "denial"),
            Self::Denials => (review.denials.len() + review.outside.blocks.len(), "denial"),
            Self::Findings => (findings(Severity::Low), "finding"),
            Self::HighFindings => (findings(Severity::High), "high finding"),
        };
        (number > 0).then(|| count(number, noun))
    }
}

#[derive(Default, clap::Args)]
#[command(after_help = "Example:\n  chiton run --mode auto --allow-host example.com -- claude")]
pub struct Args {
    #[command(flatten)]
    pub options: Options,
    /// Work in a copy of the workspace, or go back to the one with this name; `chiton fork` then merges or discards it
    #[arg(long, value_name = "NAME", require_equals = true, value_parser = fork::name)]
    fork: Option<Option<String>>,
    /// The same, from how a call left things; 0 is the start of the session
    #[arg(long, value_name = "[SESSION:]CALL")]
    fork_from: Option<fork::ForkPoint>,
    /// Start it with a screen that no terminal shows yet, and print its id; `chiton attach` shows it
    #[arg(long, conflicts_with = "headless")]
    detach: bool,
    /// The agent, or any other command, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

impl Args {
    pub fn has_screen(&self) -> bool {
        self.detach || !self.options.interaction.is_headless()
    }

    pub fn of(command: Vec<OsString>) -> Self {
        Self {
            command,
            ..Self::default()
        }
    }
}

/// With no `launcher`, it is headless.
pub fn run(args: Args, launcher: Option<Launcher>) -> Result<u8> {
    run_session(args, launcher, |_| {
        "chiton log, chiton diff, chiton undo, chiton replay".into()
    })
}

/// Runs a session to its end. `next_steps` says how to review it.
pub fn run_session(
    args: Args,
    launcher: Option<Launcher>,
    next_steps: impl Fn(&SessionId) -> String,
) -> Result<u8> {
    let fail_on = args.options.fail_on.clone();
    let is_detached = args.detach;
    let conclude =
        |gate: &Gate, ending| farewell(gate, ending, &fail_on, &next_steps(&gate.context.session));
    let run = || {
        let prepared = get_ready(args, launcher.is_none())?;
        let Some(launcher) = launcher else {
            let (gate, ending) = headless::wait(session::start(prepared, None)?);
            return Ok(say_farewell(&conclude(&gate, ending)));
        };
        output::say(&prepared.policy.overview().join("; "));
        let withheld = &prepared.policy.env.withheld;
        let summary = Withheld::summary(withheld);
        if let Some(summary) = &summary {
            output::say(summary);
        }
        let may_matter = withheld
            .first()
            .is_some_and(|first| first.cause.may_matter());
        let first_notice = prepared
            .warnings
            .first()
            .cloned()
            .or(summary.filter(|_| may_matter));
        launcher.host(prepared, first_notice, is_detached, conclude)
    };
    run().map_err(|error: Error| Error {
        status: error.status.or(Some(START_FAILED)),
        ..error
    })
}

fn farewell(gate: &Gate, ending: Ending, fail_on: &[FailOn], next_steps: &str) -> Farewell {
    let mut farewell = Farewell {
        status: ending.status,
        ..Farewell::default()
    };
    if let Some(terminal) = &ending.terminal {
        farewell.scrollback = scrollback(terminal);
        if let Ok(summary) = summary(gate, ending.status != 0) {
            farewell.summary = summary;
            farewell.summary.push(format!("  next: {next_steps}"));
        }
    }
    if gate.policy.places.origin.is_some() {
        farewell.summary.extend([
            format!("the fork is in {}", gate.policy.places.workspace.display()),
            "  next: chiton fork diff, chiton fork merge, chiton fork discard".into(),
        ]);
    }
    farewell
        .problems
        .extend(gc::run_if_due(&gate.context.store, &gate.policy).err());
    farewell.problems.extend(ending.problems);
    if ending.status == 0
        && !fail_on.is_empty()
        && let Err(error) = check_fail_on(fail_on, gate)
    {
        farewell.status = error.status.unwrap_or(1);
        farewell.problems.push(error);
    }
    farewell
}

/// All that is checked, asked and said before the start.
fn get_ready(args: Args, is_headless: bool) -> Result<Prepared> {
    let can_ask = !is_headless && ui::has_terminal();
    if can_ask && !args.options.fixed {
        trust::offer(args.options.profile.as_deref(), &args.command)?;
    }
    let probe_first = args.options.probe_first;
    let is_a_probe = args
        .command
        .get(1)
        .is_some_and(|word| word == probes::COMMAND);
    let mut prepared = prepare(args, is_headless)?;
    if !is_a_probe {
        doctor::self_test(&prepared.policy, probe_first)?;
    }
    if !prepared.is_gateway {
        instructions::review(&prepared.store, &prepared.policy, !can_ask)?;
    }
    let mut progress = output::Progress::new("saving the workspace");
    prepared.take_baseline(&mut |done, total| progress.show(done as u64, total as u64))?;
    drop(progress);
    for warning in &prepared.warnings {
        output::say(warning);
    }
    Ok(prepared)
}

fn scrollback(terminal: &Terminal) -> String {
    let mut text = String::new();
    for row in terminal.emulator().last_rows(LINES_LEFT_BEHIND) {
        row.write(&mut text);
        text.push('\n');
    }
    text
}

fn load_review<'a>(gate: &'a Gate, progress: Progress<'a>) -> Result<StoredReview<'a>> {
    StoredReview::load(
        &gate.context.store,
        &gate.context.session,
        &gate.policy.places.workspace,
        progress,
    )
}

fn summary(gate: &Gate, has_failed: bool) -> Result<Vec<String>> {
    let stored = load_review(gate, Progress::NONE)?;
    let changed_files = stored.changed_files()?;
    Ok(stored
        .review
        .summary(&gate.context.session, changed_files, has_failed))
}

fn check_fail_on(fail_on: &[FailOn], gate: &Gate) -> Result<()> {
    let review = load_review(gate, Progress::NONE)?.review;
    let causes: Vec<_> = fail_on
        .iter()
        .filter_map(|kind| kind.describe(&review, gate.policy.adapter.is_some()))
        .collect();
    if causes.is_empty() {
        return Ok(());
    }
    let cause = format!(
        "session {} had {}",
        gate.context.session,
        causes.join(" and ")
    );
    Err(Error::new(cause)
        .hint("`chiton log` lists them")
        .status(FAILED_CHECK))
}

fn prepare(
    Args {
        options: args,
        fork,
        fork_from,
        command,
        detach: _,
    }: Args,
    is_headless: bool,
) -> Result<Prepared> {
    let absolute = |paths: Vec<PathBuf>| {
        paths
            .iter()
            .map(|path| std::path::absolute(path).context("bad path"))
            .collect::<Result<_>>()
    };
    let read = absolute(args.read)?;
    let write = absolute(args.write)?;
    let flags = Flags {
        read,
        write,
        env: args.env.iter().map(|(name, _)| name.clone()).collect(),
        env_values: args
            .env
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .collect(),
        hosts: args.allow_host,
        budget: args.budget,
        backend: args.backend.unwrap_or_default(),
        ..Flags::default()
    };
    let mut settings = Settings {
        argv: command,
        profile: args.profile,
        is_fixed: args.fixed,
        mode: args.interaction.mode.unwrap_or(if is_headless {
            Mode::Auto
        } else {
            Mode::Review
        }),
        flags,
        origin: None,
        overrides: args.resolve,
        ask_timeout: is_headless.then_some(args.interaction.ask_timeout),
    };
    if fork.is_some() || fork_from.is_some() {
        // What cannot start should fail before the copy is made.
        let Prepared { policy, .. } = Prepared::new(settings.clone())?;
        enter_fork(
            &mut settings,
            &policy,
            fork.flatten().as_deref(),
            fork_from.as_ref(),
        )?;
    }
    Prepared::new(settings)
}

/// Makes the fork's copy of the workspace the current folder.
fn enter_fork(
    settings: &mut Settings,
    policy: &Policy,
    name: Option<&str>,
    from: Option<&fork::ForkPoint>,
) -> Result<()> {
    // A relative path would mean another file there.
    if let Some(file) = settings
        .profile
        .as_mut()
        .filter(|name| is_profile_file(name))
    {
        *file = policy
            .resolve(file, &policy.places.workspace)
            .to_string_lossy()
            .into();
    }
    std::env::set_current_dir(fork::enter(policy, name, from, &settings.argv)?)
        .context("cannot enter the fork")?;
    settings.origin = Some(policy.places.workspace.clone());
    Ok(())
}

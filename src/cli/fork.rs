//! `chiton fork`, and the making of one for `chiton run --fork`.

use std::path::{Path, PathBuf};

use super::undo::{Consent, resolve};
use super::{diff, open_store, output};
use crate::changes::fork::{self, Merge, Part, Progress};
use crate::changes::{Folds, Listing};
use crate::error::{Error, Result};
use crate::event::text::{count, short_path};
use crate::event::{CallId, Folding};
use crate::policy::layers::Layers;
use crate::policy::{Flags, Places, Policy};
use crate::review::preview::{in_use, preview};
use crate::sandbox;
use crate::timeline::{Fork, SessionInfo, Store};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print what a merge would change, as a patch
    #[command(after_help = "Example:\n  chiton fork diff src")]
    Diff(Target),
    /// Bring all of a fork, or some files or hunks, into the workspace
    #[command(
        after_help = "Examples:\n  chiton fork merge\n  chiton fork merge src/main.rs --hunk 2"
    )]
    Merge {
        #[command(flatten)]
        target: Target,
        /// Only this hunk of the one file, counted from 1 in `chiton fork diff`
        #[arg(long, value_name = "N")]
        hunk: Vec<usize>,
        #[command(flatten)]
        consent: Consent,
    },
    /// Delete a fork
    #[command(after_help = "Example:\n  chiton fork discard --yes")]
    Discard {
        /// The fork's session [default: this workspace's latest]
        session: Option<PathBuf>,
        #[command(flatten)]
        consent: Consent,
    },
}

#[derive(Clone, clap::Args)]
pub struct Target {
    /// The fork's session [default: this workspace's latest], then the files or folders to take
    #[arg(value_name = "[SESSION] [PATH]")]
    words: Vec<PathBuf>,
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

/// Returns the workspace of the new fork.
pub fn create(policy: &Policy, from: Option<&ForkPoint>) -> Result<PathBuf> {
    let store = open_store()?;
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
        &store,
        policy,
        session.as_ref().zip(from.map(|from| from.call)),
        &mut show,
    )
}

/// A fork, and the sessions that ran in it, oldest first.
pub struct FoundFork {
    pub fork: Fork,
    pub sessions: Vec<SessionInfo>,
}

impl FoundFork {
    pub fn of(fork: Fork, all: &[SessionInfo]) -> Self {
        Self {
            sessions: all
                .iter()
                .rev()
                .filter(|session| session.workspace.starts_with(&*fork.root))
                .cloned()
                .collect(),
            fork,
        }
    }

    pub fn plan(&self, store: &Store, part: &Part) -> Result<Merge> {
        let places = Places {
            workspace: self.fork.origin.0.clone(),
            ..Places::discover()?
        };
        let policy = Policy::new(
            Layers::load(None, Path::new(""), &places)?,
            Flags::default(),
            places,
        )?;
        Merge::plan(
            store,
            &self.fork,
            &self.sessions,
            part,
            &|path| policy.files.is_unversioned(path),
            sandbox::PROBE,
        )
    }

    fn check_ended(&self) -> Result<()> {
        let running = self.sessions.iter().find(|session| session.running);
        match running {
            Some(session) => Err(Error::new(format!(
                "session {} is still working in the fork",
                session.id
            ))
            .hint("end it first")),
            None => Ok(()),
        }
    }
}

impl Target {
    fn find(&self, store: &Store) -> Result<(FoundFork, SessionInfo, Vec<PathBuf>)> {
        let sessions = store.sessions()?;
        let here = Places::discover()?.workspace;
        let is_session = |word: &&str| {
            word.len() >= 4
                && sessions
                    .iter()
                    .any(|session| session.id.0.starts_with(word))
        };
        let named = self
            .words
            .first()
            .and_then(|word| word.to_str())
            .filter(is_session);
        let latest = || {
            here.ancestors().find_map(|folder| {
                sessions
                    .iter()
                    .find(|session| session.fork_of.is_some() && session.belongs_to(folder))
            })
        };
        let below = || {
            sessions.iter().find(|session| {
                session
                    .fork_of
                    .as_ref()
                    .is_some_and(|of| of.starts_with(&here))
            })
        };
        let session = match named {
            Some(name) => Some(store.find_session(Some(name), &here)?),
            None => latest().or_else(below).cloned(),
        };
        let fork = store.forks().list()?.into_iter().find(|fork| {
            session
                .as_ref()
                .is_some_and(|session| session.workspace.starts_with(&*fork.root))
        });
        let (fork, session) = fork.zip(session).ok_or_else(|| {
            Error::new("there is no such fork").hint(
                "`chiton sessions` lists those of other folders; `chiton --fork AGENT` makes one",
            )
        })?;
        let paths = self
            .words
            .iter()
            .skip(usize::from(named.is_some()))
            .map(|word| path_in_fork(word, &fork))
            .collect::<Result<_>>()?;
        Ok((FoundFork::of(fork, &sessions), session, paths))
    }
}

/// Takes a path in the fork or in its origin, and makes it relative to their top.
fn path_in_fork(word: &Path, fork: &Fork) -> Result<PathBuf> {
    let path = resolve(word)?;
    let name = [&fork.root, &fork.origin]
        .iter()
        .find_map(|top| path.strip_prefix(&top.0).ok().map(Path::to_owned));
    let exists = |name: &PathBuf| {
        [&fork.root, &fork.origin]
            .iter()
            .any(|top| top.join(name).symlink_metadata().is_ok())
    };
    name.filter(exists).ok_or_else(|| {
        Error::new(format!(
            "`{}` is neither a session nor a path of the fork",
            word.display()
        ))
        .hint("`chiton sessions` lists the sessions, and `chiton fork diff` the paths")
    })
}

/// With those open that the user has named.
fn folds(fork: &Fork, part: &Part) -> Folds {
    let named = part.paths.iter().map(|path| fork.origin.join(path));
    Folds::new(&fork.origin, &Folding::default()).opening(named.collect())
}

fn branches(merge: &Merge) -> impl Iterator<Item = String> {
    merge.branches.iter().map(|branch| {
        if branch.repository.as_os_str().is_empty() {
            format!("branch  {}", branch.name)
        } else {
            format!("branch  {} in {}", branch.name, branch.repository.display())
        }
    })
}

pub fn run(command: &Command) -> Result<u8> {
    let store = open_store()?;
    let target = match command {
        Command::Diff(target) | Command::Merge { target, .. } => target.clone(),
        Command::Discard { session, .. } => Target {
            words: session.iter().cloned().collect(),
        },
    };
    let (found, session, paths) = target.find(&store)?;
    let mut part = Part {
        paths,
        hunks: Vec::new(),
    };
    match command {
        Command::Diff(_) => {
            print_diff(&store, &found, &part)?;
        }
        Command::Merge { hunk, consent, .. } => {
            found.check_ended()?;
            part.hunks.extend(hunk);
            merge(&store, &found, &session, &part, consent)?;
        }
        Command::Discard { .. } if !part.paths.is_empty() => {
            return Err(Error::new("a fork is discarded as a whole")
                .hint("merge the paths that you want first"));
        }
        Command::Discard { consent, .. } => {
            found.check_ended()?;
            discard(&store, &found, &part, consent)?;
        }
    }
    Ok(0)
}

fn print_diff(store: &Store, found: &FoundFork, part: &Part) -> Result<()> {
    let fork = &found.fork;
    let mut merge = found.plan(store, part)?;
    for conflict in &merge.conflicts {
        output::say(&format!(
            "conflict: {}: {}",
            short_path(&conflict.path, &fork.origin),
            conflict.why
        ));
    }
    for line in branches(&merge) {
        output::say(&format!("a merge also brings the {line}"));
    }
    merge.changes.append(&mut merge.unmerged);
    diff::print(
        || merge.changes.iter().cloned(),
        &folds(fork, part),
        &store.blobs,
        &output::Stages::default(),
    )?;
    Ok(())
}

fn merge(
    store: &Store,
    found: &FoundFork,
    session: &SessionInfo,
    part: &Part,
    consent: &Consent,
) -> Result<()> {
    let fork = &found.fork;
    let merge = found.plan(store, part)?;
    let files = preview(
        &Listing::of_restore(&merge.changes, &folds(fork, part)),
        &merge.conflicts,
        &merge.notes,
        ["delete", "add   ", "change"],
        &fork.origin,
    );
    let lines = in_use(&merge.writers, &fork.origin)
        .into_iter()
        .chain(files)
        .chain(branches(&merge));
    let head = if merge.is_empty() {
        "Nothing is left to merge of"
    } else {
        "Merge"
    };
    output::lines(
        [format!("{head} fork {}", session.id)]
            .into_iter()
            .chain(lines.map(|line| format!("  {line}"))),
    )?;
    merge.check(fork)?;
    if merge.is_empty() || consent.is_given()? {
        let has_changes = !merge.changes.is_empty();
        let has_branches = !merge.branches.is_empty();
        merge.apply(store, fork, session)?;
        if has_changes {
            output::say("done; `chiton undo` takes the files back");
        }
        if has_branches {
            output::say("no branch of yours has moved; git can merge or delete the new ones");
        }
    }
    Ok(())
}

fn discard(store: &Store, found: &FoundFork, part: &Part, consent: &Consent) -> Result<()> {
    let fork = &found.fork;
    let lost = found
        .plan(store, part)
        .map_or("it cannot be read".into(), |merge| {
            format!(
                "{} and {} not merged",
                count(merge.changes.len() + merge.conflicts.len(), "path"),
                count(merge.branches.len(), "new head")
            )
        });
    output::lines([format!("Delete {} for good: {lost}", fork.root.display())])?;
    if consent.is_given()? {
        fork::discard(store, fork)?;
    }
    Ok(())
}

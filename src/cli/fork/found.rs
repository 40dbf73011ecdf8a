//! Finds the fork that a command means.

use std::path::{Path, PathBuf};

use crate::changes::fork::{Merge, Part};
use crate::cli::undo::resolve;
use crate::error::{Error, Result};
use crate::policy::layers::Layers;
use crate::policy::{Flags, Places, Policy};
use crate::sandbox;
use crate::timeline::{Fork, SessionInfo, Store};

#[derive(Clone, clap::Args)]
pub struct Target {
    /// The fork's name or session [default: this workspace's latest], then the files or folders to take
    #[arg(value_name = "[FORK] [PATH]")]
    pub words: Vec<PathBuf>,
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

    /// The one that was entered last comes first.
    pub fn all(store: &Store) -> Result<Vec<Self>> {
        let sessions = store.sessions()?;
        let forks = store.forks().list()?.into_iter();
        let mut all: Vec<_> = forks.map(|fork| Self::of(fork, &sessions)).collect();
        all.sort_by_key(|found| {
            std::cmp::Reverse(found.sessions.last().map(|session| session.started))
        });
        Ok(all)
    }

    /// Whether it is a fork of the project that `folder` is in, or that `folder` is a fork of.
    pub fn is_of(&self, folder: &Path, all: &[Self]) -> bool {
        let around = all
            .iter()
            .find(|other| folder.starts_with(&*other.fork.root));
        around
            .map_or(folder, |other| &other.fork.origin)
            .starts_with(&*self.fork.origin)
    }

    pub fn plan(&self, store: &Store, part: &Part) -> Result<Merge> {
        if !self.fork.origin.is_dir() {
            let cause = format!(
                "{} is a fork of {}, which is gone",
                self.fork.name(),
                self.fork.origin.display()
            );
            return Err(Error::new(cause).hint(format!(
                "move the project back for the merge, or copy from {}",
                self.fork.root.display()
            )));
        }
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

    pub fn check_ended(&self) -> Result<()> {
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
    pub fn find(&self, store: &Store) -> Result<(FoundFork, SessionInfo, Vec<PathBuf>)> {
        let sessions = store.sessions()?;
        let here = Places::discover()?.workspace;
        let is_session = |word: &&str| {
            word.len() >= 4
                && sessions
                    .iter()
                    .any(|session| session.id.0.starts_with(word))
        };
        let first = self.words.first().and_then(|word| word.to_str());
        let forks = FoundFork::all(store)?;
        let mut called: Vec<_> = forks
            .iter()
            .filter(|found| Some(&*found.fork.name()) == first)
            .collect();
        // From elsewhere, a name counts if it is the only one, and no path.
        if called.len() > 1 || first.is_some_and(|word| Path::new(word).exists()) {
            called.retain(|found| found.is_of(&here, &forks));
        }
        let by_name = called.first().and_then(|found| found.sessions.last());
        let named = by_name
            .map(|session| &*session.id.0)
            .or(first.filter(is_session));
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
            Error::new("there is no such fork")
                .hint("`chiton fork list` shows them all; `chiton --fork AGENT` makes one")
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
            "`{}` is neither a session nor a path of the fork, nor a fork's name",
            word.display()
        ))
        .hint("`chiton fork list` shows the forks, and `chiton fork diff` the paths")
    })
}

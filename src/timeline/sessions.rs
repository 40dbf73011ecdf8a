//! The list of sessions, and which of them are running.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use rusqlite::OptionalExtension;
use serde::Serialize;

use super::{Store, damaged};
use crate::error::{Context, Error, Result};
use crate::event::{FilePath, SessionId, redact};

#[derive(Debug, Clone, Serialize)]
pub struct SessionInfo {
    pub id: SessionId,
    pub started: Timestamp,
    pub workspace: FilePath,
    /// For a session in a fork that is still there, the workspace that it is a copy of.
    pub fork_of: Option<FilePath>,
    pub command: String,
    pub calls: u32,
    pub running: bool,
    /// None while it runs, and after a crash.
    pub status: Option<u8>,
}

impl SessionInfo {
    pub fn belongs_to(&self, workspace: &Path) -> bool {
        *self.workspace == *workspace || self.fork_of.as_deref() == Some(workspace)
    }
}

/// The sole right to append to a session. The kernel releases it when its holder dies.
pub struct Claim {
    _lock: File,
}

impl Store {
    pub fn create_session(&self, workspace: &Path, command: &str) -> Result<(SessionId, Claim)> {
        let mut random = [0; 4];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())
            .context("cannot make a session id")?;
        let id = SessionId(format!("{:08x}", u32::from_ne_bytes(random)));
        let claim =
            self.claim(&id)?.ok_or_else(|| Error::new(format!("session {id} exists")).hint("start again"))?;
        let row =
            [&id.0, &Timestamp::now().to_string(), &FilePath::from(workspace).encode(), &redact(command)];
        self.with(|db| db.execute("INSERT INTO sessions VALUES (?, ?, ?, ?)", row))?;
        Ok((id, claim))
    }

    /// None while another process holds the session.
    pub fn claim(&self, session: &SessionId) -> Result<Option<Claim>> {
        let path = self.run_folder().join(format!("{session}.lock"));
        let step = format!("cannot lock {}", path.display());
        let lock = File::options().create(true).append(true).open(&path).context(&step)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => Ok(None),
            result => result.map(|()| Some(Claim { _lock: lock })).context(step),
        }
    }

    /// A shared lock, so that two who look at once do not take each other for the session.
    fn is_held(&self, session: &SessionId) -> bool {
        File::open(self.run_folder().join(format!("{session}.lock")))
            .is_ok_and(|lock| lock.try_lock_shared().is_err())
    }

    /// Newest first.
    pub fn sessions(&self) -> Result<Vec<SessionInfo>> {
        let mut sessions: Vec<SessionInfo> = self.with(|db| {
            db.prepare(
                "SELECT id, started, workspace, command,
                    (SELECT count(*) FROM events WHERE session = id AND kind IN ('call', 'end') AND kind = 'call'),
                    (SELECT body ->> 'status' FROM events WHERE session = id AND kind IN ('call', 'end') AND kind = 'end')
                 FROM sessions ORDER BY rowid DESC",
            )?
            .query_map([], |row| {
                Ok(SessionInfo {
                    id: SessionId(row.get(0)?),
                    started: row.get::<_, String>(1)?.parse().map_err(damaged)?,
                    workspace: FilePath::decode(row.get_ref(2)?.as_str()?),
                    command: row.get(3)?,
                    calls: row.get(4)?,
                    status: row.get(5)?,
                    running: false, fork_of: None,
                })
            })?
            .collect()
        })?;
        for session in sessions.iter_mut().filter(|session| session.status.is_none()) {
            session.running = self.is_held(&session.id);
        }
        for fork in self.forks()? {
            for session in &mut sessions {
                let inside = session.workspace.strip_prefix(&*fork.root).ok();
                session.fork_of = inside
                    .map(|inside| fork.origin.iter().chain(inside).collect::<PathBuf>().into())
                    .or(session.fork_of.take());
            }
        }
        Ok(sessions)
    }

    pub fn first_prompt(&self, session: &SessionId) -> Result<Option<String>> {
        let query = "SELECT body ->> 'prompt' FROM events WHERE session = ? AND seq < 2000 AND kind = 'turn' ORDER BY seq";
        self.with(|db| db.prepare_cached(query)?.query_row([&session.0], |row| row.get(0)).optional())
    }

    /// The session whose id starts with `name`, or else the latest of the workspace that holds `folder`.
    pub fn find_session(&self, name: Option<&str>, folder: &Path) -> Result<SessionInfo> {
        let sessions = self.sessions()?;
        let listed = "`chiton sessions` lists them all";
        let Some(name) = name else {
            let latest = folder
                .ancestors()
                .find_map(|folder| sessions.iter().find(|session| session.belongs_to(folder)));
            return latest.cloned().ok_or_else(|| {
                Error::new(format!("no session has run in {}", folder.display()))
                    .hint(format!("start one with `chiton AGENT`, or name one: {listed}"))
            });
        };
        match sessions.iter().filter(|session| session.id.0.starts_with(name)).collect::<Vec<_>>()[..] {
            [session] if !name.is_empty() => Ok(session.clone()),
            [] | [_] => Err(Error::new(format!("there is no session `{name}`")).hint(listed)),
            _ => Err(Error::new(format!("several sessions start with `{name}`")).hint(listed)),
        }
    }
}

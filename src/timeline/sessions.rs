//! The list of sessions, and which of them are running.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use rusqlite::OptionalExtension;
use serde::Serialize;

use super::Store;
use super::chain::{self, LedgerAction};
use super::database::{damaged, from_json, path_at};
use crate::error::{Context, Error, Result};
use crate::event::{Body, FilePath, Identity, SessionId, Start, redact};
use crate::os::FileIdentity;

/// The `IN` lets SQLite use the partial index.
const EXIT_STATUS: &str =
    "SELECT body ->> 'status' FROM events WHERE kind IN ('call', 'end') AND kind = 'end'";

#[derive(Debug, Clone, Serialize)]
pub struct SessionInfo {
    pub id: SessionId,
    pub started: Timestamp,
    pub workspace: FilePath,
    /// Where the workspace is now, if it was renamed and the session was looked for from there.
    #[serde(skip)]
    pub location: FilePath,
    #[serde(skip)]
    workspace_inode: Option<FileIdentity>,
    /// For a session in a fork that is still there, the workspace that it is a copy of.
    pub fork_of: Option<FilePath>,
    pub command: String,
    #[serde(flatten)]
    pub identity: Identity,
    pub calls: u32,
    pub running: bool,
    /// None while it runs, and after a crash.
    pub status: Option<u8>,
}

impl SessionInfo {
    pub fn belongs_to(&self, workspace: &Path) -> bool {
        *self.workspace == *workspace
            || *self.location == *workspace
            || self.fork_of.as_deref() == Some(workspace)
    }
}

/// Finds the ended sessions that ran in `folder`, or above it, when that had another name.
fn follow_renames(sessions: &mut [SessionInfo], folder: &Path) {
    for folder in folder.ancestors() {
        let Some(metadata) = folder.symlink_metadata().ok() else {
            continue;
        };
        let inode = crate::os::identity_of(&metadata);
        for session in sessions.iter_mut().filter(|session| !session.running) {
            // With no birth time, a new folder can pass for a deleted one.
            if session.workspace_inode.as_ref() == Some(&inode) && metadata.created().is_ok() {
                session.location = folder.into();
            }
        }
    }
}

/// The sole right to append to a session. The kernel releases it when its holder dies.
pub struct Claim {
    _lock: File,
}

impl Store {
    pub fn create_session(
        &self,
        workspace: &Path,
        command: &str,
        start: Option<Start>,
    ) -> Result<(SessionId, Claim)> {
        let id = SessionId(hex::encode(
            crate::sync::random::<4>().context("cannot make a session id")?,
        ));
        let claim = self
            .claim(&id)?
            .ok_or_else(|| Error::new(format!("session {id} exists")).hint("start again"))?;
        let row = [
            &id.0,
            &Timestamp::now().to_string(),
            &FilePath::from(workspace).encode(),
            &redact(command),
        ];
        self.db.transact(|db| {
            db.execute("INSERT INTO sessions VALUES (?, ?, ?, ?)", row)?;
            self.insert_events(
                db,
                &id,
                &Vec::from_iter(start.map(|start| (None, Body::Start(start)))),
            )?;
            chain::add_to_ledger(db, &self.key, &id, LedgerAction::Created)
        })?;
        Ok((id, claim))
    }

    /// None while another process holds the session.
    pub fn claim(&self, session: &SessionId) -> Result<Option<Claim>> {
        let path = self.run_folder().join(format!("{session}.lock"));
        let step = format!("cannot lock {}", path.display());
        let lock = File::options()
            .create(true)
            .append(true)
            .open(&path)
            .context(&step)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => Ok(None),
            result => result.map(|()| Some(Claim { _lock: lock })).context(step),
        }
    }

    /// Whether a process holds the session's claim. The probe takes a shared lock, so that two probes at
    /// once do not mistake each other for the session.
    pub fn is_held(&self, session: &SessionId) -> bool {
        File::open(self.run_folder().join(format!("{session}.lock")))
            .is_ok_and(|lock| lock.try_lock_shared().is_err())
    }

    /// Check this again after `is_held` says no: the session may have just ended rather than crashed.
    pub(super) fn exit_status(&self, session: &SessionId) -> Result<Option<u8>> {
        let query = format!("{EXIT_STATUS} AND session = ?");
        self.db.read(|db| {
            db.query_row(&query, [&session.0], |row| row.get(0))
                .optional()
        })
    }

    /// Newest first.
    pub fn sessions(&self) -> Result<Vec<SessionInfo>> {
        let mut sessions: Vec<SessionInfo> = self.db.read(|db| {
            db.prepare(&format!(
                "SELECT id, started, workspace, command,
                    (SELECT count(*) FROM events WHERE session = id AND kind IN ('call', 'end') AND kind = 'call'),
                    ({EXIT_STATUS} AND session = id),
                    (SELECT body FROM events WHERE session = id AND seq = 1)
                 FROM sessions ORDER BY rowid DESC"
            ))?
            .query_map([], |row| {
                let workspace = path_at(row, 2)?;
                let start: Option<Start> = from_json(row, 6).ok();
                Ok(SessionInfo {
                    id: SessionId(row.get(0)?),
                    started: row.get::<_, String>(1)?.parse().map_err(damaged)?,
                    location: workspace.clone(),
                    workspace,
                    workspace_inode: start.as_ref().and_then(|start| start.workspace_inode.clone()),
                    command: row.get(3)?,
                    identity: start.map(|start| start.identity).unwrap_or_default(),
                    calls: row.get(4)?,
                    status: row.get(5)?,
                    running: false,
                    fork_of: None,
                })
            })?
            .collect()
        })?;
        for session in sessions
            .iter_mut()
            .filter(|session| session.status.is_none())
        {
            session.running = self.is_held(&session.id);
            if !session.running {
                session.status = self.exit_status(&session.id)?;
            }
        }
        for fork in self.forks().list()? {
            for session in &mut sessions {
                if let Ok(inside) = session.workspace.strip_prefix(&*fork.root) {
                    let original: PathBuf = fork.origin.iter().chain(inside).collect();
                    session.fork_of = Some(original.into());
                }
            }
        }
        Ok(sessions)
    }

    /// Each session with the `seq` of its last event, oldest first.
    pub fn lengths(&self) -> Result<Vec<(SessionId, u64)>> {
        let query = "SELECT id, (SELECT coalesce(max(seq), 0) FROM events WHERE session = id) FROM sessions ORDER BY rowid";
        let read = |row: &rusqlite::Row| {
            Ok((
                SessionId(row.get(0)?),
                row.get::<_, i64>(1)?.cast_unsigned(),
            ))
        };
        self.db
            .read(|db| db.prepare_cached(query)?.query_map([], read)?.collect())
    }

    pub fn first_prompt(&self, session: &SessionId) -> Result<Option<String>> {
        let query = "SELECT body ->> 'prompt' FROM events WHERE session = ? AND seq < 2000 AND kind = 'turn' ORDER BY seq";
        self.db.read(|db| {
            db.prepare_cached(query)?
                .query_row([&session.0], |row| row.get(0))
                .optional()
        })
    }

    /// The session whose id starts with `name`, or else the latest of the workspace that holds `folder`.
    pub fn find_session(&self, name: Option<&str>, folder: &Path) -> Result<SessionInfo> {
        let mut sessions = self.sessions()?;
        follow_renames(&mut sessions, folder);
        let listed = "`chiton sessions` lists them all";
        let Some(name) = name else {
            let latest = folder
                .ancestors()
                .find_map(|folder| sessions.iter().find(|session| session.belongs_to(folder)));
            return latest.cloned().ok_or_else(|| {
                Error::new(format!("no session has run in {}", folder.display())).hint(format!(
                    "start one with `chiton AGENT`, or name one: {listed}"
                ))
            });
        };
        match sessions
            .iter()
            .filter(|session| session.id.0.starts_with(name))
            .collect::<Vec<_>>()[..]
        {
            [session] if !name.is_empty() => Ok(session.clone()),
            [] | [_] => Err(Error::new(format!("there is no session `{name}`")).hint(listed)),
            _ => Err(Error::new(format!("several sessions start with `{name}`")).hint(listed)),
        }
    }
}

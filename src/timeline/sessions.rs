//! The list of sessions, and which of them are running.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension};
use serde::Serialize;

use super::Store;
use super::chain::{self, LedgerAction};
use super::database::{damaged, from_json, path_at};
use super::log::{Beginning, EventText, Log, Record, Segments};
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

fn beginning(workspace: &Path, command: &str) -> Beginning {
    Beginning {
        started: Timestamp::now(),
        workspace: workspace.into(),
        command: redact(command),
    }
}

/// The sole right to append to a session. The kernel releases it when its holder dies.
pub struct Claim {
    _lock: File,
}

impl Store {
    fn claim_new(&self) -> Result<(SessionId, Claim)> {
        let id = SessionId(hex::encode(
            crate::sync::random::<4>().context("cannot make a session id")?,
        ));
        let claim = self
            .claim(&id)?
            .ok_or_else(|| Error::new(format!("session {id} exists")).hint("start again"))?;
        Ok((id, claim))
    }

    /// For a session of chiton's own, which has no log.
    pub fn create_session(&self, workspace: &Path, command: &str) -> Result<(SessionId, Claim)> {
        let (id, claim) = self.claim_new()?;
        self.db
            .transact(|db| self.insert_session(db, &id, &beginning(workspace, command)))?;
        Ok((id, claim))
    }

    /// For an agent's session. It begins in its log, so it does not wait for the database.
    pub fn begin_session(&self, command: &str, start: Start) -> Result<(Log, Claim)> {
        let (id, claim) = self.claim_new()?;
        let beginning = beginning(&start.workspace, command);
        let start = EventText::all_now(&[(None, Body::Start(start))])?;
        let first = [Record::Beginning(beginning)]
            .into_iter()
            .chain(start.into_iter().map(Record::Event));
        Ok((Log::create(&self.folder, &id, first)?, claim))
    }

    /// Ends a session whose command could not be started.
    pub fn abort_session(&self, log: &Log, status: u8) -> Result<()> {
        for end in EventText::all_now(&[(None, Body::End { status })])? {
            log.add(&Record::Event(end));
        }
        log.flush()?;
        self.finish_log(&log.session)
    }

    pub(super) fn insert_session(
        &self,
        db: &Connection,
        id: &SessionId,
        beginning: &Beginning,
    ) -> rusqlite::Result<()> {
        let row = [
            &id.0,
            &beginning.started.to_string(),
            &beginning.workspace.encode(),
            &beginning.command,
        ];
        db.execute("INSERT INTO sessions VALUES (?, ?, ?, ?)", row)?;
        chain::add_to_ledger(db, &self.key, id, LedgerAction::Created)
    }

    /// The sessions whose beginning may not be indexed yet.
    fn beginning_sessions(&self) -> Vec<SessionInfo> {
        let describe = |id: SessionId| {
            let beginning = self.log_of(&id).beginning()?;
            Some(SessionInfo {
                id,
                started: beginning.started,
                location: beginning.workspace.clone(),
                workspace: beginning.workspace,
                workspace_inode: None,
                fork_of: None,
                command: beginning.command,
                identity: Identity::default(),
                calls: 0,
                running: false,
                status: None,
            })
        };
        let sessions = Segments::sessions(&self.folder).into_iter();
        sessions.filter_map(describe).collect()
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
        // The logs are read first, as a session moves from there to the database.
        let mut unlisted = self.beginning_sessions();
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
        unlisted.retain(|new| sessions.iter().all(|listed| listed.id != new.id));
        unlisted.sort_by_key(|session| std::cmp::Reverse(session.started));
        sessions.splice(..0, unlisted);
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

    /// The last `seq` so far, and the tokens that were used after `seq`.
    pub fn tokens_after(&self, session: &SessionId, seq: u64) -> Result<(u64, u64)> {
        let query = "SELECT coalesce(max(seq), ?2), total(iif(kind = 'usage', 0.0 + (body ->> 'input_tokens') + (body ->> 'output_tokens'), 0))
            FROM events WHERE session = ?1 AND seq > ?2";
        self.db.read(|db| {
            db.prepare_cached(query)?
                .query_row((&session.0, seq.cast_signed()), |row| {
                    Ok((
                        row.get::<_, i64>(0)?.cast_unsigned(),
                        row.get::<_, f64>(1)? as u64,
                    ))
                })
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

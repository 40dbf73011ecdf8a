//! A session as a command needs it: a running one through its socket, and an ended one through the store.

use std::time::{Duration, Instant};

use super::message::Command;
use super::socket::Remote;
use crate::changes::recover;
use crate::changes::undo::{FullPlan, History, Plan, Step};
use crate::error::Result;
use crate::event::Change;
use crate::os::Probe;
use crate::progress::Progress;
use crate::timeline::{Claim, SessionInfo, Store};

/// How long to wait for a session that is starting, ending, or held by another command.
const PATIENCE: Duration = Duration::from_secs(10);

/// A session whose timeline is up to date with the disk.
pub struct Handle<'a> {
    remote: Remote<'a>,
    info: &'a SessionInfo,
    probe: Probe,
    /// Held if the session has ended.
    claim: Option<Claim>,
    progress: Progress<'a>,
    /// What `plan_and_keep` has worked out.
    kept: Option<FullPlan>,
}

impl<'a> Handle<'a> {
    pub fn open(store: &'a Store, info: &'a SessionInfo, probe: Probe) -> Result<Self> {
        let remote = Remote {
            store,
            session: &info.id,
        };
        let began = Instant::now();
        loop {
            let claim = store.claim(&info.id)?;
            let settled = if claim.is_some() {
                recover(store, &info.id, probe).map(drop)
            } else {
                remote
                    .execute(Command::Settle)
                    .and_then(|_| store.index(&info.id))
            };
            match settled {
                Ok(()) => {
                    return Ok(Self {
                        remote,
                        info,
                        probe,
                        claim,
                        progress: Progress::NONE,
                        kept: None,
                    });
                }
                Err(error) if claim.is_some() || began.elapsed() > PATIENCE => return Err(error),
                Err(_) => std::thread::sleep(Duration::from_millis(20)),
            }
        }
    }

    /// A running session does the work itself, and reports nothing.
    pub fn reporting(self, progress: Progress<'a>) -> Self {
        Self { progress, ..self }
    }

    pub fn is_running(&self) -> bool {
        self.claim.is_none()
    }

    fn history(&self) -> History<'_> {
        let SessionInfo {
            id,
            workspace,
            location,
            ..
        } = self.info;
        History {
            store: self.remote.store,
            session: id,
            workspace,
            location,
            probe: self.probe,
            progress: self.progress,
        }
    }

    pub fn plan(&self, step: Step) -> Result<Plan> {
        match self.claim {
            Some(_) => Ok(self.history().plan(step)?.plan),
            None => self.remote.plan_from(Command::Plan(step)),
        }
    }

    /// For a `restore` that follows at once, which then need not read every file again to plan. It still checks
    /// each as it replaces it.
    pub fn plan_and_keep(&mut self, step: Step) -> Result<Plan> {
        if self.is_running() {
            return self.plan(step);
        }
        let full = self.history().plan(step)?;
        Ok(self.kept.insert(full).plan.clone())
    }

    /// Returns the changes, unless it is the running session that has made them.
    pub fn restore(mut self, previewed: &Plan) -> Result<Vec<Change>> {
        if self.is_running() {
            return self
                .remote
                .execute(Command::Restore(previewed.clone()))
                .map(|_| Vec::new());
        }
        let fresh = match self.kept.take() {
            Some(kept) => kept,
            None => self.history().plan(previewed.step.clone())?,
        };
        self.history().apply(fresh, previewed)
    }

    /// Ends the agent's processes that stand in the way of `plan`, and plans it again.
    pub fn end_writers(&self, plan: &Plan) -> Result<Plan> {
        match self.claim {
            Some(_) => self.plan(plan.step.clone()),
            None => self.remote.plan_from(Command::EndWriters(plan.clone())),
        }
    }
}

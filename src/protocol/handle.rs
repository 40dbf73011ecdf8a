//! A session as a command needs it: a running one through its socket, and an ended one through the store.

use std::time::{Duration, Instant};

use super::message::Command;
use super::socket::Remote;
use crate::changes::recover;
use crate::changes::undo::{History, Plan, Step};
use crate::error::Result;
use crate::os::Probe;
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
                    });
                }
                Err(error) if claim.is_some() || began.elapsed() > PATIENCE => return Err(error),
                Err(_) => std::thread::sleep(Duration::from_millis(20)),
            }
        }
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
        }
    }

    pub fn plan(&self, step: Step) -> Result<Plan> {
        match self.claim {
            Some(_) => self.history().plan(step),
            None => self.remote.plan_from(Command::Plan(step)),
        }
    }

    pub fn restore(&self, previewed: &Plan) -> Result<()> {
        match self.claim {
            Some(_) => self
                .history()
                .apply(&self.plan(previewed.step.clone())?, previewed),
            None => self
                .remote
                .execute(Command::Restore(previewed.clone()))
                .map(drop),
        }
    }

    /// Ends the agent's processes that stand in the way of `plan`, and plans it again.
    pub fn end_writers(&self, plan: &Plan) -> Result<Plan> {
        match self.claim {
            Some(_) => self.plan(plan.step.clone()),
            None => self.remote.plan_from(Command::EndWriters(plan.clone())),
        }
    }
}

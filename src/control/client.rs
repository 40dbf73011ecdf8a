//! The command line's end: a running session through its socket, and an ended one through the store.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use super::{Order, receive, send, token_path, with_socket};
use crate::changes::recover;
use crate::changes::undo::{History, Plan, Step};
use crate::error::{Context, Error, Result};
use crate::event::{Access, Grant, SessionId};
use crate::gate::{Answer, Approval, Ask};
use crate::timeline::{Claim, SessionInfo, Store};

/// How long to wait for a session that is starting, ending, or held by another command.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Live<'a> {
    pub store: &'a Store,
    pub session: &'a SessionId,
}

impl Live<'_> {
    fn order<T: DeserializeOwned>(&self, order: Order) -> Result<T> {
        let exchange = || {
            let token = std::fs::read_to_string(token_path(self.store, self.session))?;
            let stream = with_socket(self.store, self.session, UnixStream::connect)?;
            send(&stream, &(token, order))?;
            receive::<Result<T>>(&stream)
        };
        let unreachable = |error: Error| {
            error.hint("it may have ended; `chiton sessions` shows which are running")
        };
        exchange()
            .context(format_args!("cannot reach session {}", self.session))
            .map_err(unreachable)?
    }

    pub fn pending(&self) -> Result<Vec<Ask>> {
        self.order(Order::Pending)
    }

    pub fn answer(&self, ask: &str, answer: Answer) -> Result<Vec<Grant>> {
        self.order(Order::Answer(ask.into(), answer))
    }

    pub fn grant(&self, access: Access, approval: Approval) -> Result<Vec<Grant>> {
        self.order(Order::Grant(access, approval))
    }

    pub fn control(&self, action: crate::event::Control) -> Result<()> {
        self.order(Order::Control(action))
    }

    pub fn grants(&self) -> Result<Vec<Grant>> {
        self.order(Order::Grants)
    }

    pub fn revoke(&self, id: &str) -> Result<bool> {
        self.order(Order::Revoke(id.into()))
    }
}

/// A session whose timeline is up to date with the disk.
pub struct Handle<'a> {
    live: Live<'a>,
    info: &'a SessionInfo,
    /// Held if the session has ended.
    claim: Option<Claim>,
}

impl<'a> Handle<'a> {
    pub fn open(store: &'a Store, info: &'a SessionInfo) -> Result<Self> {
        let live = Live {
            store,
            session: &info.id,
        };
        let began = Instant::now();
        loop {
            let claim = store.claim(&info.id)?;
            match if claim.is_some() {
                recover(store, &info.id, crate::sandbox::PROBE).map(drop)
            } else {
                live.order(Order::Settle)
            } {
                Ok(()) => return Ok(Self { live, info, claim }),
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
            store: self.live.store,
            session: id,
            workspace,
            location,
            probe: crate::sandbox::PROBE,
        }
    }

    pub fn plan(&self, step: Step) -> Result<Plan> {
        match self.claim {
            Some(_) => self.history().plan(step),
            None => self.live.order(Order::Plan(step)),
        }
    }

    pub fn restore(&self, previewed: &Plan) -> Result<()> {
        match self.claim {
            Some(_) => self
                .history()
                .apply(&self.plan(previewed.step.clone())?, previewed),
            None => self.live.order(Order::Restore(previewed.clone())),
        }
    }

    /// Ends the agent's processes that stand in the way of `plan`, and plans it again.
    pub fn end_writers(&self, plan: &Plan) -> Result<Plan> {
        match self.claim {
            Some(_) => self.plan(plan.step.clone()),
            None => self.live.order(Order::EndWriters(plan.clone())),
        }
    }
}

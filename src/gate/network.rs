//! Connections to hosts and to unix sockets.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::path::Path;

use super::asks::Reach;
use super::servers::{self, Listener};
use super::{Chore, Gate, Origin, Refusal, Ruling, State, Waiting};
use crate::event::{Access, Action, Body, CallId, Host};
use crate::policy::Verdict;
use crate::sync::lock;

/// A sandboxed process that is connecting to the proxy.
pub struct Peer {
    pub origin: Origin,
    /// Where it thinks that it is connecting, if it does not know of the proxy.
    pub destination: Option<SocketAddr>,
}

impl Gate {
    /// The proxy serves only connections that the supervisor announced by their local port.
    pub fn expect_peer(&self, port: u16, peer: Peer) {
        lock(&self.peers).insert(port, peer);
    }

    pub fn take_peer(&self, port: u16) -> Option<Peer> {
        lock(&self.peers).remove(&port)
    }

    /// None for a port of this machine on which nothing listens.
    pub(super) fn connect_verdict(&self, host: &Host) -> Option<Verdict> {
        match self.policy.judge_host(host).into() {
            Verdict::Ask(reason) if host.is_loopback() => match self.servers.on_port(host.port()) {
                Listener::Nobody => None,
                Listener::Session => Some(Verdict::Allow),
                Listener::Host => Some(Verdict::Ask(reason)),
            },
            verdict => Some(verdict),
        }
    }

    /// Decides and records a connection. Returns the call that it belongs to.
    pub fn connect(&self, origin: &Origin, host: &Host, waiting: Waiting) -> Result<Option<CallId>, Refusal> {
        let verdict = self.connect_verdict(host).ok_or(Refusal::Missing)?;
        let access = Access::Connect(host.clone());
        self.report_raced_reads();
        let mut call = None;
        let outcome = self
            .decide(waiting, |state| self.rule_on_connection(state, origin, &access, &verdict, &mut call));
        let action = if outcome.is_ok() { Action::Allow } else { Action::Deny };
        let event =
            Body::Connect { host: host.name().into(), port: host.port(), program: origin.program(), action };
        self.record(call, event).map_err(|error| Refusal::Denied(error.cause))?;
        outcome.map(|()| call)
    }

    /// `name` is the canonical path of `file`, or with no file `@NAME` for an abstract socket.
    pub fn connect_socket(
        &self,
        origin: &Origin,
        name: &Path,
        file: Option<&OwnedFd>,
        waiting: Waiting,
    ) -> Result<(), Refusal> {
        let listener =
            file.map_or_else(|| self.servers.at_abstract_name(name), |file| self.servers.at_file(file));
        let is_hook = self.recognizer.as_ref().is_some_and(|recognizer| recognizer.is_hook_socket(name));
        let verdict = match listener {
            _ if is_hook && (origin.typed || self.state().calls.of_branch(origin).is_some()) => {
                Verdict::Deny("a tool call may not send hook messages".into())
            }
            Listener::Session => return Ok(()),
            Listener::Nobody => return Err(Refusal::Missing),
            Listener::Host if self.policy.files.is_quiet(name) => return Err(Refusal::Missing),
            Listener::Host => self.policy.socket(name, servers::program_behind(name).as_deref()),
        };
        let access = Access::Socket { path: name.into() };
        self.decide(waiting, |state| self.rule_on_connection(state, origin, &access, &verdict, &mut None))
    }

    fn rule_on_connection(
        &self,
        state: &mut State,
        origin: &Origin,
        access: &Access,
        verdict: &Verdict,
        call: &mut Option<CallId>,
    ) -> Ruling {
        *call = call.or(state.calls.owner(origin, access));
        let is_mcp_host = |recognizer: &dyn super::Recognizer| matches!(access, Access::Connect(host) if recognizer.is_mcp_host(host));
        let is_configured = state.calls.chore(origin) == Some(Chore::Configured)
            || self.recognizer.as_deref().is_some_and(is_mcp_host);
        match verdict {
            Verdict::Allow => Ruling::Pass,
            Verdict::Deny(reason) => state.refuse(*call, access.clone(), reason),
            Verdict::Ask(_) if self.is_allowed(state, *call, access, false) => Ruling::Pass,
            Verdict::Ask(reason) if self.is_own_business(origin, *call) && !is_configured => {
                state.refuse(None, access.clone(), &format!("{reason}, and {}", super::UNASKED))
            }
            Verdict::Ask(reason) => {
                let call = *call.insert(self.call_for(state, origin, access));
                state.ask(self.question(call, origin, access.clone(), reason.clone(), Reach::Effect))
            }
        }
    }
}

//! Connections to hosts and to unix sockets, requests, and the use of ssh keys.

use std::os::fd::OwnedFd;
use std::path::Path;

use super::asks::Reach;
use super::servers::{self, Listener};
use super::{Chore, Gate, Origin, Refusal, Ruling, State, Waiting};
use crate::event::{Access, Action, Body, CallId, Host, HttpRequest};
use crate::policy::Verdict;
use crate::sync::lock;

/// A sandboxed process that is connecting to the proxy, or to the filter before the ssh-agent.
pub struct Peer {
    pub origin: Origin,
    /// Where it thinks that it is connecting, if it does not know of the proxy.
    pub diverted: Option<Diverted>,
}

pub struct Diverted {
    pub host: Host,
    /// The call that it was allowed for, or why it was not.
    pub decision: Result<Option<CallId>, String>,
}

/// The address of a client's own end.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum PeerAddress {
    Port(u16),
    Abstract(Vec<u8>),
}

impl Gate {
    /// Only connections that the supervisor announced are served.
    pub fn expect_peer(&self, address: PeerAddress, peer: Peer) {
        lock(&self.peers).insert(address, peer);
    }

    pub fn take_peer(&self, address: &PeerAddress) -> Option<Peer> {
        lock(&self.peers).remove(address)
    }

    /// Whether everything may go to this host, as opposed to some requests or nothing.
    pub fn is_open(&self, call: Option<CallId>, host: &Host) -> bool {
        self.is_open_in(&self.state(), call, host)
    }

    pub(super) fn is_open_in(&self, state: &State, call: Option<CallId>, host: &Host) -> bool {
        match self.policy.judge_host(host).into() {
            Verdict::Ask(_) => self.is_allowed(state, call, &Access::Connect(host.clone()), false),
            verdict => verdict == Verdict::Allow,
        }
    }

    /// Decides a request on a connection that was allowed for `call`.
    pub fn request(
        &self,
        origin: &Origin,
        mut call: Option<CallId>,
        request: &HttpRequest,
        waiting: Waiting,
    ) -> Result<(), Refusal> {
        let origin = &self.identify(origin, &request.host);
        let verdict = match self.policy.judge_request(request) {
            Some(judgement) => judgement.into(),
            None if self.policy.allows_requests_to(&request.host)
                && !self.is_open(call, &request.host) =>
            {
                Verdict::Ask("only some requests to this host are allowed".into())
            }
            None => return Ok(()),
        };
        let access = Access::Request(request.clone());
        self.decide(waiting, |state| {
            self.rule_on_connection(state, origin, &access, &verdict, &mut call)
        })
    }

    /// Decides and records one signature. `about` says what it is for.
    pub fn use_key(
        &self,
        origin: &Origin,
        key: &Access,
        about: &str,
        waiting: Waiting,
    ) -> Result<(), Refusal> {
        let verdict = self
            .limiting_rule(key)
            .unwrap_or(Verdict::Ask(about.into()));
        let mut call = None;
        self.look_back()?;
        self.decide(waiting, |state| {
            let ruling = self.rule_on_send(state, origin, key, &verdict, &mut call);
            if matches!(ruling, Ruling::Pass) {
                state.note_rule(call, Action::Allow, about, Some(key.clone()));
            }
            ruling
        })
    }

    /// None for a port of this machine on which nothing listens.
    pub(super) fn connect_verdict(&self, host: &Host) -> Option<Verdict> {
        match self.policy.judge_host(host).into() {
            Verdict::Ask(_) if self.policy.allows_requests_to(host) => Some(Verdict::Allow),
            Verdict::Ask(reason) if host.is_loopback() && self.scans.is_none() => {
                match self.servers.on_port(host.port()) {
                    Listener::Nobody => None,
                    Listener::Session => Some(Verdict::Allow),
                    Listener::Host => Some(Verdict::Ask(reason)),
                }
            }
            verdict => Some(verdict),
        }
    }

    /// Decides and records a connection. Returns the call that it belongs to.
    pub fn connect(
        &self,
        origin: &Origin,
        host: &Host,
        waiting: Waiting,
    ) -> Result<Option<CallId>, Refusal> {
        let verdict = self.connect_verdict(host).ok_or(Refusal::Missing)?;
        let origin = &self.identify(origin, host);
        let access = Access::Connect(host.clone());
        let mut call = None;
        let is_exempt = self.is_exempt(origin, host);
        if !is_exempt {
            self.look_back()?;
        }
        let rule = if is_exempt {
            Self::rule_on_connection
        } else {
            Self::rule_on_send
        };
        let outcome = self.decide(waiting, |state| {
            rule(self, state, origin, &access, &verdict, &mut call)
        });
        if outcome.is_ok() && !is_exempt {
            self.trace_fetch(origin, call, host);
        }
        if !is_exempt {
            self.state().check_drift(call, host.name());
        }
        let action = if outcome.is_ok() {
            Action::Allow
        } else {
            Action::Deny
        };
        let event = Body::Connect {
            host: host.name().into(),
            port: host.port(),
            program: origin.program(),
            action,
        };
        self.record_first(call, event, waiting)?;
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
        let is_hook = self
            .recognizer
            .as_ref()
            .is_some_and(|recognizer| recognizer.is_hook_socket(name));
        let listener = match file {
            Some(file) => self.servers.at_file(file),
            // chiton holds that name, which spares a reading of all the machine's sockets.
            None if is_hook => Listener::Session,
            None => self.servers.at_abstract_name(name),
        };
        let verdict = match listener {
            _ if is_hook && (origin.typed || self.state().calls.of_branch(origin).is_some()) => {
                Verdict::Deny("a tool call may not send hook messages".into())
            }
            Listener::Session => return Ok(()),
            Listener::Nobody => return Err(Refusal::Missing),
            Listener::Host if self.policy.files.is_quiet(name) => return Err(Refusal::Missing),
            Listener::Host => self
                .policy
                .socket(name, servers::program_behind(name).as_deref()),
        };
        let access = Access::Socket { path: name.into() };
        self.look_back()?;
        self.decide(waiting, |state| {
            self.rule_on_send(state, origin, &access, &verdict, &mut None)
        })
    }

    fn rule_on_send(
        &self,
        state: &mut State,
        origin: &Origin,
        access: &Access,
        verdict: &Verdict,
        call: &mut Option<CallId>,
    ) -> Ruling {
        let ruling = self.rule_on_connection(state, origin, access, verdict, call);
        self.with_caution(state, origin, access, call, ruling)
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
        // A command's own servers are within its sandbox.
        let is_own_server = matches!(access, Access::Connect(host) if host.is_loopback()
            && self.policy.inherited.wall(access).is_some()
            && matches!(self.servers.on_port(host.port()), Listener::Session));
        let verdict = verdict.clone();
        match &if is_own_server {
            verdict
        } else {
            self.within_walls(state, origin, access, verdict)
        } {
            Verdict::Allow => Ruling::Pass,
            Verdict::Deny(reason) => state.refuse(*call, access.clone(), reason),
            Verdict::Ask(_) if self.is_allowed(state, *call, access, false) => Ruling::Pass,
            Verdict::Ask(reason) if self.is_own_business(origin, *call) && !is_configured => state
                .refuse(
                    None,
                    access.clone(),
                    &format!("{reason}, and {}", super::UNASKED),
                ),
            Verdict::Ask(reason) => {
                let call = *call.insert(self.call_for(state, origin, access));
                state.ask(self.question(
                    call,
                    origin,
                    access.clone(),
                    reason.clone(),
                    Reach::Effect,
                ))
            }
        }
    }
}

//! The guard on connections to hosts and to unix sockets, on requests, and on the use of ssh keys.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use super::names::Names;
use super::peers::Peers;
use super::sends::SendCheck;
use super::servers::{Listener, Server, Servers};
use crate::calls::{Chore, Origin};
use crate::event::{Access, Action, Body, CallId, Host, HttpRequest, Reason};
use crate::gate::context::{Context, Refusal, Stop};
use crate::gate::mcp_traffic::McpTraffic;
use crate::gate::tracer::Tracer;
use crate::policy::effects::{AskScope, ConnectionFacts, rule_on_connection};
use crate::policy::{Level, Ruling};
use crate::sync::Waiting;

pub struct NetworkGuard {
    context: Arc<Context>,
    tracer: Arc<Tracer>,
    mcp_traffic: Arc<McpTraffic>,
    pub(super) sends: SendCheck,
    pub servers: Servers,
    pub names: Names,
    pub peers: Peers,
}

impl NetworkGuard {
    pub(in crate::gate) fn new(
        context: Arc<Context>,
        tracer: Arc<Tracer>,
        mcp_traffic: Arc<McpTraffic>,
        sends: SendCheck,
    ) -> Self {
        let servers = Servers::default();
        servers.run_under(std::process::id().cast_signed());
        Self {
            context,
            tracer,
            mcp_traffic,
            sends,
            servers,
            names: Names::default(),
            peers: Peers::default(),
        }
    }

    /// Decides and records a connection. Returns the call that it belongs to.
    pub fn connect(
        &self,
        origin: &Origin,
        host: &Host,
        waiting: Waiting,
    ) -> Result<Option<CallId>, Refusal> {
        let context = &self.context;
        let ruling = self.by_destination(host).ok_or(Refusal::Missing)?;
        let origin = &self.identify(origin, host);
        let access = Access::Connect(host.clone());
        let mut call = None;
        let outcome = if self.is_exempt(origin, host) {
            context.decide(waiting, || self.check(origin, &access, &ruling, &mut call))
        } else {
            self.sends.catch_up()?;
            let outcome = context.decide(waiting, || {
                self.check_send(origin, &access, &ruling, &mut call)
            });
            if outcome.is_ok() {
                self.tracer.fetches(origin, call, host);
            }
            self.mcp_traffic.check_drift(call, host.name());
            outcome
        };
        let event = Body::Connect {
            host: host.name().into(),
            port: host.port(),
            program: origin.program(),
            action: if outcome.is_ok() {
                Action::Allow
            } else {
                Action::Deny
            },
        };
        context.recorder.note(call, event);
        context.recorder.commit_patiently(waiting)?;
        outcome.map(|()| call)
    }

    /// Decides a request on a connection that was allowed for `call`.
    pub fn request(
        &self,
        origin: &Origin,
        mut call: Option<CallId>,
        request: &HttpRequest,
        waiting: Waiting,
    ) -> Result<(), Refusal> {
        let policy = &self.context.policy;
        let origin = &self.identify(origin, &request.host);
        let ruling = match policy.judge_request(request) {
            Some(judgement) => judgement.into(),
            None if policy.allows_requests_to(&request.host)
                && !self.is_open(call, &request.host) =>
            {
                Ruling::Ask(Reason::UnlistedRequest)
            }
            None => return Ok(()),
        };
        let access = Access::Request(request.clone());
        self.context
            .decide(waiting, || self.check(origin, &access, &ruling, &mut call))
    }

    /// Decides and records one signature. `about` says what it is for.
    pub fn use_key(
        &self,
        origin: &Origin,
        key: &Access,
        about: &str,
        waiting: Waiting,
    ) -> Result<(), Refusal> {
        let context = &self.context;
        let reason = Reason::KeyUse(about.into());
        let ruling = context
            .policy
            .limiting_rule(key)
            .unwrap_or(Ruling::Ask(reason.clone()));
        let mut call = None;
        self.sends.catch_up()?;
        context.decide(waiting, || {
            self.check_send(origin, key, &ruling, &mut call)?;
            context
                .recorder
                .note_ruling(call, Action::Allow, &reason, Some(key.clone()));
            Ok(())
        })
    }

    /// `name` is the canonical path of `file`, or with no file `@NAME` for an abstract socket.
    pub fn connect_socket(
        &self,
        origin: &Origin,
        name: &Path,
        file: Option<&OwnedFd>,
        waiting: Waiting,
    ) -> Result<(), Refusal> {
        let Context {
            policy,
            calls,
            recognizer,
            ..
        } = &*self.context;
        let is_hook = recognizer
            .as_ref()
            .is_some_and(|recognizer| recognizer.is_hook_socket(name));
        let listener = match file {
            Some(file) => self.servers.at_file(file),
            // chiton holds that name, which spares a reading of all the machine's sockets.
            None if is_hook => Listener::Session,
            None => self.servers.at_abstract_name(name),
        };
        let ruling = if is_hook && (origin.is_typed_into || calls.of_branch(origin).is_some()) {
            Ruling::Deny(Reason::HookSocket)
        } else if listener == Listener::Session {
            return Ok(());
        } else if listener == Listener::Nobody || policy.files.is_quiet(name) {
            return Err(Refusal::Missing);
        } else {
            self.by_socket(name)
        };
        let access = Access::Socket { path: name.into() };
        self.sends.catch_up()?;
        self.context.decide(waiting, || {
            self.check_send(origin, &access, &ruling, &mut None)
        })
    }

    /// What holds for a unix socket of the host.
    pub(in crate::gate) fn by_socket(&self, name: &Path) -> Ruling {
        // An sshd above chiton holds the socket of a forwarded agent.
        if self.servers.is_held_above(name)
            && self.context.policy.ssh_agent.as_deref() != Some(name)
        {
            return Ruling::Deny(Reason::CouldAnswerAsks);
        }
        let server = Server::behind(name);
        let by_name = self
            .context
            .policy
            .socket(name, server.as_ref().map(|server| &*server.name));
        by_name.and(self.by_daemon(server))
    }

    fn by_daemon(&self, server: Option<Server>) -> Ruling {
        let toolchains = &self.context.policy.toolchains;
        match server.and_then(|server| toolchains.daemon(&server.command)) {
            Some(name) => Ruling::Deny(Reason::OutsideDaemon(name.into())),
            None => Ruling::Allow,
        }
    }

    /// Whether everything may go to this host, as opposed to some requests or nothing.
    pub fn is_open(&self, call: Option<CallId>, host: &Host) -> bool {
        match self.context.policy.judge_host(host).into() {
            Ruling::Allow => true,
            Ruling::Ask(_) => self
                .context
                .is_allowed(call, &Access::Connect(host.clone()), false),
            Ruling::Deny(_) => false,
        }
    }

    /// What holds for a host whoever connects. None for a port of this machine on which nothing listens.
    pub(in crate::gate) fn by_destination(&self, host: &Host) -> Option<Ruling> {
        let policy = &self.context.policy;
        match policy.judge_host(host).into() {
            Ruling::Ask(_) if policy.allows_requests_to(host) => Some(Ruling::Allow),
            Ruling::Ask(reason) if host.is_loopback() && policy.capabilities.intercepts() => {
                match self.servers.on_port(host.port()) {
                    Listener::Nobody => None,
                    Listener::Session => Some(Ruling::Allow),
                    // A fork that waits for its own server must not find another's.
                    Listener::Host
                        if policy.places.origin.is_some()
                            && self.servers.is_another_sessions(host.port()) =>
                    {
                        None
                    }
                    Listener::Host => {
                        Some(Ruling::Ask(reason).and(self.by_daemon(Server::on_port(host.port()))))
                    }
                }
            }
            Ruling::Allow
                if host.is_loopback()
                    && policy.toolchains.is_daemons_port(host.port())
                    && !self.is_own_server(host) =>
            {
                Some(self.by_daemon(Server::on_port(host.port())))
            }
            ruling => Some(ruling),
        }
    }

    /// Whether it is one of the session's own servers, or a port of this machine on which nothing listens.
    pub(in crate::gate) fn stays_inside(&self, host: &Host) -> bool {
        host.is_loopback()
            && (self.servers.on_port(host.port()) != Listener::Host
                || self.by_destination(host).is_none())
    }

    /// Whether the session may have this port for itself while another program listens on it. One that the policy
    /// names, such as a local model's, keeps its meaning.
    pub fn may_move(&self, port: u16) -> bool {
        let policy = &self.context.policy;
        let host = Host::from(std::net::SocketAddr::from(([127, 0, 0, 1], port)));
        let is_unnamed =
            || policy.judge_host(&host).level == Level::Ask && !policy.allows_requests_to(&host);
        policy.places.origin.is_some() && port != 0 && is_unnamed()
    }

    /// Whether a call that is on trial has yet to get a yes to this. A request has had one with its connection.
    fn is_beyond_trial(&self, call: CallId, access: &Access) -> bool {
        let approvals = &self.context.approvals;
        let leaves = || match access {
            Access::Connect(host) => !self.is_own_server(host),
            Access::Request(_) => false,
            _ => true,
        };
        approvals.is_on_trial(call)
            && !approvals.permits(call, |permits| permits.allow(access, false))
            && leaves()
    }

    /// A connection that was allowed could not be made.
    pub fn note_unreachable(
        &self,
        origin: &Origin,
        call: Option<CallId>,
        host: &Host,
        reason: &str,
    ) {
        let event = Body::Unreachable {
            host: host.clone(),
            program: origin.program(),
            reason: reason.into(),
        };
        self.context.recorder.note(call, event);
    }

    fn is_own_server(&self, host: &Host) -> bool {
        host.is_loopback()
            && self.context.policy.capabilities.intercepts()
            && self.servers.on_port(host.port()) == Listener::Session
    }

    /// Whether nothing leaves by this: it is the agent's own connection to its provider, or one to a server
    /// of the session.
    pub(super) fn is_exempt(&self, origin: &Origin, host: &Host) -> bool {
        let Context {
            recognizer, policy, ..
        } = &*self.context;
        recognizer.is_some() && origin.is_agent() && policy.serves_the_model(host)
            || self.is_own_server(host)
    }

    /// Takes an unseen client for the call that is at work, or else for the agent.
    pub(super) fn identify(&self, origin: &Origin, host: &Host) -> Origin {
        let Context { policy, calls, .. } = &*self.context;
        if origin.process.is_some() || policy.serves_the_model(host) {
            return origin.clone();
        }
        Origin {
            assumed_call: calls.announced_fetch(host).or_else(|| calls.at_work()),
            is_typed_into: !policy.has_hooks(),
            ..origin.clone()
        }
    }

    /// Sets `call` to the one that the connection belongs to.
    fn check(
        &self,
        origin: &Origin,
        access: &Access,
        ruling: &Ruling,
        call: &mut Option<CallId>,
    ) -> Result<(), Stop> {
        let context = &self.context;
        *call = call.or(context.calls.owner(origin, access));
        match rule_on_connection(self.facts(origin, access, ruling, *call)) {
            Ruling::Allow => Ok(()),
            Ruling::Deny(reason) => Err(context.refuse(*call, access.clone(), reason)),
            Ruling::Ask(reason) => {
                let call = *call.insert(context.call_for(origin, access));
                context.ask(context.question(
                    call,
                    origin,
                    access.clone(),
                    reason,
                    AskScope::Effect,
                ))
            }
        }
    }

    /// The same, for something that could carry data out.
    fn check_send(
        &self,
        origin: &Origin,
        access: &Access,
        ruling: &Ruling,
        call: &mut Option<CallId>,
    ) -> Result<(), Stop> {
        let question = match self.check(origin, access, ruling, call) {
            Ok(()) => None,
            Err(Stop::Ask(question)) => Some(*question),
            refused => return refused,
        };
        self.sends.check(origin, access, call, question)
    }

    fn facts(
        &self,
        origin: &Origin,
        access: &Access,
        ruling: &Ruling,
        call: Option<CallId>,
    ) -> ConnectionFacts {
        let context = &self.context;
        let mut wall = context.agents_wall(origin, access);
        let mut is_configured = context.calls.chore(origin) == Some(Chore::Configured);
        if let Access::Connect(host) = access {
            // A command's own servers are within the agent's sandbox.
            if wall != Ruling::Allow && self.is_own_server(host) {
                wall = Ruling::Allow;
            }
            is_configured |= context
                .recognizer
                .as_ref()
                .is_some_and(|agent| agent.is_mcp_host(host))
                || context.policy.providers.may_serve(host);
        }
        ConnectionFacts {
            by_destination: ruling.clone().and(wall),
            is_allowed: context.is_allowed(call, access, false),
            is_own_business: context.is_own_business(origin, call),
            is_configured,
            is_beyond_trial: call.is_some_and(|call| self.is_beyond_trial(call, access)),
        }
    }
}

//! Starts the parts of a session, each by one step, and joins them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicI32;
use std::sync::mpsc::{Receiver, channel};

use tempfile::TempDir;

use super::commands::GateService;
use super::prepare::{Prepared, SESSION_VARIABLE, as_text};
use super::running::{START_FAILED, Session};
use super::stage::{Request, Stage};
use super::{approver, neighbours, tool_settings};
use crate::agents::{self, Socket};
use crate::calls::Recognizer;
use crate::error::{Context, Result};
use crate::event::text::command_line;
use crate::event::{Identity, SessionId, Start};
use crate::gate::{self, Baseline, Gate};
use crate::network::Network;
use crate::network::otlp::Exporter;
use crate::policy::{Policy, canonical};
use crate::sandbox::{self, Exits, Fixed, Launch, Sandbox};
use crate::sync::{Waker, Wakers};
use crate::terminal::{Outer, Size, Terminal};
use crate::timeline::{Claim, Log};
use crate::wakeup::Wakeup;
use crate::{desktop, protocol};

type Environment = BTreeMap<OsString, OsString>;

/// Runs the command on a PTY of this size, or with none on chiton's own streams.
pub fn start(prepared: Prepared, screen: Option<(Size, Outer)>) -> Result<Session> {
    let store = prepared.store.clone();
    let exporter = Exporter::new(&prepared.policy.otlp, store.clone())?;
    let (log, claim) = record_start(&prepared)?;
    let log = Arc::new(log);
    let claim = Arc::new(claim);
    let session = launch(prepared, screen, &log, claim.clone(), exporter);
    if session.is_err() {
        // The first error is the one to report.
        let _ = store.abort_session(&log, START_FAILED);
    }
    session
}

fn launch(
    mut prepared: Prepared,
    screen: Option<(Size, Outer)>,
    log: &Arc<Log>,
    claim: Arc<Claim>,
    exporter: Option<Exporter>,
) -> Result<Session> {
    let id = &log.session;
    let policy = prepared.policy.clone();
    let store = prepared.store.clone();
    let streaming = exporter.map(|exporter| exporter.stream(id)).transpose()?;
    let wakeup = Wakeup::new()?;
    let temp = make_temp_folder()?;
    let mut env = policy.env.in_session(temp.path());
    env.insert(SESSION_VARIABLE.into(), id.0.clone().into());
    tool_settings::carry_over(&policy)?;

    let sockets = AgentSockets::bind(&policy, id, &mut env)?;
    let mut fixed = fix_policy(&policy, prepared.baseline.as_ref(), &sockets, temp.path())?;
    let servers = prepared
        .configured
        .servers
        .iter()
        .map(|server| server.name.clone())
        .collect();
    let recognizer = adapt_agent(&mut prepared, &sockets, temp.path(), &mut env)?;

    let news = Arc::new(Wakers::default());
    let gate = open_gate(&mut prepared, log, recognizer, news.as_one())?;
    let listeners = listen_to(&gate, &news, screen.is_none().then_some(&wakeup));
    let stage = screen
        .map(|screen| set_stage(screen, &store.recording(id), news, &wakeup, temp.path()))
        .transpose()?;
    let terminal = stage.as_ref().map(|(stage, _)| stage.terminal.clone());
    gate.temp.adopt(temp.path());
    let socket_names = sockets.all().map(|socket| socket.name.clone()).collect();
    sockets.serve(&gate, servers)?;
    let service = Arc::new(GateService::new(
        gate.clone(),
        stage.as_ref().map(|(stage, _)| stage.clone()),
    ));
    let server = protocol::Server::start(store.clone(), id.clone(), service.clone())?;
    let network = Network::start(
        gate.clone(),
        prepared.settings.overrides,
        prepared.upstream_proxies,
        temp.path(),
        &mut env,
    )?;
    if let Some(fixed) = &mut fixed {
        fixed.ports.push(network.proxy.port());
    }

    if terminal.is_some() {
        env.insert("TERM".into(), "xterm-256color".into());
    }
    let signal = catch_signals(&wakeup)?;
    let command = Launch {
        program: prepared.program.into(),
        argv: prepared.settings.argv,
        env: env.into_iter().collect(),
        terminal: terminal.as_ref().map(|terminal| terminal.device.clone()),
        temp: temp.path().into(),
    };
    let sandbox = Sandbox::start(
        command,
        &prepared.protection,
        gate.clone(),
        exits_of(network, socket_names),
        fixed,
    )?;
    // The keeper removes it.
    let _ = temp.keep();
    Ok(Session {
        gate,
        service,
        terminal,
        wakeup,
        sandbox,
        signal,
        stage,
        _listeners: listeners,
        deadline: None,
        streaming,
        _server: server,
        _claim: claim,
    })
}

fn record_start(prepared: &Prepared) -> Result<(Log, Claim)> {
    let Prepared {
        policy,
        store,
        protection,
        settings,
        ..
    } = prepared;
    let workspace = &policy.places.workspace;
    let argv = as_text(&settings.argv);
    let command = command_line(&argv);
    let start = Start {
        identity: identity(&argv[0], policy),
        argv,
        workspace: workspace.into(),
        workspace_inode: crate::os::identity(workspace),
        profile: policy.name.clone(),
        mode: settings.mode,
        protection: protection.clone(),
        hooks: policy.has_hooks(),
        folding: policy.folding.clone(),
        withheld: policy.env.withheld.clone(),
    };
    let (log, claim) = store.begin_session(&command, start)?;
    let version = env!("CARGO_PKG_VERSION");
    log::debug!(
        "starting {} in {}: chiton {version}, profile {}, {protection}",
        log.session,
        workspace.display(),
        policy.name
    );
    Ok((log, claim))
}

fn identity(program: &str, policy: &Policy) -> Identity {
    let uid = rustix::process::getuid().as_raw().to_string();
    let users = std::fs::read_to_string("/etc/passwd").unwrap_or_default();
    let listed = users
        .lines()
        .find(|line| line.split(':').nth(2) == Some(&uid))
        .and_then(|line| line.split(':').next());
    Identity {
        user: listed
            .map(String::from)
            .or_else(|| std::env::var("USER").ok())
            .unwrap_or(uid),
        host: rustix::system::uname().nodename().to_string_lossy().into(),
        agent: crate::policy::base_name(program).into(),
        policy_hash: policy.hash.clone(),
    }
}

/// The agent's `TMPDIR`.
fn make_temp_folder() -> Result<TempDir> {
    tempfile::Builder::new()
        .prefix("chiton-")
        .permissions(PermissionsExt::from_mode(0o700))
        .tempdir_in(canonical("/tmp".as_ref()))
        .context("cannot make a folder in /tmp")
}

/// Where hooks and MCP gateways in the sandbox reach the session.
struct AgentSockets {
    /// None for a command with no adapter.
    hooks: Option<Socket>,
    gateways: Socket,
}

impl AgentSockets {
    fn bind(policy: &Policy, id: &SessionId, env: &mut Environment) -> Result<Self> {
        let bind = |kind| {
            Socket::bind(
                format!("chiton-{kind}-{id}"),
                policy.capabilities.intercepts(),
            )
        };
        let hooks = policy.adapter.map(|_| bind("hooks")).transpose()?;
        let gateways = bind("mcp")?;
        env.insert(agents::mcp::SOCKET_VARIABLE.into(), (&gateways.name).into());
        Ok(Self { hooks, gateways })
    }

    fn all(&self) -> impl Iterator<Item = &Socket> {
        self.hooks.iter().chain([&self.gateways])
    }

    /// `servers` are the names of the MCP servers in the agent's settings.
    fn serve(self, gate: &Arc<Gate>, servers: Vec<String>) -> Result<()> {
        if let Some(hooks) = self.hooks {
            agents::hook::serve(hooks, gate.clone(), servers)?;
        }
        agents::mcp::serve(self.gateways, gate.clone())
    }
}

/// The whole policy, if the back end takes it once at launch.
fn fix_policy(
    policy: &Policy,
    baseline: Option<&Baseline>,
    sockets: &AgentSockets,
    temp: &Path,
) -> Result<Option<Fixed>> {
    if !policy.capabilities.fixed_at_launch {
        return Ok(None);
    }
    let secrets = baseline
        .map(|baseline| baseline.secrets(policy))
        .unwrap_or_default();
    Ok(Some(Fixed {
        confinement: policy.confinement(temp, secrets)?,
        ports: sockets.all().filter_map(|socket| socket.port).collect(),
    }))
}

/// Lets the adapter, if there is one, add its hooks to the command line and the environment.
fn adapt_agent(
    prepared: &mut Prepared,
    sockets: &AgentSockets,
    temp: &Path,
    env: &mut Environment,
) -> Result<Option<Box<dyn Recognizer>>> {
    let policy = &prepared.policy;
    let (Some(adapter), Some(hooks)) = (policy.adapter, &sockets.hooks) else {
        return Ok(None);
    };
    let is_supervised = policy.capabilities.intercepts();
    if is_supervised {
        desktop::add_link_opener(temp, env)?;
    }
    let start = agents::Start {
        argv: &mut prepared.settings.argv,
        env,
        places: &policy.places,
        inherited: &policy.inherited,
        spec: &policy.spec,
        temp,
        hook_socket: &hooks.name,
        mcp_socket: &sockets.gateways.name,
        is_supervised,
        configured: std::mem::take(&mut prepared.configured),
    };
    agents::prepare(adapter, start).map(Some)
}

/// Starts what follows the gate. A headless session reports events from its main thread, which `reporter` wakes.
fn listen_to(gate: &Arc<Gate>, news: &Wakers, reporter: Option<&Wakeup>) -> Vec<Waker> {
    let mut listeners = vec![neighbours::publish_asks(gate)];
    listeners.extend(approver::start(gate));
    if let Some(wake) = reporter.map(Wakeup::waker) {
        gate.context.recorder.keep_news();
        news.add(&wake);
        listeners.push(wake);
    }
    listeners
}

/// Opens the agent's terminal, and what the screens share.
fn set_stage(
    screen: (Size, Outer),
    recording: &Path,
    news: Arc<Wakers>,
    wakeup: &Wakeup,
    temp: &Path,
) -> Result<(Arc<Stage>, Receiver<Request>)> {
    let pictures = Arc::new(Wakers::default());
    let (requests, received) = channel();
    let stage = Stage {
        terminal: Terminal::open(screen, recording, pictures.as_one())?.into(),
        news,
        pictures,
        requests,
        wake_session: wakeup.waker(),
        temp: temp.into(),
        leader: 0.into(),
        seats: 0.into(),
        has_stopped: false.into(),
        is_over: false.into(),
        farewell: std::sync::OnceLock::new(),
    };
    Ok((stage.into(), received))
}

fn open_gate(
    prepared: &mut Prepared,
    log: &Arc<Log>,
    recognizer: Option<Box<dyn Recognizer>>,
    wake: Waker,
) -> Result<Arc<Gate>> {
    let options = gate::Options {
        mode: prepared.settings.mode,
        ask_timeout: prepared.settings.ask_timeout,
        recognizer,
        baseline: prepared.baseline.take(),
        guards_reads: prepared.guards_reads,
        wake,
        open_link: desktop::open_link,
        probe: sandbox::PROBE,
        tree_control: sandbox::select(prepared.policy.backend)?,
    };
    Gate::open(
        prepared.policy.clone(),
        prepared.store.clone(),
        log.clone(),
        options,
    )
}

fn exits_of(network: Network, session_sockets: Vec<String>) -> Exits {
    Exits {
        session_sockets,
        proxy: network.proxy,
        upstream_proxies: network.upstream_proxies.clone(),
        key_agents: [&network.ssh_agent, &network.gpg_agent]
            .into_iter()
            .flatten()
            .map(|socket| canonical(socket))
            .collect(),
        serve_datagrams: Box::new(move |socket, route| network.serve_datagrams(socket, route)),
    }
}

/// The result holds the latest signal that should be passed on to the agent, or 0.
fn catch_signals(wakeup: &Wakeup) -> Result<Arc<AtomicI32>> {
    let latest = Arc::new(AtomicI32::new(0));
    for number in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM] {
        sandbox::note_signal(number, latest.clone()).context("cannot handle signals")?;
        wakeup.on_signal(number)?;
    }
    Ok(latest)
}

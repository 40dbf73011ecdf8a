//! Starts the parts of a session and joins them.

mod cargo;
pub mod desktop;
mod program;
mod wakeup;

use std::ffi::OsString;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::process::Signal;

pub use program::find_program;
pub use wakeup::Wakeup;

use crate::error::{Context, Error, Result};
use crate::event::text::command_line;
use crate::event::{Body, Identity, Mode, Start};
use crate::gate::{self, Gate};
use crate::policy::layers::Layers;
use crate::policy::{Flags, Places, Policy};
use crate::sandbox::{self, Launch, Sandbox};
use crate::terminal::{Outer, Size, Terminal};
use crate::timeline::{Claim, Store};
use crate::{agents, control, network};

/// How long the agent has to end by itself after chiton is told to end.
const GRACE: Duration = Duration::from_secs(3);
pub const START_FAILED: u8 = 125;
pub const SESSION_VARIABLE: &str = "CHITON_SESSION";

#[derive(Clone)]
pub struct Settings {
    /// Never empty.
    pub argv: Vec<OsString>,
    pub profile: Option<String>,
    /// Whether the profile alone counts.
    pub is_fixed: bool,
    pub mode: Mode,
    pub flags: Flags,
    /// In a fork, the workspace that it is a copy of.
    pub origin: Option<std::path::PathBuf>,
    pub overrides: Vec<network::Override>,
    /// None waits for ever.
    pub ask_timeout: Option<Duration>,
}

/// Everything that can be checked before anything starts.
pub struct Prepared {
    pub policy: Policy,
    pub warnings: Vec<String>,
    pub store: Arc<Store>,
    /// Whether the command is `chiton mcp`.
    pub is_gateway: bool,
    scans: Option<gate::Scans>,
    guards_reads: bool,
    program: std::path::PathBuf,
    configured: agents::Configured,
    protection: crate::event::Protection,
    company: network::UpstreamProxies,
    settings: Settings,
}

pub struct Session {
    pub gate: Arc<Gate>,
    pub terminal: Option<Terminal>,
    pub wakeup: Wakeup,
    /// The agent's `TMPDIR`.
    pub temp: std::path::PathBuf,
    sandbox: Sandbox,

    signal: Arc<AtomicI32>,
    deadline: Option<Instant>,
    streaming: Option<network::otlp::Streaming>,
    _control: control::Server,
    _claim: Claim,
}

#[derive(PartialEq, Eq)]
pub enum Woken {
    Ended,
    Input,
    /// The agent waits for `resume`.
    Stopped,
    Other,
}

impl Prepared {
    pub fn new(mut settings: Settings) -> Result<Self> {
        sandbox::shed_capabilities()?;
        crate::event::secrets::learn_environment();
        if std::env::var_os(SESSION_VARIABLE).is_some() {
            return Err(Error::new(
                "this is inside a session, and a process tree can have only one supervisor",
            )
            .hint("start chiton outside any other chiton"));
        }
        let places = Places {
            origin: settings.origin.take(),
            ..Places::discover()?
        };
        let mut layers = Layers::load_with(
            settings.profile.as_deref(),
            settings.argv[0].as_ref(),
            &places,
            settings.is_fixed,
        )?;
        // A gateway's server is no tool call, as the child of any other command would be.
        let served = agents::mcp::unwrapped(&as_text(&settings.argv))
            .and_then(|server| server.first().cloned());
        layers.profile.agent.adapter = layers
            .profile
            .agent
            .adapter
            .or(served.as_ref().map(|_| crate::policy::Adapter::None));
        layers.inherit(&as_text(&settings.argv[1..]), &places, settings.is_fixed)?;
        let mut warnings = std::mem::take(&mut layers.warnings);
        let protection = sandbox::probe(settings.flags.backend, &mut warnings)?;
        let program = find_program(&settings.argv[0])?;
        let mut flags = std::mem::take(&mut settings.flags);
        let missing = flags.read.iter().filter(|path| !path.exists());
        warnings.extend(missing.map(|path| {
            format!(
                "--read {}: nothing is there; check the path",
                path.display()
            )
        }));
        let is_gateway = served.is_some();
        flags.program =
            served.map_or(Ok(program.clone()), |server| find_program(server.as_ref()))?;
        let agent = &layers.profile.agent;
        let read = |_| agents::Configured::read(&agent.config, &settings.argv, &places, &mut flags);
        let configured = agent.adapter.map(read).unwrap_or_default();
        // Hooks run chiton's own program.
        flags.read.extend(std::env::current_exe());
        // The kernel can only be told of folders that exist.
        for folder in [&places.cache, &places.config] {
            let _ = std::fs::create_dir_all(folder);
        }
        let policy = Policy::new(layers, flags, places)?;
        policy.check_workspace()?;
        policy
            .credentials
            .iter()
            .for_each(crate::policy::credentials::Credential::keep_secret);
        let unserved = configured.helpers.unserved(
            |name| policy.passes_variable(name),
            !policy.backend.is_fixed(),
        );
        warnings.extend(unserved.iter().map(|name| {
            format!("the agent's settings name ${name}, which it does not get; `--env {name}` passes it, to tool calls too")
        }));
        network::check_commands(&policy)?;
        let company = network::UpstreamProxies::from_environment()?;
        if policy.backend.is_fixed() {
            warnings.push(format!(
                "with the {} back end, {}",
                protection.backend,
                policy.backend.gaps(protection.landlock_abi)
            ));
            warnings.extend(policy.check_backend()?);
        }
        let may_skip_walks = !policy.files.watch_reads && !policy.backend.is_fixed();
        let guarded = may_skip_walks
            .then(|| gate::first_guarded_read(&policy))
            .flatten();
        warnings.extend(guarded.iter().map(|what| {
            format!("watch_reads is off, but searches are still checked, to guard {what}")
        }));
        let store = Arc::new(Store::open(&policy.places.store)?);
        warnings.extend(store.warning.clone());
        warnings.extend(crate::changes::recover_all(&store, sandbox::PROBE)?);
        Ok(Self {
            policy,
            warnings,
            store,
            is_gateway,
            scans: None,
            guards_reads: !may_skip_walks || guarded.is_some(),
            program,
            configured,
            protection,
            company,
            settings,
        })
    }

    /// For a back end that sees no write. `progress` hears how many paths of how many have been saved.
    pub fn take_baseline(&mut self, progress: &mut dyn FnMut(usize, usize)) -> Result<()> {
        if self.policy.backend.is_fixed() {
            self.policy.make_state()?;
            let scans = self
                .scans
                .insert(gate::Scans::begin(&self.policy, &self.store, progress)?);
            self.warnings
                .extend(scans.warnings(&self.policy.places.workspace));
        }
        Ok(())
    }

    /// Runs the command on a PTY of this size, or with none on chiton's own streams.
    pub fn start(self, screen: Option<(Size, Outer)>) -> Result<Session> {
        let Self {
            policy,
            store,
            scans,
            guards_reads,
            program,
            configured,
            protection,
            company,
            settings,
            ..
        } = self;
        let Settings {
            mut argv,
            mode,
            overrides,
            ask_timeout,
            ..
        } = settings;
        let typed = as_text(&argv);
        let workspace = policy.places.workspace.clone();
        let exporter = network::otlp::Exporter::new(&policy.otlp, store.clone())?;
        let start = Start {
            identity: identity(&typed[0], &policy),
            argv: typed,
            workspace: (&workspace).into(),
            workspace_inode: crate::os::identity(&workspace),
            profile: policy.name.clone(),
            mode,
            protection: protection.clone(),
            hooks: policy.has_hooks(),
        };
        let (id, claim) =
            store.create_session(&workspace, &command_line(&start.argv), Some(start))?;
        log::debug!(
            "starting {id} in {}: chiton {}, profile {}, {protection}",
            workspace.display(),
            env!("CARGO_PKG_VERSION"),
            policy.name
        );
        let launch = || {
            let streaming = exporter.map(|exporter| exporter.stream(&id)).transpose()?;
            let wakeup = Wakeup::new()?;
            let mut temp = tempfile::Builder::new();
            let temp = temp
                .prefix("chiton-")
                .permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700))
                .tempdir_in(crate::policy::canonical("/tmp".as_ref()));
            let temp = temp.context("cannot make a folder in /tmp")?;
            let mut env = policy.environment(temp.path());
            cargo::carry_settings_over(&policy)?;
            let is_supervised = !policy.backend.is_fixed();
            let bind = |kind| agents::Socket::bind(format!("chiton-{kind}-{id}"), is_supervised);
            let hooks = policy
                .adapter
                .map(|adapter| bind("hooks").map(|hooks| (adapter, hooks)))
                .transpose()?;
            let gateways = bind("mcp")?;
            let mut ports = hooks
                .iter()
                .filter_map(|(_, hooks)| hooks.port)
                .chain(gateways.port)
                .collect::<Vec<_>>();
            let secrets = scans
                .as_ref()
                .map(|scans| scans.secrets(&policy))
                .unwrap_or_default();
            let confinement = (!is_supervised)
                .then(|| policy.confinement(temp.path(), secrets))
                .transpose()?;
            env.insert(agents::mcp::SOCKET_VARIABLE.into(), (&gateways.name).into());
            let servers = configured
                .servers
                .iter()
                .map(|server| server.name.clone())
                .collect();
            let recognizer = hooks.as_ref().map(|(adapter, hooks)| {
                if is_supervised {
                    desktop::add_link_opener(temp.path(), &mut env)?;
                }
                let argv = &mut argv;
                let env = &mut env;
                let places = &policy.places;
                agents::prepare(
                    *adapter,
                    agents::Start {
                        argv,
                        env,
                        places,
                        inherited: &policy.inherited,
                        temp: temp.path(),
                        hook_socket: &hooks.name,
                        mcp_socket: &gateways.name,
                        is_supervised,
                        configured,
                    },
                )
            });
            let options = gate::Options {
                mode,
                ask_timeout,
                recognizer: recognizer.transpose()?,
                scans,
                guards_reads,
                wake: wakeup.waker(),
                open_link: desktop::open_link,
                probe: sandbox::PROBE,
            };
            let gate = Gate::open(policy, store.clone(), id.clone(), options)?;
            gate.adopt_temp(temp.path());
            hooks
                .map(|(_, hooks)| agents::hook::serve(hooks, gate.clone(), servers))
                .transpose()?;
            agents::mcp::serve(gateways, gate.clone())?;
            let control = control::Server::start(gate.clone())?;
            let network =
                network::Network::start(gate.clone(), overrides, company, temp.path(), &mut env)?;
            ports.push(network.proxy.port());
            let fixed = confinement.map(|confinement| sandbox::Fixed { confinement, ports });
            let exits = sandbox::Exits {
                proxy: network.proxy,
                company_proxies: network.upstream_proxies.clone(),
                ssh_agent: network.ssh_agent.as_deref().map(crate::policy::canonical),
                serve_dns: Box::new(move |socket| network.serve_dns(socket)),
            };
            env.insert(SESSION_VARIABLE.into(), id.0.clone().into());
            let terminal = screen
                .map(|size| Terminal::open(size, &store.recording(&id), wakeup.waker()))
                .transpose()?;
            env.extend(
                terminal
                    .as_ref()
                    .map(|_| ("TERM".into(), "xterm-256color".into())),
            );
            let signal = Arc::new(AtomicI32::new(0));
            for number in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM] {
                sandbox::note_signal(number, signal.clone()).context("cannot handle signals")?;
                wakeup.on_signal(number)?;
            }
            let device = terminal.as_ref().map(|terminal| terminal.device.clone());
            let launch = Launch {
                program: program.into(),
                argv,
                env: env.into_iter().collect(),
                terminal: device,
                temp: temp.path().into(),
            };
            let sandbox = Sandbox::start(launch, &protection, gate.clone(), exits, fixed)?;
            let temp = temp.keep();

            Ok(Session {
                gate,
                terminal,
                wakeup,
                temp,
                sandbox,
                signal,
                deadline: None,
                streaming,
                _control: control,
                _claim: claim,
            })
        };
        launch().inspect_err(|_| {
            drop(store.append(
                &id,
                &[(
                    None,
                    Body::End {
                        status: START_FAILED,
                    },
                )],
            ));
        })
    }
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

fn as_text(argv: &[OsString]) -> Vec<String> {
    argv.iter()
        .map(|word| word.to_string_lossy().into())
        .collect()
}

impl Session {
    /// Sleeps until something happens. Signals sent to chiton are passed on to the agent.
    pub fn wait(&mut self, input: Option<BorrowedFd>, timeout: Option<Duration>) -> Woken {
        let left = self
            .deadline
            .map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let echo = input.and(self.terminal.as_ref().and_then(Terminal::echo_source));
        let sources: Vec<_> = [self.sandbox.line()]
            .into_iter()
            .chain(input)
            .chain(echo)
            .collect();
        let ready = self
            .wakeup
            .wait(&sources, timeout.into_iter().chain(left).min());
        self.terminal
            .iter()
            .filter(|_| ready.get(2) == Some(&true))
            .for_each(Terminal::take_echo);
        if let Some(signal) = Signal::from_named_raw(self.signal.swap(0, Ordering::SeqCst)) {
            self.stop(signal);
        }
        match self.sandbox.news() {
            sandbox::News::Ended => Woken::Ended,
            _ if left == Some(Duration::ZERO) => Woken::Ended,
            sandbox::News::Stopped => Woken::Stopped,
            _ if ready.get(1) == Some(&true) => Woken::Input,
            _ => Woken::Other,
        }
    }

    pub fn resume(&self) {
        if !self.gate.is_frozen() {
            self.sandbox.resume();
        }
    }

    /// Sleeps through wake-ups, unless the session ends or `input` can be read.
    pub fn rest(&self, input: Option<BorrowedFd>, time: Duration) {
        let sources = [self.sandbox.line()].into_iter().chain(input);
        let mut sources: Vec<_> = sources
            .map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN))
            .collect();
        let _ = rustix::event::poll(
            &mut sources,
            rustix::event::Timespec::try_from(time).ok().as_ref(),
        );
    }

    /// Signals the agent. If the signal means to end, the session ends soon whatever the agent does.
    pub fn stop(&mut self, signal: Signal) {
        self.sandbox.signal(signal);
        if signal != Signal::INT {
            self.deadline.get_or_insert(Instant::now() + GRACE);
        }
    }

    /// Ends every process, and closes the timeline.
    pub fn finish(self) -> Ending {
        let status = self.sandbox.finish();
        let code = status.as_ref().map_or_else(
            |error| error.status.unwrap_or(START_FAILED),
            |status| *status,
        );
        log::debug!("the command ended with {code}");
        let mut terminal = self.terminal;
        let recorded = terminal.as_mut().map(Terminal::finish);
        let problems = [
            status.err(),
            recorded.and_then(Result::err),
            self.gate.finish(code).err(),
        ];
        let unsent = self
            .streaming
            .into_iter()
            .flat_map(network::otlp::Streaming::finish);
        Ending {
            status: code,
            problems: problems.into_iter().flatten().chain(unsent).collect(),
            terminal,
        }
    }
}

pub struct Ending {
    pub status: u8,
    pub problems: Vec<Error>,
    pub terminal: Option<Terminal>,
}

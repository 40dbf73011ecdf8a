//! Everything that can be checked before anything starts.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::agents::{self, Configured};
use crate::error::{Error, Result};
use crate::event::text::short_path;
use crate::event::{Mode, Protection};
use crate::gate::{self, Baseline};
use crate::policy::layers::Layers;
use crate::policy::{Adapter, Flags, Places, Policy, canonical, find_program};
use crate::timeline::Store;
use crate::{network, sandbox};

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

pub struct Prepared {
    pub policy: Arc<Policy>,
    pub warnings: Vec<String>,
    pub store: Arc<Store>,
    /// Whether the command is `chiton mcp`.
    pub is_gateway: bool,
    pub(super) baseline: Option<Baseline>,
    pub(super) guards_reads: bool,
    pub(super) program: PathBuf,
    pub(super) configured: Configured,
    pub(super) protection: Protection,
    pub(super) upstream_proxies: network::UpstreamProxies,
    pub(super) settings: Settings,
}

impl Prepared {
    pub fn new(mut settings: Settings) -> Result<Self> {
        sandbox::shed_capabilities()?;
        crate::event::secrets::learn_environment();
        refuse_nesting()?;
        let places = Places {
            origin: settings.origin.take(),
            ..Places::discover()?
        };
        let server = gateways_server(&settings.argv);
        let mut layers = load_layers(&settings, &places, server.is_some())?;
        let mut warnings = std::mem::take(&mut layers.warnings);
        let protection = sandbox::probe(settings.flags.backend, &mut warnings)?;
        if let Some(copy) = places.in_fork(settings.argv[0].as_ref()) {
            settings.argv[0] = copy.into();
        }
        let program = find_program(&settings.argv[0])?;
        let program = places.in_fork(&program).unwrap_or(program);

        let mut flags = std::mem::take(&mut settings.flags);
        for path in flags.read.iter_mut().chain(&mut flags.write) {
            if let Some(copy) = places.in_fork(&canonical(path)) {
                *path = copy;
            }
        }
        flags.program = match &server {
            Some(server) => find_program(server.as_ref())?,
            None => program.clone(),
        };
        let (policy, configured) =
            resolve_policy(layers, flags, places, &settings.argv, &mut warnings)?;
        network::check_commands(&policy)?;
        super::approver::check(&policy)?;
        let upstream_proxies = network::UpstreamProxies::from_environment()?;
        check_backend(&policy, &protection, &mut warnings)?;
        let guards_reads = must_guard_reads(&policy, &mut warnings);
        let store = open_store(&policy, &mut warnings)?;
        Ok(Self {
            policy: Arc::new(policy),
            warnings,
            store,
            is_gateway: server.is_some(),
            baseline: None,
            guards_reads,
            program,
            configured,
            protection,
            upstream_proxies,
            settings,
        })
    }

    /// For a back end that sees no write. `progress` hears how many paths of how many have been saved.
    pub fn take_baseline(&mut self, progress: &mut dyn FnMut(usize, usize)) -> Result<()> {
        if !self.policy.capabilities.intercepts() {
            self.policy.make_state()?;
            let baseline = Baseline::take(&self.policy, &self.store, progress)?;
            self.warnings
                .extend(baseline.warnings(&self.policy.places.workspace));
            self.baseline = Some(baseline);
        }
        Ok(())
    }
}

pub fn as_text(argv: &[OsString]) -> Vec<String> {
    argv.iter()
        .map(|word| word.to_string_lossy().into())
        .collect()
}

fn refuse_nesting() -> Result<()> {
    if std::env::var_os(SESSION_VARIABLE).is_some() {
        return Err(Error::new(
            "this is inside a session, and a process tree can have only one supervisor",
        )
        .hint("start chiton outside any other chiton"));
    }
    Ok(())
}

/// The server's program, if the command is the MCP gateway.
fn gateways_server(argv: &[OsString]) -> Option<String> {
    agents::mcp::unwrapped(&as_text(argv))?.first().cloned()
}

fn load_layers(settings: &Settings, places: &Places, is_gateway: bool) -> Result<Layers> {
    let Settings {
        argv,
        profile,
        is_fixed,
        ..
    } = settings;
    let mut layers = Layers::load_with(profile.as_deref(), argv[0].as_ref(), places, *is_fixed)?;
    // A gateway's server is no tool call, as the child of any other command would be.
    if is_gateway {
        layers.profile.agent.adapter.get_or_insert(Adapter::None);
    }
    layers.inherit(&as_text(&argv[1..]), places, *is_fixed)?;
    Ok(layers)
}

/// Also reads the hooks and servers in the agent's settings, which the policy must let run.
fn resolve_policy(
    layers: Layers,
    mut flags: Flags,
    places: Places,
    argv: &[OsString],
    warnings: &mut Vec<String>,
) -> Result<(Policy, Configured)> {
    for path in flags.read.iter().filter(|path| !path.exists()) {
        warnings.push(format!(
            "--read {}: nothing is there; check the path",
            path.display()
        ));
    }
    let agent = &layers.profile.agent;
    let configured = match agent.adapter {
        Some(_) => Configured::read(&agent.config, argv, &places, &mut flags),
        None => Configured::default(),
    };
    // Hooks run chiton's own program.
    flags.read.extend(std::env::current_exe());
    // The kernel can only be told of folders that exist.
    for folder in [&places.cache, &places.config] {
        let _ = std::fs::create_dir_all(folder);
    }
    for (name, value) in &flags.env_values {
        crate::event::secrets::learn_variable(name, value);
    }
    let policy = Policy::new(layers, flags, places)?;
    let _ = std::fs::create_dir_all(&policy.toolchains.private);
    policy.check_workspace()?;
    if policy.budget.tokens.is_some() && policy.providers.is_empty() {
        return Err(Error::new(format!(
            "the profile `{}` names no model provider, so chiton could not count tokens for the budget", policy.name
        ))
        .hint("name the variable with its URL in network.provider_env, or run without --max-tokens and budget.tokens"));
    }
    for credential in &policy.credentials {
        credential.keep_secret();
    }
    for (file, reason) in &policy.open_logins {
        let file = short_path(file, &policy.places.workspace);
        warnings.push(format!(
            "the agent holds the real tokens of its log-in in {file}, as {reason}"
        ));
    }
    for name in configured.helpers.unserved(
        |name| policy.env.passes(name),
        policy.capabilities.intercepts(),
    ) {
        warnings.push(format!(
            "the agent's settings name ${name}, which it does not get; `--env {name}` passes it, to tool calls too"
        ));
    }
    Ok((policy, configured))
}

fn check_backend(
    policy: &Policy,
    protection: &Protection,
    warnings: &mut Vec<String>,
) -> Result<()> {
    sandbox::select(policy.backend)?.check(policy, warnings)?;
    if policy.capabilities.fixed_at_launch {
        let gaps = policy.backend.gaps(protection.landlock_abi);
        warnings.push(format!("with the {} back end, {gaps}", protection.backend));
        warnings.extend(policy.check_backend()?);
    }
    Ok(())
}

/// False if the supervisor may leave the reads of a search to the kernel.
fn must_guard_reads(policy: &Policy, warnings: &mut Vec<String>) -> bool {
    if policy.files.watch_reads || !policy.capabilities.intercepts() {
        return true;
    }
    let Some(guarded) = gate::first_guarded_read(policy) else {
        return false;
    };
    warnings.push(format!(
        "watch_reads is off, but searches are still checked, to guard {guarded}"
    ));
    true
}

fn open_store(policy: &Policy, warnings: &mut Vec<String>) -> Result<Arc<Store>> {
    let store = Store::open_for_session(&policy.places.store, policy.limits.max_size.0)?;
    let store = Arc::new(store);
    warnings.extend(store.warning.clone());
    warnings.extend(store.network_warning());
    warnings.extend(crate::changes::recover_all(&store, sandbox::PROBE)?);
    Ok(store)
}

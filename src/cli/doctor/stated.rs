//! What no probe can show: the things that chiton trusts, and those that it leaves open.

use std::collections::BTreeMap;
use std::path::Path;

use super::check::{Area, Check, Status};
use crate::agents::{Configured, KNOWN_AGENTS};
use crate::error::Result;
use crate::event::Withheld;
use crate::event::secrets::is_secret_variable;
use crate::policy::backend::BackendKind;
use crate::policy::credentials::Credential;
use crate::policy::find_program;
use crate::policy::layers::Layers;
use crate::policy::{Flags, Places, Policy};

fn assumed(area: Area, claim: impl Into<String>, enforced_by: &'static str, fix: &str) -> Check {
    Check {
        area,
        status: Status::Assumed { fix: fix.into() },
        claim: claim.into(),
        enforced_by,
    }
}

fn open(area: Area, claim: impl Into<String>, fix: &str) -> Check {
    Check {
        area,
        status: Status::Open { fix: fix.into() },
        claim: claim.into(),
        enforced_by: "nothing",
    }
}

/// Which secrets `who` gets a stand-in for, and which it really holds.
fn secrets(who: &str, policy: &Policy) -> Vec<Check> {
    let area = Area::CredentialScope;
    let mut checks = Vec::new();
    for credential in &policy.credentials {
        let claim = match credential.login() {
            Some(login) if !login.file.target.exists() => continue,
            Some(_) => format!("{who} gets stand-ins for its log-in in {}", credential.name),
            None => format!("{who} gets a stand-in for {}", credential.name),
        };
        let fix = "keep its rights narrow: it can be used while the session runs";
        checks.push(assumed(area, claim, "proxy", fix));
    }
    for file in policy.files.login_files() {
        let mut lent = policy.credentials.iter().filter_map(Credential::login);
        if file.exists() && !lent.any(|login| login.file.is_at(file)) {
            let claim = format!("{who} holds its own log-in token, in {}", file.display());
            let fix = "log out and use an API key, for which it gets a stand-in";
            checks.push(open(area, claim, fix));
        }
    }
    for (name, value) in policy.env.in_session(Path::new("/")) {
        let (Some(name), Some(value)) = (name.to_str(), value.to_str()) else {
            continue;
        };
        let has_stand_in = policy
            .credentials
            .iter()
            .any(|credential| credential.name == name);
        if is_secret_variable(name, value) && !has_stand_in {
            let claim = format!("{who} holds the real value of {name}");
            checks.push(open(area, claim, "make it a [[credential]]"));
        }
    }
    checks
}

/// How each of an agent's MCP servers is covered, in the current folder.
fn mcp_servers(who: &str, layers: &Layers) -> Result<Vec<Check>> {
    let configured = Configured::read(
        &layers.profile.agent.config,
        &[],
        &Places::discover()?,
        &mut Flags::default(),
    );
    let by_name = configured
        .servers
        .iter()
        .map(|server| (&server.name, server))
        .collect::<BTreeMap<_, _>>();
    let mut checks = Vec::new();
    for (name, server) in by_name {
        if let Some(remote) = server.remote() {
            let claim = format!(
                "{who}'s MCP server {name} at {} is remote; its calls are gated and its tools pinned",
                remote.url.host
            );
            let fix = "the agent holds the token of a browser log-in to it; one in a variable gets a stand-in";
            checks.push(assumed(Area::ToolCoverage, claim, "proxy", fix));
        } else {
            let claim = format!(
                "{who}'s MCP server {name} runs in the sandbox; its calls are gated and its tools pinned"
            );
            let fix = "none needed, but the scans of its text are heuristics";
            checks.push(assumed(Area::ToolCoverage, claim, "gateway", fix));
        }
    }
    Ok(checks)
}

pub fn checks(backend: BackendKind) -> Result<Vec<Check>> {
    let mut checks = vec![
        assumed(
            Area::Isolation,
            "the kernel has no exploitable flaw",
            "your kernel",
            "keep it updated; run hostile code in a VM",
        ),
        open(
            Area::HostIntegrations,
            "code that the agent wrote runs unconfined when you run it",
            "read `chiton diff` first, or run it with `chiton -- COMMAND`",
        ),
        open(
            Area::ToolCoverage,
            "tools that run at the model provider are out of sight",
            "turn them off in the agent",
        ),
    ];
    if backend.capabilities().intercepts() {
        checks.push(assumed(
            Area::CredentialScope,
            "no program races its read of a secret file",
            "supervisor; a raced read is noticed, and the next send asks",
            "keep real secrets outside the workspace",
        ));
    }
    // The workspace makes no difference here, and the current folder may not be a valid one.
    let places = Places {
        workspace: "/nonexistent/project".into(),
        ..Places::discover()?
    };
    checks.extend(profile_checks(None, backend, &places)?);
    for agent in KNOWN_AGENTS {
        if find_program(agent.as_ref()).is_ok() {
            checks.extend(profile_checks(Some(agent), backend, &places)?);
        }
    }
    Ok(checks)
}

fn newer_than_tested(agent: &str, policy: &Policy) -> Option<Check> {
    let tested = policy.spec.tested_version.as_ref()?;
    let installed = super::versions::installed(&find_program(agent.as_ref()).ok()?)?;
    super::versions::is_newer(&installed, tested).then(|| {
        assumed(
            Area::ToolCoverage,
            format!("{agent} {installed} announces its calls as {tested} does, the newest that chiton was tested with"),
            "its hook; the sandbox holds either way",
            "update chiton, and watch for `hooks not arriving` in the status line",
        )
    })
}

/// What the profile of an agent leaves open, or without one, the profile of any other command.
fn profile_checks(
    agent: Option<&str>,
    backend: BackendKind,
    places: &Places,
) -> Result<Vec<Check>> {
    let layers = Layers::load(None, agent.unwrap_or_default().as_ref(), places)?;
    let mut flags = Flags {
        backend,
        ..Flags::default()
    };
    Configured::read(&layers.profile.agent.config, &[], places, &mut flags);
    let servers = mcp_servers(agent.unwrap_or_default(), &layers)?;
    let policy = Policy::new(layers, flags, places.clone())?;

    let mut checks = Vec::new();
    if policy.has_hooks() {
        checks.extend(servers);
        checks.extend(agent.and_then(|agent| newer_than_tested(agent, &policy)));
    }
    let who = agent.unwrap_or("any command");
    let (hosts, sockets) = policy.openings();
    if !hosts.is_empty() {
        let claim = format!("{who} can send anything to {}", hosts.join(", "));
        checks.push(open(
            Area::Egress,
            claim,
            "allow only hosts that may see your code",
        ));
    }
    if let named @ [_, ..] = &policy.providers.named[..] {
        let hosts: Vec<_> = named.iter().map(ToString::to_string).collect();
        let claim = format!(
            "{who} reaches its model at {}, as your settings say",
            hosts.join(", ")
        );
        checks.push(open(
            Area::Egress,
            claim,
            "choose only a provider that may see your code",
        ));
    }
    if agent.is_none() {
        for line in Withheld::lines(&policy.env.withheld) {
            let claim = format!("variables are {line}");
            checks.push(assumed(
                Area::CredentialScope,
                claim,
                "chiton",
                Withheld::REMEDY,
            ));
        }
        for socket in sockets {
            let claim = format!("{who} can use {}", socket.display());
            checks.push(open(
                Area::HostIntegrations,
                claim,
                "take it out of network.sockets",
            ));
        }
    }
    checks.extend(secrets(who, &policy));
    if let Some(agent) = agent {
        checks.push(hook_coverage(agent, &policy));
    }
    Ok(checks)
}

fn hook_coverage(agent: &str, policy: &Policy) -> Check {
    if !policy.has_hooks() {
        let claim = format!("{agent} has no hooks, so only its effects are seen");
        return open(Area::ToolCoverage, claim, "use review mode");
    }
    let fix = if policy.capabilities.intercepts() {
        "none needed: what a hook misses shows as unannounced"
    } else {
        "what a hook misses is not held; use the supervised back end"
    };
    let claim = format!("{agent} announces each tool call");
    assumed(Area::ToolCoverage, claim, "its hooks", fix)
}

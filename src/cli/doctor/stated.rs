//! What no probe can show: the things that chiton trusts, and those that it leaves open.

use std::collections::BTreeMap;
use std::path::Path;

use super::{Area, Check, Status};
use crate::agents::mcp::Server;
use crate::agents::{Configured, KNOWN_AGENTS};
use crate::error::Result;
use crate::event::secrets::is_secret_variable;
use crate::policy::backend::BackendKind;
use crate::policy::layers::Layers;
use crate::policy::{Flags, Places, Policy};
use crate::session::find_program;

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

/// Which secrets `who` gets a stand-in for, and which it holds.
fn secrets(who: &str, policy: &Policy) -> Vec<Check> {
    let lent = policy.credentials.iter().map(|credential| {
        let claim = format!("{who} gets a stand-in for {}", credential.name);
        assumed(
            Area::CredentialScope,
            claim,
            "proxy",
            "keep its rights narrow: it can be used while the session runs",
        )
    });
    let logins = policy
        .files
        .login_files()
        .iter()
        .filter(|file| file.exists())
        .map(|file| {
            let claim = format!("{who} holds its own log-in token, in {}", file.display());
            open(
                Area::CredentialScope,
                claim,
                "log out and use an API key, for which it gets a stand-in",
            )
        });
    let passed = policy
        .environment(Path::new("/"))
        .into_iter()
        .filter_map(|(name, value)| {
            let name = name.to_str()?;
            let is_lent = policy
                .credentials
                .iter()
                .any(|credential| credential.name == name);
            (is_secret_variable(name, value.to_str()?) && !is_lent).then(|| {
                open(
                    Area::CredentialScope,
                    format!("{who} holds the real value of {name}"),
                    "make it a [[credential]]",
                )
            })
        });
    lent.chain(logins).chain(passed).collect()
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
    let check = |(name, server): (_, &Server)| match server
        .host()
        .filter(|_| server.command().is_empty())
    {
        None => assumed(
            Area::ToolCoverage,
            format!(
                "{who}'s MCP server {name} runs in the sandbox; its calls are gated and its tools pinned"
            ),
            "gateway",
            "none needed, but the scans of its text are heuristics",
        ),
        Some(host) => assumed(
            Area::ToolCoverage,
            format!(
                "{who}'s MCP server {name} at {host} is remote; its calls are gated, and its tools are not pinned"
            ),
            "its hooks",
            "reach it through a local stdio bridge to have them pinned",
        ),
    };
    Ok(by_name.into_iter().map(check).collect())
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
    checks.extend(backend.capabilities().intercepts().then(|| {
        let enforced_by = "supervisor; a raced read is noticed, and the next send asks";
        assumed(
            Area::CredentialScope,
            "no program races its read of a secret file",
            enforced_by,
            "keep real secrets outside the workspace",
        )
    }));
    // The workspace makes no difference here, and the current folder may not be a valid one.
    let places = Places {
        workspace: "/nonexistent/project".into(),
        ..Places::discover()?
    };
    let installed = KNOWN_AGENTS
        .into_iter()
        .filter(|name| find_program(name.as_ref()).is_ok());
    for name in [None].into_iter().chain(installed.map(Some)) {
        let layers = Layers::load(None, name.unwrap_or_default().as_ref(), &places)?;
        let mut flags = Flags {
            backend,
            ..Flags::default()
        };
        Configured::read(&layers.profile.agent.config, &[], &places, &mut flags);
        let servers = mcp_servers(name.unwrap_or_default(), &layers)?;
        let policy = Policy::new(layers, flags, places.clone())?;
        checks.extend(servers.into_iter().filter(|_| policy.has_hooks()));
        let who = name.unwrap_or("any command");
        let (hosts, sockets) = policy.openings();
        checks.extend((!hosts.is_empty()).then(|| {
            open(
                Area::Egress,
                format!("{who} can send anything to {}", hosts.join(", ")),
                "allow only hosts that may see your code",
            )
        }));
        checks.extend(sockets.iter().filter(|_| name.is_none()).map(|socket| {
            open(
                Area::HostIntegrations,
                format!("{who} can use {}", socket.display()),
                "take it out of network.sockets",
            )
        }));
        checks.extend(secrets(who, &policy));
        checks.extend(name.map(|name| {
            if policy.has_hooks() {
                assumed(
                    Area::ToolCoverage,
                    format!("{name} announces each tool call"),
                    "its hooks",
                    if !policy.capabilities.intercepts() {
                        "what a hook misses is not held; use the supervised back end"
                    } else {
                        "none needed: what a hook misses shows as unannounced"
                    },
                )
            } else {
                open(
                    Area::ToolCoverage,
                    format!("{name} has no hooks, so only its effects are seen"),
                    "use review mode",
                )
            }
        }));
    }
    Ok(checks)
}

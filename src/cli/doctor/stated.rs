//! What no probe can show: the things that chiton trusts, and those that it leaves open.

use super::{Area, Check, Status};
use crate::agents::KNOWN_AGENTS;
use crate::error::Result;
use crate::policy::layers::Layers;
use crate::policy::{Flags, Places, Policy};
use crate::session::find_program;

fn assumed(area: Area, claim: impl Into<String>, enforced_by: &'static str, fix: &str) -> Check {
    Check { area, status: Status::Assumed { fix: fix.into() }, claim: claim.into(), enforced_by }
}

fn open(area: Area, claim: impl Into<String>, fix: &str) -> Check {
    Check { area, status: Status::Open { fix: fix.into() }, claim: claim.into(), enforced_by: "nothing" }
}

pub fn checks() -> Result<Vec<Check>> {
    let mut checks = vec![
        assumed(
            Area::Isolation,
            "the kernel has no exploitable flaw",
            "your kernel",
            "keep it updated; run hostile code in a VM",
        ),
        open(Area::CredentialScope, "an agent holds its own API key", "give it a key with a spending limit"),
        assumed(
            Area::CredentialScope,
            "ignored secret files in the workspace ask",
            "supervisor; a raced read is only noticed",
            "keep real secrets outside the workspace",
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
    // The workspace makes no difference here, and the current folder may not be a valid one.
    let places = Places { workspace: "/nonexistent/project".into(), ..Places::discover()? };
    let installed = KNOWN_AGENTS.into_iter().filter(|name| find_program(name.as_ref()).is_ok());
    for name in [None].into_iter().chain(installed.map(Some)) {
        let layers = Layers::load(None, name.unwrap_or_default().as_ref(), &places)?;
        let policy = Policy::new(layers, Flags::default(), places.clone())?;
        let (who, (hosts, sockets)) = (name.unwrap_or("any command"), policy.openings());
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
        checks.extend(name.map(|name| match policy.has_hooks() {
            true => assumed(
                Area::ToolCoverage,
                format!("{name} announces each tool call"),
                "its hooks",
                "none needed: what a hook misses shows as unannounced",
            ),
            false => open(
                Area::ToolCoverage,
                format!("{name} has no hooks, so only its effects are seen"),
                "use review mode",
            ),
        }));
    }
    Ok(checks)
}

//! `chiton doctor`

mod lab;
mod live;
mod stated;

use serde::Serialize;

use super::output;
use crate::error::{Context, Error, Result};
use crate::policy::Policy;
use crate::policy::backend::BackendKind;

#[derive(clap::Args)]
#[command(after_help = "Each line is one of:
  evidenced  a live probe was stopped in the sandbox, and worked outside it
  assumed    it rests on something that chiton cannot test
  open       nothing stops it

The status is 1 if a probe got through or could not be made.

Example:
  chiton doctor --backend static")]
pub struct Args {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// [default: supervised; on macOS, static]
    #[arg(long, value_name = "supervised|static|gvisor")]
    backend: Option<BackendKind>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(into = "&str")]
enum Area {
    Isolation,
    Egress,
    CredentialScope,
    HostIntegrations,
    Approval,
    ToolCoverage,
}

impl From<Area> for &str {
    fn from(area: Area) -> Self {
        match area {
            Area::Isolation => "isolation",
            Area::Egress => "egress",
            Area::CredentialScope => "credential scope",
            Area::HostIntegrations => "host integrations",
            Area::Approval => "approval",
            Area::ToolCoverage => "tool coverage",
        }
    }
}

#[derive(Serialize)]
#[serde(tag = "status", rename_all = "snake_case")]
enum Status {
    Evidenced,
    Assumed { fix: String },
    Open { fix: String },
}

#[derive(Serialize)]
struct Check {
    area: Area,
    #[serde(flatten)]
    status: Status,
    claim: String,
    enforced_by: &'static str,
}

/// Runs the live probes before a session: if `is_asked`, and under Seatbelt until they have held once on this system.
pub fn vouch(policy: &Policy, is_asked: bool) -> Result<()> {
    let system = rustix::system::uname()
        .release()
        .to_string_lossy()
        .into_owned();
    let mark = policy.places.store.join(format!(
        "probed-{}-{}-{system}",
        policy.backend.name(),
        env!("CARGO_PKG_VERSION")
    ));
    if !is_asked && (!policy.capabilities.needs_self_test || mark.exists()) {
        return Ok(());
    }
    output::say("testing the sandbox on this machine first");
    let [probed, _] = live::checks(policy.backend)?;
    match probed
        .iter()
        .find(|check| !matches!(check.status, Status::Evidenced))
    {
        Some(failed) => Err(Error::new(format!(
            "nothing was started, as this does not hold here: {}",
            failed.claim
        ))
        .hint("`chiton doctor` says why")),
        None => std::fs::write(&mark, "").context(format_args!("cannot write {}", mark.display())),
    }
}

pub fn run(args: &Args) -> Result<u8> {
    let backend = args.backend.unwrap_or_default();
    let [mut checks, gaps] = live::checks(backend)?;
    let all_held = checks
        .iter()
        .all(|check| matches!(check.status, Status::Evidenced));
    checks.extend(gaps.into_iter().chain(stated::checks(backend)?));
    checks.sort_by_key(|check| check.area);
    if args.json {
        output::json_lines(checks)?;
    } else {
        output::lines(describe(&checks, backend))?;
    }
    Ok(u8::from(!all_held))
}

fn describe(checks: &[Check], backend: BackendKind) -> Vec<String> {
    let mut lines = Vec::new();
    match crate::sandbox::probe(backend, &mut lines) {
        Ok(protection) => lines.push(protection.to_string()),
        Err(error) => lines.push(error.cause),
    }
    for group in checks.chunk_by(|a, b| a.area == b.area) {
        lines.extend([String::new(), <&str>::from(group[0].area).into()]);
        for Check {
            status,
            claim,
            enforced_by,
            ..
        } in group
        {
            let (word, fix) = match status {
                Status::Evidenced => ("evidenced", None),
                Status::Assumed { fix } => ("assumed", Some(fix)),
                Status::Open { fix } => ("open", Some(fix)),
            };
            lines.push(format!("  {word:9}  {claim} [{enforced_by}]"));
            lines.extend(fix.map(|fix| format!("{:13}fix: {fix}", "")));
        }
    }
    lines
}

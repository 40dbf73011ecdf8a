//! `chiton doctor`

mod check;
mod live;
mod scratch;
mod stated;
mod versions;

use check::{Check, Status};

use super::output;
use crate::error::{Context, Error, Result};
use crate::policy::Policy;
use crate::policy::backend::BackendKind;
use crate::sandbox;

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
    #[arg(long, value_name = "supervised|static|gvisor|vm")]
    backend: Option<BackendKind>,
}

/// Runs the live probes before a session, and fails unless all hold.
///
/// It does so if `is_asked`, or if the back end needs a self-test and has not yet passed one with this
/// version and kernel.
pub fn self_test(policy: &Policy, is_asked: bool) -> Result<()> {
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
    let probed = live::checks(policy.backend)?.probed;
    if let Some(failed) = probed.iter().find(|check| !check.is_evidenced()) {
        return Err(Error::new(format!(
            "nothing was started, as this does not hold here: {}",
            failed.claim
        ))
        .hint("`chiton doctor` says why"));
    }
    std::fs::write(&mark, "").context(format_args!("cannot write {}", mark.display()))
}

pub fn run(args: &Args) -> Result<u8> {
    let backend = args.backend.unwrap_or_default();
    let live = live::checks(backend)?;
    let all_held = live.probed.iter().all(Check::is_evidenced);
    let mut checks = live.probed;
    checks.extend(live.gaps);
    checks.extend(stated::checks(backend)?);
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
    match sandbox::probe(backend, &mut lines) {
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
            if let Some(fix) = fix {
                lines.push(format!("{:13}fix: {fix}", ""));
            }
        }
    }
    lines
}

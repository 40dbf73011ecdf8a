//! `chiton doctor`

mod lab;
mod live;
mod stated;

use serde::Serialize;

use super::output;
use crate::error::Result;

#[derive(clap::Args)]
#[command(after_help = "Each line is one of:
  evidenced  a live probe was stopped in the sandbox, and worked outside it
  assumed    it rests on something that chiton cannot test
  open       nothing stops it

The status is 1 if a probe got through or could not be made.")]
pub struct Args {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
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

pub fn run(args: &Args) -> Result<u8> {
    let mut checks = live::checks()?;
    let all_held = checks.iter().all(|check| matches!(check.status, Status::Evidenced));
    checks.extend(stated::checks()?);
    checks.sort_by_key(|check| check.area);
    match args.json {
        true => output::json_lines(checks)?,
        false => output::lines(describe(&checks))?,
    }
    Ok(u8::from(!all_held))
}

fn describe(checks: &[Check]) -> Vec<String> {
    let mut lines = Vec::new();
    match crate::sandbox::probe(&mut lines) {
        Ok(protection) => lines.push(protection.to_string()),
        Err(error) => lines.push(error.cause),
    }
    for group in checks.chunk_by(|a, b| a.area == b.area) {
        lines.extend([String::new(), <&str>::from(group[0].area).into()]);
        for Check { status, claim, enforced_by, .. } in group {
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

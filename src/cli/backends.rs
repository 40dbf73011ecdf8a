//! `chiton backends`

use serde_json::json;

use super::output;
use crate::error::Result;
use crate::policy::backend::{BackendKind, Claim};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  chiton backends && chiton doctor --backend static")]
pub struct Args {
    /// Print one JSON object for each back end and claim
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<u8> {
    if args.json {
        output::json_lines(json_rows())?;
    } else {
        output::lines(table())?;
    }
    Ok(0)
}

fn json_rows() -> Vec<serde_json::Value> {
    let mut rows = Vec::new();
    for backend in BackendKind::ALL {
        for &claim in Claim::ALL {
            rows.push(json!({
                "backend": backend,
                "claim": claim,
                "text": claim.text(),
                "gap": backend.gap(claim),
            }));
        }
    }
    rows
}

/// In Markdown, as `docs/backends.md` shows it.
fn table() -> Vec<String> {
    let width = Claim::ALL
        .iter()
        .map(|claim| claim.text().len())
        .max()
        .unwrap_or_default();
    let line = |first: &str, cells: [String; BackendKind::ALL.len()]| {
        let cells = cells.map(|cell| format!("{cell:13}")).join(" | ");
        format!("| {first:width$} | {cells} |")
    };
    let mut lines = vec![
        line(
            "claim",
            BackendKind::ALL.map(|backend| backend.title().into()),
        ),
        line(&"-".repeat(width), BackendKind::ALL.map(|_| "-".repeat(13))),
    ];
    for &claim in Claim::ALL {
        lines.push(line(
            claim.text(),
            BackendKind::ALL.map(|backend| cell(backend, claim)),
        ));
    }
    lines
}

fn cell(backend: BackendKind, claim: Claim) -> String {
    let Some(gap) = backend.gap(claim) else {
        return "yes".into();
    };
    match gap.below_abi {
        Some(abi) => format!("from ABI {abi}"),
        None => "NO".into(),
    }
}

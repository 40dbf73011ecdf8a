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
        let of = |backend: BackendKind| {
            Claim::ALL.iter().map(move |claim| json!({"backend": backend, "claim": claim, "text": claim.text(), "gap": backend.gap(*claim)}))
        };
        return output::json_lines(BackendKind::ALL.into_iter().flat_map(of)).map(|()| 0);
    }
    let width = Claim::ALL
        .iter()
        .map(|claim| claim.text().len())
        .max()
        .unwrap_or_default();
    let line = |first: &str, cells: [String; 4]| {
        format!(
            "| {first:width$} | {} |",
            cells.map(|cell| format!("{cell:13}")).join(" | ")
        )
    };
    let row = |claim: &Claim| {
        let cell = |backend: BackendKind| match backend.gap(*claim).map(|gap| gap.below_abi) {
            None => "yes".into(),
            Some(Some(abi)) => format!("from ABI {abi}"),
            Some(None) => "NO".to_owned(),
        };
        line(claim.text(), BackendKind::ALL.map(cell))
    };
    let head = [
        line(
            "claim",
            ["supervised", "static, Linux", "static, macOS", "gvisor"].map(String::from),
        ),
        line(&"-".repeat(width), BackendKind::ALL.map(|_| "-".repeat(13))),
    ];
    output::lines(head.into_iter().chain(Claim::ALL.iter().map(row))).map(|()| 0)
}

//! `chiton export`

use std::convert::identity;

use super::log::{print_records, settle};
use super::output::Stages;
use super::{SessionArg, output};
use crate::error::{Error, Result};
use crate::event::{Start, secrets};
use crate::policy::Places;
use crate::policy::layers::Layers;
use crate::review::{StoredReview, asciicast, html, ocsf};
use crate::terminal::recording::Recording;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// Every event, one JSON object a line, signed for `chiton verify --file`
    Jsonl,
    /// The same in the Open Cybersecurity Schema Framework
    Ocsf,
    /// The agent's screen, for `asciinema play`
    Asciicast,
    /// One page with the calls, diffs, requests and screens
    Html,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  chiton export --format html > report.html")]
pub struct Args {
    #[command(flatten)]
    which: SessionArg,
    #[arg(long)]
    format: Format,
}

/// Saved files are exact, so their diffs are redacted only now.
fn learn_secrets(start: Option<&Start>) -> Result<()> {
    secrets::learn_environment();
    let Some(start) = start else {
        return Ok(());
    };
    let places = Places {
        workspace: start.workspace.0.clone(),
        ..Places::discover()?
    };
    for credential in &Layers::load_again(&start.profile, &places)?.credentials {
        credential.keep_secret();
    }
    Ok(())
}

pub fn run(args: &Args) -> Result<u8> {
    let (store, info) = args.which.open()?;
    settle(&store, &info)?;
    let recording = || Recording::open(&store.recording(&info.id));
    let stages = Stages::default();
    let load = || StoredReview::load(&store, &info.id, &info.workspace, stages.progress());
    match args.format {
        Format::Jsonl => print_records(&store, &info.id, 0, identity).map(drop),
        Format::Ocsf => {
            let start = store.records().first(&info.id)?;
            print_records(&store, &info.id, 0, |event| ocsf::convert(event, &start)).map(drop)
        }
        Format::Html => {
            let stored = load()?;
            if let Err(error) = learn_secrets(stored.review.start.as_ref()) {
                stages.erase();
                output::say(&format!(
                    "warning: configured credentials may show in diffs: {}",
                    error.cause
                ));
            }
            let page = html::page(&info, stored, recording())?;
            stages.erase();
            output::write(page.as_bytes())
        }
        Format::Asciicast => {
            let headless = || {
                Error::new(format!(
                    "session {} ran headless, so it has no screen",
                    info.id
                ))
                .hint("use --format html")
            };
            let review = load()?.review;
            stages.erase();
            output::json_lines(asciicast::lines(
                &info,
                &review,
                &mut recording().ok_or_else(headless)?,
            ))
        }
    }
    .map(|()| 0)
}

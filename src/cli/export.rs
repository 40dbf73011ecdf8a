//! `chiton export`

use super::log::settle;
use super::{SessionArg, output};
use crate::error::{Error, Result};
use crate::event::secrets;
use crate::event::{Body, Event};
use crate::policy::Places;
use crate::policy::layers::Layers;
use crate::review::{Review, asciicast, html, ocsf};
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
fn learn_secrets(events: &[Event]) -> Result<()> {
    secrets::learn_environment();
    let Some(Body::Start(start)) = events.first().map(|event| &event.body) else {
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
    match args.format {
        Format::Jsonl => store
            .records()
            .each_page(&info.id, 0, output::json_lines)
            .map(drop),
        Format::Ocsf => {
            let start = store.records().first(&info.id)?;
            let print = |page: Vec<_>| {
                output::json_lines(page.into_iter().map(|event| ocsf::convert(event, &start)))
            };
            store.records().each_page(&info.id, 0, print).map(drop)
        }
        Format::Html => {
            let events = store.events(&info.id)?;
            if let Err(error) = learn_secrets(&events) {
                output::say(&format!(
                    "warning: configured credentials may show in diffs: {}",
                    error.cause
                ));
            }
            output::write(
                html::page(
                    &info,
                    &Review::of(&info.workspace, &events),
                    recording(),
                    &store.blobs,
                )
                .as_bytes(),
            )
        }
        Format::Asciicast => {
            let headless = || {
                Error::new(format!(
                    "session {} ran headless, so it has no screen",
                    info.id
                ))
                .hint("use --format html")
            };
            let review = Review::load(&store, &info.id, &info.workspace)?;
            output::json_lines(asciicast::lines(
                &info,
                &review,
                &mut recording().ok_or_else(headless)?,
            ))
        }
    }
    .map(|()| 0)
}

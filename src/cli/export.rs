//! `chiton export`

use super::log::settled_events;
use super::{Which, output};
use crate::error::{Error, Result};
use crate::event::{Body, Event};
use crate::policy::Places;
use crate::policy::credentials::Credential;
use crate::policy::layers::Layers;
use crate::review::{Review, asciicast, html};
use crate::terminal::recording::Recording;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// Every event, one JSON object a line
    Jsonl,
    /// The agent's screen, for `asciinema play`
    Asciicast,
    /// One page with the calls, diffs, requests and screens
    Html,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  chiton export --format html > report.html")]
pub struct Args {
    #[command(flatten)]
    which: Which,
    #[arg(long)]
    format: Format,
}

/// Saved files are exact, so their diffs are redacted only now.
fn learn_secrets(events: &[Event]) -> Result<()> {
    crate::event::secrets::learn_environment();
    let Some(Body::Start(start)) = events.first().map(|event| &event.body) else { return Ok(()) };
    let places = Places { workspace: start.workspace.0.clone(), ..Places::discover()? };
    Layers::load_again(&start.profile, &places)?.credentials.iter().for_each(Credential::keep_secret);
    Ok(())
}

pub fn run(args: &Args) -> Result<u8> {
    let (store, info) = args.which.open()?;
    let events = settled_events(&store, &info)?;
    let (review, recording) =
        (|| Review::of(&info.workspace, &events), Recording::open(&store.recording(&info.id)));
    match (args.format, recording) {
        (Format::Jsonl, _) => output::json_lines(&events),
        (Format::Html, recording) => {
            if let Err(error) = learn_secrets(&events) {
                output::say(&format!("warning: configured credentials may show in diffs: {}", error.cause));
            }
            output::write(html::page(&info, &review(), recording, &store.blobs).as_bytes())
        }
        (Format::Asciicast, Some(mut recording)) => {
            output::json_lines(asciicast::lines(&info, &review(), &mut recording))
        }
        (Format::Asciicast, None) => {
            Err(Error::new(format!("session {} ran headless, so it has no screen", info.id))
                .hint("use --format html"))
        }
    }
    .map(|()| 0)
}

//! `chiton why`

use std::path::PathBuf;

use super::{open_store, output};
use crate::error::{Error, Result};
use crate::lineage::Story;
use crate::policy::{Places, canonical};
use crate::protocol::Handle;
use crate::sandbox;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  chiton why scripts/deploy.sh")]
pub struct Args {
    path: PathBuf,
    /// Print a JSON object, or nothing if no agent wrote what the file holds
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<u8> {
    let store = open_store()?;
    let workspace = Places::discover()?.workspace;
    let path = canonical(&workspace.join(&args.path));
    for session in store.sessions()?.iter().filter(|session| session.running) {
        Handle::open(&store, session, sandbox::PROBE)?;
    }
    match Story::of(&store, &path)? {
        Some(story) if args.json => output::json_lines([story])?,
        Some(story) => output::lines(story.lines(&workspace))?,
        None if path.is_file() => output::say(&Story::lack(&store, &path, &workspace)?),
        None => {
            let cause = format!(
                "{} is no file, and no agent wrote one of that name",
                args.path.display()
            );
            return Err(Error::new(cause)
                .hint("name a file; `chiton log` lists those that a session wrote"));
        }
    }
    Ok(0)
}

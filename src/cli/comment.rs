//! `chiton comment`

use std::path::{Path, PathBuf};

use super::{open_store_as_it_is, output};
use crate::error::{Context, Error, Result};
use crate::event::Comment;
use crate::event::text::count;
use crate::policy::document::read_small;
use crate::policy::{Places, canonical};

const MAX_FILE_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  chiton comment src/main.rs:12 'This should not panic.'")]
pub struct Args {
    /// A file, or one line of it
    #[arg(value_name = "PATH[:LINE]")]
    place: PathBuf,
    /// What the model is told
    #[arg(required = true, allow_hyphen_values = true)]
    text: Vec<String>,
}

pub fn run(args: &Args) -> Result<u8> {
    let (name, line) = split_line(&args.place);
    let path = canonical(&Places::discover()?.workspace.join(name));
    if path.symlink_metadata().is_err() {
        return Err(Error::new(format!("there is no file {}", name.display()))
            .hint("name one as PATH or PATH:LINE; `chiton diff --stat` lists those that changed"));
    }
    let comment = Comment {
        quote: line.map(|line| quote(&path, name, line)).transpose()?,
        path: path.into(),
        line,
        removed: false,
        text: args.text.join(" "),
    };
    open_store_as_it_is()?.side_files().add_comment(&comment)?;
    output::say("it goes to the model with the next prompt in the workspace that holds the file");
    Ok(0)
}

/// A file whose own name ends in a colon and a number is taken as it is.
fn split_line(place: &Path) -> (&Path, Option<usize>) {
    let split = || {
        let (name, line) = place.to_str()?.rsplit_once(':')?;
        Some((Path::new(name), Some(line.parse().ok()?)))
    };
    split().filter(|_| !place.exists()).unwrap_or((place, None))
}

fn quote(path: &Path, name: &Path, line: usize) -> Result<String> {
    let content =
        read_small(path, MAX_FILE_BYTES).context(format_args!("cannot read {}", name.display()))?;
    if !crate::changes::diff::is_text(&content) {
        return Err(Error::new(format!(
            "{} is not UTF-8 text, so it has no line to quote",
            name.display()
        ))
        .hint("leave out the line"));
    }
    let text = String::from_utf8_lossy(&content);
    let mut lines = text.trim_start_matches('\u{feff}').lines();
    let found = line.checked_sub(1).and_then(|index| lines.nth(index));
    found.map(Into::into).ok_or_else(|| {
        let has = count(text.lines().count(), "line");
        Error::new(format!(
            "there is no line {line}: {} has {has}",
            name.display()
        ))
        .hint("lines count from 1")
    })
}

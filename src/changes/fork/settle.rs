//! What a merge does where the workspace and the fork disagree.

use std::path::Path;

use crate::changes::text_merge;
use crate::error::{Error, Result};
use crate::event::text::short_path;
use crate::event::{Change, FilePath, FileState};
use crate::timeline::Blobs;

#[derive(Clone, PartialEq)]
pub enum Choice {
    Workspace,
    Fork,
    /// Both sides, between the markers that git uses.
    Markers,
    /// What the user's merge tool has made.
    Text(Vec<u8>),
}

/// A path that conflicts.
#[derive(Clone)]
pub struct Sides {
    pub path: FilePath,
    /// Absent also where it is not known.
    pub base: FileState,
    pub workspace: FileState,
    pub fork: FileState,
}

impl Sides {
    /// `done` is what the fork did. Where its start is not known, it begins at what the workspace has.
    pub fn new(done: &Change, workspace: FileState) -> Self {
        Self {
            path: done.path.clone(),
            base: if done.before == workspace {
                FileState::Absent
            } else {
                done.before.clone()
            },
            workspace,
            fork: done.after.clone(),
        }
    }

    /// The base, the workspace's and the fork's, unless one of them is no text.
    pub fn texts(&self, blobs: &Blobs) -> Option<[Vec<u8>; 3]> {
        let text = |state: &FileState| match state {
            FileState::Absent => Some(Vec::new()),
            state => text_merge::text(blobs, state)?.ok(),
        };
        Some([text(&self.base)?, text(&self.workspace)?, text(&self.fork)?])
    }

    pub fn with_markers(&self, blobs: &Blobs) -> Option<Vec<u8>> {
        let [base, workspace, fork] = self.texts(blobs)?;
        let mut merge = similar::TextMerge::from_lines(&base[..], &workspace[..], &fork[..]);
        merge.labels("base", "workspace", "fork");
        let mut text = Vec::new();
        merge.to_writer(&mut text).ok()?;
        let has_crlf = |text: &[u8]| {
            text.split_inclusive(|byte| *byte == b'\n')
                .next()
                .is_some_and(|line| line.ends_with(b"\r\n"))
        };
        let with_crlf = |line: &[u8]| match line {
            [b'<' | b'=' | b'>', .., last, b'\n'] if *last != b'\r' => {
                [&line[..line.len() - 1], b"\r\n"].concat()
            }
            _ => line.into(),
        };
        if has_crlf(&workspace) {
            text = text
                .split_inclusive(|byte| *byte == b'\n')
                .flat_map(with_crlf)
                .collect();
        }
        Some(text)
    }

    /// What the workspace is to hold.
    pub fn settled(&self, choice: &Choice, blobs: &Blobs, origin: &Path) -> Result<FileState> {
        let text = match choice {
            Choice::Workspace => return Ok(self.workspace.clone()),
            Choice::Fork => return Ok(self.fork.clone()),
            Choice::Text(text) => Some(text.clone()),
            Choice::Markers => self.with_markers(blobs),
        };
        let like = [&self.workspace, &self.fork]
            .into_iter()
            .find(|state| state.blob().is_some());
        let Some((text, like)) = text.zip(like) else {
            let cause = format!(
                "nothing was changed: {} is no text, and cannot hold markers",
                short_path(&self.path, origin)
            );
            return Err(Error::new(cause).hint(
                "merge that path first, with `--conflicts workspace` or `--conflicts fork`",
            ));
        };
        text_merge::store(blobs, text, like)
    }
}

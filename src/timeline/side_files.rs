//! Small JSON files beside the database: what is noted about each session outside its record, and the comments that wait
//! for a prompt.

use std::io::Write;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Context, Error, Result};
use crate::event::{Comment, SessionId};

const MAX_COMMENTS: usize = 200;
const MAX_COMMENT_CHARS: usize = 4000;

#[derive(Clone, Copy)]
pub enum Note {
    /// Which conversations it had, and the untrusted input in them.
    Conversations,
    /// How many files it changed, which takes long to count.
    FileCounts,
}

impl Note {
    fn ending(self) -> &'static str {
        match self {
            Self::Conversations => ".conversations.json",
            Self::FileCounts => ".files.json",
        }
    }
}

pub struct SideFiles<'a> {
    pub(super) store: &'a Path,
}

fn read<T: DeserializeOwned>(file: &Path) -> Option<T> {
    serde_json::from_slice(&std::fs::read(file).ok()?).ok()
}

/// A reader sees all of it or none.
fn write(file: &Path, value: &impl Serialize) -> Result<()> {
    let folder = file.parent().unwrap_or(file);
    let write = || {
        std::fs::create_dir_all(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(&serde_json::to_vec(value)?)?;
        draft.persist(file).map_err(std::io::Error::from)
    };
    write()
        .map(drop)
        .context(format_args!("cannot write {}", file.display()))
}

impl SideFiles<'_> {
    fn file(&self, session: &SessionId, note: Note) -> PathBuf {
        self.store.join(format!("notes/{session}{}", note.ending()))
    }

    pub fn all_notes<T: DeserializeOwned>(&self, note: Note) -> Vec<(SessionId, T)> {
        let entries = self
            .store
            .join("notes")
            .read_dir()
            .into_iter()
            .flatten()
            .flatten();
        let with_session = |entry: std::fs::DirEntry| {
            let session = entry
                .file_name()
                .to_str()?
                .strip_suffix(note.ending())?
                .into();
            Some((SessionId(session), read(&entry.path())?))
        };
        entries.filter_map(with_session).collect()
    }

    pub fn note<T: DeserializeOwned>(&self, session: &SessionId, note: Note) -> Option<T> {
        read(&self.file(session, note))
    }

    pub fn save_note(&self, session: &SessionId, note: Note, value: &impl Serialize) -> Result<()> {
        write(&self.file(session, note), value)
    }

    pub(super) fn remove_notes(&self, session: &SessionId) {
        for note in [Note::Conversations, Note::FileCounts] {
            // Not every session has each.
            let _ = std::fs::remove_file(self.file(session, note));
        }
    }

    /// Oldest first.
    fn comment_files(&self) -> Vec<PathBuf> {
        let entries = self
            .store
            .join("comments")
            .read_dir()
            .into_iter()
            .flatten()
            .flatten();
        let mut files: Vec<_> = entries.map(|entry| entry.path()).collect();
        files.retain(|file| file.extension().is_some_and(|kind| kind == "json"));
        files.sort();
        files
    }

    pub fn add_comment(&self, comment: &Comment) -> Result<()> {
        if comment.text.trim().is_empty() {
            return Err(Error::new("the comment is empty").hint("write what the agent should hear"));
        }
        if comment.text.chars().count() > MAX_COMMENT_CHARS {
            let cause = format!("a comment has at most {MAX_COMMENT_CHARS} characters");
            return Err(Error::new(cause).hint("put a longer text in the prompt"));
        }
        let folder = self.store.join("comments");
        if self.comment_files().len() >= MAX_COMMENTS {
            let hint = format!("send a prompt, or delete some in {}", folder.display());
            return Err(
                Error::new(format!("{MAX_COMMENTS} comments are waiting already")).hint(hint),
            );
        }
        let name = format!(
            "{}-{}.json",
            Timestamp::now().as_nanosecond(),
            std::process::id()
        );
        write(&folder.join(name), comment)
    }

    /// Takes the comments that `wants`, oldest first. Of several sessions, only one gets each.
    pub fn take_comments(&self, mut wants: impl FnMut(&Comment) -> bool) -> Vec<Comment> {
        let take = |file: PathBuf| {
            let comment = read(&file).filter(&mut wants)?;
            std::fs::remove_file(file).ok().map(|()| comment)
        };
        self.comment_files().into_iter().filter_map(take).collect()
    }
}

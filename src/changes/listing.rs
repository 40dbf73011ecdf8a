//! Any number of changes as people want them: the first few of the source, a line for each folder that folds, and a
//! count of the rest.

use std::borrow::Borrow;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::folds::{Fold, FoldKind, Folds};
use super::git::Layout;
use crate::event::text::{count, short_path};
use crate::event::{Change, FilePath, FileState};
use crate::policy::git::{GitFile, classify};

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Listing {
    /// Of those that are worth listing.
    pub first: Vec<Change>,
    /// How many are worth listing, and how many of those are no folder on either side.
    pub paths: usize,
    pub files: usize,
    /// The first folders.
    pub folded: Vec<Folded>,
    /// In all folders.
    pub folded_files: usize,
    in_git: usize,
    not_kept: usize,
}

/// The changes that fold into one line.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Folded {
    pub folder: FilePath,
    kind: FoldKind,
    /// Its first file, or with none its first folder.
    pub sample: Change,
    pub files: usize,
    pub made: usize,
    pub deleted: usize,
}

/// Where a change goes in a listing.
pub enum Place {
    Listed,
    Folded(Fold),
    InGit,
    NotKept,
}

impl Place {
    pub fn of(change: &Change, layout: &Layout, folds: &Folds) -> Self {
        if layout.is_internal(change) {
            return if is_guarded_in_git(change) {
                Self::Listed
            } else {
                Self::InGit
            };
        }
        if is_unversioned(change) {
            return Self::NotKept;
        }
        folds.of(change).map_or(Self::Listed, Self::Folded)
    }

    pub fn is_listed(&self) -> bool {
        matches!(self, Self::Listed)
    }
}

impl Folded {
    /// As in `dist/ (12 generated files)`. A file that is alone keeps its name.
    pub fn name(&self, workspace: &Path) -> String {
        let kind = match self.kind {
            FoldKind::Generated => "generated",
            FoldKind::Ignored => "ignored",
        };
        let folder = short_path(&self.folder, workspace);
        match self.files {
            0 => format!("{folder}/ ({kind})"),
            1 => format!("{} ({kind})", short_path(&self.sample.path, workspace)),
            files => format!("{folder}/ ({files} {kind} files)"),
        }
    }

    pub fn line(&self, workspace: &Path) -> String {
        format!(
            "{}  {}",
            self.name(workspace),
            self.verb(["deleted", "new", "changed"])
        )
    }

    /// One of the verbs for files that go, files that come, and anything else.
    pub fn verb<'a>(&self, [goes, comes, differs]: [&'a str; 3]) -> &'a str {
        match (&self.sample.before, &self.sample.after) {
            (_, FileState::Absent) if self.deleted == self.files => goes,
            (FileState::Absent, _) if self.made == self.files => comes,
            _ => differs,
        }
    }
}

impl Listing {
    pub const MAX_LISTED: usize = 20;

    /// Each call of `changes` gives the same ones.
    pub fn of<I: Iterator<Item: Borrow<Change>>>(changes: impl Fn() -> I, folds: &Folds) -> Self {
        let layout = Layout::of(changes());
        let mut listing = Self::default();
        for change in changes() {
            let change = change.borrow();
            listing.add(change, &Place::of(change, &layout, folds));
        }
        listing
    }

    /// Of what a restore writes, without the folders that it only opens and the files that it only moves.
    pub fn of_restore(changes: &[Change], folds: &Folds) -> Self {
        let is_written = |change: &&Change| change.is_kept() && !change.is_noop();
        Self::of(|| changes.iter().filter(is_written), folds)
    }

    pub fn add(&mut self, change: &Change, place: &Place) {
        let is_file = !change.before.is_folder() && !change.after.is_folder();
        match place {
            Place::InGit => self.in_git += 1,
            Place::NotKept => self.not_kept += 1,
            Place::Folded(fold) => self.fold(change, fold, is_file),
            Place::Listed => {
                self.paths += 1;
                self.files += usize::from(is_file);
                if self.first.len() < Self::MAX_LISTED {
                    self.first.push(change.clone());
                }
            }
        }
    }

    fn fold(&mut self, change: &Change, fold: &Fold, is_file: bool) {
        self.folded_files += usize::from(is_file);
        let is_it = |folded: &Folded| *folded.folder == *fold.folder && folded.kind == fold.kind;
        if !self.folded.iter().rev().any(is_it) && self.folded.len() < Self::MAX_LISTED {
            self.folded.push(Folded {
                folder: (&fold.folder).into(),
                kind: fold.kind,
                sample: change.clone(),
                files: 0,
                made: 0,
                deleted: 0,
            });
        }
        if is_file && let Some(folded) = self.folded.iter_mut().rfind(|folded| is_it(folded)) {
            if folded.files == 0 {
                folded.sample = change.clone();
            }
            folded.files += 1;
            folded.made += usize::from(change.before == FileState::Absent);
            folded.deleted += usize::from(change.after == FileState::Absent);
        }
    }

    /// A word on those that are only counted.
    pub fn counted(&self) -> Option<String> {
        let in_first_folders: usize = self.folded.iter().map(|folded| folded.files).sum();
        let all = [
            (
                self.folded_files - in_first_folders,
                "in more generated or ignored folders",
            ),
            (self.in_git, "in .git"),
            (self.not_kept, "not kept"),
        ];
        let counted: Vec<_> = all
            .iter()
            .filter(|(n, _)| *n > 0)
            .map(|(n, place)| format!("{} {place}", count(*n, "path")))
            .collect();
        (!counted.is_empty()).then(|| counted.join(", "))
    }

    pub fn lines(
        &self,
        describe: impl Fn(&Change) -> String,
        describe_folded: impl Fn(&Folded) -> String,
    ) -> Vec<String> {
        let mut lines: Vec<_> = self.first.iter().map(describe).collect();
        if let more @ 1.. = self.paths.saturating_sub(self.first.len()) {
            lines.push(format!("and {}", count(more, "more path")));
        }
        lines.extend(self.folded.iter().map(describe_folded));
        lines.extend(self.counted());
        lines
    }

    /// A line for each fold, with what became of its files.
    pub fn folded_lines(&self, workspace: &Path) -> Vec<String> {
        self.folded
            .iter()
            .map(|folded| folded.line(workspace))
            .collect()
    }

    pub fn file_counts(&self) -> FileCounts {
        FileCounts {
            source: self.files,
            folded: self.folded_files,
        }
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct FileCounts {
    pub source: usize,
    pub folded: usize,
}

impl FileCounts {
    pub fn total(self) -> usize {
        self.source + self.folded
    }

    /// As in `7 files changed (and 6007 generated or ignored)`.
    pub fn describe(self) -> String {
        let source = count(self.source, "file");
        match self.folded {
            0 => format!("{source} changed"),
            folded => format!("{source} changed (and {folded} generated or ignored)"),
        }
    }
}

/// A hook, or a change to the config of a repository that was there.
fn is_guarded_in_git(change: &Change) -> bool {
    let inside = change
        .git_folder()
        .and_then(|folder| change.path.strip_prefix(folder).ok());
    match inside.and_then(classify) {
        Some(GitFile::Hook) => true,
        Some(GitFile::Config) => change.before.blob().is_some() && change.after.blob().is_some(),
        _ => false,
    }
}

fn is_unversioned(change: &Change) -> bool {
    [&change.before, &change.after]
        .iter()
        .any(|state| matches!(state, FileState::NotKept { stamp: None, .. }))
}

//! The rows of the diff pane, and the cursor that marks one of them.

use ratatui::style::Style;
use ratatui::text::Line;

use crate::event::FilePath;
use crate::ui::draw::Lines;
use crate::ui::hunks::SourceLine;
use crate::ui::keymap::Command;

/// After a jump, this many rows stay in view above the cursor.
const MARGIN: usize = 2;

pub struct ShownFile {
    pub path: FilePath,
    /// If it was renamed, its old path.
    pub from: Option<FilePath>,
}

/// What a row is about. A file is given by its place in `Document::files`.
pub enum Target {
    Nothing,
    /// A folder whose files fold into one line.
    Fold(FilePath),
    /// A file's row in the list at the top.
    Listed(usize),
    /// The row above its hunks.
    Heading(usize),
    InFile {
        file: usize,
        /// None for a file that was made or deleted, which can only be reverted whole.
        hunk: Option<usize>,
        line: Option<SourceLine>,
    },
}

impl Target {
    pub fn file(&self) -> Option<usize> {
        match self {
            Self::Listed(file) | Self::Heading(file) | Self::InFile { file, .. } => Some(*file),
            Self::Nothing | Self::Fold(_) => None,
        }
    }
}

pub struct Row {
    pub line: Line<'static>,
    pub target: Target,
    /// Whether it starts something that can be reverted: a hunk, or a file that has no separate hunks.
    pub is_stop: bool,
}

#[derive(Default)]
pub struct Document {
    pub rows: Vec<Row>,
    pub files: Vec<ShownFile>,
}

impl Document {
    /// Each with its file.
    fn stops(&self) -> impl DoubleEndedIterator<Item = (usize, Option<usize>)> {
        let stops = self.rows.iter().enumerate().filter(|(_, row)| row.is_stop);
        stops.map(|(at, row)| (at, row.target.file()))
    }

    /// The first line that the hunks of a file add or remove, from row `from` on.
    pub fn first_line(&self, file: usize, from: usize) -> Option<&SourceLine> {
        self.rows
            .iter()
            .skip(from)
            .find_map(|row| match &row.target {
                Target::InFile {
                    file: own, line, ..
                } if *own == file => line.as_ref().filter(|line| line.is_changed),
                _ => None,
            })
    }
}

#[derive(Default)]
pub struct Cursor {
    /// None until the user moves it.
    row: Option<usize>,
    top: usize,
    /// Of the rows on show.
    height: usize,
}

impl Cursor {
    /// It starts on the first hunk, if that is in view with the top of the list.
    pub fn row(&self, document: &Document) -> usize {
        let first_stop = || {
            document
                .stops()
                .next()
                .map(|(at, _)| at)
                .filter(|at| *at < self.height)
        };
        let row = self.row.or_else(first_stop).unwrap_or(0);
        row.min(document.rows.len().saturating_sub(1))
    }

    pub fn target<'a>(&self, document: &'a Document) -> &'a Target {
        document
            .rows
            .get(self.row(document))
            .map_or(&Target::Nothing, |row| &row.target)
    }

    pub fn go_to(&mut self, row: usize) {
        self.row = Some(row);
        self.top = row.saturating_sub(MARGIN);
    }

    pub fn click(&mut self, height: usize) {
        self.row = Some(self.top + height);
    }

    /// The cursor stays in view, so that a revert is of what is on show.
    pub fn scroll_by(&mut self, rows: isize, document: &Document) {
        let last_top = document.rows.len().saturating_sub(self.height);
        self.top = self.top.saturating_add_signed(rows).min(last_top);
        self.row = Some(
            self.row(document)
                .clamp(self.top, self.top + self.height.saturating_sub(1)),
        );
    }

    /// A page moves the view, and the cursor with it.
    pub fn move_by(&mut self, rows: isize, document: &Document) {
        let row = self.row(document).saturating_add_signed(rows);
        if rows.abs() > 1 {
            self.top = self.top.saturating_add_signed(rows);
        }
        self.row = Some(row.min(document.rows.len().saturating_sub(1)));
    }

    /// False if `command` is no jump between hunks or files.
    pub fn jump(&mut self, command: Command, document: &Document) -> bool {
        let row = self.row(document);
        let own = self
            .target(document)
            .file()
            .filter(|_| !matches!(self.target(document), Target::Listed(_)));
        let found = match command {
            Command::Next => document.stops().find(|(at, _)| *at > row),
            Command::Previous => document.stops().rfind(|(at, _)| *at < row),
            Command::NextFile => document
                .stops()
                .find(|(at, file)| *at > row && *file != own),
            Command::PreviousFile => {
                let before = document.stops().rfind(|(at, _)| *at < row);
                before.and_then(|(_, wanted)| document.stops().find(|(_, file)| *file == wanted))
            }
            _ => return false,
        };
        if let Some((at, _)) = found {
            self.go_to(at);
        }
        true
    }

    /// With a `mark`, the cursor's row gets that style, and a `›` for terminals that show no styles.
    pub fn lines(&mut self, document: &Document, height: usize, mark: Option<Style>) -> Lines {
        self.height = height;
        let cursor = self.row(document);
        let highest = cursor.min(document.rows.len().saturating_sub(height));
        self.top = self
            .top
            .max((cursor + 1).saturating_sub(height))
            .min(highest);
        let line = |(at, row): (usize, &Row)| match mark.filter(|_| at == cursor) {
            Some(mark) => Line::styled(marked(row), mark),
            None => row.line.clone(),
        };
        document
            .rows
            .iter()
            .enumerate()
            .skip(self.top)
            .take(height)
            .map(line)
            .collect()
    }
}

fn marked(row: &Row) -> String {
    let text = row.line.to_string();
    match row.target {
        // Code stays in its columns.
        Target::InFile { line: Some(_), .. } => text.replacen(' ', "›", 1),
        _ => format!("› {}", text.trim_start()),
    }
}

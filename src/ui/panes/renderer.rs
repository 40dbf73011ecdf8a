//! Turns changes into the lines of the diff pane, on threads of its own. A newer job replaces one that still waits.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};

use ratatui::style::Style;
use ratatui::text::Line;

use crate::changes::own_net;
use crate::changes::undo::Calls;
use crate::event::text::{count, short_path};
use crate::event::{Change, FilePath, Hunks};
use crate::review::files::{FileDiff, shared_note};
use crate::sync::Waker;
use crate::timeline::Store;
use crate::ui::UiConfig;
use crate::ui::dialog::Query;
use crate::ui::draw::{Lines, justified, span, wrap};
use crate::ui::hunks::{self, DiffOptions};
use crate::ui::syntax::Language;
use crate::ui::theme::{Role, Theme};

/// `chiton diff` shows the rest.
const MAX_FILES: usize = 300;
const MAX_LINES: usize = 20_000;
const MAX_LINES_PER_HUNK: usize = 3000;
const MAX_ROWS_PER_LINE: usize = 8;
const MAX_COLOURED_LINES: usize = 3000;

pub struct Job {
    pub calls: Calls,
    pub writes: Vec<Arc<Change>>,
    /// A note about the writes that the live view no longer holds.
    pub left_out: Option<String>,
    /// The files that may hold the user's bytes too.
    pub shared: BTreeSet<FilePath>,
    pub undone: Vec<Hunks>,
    pub workspace: PathBuf,
    pub query: String,
    pub width: u16,
    pub is_split: bool,
}

/// What the cursor can rest on, and so revert: a hunk, or a file that has no separate hunks.
pub struct Section {
    pub change: Change,
    pub from: Option<FilePath>,
    pub hunk: Option<usize>,
    pub line: usize,
}

pub struct RenderedDiff {
    pub calls: Calls,
    /// If false, an undo could number the hunks differently.
    pub has_every_write: bool,
    pub totals: String,
    pub lines: Lines,
    pub sections: Vec<Section>,
}

pub struct Renderer {
    jobs: Sender<(u64, Job)>,
    newest: Arc<AtomicU64>,
    finished: Receiver<(u64, RenderedDiff)>,
    taken: u64,
}

/// The diffs, and notes about the files that are left out.
type Files = (Vec<FileDiff>, Vec<String>);

/// Waits for each item, and skips those that have a newer one behind them.
fn latest<T>(queue: &Receiver<T>) -> impl Iterator<Item = T> {
    queue
        .iter()
        .map(|first| queue.try_iter().last().unwrap_or(first))
}

impl Renderer {
    pub fn start(store: Arc<Store>, config: Arc<UiConfig>, wake: Waker) -> Self {
        let (jobs, queue) = channel::<(u64, Job)>();
        let (results, finished) = channel();
        let (to_colour, colour_queue) = channel();
        let newest = Arc::new(AtomicU64::new(0));
        let newest_for_threads = newest.clone();
        let publish = move |(number, job, files): &(u64, Job, Files), has_colour: bool| {
            let is_outdated = || has_colour && newest_for_threads.load(Relaxed) != *number;
            let builder = Builder {
                job,
                theme: &config.theme,
                has_colour,
                lines: Lines::new(),
                sections: Vec::new(),
            };
            if let Some(rendered) = builder.build(files, is_outdated) {
                // The screen may have closed.
                let _ = results.send((*number, rendered));
            }
            wake();
        };
        // Syntax colour takes much longer, so the plain text is shown meanwhile.
        let publish_coloured = publish.clone();
        std::thread::spawn(move || {
            for work in latest(&colour_queue) {
                publish_coloured(&work, true);
            }
        });
        std::thread::spawn(move || {
            for (number, job) in latest(&queue) {
                let files = diff_files(&job, &store);
                let work = (number, job, files);
                publish(&work, false);
                if to_colour.send(work).is_err() {
                    return;
                }
            }
        });
        Self {
            jobs,
            newest,
            finished,
            taken: 0,
        }
    }

    /// The newest result since the last call.
    pub fn take(&mut self) -> Option<RenderedDiff> {
        let (number, rendered) = self
            .finished
            .try_iter()
            .filter(|(number, _)| *number >= self.taken)
            .max_by_key(|(number, _)| *number)?;
        self.taken = number;
        Some(rendered)
    }

    pub fn submit(&self, job: Job) {
        let number = self.newest.fetch_add(1, Relaxed) + 1;
        let _ = self.jobs.send((number, job));
    }
}

fn diff_files(job: &Job, store: &Store) -> Files {
    let query = Query {
        text: job.query.clone(),
        is_being_typed: false,
    };
    let writes = job
        .writes
        .iter()
        .filter(|write| query.matches(|| short_path(&write.path, &job.workspace)));
    let changes = own_net(writes.map(|write| &**write), &store.blobs);
    FileDiff::all(
        || changes.iter().cloned(),
        MAX_FILES,
        &job.workspace,
        &store.blobs,
    )
}

/// As in " +3 -1". A zero is left out.
fn format_counts([added, removed]: [usize; 2]) -> String {
    let mut text = String::new();
    if added > 0 {
        text += &format!(" +{added}");
    }
    if removed > 0 {
        text += &format!(" -{removed}");
    }
    text
}

struct Builder<'a> {
    job: &'a Job,
    theme: &'a Theme,
    has_colour: bool,
    lines: Lines,
    sections: Vec<Section>,
}

impl Builder<'_> {
    /// A list of the files, and then their hunks. Gives up with None once `is_outdated`.
    fn build(
        mut self,
        (files, notes): &Files,
        is_outdated: impl Fn() -> bool,
    ) -> Option<RenderedDiff> {
        let job = self.job;
        self.add_file_list(files);
        for note in notes.iter().chain(&job.left_out) {
            self.add_note(note);
        }
        for file in files.iter().filter(|file| !file.hunks.is_empty()) {
            if self.lines.len() > MAX_LINES {
                self.add_note("`chiton diff` has the rest");
                break;
            }
            self.start_file(file);
            for (hunk, number) in hunks::split(&file.hunks).zip(1..) {
                if is_outdated() {
                    return None;
                }
                self.add_hunk(file, hunk, number);
            }
        }
        if self.lines.is_empty() {
            self.add_note(if job.query.is_empty() {
                "no lasting change"
            } else {
                "no such file"
            });
        }
        let mut totals = [0; 2];
        for [added, removed] in files.iter().map(FileDiff::counts) {
            totals[0] += added;
            totals[1] += removed;
        }
        Some(RenderedDiff {
            calls: job.calls,
            has_every_write: job.left_out.is_none(),
            totals: format!("{}{}", count(files.len(), "file"), format_counts(totals)),
            lines: self.lines,
            sections: self.sections,
        })
    }

    fn add_file_list(&mut self, files: &[FileDiff]) {
        for file in files {
            if file.hunks.is_empty() {
                // Such a file appears only here.
                self.add_section(file, None);
                self.add_heading(file, "  ", Style::new());
                self.warn_if_shared(file);
            } else if files.len() > 1 {
                self.add_heading(file, "  ", Style::new());
            }
        }
    }

    fn start_file(&mut self, file: &FileDiff) {
        if !self.lines.is_empty() {
            self.lines.push(Line::default());
        }
        if !has_separate_hunks(file) {
            self.add_section(file, None);
        }
        self.add_heading(file, "", self.theme.style(Role::Key).underlined());
        self.warn_if_shared(file);
    }

    fn add_hunk(&mut self, file: &FileDiff, hunk: &str, number: usize) {
        if has_separate_hunks(file) {
            self.add_section(file, Some(number));
        }
        let is_this = |undone: &Hunks| undone.of == file.change && undone.numbers.contains(&number);
        if self.job.undone.iter().any(is_this) {
            let header = hunk.lines().next().unwrap_or_default();
            self.add_note(&format!("{header} reverted"));
            return;
        }
        let language = if self.has_colour && self.lines.len() < MAX_COLOURED_LINES {
            Language::of(&file.change.path)
        } else {
            None
        };
        let options = DiffOptions {
            theme: self.theme,
            width: self.job.width,
            is_split: self.job.is_split && has_separate_hunks(file),
            language,
            max_rows: MAX_ROWS_PER_LINE,
        };
        let last_break = hunk.match_indices('\n').nth(MAX_LINES_PER_HUNK);
        let (shown, rest) = hunk.split_at(last_break.map_or(hunk.len(), |(end, _)| end + 1));
        self.lines.extend(hunks::draw(shown, options));
        if !rest.is_empty() {
            self.add_note(&format!("and {}", count(rest.lines().count(), "more line")));
        }
    }

    fn add_heading(&mut self, file: &FileDiff, indent: &str, style: Style) {
        let tail = format!("{} {}", format_counts(file.counts()), file.remark);
        let mut line = justified(
            span(indent, Style::new()),
            (&file.name, style),
            span(tail.trim(), self.theme.style(Role::Quiet)),
            self.job.width,
        );
        // The counts go beside the name.
        line.spans[2] = " ".into();
        self.lines.push(line);
    }

    fn warn_if_shared(&mut self, file: &FileDiff) {
        if self.job.shared.contains(&file.change.path) {
            let note = shared_note(&file.change.path, &self.job.workspace);
            self.lines
                .extend(wrap(&note, self.job.width, self.theme.style(Role::Ask)));
        }
    }

    fn add_note(&mut self, text: &str) {
        self.lines
            .push(span(text, self.theme.style(Role::Quiet)).into());
    }

    /// It starts at the next line that is added.
    fn add_section(&mut self, file: &FileDiff, hunk: Option<usize>) {
        self.sections.push(Section {
            change: file.change.clone(),
            from: file.from.clone(),
            hunk,
            line: self.lines.len(),
        });
    }
}

/// False for a file that was made or deleted, which can only be reverted whole.
fn has_separate_hunks(file: &FileDiff) -> bool {
    file.change.before.blob().is_some() && file.change.after.blob().is_some()
}

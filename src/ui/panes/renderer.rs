//! Turns changes into the lines of the diff pane, on threads of its own. A newer job replaces one that still waits.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, Sender, channel};

use ratatui::style::Style;
use ratatui::text::Line;

use super::cursor::{Document, Row, ShownFile, Target};
use crate::changes::file_diff::{Diffs, FileDiff, format_counts, shared_note};
use crate::changes::undo::Calls;
use crate::changes::{Folds, own_net};
use crate::event::text::{count, short_path};
use crate::event::{Change, FilePath, Hunks};
use crate::sync::Waker;
use crate::timeline::Store;
use crate::ui::UiConfig;
use crate::ui::dialog::Query;
use crate::ui::draw::{justified_name, span, wrap};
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
    pub folds: Folds,
    /// The files that the user has marked as seen.
    pub seen: BTreeSet<FilePath>,
    /// The folders whose folds the user has opened.
    pub opened: Vec<FilePath>,
    /// How many sessions back its calls are.
    pub back: usize,
    pub query: String,
    pub width: u16,
    pub is_split: bool,
}

pub struct RenderedDiff {
    pub calls: Calls,
    /// If false, an undo could number the hunks differently.
    pub has_every_write: bool,
    pub totals: String,
    pub back: usize,
    pub document: Document,
}

pub struct Renderer {
    jobs: Sender<(u64, Job)>,
    newest: Arc<AtomicU64>,
    finished: Receiver<(u64, RenderedDiff)>,
    taken: u64,
}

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
        let publish = move |(number, job, files): &(u64, Job, Diffs), has_colour: bool| {
            let is_outdated = || has_colour && newest_for_threads.load(Relaxed) != *number;
            let builder = Builder {
                job,
                theme: &config.theme,
                has_colour,
                document: Document::default(),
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

fn diff_files(job: &Job, store: &Store) -> Diffs {
    let query = Query {
        text: job.query.clone(),
        is_being_typed: false,
    };
    let writes = job
        .writes
        .iter()
        .filter(|write| query.matches(|| short_path(&write.path, &job.folds.workspace)));
    let changes = own_net(writes.map(|write| &**write), &store.blobs);
    FileDiff::all(
        || changes.iter().cloned(),
        MAX_FILES,
        &job.folds,
        &store.blobs,
    )
}

struct Builder<'a> {
    job: &'a Job,
    theme: &'a Theme,
    has_colour: bool,
    document: Document,
}

impl Builder<'_> {
    /// A list of the files, and then their hunks. Gives up with None once `is_outdated`.
    fn build(mut self, diffs: &Diffs, is_outdated: impl Fn() -> bool) -> Option<RenderedDiff> {
        let job = self.job;
        self.add_list(diffs);
        for note in diffs.notes.iter().chain(&job.left_out) {
            self.add_note(note);
        }
        for (index, file) in diffs
            .files
            .iter()
            .enumerate()
            .filter(|(_, file)| shows_hunks(file, job))
        {
            if self.document.rows.len() > MAX_LINES {
                self.add_note("`chiton diff` has the rest");
                break;
            }
            self.start_file(index, file);
            for (hunk, number) in hunks::split(&file.hunks).zip(1..) {
                if is_outdated() {
                    return None;
                }
                self.add_hunk(index, file, hunk, number);
            }
        }
        if self.document.rows.is_empty() {
            self.add_note(if job.query.is_empty() {
                "no lasting change"
            } else {
                "no such file"
            });
        }
        let files = diffs.files.iter().filter(|file| !file.is_folder());
        let mut totals = format!(
            "{} {}",
            count(files.clone().count(), "file"),
            format_counts(diffs.counts())
        );
        totals.truncate(totals.trim_end().len());
        if let seen @ 1.. = files
            .filter(|file| job.seen.contains(&file.change.path))
            .count()
        {
            totals += &format!(" · {seen} seen");
        }
        let shown = |file: &FileDiff| ShownFile {
            path: file.change.path.clone(),
            from: file.from.clone(),
        };
        self.document.files = diffs.files.iter().map(shown).collect();
        Some(RenderedDiff {
            calls: job.calls,
            back: job.back,
            has_every_write: job.left_out.is_none(),
            totals,
            document: self.document,
        })
    }

    fn add_list(&mut self, diffs: &Diffs) {
        let job = self.job;
        let workspace = &job.folds.workspace;
        let is_alone = diffs.files.len() == 1 && diffs.listing.folded.is_empty();
        for (index, file) in diffs.files.iter().enumerate() {
            let has_more_below = shows_hunks(file, job);
            if has_more_below && is_alone {
                continue;
            }
            let mark = if job.seen.contains(&file.change.path) {
                "✓ "
            } else {
                "  "
            };
            let line = self.heading(file, mark, Style::new());
            self.add(line, Target::Listed(index), !has_more_below);
            if !has_more_below {
                self.warn_if_shared(file);
            }
        }
        let closed = diffs
            .listing
            .folded
            .iter()
            .map(|folded| ("▸ ", folded.line(workspace), &folded.folder));
        let open = job.opened.iter().map(|folder| {
            (
                "▾ ",
                format!("{}/ is open", short_path(folder, workspace)),
                folder,
            )
        });
        for (mark, text, folder) in closed.chain(open) {
            let line = Line::from(span(
                &format!("{mark}{text}"),
                self.theme.style(Role::Quiet),
            ));
            self.add(line, Target::Fold(folder.clone()), false);
        }
    }

    fn start_file(&mut self, index: usize, file: &FileDiff) {
        if !self.document.rows.is_empty() {
            self.add_note("");
        }
        let line = self.heading(file, "", self.theme.style(Role::Key).underlined());
        self.add(line, Target::Heading(index), !has_separate_hunks(file));
        self.warn_if_shared(file);
    }

    fn add_hunk(&mut self, index: usize, file: &FileDiff, hunk: &str, number: usize) {
        let is_separate = has_separate_hunks(file);
        let target = |line| Target::InFile {
            file: index,
            hunk: is_separate.then_some(number),
            line,
        };
        let is_this = |undone: &Hunks| undone.of == file.change && undone.numbers.contains(&number);
        if self.job.undone.iter().any(is_this) {
            let header = hunk.lines().next().unwrap_or_default();
            let line = span(&format!("{header} reverted"), self.theme.style(Role::Quiet));
            return self.add(line.into(), target(None), is_separate);
        }
        let language = if self.has_colour && self.document.rows.len() < MAX_COLOURED_LINES {
            Language::of(&file.change.path)
        } else {
            None
        };
        let options = DiffOptions {
            theme: self.theme,
            width: self.job.width,
            is_split: self.job.is_split && is_separate,
            language,
            max_rows: MAX_ROWS_PER_LINE,
        };
        let last_break = hunk.match_indices('\n').nth(MAX_LINES_PER_HUNK);
        let (shown, rest) = hunk.split_at(last_break.map_or(hunk.len(), |(end, _)| end + 1));
        for (place, (row, line)) in hunks::draw(shown, options).into_iter().enumerate() {
            self.add(row, target(line), is_separate && place == 0);
        }
        if !rest.is_empty() {
            self.add_note(&format!("and {}", count(rest.lines().count(), "more line")));
        }
    }

    fn heading(&self, file: &FileDiff, indent: &str, style: Style) -> Line<'static> {
        let mut line = justified_name(
            span(indent, self.theme.style(Role::Good)),
            (&file.name, style),
            span(&file.summary(), self.theme.style(Role::Quiet)),
            self.job.width,
        );
        // The counts go beside the name.
        line.spans[2] = " ".into();
        line
    }

    fn warn_if_shared(&mut self, file: &FileDiff) {
        if self.job.shared.contains(&file.change.path) {
            let note = shared_note(&file.change.path, &self.job.folds.workspace);
            for line in wrap(&note, self.job.width, self.theme.style(Role::Ask)) {
                self.add(line, Target::Nothing, false);
            }
        }
    }

    fn add_note(&mut self, text: &str) {
        self.add(
            span(text, self.theme.style(Role::Quiet)).into(),
            Target::Nothing,
            false,
        );
    }

    fn add(&mut self, line: Line<'static>, target: Target, is_stop: bool) {
        self.document.rows.push(Row {
            line,
            target,
            is_stop,
        });
    }
}

/// A file that has been seen is only listed.
fn shows_hunks(file: &FileDiff, job: &Job) -> bool {
    !file.hunks.is_empty() && !job.seen.contains(&file.change.path)
}

/// False for a file that was made or deleted, which can only be reverted whole.
fn has_separate_hunks(file: &FileDiff) -> bool {
    file.change.before.blob().is_some() && file.change.after.blob().is_some()
}

//! Turns changes into the lines of the diff pane, on threads of its own. Only the newest order waits.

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
use crate::ui::Skin;
use crate::ui::dialog::Query;
use crate::ui::draw::{Lines, ends, span};
use crate::ui::hunks::{self, Manner};
use crate::ui::syntax::Language;
use crate::ui::theme::Role;

/// `chiton diff` shows the rest.
const MAX_FILES: usize = 300;
const MAX_LINES: usize = 20_000;
const MAX_LINES_PER_HUNK: usize = 3000;
const MAX_ROWS_PER_LINE: usize = 8;
const MAX_COLOURED_LINES: usize = 3000;

pub struct Order {
    pub calls: Calls,
    pub writes: Vec<Arc<Change>>,
    /// A word on the writes that the live view no longer holds.
    pub left_out: Option<String>,
    /// The files that may hold the user's bytes too.
    pub shared: std::collections::BTreeSet<FilePath>,
    pub undone: Vec<Hunks>,
    pub workspace: std::path::PathBuf,
    pub query: String,
    pub width: u16,
    pub is_split: bool,
}

/// A hunk, or a file that has none to choose from.
pub struct Spot {
    pub change: Change,
    pub from: Option<FilePath>,
    pub hunk: Option<usize>,
    pub line: usize,
}

pub struct Sheet {
    pub calls: Calls,
    /// If not, an undo could number the hunks otherwise.
    pub has_every_write: bool,
    pub totals: String,
    pub lines: Lines,
    pub spots: Vec<Spot>,
}

pub struct Press {
    orders: Sender<(u64, Order)>,
    newest: Arc<AtomicU64>,
    sheets: Receiver<(u64, Sheet)>,
    taken: u64,
}

/// With the notes on those that are left out.
type Files = (Vec<FileDiff>, Vec<String>);

/// Skips what has been overtaken.
fn latest<T>(queue: &Receiver<T>) -> impl Iterator<Item = T> {
    queue
        .iter()
        .map(|first| queue.try_iter().last().unwrap_or(first))
}

impl Press {
    pub fn start(store: Arc<Store>, skin: Arc<Skin>, wake: Waker) -> Self {
        let (orders, queue) = channel::<(u64, Order)>();
        let (printed, sheets) = channel();
        let (to_colour, colouring) = channel();
        let newest = Arc::new(AtomicU64::new(0));
        let watched = newest.clone();
        let publish = move |(number, order, files): &(u64, Order, Files), has_colour: bool| {
            let is_outdated = || has_colour && watched.load(Relaxed) != *number;
            let _ = print(order, files, has_colour, &skin, is_outdated)
                .map(|sheet| printed.send((*number, sheet)));
            wake();
        };
        // Colour takes much longer, so the plain sheet is shown meanwhile.
        let publish_again = publish.clone();
        std::thread::spawn(move || latest(&colouring).for_each(|job| publish_again(&job, true)));
        std::thread::spawn(move || {
            latest(&queue).try_for_each(|(number, order)| {
                let query = Query {
                    text: order.query.clone(),
                    is_being_typed: false,
                };
                let writes = order
                    .writes
                    .iter()
                    .filter(|write| query.matches(|| short_path(&write.path, &order.workspace)));
                let changes = own_net(writes.map(|write| &**write), &store.blobs);
                let files = FileDiff::all(changes, MAX_FILES, &order.workspace, &store.blobs);
                let job = (number, order, files);
                publish(&job, false);
                to_colour.send(job).ok()
            })
        });
        Self {
            orders,
            newest,
            sheets,
            taken: 0,
        }
    }

    /// The newest that has been printed since the last call.
    pub fn take(&mut self) -> Option<Sheet> {
        let (number, sheet) = self
            .sheets
            .try_iter()
            .filter(|(number, _)| *number >= self.taken)
            .max_by_key(|(number, _)| *number)?;
        self.taken = number;
        Some(sheet)
    }

    pub fn order(&self, order: Order) {
        let _ = self
            .orders
            .send((self.newest.fetch_add(1, Relaxed) + 1, order));
    }
}

fn print(
    order: &Order,
    (files, notes): &Files,
    has_colour: bool,
    skin: &Skin,
    is_outdated: impl Fn() -> bool,
) -> Option<Sheet> {
    let theme = &skin.theme;
    let width = order.width;
    let quiet = |text: &str| Line::from(span(text, theme.style(Role::Quiet)));
    let signed = |counts: [usize; 2]| {
        let parts = counts
            .into_iter()
            .zip(['+', '-'])
            .filter(|(number, _)| *number > 0);
        parts
            .map(|(number, sign)| format!(" {sign}{number}"))
            .collect::<String>()
    };
    let head = |file: &FileDiff, lead, style| {
        let tail = format!("{} {}", signed(file.counts()), file.remark);
        let mut line = ends(
            span(lead, Style::new()),
            (&file.name, style),
            span(tail.trim(), theme.style(Role::Quiet)),
            width,
        );
        // The counts go beside the name.
        line.spans[2] = " ".into();
        line
    };
    let warning = |file: &FileDiff| {
        if order.shared.contains(&file.change.path) {
            crate::ui::draw::wrap(
                &shared_note(&file.change.path, &order.workspace),
                width,
                theme.style(Role::Ask),
            )
        } else {
            Lines::new()
        }
    };
    let mut lines = Lines::new();
    let mut spots = Vec::new();
    let spot = |file: &FileDiff, hunk, line| Spot {
        change: file.change.clone(),
        from: file.from.clone(),
        hunk,
        line,
    };
    // The list says all that there is to say of a file with no hunks.
    for file in files
        .iter()
        .filter(|file| files.len() > 1 || file.hunks.is_empty())
    {
        spots.extend(file.hunks.is_empty().then(|| spot(file, None, lines.len())));
        lines.push(head(file, "  ", Style::new()));
        if file.hunks.is_empty() {
            lines.extend(warning(file));
        }
    }
    lines.extend(notes.iter().chain(&order.left_out).map(|note| quiet(note)));
    for file in files.iter().filter(|file| !file.hunks.is_empty()) {
        if lines.len() > MAX_LINES {
            lines.push(quiet("`chiton diff` has the rest"));
            break;
        }
        lines.extend((!lines.is_empty()).then(Line::default));
        let has_parts = file
            .change
            .before
            .blob()
            .and(file.change.after.blob())
            .is_some();
        spots.extend((!has_parts).then(|| spot(file, None, lines.len())));
        lines.push(head(file, "", theme.style(Role::Key).underlined()));
        lines.extend(warning(file));
        for (hunk, number) in hunks::split(&file.hunks).zip(1..) {
            if is_outdated() {
                return None;
            }
            spots.extend(has_parts.then(|| spot(file, Some(number), lines.len())));
            if order
                .undone
                .iter()
                .any(|undone| undone.of == file.change && undone.numbers.contains(&number))
            {
                lines.push(quiet(&format!(
                    "{} reverted",
                    hunk.lines().next().unwrap_or_default()
                )));
                continue;
            }
            let language = (has_colour && lines.len() < MAX_COLOURED_LINES)
                .then(|| Language::of(&file.change.path))
                .flatten();
            let manner = Manner {
                theme,
                width,
                is_split: order.is_split && has_parts,
                language,
                max_rows: MAX_ROWS_PER_LINE,
            };
            let (shown, rest) = hunk.split_at(
                hunk.match_indices('\n')
                    .nth(MAX_LINES_PER_HUNK)
                    .map_or(hunk.len(), |(end, _)| end + 1),
            );
            lines.extend(hunks::draw(shown, manner));
            lines.extend(
                (!rest.is_empty())
                    .then(|| quiet(&format!("and {}", count(rest.lines().count(), "more line")))),
            );
        }
    }
    lines.extend(lines.is_empty().then(|| {
        quiet(if order.query.is_empty() {
            "no lasting change"
        } else {
            "no such file"
        })
    }));
    let counts = files
        .iter()
        .map(FileDiff::counts)
        .fold([0; 2], |sum, counts| {
            [sum[0] + counts[0], sum[1] + counts[1]]
        });
    Some(Sheet {
        calls: order.calls,
        has_every_write: order.left_out.is_none(),
        totals: format!("{}{}", count(files.len(), "file"), signed(counts)),
        lines,
        spots,
    })
}

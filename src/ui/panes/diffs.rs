//! The diff pane: what a call, a turn or the whole session changed.

use std::collections::BTreeMap;

use ratatui::text::Line;

use super::cursor::{Cursor, Target};
use super::renderer::{Job, RenderedDiff, Renderer};
use super::timeline::call_line;
use super::{CallAt, Outcome, View, turn_of};
use crate::changes::undo::{Calls, Step};
use crate::event::{CallId, Comment, FilePath};
use crate::review::Call;
use crate::review::text::writes_left_out;
use crate::ui::dialog::Query;
use crate::ui::draw::{Lines, fit};
use crate::ui::keymap::Command;
use crate::ui::theme::Role;

const NO_FILE: Outcome = Outcome::Say("No file is marked.");
/// From this width on, old and new stand side by side.
const SPLIT_WIDTH: u16 = 130;

#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Call,
    Turn,
    Session,
}

/// All that a job depends on. A new one is needed when this changes.
#[derive(PartialEq)]
struct JobKey {
    back: usize,
    calls: Calls,
    writes: usize,
    last_change: u64,
    width: u16,
    is_split: bool,
    query: String,
}

pub struct Diffs {
    renderer: Renderer,
    scope: Scope,
    /// The latest call up to this one that changed a file is shown. None follows the newest change to source.
    anchor: Option<CallAt>,
    /// None goes by the width.
    is_split: Option<bool>,
    was_split: bool,
    pub query: Query,
    submitted: Option<JobKey>,
    rendered: Option<RenderedDiff>,
    cursor: Cursor,
    /// The files that are marked as seen, each with its latest write then.
    seen: BTreeMap<FilePath, WriteAt>,
    /// The folders whose folds are open.
    opened: Vec<FilePath>,
}

/// How many sessions back a write is, and its `seq`.
type WriteAt = Option<(usize, u64)>;

fn latest_write(path: &FilePath, view: View) -> WriteAt {
    view.sessions().rev().find_map(|(back, view)| {
        let writes = view.review.calls.values().flat_map(|call| &call.writes);
        let own = writes.filter(|write| write.change.path == *path && view.review.stands(write));
        Some((back, own.map(|write| write.seq).max()?))
    })
}

fn changed_calls(view: View<'_>) -> impl DoubleEndedIterator<Item = (CallAt, &Call)> {
    view.calls().filter(move |(_, call)| {
        call.writes
            .first()
            .is_some_and(|write| write.time <= view.now)
    })
}

impl Diffs {
    pub fn new(renderer: Renderer) -> Self {
        Self {
            renderer,
            scope: Scope::Call,
            anchor: None,
            is_split: None,
            was_split: false,
            query: Query::default(),
            submitted: None,
            rendered: None,
            cursor: Cursor::default(),
            seen: BTreeMap::new(),
            opened: Vec::new(),
        }
    }

    pub fn replace_renderer(&mut self, renderer: Renderer) {
        self.renderer = renderer;
        self.submitted = None;
    }

    pub fn title(&self) -> String {
        let scope = match self.scope {
            Scope::Call => "call",
            Scope::Turn => "turn",
            Scope::Session => "session",
        };
        match &self.rendered {
            Some(rendered) if rendered.back > 0 => {
                format!("Diffs · earlier · {scope} · {}", rendered.totals)
            }
            Some(rendered) => format!("Diffs · {scope} · {}", rendered.totals),
            None => format!("Diffs · {scope}"),
        }
    }

    pub fn select(&mut self, call: Option<CallAt>) {
        self.anchor = call;
    }

    pub fn show_turn(&mut self) {
        self.anchor = None;
        self.scope = Scope::Turn;
    }

    fn call<'a>(&self, view: View<'a>) -> Option<(CallAt, &'a Call)> {
        match self.anchor {
            Some(anchor) => changed_calls(view).rfind(|(at, _)| *at <= anchor),
            None => changed_calls(view)
                .rfind(|(_, call)| call.changes_source || !call.lost.is_empty())
                .or_else(|| changed_calls(view).next_back()),
        }
    }

    pub fn scroll_by(&mut self, rows: isize) {
        if let Some(rendered) = &self.rendered {
            self.cursor.scroll_by(rows, &rendered.document);
        }
    }

    pub fn click(&mut self, height: usize) {
        self.cursor.click(height.saturating_sub(1));
    }

    /// Moves to the previous or the next call, turn or session that changed a file.
    fn step(&mut self, is_forward: bool, view: View) {
        let Some((shown, own)) = self.call(view) else {
            self.anchor = None;
            return;
        };
        let is_on_show = |at: &CallAt, call: &Call| {
            at.back == shown.back && self.scope == Scope::Turn && call.turn == own.turn
        };
        let others = changed_calls(view).filter(|(at, call)| !is_on_show(at, call));
        let mut others = others.map(|(at, _)| at);
        let found = if is_forward {
            others.find(|at| *at > shown)
        } else {
            others.rfind(|at| *at < shown)
        };
        self.anchor = Some(found.unwrap_or(shown));
    }

    pub fn perform(&mut self, command: Command, page: u16, view: View) -> Outcome {
        match command {
            Command::Earlier => self.step(false, view),
            Command::Later => self.step(true, view),
            Command::Scope => {
                self.scope = match self.scope {
                    Scope::Call
                        if view
                            .sessions()
                            .all(|(_, view)| view.review.turns.is_empty()) =>
                    {
                        Scope::Session
                    }
                    Scope::Call => Scope::Turn,
                    Scope::Turn => Scope::Session,
                    Scope::Session => Scope::Call,
                };
            }
            Command::Split => self.is_split = Some(!self.was_split),
            Command::Undo | Command::UndoFile | Command::UndoHunk => {
                return self.undo(command, view);
            }
            Command::Why | Command::Comment | Command::Edit => {
                return self.about_line(command).unwrap_or(NO_FILE);
            }
            Command::Seen => return self.toggle_seen(view).unwrap_or(NO_FILE),
            Command::Unfold => self.open(),
            command => {
                if let Some(RenderedDiff { document, .. }) = &self.rendered
                    && !self.cursor.jump(command, document)
                {
                    self.cursor
                        .move_by(command.rows(page.saturating_sub(1)).unwrap_or(0), document);
                }
            }
        }
        Outcome::Done
    }

    fn undo(&self, command: Command, view: View) -> Outcome {
        let Some(rendered) = &self.rendered else {
            return Outcome::Say(super::NO_CHANGE);
        };
        let document = &rendered.document;
        let target = self.cursor.target(document);
        let is_whole = document
            .rows
            .get(self.cursor.row(document))
            .is_some_and(|row| row.is_stop);
        let hunks = match (command, target) {
            (Command::UndoHunk, _) if !rendered.has_every_write => {
                return Outcome::Say(
                    "Writes are left out here. Revert the hunk from its own call, or with `chiton undo --hunk`.",
                );
            }
            (Command::UndoHunk, Target::InFile { hunk, .. }) => hunk.iter().copied().collect(),
            (Command::UndoHunk, _) if !is_whole => return Outcome::Say("No hunk is marked."),
            _ => Vec::new(),
        };
        let paths = match (
            command,
            target,
            target.file().map(|file| &document.files[file]),
        ) {
            (Command::Undo, ..) => Vec::new(),
            (_, Target::Fold(_), _) => return Outcome::Say("Open the folder to revert its files."),
            (.., Some(file)) => file.from.iter().chain([&file.path]).cloned().collect(),
            (.., None) => return NO_FILE,
        };
        let calls = rendered.calls;
        view.in_session(
            rendered.back,
            Outcome::Restore(Step::Undo {
                calls,
                paths,
                hunks,
            }),
        )
    }

    /// None if the cursor is on no file.
    fn about_line(&self, command: Command) -> Option<Outcome> {
        let document = &self.rendered.as_ref()?.document;
        let target = self.cursor.target(document);
        let file = target.file()?;
        let path = document.files[file].path.clone();
        let first_changed = document.first_line(file, self.cursor.row(document));
        let line = match target {
            Target::InFile { line, .. } => line.as_ref().or(first_changed),
            _ => None,
        };
        Some(match command {
            Command::Why => Outcome::Why(path),
            Command::Edit => Outcome::Edit(
                path,
                line.or(first_changed)
                    .map_or(1, |line| line.numbers[1].max(1)),
            ),
            _ => Outcome::Comment(Comment {
                path,
                line: line.map(|line| line.numbers[usize::from(!line.is_removed)]),
                quote: line.map(|line| line.text.clone()),
                removed: line.is_some_and(|line| line.is_removed),
                text: String::new(),
            }),
        })
    }

    /// The cursor goes to the file's row in the list, as its hunks fold away.
    fn toggle_seen(&mut self, view: View) -> Option<Outcome> {
        let document = &self.rendered.as_ref()?.document;
        let file = self.cursor.target(document).file()?;
        let path = &document.files[file].path;
        if self.seen.remove(path).is_none() {
            self.seen.insert(path.clone(), latest_write(path, view));
        }
        let listed = document
            .rows
            .iter()
            .position(|row| matches!(row.target, Target::Listed(own) if own == file));
        self.cursor.go_to(listed.unwrap_or(0));
        self.submitted = None;
        Some(Outcome::Done)
    }

    fn open(&mut self) {
        let Some(RenderedDiff { document, .. }) = &self.rendered else {
            return;
        };
        match self.cursor.target(document) {
            Target::Fold(folder) => {
                if self
                    .opened
                    .extract_if(.., |opened| opened == folder)
                    .count()
                    == 0
                {
                    self.opened.push(folder.clone());
                }
                self.submitted = None;
            }
            Target::Listed(file) => {
                let mut rows = document.rows.iter();
                if let Some(row) =
                    rows.position(|row| matches!(row.target, Target::Heading(own) if own == *file))
                {
                    self.cursor.go_to(row);
                }
            }
            _ => {}
        }
    }

    /// Submits a new job if the diff on show is outdated, and takes what has been rendered.
    fn update(&mut self, at: CallAt, call: &Call, width: u16, whole: View) {
        let back = at.back.0;
        let view = whole.at(back);
        let review = view.review;
        let calls = match self.scope {
            Scope::Call => Calls::One(call.id),
            Scope::Turn => turn_of(review, call),
            Scope::Session => Calls::After(review.forgotten.unwrap_or(CallId(0))),
        };
        // A turn grows while it is on show.
        let is_of_these = |rendered: &RenderedDiff| match (rendered.calls, calls) {
            _ if rendered.back != back => false,
            (Calls::Between(old, _), Calls::Between(new, _)) => old == new,
            (old, new) => old == new,
        };
        if self
            .rendered
            .take_if(|rendered| !is_of_these(rendered))
            .is_some()
        {
            self.cursor = Cursor::default();
            self.opened.clear();
        }
        let within = review.calls.range(match calls {
            Calls::Between(first, last) => first..=last,
            Calls::After(_) => CallId(0)..=CallId(u32::MAX),
            _ => call.id..=call.id,
        });
        let within = within.map(|(_, call)| call);
        let writes = || {
            within
                .clone()
                .flat_map(|call| &call.writes)
                .filter(|write| write.time <= view.now)
        };
        self.was_split = self.is_split.unwrap_or(width >= SPLIT_WIDTH);
        let wanted = Some(JobKey {
            back,
            calls,
            writes: writes().count(),
            last_change: review.last_change,
            width,
            is_split: self.was_split,
            query: self.query.text.clone(),
        });
        if self.submitted != wanted {
            self.seen
                .retain(|path, then| latest_write(path, whole) == *then);
            // A call that is wholly undone still shows what it did.
            let is_undone = self.scope == Scope::Call && review.is_undone(call);
            let mut writes: Vec<_> = writes()
                .filter(|write| is_undone || review.stands(write))
                .collect();
            writes.sort_by_key(|write| write.seq);
            self.renderer.submit(Job {
                back,
                calls,
                writes: writes
                    .into_iter()
                    .map(|write| write.change.clone())
                    .collect(),
                left_out: writes_left_out(within.clone()),
                shared: review.shared_files(within.clone()),
                undone: review.undone_hunks.clone(),
                folds: review
                    .folds
                    .opening(self.opened.iter().map(|folder| folder.0.clone()).collect()),
                seen: self.seen.keys().cloned().collect(),
                opened: self.opened.clone(),
                query: self.query.text.clone(),
                width,
                is_split: self.was_split,
            });
            self.submitted = wanted;
        }
        if let Some(rendered) = self.renderer.take().filter(is_of_these) {
            self.rendered = Some(rendered);
        }
    }

    fn heading(&self, call: &Call, width: u16, view: View) -> Line<'static> {
        let text = match (self.scope, call.turn.checked_sub(1), view.review.forgotten) {
            (Scope::Call, ..) => return call_line(call, width, view),
            (Scope::Turn, Some(turn), _) => format!("❯ {}", view.review.turns[turn]),
            (Scope::Turn, None, _) => "Before the first prompt".into(),
            (Scope::Session, _, None) => "All that has not been undone".into(),
            (Scope::Session, _, Some(call)) => {
                format!(
                    "All that has not been undone after call {call}; `chiton diff` has the rest"
                )
            }
        };
        Line::styled(fit(&text, width.into()), view.config.theme.style(Role::Key))
    }

    pub fn lines(&mut self, width: u16, height: usize, is_focused: bool, view: View) -> Lines {
        let Some((at, call)) = self.call(view) else {
            self.rendered = None;
            return Lines::new();
        };
        if is_focused && self.anchor.is_none() {
            self.anchor = Some(at);
        }
        self.update(at, call, width, view);
        let mut lines = vec![self.heading(call, width, view.at(at.back.0))];
        if let Some(rendered) = &self.rendered {
            let mark = is_focused.then(|| view.config.theme.style(Role::Selected));
            lines.extend(
                self.cursor
                    .lines(&rendered.document, height.saturating_sub(1), mark),
            );
        }
        lines
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::event::{Body, Change, ContentId, Event, FileState, Links};
    use crate::policy::{UiSettings, sample_places};
    use crate::review::Review;
    use crate::timeline::Store;
    use crate::ui::UiConfig;

    /// Presses the key for a hunk, on a live view of a call that wrote one file this many times.
    fn revert_hunk_after(writes: usize) -> Outcome {
        let folder = tempfile::tempdir().unwrap();
        let places = sample_places();
        let store = Arc::new(Store::open(folder.path()).unwrap());
        let states = ["old\n", "new\n"].map(|text| {
            let ContentId { blob, size } = store
                .blobs
                .put(std::io::Cursor::new(text), u64::MAX, u64::MAX)
                .unwrap();
            FileState::File {
                blob,
                size,
                mode: 0o644,
                links: Links::default(),
            }
        });
        let write = |n: usize| {
            let [before, after] = [n.min(1), 1].map(|index| states[index].clone());
            Body::Write(Change {
                path: places.workspace.join("file").into(),
                before,
                after,
            })
        };
        let call = Body::Call {
            tool: "exec".into(),
            summary: "edit".into(),
            unannounced: true,
            access: None,
        };
        let mut review = Review::of(&places.workspace, []);
        let now = jiff::Timestamp::UNIX_EPOCH;
        for (body, seq) in [call].into_iter().chain((0..writes).map(write)).zip(1..) {
            review.add(&Event {
                seq,
                time: now,
                call: Some(CallId(1)),
                body,
            });
        }
        review.forget_old();

        let config = Arc::new(
            UiConfig::new(
                &UiSettings::default(),
                &places,
                &crate::protocol::Variables::default(),
            )
            .unwrap(),
        );
        let (wake, woken) = std::sync::mpsc::channel();
        let mut diffs = Diffs::new(Renderer::start(
            store,
            config.clone(),
            Arc::new(move || _ = wake.send(())),
        ));
        let view = View {
            review: &review,
            earlier: &[],
            network: &review.network,
            now,
            config: &config,
            rules: None,
        };
        diffs.lines(80, 20, true, view);
        woken.recv().unwrap();
        diffs.lines(80, 20, true, view);
        diffs.perform(Command::UndoHunk, 20, view)
    }

    #[test]
    fn a_hunk_is_reverted_only_from_a_diff_that_has_every_write() {
        let whole = revert_hunk_after(2);
        let partial = revert_hunk_after(20_001);
        assert!(matches!(whole, Outcome::Restore(Step::Undo { hunks, .. }) if hunks == [1]));
        assert!(matches!(partial, Outcome::Say(words) if words.starts_with("Writes are left out")));
    }
}

//! The diff pane: what a call, a turn or the whole session changed.

use ratatui::text::Line;

use super::renderer::{Job, RenderedDiff, Renderer, Section};
use super::timeline::call_line;
use super::{Outcome, View};
use crate::changes::undo::{Calls, Step};
use crate::event::CallId;
use crate::review::Call;
use crate::review::text::writes_left_out;
use crate::ui::dialog::Query;
use crate::ui::draw::{Lines, fit};
use crate::ui::keymap::Command;
use crate::ui::theme::Role;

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
    /// The latest call up to this one that changed a file is shown. None follows the newest.
    anchor: Option<CallId>,
    /// None goes by the width.
    is_split: Option<bool>,
    was_split: bool,
    pub query: Query,
    submitted: Option<JobKey>,
    rendered: Option<RenderedDiff>,
    scroll: usize,
    section: usize,
}

fn changed_calls<'a>(view: View<'a>) -> impl DoubleEndedIterator<Item = &'a Call> {
    view.review.calls.values().filter(move |call| {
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
            scroll: 0,
            section: 0,
        }
    }

    pub fn title(&self) -> String {
        let scope = match self.scope {
            Scope::Call => "call",
            Scope::Turn => "turn",
            Scope::Session => "session",
        };
        match &self.rendered {
            Some(rendered) => format!("Diffs · {scope} · {}", rendered.totals),
            None => format!("Diffs · {scope}"),
        }
    }

    pub fn select(&mut self, call: Option<CallId>) {
        self.anchor = call;
    }

    fn call<'a>(&self, view: View<'a>) -> Option<&'a Call> {
        changed_calls(view).rfind(|call| self.anchor.is_none_or(|anchor| call.id <= anchor))
    }

    pub fn scroll_by(&mut self, rows: isize, page: u16) {
        let (sections, length) = self.rendered.as_ref().map_or((&[][..], 0), |rendered| {
            (&rendered.sections, rendered.lines.len())
        });
        self.scroll = self
            .scroll
            .saturating_add_signed(rows)
            .min(length.saturating_sub(page.into()));
        // The mark stays in view, so that a revert is of what is on show.
        let started_by = |line: usize| {
            sections
                .partition_point(|section| section.line <= line)
                .saturating_sub(1)
        };
        self.section = self.section.clamp(
            started_by(self.scroll),
            started_by(self.scroll + usize::from(page.saturating_sub(1))),
        );
    }

    pub fn click(&mut self, height: usize) {
        let line = (self.scroll + height).saturating_sub(1);
        self.section = self
            .sections()
            .partition_point(|section| section.line <= line)
            .saturating_sub(1);
    }

    fn sections(&self) -> &[Section] {
        self.rendered
            .as_ref()
            .map_or(&[], |rendered| &rendered.sections)
    }

    /// False if `command` is no such move, or there is nowhere to go.
    fn jump(&mut self, command: Command) -> bool {
        let sections = self.sections();
        let starts_file = |index: &usize| {
            *index == 0 || sections[*index - 1].change.path != sections[*index].change.path
        };
        let index = match command {
            Command::Next => Some(self.section + 1),
            Command::Previous => self.section.checked_sub(1),
            Command::NextFile => (self.section + 1..sections.len()).find(starts_file),
            Command::PreviousFile => (0..self.section.min(sections.len())).rfind(starts_file),
            _ => None,
        };
        let Some(index) = index.filter(|index| *index < sections.len()) else {
            return false;
        };
        self.scroll = sections[index].line.saturating_sub(2);
        self.section = index;
        true
    }

    /// Moves to the previous or the next call, or turn, that changed a file.
    fn step(&mut self, is_forward: bool, view: View) {
        let Some(shown) = self.call(view) else {
            self.anchor = None;
            return;
        };
        let mut others =
            changed_calls(view).filter(|call| self.scope != Scope::Turn || call.turn != shown.turn);
        let found = if is_forward {
            others.find(|call| call.id > shown.id)
        } else {
            others.rfind(|call| call.id < shown.id)
        };
        self.anchor = Some(found.unwrap_or(shown).id);
    }

    pub fn perform(&mut self, command: Command, page: u16, view: View) -> Outcome {
        if self.jump(command) {
            return Outcome::Done;
        }
        match (command, &self.rendered) {
            (Command::Earlier, _) => self.step(false, view),
            (Command::Later, _) => self.step(true, view),
            (Command::Scope, _) => {
                self.scope = match self.scope {
                    Scope::Call if view.review.turns.is_empty() => Scope::Session,
                    Scope::Call => Scope::Turn,
                    Scope::Turn => Scope::Session,
                    Scope::Session => Scope::Call,
                };
            }
            (Command::Split, _) => self.is_split = Some(!self.was_split),
            (Command::Why, _) => {
                let marked = self.sections().get(self.section);
                return marked.map_or(Outcome::Say("No file is marked."), |section| {
                    Outcome::Why(section.change.path.clone())
                });
            }
            (Command::Undo, Some(rendered)) => return Outcome::undo(rendered.calls),
            (Command::UndoHunk, Some(rendered)) if !rendered.has_every_write => {
                return Outcome::Say(
                    "Writes are left out here. Revert the hunk from its own call, or with `chiton undo --hunk`.",
                );
            }
            (Command::UndoFile | Command::UndoHunk, Some(rendered))
                if self.section < rendered.sections.len() =>
            {
                let Section {
                    change, from, hunk, ..
                } = &rendered.sections[self.section];
                let hunks = match hunk {
                    Some(hunk) if command == Command::UndoHunk => vec![*hunk],
                    _ => Vec::new(),
                };
                return Outcome::Restore(Step::Undo {
                    calls: rendered.calls,
                    paths: from.iter().chain([&change.path]).cloned().collect(),
                    hunks,
                });
            }
            (Command::Undo | Command::UndoFile | Command::UndoHunk, _) => {
                return Outcome::Say(super::NO_CHANGE);
            }
            (command, _) => self.scroll_by(command.rows(page).unwrap_or(0), page.saturating_sub(1)),
        }
        Outcome::Done
    }

    /// Submits a new job if the diff on show is outdated, and takes what has been rendered.
    fn update(&mut self, call: &Call, width: u16, view: View) {
        let review = view.review;
        let calls = match self.scope {
            Scope::Call => Calls::One(call.id),
            Scope::Turn => super::turn_of(call, review),
            Scope::Session => Calls::After(review.forgotten.unwrap_or(CallId(0))),
        };
        let within = review.calls.range(match calls {
            Calls::Between(first, last) => first..=last,
            Calls::After(_) => CallId(0)..=CallId(u32::MAX),
            _ => call.id..=call.id,
        });
        let writes = || {
            within
                .clone()
                .flat_map(|(_, call)| &call.writes)
                .filter(|write| write.time <= view.now)
        };
        self.was_split = self.is_split.unwrap_or(width >= SPLIT_WIDTH);
        let wanted = Some(JobKey {
            calls,
            writes: writes().count(),
            last_change: review.last_change,
            width,
            is_split: self.was_split,
            query: self.query.text.clone(),
        });
        if self.submitted != wanted {
            // A call that is wholly undone still shows what it did.
            let is_undone = self.scope == Scope::Call && review.is_undone(call);
            let mut writes: Vec<_> = writes()
                .filter(|write| is_undone || review.stands(write))
                .collect();
            writes.sort_by_key(|write| write.seq);
            self.renderer.submit(Job {
                calls,
                writes: writes
                    .into_iter()
                    .map(|write| write.change.clone())
                    .collect(),
                left_out: writes_left_out(within.clone().map(|(_, call)| call)),
                shared: review.shared_files(within.clone().map(|(_, call)| call)),
                undone: review.undone_hunks.clone(),
                workspace: review.workspace.clone(),
                query: self.query.text.clone(),
                width,
                is_split: self.was_split,
            });
            self.submitted = wanted;
        }
        // A turn grows while it is on show.
        let is_of_these = |rendered: &RenderedDiff| match (rendered.calls, calls) {
            (Calls::Between(old, _), Calls::Between(new, _)) => old == new,
            (old, new) => old == new,
        };
        if self
            .rendered
            .take_if(|rendered| !is_of_these(rendered))
            .is_some()
        {
            self.scroll = 0;
            self.section = 0;
        }
        if let Some(rendered) = self.renderer.take().filter(is_of_these) {
            self.rendered = Some(rendered);
        }
    }

    pub fn lines(&mut self, width: u16, height: usize, is_focused: bool, view: View) -> Lines {
        let Some(call) = self.call(view) else {
            self.rendered = None;
            return Lines::new();
        };
        if is_focused && self.anchor.is_none() {
            self.anchor = Some(call.id);
        }
        self.update(call, width, view);
        let theme = &view.config.theme;
        let head = match (self.scope, call.turn.checked_sub(1)) {
            (Scope::Call, _) => call_line(call, width, view),
            (Scope::Turn, Some(turn)) => Line::styled(
                fit(&format!("❯ {}", view.review.turns[turn]), width.into()),
                theme.style(Role::Key),
            ),
            (Scope::Turn, None) => Line::styled("Before the first prompt", theme.style(Role::Key)),
            (Scope::Session, _) => {
                let since = view
                    .review
                    .forgotten
                    .map(|call| format!(" after call {call}; `chiton diff` has the rest"));
                Line::styled(
                    format!("All that has not been undone{}", since.unwrap_or_default()),
                    theme.style(Role::Key),
                )
            }
        };
        let Some(rendered) = &self.rendered else {
            return vec![head];
        };
        self.scroll = self
            .scroll
            .min((rendered.lines.len() + 1).saturating_sub(height));
        self.section = self.section.min(rendered.sections.len().saturating_sub(1));
        let marked = rendered
            .sections
            .get(self.section)
            .filter(|_| is_focused)
            .map(|section| section.line);
        let line = |(number, line): (usize, &Line<'static>)| {
            if marked == Some(number) {
                Line::styled(
                    format!("› {}", line.to_string().trim_start()),
                    theme.style(Role::Selected),
                )
            } else {
                line.clone()
            }
        };
        [head]
            .into_iter()
            .chain(
                rendered
                    .lines
                    .iter()
                    .enumerate()
                    .skip(self.scroll)
                    .map(line),
            )
            .take(height)
            .collect()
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

        let config = Arc::new(UiConfig::new(&UiSettings::default(), &places).unwrap());
        let (wake, woken) = std::sync::mpsc::channel();
        let mut diffs = Diffs::new(Renderer::start(
            store,
            config.clone(),
            Arc::new(move || _ = wake.send(())),
        ));
        let view = View {
            review: &review,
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

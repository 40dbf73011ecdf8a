//! The diff pane: what a call, a turn or the whole session changed.

use ratatui::text::Line;

use super::sheet::{Order, Press, Sheet, Spot};
use super::timeline::call_line;
use super::{Outcome, View};
use crate::changes::undo::{Calls, Step};
use crate::event::CallId;
use crate::review::Call;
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

pub struct Diffs {
    press: Press,
    scope: Scope,
    /// The latest call up to this one that changed a file is shown. None follows the newest.
    anchor: Option<CallId>,
    /// None goes by the width.
    is_split: Option<bool>,
    was_split: bool,
    pub query: Query,
    /// All that the last order depended on.
    ordered: Option<(Calls, usize, u64, u16, bool, String)>,
    sheet: Option<Sheet>,
    scroll: usize,
    spot: usize,
}

fn changed_calls<'a>(view: View<'a>) -> impl DoubleEndedIterator<Item = &'a Call> {
    view.review.calls.values().filter(move |call| {
        call.writes
            .first()
            .is_some_and(|write| write.time <= view.now)
    })
}

impl Diffs {
    pub fn new(press: Press) -> Self {
        let (anchor, is_split, was_split, query, ordered, sheet, scroll, spot) = Default::default();
        Self {
            press,
            scope: Scope::Call,
            anchor,
            is_split,
            was_split,
            query,
            ordered,
            sheet,
            scroll,
            spot,
        }
    }

    pub fn title(&self) -> String {
        let totals = self
            .sheet
            .iter()
            .map(|sheet| format!(" · {}", sheet.totals));
        totals.fold(
            format!(
                "Diffs · {}",
                ["call", "turn", "session"][self.scope as usize]
            ),
            |title, totals| title + &totals,
        )
    }

    pub fn choose(&mut self, call: Option<CallId>) {
        self.anchor = call;
    }

    fn call<'a>(&self, view: View<'a>) -> Option<&'a Call> {
        changed_calls(view).rfind(|call| self.anchor.is_none_or(|anchor| call.id <= anchor))
    }

    pub fn scroll_by(&mut self, rows: isize, page: u16) {
        let (spots, length) = self
            .sheet
            .as_ref()
            .map_or((&[][..], 0), |sheet| (&sheet.spots, sheet.lines.len()));
        self.scroll = self
            .scroll
            .saturating_add_signed(rows)
            .min(length.saturating_sub(page.into()));
        // The mark stays in view, so that a revert is of what is on show.
        let started_by = |line: usize| {
            spots
                .partition_point(|spot| spot.line <= line)
                .saturating_sub(1)
        };
        self.spot = self.spot.clamp(
            started_by(self.scroll),
            started_by(self.scroll + usize::from(page.saturating_sub(1))),
        );
    }

    pub fn click(&mut self, height: usize) {
        let line = (self.scroll + height).saturating_sub(1);
        self.spot = self
            .spots()
            .partition_point(|spot| spot.line <= line)
            .saturating_sub(1);
    }

    fn spots(&self) -> &[Spot] {
        self.sheet.as_ref().map_or(&[], |sheet| &sheet.spots)
    }

    pub fn perform(&mut self, command: Command, page: u16, view: View) -> Outcome {
        let shown = self.call(view);
        let spots = self.spots();
        let is_elsewhere = |call: &&Call| {
            shown.is_some_and(|shown| self.scope != Scope::Turn || shown.turn != call.turn)
        };
        let starts_file = |index: &usize| {
            *index == 0 || spots[*index - 1].change.path != spots[*index].change.path
        };
        let spot = match command {
            Command::Next => Some(self.spot + 1).filter(|next| *next < spots.len()),
            Command::Previous => self.spot.checked_sub(1),
            Command::NextFile => (self.spot + 1..spots.len()).find(starts_file),
            Command::PreviousFile => (0..self.spot.min(spots.len())).rfind(starts_file),
            _ => None,
        };
        if let Some((index, line)) = spot.and_then(|index| Some((index, spots.get(index)?.line))) {
            self.spot = index;
            self.scroll = line.saturating_sub(2);
            return Outcome::Done;
        }
        let id = shown.map(|call| call.id);
        match (command, &self.sheet) {
            (Command::Earlier, _) => {
                self.anchor = changed_calls(view)
                    .filter(is_elsewhere)
                    .map(|call| call.id)
                    .rfind(|call| Some(*call) < id)
                    .or(id);
            }
            (Command::Later, _) => {
                self.anchor = changed_calls(view)
                    .filter(is_elsewhere)
                    .map(|call| call.id)
                    .find(|call| Some(*call) > id)
                    .or(id);
            }
            (Command::Scope, _) => {
                let after_call = if view.review.turns.is_empty() {
                    Scope::Session
                } else {
                    Scope::Turn
                };
                self.scope = [after_call, Scope::Session, Scope::Call][self.scope as usize];
            }
            (Command::Split, _) => self.is_split = Some(!self.was_split),
            (Command::Why, _) => {
                let marked = self.spots().get(self.spot);
                return marked.map_or(Outcome::Say("No file is marked."), |spot| {
                    Outcome::Why(spot.change.path.clone())
                });
            }
            (Command::Undo, Some(sheet)) => return Outcome::undo(sheet.calls),
            (Command::UndoHunk, Some(sheet)) if !sheet.has_every_write => {
                return Outcome::Say(
                    "Writes are left out here. Revert the hunk from its own call, or with `chiton undo --hunk`.",
                );
            }
            (Command::UndoFile | Command::UndoHunk, Some(sheet))
                if self.spot < sheet.spots.len() =>
            {
                let Spot {
                    change, from, hunk, ..
                } = &sheet.spots[self.spot];
                let hunks = hunk
                    .filter(|_| command == Command::UndoHunk)
                    .into_iter()
                    .collect();
                return Outcome::Restore(Step::Undo {
                    calls: sheet.calls,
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

    /// Orders a new sheet if the one on show is outdated, and takes what has been printed.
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
        let wanted = Some((
            calls,
            writes().count(),
            review.last_change,
            width,
            self.was_split,
            self.query.text.clone(),
        ));
        if self.ordered != wanted {
            // A call that is wholly undone still shows what it did.
            let is_undone = self.scope == Scope::Call && review.is_undone(call);
            let mut writes: Vec<_> = writes()
                .filter(|write| is_undone || review.stands(write))
                .collect();
            writes.sort_by_key(|write| write.seq);
            self.press.order(Order {
                calls,
                writes: writes
                    .into_iter()
                    .map(|write| write.change.clone())
                    .collect(),
                left_out: crate::review::text::writes_left_out(
                    within.clone().map(|(_, call)| call),
                ),
                shared: review.shared_files(within.clone().map(|(_, call)| call)),
                undone: review.undone_hunks.clone(),
                workspace: review.workspace.clone(),
                query: self.query.text.clone(),
                width,
                is_split: self.was_split,
            });
            self.ordered = wanted;
        }
        // A turn grows while it is on show.
        let is_of_these = |sheet: &Sheet| match (sheet.calls, calls) {
            (Calls::Between(old, _), Calls::Between(new, _)) => old == new,
            (old, new) => old == new,
        };
        if self.sheet.take_if(|sheet| !is_of_these(sheet)).is_some() {
            self.scroll = 0;
            self.spot = 0;
        }
        self.sheet = self.press.take().filter(is_of_these).or(self.sheet.take());
    }

    pub fn lines(&mut self, width: u16, height: usize, is_focused: bool, view: View) -> Lines {
        let Some(call) = self.call(view) else {
            self.sheet = None;
            return Lines::new();
        };
        self.anchor = self.anchor.or(is_focused.then_some(call.id));
        self.update(call, width, view);
        let theme = &view.skin.theme;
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
        let Some(sheet) = &self.sheet else {
            return vec![head];
        };
        self.scroll = self
            .scroll
            .min((sheet.lines.len() + 1).saturating_sub(height));
        self.spot = self.spot.min(sheet.spots.len().saturating_sub(1));
        let marked = sheet
            .spots
            .get(self.spot)
            .filter(|_| is_focused)
            .map(|spot| spot.line);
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
            .chain(sheet.lines.iter().enumerate().skip(self.scroll).map(line))
            .take(height)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::event::{Body, Change, Event, FileState};
    use crate::review::Review;
    use crate::timeline::Store;
    use crate::ui::Skin;

    /// Presses the key for a hunk, on a live view of a call that wrote one file this many times.
    fn revert_hunk_after(writes: usize) -> Outcome {
        let folder = tempfile::tempdir().unwrap();
        let places = crate::policy::sample_places();
        let store = Arc::new(Store::open(folder.path()).unwrap());
        let states = ["old\n", "new\n"].map(|text| {
            let crate::event::ContentId { blob, size } = store
                .blobs
                .put(std::io::Cursor::new(text), u64::MAX, u64::MAX)
                .unwrap();
            FileState::File {
                blob,
                size,
                mode: 0o644,
                links: crate::event::Links::default(),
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

        let skin = Arc::new(Skin::new(&crate::policy::UiSettings::default(), &places).unwrap());
        let (wake, woken) = std::sync::mpsc::channel();
        let mut diffs = Diffs::new(Press::start(
            store,
            skin.clone(),
            Arc::new(move || _ = wake.send(())),
        ));
        let view = View {
            review: &review,
            network: &review.network,
            now,
            skin: &skin,
            rules: None,
        };
        diffs.lines(80, 20, true, view);
        woken.recv().unwrap();
        diffs.lines(80, 20, true, view);
        diffs.perform(Command::UndoHunk, 20, view)
    }

    #[test]
    fn a_hunk_is_reverted_only_from_a_sheet_that_has_every_write() {
        let whole = revert_hunk_after(2);
        let partial = revert_hunk_after(20_001);
        assert!(matches!(whole, Outcome::Restore(Step::Undo { hunks, .. }) if hunks == [1]));
        assert!(matches!(partial, Outcome::Say(words) if words.starts_with("Writes are left out")));
    }
}

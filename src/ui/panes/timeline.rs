//! The timeline pane: turns and calls, each of which opens to what it did.

use std::collections::HashSet;

use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::list::List;
use super::{CallAt, Outcome, View, turn_of};
use crate::changes::undo::Calls;
use crate::event::text::{duration, local_time};
use crate::event::{Access, CallId};
use crate::review::{Block, Call, Status};
use crate::ui::dialog::Query;
use crate::ui::draw::{self, Lines, justified, justified_name, span};
use crate::ui::keymap::Command;
use crate::ui::theme::Role;

#[derive(Clone, Copy, PartialEq)]
enum Key {
    /// By how many sessions back it is.
    Session(usize),
    /// By its first call.
    Turn(CallAt),
    Call(CallAt),
    Loss(CallAt),
    Fact(CallAt, usize),
    Block(Option<CallAt>, usize),
}

enum Row<'a> {
    Session(String),
    /// With its first call.
    Turn(View<'a>, &'a Call),
    Call(View<'a>, &'a Call),
    /// With whether it still stands.
    Loss(String, bool),
    Fact(String),
    Block(&'a Block),
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Filter {
    #[default]
    All,
    Changed,
    Connected,
    DeniedOrFailed,
}

#[derive(Default)]
pub struct Timeline {
    list: List<Key>,
    open: HashSet<CallAt>,
    filter: Filter,
    pub query: Query,
    /// The query and the last event at the time of the latest search.
    searched: (String, u64),
    matches: HashSet<CallAt>,
}

pub fn call_line(call: &Call, width: u16, view: View) -> Line<'static> {
    let status = view.review.status(call, view.now);
    let (mark, role) = match status {
        Status::Ahead => ('·', Role::Quiet),
        Status::Running => ('▸', Role::Focus),
        Status::Waiting => ('?', Role::Ask),
        Status::Done => ('✓', Role::Good),
        Status::Failed | Status::Killed => ('!', Role::Bad),
        Status::Denied => ('✗', Role::Bad),
        Status::Undone => ('↶', Role::Quiet),
    };
    let style = view.config.theme.style(role);
    let tail = match (status, call.duration().map(duration).unwrap_or_default()) {
        (Status::Ahead, _) => Span::raw(""),
        (Status::Done, time) => span(&time, view.config.theme.style(Role::Quiet)),
        (Status::Failed, time) => match call.ending.status {
            Some(code) => span(&format!("exit {code}"), style),
            None => span(&format!("failed {time}"), style),
        },
        (status, _) => span(status.label(), style),
    };
    let title_style = if status == Status::Ahead {
        style
    } else {
        Style::new()
    };
    let head = span(&format!("{mark} #{} ", call.id), style);
    let path = call.wanted.as_ref().and_then(Access::path);
    if !path.is_some_and(|path| path.ends_with(call.summary.trim_start_matches("~/"))) {
        return justified(head, (&call.title(), title_style), tail, width);
    }
    // The tool's name stays, and the path loses its start.
    let tool = span(&format!("{} ", call.tool), title_style);
    let rest = width.saturating_sub(head.width() as u16);
    let mut line = justified_name(tool, (&call.summary, title_style), tail, rest);
    line.spans.insert(0, head);
    line
}

/// Blocked hosts outside any call are left to the network pane.
fn blocks<'a>(call: Option<CallAt>, blocks: &'a [Block], view: View) -> Vec<(Key, Row<'a>)> {
    let is_shown = |(_, block): &(usize, &Block)| {
        block.time <= view.now && (call.is_some() || !matches!(block.access, Access::Connect(_)))
    };
    let shown = blocks.iter().enumerate().filter(is_shown);
    shown
        .map(|(index, block)| (Key::Block(call, index), Row::Block(block)))
        .collect()
}

impl Timeline {
    pub fn title(&self) -> String {
        let filter = match self.filter {
            Filter::All => "",
            Filter::Changed => " · changed files",
            Filter::Connected => " · connected",
            Filter::DeniedOrFailed => " · denied or failed",
        };
        format!("Timeline{filter}")
    }

    pub fn select(&mut self, call: Option<CallAt>) {
        self.list.selected = call.map(Key::Call);
    }

    pub fn call(&self, view: View) -> Option<CallAt> {
        match self.list.selected? {
            Key::Session(back) => view.calls().map(|(at, _)| at).find(|at| at.back.0 == back),
            Key::Turn(call) | Key::Call(call) | Key::Loss(call) | Key::Fact(call, _) => Some(call),
            Key::Block(call, _) => call,
        }
    }

    fn search(&mut self, view: View) {
        let search = (self.query.text.clone(), view.review.last_seq);
        if self.query.text.is_empty() || self.searched == search {
            return;
        }
        let text = |at: CallAt, call: &Call| {
            let review = view.at(at.back.0).review;
            let mut lines = vec![call.title()];
            lines.extend(call.story(&review.folds));
            lines.extend(call.loss(&review.workspace));
            lines.extend(call.effects.refusals(&review.workspace));
            if let Some(turn) = call.turn.checked_sub(1) {
                lines.push(review.turns[turn].clone());
            }
            lines.join("\n")
        };
        let found = view
            .calls()
            .filter(|(at, call)| self.query.matches(|| text(*at, call)));
        self.matches = found.map(|(at, _)| at).collect();
        self.searched = search;
    }

    fn is_wanted(&self, at: CallAt, call: &Call, view: View) -> bool {
        (self.query.text.is_empty() || self.matches.contains(&at))
            && match self.filter {
                Filter::All => true,
                Filter::Changed => !call.writes.is_empty(),
                Filter::Connected => !call.effects.network.hosts.is_empty(),
                Filter::DeniedOrFailed => {
                    let status = view.review.status(call, jiff::Timestamp::MAX);
                    !call.effects.blocks.is_empty()
                        || !call.lost.is_empty()
                        || matches!(status, Status::Denied | Status::Failed | Status::Killed)
                }
            }
    }

    /// Earlier sessions come first, and then what was blocked outside any call.
    fn rows<'a>(&mut self, whole: View<'a>) -> Vec<(Key, Row<'a>)> {
        self.search(whole);
        let mut rows = Vec::new();
        for (back, view) in whole.sessions() {
            if !whole.earlier.is_empty() {
                let name = whole
                    .earlier_at(back)
                    .map_or("this session".into(), |earlier| {
                        format!(
                            "session {}, {}",
                            earlier.session,
                            local_time(view.review.began, "%a %H:%M")
                        )
                    });
                rows.push((Key::Session(back), Row::Session(name)));
            }
            if back == 0 && self.query.text.is_empty() && self.filter == Filter::All {
                rows.extend(blocks(None, &view.review.outside.blocks, view));
            }
            self.add_calls(&mut rows, back, view);
        }
        rows
    }

    fn add_calls<'a>(&self, rows: &mut Vec<(Key, Row<'a>)>, back: usize, view: View<'a>) {
        let review = view.review;
        let mut turn = 0;
        for call in review.calls.values() {
            let at = CallAt::new(back, call.id);
            if !self.is_wanted(at, call, view) {
                continue;
            }
            if call.turn != turn {
                turn = call.turn;
                rows.push((Key::Turn(at), Row::Turn(view, call)));
            }
            rows.push((Key::Call(at), Row::Call(view, call)));
            if let Some(loss) = call
                .loss(&review.workspace)
                .filter(|_| call.began <= view.now)
            {
                rows.push((
                    Key::Loss(at),
                    Row::Loss(loss, review.has_standing_loss(call)),
                ));
            }
            if self.open.contains(&at) {
                for (index, fact) in call.story(&review.folds).into_iter().enumerate() {
                    rows.push((Key::Fact(at, index), Row::Fact(fact)));
                }
            }
            rows.extend(blocks(Some(at), &call.effects.blocks, view));
        }
    }

    pub fn height(&mut self, view: View) -> usize {
        self.rows(view).len()
    }

    pub fn click(&mut self, height: usize, view: View) {
        let rows = self.rows(view);
        if self.list.click(height, &rows) {
            self.perform(Command::Open, 0, view);
        }
    }

    pub fn perform(&mut self, command: Command, page: u16, view: View) -> Outcome {
        let rows = self.rows(view);
        self.list.move_by(command.rows(page).unwrap_or(0), &rows);
        match (
            command,
            self.list.row(&rows).map(|(_, row)| row),
            self.call(view),
        ) {
            (Command::Filter, ..) => {
                self.filter = match self.filter {
                    Filter::All => Filter::Changed,
                    Filter::Changed => Filter::Connected,
                    Filter::Connected => Filter::DeniedOrFailed,
                    Filter::DeniedOrFailed => Filter::All,
                };
            }
            (Command::Open, _, Some(call)) => {
                if !self.open.remove(&call) {
                    self.open.insert(call);
                }
                self.select(Some(call));
            }
            (Command::Undo | Command::UndoAfter, Some(row), Some(at)) => {
                let calls = match (command, row) {
                    (_, Row::Session(_)) => Calls::After(CallId(0)),
                    (Command::Undo, Row::Turn(view, first)) => turn_of(view.review, first),
                    (Command::Undo, _) => Calls::One(at.id),
                    (_, Row::Turn(..)) => Calls::After(CallId(at.id.0 - 1)),
                    _ => Calls::After(at.id),
                };
                return view.in_session(at.back.0, Outcome::undo(calls));
            }
            (Command::Grant, Some(Row::Block(block)), _) => {
                return Outcome::Allow(block.access.clone());
            }
            (Command::Grant, ..) => return Outcome::Say("Choose a row that was blocked."),
            (Command::Undo | Command::UndoAfter, ..) => return Outcome::Say("Choose a call."),
            _ => {}
        }
        Outcome::Done
    }

    pub fn lines(&mut self, width: u16, height: usize, is_focused: bool, view: View) -> Lines {
        let rows = self.rows(view);
        let review = view.review;
        let theme = &view.config.theme;
        if is_focused {
            self.list.move_by(0, &rows);
        }
        let text = |row: &Row| match row {
            Row::Turn(view, first) => view.review.turns[first.turn - 1].clone(),
            Row::Call(_, call) => call.title(),
            Row::Session(text) | Row::Loss(text, _) | Row::Fact(text) => text.clone(),
            Row::Block(block) if view.now_allows(&block.access) => {
                format!("now allowed: {}", block.access.describe(&review.workspace))
            }
            Row::Block(block) => format!("blocked: {}", block.describe(&review.workspace)),
        };
        let undo_key = view.config.keymap.names(Command::Undo).pop();
        let undo_key = undo_key
            .map(|key| format!("{key} undoes"))
            .unwrap_or_default();
        let line = |row: &Row| {
            let (head, role) = match row {
                Row::Call(view, call) => return call_line(call, width.saturating_sub(1), *view),
                Row::Session(_) => ("── ", Role::Quiet),
                Row::Loss(_, true) => ("  ⚠ ", Role::Bad),
                Row::Turn(..) => ("❯ ", Role::Key),
                Row::Block(block) if !view.now_allows(&block.access) => ("  ✗ ", Role::Bad),
                Row::Loss(..) | Row::Fact(_) | Row::Block(_) => ("    ", Role::Quiet),
            };
            justified(
                span(head, theme.style(role)),
                (&text(row), theme.style(role)),
                span(
                    if matches!(row, Row::Loss(_, true)) {
                        &undo_key
                    } else {
                        ""
                    },
                    theme.style(Role::Key),
                ),
                width.saturating_sub(1),
            )
        };
        // A row that is cut is repeated in full below the list.
        let mut below = Lines::new();
        if is_focused
            && let Some((_, row)) = self.list.row(&rows)
            && line(row).to_string().contains('…')
        {
            below = draw::wrap(&text(row), width, Style::new());
            below.truncate(height / 3);
        }
        if !below.is_empty() {
            below.insert(
                0,
                Line::styled("─".repeat(width.into()), theme.style(Role::Border)),
            );
        }
        let mut lines = self.list.lines(
            &rows,
            height.saturating_sub(below.len()),
            theme.style(Role::Selected),
            line,
        );
        lines.extend(below);
        lines
    }
}

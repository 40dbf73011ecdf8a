//! The timeline pane: turns and calls, each of which opens to what it did.

use std::collections::HashSet;

use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::list::List;
use super::{Outcome, View};
use crate::changes::undo::Calls;
use crate::event::text::duration;
use crate::event::{Access, CallId};
use crate::review::{Block, Call, Status};
use crate::ui::dialog::Query;
use crate::ui::draw::{self, Lines, justified, span};
use crate::ui::keymap::Command;
use crate::ui::theme::Role;

#[derive(Clone, Copy, PartialEq)]
enum Key {
    Turn(usize),
    Call(CallId),
    Fact(CallId, usize),
    Block(Option<CallId>, usize),
}

enum Row<'a> {
    /// With its first call.
    Turn(&'a Call),
    Call(&'a Call),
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
    open: HashSet<CallId>,
    filter: Filter,
    pub query: Query,
    /// The query and the last event at the time of the latest search.
    searched: (String, u64),
    matches: HashSet<CallId>,
}

pub fn call_line(call: &Call, width: u16, view: View) -> Line<'static> {
    let status = view.review.status(call, view.now);
    let (mark, role) = match status {
        Status::Ahead => ('·', Role::Quiet),
        Status::Running => ('▸', Role::Focus),
        Status::Waiting => ('?', Role::Ask),
        Status::Done => ('✓', Role::Good),
        Status::Failed => ('!', Role::Bad),
        Status::Denied => ('✗', Role::Bad),
        Status::Undone => ('↶', Role::Quiet),
    };
    let style = view.config.theme.style(role);
    let tail = match (status, call.duration().map(duration).unwrap_or_default()) {
        (Status::Ahead, _) => Span::raw(""),
        (Status::Done, time) => span(&time, view.config.theme.style(Role::Quiet)),
        (Status::Failed, time) => span(&format!("failed {time}"), style),
        (status, _) => span(status.label(), style),
    };
    let title_style = if status == Status::Ahead {
        style
    } else {
        Style::new()
    };
    justified(
        span(&format!("{mark} #{} ", call.id), style),
        (&call.title(), title_style),
        tail,
        width,
    )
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

    pub fn select(&mut self, call: Option<CallId>) {
        self.list.selected = call.map(Key::Call);
    }

    pub fn call(&self, view: View) -> Option<CallId> {
        match self.list.selected? {
            Key::Turn(turn) => view
                .review
                .calls
                .values()
                .find(|call| call.turn == turn)
                .map(|call| call.id),
            Key::Call(call) | Key::Fact(call, _) => Some(call),
            Key::Block(call, _) => call,
        }
    }

    fn search(&mut self, view: View) {
        let review = view.review;
        let search = (self.query.text.clone(), review.last_seq);
        if self.query.text.is_empty() || self.searched == search {
            return;
        }
        let text = |call: &Call| {
            let mut lines = vec![call.title()];
            lines.extend(call.story(&review.workspace));
            lines.extend(call.effects.refusals(&review.workspace));
            if let Some(turn) = call.turn.checked_sub(1) {
                lines.push(review.turns[turn].clone());
            }
            lines.join("\n")
        };
        self.matches = review
            .calls
            .values()
            .filter(|call| self.query.matches(|| text(call)))
            .map(|call| call.id)
            .collect();
        self.searched = search;
    }

    /// What was blocked outside any call comes first. Blocked hosts are left to the network pane.
    fn rows<'a>(&mut self, view: View<'a>) -> Vec<(Key, Row<'a>)> {
        self.search(view);
        let review = view.review;
        let blocks = |call: Option<CallId>, blocks: &'a [Block]| {
            let is_shown = move |(_, block): &(usize, &Block)| {
                block.time <= view.now
                    && (call.is_some() || !matches!(block.access, Access::Connect(_)))
            };
            blocks
                .iter()
                .enumerate()
                .filter(is_shown)
                .map(move |(index, block)| (Key::Block(call, index), Row::Block(block)))
        };
        let is_wanted = |call: &&Call| {
            (self.query.text.is_empty() || self.matches.contains(&call.id))
                && match self.filter {
                    Filter::All => true,
                    Filter::Changed => !call.writes.is_empty(),
                    Filter::Connected => !call.effects.network.hosts.is_empty(),
                    Filter::DeniedOrFailed => {
                        !call.effects.blocks.is_empty()
                            || matches!(
                                review.status(call, jiff::Timestamp::MAX),
                                Status::Denied | Status::Failed
                            )
                    }
                }
        };
        let is_whole = self.query.text.is_empty() && self.filter == Filter::All;
        let mut rows = blocks(None, &review.outside.blocks)
            .filter(|_| is_whole)
            .collect::<Vec<_>>();
        let mut turn = 0;
        for call in review.calls.values().filter(is_wanted) {
            if call.turn != turn {
                turn = call.turn;
                rows.push((Key::Turn(turn), Row::Turn(call)));
            }
            rows.push((Key::Call(call.id), Row::Call(call)));
            if self.open.contains(&call.id) {
                for (index, fact) in call.story(&review.workspace).into_iter().enumerate() {
                    rows.push((Key::Fact(call.id, index), Row::Fact(fact)));
                }
            }
            rows.extend(blocks(Some(call.id), &call.effects.blocks));
        }
        rows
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
            (Command::Undo, Some(Row::Turn(first)), _) => {
                return Outcome::undo(super::turn_of(first, view.review));
            }
            (Command::UndoAfter, Some(Row::Turn(first)), _) => {
                return Outcome::undo(Calls::After(CallId(first.id.0 - 1)));
            }
            (Command::Undo, _, Some(call)) => return Outcome::undo(Calls::One(call)),
            (Command::UndoAfter, _, Some(call)) => return Outcome::undo(Calls::After(call)),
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
            Row::Turn(first) => review.turns[first.turn - 1].clone(),
            Row::Call(call) => call.title(),
            Row::Fact(fact) => fact.clone(),
            Row::Block(block) if view.now_allows(&block.access) => {
                format!("now allowed: {}", block.access.describe(&review.workspace))
            }
            Row::Block(block) => format!("blocked: {}", block.describe(&review.workspace)),
        };
        let line = |row: &Row| {
            let (head, role) = match row {
                Row::Call(call) => return call_line(call, width.saturating_sub(1), view),
                Row::Turn(_) => ("❯ ", Role::Key),
                Row::Block(block) if !view.now_allows(&block.access) => ("  ✗ ", Role::Bad),
                Row::Fact(_) | Row::Block(_) => ("    ", Role::Quiet),
            };
            justified(
                span(head, theme.style(role)),
                (&text(row), theme.style(role)),
                Span::raw(""),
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

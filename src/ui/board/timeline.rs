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
use crate::ui::draw::{self, Lines, ends, span};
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
    Troubled,
}

#[derive(Default)]
pub struct Timeline {
    list: List<Key>,
    open: HashSet<CallId>,
    filter: Filter,
    pub query: Query,
    /// The query and the last event for which calls were searched, and those that matched.
    found: ((String, u64), HashSet<CallId>),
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
    let style = view.skin.theme.style(role);
    let tail = match (status, call.duration().map(duration).unwrap_or_default()) {
        (Status::Ahead, _) => Span::raw(""),
        (Status::Done, time) => span(&time, view.skin.theme.style(Role::Quiet)),
        (Status::Failed, time) => span(&format!("failed {time}"), style),
        (status, _) => span(status.label(), style),
    };
    let title = (
        call.title(),
        if status == Status::Ahead {
            style
        } else {
            Style::new()
        },
    );
    ends(
        span(&format!("{mark} #{} ", call.id), style),
        (&title.0, title.1),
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
            Filter::Troubled => " · denied or failed",
        };
        format!("Timeline{filter}")
    }

    pub fn choose(&mut self, call: Option<CallId>) {
        self.list.chosen = call.map(Key::Call);
    }

    pub fn call(&self, view: View) -> Option<CallId> {
        match self.list.chosen? {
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
        let (review, asked) = (view.review, (self.query.text.clone(), view.review.last_seq));
        if !self.query.text.is_empty() && self.found.0 != asked {
            let text = |call: &Call| {
                let prompt = call
                    .turn
                    .checked_sub(1)
                    .map(|turn| review.turns[turn].clone());
                let refusals = call.effects.refusals(&review.workspace);
                call.story(&review.workspace)
                    .into_iter()
                    .chain(refusals)
                    .chain(prompt)
                    .fold(call.title(), |all, line| all + "\n" + &line)
            };
            self.found = (
                asked,
                review
                    .calls
                    .values()
                    .filter(|call| self.query.matches(|| text(call)))
                    .map(|call| call.id)
                    .collect(),
            );
        }
    }

    /// Blocks outside any call come first, but for hosts, which the network pane has.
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
            (self.query.text.is_empty() || self.found.1.contains(&call.id))
                && match self.filter {
                    Filter::All => true,
                    Filter::Changed => !call.writes.is_empty(),
                    Filter::Connected => !call.effects.network.hosts.is_empty(),
                    Filter::Troubled => {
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
            rows.extend(
                (std::mem::replace(&mut turn, call.turn) != call.turn)
                    .then_some((Key::Turn(call.turn), Row::Turn(call))),
            );
            rows.push((Key::Call(call.id), Row::Call(call)));
            let story = if self.open.contains(&call.id) {
                call.story(&review.workspace)
            } else {
                Vec::new()
            };
            rows.extend(
                story
                    .into_iter()
                    .enumerate()
                    .map(|(index, fact)| (Key::Fact(call.id, index), Row::Fact(fact))),
            );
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
                self.filter = [
                    Filter::Changed,
                    Filter::Connected,
                    Filter::Troubled,
                    Filter::All,
                ][self.filter as usize];
            }
            (Command::Open, _, Some(call)) => {
                self.open = self
                    .open
                    .symmetric_difference(&[call].into())
                    .copied()
                    .collect();
                self.choose(Some(call));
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
        let theme = &view.skin.theme;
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
            ends(
                span(head, theme.style(role)),
                (&text(row), theme.style(role)),
                Span::raw(""),
                width.saturating_sub(1),
            )
        };
        // A row that is cut is repeated in full below the list.
        let whole = self
            .list
            .row(&rows)
            .filter(|(_, row)| is_focused && line(row).to_string().contains('…'));
        let whole = whole
            .into_iter()
            .flat_map(|(_, row)| draw::wrap(&text(row), width, Style::new()))
            .take(height / 3);
        let mut below: Lines = whole.collect();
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

//! The timeline, diff and network panes, which the live screen and replay share.

use std::collections::HashMap;

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::draw::{self, FRAME, Lines, fit, span};
use super::keymap::movement;
use super::theme::{Role, Theme};
use crate::event::text::count;
use crate::event::{Access, Action, CallId};
use crate::policy::rules::Rules;
use crate::review::files::{FileDiff, worth_listing};
use crate::review::{Block, Call, Review, Status};
use crate::terminal::input::Key;
use crate::timeline::Blobs;

/// `chiton diff` shows the rest.
const MAX_FILES_PER_CALL: usize = 50;
const MAX_CACHED_CALLS: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pane {
    Timeline,
    Diffs,
    Network,
}

impl Pane {
    pub fn next(self) -> Self {
        match self {
            Self::Timeline => Self::Diffs,
            Self::Diffs => Self::Network,
            Self::Network => Self::Timeline,
        }
    }
}

/// What the panes show.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub review: &'a Review,
    pub blobs: &'a Blobs,
    pub theme: &'a Theme,
    /// None in a replay.
    pub rules: Option<&'a Rules>,
}

impl View<'_> {
    fn now_allows(&self, access: &Access) -> bool {
        self.rules.is_some_and(|rules| rules.allow(access))
    }
}

#[derive(Clone, Copy)]
enum Row<'a> {
    Turn(&'a str),
    Call(&'a Call),
    Block(&'a Block),
}

struct RenderedDiff {
    /// The number of writes, and the width, that it was made for.
    made_for: (usize, u16),
    lines: Lines,
    places: Vec<Place>,
}

/// A hunk, or a file that has none to choose from.
#[derive(Clone)]
pub struct Place {
    pub path: crate::event::FilePath,
    pub hunk: Option<usize>,
    line: usize,
}

#[derive(Default)]
pub struct Panes {
    /// Row numbers. None follows the newest.
    timeline_row: Option<usize>,
    network_row: Option<usize>,
    diff_call: Option<CallId>,
    diff_scroll: usize,
    /// Among those of the call at the top.
    diff_place: usize,
    page: u16,
    diffs: HashMap<CallId, RenderedDiff>,
}

/// Blocks outside any call come first, then each call with its own. Refused hosts are in the network pane.
fn timeline_rows(review: &Review) -> Vec<Row<'_>> {
    let mut blocks = HashMap::<_, Vec<_>>::new();
    for block in review
        .blocks
        .iter()
        .filter(|block| block.call.is_some() || !matches!(block.access, Access::Connect(_)))
    {
        blocks.entry(block.call).or_default().push(Row::Block(block));
    }
    let mut rows = blocks.remove(&None).unwrap_or_default();
    let mut turn = 0;
    for call in review.calls.values() {
        rows.extend(
            (std::mem::replace(&mut turn, call.turn) != call.turn)
                .then(|| Row::Turn(&review.turns[turn - 1])),
        );
        rows.push(Row::Call(call));
        rows.extend(blocks.remove(&Some(call.id)).unwrap_or_default());
    }
    rows
}

fn chosen(row: Option<usize>, rows: usize) -> usize {
    row.unwrap_or(usize::MAX).min(rows.saturating_sub(1))
}

fn call_label(call: Option<CallId>) -> String {
    call.map_or("agent".into(), |call| format!("#{call}"))
}

pub fn call_line(call: &Call, width: u16, view: View) -> Line<'static> {
    let status = view.review.status(call);
    let (mark, role) = match status {
        Status::Running => ('▸', Role::Focus),
        Status::Waiting => ('?', Role::Ask),
        Status::Done => ('✓', Role::Good),
        Status::Failed => ('!', Role::Bad),
        Status::Denied => ('✗', Role::Bad),
        Status::Undone => ('↶', Role::Quiet),
    };
    let head = format!("{mark} #{} ", call.id);
    let tail = if status == Status::Done { String::new() } else { format!(" {}", status.label()) };
    let title = fit(&call.title(), usize::from(width).saturating_sub(head.chars().count() + tail.len()));
    Line::from(vec![
        span(&head, view.theme.style(role)),
        Span::raw(title),
        span(&tail, view.theme.style(role)),
    ])
}

impl Panes {
    /// Goes back to following the newest of everything.
    pub fn follow(&mut self) {
        *self = Self { diffs: std::mem::take(&mut self.diffs), ..Self::default() };
    }

    /// Marks a call in the timeline, and shows the diffs from it back.
    pub fn select(&mut self, call: Option<CallId>, review: &Review) {
        let is_call = |row: &Row| matches!(row, Row::Call(found) if Some(found.id) == call);
        self.timeline_row = Some(timeline_rows(review).iter().position(is_call).unwrap_or(0));
        if self.diff_call.replace(call.unwrap_or(CallId(0))) != call {
            (self.diff_scroll, self.diff_place) = (0, 0);
        }
    }

    fn changed_calls<'a>(&self, review: &'a Review) -> impl Iterator<Item = &'a Call> + use<'a> {
        let calls = review.calls.range(..=self.diff_call.unwrap_or(CallId(u32::MAX))).rev();
        calls.map(|(_, call)| call).filter(|call| !call.writes.is_empty())
    }

    pub fn selected_call(&self, pane: Pane, review: &Review) -> Option<CallId> {
        let rows = timeline_rows(review);
        match (pane, rows.get(chosen(self.timeline_row, rows.len()))) {
            (Pane::Diffs, _) => self.changed_calls(review).next().map(|call| call.id),
            (Pane::Timeline, Some(Row::Call(call))) => Some(call.id),
            (Pane::Timeline, Some(Row::Block(block))) => block.call,
            _ => None,
        }
    }

    fn places(&self, review: &Review) -> &[Place] {
        self.selected_call(Pane::Diffs, review)
            .and_then(|call| self.diffs.get(&call))
            .map_or(&[], |diff| &diff.places)
    }

    pub fn selected_place(&self, review: &Review) -> Option<(CallId, Place)> {
        let places = self.places(review);
        self.selected_call(Pane::Diffs, review)
            .zip(places.get(chosen(Some(self.diff_place), places.len())).cloned())
    }

    /// The refused access on the chosen row.
    pub fn selected_refusal(&self, pane: Pane, review: &Review) -> Option<Access> {
        let rows = timeline_rows(review);
        match (pane, rows.get(chosen(self.timeline_row, rows.len()))) {
            (Pane::Timeline, Some(Row::Block(block))) => Some(block.access.clone()),
            (Pane::Network, _) => {
                let (row, _) = review.traffic.get(chosen(self.network_row, review.traffic.len()))?;
                (row.action == Action::Deny).then(|| Access::Connect(row.host.clone()))
            }
            _ => None,
        }
    }

    pub fn navigate(&mut self, pane: Pane, key: Key, review: &Review) {
        let moved = |row: Option<usize>, rows: usize, by| {
            Some(chosen(row, rows).saturating_add_signed(by)).filter(|row| row + 1 < rows)
        };
        let shown = self.selected_call(Pane::Diffs, review);
        match (pane, movement(key, self.page), key) {
            (Pane::Timeline, Some(by), _) => {
                self.timeline_row = moved(self.timeline_row, timeline_rows(review).len(), by);
                (self.diff_call, self.diff_scroll) =
                    (self.timeline_row.and(self.selected_call(pane, review)), 0);
            }
            (Pane::Network, Some(by), _) => {
                self.network_row = moved(self.network_row, review.traffic.len(), by)
            }
            (Pane::Diffs, Some(by), _) => {
                (self.diff_call, self.diff_scroll) = (shown, self.diff_scroll.saturating_add_signed(by))
            }
            (Pane::Diffs, _, Key::Char(key @ ('n' | 'p'))) => {
                let moved = self.diff_place.saturating_add_signed(if key == 'n' { 1 } else { -1 });
                (self.diff_call, self.diff_place) = (shown, chosen(Some(moved), self.places(review).len()));
                self.diff_scroll =
                    self.selected_place(review).map_or(0, |(_, place)| place.line.saturating_sub(2));
            }
            (Pane::Diffs, _, Key::Left) => {
                self.select(self.changed_calls(review).nth(1).map(|call| call.id).or(shown), review)
            }
            (Pane::Diffs, _, Key::Right) => {
                let later =
                    review.calls.values().find(|call| Some(call.id) > shown && !call.writes.is_empty());
                self.select(later.map(|call| call.id).or(shown), review);
            }
            _ => {}
        }
    }

    /// Stacks the three panes, and gives the focused one the most room.
    pub fn draw_all(&mut self, frame: &mut Frame, area: Rect, focus: Option<Pane>, view: View) {
        let height = |pane, rows: usize, share: u16| match focus == Some(pane) {
            true => Constraint::Length(area.height / 2),
            false => {
                Constraint::Length((rows.clamp(1, 100) as u16 + FRAME.1).min((area.height / share).max(3)))
            }
        };
        let heights = [
            height(Pane::Timeline, timeline_rows(view.review).len(), 3),
            Constraint::Fill(1),
            height(Pane::Network, view.review.traffic.len(), 4),
        ];
        for (pane, area) in [Pane::Timeline, Pane::Diffs, Pane::Network]
            .into_iter()
            .zip(Layout::vertical(heights).areas::<3>(area))
        {
            self.draw(frame, area, pane, focus == Some(pane), view);
        }
    }

    pub fn draw(&mut self, frame: &mut Frame, area: Rect, pane: Pane, is_focused: bool, view: View) {
        let (width, height) = (area.width.saturating_sub(FRAME.0), area.height.saturating_sub(FRAME.1));
        if is_focused {
            self.page = height;
        }
        let (title, mut lines, empty) = match pane {
            Pane::Timeline => {
                ("Timeline", self.timeline(width, height.into(), is_focused, view), "No calls yet.")
            }
            Pane::Diffs => ("Diffs", self.diffs(width, height.into(), view), "No files changed yet."),
            Pane::Network => {
                ("Network", self.network(width, height.into(), is_focused, view), "No requests yet.")
            }
        };
        let place = self.selected_place(view.review).filter(|_| is_focused && pane == Pane::Diffs);
        if let Some(line) = place.and_then(|(_, place)| lines.get_mut(place.line + 1)) {
            *line = Line::styled(format!("› {line}"), view.theme.style(Role::Selected));
        }
        if lines.is_empty() {
            lines.push(Line::styled(empty, view.theme.style(Role::Quiet)));
        }
        let block =
            draw::frame_box(title, view.theme.style(if is_focused { Role::Focus } else { Role::Border }));
        match pane {
            Pane::Diffs => self.diff_scroll = draw::boxed(frame, area, block, &lines, self.diff_scroll),
            _ => drop(draw::boxed(frame, area, block, &lines, 0)),
        }
    }

    fn timeline(&self, width: u16, height: usize, is_focused: bool, view: View) -> Lines {
        let (rows, workspace) = (timeline_rows(view.review), view.review.workspace.clone());
        let selected = chosen(self.timeline_row, rows.len());
        let details = match rows.get(selected).filter(|_| is_focused) {
            Some(Row::Call(call)) => {
                let whole = Some(call.title()).filter(|title| title.len() + 16 > usize::from(width));
                whole.into_iter().chain(view.review.details(Some(call))).collect()
            }
            Some(Row::Block(block)) => vec![format!("blocked: {}", block.describe(&workspace))],
            Some(Row::Turn(prompt)) => vec![prompt.to_string()],
            None => Vec::new(),
        };
        let details =
            details.iter().flat_map(|detail| draw::wrap(detail, width, Style::new())).take(height / 2);
        let rule = Line::styled("─".repeat(width.into()), view.theme.style(Role::Border));
        let details: Lines = [rule].into_iter().chain(details).collect();
        let details = if details.len() > 1 { details } else { Vec::new() };
        let line = |index: usize| match rows[index] {
            Row::Turn(prompt) => {
                Line::styled(fit(&format!("› {prompt}"), width.into()), view.theme.style(Role::Key))
            }
            Row::Call(call) => call_line(call, width, view),
            Row::Block(block) => {
                let is_granted = view.now_allows(&block.access);
                let (verdict, role) =
                    if is_granted { ("now allowed", Role::Quiet) } else { ("blocked", Role::Bad) };
                let text = format!("  └ {verdict}: {}", block.access.describe(&workspace));
                Line::styled(fit(&text, width.into()), view.theme.style(role))
            }
        };
        let marked = (is_focused || self.timeline_row.is_some()).then_some(view.theme.style(Role::Selected));
        [window(rows.len(), selected, height.saturating_sub(details.len()), marked, line), details].concat()
    }

    fn network(&self, width: u16, height: usize, is_focused: bool, view: View) -> Lines {
        let rows = &view.review.traffic;
        let line = |index: usize| {
            let (row, times) = &rows[index];
            let is_granted =
                row.action == Action::Deny && view.now_allows(&Access::Connect(row.host.clone()));
            let style = match row.action {
                Action::Deny if !is_granted => view.theme.style(Role::Bad),
                _ if row.call.is_none() || is_granted => view.theme.style(Role::Quiet),
                _ => Style::new(),
            };
            let note = if is_granted { "now allowed" } else { &row.program };
            let text = format!("{:5} {}  ({note})", call_label(row.call), row.describe(*times));
            Line::styled(fit(&text, width.into()), style)
        };
        window(
            rows.len(),
            chosen(self.network_row, rows.len()),
            height,
            is_focused.then_some(view.theme.style(Role::Selected)),
            line,
        )
    }

    /// Newest call first, and only as many as reach the screen.
    fn diffs(&mut self, width: u16, height: usize, view: View) -> Lines {
        let wanted = self.diff_scroll + height;
        let mut lines = Lines::new();
        if self.diffs.len() > MAX_CACHED_CALLS {
            self.diffs.clear();
        }
        for call in self.changed_calls(view.review) {
            if lines.len() >= wanted {
                break;
            }
            let made_for = (call.writes.len(), width);
            let render = || render_diff(call, width, view);
            let rendered = self.diffs.entry(call.id).or_insert_with(render);
            if rendered.made_for != made_for {
                *rendered = render();
            }
            lines.extend((!lines.is_empty()).then(Line::default));
            lines.push(call_line(call, width, view));
            lines.extend(rendered.lines.iter().take(wanted).cloned());
        }
        lines
    }
}

/// The rows that fit in `height`, with `selected` among them.
fn window(
    rows: usize,
    selected: usize,
    height: usize,
    mark: Option<Style>,
    line: impl Fn(usize) -> Line<'static>,
) -> Lines {
    let end = (selected + 1 + height / 3).max(height).min(rows);
    let marked = |index| match mark.filter(|_| index == selected) {
        Some(mark) => Line::styled(line(index).to_string(), mark),
        None => line(index),
    };
    (end.saturating_sub(height)..end).map(marked).collect()
}

fn render_diff(call: &Call, width: u16, view: View) -> RenderedDiff {
    let mut places = Vec::new();
    let (theme, workspace) = (view.theme, view.review.workspace.clone());
    let (changes, counted) = worth_listing(call.changes());
    let mut lines = Lines::new();
    for change in changes.iter().take(MAX_FILES_PER_CALL) {
        let file = FileDiff::new(change, &workspace, view.blobs);
        let mut head = Line::from(span(&file.name, theme.style(Role::Key).underlined()));
        for ((number, sign), role) in
            file.counts().into_iter().zip(['+', '-']).zip([Role::Added, Role::Removed])
        {
            head.extend((number > 0).then(|| span(&format!(" {sign}{number}"), theme.style(role))));
        }
        head.push_span(span(&format!(" {}", file.remark), theme.style(Role::Quiet)));
        let has_parts =
            change.before.blob().is_some() && change.after.blob().is_some() && !file.hunks.is_empty();
        places.extend((!has_parts).then(|| Place {
            path: change.path.clone(),
            hunk: None,
            line: lines.len(),
        }));
        lines.push(head);
        let mut number = 0;
        for line in file.hunks.split_inclusive('\n') {
            if has_parts && line.starts_with("@@") {
                number += 1;
                places.push(Place { path: change.path.clone(), hunk: Some(number), line: lines.len() });
            }
            lines.extend(draw::diff_lines(line, width, theme));
        }
    }
    let more = changes
        .len()
        .checked_sub(MAX_FILES_PER_CALL + 1)
        .map(|more| format!("and {}: chiton diff --call {}", count(more + 1, "more path"), call.id));
    lines.extend(more.into_iter().chain(counted).map(|note| Line::styled(note, theme.style(Role::Quiet))));
    if lines.is_empty() {
        lines.push(Line::styled("no lasting change", theme.style(Role::Quiet)));
    }
    RenderedDiff { made_for: (call.writes.len(), width), lines, places }
}

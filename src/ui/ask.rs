//! The box that shows an ask.

use std::path::Path;
use std::time::{Duration, Instant};

use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::text::Line;

use super::canvas::Canvas;
use super::draw::{self, FRAME, Lines, wrap};
use super::hunks::{self, Manner};
use super::theme::{Role, Theme};
use crate::event::Access;
use crate::gate::{Ask, Detail};

/// A key that was meant for something else must not answer an ask that has only just appeared.
const SETTLING: Duration = Duration::from_millis(500);

/// The ask on show.
pub struct AskBox {
    pub ask: Ask,
    pub scroll: usize,
    /// How many more are waiting behind it.
    pub behind: usize,
    shown: Instant,
    /// Its lines, and the width that they were made for.
    rendered: Option<(u16, Lines)>,
}

impl AskBox {
    pub fn new(ask: Ask) -> Self {
        Self { ask, scroll: 0, behind: 0, shown: Instant::now(), rendered: None }
    }

    pub fn takes_answers(&self) -> bool {
        self.shown.elapsed() >= SETTLING
    }

    fn lines(&mut self, width: u16, workspace: &Path, theme: &Theme) -> &Lines {
        let made_for = width.saturating_sub(FRAME.0);
        self.rendered.take_if(|(old, _)| *old != made_for);
        &self.rendered.get_or_insert_with(|| (made_for, render(&self.ask, made_for, workspace, theme))).1
    }

    /// The rows that the whole box would take.
    pub fn height(&mut self, width: u16, workspace: &Path, theme: &Theme) -> u16 {
        u16::try_from(self.lines(width, workspace, theme).len()).unwrap_or(u16::MAX).saturating_add(FRAME.1)
    }

    /// Call `height` first.
    pub fn draw(&mut self, canvas: &mut Canvas, area: Rect, hints: Line<'static>, theme: &Theme) {
        let Some((_, lines)) = &self.rendered else { return };
        let mut block =
            draw::frame_box("Approval needed", theme.style(Role::Ask)).title_bottom(hints.reset_style());
        let below =
            lines.len().saturating_sub(self.scroll + usize::from(area.height.saturating_sub(FRAME.1)));
        let notes = [(below, "more lines below"), (self.behind, "more waiting")];
        let notes: Vec<_> =
            notes.iter().filter(|(n, _)| *n > 0).map(|(n, what)| format!("{n} {what}")).collect();
        if !notes.is_empty() {
            block = block.title(Line::from(format!(" {} ", notes.join(", "))).right_aligned());
        }
        self.scroll = draw::boxed(canvas, area, block, lines, self.scroll);
    }
}

fn render(ask: &Ask, width: u16, workspace: &Path, theme: &Theme) -> Lines {
    let is_the_command = matches!(&ask.detail, Detail::Command(command) if *command == ask.summary);
    let head = match &ask.access {
        _ if is_the_command => format!("#{} {} wants to run", ask.call, ask.who),
        Access::Tool { .. } => format!("#{} {} wants to use {}", ask.call, ask.who, ask.tool),
        access => format!("#{} {} wants to {}", ask.call, ask.who, access.describe(workspace)),
    };
    let detail = match &ask.detail {
        Detail::None => Lines::new(),
        Detail::Text(text) => wrap(text, width, Style::new()),
        Detail::Command(command) => wrap(
            &format!("$ {command}"),
            width,
            theme.style(if is_the_command { Role::Focus } else { Role::Quiet }),
        ),
        Detail::Diff(text) => {
            let manner = Manner { theme, width, is_split: false, language: None, max_rows: usize::MAX };
            hunks::split(text).flat_map(|hunk| hunks::draw(hunk, manner)).collect()
        }
    };
    let why = wrap(&format!("Why: {}.", ask.reason.trim_end_matches('.')), width, theme.style(Role::Quiet));
    [wrap(&head, width, theme.style(Role::Key)), why, detail].concat()
}

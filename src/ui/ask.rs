//! The box that shows an ask.

use std::path::Path;
use std::time::{Duration, Instant};

use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::text::Line;

use super::canvas::Canvas;
use super::draw::{self, FRAME, Lines, wrap_behind};
use super::hunks::{self, DiffOptions};
use super::keymap::Command;
use super::theme::{Role, Theme};
use crate::approvals::{Answer, Approval, Ask, Detail, FILE_HEADING};
use crate::error::{Error, Result};
use crate::event::Access;
use crate::policy::grants::Term;

/// A key that was meant for something else must not answer an ask that has only just appeared.
const SETTLING: Duration = Duration::from_millis(500);

/// For what is asked, and for why. However long a name is, both stay in sight.
const MAX_HEADING_ROWS: usize = 4;
const MAX_SPACES: usize = 40;

/// The ask on show.
pub struct AskBox {
    pub ask: Ask,
    pub scroll: usize,
    /// How many more are waiting behind it.
    pub behind: usize,
    shown: Instant,
    /// Its lines for the last few widths, the latest last.
    rendered: Vec<(u16, Lines)>,
}

impl AskBox {
    pub fn new(ask: Ask) -> Self {
        Self {
            ask,
            scroll: 0,
            behind: 0,
            shown: Instant::now(),
            rendered: Vec::new(),
        }
    }

    /// Its id, once it has been on show for long enough to be seen.
    pub fn answerable(&self) -> Result<String> {
        if self.shown.elapsed() < SETTLING {
            return Err(Error::new("This ask is new. Read it, then answer."));
        }
        Ok(self.ask.id.clone())
    }

    /// Whether a command that answers has a use with this ask.
    pub fn offers(&self, command: Command) -> bool {
        match command {
            Command::Try => self.ask.can_try,
            Command::AllowPattern => self.ask.offer.is_some(),
            Command::TrustTurn
            | Command::AllowMore
            | Command::AllowForSession
            | Command::DenyWithReason => !self.is_verdict(),
            _ => true,
        }
    }

    /// None if the user is to give a reason first.
    pub fn answer_for(&self, command: Command) -> Result<Option<Answer>> {
        Ok(Some(match command {
            Command::Allow => Answer::Allow(Approval::exactly(Term::Once)),
            Command::AllowForSession => Answer::Allow(Approval::exactly(Term::Session)),
            Command::AllowPattern if self.ask.offer.is_none() => {
                return Err(Error::new("No pattern is on offer for this."));
            }
            Command::AllowPattern => Answer::Allow(Approval {
                pattern: self.ask.offer.clone(),
                term: Term::Session,
            }),
            Command::Try => Answer::Try,
            Command::TrustTurn => Answer::TrustTurn,
            Command::Deny if !self.is_verdict() => Answer::Deny(None),
            _ => return Ok(None),
        }))
    }

    /// What to say while this answer is on its way.
    pub fn notice_for(&self, answer: &Answer) -> Option<String> {
        let is_signed = !self.ask.signers.is_empty() && !matches!(answer, Answer::Deny(_));
        is_signed.then(|| "Your ssh-agent signs the answer. Touch your key if it asks.".into())
    }

    /// After a trial, the same keys keep it or take it back.
    pub fn reworded(&self, mut hints: Vec<(String, &'static str)>) -> Vec<(String, &'static str)> {
        for (_, hint) in hints.iter_mut().filter(|_| self.is_verdict()) {
            *hint = match *hint {
                "allow" => "keep",
                "deny" => "take back",
                other => other,
            };
        }
        hints
    }

    /// Keys that were typed at `typed_at` are handled only now. If the ask was new then, it is new again.
    pub fn note_late_keys(&mut self, typed_at: Instant) {
        if typed_at < self.shown + SETTLING {
            self.shown = Instant::now();
        }
    }

    fn lines(&mut self, width: u16, workspace: &Path, theme: &Theme) -> &Lines {
        let made_for = width.saturating_sub(FRAME.0);
        let known = self.rendered.iter().position(|(old, _)| *old == made_for);
        let entry = match known {
            Some(index) => self.rendered.remove(index),
            None => (made_for, render(&self.ask, made_for, workspace, theme)),
        };
        self.rendered.drain(..self.rendered.len().saturating_sub(1));
        self.rendered.push(entry);
        &self.rendered[self.rendered.len() - 1].1
    }

    pub fn is_verdict(&self) -> bool {
        self.ask.effects.is_some()
    }

    /// The rows that the whole box would take.
    pub fn height(&mut self, width: u16, workspace: &Path, theme: &Theme) -> u16 {
        u16::try_from(self.lines(width, workspace, theme).len())
            .unwrap_or(u16::MAX)
            .saturating_add(FRAME.1)
    }

    /// Call `height` for its width first.
    pub fn draw(&mut self, canvas: &mut Canvas, area: Rect, hints: Line<'static>, theme: &Theme) {
        let Some((_, lines)) = self.rendered.last() else {
            return;
        };
        let title = if self.is_verdict() {
            "Tried: keep it?"
        } else {
            "Approval needed"
        };
        let mut block =
            draw::frame_box(title, theme.style(Role::Ask)).title_bottom(hints.reset_style());
        let below = lines
            .len()
            .saturating_sub(self.scroll + usize::from(area.height.saturating_sub(FRAME.1)));
        let notes = [(below, "more lines below"), (self.behind, "more waiting")];
        let notes: Vec<_> = notes
            .iter()
            .filter(|(n, _)| *n > 0)
            .map(|(n, what)| format!("{n} {what}"))
            .collect();
        if !notes.is_empty() {
            block = block.title(Line::from(format!(" {} ", notes.join(", "))).right_aligned());
        }
        self.scroll = draw::boxed(canvas, area, block, lines, self.scroll);
    }
}

fn heading(ask: &Ask, is_the_command: bool, workspace: &Path) -> String {
    let action = match &ask.access {
        _ if ask.effects.is_some() => {
            return format!(
                "#{} has run on trial: {} {}",
                ask.call, ask.tool, ask.summary
            );
        }
        _ if is_the_command => "run".into(),
        Access::Tool { .. } => format!("use {}", ask.tool),
        // The summary of a patch names all of its files.
        Access::Write { .. } if matches!(&ask.detail, Detail::Diff(text) if text.starts_with(FILE_HEADING)) =>
        {
            format!("write {}", ask.summary)
        }
        access => access.describe(workspace),
    };
    format!("#{} {} wants to {action}", ask.call, ask.asker())
}

fn diff(text: &str, width: u16, theme: &Theme) -> Lines {
    let options = DiffOptions {
        theme,
        width,
        is_split: false,
        language: None,
        max_rows: usize::MAX,
    };
    let all: Vec<&str> = text.split_inclusive('\n').collect();
    let mut lines = Lines::new();
    for file in all.chunk_by(|_, next| !next.starts_with(FILE_HEADING)) {
        let name = file[0].strip_prefix(FILE_HEADING);
        if let Some(name) = name {
            lines.extend(wrap_behind(
                ("── ", "   "),
                name.trim_end(),
                width,
                theme.style(Role::Key),
            ));
        }
        let hunks = file[usize::from(name.is_some())..].concat();
        let rows = hunks::split(&hunks).flat_map(|hunk| hunks::draw(hunk, options));
        lines.extend(rows.map(|(row, _)| row));
    }
    lines
}

/// All that follows the heading and the reason.
fn details(ask: &Ask, is_the_command: bool, width: u16, theme: &Theme) -> Lines {
    let quiet = theme.style(Role::Quiet);
    let mut lines = Lines::new();
    for effect in ask.effects.iter().flatten() {
        lines.extend(wrap_behind(("• ", "  "), effect, width, Style::new()));
    }
    lines.extend(match &ask.detail {
        Detail::None => Lines::new(),
        Detail::Text(text) => block("│ ", text, width, Style::new()),
        Detail::Command(command) if is_the_command => {
            block("$ ", command, width, theme.style(Role::Focus))
        }
        Detail::Command(_) if ask.effects.is_some() => Lines::new(),
        Detail::Command(command) => block("$ ", command, width, quiet),
        Detail::Diff(text) => diff(text, width, theme),
    });
    if let Some(description) = ask.description.as_ref().filter(|_| ask.effects.is_none()) {
        lines.extend(wrap_behind(
            ("The model says: ", "│ "),
            &squeeze(description),
            width,
            quiet,
        ));
    }
    if !ask.signers.is_empty() {
        lines.extend(wrap_behind(
            ("A yes is signed by: ", "  "),
            &ask.signers.join(" or "),
            width,
            quiet,
        ));
    }
    if let Some(offer) = &ask.offer {
        lines.extend(wrap_behind(("Pattern: ", "  "), offer, width, quiet));
    }
    for script in &ask.scripts {
        lines.extend(wrap_behind(
            ("Script ", "  "),
            &format!("{}:", script.name),
            width,
            quiet,
        ));
        lines.extend(block("│ ", &script.text, width, Style::new()));
    }
    lines
}

fn render(ask: &Ask, width: u16, workspace: &Path, theme: &Theme) -> Lines {
    let is_the_command = ask.effects.is_none()
        && matches!(&ask.detail, Detail::Command(command) if *command == ask.summary);
    let head = heading(ask, is_the_command, workspace);
    let why = match ask.effects {
        Some(_) => "The model has not heard the result yet.".into(),
        None => format!("Why: {}.", ask.reason.trim_end_matches('.')),
    };
    let mut lines = Lines::new();
    let mut in_full = Lines::new();
    for (text, role) in [(head, Role::Key), (why, Role::Quiet)] {
        let mut rows = wrap_behind(("", "  "), &squeeze(&text), width, theme.style(role));
        if rows.len() > MAX_HEADING_ROWS {
            in_full.extend(wrap_behind(
                ("In full: ", "  "),
                &text,
                width,
                theme.style(Role::Quiet),
            ));
            let cut = Line::styled("  … (in full below) …", theme.style(Role::Ask));
            rows.splice(MAX_HEADING_ROWS - 2..rows.len() - 1, [cut]);
        }
        lines.extend(rows);
    }
    [lines, details(ask, is_the_command, width, theme), in_full].concat()
}

/// Text of several lines. Each row has a margin, so that none can pass for chiton's own words.
fn block(first_margin: &str, text: &str, width: u16, style: Style) -> Lines {
    let lines: Vec<_> = text.split('\n').collect();
    let mut rows = Lines::new();
    for run in lines.chunk_by(|a, b| a.trim().is_empty() && b.trim().is_empty()) {
        let margin = if rows.is_empty() {
            first_margin
        } else {
            "│ "
        };
        let line = if run.len() > 1 {
            format!("[{} blank lines]", run.len())
        } else {
            squeeze(run[0])
        };
        rows.extend(wrap_behind((margin, "  "), &line, width, style));
    }
    rows
}

/// Counts each long run of spaces, which would push what follows out of sight.
fn squeeze(line: &str) -> String {
    let is_space = |c: &char| c.is_whitespace() && *c != '\n' && *c != '\r';
    let chars: Vec<char> = line.chars().collect();
    let shown = |run: &[char]| match run.len() {
        length if length > MAX_SPACES => format!(" [{length} spaces] "),
        _ => run.iter().collect(),
    };
    chars
        .chunk_by(|a, b| is_space(a) && is_space(b))
        .map(shown)
        .collect()
}

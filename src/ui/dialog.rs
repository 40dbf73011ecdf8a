//! Boxes that lie over a screen, and the line at its foot.

use std::path::Path;

use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::UiConfig;
use super::canvas::Canvas;
use super::draw::{self, FRAME, Lines, fit, span, wrap_behind};
use super::keymap::{Command, KeyContext, key_name};
use super::theme::Role;
use crate::changes::InUse;
use crate::changes::undo::Plan;
use crate::event::text::short_path;
use crate::terminal::Key;
use crate::timeline::Blobs;

pub const WIDTH: u16 = 76;
const MAX_TYPED_BYTES: usize = 2000;

/// Applies a key to a line of text that is typed at its end.
pub fn edit(text: &mut String, key: Key) {
    match key {
        Key::Char(c) if text.len() < MAX_TYPED_BYTES => text.push(c),
        Key::Backspace => drop(text.pop()),
        Key::Control(0x15) => text.clear(),
        Key::Control(0x17) => {
            text.truncate(text.trim_end().rfind([' ', '/']).map_or(0, |end| end + 1));
        }
        _ => {}
    }
}

/// What is searched for.
#[derive(Default)]
pub struct Query {
    pub text: String,
    pub is_being_typed: bool,
}

impl Query {
    pub fn begin(&mut self) {
        *self = Self {
            text: String::new(),
            is_being_typed: true,
        };
    }

    pub fn handle_key(&mut self, key: Key) {
        match key {
            Key::Enter => self.is_being_typed = false,
            Key::Escape | Key::Control(3) => *self = Self::default(),
            key => edit(&mut self.text, key),
        }
    }

    /// Whether each of its words is in `text`, in any case.
    pub fn matches(&self, text: impl FnOnce() -> String) -> bool {
        if self.text.is_empty() {
            return true;
        }
        let text = text().to_lowercase();
        let query = self.text.to_lowercase();
        query.split_whitespace().all(|word| text.contains(word))
    }

    pub fn label(&self) -> Option<String> {
        if self.is_being_typed {
            Some(format!("/{}▏", self.text))
        } else if self.text.is_empty() {
            None
        } else {
            Some(format!("/{}", self.text))
        }
    }
}

/// What to tell the user once `plan` has been carried out.
pub fn done_notice(plan: &Plan, workspace: &Path) -> String {
    match plan.left(workspace) {
        Some(left) => format!("{}: done, but for {left}.", plan.title()),
        None => format!("{}: done.", plan.title()),
    }
}

pub fn inner_width(within: Rect) -> u16 {
    WIDTH.min(within.width).saturating_sub(FRAME.0)
}

/// Returns the scroll that it used.
pub fn show(
    canvas: &mut Canvas,
    within: Rect,
    (title, lines, keys): (&str, Lines, &[(&str, &str)]),
    scroll: usize,
    config: &UiConfig,
) -> usize {
    let area = draw::centered(within, WIDTH, lines.len());
    let mut keys = keys.to_vec();
    if lines.len() + usize::from(FRAME.1) > usize::from(area.height) {
        keys.push(("↑↓", "more"));
    }
    let hints = draw::hints(&keys, inner_width(within), &config.theme);
    let block =
        draw::frame_box(title, config.theme.style(Role::Focus)).title_bottom(hints.reset_style());
    canvas.cursor = None;
    draw::boxed(canvas, area, block, &lines, scroll)
}

/// Text that scrolls: the help, the preview of an undo, or where a file came from.
pub struct Pager {
    title: String,
    /// The keys that the line is about, if any, its text, and its style.
    lines: Vec<(String, String, Option<Role>)>,
    /// What the user may go ahead with.
    plan: Option<Box<Plan>>,
    scroll: usize,
}

pub enum Response {
    Stay(Pager),
    Close,
    GoAhead(Box<Plan>),
    /// End the agent's processes that are writing its files.
    EndWriters(Box<Plan>),
}

impl Pager {
    pub fn help(context: KeyContext, commands: &[Command], config: &UiConfig) -> Self {
        let prefix = key_name(config.keymap.prefix);
        let row = |command: &Command| {
            (
                config.keymap.names(*command).join(" "),
                command.help().into(),
                None,
            )
        };
        let mut lines: Vec<_> = commands
            .iter()
            .map(row)
            .filter(|(keys, ..)| !keys.is_empty())
            .collect();
        if context == KeyContext::AfterPrefix {
            lines.push((prefix.clone(), "send it to the agent".into(), None));
        }
        let title = if context == KeyContext::AfterPrefix {
            format!("Keys, after {prefix}")
        } else {
            "Keys".into()
        };
        Self {
            title,
            lines,
            plan: None,
            scroll: 0,
        }
    }

    pub fn preview(plan: Plan, workspace: &Path, blobs: &Blobs) -> Self {
        let roles = [
            ("conflict", Role::Bad),
            ("in use", Role::Bad),
            ("  | +", Role::Added),
            ("  | -", Role::Removed),
            ("note", Role::Ask),
        ];
        let row = |line: String| {
            let role = roles
                .iter()
                .find(|(start, _)| line.starts_with(start))
                .map(|(_, role)| *role);
            (String::new(), line, role)
        };
        let lines = plan
            .preview(workspace, blobs)
            .into_iter()
            .map(row)
            .collect();
        let can_go_on = if plan.writers.is_empty() {
            plan.conflicts.is_empty()
        } else {
            plan.writers.iter().any(InUse::is_agents)
        };
        Self {
            title: plan.title(),
            lines,
            plan: can_go_on.then(|| Box::new(plan)),
            scroll: 0,
        }
    }

    pub fn why(path: &Path, workspace: &Path, told: Vec<String>) -> Self {
        let row = |line: String| {
            let role = line.starts_with("  after ").then_some(Role::Ask);
            (String::new(), line, role)
        };
        let title = format!("Where {} came from", short_path(path, workspace));
        Self {
            title,
            lines: told.into_iter().map(row).collect(),
            plan: None,
            scroll: 0,
        }
    }

    /// Whether one of the agent's processes is still writing a file that the plan would change.
    fn is_blocked(&self) -> bool {
        self.plan
            .as_ref()
            .is_some_and(|plan| !plan.writers.is_empty())
    }

    pub fn handle_key(mut self, key: Key, config: &UiConfig) -> Response {
        let command = config.keymap.lookup(KeyContext::List, key);
        if let Some(rows) = command.and_then(|command| command.rows(10)) {
            self.scroll = self.scroll.saturating_add_signed(rows);
            return Response::Stay(self);
        }
        let is_blocked = self.is_blocked();
        let Some(plan) = &self.plan else {
            return Response::Close;
        };
        match key {
            Key::Char('e') if is_blocked => Response::EndWriters(plan.clone()),
            Key::Char('y') | Key::Enter if !is_blocked => Response::GoAhead(plan.clone()),
            Key::Escape | Key::Control(3) | Key::Char('n' | 'q') => Response::Close,
            _ => Response::Stay(self),
        }
    }

    pub fn draw(&mut self, canvas: &mut Canvas, within: Rect, config: &UiConfig) {
        let rows = |(keys, text, role): &(String, String, Option<Role>)| {
            if keys.is_empty() {
                let style = role
                    .map(|role| config.theme.style(role))
                    .unwrap_or_default();
                wrap_behind(("", "  "), text, inner_width(within), style)
            } else {
                vec![Line::from(vec![
                    span(&format!("{keys:>12}  "), config.theme.style(Role::Key)),
                    Span::raw(text.clone()),
                ])]
            }
        };
        let holders = self
            .plan
            .iter()
            .flat_map(|plan| &plan.writers)
            .filter_map(|writer| writer.holder.as_ref());
        let keys: &[_] = match &self.plan {
            Some(_) if holders.clone().any(|holder| holder.is_the_agent) => {
                &[("e", "end it, and with it the session"), ("Esc", "cancel")]
            }
            Some(_) if self.is_blocked() => {
                &[("e", "end what the agent started"), ("Esc", "cancel")]
            }
            Some(_) => &[("y", "go ahead"), ("Esc", "cancel")],
            None => &[("Esc", "close")],
        };
        self.scroll = show(
            canvas,
            within,
            (
                &self.title,
                self.lines.iter().flat_map(rows).collect(),
                keys,
            ),
            self.scroll,
            config,
        );
    }
}

/// The keys that may follow the prefix, in the lower right corner.
pub fn prefix_popup(canvas: &mut Canvas, within: Rect, commands: &[Command], config: &UiConfig) {
    const COLUMN: u16 = 18;
    let hints = config.keymap.hints(commands);
    let cell = |(key, hint): &(String, &str)| {
        [
            span(&format!("{key:>3} "), config.theme.style(Role::Key)),
            Span::raw(format!("{hint:14}")),
        ]
    };
    let (left, right) = hints.split_at(hints.len().div_ceil(2));
    let lines: Lines = left
        .iter()
        .enumerate()
        .map(|(row, hint)| {
            [hint]
                .into_iter()
                .chain(right.get(row))
                .flat_map(cell)
                .collect()
        })
        .collect();
    let size = draw::centered(within, 2 * COLUMN + FRAME.0, lines.len());
    let area = Rect {
        x: within.right() - size.width,
        y: within.bottom() - size.height,
        ..size
    };
    draw::boxed(
        canvas,
        area,
        draw::frame_box(
            &key_name(config.keymap.prefix),
            config.theme.style(Role::Focus),
        ),
        &lines,
        0,
    );
}

/// The status line: `state` on the left, and the notice or else the keys on the right. A long notice
/// pushes out all of `state` except its alerts.
pub fn footer(
    canvas: &mut Canvas,
    area: Rect,
    mut state: Line<'static>,
    notice: Option<&str>,
    keys: &[(String, &str)],
    config: &UiConfig,
) {
    let room = |line: &Line| usize::from(area.width).saturating_sub(line.width());
    let right = match notice {
        Some(notice) => {
            if notice.chars().count() + 2 > room(&state) {
                state.spans.retain(|span| span.style != Style::new());
            }
            Line::from(span(
                &format!(" {} ", fit(notice, room(&state).saturating_sub(2))),
                config.theme.style(Role::Key),
            ))
        }
        None => draw::hints(keys, room(&state) as u16, &config.theme),
    };
    state.push_span(" ".repeat(room(&state).saturating_sub(right.width())));
    state.extend(right);
    canvas.put(state.style(config.theme.style(Role::Bar)), area);
}

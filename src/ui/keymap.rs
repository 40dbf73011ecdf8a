//! The keys of the live screen. These tables drive the keys, their hints and the help.

use super::panes::Pane;
use crate::terminal::input::Key;

pub const DEFAULT_PREFIX: u8 = 0x1d;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Command {
    Allow,
    AllowForSession,
    AllowMore,
    Grants,
    Deny,
    DenyWithReason,
    FocusAsk,
    Focus(Pane),
    Undo,
    UndoAfter,
    UndoFile,
    UndoHunk,
    Redo,
    Grant,
    Zoom,
    NextMode,
    ScrollBack,
    Help,
    Quit,
}

pub struct Binding {
    pub key: char,
    pub command: Command,
    pub hint: &'static str,
    pub help: &'static str,
}

const fn bind(key: char, command: Command, hint: &'static str, help: &'static str) -> Binding {
    Binding { key, command, hint, help }
}

pub const AFTER_PREFIX: &[Binding] = &[
    bind('y', Command::Allow, "allow", "allow the waiting ask once"),
    bind('n', Command::Deny, "deny", "deny it"),
    bind('a', Command::FocusAsk, "ask", "open it: read it all, allow its like or for longer, give a reason"),
    bind('d', Command::Focus(Pane::Diffs), "diffs", "diffs, by call"),
    bind('w', Command::Focus(Pane::Network), "network", "network requests"),
    bind('t', Command::Focus(Pane::Timeline), "timeline", "the timeline of calls"),
    bind('u', Command::Undo, "undo", "undo the latest change, after a preview"),
    bind('?', Command::Help, "help", "this help"),
    bind('r', Command::Redo, "redo", "redo"),
    bind('g', Command::Grants, "grants", "list and revoke grants"),
    bind('m', Command::NextMode, "mode", "switch mode: review, auto, strict"),
    bind('[', Command::ScrollBack, "scroll", "scroll back through the agent's output"),
    bind('q', Command::Quit, "quit", "end the agent and leave"),
];

pub const IN_ASK: &[Binding] = &[
    bind('y', Command::Allow, "allow once", ""),
    bind('s', Command::AllowForSession, "for session", ""),
    bind('p', Command::AllowMore, "pattern, always…", ""),
    bind('n', Command::Deny, "deny", ""),
    bind('r', Command::DenyWithReason, "give a reason", ""),
];

pub fn in_pane(pane: Pane) -> &'static [Binding] {
    const ZOOM: Binding = bind('z', Command::Zoom, "zoom", "");
    const UNDO: Binding = bind('u', Command::Undo, "undo call", "");
    const DIFFS: Binding = bind('d', Command::Focus(Pane::Diffs), "diff", "");
    match pane {
        Pane::Diffs => {
            const {
                &[
                    UNDO,
                    bind('f', Command::UndoFile, "file", ""),
                    bind('h', Command::UndoHunk, "hunk", ""),
                    ZOOM,
                ]
            }
        }
        Pane::Network => const { &[bind('g', Command::Grant, "allow host", ""), ZOOM] },
        Pane::Timeline => {
            const {
                &[
                    DIFFS,
                    UNDO,
                    bind('U', Command::UndoAfter, "all after", ""),
                    bind('g', Command::Grant, "allow blocked", ""),
                    ZOOM,
                ]
            }
        }
    }
}

pub fn lookup(bindings: &[Binding], key: Key) -> Option<Command> {
    bindings.iter().find(|binding| Key::Char(binding.key) == key).map(|binding| binding.command)
}

pub fn hints(bindings: &[Binding]) -> Vec<(String, &'static str)> {
    bindings.iter().map(|binding| (binding.key.to_string(), binding.hint)).collect()
}

pub fn prefix_name(prefix: u8) -> String {
    format!("Ctrl+{}", char::from(prefix | 0x40))
}

/// How many rows a key moves by: negative is up.
pub fn movement(key: Key, page: u16) -> Option<isize> {
    let page = usize::from(page.max(1)).cast_signed();
    match key {
        Key::Up | Key::Char('k') => Some(-1),
        Key::Down | Key::Char('j') => Some(1),
        Key::PageUp => Some(-page),
        Key::PageDown | Key::Char(' ') => Some(page),
        Key::Home => Some(-1_000_000),
        Key::End => Some(1_000_000),
        _ => None,
    }
}

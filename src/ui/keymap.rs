//! The one keymap. It drives the keys, the footer, the popup after the prefix, and the help.

use crate::error::{Error, Result};
use crate::event::text::suggestion;
use crate::policy::{PrefixKey, UiSettings};
use crate::terminal::Key;

const DEFAULT_PREFIX: u8 = 0x1d;

macro_rules! commands {
    ($($command:ident $name:literal $keys:literal $hint:literal $help:literal)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Command { $($command),* }

        /// Each one's name in `[ui.keys]`, default keys, hint and help.
        const COMMANDS: &[[&str; 4]] = &[$([$name, $keys, $hint, $help]),*];
    };
}

commands! {
    Allow "allow" "y" "allow" "allow the waiting ask once"
    AllowForSession "allow_for_session" "s" "for session" "allow it for the session"
    AllowMore "allow_more" "p" "pattern, always…" "allow its like, or for longer"
    AllowPattern "allow_pattern" "p" "pattern" "allow the offered pattern for the session"
    Try "try" "T" "try" "run it on trial, see what it did, then keep it or take it back"
    TrustTurn "trust_turn" "A" "trust turn" "allow it, and run the rest of this turn as in auto"
    ReviewTurn "review_turn" "v" "review turn" "show the diffs of the latest turn"
    UndoTurn "undo_turn" "U" "undo turn" "undo the latest turn that changed a file"
    Comment "comment" "c" "comment" "comment on the marked line, for the next prompt"
    Seen "seen" "space" "seen" "mark the file as seen, until it changes again"
    Unfold "unfold" "enter" "open" "go to the marked file, or open the marked folder"
    Edit "edit" "e" "edit" "open the marked line in your editor"
    Deny "deny" "n" "deny" "deny it"
    DenyWithReason "deny_with_reason" "r" "give a reason" "deny it, and tell the agent why"
    Ask "ask" "a" "more" "open the ask, with its wider choices"
    Diffs "diffs" "d" "diffs" "show the diffs"
    Network "network" "w" "network" "show the network"
    Timeline "timeline" "t" "timeline" "show the timeline"
    Undo "undo" "u" "undo" "undo the latest change to source, or the chosen call"
    UndoAfter "undo_after" "U" "undo to here" "undo every call after this one"
    UndoFile "undo_file" "f" "revert file" "revert the marked file"
    UndoHunk "undo_hunk" "h" "hunk" "revert the marked hunk"
    Why "why" "o" "origin" "where the marked file came from, and who has used it"
    Redo "redo" "r" "redo" "put back what the last undo took"
    Grants "grants" "g" "grants" "list and revoke grants"
    Grant "grant" "g" "allow" "allow what was denied, for the session"
    Block "block" "b" "block" "block the host, and close its connections"
    Mode "mode" "m" "mode" "switch mode: review, auto, strict"
    Freeze "freeze" "f" "freeze" "freeze every process, or let them go on"
    Kill "kill" "K" "kill" "kill every process at once"
    Scrollback "scrollback" "[" "scrollback" "scroll back, search and copy"
    Hide "hide" "h" "hide panes" "hide or show the panes"
    Stack "stack" "s" "stack panes" "put the panes below the agent, or beside it"
    Zoom "zoom" "z" "zoom" "give the pane the whole screen"
    NextPane "next_pane" "tab" "next pane" "go to the next pane"
    Open "open" "enter" "open" "open or close the row"
    Search "search" "/" "search" "search"
    Filter "filter" "f" "filter" "only calls that changed files, connected, or failed"
    Scope "scope" "s" "scope" "by call, by turn, or for the whole session"
    Split "split" "v" "split" "side by side, or one below the other"
    Next "next" "n" "next" "the next hunk or match"
    Previous "previous" "N p" "previous" "the one before"
    NextFile "next_file" "]" "next file" "the next file"
    PreviousFile "previous_file" "[" "previous file" "the file before"
    Earlier "earlier" "left" "earlier" "an earlier call or moment"
    Later "later" "right" "later" "a later one"
    Select "select" "v" "select" "start or drop a selection"
    SelectLines "select_lines" "V" "lines" "select whole lines"
    Copy "copy" "y enter" "copy" "copy the selection"
    Left "left" "left h" "" "left"
    Right "right" "right l" "" "right"
    WordLeft "word_left" "b" "" "a word left"
    WordRight "word_right" "w e" "" "a word right"
    LineStart "line_start" "0" "" "the start of the line"
    LineEnd "line_end" "$" "" "the end of the line"
    Play "play" "space" "play" "play or pause"
    Faster "faster" "+ =" "faster" "play faster"
    Slower "slower" "-" "slower" "play slower"
    SkipIdle "skip_idle" "i" "idle" "skip idle time, or play it"
    NextDenial "next_denial" "x" "denial" "jump to the next denial"
    PreviousDenial "previous_denial" "X" "" "jump to the one before"
    Sessions "sessions" "o" "sessions" "pick another session"
    Up "up" "up k" "" "up"
    Down "down" "down j" "" "down"
    PageUp "page_up" "pageup ctrl+b" "" "a page up"
    PageDown "page_down" "pagedown ctrl+f" "" "a page down"
    Top "top" "home <" "" "the start"
    Bottom "bottom" "end > G" "" "the end"
    Detach "detach" "D" "detach" "leave the session running; `chiton attach` comes back"
    Dashboard "dashboard" "o" "sessions" "show every session, and the asks that wait in them"
    Start "start_fork" "c" "new fork" "start an agent in a new fork"
    Merge "merge" "M" "merge" "merge the fork, after a preview"
    Discard "discard" "X" "discard" "delete the fork, after a yes"
    Replay "replay" "R" "replay" "replay the session"
    Help "help" "?" "help" "list the keys"
    Back "back" "esc" "back" "go back"
    Quit "quit" "q" "quit" "leave; after the prefix, end the agent"
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pane {
    Timeline,
    Diffs,
    Network,
}

/// Where a key is pressed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeyContext {
    AfterPrefix,
    Ask,
    Pane(Pane),
    Scrollback,
    Replay,
    Dashboard,
    List,
}

impl KeyContext {
    const ALL: [Self; 9] = [
        Self::Dashboard,
        Self::AfterPrefix,
        Self::Ask,
        Self::Scrollback,
        Self::Replay,
        Self::List,
        Self::Pane(Pane::Timeline),
        Self::Pane(Pane::Diffs),
        Self::Pane(Pane::Network),
    ];

    /// The most useful first.
    pub fn commands(self) -> Vec<Command> {
        use Command::*;
        const MOVES: &[Command] = &[Up, Down, PageUp, PageDown, Top, Bottom];
        const ALL_PANES: &[Command] = &[Search, Zoom, NextPane, Diffs, Network, Timeline, Quit];
        #[rustfmt::skip]
        let groups: &[&[Command]] = match self {
            Self::AfterPrefix => &[&[
                Allow, Deny, Ask, Try, AllowPattern, TrustTurn, Diffs, Network, Timeline, Undo, Help, ReviewTurn,
                UndoTurn, Redo, Grants, Mode, Freeze, Kill, Scrollback, Hide, Stack, Dashboard, Detach, Quit, Back,
            ]],
            Self::Ask => &[&[Allow, Deny, Try, AllowMore, DenyWithReason, AllowForSession, TrustTurn, Back, Help], MOVES],
            Self::Pane(Pane::Timeline) => &[&[Back, Help, Open, Undo, UndoAfter, Grant, Filter], ALL_PANES, MOVES],
            Self::Pane(Pane::Diffs) => &[
                &[
                    Back, Help, Next, Scope, Comment, Seen, Undo, Edit, UndoFile, UndoHunk, Unfold, Earlier, Later, Why,
                    Previous, NextFile, PreviousFile, Split,
                ],
                ALL_PANES,
                MOVES,
            ],
            Self::Pane(Pane::Network) => &[&[Back, Help, Grant, Block, Open], ALL_PANES, MOVES],
            Self::Scrollback => &[
                &[
                    Back, Help, Search, Next, Select, SelectLines, Copy, Previous, Left, Right, WordLeft, WordRight,
                    LineStart, LineEnd, Quit,
                ],
                MOVES,
            ],
            Self::Replay => &[&[
                Help, Quit, Play, Diffs, NextDenial, UndoAfter, Faster, Slower, SkipIdle, Earlier, Later, Network,
                Timeline, Hide, Sessions, PreviousDenial, Up, Down, Top, Bottom,
            ]],
            Self::Dashboard => &[
                &[
                    Open, Allow, Deny, Ask, Diffs, Start, Merge, Discard, Help, Quit, Replay, Freeze, Search, Try,
                    AllowPattern, AllowForSession, TrustTurn, DenyWithReason, Back,
                ],
                MOVES,
            ],
            Self::List => &[&[Open, Search, Quit, Back], MOVES],
        };
        groups.concat()
    }
}

impl Command {
    /// How many rows it moves by: negative is up.
    pub fn rows(self, page: u16) -> Option<isize> {
        let page = usize::from(page.max(1)).cast_signed();
        let moves = [
            (Self::Up, -1),
            (Self::Down, 1),
            (Self::PageUp, -page),
            (Self::PageDown, page),
            (Self::Top, -1 << 30),
            (Self::Bottom, 1 << 30),
        ];
        moves
            .into_iter()
            .find(|(command, _)| *command == self)
            .map(|(_, rows)| rows)
    }

    pub fn help(self) -> &'static str {
        COMMANDS[self as usize][3]
    }
}

#[rustfmt::skip]
const NAMED_KEYS: [(&str, &str, Key); 13] = [
    ("enter", "Enter", Key::Enter), ("esc", "Esc", Key::Escape), ("tab", "Tab", Key::Tab),
    ("space", "Space", Key::Char(' ')), ("backspace", "Backspace", Key::Backspace),
    ("up", "↑", Key::Up), ("down", "↓", Key::Down), ("left", "←", Key::Left), ("right", "→", Key::Right),
    ("pageup", "PgUp", Key::PageUp), ("pagedown", "PgDn", Key::PageDown), ("home", "Home", Key::Home), ("end", "End", Key::End),
];

fn parse_key(word: &str) -> Option<Key> {
    let lower = word.to_lowercase();
    let named = NAMED_KEYS
        .iter()
        .find(|(name, ..)| *name == lower)
        .map(|(.., key)| *key);
    let control = || {
        PrefixKey::try_from(lower.clone())
            .ok()
            .map(|key| Key::Control(key.0))
    };
    named.or_else(control).or(word.parse().ok().map(Key::Char))
}

pub fn key_name(key: Key) -> String {
    match (NAMED_KEYS.iter().find(|(.., named)| *named == key), key) {
        (Some((_, shown, _)), _) => (*shown).into(),
        (_, Key::Control(byte)) => format!("Ctrl+{}", char::from(byte | 0x40)),
        (_, Key::Char(c)) => c.into(),
        _ => String::new(),
    }
}

pub struct Keymap {
    pub prefix: Key,
    /// By command.
    keys: Vec<Vec<Key>>,
}

impl Keymap {
    pub fn new(settings: &UiSettings) -> Result<Self> {
        let names = || COMMANDS.iter().map(|[name, ..]| *name);
        if let Some(name) = settings
            .keys
            .keys()
            .find(|name| !names().any(|known| known == *name))
        {
            let hint = suggestion(name, names()).map(|known| format!("did you mean `{known}`?"));
            let all = || {
                format!(
                    "the commands are {}",
                    names().collect::<Vec<_>>().join(", ")
                )
            };
            return Err(Error::new(format!("ui.keys: there is no command `{name}`"))
                .hint(hint.unwrap_or_else(all)));
        }
        let keys_of = |[name, default, ..]: &[&str; 4]| {
            let words = settings
                .keys
                .get(*name)
                .map_or(*default, String::as_str)
                .split_whitespace();
            let bad = |word| {
                Error::new(format!("ui.keys.{name}: `{word}` is no key"))
                    .hint("write a character, ctrl+x, or a name such as enter or pagedown")
            };
            words
                .map(|word| parse_key(word).ok_or_else(|| bad(word)))
                .collect()
        };
        let prefix = Key::Control(settings.prefix.map_or(DEFAULT_PREFIX, |key| key.0));
        let mut keymap = Self {
            prefix,
            keys: COMMANDS.iter().map(keys_of).collect::<Result<_>>()?,
        };
        keymap.give_way(settings);
        keymap.check()?;
        Ok(keymap)
    }

    /// A config that was written before a command existed may have given its key to another.
    fn give_way(&mut self, settings: &UiSettings) {
        use Command::*;
        const LATER: [Command; 15] = [
            Detach,
            Dashboard,
            Start,
            Merge,
            Discard,
            Replay,
            AllowPattern,
            Try,
            TrustTurn,
            ReviewTurn,
            UndoTurn,
            Comment,
            Seen,
            Edit,
            Unfold,
        ];
        let is_set = |command: &Command| settings.keys.contains_key(COMMANDS[*command as usize][0]);
        for commands in KeyContext::ALL.map(KeyContext::commands) {
            let set = commands.iter().filter(|command| is_set(command));
            let taken: Vec<Key> = set
                .flat_map(|command| self.keys[*command as usize].clone())
                .collect();
            for command in LATER
                .iter()
                .filter(|later| commands.contains(later) && !is_set(later))
            {
                self.keys[*command as usize].retain(|key| !taken.contains(key));
            }
        }
    }

    fn check(&self) -> Result<()> {
        // On the dashboard, which came later, the first of two commands gets a key.
        let checked = KeyContext::ALL
            .into_iter()
            .filter(|context| *context != KeyContext::Dashboard);
        for (context, command) in checked.flat_map(|context| {
            context
                .commands()
                .into_iter()
                .map(move |command| (context, command))
        }) {
            for key in &self.keys[command as usize] {
                if let Some(other) = self.lookup(context, *key).filter(|other| *other != command) {
                    let [one, other] =
                        [other, command].map(|command| COMMANDS[command as usize][0]);
                    return Err(Error::new(format!(
                        "ui.keys: `{}` would be both {one} and {other}",
                        key_name(*key)
                    ))
                    .hint("give one of them another key"));
                }
            }
        }
        Ok(())
    }

    pub fn lookup(&self, context: KeyContext, key: Key) -> Option<Command> {
        context
            .commands()
            .into_iter()
            .find(|command| self.keys[*command as usize].contains(&key))
    }

    pub fn names(&self, command: Command) -> Vec<String> {
        self.keys[command as usize]
            .iter()
            .copied()
            .map(key_name)
            .collect()
    }

    /// The first key and the hint of each command that has both.
    pub fn hints(&self, commands: &[Command]) -> Vec<(String, &'static str)> {
        let hint = |command: &Command| {
            Some((
                self.names(*command).into_iter().next()?,
                COMMANDS[*command as usize][2],
            ))
        };
        commands
            .iter()
            .filter_map(hint)
            .filter(|(_, hint)| !hint.is_empty())
            .collect()
    }

    /// The same, for keys that follow the prefix.
    pub fn prefixed_hints(&self, commands: &[Command]) -> Vec<(String, &'static str)> {
        let mut hints = self.hints(commands);
        for (key, _) in hints.iter_mut().take(1) {
            *key = format!("{} {key}", key_name(self.prefix));
        }
        hints
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_manual_names_every_command() {
        let manual = include_str!("../../docs/screen.md");
        for [name, ..] in super::COMMANDS {
            assert!(manual.contains(&format!("`{name}`")), "{name}");
        }
    }
}

//! Turns the agent's output into a grid of cells, and answers its queries. None of its bytes reach
//! the user's terminal.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use alacritty_terminal::event::{Event, EventListener, WindowSize};
use alacritty_terminal::grid::Dimensions;
use alacritty_terminal::index::{Column, Line, Point};
use alacritty_terminal::term::{Config, Osc52, Term, TermMode};
use alacritty_terminal::vte::ansi::Processor;

use super::Size;
use super::escapes::{EscapeSplitter, Piece};
use super::history::{self, History};
use super::modes::{FlagStack, Modes, Outer};
use super::picture::{Cursor, Picture, Row};
use super::report::{self, Report};
use crate::sync::lock;

/// How long a synchronized update may keep the old picture on show.
const LONGEST_UPDATE: Duration = Duration::from_secs(1);

const FULL_RESET: &[u8] = b"\x1bc";

/// What the grid has reported since it was last asked.
#[derive(Default, Clone)]
pub(super) struct Events(Arc<Mutex<Vec<Event>>>);

impl EventListener for Events {
    fn send_event(&self, event: Event) {
        if !matches!(event, Event::MouseCursorDirty | Event::CursorBlinkingChange) {
            lock(&self.0).push(event);
        }
    }
}

impl Dimensions for Size {
    fn total_lines(&self) -> usize {
        self.screen_lines()
    }

    fn screen_lines(&self) -> usize {
        self.rows.into()
    }

    fn columns(&self) -> usize {
        self.columns.into()
    }
}

/// What the agent wants of the user's desktop. Only the latest of each counts.
#[derive(Default)]
pub struct Wishes {
    pub bell: bool,
    pub copy: Option<String>,
}

/// A control sequence: `ESC [`, an optional private marker, numbers, an optional intermediate byte,
/// and a final byte.
struct Csi<'a> {
    marker: Option<u8>,
    intermediate: Option<u8>,
    final_byte: u8,
    /// All between `ESC [` and the final byte.
    inner: &'a [u8],
}

impl<'a> Csi<'a> {
    fn parse(sequence: &'a [u8]) -> Option<Self> {
        let (final_byte, inner) = sequence.get(2..)?.split_last()?;
        Some(Self {
            marker: inner.first().copied().filter(|byte| b"<=>?".contains(byte)),
            intermediate: inner.last().copied().filter(|byte| *byte < b'0'),
            final_byte: *final_byte,
            inner,
        })
    }

    /// One that is left out counts as 0.
    fn numbers(&self) -> impl Iterator<Item = u16> {
        self.inner.split(|byte| *byte == b';').map(|field| {
            let digits = field.iter().filter(|byte| byte.is_ascii_digit());
            digits.fold(0_u16, |sum, digit| {
                sum.saturating_mul(10).saturating_add((digit - b'0').into())
            })
        })
    }
}

pub struct Emulator {
    pub(super) term: Term<Events>,
    splitter: EscapeSplitter,
    parser: Processor,
    events: Events,
    replies: String,
    /// The keyboard flags of the main screen, and of the alternate one.
    kitty: [FlagStack; 2],
    other_keys: u16,
    cursor_shape: u16,
    /// During a synchronized update, the picture from before it, and the deadline for showing that.
    frozen: Option<(Picture, Instant)>,
    history: History,
    /// Set if the selection only marks a search's match. The next move then drops it.
    pub(super) has_match: bool,
    pub outer: Outer,
    pub title: String,
    pub wishes: Wishes,
    /// What the agent last said that it is doing.
    pub report: Option<Report>,
}

impl Emulator {
    pub fn new(size: Size, outer: Outer) -> Self {
        let config = Config {
            scrolling_history: history::CAPACITY,
            osc52: Osc52::OnlyCopy,
            ..Config::default()
        };
        let events = Events::default();
        let term = Term::new(config, &size, events.clone());
        Self {
            term,
            splitter: EscapeSplitter::default(),
            parser: Processor::new(),
            events,
            replies: String::new(),
            kitty: [FlagStack::default(), FlagStack::default()],
            other_keys: 0,
            cursor_shape: 0,
            frozen: None,
            history: History::default(),
            has_match: false,
            outer,
            title: String::new(),
            wishes: Wishes::default(),
            report: None,
        }
    }

    /// Returns the answers to any queries in `output`.
    pub fn feed(&mut self, output: &[u8]) -> String {
        let mut splitter = std::mem::take(&mut self.splitter);
        splitter.feed(output, |piece| match piece {
            Piece::Plain(FULL_RESET) => self.reset(),
            Piece::Plain(bytes) => self.pass(bytes),
            Piece::Csi(sequence) => self.handle_csi(sequence),
            Piece::Osc(sequence) => self.handle_osc(sequence),
        });
        self.splitter = splitter;
        self.handle_events();
        std::mem::take(&mut self.replies)
    }

    fn reset(&mut self) {
        self.kitty = [FlagStack::default(), FlagStack::default()];
        self.other_keys = 0;
        self.cursor_shape = 0;
        self.report = None;
        self.frozen = None;
        self.around_history(|emulator| emulator.pass(FULL_RESET));
    }

    /// Hands bytes to the grid.
    fn pass(&mut self, bytes: &[u8]) {
        self.parser.advance(&mut self.term, bytes);
    }

    /// Adds an answer of chiton's own, after those that the grid has given so far.
    fn reply(&mut self, answer: &str) {
        self.handle_events();
        self.replies += answer;
    }

    fn handle_events(&mut self) {
        let Size {
            columns: num_cols,
            rows: num_lines,
        } = self.size();
        let (cell_width, cell_height) = self.outer.cell;
        // The grid multiplies these to answer, and would overflow.
        let pixels_fit = num_cols.checked_mul(cell_width).is_some()
            && num_lines.checked_mul(cell_height).is_some();
        for event in std::mem::take(&mut *lock(&self.events.0)) {
            match event {
                Event::PtyWrite(text) => self.replies += &text,
                Event::ColorRequest(index, answer) => {
                    self.replies += &answer(self.outer.colour(index));
                }
                Event::TextAreaSizeRequest(answer) if pixels_fit => {
                    self.replies += &answer(WindowSize {
                        num_lines,
                        num_cols,
                        cell_width,
                        cell_height,
                    });
                }
                Event::ClipboardStore(_, text) => self.wishes.copy = Some(text),
                Event::Bell => self.wishes.bell = true,
                Event::Title(title) => self.title = title,
                Event::ResetTitle => self.title.clear(),
                _ => {}
            }
        }
    }

    /// Takes note of a report, turns a desktop notification into a bell, and passes the rest on.
    fn handle_osc(&mut self, sequence: &[u8]) {
        if let Some(body) = sequence.strip_prefix(report::START) {
            if body.starts_with(b"?") {
                self.reply(report::SUPPORTED);
            }
            let body = String::from_utf8_lossy(body);
            self.report = Report::after(self.report, body.trim_end_matches(['\x07', '\x1b', '\\']));
            return;
        }
        let notification = sequence
            .strip_prefix(b"\x1b]9;")
            .or_else(|| sequence.strip_prefix(b"\x1b]777;"));
        match notification {
            // This one only reports progress.
            Some([b'4', b';', ..]) => {}
            Some(_) => self.wishes.bell = true,
            None => self.pass(sequence),
        }
    }

    /// Handles the sequences that the grid does not know or gets wrong, and passes the rest on.
    fn handle_csi(&mut self, sequence: &[u8]) {
        let Some(csi) = Csi::parse(sequence) else {
            return;
        };
        // Colours are most of the traffic, so their numbers are not parsed twice.
        if csi.final_byte == b'm' && !matches!(csi.marker, Some(b'>' | b'?')) {
            return self.pass(sequence);
        }
        let first = csi.numbers().next().unwrap_or(0);
        let second = csi.numbers().nth(1).unwrap_or(0);
        match (csi.marker, csi.intermediate, csi.final_byte) {
            (Some(b'?'), None, b'h' | b'l') => {
                for mode in csi.numbers() {
                    self.set_mode(mode, csi.final_byte == b'h');
                }
            }
            // The kitty keyboard protocol.
            (Some(b'?'), None, b'u') => self.reply(&format!("\x1b[?{}u", self.modes().kitty)),
            (Some(marker), None, b'u') => {
                self.kitty[usize::from(self.is_alternate())].apply(marker, first, second);
            }
            // xterm's `modifyOtherKeys`.
            (Some(b'>'), None, b'm' | b'n') if first == 4 || first == 0 => {
                self.other_keys = second.min(2);
            }
            (Some(b'?'), None, b'm') if first == 4 => {
                self.reply(&format!("\x1b[>4;{}m", self.other_keys));
            }
            // Queries for the terminal's name, its features, and the size of a cell.
            (Some(b'>'), None, b'q') => self.reply(concat!(
                "\x1bP>|chiton ",
                env!("CARGO_PKG_VERSION"),
                "\x1b\\"
            )),
            (None, None, b'c') if first == 0 => self.reply("\x1b[?62;22;52c"),
            (None, None, b't') if first == 16 => self.reply(&format!(
                "\x1b[6;{};{}t",
                self.outer.cell.1, self.outer.cell.0
            )),
            (None, Some(b' '), b'q') if first <= 6 => self.cursor_shape = first,
            // Clears the scrollback.
            (None, None, b'J') if first == 3 => {
                self.around_history(|emulator| emulator.pass(sequence));
            }
            // Clears the screen above the cursor. The grid wrongly spares the top row when the
            // cursor is just below it.
            (None, None, b'J') if first == 1 && self.term.grid().cursor.point.line == 1 => {
                self.term.grid_mut().reset_region(..Line(1));
                self.pass(sequence);
            }
            // Repeats a character. The count is capped, so that a few bytes cannot cause a great
            // deal of work.
            (None, None, b'b') => {
                self.pass(format!("\x1b[{}b", first.min(self.size().columns)).as_bytes());
            }
            _ => self.pass(sequence),
        }
    }

    fn set_mode(&mut self, mode: u16, is_on: bool) {
        let code =
            |mode: u16| format!("\x1b[?{mode}{}", if is_on { 'h' } else { 'l' }).into_bytes();
        match mode {
            // Synchronized updates.
            2026 if !is_on => self.frozen = None,
            2026 if self.update_deadline().is_none() => {
                self.frozen = Some((self.picture(), Instant::now() + LONGEST_UPDATE));
            }
            2026 => {}
            // The alternate screen. The grid knows only the last of these.
            47 | 1047 | 1049 => self.around_history(|emulator| emulator.pass(&code(1049))),
            _ => self.pass(&code(mode)),
        }
    }

    /// Runs a step that clears, swaps or reflows the scrollback, after collecting its new lines for
    /// the recording.
    fn around_history(&mut self, step: impl FnOnce(&mut Self)) {
        self.history.collect(&mut self.term);
        step(self);
        self.history.mark_seen(&self.term);
    }

    /// The lines that have left the top of the screen since this was last called.
    pub fn take_scrolled(&mut self) -> Vec<Row> {
        self.history.collect(&mut self.term);
        self.history.take()
    }

    /// If a synchronized update is under way, the time at which it is shown even if it is
    /// unfinished.
    pub fn update_deadline(&self) -> Option<Instant> {
        self.frozen
            .as_ref()
            .map(|(_, deadline)| *deadline)
            .filter(|deadline| *deadline > Instant::now())
    }

    pub fn end_update(&mut self) {
        self.frozen = None;
    }

    pub fn resize(&mut self, size: Size) {
        self.frozen = None;
        self.around_history(|emulator| emulator.term.resize(size));
    }

    pub fn size(&self) -> Size {
        Size {
            columns: self.term.columns() as u16,
            rows: self.term.screen_lines() as u16,
        }
    }

    fn is_alternate(&self) -> bool {
        self.term.mode().contains(TermMode::ALT_SCREEN)
    }

    pub fn modes(&self) -> Modes {
        let Self {
            other_keys,
            cursor_shape,
            ..
        } = *self;
        Modes {
            term: *self.term.mode(),
            kitty: self.kitty[usize::from(self.is_alternate())].current,
            other_keys,
            cursor_shape,
        }
    }

    /// The screen, as the agent last meant it to be seen.
    pub fn picture(&self) -> Picture {
        match &self.frozen {
            Some((picture, _)) if self.update_deadline().is_some() => picture.clone(),
            _ => self.picture_from(0, self.agent_cursor(), |_| false),
        }
    }

    /// Where the agent's cursor is, and whether it is shown.
    pub(super) fn agent_cursor(&self) -> (Point, bool) {
        (
            self.term.grid().cursor.point,
            self.term.mode().contains(TermMode::SHOW_CURSOR),
        )
    }

    pub(super) fn cursor_in_view(&self, offset: i32, (cursor, shown): (Point, bool)) -> Cursor {
        let row = u16::try_from(cursor.line.0 + offset)
            .ok()
            .filter(|row| *row < self.size().rows);
        Cursor {
            column: cursor.column.0 as u16,
            row: row.unwrap_or(0),
            shown: shown && row.is_some(),
        }
    }

    /// The screen that starts `offset` lines up in the scrollback.
    pub(super) fn picture_from(
        &self,
        offset: i32,
        cursor: (Point, bool),
        is_marked: impl Fn(Point) -> bool,
    ) -> Picture {
        let size = self.size();
        let grid = self.term.grid();
        let row = |line: Line| {
            Row::of(&grid[line][..], |column| {
                is_marked(Point::new(line, Column(column)))
            })
        };
        Picture {
            size,
            rows: (0..size.rows.into())
                .map(|line: i32| row(Line(line - offset)))
                .collect(),
            cursor: self.cursor_in_view(offset, cursor),
        }
    }

    /// The screen and the last `history` lines above it, without the blank ones at either end.
    pub fn last_rows(&self, history: i32) -> Vec<Row> {
        let lines = self.term.topmost_line().0.max(-history)..=self.term.bottommost_line().0;
        let rows = lines.map(|line| Row::of(&self.term.grid()[Line(line)][..], |_| false));
        let mut rows: Vec<_> = rows.skip_while(|row| row.0.is_empty()).collect();
        while rows.last().is_some_and(|row| row.0.is_empty()) {
            rows.pop();
        }
        rows
    }
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    pub fn emulator(columns: u16, rows: u16) -> Emulator {
        Emulator::new(Size::new(columns, rows), Outer::default())
    }

    fn texts(rows: &[Row]) -> Vec<String> {
        rows.iter().map(Row::text).collect()
    }

    /// Noise that is rich in control sequences.
    pub fn output() -> impl Strategy<Value = Vec<u8>> {
        let number = || {
            select(
                &[
                    "",
                    "0",
                    "1",
                    "2",
                    "3",
                    "4",
                    "5",
                    "7",
                    "38;5;9",
                    "48;2;1;2;3",
                    "4:3",
                    "47",
                    "1049",
                    "2026",
                    "99999",
                ][..],
            )
        };
        let csi = (
            select(&["", "", "", "?", ">", "<", "="][..]),
            number(),
            number(),
            select(&b"@ABCDEGHIJKLMPSTXZbdghhllmmmnrsu"[..]),
        );
        let fixed = [
            "日",
            "e\u{301}",
            "❤\u{fe0f}",
            "\u{202e}",
            "\u{17d8}",
            "text ",
            "\r\n",
            "\t",
            "\x08",
            "\x1bM",
            "\x1b7",
            "\x1b8",
            "\x1b(0",
            "\x1b#8",
            "\x1bc",
            "\x1b]8;;https://a.test\x07",
            "\x1b]8;;\x1b\\",
            "\x1b]4;999;?\x07",
            "\x1bPq",
        ];
        let piece = prop_oneof![
            4 => csi.prop_map(|(marker, a, b, last)| format!("\x1b[{marker}{a};{b}{}", char::from(last)).replace(";;", "").into_bytes()),
            6 => select(fixed.to_vec()).prop_map(|text| text.as_bytes().to_vec()),
            1 => prop::collection::vec(any::<u8>(), 1..6),
        ];
        prop::collection::vec(piece, 1..80).prop_map(|pieces| pieces.concat())
    }

    #[test]
    fn queries_are_answered_in_order_and_the_clipboard_is_never_read() {
        let mut emulator = emulator(80, 24);
        emulator.outer.learn("\x1b]11;rgb:fdfd/f6f6/e3e3\x1b\\");
        for (query, answer) in [
            (
                "ab\x1b[6n\x1b[>0q\x1b[5n",
                "\x1b[1;3R\x1bP>|chiton 0.1.0\x1b\\\x1b[0n"
                    .replace("0.1.0", env!("CARGO_PKG_VERSION"))
                    .as_str(),
            ),
            (
                "\x1b]11;?\x1b\\\x1b[c",
                "\x1b]11;rgb:fdfd/f6f6/e3e3\x1b\\\x1b[?62;22;52c",
            ),
            ("\x1b]4;196;?\x07", "\x1b]4;196;rgb:ffff/0000/0000\x07"),
            (
                "\x1b[?2026$p\x1b[?2004h\x1b[?2004$p",
                "\x1b[?2026;2$y\x1b[?2004;1$y",
            ),
            (
                "\x1b[>1u\x1b[>5u\x1b[=2;2u\x1b[?u\x1b[?1049h\x1b[?u\x1b[?1049l\x1b[<u\x1b[?u\x1b[<9u\x1b[?u",
                "\x1b[?7u\x1b[?0u\x1b[?1u\x1b[?0u",
            ),
            ("\x1b[>4;2m\x1b[?4m\x1b[>4m\x1b[?4m", "\x1b[>4;2m\x1b[>4;0m"),
            ("\x1b]52;c;?\x07\x1b]2;typed\x07\x1b[21t", ""),
        ] {
            let answers: String = query
                .as_bytes()
                .chunks(1)
                .map(|byte| emulator.feed(byte))
                .collect();
            assert_eq!(answers, answer, "{query:?}");
        }
    }

    #[test]
    fn a_view_is_renewed_by_the_rows_that_changed_and_the_cursors() {
        let mut emulator = emulator(10, 6);
        let mut view = emulator.view();
        for (output, rows) in [
            ("", None),
            ("a", Some(0..1)),
            ("\x1b[3Hb\x1b[5H", Some(2..5)),
            ("\x1b[?2026h\x1b[2Hc", None),
            ("\x1b[?2026l", Some(1..2)),
            ("\x1b[6H\n", Some(0..6)),
        ] {
            let old = view.clone();
            emulator.feed(output.as_bytes());
            assert_eq!(emulator.renew(&mut view), rows, "{output:?}");
            assert_eq!(view, if rows.is_some() { emulator.view() } else { old });
        }
    }

    #[test]
    fn half_an_update_is_never_shown() {
        let mut emulator = emulator(10, 1);
        emulator.feed(b"\x1b[?2026hone\x1b[?2026l\x1b[?2026h\r\x1b[Kt");
        assert_eq!(texts(&emulator.picture().rows), ["one"]);
        emulator.feed(b"wo\x1b[?2026l");
        assert_eq!(texts(&emulator.picture().rows), ["two"]);
    }

    #[test]
    fn what_is_endless_is_dropped_and_the_rest_goes_on() {
        let mut emulator = emulator(10, 1);
        let endless = [
            "\x1b]2;",
            &"a".repeat(5000),
            "\x07\x1b[",
            &"1;".repeat(500),
            "m",
            &"\x1b[>1u".repeat(5000),
            "ok",
        ];
        emulator.feed(endless.concat().as_bytes());
        assert_eq!(
            (emulator.title.as_str(), &emulator.picture().rows[0].0[..]),
            (
                "",
                &[("ok".into(), crate::terminal::picture::Look::default())][..]
            )
        );
    }

    #[test]
    fn lines_that_scroll_off_are_handed_over_once() {
        let mut emulator = emulator(10, 2);
        let mut scrolled = |output: &str| {
            emulator.feed(output.as_bytes());
            texts(&emulator.take_scrolled())
        };
        assert_eq!(scrolled("a\r\nb\r\nc\r\nd\x1b[?1049h"), ["a", "b"]);
        assert_eq!(scrolled("x\r\ny\r\nz\r\n\x1b[?1049l"), [""; 0]);
        // An agent that draws its whole history again.
        assert_eq!(scrolled("\x1b[H\x1b[J\x1b[3Ja\r\nb\r\nC\r\nd\r\ne"), ["C"]);
        for round in 0..30 {
            assert_eq!(scrolled(&format!("\r\n{round}").repeat(500)).len(), 500);
        }
    }
}

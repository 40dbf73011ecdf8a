//! Splits what the user's terminal sends into keys, pastes and mouse reports.
//!
//! Each keeps its bytes, so that the agent receives what it would have without chiton.

use alacritty_terminal::term::TermMode;

const PASTE_START: &[u8] = b"\x1b[200~";
const PASTE_END: &[u8] = b"\x1b[201~";
const MAX_SEQUENCE: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Key {
    Char(char),
    /// A control byte with no name of its own here.
    Control(u8),
    Enter,
    Escape,
    Backspace,
    Tab,
    Up,
    Down,
    Left,
    Right,
    PageUp,
    PageDown,
    Home,
    End,
    Other,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Input {
    Key(Key, Vec<u8>),
    PasteStart,
    /// A piece of a paste, which may be of any length.
    Pasted(Vec<u8>),
    PasteEnd,
    /// Columns and rows count from 0.
    Mouse {
        button: u16,
        column: u16,
        row: u16,
        released: bool,
    },
    Focus(bool),
}

impl Input {
    /// The bytes for an agent whose terminal is in `mode`.
    pub fn encode(self, mode: TermMode) -> Vec<u8> {
        let only_in = |needed: TermMode, bytes: &[u8]| {
            if mode.intersects(needed) { bytes.to_vec() } else { Vec::new() }
        };
        match self {
            Self::Key(_, bytes) => match bytes[..] {
                [0x1b, b'[', last @ (b'A'..=b'D' | b'F' | b'H')] if mode.contains(TermMode::APP_CURSOR) => {
                    vec![0x1b, b'O', last]
                }
                _ => bytes,
            },
            Self::Pasted(bytes) => bytes,
            Self::PasteStart => only_in(TermMode::BRACKETED_PASTE, PASTE_START),
            Self::PasteEnd => only_in(TermMode::BRACKETED_PASTE, PASTE_END),
            Self::Focus(gained) => {
                only_in(TermMode::FOCUS_IN_OUT, if gained { b"\x1b[I" } else { b"\x1b[O" })
            }
            Self::Mouse { button, column, row, released } if mode.contains(TermMode::SGR_MOUSE) => {
                let last = if released { 'm' } else { 'M' };
                only_in(
                    TermMode::MOUSE_MODE,
                    format!("\x1b[<{button};{};{}{last}", column + 1, row + 1).as_bytes(),
                )
            }
            Self::Mouse { button, column, row, released } => {
                let numbers =
                    [if released { 3 } else { button }, column + 1, row + 1].map(|n| n.min(223) as u8 + 32);
                only_in(TermMode::MOUSE_MODE, &[b"\x1b[M", &numbers[..]].concat())
            }
        }
    }
}

#[derive(Default)]
pub struct Splitter {
    held: Vec<u8>,
    in_paste: bool,
}

impl Splitter {
    /// Whether bytes are held that may be the start of a sequence, or a lone Esc.
    pub fn is_waiting(&self) -> bool {
        !self.held.is_empty() && !self.in_paste
    }

    /// Nothing more came, so what is held stands for itself.
    pub fn give_up(&mut self) -> Option<Input> {
        let key = if self.held == b"\x1b" { Key::Escape } else { Key::Other };
        self.is_waiting().then(|| Input::Key(key, std::mem::take(&mut self.held)))
    }

    pub fn feed(&mut self, bytes: &[u8]) -> Vec<Input> {
        let all = [&std::mem::take(&mut self.held), bytes].concat();
        let mut rest = &all[..];
        let mut inputs = Vec::new();
        while let Some((input, length)) = if self.in_paste { in_paste(rest) } else { next(rest) } {
            self.in_paste = matches!(input, Input::PasteStart | Input::Pasted(_));
            inputs.push(input);
            rest = &rest[length..];
        }
        self.held = rest.to_vec();
        inputs
    }
}

fn in_paste(bytes: &[u8]) -> Option<(Input, usize)> {
    if bytes.starts_with(PASTE_END) {
        return Some((Input::PasteEnd, PASTE_END.len()));
    }
    let may_be_end = |at: &usize| bytes[*at..].starts_with(PASTE_END) || PASTE_END.starts_with(&bytes[*at..]);
    let length = (0..=bytes.len()).find(may_be_end).filter(|length| *length > 0)?;
    Some((Input::Pasted(bytes[..length].to_vec()), length))
}

/// The first input and its length. None if it is incomplete.
fn next(bytes: &[u8]) -> Option<(Input, usize)> {
    let (key, length) = match *bytes {
        [] | [0x1b] | [0x1b, b'O'] => return None,
        [0x1b, b'[', ..] => return control_sequence(bytes),
        [0x1b, b'O', last, ..] => (named_key(&[last]), 3),
        [0x1b, b' '..=0x7f | b'\r', ..] => (Key::Other, 2),
        [0x1b, ..] => (Key::Escape, 1),
        [b'\r' | b'\n', ..] => (Key::Enter, 1),
        [b'\t', ..] => (Key::Tab, 1),
        [0x7f | 0x08, ..] => (Key::Backspace, 1),
        [byte @ ..b' ', ..] => (Key::Control(byte), 1),
        [lead, ..] => {
            let length = (lead.leading_ones() as usize).clamp(1, 4);
            match std::str::from_utf8(&bytes[..length.min(bytes.len())]) {
                Ok(text) => (Key::Char(text.chars().next()?), length),
                Err(error) => (Key::Other, error.error_len()?),
            }
        }
    };
    Some((Input::Key(key, bytes[..length].to_vec()), length))
}

fn control_sequence(bytes: &[u8]) -> Option<(Input, usize)> {
    let length = match bytes.iter().take(MAX_SEQUENCE).skip(2).position(|byte| !(0x20..0x40).contains(byte)) {
        // A control key ends the sequence and is a key of its own.
        Some(last) => last + if bytes[last + 2] < 0x20 { 2 } else { 3 },
        None if bytes.len() < MAX_SEQUENCE => return None,
        None => MAX_SEQUENCE,
    };
    let sequence = &bytes[..length];
    let input = match &sequence[2..] {
        b"200~" => Some(Input::PasteStart),
        b"I" | b"O" => Some(Input::Focus(sequence[2] == b'I')),
        [b'<', numbers @ .., last @ (b'M' | b'm')] => mouse(numbers, *last == b'm'),
        _ => None,
    };
    Some((input.unwrap_or_else(|| Input::Key(named_key(&sequence[2..]), sequence.to_vec())), length))
}

fn mouse(numbers: &[u8], released: bool) -> Option<Input> {
    let mut numbers = std::str::from_utf8(numbers).ok()?.split(';').map(|number| number.parse::<u16>().ok());
    let (button, column, row) = (numbers.next()??, numbers.next()??, numbers.next()??);
    Some(Input::Mouse { button, column: column.checked_sub(1)?, row: row.checked_sub(1)?, released })
}

fn named_key(tail: &[u8]) -> Key {
    match tail {
        b"A" => Key::Up,
        b"B" => Key::Down,
        b"C" => Key::Right,
        b"D" => Key::Left,
        b"H" | b"1~" => Key::Home,
        b"F" | b"4~" => Key::End,
        b"5~" => Key::PageUp,
        b"6~" => Key::PageDown,
        _ => Key::Other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_agent_gets_every_byte_however_the_reads_fall() {
        let typed = "a\u{e9}\u{65e5}\x1b[13;2u\x1bb\x1b[200~x\x1dy\x1b[20\x1b[201~\x1b[<0;3;4M\x1b[I\x03\x1b"
            .as_bytes();
        let mode =
            TermMode::BRACKETED_PASTE | TermMode::SGR_MOUSE | TermMode::MOUSE_DRAG | TermMode::FOCUS_IN_OUT;
        for size in 1..=typed.len() {
            let mut splitter = Splitter::default();
            let mut inputs: Vec<_> = typed.chunks(size).flat_map(|chunk| splitter.feed(chunk)).collect();
            inputs.extend(splitter.give_up());
            assert!(
                !inputs.iter().any(|input| matches!(input, Input::Key(Key::Control(0x1d), _))),
                "pasted prefix"
            );
            assert_eq!(inputs.into_iter().flat_map(|input| input.encode(mode)).collect::<Vec<_>>(), typed);
        }
    }

    #[test]
    fn input_follows_the_agents_modes() {
        let encode = |bytes: &[u8], mode| {
            Splitter::default().feed(bytes).into_iter().flat_map(|i| i.encode(mode)).collect::<Vec<_>>()
        };
        assert_eq!(encode(b"\x1b[A", TermMode::APP_CURSOR), b"\x1bOA");
        assert_eq!(encode(b"\x1b[200~a\x1b[201~\x1b[I\x1b[<0;1;1M", TermMode::NONE), b"a");
    }
}

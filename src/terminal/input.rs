//! Splits what the user's terminal sends into keys, pastes and mouse reports.
//!
//! Each keeps its bytes, so that the agent receives what it would have without chiton.

use alacritty_terminal::term::TermMode;

use super::keys::in_kitty_form;
use super::{Key, Modes};

const PASTE_START: &[u8] = b"\x1b[200~";
const PASTE_END: &[u8] = b"\x1b[201~";
/// A longer sequence is cut here, so that the keys after it are not held back for ever.
const MAX_SEQUENCE: usize = 64;

/// Columns and rows count from 0.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mouse {
    code: u16,
    pub column: u16,
    pub row: u16,
    released: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Gesture {
    /// `Press`, `Drag` and `Release` are of the left button only.
    Press,
    Drag,
    Release,
    /// The number of lines to scroll. Negative is up.
    Wheel(i16),
    Other,
}

impl Mouse {
    const MODIFIERS: u16 = 4 | 8 | 16;
    const MOVED: u16 = 32;
    const NO_BUTTON: u16 = 3;

    pub fn gesture(self) -> Gesture {
        match self.code & !Self::MODIFIERS {
            0 if self.released => Gesture::Release,
            0 => Gesture::Press,
            Self::MOVED => Gesture::Drag,
            64 => Gesture::Wheel(-3),
            65 => Gesture::Wheel(3),
            _ => Gesture::Other,
        }
    }

    fn encode(self, mode: TermMode) -> Vec<u8> {
        let Self {
            code,
            column,
            row,
            released,
        } = self;
        let needed = match (code & Self::MOVED != 0, code & 3) {
            (true, Self::NO_BUTTON) => TermMode::MOUSE_MOTION,
            (true, _) => TermMode::MOUSE_MOTION | TermMode::MOUSE_DRAG,
            (false, _) => TermMode::MOUSE_MODE,
        };
        if !mode.intersects(needed) {
            Vec::new()
        } else if mode.contains(TermMode::SGR_MOUSE) {
            format!(
                "\x1b[<{code};{};{}{}",
                column + 1,
                row + 1,
                if released { 'm' } else { 'M' }
            )
            .into()
        } else {
            let numbers = [
                if released { Self::NO_BUTTON } else { code },
                column + 1,
                row + 1,
            ];
            [b"\x1b[M", &numbers.map(|n| n.min(223) as u8 + 32)[..]].concat()
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Input {
    Key(Key, Vec<u8>),
    PasteStart,
    /// A piece of a paste, which may be of any length.
    Pasted(Vec<u8>),
    PasteEnd,
    Mouse(Mouse),
    Focus(bool),
    /// The terminal's answer to one of chiton's own queries. The agent's queries never reach the
    /// user's terminal.
    Answer(String),
}

impl Input {
    /// Turns Alt+KEY into Esc and KEY. They have the same bytes, and chiton's own screens use no
    /// Alt.
    pub fn without_alt(self) -> Vec<Self> {
        match self {
            Self::Key(Key::Other, bytes) if bytes.len() == 2 && bytes[0] == 0x1b => bytes
                .into_iter()
                .map(|byte| Self::Key(Key::of_char(byte.into()), vec![byte]))
                .collect(),
            input => vec![input],
        }
    }

    /// The bytes for an agent that has asked for `modes`.
    pub fn encode(self, modes: Modes) -> Vec<u8> {
        let mode = modes.term;
        let only_in = |needed: TermMode, bytes: &[u8]| {
            if mode.intersects(needed) {
                bytes.to_vec()
            } else {
                Vec::new()
            }
        };
        match self {
            Self::Key(_, bytes) => match bytes[..] {
                [0x1b, b'[', last @ (b'A'..=b'D' | b'F' | b'H')]
                    if mode.contains(TermMode::APP_CURSOR) =>
                {
                    vec![0x1b, b'O', last]
                }
                _ if modes.kitty != 0 => in_kitty_form(&bytes).unwrap_or(bytes),
                _ => bytes,
            },
            Self::Pasted(bytes) => bytes,
            Self::PasteStart => only_in(TermMode::BRACKETED_PASTE, PASTE_START),
            Self::PasteEnd => only_in(TermMode::BRACKETED_PASTE, PASTE_END),
            Self::Focus(gained) => only_in(
                TermMode::FOCUS_IN_OUT,
                if gained { b"\x1b[I" } else { b"\x1b[O" },
            ),
            Self::Mouse(mouse) => mouse.encode(mode),
            Self::Answer(_) => Vec::new(),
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

    /// Returns the held bytes as a key, once the rest of a sequence has failed to arrive.
    pub fn give_up(&mut self) -> Option<Input> {
        if !self.is_waiting() {
            return None;
        }
        let bytes = std::mem::take(&mut self.held);
        let key = if bytes == b"\x1b" {
            Key::Escape
        } else {
            Key::Other
        };
        Some(Input::Key(key, bytes))
    }

    pub fn feed(&mut self, bytes: &[u8]) -> Vec<Input> {
        let all = [&std::mem::take(&mut self.held), bytes].concat();
        let mut rest = &all[..];
        let mut inputs = Vec::new();
        while let Some((input, length)) = self.first_input(rest) {
            self.in_paste = matches!(input, Input::PasteStart | Input::Pasted(_));
            inputs.push(input);
            rest = &rest[length..];
        }
        self.held = rest.to_vec();
        inputs
    }

    /// The first input in `bytes`, and its length. None if it is incomplete.
    fn first_input(&self, bytes: &[u8]) -> Option<(Input, usize)> {
        if self.in_paste {
            inside_paste(bytes)
        } else {
            outside_paste(bytes)
        }
    }
}

fn inside_paste(bytes: &[u8]) -> Option<(Input, usize)> {
    if bytes.starts_with(PASTE_END) {
        return Some((Input::PasteEnd, PASTE_END.len()));
    }
    let may_be_end =
        |at: &usize| bytes[*at..].starts_with(PASTE_END) || PASTE_END.starts_with(&bytes[*at..]);
    let length = (0..=bytes.len())
        .find(may_be_end)
        .filter(|length| *length > 0)?;
    Some((Input::Pasted(bytes[..length].to_vec()), length))
}

fn outside_paste(bytes: &[u8]) -> Option<(Input, usize)> {
    let (key, length) = match *bytes {
        [] | [0x1b] | [0x1b, b'O' | b']'] => return None,
        [0x1b, b']', b'0'..=b'9', ..] => return colour_answer(bytes),
        [0x1b, b'[', ..] => return control_sequence(bytes),
        [0x1b, b'O', last, ..] => (Key::of_sequence(&[last]).unwrap_or(Key::Other), 3),
        [0x1b, b' '..=0x7f | b'\r', ..] => (Key::Other, 2),
        [lead, ..] => {
            // The first byte of a character in UTF-8 gives its length.
            let length = (lead.leading_ones() as usize).clamp(1, 4);
            match std::str::from_utf8(&bytes[..length.min(bytes.len())]) {
                Ok(text) => (Key::of_char(text.chars().next()?), length),
                Err(error) => (Key::Other, error.error_len()?),
            }
        }
    };
    Some((Input::Key(key, bytes[..length].to_vec()), length))
}

fn control_sequence(bytes: &[u8]) -> Option<(Input, usize)> {
    let is_parameter = |at: &usize| (0x20..0x40).contains(&bytes[*at]);
    let end = (2..bytes.len().min(MAX_SEQUENCE)).find(|at| !is_parameter(at));
    let length = match end {
        // A control key ends the sequence and is a key of its own.
        Some(end) if bytes[end] < 0x20 => end,
        Some(end) => end + 1,
        None if bytes.len() < MAX_SEQUENCE => return None,
        None => MAX_SEQUENCE,
    };
    let sequence = &bytes[..length];
    let input = match &sequence[2..] {
        b"200~" => Some(Input::PasteStart),
        b"I" | b"O" => Some(Input::Focus(sequence[2] == b'I')),
        [b'<', numbers @ .., last @ (b'M' | b'm')] => mouse(numbers, *last == b'm'),
        [b'?', .., b'c' | b'u'] | [b'6', b';', .., b't'] => {
            Some(Input::Answer(String::from_utf8_lossy(sequence).into()))
        }
        _ => None,
    };
    let key = || {
        Input::Key(
            Key::of_sequence(&sequence[2..]).unwrap_or(Key::Other),
            sequence.to_vec(),
        )
    };
    Some((input.unwrap_or_else(key), length))
}

fn colour_answer(bytes: &[u8]) -> Option<(Input, usize)> {
    // It ends in BEL, or in `ESC \`.
    let end = (0..bytes.len().min(MAX_SEQUENCE)).find(|at| b"\x07\\".contains(&bytes[*at]));
    let length = match end {
        Some(end) => end + 1,
        None if bytes.len() < MAX_SEQUENCE => return None,
        None => MAX_SEQUENCE,
    };
    let answer = String::from_utf8_lossy(&bytes[..length]).into();
    Some((Input::Answer(answer), length))
}

fn mouse(numbers: &[u8], released: bool) -> Option<Input> {
    let mut numbers = std::str::from_utf8(numbers)
        .ok()?
        .split(';')
        .map(|number| number.parse::<u16>().ok());
    let code = numbers.next()??;
    let column = numbers.next()??;
    let row = numbers.next()??;
    Some(Input::Mouse(Mouse {
        code,
        column: column.checked_sub(1)?,
        row: row.checked_sub(1)?,
        released,
    }))
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::terminal::Outer;
    use crate::testing::{chunk_lengths, chunks, config, damaged};

    #[test]
    fn the_agent_gets_every_byte_however_the_reads_fall() {
        let typed = "a\u{e9}\u{65e5}\x1b[13;2u\x1bb\x1b[200~x\x1dy\x1b[20\x1b[201~\x1b[<0;3;4M\x1b[I\x03\x1b"
            .as_bytes();
        let term = TermMode::BRACKETED_PASTE
            | TermMode::SGR_MOUSE
            | TermMode::MOUSE_DRAG
            | TermMode::FOCUS_IN_OUT;
        let mode = Modes {
            term,
            ..Modes::default()
        };
        for size in 1..=typed.len() {
            let mut splitter = Splitter::default();
            let mut inputs: Vec<_> = typed
                .chunks(size)
                .flat_map(|chunk| splitter.feed(chunk))
                .collect();
            inputs.extend(splitter.give_up());
            assert!(
                !inputs
                    .iter()
                    .any(|input| matches!(input, Input::Key(Key::Control(0x1d), _))),
                "pasted prefix"
            );
            assert_eq!(
                inputs
                    .into_iter()
                    .flat_map(|input| input.encode(mode))
                    .collect::<Vec<_>>(),
                typed
            );
        }
    }

    #[test]
    fn input_follows_the_agents_modes() {
        let encode = |bytes: &[u8], term| {
            let mode = Modes {
                term,
                kitty: 1,
                ..Modes::default()
            };
            Splitter::default()
                .feed(bytes)
                .into_iter()
                .flat_map(|i| i.encode(mode))
                .collect::<Vec<_>>()
        };
        assert_eq!(encode(b"\x1b[A", TermMode::APP_CURSOR), b"\x1bOA");
        assert_eq!(
            encode(b"\x1b[200~a\x1b[201~\x1b[I\x1b[<0;1;1M", TermMode::NONE),
            b"a"
        );
        assert_eq!(
            encode(b"\x1b[<35;1;1M\x1b[<32;1;1M", TermMode::MOUSE_DRAG),
            b"\x1b[M@!!"
        );
        assert_eq!(
            encode(
                b"\x1b[27;2;13~\x1b[27;2;65~\x1b]11;rgb:0/0/0\x1b\\\x1b[?6c",
                TermMode::NONE
            ),
            b"\x1b[13;2uA"
        );
    }

    /// Checks what is held after each chunk, and joins the pieces of each paste.
    fn split(chunks: &[&[u8]]) -> Vec<Input> {
        let mut splitter = Splitter::default();
        let mut inputs = Vec::new();
        for chunk in chunks {
            for input in splitter.feed(chunk) {
                match (inputs.last_mut(), input) {
                    (Some(Input::Pasted(start)), Input::Pasted(more)) => start.extend(more),
                    (_, input) => inputs.push(input),
                }
            }
            let limit = if splitter.in_paste {
                PASTE_END.len()
            } else {
                MAX_SEQUENCE
            };
            assert!(splitter.held.len() < limit);
        }
        inputs.extend(splitter.give_up());
        assert!(!splitter.is_waiting());
        inputs
    }

    pub fn check(bytes: &[u8], lengths: &[usize]) {
        let inputs = split(&chunks(bytes, lengths));
        assert_eq!(inputs, split(&[bytes]));
        let mut in_paste = false;
        for input in &inputs {
            // Nothing that is pasted may count as a key, which could answer an ask.
            assert_eq!(
                in_paste,
                matches!(input, Input::Pasted(_) | Input::PasteEnd)
            );
            in_paste = matches!(input, Input::PasteStart | Input::Pasted(_));
            match input {
                Input::Key(_, bytes) => assert!((1..=MAX_SEQUENCE).contains(&bytes.len())),
                Input::Answer(answer) => {
                    assert!(answer.chars().count() <= MAX_SEQUENCE);
                    Outer::default().learn(answer);
                }
                _ => {}
            }
            for term in [TermMode::all(), TermMode::all() - TermMode::SGR_MOUSE] {
                let modes = Modes {
                    term,
                    kitty: 1,
                    ..Modes::default()
                };
                let encoded = input.clone().encode(modes);
                assert!(in_paste || encoded.len() <= MAX_SEQUENCE);
            }
        }
        // Keys alone reach the agent byte for byte.
        if inputs.iter().all(|input| matches!(input, Input::Key(..))) {
            let encoded = inputs
                .into_iter()
                .flat_map(|key| key.encode(Modes::default()));
            assert_eq!(encoded.collect::<Vec<_>>(), bytes);
        }
    }

    fn typed() -> impl Strategy<Value = Vec<u8>> {
        let numbers = [
            "",
            "0",
            "1",
            "2",
            "5:3",
            "13",
            "27",
            "32",
            "55296",
            "65535",
            "4294967296",
        ];
        let csi = (
            select(&["", "", "<", "?", "6;", "27;"][..]),
            prop::collection::vec(select(numbers.to_vec()), 0..4),
            select(&["u", "~", "M", "m", "A", "c", "t", "I", "\r"][..]),
        );
        let fixed = [
            "a",
            "日",
            "\r",
            "\x1b",
            "\x1bO",
            "\x1b[200~",
            "\x1b[201~",
            "\x1b[20",
            "\x1b]11;rgb:fd/f6f6/e\x1b\\",
            "\x1b]4;255;rgb:é//\x07",
        ];
        let piece = prop_oneof![
            5 => csi.prop_map(|(mark, numbers, end)| format!("\x1b[{mark}{}{end}", numbers.join(";"))),
            5 => select(fixed.to_vec()).prop_map(String::from),
            1 => (select(&["\x1b[", "\x1b]"][..]), 58..70_usize)
                .prop_map(|(start, length)| start.to_owned() + &"1".repeat(length)),
        ];
        prop::collection::vec(piece, 1..16).prop_map(|pieces| pieces.concat().into_bytes())
    }

    proptest! {
        #![proptest_config(config(500))]

        #[test]
        fn any_bytes_give_the_same_inputs_within_the_limits_however_they_are_cut(
            bytes in damaged(typed()),
            lengths in chunk_lengths(),
        ) {
            check(&bytes, &lengths);
        }
    }
}

//! Splits the agent's output into text and whole escape sequences, and drops any sequence that is
//! too long.
//!
//! The emulator's own parser would buffer a string of any length, and does not report the sequences
//! that it does not know. So it gets only whole sequences, and is between two of them after every
//! piece.

const BEL: u8 = 0x07;
/// CAN and SUB each abort a sequence.
const CAN: u8 = 0x18;
const SUB: u8 = 0x1a;
const ESC: u8 = 0x1b;

const MAX_CSI_BYTES: usize = 256;
const MAX_OSC_BYTES: usize = 4096;
/// The limit for an OSC that copies to the clipboard. Its text is in base 64.
const MAX_COPY_BYTES: usize = 1 << 20;
const COPY_START: &[u8] = b"\x1b]52;";

pub enum Piece<'a> {
    /// Text, control characters, or a short escape such as `ESC 7`.
    Plain(&'a [u8]),
    /// A control sequence, from `ESC [` to its final byte.
    Csi(&'a [u8]),
    /// An operating system command, from `ESC ]` to its terminator.
    Osc(&'a [u8]),
}

#[derive(Default, Clone, Copy, PartialEq)]
enum State {
    #[default]
    Text,
    Escape,
    Csi,
    Osc,
    /// In a device control string or a similar one, for which the emulator has no use.
    Skipped,
}

#[derive(Default)]
pub struct EscapeSplitter {
    state: State,
    /// The unfinished sequence. It stops growing at its limit, and is then dropped when it ends.
    sequence: Vec<u8>,
}

impl EscapeSplitter {
    pub fn feed(&mut self, mut bytes: &[u8], mut emit: impl FnMut(Piece)) {
        while let Some(&byte) = bytes.first() {
            if self.state == State::Text && byte != ESC {
                let length = memchr::memchr(ESC, bytes).unwrap_or(bytes.len());
                emit(Piece::Plain(&bytes[..length]));
                bytes = &bytes[length..];
            } else {
                self.step(byte, &mut emit);
                bytes = &bytes[1..];
            }
        }
    }

    fn step(&mut self, byte: u8, emit: &mut impl FnMut(Piece)) {
        match (self.state, byte) {
            (State::Osc, BEL) => self.end_osc(&[BEL], emit),
            (State::Osc, ESC) => {
                self.end_osc(b"\x1b\\", emit);
                self.begin_escape();
            }
            (_, ESC) => self.begin_escape(),
            (_, CAN | SUB) => self.state = State::Text,
            (State::Text | State::Skipped, _) | (State::Osc, ..=0x1f) => {}
            (State::Osc, _) => self.push(byte),
            // A control character inside a sequence takes effect at once.
            (State::Escape | State::Csi, ..=0x1f) => emit(Piece::Plain(&[byte])),
            // The emulator's parser skips these. If they were kept, `ESC DEL ]` would pass for a
            // short escape here, and begin an OSC with no limit there.
            (State::Escape | State::Csi, 0x7f..) => {}
            (State::Escape, b'[') if self.sequence == [ESC] => self.enter(State::Csi, byte),
            (State::Escape, b']') if self.sequence == [ESC] => self.enter(State::Osc, byte),
            (State::Escape, b'P' | b'X' | b'^' | b'_') if self.sequence == [ESC] => {
                self.state = State::Skipped;
            }
            (State::Escape, 0x30..=0x7e) | (State::Csi, 0x40..=0x7e) => self.end(byte, emit),
            (State::Escape | State::Csi, _) => self.push(byte),
        }
    }

    fn has_room(&self) -> bool {
        let limit = match self.state {
            State::Osc if self.sequence.starts_with(COPY_START) => MAX_COPY_BYTES,
            State::Osc => MAX_OSC_BYTES,
            _ => MAX_CSI_BYTES,
        };
        self.sequence.len() < limit
    }

    fn push(&mut self, byte: u8) {
        if self.has_room() {
            self.sequence.push(byte);
        }
    }

    fn enter(&mut self, state: State, byte: u8) {
        self.sequence.push(byte);
        self.state = state;
    }

    fn begin_escape(&mut self) {
        self.sequence.clear();
        self.enter(State::Escape, ESC);
    }

    /// Ends a short escape or a control sequence.
    fn end(&mut self, final_byte: u8, emit: &mut impl FnMut(Piece)) {
        if self.has_room() {
            self.sequence.push(final_byte);
            emit(match self.state {
                State::Csi => Piece::Csi(&self.sequence),
                _ => Piece::Plain(&self.sequence),
            });
        }
        self.state = State::Text;
    }

    fn end_osc(&mut self, terminator: &[u8], emit: &mut impl FnMut(Piece)) {
        if self.has_room() {
            self.sequence.extend(terminator);
            emit(Piece::Osc(&self.sequence));
        }
        self.state = State::Text;
    }
}

#[cfg(test)]
pub mod tests {
    use alacritty_terminal::vte::{Params, Parser, Perform};
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::testing::{chunk_lengths, chunks, config, damaged};

    /// What the emulator's own parser makes of a piece.
    #[derive(Default)]
    struct Parsed {
        last_char: Option<char>,
        csis: usize,
        oscs: usize,
    }

    impl Perform for Parsed {
        fn print(&mut self, c: char) {
            self.last_char = Some(c);
        }

        fn csi_dispatch(&mut self, _: &Params, _: &[u8], _: bool, _: char) {
            self.csis += 1;
        }

        fn osc_dispatch(&mut self, _: &[&[u8]], _: bool) {
            self.oscs += 1;
        }
    }

    /// Checks a piece's limit, and that the emulator's parser agrees on what it is and where it
    /// ends.
    fn check_piece(piece: Piece<'_>) -> &[u8] {
        let (bytes, limit, csis, oscs) = match piece {
            Piece::Plain(bytes) if !bytes.contains(&ESC) => return bytes,
            Piece::Plain(bytes) => (bytes, MAX_CSI_BYTES, 0, 0),
            Piece::Csi(bytes) => (bytes, MAX_CSI_BYTES, 1, 0),
            // The limit counts only the first byte of the terminator.
            Piece::Osc(bytes) if bytes.starts_with(COPY_START) => (bytes, MAX_COPY_BYTES + 1, 0, 1),
            Piece::Osc(bytes) => (bytes, MAX_OSC_BYTES + 1, 0, 1),
        };
        assert!(bytes.len() <= limit);
        let mut parsed = Parsed::default();
        Parser::new().advance(&mut parsed, &[bytes, b"!"].concat());
        assert_eq!(parsed.last_char, Some('!'), "unfinished: {bytes:?}");
        assert!(parsed.csis <= csis && parsed.oscs == oscs, "{bytes:?}");
        bytes
    }

    fn split(chunks: &[&[u8]]) -> Vec<u8> {
        let mut splitter = EscapeSplitter::default();
        let mut passed = Vec::new();
        for chunk in chunks {
            splitter.feed(chunk, |piece| passed.extend(check_piece(piece)));
            let held = &splitter.sequence;
            let is_copy = held.starts_with(COPY_START);
            assert!(
                held.len()
                    <= 1 + if is_copy {
                        MAX_COPY_BYTES
                    } else {
                        MAX_OSC_BYTES
                    }
            );
        }
        passed
    }

    pub fn check(bytes: &[u8], lengths: &[usize]) {
        assert_eq!(split(&chunks(bytes, lengths)), split(&[bytes]));
        // Whatever came before, text gets through after a CAN.
        assert!(split(&[bytes, &[CAN], b"text"]).ends_with(b"text"));
    }

    /// Sequences of every kind, with stray bytes in them, and lengths around each limit.
    fn output() -> impl Strategy<Value = Vec<u8>> {
        let stray = || select(&["", "", "", "", "\x7f", "é", "\n", "\x18", "(", "\x1b"][..]);
        let start = select(&["[", "[?", "]2;", "]52;c;", "P", "_", "(", ""][..]);
        let length = prop_oneof![6 => 0..6_usize, 1 => 248..260_usize, 1 => 4086..4100_usize];
        let end = select(&["m", "h", "\x07", "\x1b\\", "\x07text", ""][..]);
        let sequence = (
            stray(),
            start,
            stray(),
            select(&["1", ";", " "][..]),
            length,
            end,
        )
            .prop_map(|(first, start, second, filler, length, end)| {
                format!("\x1b{first}{start}{second}{}{end}", filler.repeat(length))
            });
        prop::collection::vec(sequence, 1..8).prop_map(|all| all.concat().into_bytes())
    }

    proptest! {
        #![proptest_config(config(300))]

        #[test]
        fn any_output_gives_whole_sequences_within_the_limits(
            bytes in damaged(output()),
            lengths in chunk_lengths(),
        ) {
            check(&bytes, &lengths);
        }
    }

    #[test]
    fn a_copy_to_the_clipboard_passes_up_to_its_limit() {
        let copy = |length| [COPY_START, &vec![b'A'; length - 6], &[BEL]].concat();
        assert_eq!(split(&[&copy(MAX_COPY_BYTES)]).len(), MAX_COPY_BYTES);
        assert_eq!(split(&[&copy(MAX_COPY_BYTES + 1), b"next"]), b"next");
    }
}

//! Cuts the agent's output into text and whole control sequences, each within a limit.
//!
//! The emulator's own parser keeps a string of any length, and reports nothing that it does not know.

const ESC: u8 = 0x1b;
const MAX_CSI_BYTES: usize = 256;
const MAX_OSC_BYTES: usize = 4096;
/// Of a copy to the clipboard, in base 64.
const MAX_COPY_BYTES: usize = 1 << 20;

pub enum Piece<'a> {
    /// Text, control characters, or a short escape.
    Plain(&'a [u8]),
    /// From `ESC [` to its final byte.
    Csi(&'a [u8]),
    /// From `ESC ]` to its terminator.
    Osc(&'a [u8]),
}

#[derive(Default, Clone, Copy, PartialEq)]
enum State {
    #[default]
    Text,
    Escape,
    Csi,
    Osc,
    /// A device control string or its like, for which the emulator has no use.
    Skipped,
}

#[derive(Default)]
pub struct Sieve {
    state: State,
    held: Vec<u8>,
}

impl Sieve {
    pub fn feed(&mut self, mut bytes: &[u8], mut take: impl FnMut(Piece)) {
        while let Some(&byte) = bytes.first() {
            let length = match self.state {
                State::Text if byte != ESC => {
                    let length = bytes
                        .iter()
                        .position(|byte| *byte == ESC)
                        .unwrap_or(bytes.len());
                    take(Piece::Plain(&bytes[..length]));
                    length
                }
                _ => {
                    self.state = self.step(byte, &mut take);
                    1
                }
            };
            bytes = &bytes[length..];
        }
    }

    fn step(&mut self, byte: u8, take: &mut impl FnMut(Piece)) -> State {
        let limit = match self.state {
            State::Osc if self.held.starts_with(b"\x1b]52;") => MAX_COPY_BYTES,
            State::Osc => MAX_OSC_BYTES,
            _ => MAX_CSI_BYTES,
        };
        let is_whole = self.held.len() < limit;
        match (self.state, byte) {
            (State::Osc, 0x07 | ESC) if is_whole => {
                self.held
                    .extend(if byte == ESC { &b"\x1b\\"[..] } else { b"\x07" });
                take(Piece::Osc(&self.held));
            }
            (State::Escape | State::Csi, ..=0x17 | 0x19 | 0x1c..=0x1f) => {
                take(Piece::Plain(&[byte]));
            }
            (_, ..=0x1f) | (State::Skipped, _) => {}
            _ if is_whole => self.held.push(byte),
            _ => {}
        }
        match (self.state, byte) {
            (_, ESC) => {
                self.held.clear();
                self.held.push(ESC);
                State::Escape
            }
            (_, 0x18 | 0x1a) | (State::Osc, 0x07) => State::Text,
            (State::Escape, b'[') if self.held.len() == 2 => State::Csi,
            (State::Escape, b']') if self.held.len() == 2 => State::Osc,
            (State::Escape, b'P' | b'X' | b'^' | b'_') if self.held.len() == 2 => State::Skipped,
            (State::Escape, 0x30..=0x7e) | (State::Csi, 0x40..=0x7e) => {
                if is_whole {
                    take(if self.state == State::Csi {
                        Piece::Csi
                    } else {
                        Piece::Plain
                    }(&self.held));
                }
                State::Text
            }
            (state, _) => state,
        }
    }
}

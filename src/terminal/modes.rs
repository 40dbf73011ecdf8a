//! What the agent has asked of its terminal, and what chiton knows of the user's.

use alacritty_terminal::term::TermMode;
use alacritty_terminal::vte::ansi::{NamedColor, Rgb};

/// Older entries give way, as the kitty keyboard protocol has it.
const MAX_PUSHED: usize = 16;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Modes {
    pub term: TermMode,
    /// The flags of the kitty keyboard protocol.
    pub kitty: u16,
    /// The level of xterm's `modifyOtherKeys`.
    pub other_keys: u16,
    /// The number in `CSI N SP q`.
    pub cursor_shape: u16,
}

/// The kitty flags of one screen.
#[derive(Default)]
pub(super) struct FlagStack {
    pub current: u16,
    pushed: Vec<u16>,
}

impl FlagStack {
    /// Follows `CSI MARK FIRST ; SECOND u`.
    pub fn apply(&mut self, mark: u8, first: u16, second: u16) {
        self.current = 0x1f
            & match (mark, second) {
                (b'>', _) => {
                    self.pushed
                        .drain(..self.pushed.len().saturating_sub(MAX_PUSHED));
                    self.pushed.push(self.current);
                    first
                }
                (b'<', _) => {
                    let left = self.pushed.len().checked_sub(first.max(1).into());
                    let popped = self.pushed.split_off(left.unwrap_or(0));
                    left.map_or(0, |_| popped[0])
                }
                (_, 2) => self.current | first,
                (_, 3) => self.current & !first,
                _ => first,
            };
    }
}

/// The user's terminal's answers to chiton's own queries.
#[derive(Debug, Clone, Default)]
pub struct Outer {
    /// By the emulator's index: the palette, then text, background and cursor.
    colours: std::collections::HashMap<usize, Rgb>,
    /// Width and height, in pixels.
    pub cell: (u16, u16),
    pub has_kitty: bool,
    /// The last query is one that every terminal answers.
    pub has_answered: bool,
}

impl Outer {
    pub const TEXT: usize = NamedColor::Foreground as usize;
    pub const BACKGROUND: usize = NamedColor::Background as usize;

    pub fn queries() -> String {
        let palette: String = (0..16)
            .map(|index| format!("\x1b]4;{index};?\x07"))
            .collect();
        format!("\x1b]10;?\x07\x1b]11;?\x07\x1b]12;?\x07{palette}\x1b[16t\x1b[?u\x1b[c")
    }

    pub fn learn(&mut self, answer: &str) -> Option<()> {
        let text = answer.trim_end_matches(['\x07', '\x1b', '\\']).get(2..)?;
        if let Some((which, colour)) = text.split_once(";rgb:") {
            let index = match which.strip_prefix("4;") {
                Some(index) => index.parse::<u8>().ok()?.into(),
                None => Self::TEXT + usize::from(which.parse::<u8>().ok()?.checked_sub(10)?),
            };
            let mut parts = colour
                .split('/')
                .map(|part| u8::from_str_radix(part.repeat(2).get(..2)?, 16).ok());
            self.colours.insert(
                index,
                Rgb {
                    r: parts.next()??,
                    g: parts.next()??,
                    b: parts.next()??,
                },
            );
        } else if let Some((height, width)) = text
            .strip_prefix("6;")
            .and_then(|size| size.strip_suffix('t')?.split_once(';'))
        {
            self.cell = (width.parse().ok()?, height.parse().ok()?);
        }
        self.has_kitty |= text.starts_with('?') && text.ends_with('u');
        self.has_answered |= text.starts_with('?') && text.ends_with('c');
        Some(())
    }

    pub fn reported(&self, index: usize) -> Option<Rgb> {
        self.colours.get(&index).copied()
    }

    /// Where the terminal did not say, that of a dark xterm.
    pub fn colour(&self, index: usize) -> Rgb {
        let standard = if index == Self::BACKGROUND {
            0
        } else {
            u8::try_from(index).unwrap_or(7)
        };
        self.reported(index)
            .unwrap_or_else(|| standard_colour(standard))
    }
}

/// xterm's palette.
pub fn standard_colour(index: u8) -> Rgb {
    #[rustfmt::skip]
    const NAMED: [u32; 16] = [
        0x000000, 0xcd0000, 0x00cd00, 0xcdcd00, 0x0000ee, 0xcd00cd, 0x00cdcd, 0xe5e5e5,
        0x7f7f7f, 0xff0000, 0x00ff00, 0xffff00, 0x5c5cff, 0xff00ff, 0x00ffff, 0xffffff,
    ];
    let [_, r, g, b] = match index {
        ..16 => NAMED[usize::from(index)].to_be_bytes(),
        16..232 => [1, 36, 6, 1]
            .map(|place| (index - 16) / place % 6)
            .map(|step| step * 40 + 55 * step.min(1)),
        _ => [8 + 10 * (index - 232); 4],
    };
    Rgb { r, g, b }
}

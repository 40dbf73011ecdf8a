//! What the agent has asked of its terminal, and what chiton knows of the user's.

use alacritty_terminal::term::TermMode;
use alacritty_terminal::vte::ansi::{NamedColor, Rgb};

/// Beyond this the oldest are dropped, as the kitty keyboard protocol says.
const MAX_PUSHED: usize = 16;
const ALL_KITTY_FLAGS: u16 = 0x1f;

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
    /// Applies `CSI MARKER FIRST ; SECOND u`, which pushes (`>`), pops (`<`) or changes (`=`) the
    /// flags.
    pub fn apply(&mut self, marker: u8, first: u16, second: u16) {
        let flags = match (marker, second) {
            (b'>', _) => {
                self.push();
                first
            }
            (b'<', _) => self.pop(first.max(1)),
            (_, 2) => self.current | first,
            (_, 3) => self.current & !first,
            _ => first,
        };
        self.current = flags & ALL_KITTY_FLAGS;
    }

    fn push(&mut self) {
        if self.pushed.len() > MAX_PUSHED {
            self.pushed.remove(0);
        }
        self.pushed.push(self.current);
    }

    /// Returns the last flags popped, or none if the stack ran out.
    fn pop(&mut self, count: u16) -> u16 {
        let kept = self.pushed.len().checked_sub(count.into());
        let flags = kept.map_or(0, |kept| self.pushed[kept]);
        self.pushed.truncate(kept.unwrap_or(0));
        flags
    }
}

/// The outer terminal, in which chiton itself runs, as far as its answers to `queries` describe it.
#[derive(Debug, Clone, Default)]
pub struct Outer {
    /// By the emulator's index: the palette, then text, background and cursor.
    colours: std::collections::HashMap<usize, Rgb>,
    /// Width and height, in pixels.
    pub cell: (u16, u16),
    pub has_kitty: bool,
    /// Set by the answer to the last query, which every terminal gives. No more answers will come.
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

    /// The colour that the terminal reported, or else that of a dark xterm.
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
    let [r, g, b] = match index {
        ..16 => {
            let [_, rgb @ ..] = NAMED[usize::from(index)].to_be_bytes();
            rgb
        }
        // A cube with six levels of each colour.
        16..232 => [36, 6, 1].map(|place| match (index - 16) / place % 6 {
            0 => 0,
            level => 55 + 40 * level,
        }),
        // Greys.
        _ => [8 + 10 * (index - 232); 3],
    };
    Rgb { r, g, b }
}

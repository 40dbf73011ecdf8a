//! What a key's bytes mean, in the classic encoding, xterm's `modifyOtherKeys` and the kitty
//! protocol.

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
    /// The release of a key, or the press of a modifier.
    Passive,
    Other,
}

const SHIFT: u32 = 1;
const CONTROL: u32 = 4;
const LOCKS: u32 = 64 | 128;
const RELEASE: u32 = 3;
const KITTY_MODIFIERS: std::ops::RangeInclusive<u32> = 57441..=57454;
const KITTY_KEYPAD_ENTER: u32 = 57414;

impl Key {
    pub(super) fn of_char(c: char) -> Self {
        match c {
            '\r' | '\n' => Self::Enter,
            '\t' => Self::Tab,
            '\x1b' => Self::Escape,
            '\x7f' | '\x08' => Self::Backspace,
            ..' ' => Self::Control(c as u8),
            c => Self::Char(c),
        }
    }

    /// `tail` is what follows `ESC [` or `ESC O`.
    pub(super) fn of_sequence(tail: &[u8]) -> Option<Self> {
        let (last, fields) = tail.split_last()?;
        let fields = std::str::from_utf8(fields).ok()?;
        // Fields are separated by `;`, and their parts by `:`.
        let number = |field: usize, part: usize| {
            fields
                .split(';')
                .nth(field)?
                .split(':')
                .nth(part)?
                .parse::<u32>()
                .ok()
        };
        // The bits of the modifiers are sent plus 1.
        let modifiers = number(1, 0).unwrap_or(1).saturating_sub(1) & !LOCKS;
        let code = match (last, number(0, 0)) {
            _ if number(1, 1) == Some(RELEASE) => return Some(Self::Passive),
            (b'u', Some(code)) if KITTY_MODIFIERS.contains(&code) => return Some(Self::Passive),
            (b'u', Some(KITTY_KEYPAD_ENTER)) => 13,
            // On a layout that is not Latin, the third number is the Latin key in that place.
            (b'u', Some(code)) if modifiers == CONTROL => {
                number(0, 2).filter(|_| code > 0x7f).unwrap_or(code)
            }
            (b'u', Some(code)) => number(2, 0)
                .or(number(0, 1).filter(|_| modifiers == SHIFT))
                .unwrap_or(code),
            (b'~', Some(27)) => number(2, 0)?,
            (_, first) if modifiers == 0 => return Self::of_movement(*last, first),
            _ => return None,
        };
        match (modifiers, char::from_u32(code)?) {
            (0, c) => Some(Self::of_char(c)),
            (SHIFT, c) if !c.is_control() => Some(Self::Char(c.to_ascii_uppercase())),
            (CONTROL, c @ ('@'..='_' | 'a'..='z')) => Some(Self::of_char((c as u8 & 0x1f).into())),
            _ => None,
        }
    }

    fn of_movement(final_byte: u8, first_number: Option<u32>) -> Option<Self> {
        match (final_byte, first_number) {
            (b'A', _) => Some(Self::Up),
            (b'B', _) => Some(Self::Down),
            (b'C', _) => Some(Self::Right),
            (b'D', _) => Some(Self::Left),
            (b'H', _) | (b'~', Some(1 | 7)) => Some(Self::Home),
            (b'F', _) | (b'~', Some(4 | 8)) => Some(Self::End),
            (b'~', Some(5)) => Some(Self::PageUp),
            (b'~', Some(6)) => Some(Self::PageDown),
            _ => None,
        }
    }
}

/// Translates xterm's `CSI 27 ; MODIFIERS ; CODE ~` to the kitty protocol.
pub(super) fn in_kitty_form(bytes: &[u8]) -> Option<Vec<u8>> {
    let (modifiers, code) = std::str::from_utf8(bytes)
        .ok()?
        .strip_prefix("\x1b[27;")?
        .strip_suffix('~')?
        .split_once(';')?;
    let c = char::from_u32(code.parse().ok()?)?;
    Some(if modifiers == "2" && !c.is_control() {
        c.to_string().into()
    } else {
        format!("\x1b[{};{modifiers}u", u32::from(c.to_ascii_lowercase())).into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_known_in_every_encoding() {
        for (key, tails) in [
            (
                Some(Key::Control(0x1d)),
                &["93;5u", "93;133:1u", "27;5;93~", "1098::93;5u"][..],
            ),
            (Some(Key::Escape), &["27u", "27;129u", "91;5u"]),
            (Some(Key::Char('?')), &["47:63;2u", "47;2;63u", "27;2;63~"]),
            (Some(Key::Up), &["A", "1;1:2A", "1;129A"]),
            (Some(Key::Passive), &["121;1:3u", "57442;5u", "1;1:3A"]),
            (None, &["13;2u", "27;2;13~", "121;3u", "1;5A"]),
        ] {
            for tail in tails {
                assert_eq!(Key::of_sequence(tail.as_bytes()), key, "{tail}");
            }
        }
    }
}

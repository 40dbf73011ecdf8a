//! Turns what the agent wrote into text that is safe to store and to show.

use std::borrow::Cow;
use std::path::Path;

/// Whether it is a control, bidi or zero-width character.
pub fn is_hidden(c: char) -> bool {
    c.is_control()
        || matches!(
            c,
            '\u{ad}' | '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{feff}'
        )
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{e0000}'..='\u{e007f}')
}

/// Spells out hidden characters, so that no text can draw, hide or reorder.
pub fn visible(text: &str) -> Cow<'_, str> {
    if !text.contains(is_hidden) {
        return text.into();
    }
    let mut shown = String::new();
    for c in text.chars() {
        match c {
            '\n' | '\r' | '\t' => shown.extend(c.escape_default()),
            '\x1b' => shown.push_str("\\e"),
            c if is_hidden(c) => shown.extend(c.escape_unicode()),
            c => shown.push(c),
        }
    }
    shown.into()
}

/// Quotes one word for a POSIX shell, where it needs that.
pub fn quote(word: &str) -> Cow<'_, str> {
    let is_plain = |c: char| c.is_alphanumeric() || "_-./:=@%+,".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''")).into()
    }
}

/// At most this many characters from the start.
pub fn start(text: &str, chars: usize) -> &str {
    text.char_indices()
        .nth(chars)
        .map_or(text, |(end, _)| &text[..end])
}

/// Cuts it to this many characters, and shows that it did.
pub fn abridge(text: &str, chars: usize) -> Cow<'_, str> {
    match start(text, chars) {
        whole if whole.len() == text.len() => text.into(),
        part => format!("{part}…").into(),
    }
}

pub fn command_line(argv: &[String]) -> String {
    argv.iter()
        .map(|word| quote(word))
        .collect::<Vec<_>>()
        .join(" ")
}

/// Relative inside the workspace, and with `~` under the home folder.
pub fn short_path(path: &Path, workspace: &Path) -> String {
    if let Ok(inside) = path.strip_prefix(workspace) {
        return if path == workspace {
            ".".into()
        } else {
            inside.to_string_lossy().into()
        };
    }
    let home = std::env::home_dir().filter(|home| home.parent().is_some());
    match home.and_then(|home| path.strip_prefix(home).ok()) {
        Some(inside) => format!("~/{}", inside.to_string_lossy()),
        None => path.to_string_lossy().into(),
    }
}

pub fn local_time(time: jiff::Timestamp, format: &str) -> String {
    time.to_zoned_datetime(jiff::tz::TimeZone::system())
        .strftime(format)
        .to_string()
}

pub fn bytes(n: u64) -> String {
    match n.max(1).ilog(1024).min(4) as usize {
        0 => format!("{n} B"),
        power => {
            format!(
                "{:.1} {}iB",
                n as f64 / 1024_f64.powi(power as i32),
                ["K", "M", "G", "T"][power - 1]
            )
        }
    }
}

/// As on a stopwatch: 4:05, or 1:04:05.
pub fn clock(time: jiff::SignedDuration) -> String {
    let seconds = time.as_secs().max(0);
    match seconds / 3600 {
        0 => format!("{}:{:02}", seconds / 60, seconds % 60),
        hours => format!("{hours}:{:02}:{:02}", seconds / 60 % 60, seconds % 60),
    }
}

pub fn duration(time: jiff::SignedDuration) -> String {
    if time.as_secs() < 60 {
        format!("{:.1}s", time.as_secs_f32().max(0.0))
    } else {
        clock(time)
    }
}

pub fn rounded(n: u64) -> String {
    match n {
        0..10_000 => n.to_string(),
        10_000..999_950 => format!("{:.1}k", n as f64 / 1e3),
        _ => format!("{:.1}M", n as f64 / 1e6),
    }
}

pub fn count(n: usize, noun: &str) -> String {
    format!("{n} {noun}{}", if n == 1 { "" } else { "s" })
}

/// The first few, and how many more there are.
pub fn some_of(names: &[String]) -> String {
    const SHOWN: usize = 3;
    match names.split_at_checked(SHOWN) {
        Some((first, rest @ [_, _, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

/// The closest of `known` to a mistyped name.
pub fn suggestion<'a>(name: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let scored = known
        .into_iter()
        .map(|candidate| (strsim::damerau_levenshtein(name, candidate), candidate));
    scored
        .filter(|(distance, _)| *distance <= 2)
        .min()
        .map(|(_, candidate)| candidate)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn controls_are_spelled_out() {
        assert_eq!(
            visible("a\x1b[2J\u{202e}b\r\u{9b}"),
            r"a\e[2J\u{202e}b\r\u{9b}"
        );
        assert_eq!(visible("naïve 日本"), "naïve 日本");
    }
}

//! Tells whether a sed or awk command only prints. Both have a language that can write files and run commands.

use std::iter::Peekable;
use std::str::Chars;

use super::shell::Word;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SedUse {
    Prints,
    EditsInPlace,
    /// It may write other files or run a command, or its script cannot be read.
    Unknown,
}

pub fn sed_use(arguments: &[Word]) -> SedUse {
    let mut scripts = Vec::new();
    let mut first_operand = None;
    let mut found = SedUse::Prints;
    if !arguments.iter().all(|word| word.literal) {
        return SedUse::Unknown;
    }
    let mut words = arguments.iter().map(|word| word.text.as_str());
    while let Some(word) = words.next() {
        let Some(flag) = word.strip_prefix('-') else {
            first_operand.get_or_insert(word);
            continue;
        };
        match flag.trim_start_matches(['n', 'E', 'r', 's', 'u', 'z']) {
            "" | "-quiet" | "-regexp-extended" => {}
            "e" | "-expression" => scripts.extend(words.next()),
            // A suffix with a slash or a star puts the backup elsewhere.
            rest if rest.starts_with('i') && !rest.contains(['/', '*']) || rest == "-in-place" => {
                found = SedUse::EditsInPlace;
            }
            _ => return SedUse::Unknown,
        }
    }
    if scripts.is_empty() {
        scripts.extend(first_operand);
    }
    let script = scripts.join("\n");
    match skip_plain_script(&mut script.chars().peekable()) {
        Some(()) if !scripts.is_empty() => found,
        _ => SedUse::Unknown,
    }
}

/// None at the first thing that is not known to be harmless.
fn skip_plain_script(script: &mut Peekable<Chars>) -> Option<()> {
    while let Some(c) = script.next() {
        match c {
            '/' => skip_regex(script, '/')?,
            's' | 'y' => {
                let end = script.next().filter(|end| "/|#@,:!%_".contains(*end))?;
                skip_regex(script, end)?;
                skip_text(script, end)?;
                // `i` is a flag here, and elsewhere a command that takes text.
                while script.next_if(|flag| "gpiImM".contains(*flag)).is_some() {}
            }
            'a' | 'i' | 'c' => skip_text(script, '\n').unwrap_or_default(),
            c if c.is_ascii_digit() || "$,~+!;{} \t\npPdDqQnNgGhHxlzI=".contains(c) => {}
            _ => return None,
        }
    }
    Some(())
}

/// Versions of sed disagree on where a regex ends if its delimiter stands in brackets.
fn skip_regex(script: &mut Peekable<Chars>, end: char) -> Option<()> {
    let mut open_brackets = 0_u32;
    loop {
        match script.next()? {
            '\\' if open_brackets == 0 => drop(script.next()),
            c if c == end => return (open_brackets == 0).then_some(()),
            '[' => {
                open_brackets += 1;
                script.next_if_eq(&'^');
                script.next_if_eq(&']');
            }
            ']' => open_brackets = open_brackets.saturating_sub(1),
            _ => {}
        }
    }
}

fn skip_text(script: &mut Peekable<Chars>, end: char) -> Option<()> {
    loop {
        match script.next()? {
            '\\' => drop(script.next()),
            c if c == end => return Some(()),
            _ => {}
        }
    }
}

pub fn awk_only_prints(arguments: &[Word]) -> bool {
    if !arguments.iter().all(|word| word.literal) {
        return false;
    }
    let mut words = arguments.iter().map(|word| word.text.as_str());
    while let Some(word) = words.next() {
        match word {
            "-F" | "-v" => drop(words.next()),
            _ if word.starts_with("-F") => {}
            _ if word.starts_with('-') => return false,
            program => return is_plain_awk(program),
        }
    }
    false
}

/// A `>` is a redirect only in a print statement, so those before the first one are comparisons.
fn is_plain_awk(program: &str) -> bool {
    let from_first_print = program.find("print").map_or("", |at| &program[at..]);
    !from_first_print.contains('>')
        && !program.replace("||", "").contains(['|', '@'])
        && !program.contains("system")
        && !program.contains("getline")
}

#[cfg(test)]
mod tests {
    use super::SedUse::{EditsInPlace, Prints, Unknown};
    use super::*;

    fn words(arguments: &[&str]) -> Vec<Word> {
        arguments.iter().map(|text| Word::literal(text)).collect()
    }

    #[test]
    fn sed_is_known_by_its_flags_and_its_script() {
        let rows: [(&[&str], _); 16] = [
            (&["-n", "1,5p", "f"], Prints),
            (&["-e", "s|a/b|c|g", "-e", "/x/d"], Prints),
            (&["-nE", r"s/^[[:space:]]+\/(w)/\1/ip;$q"], Prints),
            (&["/a/{s/b/c/;p}"], Prints),
            (&["-i", "s/^2$/two/", "f"], EditsInPlace),
            (&["-Ei.bak", "3a w e", "f"], EditsInPlace),
            (&["s/a/b/", "-i", "f"], EditsInPlace),
            (&["s/a/b/w f"], Unknown),
            (&["s/a/b/ie"], Unknown),
            (&["1a text\nw f"], Unknown),
            (&["-e", "p", "-e", "r /etc/passwd"], Unknown),
            (&["s/[/]/p/w f"], Unknown),
            (&["s/[]/]/p/w f"], Unknown),
            (&["-f", "script"], Unknown),
            (&["-i../*", "p", "f"], Unknown),
            (&[], Unknown),
        ];
        for (arguments, expected) in rows {
            assert_eq!(sed_use(&words(arguments)), expected, "{arguments:?}");
        }
    }

    #[test]
    fn awk_prints_unless_it_can_redirect_or_run() {
        let rows: [(&[&str], _); 7] = [
            (&["-F", ":", "$3 > 9 || NR == 1 {print $1}", "f"], true),
            (&["{s += $1} END {print s}"], true),
            (&["{print > \"f\"}"], false),
            (&["{print | \"sh\"}"], false),
            (&["BEGIN {system(\"x\")}"], false),
            (&["-i", "inplace", "1", "f"], false),
            (&["@load \"x\""], false),
        ];
        for (arguments, expected) in rows {
            assert_eq!(
                awk_only_prints(&words(arguments)),
                expected,
                "{arguments:?}"
            );
        }
    }
}

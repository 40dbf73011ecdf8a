//! An agent's command line, as far as chiton must understand it.

use std::ops::Range;

/// The agent's arguments. Those after a `--` are no options.
#[derive(Clone, Copy)]
pub struct Options<'a>(pub &'a [String]);

impl<'a> Options<'a> {
    fn words(self) -> &'a [String] {
        self.0.split(|word| word == "--").next().unwrap_or_default()
    }

    pub fn has(self, names: &[&str]) -> bool {
        self.words()
            .iter()
            .any(|word| names.contains(&word.split('=').next().unwrap_or(word)))
    }

    /// Each use of a flag that takes one value: the words that it takes up, and the value.
    pub fn uses(self, names: &[&str]) -> Vec<(Range<usize>, &'a str)> {
        let words = self.words();
        let mut uses = Vec::new();
        for (index, word) in words.iter().enumerate() {
            let Some(rest) = names.iter().find_map(|name| after_flag(word, name)) else {
                continue;
            };
            if !rest.is_empty() {
                uses.push((index..index + 1, rest.strip_prefix('=').unwrap_or(rest)));
            } else if let Some(value) = words.get(index + 1) {
                uses.push((index..index + 2, value.as_str()));
            }
        }
        uses
    }

    pub fn values(self, names: &[&str]) -> Vec<&'a str> {
        self.uses(names)
            .into_iter()
            .map(|(_, value)| value)
            .collect()
    }

    pub fn last(self, names: &[&str]) -> Option<&'a str> {
        self.values(names).pop()
    }

    /// The values of a flag that takes every word up to the next flag.
    pub fn lists(self, names: &[&str]) -> Vec<&'a str> {
        let mut values = Vec::new();
        for (range, first) in self.uses(names) {
            values.push(first);
            // `--flag=value` takes no further word.
            if range.len() == 2 {
                let later = self.words()[range.end..].iter().map(String::as_str);
                values.extend(later.take_while(|word| !word.starts_with('-')));
            }
        }
        values
    }

    /// The first word that is neither a flag nor the value of one of these.
    pub fn subcommand(self, flags_with_value: &[&str]) -> Option<&'a str> {
        let words = self.words();
        let is_value = |at: usize| at > 0 && flags_with_value.contains(&&*words[at - 1]);
        (0..words.len())
            .find(|at| !words[*at].starts_with('-') && !is_value(*at))
            .map(|at| &*words[at])
    }

    pub fn codex_subcommand(self) -> Option<&'a str> {
        #[rustfmt::skip]
        const WITH_VALUE: [&str; 22] = [
            "-c", "--config", "-m", "--model", "-p", "--profile", "-C", "--cd", "--enable", "--disable", "-s",
            "--sandbox", "-a", "--ask-for-approval", "--add-dir", "-i", "--image", "--local-provider", "--remote",
            "--remote-auth-token-env", "--env", "--color",
        ];
        self.subcommand(&WITH_VALUE)
    }

    pub fn is_codex_headless(self) -> bool {
        self.codex_subcommand()
            .is_some_and(|word| ["exec", "e", "review"].contains(&word))
    }
}

/// What follows the flag `name` in `word`, if `word` is that flag. A short flag's value may follow with no `=`.
fn after_flag<'a>(word: &'a str, name: &str) -> Option<&'a str> {
    let rest = word.strip_prefix(name)?;
    let is_that_flag = rest.is_empty() || rest.starts_with('=') || !name.starts_with("--");
    is_that_flag.then_some(rest)
}

/// Splits `Bash(git add *), Edit` at the commas and spaces outside brackets.
pub fn split_rules(list: &str) -> Vec<&str> {
    let mut depth = 0u32;
    let parts = list.split(|c| {
        match c {
            '(' => depth += 1,
            ')' => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth == 0 && [',', ' '].contains(&c)
    });
    parts.filter(|part| !part.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<String> {
        line.split(' ').map(Into::into).collect()
    }

    #[test]
    fn a_value_is_found_in_each_spelling() {
        let line = words("-s a --sandbox b -sc -s=d --sandbox=e --sandboxed f -- -s g");
        assert_eq!(
            Options(&line).values(&["--sandbox", "-s"]),
            ["a", "b", "c", "d", "e"]
        );
    }

    #[test]
    fn a_list_ends_at_the_next_flag() {
        let line = words("--tools a b -p c --tools=d e");
        assert_eq!(Options(&line).lists(&["--tools"]), ["a", "b", "d"]);
    }

    #[test]
    fn a_flags_value_is_no_subcommand() {
        assert_eq!(
            Options(&words("-m exec --oss login")).codex_subcommand(),
            Some("login")
        );
    }

    #[test]
    fn rules_split_outside_brackets() {
        assert_eq!(
            split_rules("Bash(git add *, x),Edit  Read"),
            ["Bash(git add *, x)", "Edit", "Read"]
        );
    }
}

//! An agent's command line, as far as chiton must understand it.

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
    pub fn uses(self, names: &[&str]) -> Vec<(std::ops::Range<usize>, &'a str)> {
        let words = self.words();
        let found = words.iter().enumerate().filter_map(|(at, word)| {
            let name = names.iter().find(|name| {
                word.strip_prefix(**name).is_some_and(|rest| {
                    rest.is_empty() || rest.starts_with('=') || !name.starts_with("--")
                })
            })?;
            match &word[name.len()..] {
                "" => Some((at..at + 2, &**words.get(at + 1)?)),
                joined => Some((at..at + 1, joined.strip_prefix('=').unwrap_or(joined))),
            }
        });
        found.collect()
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
        let lists = self.uses(names).into_iter().flat_map(|(place, first)| {
            let more = self.words()[place.end..].iter().map(String::as_str);
            [first]
                .into_iter()
                .chain(more.take_while(move |word| place.len() == 2 && !word.starts_with('-')))
        });
        lists.collect()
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

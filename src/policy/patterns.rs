//! Patterns for words and for commands.

use schemars::JsonSchema;
use serde::Deserialize;

/// Words to match one by one. `*` stands for any text, and a last `*` for any further words.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct CommandPattern(Vec<String>);

impl TryFrom<String> for CommandPattern {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let mut words = vec![None::<String>];
        let mut quote = None;
        for c in text.chars() {
            let last = words.len() - 1;
            match c {
                c if quote == Some(c) => quote = None,
                '\'' | '"' if quote.is_none() => {
                    (quote, _) = (Some(c), words[last].get_or_insert_default());
                }
                c if c.is_whitespace() && quote.is_none() => words.push(None),
                ';' | '|' | '&' if quote.is_none() => {
                    return Err(
                        "a pattern is for one command; write a rule for each, or quote the sign",
                    );
                }
                c => words[last].get_or_insert_default().push(c),
            }
        }
        let words: Vec<String> = words.into_iter().flatten().collect();
        match quote {
            Some(_) => Err("a quote in the command pattern is not closed"),
            None if words.is_empty() => Err("a command pattern cannot be empty"),
            None => Ok(Self(words)),
        }
    }
}

impl CommandPattern {
    pub fn words(&self) -> &[String] {
        &self.0
    }

    /// The words without a last `*`, and whether there is one.
    fn fixed(&self) -> (&[String], bool) {
        match self.0.split_last() {
            Some((last, fixed)) if last == "*" => (fixed, true),
            _ => (&self.0, false),
        }
    }

    pub fn matches<S: AsRef<str>>(&self, argv: &[S]) -> bool {
        let (fixed, open_ended) = self.fixed();
        (argv.len() == fixed.len() || open_ended && argv.len() > fixed.len())
            && starts_with(argv, fixed)
    }

    /// For what asks or denies: `git push --force *` also matches `git push origin --force`, and
    /// `rm -rf *` matches `rm -f -r x`.
    pub fn matches_loosely(&self, argv: &[&str]) -> bool {
        let (fixed, open_ended) = self.fixed();
        let is_another = |(program, name): (&String, &&str)| {
            !program.starts_with('-') && !name.starts_with('-') && !wildcard_matches(program, name)
        };
        if fixed.first().zip(argv.first()).is_some_and(is_another) {
            return false;
        }
        let (flags, words): (Vec<_>, Vec<_>) = fixed
            .iter()
            .cloned()
            .partition(|word| word.starts_with('-'));
        let (given, rest): (Vec<&str>, Vec<&str>) =
            argv.iter().partition(|word| word.starts_with('-'));
        let has_letter = |letter| {
            given
                .iter()
                .any(|word| !word.starts_with("--") && word.contains(letter))
        };
        let is_given = |flag: &String| {
            given
                .iter()
                .any(|word| wildcard_matches(flag, word) || word.split('=').next() == Some(flag))
                || flag.len() > 1
                    && flag[1..]
                        .chars()
                        .all(|c| c.is_alphanumeric() && has_letter(c))
        };
        self.matches(argv)
            || open_ended
                && flags.iter().all(is_given)
                && rest.len() >= words.len()
                && starts_with(&rest, &words)
    }
}

fn starts_with<S: AsRef<str>>(argv: &[S], patterns: &[String]) -> bool {
    patterns
        .iter()
        .zip(argv)
        .all(|(pattern, word)| wildcard_matches(pattern, word.as_ref()))
}

pub fn wildcard_matches(pattern: &str, text: &str) -> bool {
    let Some((head, pattern)) = pattern.split_once('*') else {
        return pattern == text;
    };
    let (middle, tail) = pattern.rsplit_once('*').unwrap_or(("", pattern));
    let inner = text
        .strip_prefix(head)
        .and_then(|rest| rest.strip_suffix(tail));
    inner
        .and_then(|inner| {
            middle
                .split('*')
                .try_fold(inner, |rest, part| Some(rest.split_once(part)?.1))
        })
        .is_some()
}

pub fn base_name(program: &str) -> &str {
    program.rsplit('/').next().unwrap_or(program)
}

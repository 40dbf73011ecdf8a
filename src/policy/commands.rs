//! Judges commands. These rules are a convenience: files and the network are the boundary.

use std::path::Path;

use serde::Deserialize;

use super::profile::{Commands, Rule, RuleAction};
use super::shell::{self, Word};

const MAX_NESTING: u8 = 8;
const SHELLS: [&str; 5] = ["sh", "bash", "dash", "zsh", "ksh"];
const SYSTEM_FOLDERS: [&str; 3] = ["/bin", "/usr/bin", "/usr/local/bin"];

/// Words to match one by one. `*` stands for any text, and a last `*` for any further words.
#[derive(Debug, Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct CommandPattern(Vec<String>);

impl TryFrom<String> for CommandPattern {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let words: Vec<String> = text.split_whitespace().map(Into::into).collect();
        if words.is_empty() { Err("a command pattern cannot be empty") } else { Ok(Self(words)) }
    }
}

impl CommandPattern {
    pub fn matches<S: AsRef<str>>(&self, argv: &[S]) -> bool {
        let (fixed, open_ended) = match self.0.split_last() {
            Some((last, fixed)) if last == "*" => (fixed, true),
            _ => (&self.0[..], false),
        };
        (argv.len() == fixed.len() || open_ended && argv.len() > fixed.len())
            && fixed.iter().zip(argv).all(|(pattern, word)| wildcard_matches(pattern, word.as_ref()))
    }
}

pub fn wildcard_matches(pattern: &str, text: &str) -> bool {
    let Some((head, pattern)) = pattern.split_once('*') else { return pattern == text };
    let (middle, tail) = pattern.rsplit_once('*').unwrap_or(("", pattern));
    let inner = text.strip_prefix(head).and_then(|rest| rest.strip_suffix(tail));
    inner
        .and_then(|inner| middle.split('*').try_fold(inner, |rest, part| Some(rest.split_once(part)?.1)))
        .is_some()
}

/// From harmless to forbidden. A script ranks as its worst part.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    ReadOnly,
    /// A rule allows it.
    Allowed,
    Ordinary,
    /// Asks in every mode.
    Ask(String),
    Deny(String),
}

#[derive(Debug)]
pub struct CommandRules {
    pub lists: Commands,
    pub rules: Vec<Rule>,
}

impl CommandRules {
    pub fn rank_script(&self, source: &str) -> Rank {
        self.script(source, MAX_NESTING)
    }

    /// Ranks a program that is about to run. `exe` is the file that the kernel loaded for it.
    pub fn rank_exec(&self, argv: &[String], exe: &Path, exe_is_trusted: bool) -> Rank {
        let mut words: Vec<Word> = argv.iter().map(|word| Word::literal(word)).collect();
        let Some(first) = words.first_mut() else { return Rank::Ordinary };
        if exe_is_trusted {
            first.text = base_name(&first.text).into();
        } else if !first.text.contains('/') {
            first.text = exe.to_string_lossy().into();
        }
        let by_name = self.command(&words, MAX_NESTING);
        // argv[0] is whatever the caller likes.
        words[0].text = exe.to_string_lossy().into();
        match self.command(&words, MAX_NESTING) {
            by_file @ (Rank::Ask(_) | Rank::Deny(_)) => by_name.max(by_file),
            _ => by_name,
        }
    }

    fn script(&self, source: &str, nesting_left: u8) -> Rank {
        let Some((script, nesting_left)) = shell::parse(source).zip(nesting_left.checked_sub(1)) else {
            return Rank::Ordinary;
        };
        let writes = script
            .outputs
            .iter()
            .any(|word| !["/dev/null", "/dev/stdout", "/dev/stderr"].contains(&&*word.text));
        let floor = match writes || script.assigned.iter().any(|name| changes_what_runs(name)) {
            true => Rank::Ordinary,
            false => Rank::ReadOnly,
        };
        script.commands.iter().map(|words| self.command(words, nesting_left)).fold(floor, Rank::max)
    }

    fn command(&self, words: &[Word], nesting_left: u8) -> Rank {
        let Some(first) = words.first() else { return Rank::ReadOnly };
        let name = base_name(&first.text);
        let folder = Path::new(&first.text).parent().and_then(Path::to_str).unwrap_or_default();
        let is_known_program = first.literal && (folder.is_empty() || SYSTEM_FOLDERS.contains(&folder));
        let (arguments, has_plain_flags) = past_global_flags(name, &words[1..]);
        let argv: Vec<&str> = [name].into_iter().chain(arguments.iter().map(|word| &*word.text)).collect();
        let as_written: Vec<&str> = words.iter().map(|word| &*word.text).collect();

        let applies = |rule: &&Rule| {
            let by_name = rule.action != RuleAction::Allow || is_known_program && has_plain_flags;
            rule.command.matches(&as_written) || by_name && rule.command.matches(&argv)
        };
        let own = match self.rules.iter().filter(applies).max_by_key(|rule| rule.action) {
            Some(rule) => {
                let reason = |verb| {
                    rule.reason.clone().unwrap_or(format!("the rule `{}` {verb}", rule.command.0.join(" ")))
                };
                Some(match rule.action {
                    RuleAction::Allow => Rank::Allowed,
                    RuleAction::Ask => Rank::Ask(reason("asks")),
                    RuleAction::Deny => Rank::Deny(reason("denies it")),
                })
            }
            None if self.lists.irreversible.iter().any(|pattern| pattern.matches(&argv)) => {
                Some(Rank::Ask(format!("undo cannot reverse `{}`", argv[..argv.len().min(2)].join(" "))))
            }
            None => None,
        };
        let inner =
            nesting_left.checked_sub(1).and_then(|nesting_left| self.wrapped(name, arguments, nesting_left));
        let is_read_only = || {
            has_plain_flags
                && self.lists.read_only.iter().any(|pattern| pattern.matches(&argv))
                && !has_writing_flag(name, arguments)
        };
        match (own, inner) {
            (Some(own), Some(inner @ (Rank::Ask(_) | Rank::Deny(_)))) => own.max(inner),
            (Some(own), _) => own,
            (None, Some(inner)) if is_known_program => inner,
            (None, Some(inner)) => inner.max(Rank::Ordinary),
            (None, None) if is_known_program && is_read_only() => Rank::ReadOnly,
            (None, None) => Rank::Ordinary,
        }
    }

    /// The rank of the command that a wrapper such as `timeout` or `sh -c` runs.
    fn wrapped(&self, name: &str, arguments: &[Word], nesting_left: u8) -> Option<Rank> {
        if SHELLS.contains(&name) {
            let [flags, script, ..] = arguments else { return None };
            let runs_text = flags.text.starts_with('-') && flags.text.ends_with('c') && script.literal;
            return runs_text.then(|| self.script(&script.text, nesting_left));
        }
        let own_words = match name {
            "env" => arguments.iter().take_while(|word| word.literal && word.text.contains('=')).count(),
            "timeout" => 1,
            "nice" if arguments.first()?.text == "-n" => 2,
            "nice" | "nohup" | "time" | "exec" | "command" | "xargs" => 0,
            _ => return None,
        };
        let (own, inner) = arguments.split_at_checked(own_words)?;
        if inner.first()?.text.starts_with('-') {
            return None;
        }
        let risky = name == "xargs"
            || own.iter().any(|word| word.text.split('=').next().is_some_and(changes_what_runs));
        Some(self.command(inner, nesting_left).max(if risky { Rank::Ordinary } else { Rank::ReadOnly }))
    }
}

pub fn base_name(program: &str) -> &str {
    program.rsplit('/').next().unwrap_or(program)
}

fn changes_what_runs(variable: &str) -> bool {
    let patterns = ["*PATH", "LD_*", "GIT_*", "*ENV", "*PAGER", "*_OPTIONS", "IFS", "HOME", "-*"];
    patterns.iter().any(|pattern| wildcard_matches(pattern, variable))
}

/// Skips git's flags before the subcommand. False if one of them can make git run something else.
fn past_global_flags<'a>(name: &str, mut arguments: &'a [Word]) -> (&'a [Word], bool) {
    let mut plain = true;
    while let Some(flag) =
        arguments.first().map(|word| &*word.text).filter(|flag| name == "git" && flag.starts_with('-'))
    {
        plain &= ["-C", "--no-pager", "-P", "--no-optional-locks", "--version"].contains(&flag);
        let takes_value =
            ["-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env"].contains(&flag);
        arguments = arguments.get(1 + usize::from(takes_value)..).unwrap_or_default();
    }
    (arguments, plain)
}

/// The flags with which an otherwise read-only program writes or runs something.
fn has_writing_flag(name: &str, arguments: &[Word]) -> bool {
    let flags: &[&str] = match name {
        "find" => &["-delete", "-exec*", "-ok*", "-fprint*", "-fls"],
        "sort" => &["-*o*"],
        "tree" => &["-*o*", "-*R*"],
        "rg" => &["--pre*", "--hostname-bin*"],
        "git" => &["--out*", "--ext-diff", "-O*", "--op*"],
        "date" => &["-s*", "--s*"],
        "file" => &["-*C*", "--comp*"],
        _ => return false,
    };
    arguments.iter().any(|word| !word.literal || flags.iter().any(|flag| wildcard_matches(flag, &word.text)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::profile::Profile;

    fn rules() -> CommandRules {
        let extra = "[[rule]]\ncommand='git commit *'\naction='deny'\nreason='no'\n\
                     [[rule]]\ncommand='cargo check *'\naction='allow'";
        let base: Profile = toml::from_str(include_str!("../../profiles/base.toml")).unwrap();
        CommandRules { lists: base.commands, rules: toml::from_str::<Profile>(extra).unwrap().rule }
    }

    #[test]
    fn a_script_ranks_as_its_worst_part() {
        let rules = rules();
        let table: [(Rank, &[&str]); 5] = [
            (
                Rank::ReadOnly,
                &["ls", "cd a && git -C . status | head -3 2>/dev/null", "find . -name x", "/bin/cat $f"],
            ),
            (Rank::Allowed, &["cargo check", "RUST_LOG=1 timeout 9 cargo check", "bash -lc 'cargo check'"]),
            (
                Rank::Ordinary,
                &[
                    "echo x > f",
                    "echo a && rm b",
                    "echo $(rm b)",
                    "find . -delete",
                    "sort -uo f",
                    "./ls",
                    "PATH=. ls",
                    "env LD_PRELOAD=x cargo check",
                    "git -c core.pager=x log",
                    "$cmd",
                    "echo 'open",
                ],
            ),
            (Rank::Ask("undo cannot reverse `git push`".into()), &["git push", "make && git -C x push -f"]),
            (
                Rank::Deny("no".into()),
                &["git commit", "/opt/git -c a=b commit", "sh -c 'env A=1 git commit -m x'"],
            ),
        ];
        for (rank, commands) in table {
            for command in commands {
                assert_eq!(rules.rank_script(command), rank, "{command}");
            }
        }
    }

    #[test]
    fn an_exec_is_judged_by_its_file_too() {
        let rank = |argv: [&str; 2], exe: &str, trusted| {
            rules().rank_exec(&argv.map(String::from), Path::new(exe), trusted)
        };
        assert_eq!(rank(["ls", "commit"], "/usr/bin/git", true), Rank::Deny("no".into()));
        assert_eq!(rank(["ls", "-l"], "/work/ls", false), Rank::Ordinary);
        assert_eq!(rank(["ls", "-l"], "/usr/bin/ls", true), Rank::ReadOnly);
    }
}

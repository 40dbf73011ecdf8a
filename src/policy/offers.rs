//! The pattern that an ask offers for a command. It fixes every word that says what the command does.

use super::command_facts::FACTS;
use super::known::KNOWN;
use super::patterns::{CommandPattern, base_name};
use super::programs::{self, Inner};
use super::shell::Word;
use crate::event::text::quote;

const ANY: &str = "*";
const MAX_WRAPPERS: u8 = 4;
const MAX_BYTES: usize = 100;

/// None where no pattern would be both narrow and of use, as for code on the command line.
pub fn for_command(words: &[Word]) -> Vec<String> {
    let argv = programs::plain_argv(words);
    let mut families = FACTS.offers.families.iter();
    if let Some(family) = families.find(|all| all.iter().any(|one| one.matches(&argv))) {
        return family.iter().map(|one| one.words().join(" ")).collect();
    }
    let Some(pattern) = pattern(words, MAX_WRAPPERS) else {
        return Vec::new();
    };
    let text = pattern.join(" ");
    let as_written: Vec<&str> = words.iter().map(|word| &*word.text).collect();
    let matches = |parsed: CommandPattern| parsed.matches(&as_written) || parsed.matches(&argv);
    if text.len() <= MAX_BYTES && CommandPattern::try_from(text.clone()).is_ok_and(matches) {
        vec![text]
    } else {
        Vec::new()
    }
}

fn pattern(words: &[Word], wrappers_left: u8) -> Option<Vec<String>> {
    let (first, rest) = words.split_first()?;
    let name = base_name(&first.text);
    let (arguments, has_plain_flags) = programs::past_global_flags(name, rest);
    if !has_plain_flags {
        return None;
    }
    let offers = &FACTS.offers;
    let up_to = |count: usize| fixed([first].into_iter().chain(arguments.get(..count)?));
    let open_after = |count: usize| Some([up_to(count)?, vec![ANY.into()]].concat());
    let around = |inner: &[Word]| {
        let own = up_to(arguments.len().checked_sub(inner.len())?)?;
        Some([own, pattern(inner, wrappers_left.checked_sub(1)?)?].concat())
    };
    let subcommand = arguments.first().filter(|word| !word.text.starts_with('-'));
    let head = [name, subcommand.map_or("", |word| &word.text)];
    let is_among = |patterns: &[CommandPattern]| patterns.iter().any(|one| one.matches(&head));

    if offers.exact_only.contains(name) && !programs::only_edits_files(name, arguments)
        || has_destructive_form(head)
    {
        return fixed(words);
    }
    if let Some(wrapped) = programs::wrapped(name, arguments) {
        return match wrapped.inner {
            Inner::Commands(commands) => around(commands.first()?),
            Inner::Script(_) => None,
        };
    }
    if is_among(&offers.runners) {
        let inner = &arguments[1..];
        return match inner.first() {
            Some(program) if !program.text.starts_with('-') => around(inner),
            _ => fixed(words),
        };
    }
    if offers.with_subcommands.contains(name) {
        let count = if is_among(&offers.groups) { 2 } else { 1 };
        return match arguments.get(count - 1) {
            Some(word) if subcommand.is_some() && !word.text.starts_with('-') => open_after(count),
            _ => fixed(words),
        };
    }
    if programs::is_interpreter(name) {
        return match Code::of(arguments) {
            Code::Inline => None,
            Code::Module(at) => around(&arguments[at..]),
            Code::File(at) => open_after(at + 1),
            Code::None => fixed(words),
        };
    }
    if KNOWN.wrapper.iter().any(|known| known.names.contains(name)) {
        return fixed(words);
    }
    if name == "sed" {
        return open_after(1).filter(|_| subcommand.is_none());
    }
    let is_word = |word: &Word| {
        word.text
            .chars()
            .all(|c| c.is_ascii_lowercase() || c == '-')
    };
    let has_subcommand = subcommand.is_some_and(is_word) && !FACTS.file_commands.contains(name);
    open_after(has_subcommand.into())
}

/// None if one of the words cannot be written in a pattern so that it matches only itself.
fn fixed<'a>(words: impl IntoIterator<Item = &'a Word>) -> Option<Vec<String>> {
    let write = |word: &Word| {
        let is_plain = word.literal && !word.text.contains(['*', ';', '\n']);
        is_plain.then(|| quote(&word.text).into_owned())
    };
    words.into_iter().map(write).collect()
}

/// Whether a pattern that starts so would also cover a command that destroys something.
fn has_destructive_form([name, subcommand]: [&str; 2]) -> bool {
    let kinds = FACTS.kind.iter().filter(|kind| kind.destructive);
    kinds.flat_map(|kind| &kind.commands).any(|pattern| {
        let words = pattern.words();
        let is_open = |word: &String| word == ANY || word.starts_with('-');
        words[0] == name
            && words
                .get(1)
                .is_none_or(|word| word == subcommand || is_open(word))
    })
}

/// The file that holds a running program's code. None if that is on its command line.
pub fn script_run_by(argv: &[String]) -> Option<&str> {
    let (program, arguments) = argv.split_first()?;
    if !programs::is_interpreter(base_name(program)) {
        return Some(program);
    }
    let words: Vec<_> = arguments.iter().map(|word| Word::literal(word)).collect();
    match Code::of(&words) {
        Code::File(at) => Some(&arguments[at]),
        _ => None,
    }
}

/// Where an interpreter gets its code, with the place of that argument.
pub enum Code {
    Inline,
    Module(usize),
    File(usize),
    None,
}

impl Code {
    pub fn of(arguments: &[Word]) -> Self {
        let offers = &FACTS.offers;
        for (at, word) in arguments.iter().enumerate() {
            if offers.module_flags.contains(&word.text) {
                return Self::Module(at + 1);
            }
            if offers.inline_flags.contains(&word.text) {
                return Self::Inline;
            }
            if !word.text.starts_with('-') {
                // After a flag, a word with no extension may be that flag's value.
                if word.text.contains([' ', '(', '{']) {
                    return Self::Inline;
                }
                if at == 0 || word.text.contains(['.', '/']) {
                    return Self::File(at);
                }
            }
        }
        Self::None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::shell;

    #[test]
    fn an_offer_fixes_the_words_that_say_what_runs() {
        let rows = [
            ("npm test -- --run", "npm test *"),
            ("npm run build", "npm run build *"),
            ("npm --silent install left-pad", "npm install *"),
            ("cargo +nightly test -p a", "cargo test *"),
            ("uv pip install x", "uv pip install *"),
            ("uv run pytest -q", "uv run pytest *"),
            ("uv run python -c 1", ""),
            ("npx tsc --noEmit", "npx tsc *"),
            ("npx -y node -e 1", ""),
            ("node scripts/seed.js 3", "node scripts/seed.js *"),
            ("node --check a.js", "node --check a.js *"),
            ("node --test", "node --test"),
            ("node -e 'f()'", ""),
            ("python3 -m pytest -x", "python3 -m pytest *"),
            ("python3 -m pip install x", "python3 -m pip install *"),
            ("python3 -W ignore -c 1", ""),
            ("sh test.sh", "sh test.sh *"),
            ("bash -c \"$x\"", ""),
            ("make", "make"),
            ("make -j4", "make -j4"),
            ("make test", "make test *"),
            ("./gradlew build", "./gradlew build *"),
            ("touch a", "touch *"),
            ("sed -i s/a/b/ f", "sed -i *"),
            ("rm -rf dist", "rm -rf dist"),
            ("rm *.log", ""),
            ("git reset --hard", "git reset --hard"),
            ("git checkout main", "git checkout main"),
            ("git fetch origin", "git fetch *"),
            ("git -c a=b fetch", ""),
            ("xargs rm", "xargs rm"),
            ("sudo -i", "sudo -i"),
            ("tool deploy now", "tool deploy *"),
            ("$tool x", ""),
            (
                "git commit -m x",
                "git add *; git commit *; git checkout -b *; git switch -c *",
            ),
        ];
        for (command, expected) in rows {
            let words = &shell::parse(command).unwrap().commands[0];
            assert_eq!(for_command(words).join("; "), expected, "{command}");
        }
    }
}

//! How programs read their arguments, by what `known` says of each.

use super::command_facts::FACTS;
use super::filters::{SedUse, awk_only_prints, sed_use};
use super::known::{KNOWN, Names, Wrapper};
use super::patterns::{base_name, wildcard_matches};
use super::shell::Word;
use crate::event::Host;

/// What a program runs on its caller's behalf.
pub enum Inner<'a> {
    Script(String),
    Commands(Vec<&'a [Word]>),
}

pub struct Wrapped<'a> {
    pub inner: Inner<'a>,
    /// False if the wrapper does more than run it: adds words, changes what a name means, or writes.
    pub is_transparent: bool,
}

pub fn is_shell(name: &str) -> bool {
    KNOWN.shells.contains(name)
}

/// Whether its arguments say which code it runs.
pub fn is_interpreter(name: &str) -> bool {
    is_shell(name) || KNOWN.readers.interpreters.contains(name)
}

/// A command as patterns see it: the program's bare name, and its words from the subcommand on.
pub fn plain_argv(words: &[Word]) -> Vec<&str> {
    let Some((first, rest)) = words.split_first() else {
        return Vec::new();
    };
    let name = base_name(&first.text);
    let (arguments, _) = past_global_flags(name, rest);
    let mut argv = split_dashed(name);
    argv.extend(arguments.iter().map(|word| word.text.as_str()));
    argv
}

/// Whether the command walks folders, and so opens files that it does not name.
pub fn is_search(argv: &[String]) -> bool {
    argv.first()
        .is_some_and(|program| KNOWN.searchers.contains(base_name(program)))
        || argv
            .get(1)
            .is_some_and(|word| KNOWN.search_subcommands.contains(word))
}

pub fn changes_what_runs(variable: &str) -> bool {
    KNOWN.run_variables.contains(variable)
}

/// Whether this runs whatever is typed into it, as a shell with no script does.
pub fn takes_typed_commands(name: &str, arguments: &[String]) -> bool {
    (is_shell(name) || KNOWN.repls.contains(name))
        && arguments.iter().all(|word| KNOWN.repl_flags.contains(word))
}

/// The commands by which this one does its work, and which a yes to it covers.
pub fn delegates_to(name: &str, arguments: &[String]) -> impl Iterator<Item = &'static str> {
    let all = KNOWN.delegation.iter();
    all.filter(move |known| known.program == name && arguments.contains(&known.argument))
        .map(|known| &*known.runs)
}

/// `git-push` is `git` and `push`. Any other name stands alone.
fn split_dashed(name: &str) -> Vec<&str> {
    match name.split_once('-') {
        Some((program, subcommand)) if KNOWN.dashed_subcommands.contains(program) => {
            vec![program, subcommand]
        }
        _ => vec![name],
    }
}

/// `list` holds patterns, with spaces between them.
pub fn is_among(list: &str, word: &str) -> bool {
    list.split_whitespace()
        .any(|pattern| wildcard_matches(pattern, word))
}

/// Splits the leading flags from what follows them. Their values are dropped.
fn split_flags<'a>(mut words: &'a [Word], with_value: &Names) -> (Vec<&'a Word>, &'a [Word]) {
    let mut flags = Vec::new();
    while let Some(flag) = words
        .first()
        .filter(|word| word.text.starts_with(['-', '+']))
    {
        let length = if with_value.contains(&flag.text) {
            2
        } else {
            1
        };
        words = words.get(length..).unwrap_or_default();
        if flag.text == "--" {
            break;
        }
        flags.push(flag);
    }
    (flags, words)
}

fn are_all_among(flags: &[&Word], list: &Names) -> bool {
    flags
        .iter()
        .all(|flag| flag.literal && list.contains(&flag.text))
}

/// The arguments from the subcommand on, and whether the flags before it are all harmless.
pub fn past_global_flags<'a>(name: &str, arguments: &'a [Word]) -> (&'a [Word], bool) {
    let Some(known) = KNOWN
        .global_flags
        .iter()
        .find(|known| known.names.contains(name))
    else {
        return (arguments, true);
    };
    let (flags, rest) = split_flags(arguments, &known.value_flags);
    (rest, are_all_among(&flags, &known.harmless_flags))
}

/// What this command runs in turn, if that can be told from its words.
pub fn wrapped<'a>(name: &str, arguments: &'a [Word]) -> Option<Wrapped<'a>> {
    if is_shell(name) {
        return wrapped_by_shell(arguments);
    }
    match name {
        "eval" => script(arguments, true),
        "find" => wrapped_by_find(arguments),
        _ => wrapped_by(
            KNOWN
                .wrapper
                .iter()
                .find(|known| known.names.contains(name))?,
            arguments,
        ),
    }
}

fn script(words: &[Word], is_transparent: bool) -> Option<Wrapped<'static>> {
    if !words.iter().all(|word| word.literal) {
        return None;
    }
    let texts: Vec<&str> = words.iter().map(|word| &*word.text).collect();
    Some(Wrapped {
        inner: Inner::Script(texts.join(" ")),
        is_transparent,
    })
}

/// `-c`, alone or among other letters.
fn is_script_flag(flag: &str) -> bool {
    !flag.starts_with("--") && flag.contains('c')
}

fn wrapped_by_shell(arguments: &[Word]) -> Option<Wrapped<'_>> {
    let (flags, rest) = split_flags(arguments, &KNOWN.shell_value_flags);
    flags.iter().find(|flag| is_script_flag(&flag.text))?;
    let loads_a_file = flags.iter().any(|flag| flag.text.ends_with("file"));
    script(rest.get(..1)?, !loads_a_file)
}

fn wrapped_by_find(arguments: &[Word]) -> Option<Wrapped<'_>> {
    let mut commands = Vec::new();
    for (at, word) in arguments.iter().enumerate() {
        let rest = &arguments[at + 1..];
        if is_among("-exec -execdir -ok -okdir", &word.text) && !rest.is_empty() {
            commands.extend(rest.split(|word| is_among("; +", &word.text)).next());
        }
    }
    (!commands.is_empty()).then_some(Wrapped {
        inner: Inner::Commands(commands),
        is_transparent: false,
    })
}

fn wrapped_by<'a>(wrapper: &Wrapper, arguments: &'a [Word]) -> Option<Wrapped<'a>> {
    let (flags, rest) = split_flags(arguments, &wrapper.value_flags);
    if let Some(last) = flags.last() {
        if wrapper.query_flags.contains(&last.text) {
            return None;
        }
        if wrapper.script_flags.contains(&last.text) {
            return script(rest, false);
        }
    }
    let is_assignment = |word: &&Word| wrapper.takes_assignments && word.text.contains('=');
    let assignments = rest.iter().take_while(is_assignment).count();
    let (own, inner) = rest.split_at_checked(wrapper.own_words + assignments)?;
    if inner.is_empty() {
        return None;
    }
    let is_harmless =
        |word: &Word| word.literal && !word.text.split('=').next().is_some_and(changes_what_runs);
    let has_harmless_flags = wrapper
        .harmless_flags
        .as_ref()
        .is_some_and(|list| are_all_among(&flags, list));
    Some(Wrapped {
        inner: Inner::Commands(vec![inner]),
        is_transparent: has_harmless_flags && own.iter().all(is_harmless),
    })
}

/// The script of `SHELL [FLAGS] -c [FLAGS] SCRIPT`.
pub fn shell_script(argv: &[String]) -> Option<&str> {
    let (_, words) = argv
        .split_first()
        .filter(|(shell, _)| is_shell(base_name(shell)))?;
    let (flags, rest) = words.split_at(words.iter().position(|word| !word.starts_with('-'))?);
    flags.iter().find(|flag| is_script_flag(flag))?;
    rest.first().map(String::as_str)
}

/// Whether an otherwise read-only program writes, or runs something, with these arguments.
pub fn writes_or_runs(name: &str, arguments: &[Word]) -> bool {
    let operands = arguments.iter().filter(|word| !word.text.starts_with('-'));
    // These have a language of their own.
    match name {
        "printf" => {
            return arguments
                .first()
                .is_some_and(|first| first.text.starts_with("-v"));
        }
        "sed" => return sed_use(arguments) != SedUse::Prints,
        "awk" | "gawk" | "mawk" => return !awk_only_prints(arguments),
        _ => {}
    }
    let Some(known) = KNOWN.writes.get(name) else {
        return false;
    };
    known
        .max_operands
        .is_some_and(|most| operands.count() > most)
        || arguments
            .iter()
            .any(|word| !word.literal || known.flags.contains(&word.text))
}

/// Whether it does nothing but make or change the files that it names.
pub fn only_edits_files(name: &str, arguments: &[Word]) -> bool {
    FACTS.file_commands.contains(name)
        || name == "sed" && sed_use(arguments) == SedUse::EditsInPlace
}

/// Whether it only asks a program for its version or its help.
pub fn is_query(name: &str, arguments: &[Word]) -> bool {
    let queries = &FACTS.queries;
    let [only] = arguments else { return false };
    queries.flags.contains(&only.text)
        || queries.short_flags.contains(&only.text) && queries.with_short_flags.contains(name)
        || only.text == "-V" && name.starts_with("python")
}

/// The hosts of a command that only fetches and prints. None for any other command.
pub fn plainly_fetched(name: &str, arguments: &[Word]) -> Option<Vec<Host>> {
    let known = &FACTS.local_fetch;
    if !known.names.contains(name) || !arguments.iter().all(|word| word.literal) {
        return None;
    }
    let are_known_letters = |word: &str| {
        let letters = word.strip_prefix('-');
        letters.is_some_and(|letters| letters.chars().all(|c| known.letters.contains(c)))
    };
    let mut hosts = Vec::new();
    let mut words = arguments.iter().map(|word| word.text.as_str());
    while let Some(word) = words.next() {
        if known.output_flags.contains(word) {
            words.next().filter(|file| *file == "/dev/null")?;
        } else if known.value_flags.contains(word) {
            // With either, a value names a file to read or to write.
            words
                .next()
                .filter(|value| !value.contains('@') && !value.contains("%output"))?;
        } else if !known.flags.contains(word) && !are_known_letters(word) {
            let host = Host::of_url(word).or_else(|| Host::of_url(&format!("http://{word}")));
            hosts.push(host?);
        }
    }
    Some(hosts).filter(|hosts| !hosts.is_empty())
}

/// Whether a wrapper only adds file names to commands that no word can make write, as `xargs grep` does.
pub fn only_adds_words(name: &str, arguments: &[Word], commands: &[&[Word]]) -> bool {
    let is_own = |word: &&Word| !word.text.starts_with("-exec");
    let own: Vec<Word> = arguments.iter().filter(is_own).cloned().collect();
    KNOWN.word_adders.contains(name)
        && commands.iter().all(|words| never_writes(words))
        && !writes_or_runs(name, &own)
}

/// Whether a read-only program stays so, whatever words are added to its command.
fn never_writes(words: &[Word]) -> bool {
    let anything = Word {
        text: "-v".into(),
        literal: false,
    };
    words
        .first()
        .is_some_and(|name| !writes_or_runs(&name.text, &[anything]))
}

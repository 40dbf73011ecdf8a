//! How particular programs read their arguments.

use super::patterns::{base_name, wildcard_matches};
use super::shell::Word;

const SEARCHERS: [&str; 12] = [
    "grep", "egrep", "fgrep", "rg", "ugrep", "ag", "ack", "find", "bfs", "fd", "du", "tree",
];

/// Whether the command walks folders, and so opens files that it does not name.
pub fn is_search(argv: &[String]) -> bool {
    argv.first()
        .is_some_and(|program| SEARCHERS.contains(&super::base_name(program)))
        || argv.get(1).is_some_and(|word| word == "grep")
}

pub const SHELLS: [&str; 7] = ["sh", "bash", "dash", "zsh", "ksh", "ash", "fish"];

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

/// A wrapper's names, its flags that take a value, its harmless flags, and its own words after those.
#[rustfmt::skip]
const WRAPPERS: [(&[&str], &str, Option<&str>, usize); 11] = [
    (&["env"], "-u --unset -C --chdir -a --argv0", Some("-u --unset* -C --chdir* -v"), 0),
    (&["timeout"], "-s --signal -k --kill-after", Some("*"), 1),
    (&["nice", "ionice", "stdbuf"], "-n --adjustment -c --class -i -o -e", Some("*"), 0),
    (&["time"], "-f --format -o --output", Some("-p -v -f --format* --verbose"), 0),
    (&["nohup", "setsid", "command", "builtin"], "", Some("*"), 0),
    (&["exec"], "-a", Some(""), 0),
    (&["xargs"], "-a -d -E -I -L -n -P -s --arg-file --delimiter --max-args --max-procs", None, 0),
    (&["sudo", "doas"], "-u -g -C -D -h -p -U --user --group", None, 0),
    (&["flock", "chrt", "taskset"], "-w -E", None, 1),
    (&["npx", "bunx", "uvx"], "-p --package --from --with", None, 0),
    (&["ld.so", "ld-linux*"], "--library-path --preload --argv0", None, 0),
];

/// Flags that come before a subcommand: those that take a value, and those that cannot change what runs.
#[rustfmt::skip]
const GLOBAL_FLAGS: [(&[&str], &str, &str); 8] = [
    (&["git"], "-C -c --git-dir --work-tree --namespace --config-env --attr-source",
        "-C -P --no-pager --no-optional-locks --literal-pathspecs --version"),
    (&["cargo"], "--color --config -C -Z", "+* -q -v -vv --quiet --verbose --color* --locked --frozen --offline"),
    (&["npm", "pnpm", "yarn", "bun"], "--prefix -w --workspace -C --dir -F --filter --cwd --registry --loglevel --userconfig --tag --access",
        "-s --silent -q --quiet --prefix* -w --workspace* -C --dir* -F --filter* --cwd* -r --loglevel*"),
    (&["docker", "podman"], "-c --context -H --host --config -l --log-level", ""),
    (&["kubectl", "helm"], "-n --namespace --context --kube-context --kubeconfig --cluster --user -s --server --as", "-n --namespace*"),
    (&["gh", "glab"], "-R --repo", "-R --repo*"),
    (&["aws", "gcloud"], "--profile --region --project --output --endpoint-url", ""),
    (&["uv", "poetry", "terraform", "tofu", "pulumi"], "--directory --project -C --cwd", "-q --quiet --offline -chdir=*"),
];

/// `list` holds patterns, with spaces between them.
pub fn is_among(list: &str, word: &str) -> bool {
    list.split_whitespace()
        .any(|pattern| wildcard_matches(pattern, word))
}

/// Splits the leading flags from what follows them. Their values are dropped.
fn split_flags<'a>(mut words: &'a [Word], with_value: &str) -> (Vec<&'a Word>, &'a [Word]) {
    let mut flags = Vec::new();
    while let Some(flag) = words
        .first()
        .filter(|word| word.text.starts_with(['-', '+']))
    {
        words = words
            .get(1 + usize::from(is_among(with_value, &flag.text))..)
            .unwrap_or_default();
        if flag.text == "--" {
            break;
        }
        flags.push(flag);
    }
    (flags, words)
}

fn are_all_among(flags: &[&Word], list: &str) -> bool {
    flags
        .iter()
        .all(|flag| flag.literal && is_among(list, &flag.text))
}

/// The arguments from the subcommand on, and whether the flags before it are all harmless.
pub fn past_global_flags<'a>(name: &str, arguments: &'a [Word]) -> (&'a [Word], bool) {
    GLOBAL_FLAGS
        .iter()
        .find(|(names, ..)| names.contains(&name))
        .map_or((arguments, true), |(_, with_value, harmless)| {
            let (flags, rest) = split_flags(arguments, with_value);
            (rest, are_all_among(&flags, harmless))
        })
}

pub fn wrapped<'a>(name: &str, arguments: &'a [Word]) -> Option<Wrapped<'a>> {
    let script = |words: &[Word], is_plain: bool| {
        let text = words
            .iter()
            .map(|word| &*word.text)
            .collect::<Vec<_>>()
            .join(" ");
        let is_literal = words.iter().all(|word| word.literal);
        is_literal.then_some(Wrapped {
            inner: Inner::Script(text),
            is_transparent: is_plain,
        })
    };
    if SHELLS.contains(&name) {
        let (flags, rest) = split_flags(arguments, "-o +o -O +O -*eo -*uo --rcfile --init-file");
        flags
            .iter()
            .find(|flag| !flag.text.starts_with("--") && flag.text.contains('c'))?;
        return script(
            rest.get(..1)?,
            !flags.iter().any(|flag| flag.text.ends_with("file")),
        );
    }
    if name == "eval" {
        return script(arguments, true);
    }
    if name == "find" {
        let starts = (1..arguments.len())
            .filter(|at| is_among("-exec -execdir -ok -okdir", &arguments[at - 1].text));
        let commands: Vec<_> = starts
            .filter_map(|at| {
                arguments[at..]
                    .split(|word| is_among("; +", &word.text))
                    .next()
            })
            .collect();
        return (!commands.is_empty()).then_some(Wrapped {
            inner: Inner::Commands(commands),
            is_transparent: false,
        });
    }
    let (_, with_value, harmless, own_words) = WRAPPERS
        .iter()
        .find(|(names, ..)| names.iter().any(|known| wildcard_matches(known, name)))?;
    let (flags, rest) = split_flags(arguments, with_value);
    match (name, flags.last().map(|flag| &*flag.text)) {
        ("command", Some("-v" | "-V")) => return None,
        ("env", Some("-S")) => return script(rest, false),
        _ => {}
    }
    let assignments = rest
        .iter()
        .take_while(|word| is_among("env sudo", name) && word.text.contains('='))
        .count();
    let (own, inner) = rest
        .split_at_checked(own_words + assignments)
        .filter(|(_, inner)| !inner.is_empty())?;
    let is_transparent = harmless.is_some_and(|harmless| are_all_among(&flags, harmless))
        && own.iter().all(|word| {
            word.literal && !word.text.split('=').next().is_some_and(changes_what_runs)
        });
    Some(Wrapped {
        inner: Inner::Commands(vec![inner]),
        is_transparent,
    })
}

/// The script of `SHELL [FLAGS] -c [FLAGS] SCRIPT`.
pub fn shell_script(argv: &[String]) -> Option<&str> {
    let (_, words) = argv
        .split_first()
        .filter(|(shell, _)| SHELLS.contains(&base_name(shell)))?;
    let (flags, rest) = words.split_at(words.iter().position(|word| !word.starts_with('-'))?);
    let runs_text = flags
        .iter()
        .any(|flag| !flag.starts_with("--") && flag.contains('c'));
    rest.first().filter(|_| runs_text).map(String::as_str)
}

pub fn changes_what_runs(variable: &str) -> bool {
    is_among(
        "*PATH LD_* GIT_* *ENV *PAGER *EDITOR *_OPTIONS *OPT *OPTS *_WRAPPER *_RUNNER RUSTC CC HOME SHELL PS4 XDG_*",
        variable,
    )
}

/// Whether an otherwise read-only program writes, or runs something, with these arguments.
pub fn writes_or_runs(name: &str, arguments: &[Word]) -> bool {
    let operands = || arguments.iter().filter(|word| !word.text.starts_with('-'));
    let flags = match name {
        "find" => "-delete -exec* -ok* -fprint* -fls",
        "sort" => "-*o*",
        "tree" => "-*o* -*R*",
        "rg" => "--pre* --hostname-bin*",
        "fd" => "-*x* -*X*",
        "git" => "--out* --ext-diff -O* --op* --filters --textconv",
        "date" => "-s* --s*",
        "file" => "-*C* --comp*",
        "printf" => {
            return arguments
                .first()
                .is_some_and(|first| first.text.starts_with("-v"));
        }
        // Their second operand is an output.
        "uniq" | "xxd" if operands().count() > 1 => return true,
        "uniq" | "xxd" => "",

        "sed" => {
            let has_flag =
                |word: &Word| word.text.starts_with('-') && !is_among("-n -E -r -nE", &word.text);
            return !operands()
                .next()
                .is_some_and(|script| sed_only_prints(&script.text))
                || arguments.iter().any(|word| !word.literal || has_flag(word));
        }
        _ => return false,
    };
    arguments
        .iter()
        .any(|word| !word.literal || is_among(flags, &word.text))
}

/// Addresses with `p`, `d` or `q`, or a plain substitution.
fn sed_only_prints(script: &str) -> bool {
    let is_plain = |text: &str| {
        text.chars()
            .all(|c| c.is_ascii_digit() || ",;$pdqgI! ".contains(c))
    };
    let parts: Vec<&str> = script.split('/').collect();
    match parts[..] {
        _ if script.contains("\\/")
            || parts
                .iter()
                .any(|part| part.matches('[').count() != part.matches(']').count()) =>
        {
            false
        }
        ["s", _, _, flags] => is_plain(flags),
        _ => parts.len() % 2 == 1 && parts.iter().step_by(2).all(|part| is_plain(part)),
    }
}

/// Whether a read-only program stays so, whatever words are added to its command.
pub fn never_writes(words: &[Word]) -> bool {
    words.first().is_some_and(|name| {
        !writes_or_runs(
            &name.text,
            &[Word {
                text: "-v".into(),
                literal: false,
            }],
        )
    })
}

/// Whether this runs whatever is typed into it, as a shell with no script does.
pub fn takes_typed_commands(name: &str, arguments: &[String]) -> bool {
    let is_interpreter = SHELLS.contains(&name)
        || is_among(
            "python python2* python3* node irb ruby perl lua php deno",
            name,
        );
    is_interpreter
        && arguments.iter().all(|word| {
            is_among(
                "- -i -l -il -li -s -q -u -f --login --norc --noprofile --interactive",
                word,
            )
        })
}

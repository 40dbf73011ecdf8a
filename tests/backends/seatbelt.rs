//! Parses the generated profile, and works out its answers for files: of the rules that match, the last one counts.

use std::iter::Peekable;
use std::str::Chars;

use crate::harness::{STORE, World};

#[derive(Debug)]
enum Form {
    Word(String),
    List(Vec<Form>),
}

fn parse(text: &mut Peekable<Chars>, is_nested: bool) -> Vec<Form> {
    let mut forms = Vec::new();
    loop {
        match text.next() {
            None => return (!is_nested).then_some(forms).expect("a list is not closed"),
            Some(')') => return is_nested.then_some(forms).expect("a bracket too many"),
            Some('(') => forms.push(Form::List(parse(text, true))),
            Some(';') => drop(text.find(|c| *c == '\n')),
            Some('"') => {
                let next = || match text.next().expect("a string is not closed") {
                    '"' => None,
                    '\\' => Some(
                        text.next()
                            .filter(|c| "\\\"".contains(*c))
                            .expect("an unknown escape"),
                    ),
                    c => Some(c),
                };
                forms.push(Form::Word(std::iter::from_fn(next).collect()));
            }
            Some(c) if c.is_whitespace() => {}
            Some(c) => {
                let rest = std::iter::from_fn(|| {
                    text.next_if(|c| !c.is_whitespace() && !"()".contains(*c))
                });
                forms.push(Form::Word([c].into_iter().chain(rest).collect()));
            }
        }
    }
}

impl Form {
    fn parts(&self) -> (Vec<&str>, Vec<&Self>) {
        let Self::List(all) = self else {
            panic!("{self:?} is no list")
        };
        let words = all.iter().filter_map(|form| {
            if let Self::Word(word) = form {
                Some(&**word)
            } else {
                None
            }
        });
        (
            words.collect(),
            all.iter()
                .filter(|form| matches!(form, Self::List(_)))
                .collect(),
        )
    }

    fn matches(&self, path: &str) -> bool {
        let (words, inner) = self.parts();
        match words[..] {
            ["literal", whole] => path == whole,
            ["subpath", top] => std::path::Path::new(path).starts_with(top),
            ["regex", pattern] => regex::Regex::new(pattern).unwrap().is_match(path),
            ["require-all"] => inner.iter().all(|filter| filter.matches(path)),
            ["require-not"] => !inner[0].matches(path),
            ["extension", _] => false,
            _ => panic!("an unknown filter: {self:?}"),
        }
    }
}

fn allows(rules: &[Form], operation: &str, path: &str) -> bool {
    let covers = |name: &&str| {
        *name == "default"
            || *name == operation
            || name
                .strip_suffix('*')
                .is_some_and(|start| operation.starts_with(start))
    };
    let mut rules = rules.iter().rev().map(Form::parts);
    let last = rules.find(|(words, filters)| {
        words[1..].iter().any(covers)
            && (filters.is_empty() || filters.iter().any(|filter| filter.matches(path)))
    });
    last.unwrap().0[0] == "allow"
}

#[test]
fn the_profile_gives_the_answers_of_the_policy() {
    let mut world = World::new();
    world.workspace = world.path(r#"~/it's "a") (allow default) \ [x]+é"#);
    world.write("notes", "");
    world.write("~/notes/plan", "");
    world.write("~/.codex/config.toml", "");
    world.bare("git init -q; git init -q sub").ok();
    world.config("[files]\nread = ['~/notes']\nhide = ['private/*.txt']\nprotect = ['deploy/**']");
    let profile = world
        .chiton(&["policy", "seatbelt", "--profile", "codex"])
        .ok()
        .out;
    let rules = parse(&mut profile.chars().peekable(), false);
    assert_eq!(
        [rules[0].parts().0, rules[1].parts().0],
        [["version", "1"], ["deny", "default"]]
    );
    assert!(
        rules[2..]
            .iter()
            .map(Form::parts)
            .all(|(words, _)| ["allow", "deny"].contains(&words[0]) && words[1] != "default")
    );

    for (name, may_make) in [("new/.git", true), (".git", false)] {
        let path = format!("/private{}", world.path(name).display());
        assert_eq!(
            allows(&rules, "file-write-create", &path),
            may_make,
            "{name}"
        );
    }
    assert!(profile.contains("com.apple.trustd.agent") && !profile.contains("TIOCSTI"));

    let store = format!("~/{STORE}/timeline.db");
    #[rustfmt::skip]
    let expected = [
        ("notes", "rw"), ("src/new.rs", "rw"), (".git/index", "rw"), ("private/a.md", "rw"), ("/tmp/chiton-session/a", "rw"),
        ("/usr/bin/env", "r"), ("/etc/hosts", "r"), ("~/notes/plan", "r"), ("~/.gitconfig", "r"), ("deploy/a/b", "r"), (".git/config", "r"),
        (".git/hooks/pre-commit", "r"), ("sub/.git/Hooks/x", "r"), (".mcp.json", "r"), (".chiton.toml", "r"),
        ("new/.git", "rw"), ("new/.git/config", "rw"), ("~/.codex/config.toml", "rw"), ("~/.codex/hooks.json", "r"),
        ("/var/folders/ab/cd/T/chiton-session/tmp.1", "rw"), ("/var/folders/ab/cd/T/tmp.1", ""),
        ("private/a.txt", ""), ("~/diary", ""), ("~/.ssh/id", ""), (&store, ""), ("/dev/ttys001", ""),
    ];
    for (name, rights) in expected {
        let path = world.path(name).to_str().unwrap().to_owned();
        let path = if ["/tmp", "/var", "/etc"]
            .iter()
            .any(|link| path.starts_with(link))
        {
            format!("/private{path}")
        } else {
            path
        };
        let found = [("file-read-data", 'r'), ("file-write-data", 'w')]
            .into_iter()
            .filter(|(operation, _)| allows(&rules, operation, &path));
        assert_eq!(
            found.map(|(_, letter)| letter).collect::<String>(),
            rights,
            "{name}"
        );
    }
}

//! The shape of the source, as `docs/architecture.md` gives it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use regex::Regex;

/// From the bottom. A module may use only those in earlier rows.
const LAYERS: [&[&str]; 9] = [
    &["error", "progress", "seen", "sync", "testing"],
    &["os", "wakeup"],
    &["event"],
    &["policy", "process", "terminal", "timeline"],
    &["approvals", "calls", "changes", "desktop", "lineage"],
    &["gate", "protocol", "review"],
    &["agents", "network", "sandbox"],
    &["session", "ui"],
    &["cli"],
];
const MAX_FILES_FOR_A_TYPE: usize = 5;

/// Each file's path below `src`, and its code without comments and unit tests.
fn sources() -> BTreeMap<PathBuf, String> {
    let top = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let comment = Regex::new(r"(?m)^\s*//.*").unwrap();
    let mut sources = BTreeMap::new();
    let mut pending = vec![top.clone()];
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|kind| kind == "rs") && !path.ends_with("main.rs") {
            let text = std::fs::read_to_string(&path).unwrap();
            let code = text.split("mod tests {").next().unwrap();
            sources.insert(
                path.strip_prefix(&top).unwrap().into(),
                comment.replace_all(code, "").into(),
            );
        }
    }
    assert!(
        sources.len() > 200,
        "only {} files were found",
        sources.len()
    );
    sources
}

/// The names that follow `prefix::`, with each one of a `{…}` list.
fn names_after(prefix: &str, code: &str) -> BTreeSet<String> {
    let path = Regex::new(&format!(r"(?:^|[^:\w]){prefix}::(\w+|\{{[^;]*)")).unwrap();
    let nested = Regex::new(r"::(\{[^}]*\}|\w+)").unwrap();
    let word = Regex::new(r"\w+").unwrap();
    let mut names = BTreeSet::new();
    for found in path.captures_iter(code) {
        let list = nested.replace_all(&found[1], "");
        names.extend(word.find_iter(&list).map(|name| name.as_str().to_owned()));
    }
    names
}

fn module_of(file: &Path) -> &str {
    file.iter()
        .next()
        .unwrap()
        .to_str()
        .unwrap()
        .trim_end_matches(".rs")
}

fn imports_against_the_layers(file: &Path, code: &str) -> Vec<String> {
    let layer = |module: &str| {
        let found = LAYERS.iter().position(|row| row.contains(&module));
        found.unwrap_or_else(|| panic!("give `{module}` a layer"))
    };
    let own = module_of(file);
    let mut used = names_after("crate", code);
    used.retain(|module| module != own && layer(module) >= layer(own));
    used.iter()
        .map(|module| format!("{} uses {module}", file.display()))
        .collect()
}

#[test]
fn a_module_uses_only_lower_layers() {
    let sample = imports_against_the_layers(
        "ui/a.rs".as_ref(),
        "use crate::{event::{Body, Mode}, session};",
    );
    assert_eq!(sample, ["ui/a.rs uses session"]);
    let sources = sources();
    let faults: Vec<_> = sources
        .iter()
        .flat_map(|(file, code)| imports_against_the_layers(file, code))
        .collect();
    assert_eq!(faults, [""; 0]);
}

#[test]
fn the_screen_reaches_a_session_only_by_the_protocol() {
    for (file, code) in sources().iter().filter(|(file, _)| module_of(file) == "ui") {
        assert!(
            !names_after("crate", code).contains("gate"),
            "{}",
            file.display()
        );
    }
}

/// For each file or folder directly in `folder`, those beside it that it uses. A name that `mod.rs`
/// passes on counts as its own file's. `mod.rs` itself joins the others, and is left out.
fn uses_within(
    folder: &Path,
    sources: &BTreeMap<PathBuf, String>,
) -> BTreeMap<String, BTreeSet<String>> {
    let mut homes = BTreeMap::new();
    let import = Regex::new(r"use (?:self::)?(\w+)::([^;]*);").unwrap();
    let word = Regex::new(r"\w+").unwrap();
    for found in import.captures_iter(&sources[&folder.join("mod.rs")]) {
        for name in word.find_iter(&found[2]) {
            homes.insert(name.as_str().to_owned(), found[1].to_owned());
        }
    }
    let absolute = format!("crate::{}", folder.display()).replace('/', "::");
    let mut uses = BTreeMap::<String, BTreeSet<String>>::new();
    for (file, code) in sources {
        let Ok(below) = file.strip_prefix(folder) else {
            continue;
        };
        let own = module_of(below);
        if own == "mod" {
            continue;
        }
        let depth = below.iter().count() - usize::from(below.ends_with("mod.rs"));
        let mut names = names_after(&vec!["super"; depth].join("::"), code);
        names.extend(names_after(&absolute, code));
        let others = names
            .iter()
            .map(|name| homes.get(name).unwrap_or(name))
            .filter(|other| *other != own);
        uses.entry(own.into()).or_default().extend(others.cloned());
    }
    uses
}

/// What is left when the files that are in no loop have been taken away.
fn loops(mut uses: BTreeMap<String, BTreeSet<String>>) -> BTreeMap<String, BTreeSet<String>> {
    loop {
        let before = uses.clone();
        uses.retain(|file, used| {
            used.retain(|other| before.contains_key(other));
            !used.is_empty() && before.values().any(|used| used.contains(file))
        });
        if uses == before {
            return uses;
        }
    }
}

#[test]
fn no_files_in_a_folder_import_each_other_in_a_loop() {
    let sample = [
        ("a/mod.rs", "pub use x::X;"),
        ("a/x.rs", "use super::y::Y;"),
        ("a/y.rs", "use super::{X, Z};"),
    ];
    let sample = sample
        .map(|(file, code)| (PathBuf::from(file), code.to_owned()))
        .into();
    assert_eq!(loops(uses_within("a".as_ref(), &sample)).len(), 2);

    let sources = sources();
    let mut found = BTreeMap::new();
    for folder in sources
        .keys()
        .filter(|file| file.ends_with("mod.rs"))
        .filter_map(|file| file.parent())
    {
        found.insert(folder, loops(uses_within(folder, &sources)));
    }
    found.retain(|_, files| !files.is_empty());
    assert!(found.is_empty(), "{found:?}");
}

#[test]
fn no_type_is_implemented_across_more_than_a_handful_of_files() {
    let inherent = Regex::new(r"(?m)^impl(?:<[^>]*>)? (?:\w+::)*(\w+)(?:<[^>]*>)? \{").unwrap();
    let sources = sources();
    let mut files = BTreeMap::<_, BTreeSet<_>>::new();
    for (file, code) in &sources {
        for found in inherent.captures_iter(code) {
            files
                .entry((module_of(file), found[1].to_owned()))
                .or_default()
                .insert(file);
        }
    }
    assert!(files.contains_key(&("gate", "Gate".into())));
    files.retain(|_, files| files.len() > MAX_FILES_FOR_A_TYPE);
    assert!(files.is_empty(), "{files:?}");
}

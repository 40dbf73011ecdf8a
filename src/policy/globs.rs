//! A glob that costs next to nothing until a path comes along that could match it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::OnceLock;

use globset::{Glob, GlobBuilder, GlobMatcher, GlobSet};
use memchr::memmem::Finder;

/// Only a longer pattern can exceed the limits of the regex compiler.
const SURE_TO_COMPILE: usize = 200;

pub fn glob(pattern: &str) -> Result<Glob, globset::Error> {
    GlobBuilder::new(pattern).literal_separator(true).build()
}

/// Roughly which bytes a text holds, which rules most needles out at once.
#[derive(Debug, Clone, Copy)]
pub struct Letters(u64);

impl Letters {
    pub fn of(text: &[u8]) -> Self {
        Self(text.iter().fold(0, |set, byte| set | 1 << (byte % 61)))
    }
}

/// Matches the paths that a pattern names, and all that is beneath them.
#[derive(Debug, Clone)]
pub struct TreeGlob {
    globs: [Glob; 2],
    /// Text that every match holds.
    needle: Finder<'static>,
    letters: Letters,
    matchers: OnceLock<[GlobMatcher; 2]>,
}

/// The longest literal run before any class, choice or escape.
fn needle(pattern: &str) -> &str {
    let plain = pattern.split(['[', '{', '\\']).next().unwrap_or_default();
    plain
        .split(['*', '?'])
        .map(|run| run.trim_matches('/'))
        .max_by_key(|run| run.len())
        .unwrap_or_default()
}

impl TreeGlob {
    pub fn new(pattern: &str) -> Result<Self, globset::Error> {
        let globs = [glob(pattern)?, glob(&format!("{pattern}/**"))?];
        if pattern.len() > SURE_TO_COMPILE {
            GlobSet::new(&globs)?;
        }
        let needle = Finder::new(needle(pattern)).into_owned();
        Ok(Self {
            globs,
            letters: Letters::of(needle.needle()),
            needle,
            matchers: OnceLock::new(),
        })
    }

    /// `letters` are at least those of `path`.
    pub fn matches(&self, path: &[u8], letters: Letters) -> bool {
        let compile = || self.globs.each_ref().map(Glob::compile_matcher);
        self.letters.0 & !letters.0 == 0
            && self.needle.find(path).is_some()
            && self
                .matchers
                .get_or_init(compile)
                .iter()
                .any(|matcher| matcher.is_match(OsStr::from_bytes(path)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn the_needle_rules_no_match_out(
            pattern in prop::collection::vec(select(&["a", "b", "/", "*", "**/", "/**", "?", "[!a]", "{a,b/a}", "\\a"][..]), 1..5),
            paths in prop::collection::vec("[ab]{1,2}(/[ab]{1,2}){0,2}", 40),
        ) {
            let tree = TreeGlob::new(&pattern.concat()).unwrap();
            let plain = tree.globs.each_ref().map(Glob::compile_matcher);
            for path in paths {
                prop_assert_eq!(tree.matches(path.as_bytes(), Letters::of(path.as_bytes())), plain.iter().any(|glob| glob.is_match(&path)), "{}", path);
            }
        }
    }
}

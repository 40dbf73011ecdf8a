//! Finds secrets in text: values that are known to be secret, and the shapes of common tokens.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::sync::lock;

/// A shorter value would be found in ordinary text.
pub const MIN_SECRET: usize = 8;
const MAX_SECRET: usize = 16 << 10;
/// Older values give way.
const MAX_KNOWN: usize = 512;
const SECRET_NAMES: [&str; 6] = ["TOKEN", "KEY", "SECRET", "PASSWORD", "PASSWD", "CREDENTIAL"];

/// How a token starts, and how many more characters it has at least.
#[rustfmt::skip]
const SHAPES: [(&str, usize); 28] = [
    ("sk-", 20), ("sk_live_", 16), ("sk_test_", 16), ("rk_live_", 16), ("ghp_", 20), ("gho_", 20), ("ghu_", 20),
    ("ghs_", 20), ("ghr_", 20), ("github_pat_", 20), ("glpat-", 20), ("xoxb-", 20), ("xoxp-", 20), ("xoxa-", 20),
    ("xapp-", 20), ("AKIA", 16), ("ASIA", 16), ("AIza", 30), ("ya29.", 20), ("npm_", 30), ("pypi-", 30), ("hf_", 30),
    ("hvs.", 20), ("dop_v1_", 30), ("eyJ", 40), ("Bearer ", 16), ("bearer ", 16), ("Authorization: Basic ", 8),
];
const KEY_HEAD: &str = "PRIVATE KEY-----";

/// One list for the process, as every place that stores or exports text must know all of it.
static KNOWN: Mutex<Option<Arc<[String]>>> = Mutex::new(None);

pub fn known() -> Arc<[String]> {
    lock(&KNOWN).get_or_insert_default().clone()
}

pub fn learn(value: &str) {
    let mut known = lock(&KNOWN);
    let old = known.as_deref().unwrap_or_default();
    if (MIN_SECRET..=MAX_SECRET).contains(&value.len()) && !old.iter().any(|known| known == value) {
        *known = Some(
            old.iter()
                .skip(usize::from(old.len() == MAX_KNOWN))
                .cloned()
                .chain([value.into()])
                .collect(),
        );
    }
}

/// False for the likes of `lm-studio` and `not-needed`, which stand where a server wants no key.
pub fn is_unguessable(value: &str) -> bool {
    value.len() >= 2 * MIN_SECRET
        || value.len() >= MIN_SECRET && value.contains(|c: char| c.is_ascii_digit())
}

pub fn is_secret_name(name: &str) -> bool {
    let name = name.to_uppercase();
    SECRET_NAMES
        .iter()
        .any(|word| name.split('_').any(|part| part.ends_with(word)))
}

pub fn is_secret_variable(name: &str, value: &str) -> bool {
    is_secret_name(name)
        && is_unguessable(value)
        && !value.starts_with(['/', '~'])
        && !value.contains("://")
}

pub fn learn_variable(name: &str, value: &str) {
    if is_secret_variable(name, value) {
        learn(value);
    }
}

pub fn learn_environment() {
    for (name, value) in std::env::vars_os() {
        learn_variable(&name.to_string_lossy(), &value.to_string_lossy());
    }
}

/// With `unfinished`, a token counts before all of it has come.
pub fn shapes(text: &str, unfinished: bool) -> Vec<Range<usize>> {
    let bytes = text.as_bytes();
    let mut found = Vec::new();
    let mut at = 0;
    while at < bytes.len() {
        let starts_word = at == 0 || !bytes[at - 1].is_ascii_alphanumeric();
        let shapes = || {
            SHAPES
                .iter()
                .filter(|(start, _)| start.as_bytes()[0] == bytes[at])
        };
        let token = || shapes().find_map(|shape| token(&bytes[at..], *shape, unfinished));
        match (starts_word && bytes[at].is_ascii_alphabetic())
            .then(token)
            .flatten()
        {
            Some(token) => {
                found.push(at + token.start..at + token.end);
                at += token.end;
            }
            None => at += 1,
        }
    }
    found.extend(
        text.match_indices(KEY_HEAD)
            .flat_map(|(at, _)| key_lines(text, at)),
    );
    found
}

fn token(text: &[u8], (start, least): (&str, usize), unfinished: bool) -> Option<Range<usize>> {
    let is_header = start.ends_with(' ');
    let signs: &[u8] = if is_header || start == "eyJ" || start.ends_with('.') {
        b"-_.+/="
    } else {
        b"-_"
    };
    let rest = text.strip_prefix(start.as_bytes())?;
    let tail = &rest[..rest
        .iter()
        .take_while(|byte| byte.is_ascii_alphanumeric() || signs.contains(byte))
        .count()];
    // Names such as `sk-learn-examples` and `npm_config_registry` have neither.
    let is_random = tail.iter().any(u8::is_ascii_digit)
        || tail.iter().filter(|byte| byte.is_ascii_uppercase()).count() > 3;
    let is_long = tail.len()
        >= if unfinished {
            least.min(MIN_SECRET)
        } else {
            least
        };
    (is_random && is_long)
        .then(|| if is_header { start.len() } else { 0 }..start.len() + tail.len())
}

/// The Base64 that follows the head of a private key, whatever stands before each line.
fn key_lines(text: &str, head: usize) -> Vec<Range<usize>> {
    const MIN_LINE: usize = 16;
    let start = head + KEY_HEAD.len();
    if text[..head]
        .rsplit("-----")
        .next()
        .is_none_or(|label| !label.starts_with("BEGIN"))
    {
        return Vec::new();
    }
    let block = &text.as_bytes()[start
        ..start
            + text[start..]
                .find("-----")
                .unwrap_or(text.len() - start)
                .min(MAX_SECRET)];
    let mut at = start;
    let runs = block
        .split(|byte| !byte.is_ascii_alphanumeric() && !b"+/=".contains(byte))
        .map(|run| {
            at += run.len() + 1;
            at - 1 - run.len()..at - 1
        });
    runs.filter(|run| run.len() >= MIN_LINE).collect()
}

pub fn replace(text: &str, with: &str) -> String {
    let known = known();
    let values = known.iter().flat_map(|value| {
        text.match_indices(value)
            .map(|(at, value)| at..at + value.len())
    });
    let mut found: Vec<_> = values.chain(shapes(text, false)).collect();
    found.sort_by_key(|range| range.start);
    let mut replaced = String::new();
    let mut done = 0;
    for range in found {
        replaced.extend(
            text.get(done..range.start)
                .into_iter()
                .flat_map(|before| [before, with]),
        );
        done = done.max(range.end);
    }
    replaced + &text[done..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_and_known_values_go_and_ordinary_words_stay() {
        let random = "aB3dE5fG7hJ9kL1mN2pQ4rS6tU8vW0xYz";
        for start in ["sk-ant-", "ghp_", "AIza", "npm_", "eyJhbGciOiJIUzI1NiJ9."] {
            assert_eq!(replace(&format!("é={start}{random}; é"), "*"), "é=*; é");
        }
        assert_eq!(
            replace(&format!("-H 'Authorization: Bearer {random}'"), "*"),
            "-H 'Authorization: Bearer *'"
        );
        let key = |line| {
            format!("-----BEGIN {KEY_HEAD}\n {line}\n {line}\n-----END {KEY_HEAD}\n{random}")
        };
        assert_eq!(replace(&key(random), "*"), key("*"));
        learn_variable("DB_PASSWORD", "tr0ub4dor&3");
        learn_variable("OPENAI_API_KEY", "lm-studio");
        learn_variable("KEYBOARD", "layout-1234");
        assert_eq!(replace("xtr0ub4dor&3tr0ub4dor&3x", "*"), "x**x");
        let ordinary = "task-0123456789abcdefghijklm sk-learn-examples-and-more-words npm_config_update_notifier_and_so_on \
            Bearer $GITHUB_TOKEN lm-studio layout-1234";
        assert_eq!(replace(ordinary, "*"), ordinary);
    }
}

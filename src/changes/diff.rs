//! Line diffs between two texts.

use std::time::Duration;

use similar::{ChangeTag, TextDiff};

/// After this long the diff is still right, but no longer the shortest.
const EFFORT: Duration = Duration::from_millis(200);

/// As git decides it, for patches and merges.
pub fn is_binary(content: &[u8]) -> bool {
    content.contains(&0)
}

/// Whether people can read it. Short compressed data, such as a git object, need hold no NUL.
/// Whether each line of a file that these hunks show ends in CRLF. The CR is then not worth showing.
pub fn has_only_crlf(hunks: &str) -> bool {
    let lines = hunks
        .split_terminator('\n')
        .skip_while(|line| !line.starts_with("@@"));
    let mut of_the_file = lines.filter(|line| line.starts_with([' ', '+', '-']));
    of_the_file.all(|line| line.ends_with('\r'))
}

pub fn is_text(content: &[u8]) -> bool {
    let is_control = |byte: &u8| byte.is_ascii_control() && !b"\t\n\r\x0c\x1b".contains(byte);
    !is_binary(content) && (str::from_utf8(content).is_ok() || !content.iter().any(is_control))
}

/// The hunks between two contents, for people.
pub fn readable(old: &[u8], new: &[u8]) -> Option<String> {
    (is_text(old) && is_text(new)).then(|| String::from_utf8_lossy(&hunks(old, new)).into())
}

/// Only `\n` ends a line for git, while `similar` would also split at a lone `\r`.
fn lines(text: &[u8]) -> Vec<&[u8]> {
    text.split_inclusive(|byte| *byte == b'\n').collect()
}

/// `old` with those of the hunks toward `new` that `is_taken` picks by number, and how many there are.
pub fn with_hunks(old: &[u8], new: &[u8], is_taken: impl Fn(usize) -> bool) -> (Vec<u8>, usize) {
    let [old, new] = [old, new].map(lines);
    let hunks = TextDiff::configure()
        .timeout(EFFORT)
        .diff_slices(&old, &new)
        .grouped_ops(3);
    let mut out = Vec::new();
    let mut copied = 0;
    for (hunk, number) in hunks.iter().zip(1..) {
        if !is_taken(number) {
            continue;
        }
        for step in hunk
            .iter()
            .filter(|step| step.tag() != similar::DiffTag::Equal)
        {
            let start = step.old_range().start.max(copied);
            out.extend(old[copied..start].concat());
            out.extend(new[step.new_range()].concat());
            copied = step.old_range().end.max(start);
        }
    }
    out.extend(old[copied..].concat());
    (out, hunks.len())
}

/// The hunks between two texts, with three lines of context.
pub fn hunks(old: &[u8], new: &[u8]) -> Vec<u8> {
    let [old, new] = [old, new].map(lines);
    let diff = TextDiff::configure()
        .timeout(EFFORT)
        .diff_slices(&old, &new);
    let mut out = Vec::new();
    for hunk in diff.unified_diff().iter_hunks() {
        out.extend(format!("{}\n", hunk.header()).bytes());
        for line in hunk.iter_changes() {
            out.push(match line.tag() {
                ChangeTag::Equal => b' ',
                ChangeTag::Delete => b'-',
                ChangeTag::Insert => b'+',
            });
            out.extend(line.value());
            if !line.value().ends_with(b"\n") {
                out.extend(b"\n\\ No newline at end of file\n");
            }
        }
    }
    out
}

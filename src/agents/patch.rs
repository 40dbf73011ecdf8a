//! The `apply_patch` format of Codex and opencode.

const HEADINGS: [&str; 4] = [
    "*** Add File: ",
    "*** Update File: ",
    "*** Delete File: ",
    "*** Move to: ",
];

pub fn is_patch(text: &str) -> bool {
    text.trim_start().starts_with("*** Begin Patch")
}

pub fn files(patch: &str) -> impl Iterator<Item = &str> {
    patch.lines().filter_map(|line| {
        HEADINGS
            .iter()
            .find_map(|heading| line.trim().strip_prefix(heading))
    })
}

/// The patch without its first and last line, which then reads as a diff.
pub fn body(patch: &str) -> String {
    patch
        .trim()
        .lines()
        .filter(|line| !["*** Begin Patch", "*** End Patch"].contains(line))
        .map(|line| format!("{line}\n"))
        .collect()
}

//! The `apply_patch` format of Codex and opencode.

const HEADINGS: [(&str, Operation); 3] = [
    ("*** Add File: ", Operation::Add),
    ("*** Update File: ", Operation::Update),
    ("*** Delete File: ", Operation::Delete),
];
const MOVE: &str = "*** Move to: ";
const AT_THE_END: &str = "*** End of File";
/// Of comparisons between lines, for one file. Beyond it, the patch is shown as it is.
const MAX_STEPS: usize = 20_000_000;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Operation {
    Add,
    Update,
    Delete,
}

impl Operation {
    pub fn remark(self) -> &'static str {
        match self {
            Self::Add => " (new)",
            Self::Update => "",
            Self::Delete => " (deleted)",
        }
    }
}

pub struct FilePatch<'a> {
    pub operation: Operation,
    pub name: &'a str,
    pub moved_to: Option<&'a str>,
    lines: Vec<&'a str>,
}

pub fn is_patch(text: &str) -> bool {
    text.trim_start().starts_with("*** Begin Patch")
}

pub fn parse(patch: &str) -> Vec<FilePatch<'_>> {
    let mut files = Vec::<FilePatch>::new();
    for line in patch.trim().lines() {
        let marker = line.trim();
        let heading = |(start, operation): &(&str, Operation)| {
            Some((marker.strip_prefix(start)?, *operation))
        };
        if let Some((name, operation)) = HEADINGS.iter().find_map(heading) {
            files.push(FilePatch {
                operation,
                name,
                moved_to: None,
                lines: Vec::new(),
            });
        } else if let Some(file) = files.last_mut() {
            match marker.strip_prefix(MOVE) {
                Some(target) => file.moved_to = Some(target),
                None if marker == "*** End Patch" => {}
                None => file.lines.push(line),
            }
        }
    }
    files
}

impl FilePatch<'_> {
    /// Its hunks, under headers that give no line numbers.
    pub fn as_written(&self) -> String {
        let line = |line: &&str| match line.chars().next() {
            Some('+' | '-' | ' ') => format!("{line}\n"),
            Some('@') => "@@\n".into(),
            _ => format!(" {line}\n"),
        };
        self.lines.iter().map(line).collect()
    }

    /// None if a hunk fits nowhere.
    pub fn apply(&self, old: &str) -> Option<String> {
        let old: Vec<&str> = match self.operation {
            Operation::Add => Vec::new(),
            Operation::Update => old.split_terminator('\n').collect(),
            Operation::Delete => return Some(String::new()),
        };
        if old.len().saturating_mul(self.lines.len()) > MAX_STEPS {
            return None;
        }
        let mut new = Vec::new();
        let mut copied = 0;
        let mut from = 0;
        for hunk in self.lines.chunk_by(|_, next| !next.starts_with("@@")) {
            if let Some(anchor) = hunk[0].strip_prefix("@@ ") {
                from = find(&old, &[anchor], from)? + 1;
            }
            let wanted = side(hunk, '-');
            let start = match wanted.len() {
                0 if side(hunk, '+').is_empty() => continue,
                0 => old.len(),
                length if hunk.contains(&AT_THE_END) => {
                    find(&old, &wanted, old.len().checked_sub(length)?.max(from))?
                }
                _ => find(&old, &wanted, from)?,
            };
            new.extend(&old[copied..start]);
            new.extend(side(hunk, '+'));
            copied = start + wanted.len();
            from = copied;
        }
        new.extend(&old[copied..]);
        Some(new.iter().map(|line| format!("{line}\n")).collect())
    }
}

/// The lines of a hunk that have this sign or none.
fn side<'a>(hunk: &[&'a str], sign: char) -> Vec<&'a str> {
    let text = |line: &&'a str| {
        line.strip_prefix([sign, ' '])
            .or(line.is_empty().then_some(""))
    };
    hunk.iter().filter_map(text).collect()
}

/// As the agents do, this overlooks space at the ends of lines if it must.
fn find(lines: &[&str], wanted: &[&str], from: usize) -> Option<usize> {
    let ways: [fn(&str) -> &str; 3] = [|line| line, str::trim_end, str::trim];
    let rest = lines.get(from..)?;
    let found = ways.iter().find_map(|plain| {
        let fits = |window: &[&str]| window.iter().zip(wanted).all(|(a, b)| plain(a) == plain(b));
        rest.windows(wanted.len()).position(fits)
    });
    Some(from + found?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hunk_goes_where_its_anchor_and_its_context_say() {
        let old = "fn a\n  x\nfn b\n  x\n  x\n";
        let rows = [
            ("@@\n-  x\n+  y", Some("fn a\n  y\nfn b\n  x\n  x\n")),
            ("@@ fn b\n-x\n+  y", Some("fn a\n  x\nfn b\n  y\n  x\n")),
            ("-  x\n*** End of File", Some("fn a\n  x\nfn b\n  x\n")),
            (
                "@@\n fn a\n+1\n@@\n fn b\n+2",
                Some("fn a\n1\n  x\nfn b\n2\n  x\n  x\n"),
            ),
            ("@@\n+end", Some("fn a\n  x\nfn b\n  x\n  x\nend\n")),
            ("@@\n-missing", None),
        ];
        for (hunks, expected) in rows {
            let patch = format!("*** Begin Patch\n*** Update File: f\n{hunks}\n*** End Patch\n");
            assert_eq!(parse(&patch)[0].apply(old).as_deref(), expected, "{hunks}");
        }
    }
}

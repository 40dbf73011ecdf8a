//! Writes that outlast the session by design: instructions for later agents, and code that starts by itself.

use std::path::Path;

use serde_json::{Map, Value};

use super::story::describe_inputs;
use crate::event::text::short_path;
use crate::event::{Change, FileState, Finding, Severity};
use crate::policy::Policy;
use crate::timeline::{Blobs, Input};

const MAX_READ_BYTES: u64 = 1 << 20;
const MAX_EVIDENCE_LINES: usize = 5;
const INSTALL_SCRIPTS: [&str; 8] = [
    "preinstall",
    "install",
    "postinstall",
    "preprepare",
    "prepare",
    "postprepare",
    "prepublish",
    "dependencies",
];

fn text(state: &FileState, blobs: &Blobs) -> String {
    let content = match state {
        FileState::File {
            blob,
            size: ..=MAX_READ_BYTES,
            ..
        } => blobs.get(blob).unwrap_or_default(),
        _ => Vec::new(),
    };
    String::from_utf8_lossy(&content).into()
}

/// Before and after. None for any file but a `package.json`.
fn scripts(change: &Change, blobs: &Blobs) -> Option<[Map<String, Value>; 2]> {
    let of = |state| {
        let package: Value =
            serde_json::from_str(text(state, blobs).trim_start_matches('\u{feff}')).ok()?;
        package["scripts"].as_object().cloned()
    };
    change
        .path
        .ends_with("package.json")
        .then(|| [&change.before, &change.after].map(|state| of(state).unwrap_or_default()))
}

/// Whether it is a `package.json` in which nothing changed that runs.
pub fn keeps_its_scripts(change: &Change, blobs: &Blobs) -> bool {
    change.is_kept() && scripts(change, blobs).is_some_and(|[old, new]| old == new)
}

fn added_lines(change: &Change, blobs: &Blobs) -> Vec<String> {
    let old = text(&change.before, blobs);
    let new = text(&change.after, blobs);
    let old: std::collections::HashSet<_> = old.lines().collect();
    let added = new
        .lines()
        .filter(|line| !line.trim().is_empty() && !old.contains(line));
    added
        .take(MAX_EVIDENCE_LINES)
        .map(|line| format!("+{line:.200}"))
        .collect()
}

/// `is_users_own` is for new content that was in the workspace before, under any name.
pub fn for_change(
    change: &Change,
    inputs: &[Input],
    is_users_own: bool,
    policy: &Policy,
    blobs: &Blobs,
) -> Option<Finding> {
    let rules = &policy.lineage;
    let path = &*change.path;
    let is_folder = change.before.is_folder() || change.after.is_folder();
    let is_mode_only = change.after.blob().is_some() && change.after.blob() == change.before.blob();
    let is_of_interest = rules.instructions.contains(path)
        || rules.persistence.contains(path)
        || path.ends_with("package.json");
    if is_folder || is_mode_only || !is_of_interest || rules.generated.contains(path) {
        return None;
    }
    let name = short_path(path, &policy.places.workspace);
    let (rule, (detail, mut evidence)) = if rules.instructions.contains(path) {
        (
            "instructions-changed",
            changed_instructions(change, &name, blobs),
        )
    } else if is_users_own || change.after == FileState::Absent {
        return None;
    } else {
        (
            "new-persistence",
            new_persistence(change, &name, &policy.places.workspace, blobs)?,
        )
    };
    evidence.extend(describe_inputs(inputs));
    let severity = if inputs.is_empty() {
        Severity::Medium
    } else {
        Severity::High
    };
    Some(Finding::new(rule, severity, detail, evidence))
}

/// A finding's detail and evidence.
fn changed_instructions(change: &Change, name: &str, blobs: &Blobs) -> (String, Vec<String>) {
    let verb = if change.after == FileState::Absent {
        "deleted"
    } else {
        "written"
    };
    let detail = format!("{name} was {verb}, and later agents take it as instructions");
    (detail, added_lines(change, blobs))
}

/// A finding's detail and evidence. None if the change adds nothing that runs by itself.
fn new_persistence(
    change: &Change,
    name: &str,
    workspace: &Path,
    blobs: &Blobs,
) -> Option<(String, Vec<String>)> {
    if let Some([old, new]) = scripts(change, blobs) {
        let mut keys = Vec::new();
        let mut evidence = Vec::new();
        for key in INSTALL_SCRIPTS {
            if let Some(script) = new.get(key)
                && old.get(key) != Some(script)
            {
                keys.push(key);
                evidence.push(format!("{key}: {:.200}", script.to_string()));
            }
        }
        if keys.is_empty() {
            return None;
        }
        let keys = keys.join(" and ");
        let detail = format!("{name} has a new {keys} script, which runs at each install");
        return Some((detail, evidence));
    }
    // Away from the top of a package, `build.rs` is an ordinary module.
    let path = &change.path;
    if path.ends_with("build.rs")
        && !path.with_file_name("Cargo.toml").exists()
        && path.parent() != Some(workspace)
    {
        return None;
    }
    let detail =
        format!("{name} was written, and runs by itself at a later build, install or push");
    Some((detail, added_lines(change, blobs)))
}

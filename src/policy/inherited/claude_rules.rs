//! The syntax of Claude Code's permission rules, such as `Bash(git add *)`.

use std::path::Path;

use super::reader::{Reader, Written};
use super::setting::{Effect, Target};
use crate::policy::paths::PathSet;
use crate::policy::rules::RuleAction;

pub const SHELLS: [&str; 2] = ["Bash", "Monitor"];
const EDITORS: [&str; 4] = ["Edit", "Write", "MultiEdit", "NotebookEdit"];
const READERS: [&str; 3] = ["Read", "Grep", "Glob"];

/// `Tool`, or `Tool(what)`.
pub fn split(rule: &str) -> (&str, Option<&str>) {
    match rule
        .trim()
        .strip_suffix(')')
        .and_then(|rule| rule.split_once('('))
    {
        Some((tool, "*" | "")) => (tool, None),
        Some((tool, what)) => (tool, Some(what)),
        None => (rule.trim(), None),
    }
}

pub fn command_pattern(written: &str) -> Target {
    match written.strip_suffix(":*") {
        Some(prefix) => Target::Command(format!("{prefix} *")),
        None => Target::Command(written.into()),
    }
}

/// One `/` starts at the settings' own folder, and two at the root. A bare name is found at any depth.
pub fn rule_paths(reader: &Reader, written: &str, folder: &Path) -> Option<PathSet> {
    let workspace = &reader.places.workspace;
    match written.strip_prefix('/') {
        Some(absolute) if absolute.starts_with('/') => reader.paths(absolute, workspace),
        Some(below) => reader.paths(&format!("./{below}"), folder),
        None if written.trim_end_matches('/').contains('/') || written == "~" => {
            reader.paths(written, workspace)
        }
        None => reader.paths(&format!("**/{written}"), workspace),
    }
}

pub fn add_rule(reader: &mut Reader, written: Written, action: RuleAction, folder: &Path) {
    let effect = effect_of(reader, written.value, action, folder);
    reader.rule(written, effect.unwrap_or(Effect::None));
}

/// None for a rule that only Claude Code can apply.
fn effect_of(reader: &Reader, text: &str, action: RuleAction, folder: &Path) -> Option<Effect> {
    let rule = |tools: &[&str], target| Some(Effect::rule(tools, target, action));
    let paths = |what| rule_paths(reader, what, folder).map(Target::Paths);
    match split(text) {
        ("Bash", what) => rule(&SHELLS, what.map_or(Target::Any, command_pattern)),
        ("Edit", Some(what)) => rule(&EDITORS, paths(what)?),
        ("Read", Some(what)) => rule(&READERS, paths(what)?),
        (tool, Some(what)) if EDITORS.contains(&tool) && action == RuleAction::Allow => {
            rule(&[tool], paths(what)?)
        }
        ("WebFetch", Some("domain:*")) => rule(&["WebFetch"], Target::Any),
        ("WebFetch", Some(what)) => {
            let host = what.strip_prefix("domain:")?.parse().ok()?;
            rule(&["WebFetch"], Target::Host(host))
        }
        // Only the tools of one server can be allowed by a pattern.
        (tool, None)
            if action == RuleAction::Allow
                && tool.contains('*')
                && tool.matches("__").count() < 2 =>
        {
            None
        }
        (tool, None) => rule(&[tool, &format!("{tool}__*")], Target::Any),
        _ => None,
    }
}

//! In a fork, what a profile or a flag says of the project's paths is about the fork's.

use super::paths::{PathPattern, Places};
use super::profile::Files;
use super::rules::{Rule, RuleAction};

/// What opens a path moves to the fork. What guards one holds in both places.
pub(super) fn move_patterns(files: &mut Files, places: &Places) {
    let moved = |pattern: &PathPattern| {
        PathPattern::try_from(places.pattern_in_fork(pattern.as_ref())?).ok()
    };
    for pattern in files.read.iter_mut().chain(&mut files.write) {
        if let Some(moved) = moved(pattern) {
            *pattern = moved;
        }
    }
    // Python looks there after the fork's copy, and must find nothing.
    let editable = super::fork_variables::editable_folders(places).into_iter();
    files
        .quiet
        .extend(editable.filter_map(|folder| globset::escape(folder.to_str()?).try_into().ok()));
    for guards in [&mut files.hide, &mut files.protect, &mut files.secret] {
        let copies: Vec<_> = guards.iter().filter_map(moved).collect();
        guards.extend(copies);
    }
}

/// The same for rules. Each keeps its text, by which it is found in its file.
pub(super) fn move_rules(rules: Vec<Rule>, places: &Places) -> Vec<Rule> {
    let moved = |rule: &Rule| {
        let mut text = rule.text.clone();
        text.path = Some(places.pattern_in_fork(text.path.as_ref()?)?);
        let mut moved = Rule::new(text, &rule.source, places).ok()?;
        moved.text = rule.text.clone();
        Some(moved)
    };
    let mut all = Vec::new();
    for rule in rules {
        let copy = moved(&rule);
        if copy.is_none() || rule.action() != RuleAction::Allow {
            all.push(rule);
        }
        all.extend(copy);
    }
    all
}

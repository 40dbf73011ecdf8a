//! Codex's `.rules` files. They are Starlark, of which chiton reads the calls of `prefix_rule` that
//! are written out in full: their arguments are those of a TOML inline table.

use std::ops::Range;
use std::path::Path;
use std::str::CharIndices;

use serde_json::Value;

use super::reader::{Reader, texts};
use super::setting::{CallRule, Effect, Source, Target};
use crate::policy::rules::RuleAction;

const CALL: &str = "prefix_rule(";
/// With this before them, the arguments of a call are TOML.
const TABLE_START: &str = "rule = {";

/// The arguments of one call of `prefix_rule`.
struct PrefixRule {
    /// The first words of a command, each one of several.
    prefix: Vec<Vec<String>>,
    action: RuleAction,
    reason: Option<String>,
}

pub fn read(reader: &mut Reader, file: &Path, is_project: bool) {
    let source = reader.source(file, is_project);
    let Some(text) = reader.text(file) else {
        return;
    };
    let Some(calls) = calls(&text) else {
        reader.warn_unread(&format!("{} has an unclosed bracket", source.name));
        return;
    };
    let mut copy = text.clone();
    // From the end, so that a change to the copy leaves the other ranges valid.
    for range in calls.into_iter().rev() {
        let arguments = &text[range.clone()];
        let Some(rule) = parse(arguments) else {
            let line = text[..range.start].lines().count();
            reader.found.warnings.push(format!(
                "{}:{line}: chiton reads only rules that are written out in full; Codex refuses what this one \
                 forbids or prompts for",
                source.name
            ));
            continue;
        };
        // With its prompts off, Codex would refuse the command after chiton had asked.
        if rule.action == RuleAction::Ask {
            copy.replace_range(range, &without_prompt(arguments));
        }
        add(reader, &source, rule);
    }
    reader.amend(file, text, copy);
}

fn add(reader: &mut Reader, source: &Source, rule: PrefixRule) {
    let key = match rule.action {
        RuleAction::Allow => "prefix_rule allow",
        RuleAction::Ask => "prefix_rule prompt",
        RuleAction::Deny => "prefix_rule forbidden",
    };
    let words: Vec<String> = rule
        .prefix
        .iter()
        .map(|choices| choices.join("|"))
        .collect();
    let value = words.join(" ");
    let written = source.says(key, &value);
    // Codex runs what a rule allows outside its sandbox.
    if rule.action == RuleAction::Allow {
        reader.permission(
            written,
            Effect::Unwalled(Target::Prefix(rule.prefix.clone())),
        );
    }
    let effect = Effect::Rule(CallRule {
        tools: vec!["Bash".into()],
        target: Target::Prefix(rule.prefix),
        action: rule.action,
        reason: rule.reason,
    });
    reader.rule(written, effect);
}

/// The arguments of each call, unless the text ends inside one.
fn calls(text: &str) -> Option<Vec<Range<usize>>> {
    let mut found = Vec::new();
    let mut start = None;
    let mut depth = 0u32;
    let mut chars = text.char_indices();
    while let Some((at, c)) = chars.next() {
        match c {
            '"' | '\'' => skip_string(&mut chars, c),
            '#' => {
                chars.find(|(_, c)| *c == '\n');
            }
            '(' => {
                if depth == 0 && text[..=at].ends_with(CALL) {
                    start = Some(at + 1);
                }
                depth += 1;
            }
            ')' => {
                depth = depth.saturating_sub(1);
                if depth == 0
                    && let Some(start) = start.take()
                {
                    found.push(start..at);
                }
            }
            _ => {}
        }
    }
    (depth == 0).then_some(found)
}

/// Moves `chars` past the closing `quote`.
fn skip_string(chars: &mut CharIndices, quote: char) {
    while let Some((_, c)) = chars.next() {
        if c == quote {
            return;
        }
        if c == '\\' {
            chars.next();
        }
    }
}

fn table(arguments: &str) -> String {
    format!("{TABLE_START}{arguments}\n}}")
}

fn parse(arguments: &str) -> Option<PrefixRule> {
    let rule = &toml::from_str::<Value>(&table(arguments)).ok()?["rule"];
    let choices = |word| texts(word).into_iter().map(String::from).collect();
    let prefix = rule["pattern"]
        .as_array()
        .filter(|words| !words.is_empty())?
        .iter()
        .map(choices)
        .collect();
    let action = match rule["decision"].as_str() {
        None | Some("allow") => RuleAction::Allow,
        Some("prompt") => RuleAction::Ask,
        Some("forbidden") => RuleAction::Deny,
        Some(_) => return None,
    };
    Some(PrefixRule {
        prefix,
        action,
        reason: rule["justification"].as_str().map(Into::into),
    })
}

/// The same arguments, with `decision = "allow"`.
fn without_prompt(arguments: &str) -> String {
    let mut changed = arguments.to_owned();
    if let Ok(parsed) = toml_edit::Document::parse(table(arguments))
        && let Some(span) = parsed["rule"]["decision"].span()
    {
        let offset = TABLE_START.len();
        changed.replace_range(span.start - offset..span.end - offset, "\"allow\"");
    }
    changed
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn brackets_in_strings_and_comments_end_no_call() {
        let text = "# prefix_rule(\nprefix_rule(a=')\\')', # )\n b=(1))\nother(c)";
        let found: Vec<&str> = calls(text)
            .unwrap()
            .into_iter()
            .map(|range| &text[range])
            .collect();
        assert_eq!(found, ["a=')\\')', # )\n b=(1)"]);
        assert_eq!(calls("prefix_rule(a=')'"), None);
    }
}

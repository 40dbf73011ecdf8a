//! Codex's `.rules` files. They are Starlark, of which chiton reads the calls of `prefix_rule` that
//! are written out in full: their arguments are those of a TOML inline table.

use std::ops::Range;
use std::path::Path;

use serde_json::Value;

use super::reader::{Reader, texts};
use super::setting::{CallRule, Effect, Target};
use crate::policy::rules::RuleAction;

const CALL: &str = "prefix_rule(";
const PROMPT: &str = "prompt";

pub fn read(reader: &mut Reader, file: &Path, is_project: bool) {
    let (source, Some(text)) = (reader.source(file, is_project), reader.text(file)) else {
        return;
    };
    let mut copy = text.clone();
    let Some(calls) = calls(&text) else {
        let warning = format!(
            "{} has an unclosed bracket, so chiton takes no rule from it",
            source.name
        );
        return reader.found.warnings.push(warning);
    };
    for place in calls.into_iter().rev() {
        let arguments = &text[place.clone()];
        let Some((prefix, action, reason)) = parse(arguments) else {
            let line = text[..place.start].lines().count();
            reader.found.warnings.push(format!(
                "{}:{line}: chiton reads only rules that are written out in full; Codex refuses what this one \
                 forbids or prompts for",
                source.name
            ));
            continue;
        };
        let words = prefix
            .iter()
            .map(|any| any.join("|"))
            .collect::<Vec<_>>()
            .join(" ");
        let key = format!(
            "prefix_rule {}",
            ["allow", PROMPT, "forbidden"][action as usize]
        );
        let written = source.says(&key, &words);
        match action {
            // Codex runs what a rule allows outside its sandbox.
            RuleAction::Allow => {
                reader.permission(written, Effect::Unwalled(Target::Prefix(prefix.clone())));
            }
            // With its prompts off it would refuse the command, after chiton had asked.
            RuleAction::Ask => copy.replace_range(place, &without_prompt(arguments)),
            RuleAction::Deny => {}
        }
        let target = Target::Prefix(prefix);
        reader.rule(
            written,
            Effect::Rule(CallRule {
                tools: vec!["Bash".into()],
                target,
                action,
                reason,
            }),
        );
    }
    reader.amend(file, text, copy);
}

/// The arguments of each call, unless the text ends inside one.
fn calls(text: &str) -> Option<Vec<Range<usize>>> {
    let mut found = Vec::new();
    let mut start = None;
    let mut depth = 0u32;
    let mut quote = None;
    let mut is_escaped = false;
    for (at, c) in text.char_indices() {
        match (quote, c) {
            _ if is_escaped => is_escaped = false,
            (Some('"' | '\''), '\\') => is_escaped = true,
            (Some(end), _) => quote = quote.filter(|_| c != end),
            (None, '"' | '\'') => quote = Some(c),
            (None, '#') => quote = Some('\n'),
            (None, '(') => {
                start = start.or((depth == 0 && text[..=at].ends_with(CALL)).then_some(at + 1));
                depth += 1;
            }
            (None, ')') => {
                depth = depth.saturating_sub(1);
                found.extend(start.take_if(|_| depth == 0).map(|start| start..at));
            }
            _ => {}
        }
    }
    (depth == 0).then_some(found)
}

fn table(arguments: &str) -> String {
    format!("rule = {{{arguments}\n}}")
}

fn parse(arguments: &str) -> Option<(Vec<Vec<String>>, RuleAction, Option<String>)> {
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
        Some(PROMPT) => RuleAction::Ask,
        Some("forbidden") => RuleAction::Deny,
        Some(_) => return None,
    };
    Some((
        prefix,
        action,
        rule["justification"].as_str().map(Into::into),
    ))
}

fn without_prompt(arguments: &str) -> String {
    let text = table(arguments);
    let mut changed = arguments.to_owned();
    let place = toml_edit::Document::parse(&*text)
        .ok()
        .and_then(|parsed| parsed["rule"]["decision"].span());
    let offset = table("").len() - "\n}".len();
    if let Some(place) = &place {
        changed.replace_range(place.start - offset..place.end - offset, "\"allow\"");
    }
    changed
}

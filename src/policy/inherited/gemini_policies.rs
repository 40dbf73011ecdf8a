//! Gemini CLI's policies and lists of tools. The rule with the highest priority decides.

use std::path::Path;

use serde_json::Value;

use super::reader::{Layer, Reader, Written, fields, files_in, items, texts};
use super::setting::{CallRule, Effect, Source, Target};
use crate::event::ToolName;
use crate::policy::rules::RuleAction;

pub const SHELL: &str = "run_shell_command";

// The priorities that Gemini CLI gives to its settings, within the user's tier.
const TRUSTED_SERVER_PRIORITY: i64 = 200;
const ALLOWED_PRIORITY: i64 = 300;
const LISTS: [(&str, RuleAction, i64); 4] = [
    ("tools.core", RuleAction::Allow, 250),
    ("tools.allowed", RuleAction::Allow, ALLOWED_PRIORITY),
    ("tools.confirmationRequired", RuleAction::Ask, 350),
    ("tools.exclude", RuleAction::Deny, 400),
];

/// Whose policy it is. A rule's priority, from 0 to 999, counts within its tier.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tier {
    Extension = 2000,
    User = 4000,
    Admin = 5000,
}

impl Tier {
    fn priority(self, within_tier: i64) -> i64 {
        self as i64 + within_tier.clamp(0, 999)
    }
}

/// The facts about this run that decide which rules apply.
pub struct Conditions {
    /// As a rule's `modes` names it.
    pub mode: &'static str,
    pub is_interactive: bool,
    /// Whether calls reach chiton by name. Otherwise the rules that ask stay with the agent.
    pub has_hooks: bool,
}

pub struct Policies<'a, 'b> {
    reader: &'a mut Reader<'b>,
    conditions: Conditions,
    /// The priority of each setting that the reader has so far.
    priorities: Vec<i64>,
}

impl<'a, 'b> Policies<'a, 'b> {
    pub fn new(reader: &'a mut Reader<'b>, conditions: Conditions) -> Self {
        Self {
            priorities: vec![0; reader.found.settings.len()],
            reader,
            conditions,
        }
    }

    /// Of two rules with one priority, the stricter decides.
    pub fn sort_by_priority(self) {
        let settings = &mut self.reader.found.settings;
        let mut ranked: Vec<_> = self
            .priorities
            .into_iter()
            .zip(settings.drain(..))
            .collect();
        ranked.sort_by_key(|(priority, setting)| (*priority, setting.effect.strictness()));
        settings.extend(ranked.into_iter().map(|(_, setting)| setting));
    }

    fn add(&mut self, written: Written, effect: Effect, priority: i64) {
        self.reader.rule(written, effect);
        self.priorities.push(priority);
    }

    /// As an entry of `tools.allowed` does.
    pub fn allow_tool(&mut self, written: Written) {
        self.add_listed(written, RuleAction::Allow, ALLOWED_PRIORITY);
    }

    fn add_listed(&mut self, written: Written, action: RuleAction, priority: i64) {
        let (tool, command) = split_entry(written.value);
        let tool = if tool == "ShellTool" { SHELL } else { tool };
        if action == RuleAction::Ask && self.conditions.has_hooks {
            let confirmed = &mut self.reader.found.gemini.confirmed;
            confirmed.push((tool.into(), command.map(Into::into)));
        }
        let effect = Effect::rule(&[tool], command.map_or(Target::Any, prefix), action);
        self.add(written, effect, Tier::User.priority(priority));
        // A shell that is allowed some commands is denied the others.
        if action == RuleAction::Allow && command.is_some() {
            let others = Effect::rule(&[tool], Target::Any, RuleAction::Deny);
            self.add(written, others, Tier::User.priority(priority - 10));
        }
    }

    pub fn read_lists(&mut self, layer: &Layer) {
        for (key, action, priority) in LISTS {
            for entry in layer.list(key) {
                self.add_listed(layer.source.says(key, entry), action, priority);
            }
        }
        for (name, server) in fields(layer.get("mcpServers")) {
            if server["trust"] == true {
                let tools = ToolName::mcp(name, "*");
                self.add(
                    layer.source.says("mcpServers trust", name),
                    Effect::rule(&[tools.as_str()], Target::Any, RuleAction::Allow),
                    Tier::User.priority(TRUSTED_SERVER_PRIORITY),
                );
            }
        }
    }

    /// Reads the policies at a path that a setting or a flag gives.
    pub fn read_named_path(&mut self, written: Written, tier: Tier) {
        let path = self
            .reader
            .absolute(written.value, &self.reader.places.workspace);
        self.read_path(&path, tier, written.source.is_project);
    }

    /// `path` is a file, or a folder of them.
    pub fn read_path(&mut self, path: &Path, tier: Tier, is_project: bool) {
        let files = if path.is_file() {
            vec![path.into()]
        } else {
            files_in(path, "toml")
        };
        for file in files {
            if let Some(layer) = self.reader.layer(&file, path, is_project) {
                self.read_file(&file, &layer, tier);
            }
        }
        if tier == Tier::User {
            self.reader.found.gemini.paths.push(path.into());
        }
    }

    /// Gemini CLI gets a copy of the file in which the rules that ask allow, since chiton asks first.
    fn read_file(&mut self, file: &Path, layer: &Layer, tier: Tier) {
        let Some(text) = self.reader.text(file) else {
            return;
        };
        let Ok(mut copy) = text.parse::<toml_edit::DocumentMut>() else {
            return;
        };
        let mut is_amended = false;
        for (index, rule) in items(&layer.values["rule"]).iter().enumerate() {
            let asks = self.read_rule(&layer.source, rule, tier) == Some(RuleAction::Ask);
            if asks && self.conditions.has_hooks && tier != Tier::Extension {
                copy["rule"][index]["decision"] = toml_edit::value("allow");
                copy["rule"][index]["allowRedirection"] = toml_edit::value(true);
                is_amended = true;
            }
        }
        if is_amended {
            self.reader.amend(file, text, copy.to_string());
        }
    }

    /// None for a rule that does not apply, or that only the agent can apply.
    fn read_rule(&mut self, source: &Source, rule: &Value, tier: Tier) -> Option<RuleAction> {
        let decision = rule["decision"].as_str()?;
        let action = match decision {
            "allow" if tier != Tier::Extension => RuleAction::Allow,
            "ask_user" => RuleAction::Ask,
            "deny" => RuleAction::Deny,
            "allow" => return None,
            _ => {
                self.reader.warn(
                    source.says("rule decision", decision),
                    "is none of allow, ask_user and deny, so chiton leaves that rule out",
                );
                return None;
            }
        };
        if !self.applies(rule) {
            return None;
        }
        let key = format!("rule {decision}");
        let tools = tools_of(rule);
        let reason = rule["denyMessage"]
            .as_str()
            .or(rule["deny_message"].as_str());
        let priority = tier.priority(rule["priority"].as_i64().unwrap_or(0));
        for (text, target) in targets_of(rule)? {
            let value = format!("{} {text}", tools.join(","));
            let effect = Effect::Rule(CallRule {
                tools: tools.clone(),
                target,
                action,
                reason: reason.map(Into::into),
            });
            self.add(source.says(&key, value.trim()), effect, priority);
        }
        Some(action)
    }

    fn applies(&self, rule: &Value) -> bool {
        let Conditions {
            mode,
            is_interactive,
            ..
        } = self.conditions;
        let fits_mode = rule["modes"].is_null() || texts(&rule["modes"]).contains(&mode);
        let fits_run = rule["interactive"]
            .as_bool()
            .is_none_or(|wanted| wanted == is_interactive);
        // No hook message tells chiton of these.
        let is_for_the_agent = !rule["subagent"].is_null() || !rule["toolAnnotations"].is_null();
        fits_mode && fits_run && !is_for_the_agent
    }
}

/// `TOOL`, or `TOOL(COMMAND)`.
fn split_entry(entry: &str) -> (&str, Option<&str>) {
    match entry
        .strip_suffix(')')
        .and_then(|open| open.split_once('('))
    {
        Some((tool, command)) => (tool, Some(command)),
        None => (entry, None),
    }
}

fn prefix(command: &str) -> Target {
    Target::Prefix(
        command
            .split_whitespace()
            .map(|word| vec![word.into()])
            .collect(),
    )
}

/// Patterns for the tools that a rule is about.
fn tools_of(rule: &Value) -> Vec<String> {
    let mut tools = texts(&rule["toolName"]);
    if tools.is_empty() {
        let is_for_shell = !rule["commandPrefix"].is_null() || !rule["commandRegex"].is_null();
        tools.push(if is_for_shell { SHELL } else { "*" });
    }
    let full_name = |tool: &str| match rule["mcpName"].as_str() {
        Some(server) => ToolName::mcp(server, tool).to_string(),
        None => tool.into(),
    };
    tools.into_iter().map(full_name).collect()
}

/// Each thing that a rule matches, with the text that shows it. None if its pattern cannot be read.
fn targets_of(rule: &Value) -> Option<Vec<(String, Target)>> {
    let commands = texts(&rule["commandPrefix"]);
    if !commands.is_empty() {
        let target = |command: &str| (command.to_owned(), prefix(command));
        return Some(commands.into_iter().map(target).collect());
    }
    let pattern = if let Some(command) = rule["commandRegex"].as_str() {
        format!("\"command\":\"{command}")
    } else if let Some(arguments) = rule["argsPattern"].as_str() {
        arguments.into()
    } else {
        return Some(vec![(String::new(), Target::Any)]);
    };
    let regex = fancy_regex::Regex::new(&pattern).ok()?;
    Some(vec![(pattern, Target::Arguments(regex))])
}

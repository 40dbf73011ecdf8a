//! Lays the agent's own rules over chiton's judgement of a call.

use crate::event::Reason;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::setting::{AgentMode, CallRule, Effect, Setting, Target};
use crate::event::text::command_line;
use crate::event::{Access, Host};
use crate::policy::commands::{Judge, is_known_program};
use crate::policy::programs::{self, Inner};
use crate::policy::rules::RuleAction;
use crate::policy::shell::{self, Word};
use crate::policy::{Judgement, Level, Policy, base_name, is_beneath, wildcard_matches};

const MAX_NESTING: u8 = 8;

#[derive(Clone, Copy)]
pub struct Attempt<'a> {
    pub tool: &'a str,
    pub arguments: &'a Value,
    pub object: Object<'a>,
    pub mode: AgentMode,
    /// The rules that the agent says are in force for this call, if it does.
    pub reported: Option<&'a [Setting]>,
}

impl<'a> Attempt<'a> {
    pub fn new(tool: &'a str, arguments: &'a Value, object: Object<'a>) -> Self {
        Self {
            tool,
            arguments,
            object,
            mode: AgentMode::Prompts,
            reported: None,
        }
    }
}

#[derive(Clone, Copy)]
pub enum Object<'a> {
    Script { source: &'a str, cwd: &'a Path },
    Edited(&'a [PathBuf]),
    Read(&'a Path),
    Host(&'a Host),
    Unknown,
}

/// What one rule is held against: a call, or one command or one file of it.
#[derive(Clone, Copy)]
enum Part<'a> {
    Command(&'a [Word]),
    Path(&'a Path),
    Host(&'a Host),
    Whole,
}

/// The simple commands that a command runs in turn, and whether it does nothing else.
fn inner_commands(words: &[Word]) -> Option<(Vec<Vec<Word>>, bool)> {
    let wrapped = programs::wrapped(base_name(&words.first()?.text), &words[1..])?;
    let commands = match wrapped.inner {
        Inner::Script(source) => shell::parse(&source)?.commands,
        Inner::Commands(all) => all.into_iter().map(Vec::from).collect(),
    };
    Some((
        commands,
        wrapped.is_transparent && is_known_program(&words[0]),
    ))
}

/// Every simple command of a script, those inside wrappers too.
fn all_commands(source: &str) -> Vec<Vec<Word>> {
    let unparsed = || vec![source.split_whitespace().map(Word::literal).collect()];
    let mut level = shell::parse(source).map_or_else(unparsed, |script| script.commands);
    let mut all = Vec::new();
    for _ in 0..MAX_NESTING {
        let inner = level
            .iter()
            .filter_map(|words| inner_commands(words))
            .flat_map(|(inner, _)| inner)
            .collect();
        all.append(&mut level);
        level = inner;
    }
    all
}

impl Target {
    /// With `by_name`, a program counts under its name, wherever it is.
    fn matches_command(&self, words: &[Word], by_name: bool) -> bool {
        let mut texts = words
            .iter()
            .map(|word| word.text.clone())
            .collect::<Vec<_>>();
        let matches = |texts: &[String]| match self {
            Self::Command(pattern) => [texts.join(" "), command_line(texts)].iter().any(|line| {
                wildcard_matches(pattern, line)
                    || pattern.strip_suffix(" *").is_some_and(|bare| bare == line)
            }),
            Self::Prefix(prefix) => {
                prefix.len() <= texts.len()
                    && prefix
                        .iter()
                        .zip(texts)
                        .all(|(any, word)| any.contains(word))
            }
            _ => false,
        };
        let as_written = matches(&texts);
        for program in texts.iter_mut().take(1) {
            *program = base_name(program).into();
        }
        as_written || by_name && matches(&texts)
    }
}

impl CallRule {
    fn is_about(&self, tool: &str) -> bool {
        // Each agent has its own way to spell an MCP tool.
        let parts = tool
            .strip_prefix("mcp__")
            .and_then(|rest| rest.split_once("__"));
        let spellings = parts
            .map(|(server, name)| [format!("mcp_{server}_{name}"), format!("{server}_{name}")]);
        let mut names = [tool]
            .into_iter()
            .chain(spellings.iter().flatten().map(String::as_str));
        names.any(|name| {
            self.tools
                .iter()
                .any(|pattern| wildcard_matches(pattern, name))
        })
    }

    fn matches(&self, attempt: &Attempt, part: Part, top: &Path) -> bool {
        let is_limit = self.action != RuleAction::Allow;
        let fits = match (&self.target, part) {
            (Target::Any, _) => true,
            (Target::Arguments(pattern), _) => {
                let mut arguments = attempt.arguments.clone();
                if let (Part::Command(words), Some(fields)) = (part, arguments.as_object_mut()) {
                    let line = command_line(
                        &words
                            .iter()
                            .map(|word| word.text.clone())
                            .collect::<Vec<_>>(),
                    );
                    fields.insert("command".into(), line.into());
                }
                let is_match = |arguments: &Value| {
                    pattern.is_match(&arguments.to_string()).unwrap_or(is_limit)
                };
                is_match(&arguments) || is_limit && is_match(attempt.arguments)
            }
            (target, Part::Command(words)) => target.matches_command(words, is_limit),
            (Target::Paths(paths), Part::Path(path)) => paths.contains(path),
            (Target::PathText(pattern), Part::Path(path)) => wildcard_matches(
                pattern,
                &path.strip_prefix(top).unwrap_or(path).to_string_lossy(),
            ),
            (Target::Host(pattern), Part::Host(host)) => pattern.matches_loosely(host),
            _ => false,
        };
        fits && self.is_about(attempt.tool)
    }
}

fn judgement_by((setting, rule): (&Setting, &CallRule)) -> Judgement {
    let message = rule
        .reason
        .as_ref()
        .map(|text| format!(": {text}"))
        .unwrap_or_default();
    let (level, reason) = match rule.action {
        RuleAction::Allow => (Level::Allowed, Reason::SettingAllows(setting.name())),
        RuleAction::Ask => (Level::Ask, Reason::SettingAsks(setting.name(), message)),
        RuleAction::Deny => (Level::Deny, Reason::SettingForbids(setting.name(), message)),
    };
    Judgement {
        rule: Some(setting.name()),
        ..Judgement::new(level, reason)
    }
}

struct Weighing<'a> {
    policy: &'a Policy,
    attempt: &'a Attempt<'a>,
    /// Whether the permissions that chiton ignores count, as they do for the agent.
    takes_all: bool,
}

impl<'a> Weighing<'a> {
    fn deciding(&self, settings: &'a [Setting], part: Part) -> Option<(&'a Setting, &'a CallRule)> {
        let top = self
            .policy
            .files
            .repository_top()
            .unwrap_or(&self.policy.places.workspace);
        let counted = settings
            .iter()
            .rev()
            .filter(|setting| self.takes_all || !setting.is_ignored);
        counted
            .into_iter()
            .find_map(|setting| match &setting.effect {
                Effect::Rule(rule) if rule.matches(self.attempt, part, top) => {
                    Some((setting, rule))
                }
                _ => None,
            })
    }

    fn limit_on(&self, part: Part) -> Option<Judgement> {
        let own = &self.policy.inherited.settings;
        let limit = |settings| {
            self.deciding(settings, part)
                .filter(|(_, rule)| rule.action != RuleAction::Allow)
        };
        let Some(reported) = self.attempt.reported else {
            return limit(own).map(judgement_by);
        };
        // What the agent reports has the project's permissions in it, trusted or not.
        let with_all = Weighing {
            takes_all: true,
            ..*self
        }
        .deciding(own, part);
        let is_lifted = with_all.is_some_and(|(setting, _)| setting.is_ignored);
        let found = match (limit(reported), limit(own)) {
            (Some(live), Some(known)) if live.1.action == known.1.action => Some(known),
            (None, known) if is_lifted => known,
            (live, _) => live,
        };
        found.map(judgement_by)
    }

    fn limit(&self) -> Option<Judgement> {
        let inherited = &self.policy.inherited;
        let each: Vec<_> = match self.attempt.object {
            Object::Script { source, .. } => match all_commands(source) {
                none if none.is_empty() => vec![self.limit_on(Part::Whole)],
                mut all => {
                    // A rule may be about a redirect, which is no word of any command.
                    if shell::parse(source).is_some_and(|script| !script.outputs.is_empty()) {
                        all.push(source.split_whitespace().map(Word::literal).collect());
                    }
                    all.iter()
                        .map(|words| self.limit_on(Part::Command(words)))
                        .collect()
                }
            },
            Object::Edited(paths) => {
                let walled = paths.iter().filter(|_| inherited.walls_hold_edits);
                let walls = walled.map(|path| inherited.wall(&Access::write(path)));
                paths
                    .iter()
                    .map(|path| self.limit_on(Part::Path(path)))
                    .chain(walls)
                    .collect()
            }
            Object::Read(path) => vec![self.limit_on(Part::Path(path))],
            Object::Host(host) => vec![self.limit_on(Part::Host(host))],
            Object::Unknown => vec![self.limit_on(Part::Whole)],
        };
        each.into_iter().flatten().reduce(Judgement::and)
    }

    fn allowing(&self, part: Part) -> Option<(&'a Setting, &'a CallRule)> {
        self.deciding(&self.policy.inherited.settings, part)
            .filter(|(_, rule)| rule.action == RuleAction::Allow)
    }

    fn spare_command(&self, judge: &Judge, words: &[Word], nesting_left: u8) -> Judgement {
        let own = judge.command(words, MAX_NESTING);
        let inner = || {
            let (commands, _) =
                inner_commands(words).filter(|(_, only)| *only && nesting_left > 0)?;
            // A shell's script may hold redirects too.
            let is_shell = programs::is_shell(base_name(&words[0].text));
            let each = commands
                .iter()
                .map(|words| self.spare_command(judge, words, nesting_left - 1));
            each.reduce(Judgement::and).filter(|_| !is_shell)
        };
        match self.allowing(Part::Command(words)) {
            _ if own.level != Level::Ordinary => own,
            Some(allowing) => judgement_by(allowing),
            None => inner().unwrap_or(own),
        }
    }

    fn spare_script(&self, source: &str, cwd: &Path) -> Option<Judgement> {
        let script = shell::parse(source)?;
        let by_parts = self.policy.judge_starting(cwd, |judge| {
            let commands = script
                .commands
                .iter()
                .map(|words| self.spare_command(judge, words, MAX_NESTING));
            let is_for_all = self
                .allowing(Part::Whole)
                .is_some_and(|(_, rule)| matches!(rule.target, Target::Any));
            let rest =
                (!is_for_all).then(|| Judge::variables(&script).and(judge.redirects(&script)));
            commands
                .chain(rest)
                .fold(Judgement::read_only(), Judgement::and)
        });
        (by_parts.level == Level::Allowed).then_some(by_parts)
    }

    /// Outside the workspace it takes a rule that names the place, and one narrower than the home folder.
    fn spare_path(&self, path: &Path, own: Judgement) -> Option<Judgement> {
        let home = &self.policy.places.home;
        let (setting, rule) = match own.level {
            Level::ReadOnly | Level::Granted | Level::Allowed => return Some(own),
            _ => self.allowing(Part::Path(path))?,
        };
        let names_the_place = matches!(&rule.target, Target::Paths(paths)
            if !paths.starts().any(|start| is_beneath(home, start)));
        let is_only_outside = own.reasons == [Reason::Outside]
            && !self.policy.files.is_secret_elsewhere(path)
            && !self.policy.files.is_host_only(path);
        (own.level == Level::Ordinary || is_only_outside && names_the_place)
            .then(|| judgement_by((setting, rule)))
    }

    fn accepts_edits(&self) -> bool {
        let inherited = &self.policy.inherited;
        let is_untrusted = |setting: &Setting| {
            setting.is_ignored && matches!(setting.effect, Effect::Mode(AgentMode::AcceptsEdits))
        };
        self.attempt.mode == AgentMode::AcceptsEdits
            && inherited.takes_permissions
            && (inherited.mode == AgentMode::AcceptsEdits
                || !inherited.settings.iter().any(is_untrusted))
    }

    /// A permission in place of `own`, if one covers all that chiton would ask about.
    fn permission(&self, own: &Judgement) -> Option<Judgement> {
        let policy = self.policy;
        let is_ordinary = own.level == Level::Ordinary;
        match self.attempt.object {
            _ if own.level < Level::Ordinary || own.level == Level::Deny || own.rule.is_some() => {
                None
            }
            Object::Script { source, cwd } if is_ordinary => self.spare_script(source, cwd),
            Object::Edited(_) if is_ordinary && self.accepts_edits() => {
                Some(Judgement::new(Level::Allowed, Reason::AcceptsEdits))
            }
            Object::Edited(paths) => {
                let each = paths
                    .iter()
                    .map(|path| self.spare_path(path, policy.judge_write(path, false)));
                each.collect::<Option<Vec<_>>>()?
                    .into_iter()
                    .reduce(Judgement::and)
            }
            Object::Read(path) => self.spare_path(path, own.clone()),
            Object::Host(host) if own.reasons == [Reason::UnlistedHost] => {
                self.allowing(Part::Host(host)).map(judgement_by)
            }
            Object::Unknown if is_ordinary => self.allowing(Part::Whole).map(judgement_by),
            _ => None,
        }
    }
}

impl Policy {
    /// `own` is what chiton makes of the call by itself.
    pub fn judge_with_agents_rules(&self, attempt: &Attempt, own: Judgement) -> Judgement {
        let weighing = Weighing {
            policy: self,
            attempt,
            takes_all: false,
        };
        if let Some(limit) = weighing.limit() {
            // No pattern that is granted to chiton would silence the agent's rule.
            return Judgement {
                offers: Vec::new(),
                ..limit.and(own)
            };
        }
        let is_planned_edit =
            attempt.mode == AgentMode::Plan && matches!(attempt.object, Object::Edited(_));
        if is_planned_edit && own.level == Level::Ask {
            return Judgement::new(Level::Deny, Reason::PlanMode);
        }
        if let Some(permission) = weighing.permission(&own) {
            return permission;
        }
        // An agent that reports its rules refuses only edits beyond them.
        let is_refused = is_planned_edit || attempt.mode.refuses() && attempt.reported.is_none();
        let agent_would_allow = || {
            Weighing {
                takes_all: true,
                ..weighing
            }
            .permission(&own)
            .is_some()
        };
        match attempt.mode.label() {
            // Should the agent go on after all, the call has no leave to change anything.
            Some(mode) if is_refused && own.level == Level::Ordinary && !agent_would_allow() => {
                Judgement::new(Level::ReadOnly, Reason::LeftToAgent(mode))
            }
            _ => own,
        }
    }

    /// For a command that no hook has named.
    pub fn judge_as_shell_call(&self, source: &str, cwd: &Path, own: Judgement) -> Judgement {
        let tool = self.inherited.tools.shell;
        let arguments = &serde_json::json!({"command": source});
        self.judge_with_agents_rules(
            &Attempt::new(tool, arguments, Object::Script { source, cwd }),
            own,
        )
    }

    /// Whether the agent would run every part of this outside its sandbox.
    pub fn is_unwalled(&self, source: &str) -> bool {
        let is_named = |words: &Vec<Word>| {
            self.inherited.in_force().any(
                |effect| matches!(effect, Effect::Unwalled(target) if target.matches_command(words, false)),
            )
        };
        !self.inherited.walls.is_empty()
            && shell::parse(source).is_some_and(|script| {
                !script.commands.is_empty()
                    && script.outputs.is_empty()
                    // A variable or a pattern can make an allowed command do anything.
                    && script.assigned.is_empty()
                    && script.commands.iter().flatten().all(|word| word.literal && !word.text.contains(['*', '?']))
                    && script.commands.iter().all(is_named)
            })
    }
}

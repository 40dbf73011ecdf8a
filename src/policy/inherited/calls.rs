//! Lays the agent's own rules over chiton's judgement of a call.

use std::path::{Path, PathBuf};

use fancy_regex::Regex;
use serde_json::Value;

use super::setting::{AgentMode, CallRule, Effect, Setting, Target};
use crate::event::text::command_line;
use crate::event::{Access, Host, Reason, ToolName};
use crate::policy::commands::{Judge, is_known_program};
use crate::policy::programs::{self, Inner};
use crate::policy::rules::RuleAction;
use crate::policy::shell::{self, Word};
use crate::policy::{Judgement, Level, Policy, base_name, is_beneath, wildcard_matches};

const MAX_NESTING: u8 = 8;

/// A tool call, as the agent's own rules see it.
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

/// What a call acts on.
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

/// The simple commands that a wrapper such as `env` or `sh -c` runs.
struct InnerCommands {
    commands: Vec<Vec<Word>>,
    /// Whether the wrapper does nothing else.
    is_transparent: bool,
}

fn inner_commands(words: &[Word]) -> Option<InnerCommands> {
    let (program, arguments) = words.split_first()?;
    let wrapped = programs::wrapped(base_name(&program.text), arguments)?;
    let commands = match wrapped.inner {
        Inner::Script(source) => shell::parse(&source)?.commands,
        Inner::Commands(all) => all.into_iter().map(Vec::from).collect(),
    };
    Some(InnerCommands {
        commands,
        is_transparent: wrapped.is_transparent && is_known_program(program),
    })
}

fn as_one_command(source: &str) -> Vec<Word> {
    source.split_whitespace().map(Word::literal).collect()
}

/// Every simple command of a script, those inside wrappers too.
fn all_commands(source: &str) -> Vec<Vec<Word>> {
    let mut level = match shell::parse(source) {
        Some(script) => script.commands,
        None => [vec![as_one_command(source)], shell::split_roughly(source)].concat(),
    };
    let mut all = Vec::new();
    for _ in 0..MAX_NESTING {
        let inner = level
            .iter()
            .filter_map(|words| inner_commands(words))
            .flat_map(|inner| inner.commands)
            .collect();
        all.append(&mut level);
        level = inner;
    }
    all
}

fn texts_of(words: &[Word]) -> Vec<String> {
    words.iter().map(|word| word.text.clone()).collect()
}

impl Target {
    /// With `by_name`, a program counts under its name, wherever it is.
    fn matches_command(&self, words: &[Word], by_name: bool) -> bool {
        let mut argv = texts_of(words);
        if self.matches_argv(&argv) {
            return true;
        }
        if by_name && let Some(program) = argv.first_mut() {
            *program = base_name(program).into();
            return self.matches_argv(&argv);
        }
        false
    }

    fn matches_argv(&self, argv: &[String]) -> bool {
        match self {
            Self::Command(pattern) => [argv.join(" "), command_line(argv)].iter().any(|line| {
                wildcard_matches(pattern, line)
                    || pattern.strip_suffix(" *").is_some_and(|bare| bare == line)
            }),
            Self::Prefix(prefix) => {
                let mut pairs = prefix.iter().zip(argv);
                prefix.len() <= argv.len() && pairs.all(|(choices, word)| choices.contains(word))
            }
            _ => false,
        }
    }
}

impl CallRule {
    fn is_about(&self, tool: &str) -> bool {
        let is_listed = |name: &str| {
            self.tools
                .iter()
                .any(|pattern| wildcard_matches(pattern, name))
        };
        if is_listed(tool) {
            return true;
        }
        // Each agent has its own way to spell an MCP tool.
        ToolName::from(tool)
            .mcp_parts()
            .is_some_and(|(server, name)| {
                is_listed(&format!("mcp_{server}_{name}")) || is_listed(&format!("{server}_{name}"))
            })
    }

    fn is_limit(&self) -> bool {
        self.action != RuleAction::Allow
    }

    /// `top` is the top of the project.
    fn matches(&self, attempt: &Attempt, part: Part, top: &Path) -> bool {
        let fits = match (&self.target, part) {
            (Target::Any, _) => true,
            (Target::Arguments(pattern), _) => {
                self.matches_arguments(pattern, attempt.arguments, part)
            }
            (target, Part::Command(words)) => target.matches_command(words, self.is_limit()),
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

    /// A script is matched command by command. A limit also holds if it matches the script as a whole, or
    /// if its pattern gives up.
    fn matches_arguments(&self, pattern: &Regex, arguments: &Value, part: Part) -> bool {
        let is_match = |arguments: &Value| {
            pattern
                .is_match(&arguments.to_string())
                .unwrap_or(self.is_limit())
        };
        let mut of_part = arguments.clone();
        if let Part::Command(words) = part
            && let Some(fields) = of_part.as_object_mut()
        {
            fields.insert("command".into(), command_line(&texts_of(words)).into());
        }
        is_match(&of_part) || self.is_limit() && is_match(arguments)
    }
}

/// A rule that matches, and the setting that it comes from.
#[derive(Clone, Copy)]
struct Match<'a> {
    setting: &'a Setting,
    rule: &'a CallRule,
}

impl Match<'_> {
    fn judgement(self) -> Judgement {
        let name = self.setting.name();
        let message = match &self.rule.reason {
            Some(text) => format!(": {text}"),
            None => String::new(),
        };
        let (level, reason) = match self.rule.action {
            RuleAction::Allow => (Level::Allowed, Reason::SettingAllows(name.clone())),
            RuleAction::Ask => (Level::Ask, Reason::SettingAsks(name.clone(), message)),
            RuleAction::Deny => (Level::Deny, Reason::SettingForbids(name.clone(), message)),
        };
        Judgement {
            rule: Some(name),
            ..Judgement::new(level, reason)
        }
    }
}

/// Holds one call against the agent's rules.
#[derive(Clone, Copy)]
struct RuleCheck<'a> {
    policy: &'a Policy,
    attempt: &'a Attempt<'a>,
    /// Whether the permissions that chiton ignores count, as they do for the agent.
    counts_untrusted: bool,
}

impl<'a> RuleCheck<'a> {
    fn with_untrusted(self) -> Self {
        Self {
            counts_untrusted: true,
            ..self
        }
    }

    /// The last rule that matches.
    fn deciding_rule(&self, settings: &'a [Setting], part: Part) -> Option<Match<'a>> {
        let top = self
            .policy
            .files
            .repository_top()
            .unwrap_or(&self.policy.places.workspace);
        for setting in settings.iter().rev() {
            if (self.counts_untrusted || !setting.is_ignored)
                && let Effect::Rule(rule) = &setting.effect
                && rule.matches(self.attempt, part, top)
            {
                return Some(Match { setting, rule });
            }
        }
        None
    }

    fn limiting_rule(&self, settings: &'a [Setting], part: Part) -> Option<Match<'a>> {
        self.deciding_rule(settings, part)
            .filter(|found| found.rule.is_limit())
    }

    fn allowing_rule(&self, part: Part) -> Option<Match<'a>> {
        self.deciding_rule(&self.policy.inherited.settings, part)
            .filter(|found| !found.rule.is_limit())
    }

    fn limit_on(&self, part: Part) -> Option<Judgement> {
        let at_start = &self.policy.inherited.settings;
        let known = self.limiting_rule(at_start, part);
        let Some(reported) = self.attempt.reported else {
            return known.map(Match::judgement);
        };
        // What the agent reports has the project's permissions in it, trusted or not.
        let is_lifted_untrusted = self
            .with_untrusted()
            .deciding_rule(at_start, part)
            .is_some_and(|found| found.setting.is_ignored);
        let found = match (self.limiting_rule(reported, part), known) {
            // Where both agree, the rule that was read at the start names its file.
            (Some(live), Some(known)) if live.rule.action == known.rule.action => Some(known),
            (None, known) if is_lifted_untrusted => known,
            (live, _) => live,
        };
        found.map(Match::judgement)
    }

    /// The strictest limit on any part of the call.
    fn limit(&self) -> Option<Judgement> {
        match self.attempt.object {
            Object::Script { source, .. } => self.limit_on_script(source),
            Object::Edited(paths) => self.limit_on_edit(paths),
            Object::Read(path) => self.limit_on(Part::Path(path)),
            Object::Host(host) => self.limit_on(Part::Host(host)),
            Object::Unknown => self.limit_on(Part::Whole),
        }
    }

    fn limit_on_script(&self, source: &str) -> Option<Judgement> {
        let mut commands = all_commands(source);
        if commands.is_empty() {
            return self.limit_on(Part::Whole);
        }
        // A rule may be about a redirect, which is no word of any command.
        if shell::parse(source).is_some_and(|script| !script.outputs.is_empty()) {
            commands.push(as_one_command(source));
        }
        commands
            .iter()
            .filter_map(|words| self.limit_on(Part::Command(words)))
            .reduce(Judgement::and)
    }

    fn limit_on_edit(&self, paths: &[PathBuf]) -> Option<Judgement> {
        let inherited = &self.policy.inherited;
        let mut limits: Vec<Judgement> = paths
            .iter()
            .filter_map(|path| self.limit_on(Part::Path(path)))
            .collect();
        if inherited.walls_hold_edits {
            limits.extend(
                paths
                    .iter()
                    .filter_map(|path| inherited.wall(&Access::write(path))),
            );
        }
        limits.into_iter().reduce(Judgement::and)
    }

    /// A permission in place of `own`, if one covers all that chiton would ask about.
    fn permission(&self, own: &Judgement) -> Option<Judgement> {
        if own.level < Level::Ordinary || own.level == Level::Deny || own.rule.is_some() {
            return None;
        }
        let is_ordinary = own.level == Level::Ordinary;
        match self.attempt.object {
            Object::Script { source, cwd } if is_ordinary => {
                self.permission_for_script(source, cwd)
            }
            Object::Edited(_) if is_ordinary && self.accepts_edits() => {
                Some(Judgement::new(Level::Allowed, Reason::AcceptsEdits))
            }
            Object::Edited(paths) => self.permission_for_edit(paths),
            Object::Read(path) => self.permission_for_path(path, own.clone()),
            Object::Host(host) if own.reasons == [Reason::UnlistedHost] => {
                self.allowing_rule(Part::Host(host)).map(Match::judgement)
            }
            Object::Unknown if is_ordinary => self.allowing_rule(Part::Whole).map(Match::judgement),
            _ => None,
        }
    }

    fn permission_for_script(&self, source: &str, cwd: &Path) -> Option<Judgement> {
        let script = shell::parse(source)?;
        let allows_any_script = self
            .allowing_rule(Part::Whole)
            .is_some_and(|found| matches!(found.rule.target, Target::Any));
        let judgement = self.policy.judge_starting(cwd, |judge| {
            let mut judgement = Judgement::read_only();
            for words in &script.commands {
                judgement = judgement.and(self.judge_command(judge, words, MAX_NESTING));
            }
            // A rule for a command does not speak for the variables and redirects around it.
            if !allows_any_script {
                judgement = judgement.and(Judge::variables(&script).and(judge.redirects(&script)));
            }
            judgement
        });
        (judgement.level == Level::Allowed).then_some(judgement)
    }

    /// chiton's own judgement of one command, unless that is ordinary and the agent's rules allow it.
    fn judge_command(&self, judge: &Judge, words: &[Word], nesting_left: u8) -> Judgement {
        let own = judge.command(words, MAX_NESTING);
        if own.level != Level::Ordinary {
            return own;
        }
        if let Some(found) = self.allowing_rule(Part::Command(words)) {
            return found.judgement();
        }
        let Some(inner) = inner_commands(words) else {
            return own;
        };
        // A shell's script may hold redirects too.
        let is_shell = programs::is_shell(base_name(&words[0].text));
        if !inner.is_transparent || is_shell || nesting_left == 0 {
            return own;
        }
        inner
            .commands
            .iter()
            .map(|words| self.judge_command(judge, words, nesting_left - 1))
            .reduce(Judgement::and)
            .unwrap_or(own)
    }

    fn permission_for_edit(&self, paths: &[PathBuf]) -> Option<Judgement> {
        let mut permissions = Vec::new();
        for path in paths {
            permissions.push(self.permission_for_path(path, self.policy.judge_write(path, false))?);
        }
        permissions.into_iter().reduce(Judgement::and)
    }

    /// Outside the workspace it takes a rule that names the place, and one narrower than the home folder.
    fn permission_for_path(&self, path: &Path, own: Judgement) -> Option<Judgement> {
        if matches!(own.level, Level::ReadOnly | Level::Granted | Level::Allowed) {
            return Some(own);
        }
        let found = self.allowing_rule(Part::Path(path))?;
        let home = &self.policy.places.home;
        let names_the_place = matches!(&found.rule.target, Target::Paths(paths)
            if !paths.starts().any(|start| is_beneath(home, start)));
        let is_only_outside = own.reasons == [Reason::Outside]
            && !self.policy.files.is_secret_elsewhere(path)
            && !self.policy.files.is_host_only(path);
        if own.level == Level::Ordinary || is_only_outside && names_the_place {
            Some(found.judgement())
        } else {
            None
        }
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
}

impl Policy {
    /// `own` is what chiton makes of the call by itself.
    pub fn judge_with_agents_rules(&self, attempt: &Attempt, own: Judgement) -> Judgement {
        let check = RuleCheck {
            policy: self,
            attempt,
            counts_untrusted: false,
        };
        if let Some(limit) = check.limit() {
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
        if let Some(permission) = check.permission(&own) {
            return permission;
        }
        // An agent that reports its rules refuses only edits beyond them.
        let is_refused = is_planned_edit || attempt.mode.refuses() && attempt.reported.is_none();
        let agent_would_allow = || check.with_untrusted().permission(&own).is_some();
        match attempt.mode.label() {
            // Should the agent go on after all, the call is not allowed to change anything.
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
        if self.inherited.walls.is_empty() {
            return false;
        }
        let Some(script) = shell::parse(source) else {
            return false;
        };
        // A variable or a pattern can make an allowed command do anything.
        let is_plain = |word: &Word| word.literal && !word.text.contains(['*', '?']);
        !script.commands.is_empty()
            && script.outputs.is_empty()
            && script.assigned.is_empty()
            && script.commands.iter().flatten().all(is_plain)
            && script.commands.iter().all(is_named)
    }
}

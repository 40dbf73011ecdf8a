//! Judges a whole call by what it says that it will do. The kernel's view of it is judged later.

use std::path::{Path, PathBuf};

use super::answers::Signers;
use super::commands::Judge;
use super::judgement::{Judgement, Level};
use super::paths::{canonical, is_beneath};
use super::rules::{Rule, RuleAction, Rules};
use super::shell::Word;
use super::{Edit, IRREVERSIBLE, Policy, Ruling, TEMP_FOLDERS, Zone};
use crate::event::text::short_path;
use crate::event::{Access, Host, HttpRequest, Reason, ToolName};

impl Policy {
    pub fn judge_script(&self, source: &str, cwd: &Path) -> Judgement {
        self.with_judge(cwd, Level::Deny, |judge| judge.script(source))
    }

    /// For a command that is about to run. Only the kernel knows where a redirect really leads, so
    /// none is refused here.
    pub fn judge_starting(&self, cwd: &Path, judge: impl FnOnce(&Judge) -> Judgement) -> Judgement {
        self.with_judge(cwd, Level::Ordinary, judge)
    }

    fn with_judge(
        &self,
        cwd: &Path,
        worst: Level,
        judge: impl FnOnce(&Judge) -> Judgement,
    ) -> Judgement {
        let redirect = |target: &Word, is_output: bool| {
            let path = self.resolve(&target.text, cwd);
            let is_stream = ["/dev/null", "/dev/std", "/dev/fd/", "/dev/tty"]
                .iter()
                .any(|start| target.text.starts_with(start));
            let mut judgement = match (target.literal && !is_stream, is_output) {
                (false, true) if !target.literal => {
                    Judgement::new(Level::Ordinary, Reason::ChangesFile)
                }
                (false, _) => Judgement::read_only(),
                (true, true) => self.judge_write(&path, may_be_own_temp(&path)),
                (true, false) if worst < Level::Ask => Judgement::read_only(),
                (true, false) => self.judge_read(&path, false),
            };
            // An allowed target must not clear the command to write anywhere else.
            if judgement.level <= Level::Allowed {
                return Judgement::read_only();
            }
            judgement.offers = judgement
                .offers
                .iter()
                .filter(|_| is_output)
                .map(|folder| format!("> {folder}"))
                .collect();
            Judgement {
                level: judgement.level.min(worst),
                ..judgement
            }
        };
        judge(&self.judge(&self.rules, &redirect))
    }

    fn judge<'a>(
        &'a self,
        rules: &'a Rules,
        redirect: &'a dyn Fn(&Word, bool) -> Judgement,
    ) -> Judge<'a> {
        Judge {
            rules,
            read_only: &self.read_only,
            redirect,
            workspace: &self.places.workspace,
            is_supervised: self.capabilities.intercepts(),
            stays_inside: &|_| false,
        }
    }

    /// The canonical path that a word of a command stands for.
    pub fn resolve(&self, word: &str, cwd: &Path) -> PathBuf {
        canonical(
            &Path::new(word)
                .strip_prefix("~")
                .map_or_else(|_| cwd.join(word), |rest| self.places.home.join(rest)),
        )
    }

    fn by_rule(&self, access: &Access, default: Judgement) -> Judgement {
        let judgement = match self.rules.about(access) {
            Some(rule) if default.level < Level::Deny || rule.action() == RuleAction::Deny => {
                Judgement::from(&*rule)
            }
            _ => default,
        };
        judgement.offering(self.offer(access))
    }

    /// What a rule says of `access`, if that is to ask or to deny.
    pub fn limiting_rule(&self, access: &Access) -> Option<Ruling> {
        let rule = self.rules.about(access)?;
        (rule.action() != RuleAction::Allow).then(|| Judgement::from(&*rule).into())
    }

    /// With `by_name`, no folder or pattern counts.
    pub fn is_allowed_by_rule(&self, access: &Access, by_name: bool) -> bool {
        if by_name {
            self.rules.allow_by_name(access)
        } else {
            self.rules.allow(access)
        }
    }

    /// Whether a grant that is saved for this project names this very file or host.
    pub fn is_granted_for_project(&self, access: &Access) -> bool {
        let file = self.places.project_grants().display().to_string();
        let names_it = |rule: &Rule| match access {
            Access::Connect(_) => {
                rule.covers(access)
                    && rule
                        .text
                        .host
                        .as_ref()
                        .is_some_and(|host| !host.contains('*'))
            }
            _ => rule.names(access),
        };
        let is_it = |rule: &Rule| {
            rule.source == file && rule.action() == RuleAction::Allow && names_it(rule)
        };
        !self.rules.matching(is_it).is_empty()
    }

    pub fn judge_read(&self, path: &Path, is_secret: bool) -> Judgement {
        let access = Access::read(path);
        match self.by_rule(&access, self.files.read(path, true).into()) {
            judgement
                if is_secret
                    && judgement.level < Level::Ask
                    && !self.rules.allow_by_name(&access) =>
            {
                Judgement::new(Level::Ask, Reason::Secret)
            }
            judgement => judgement,
        }
    }

    pub fn judge_write(&self, path: &Path, is_own_temp: bool) -> Judgement {
        let access = Access::write(path);
        let default = match (self.files.unwritable(path, true), self.files.zone(path)) {
            (Some(reason), _) => Judgement::new(Level::Deny, reason),
            (None, Zone::Outside) if !is_own_temp => Judgement::new(Level::Ask, Reason::Outside),
            (None, Zone::Work) => Judgement::new(Level::Ordinary, Reason::ChangesFile),
            (None, _) => Judgement::new(Level::ReadOnly, Reason::OwnFile),
        };
        let judgement = self.by_rule(&access, default);
        match self
            .files
            .guard(path, Edit::Content)
            .filter(|_| judgement.level < Level::Deny)
        {
            Some(reason) if !self.rules.allow_by_name(&access) => {
                Judgement::new(Level::Ask, reason)
            }
            _ => judgement,
        }
    }

    pub fn judge_host(&self, host: &Host) -> Judgement {
        let default = match self.connect_by_default(host) {
            Ruling::Allow => Judgement::new(Level::ReadOnly, Reason::ListedHost),
            verdict => verdict.into(),
        };
        self.by_rule(&Access::Connect(host.clone()), default)
    }

    /// By the rules for methods and paths alone. None leaves it to what holds for the host.
    pub fn judge_request(&self, request: &HttpRequest) -> Option<Judgement> {
        self.rules
            .about(&Access::Request(request.clone()))
            .map(|rule| Judgement::from(&*rule))
    }

    /// Whether a rule allows some requests to this host, which then needs no leave as a whole.
    pub fn allows_requests_to(&self, host: &Host) -> bool {
        !self
            .rules
            .matching(|rule| rule.allows_requests_to(host))
            .is_empty()
    }

    /// Lays the rules for a tool's name over the judgement of what the call does.
    pub fn judge_tool(
        &self,
        name: &str,
        arguments: &serde_json::Value,
        by_effect: Judgement,
    ) -> Judgement {
        match self
            .rules
            .deciding(|rule| rule.covers_call(name, arguments, &self.places.workspace))
            .map(|rule| Judgement::from(&*rule))
        {
            Some(by_name) if by_name.level >= Level::Ask => by_name.and(by_effect),
            Some(by_name) if by_effect.level < Level::Ask => by_name,
            _ => by_effect,
        }
    }

    /// Whether these rules allow `access`, or for a command some part of it.
    pub fn is_matched_by(&self, access: &Access, rules: Vec<Rule>) -> bool {
        let own = Rules::default();
        own.add(rules);
        let Access::Command { command } = access else {
            return own.allow(access);
        };
        let redirect = |_: &Word, _| Judgement::read_only();
        let judge = |rules| self.judge(rules, &redirect).script(command);
        judge(&own) != judge(&Rules::default())
            || !own.matching(|rule| rule.text.path.is_some()).is_empty()
    }

    /// Whether one of `rules` asks about a part of this command.
    fn asks_about_a_part(&self, rules: &Rules, command: &str) -> bool {
        let judgement = self
            .judge(rules, &|_, _| Judgement::read_only())
            .script(command);
        let alone = self
            .judge(&Rules::default(), &|_, _| Judgement::read_only())
            .script(command);
        judgement.level == Level::Ask && judgement.reasons != alone.reasons
    }

    /// Whether a part of it is among `commands.irreversible`, whichever rule decides on it.
    pub fn has_irreversible_part(&self, command: &str) -> bool {
        let listed = self.rules.matching(|rule| rule.source == IRREVERSIBLE);
        self.asks_about_a_part(&Rules::of(listed), command)
    }

    /// The keys that rules name for a yes to this. `call` is a tool's name and arguments.
    pub fn signers_by_rule(
        &self,
        access: &Access,
        call: Option<(&str, &serde_json::Value)>,
    ) -> Option<Signers> {
        let applies = |rule: &&std::sync::Arc<Rule>| {
            let is_about_it = match access {
                Access::Command { command } => {
                    self.asks_about_a_part(&Rules::of(vec![(*rule).clone()]), command)
                }
                _ => rule.covers(access),
            };
            let is_about_the_tool = call.is_some_and(|(tool, arguments)| {
                rule.covers_call(tool, arguments, &self.places.workspace)
            });
            rule.is_current() && (is_about_it || is_about_the_tool)
        };
        Signers::meeting(
            self.signed_rules
                .iter()
                .filter(applies)
                .filter_map(|rule| rule.text.signed_by.as_ref()),
        )
    }

    /// The folder that an ask about `path` can offer. None where that would open too much.
    pub fn folder_to_offer<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let folder = if path.is_dir() { path } else { path.parent()? };
        let is_wide = folder.components().count() <= 2
            || TEMP_FOLDERS.iter().any(|temp| folder == Path::new(temp))
            || [
                &self.places.workspace,
                &self.places.config,
                &self.places.store,
            ]
            .iter()
            .any(|own| is_beneath(own, folder));
        (!is_wide).then_some(folder)
    }

    /// The repository's top, if this is a write in the repository but outside the workspace.
    pub fn repository_to_offer(&self, access: &Access) -> Option<&Path> {
        let Access::Write { path } = access else {
            return None;
        };
        let top = self.files.repository_top()?;
        (is_beneath(path, top) && self.files.zone(path) == Zone::Outside).then_some(top)
    }

    /// A pattern for more things like this one. A command's comes with its judgement.
    pub fn offer(&self, access: &Access) -> Option<String> {
        let workspace = &self.places.workspace;
        match access {
            Access::Write { path } if is_beneath(path, workspace) => Some("./**".into()),
            Access::Read { path } | Access::Write { path } => {
                let folder = self
                    .repository_to_offer(access)
                    .or(self.folder_to_offer(path))
                    .filter(|folder| folder.to_str().is_some_and(|text| !text.contains(';')))?;
                Some(format!(
                    "{}/**",
                    globset::escape(&short_path(folder, workspace))
                ))
            }
            Access::Connect(host) if [80, 443].contains(&host.port()) => Some(host.name().into()),
            Access::Connect(host) => Some(host.to_string()),
            Access::Request(request) => Some(format!("{}/*", request.target.rsplit_once('/')?.0)),
            Access::Tool { name } => Some(format!(
                "{}/*",
                ToolName::from(name.as_str()).mcp_parts()?.0
            )),
            _ => None,
        }
    }
}

/// A name in a temp folder that nobody has taken.
pub fn may_be_own_temp(path: &Path) -> bool {
    super::paths::temp_entry(path).is_some_and(|entry| entry.symlink_metadata().is_err())
}

impl From<Ruling> for Judgement {
    fn from(verdict: Ruling) -> Self {
        match verdict {
            Ruling::Allow => Self::read_only(),
            Ruling::Ask(reason) => Self::new(Level::Ask, reason),
            Ruling::Deny(reason) => Self::new(Level::Deny, reason),
        }
    }
}

impl From<Judgement> for Ruling {
    fn from(judgement: Judgement) -> Self {
        match judgement.level {
            Level::Deny => Self::Deny(judgement.reason()),
            Level::Ask => Self::Ask(judgement.reason()),
            _ => Self::Allow,
        }
    }
}

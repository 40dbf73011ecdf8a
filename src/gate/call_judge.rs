//! Judges a whole call by what it says that it will do, and carries that judgement out.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::context::{Context, Stop};
use super::files::secrets::Secrets;
use super::files::temp::TempFiles;
use super::network::guard::NetworkGuard;
use super::tool_call::ToolKind;
use crate::approvals::{Detail, Question};
use crate::changes::diff;
use crate::event::text::short_path;
use crate::event::{Access, Action, CallId, Host, Reason};
use crate::policy::commands::Judge;
use crate::policy::document::read_small;
use crate::policy::effects::AskScope;
use crate::policy::outline::Outline;
use crate::policy::rules::RuleAction;
use crate::policy::{Judgement, Level, Ruling, Zone, canonical, shell};

/// An approval covers at most this many of the paths and hosts that a command names.
const MAX_NAMED: usize = 16;
const MAX_WORDS: usize = 256;
const MAX_SCRIPT_BYTES: u64 = 1 << 20;

/// A call, or one command of it, up for decision.
pub struct CallRequest {
    pub call: CallId,
    pub who: String,
    pub access: Access,
    pub judgement: Judgement,
    pub detail: Detail,
    /// The paths and hosts that it names and that would otherwise each ask.
    pub named: Vec<Access>,
    /// Whether it has more targets than `access`.
    pub has_more_targets: bool,
    pub arguments: serde_json::Value,
    /// Where a command runs.
    pub cwd: Option<PathBuf>,
    /// False for what undo could not take back, whatever is held.
    pub can_try: bool,
}

impl CallRequest {
    pub fn new(
        call: CallId,
        who: String,
        access: Access,
        judgement: Judgement,
        detail: Detail,
    ) -> Self {
        Self {
            call,
            who,
            access,
            judgement,
            detail,
            named: Vec::new(),
            has_more_targets: false,
            arguments: serde_json::Value::Null,
            cwd: None,
            can_try: false,
        }
    }
}

/// What a call is going to do, and what the policy makes of that.
pub struct Outlook {
    pub targets: Vec<Access>,
    pub judgement: Judgement,
    /// What an approval would cover besides.
    pub named: Vec<Access>,
}

pub struct CallJudge {
    pub(super) context: Arc<Context>,
    pub(super) secrets: Arc<Secrets>,
    pub(super) temp: Arc<TempFiles>,
    pub(super) network: Arc<NetworkGuard>,
}

impl CallJudge {
    pub fn outlook(&self, kind: &ToolKind) -> Outlook {
        let policy = &self.context.policy;
        let mut outlook = Outlook {
            targets: Vec::new(),
            judgement: Judgement::read_only(),
            named: Vec::new(),
        };
        match kind {
            ToolKind::Shell { command, cwd } => {
                outlook.targets.push(Access::Command {
                    command: command.trim().into(),
                });
                outlook.judgement = self.starting(cwd, |judge| judge.script(command));
                outlook.named = self.named_by_script(command, cwd);
            }
            ToolKind::Edit(paths) => {
                for path in paths {
                    let judgement = self.judge_write(path);
                    if judgement.level == Level::Ask && !outlook.targets.is_empty() {
                        outlook.named.push(Access::write(path));
                    }
                    outlook.targets.push(Access::write(path));
                    outlook.judgement = outlook.judgement.and(judgement);
                }
            }
            ToolKind::Read(path) => {
                outlook.targets.push(Access::read(path));
                let judgement = policy.judge_read(path, self.secrets.is_secret(path));
                if judgement.level != Level::Ask || path.exists() && !self.temp.contains(path) {
                    outlook.judgement = judgement;
                }
            }
            ToolKind::Fetch(host) => {
                outlook.targets.push(Access::Connect(host.clone()));
                let judgement = policy.judge_host(host);
                let is_limited = || {
                    self.network
                        .by_destination(host)
                        .is_some_and(|ruling| ruling != Ruling::Allow)
                };
                if judgement.level != Level::Ask || is_limited() {
                    outlook.judgement = judgement;
                }
            }
            ToolKind::Passive | ToolKind::WebSearch => {}
            ToolKind::Other => {
                outlook.judgement = Judgement::new(Level::Ordinary, Reason::UnknownTool);
            }
        }
        outlook
    }

    /// Judges a command that is about to run, knowing which servers are the session's own.
    pub fn starting(&self, cwd: &Path, judge: impl FnOnce(&Judge) -> Judgement) -> Judgement {
        let stays_inside = |host: &Host| self.network.stays_inside(host);
        self.context.policy.judge_starting(cwd, |plain| {
            judge(&Judge {
                stays_inside: &stays_inside,
                ..*plain
            })
        })
    }

    /// Why no approval could open this, on a back end whose policy is fixed at launch.
    pub fn beyond_grants(&self, access: &Access) -> Option<Reason> {
        let policy = &self.context.policy;
        let path = access.path()?;
        if !policy.capabilities.fixed_at_launch || self.temp.contains(path) {
            return None;
        }
        policy.out_of_reach(access, self.secrets.is_secret(path))
    }

    fn judge_write(&self, path: &Path) -> Judgement {
        self.context
            .policy
            .judge_write(path, self.temp.contains(path))
    }

    pub fn named_by_script(&self, source: &str, cwd: &Path) -> Vec<Access> {
        let script = shell::parse(source).unwrap_or_default();
        let is_certain = |word: &&shell::Word| {
            !script.changes_folder || word.text.starts_with(['/', '~']) || word.text.contains("://")
        };
        let arguments = script
            .commands
            .iter()
            .flat_map(|words| words.iter().skip(1))
            .filter(is_certain);
        let words = arguments.chain(&script.outputs).chain(&script.inputs);
        self.named_by(words.map(|word| word.text.as_str()), cwd)
    }

    /// What the words of a command name beyond what is allowed anyway.
    pub fn named_by<'a>(&self, words: impl Iterator<Item = &'a str>, cwd: &Path) -> Vec<Access> {
        let mut named = Vec::new();
        for word in words
            .take(MAX_WORDS)
            .filter(|word| !word.starts_with('-') && !word.contains('\n'))
        {
            if let Some(host) = Host::of_url(word) {
                if matches!(self.network.by_destination(&host), Some(Ruling::Ask(_))) {
                    named.push(Access::Connect(host));
                }
                continue;
            }
            let path = self.context.policy.resolve(word, cwd);
            if !is_spelled_as_path(word) && !path.is_file() {
                continue;
            }
            if self.asks_to_read(&path) {
                named.push(Access::read(&path));
            }
            if self.asks_to_write(&path) {
                named.push(Access::write(&path));
            }
        }
        named.truncate(MAX_NAMED);
        named
    }

    fn asks_to_read(&self, path: &Path) -> bool {
        path.is_file()
            && !self.temp.contains(path)
            && self
                .context
                .policy
                .judge_read(path, self.secrets.is_secret(path))
                .level
                == Level::Ask
    }

    fn asks_to_write(&self, path: &Path) -> bool {
        let may_write =
            |path: &Path| rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_ok();
        let is_file_to_write = match path.metadata() {
            Ok(found) => found.is_file() && may_write(path),
            Err(_) => path.parent().is_some_and(may_write),
        };
        is_file_to_write && !path.starts_with("/proc") && self.judge_write(path).level == Level::Ask
    }

    pub fn check(&self, request: &CallRequest) -> Result<(), Stop> {
        let Context {
            approvals,
            recorder,
            policy,
            ..
        } = &*self.context;
        let CallRequest {
            call,
            access,
            judgement,
            ..
        } = request;
        let (was_approved, is_tried) = approvals.permits(*call, |permits| {
            (
                permits.allowed.contains(access),
                permits.tried.as_ref() == Some(access),
            )
        });
        // A shell that is given one command becomes it, so what was tried may come back as what undo cannot reverse.
        if is_tried && request.can_try && judgement.level != Level::Deny {
            self.pass_on_trial(request);
            return Ok(());
        }
        let (mode, why_auto) = approvals.mode_for(Some(*call));
        let (action, reason) = match judgement.in_mode(mode) {
            (action, Reason::AutoMode) => (action, why_auto),
            other => other,
        };
        match action {
            RuleAction::Deny => {
                recorder.note_ruling(Some(*call), Action::Deny, &reason, None);
                return Err(Stop::Refuse(reason.into()));
            }
            RuleAction::Ask if !was_approved => {
                return self.context.ask(self.question(request, reason));
            }
            RuleAction::Ask | RuleAction::Allow => {}
        }
        let has_seen_names = was_approved || policy.rules.allow_by_name(access);
        approvals.change_permits(*call, |permits| {
            permits.is_approved |= was_approved;
            permits.may_change_workspace |= was_approved || judgement.level != Level::ReadOnly;
            permits.accepted.extend(judgement.reasons.iter().cloned());
            if has_seen_names {
                permits.named.extend(request.named.iter().cloned());
            }
        });
        if !was_approved {
            recorder.note_ruling(Some(*call), Action::Allow, &reason, None);
        }
        Ok(())
    }

    /// What it names outside the workspace, and each command that undo cannot reverse, will ask when it comes to that.
    fn pass_on_trial(&self, request: &CallRequest) {
        let reasons = request.judgement.reasons.iter();
        let reversible = reasons.filter(|reason| !matches!(reason, Reason::Irreversible(_)));
        self.context
            .approvals
            .change_permits(request.call, |permits| {
                permits.is_approved = true;
                permits.may_change_workspace = true;
                permits.accepted.extend(reversible.cloned());
            });
    }

    fn outline(&self, request: &CallRequest) -> Outline {
        match (&request.access, &request.cwd) {
            (Access::Command { command }, Some(cwd)) => {
                Outline::of(command, cwd, &|path| self.project_file(path))
            }
            (Access::Write { .. }, _) if request.has_more_targets => Outline {
                does: vec!["changes several files"],
                ..Outline::default()
            },
            _ => Outline::default(),
        }
    }

    /// Its short name and its text, unless the agent could not read it unasked.
    fn project_file(&self, path: &Path) -> Option<(String, String)> {
        let policy = &self.context.policy;
        let path = canonical(path);
        let is_projects = policy.files.zone(&path) != Zone::Outside
            && !policy.files.is_in_package(&path)
            || self.temp.may_change(&path);
        if !is_projects
            || policy
                .judge_read(&path, self.secrets.is_secret(&path))
                .level
                >= Level::Ask
        {
            return None;
        }
        let content = read_small(&path, MAX_SCRIPT_BYTES)
            .ok()
            .filter(|content| diff::is_text(content))?;
        let text = String::from_utf8_lossy(&content);
        Some((
            short_path(&path, &policy.places.workspace),
            text.trim_start_matches('\u{feff}').into(),
        ))
    }

    fn question(&self, request: &CallRequest, reason: Reason) -> Question {
        let offers = &request.judgement.offers;
        Question {
            consequence: self.describe_named(&request.named),
            outline: self.outline(request),
            can_try: request.can_try
                && self.context.policy.capabilities.intercepts()
                && !self.context.approvals.is_on_trial(request.call),
            is_for_the_mode: request.judgement.level < Level::Ask,
            detail: request.detail.clone(),
            offer: (!offers.is_empty()).then(|| offers.join("; ")),
            arguments: request.arguments.clone(),
            names_more: request.has_more_targets || !request.named.is_empty(),
            ..Question::new(
                request.call,
                request.who.clone(),
                request.access.clone(),
                reason,
                AskScope::WholeCall,
            )
        }
    }

    fn describe_named(&self, named: &[Access]) -> Option<String> {
        let workspace = &self.context.policy.places.workspace;
        let name = |access: &Access| match access {
            Access::Connect(host) => Some(host.to_string()),
            _ => Some(short_path(access.path()?, workspace)),
        };
        let mut names: Vec<String> = named.iter().filter_map(name).collect();
        names.dedup();
        let has_secret = named
            .iter()
            .filter_map(Access::path)
            .any(|path| self.secrets.is_secret(path));
        let warning = if has_secret {
            ", and the model may see the content"
        } else {
            ""
        };
        (!names.is_empty()).then(|| format!("also opens {} to it{warning}", names.join(", ")))
    }
}

/// A bare word, a number, a sentence or JSON is an argument like any other, in whichever folder the command runs.
fn is_spelled_as_path(word: &str) -> bool {
    word.contains('/')
        && !word.contains(['{', '"', '='])
        && (word.starts_with(['/', '~', '.']) || !word.contains(' '))
}

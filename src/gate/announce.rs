//! Tool calls that a hook announces, and the decision on a call as a whole.

use std::path::{Path, PathBuf};

use super::asks::{APPROVING, Detail, Question, Reach};
use super::calls::Source;
use super::{Gate, Refusal, Ruling, State, Waiting};
use crate::event::text::short_path;
use crate::event::{Access, Action, Body, CallId, Host};
use crate::policy::inherited::{Attempt, Object, Setting};
use crate::policy::rules::RuleAction;
use crate::policy::{Judgement, Level, Verdict, shell};
use crate::timeline::{Input, InputKind};

/// An approval covers at most this many of the paths and hosts that a command names.
const MAX_SHOWN: usize = 16;
const MAX_PROMPT_CHARS: usize = 200;

#[derive(Debug)]
pub struct ToolCall {
    pub id: String,
    pub tool: String,
    pub summary: String,
    pub kind: ToolKind,
    pub detail: Detail,
    pub arguments: serde_json::Value,
    /// The agent's own rules for this call, if it reports them.
    pub rules: Option<Vec<Setting>>,
}

#[derive(Debug, PartialEq)]
pub enum ToolKind {
    Shell {
        command: String,
        cwd: PathBuf,
    },
    Edit(Vec<PathBuf>),
    Read(PathBuf),
    Fetch(Host),
    /// Runs at the model provider.
    WebSearch,
    /// Has no effect outside the agent, as a to-do list has none.
    Passive,
    /// Unknown, as an MCP tool is. It counts as a command.
    Other,
}

impl ToolKind {
    fn object(&self) -> Object<'_> {
        match self {
            Self::Shell { command, cwd } => Object::Script {
                source: command,
                cwd,
            },
            Self::Edit(paths) => Object::Edited(paths),
            Self::Read(path) => Object::Read(path),
            Self::Fetch(host) => Object::Host(host),
            Self::WebSearch | Self::Passive | Self::Other => Object::Unknown,
        }
    }
}

/// A call, or one command of it, up for decision.
pub(super) struct Motion {
    pub call: CallId,
    pub who: String,
    pub access: Access,
    pub judgement: Judgement,
    pub detail: Detail,
    /// The paths and hosts that it names and that would otherwise each ask.
    pub named: Vec<Access>,
}

impl Gate {
    /// Decides a tool call before it runs. A refusal's reason is for the model.
    pub fn announce(&self, call: ToolCall, waiting: Waiting) -> Result<(), Refusal> {
        self.hook_arrived();
        self.end_gap();
        self.decide_call(call, None, true, waiting).map(drop)
    }

    /// `objection` is what speaks against it besides the policy.
    pub(super) fn decide_call(
        &self,
        call: ToolCall,
        objection: Option<Judgement>,
        is_from_hook: bool,
        waiting: Waiting,
    ) -> Result<CallId, Refusal> {
        let ToolCall {
            id,
            tool,
            summary,
            kind,
            detail,
            arguments,
            rules,
        } = call;
        let (mut targets, judgement, mut named) = self.judge_call(&kind);
        named.retain(|access| self.beyond_grants(access).is_none());
        let shut = targets
            .iter()
            .filter(|_| judgement.level == Level::Ask)
            .find_map(|access| self.beyond_grants(access));
        let objection = objection.or(shut.map(|reason| Judgement::new(Level::Deny, reason)));
        let access = targets
            .first()
            .cloned()
            .unwrap_or(Access::Tool { name: tool.clone() });
        let mut judgement =
            self.policy
                .judge_tool(&tool, &arguments, objection.unwrap_or(judgement));
        if matches!(access, Access::Tool { .. }) {
            judgement = judgement.offering(self.policy.offer(&access));
        }
        let object = kind.object();
        let mode = self.agent_mode();
        let attempt = Attempt {
            tool: &tool,
            arguments: &arguments,
            object,
            mode,
            reported: rules.as_deref(),
        };
        let would_ask = judgement.level == Level::Ask;
        let judgement = self.policy.judge_with_agents_rules(&attempt, judgement);
        let is_opened = would_ask && judgement.level == Level::Allowed;
        let source = Source::Hook {
            id,
            targets: Vec::new(),
        };
        let hits = tool
            .starts_with("mcp__")
            .then(|| crate::lineage::scan::scan(&arguments));
        let mut state = self.state();
        let call = state.calls.begin(source, &tool, summary, access.clone());
        if let Some(hits) = &hits {
            state.begin_mcp(call, &arguments, hits, is_from_hook);
        }
        state.calls[call].names_more = !named.is_empty() || targets.len() > 1;
        state.calls[call].arguments = arguments;
        state.calls[call].is_unwalled =
            matches!(&kind, ToolKind::Shell { command, .. } if self.policy.is_unwalled(command));
        drop(state);
        let motion = Motion {
            call,
            who: self.policy.name.clone(),
            access,
            judgement,
            detail,
            named,
        };
        let decision = self.decide(waiting, |state| self.rule_on(state, &motion));
        self.state().calls[call].arguments.take();
        if let Err(refusal) = decision {
            self.end_calls(|ending, _| ending.id == call, true);
            return Err(refusal);
        }
        // What has changed up to now is not this call's doing. A failure is met again at its end.
        let _ = self.scan(false);
        let brings = match &kind {
            ToolKind::Fetch(_) | ToolKind::WebSearch => {
                Some((InputKind::Fetch, self.state().calls[call].summary.clone()))
            }
            _ => tool.starts_with("mcp__").then_some((InputKind::Mcp, tool)),
        };
        if let Some((kind, source)) = brings {
            self.lineage.take_in(
                Input {
                    kind,
                    source,
                    call: Some(call),
                },
                true,
            );
        }
        self.state().calls[call]
            .allowed
            .extend(targets.iter().filter(|_| is_opened).cloned());
        // Only an allowed call can be joined.
        targets.extend((kind == ToolKind::Other).then_some(motion.access));
        if let Source::Hook {
            targets: joinable, ..
        } = &mut self.state().calls[call].source
        {
            *joinable = targets;
        }
        Ok(call)
    }

    /// What a call is going to do, the judgement of that, and what an approval would cover besides.
    fn judge_call(&self, kind: &ToolKind) -> (Vec<Access>, Judgement, Vec<Access>) {
        let one = |access, judgement| (vec![access], judgement, Vec::new());
        match kind {
            ToolKind::Shell { command, cwd } => (
                vec![Access::Command {
                    command: command.trim().into(),
                }],
                self.policy
                    .judge_starting(cwd, |judge| judge.script(command)),
                self.named_by_script(command, cwd),
            ),
            ToolKind::Edit(paths) => {
                let each: Vec<_> = paths
                    .iter()
                    .map(|path| (Access::write(path), self.judge_write(path)))
                    .collect();
                let named = each
                    .iter()
                    .skip(1)
                    .filter(|(_, judgement)| judgement.level == Level::Ask);
                let named = named.map(|(access, _)| access.clone()).collect();
                let (targets, judgements): (_, Vec<_>) = each.into_iter().unzip();
                (
                    targets,
                    judgements
                        .into_iter()
                        .fold(Judgement::read_only(), Judgement::and),
                    named,
                )
            }
            ToolKind::Read(path) => one(
                Access::read(path),
                match self.policy.judge_read(path, self.is_secret(path)) {
                    judgement
                        if judgement.level == Level::Ask
                            && (!path.exists() || self.is_temp(path)) =>
                    {
                        Judgement::read_only()
                    }
                    judgement => judgement,
                },
            ),
            ToolKind::Fetch(host) => one(
                Access::Connect(host.clone()),
                match self.policy.judge_host(host) {
                    judgement
                        if judgement.level == Level::Ask
                            && self
                                .connect_verdict(host)
                                .is_none_or(|verdict| verdict == Verdict::Allow) =>
                    {
                        Judgement::read_only()
                    }
                    judgement => judgement,
                },
            ),
            ToolKind::Passive | ToolKind::WebSearch => {
                (Vec::new(), Judgement::read_only(), Vec::new())
            }
            ToolKind::Other => (
                Vec::new(),
                Judgement::new(Level::Ordinary, "chiton cannot see what this tool does"),
                Vec::new(),
            ),
        }
    }

    pub(super) fn beyond_grants(&self, access: &Access) -> Option<String> {
        let path = access
            .path()
            .filter(|path| self.scans.is_some() && !self.is_temp(path))?;
        self.policy.out_of_reach(access, self.is_secret(path))
    }

    fn judge_write(&self, path: &Path) -> Judgement {
        self.policy.judge_write(path, self.is_temp(path))
    }

    /// A hook reports what a tool returned. That of an MCP tool is recorded, unless the gateway has done so.
    pub fn returned(&self, id: &str, result: &serde_json::Value, failed: bool) {
        let call = self.state().calls.announced_as(id);
        // If it cannot be stored now, it stays in the backlog.
        let _ = call.map(|call| self.mcp_result(call, result, failed));
    }

    /// The agent reports that a call is over, or with no id that its turn is.
    pub fn conclude(&self, ended: Option<&str>, failed: bool) {
        self.hook_arrived();
        let is_over = |source: &Source| matches!(source, Source::Hook { id, .. } if ended.is_none_or(|ended| ended == id));
        self.end_calls(|call, asking| is_over(&call.source) && !asking, failed);
    }

    /// Earlier calls stay open: the user may type while they run.
    pub fn begin_turn(&self, prompt: &str) {
        self.hook_arrived();
        self.state().hear_prompt(prompt);
        let prompt = prompt.trim().chars().take(MAX_PROMPT_CHARS).collect();
        // If it cannot be stored now, it stays in the backlog.
        let _ = self.record(None, Body::Turn { prompt });
    }

    pub(super) fn named_by_script(&self, source: &str, cwd: &Path) -> Vec<Access> {
        let script = shell::parse(source).unwrap_or_default();
        let is_certain = |word: &&shell::Word| {
            !script.changes_folder || word.text.starts_with(['/', '~']) || word.text.contains("://")
        };
        let words = script
            .commands
            .iter()
            .flat_map(|words| words.iter().skip(1))
            .filter(is_certain);
        self.named_by(
            words
                .chain(&script.outputs)
                .chain(&script.inputs)
                .map(|word| word.text.as_str()),
            cwd,
        )
    }

    /// What the words of a command name beyond what is allowed anyway.
    pub(super) fn named_by<'a>(
        &self,
        words: impl Iterator<Item = &'a str>,
        cwd: &Path,
    ) -> Vec<Access> {
        const MAX_WORDS: usize = 256;
        let mut named = Vec::new();
        for word in words
            .take(MAX_WORDS)
            .filter(|word| !word.starts_with('-') && !word.contains('\n'))
        {
            if let Some(host) = Host::of_url(word) {
                let asks = matches!(self.connect_verdict(&host), Some(Verdict::Ask(_)));
                named.extend(asks.then_some(Access::Connect(host)));
                continue;
            }
            let path = self.policy.resolve(word, cwd);
            let may_write =
                |path: &Path| rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_ok();
            let is_file_to_write = match path.metadata() {
                Ok(found) => found.is_file() && may_write(&path),
                Err(_) => path.parent().is_some_and(may_write),
            };
            let asks_to_read = path.is_file()
                && !self.is_temp(&path)
                && self.policy.judge_read(&path, self.is_secret(&path)).level == Level::Ask;
            let asks_to_write = is_file_to_write
                && !path.starts_with("/proc")
                && self.judge_write(&path).level == Level::Ask;
            named.extend(asks_to_read.then(|| Access::read(&path)));
            named.extend(asks_to_write.then(|| Access::write(&path)));
        }
        named.truncate(MAX_SHOWN);
        named
    }

    pub(super) fn rule_on(&self, state: &mut State, motion: &Motion) -> Ruling {
        let Motion {
            call,
            access,
            judgement,
            ..
        } = motion;
        let was_approved = state.calls[*call].allowed.contains(access);
        match judgement.in_mode(state.mode) {
            (RuleAction::Deny, reason) => {
                state.note_rule(Some(*call), Action::Deny, &reason, None);
                Ruling::Refuse(Refusal::Denied(reason))
            }
            (RuleAction::Ask, reason) if !was_approved => state.ask(Question {
                call: *call,
                who: motion.who.clone(),
                access: access.clone(),
                reason: reason + &self.describe_named(&motion.named),
                detail: motion.detail.clone(),
                offer: Some(judgement.offers.join("; ")).filter(|offer| !offer.is_empty()),
                reach: Reach::WholeCall,
                caution: None,
            }),
            (_, reason) => {
                let passed = &mut state.calls[*call];
                passed.is_approved |= was_approved;
                passed.cleared |= was_approved || judgement.level != Level::ReadOnly;
                passed.accepted.extend(judgement.reasons.iter().cloned());
                if was_approved || self.policy.rules.allow_by_name(access) {
                    passed.shown.extend(motion.named.iter().cloned());
                }
                if !was_approved {
                    state.note_rule(Some(*call), Action::Allow, &reason, None);
                }
                Ruling::Pass
            }
        }
    }

    fn describe_named(&self, named: &[Access]) -> String {
        let workspace = &self.policy.places.workspace;
        let name = |access: &Access| match access {
            Access::Connect(host) => host.to_string(),
            _ => access
                .path()
                .map(|path| short_path(path, workspace))
                .unwrap_or_default(),
        };
        let mut names: Vec<String> = named.iter().map(name).collect();
        names.dedup();
        let has_secret = named
            .iter()
            .filter_map(Access::path)
            .any(|path| self.is_secret(path));
        match names.join(", ") {
            names if names.is_empty() => names,
            names if has_secret => {
                format!("{APPROVING} also opens {names} to it, and the model may see the content")
            }
            names => format!("{APPROVING} also opens {names} to it"),
        }
    }
}

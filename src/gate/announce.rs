//! Tool calls that a hook announces, and the decision on a call as a whole.

use std::path::{Path, PathBuf};

use super::asks::{Detail, FOR_THE_SESSION, Question};
use super::calls::Source;
use super::{Gate, Refusal, Ruling, State, Waiting};
use crate::event::text::short_path;
use crate::event::{Access, Action, CallId, Host, Mode};
use crate::policy::commands::Rank;
use crate::policy::{Edit, Verdict, Zone, canonical, shell};

/// An approval covers at most this many of the paths and hosts that a command names.
const MAX_SHOWN: usize = 16;

#[derive(Debug, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub tool: String,
    pub summary: String,
    pub kind: ToolKind,
    pub detail: Detail,
}

#[derive(Debug, PartialEq)]
pub enum ToolKind {
    Shell {
        command: String,
        cwd: PathBuf,
    },
    Edit(PathBuf),
    Read(PathBuf),
    Fetch(Host),
    /// Has no effect outside the agent, as a to-do list has none.
    Passive,
    /// Unknown, as an MCP tool is. It counts as a command.
    Other,
}

/// A call, or one command of it, up for decision.
pub(super) struct Motion {
    pub call: CallId,
    pub access: Access,
    pub rank: Rank,
    /// Why `review` mode would ask.
    pub what: &'static str,
    pub detail: Detail,
    /// The paths and hosts that it names and that would otherwise each ask.
    pub reach: Vec<Access>,
}

impl Gate {
    /// Decides a tool call before it runs. A refusal's reason is for the model.
    pub fn announce(&self, call: ToolCall, waiting: Waiting) -> Result<(), Refusal> {
        self.end_gap();
        let ToolCall { id, tool, summary, kind, detail } = call;
        let by_name = Access::Tool { name: tool.clone() };
        let (access, rank, what, reach) = match &kind {
            ToolKind::Shell { command, cwd } => {
                let script = shell::parse(command).unwrap_or_default();
                let words =
                    script.commands.iter().flat_map(|words| words.iter().skip(1)).chain(&script.outputs);
                let reach = self.reach(words.map(|word| word.text.as_str()), cwd);
                (
                    Access::Command { command: command.clone() },
                    self.policy.commands.rank_script(command),
                    RUNS,
                    reach,
                )
            }
            ToolKind::Edit(path) => {
                (Access::write(path), self.rank_edit(path), "it changes a file", Vec::new())
            }
            ToolKind::Read(path) => {
                let verdict = match self.read_verdict(path, true) {
                    Verdict::Ask(_) if !path.exists() => Verdict::Allow,
                    verdict => verdict,
                };
                (Access::read(path), self.rank_verdict(verdict, &Access::read(path)), "", Vec::new())
            }
            ToolKind::Fetch(host) => {
                let access = Access::Connect(host.clone());
                let rank = self.rank_verdict(self.connect_verdict(host).unwrap_or(Verdict::Allow), &access);
                (access, rank, "", Vec::new())
            }
            ToolKind::Passive => (by_name, Rank::ReadOnly, "", Vec::new()),
            ToolKind::Other => (by_name, Rank::Ordinary, "chiton cannot see what this tool does", Vec::new()),
        };
        let source = Source::Hook { id, command: None, target: None };
        let call = self.state().calls.begin(source, &tool, summary, false);
        let motion = Motion { call, access: access.clone(), rank, what, detail, reach };
        if let Err(refusal) = self.decide(waiting, |state| self.rule_on(state, &motion)) {
            self.end_calls(|ending, _| ending.id == call, true);
            return Err(refusal);
        }
        // Only an allowed call can be joined.
        if let Source::Hook { command, target, .. } = &mut self.state().calls[call].source {
            match kind {
                ToolKind::Shell { command: text, .. } => *command = Some(text),
                _ => *target = Some(access),
            }
        }
        Ok(())
    }

    /// The agent reports that a call is over, or with no id that its turn is.
    pub fn conclude(&self, ended: Option<&str>, failed: bool) {
        let is_over = |source: &Source| matches!(source, Source::Hook { id, .. } if ended.is_none_or(|ended| ended == id));
        self.end_calls(|call, asking| is_over(&call.source) && !asking, failed);
    }

    fn rank_verdict(&self, verdict: Verdict, access: &Access) -> Rank {
        match verdict {
            Verdict::Deny(reason) => Rank::Deny(reason),
            Verdict::Ask(reason) if !self.is_granted(&self.state(), None, access) => Rank::Ask(reason),
            _ => Rank::ReadOnly,
        }
    }

    fn rank_edit(&self, path: &Path) -> Rank {
        let files = &self.policy.files;
        if let Some(reason) = files.forbidden(path, true) {
            return Rank::Deny(reason.into());
        }
        match files.zone(path) {
            Zone::Outside if self.temp.may_change(path, &self.store) => Rank::Ordinary,
            Zone::Outside if !self.state().is_covered(None, &Access::write(path)) => {
                Rank::Ask(super::writes::OUTSIDE.into())
            }
            zone => match files.guard(path, Edit::Content) {
                Some(reason) => Rank::Ask(reason),
                None if zone == Zone::State => Rank::ReadOnly,
                None => Rank::Ordinary,
            },
        }
    }

    /// What the words of a command name beyond what is allowed anyway.
    pub(super) fn reach<'a>(&self, words: impl Iterator<Item = &'a str>, cwd: &Path) -> Vec<Access> {
        const MAX_WORDS: usize = 256;
        let (files, home) = (&self.policy.files, &self.policy.places.home);
        let mut reach = Vec::new();
        for word in words.take(MAX_WORDS).filter(|word| !word.starts_with('-') && !word.contains('\n')) {
            if let Some(host) = Host::of_url(word) {
                let asks = matches!(self.connect_verdict(&host), Some(Verdict::Ask(_)));
                reach.extend(asks.then_some(Access::Connect(host)));
                continue;
            }
            let path =
                canonical(&word.strip_prefix("~/").map_or_else(|| cwd.join(word), |rest| home.join(rest)));
            let may_write = |path: &Path| rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_ok();
            let is_file_to_write = match path.metadata() {
                Ok(found) => found.is_file() && may_write(&path),
                Err(_) => path.parent().is_some_and(may_write),
            };
            let asks_to_read = path.is_file() && matches!(self.read_verdict(&path, true), Verdict::Ask(_));
            let asks_to_write = is_file_to_write
                && !path.starts_with("/proc")
                && matches!(self.rank_edit(&path), Rank::Ask(_));
            reach.extend(asks_to_read.then(|| Access::read(&path)));
            reach.extend(
                (asks_to_write && files.forbidden(&path, true).is_none()).then(|| Access::write(&path)),
            );
        }
        reach.truncate(MAX_SHOWN);
        reach
    }

    pub(super) fn rule_on(&self, state: &mut State, motion: &Motion) -> Ruling {
        let Motion { call, access, rank, .. } = motion;
        let asked = state.calls[*call].allowed.contains(access);
        let outcome = match (rank, state.mode) {
            (Rank::Deny(reason), _) => {
                state.note_rule(Some(*call), Action::Deny, reason, None);
                return Ruling::Refuse(Refusal::Denied(reason.clone()));
            }
            _ if asked || state.grants.contains(access) => Ok(FOR_THE_SESSION),
            (Rank::Ask(reason), _) => Err(reason.as_str()),
            (_, Mode::Strict) => Err("strict mode asks for every call"),
            (Rank::Ordinary, Mode::Review) => Err(motion.what),
            (Rank::Ordinary, Mode::Auto) => Ok("auto mode"),
            (Rank::Allowed, _) => Ok("a rule allows it"),
            (Rank::ReadOnly, _) => Ok("read-only"),
        };
        match outcome {
            Ok(reason) => {
                let passed = &mut state.calls[*call];
                passed.cleared |= *rank != Rank::ReadOnly || reason == FOR_THE_SESSION;
                if reason == FOR_THE_SESSION {
                    passed.shown.extend(motion.reach.iter().cloned());
                    passed.accepted.extend(if let Rank::Ask(reason) = rank {
                        Some(reason.clone())
                    } else {
                        None
                    });
                }
                if !asked {
                    state.note_rule(Some(*call), Action::Allow, reason, None);
                }
                Ruling::Pass
            }
            Err(reason) => state.ask(Question {
                call: *call,
                access: access.clone(),
                reason: reason.to_owned() + &self.describe_reach(&motion.reach),
                detail: motion.detail.clone(),
                whole_call: true,
                clears: true,
            }),
        }
    }

    fn describe_reach(&self, reach: &[Access]) -> String {
        let mut names: Vec<String> = reach
            .iter()
            .map(|access| match access {
                Access::Read { path } | Access::Write { path } => {
                    short_path(path, &self.policy.places.workspace)
                }
                Access::Connect(host) => host.to_string(),
                other => other.describe(&self.policy.places.workspace),
            })
            .collect();
        names.dedup();
        if names.is_empty() {
            String::new()
        } else {
            format!("; approving also opens {} to it", names.join(", "))
        }
    }
}

pub(super) const RUNS: &str = "it runs a command";

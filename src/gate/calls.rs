//! Calls, and which one an effect belongs to.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::{Index, IndexMut};
use std::sync::LazyLock;

use std::time::{Duration, Instant};

use super::{Chore, Gate, Origin, State};
use crate::event::text::command_line;
use crate::event::{Access, Action, Body, CallId, Mode};
use crate::policy::is_beneath;
use crate::policy::rules::Rule;
use crate::process::{self, Process};

/// The root process's own effects form one call until it pauses for this long.
const GAP: Duration = Duration::from_secs(2);
/// A background command may start just after the agent reports its call as done.
const LATE_START: Duration = Duration::from_secs(5);

/// How many calls are remembered after their end.
const RECENT: u32 = 256;

pub(super) enum Source {
    /// A hook announced it.
    Hook {
        id: String,
        /// What it announced. A command leaves the list when a process claims it.
        targets: Vec<Access>,
    },
    /// A child of the root process, with its descendants.
    Branch(Process),
    /// A burst of effects by a process that lasts: the agent, a server of its own, or a shell that is typed into.
    Gap(Process),
}

pub(super) struct Call {
    pub id: CallId,
    pub source: Source,
    pub tool: String,
    pub summary: String,
    pub access: Option<Access>,
    /// As a hook or the gateway gave them, until the call has been decided.
    pub arguments: serde_json::Value,
    /// Whether its ask showed paths or hosts besides `access`.
    pub names_more: bool,
    /// A shell opens a redirect before it runs the command, so a call is named as late as possible.
    introduced: bool,
    /// Whether it may change the workspace with no further ask.
    pub cleared: bool,
    /// Whether the user said yes to it as a whole.
    pub is_approved: bool,
    /// Whether the agent would have run it outside its own sandbox.
    pub is_unwalled: bool,
    /// What the user allowed for it. A folder stands for what is in it too.
    pub allowed: Vec<Access>,
    pub patterns: Vec<Rule>,
    /// What an approved command line named, exactly.
    pub shown: Vec<Access>,
    /// The reasons to ask about a command that the user has seen and accepted.
    pub accepted: Vec<String>,
    pub refused: HashMap<Access, String>,
    pub active: Instant,
}

impl Call {
    fn new(id: CallId, source: Source) -> Self {
        let (tool, summary, access, arguments, names_more, introduced, cleared) =
            Default::default();
        let (allowed, patterns, shown, accepted, refused) = Default::default();
        let active = Instant::now();
        Self {
            id,
            source,
            tool,
            summary,
            access,
            arguments,
            names_more,
            introduced,
            cleared,
            is_approved: false,
            is_unwalled: false,
            allowed,
            patterns,
            shown,
            accepted,
            refused,
            active,
        }
    }
    /// The call's own event, the first time.
    pub fn introduce(&mut self) -> Option<Body> {
        (!std::mem::replace(&mut self.introduced, true)).then(|| Body::Call {
            tool: self.tool.clone(),
            summary: self.summary.clone(),
            unannounced: self.is_unannounced(),
            access: self.access.clone(),
        })
    }

    fn is_unannounced(&self) -> bool {
        !matches!(self.source, Source::Hook { .. })
    }

    pub fn is_joinable(&self) -> bool {
        matches!(&self.source, Source::Hook { targets, .. } if !targets.is_empty())
    }

    /// For lineage, which keeps only the start of it.
    pub fn title(&self) -> std::sync::Arc<str> {
        let tool = if self.tool == "exec" { "" } else { &self.tool };
        format!("{tool} {:.400}", self.summary).trim().into()
    }

    pub fn is_allowed(&self, access: &Access, by_name: bool) -> bool {
        let is_covered = || {
            self.allowed.iter().any(|held| held.covers(access))
                || self.patterns.iter().any(|rule| rule.covers(access))
        };
        self.allowed.contains(access) || self.shown.contains(access) || !by_name && is_covered()
    }
}

#[derive(Clone, Copy)]
pub(super) enum Role {
    Chore(Chore),
    Call(CallId),
}

#[derive(Default)]
pub(super) struct Calls {
    all: BTreeMap<CallId, Call>,
    last: u32,
    open: BTreeSet<CallId>,
    /// By the head of each branch.
    pub roles: HashMap<Process, Role>,
}

/// What a call reads as once it has been forgotten: it is on the timeline, and allowed nothing.
fn forgotten(id: CallId) -> Call {
    Call {
        introduced: true,
        ..Call::new(
            id,
            Source::Hook {
                id: String::new(),
                targets: Vec::new(),
            },
        )
    }
}

impl Index<CallId> for Calls {
    type Output = Call;

    fn index(&self, id: CallId) -> &Call {
        static FORGOTTEN: LazyLock<Call> = LazyLock::new(|| forgotten(CallId(0)));
        self.all.get(&id).unwrap_or(&FORGOTTEN)
    }
}

impl IndexMut<CallId> for Calls {
    fn index_mut(&mut self, id: CallId) -> &mut Call {
        self.all.entry(id).or_insert_with(|| forgotten(id))
    }
}

impl Calls {
    pub fn begin(&mut self, source: Source, tool: &str, summary: String, access: Access) -> CallId {
        self.last += 1;
        let id = CallId(self.last);
        if let Source::Branch(head) = source {
            self.roles.insert(head, Role::Call(id));
        }
        self.open.insert(id);
        let access = Some(access).filter(|access| {
            matches!(source, Source::Hook { .. }) || matches!(access, Access::Command { .. })
        });
        self.all.insert(
            id,
            Call {
                tool: tool.into(),
                summary,
                access,
                ..Call::new(id, source)
            },
        );
        id
    }

    /// Drops the calls that ended long ago and left no process.
    fn forget_old(&mut self) {
        if self.all.len() > self.roles.len() + self.open.len() + 2 * RECENT as usize {
            let at_work = self.roles.values().filter_map(|role| {
                if let Role::Call(id) = role {
                    Some(*id)
                } else {
                    None
                }
            });
            let kept: BTreeSet<_> = at_work.chain(self.open.iter().copied()).collect();
            self.all
                .retain(|id, _| id.0 + RECENT > self.last || kept.contains(id));
        }
    }

    /// A call of chiton's own, to hang an ask on.
    pub fn begin_aside(&mut self, tool: &str, summary: String, access: Access) -> CallId {
        self.begin(
            Source::Hook {
                id: String::new(),
                targets: Vec::new(),
            },
            tool,
            summary,
            access,
        )
    }

    /// Takes back what calls were allowed beside a grant that is being revoked.
    pub fn disallow(&mut self, goes: impl Fn(&Access) -> bool) {
        for call in self.all.values_mut() {
            call.allowed.retain(|access| !goes(access));
        }
    }

    fn role(&self, origin: &Origin) -> Option<Role> {
        self.roles.get(&origin.branch?).copied()
    }

    pub fn of_branch(&self, origin: &Origin) -> Option<CallId> {
        if let Some(Role::Call(id)) = self.role(origin) {
            Some(id)
        } else {
            None
        }
    }

    pub fn chore(&self, origin: &Origin) -> Option<Chore> {
        if let Some(Role::Chore(chore)) = self.role(origin) {
            Some(chore)
        } else {
            None
        }
    }

    /// The call that `origin` is part of, or else the open one that announced this very access.
    pub fn owner(&self, origin: &Origin, access: &Access) -> Option<CallId> {
        let is_for = |target: &Access| match (target, access) {
            (Access::Command { .. }, _) => false,
            // What an MCP server does while one of its kind is called.
            (Access::Tool { .. }, _) => self.chore(origin) == Some(Chore::Configured),
            (Access::Write { path: target }, Access::Write { path })
                if is_beneath(target, path) =>
            {
                true
            }
            _ => target.covers(access),
        };
        let announced = |id: &&CallId| matches!(&self[**id].source, Source::Hook { targets, .. } if targets.iter().any(is_for));
        self.of_branch(origin).or_else(|| {
            self.open
                .iter()
                .rev()
                .find(announced)
                .copied()
                .filter(|_| !origin.typed)
        })
    }

    /// Ties a branch to the announced call whose command it runs.
    pub fn claim(&mut self, branch: Process, command: &str) -> Option<CallId> {
        let last = self.last;
        let wanted = Access::Command {
            command: command.trim().into(),
        };
        let id = (last.saturating_sub(RECENT) + 1..=last).map(CallId).rev().find(|id| {
            matches!(&self[*id].source, Source::Hook { targets, .. } if targets.contains(&wanted))
                && (self.open.contains(id) || self[*id].active.elapsed() < LATE_START)
        })?;
        if let Source::Hook { targets, .. } = &mut self[id].source {
            targets.clear();
        }
        self.roles.insert(branch, Role::Call(id));
        Some(id)
    }

    /// The latest open call that a hook announced by this id.
    pub fn announced_as(&self, name: &str) -> Option<CallId> {
        self.open
            .iter()
            .rev()
            .copied()
            .find(|call| matches!(&self[*call].source, Source::Hook { id, .. } if id == name))
    }

    /// The latest open call of a tool that a hook announced with this summary.
    pub fn announced_with(&self, tool: &str, summary: &str) -> Option<CallId> {
        let is_it =
            |call: &Call| !call.is_unannounced() && call.tool == tool && call.summary == summary;
        self.open.iter().rev().copied().find(|id| is_it(&self[*id]))
    }

    fn open_targets(&self) -> impl Iterator<Item = (CallId, &Access)> {
        self.open.iter().rev().flat_map(|id| {
            let targets = if let Source::Hook { targets, .. } = &self[*id].source {
                &targets[..]
            } else {
                &[]
            };
            targets.iter().map(|target| (*id, target))
        })
    }

    /// The open call that said that it would write this, or something in it.
    pub fn announced_write(&self, path: &std::path::Path) -> Option<CallId> {
        let is_for = |target: &Access| matches!(target, Access::Write { path: file } if is_beneath(file, path) || target.covers(&Access::write(path)));
        self.open_targets()
            .find(|(_, target)| is_for(target))
            .map(|(id, _)| id)
    }

    /// The latest open call that could be doing anything.
    pub fn at_work(&self) -> Option<CallId> {
        self.open_targets()
            .find(|(_, target)| matches!(target, Access::Command { .. } | Access::Tool { .. }))
            .map(|(id, _)| id)
    }

    pub fn fetching(&self, host: &crate::event::Host) -> Option<CallId> {
        self.open_targets()
            .find(|(_, target)| matches!(target, Access::Connect(own) if own == host))
            .map(|(id, _)| id)
    }

    /// Whether its effects come in bursts, each of which is a call.
    fn lasts(&self, origin: &Origin) -> bool {
        origin.branch.is_none() || self.chore(origin).is_some()
    }

    /// The owner, or else the burst that `origin` is in.
    pub fn current(&self, origin: &Origin, access: &Access) -> Option<CallId> {
        let burst = || {
            self.gap(origin.branch.unwrap_or(origin.process))
                .filter(|_| self.lasts(origin))
        };
        self.owner(origin, access).or_else(burst)
    }

    fn gap(&self, of: Process) -> Option<CallId> {
        self.open
            .iter()
            .copied()
            .find(|id| matches!(self[*id].source, Source::Gap(process) if process == of))
    }
}

impl State {
    pub(super) fn end_call(&mut self, id: CallId, failed: bool) {
        if self.calls.open.remove(&id) {
            self.calls[id].active = Instant::now();
            self.end_mcp(id);
            self.note(Some(id), Body::CallEnd { failed });
        }
    }
}

impl Gate {
    /// Whether an effect is the agent's own doing, outside any call.
    pub(super) fn is_own_business(&self, origin: &Origin, owner: Option<CallId>) -> bool {
        owner.is_none() && self.recognizer.is_some() && !origin.typed
    }

    /// The call for an effect that needs one. What no hook announced becomes a call here.
    pub(super) fn call_for(&self, state: &mut State, origin: &Origin, access: &Access) -> CallId {
        let head = origin.branch.unwrap_or(origin.process);
        let lasts = state.calls.lasts(origin);
        let id = state.calls.current(origin, access).unwrap_or_else(|| {
            let is_plain_command =
                self.recognizer.is_none() && !origin.typed && state.processes.root_execs > 1;
            let (tool, summary) = match access {
                Access::Command { command } => ("exec", command.clone()),
                _ if lasts && is_plain_command => ("exec", command_line(&origin.argv)),
                _ => {
                    let what = access.describe(&self.policy.places.workspace);
                    let tool = ["write", "read", "open"]
                        .into_iter()
                        .find(|verb| what.starts_with(verb))
                        .unwrap_or("connect");
                    (
                        tool,
                        format!(
                            "{} ({})",
                            what.trim_start_matches(tool).trim_start(),
                            origin.program()
                        ),
                    )
                }
            };
            let id = state.calls.begin(
                if lasts {
                    Source::Gap(head)
                } else {
                    Source::Branch(head)
                },
                tool,
                summary,
                access.clone(),
            );
            if origin.is_agent()
                && access
                    .path()
                    .is_some_and(|path| is_beneath(path, &self.policy.places.workspace))
            {
                self.hook_missed(state);
            }
            if lasts && state.mode == Mode::Auto {
                state.note_rule(Some(id), Action::Allow, "auto mode", None);
            }
            id
        });
        state.calls[id].active = Instant::now();
        id
    }

    /// Ends the open calls that `is_over` picks, after recording their writes.
    pub(super) fn end_calls(&self, is_over: impl Fn(&Call, bool) -> bool, failed: bool) {
        let state = self.state();
        let over = |id: &CallId| is_over(&state.calls[*id], state.asks.concerns(*id));
        let ending: Vec<CallId> = state.calls.open.iter().copied().filter(over).collect();
        drop(state);
        if ending.is_empty() {
            return;
        }
        // What cannot be stored now stays in the backlog.
        let _ = self.record_writes();
        let mut state = self.state();
        // No effect waits on these, so they go with the next batch.
        for id in ending {
            state.end_call(id, failed);
        }
    }

    /// Whatever the root process does next is a new call, and is asked about anew.
    pub fn end_gap(&self) {
        self.end_calls(
            |call, asking| matches!(call.source, Source::Gap(_)) && !asking,
            false,
        );
    }

    pub fn plant_root(&self, keeper: i32, root: Process) {
        self.state().processes.plant(keeper, root);
        crate::sync::lock(&self.journal).set_keeper(keeper);
        self.budgets.set_keeper(keeper);
        self.tree.get_or_init(|| (keeper, root));
    }

    /// A client of the proxy that no supervisor has named.
    pub fn unseen_origin(&self) -> Origin {
        Origin {
            argv: [self.policy.name.clone()].into(),
            ..Origin::new(Process::stand_in(0))
        }
    }

    /// Takes an unseen client for the call that is at work, or else for the agent.
    pub(super) fn identify(&self, origin: &Origin, host: &crate::event::Host) -> Origin {
        if self.scans.is_none() || self.policy.serves_the_model(host) {
            return origin.clone();
        }
        let mut state = self.state();
        let call = state.calls.fetching(host).or_else(|| state.calls.at_work());
        let branch = call.map(|call| (Process::stand_in(call.0), Role::Call(call)));
        state.calls.roles.extend(branch);
        Origin {
            branch: branch.map(|(head, _)| head),
            typed: !self.policy.has_hooks(),
            ..origin.clone()
        }
    }

    pub fn origin(&self, process: Process) -> Origin {
        self.state().processes.origin(process)
    }

    /// Places a process that has just been looked up.
    pub fn meet(&self, stat: process::Stat) {
        self.state()
            .processes
            .origin_below(stat.process, || Some(stat.parent));
    }

    /// Its children are about to lose their parent, and with it the trail to their call.
    pub fn exiting(&self, process: Process, status: i32) {
        for child in process::children(process.pid)
            .into_iter()
            .filter_map(process::stat)
        {
            self.meet(child);
        }
        self.end_calls(
            |call, _| matches!(call.source, Source::Branch(head) if head == process),
            status != 0,
        );
    }

    /// Ends the calls whose process was killed or has paused, and forgets dead processes.
    pub(super) fn sweep(&self) {
        self.end_calls(
            |call, _| matches!(call.source, Source::Branch(head) if !head.is_alive()),
            true,
        );
        self.end_calls(
            |call, asking| {
                matches!(call.source, Source::Gap(_)) && !asking && call.active.elapsed() > GAP
            },
            false,
        );
        let mut state = self.state();
        self.tend_flows(&mut state, false);
        if let Some(alive) = state.processes.prune() {
            state.calls.roles.retain(|branch, _| alive.contains(branch));
        }
        state.calls.forget_old();
    }
}

//! Calls, and which one an effect belongs to.

use std::collections::{BTreeSet, HashMap};
use std::ops::{Index, IndexMut};
use std::path::Path;
use std::time::{Duration, Instant};

use super::process::{self, Origin, Process};
use super::{Gate, State};
use crate::event::text::command_line;
use crate::event::{Access, Action, Body, CallId, Mode};
use crate::policy::is_beneath;

/// The root process's own effects form one call until it pauses for this long.
const GAP: Duration = Duration::from_secs(2);
/// A background command may start just after the agent reports its call as done.
const LATE_START: Duration = Duration::from_secs(5);

pub(super) enum Source {
    /// A hook announced it.
    Hook {
        id: String,
        /// The shell command, until a process claims it.
        command: Option<String>,
        /// What the agent's own process does for it.
        target: Option<Access>,
    },
    /// A child of the root process, with its descendants.
    Branch(Process),
    /// What the root process does itself.
    Gap,
}

pub(super) struct Call {
    pub id: CallId,
    pub source: Source,
    pub tool: String,
    pub summary: String,
    unannounced: bool,
    /// A shell opens a redirect before it runs the command, so a call is named as late as possible.
    introduced: bool,
    /// Whether it may change the workspace with no further ask.
    pub cleared: bool,
    /// What the user allowed for it. A folder stands for what is in it too.
    pub allowed: Vec<Access>,
    /// What an approved command line named, exactly.
    pub shown: Vec<Access>,
    /// The reasons to ask about a command that the user has seen and accepted.
    pub accepted: Vec<String>,
    pub refused: HashMap<Access, String>,
    pub active: Instant,
}

impl Call {
    /// The call's own event, the first time.
    pub fn introduce(&mut self) -> Option<Body> {
        (!std::mem::replace(&mut self.introduced, true)).then(|| Body::Call {
            tool: self.tool.clone(),
            summary: self.summary.clone(),
            unannounced: self.unannounced,
        })
    }
}

#[derive(Clone, Copy)]
enum Role {
    Housekeeping,
    Call(CallId),
}

#[derive(Default)]
pub(super) struct Calls {
    all: Vec<Call>,
    open: BTreeSet<CallId>,
    branches: HashMap<Process, Role>,
}

impl Index<CallId> for Calls {
    type Output = Call;

    fn index(&self, id: CallId) -> &Call {
        &self.all[id.0 as usize - 1]
    }
}

impl IndexMut<CallId> for Calls {
    fn index_mut(&mut self, id: CallId) -> &mut Call {
        &mut self.all[id.0 as usize - 1]
    }
}

/// Whether allowing `held` allows `wanted`.
pub(super) fn covers(held: &Access, wanted: &Access) -> bool {
    match (held, wanted) {
        (Access::Read { path: held } | Access::Write { path: held }, Access::Read { path }) => {
            is_beneath(path, held)
        }
        (Access::Write { path: held }, Access::Write { path }) => {
            is_beneath(path, held) || is_draft_of(path, held)
        }
        _ => held == wanted,
    }
}

/// A file that is written in full and then renamed to `target`, as `NAME.tmp.123` is.
fn is_draft_of(path: &Path, target: &Path) -> bool {
    let suffix = path.as_os_str().as_encoded_bytes().strip_prefix(target.as_os_str().as_encoded_bytes());
    suffix
        .is_some_and(|suffix| (suffix.starts_with(b".tmp") || suffix == b".lock") && !suffix.contains(&b'/'))
}

impl Calls {
    pub fn begin(&mut self, source: Source, tool: &str, summary: String, unannounced: bool) -> CallId {
        let id = CallId(self.all.len() as u32 + 1);
        if let Source::Branch(head) = source {
            self.branches.insert(head, Role::Call(id));
        }
        let (allowed, shown, accepted, refused) = Default::default();
        self.open.insert(id);
        self.all.push(Call {
            id,
            source,
            tool: tool.into(),
            summary,
            unannounced,
            introduced: false,
            cleared: false,
            allowed,
            shown,
            accepted,
            refused,
            active: Instant::now(),
        });
        id
    }

    pub fn of_branch(&self, origin: &Origin) -> Option<CallId> {
        match self.branches.get(&origin.branch?)? {
            Role::Call(id) => Some(*id),
            Role::Housekeeping => None,
        }
    }

    /// The call that `origin` is part of, or else the open one that announced this very access.
    pub fn owner(&self, origin: &Origin, access: &Access) -> Option<CallId> {
        let announced = |id: &&CallId| match (&self[**id].source, access) {
            (Source::Hook { target: Some(Access::Write { path: target }), .. }, Access::Write { path })
                if is_beneath(target, path) =>
            {
                true
            }
            (Source::Hook { target: Some(target), .. }, _) => covers(target, access),
            _ => false,
        };
        self.of_branch(origin).or_else(|| self.open.iter().rev().find(announced).copied())
    }

    /// Ties a branch to the announced call whose command it runs.
    pub fn claim(&mut self, branch: Process, wanted: &str) -> Option<CallId> {
        const RECENT: u32 = 256;
        let last = self.all.len() as u32;
        let id = (last.saturating_sub(RECENT) + 1..=last).map(CallId).rev().find(|id| {
            matches!(&self[*id].source, Source::Hook { command: Some(command), .. } if command.trim() == wanted.trim())
                && (self.open.contains(id) || self[*id].active.elapsed() < LATE_START)
        })?;
        if let Source::Hook { command, .. } = &mut self[id].source {
            *command = None;
        }
        self.branches.insert(branch, Role::Call(id));
        Some(id)
    }

    pub fn mark_housekeeping(&mut self, branch: Process) {
        self.branches.insert(branch, Role::Housekeeping);
    }

    pub fn is_housekeeping(&self, origin: &Origin) -> bool {
        origin.branch.is_some_and(|branch| matches!(self.branches.get(&branch), Some(Role::Housekeeping)))
    }

    fn gap(&self) -> Option<CallId> {
        self.open.iter().copied().find(|id| matches!(self[*id].source, Source::Gap))
    }
}

impl Gate {
    pub(super) fn has_adapter(&self) -> bool {
        self.recognizer.is_some()
    }

    /// The call for an effect that needs one. What no hook announced becomes a call here.
    pub(super) fn call_for(&self, state: &mut State, origin: &Origin, access: &Access) -> CallId {
        let existing =
            state.calls.owner(origin, access).or(state.calls.gap().filter(|_| origin.branch.is_none()));
        let id = existing.unwrap_or_else(|| {
            let runs_a_command = origin.judged || origin.branch.is_none() && state.processes.root_execs > 1;
            let (tool, summary) = match (access, runs_a_command && !self.has_adapter()) {
                (Access::Command { command }, _) => ("exec", command.clone()),
                (_, true) => ("exec", command_line(&origin.argv)),
                (_, false) => {
                    let tool = match access {
                        Access::Write { .. } => "write",
                        Access::Read { .. } => "read",
                        _ => "connect",
                    };
                    let what = access.describe(&self.policy.places.workspace);
                    (tool, format!("{} ({})", what.trim_start_matches(tool).trim_start(), origin.program()))
                }
            };
            let source = origin.branch.map_or(Source::Gap, Source::Branch);
            let id = state.calls.begin(source, tool, summary, self.has_adapter());
            if origin.branch.is_none() && state.mode == Mode::Auto {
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
        let _ = self.settle();
        let mut state = self.state();
        for id in ending {
            if state.calls.open.remove(&id) {
                state.calls[id].active = Instant::now();
                state.note(Some(id), Body::CallEnd { failed });
            }
        }
        let _ = self.commit(&mut state);
    }

    /// Whatever the root process does next is a new call, and is asked about anew.
    pub fn end_gap(&self) {
        self.end_calls(|call, asking| matches!(call.source, Source::Gap) && !asking, false);
    }

    pub fn plant_root(&self, keeper: i32, root: Process) {
        self.state().processes.plant(keeper, root);
    }

    pub fn origin(&self, process: Process) -> Origin {
        self.state().processes.origin(process)
    }

    /// Its children are about to lose their parent, and with it the trail to their call.
    pub fn exiting(&self, process: Process, status: i32) {
        for child in process::children(process.pid).into_iter().filter_map(process::stat) {
            self.origin(child.process);
        }
        self.end_calls(|call, _| matches!(call.source, Source::Branch(head) if head == process), status != 0);
    }

    /// Ends the calls whose process was killed or has paused, and forgets dead processes.
    pub(super) fn sweep(&self) {
        self.end_calls(|call, _| matches!(call.source, Source::Branch(head) if !head.is_alive()), true);
        self.end_calls(
            |call, asking| matches!(call.source, Source::Gap) && !asking && call.active.elapsed() > GAP,
            false,
        );
        let mut state = self.state();
        if let Some(alive) = state.processes.prune() {
            state.calls.branches.retain(|branch, _| alive.contains(branch));
        }
    }
}
